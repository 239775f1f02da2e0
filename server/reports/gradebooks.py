"""Each team's result in a challenge, the marks that follow from it, and the gradebooks of a challenge and a course."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from operator import itemgetter

from sqlalchemy import select
from sqlalchemy.orm import joinedload

from gridarena.server.accounts.details import UserDetails
from gridarena.server.competition.questions import is_answerable
from gridarena.server.courses import courses, enrolment
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Permissions
from gridarena.server.jobs import run_queue
from gridarena.server.reports import pending_results
from gridarena.server.reports.rankings import read_rows
from gridarena.server.reports.tables import Table
from gridarena.server.scoring import deadlines, results, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Member, Submission, Team, User, utc_now

_MARKS_DIGITS = 2
_POINTS_DIGITS = 5
"""The precision that Moodle stores."""
_MAX_LISTED_IDS = 5
_SERVER_FAULT = "the server failed on submission {}, which an organiser must run again or hide"
_OPTIONS_NEEDED = "an organiser must choose the options of submission {}, or hide it"
_RESULT_LOST = "the files of submission {} were deleted before the challenge changed, and its page lists the remedies"


@dataclass
class TeamResult:
    public_rank: int | None = None
    public_score: float | None = None
    final_rank: int | None = None
    final_score: float | None = None
    interval: tuple[float | None, float | None] = (None, None)
    late_penalty: float | None = None
    grade: str | None = None
    submission: int | None = None
    submitted_at: datetime | None = None
    note: str | None = "No scored submission"
    is_being_scored: bool = False
    """An unfinished run may change it."""
    required_action: tuple[str, int] | None = None
    """A message template that says what an organiser must do, and the submission id to format it with."""

    @property
    def is_pending(self) -> bool:
        return self.is_being_scored or self.required_action is not None


def get_team_results(db: Db, challenge: Challenge) -> dict[int, TeamResult]:
    """Return the result of any team id. It bypasses the cache, so it sees the changes of an open transaction."""
    by_team: dict[int, TeamResult] = defaultdict(TeamResult)
    # This is read before the leaderboards, so that a run that ends meanwhile cannot be missing from both.
    pending_teams = pending_results.get_pending_teams(db, challenge)
    public_rows = read_rows(db, challenge, "public")
    teams = {team.id: team for team in db.scalars(select(Team).filter_by(challenge_id=challenge.id))}
    private_failures = select(Submission.team_id).filter_by(challenge_id=challenge.id, failed_in_private=True)
    teams_with_failures = set(db.scalars(private_failures))
    for row in read_rows(db, challenge, "final"):
        if row.rank:
            by_team[row.team_id] = TeamResult(
                final_rank=row.rank,
                final_score=row.score,
                interval=row.score_interval,
                late_penalty=row.late_penalty,
                grade=challenge.spec.get_grade(row.score),
                submission=row.submission,
                submitted_at=row.submitted_at,
                note=None,
            )
    for row in public_rows:
        result = by_team[row.team_id]
        if not row.rank:
            result.note = "Staff uploads take no rank"
            continue
        result.public_rank, result.public_score = row.rank, row.score
        if result.submission is None or row.team_id in teams_with_failures:
            team = teams.get(row.team_id)  # None if a concurrent move has just deleted it.
            choice_id = standings.find_final_choice(db, team) if team else None
            if result.submission is None:
                result.submission, result.note = choice_id, "Its private run has failed"
            elif choice_id != result.submission:
                result.note = f"Submission {result.submission} counts, since {choice_id} failed in its private run"
    for submission in pending_results.find_submissions_needing_options(db, challenge):
        result = by_team[submission.team_id]
        if submission.handed_in:  # Its owner was never shown the request for options.
            result.required_action = _OPTIONS_NEEDED, submission.id
        if submission.handed_in or result.submission is None:
            is_open = is_answerable(submission, by_organiser=submission.handed_in)
            result.note = f"Submission {submission.id} {'is waiting for' if is_open else 'was never given'} its options"
    for submission_ids, action, note in (
        (pending_results.find_lost_results(db, challenge), _RESULT_LOST, "Submission {} cannot be scored again"),
        (pending_results.find_server_failures(db, challenge), _SERVER_FAULT, "The server failed on submission {}"),
    ):
        for team_id, submission_id in submission_ids.items():
            result = by_team[team_id]
            result.required_action, result.note = (action, submission_id), note.format(submission_id)
    for pending in pending_teams:
        by_team[pending.team_id].is_being_scored, by_team[pending.team_id].note = True, "Still being scored"
    disqualified = select(Team.id, Team.disqualified).where(Team.challenge_id == challenge.id, Team.disqualified != "")
    for team_id, reason in db.execute(disqualified):
        by_team[team_id] = TeamResult(note=f"Disqualified: {reason}")
    return by_team


def get_incomplete_warning(results_by_team: dict[int, TeamResult]) -> str | None:
    count = sum(result.is_being_scored for result in results_by_team.values())
    causes = [f"{count} {'team is' if count == 1 else 'teams are'} still being scored"] if count else []
    return _format_warning([*causes, *_iter_required_actions(results_by_team)])


class GradebookColumn:
    """One challenge's results, by user id."""

    def __init__(self, db: Db, challenge: Challenge) -> None:
        self.challenge, self.spec = challenge, challenge.spec
        self.results_by_team = get_team_results(db, challenge)
        members = select(Member.user_id, Team.id, Team.name).join(Team).where(Member.challenge_id == challenge.id)
        self.teams = {user_id: (team_id, name) for user_id, team_id, name in db.execute(members)}
        self.full_marks = self.spec.full_marks
        if self.full_marks is None:
            self.full_marks = results.get_score_upper_bound(run_queue.get_current_suites(db, challenge, private=False))
        self.is_open = self.spec.deadline is not None and not deadlines.is_closed(challenge)

    @cached_property
    def counts(self) -> bool:
        """Whether it counts towards the total, which it does once it is due or any team has a result."""
        is_due = self.spec.deadline is not None and self.spec.deadline < utc_now()
        has_results = any(result.final_rank or result.is_pending for result in self.results_by_team.values())
        return self.spec.weight > 0 and (is_due or has_results)

    @property
    def has_scale(self) -> bool:
        return self.full_marks is not None and self.full_marks > self.spec.zero_marks

    def iter_missing_reasons(self) -> Iterator[str]:
        if any(result.is_being_scored for result in self.results_by_team.values()):
            yield f"{self.challenge.slug} is still being scored"
        yield from _iter_required_actions(self.results_by_team)
        if not self.has_scale:
            yield f"{self.challenge.slug} needs full_marks"

    def get_result(self, user_id: int) -> TeamResult:
        return self.results_by_team[self.teams[user_id][0] if user_id in self.teams else 0]

    def get_team_name(self, user_id: int) -> str | None:
        return self.teams[user_id][1] if user_id in self.teams else None

    def get_marks(self, user_id: int) -> float | None:
        """Return the marks out of 100, or None while they are unknown."""
        result, zero = self.get_result(user_id), self.spec.zero_marks
        if result.is_pending or self.full_marks is None or not self.has_scale:
            return None
        if result.final_score is None:
            return None if self.is_open else 0.0
        return round(100 * min(max((result.final_score - zero) / (self.full_marks - zero), 0.0), 1.0), _MARKS_DIGITS)

    def get_points(self, user_id: int) -> float | None:
        """Return the marks out of the challenge's `points`. Moodle rejects a file with a value above the maximum."""
        marks = self.get_marks(user_id)
        return marks and min(round(marks * self.spec.points / 100, _POINTS_DIGITS), self.spec.points)


