"""Deletes submitted files that no leaderboard needs. Results and replays are kept."""

from collections.abc import Iterable, Sequence
from functools import partial

from sqlalchemy import ColumnElement, Select, delete, func, select, update

from gridarena.server.competition.final_choice import find_visible_choice
from gridarena.server.competition.questions import get_question
from gridarena.server.errors import Conflict
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage import tombstones
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, File, Rendering, Run, Standing, Submission, Team


def select_used_digests() -> Select[str]:
    """A pruned submission keeps its files until its private runs end. Rejecting the prune would leak their timing."""
    still_running = Submission.id.in_(select(Run.submission_id).where(Run.state.in_(UNFINISHED)))
    return select(File.digest).join(Submission).where(~Submission.pruned | still_running).distinct()


def delete_unused_files(app_context: AppContext, db: Db, digests: Iterable[str]) -> None:
    """Call it outside `begin_write()`."""
    for digest in digests:
        is_used = partial(db.scalar, select_used_digests().where(File.digest == digest))
        tombstones.delete_file(db, app_context.store, digest, is_used)


def delete_files_after_commit(app_context: AppContext, db: Db, condition: ColumnElement[bool]) -> None:
    """Schedule deleting the files of the submissions that match `condition`. Call it before deleting their rows."""
    digests = set(db.scalars(select(File.digest).join(Submission).where(condition)))
    db.call_after_commit(lambda: delete_unused_files(app_context, db, digests))


def delete_files(app_context: AppContext, db: Db, submission: Submission) -> None:
    """Prune one submission at its team's request, to free storage quota."""
    with db.begin_write():
        if not submission.pruned and submission not in _list_prunable(db, submission.team, keep=0):
            raise Conflict("These files are still needed: the submission is on a board, chosen, hidden or unfinished.")
        _mark_pruned(db, submission)
    delete_unused_files(app_context, db, [file.digest for file in submission.all_files])


def prune_files(
    app_context: AppContext, db: Db, *, keep: int, dry_run: bool, include_open: bool = False
) -> Sequence[Submission]:
    """Prune all but each team's newest `keep` submissions, and return those that lose their files.

    Until a team's final result is settled, any of its submissions may still count. Such a team is skipped, unless
    `include_open` is set and its challenge has not closed.
    """
    pruned: list[Submission] = []
    for team in db.scalars(select(Team).where(~Team.is_baseline)).all():
        with db.begin_write():
            if not (_is_settled(db, team) if deadlines.is_closed(team.challenge) else include_open):
                continue
            for submission in _list_prunable(db, team, keep):
                if _may_count_later(db, submission) or _has_latest_attachments(db, submission):
                    continue
                if not dry_run:
                    _mark_pruned(db, submission)
                pruned.append(submission)
    if not dry_run:
        unused_digests = set(app_context.store.iter_digests()) - set(db.scalars(select_used_digests()))
        delete_unused_files(app_context, db, unused_digests)
        with db.begin_write():
            db.log(None, f"Pruned the files of {len(pruned)} submissions")
    return pruned


def _is_settled(db: Db, team: Team) -> bool:
    """Return whether the team has a final result, and no unfinished submission that could replace it."""
    unfinished = select(Submission.id).where(Submission.team_id == team.id, Submission.status.in_(UNFINISHED))
    return standings.get_entry_submission_id(db, team, "final") is not None and not db.scalar(unfinished.limit(1))


def _may_count_later(db: Db, submission: Submission) -> bool:
    """Return whether an extension, new options or a rerun could make it count. A hidden private failure is ignored."""
    question = get_question(db, submission)
    has_private_failure = submission.failed_in_private and deadlines.is_closed(submission.challenge)
    is_waiting = question is not None and question.state == "waiting"
    return submission.penalty is None or submission.fault == "server" or has_private_failure or is_waiting


def _has_latest_attachments(db: Db, submission: Submission) -> bool:
    """A team's final report may have come with a checkpoint that does not count."""
    latest = select(func.max(Submission.attached_at)).filter_by(team_id=submission.team_id, pruned=False)
    return submission.attached_at is not None and submission.attached_at == db.scalar(latest)


def _mark_pruned(db: Db, submission: Submission) -> None:
    """Also drop the recorded action scores and the rendered replays, which can be as large as the files."""
    submission.pruned = True
    db.execute(update(Run).where(Run.submission_id == submission.id).values(action_scores=None))
    db.execute(delete(Rendering).where(Rendering.run_id.in_(select(Run.id).filter_by(submission_id=submission.id))))


def _list_prunable(db: Db, team: Team, keep: int) -> Sequence[Submission]:
    """Exclude the newest `keep` submissions, and those that are ranked, chosen, unfinished or evidence of misconduct.

    A team can see which files remain, so before the close the result must not depend on a private run.
    """
    if team.disqualified:
        return []
    needed_ids = {
        *db.scalars(select(Standing.submission_id).where(Standing.team_id == team.id, Standing.board != "final")),
        standings.find_final_choice(db, team),
        find_visible_choice(db, team, can_view_private=deadlines.is_closed(team.challenge)),
    }
    unpruned = select(Submission).filter_by(team_id=team.id, pruned=False).order_by(Submission.id.desc())
    return [
        submission
        for submission in db.scalars(unpruned.offset(keep))
        if submission.id not in needed_ids
        if not (submission.status in UNFINISHED or submission.hidden or submission.chosen)
    ]
