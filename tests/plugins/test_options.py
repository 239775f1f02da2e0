import pytest

from gridarena import Options
from gridarena.plugins.errors import OptionError
from gridarena.plugins.options import CHOICES, describe_options


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"axes": "(C, y, x)", " Scale ": "/255"}, Options(axes="cyx", scale=255)),
        ({"scale": "1/10", "activation": "LeakyReLU"}, Options(scale=10, activation="leaky_relu")),
        ({"scale": "/[10, 5, 2]", "action-map": "(0 1 5)"}, Options(scale=(10, 5, 2), action_map=(0, 1, 5))),
        ({"scale": (10, 10, 10), "encoding": "One-hot"}, Options(scale=10, encoding="onehot")),
        ({"scale": "raw", "VIEW": "Full", "actions": None}, Options(scale=1, view="full")),
    ],
)
def test_options_are_parsed_leniently(values, expected):
    assert Options.parse(values) == expected == Options.parse(expected.to_dict())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"axis": "cyx"}, "Did you mean axes"),
        ({"action_map": "0,1.5"}, "action for each output"),
        ({"scale": 1, "Scale": 10}, "given twice"),
        ({"axes": "chw"}, "Choose from cyx, cxy"),
        *(({"scale": scale}, "divided by") for scale in (0, 0.1, "nan", "inf", "ten", [1, 2], "10,5,0", True)),
    ],
)
def test_an_invalid_option_is_named(values, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(values)


@pytest.mark.parametrize("name", sorted(CHOICES.keys() - {"view"}))
def test_every_option_that_a_challenge_can_assume_has_a_description(name):
    assert len(describe_options(Options.parse({name: CHOICES[name][-1]}))) == 1