@dataclass(frozen=True)
class Gradebook:
    users: Sequence[User]
    columns: Sequence[GradebookColumn]
    permissions: Permissions
    is_single_challenge: bool

    @cached_property
    def details(self) -> dict[int, UserDetails]:
        """By user id, limited to the fields that the actor may read."""
        return {user.id: self.permissions.get_details(user) for user in self.users}

    @property
    def warning(self) -> str | None:
        return _format_warning([cause for column in self.columns for cause in column.iter_missing_reasons()])


def read_gradebook(db: Db, scope: Scope, actor: User | None = None) -> Gradebook:
    """An `actor` of None is the command line."""
    users, permissions = enrolment.list_enrolled_users(db, scope), Permissions(db, actor)
    if isinstance(scope, Challenge):  # A test upload makes an organiser a member.
        students = [user for user in users if not courses.can_manage(user, scope)]
        return Gradebook(students, [GradebookColumn(db, scope)], permissions, is_single_challenge=True)
    columns = [GradebookColumn(db, challenge) for challenge in courses.list_roster_challenges(db, scope)]
    return Gradebook(users, columns, permissions, is_single_challenge=False)


def compute_total(columns: Sequence[GradebookColumn], user_id: int) -> float | None:
    """Return the weighted mean of the rounded marks. Missing work counts as 0."""
    counted = [column for column in columns if column.counts]
    if not counted or any(column.get_result(user_id).is_pending or not column.has_scale for column in counted):
        return None
    weighted_sum = sum(column.spec.weight * (column.get_marks(user_id) or 0.0) for column in counted)
    return round(weighted_sum / sum(column.spec.weight for column in counted), _MARKS_DIGITS)


