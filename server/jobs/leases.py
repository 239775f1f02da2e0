"""The state transitions of a leased run. Only the current lease holder can record a result or a failure."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import joinedload

from gridarena.plugins.errors import GridArenaError, OptionsNeeded
from gridarena.server.jobs import background_queue, rank_range_queue, run_queue, scheduling
from gridarena.server.scoring import results, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, PriorityClass, Run, Submission, utc_now

PROBE_JOB = "probe"
"""The kind of background job that follows a public score."""
_LOAD_DEPENDENT_LIMITS = ("wall_time", "cpu_time", "answer_time", "memory", "gpu_memory")
_SELECT_RUN = select(Run).options(
    joinedload(Run.suite),
    joinedload(Run.submission).options(joinedload(Submission.challenge), joinedload(Submission.team)),
)


@dataclass(frozen=True)
class Lease:
    run_id: int
    token: str

    @classmethod
    def from_run(cls, run: Run) -> Lease:
        return cls(run.id, run.lease or "")


def acquire_run(
    db: Db,
    worker_name: str,
    duration: timedelta,
    priority_class: PriorityClass,
    admission: scheduling.AdmissionFilter,
    capabilities: run_queue.WorkerCapabilities,
) -> Run | None:
    """Lease the first run of `priority_class`. Returns None if other workers have emptied that class."""
    with db.begin_write():
        admission = replace(admission, priority_classes=frozenset([priority_class]))
        if not (heads := run_queue.get_queue_heads(db, admission, capabilities)):
            return None
        run = db.scalars(_SELECT_RUN.where(Run.id == heads[0].id)).one()
        run.state, run.worker, run.lease = "running", worker_name, secrets.token_hex(8)
        run.lease_until = utc_now() + duration
        run.attempts += 1
        if run.priority != run_queue.PRIVATE_PRIORITY:
            run.submission.status = "running"
    return run


def record_usage(db: Db, usage: Mapping[tuple[int, PriorityClass], float]) -> None:
    """Add the seconds in `usage` to `team_seconds` of every unfinished run of each team and priority class."""
    with db.begin_write():
        for (team_id, priority_class), seconds in usage.items():
            runs = update(Run).where(Run.team_id == team_id, Run.state.in_(UNFINISHED), Run.lane == priority_class)
            db.execute(runs.values(team_seconds=Run.team_seconds + seconds))


def renew_lease(db: Db, lease: Lease, duration: timedelta, episodes_done: int, seconds_used: float) -> Run | None:
    """Extend the lease and record progress. Returns None if the run was cancelled or leased to another worker."""
    with db.begin_write():
        run = db.scalar(select(Run).filter_by(id=lease.run_id, lease=lease.token, state="running"))
        if run is not None:
            run.lease_until, run.episodes_done = utc_now() + duration, episodes_done
            new_class = scheduling.get_priority_class(PriorityClass(run.lane), seconds_used)
            if new_class != run.lane:
                run.lane, run.team_seconds = new_class, run_queue.get_initial_team_seconds(db, run.team_id, new_class)
    return run


def release_run(db: Db, lease: Lease, *, exclusive: bool = False) -> None:
    """Requeue the run without counting the attempt. With `exclusive`, it then waits for an idle worker."""
    with db.begin_write():
        if run := _get_leased_run(db, lease):
            run.attempts -= 1
            run.needs_room |= exclusive
            run_queue.requeue(db, run)


def complete_run(
    db: Db, lease: Lease, summary: dict, episodes: bytes, output: str, action_scores: bytes | None = None
) -> Submission | None:
    """Record a result if the lease is still valid. Returns the submission if this completes its public score."""
    with db.begin_write():
        if not (run := _get_leased_run(db, lease)):
            return None
        run.state, run.ended_at, run.summary, run.episodes, run.output = "scored", utc_now(), summary, episodes, output
        run.action_scores = action_scores
        submission, private = run.submission, run.suite.private
        runs = results.get_runs(db, submission.id, run.suite.version, private=private)
        if any(other.state != "scored" for other in runs):
            return None
        # Hidden tasks run last: they need the open tasks' calibration, and must not preempt a visible error.
        if remaining := run_queue.get_scored_suites(db, submission.challenge, private=private)[len(runs) :]:
            run_queue.enqueue(db, [submission], remaining, run.priority, neural=summary["neural"])
            return None
        db.add(results.combine_runs(runs))
        if private:
            standings.refresh(db, submission.team, ["final"])
            rank_range_queue.enqueue_large_boards(db, submission.challenge, private=True)
            return None
        run_queue.finish_submission(db, submission, "scored")
        private_suites = run_queue.get_current_suites(db, submission.challenge, private=True)
        run_queue.enqueue(db, [submission], private_suites, run_queue.PRIVATE_PRIORITY, neural=summary["neural"])
        standings.refresh(db, submission.team)
        rank_range_queue.enqueue_large_boards(db, submission.challenge, private=False)
        if not submission.team.is_baseline:
            background_queue.enqueue_job(db, PROBE_JOB, str(submission.id))
    return submission


def fail_run(db: Db, lease: Lease, error: GridArenaError) -> None:
    """Record a failure that the submission caused. `OptionsNeeded` is not charged to the team's quota."""
    with db.begin_write():
        if not (run := _get_leased_run(db, lease)):
            return
        run.output, submission = getattr(error, "output", ""), run.submission
        is_open = run.suite.visibility == "open"
        if not run.suite.private:
            submission.passed_limit = not is_open or getattr(error, "limit", None) in _LOAD_DEPENDENT_LIMITS
            submission.question = None
        if not is_open and submission.charge == "pending":
            submission.charge = "scored"  # An agent can fail on purpose, to signal a fact about the task.
        if is_open and isinstance(error, OptionsNeeded):
            submission.question = {"cause": error.cause, "candidates": [trial._asdict() for trial in error.trials]}
            submission.charge = "free" if submission.charge == "pending" else submission.charge
        _mark_failed(db, run, str(error), "submission")


