"""Executes one leased run on its own thread, in the time slices that the worker grants, and records the outcome."""

import logging
import math
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Self

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from gridarena.evaluator.envs.substitution import find_substitute_index
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.results.result import Result
from gridarena.evaluator.rollout.calibration import Calibration
from gridarena.evaluator.sandbox import Limits, PauseController, Sandbox
from gridarena.plugins.errors import AgentError, CheckpointError, OptionError
from gridarena.plugins.hooks import ScoredSubmission
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry
from gridarena.server.jobs import leases, run_queue
from gridarena.server.jobs.hidden_tasks import list_importable_tasks
from gridarena.server.jobs.plugin_routing import MissingPluginError, check_plugins
from gridarena.server.jobs.scheduling import Job
from gridarena.server.scoring import results
from gridarena.server.spec import ChallengeSpec
from gridarena.server.storage import suites
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.files import StoreUnavailableError, check_free_space
from gridarena.server.storage.models import Run, Score, StoredSuite, Submission

log = logging.getLogger("gridarena.worker")


class JobInterrupted(BaseException):
    """The worker has lost the lease, or is stopping."""


class JobControl:
    """Passes control between the worker's thread, which calls `resume` and `wait_for_yield`, and a job's thread."""

    def __init__(self, slice_seconds: float) -> None:
        self.lease: leases.Lease
        self.job: Job | None = None
        """None until a run has been acquired."""
        self.episodes_done = 0
        self.must_stop = self.has_ended = False
        self.error: BaseException | None = None
        self._pause_controller = PauseController(self._yield_if_expired)
        self._resumed, self._yielded = threading.Semaphore(0), threading.Semaphore(0)
        self._slice_seconds, self._slice_start = slice_seconds, time.monotonic()

    def resume(self) -> Self:
        self._resumed.release()
        return self

    def wait_for_yield(self) -> float:
        """Block until the job yields or ends, and return the duration of its time slice."""
        self._yielded.acquire()
        return time.monotonic() - self._slice_start

    def __enter__(self) -> None:
        self._pause_controller.__enter__()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._pause_controller.__exit__()
        self.has_ended, self.error = True, error
        self._yielded.release()

    def begin(self, lease: leases.Lease, job: Job) -> None:
        self.lease, self.job, self._slice_start = lease, job, time.monotonic()

    def report_progress(self, episodes_done: int) -> None:
        self.episodes_done = episodes_done
        self._yield_if_expired()

    def _yield_if_expired(self) -> None:
        if self.job and not self.must_stop and time.monotonic() - self._slice_start >= self._slice_seconds:
            with self._pause_controller.pause() as self.job.memory_mb:
                self._yielded.release()
                self._resumed.acquire()
            self._slice_start = time.monotonic()
        if self.must_stop:
            raise JobInterrupted


def execute_run(app_context: AppContext, sandbox: Sandbox | None, db: Db, run: Run, control: JobControl) -> None:
    """Evaluate `run`, and then complete, fail or requeue it under `control.lease`."""
    lease = control.lease
    try:
        check_free_space(app_context.scratch)  # Otherwise a failed write would use an attempt, or fail the agent.
        metric = results.get_metric(run.suite)
        result = _evaluate(app_context, sandbox, db, run, control)
        metric_fields = metric.compute_summary_fields(result.episodes)
    except JobInterrupted:
        leases.release_run(db, lease)
    except StoreUnavailableError, OperationalError:
        db.rollback()
        leases.release_run(db, lease)
        raise
    except MissingPluginError as error:
        leases.handle_missing_plugin(db, lease, str(error))
    except (AgentError, CheckpointError, OptionError) as error:
        leases.fail_run(db, lease, error)
    except Exception as error:
        log.exception("Run %d failed with an internal error", lease.run_id)
        db.rollback()
        leases.retry_run(db, lease, f"an internal error ({type(error).__name__}), which is in the server's log")
    else:
        summary, episodes = result.summary() | metric_fields, result.episodes
        output = summary.pop("output")
        scores = episodes.read_scores() if episodes.read_scores else None
        packed_scores = scores.to_bytes() if scores else None
        if submission := leases.complete_run(db, lease, summary, episodes.to_bytes(), output, packed_scores):
            _notify_plugins(db, submission)


