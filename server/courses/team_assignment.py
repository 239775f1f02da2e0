"""Assigns users to teams by name, and decides which of a roster's teams and aliases apply.

Each member records the team that the last roster gave, and an entry moves a user only if it differs from that. An
import can therefore distinguish a correction from an old file that would undo a later move.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import insert, select
from sqlalchemy.orm import selectinload

from gridarena.server.accounts.details import get_default_team_name
from gridarena.server.courses import courses, moves, teams
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import NotFound
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Course, Member, Student, Team, User
from gridarena.server.text import normalize_line, normalize_name

NO_TEAM = ""


def assign_team(db: Db, challenge: Challenge, user: User, team_name: str, plan: Plan) -> None:
    """Move `user` into the team `team_name`, creating it if needed. An empty name gives them a solo team."""
    with db.begin_write():
        if (member := teams.find_member(db, challenge, user)) is None:
            raise NotFound(f"{user.masked_name} is not a member of {challenge.slug}.")
        name, subject_ids = normalize_line(team_name), member.team.member_ids
        target = teams.find_team(db, challenge, name)
        if name and target is None:
            plan.notes.append(f"There is no team {name} yet.")
        assign_teams(db, challenge, {user: name}, plan)
        if target and len(target.members) > challenge.spec.team_size:
            plan.notes.append(f"{target.name} has {len(target.members)} members, which is more than the team_size.")
        if plan.moved:
            db.log(challenge, f"Moved {plan.moved[0]}", [*subject_ids, *member.team.member_ids])


def assign_teams(
    db: Db, challenge: Challenge, team_names: Mapping[User, str], plan: Plan, *, is_roster: bool = False
) -> None:
    """Move each user into the named team, adding those who are not members. Call it inside `begin_write()`.

    A team that moves as a whole to an unused name is renamed, and keeps its submissions. With `is_roster`, a listed
    team that shares no member with the stored team of that name is a new team.
    """
    query = select(Team).where(Team.challenge_id == challenge.id, ~Team.is_baseline).order_by(Team.id)
    query = query.options(selectinload(Team.members)).execution_options(populate_existing=True)
    existing = {team.key: team for team in db.scalars(query)}
    members = {member.user_id: member for team in existing.values() for member in team.members}
    keys = {user.id: normalize_name(name) for user, name in team_names.items()}
    # Reversed, so that the first spelling of a name is the one that is kept.
    names = reversed([name for name in team_names.values() if name])
    name_by_key = {normalize_name(name): teams.validate_team_name(name) for name in names}
    old_names = {team: team.name for team in existing.values()}

    if is_roster:
        existing = _release_reused_names(db, existing, keys, name_by_key, plan)
    team_by_key = _match_teams(db, existing, keys, name_by_key, plan)
    team_by_key |= {key: teams.build_team(challenge, name_by_key[key]) for key in name_by_key.keys() - team_by_key}
    used_keys = {*existing, *team_by_key, *(normalize_name(team.alias) for team in existing.values() if team.alias)}
    targets: dict[User, Team] = {}
    for user, name in team_names.items():
        member = members.get(user.id)
        if name:
            targets[user] = team_by_key[keys[user.id]]
        elif member is None or len(member.team.members) > 1 or member.team.key in name_by_key:
            solo_name = teams.make_unique_name(get_default_team_name(user.name), used_keys)
            targets[user] = teams.build_team(challenge, solo_name)
            used_keys.add(targets[user].key)
    db.add_all(targets.values())
    db.flush()

    # A team whose members were all removed keeps its submissions, and is ranked again once someone joins it.
    revived = [team for team in team_by_key.values() if team in old_names and not team.members]
    moves_by_member, new_members = {}, []
    for user, team in targets.items():
        user_name = members[user.id].display_name if user.id in members else user.name
        if team.disqualified and (user.id not in members or not members[user.id].team.disqualified):
            plan.warnings.append(f"{user_name} joins {team.name}, which is disqualified.")
        if user.id not in members:
            new_members.append({"challenge_id": challenge.id, "user_id": user.id, "team_id": team.id})
        elif (member := members[user.id]).team is not team:
            moves_by_member[member] = team
            plan.moved.append(f"{user_name}: from {old_names[member.team]} to {team.name}")
    if new_members:  # One statement, since a flush would insert the rows one by one.
        db.execute(insert(Member), new_members)
    for team in {team for user, team in targets.items() if user.id not in members}:
        db.expire(team, ["members"])
    former_teams = {member.user: member.team for member in moves_by_member}
    moves.move_members(db, challenge, moves_by_member, plan)
    teams.release_leaver_names(db, former_teams, plan, requested_keys=name_by_key)
    for team in revived:
        standings.refresh(db, team)


def _get_superseded_stem(name: str) -> str:
    """Return the new name of a team whose `name` a roster has given to other users."""
    return f"{name[:70].rstrip()} (earlier)"


def _release_reused_names(
    db: Db, existing: Mapping[str, Team], keys: Mapping[int, str], name_by_key: Mapping[str, str], plan: Plan
) -> dict[str, Team]:
    """Rename each stored team whose name the roster gives to none of its members. Return the teams by new key."""
    used_keys = {*name_by_key, *existing, *teams.collect_name_keys(existing.values())}
    for key, team in existing.items():
        shares_member = any(keys.get(member.user_id) == key for member in team.members)
        if key not in name_by_key or shares_member or _find_destination(team, keys, name_by_key):
            continue
        old_name = team.name
        teams.set_unique_name(team, _get_superseded_stem(old_name), used_keys)
        plan.changed.append(f"The team {old_name} is renamed {team.name}, and keeps its submissions")
        plan.warnings.append(
            f"{name_by_key[key]} is a new team in {team.challenge.slug}, since it shares no member with the stored "
            "team of that name. To add people to the stored team, also list one of its members, or move them."
        )
    db.flush()
    return {team.key: team for team in existing.values()}


def _match_teams(
    db: Db, existing: Mapping[str, Team], keys: Mapping[int, str], name_by_key: Mapping[str, str], plan: Plan
) -> dict[str, Team]:
    """Return the existing team, by key, for each requested name that a team has or is renamed to."""
    leaving = {team: found for team in existing.values() if (found := _find_destination(team, keys, name_by_key))}
    team_by_key = {key: team for key, team in existing.items() if key in name_by_key and team not in leaving}
    renamed = []
    for team, (key, _) in sorted(leaving.items(), key=lambda pair: (-pair[1][1], bool(pair[0].disqualified))):
        if team_by_key.setdefault(key, team) is team:
            renamed.append((team, key))
    # Temporary keys keep the unique constraint satisfied while two teams swap names.
    for team in leaving:
        if team.key in name_by_key:
            team.key = f"\t{team.id}"
    db.flush()
    for team, key in renamed:
        if len(team.members) == 1:
            plan.moved.append(f"{team.members[0].display_name}: from {team.name} to {name_by_key[key]}")
        else:
            staying = ", ".join(member.display_name for member in team.members if member.user_id not in keys)
            suffix = f", and keeps {staying} as well" if staying else ""
            plan.changed.append(f"The team {team.name} is renamed {name_by_key[key]}{suffix}")
        team.name, team.key = name_by_key[key], key
    for team in existing.values():
        alias_key = normalize_name(team.alias or "")
        if team.alias and alias_key in name_by_key and team_by_key.get(alias_key) is not team:
            plan.changed.append(f"The team {team.name} loses its alias {team.alias}, which is another team's name")
            team.alias = None
    return team_by_key


def _find_destination(team: Team, keys: Mapping[int, str], name_by_key: Mapping[str, str]) -> tuple[str, int] | None:
    """Return the key that most of the team moves to and their count, if the team gives up its name."""
    listed = [keys[member.user_id] for member in team.members if member.user_id in keys]
    counts = Counter(filter(None, listed))
    if not counts or team.key in counts:
        return None
    key, count = counts.most_common(1)[0]
    if len(listed) < len(team.members) and (2 * count <= len(team.members) or team.key in name_by_key):
        return None
    return key, count


def resolve_roster_teams(
    db: Db, scope: Scope, listed: Mapping[User, str], override: bool, plan: Plan
) -> dict[Challenge, dict[User, str]]:
    """Return the team names to assign in each challenge. `listed` has the file's, and `override` undoes moves."""
    if not any(listed.values()):
        return {}
    previous_keys = {
        entry.user_id: normalize_name(entry.roster_team)
        for entry in _list_enrolments(db, scope)
        if entry.roster_team is not None
    }
    challenges = courses.list_roster_challenges(db, scope) if isinstance(scope, Course) else [scope]
    assignments = {}
    for challenge in challenges:
        if challenge is scope or challenge.spec.team_size > 1:
            assignments[challenge] = _resolve_challenge_teams(
                db, challenge, challenge is not scope, listed, previous_keys, override, plan
            )
            _check_sizes(challenge, listed, plan)
        else:
            plan.notes.append(f"{challenge.slug} has a team_size of 1, so the course's teams do not apply to it")
    if challenges and not assignments:
        plan.warnings.append("The file has teams, but no challenge of the course has a team_size above 1.")
    return assignments


