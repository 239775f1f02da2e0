"""Executes a worker's background jobs, each on its own thread.

A job that uses the CPU proceeds only while its worker is not executing a run. The worker never waits for a job, and
each kind has its own threads, so a job that hangs delays neither a run nor a job of another kind.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto

from gridarena.evaluator.sandbox import PauseController, Sandbox
from gridarena.server.jobs import background_queue
from gridarena.server.jobs.execution import JobInterrupted
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import BackgroundJob, utc_now
from gridarena.server.storage.notifications import BACKGROUND_QUEUE

log = logging.getLogger("gridarena.worker")

_POLL_SECONDS = 1


class Workload(Enum):
    NETWORK = auto()
    """It mostly waits, so it is never paused."""
    INTERACTIVE = auto()
    """CPU work that a user waits for. It is paused for new uploads, and alternates with other runs."""
    IDLE = auto()
    """CPU work that gets no time slice of its own."""


@dataclass(frozen=True)
class JobKind:
    name: str
    label: str
    """For the Queue page."""
    handler: Callable[[JobContext], None]
    """It must be idempotent, and must return if the rows that the job refers to have been deleted."""
    workload: Workload
    retry_delays: Sequence[float] = (1, 10)
    """The seconds before each retry."""
    timeout_seconds: float = 300
    """An attempt is abandoned after so long without progress. Pauses do not count."""
    concurrency: int = 1
    """The maximum number of jobs of this kind on one worker."""


class JobError(Exception):
    """An expected failure of an attempt. Without `retry`, the job fails at once."""

    def __init__(self, message: str, *, retry: bool = True) -> None:
        super().__init__(message)
        self.retry = retry


class JobContext:
    """One attempt of a job, as its handler sees it."""

    def __init__(
        self, kind: JobKind, job: BackgroundJob, db: Db, app_context: AppContext, sandbox: Sandbox | None
    ) -> None:
        self.kind, self.key, self.payload = kind, job.key, job.payload
        self.db, self.app_context, self.sandbox = db, app_context, sandbox
        self.is_last_attempt = job.attempts > len(kind.retry_delays)
        self.progress = 0.0
        self.must_stop = False
        self._job_id, self._lease = job.id, job.lease or ""
        self._is_cpu_free: threading.Event | None = None
        self._pause_controller = PauseController(lambda: self.report_progress(self.progress))
        self._last_progress_time: float | None = self._pause_controller.get_time()
        """None while it is paused."""

    def report_progress(self, fraction: float) -> None:
        """Record `fraction`, and block while a run needs the CPU. A sandboxed process calls it implicitly.

        Raises:
            JobInterrupted: The lease has been lost.
        """
        self.progress = fraction
        if self._is_cpu_free and not self._is_cpu_free.is_set():
            self._last_progress_time = None
            with self._pause_controller.pause():
                while not self.must_stop and not self._is_cpu_free.wait(_POLL_SECONDS):
                    pass
        self._last_progress_time = self._pause_controller.get_time()
        if self.must_stop:
            raise JobInterrupted

    @contextmanager
    def begin_write(self) -> Iterator[None]:
        """Like `Db.begin_write`, but it raises `JobInterrupted` if the lease has been lost."""
        with self.db.begin_write():
            if not self.find_row(self.db):
                raise JobInterrupted
            yield

    def find_row(self, db: Db) -> BackgroundJob | None:
        """Return None if the lease has been lost."""
        return background_queue.find_leased_job(db, self._job_id, self._lease)

    def has_timed_out(self) -> bool:
        start_time = self._last_progress_time
        return start_time is not None and self._pause_controller.get_time() - start_time > self.kind.timeout_seconds

    def execute(self, is_cpu_free: threading.Event | None = None) -> None:
        """Call the handler, and record the outcome. It is paused while `is_cpu_free` is clear."""
        self._is_cpu_free = is_cpu_free
        with self.db, suppress(JobInterrupted):
            error = self._call_handler()
            self.db.rollback()
            with self.db.begin_write():
                if (job := self.find_row(self.db)) and error:
                    background_queue.fail_attempt(job, str(error), self.kind.retry_delays if error.retry else ())
                elif job:
                    background_queue.complete_job(self.db, job)

    def _call_handler(self) -> JobError | None:
        try:
            with self._pause_controller:
                self.report_progress(0)
                self.kind.handler(self)
        except JobError as error:
            log.warning("The job %s %s failed: %s", self.kind.name, self.key, error)
            return error
        except Exception as error:
            log.exception("The job %s %s failed with an internal error", self.kind.name, self.key)
            return JobError(f"An internal error ({type(error).__name__}), which is in the server's log.")
        return None


class BackgroundExecutor:
    def __init__(self, app_context: AppContext, sandbox: Sandbox | None, kinds: Sequence[JobKind]) -> None:
        self._app_context, self._sandbox, self._kinds = app_context, sandbox, kinds
        self._lease_duration = timedelta(seconds=app_context.settings.lease_seconds)
        self._is_cpu_free = threading.Event()
        self._is_idle = False
        self._jobs: set[JobContext] = set()
        """Several threads change it, so iterate over a copy."""

    @property
    def has_interactive_job(self) -> bool:
        return any(job.kind.workload is Workload.INTERACTIVE for job in self._jobs.copy())

    @contextmanager
    def resume_cpu_jobs(self, *, is_idle: bool) -> Iterator[None]:
        """Only a worker that `is_idle` starts `IDLE` jobs, so that none stays paused while another worker is free."""
        self._is_idle = is_idle
        self._is_cpu_free.set()
        try:
            yield
        finally:
            self._is_cpu_free.clear()

    def acquire_job(self, kind: JobKind) -> JobContext | None:
        with self._app_context.open_session() as db:
            job = background_queue.acquire_job(db, kind.name, self._lease_duration, len(kind.retry_delays) + 1)
        job_db = self._app_context.open_session("worker")
        return JobContext(kind, job, job_db, self._app_context, self._sandbox) if job else None

    def start_due_jobs(self) -> None:
        for kind in self._kinds:
            while self._has_capacity(kind) and (job := self.acquire_job(kind)):
                self._jobs.add(job)
                threading.Thread(target=self._execute, args=[job], daemon=True).start()

    def run_until(self, stopped: threading.Event) -> None:
        """Start jobs as they become due."""
        with self._app_context.notifier.listen_for_work([BACKGROUND_QUEUE]) as wait:
            while not stopped.is_set():
                try:
                    self.start_due_jobs()
                except Exception as error:
                    log.warning("Background jobs could not be started: %s", error)
                wait(_POLL_SECONDS)

    def renew_leases(self, db: Db) -> None:
        """Also record progress, and abandon the attempts that have timed out. Call it inside `begin_write()`."""
        for job in self._jobs.copy():
            row = job.find_row(db)
            if row and not job.has_timed_out():
                row.run_at, row.progress = utc_now() + self._lease_duration, job.progress
                continue
            if row:
                error = f"It made no progress for {job.kind.timeout_seconds:g} seconds."
                background_queue.fail_attempt(row, error, job.kind.retry_delays)
            job.must_stop = True
            self._jobs.discard(job)
        background_queue.delete_old_failures(db)

    def release_jobs(self, db: Db) -> None:
        """Requeue this worker's jobs, without waiting for their threads. Call it inside `begin_write()`."""
        for job in self._jobs.copy():
            job.must_stop = True
            if row := job.find_row(db):
                background_queue.release_job(row)

    def _has_capacity(self, kind: JobKind) -> bool:
        is_admitted = kind.workload is not Workload.IDLE or (self._is_idle and self._is_cpu_free.is_set())
        return is_admitted and sum(job.kind is kind for job in self._jobs.copy()) < kind.concurrency

    def _execute(self, job: JobContext) -> None:
        try:
            job.execute(None if job.kind.workload is Workload.NETWORK else self._is_cpu_free)
        except Exception as error:  # The lease expires, and the job is retried.
            log.warning("The outcome of the job %s %s could not be recorded: %s", job.kind.name, job.key, error)
        self._jobs.discard(job)
        self._app_context.notifier.wake_workers(BACKGROUND_QUEUE)
