import pytest
from server_site import make_challenge_toml

from gridarena.server.scoring import deadlines
from gridarena.server.storage.models import Challenge, Team


@pytest.mark.parametrize(
    ("due", "arrival", "penalty"),
    [
        ("2026-10-31 20:00", "2026-10-31 20:00", 0),
        ("2026-10-31 20:00", "2026-11-01 19:30", 0.1),  # This day has 25 hours,
        ("2026-10-31 20:00", "2026-11-01 20:01", 0.2),
        ("2026-10-31 20:00", "2026-11-03 20:00", 0.3),
        ("2026-10-31 20:00", "2026-11-03 20:01", None),
        ("2027-03-13 20:00", "2027-03-14 20:00", 0.1),  # and this one 23.
        ("2027-03-13 20:00", "2027-03-14 20:30", 0.2),
        ("2027-03-13 20:00", "2027-03-16 20:30", None),
    ],
)
def test_late_days_are_days_of_the_challenges_calendar(due, arrival, penalty):
    rules = f'timezone = "America/New_York"\ndeadline = {due}\nlate_days = 3\nlate_penalty = 0.1'
    challenge = Challenge(source=make_challenge_toml(rules))
    assert (
        deadlines.compute_upload_penalty(challenge, Team(), deadlines.parse_local_time(challenge, arrival)) == penalty
    )