def get_limits(spec: ChallengeSpec, *, private: bool, episodes: int | None = None) -> Limits:
    """Scale a private run's time and output limits by its episode count, so a public pass implies a private one."""
    limits = Limits(**spec.limits.model_dump(exclude_none=True))
    factor = math.ceil(2 * (episodes or spec.private_seeds) / spec.public_seeds) if private else 1
    return replace(
        limits,
        wall_seconds=factor * limits.wall_seconds,
        cpu_seconds=factor * limits.cpu_seconds,
        output_bytes=factor * limits.output_bytes,
    )


def _evaluate(app_context: AppContext, sandbox: Sandbox | None, db: Db, run: Run, control: JobControl) -> Result:
    submission, stored = run.submission, run.suite
    spec, options = submission.challenge.spec, Options.parse(submission.options)
    agent, calibration = _find_previous_calibration(db, run, stored) or (submission.agent, None)
    missing_loader = check_plugins(db, agent, stored.facts["env"])
    open_suites = run_queue.get_open_suites(db, submission.challenge)
    rules = Rules(
        allow_code=spec.allow_code,
        allow_full_view=spec.allow_full_view,
        agents=None if submission.user_id is None and submission.team.is_baseline else spec.agents,
        limits=get_limits(spec, private=stored.private, episodes=stored.facts.get("most_episodes")),
        assume=Options.parse(spec.assume),
        tasks=[Task(public.facts["env"], public.facts["env_kwargs"], is_stored=True) for public in open_suites],
        open_tasks=list_importable_tasks(db, spec),
    )
    # The solver can take seconds, so a new upload defers it to its private run.
    if run.priority != run_queue.UPLOAD_PRIORITY:
        suites.record_solver_metrics(db, stored)
    suite = suites.open_suite(db, stored)
    if stored.visibility != "open":
        candidates = [suites.open_suite(db, public) for public in open_suites]
        index = find_substitute_index(suite, candidates)
        rules = replace(rules, substitute=candidates[index])
        agent, calibration = _find_previous_calibration(db, run, open_suites[index]) or (agent, calibration)
    digests = {file.name: file.digest for file in submission.files}
    db.release()
    with tempfile.TemporaryDirectory(dir=app_context.scratch) as scratch:
        files = {name: app_context.store.get_local_path(digest, Path(scratch)) for name, digest in digests.items()}
        try:
            return evaluate_entry(
                Entry(files, agent, options, calibration),
                suite,
                sandbox,
                rules=rules,
                device=app_context.settings.device,
                record_actions=not stored.private,
                progress=control.report_progress,
            )
        except CheckpointError as error:
            if missing_loader:  # That loader might have accepted the file.
                raise MissingPluginError(missing_loader) from error
            raise


def _find_previous_calibration(db: Db, run: Run, stored: StoredSuite) -> tuple[str, Calibration] | None:
    """Return the loader and options of the submission's latest scored public run, preferring the task of `stored`.

    A submission keeps them on hidden tasks, on the private seeds and on every later version. Those of a hidden task's
    run are never reused, because an agent could encode that task in them.
    """
    is_first_stage = not run.suite.private and run.suite.visibility == "open"
    query = select(Run.summary, StoredSuite).join(StoredSuite).where(Run.submission_id == run.submission_id)
    query = query.where(Run.state == "scored", ~StoredSuite.private)
    query = query.where(StoredSuite.version <= stored.version - is_first_stage)
    query = query.order_by(StoredSuite.version.desc(), StoredSuite.task != stored.task, StoredSuite.task)
    if not (summaries := [summary for summary, suite in db.execute(query) if summary and suite.visibility == "open"]):
        return None
    summary = next((summary for summary in summaries if summary["env"] == stored.facts["env"]), summaries[0])
    options = Options.parse(summary["options"])
    return summary["agent"], Calibration(options, summary["calibrated"], summary.get("assumed", ()))


def _notify_plugins(db: Db, submission: Submission) -> None:
    latest_first = select(Score).filter_by(submission_id=submission.id, private=False).order_by(-Score.version)
    if score := db.scalars(latest_first).first():
        slug, team = submission.challenge.slug, submission.team.display_name
        db.release()
        log.info("Submission %d to %s scored %.4f", submission.id, slug, score.mean_return)
        metrics = (score.mean_return, (score.low, score.high), score.figure)
        get_registry().notify_submission_scored(ScoredSubmission(submission.id, slug, team, score.agent, *metrics))