def _resolve_challenge_teams(
    db: Db,
    challenge: Challenge,
    is_by_course: bool,
    listed: Mapping[User, str],
    previous_keys: Mapping[int, str],
    override: bool,
    plan: Plan,
) -> dict[User, str]:
    members = teams.get_members_by_user_id(db, challenge)
    sizes = Counter(member.team_id for member in members.values())
    renamed_keys, assignments, skipped_count = _find_renamed_teams(listed, previous_keys), {}, 0
    for user, team in listed.items():
        member, key, previous_key = members.get(user.id), normalize_name(team), previous_keys.get(user.id)
        if member is None or member.team.key == key:
            assignments[user] = team
            continue
        if not team and (sizes[member.team_id] == 1 or not (previous_key or override)):
            continue
        is_unchanged = previous_key == key or renamed_keys.get(previous_key) == key
        if is_unchanged and member.team.key == previous_key:
            assignments[user] = team
        elif is_by_course and (member.roster_team is not None or deadlines.is_closed(challenge) or challenge.archived):
            skipped_count += 1
        elif is_unchanged and not override:
            plan.warnings.append(
                f"{user.name} stays in {member.team.name} in {challenge.slug}. The file says {team or 'alone'}, "
                "but so did the last import. The file can override that (on the command line, --override)."
            )
        else:
            assignments[user] = team
    if skipped_count:
        cause, remedy = "has closed or has a roster of its own", "Import the file into that challenge"
        if challenge.archived:
            cause, remedy = "is archived", "Restore that challenge and import the file into it"
        plan.notes.append(
            f"{challenge.slug} {cause}, so {skipped_count} people there stay in other teams than the file's. "
            f"{remedy} to move them."
        )
    return assignments


