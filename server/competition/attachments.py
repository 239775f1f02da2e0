"""Attachments, such as a report: which files they are, and when a submission's may be replaced. None is ever parsed.

A corrected report replaces the earlier one, and does not create a submission. That would have the same score, so the
earlier submission would keep counting, with the old report.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from gridarena.plugins.checkpoint import is_report
from gridarena.server.competition.pruning import delete_files_after_commit
from gridarena.server.errors import ApiError
from gridarena.server.scoring import deadlines
from gridarena.server.spec import ChallengeSpec
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import File, Submission

MAX_ATTACHMENTS = 10


class Attachment(NamedTuple):
    name: str
    digest: str
    size: int


def split_reports[Content](
    spec: ChallengeSpec, files: Sequence[tuple[str, Content]]
) -> tuple[list[tuple[str, Content]], list[tuple[str, Content]]]:
    """Split the (name, content) pairs that were sent as a checkpoint into its own files and reports."""
    checkpoint = [file for file in files if not is_report(file[0])]
    if checkpoint or not files:
        return checkpoint, [file for file in files if is_report(file[0])]
    if spec.attachments == "none":
        return list(files), []  # The sandbox's message says what kind of file it is.
    raise ApiError(
        f"{files[0][0]:.80} is a report, and the upload has no checkpoint. Send both together, or attach the report on "
        "a submission's page. No quota was used."
    )


def check_accepted(spec: ChallengeSpec, names: Collection[str]) -> None:
    if names and spec.attachments == "none":
        raise ApiError(
            f"{spec.title} accepts no attachments. Upload again without {' and '.join(names)}. No quota was used."
        )


def check_required(spec: ChallengeSpec, names: Collection[str]) -> None:
    if not names and spec.attachments == "required":
        raise ApiError(
            f"{spec.title} requires an attachment, such as a report. Send it beside the checkpoint, and not inside a "
            "zip: --attach report.pdf, attachments=['report.pdf'] in Python, or -F attachment=@report.pdf with curl. "
            "No quota was used."
        )


def list_attachments(submission: Submission) -> list[Attachment]:
    return sorted(Attachment(file.name, file.digest, file.size) for file in submission.attachments)


def get_replacement_rejection_reason(submission: Submission, arrival: datetime) -> str | None:
    """Return why attachments that arrive at `arrival` cannot replace those of `submission`, or None if they can."""
    if submission.pruned or submission.hidden:
        return f"Submission {submission.id} is hidden, or its files have been deleted."
    penalty = deadlines.compute_upload_penalty(submission.challenge, submission.team, arrival)
    if submission.penalty is not None and (penalty is None or penalty > submission.penalty):
        return (
            f"The attachments of submission {submission.id} cannot change any more, because new ones would be later "
            "than it was. Upload the checkpoint again with them, if you may still submit late."
        )
    return None


def set_attachments(submission: Submission, attachments: Sequence[Attachment], arrival: datetime | None) -> None:
    submission.attachments = [File(**attachment._asdict(), is_attachment=True) for attachment in attachments]
    submission.attached_at = arrival if attachments else None


def replace_attachments(
    app_context: AppContext, db: Db, submission: Submission, attachments: Sequence[Attachment], arrival: datetime
) -> None:
    """Call it inside `begin_write()`, once the new files are in the store."""
    if taken := {file.name for file in submission.files} & {attachment.name for attachment in attachments}:
        raise ApiError(f"{min(taken)} is the name of the checkpoint of submission {submission.id}. Rename it.")
    delete_files_after_commit(app_context, db, Submission.id == submission.id)
    for file in submission.attachments:
        db.delete(file)
    db.flush()
    db.expire(submission, ["attachments"])
    set_attachments(submission, attachments, arrival)
