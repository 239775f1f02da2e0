"""Moves users between teams, with the submissions that they own.

A submission records its sole owner and its extensions, because its team's members change and its penalty must not.
A solo submission follows its owner. A team's submission stays with the team, or follows its members once all have
left. Moving back restores a final choice and a disqualification.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from sqlalchemy import delete, select, update

from gridarena.server.courses import teams
from gridarena.server.courses.plan import Plan
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    Challenge,
    DisqualificationOverride,
    Member,
    Run,
    SavedChoice,
    Standing,
    Submission,
    Team,
    User,
    utc_now,
)

_HIDDEN_PREFIX = "From the disqualified team "


def move_user(db: Db, user: User, team: Team, plan: Plan | None = None) -> None:
    """Move `user` into `team`, adding them to its challenge if they are not a member."""
    with db.begin_write():
        member = teams.find_member(db, team.challenge, user)
        if member is None:
            db.add(Member(challenge_id=team.challenge_id, user=user, team=team))
            standings.refresh(db, team)
        elif member.team is not team:
            plan, former_team = plan or Plan(), member.team
            move_members(db, team.challenge, {member: team}, plan)
            teams.release_leaver_names(db, {user: former_team}, plan)


def move_members(db: Db, challenge: Challenge, targets: Mapping[Member, Team], plan: Plan) -> None:
    """Apply all moves as one batch, so that the result does not depend on their order. Call it in `begin_write()`."""
    leavers: dict[Team, dict[Member, Team]] = defaultdict(dict)
    for member, target in targets.items():
        leavers[member.team][member] = target
    submissions_before = _group_submissions_by_team(db, {*leavers, *targets.values()})
    moved: dict[Submission, Team] = {}
    joined = set(targets.values())
    emptied = {source for source, departures in leavers.items() if len(departures) == len(source.members)} - joined
    tracker, saved_choices = DisqualificationTracker(db, challenge, plan), SavedChoices(db, challenge)
    for team in {*leavers, *joined}:
        saved_choices.save_choice(team, submissions_before[team.id])
    for source, departures in leavers.items():
        carriers = _select_moved_submissions(source, departures, submissions_before[source.id], source in emptied, plan)
        moved |= {submission: targets[member] for submission, member in carriers.items()}
        for member in departures:
            tracker.record_move(member, targets[member], [key for key in carriers if carriers[key] is member])
        source.invite_code = teams.generate_code()
    for member, team in targets.items():
        member.team = team
    _transfer_submissions(db, moved, submissions_before, emptied)
    changed = sorted({*leavers, *joined} - emptied, key=lambda team: team.id)
    submissions_after = _group_submissions_by_team(db, changed)
    for team in changed:
        tracker.update_team(team, submissions_after[team.id])
        saved_choices.restore_choice(team, submissions_after[team.id])
        if submissions_before[team.id] or submissions_after[team.id]:
            standings.refresh(db, team)
    delete_teams(db, emptied)
    standings.update_close_time(db, challenge)


def delete_teams(db: Db, emptied: Iterable[Team]) -> None:
    """Delete teams that have no members and no submissions."""
    ids = [team.id for team in emptied]
    db.execute(delete(Standing).where(Standing.team_id.in_(ids)))
    db.execute(delete(Team).where(Team.id.in_(ids)))


def _group_submissions_by_team(db: Db, teams_to_load: Iterable[Team]) -> dict[int, list[Submission]]:
    submissions: dict[int, list[Submission]] = defaultdict(list)
    query = select(Submission).where(Submission.team_id.in_([team.id for team in teams_to_load]))
    for submission in db.scalars(query.order_by(Submission.id)):
        submissions[submission.team_id].append(submission)
    return submissions


def _select_moved_submissions(
    source: Team, targets: Mapping[Member, Team], submissions: Sequence[Submission], is_emptied: bool, plan: Plan
) -> dict[Submission, Member]:
    """Return the submissions that leave `source`, each with the member whom it follows."""
    successor = Counter(targets.values()).most_common(1)[0][0]
    owners = {member.user_id: [member] for member in targets}
    successors = [member for member, team in targets.items() if team is successor] if is_emptied else []
    moved = {}
    for submission in submissions:
        if carriers := owners.get(submission.owner_id or 0, successors):
            moved[submission] = carriers[0]
            if len(targets) == 1:
                submission.owner_id = carriers[0].user_id
            submission.extensions = deadlines.convert_team_extension(submission.extensions, carriers)
    if is_emptied and source.extension:
        for member in targets:
            member.extension = max(source.extension, member.extension or source.extension)
    for team, count in Counter(targets[member] for member in moved.values()).items():
        plan.moved.append(f"Submissions ({count} of {len(submissions)}): from {source.name} to {team.name}")
    return moved


def _transfer_submissions(
    db: Db, moved: Mapping[Submission, Team], by_team_id: Mapping[int, list[Submission]], emptied: Container[Team]
) -> None:
    """A final choice is kept only if its team is emptied and the target has no submissions from another team."""
    sources: dict[int, set[int]] = defaultdict(set)
    for submissions in by_team_id.values():
        for submission in submissions:
            sources[moved[submission].id if submission in moved else submission.team_id].add(submission.team_id)
    arrivals: dict[int, list[int]] = defaultdict(list)
    for submission, team in moved.items():
        submission.chosen = submission.chosen and submission.team in emptied and len(sources[team.id]) == 1
        submission.team = team
        arrivals[team.id].append(submission.id)
    for team_id, ids in arrivals.items():
        db.execute(update(Run).where(Run.submission_id.in_(ids)).values(team_id=team_id))


class DisqualificationTracker:
    """Preserves each user's own disqualification status through one batch of moves. Create it before the moves.

    A team is disqualified as a whole. A user who is moved into a team with another status shares that team's result,
    and their own status is stored in a `DisqualificationOverride`.
    """

    def __init__(self, db: Db, challenge: Challenge, plan: Plan) -> None:
        self._db, self._plan = db, plan
        stored = select(DisqualificationOverride).filter_by(challenge_id=challenge.id)
        self._overrides = {override.user_id: override for override in db.scalars(stored)}
        self._leavers: dict[Member, Team] = {}

    def record_move(self, member: Member, target: Team, moved: Iterable[Submission]) -> None:
        """Call it before `member` moves to `target` with the `moved` submissions."""
        source, override = member.team, self._get_valid_override(member)
        if override and not override.is_disqualified:
            self._delete_override(member)
        elif source.disqualified and not override:
            self._set_override(member, source, is_disqualified=True)
            self._leavers[member] = source
            for submission in moved:
                submission.hidden = submission.hidden or f"{_HIDDEN_PREFIX}{source.name}: {source.disqualified}"
        if target.disqualified and not self._get_valid_override(member):
            self._set_override(member, target, is_disqualified=False)

    def update_team(self, team: Team, submissions: Sequence[Submission]) -> None:
        """Call it after all moves, for each team whose members changed, with its current `submissions`."""
        overrides = [self._get_valid_override(member) for member in team.members]
        reasons = [override.reason for override in overrides if override and override.is_disqualified]
        has_visible_submission = any(not submission.hidden for submission in submissions)
        if reasons and len(reasons) == len(team.members) and not (team.disqualified or has_visible_submission):
            team.disqualified = reasons[0]
            self._plan.warnings.append(
                f"{team.name} is disqualified, as all its members were: {reasons[0]}. You can reinstate it afterwards."
            )
            for member in team.members:
                self._restore_member(member, submissions)
        for member in team.members:
            override = self._overrides.get(member.user_id)
            if override and override.is_disqualified and self._is_covered(override, member):
                self._restore_member(member, submissions)
            elif override and member in self._leavers and not team.disqualified:
                self._plan.warnings.append(
                    f"{member.display_name} leaves the disqualified team {self._leavers[member].name}, and shares the "
                    f"grade of {team.name}. Any work that they bring is hidden."
                )

    def _is_covered(self, override: DisqualificationOverride, member: Member) -> bool:
        """Return whether `override` is invalid, or the member's team is disqualified for the same reason."""
        return member.team.disqualified == override.reason or not self._get_valid_override(member)

    def _restore_member(self, member: Member, submissions: Iterable[Submission]) -> None:
        """Delete the override and unhide the member's submissions, so that reinstating the team restores them."""
        self._delete_override(member)
        for submission in submissions:
            if submission.owner_id in (None, member.user_id) and (submission.hidden or "").startswith(_HIDDEN_PREFIX):
                submission.hidden = None

    def _get_valid_override(self, member: Member) -> DisqualificationOverride | None:
        override = self._overrides.get(member.user_id)
        if override is None or (override.team and override.team.disqualified != override.reason):
            return None
        return override if override.is_disqualified or override.team else None

    def _set_override(self, member: Member, team: Team, *, is_disqualified: bool) -> None:
        override = self._overrides.setdefault(
            member.user_id, DisqualificationOverride(challenge_id=member.challenge_id, user_id=member.user_id)
        )
        override.is_disqualified, override.team, override.reason = is_disqualified, team, team.disqualified or ""
        self._db.add(override)

    def _delete_override(self, member: Member) -> None:
        if override := self._overrides.pop(member.user_id, None):
            self._db.flush()
            self._db.delete(override)
            self._db.flush()


