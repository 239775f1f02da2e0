"""The changes that participants can make to their own team.

Each is idempotent, because a repeated request is evaluated against the current state. Replaying a stored response
would keep secrets in the database, and would be wrong once another user had acted.
"""

from sqlalchemy import ColumnElement, exists, select

from gridarena.server.courses import moves, teams
from gridarena.server.errors import Conflict, NotFound
from gridarena.server.scoring import deadlines
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, Challenge, Member, Submission, Team, User
from gridarena.server.text import normalize_name, validate_name


def get_team_by_invite_code(db: Db, challenge: Challenge, code: str) -> Team:
    team = db.scalar(select(Team).filter_by(challenge_id=challenge.id, invite_code=teams.normalize_code(code)))
    if team is None or not team.members:
        raise NotFound("No team has that invitation code. A member finds the current one on their Team page.")
    return team


def join_team(db: Db, challenge: Challenge, user: User, code: str) -> None:
    with db.begin_write():
        team, own_team = get_team_by_invite_code(db, challenge, code), teams.ensure_membership(db, challenge, user)
        if team is own_team:
            return
        _raise_if_rejected(get_join_rejection_reason(db, challenge, own_team))
        if len(team.members) >= challenge.spec.team_size:
            raise Conflict(f"That team is full: teams here have at most {challenge.spec.team_size}.")
        if team.disqualified:
            raise Conflict("That team is disqualified, so nobody can join it.")
        # Otherwise a user with an extension could reopen the challenge for a team whose deadline has passed.
        deadlines.check_not_closed(challenge, team)
        moves.move_user(db, user, team)


def leave_team(db: Db, challenge: Challenge, user: User, team_id: int) -> None:
    """Move `user` to a new solo team. It does nothing if they are alone, or no longer in `team_id`."""
    with db.begin_write():
        team = teams.find_user_team(db, challenge, user)
        if team and team.id == team_id and len(team.members) > 1:
            _raise_if_rejected(get_team_lock_reason(challenge, team))
            db.log(challenge, f"Left the team {team.name}", team.member_ids)
            moves.move_user(db, user, teams.add_solo_team(db, challenge, user))


def remove_member(db: Db, challenge: Challenge, user: User, removed_user_id: int) -> None:
    """Move a teammate of `user` to a new solo team."""
    with db.begin_write():
        team = teams.find_user_team(db, challenge, user)
        if team and removed_user_id != user.id and removed_user_id in team.member_ids:
            member = team.members[team.member_ids.index(removed_user_id)]
            _raise_if_rejected(get_removal_rejection_reason(db, member))
            db.log(challenge, f"Removed {member.display_name} from the team {team.name}", team.member_ids)
            moves.move_user(db, member.user, teams.add_solo_team(db, challenge, member.user))


def rotate_invite_code(db: Db, challenge: Challenge, user: User, old_code: str) -> None:
    with db.begin_write():
        team = teams.ensure_membership(db, challenge, user)
        if team.invite_code == old_code:
            team.invite_code = teams.generate_code()


def get_team_lock_reason(challenge: Challenge, team: Team | None) -> str | None:
    """Return the reason that participants cannot change the members of `team`, or None."""
    if challenge.spec.team_size == 1:
        return "Only an organiser can change the teams of this challenge."
    if team and team.disqualified:
        return "Your team is disqualified, so only an organiser can change who is in it."
    if deadlines.get_team_phase(challenge, team).phase == "closed":
        return "The challenge has closed for your team, so only an organiser can change who is in it."
    return None


def get_join_rejection_reason(db: Db, challenge: Challenge, own_team: Team | None) -> str | None:
    """Two teams must not pool their scored submissions. Failed and cancelled ones do not count."""
    if (reason := get_team_lock_reason(challenge, own_team)) or own_team is None or not _has_submissions(db, own_team):
        return reason
    if len(own_team.members) > 1:
        return "Your team has already submitted. To join another, leave this one first."
    if _has_submissions(db, own_team, Submission.charge != "pending"):
        return "You have already submitted and have a score, so only an organiser can move you to another team."
    return "You have already submitted, and that upload is not finished. Cancel it to join another team."


def get_removal_rejection_reason(db: Db, member: Member) -> str | None:
    """A removed member loses the team's grade, so only an organiser can remove one who has a claim to it."""
    team = member.team
    if reason := get_team_lock_reason(team.challenge, team):
        return reason
    if deadlines.get_team_phase(team.challenge, team).phase == "closing":
        return "After the deadline only an organiser can remove someone."
    if member.roster_team and normalize_name(member.roster_team) == team.key:
        return f"The roster puts {member.user.name} in this team, so only an organiser can remove them."
    if _has_submissions(db, team, Submission.user_id == member.user_id, Submission.owner_id.is_(None)):
        return f"{member.user.name} has submitted for this team, so only an organiser can remove them."
    return None


def _has_submissions(db: Db, team: Team, *conditions: ColumnElement[bool]) -> bool:
    is_counted = Submission.status.in_(("scored", *UNFINISHED)) | (Submission.charge == "scored")
    return bool(db.scalar(select(exists().where(Submission.team_id == team.id, is_counted, *conditions))))


def _raise_if_rejected(reason: str | None) -> None:
    if reason:
        raise Conflict(reason)


def set_alias(db: Db, team: Team, alias: str) -> None:
    """Set the name that leaderboards show. An empty `alias` restores the team's own name."""
    new_alias = validate_name(alias, "A display name", 60) if alias.strip() else None
    with db.begin_write():
        others = db.scalars(select(Team).where(Team.challenge_id == team.challenge_id, Team.id != team.id))
        if new_alias and normalize_name(new_alias) in teams.collect_name_keys(others):
            raise Conflict(f"Another team is already called {new_alias!r}. Choose another name.")
        team.alias = new_alias
        team.challenge.revision += 1
