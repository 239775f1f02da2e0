"""The run queue, which is the `runs` table: enqueueing, cancelling, and reading in the scheduler's order."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

from sqlalchemy import CompoundSelect, Select, bindparam, exists, func, or_, select, tuple_, union_all, update

from gridarena.evaluator.placement import benefits_from_gpu, estimate_flops
from gridarena.server.jobs import scheduling
from gridarena.server.jobs.scheduling import UPLOAD_CLASSES, AdmissionFilter, Job
from gridarena.server.scoring import results, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    UNFINISHED,
    Challenge,
    PriorityClass,
    Run,
    StoredSuite,
    Submission,
    WorkerRecord,
    utc_now,
)

UPLOAD_PRIORITY, BACKGROUND_PRIORITY, PRIVATE_PRIORITY = range(3)
"""The values of `Run.priority`: an upload's public runs, baselines and re-scoring, and private runs."""
MAX_ATTEMPTS = 5
HEARTBEAT_TIMEOUT = timedelta(seconds=15)
_INITIAL_CLASSES = (PriorityClass.UPLOAD, PriorityClass.BACKGROUND, PriorityClass.PRIVATE)


@dataclass(frozen=True)
class WorkerCapabilities:
    has_gpu: bool = False
    prepares_suites: bool = True
    """Whether it may build and solve suites, which cannot be paused."""
    remote_only_plugins: frozenset[str] = frozenset()
    """The agents and tasks that this worker lacks and another has."""


def get_current_suites(db: Db, challenge: Challenge, *, private: bool) -> Sequence[StoredSuite]:
    query = select(StoredSuite).filter_by(challenge_id=challenge.id, version=challenge.version, private=private)
    return db.scalars(query.order_by(StoredSuite.task)).all()


def get_scored_suites(db: Db, challenge: Challenge, *, private: bool) -> list[StoredSuite]:
    """Return the suites that a score is computed on. A final task's public suite only defines its private one."""
    suites = get_current_suites(db, challenge, private=private)
    return [suite for suite in suites if private or suite.visibility != "final"]


def get_open_suites(db: Db, challenge: Challenge) -> list[StoredSuite]:
    """Return the public suites of the open tasks, which a submission runs on first."""
    return [suite for suite in get_current_suites(db, challenge, private=False) if suite.visibility == "open"]


def get_active_workers(db: Db) -> Sequence[WorkerRecord]:
    return db.scalars(select(WorkerRecord).where(WorkerRecord.seen_at > utc_now() - HEARTBEAT_TIMEOUT)).all()


def enqueue(
    db: Db, submissions: Sequence[Submission], suites: Sequence[StoredSuite], priority: int, *, neural: bool = True
) -> None:
    """Add a run for each submission and suite, in order. All `submissions` must belong to one team."""
    team_id, priority_class = submissions[0].team_id, _INITIAL_CLASSES[priority]
    may_use_gpu, wake_ups = neural and any(worker.has_gpu for worker in get_active_workers(db)), set()
    team_seconds = get_initial_team_seconds(db, team_id, priority_class)
    for submission in submissions:
        for suite in suites:
            is_large = benefits_from_gpu(estimate_flops(submission.size), suite.facts["seed_count"])
            queue = "gpu" if may_use_gpu and is_large else "cpu"
            wake_ups.add((suite.task, queue))
            position = {"priority": priority, "lane": priority_class, "team_seconds": team_seconds, "queue": queue}
            db.add(Run(submission=submission, suite=suite, team_id=team_id, **position))
        team_seconds = scheduling.compute_initial_team_seconds(team_seconds)
    for _, queue in wake_ups:
        db.call_after_commit(partial(db.notifier.wake_workers, queue))


def get_initial_team_seconds(db: Db, team_id: int, priority_class: PriorityClass) -> float:
    query = select(func.max(Run.team_seconds)).filter_by(team_id=team_id, lane=priority_class)
    return scheduling.compute_initial_team_seconds(db.scalar(query.where(Run.state.in_(UNFINISHED))))


def requeue(db: Db, run: Run) -> None:
    run.state, run.episodes_done = "queued", 0
    if run.priority != PRIVATE_PRIORITY:
        run.submission.status, run.submission.error, run.submission.fault = "queued", None, None
    db.call_after_commit(partial(db.notifier.wake_workers, run.queue))


