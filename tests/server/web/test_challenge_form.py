import pytest
from server_site import make_challenge_toml
from werkzeug.datastructures import MultiDict

from gridarena.server.errors import ApiError
from gridarena.server.spec import parse_spec
from gridarena.server.web.admin.challenge_form import ChallengeForm

SOURCE = """# A comment.
slug = "course"
title = "Course"
agents = ["onnx", "table"]
deadline = 2030-05-31 17:00:00
tasks = [{ env = "CartPole-v1", kwargs = { max_episode_steps = 20 } }]
thresholds = { pass = 10 }
"""


def submit_form(source, changes):
    """Return the TOML after submitting the form as it is rendered, with `changes`. A browser omits unchecked boxes."""
    fields = ChallengeForm(source).data | changes
    formdata = MultiDict(
        {name: "y" if value is True else value for name, value in fields.items() if value is not False}
    )
    return ChallengeForm(source, formdata).build_toml()


def test_a_task_is_hidden_and_opened_again():
    changes = {"task.1.name": "CartPole-v1", "task.1.visibility": "hidden", "task.1.label": "Longer"}
    source = submit_form(SOURCE, changes | {"attachments": "required"})
    spec = parse_spec(source)
    assert ([task.label for task in spec.hidden_tasks], spec.attachments) == (["Longer"], "required")
    assert parse_spec(submit_form(source, {"task.0.value": ""})).hidden_tasks == spec.hidden_tasks
    assert parse_spec(submit_form(source, {"task.1.visibility": "open"})).hidden_tasks == []


@pytest.mark.parametrize("source", [SOURCE, make_challenge_toml()])
def test_an_unchanged_form_leaves_the_source_unchanged(source):
    assert submit_form(source, {}) == source


def test_a_success_threshold_round_trips():
    changed = submit_form(SOURCE, {"task.0.success_threshold": "19.5"})
    assert parse_spec(changed).tasks[0].arguments == {"max_episode_steps": 20, "success_threshold": 19.5}
    assert ChallengeForm(changed).data["task.0.success_threshold"] == "19.5"
    assert parse_spec(submit_form(changed, {"task.0.success_threshold": ""})) == parse_spec(SOURCE)


@pytest.mark.parametrize(
    ("changes", "key", "expected"),
    [
        ({"agents": " sb3,onnx "}, "agents", ["sb3", "onnx"]),
        ({"agents": ""}, "agents", None),
        ({"deadline": ""}, "deadline", None),
        ({"baselines": False}, "baselines", False),
        ({"visibility": "public"}, "visibility", "public"),
        ({"zero_marks": "0", "full_marks": "15.5"}, "full_marks", 15.5),
        (
            {"grade.0.name": "", "grade.0.value": "", "grade.2.name": "top", "grade.2.value": "0"},
            "thresholds",
            {"top": 0},
        ),
    ],
)
def test_a_changed_field_sets_its_key(changes, key, expected):
    assert getattr(parse_spec(submit_form(SOURCE, changes)), key) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"team_size": "two"}, "team_size"),
        ({"deadline": "31/05/2030"}, "deadline"),
        ({"grade.1.value": "5"}, "A grade needs a name"),
        ({"grade.1.name": "top"}, "thresholds.top"),
        ({"task.0.value": "max_episode_steps: 3"}, "the arguments of CartPole-v1"),
    ],
)
def test_invalid_text_gives_an_error_that_names_the_field(changes, message):
    with pytest.raises(ApiError, match=message):
        parse_spec(submit_form(SOURCE, changes))
