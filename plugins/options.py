"""The options that a user or a file may declare about how an agent is run."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gridarena.plugins.errors import OptionError, suggest_name

CHOICES = {
    "axes": ("cyx", "cxy", "xyc", "yxc"),
    "activation": ("relu", "tanh", "leaky_relu", "elu", "gelu", "silu"),
    "view": ("partial", "full"),
    "actions": ("greedy", "sample"),
    "encoding": ("raw", "objects", "onehot", "pixels", "scene"),
    "direction": ("none", "first", "last"),
    "extractor": ("guide",),
    "output": ("raw", "tanh", "tanh_rescaled"),
}
OPTION_NAMES = (*CHOICES, "scale", "action_map", "entry_point")
NETWORK_OPTIONS = ("axes", "scale", "encoding", "direction", "activation", "extractor")
"""The options that have no effect on an agent that takes the unchanged observation."""
_MAX_ACTIONS = 256
_ENTRY_POINT = re.compile(r"([\w./()-]{1,120}:)?(?!\d)\w{1,60}(\.(?!\d)\w{1,60})?")
_LABEL_ATTRIBUTE, _CUSTOM_LABEL = "gridarena_options", "custom"

_AXES = {"c": "channel", "x": "x", "y": "y"}
_EXAMPLES = {"cyx": "image.T", "cxy": "image.transpose(2, 0, 1)", "xyc": "image", "yxc": "image.transpose(1, 0, 2)"}
_ACTIVATIONS = {
    "relu": "ReLU",
    "tanh": "tanh",
    "leaky_relu": "leaky ReLU",
    "elu": "ELU",
    "gelu": "GELU",
    "silu": "SiLU",
}
_ENCODINGS = {"objects": "the object's code alone", "onehot": "its codes one-hot", "pixels": "a tile of pixels"}
_OUTPUTS = {
    "raw": "the network's output as it is",
    "tanh": "the tanh of the network's output",
    "tanh_rescaled": "the tanh of the network's output, stretched to the bounds of the task's actions",
}


@dataclass(frozen=True)
class Options:
    """None means undeclared: the file, its format, calibration or the challenge decides."""

    axes: str | None = None
    """Order of the image's axes as the network takes them. Minigrid's own is xyc."""
    scale: float | tuple[float, ...] | None = None
    """What the image's values are divided by: one number, or one for each channel."""
    activation: str | None = None
    view: str | None = None
    actions: str | None = None
    encoding: str | None = None
    """How a cell is encoded: its three codes, its object's code alone, the codes one-hot, or a tile of pixels.

    "scene" is for exported files that render the whole grid themselves.
    """
    direction: str | None = None
    """Where the one-hot direction joins the flattened image."""
    action_map: tuple[int, ...] | None = None
    """The task's action that each of the network's outputs stands for."""
    extractor: str | None = None
    """"guide" says that convolutions are joined as in Minigrid's training guide."""
    output: str | None = None
    """What converts the network's output to a continuous action: nothing, tanh, or tanh rescaled to the bounds."""
    entry_point: str | None = None
    """The code that chooses an action, as `module:Class.method`. Parts that are unambiguous may be left out."""

    @classmethod
    def parse(cls, values: Mapping[str, Any] | Options | None) -> Options:
        """Parse options leniently, as in `axes="(C,y,x)"`, `scale="/255"` or `activation="LeakyReLU"`.

        Raises:
            OptionError: A name is unknown or repeated, or a value is invalid.
        """
        if isinstance(values, Options):
            return values
        if not isinstance(values or {}, Mapping):
            raise OptionError(f'Options are a dict such as {{"axes": "cxy", "scale": 255}}, not {values!r:.80}.')
        parsed: dict[str, Any] = {}
        for key, value in (values or {}).items():
            name = str(key).strip().lower().replace("-", "_")
            if name not in OPTION_NAMES:
                raise OptionError(
                    f"Unknown option {key!r}.{suggest_name(name, OPTION_NAMES)} Options: {', '.join(OPTION_NAMES)}."
                )
            if value is not None:
                parsed_value = _parse_value(name, value)
                if parsed.setdefault(name, parsed_value) != parsed_value:
                    raise OptionError(f"Option {name} is given twice, with different values.")
        return cls(**parsed)

    def to_dict(self) -> dict[str, Any]:
        """Return the declared options, with JSON's types."""
        declared = {name: value for name, value in vars(self).items() if value is not None}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in declared.items()}

    def with_defaults(self, defaults: Options) -> Options:
        """Return these options, with the undeclared ones taken from `defaults`."""
        return Options(**vars(defaults) | {name: value for name, value in vars(self).items() if value is not None})


def format_option_value(value: Any) -> str:
    """Return an option's value as it is written on a command line."""
    if isinstance(value, list | tuple):
        return ",".join(map(format_option_value, value))
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def format_options(options: Mapping[str, Any], flag: str = "") -> str:
    """Return a string such as `axes=cxy scale=255`, with `flag` before each option."""
    return " ".join(f"{flag} {name}={format_option_value(value)}".lstrip() for name, value in options.items())


