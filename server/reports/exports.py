"""Exports leaderboards, submissions and gradebooks as tables, including the files that Canvas and Moodle import.

Both importers erase a grade whose cell is empty, and neither has a value for "unchanged". Both ignore the students and
assignments that a file lacks, so an unknown mark is omitted together with its row or its column.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Select, Text, cast, select

from gridarena.server.accounts.details import UserDetails, normalize_student_id
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Permissions
from gridarena.server.errors import NotFound
from gridarena.server.reports import gradebooks
from gridarena.server.reports.gradebooks import Gradebook, GradebookColumn, compute_total
from gridarena.server.reports.leaderboards import Leaderboard
from gridarena.server.reports.similarity import build_similarity_table
from gridarena.server.reports.tables import Table
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, File, Score, Submission, Team, User

# Canvas reads a column with such a heading as one of its own, or takes the number for an assignment's id.
_MISREAD_BY_CANVAS = re.compile(
    r"(Current|Final|Override) (Score|Points|Grade)|Override Status|\(\d+\)$"
    r"|^(Student|LastName|FirstName|ID|SIS User ID|SIS Login ID|Section|Integration ID|Root Account)$"
)
_CANVAS_POINTS_LABEL = "Points Possible"
_MOODLE_DEFAULT_POINTS = 100
_MOODLE_UNKNOWN_ID = "(none)"


class KnownMarks(NamedTuple):
    """The rows and columns of a gradebook in which every mark is known."""

    user_ids: Sequence[int]
    columns: Sequence[GradebookColumn]
    omission: str | None
    """Describes the omitted rows or columns, if any."""


def select_known_marks(book: Gradebook) -> KnownMarks:
    """A challenge's file omits students, and a course's file omits challenges."""
    user_ids = [user.id for user in book.users]
    if book.is_single_challenge:
        known_ids = [user_id for user_id in user_ids if book.columns[0].get_marks(user_id) is not None]
        count = len(user_ids) - len(known_ids)
        omission = f"{count} {'student' if count == 1 else 'students'} without a mark yet" if count else None
        return KnownMarks(known_ids, book.columns, omission)
    omitted = [column for column in book.columns if any(column.get_marks(user_id) is None for user_id in user_ids)]
    slugs = ", ".join(column.spec.slug for column in omitted)
    omission = f"{slugs}, where some students have no mark yet" if omitted else None
    return KnownMarks(user_ids, [column for column in book.columns if column not in omitted], omission)


def build_canvas_table(book: Gradebook) -> Table:
    """Marks are percentages, which Canvas scales to the assignment's points. It would take a number as it is.

    Canvas needs the first five headings. `ID` is its own number, so it is empty and the next two identify.
    """
    known, details = select_known_marks(book), _get_unambiguous_details(book)
    # Canvas recognises the second row by the label anywhere in its first cell, and takes any other for a student.
    label = f"{_CANVAS_POINTS_LABEL} ({note})" if (note := _format_note(book, known)) else _CANVAS_POINTS_LABEL
    rows = [[label, "", "", "", "", *(_format_number(column.spec.points) for column in known.columns)]]
    for user_id in known.user_ids:
        user = details[user_id]
        name = user.full_name.replace(_CANVAS_POINTS_LABEL, _CANVAS_POINTS_LABEL.lower())
        percentages = [f"{_format_number(column.get_marks(user_id))}%" for column in known.columns]
        rows.append([name, "", user.student_id, user.name, "", *percentages])
    headings = [_get_heading(book, column) for column in known.columns]
    return Table(["Student", "ID", "SIS User ID", "SIS Login ID", "Section", *headings], rows, book.warning)


def build_moodle_table(book: Gradebook) -> Table:
    """Marks are out of each challenge's `points`, since Moodle takes no percentages and does not scale.

    Some releases give the grades of a row with an empty identifier to the student above it, so none is empty.
    """
    known, details = select_known_marks(book), _get_unambiguous_details(book)
    cells = {
        _get_moodle_heading(book, column): [column.get_points(user_id) for user_id in known.user_ids]
        for column in known.columns
    }
    totals = [compute_total(book.columns, user_id) for user_id in known.user_ids]
    has_every_mark = None not in totals and all(column in known.columns for column in book.columns if column.counts)
    if has_every_mark and not book.is_single_challenge:
        cells["Total"] = totals
    notes = [note] if (note := _format_note(book, known)) else []
    rows = []
    for index, user_id in enumerate(known.user_ids):
        user = details[user_id]
        identifiers = [user.student_id or _MOODLE_UNKNOWN_ID, user.email or _MOODLE_UNKNOWN_ID, user.name]
        rows.append([*identifiers, user.full_name, *(values[index] for values in cells.values()), *notes])
    return Table(["ID number", "Email address", "Username", "Name", *cells, *["Note"] * len(notes)], rows, book.warning)


def _get_unambiguous_details(book: Gradebook) -> dict[int, UserDetails]:
    """By user id. An importer would give both rows with one student ID, or Canvas with one name, to one student."""
    id_counts = Counter(normalize_student_id(user.student_id) for user in book.details.values())
    name_counts = Counter(user.full_name or user.name for user in book.details.values())
    unambiguous = {}
    for user_id, user in book.details.items():
        name = user.full_name or user.name
        unambiguous[user_id] = user._replace(
            student_id=user.student_id if id_counts[normalize_student_id(user.student_id)] == 1 else "",
            full_name=name if name_counts[name] == 1 else f"{name} ({user.name})",
        )
    return unambiguous


def _get_heading(book: Gradebook, column: GradebookColumn) -> str:
    """Return the title, since Canvas matches assignments by name, or the slug if the title is ambiguous."""
    title, others = column.spec.title, [other.spec for other in book.columns if other is not column]
    is_ambiguous = title in ("Total", "Note") or any(title in (other.title, other.slug) for other in others)
    return column.spec.slug if is_ambiguous or _MISREAD_BY_CANVAS.search(title) else title


def _get_moodle_heading(book: Gradebook, column: GradebookColumn) -> str:
    """The heading states the maximum, because the organiser maps the column to a grade item manually."""
    heading, points = _get_heading(book, column), column.spec.points
    return heading if points == _MOODLE_DEFAULT_POINTS else f"{heading} (out of {_format_number(points)})"


def _format_note(book: Gradebook, known: KnownMarks) -> str:
    return ". ".join(filter(None, [book.warning, known.omission and f"Left out: {known.omission}"]))


def _format_number(value: float | None) -> str:
    """Use fixed-point notation, because Canvas does not parse exponents."""
    return f"{value:f}".rstrip("0").removesuffix(".")


def build_leaderboard_table(board: Leaderboard) -> Table:
    """`ci95_low` and `ci95_high` are the score's, as on the page and in the gradebook."""
    return Table(
        "rank team baseline score mean_return ci95_low ci95_high success_rate late_penalty gap group agent "
        "submission submitted_at rank_best rank_worst grade team_id mean_ci95_low mean_ci95_high provisional staff",
        (
            (
                *(entry.rank, entry.team, entry.baseline, entry.score, entry.mean_return, *entry.score_ci95),
                *(entry.success_rate, entry.late_penalty, entry.gap, entry.group, entry.agent),
                *(entry.submission, entry.submitted_at, *(entry.rank_range or (None, None))),
                *(entry.grade, entry.team_id, *entry.ci95, board.provisional, entry.staff),
            )
            for entry in board.entries
        ),
    )