def retry_run(db: Db, lease: Lease, cause: str) -> None:
    """Record a failure that the server caused, and requeue the run unless it has reached `MAX_ATTEMPTS`."""
    with db.begin_write():
        if run := _get_leased_run(db, lease):
            _requeue_or_fail(db, run, cause)


def handle_missing_plugin(db: Db, lease: Lease, name: str) -> None:
    """Requeue the run for a worker that provides the agent or task `name`. If none does, it is a server fault."""
    with db.begin_write():
        run = _get_leased_run(db, lease)
        if run and any(name in worker.provides for worker in run_queue.get_active_workers(db)):
            run.needs_plugin = name
            release_run(db, lease)
        elif run:
            error = f"The server could not score this: no worker has the plugin that provides {name}."
            _mark_failed(db, run, error, "server")


def reap_expired_leases(db: Db) -> None:
    with db.begin_write():
        for run in db.scalars(select(Run).where(Run.state == "running", Run.lease_until < utc_now())).all():
            _requeue_or_fail(db, run, "its worker stopped while running it")


def _get_leased_run(db: Db, lease: Lease) -> Run | None:
    return db.scalar(_SELECT_RUN.where(Run.id == lease.run_id, Run.lease == lease.token, Run.state == "running"))


def _requeue_or_fail(db: Db, run: Run, cause: str) -> None:
    if run.attempts < run_queue.MAX_ATTEMPTS:
        run.needs_room |= scheduling.needs_exclusive_worker(run.attempts)
        run_queue.requeue(db, run)
    else:
        _mark_failed(db, run, f"The server could not score this in {run.attempts} attempts: {cause}.", "server")


def _mark_failed(db: Db, run: Run, error: str, fault: str) -> None:
    run.state, run.ended_at, run.error, run.is_servers_fault = "failed", utc_now(), error, fault == "server"
    run_queue.cancel_runs(db, run.submission)
    if run.priority == run_queue.PRIVATE_PRIORITY:
        run.submission.failed_in_private = fault == "submission"
        standings.refresh(db, run.submission.team, ["final"])
        run.submission.challenge.revision += 1  # The final leaderboard lists the teams whose private run failed.
    else:
        run_queue.finish_submission(db, run.submission, "failed", results.get_team_error(run), fault)
