"""Writes each team's counting submission and its attachments as one zip archive, for the organisers."""

from typing import IO

from sqlalchemy import select

from gridarena.server.courses import teams
from gridarena.server.courses.permissions import Permissions
from gridarena.server.reports.archives import UNPORTABLE_CHARACTERS, write_archive
from gridarena.server.reports.tables import Table
from gridarena.server.scoring import standings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Submission, Team, User

_COLUMNS = "team members directory submission submitted_at late_penalty files attachments attached_at note"


def write_submission_archive(
    app_context: AppContext, db: Db, challenge: Challenge, output: IO[bytes], actor: User | None = None
) -> None:
    """Write `index.csv` and a directory for each team. An `actor` of None is the command line."""
    permissions = Permissions(db, actor)
    rows: list[list[object]] = []
    digests: dict[str, str] = {}
    for team in teams.list_teams(db, challenge, with_members=True):
        if not team.members:
            continue
        members = " ".join(permissions.get_details(member.user).name for member in team.members)
        submission, notes = _select_submission(db, team)
        if submission is None:
            rows.append([team.name, members, *[None] * 7, " ".join(notes)])
            continue
        # The id keeps two names apart where a file system would not.
        directory = UNPORTABLE_CHARACTERS.sub("_", f"{team.name}-{submission.id}").lstrip(". ")
        names = [" ".join(file.name for file in files) for files in (submission.files, submission.attachments)]
        arrival = [submission.id, submission.created_at, submission.penalty]
        rows.append([team.name, members, directory, *arrival, *names, submission.attached_at, " ".join(notes)])
        if not submission.pruned:
            digests |= {f"{directory}/{file.name}": file.digest for file in submission.all_files}
    db.release()
    write_archive(app_context.store, output, {"index.csv": Table(_COLUMNS, rows).to_csv()}, digests)


def _select_submission(db: Db, team: Team) -> tuple[Submission | None, list[str]]:
    """Return the submission that counts, or else the latest one with a report, and notes for its row."""
    notes = ["The team is disqualified."] if team.disqualified else []
    counting = db.get(Submission, standings.find_counting_submission(db, team) or 0)
    with_reports = select(Submission).filter_by(team_id=team.id, hidden=None, by_staff=False, pruned=False)
    with_reports = with_reports.where(Submission.attached_at.is_not(None), Submission.penalty.is_not(None))
    latest = db.scalar(with_reports.order_by(Submission.attached_at.desc(), Submission.id.desc()).limit(1))
    if counting is None or counting.by_staff:
        return latest, [*notes, "No submission counts." + " This is its latest with attachments." * bool(latest)]
    if counting.pruned:
        notes.append("Its files have been deleted.")
    if not counting.attachments and team.challenge.spec.attachments != "none":
        notes.append("It has no attachments.")
    if latest and {file.digest for file in latest.attachments} != {file.digest for file in counting.attachments}:
        notes.append(f"The team's latest attachments are those of submission {latest.id}.")
    return counting, notes
