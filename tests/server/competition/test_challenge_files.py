"""Parsing and validating a challenge's TOML."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from server_site import make_challenge_toml

from gridarena.server.errors import ApiError
from gridarena.server.spec import parse_spec

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("toml_value", "expected"),
    [
        ("2030-07-01", datetime(2030, 7, 1, 21, 59, 59, 999999, UTC)),
        ('"2030-01-01"', datetime(2030, 1, 1, 22, 59, 59, 999999, UTC)),
        ("2030-07-01 17:00:00", datetime(2030, 7, 1, 15, tzinfo=UTC)),
        ("2030-07-01 17:00", datetime(2030, 7, 1, 15, tzinfo=UTC)),
        ("2030-07-01T9:30  # in the morning", datetime(2030, 7, 1, 7, 30, tzinfo=UTC)),
        ('"2030-07-01 17:00"', datetime(2030, 7, 1, 15, tzinfo=UTC)),
        ("2030-07-01T17:00:00Z", datetime(2030, 7, 1, 17, tzinfo=UTC)),
    ],
)
def test_dates_are_parsed_in_the_challenges_time_zone(toml_value, expected):
    spec = parse_spec(make_challenge_toml(f'deadline = {toml_value}\ntimezone = "Europe/Paris"\nopens = 2029-01-01'))
    assert (spec.deadline, spec.opens) == (expected, datetime(2028, 12, 31, 23, tzinfo=UTC))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (make_challenge_toml("dedline = 2030-01-01"), "Did you mean deadline"),
        (make_challenge_toml('deadline = "01/02/2030"'), "Write it as 2030-05-31"),
        (make_challenge_toml('timezone = "Europe/Pari"'), "Did you mean Europe/Paris"),
        (make_challenge_toml("deadline = 2030-01-01\nlate_days = 1\nlate_penalty = 10"), "late_penalty"),
        (make_challenge_toml("[quota]\ndeadline = 2030-01-01"), "quota: unknown key 'deadline'"),
        (make_challenge_toml('agents = ["onx"]'), "Did you mean onnx"),
        (make_challenge_toml(env="MiniGrid-DoorKey-6x6"), "MiniGrid-DoorKey-6x6-v0"),
        (
            make_challenge_toml("deadline = 01/02/2030"),
            "That line is 'deadline = 01/02/2030'. Write a date as 2030-05-31",
        ),
        (
            make_challenge_toml("deadline = 2030-01-01\n[thresholds]\nlate_days = 1"),
            r"late_days is below \[thresholds\]",
        ),
        (make_challenge_toml("thresholds = { pass = 80 }"), "no score here can be above 1. For 80%, write 0.8"),
        (make_challenge_toml("points = 0"), "points.*greater than 0"),
        (make_challenge_toml("points = inf"), "points.*finite"),
        (make_challenge_toml("full_marks = 100"), "full_marks is 100"),
        (make_challenge_toml("deadline = 2030-01-01\nfreeze = 2030-01-02"), "freeze must not come after the deadline"),
        ("slug = ", "not valid TOML"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_invalid_challenge_is_rejected_with_its_cause(site, source, cause):
    with pytest.raises(ApiError, match=cause):
        site.save_challenge(source)
    assert site.anonymous.get("/challenges/course")["version"] == 1


def test_points_default_to_100():
    assert parse_spec(make_challenge_toml()).points == 100


def test_points_do_not_change_the_version():
    default, changed = parse_spec(make_challenge_toml()), parse_spec(make_challenge_toml("points = 12.5"))
    assert changed.points == 12.5
    assert default.get_scoring_rules() == changed.get_scoring_rules()


def test_the_shipped_challenge_files_load(site):
    for path in [*ROOT.glob("examples/course.toml"), ROOT / "server/competition/new_challenge.toml"]:
        site.save_challenge(path.read_text().replace("_seeds = 1000", "_seeds = 10"))
    assert site.add_user("admin", "admin").get("/challenges")["total"] == 3
