"""Teams: their names, disqualifications and extensions. Each member of a challenge is in one team, at first solo."""

import re
import secrets
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import count

from sqlalchemy import Text, bindparam, cast, select
from sqlalchemy.orm import joinedload, selectinload

from gridarena.server.accounts.details import get_default_team_name
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import ApiError, Conflict, Forbidden
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Member, Removal, Standing, Submission, Team, User
from gridarena.server.text import normalize_name, validate_name

_CODE_ALPHABET = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"
_SELECT_USER_TEAM = (
    select(Team).join(Member).where(Member.challenge_id == bindparam("challenge"), Member.user_id == bindparam("user"))
)


def find_user_team(db: Db, challenge: Challenge, user: User) -> Team | None:
    return db.scalar(_SELECT_USER_TEAM, {"challenge": challenge.id, "user": user.id})


def find_member(db: Db, challenge: Challenge, user: User) -> Member | None:
    return db.scalar(select(Member).filter_by(challenge_id=challenge.id, user_id=user.id))


def get_members_by_user_id(db: Db, challenge: Challenge) -> dict[int, Member]:
    query = select(Member).where(Member.challenge_id == challenge.id).order_by(Member.id)
    query = query.options(joinedload(Member.team), joinedload(Member.user))
    return {member.user_id: member for member in db.scalars(query)}


def find_team(db: Db, challenge: Challenge, name: str, *, is_baseline: bool = False) -> Team | None:
    key = normalize_name(name)
    return db.scalar(select(Team).filter_by(challenge_id=challenge.id, is_baseline=is_baseline, key=key))


def list_teams(db: Db, challenge: Challenge, *, with_members: bool = False) -> Sequence[Team]:
    query = select(Team).where(Team.challenge_id == challenge.id, ~Team.is_baseline).order_by(Team.key)
    if with_members:
        query = query.options(selectinload(Team.members).joinedload(Member.user))
    return db.scalars(query).all()


def build_team(challenge: Challenge, name: str, *, is_baseline: bool = False) -> Team:
    """Return a team that is not in the session yet, so that many can be inserted at once."""
    name = validate_team_name(name)
    key, code = normalize_name(name), generate_code()
    return Team(challenge_id=challenge.id, name=name, key=key, invite_code=code, is_baseline=is_baseline)


def add_team(db: Db, challenge: Challenge, name: str, *, is_baseline: bool = False) -> Team:
    db.add(team := build_team(challenge, name, is_baseline=is_baseline))
    db.flush()
    return team


def add_solo_team(db: Db, challenge: Challenge, user: User) -> Team:
    """Add an empty team that is named after `user`."""
    stem = get_default_team_name(user.name)
    return add_team(db, challenge, make_unique_name(stem, _get_used_keys(db, challenge, stem)))


def ensure_membership(db: Db, challenge: Challenge, user: User) -> Team:
    """Return the user's team, adding them as a guest if needed. A user whom an organiser removed is Forbidden."""
    with db.begin_write():
        team = find_user_team(db, challenge, user)
        if team is None:
            if db.scalar(select(Removal.id).filter_by(challenge_id=challenge.id, user_id=user.id)):
                raise Forbidden(f"You were removed from {challenge.spec.title}. An organiser can add you again.")
            team = add_solo_team(db, challenge, user)
            db.add(Member(challenge_id=challenge.id, user=user, team=team, is_guest=True))
    return team


