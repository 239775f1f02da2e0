"""Has the workers render the replays that consist of an environment's own pictures, and stores them."""

import json
import zlib
from datetime import timedelta
from typing import Any, NamedTuple

from sqlalchemy import delete, func, or_, select

from gridarena.evaluator.parallel import WorkerExitError
from gridarena.plugins.errors import TaskError
from gridarena.server.errors import ServiceUnavailable
from gridarena.server.jobs import background_queue
from gridarena.server.jobs.background import JobContext, JobError, JobKind, Workload
from gridarena.server.reports import diagnoses
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, BackgroundJob, Rendering, Run, utc_now

MAX_STORED_BYTES = 256 << 20
MAX_JOBS = 200
MAX_JOBS_PER_REQUESTER = 8
"""All anonymous visitors count as one requester."""
_FAILURE_COOLDOWN = timedelta(seconds=30)
_LIFETIME_WITHOUT_PICTURES = timedelta(minutes=5)


class JobStatus(NamedTuple):
    """A copy, since the session would not refresh a row that a polling request still references."""

    state: str
    progress: float


def find_rendering(db: Db, run: Run, seed: int) -> dict[str, Any] | None:
    is_current = or_(Rendering.expires_at.is_(None), Rendering.expires_at > utc_now())
    query = select(Rendering.content).filter_by(run_id=run.id, seed=seed, run_ended_at=run.ended_at).where(is_current)
    return json.loads(zlib.decompress(content)) if (content := db.scalar(query)) else None


def request_rendering(db: Db, run: Run, seed: int, user_id: int | None) -> JobStatus:
    """Return the status of the episode's unfinished job, which is enqueued unless it exists.

    Raises:
        ServiceUnavailable: The queue is at a limit, or the job has just failed.
    """
    key = f"{run.submission_id}/{run.id}/{seed}"
    if status := _find_job_status(db, key):
        return status
    _check_queue_limits(db, user_id)  # A rejected request does not take the write lock.
    with db.begin_write():
        if status := _find_job_status(db, key):
            return status
        _check_queue_limits(db, user_id)
        payload = {"submission_id": run.submission_id, "run_id": run.id, "seed": seed, "user_id": user_id}
        background_queue.enqueue_job(db, RENDER_REPLAY.name, key, payload, rerun=False)
    return JobStatus("queued", 0)


def _find_job_status(db: Db, key: str) -> JobStatus | None:
    job = background_queue.find_job(db, RENDER_REPLAY.name, key)
    if job and job.state == "failed" and utc_now() < job.run_at + _FAILURE_COOLDOWN:
        raise ServiceUnavailable(f"This replay could not be rendered. {job.error} Try again in half a minute.")
    return JobStatus(job.state, job.progress) if job and job.state in UNFINISHED else None


def _check_queue_limits(db: Db, user_id: int | None) -> None:
    is_unfinished = BackgroundJob.state.in_(UNFINISHED)
    payloads = db.scalars(select(BackgroundJob.payload).filter_by(kind=RENDER_REPLAY.name).where(is_unfinished)).all()
    if sum(payload["user_id"] == user_id for payload in payloads) >= MAX_JOBS_PER_REQUESTER:
        requester = "you" if user_id else "visitors who are not signed in"
        raise ServiceUnavailable(
            f"{MAX_JOBS_PER_REQUESTER} replays are already being rendered for {requester}. Try again in a moment."
        )
    if len(payloads) >= MAX_JOBS:
        raise ServiceUnavailable(f"{MAX_JOBS} replays are already being rendered. Try again in a minute.")


def _render_replay(job: JobContext) -> None:
    db, seed = job.db, job.payload["seed"]
    query = select(Run).filter_by(id=job.payload["run_id"], submission_id=job.payload["submission_id"], state="scored")
    if not (run := db.scalar(query)) or find_rendering(db, run, seed):
        return
    ended_at, replay = run.ended_at, diagnoses.get_replay(db, run, seed, with_scores=False)
    try:
        rendered = replay.suite.family.render_replay(replay.suite, seed, replay.actions.tobytes(), job.report_progress)
    except TimeoutError:
        raise JobError("The task's renderer did not respond in time.") from None
    except (TaskError, WorkerExitError) as error:
        raise JobError(str(error)) from None
    for picture in rendered["pictures"][1:]:
        picture["action_name"] = replay.format_action(picture["step"])
    content = zlib.compress(json.dumps(rendered).encode(), 1)
    expires_at = None if rendered["pictures"][0]["picture"] else utc_now() + _LIFETIME_WITHOUT_PICTURES
    with job.begin_write():
        if run := db.scalar(query):
            key = {"run_id": run.id, "seed": seed}
            db.execute(delete(Rendering).filter_by(**key))
            _evict_oldest(db, MAX_STORED_BYTES - len(content))
            db.add(Rendering(**key, run_ended_at=ended_at, expires_at=expires_at, size=len(content), content=content))
    db.notifier.announce_end(job.payload["submission_id"])


def _evict_oldest(db: Db, max_bytes: int) -> None:
    sizes = select(Rendering.id, func.sum(Rendering.size).over(order_by=Rendering.id.desc()).label("total")).subquery()
    db.execute(delete(Rendering).where(Rendering.id.in_(select(sizes.c.id).where(sizes.c.total > max_bytes))))


RENDER_REPLAY = JobKind("replay", "Replays", _render_replay, Workload.INTERACTIVE)
