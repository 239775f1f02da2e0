"""Creates, resubmits, cancels and hides submissions, and finds the duplicates of an upload."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import IO, Any

from sqlalchemy import select

from gridarena.plugins.registry import get_registry
from gridarena.server.competition import attachments
from gridarena.server.competition.pruning import delete_unused_files
from gridarena.server.competition.questions import get_question
from gridarena.server.competition.uploads import (
    Upload,
    UploadFile,
    get_upload_limit,
    make_size_error,
    read_files,
    store_upload,
    validate_options,
)
from gridarena.server.courses.courses import can_manage
from gridarena.server.courses.teams import ensure_membership
from gridarena.server.errors import ApiError, Conflict, Forbidden
from gridarena.server.jobs import run_queue
from gridarena.server.jobs.run_queue import BACKGROUND_PRIORITY, UPLOAD_PRIORITY
from gridarena.server.scoring import deadlines, results, standings
from gridarena.server.scoring.quotas import check_quota, check_storage, get_remaining_quota
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, Challenge, File, Submission, Team, User, utc_now
from gridarena.server.text import validate_name


def submit_upload(
    app_context: AppContext, db: Db, challenge: Challenge, user: User, upload: Upload
) -> tuple[Submission, bool]:
    """Store `upload` durably, and queue its public runs.

    Returns:
        The submission, and whether it is new. A duplicate returns the team's existing submission, whose attachments
        are replaced by any that `upload` has, unless they would be later than it was.

    Raises:
        Forbidden: The user was removed, the team is disqualified, or the challenge is not open.
        TooManyRequests: The team has no quota left.
        ServiceUnavailable: The file store failed.
    """
    arrival, attachment_names = utc_now(), [file.name for file in upload.attached_files]
    attachments.check_accepted(challenge.spec, attachment_names)
    with store_upload(app_context, db, upload):
        team = ensure_membership(db, challenge, user)
        duplicate = find_duplicate(db, team, upload, arrival)
        if duplicate and not has_new_attachments(upload, duplicate):
            return duplicate, False
        _check_can_submit(team, user, arrival)
        if duplicate:
            _check_attachment_storage(db, duplicate, upload, arrival)
            update_attachments(app_context, db, duplicate, upload, arrival)
            return duplicate, False
        attachments.check_required(challenge.spec, attachment_names)
        check_quota(db, challenge, team, sum(file.size for file in upload.all_files), arrival)
        return create_submission(db, team, user, upload, arrival, UPLOAD_PRIORITY), True


def submit_attachments(
    app_context: AppContext, db: Db, submission: Submission, user: User, files: Sequence[tuple[str, IO[bytes]]]
) -> None:
    """Replace the attachments of `submission` with the (name, content) pairs in `files`."""
    arrival, challenge = utc_now(), submission.challenge
    if not files:
        raise ApiError("Choose the file to attach.")
    limit = get_upload_limit(app_context, challenge)
    upload = Upload([], None, {}, read_files([], files, limit))
    attachments.check_accepted(challenge.spec, [file.name for file in upload.attached_files])
    if submission.size + sum(file.size for file in upload.attached_files) > limit:
        raise make_size_error(limit)
    with store_upload(app_context, db, upload):
        if has_new_attachments(upload, submission):
            _check_can_submit(submission.team, user, arrival)
            if reason := attachments.get_replacement_rejection_reason(submission, arrival):
                raise Conflict(reason)
            _check_attachment_storage(db, submission, upload, arrival)
            update_attachments(app_context, db, submission, upload, arrival)


def has_new_attachments(upload: Upload, submission: Submission) -> bool:
    return bool(upload.attachments) and upload.attachments != attachments.list_attachments(submission)


def update_attachments(
    app_context: AppContext, db: Db, submission: Submission, upload: Upload, arrival: datetime
) -> None:
    """Also update the submission that gave its options, since that is the one with a score."""
    attachments.replace_attachments(app_context, db, submission, upload.attachments, arrival)
    question = get_question(db, submission)
    answer = db.get(Submission, question.answer_id) if question and question.answer_id else None
    if answer and not attachments.get_replacement_rejection_reason(answer, arrival):
        attachments.replace_attachments(app_context, db, answer, upload.attachments, arrival)


def _check_can_submit(team: Team, user: User, arrival: datetime) -> None:
    _check_not_disqualified(team)
    if not can_manage(user, team.challenge):
        deadlines.check_open(team.challenge, team, arrival)


def _check_attachment_storage(db: Db, submission: Submission, upload: Upload, arrival: datetime) -> None:
    growth = sum(file.size for file in upload.attached_files) - sum(file.size for file in submission.attachments)
    check_storage(submission.challenge, get_remaining_quota(db, submission.challenge, submission.team, arrival), growth)


def resubmit_with_options(
    db: Db, original: Submission, options: Mapping[str, Any], *, by_organiser: bool
) -> Submission:
    """Create a submission of the same files with `options`. It keeps the arrival time, and can be repeated."""
    with db.begin_write():
        team, challenge = original.team, original.challenge
        if original.status != "failed" or not original.question:
            raise Conflict(f"Submission {original.id} is not waiting for options. Upload the file again with them.")
        if original.pruned or original.hidden:
            raise Conflict(f"Submission {original.id} is hidden, or its files have been deleted. Upload them again.")
        upload_files, attached_files = (
            [UploadFile(file.name, None, file.digest, file.size) for file in files]
            for files in (original.files, original.attachments)
        )
        upload = Upload(upload_files, original.agent, validate_options(original.options | dict(options)))
        if duplicate := find_duplicate(db, team, upload, original.created_at):
            return duplicate
        _check_not_disqualified(team)
        if not by_organiser:
            deadlines.check_not_closed(challenge, team)
        charged_at = None if by_organiser else _find_quota_day(db, original)
        upload = replace(upload, attached_files=attached_files)
        submission = create_submission(db, team, original.user, upload, original.created_at, UPLOAD_PRIORITY)
        submission.attached_at = original.attached_at
        submission.owner_id, submission.handed_in = original.owner_id, original.handed_in
        submission.extensions, submission.penalty = original.extensions, original.penalty
        submission.by_staff, submission.charged_at = original.by_staff, charged_at
        return submission


def _check_not_disqualified(team: Team) -> None:
    if team.disqualified:
        raise Forbidden(f"Your team is disqualified: {team.disqualified}")


def _find_quota_day(db: Db, original: Submission) -> datetime | None:
    """Return the resubmission's `charged_at`: None if the day of the upload has quota left, or else now.

    The files are stored already, so they need no storage quota. Raises `TooManyRequests` if neither day has any left.
    """
    if get_remaining_quota(db, original.challenge, original.team, original.created_at).submissions != 0:
        return None
    check_quota(db, original.challenge, original.team, size=0, now=(now := utc_now()))
    return now


def find_duplicate(db: Db, team: Team, upload: Upload, arrival: datetime) -> Submission | None:
    """Return the team's submission with the same fingerprint, unless a new run could give another result.

    It either has the attachments of `upload`, or may still get them at `arrival`.
    """
    query = select(Submission).filter_by(team_id=team.id, fingerprint=upload.fingerprint, pruned=False)
    candidates = db.scalars(query.order_by(Submission.id)).all()
    reusable = [previous for previous in candidates if _is_result_reusable(db, previous, upload)]
    matching = (
        previous
        for previous in reusable
        if not has_new_attachments(upload, previous)
        or not attachments.get_replacement_rejection_reason(previous, arrival)
    )
    return next(matching, None)


def _is_result_reusable(db: Db, previous: Submission, upload: Upload) -> bool:
    has_failed = previous.status == "failed"
    if has_failed and (previous.fault == "server" or previous.passed_limit):
        return False
    # An agent opens its companion file by name, and a .py file's name can shadow a module that it imports.
    previous_files = {(file.name, file.digest) for file in previous.files}
    is_renamed = previous_files != {(file.name, file.digest) for file in upload.files}
    if is_renamed and (len(upload.files) > 1 or (has_failed and not previous.question)):
        return False
    if previous.assume == previous.challenge.spec.assume:
        return True
    runs = results.get_runs(db, previous.id, previous.challenge.version, private=False)
    return not (has_failed and previous.question) and not any((run.summary or {}).get("assumed") for run in runs)


def create_submission(
    db: Db, team: Team, user: User | None, upload: Upload, arrival: datetime, priority: int = BACKGROUND_PRIORITY
) -> Submission:
    """Insert the submission and queue its public runs, without checking deadlines or quotas."""
    challenge = team.challenge
    suites = run_queue.get_open_suites(db, challenge)
    submission = Submission(
        challenge=challenge,
        team=team,
        team_id=team.id,
        user=user,
        owner_id=team.members[0].user_id if len(team.members) == 1 else None,
        by_staff=can_manage(user, challenge),
        created_at=arrival,
        extensions=deadlines.get_extensions(team),
        penalty=deadlines.compute_upload_penalty(challenge, team, arrival),
        agent=upload.agent,
        options=upload.options,
        assume=challenge.spec.assume,
        fingerprint=upload.fingerprint,
        size=sum(file.size for file in upload.files),
        files=[File(name=file.name, digest=file.digest, size=file.size) for file in upload.files],
    )
    attachments.set_attachments(submission, upload.attachments, arrival)
    db.add(submission)
    is_neural = not upload.agent or get_registry().get_agent(upload.agent).neural
    run_queue.enqueue(db, [submission], suites, priority, neural=is_neural)
    return submission


def cancel_submission(app_context: AppContext, db: Db, submission: Submission) -> None:
    """Cancel an unfinished submission. It is not charged to the quota, so its files are deleted."""
    with db.begin_write():
        if submission.status == "cancelled":
            return
        if submission.status not in UNFINISHED or submission.charge != "pending":
            raise Conflict(f"Submission {submission.id} has already had its result, so it cannot be cancelled.")
        runs = results.get_runs(db, submission.id, submission.challenge.version, private=False)
        # An agent can signal through its duration, so a free cancellation would allow unlimited queries.
        if any(run.suite.visibility != "open" and run.lease for run in runs):
            raise Conflict(f"Submission {submission.id} has started on a hidden task, so it cannot be cancelled.")
        run_queue.cancel_submission(db, submission, f"Cancelled by {db.actor}.")
        submission.pruned = True
    delete_unused_files(app_context, db, [file.digest for file in submission.all_files])


def set_hidden(db: Db, submission: Submission, reason: str | None) -> None:
    """Hide `submission` from the leaderboards. A `reason` of None restores it."""
    with db.begin_write():
        submission.hidden = None if reason is None else validate_name(reason, "The reason", 500)
        standings.refresh(db, submission.team)
        submission.challenge.revision += 1  # The list of unranked teams may have changed too.
        text = f"Hid submission {submission.id}: {reason}" if reason else f"Restored submission {submission.id}"
        db.log(submission.challenge, text, submission.subject_ids)