def generate_code() -> str:
    base = len(_CODE_ALPHABET)
    number = secrets.randbelow(base**12)
    return normalize_code("".join(_CODE_ALPHABET[number // base**position % base] for position in range(12)))


def normalize_code(raw: str) -> str:
    letters = "".join(filter(str.isalnum, raw.upper()))
    return f"{letters[:4]}-{letters[4:8]}-{letters[8:]}"


def validate_team_name(name: str) -> str:
    return validate_name(name, "A team's name", 90)


def make_unique_name(stem: str, used_keys: Container[str]) -> str:
    """Return `stem`, with the lowest numeric suffix that makes its key unused."""
    names = (stem if number == 1 else f"{stem} {number}" for number in count(1))
    return next(name for name in names if normalize_name(name) not in used_keys)


def set_unique_name(team: Team, stem: str, used_keys: set[str]) -> None:
    """Rename `team` to `stem` or a numbered variant, and add the new key to `used_keys`."""
    team.name = make_unique_name(stem, used_keys)
    team.key = normalize_name(team.name)
    used_keys.add(team.key)
    team.challenge.revision += 1


def collect_name_keys(teams: Iterable[Team]) -> set[str]:
    return {normalize_name(name) for team in teams for name in (team.name, team.alias) if name}


def _get_used_keys(db: Db, challenge: Challenge, stem: str, excluded_team: Team | None = None) -> set[str]:
    """Return the keys that can collide with `stem`: all aliases, and the names that begin with it."""
    query = select(Team).where(Team.challenge_id == challenge.id, ~Team.is_baseline)
    query = query.where(Team.key.startswith(normalize_name(stem), autoescape=True) | Team.alias.is_not(None))
    return collect_name_keys(team for team in db.scalars(query) if team is not excluded_team)


def rename_team(db: Db, team: Team, name: str, plan: Plan, leaver_ids: Sequence[int] = ()) -> None:
    """`leaver_ids` are the former members whom the old name identifies. They are subjects of the log entry."""
    name = validate_team_name(name)
    with db.begin_write():
        used_keys = _get_used_keys(db, team.challenge, name, excluded_team=team)
        if normalize_name(name) in used_keys:
            raise Conflict(f"Another team is already called {name!r}. To join the two, move their members.")
        if name != team.name:
            plan.changed.append(message := f"The team {team.name} is renamed {name}")
            set_unique_name(team, name, used_keys)
            db.log(team.challenge, message, [*_find_subject_ids(db, team), *leaver_ids])


def release_leaver_names(
    db: Db, former_teams: Mapping[User, Team], plan: Plan, requested_keys: Container[str] = ()
) -> None:
    """Rename a team after a remaining member, so that no leaderboard shows it under the name of a user who left.

    Call it inside `begin_write()`, after the users have left. A name from a roster or in `requested_keys` is kept.
    """
    for user, team in former_teams.items():
        if not team.members:
            continue
        if team.alias and _is_named_after(team.alias, user):
            plan.changed.append(f"The team {team.name} loses its alias {team.alias}, which names a former member")
            team.alias = None
            team.challenge.revision += 1
        is_named_after_member = (_is_named_after(team.name, member.user) for member in team.members)
        if _has_default_name(team, user, requested_keys) and not any(is_named_after_member):
            _rename_after(db, team, team.members[0].user, plan, [user.id])
            new_team = find_user_team(db, team.challenge, user)
            if new_team and len(new_team.members) == 1 and _has_default_name(new_team, user, requested_keys):
                _rename_after(db, new_team, user, plan)


def _is_named_after(name: str, user: User) -> bool:
    """Return whether `add_solo_team` can give this name to the team of `user`."""
    stem_key = normalize_name(get_default_team_name(user.name))
    return bool(re.fullmatch(rf"{re.escape(stem_key)}( \d+)?", normalize_name(name)))


def _has_default_name(team: Team, user: User, requested_keys: Container[str]) -> bool:
    roster_keys = {normalize_name(member.roster_team or "") for member in team.members}
    return _is_named_after(team.name, user) and team.key not in requested_keys and team.key not in roster_keys


def _rename_after(db: Db, team: Team, user: User, plan: Plan, leaver_ids: Sequence[int] = ()) -> None:
    stem = get_default_team_name(user.name)
    rename_team(db, team, make_unique_name(stem, _get_used_keys(db, team.challenge, stem, team)), plan, leaver_ids)


def set_disqualification(db: Db, team: Team, reason: str | None, plan: Plan) -> None:
    """Disqualify `team`. A `reason` of None reinstates it."""
    reason = None if reason is None else validate_name(reason, "The reason", 500)
    with db.begin_write():
        if reason != team.disqualified:
            message = f"Disqualified {team.name}: {reason}" if reason else f"Reinstated {team.name}"
            plan.changed.append(message)
            team.disqualified = reason
            standings.refresh(db, team)
            db.log(team.challenge, message, _find_subject_ids(db, team))


def remove_empty_team_standings(db: Db, team: Team, plan: Plan) -> None:
    """Release 0.1.0 kept the rank of a team without members, and a migration must not change a leaderboard."""
    with db.begin_write():
        if not team.members and db.scalar(select(Standing.board).where(Standing.team_id == team.id)):
            plan.changed.append(message := f"Took {team.name} off the boards, since it has no members")
            standings.refresh(db, team)
            db.log(team.challenge, message, _find_subject_ids(db, team))


def _find_subject_ids(db: Db, team: Team) -> Sequence[int]:
    """Return the subjects of a log entry about `team`: its members or, if it has none, its removed members."""
    return team.member_ids or db.scalars(select(Removal.user_id).filter_by(team_id=team.id)).all()


def set_extension(db: Db, holder: Member | Team, until: str, plan: Plan) -> None:
    """Extend the deadline of `holder`. An empty `until` removes the extension, and for a team its members' too."""
    with db.begin_write():
        team = holder if isinstance(holder, Team) else holder.team
        name = f"the team {team.name}" if holder is team else holder.display_name
        challenge, deadline = team.challenge, team.challenge.spec.deadline
        if deadline is None:
            raise Conflict(f"{challenge.slug} has no deadline to extend.")
        format_time = partial(deadlines.format_local_time, challenge)
        extension = deadlines.parse_local_time(challenge, until) if until.strip() else None
        if extension and extension <= deadline:
            raise ApiError(f"An extension must end after the deadline, {format_time(deadline)}.")
        clears_all = extension is None and (holder is team or len(team.members) == 1)
        if _apply_extension(db, team, [team, *team.members] if clears_all else [holder], extension):
            message = f"Set the deadline of {name} to {format_time(extension or deadline)}"
            plan.changed.append(message if extension else f"Took away the extension of {name}")
            db.log(challenge, plan.changed[-1], team.member_ids if isinstance(holder, Team) else [holder.user_id])
        effective_deadline = deadlines.get_deadline(challenge, team) or deadline
        if effective_deadline > (extension or deadline):
            others = [member.display_name for member in team.members if member.extension == effective_deadline]
            plan.warnings.append(
                f"The team {team.name} still has until {format_time(effective_deadline)}, "
                f"by the extension of {', '.join(others) or 'the team itself'}."
            )


def _apply_extension(db: Db, team: Team, holders: list[Member | Team], new_deadline: datetime | None) -> bool:
    """Update `holders` and the submissions that they cover, also in a former team. Return whether any changed."""
    is_change = any(holder.extension != new_deadline for holder in holders)
    for holder in holders:
        holder.extension = new_deadline
    keys = {deadlines.get_holder_key(holder) for holder in holders}
    personal = keys - {deadlines.get_holder_key(team)}
    may_be_covered = (Submission.team_id == team.id) | (cast(Submission.extensions, Text) != "{}")
    regraded = set()
    for submission in db.scalars(select(Submission).filter_by(challenge_id=team.challenge_id).where(may_be_covered)):
        affected = keys if submission.team_id == team.id else personal & submission.extensions.keys()
        unaffected = {key: until for key, until in submission.extensions.items() if key not in affected}
        extensions = unaffected | (dict.fromkeys(affected, new_deadline.isoformat()) if new_deadline else {})
        if extensions != submission.extensions:
            submission.extensions = extensions
            regraded.add(submission.team)
    standings.update_penalties(db, team.challenge, regraded)
    return is_change or bool(regraded)
