"""Slow requests: uploads, downloads and long polling. Semaphores keep them from taking every thread."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from flask import Response, request, send_file
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge

from gridarena.server.competition import attachments, submissions, uploads
from gridarena.server.competition.access import Viewer
from gridarena.server.errors import ApiError, NotFound, ServiceUnavailable
from gridarena.server.storage.files import MAX_REMOTE_CALLS, check_free_space
from gridarena.server.storage.models import UNFINISHED, Submission
from gridarena.server.web import context

MAX_UPLOADS = 100
MAX_WAITERS = 100
THREAD_COUNT = MAX_UPLOADS + MAX_WAITERS + MAX_REMOTE_CALLS + 32
MAX_WAIT_SECONDS = 300
stopping = threading.Event()
"""Set when this process is shutting down, so that long polls return early."""

_FORM_OVERHEAD = 64 * 1024
_READ_TIMEOUT_SECONDS = 60
_uploads = threading.BoundedSemaphore(MAX_UPLOADS)
_waiters = threading.BoundedSemaphore(MAX_WAITERS)


def receive_upload(viewer: Viewer) -> None:
    """Read an upload's body. Call it after authentication, so that an anonymous client cannot fill the disk."""
    limit = uploads.get_upload_limit(context.get_app_context(), viewer.challenge)
    request.max_content_length = limit + _FORM_OVERHEAD
    viewer.db.release()
    with _try_acquire(_uploads) as is_acquired:
        if not is_acquired:
            raise ServiceUnavailable("The server is taking many uploads at once. Try again in a few seconds.")
        if connection := request.environ.get("gunicorn.socket"):
            connection.settimeout(_READ_TIMEOUT_SECONDS)
        try:
            # The body is written twice: to a temporary file, and then to the store.
            check_free_space(context.get_app_context().scratch, 2 * min(request.content_length or 0, limit))
            request.files  # noqa: B018
        except RequestEntityTooLarge:
            raise uploads.make_size_error(limit) from None
        except ClientDisconnected, TimeoutError:
            raise ApiError("The upload broke off before its end. Nothing was kept; send it again.") from None
        except OSError as error:
            raise uploads.make_storage_error(error) from None


def submit_upload(viewer: Viewer) -> tuple[Submission, bool]:
    """Submit what `receive_upload` has read. Return the submission, and whether it is new."""
    app_context = context.get_app_context()
    # Reject unknown fields: ignoring a misspelt option or file could give a wrong score.
    unknown_files = {*request.files} - {"checkpoint", "attachment"}
    if unknown_fields := unknown_files | {*request.form} - {"agent", "options", "csrf_token"}:
        field_name = min(name or "" for name in unknown_fields)  # A part without a name has None.
        raise ApiError(
            f"The upload has a field `{field_name:.80}` that would be ignored. Send each file as `checkpoint` "
            '(-F checkpoint=@model.onnx), options as `options` (-F options="axes=cxy scale=255"), and a report as '
            "`attachment`."
        )
    if len(set(request.form.getlist("agent"))) > 1:
        raise ApiError("The upload names more than one reader in `agent`. Give one.")
    checkpoint_files, reports = attachments.split_reports(viewer.challenge.spec, list_uploaded_files("checkpoint"))
    upload = uploads.read_upload(
        checkpoint_files,
        uploads.get_upload_limit(app_context, viewer.challenge),
        request.form.get("agent", "").strip(),
        uploads.parse_options(request.form.getlist("options")),
        reports + list_uploaded_files("attachment"),
    )
    submission, is_new = submissions.submit_upload(
        app_context, viewer.db, viewer.challenge, context.require_user(), upload
    )
    viewer.team = submission.team
    return submission, is_new


def list_uploaded_files(field_name: str) -> list[tuple[str, IO[bytes]]]:
    return [(file.filename, file.stream) for file in request.files.getlist(field_name) if file.filename]


def wait_until_finished(submission: Submission, seconds: float) -> None:
    """Wait up to `seconds` for `submission` to finish."""

    def is_finished() -> bool:
        context.get_db().refresh(submission, Submission.__mapper__.column_attrs.keys())
        return submission.status not in UNFINISHED

    if submission.status in UNFINISHED:
        wait_until(is_finished, submission.id, seconds)


def wait_until(is_done: Callable[[], object], submission_id: int, seconds: float) -> None:
    """Poll `is_done` for up to `seconds`, and whenever work on the submission ends.

    Return at once if `MAX_WAITERS` requests are waiting.
    """
    if not seconds:
        return
    db, deadline = context.get_db(), time.monotonic() + min(seconds, MAX_WAIT_SECONDS)
    with _try_acquire(_waiters) as is_acquired, db.notifier.listen_for_end(submission_id) as wait:
        while is_acquired and not stopping.is_set() and not is_done() and time.monotonic() < deadline:
            db.release()
            wait(min(1, max(0, deadline - time.monotonic())))


def send_submission_file(submission: Submission, name: str) -> Response:
    file = next((file for file in submission.all_files if file.name == name), None)
    if file is None or submission.pruned:
        raise NotFound(f"Submission {submission.id} has no file {name!r}, or its files have been deleted.")
    context.get_db().release()
    content = context.get_app_context().store.open(file.digest)
    return send_file(content, "application/octet-stream", as_attachment=True, download_name=file.name)


def send_archive(write: Callable[[IO[bytes]], None], name: str) -> Response:
    output = tempfile.TemporaryFile(dir=context.get_app_context().scratch)  # noqa: SIM115 - the response closes it
    write(output)
    output.seek(0)
    return send_file(output, "application/zip", as_attachment=True, download_name=name)


def make_csv_response(text: str, name: str) -> Response:
    return Response(text, mimetype="text/csv", headers={"Content-Disposition": f'attachment; filename="{name}"'})


@contextmanager
def _try_acquire(semaphore: threading.BoundedSemaphore) -> Iterator[bool]:
    is_acquired = semaphore.acquire(blocking=False)
    try:
        yield is_acquired
    finally:
        if is_acquired:
            semaphore.release()