class SavedChoices:
    """A challenge's final choices, keyed by set of members. Use it inside `begin_write()`."""

    def __init__(self, db: Db, challenge: Challenge) -> None:
        self._db = db
        stored = db.scalars(select(SavedChoice).filter_by(challenge_id=challenge.id))
        self._by_member_ids = {tuple(saved.member_ids): saved for saved in stored}

    def save_choice(self, team: Team, submissions: Sequence[Submission]) -> None:
        """Call it before the team's members change, with all of its `submissions`."""
        if not (submissions and (member_ids := _get_member_ids(team))):
            return
        if member_ids not in self._by_member_ids:
            self._by_member_ids[member_ids] = SavedChoice(challenge_id=team.challenge_id, member_ids=list(member_ids))
        saved = self._by_member_ids[member_ids]
        saved.submission_id = next((submission.id for submission in submissions if submission.chosen), None)
        saved.created_at = utc_now()
        self._db.add(saved)

    def restore_choice(self, team: Team, submissions: Sequence[Submission]) -> None:
        """Call it after the team's members have changed. A choice made since the save is kept."""
        saved = self._by_member_ids.get(_get_member_ids(team))
        if saved is None or saved.submission_id not in (None, *(submission.id for submission in submissions)):
            return
        chosen_at = next((submission.chosen_at for submission in submissions if submission.chosen), None)
        if chosen_at is None or chosen_at <= saved.created_at:
            for submission in submissions:
                submission.chosen = submission.id == saved.submission_id

    def delete_choices(self, user: User) -> None:
        """Delete the saved choices of every team that `user` has been in."""
        for member_ids in [member_ids for member_ids in self._by_member_ids if user.id in member_ids]:
            self._db.delete(self._by_member_ids.pop(member_ids))


def _get_member_ids(team: Team) -> tuple[int, ...]:
    return tuple(sorted(member.user_id for member in team.members))