def _find_renamed_teams(listed: Mapping[User, str], previous_keys: Mapping[int, str]) -> dict[str | None, str]:
    """Map old key to new key for the teams of the last roster that `listed` has unchanged under a new name."""
    new_keys: dict[str, list[str]] = defaultdict(list)
    for user, team in listed.items():
        if previous_key := previous_keys.get(user.id):
            new_keys[previous_key].append(normalize_name(team))
    size_by_key = Counter(normalize_name(team) for user, team in listed.items() if user.id in previous_keys)
    return {
        previous_key: keys[0]
        for previous_key, keys in new_keys.items()
        if len(set(keys)) == 1 and 1 < len(keys) == size_by_key[keys[0]] and keys[0] and keys[0] not in new_keys
    }


def _check_sizes(challenge: Challenge, listed: Mapping[User, str], plan: Plan) -> None:
    max_size = challenge.spec.team_size
    for team, size in Counter(filter(None, listed.values())).items():
        if size > max_size > 1:
            plan.warnings.append(f"{team} has {size} members, and the team_size of {challenge.slug} is {max_size}.")


def record_roster_teams(db: Db, scope: Scope, listed: Mapping[User, str]) -> None:
    """Store each user's team name, for comparison with the next import."""
    names = {user.id: team for user, team in listed.items()}
    entries = _list_enrolments(db, scope) if any(names.values()) else ()
    old_keys = {entry.user_id: normalize_name(entry.roster_team or "") for entry in entries}
    new_keys = {user_id: normalize_name(team) for user_id, team in names.items()}
    continued_keys = {key for user_id, key in new_keys.items() if old_keys.get(user_id) == key}
    reused_keys, used_keys = {*new_keys.values()} - continued_keys, {*old_keys.values(), *new_keys.values()}
    for entry in entries:
        if entry.user_id in names:
            entry.roster_team = names[entry.user_id]
        elif entry.roster_team and old_keys[entry.user_id] in reused_keys:
            # Otherwise a challenge created later would merge the old team and the new one.
            entry.roster_team = teams.make_unique_name(_get_superseded_stem(entry.roster_team), used_keys)


def apply_course_teams(db: Db, challenge: Challenge, plan: Plan) -> None:
    """Move solo members into the teams of their course's last roster. Call it inside `begin_write()`.

    It is for a challenge to which those teams did not apply at the import: its team_size was 1, or it had no course.
    """
    if challenge.course is None or challenge.spec.team_size == 1:
        return
    members = teams.get_members_by_user_id(db, challenge)
    sizes = Counter(member.team_id for member in members.values())
    course_teams = {
        member.user: student.roster_team
        for student in _list_enrolments(db, challenge.course)
        if student.roster_team and (member := members.get(student.user_id)) and member.roster_team is None
        if sizes[member.team_id] == 1 or member.team.key == normalize_name(student.roster_team)
    }
    if course_teams and deadlines.is_closed(challenge):
        plan.notes.append(f"{challenge.slug} has closed, so the teams of the course's roster are not applied to it.")
    elif course_teams:
        _check_sizes(challenge, course_teams, plan)
        assign_teams(db, challenge, course_teams, plan, is_roster=True)


def set_aliases(db: Db, challenge: Challenge, aliases: Mapping[User, str], newcomers: set[int], plan: Plan) -> None:
    members = teams.get_members_by_user_id(db, challenge)
    established = {member.team for member in members.values() if member.user_id not in newcomers}
    all_teams = db.scalars(select(Team).where(Team.challenge_id == challenge.id))
    team_by_key = {normalize_name(name): team for team in all_teams for name in (team.name, team.alias) if name}
    for team, alias in {members[user.id].team: alias for user, alias in aliases.items()}.items():
        if team_by_key.setdefault(normalize_name(alias), team) is not team:
            plan.warnings.append(f"{team.name} cannot have the alias {alias}, since another team is called that.")
        elif team.alias != alias:
            if team in established:
                plan.changed.append(f"The team {team.name} is shown as {alias}, not as {team.display_name}")
            team.alias = alias
    challenge.revision += 1


def _list_enrolments(db: Db, scope: Scope) -> Sequence[Student | Member]:
    if isinstance(scope, Course):
        return db.scalars(select(Student).where(Student.course_id == scope.id).order_by(Student.id)).all()
    return db.scalars(select(Member).where(Member.challenge_id == scope.id)).all()
