"""Enrols users in a course or a challenge, removes them, and looks them up by name."""

from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Select, delete, insert, select
from sqlalchemy.orm import joinedload

from gridarena.server.accounts import auth
from gridarena.server.courses import courses, moves, teams
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.team_assignment import NO_TEAM, assign_teams
from gridarena.server.errors import Conflict, Forbidden, NotFound
from gridarena.server.scoring import standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Course, Member, Removal, Student, Submission, Team, User
from gridarena.server.text import normalize_line, normalize_name


def select_enrolled_ids(scope: Scope) -> Select[int]:
    if isinstance(scope, Course):
        return select(Student.user_id).where(Student.course_id == scope.id)
    return select(Member.user_id).where(Member.challenge_id == scope.id)


def list_enrolled_users(db: Db, scope: Scope) -> Sequence[User]:
    return db.scalars(select(User).where(User.id.in_(select_enrolled_ids(scope))).order_by(User.key)).all()


def get_removed_ids(db: Db, scope: Scope) -> set[int]:
    """Return the ids of the users whom an organiser removed and has not enrolled again."""
    challenge_ids = [challenge.id for challenge in courses.list_roster_challenges(db, scope)]
    return set(db.scalars(select(Removal.user_id).where(Removal.challenge_id.in_(challenge_ids))))


def enrol_users(
    db: Db, scope: Scope, users: Collection[User], plan: Plan, team_names: Mapping[Challenge, Mapping[User, str]] = {}
) -> None:
    """Add `users` to the roster and to each challenge that shares it, in solo teams unless `team_names` has theirs."""

    def filter_unenrolled(target: Scope) -> list[User]:
        enrolled_ids = set(db.scalars(select_enrolled_ids(target)))
        return [user for user in users if user.id not in enrolled_ids]

    with db.begin_write():
        courses.check_not_archived(scope)
        if isinstance(course := courses.get_roster_scope(scope), Course) and (newcomers := filter_unenrolled(course)):
            db.execute(insert(Student), [{"course_id": course.id, "user_id": user.id} for user in newcomers])
        for challenge in courses.list_roster_challenges(db, scope):
            _restore_removed_members(db, challenge, {user.id for user in users})
            _clear_guest_flags(db, challenge, users)
            if assignments := {**dict.fromkeys(filter_unenrolled(challenge), NO_TEAM), **team_names.get(challenge, {})}:
                assign_teams(db, challenge, assignments, plan, is_roster=True)


def _clear_guest_flags(db: Db, challenge: Challenge, users: Collection[User]) -> None:
    user_ids = {user.id for user in users}
    for guest in db.scalars(select(Member).where(Member.challenge_id == challenge.id, Member.is_guest)):
        guest.is_guest = guest.user_id not in user_ids


def _restore_removed_members(db: Db, challenge: Challenge, user_ids: set[int]) -> None:
    """Return each removed user to their former team, and so to its submissions."""
    for removal in db.scalars(select(Removal).where(Removal.challenge_id == challenge.id)).all():
        if removal.user_id in user_ids:
            team = db.get(Team, removal.team_id or 0) or teams.add_solo_team(db, challenge, removal.user)
            preserved = {"extension": removal.extension, "roster_team": removal.roster_team}
            db.add(Member(challenge_id=challenge.id, user=removal.user, team=team, **preserved))
            db.delete(removal)
            standings.refresh(db, team)
            standings.update_close_time(db, challenge)


def remove_users(db: Db, scope: Scope, users: Collection[User], plan: Plan) -> None:
    """Remove `users` from the roster and from each challenge that shares it. Accounts and submissions are kept."""
    with db.begin_write():
        roster_scope, ids = courses.get_roster_scope(scope), [user.id for user in users]
        enrolled = set(db.scalars(select_enrolled_ids(roster_scope)))
        removed = {user.id: user.name for user in users if user.id in enrolled}
        if isinstance(roster_scope, Course):
            db.execute(delete(Student).where(Student.course_id == roster_scope.id, Student.user_id.in_(ids)))
        for challenge in courses.list_roster_challenges(db, scope):
            removed |= _remove_members(db, challenge, ids, plan)
        auth.revoke_unenrolled_links(db, removed)
        for user in users:
            if user.id in removed:
                plan.removed.append(f"{removed[user.id]}, from {courses.get_title(roster_scope)}")
                db.log(roster_scope, f"Removed {removed[user.id]}", [user.id])


