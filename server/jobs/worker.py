"""A worker: it holds several jobs, grants each time slice to the one that the scheduler selects, and renews leases."""

import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from queue import Empty, SimpleQueue

from sqlalchemy import delete
from sqlalchemy.exc import DBAPIError

from gridarena.evaluator.devices import has_gpu
from gridarena.evaluator.sandbox import Sandbox
from gridarena.server.jobs import leases, plugin_routing, run_queue, scheduling
from gridarena.server.jobs.background import BackgroundExecutor, JobKind, Workload
from gridarena.server.jobs.execution import JobControl, execute_run
from gridarena.server.jobs.scheduling import AdmissionFilter, Job
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.files import StoreUnavailableError
from gridarena.server.storage.models import PriorityClass, WorkerRecord, utc_now
from gridarena.server.storage.notifications import Wait

log = logging.getLogger("gridarena.worker")

MAX_THREADS = 10_000
"""Effectively unbounded: memory limits the number of jobs on a worker."""
_POLL_SECONDS = 1
"""The maximum delay that a lost notification causes."""
_TASK_TIMEOUT_SECONDS = 0.5


class Worker:
    def __init__(
        self,
        app_context: AppContext,
        sandbox: Sandbox | None,
        index: int = 0,
        worker_count: int = 1,
        job_kinds: Sequence[JobKind] = (),
    ) -> None:
        """`index` is its 0-based position among the `worker_count` workers that were started together."""
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self.stopping = False
        self.send_task: Callable[[], bool] = lambda: False
        """Requests a call of `execute_next_job` on another thread. If it returns False, `_threads` makes the call."""
        self._app_context, self._sandbox = app_context, sandbox
        self._scheduler = scheduling.Scheduler(app_context.settings.paused_memory_mb)
        self._burst_detector = scheduling.BurstDetector()
        # The first of several workers does no work that cannot be paused, so an upload is scored within a second.
        self._capabilities = run_queue.WorkerCapabilities(has_gpu(), prepares_suites=index > 0 or worker_count == 1)
        kinds = [kind for kind in job_kinds if self._capabilities.prepares_suites or kind.workload is Workload.NETWORK]
        self._background = BackgroundExecutor(app_context, sandbox, kinds)
        self._lease_duration = timedelta(seconds=app_context.settings.lease_seconds)
        self._controls: dict[Job, JobControl] = {}
        self._lock = threading.Lock()
        """Guards `_scheduler` and `_controls`, which the heartbeat thread also uses."""
        self._pending_starts: SimpleQueue[Callable[[], str]] = SimpleQueue()
        self._threads = ThreadPoolExecutor(MAX_THREADS)

    @property
    def has_jobs(self) -> bool:
        return bool(self._controls)

    def run_forever(self) -> None:
        """Execute runs and background jobs until `stop` is called."""
        stopped = threading.Event()
        heartbeat = threading.Thread(target=self._send_heartbeats, args=[stopped], daemon=True)
        heartbeat.start()
        threading.Thread(target=self._background.run_until, args=[stopped], daemon=True).start()
        queues = ["gpu", "cpu"] if self._capabilities.has_gpu else ["cpu"]
        with self._app_context.notifier.listen_for_work(queues) as wait:
            while not self.stopping or self.has_jobs:
                try:
                    self._run_or_wait(wait)
                    continue
                except (DBAPIError, StoreUnavailableError) as error:
                    log.warning("Waiting for the database or the file store: %s", error)
                except Exception:  # The paused jobs must survive. The failed job's lease expires, and it is retried.
                    log.exception("A time slice failed")
                time.sleep(0 if self.stopping else _POLL_SECONDS)
        stopped.set()
        heartbeat.join()
        with suppress(DBAPIError), self._app_context.open_session() as db, db.begin_write():
            db.execute(delete(WorkerRecord).where(WorkerRecord.name == self.name))
            self._background.release_jobs(db)

    def run_time_slice(self, *, is_burst: bool = False) -> bool:
        """Run the next job for one time slice. Returns False if no job is runnable."""
        if not (control := self._dispatch(is_burst)):
            return False
        seconds = control.wait_for_yield()
        if job := control.job:
            with self._lock:
                self._scheduler.record_usage(job, seconds)
                if control.has_ended:
                    del self._controls[job]
                    self._scheduler.jobs.remove(job)
            if job.priority_class == PriorityClass.UPLOAD:
                self._burst_detector.record_upload(time.monotonic())
        if control.error:
            raise control.error
        return True

    def execute_next_job(self) -> str:
        """Execute the job that `run_time_slice` has admitted. Returns the outcome, for Celery's monitors."""
        try:
            execute = self._pending_starts.get_nowait()
        except Empty:
            return "This worker has no job to start."
        return execute()

    def stop(self) -> None:
        """Release every run, and make `run_forever` return. It is safe to call from a signal handler."""
        self.stopping = True
        for control in list(self._controls.values()):
            control.must_stop = True

    def send_heartbeat(self) -> None:
        """Update this worker's record, renew its leases, and requeue the runs whose leases have expired."""
        with self._app_context.open_session() as db, db.begin_write():
            db.execute(delete(WorkerRecord).where(WorkerRecord.seen_at < utc_now() - timedelta(hours=1)))
            fields = {"has_gpu": self._capabilities.has_gpu, "provides": plugin_routing.list_local_plugins()}
            db.merge(WorkerRecord(name=self.name, seen_at=utc_now(), **fields))
            remote_plugins = plugin_routing.get_remote_only_plugins(db)
            self._capabilities = replace(self._capabilities, remote_only_plugins=remote_plugins)
            with self._lock:
                leases.record_usage(db, self._scheduler.pop_usage())
                for job, control in self._controls.items():
                    progress = control.episodes_done, job.seconds_used
                    if run := leases.renew_lease(db, control.lease, self._lease_duration, *progress):
                        job.team_id, job.team_seconds = run.team_id, run.team_seconds
                        job.priority_class = PriorityClass(run.lane)
                    else:
                        control.must_stop = True
            leases.reap_expired_leases(db)
            self._background.renew_leases(db)

    def _run_or_wait(self, wait: Wait) -> None:
        is_burst = self._burst_detector.is_burst(time.monotonic())
        if is_idle := not self.run_time_slice(is_burst=is_burst):
            timeout = scheduling.IDLE_PERIOD_SECONDS if is_burst else _POLL_SECONDS
        elif self._background.has_interactive_job and not self._burst_detector.has_recent_upload(time.monotonic()):
            timeout = scheduling.TIME_SLICE_SECONDS
        else:
            return
        with nullcontext() if is_burst else self._background.resume_cpu_jobs(is_idle=is_idle):
            if wait(timeout):
                self._burst_detector.record_upload(time.monotonic())

    def _dispatch(self, is_burst: bool) -> JobControl | None:
        """Resume or start the job that gets the next time slice."""
        for control in self._controls.values():
            if control.must_stop:
                return control.resume()
        with self._app_context.open_session() as db:
            admission = self._scheduler.get_admission_filter(is_burst=is_burst)
            # Idle workers poll frequently, so this query must not take the write lock.
            heads = run_queue.get_queue_heads(db, admission, self._capabilities)
            with self._lock:
                job = self._scheduler.select_job(heads)
            if job is None:
                return None
            if evicted := self._scheduler.select_job_to_evict(job):
                log.warning("Run %d is requeued, because paused runs exceed GRIDARENA_PAUSED_MEMORY_MB", evicted.id)
                control = self._controls[evicted]
                leases.release_run(db, control.lease, exclusive=True)
                control.must_stop = True
                return control.resume()
        return self._controls[job].resume() if job in self._controls else self._start_job(job.priority_class, admission)

    def _start_job(self, priority_class: PriorityClass, admission: AdmissionFilter) -> JobControl:
        # Without a sandbox, agents share this process's random number generators, so they must not be interleaved.
        control = JobControl(scheduling.TIME_SLICE_SECONDS if self._sandbox else math.inf)
        started = threading.Event()

        def acquire_and_execute() -> str:
            started.set()
            with control, self._app_context.open_session() as db:
                duration, capabilities = self._lease_duration, self._capabilities
                if not (run := leases.acquire_run(db, self.name, duration, priority_class, admission, capabilities)):
                    return "Another worker acquired the run."
                job = Job(run.id, run.team_id, priority_class, run.team_seconds)
                control.begin(leases.Lease.from_run(run), job)
                with self._lock:
                    self._controls[job] = control
                    self._scheduler.jobs.append(job)
                control.must_stop |= self.stopping
                execute_run(self._app_context, self._sandbox, db, run, control)
                return f"Run {job.id} of submission {run.submission_id} is {run.state}."

        self._pending_starts.put(acquire_and_execute)
        if not (self.send_task() and started.wait(_TASK_TIMEOUT_SECONDS)):
            self._threads.submit(self.execute_next_job)
        return control

    def _send_heartbeats(self, stopped: threading.Event) -> None:
        while not stopped.is_set():
            try:
                self.send_heartbeat()
            except Exception as error:
                log.warning("A heartbeat failed: %s", error)
            stopped.wait(min(1, self._lease_duration.total_seconds() / 4))
