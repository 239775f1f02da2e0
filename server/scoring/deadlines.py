"""A challenge's schedule: opening, deadlines, extensions, late penalties, the freeze and the close."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Literal, NamedTuple

from gridarena.server.errors import ApiError, Forbidden
from gridarena.server.spec import parse_datetime
from gridarena.server.storage.models import Challenge, Member, Submission, Team, utc_now

Phase = Literal["upcoming", "open", "closing", "closed"]
_TEAM_KEY = "team"


class TeamPhase(NamedTuple):
    """The schedule of one team, which extensions can make different from the challenge's."""

    phase: Phase
    deadline: datetime | None
    closes_at: datetime | None
    late_penalty: float | None
    """The penalty of an upload that arrives now. None after the close."""


def get_deadline(challenge: Challenge, team: Team | None) -> datetime | None:
    """Return the latest of the challenge's deadline and the extensions of the team and its members."""
    deadline = challenge.spec.deadline
    if deadline is None or team is None:
        return deadline
    return max(filter(None, [deadline, team.extension, *(member.extension for member in team.members)]))


def compute_close_time(challenge: Challenge, deadline: datetime) -> datetime:
    return _add_days(challenge, deadline, challenge.spec.late_days)


def get_holder_key(holder: Team | Member) -> str:
    """Return the key of `holder` in `Submission.extensions`."""
    return _TEAM_KEY if isinstance(holder, Team) else str(holder.user_id)


def get_extensions(team: Team) -> dict[str, str]:
    """Return `Submission.extensions` for a new submission of `team`."""
    holders: list[Team | Member] = [team, *team.members]
    return {get_holder_key(holder): holder.extension.isoformat() for holder in holders if holder.extension}


def convert_team_extension(extensions: Mapping[str, str], members: Iterable[Member]) -> dict[str, str]:
    """Reassign the team's extension to `members`, so that it still covers a submission that moves with them."""
    converted = dict(extensions)
    if until := converted.pop(_TEAM_KEY, None):
        for key in map(get_holder_key, members):
            converted[key] = max(until, converted.get(key, until), key=datetime.fromisoformat)
    return converted


def compute_upload_penalty(challenge: Challenge, team: Team, arrival: datetime) -> float | None:
    """Return the fraction of its score that a new submission loses, per started day. None after the team's close."""
    return _compute_penalty(challenge, None if team.is_baseline else get_deadline(challenge, team), arrival)


def compute_submission_penalty(submission: Submission) -> float | None:
    """As `compute_upload_penalty`, but from `submission.extensions`, so that team changes do not affect it."""
    challenge, deadline = submission.challenge, submission.challenge.spec.deadline
    if deadline is None or submission.team.is_baseline:
        return 0.0
    extended = max([deadline, *map(datetime.fromisoformat, submission.extensions.values())])
    return _compute_penalty(challenge, extended, submission.created_at)


def check_open(challenge: Challenge, team: Team | None, arrival: datetime) -> None:
    spec = challenge.spec
    if spec.opens and arrival < spec.opens:
        raise Forbidden(f"{spec.title} opens on {format_local_time(challenge, spec.opens)}.")
    check_not_closed(challenge, team, arrival)


def check_not_closed(challenge: Challenge, team: Team | None, arrival: datetime | None = None) -> None:
    deadline = get_deadline(challenge, team)
    if deadline and (arrival or utc_now()) > (close_time := compute_close_time(challenge, deadline)):
        local_time = format_local_time(challenge, close_time)
        raise Forbidden(f"{challenge.spec.title} closed on {local_time}. An organiser can grant an extension.")


def is_closed(challenge: Challenge) -> bool:
    """Whether it has closed for every team, including extensions. Private results are visible from then on."""
    return challenge.closes_at is not None and utc_now() > challenge.closes_at


def are_variants_published(challenge: Challenge) -> bool:
    """Whether everyone may see its hidden and final tasks. A later extension hides them again."""
    return challenge.spec.publish_variants and is_closed(challenge)


def get_freeze_time(challenge: Challenge) -> datetime | None:
    """Return the start of the freeze, if the leaderboard is frozen now."""
    freeze = challenge.spec.freeze
    return freeze if freeze and utc_now() > freeze and not is_closed(challenge) else None


def get_phase(challenge: Challenge) -> str:
    spec, now = challenge.spec, utc_now()
    if spec.opens and now < spec.opens:
        return "upcoming"
    if is_closed(challenge):
        return "closed"
    return "closing" if spec.deadline and now > spec.deadline else "open"


def get_team_phase(challenge: Challenge, team: Team | None) -> TeamPhase:
    now, opens, deadline = utc_now(), challenge.spec.opens, get_deadline(challenge, team)
    penalty = compute_upload_penalty(challenge, team or Team(), now)
    phase: Phase = "open"
    if opens and now < opens:
        phase = "upcoming"
    elif deadline and now > deadline:
        phase = "closed" if penalty is None else "closing"
    return TeamPhase(phase, deadline, deadline and compute_close_time(challenge, deadline), penalty)


def parse_local_time(challenge: Challenge, text: str) -> datetime:
    try:
        return parse_datetime(text, challenge.spec.zone)
    except ValueError as error:
        raise ApiError(f"Invalid time: {error}.") from None


def format_local_time(challenge: Challenge, timestamp: datetime) -> str:
    return f"{timestamp.astimezone(challenge.spec.zone):%Y-%m-%d %H:%M} ({challenge.spec.timezone})"


def _add_days(challenge: Challenge, start: datetime, days: float) -> datetime:
    """Add calendar days in the challenge's time zone, where a daylight saving change makes one 23 or 25 hours long."""
    return (start.astimezone(challenge.spec.zone) + timedelta(days=days)).astimezone(UTC) if days else start


def _compute_penalty(challenge: Challenge, deadline: datetime | None, arrival: datetime) -> float | None:
    if deadline is None or arrival <= deadline:
        return 0.0
    if arrival > compute_close_time(challenge, deadline):
        return None
    days_late = next(days for days in count(1) if arrival <= _add_days(challenge, deadline, days))
    return min(1.0, round(challenge.spec.late_penalty * days_late, 12))