def build_invitation_table(base_url: str, invited: Iterable[tuple[User, str]]) -> Table:
    rows = ((user.name, user.email, user.full_name, build_password_link(base_url, secret)) for user, secret in invited)
    return Table("username email full_name link", rows)


def build_password_link(base_url: str, secret: str) -> str:
    return f"{base_url.rstrip('/')}/password/{secret}"


def build_submission_table(db: Db, challenge: Challenge, permissions: Permissions) -> Table:
    """Build one row per submission and scored version. The `*_figure` columns hold the ranking metric."""
    return Table(
        "submission version team username submitted_at status late_penalty agent "
        "public_mean public_low public_high public_success private_mean private_low private_high private_success "
        "options files sha256 chosen hidden error public_figure private_figure",
        _iter_submission_rows(db, challenge, permissions),
    )


def _iter_submission_rows(db: Db, challenge: Challenge, permissions: Permissions) -> Iterator[tuple[Any, ...]]:
    """It reads tuples instead of ORM objects, since there may be a few hundred thousand rows."""

    def read(query: Select[*tuple[Any, ...]]) -> Iterator[Any]:
        return iter(db.connection().execute(query.where(Submission.challenge_id == challenge.id)))

    metrics = (Score.agent, Score.mean_return, Score.low, Score.high, Score.success_rate, Score.figure)
    scored = read(select(Score.submission_id, Score.version, Score.private, *metrics).join(Submission))
    scores = {row[:3]: row[3:] for row in scored}
    names, digests = defaultdict(list), defaultdict(list)
    files = select(File.submission_id, File.name, File.digest).join(Submission).order_by(File.name)
    for key, name, digest in read(files.where(~File.is_attachment)):
        names[key].append(name)
        digests[key].append(digest)
    submissions = select(
        *(Submission.id, Submission.status, Submission.penalty, Submission.agent, cast(Submission.options, Text)),
        *(Team.name, Submission.user_id, Submission.created_at),
        *(Submission.chosen, Submission.hidden, Submission.error),
    )
    uploaders = select(User).where(User.id.in_(select(Submission.user_id).filter_by(challenge_id=challenge.id)))
    user_names = {user.id: permissions.get_details(user).name for user in db.scalars(uploaders).all()}
    latest_version, unscored = challenge.version, (None,) * len(metrics)
    for row in read(submissions.select_from(Submission).join(Team).order_by(Submission.id)):
        key, status, penalty, agent, options, team, user_id, arrival, *state = row
        user = user_names.get(user_id)
        details = (options, " ".join(names.get(key, ())), " ".join(digests.get(key, ())), *state)
        for version in range(1, latest_version + 1):
            public, private = scores.get((key, version, False)), scores.get((key, version, True), unscored)
            if public or version == latest_version:
                *result, metric = ("scored", penalty, *public) if public else (status, penalty, agent, *unscored[1:])
                yield (key, version, team, user, arrival, *result, *private[1:-1], *details, metric, private[-1])


def build_export(db: Db, scope: Scope, name: str, actor: User | None = None) -> Table:
    """`name` is gradebook, submissions, similarity, canvas or moodle. An `actor` of None is the command line."""
    if isinstance(scope, Challenge) and name in ("gradebook", "submissions"):
        build_table = gradebooks.build_challenge_table if name == "gradebook" else build_submission_table
        return build_table(db, scope, Permissions(db, actor))
    if isinstance(scope, Challenge) and name == "similarity":
        return build_similarity_table(db, scope)
    if name in ("submissions", "similarity"):
        raise NotFound(
            f"{'Submissions are' if name == 'submissions' else 'Similarity is'} exported for one challenge at a time."
        )
    builders = {"gradebook": gradebooks.build_course_table, "canvas": build_canvas_table, "moodle": build_moodle_table}
    return builders[name](gradebooks.read_gradebook(db, scope, actor))