def describe_options(options: Options) -> list[str]:
    """Return one sentence for each declared option, for the rules of a challenge."""
    sentences = []
    if axes := options.axes:
        order = ", ".join(_AXES[axis] for axis in axes)
        sentences.append(f"The image's axes are in the order {order}, as {_EXAMPLES[axes]} gives them.")
    if options.scale:
        divided = (
            "not divided by anything" if options.scale == 1 else f"divided by {format_option_value(options.scale)}"
        )
        sentences.append(f"The image's values are {divided}.")
    if options.encoding:
        sentences.append(f"Each cell is given as {_ENCODINGS.get(options.encoding, 'its three codes')}.")
    if options.direction in ("first", "last"):
        position = "before" if options.direction == "first" else "after"
        sentences.append(f"Where the input has room for it, the one-hot direction comes {position} the image.")
    if options.activation:
        sentences.append(f"A file of bare weights gets {_ACTIVATIONS[options.activation]} between its layers.")
    if options.extractor:
        sentences.append("Convolutions are joined as in Minigrid's training guide.")
    if options.action_map:
        sentences.append(f"The outputs stand for the actions {format_option_value(options.action_map)}.")
    if options.output:
        sentences.append(f"A continuous action is {_OUTPUTS[options.output]}.")
    if options.actions:
        selection = "is sampled from its scores" if options.actions == "sample" else "is the one with the best score"
        sentences.append(f"The action {selection}.")
    return sentences


def label_spaces(envs: Any, input_options: Options | None, task_options: Options) -> None:
    """Record on the spaces of `make_vec` how its observations and actions are transformed.

    Stable-Baselines3 saves a space's attributes as JSON, so its zip declares its own options and still loads without
    GridArena. A wrapper that changes observations has its own space, which correctly lacks the label. With None for
    `input_options`, the labels say that no options describe the input.
    """
    if input_options is not None:
        setattr(envs.single_observation_space, _LABEL_ATTRIBUTE, input_options.to_dict())
    label = _CUSTOM_LABEL if input_options is None else task_options.to_dict()
    setattr(envs.single_action_space, _LABEL_ATTRIBUTE, label)


def read_space_label(attributes: Mapping[str, Any]) -> Options | None:
    """Return the options in the attributes of a space, or None if no options describe its input."""
    label = attributes.get(_LABEL_ATTRIBUTE)
    return None if label == _CUSTOM_LABEL else Options.parse(label)


def _parse_value(name: str, value: object) -> Any:
    if name == "scale":
        return _parse_scale(value)
    if name == "entry_point":
        return _parse_entry_point(value)
    return _parse_action_map(value) if name == "action_map" else _parse_choice(name, value)


def _parse_choice(name: str, value: object) -> str:
    def normalize(text: object) -> str:
        return "".join(filter(str.isalnum, str(text).lower()))

    if isinstance(value, str) and value in CHOICES[name]:
        return value
    for choice in CHOICES[name]:
        if normalize(choice) == normalize(value):
            return choice
    raise OptionError(f"Option {name} cannot be {value!r}. Choose from {', '.join(CHOICES[name])}.")


def _parse_entry_point(value: object) -> str:
    if not isinstance(value, str) or not _ENTRY_POINT.fullmatch(text := value.strip().removesuffix("()")):
        raise OptionError(
            f"Option entry_point cannot be {value!r:.200}. Give module:Class.method, such as "
            "agent:DQNAgent.select_action, or module:function."
        )
    return text


def _parse_numbers(value: Any) -> list[float]:
    """Parse a number, a sequence or a string such as "/[10, 5, 2]". Return [] for anything else."""
    text = str(value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, range) else value)
    text = text.strip().lower().replace("raw", "1").removeprefix("1/").removeprefix("/").strip("[]() ")
    try:
        return [float(part) for part in re.split(r"\s*,\s*|\s+", text)]
    except ValueError:
        return []


def _parse_scale(value: object) -> float | tuple[float, ...]:
    numbers = _parse_numbers(value)
    if len(numbers) not in (1, 3) or not all(1 <= number < math.inf for number in numbers):
        raise OptionError(
            f"Option scale cannot be {value!r}. Give the number that the image is divided by, such as 1, 10 or 255, "
            "or one for each of its three channels, such as 10,5,2."
        )
    return numbers[0] if len(set(numbers)) == 1 else tuple(numbers)


def _parse_action_map(value: object) -> tuple[int, ...]:
    numbers = _parse_numbers(value)
    if not 1 < len(numbers) <= _MAX_ACTIONS or not all(number in range(_MAX_ACTIONS) for number in numbers):
        raise OptionError(
            f"Option action_map cannot be {value!r}. Give the task's action for each output, such as 0,1,2,5."
        )
    return tuple(map(int, numbers))