def build_challenge_table(db: Db, challenge: Challenge, permissions: Permissions) -> Table:
    """Build one row per member. Every row has the warning, since one pending team can change every rank."""
    results_by_team = get_team_results(db, challenge)
    warning = get_incomplete_warning(results_by_team)
    eager_loads = (joinedload(Member.user), joinedload(Member.team).selectinload(Team.members))
    members = db.scalars(select(Member).filter_by(challenge_id=challenge.id).options(*eager_loads))
    rows = []
    for member in sorted(members, key=lambda member: member.user.key):
        team, result = member.team, results_by_team[member.team_id]
        identity = [*_get_identity_cells(permissions.get_details(member.user)), team.name, team.alias]
        metrics = [result.public_score, result.final_rank, result.final_score, *result.interval, result.late_penalty]
        note = ". ".join(filter(None, [warning, result.note])) or None
        outcome = [result.grade, result.submission, result.submitted_at, note]
        rows.append([*identity, deadlines.get_deadline(challenge, team), *metrics, *outcome])
    return Table(
        "username full_name email student_id team alias deadline public_score final_rank final_score ci95_low "
        "ci95_high late_penalty grade submission submitted_at note",
        rows,
        warning,
    )


def build_course_table(book: Gradebook) -> Table:
    fields, rows, warning = ("team", "score", "late_penalty", "grade", "marks", "points"), [], book.warning
    for user in book.users:
        row: list[object] = [*_get_identity_cells(book.details[user.id])]
        notes = [warning]
        for column in book.columns:
            result = column.get_result(user.id)
            row += [column.get_team_name(user.id), result.final_score, result.late_penalty, result.grade]
            row += [column.get_marks(user.id), column.get_points(user.id)]
            if result.note and column.counts:
                notes.append(f"{column.challenge.slug}: {result.note}")
        rows.append([*row, compute_total(book.columns, user.id), ". ".join(filter(None, notes)) or None])
    headings = [f"{column.challenge.slug}_{field}" for column in book.columns for field in fields]
    return Table(["username", "full_name", "email", "student_id", *headings, "total", "note"], rows, warning)


def _iter_required_actions(results_by_team: dict[int, TeamResult]) -> Iterator[str]:
    actions = sorted(result.required_action for result in results_by_team.values() if result.required_action)
    for template, group in groupby(actions, itemgetter(0)):
        ids = [str(submission_id) for _, submission_id in group]
        yield template.format(", ".join(ids[:_MAX_LISTED_IDS]) + " and more" * (len(ids) > _MAX_LISTED_IDS))


def _format_warning(causes: list[str]) -> str | None:
    return f"Incomplete: {'; '.join(causes)}" if causes else None


def _get_identity_cells(details: UserDetails) -> list[str | None]:
    """Return the columns username, full_name, email and student_id."""
    return [details.name, details.full_name, details.email or None, details.student_id]
