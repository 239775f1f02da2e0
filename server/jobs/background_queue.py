"""The state transitions of background jobs. As with a run, the row is the truth, and is held under a lease."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import delete, func, select

from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, BackgroundJob, utc_now
from gridarena.server.storage.notifications import BACKGROUND_QUEUE

_FAILED_JOB_LIFETIME = timedelta(days=7)


def enqueue_job(
    db: Db,
    kind: str,
    key: str,
    payload: dict[str, Any] | None = None,
    *,
    run_at: datetime | None = None,
    rerun: bool = True,
) -> None:
    """Have a worker execute the job of this `kind` and `key`, at `run_at` or as soon as it can.

    A queued job keeps the earlier of its two times, and a running one is executed once more. Without `rerun`, both
    are left unchanged. `key` and `payload` must hold no personal data, since erasure does not read them.
    """
    with db.begin_write():
        job, run_at = find_job(db, kind, key), run_at or utc_now()
        if job is None:
            db.add(job := BackgroundJob(kind=kind, key=key, state="queued", run_at=run_at))
        elif job.state == "failed":
            _restart(job, run_at)
        elif not rerun:
            return
        elif job.state == "queued":
            _restart(job, min(job.run_at, run_at))
        else:
            job.rerun_at = min(job.rerun_at or run_at, run_at)
        job.payload = payload or {}
        db.call_after_commit(partial(db.notifier.wake_workers, BACKGROUND_QUEUE))


def find_job(db: Db, kind: str, key: str) -> BackgroundJob | None:
    """Return None if the job has succeeded, or was never enqueued."""
    return db.scalar(select(BackgroundJob).filter_by(kind=kind, key=key))


def find_leased_job(db: Db, job_id: int, lease: str) -> BackgroundJob | None:
    return db.scalar(select(BackgroundJob).filter_by(id=job_id, lease=lease, state="running"))


def acquire_job(db: Db, kind: str, duration: timedelta, max_attempts: int) -> BackgroundJob | None:
    """Lease the job of `kind` that has been due for longest. A running job is due when its lease has expired."""
    is_due = BackgroundJob.state.in_(UNFINISHED) & (BackgroundJob.run_at <= utc_now())
    query = select(BackgroundJob).where(BackgroundJob.kind == kind, is_due).order_by(BackgroundJob.run_at).limit(1)
    while db.scalar(query):  # Idle workers poll, so they take the write lock only if there is a job.
        with db.begin_write():
            if not (job := db.scalar(query)):
                break
            if job.state == "running" and job.attempts >= max_attempts:
                fail_attempt(job, "Its worker stopped while running it.", ())
                continue
            job.state, job.lease, job.run_at = "running", secrets.token_hex(8), utc_now() + duration
            job.attempts += 1
            job.progress = 0
            return job
    return None


def complete_job(db: Db, job: BackgroundJob) -> None:
    if job.rerun_at:
        _restart(job, job.rerun_at)
    else:
        db.delete(job)


def fail_attempt(job: BackgroundJob, error: str, retry_delays: Sequence[float]) -> None:
    if job.attempts <= len(retry_delays):
        retry_at = utc_now() + timedelta(seconds=retry_delays[job.attempts - 1])
        job.state, job.run_at = "queued", min(retry_at, job.rerun_at or retry_at)
        if job.rerun_at == job.run_at:  # A later `rerun_at` stays, since the retry does not replace that execution.
            job.rerun_at = None
    elif job.rerun_at:
        _restart(job, job.rerun_at)
    else:
        job.state, job.run_at = "failed", utc_now()
    job.error = error


def release_job(job: BackgroundJob) -> None:
    """Requeue the job without counting the attempt."""
    job.state, job.run_at = "queued", utc_now()
    job.attempts -= 1


def delete_old_failures(db: Db) -> None:
    is_old = BackgroundJob.run_at < utc_now() - _FAILED_JOB_LIFETIME
    db.execute(delete(BackgroundJob).where(BackgroundJob.state == "failed", is_old))


def count_jobs(db: Db) -> dict[tuple[str, str], int]:
    """Return the counts by (kind, state)."""
    group = BackgroundJob.kind, BackgroundJob.state
    return {(kind, state): count for kind, state, count in db.execute(select(*group, func.count()).group_by(*group))}


def _restart(job: BackgroundJob, run_at: datetime) -> None:
    job.state, job.run_at, job.rerun_at, job.attempts, job.error = "queued", run_at, None, 0, None