def requeue_failed_runs(db: Db, submission: Submission) -> int:
    """Requeue the submission's failed and cancelled runs of the current version, and return their count."""
    with db.begin_write():
        challenge = submission.challenge
        failed_runs = [
            run
            for private in (False, True)
            for run in results.get_runs(db, submission.id, challenge.version, private=private)
            if run.state in ("failed", "cancelled") and not submission.pruned
        ]
        for run in failed_runs:
            run.attempts, run.error, run.needs_room = 0, None, False
            submission.failed_in_private = False
            requeue(db, run)
        standings.refresh(db, submission.team, ["final"])
        challenge.revision += 1
        message = f"Queued {len(failed_runs)} failed runs of submission {submission.id} again"
        db.log(challenge, message, submission.subject_ids)
    return len(failed_runs)


def cancel_submission(db: Db, submission: Submission, reason: str) -> None:
    cancel_runs(db, submission)
    finish_submission(db, submission, "cancelled", reason)


def cancel_runs(db: Db, submission: Submission) -> None:
    unfinished = update(Run).where(Run.submission_id == submission.id, Run.state.in_(UNFINISHED))
    db.execute(unfinished.values(state="cancelled"))


def finish_submission(
    db: Db, submission: Submission, status: str, error: str | None = None, fault: str | None = None
) -> None:
    submission.status, submission.error, submission.fault = status, error, fault
    if submission.charge == "pending":
        submission.charge = status if status == "scored" or fault == "submission" else "free"
    db.call_after_commit(partial(db.notifier.announce_end, submission.id))


def get_queue_position(db: Db, run: Run) -> int:
    """Return the 1-based position of `run` in its priority class, counting all queued new uploads as ahead of it."""
    is_ahead = (Run.lane == run.lane) & (tuple_(Run.team_seconds, Run.id) <= (run.team_seconds, run.id))
    if run.lane != PriorityClass.UPLOAD:
        is_ahead |= Run.lane == PriorityClass.UPLOAD
    return db.scalars(select(func.count()).where(Run.state == "queued", is_ahead)).one()


def get_queue_heads(db: Db, admission: AdmissionFilter, capabilities: WorkerCapabilities) -> list[Job]:
    """Return the first queued job of each admitted priority class that a worker with `capabilities` can execute."""
    now = utc_now()
    values = {
        "throttled_teams": list(admission.throttled_teams),
        "remote_plugins": list(capabilities.remote_only_plugins),
        "admission_cutoff": now - timedelta(seconds=admission.min_wait_seconds),
        "heartbeat_cutoff": now - HEARTBEAT_TIMEOUT,
        "gpu_cutoff": now - timedelta(seconds=scheduling.GPU_WAIT_TIMEOUT_SECONDS),
    }
    flags = admission.is_idle, capabilities.has_gpu, capabilities.prepares_suites
    rows = db.execute(_build_heads_query(admission.priority_classes, *flags), values)
    return [Job(row.id, row.team_id, PriorityClass(row.lane), row.team_seconds) for row in rows]


@cache  # The query runs before every time slice, and building it takes longer than executing it.
def _build_heads_query(
    priority_classes: frozenset[PriorityClass], is_idle: bool, has_gpu: bool, prepares_suites: bool
) -> CompoundSelect:
    runnable = select(Run.id, Run.team_id, Run.lane, Run.team_seconds).where(
        Run.state == "queued", or_(Run.needs_plugin.is_(None), Run.needs_plugin.not_in(bindparam("remote_plugins")))
    )
    if not is_idle:
        runnable = runnable.where(~Run.needs_room)
    if not has_gpu:
        has_gpu_worker = exists().where(WorkerRecord.has_gpu, WorkerRecord.seen_at > bindparam("heartbeat_cutoff"))
        runnable = runnable.where(or_(Run.queue == "cpu", ~has_gpu_worker, Run.created_at < bindparam("gpu_cutoff")))

    def select_head(priority_class: PriorityClass) -> Select:
        query = runnable.where(Run.lane == priority_class)
        if priority_class in UPLOAD_CLASSES:
            query = query.where(Run.team_id.not_in(bindparam("throttled_teams")))
        else:
            if not is_idle:
                query = query.where(Run.created_at <= bindparam("admission_cutoff"))
            if not prepares_suites:
                query = query.where(exists().where(StoredSuite.id == Run.suite_id, StoredSuite.studied))
        return select(query.order_by(Run.team_seconds, Run.id).limit(1).subquery())

    return union_all(*map(select_head, priority_classes))