def _remove_members(db: Db, challenge: Challenge, user_ids: list[int], plan: Plan) -> dict[int, str]:
    """Return the display name of each removed member, by user id."""
    conditions = (Member.challenge_id == challenge.id, Member.user_id.in_(user_ids))
    members = db.scalars(select(Member).where(*conditions).options(joinedload(Member.team))).all()
    former_teams = {member.user: member.team for member in members}
    names = {member.user_id: member.display_name for member in members}
    for member in members:
        preserved = {"team_id": member.team_id, "extension": member.extension, "roster_team": member.roster_team}
        db.add(Removal(challenge_id=challenge.id, user_id=member.user_id, is_guest=member.is_guest, **preserved))
    db.execute(delete(Member).where(*conditions))
    ids_with_submissions = set(db.scalars(select(Submission.team_id).filter_by(challenge_id=challenge.id).distinct()))
    needed_ids = ids_with_submissions | set(db.scalars(select(Member.team_id).filter_by(challenge_id=challenge.id)))
    unused_teams = []
    for team in set(former_teams.values()):
        team.invite_code = teams.generate_code()
        db.expire(team, ["members"])
        if team.id in ids_with_submissions:
            standings.refresh(db, team)
        if not (team.id in needed_ids or team.disqualified or team.extension):
            unused_teams.append(team)
    teams.release_leaver_names(db, former_teams, plan)
    moves.delete_teams(db, unused_teams)
    standings.update_close_time(db, challenge)
    return names


def set_join_code(db: Db, scope: Scope, *, enabled: bool) -> None:
    with db.begin_write():
        roster_scope = courses.get_roster_scope(scope)
        roster_scope.join_code = teams.generate_code() if enabled else None
        db.log(roster_scope, "Made a new join code" if enabled else "Turned the join code off")


def get_scope_by_join_code(db: Db, code: str) -> Scope:
    normalized = teams.normalize_code(code)
    course = db.scalar(select(Course).where(Course.join_code == normalized))
    if found := course or db.scalar(select(Challenge).where(Challenge.join_code == normalized)):
        return found
    raise NotFound("That join code is not in use. Ask your organiser for the current one.")


def join_scope(db: Db, scope: Scope, user: User) -> None:
    """Enrol `user`, who has entered the scope's join code."""
    with db.begin_write():
        if user.id in get_removed_ids(db, scope):
            raise Forbidden(f"You were removed from {courses.get_title(scope)}. An organiser can add you again.")
        if isinstance(scope, Course) and user.id not in set(db.scalars(select_enrolled_ids(scope))):
            db.add(Student(course_id=scope.id, user_id=user.id))
        for challenge in courses.list_roster_challenges(db, scope):
            teams.ensure_membership(db, challenge, user)
            _clear_guest_flags(db, challenge, [user])


def reject_rostered_identifier(db: Db, scope: Scope, identifier: str) -> None:
    """Raise Conflict if `identifier`, a new user name sent with a join code, matches an account without a password.

    A whole class knows the join code and each other's email addresses, so these must not authenticate anyone.
    """
    user = auth.find_user(db, identifier) or _find_rostered_user(db, scope, identifier)
    if user and user.oidc_subject and not user.password_hash:
        raise Conflict("That account uses single sign-on. Sign in with it first, and then enter the join code.")
    if user and not user.password_hash:
        raise Conflict(
            f"An account is already waiting for {normalize_line(identifier)}, and a join code cannot open it. If it is "
            "yours, use the password link that your organiser sent, or ask them for a new one: a second account's "
            "scores would not count for you. If you are someone else, choose another name."
        )


def _find_rostered_user(db: Db, scope: Scope, identifier: str) -> User | None:
    """Return an enrolled user without a password whose student ID, full name or email local part is `identifier`."""
    key = normalize_name(identifier)
    query = select(User).where(User.id.in_(select_enrolled_ids(scope)), User.password_hash.is_(None))
    for user in db.scalars(query).all():
        local_part = (user.email or "").partition("@")[0]
        if key and key in (normalize_name(user.student_id), normalize_name(user.full_name), local_part):
            return user
    return None


def resolve_user(db: Db, scope: Scope, name: str) -> User:
    """Return the enrolled user whose student ID, email or user name is `name`. An ambiguous name is a Conflict."""
    if user := _find_enrolled_user(db, scope, name):
        return user
    raise NotFound(f"Nobody in {scope.slug} has the user name, email or student ID {name!r}.")


def resolve_member_or_team(db: Db, challenge: Challenge, name: str) -> Member | Team:
    """Return the member or the team with `name`. The prefixes `person:` and `team:` disambiguate."""
    kind, _, rest = name.partition(":")
    kind, name = (kind, rest) if kind in ("team", "person") and rest else ("", name)
    user = None if kind == "team" else _find_enrolled_user(db, challenge, name)
    member = user and teams.find_member(db, challenge, user)
    team = None if kind == "person" else teams.find_team(db, challenge, name)
    if member and team and team.members != [member]:
        raise Conflict(f"{name!r} is both a person and a team. Write person:{name} or team:{name}.")
    if found := member or team:
        return found
    raise NotFound(f"{challenge.slug} has no {kind or 'team or member'} named {name!r}.")


def _find_enrolled_user(db: Db, scope: Scope, name: str) -> User | None:
    account = auth.find_user(db, name)
    is_match = (User.id == (account and account.id)) | ((User.student_id == name.strip()) & (User.student_id != ""))
    found = db.scalars(select(User).where(is_match, User.id.in_(select_enrolled_ids(scope)))).all()
    if len(found) > 1:
        raise Conflict(f"{name!r} could mean {' or '.join(user.name for user in found)}. Give their email instead.")
    return found[0] if found else None
