"""A discrete-event simulation of the real scheduling policy, with lists in place of the database."""

import heapq
import random
from bisect import insort
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from gridarena.server.jobs import scheduling
from gridarena.server.storage.models import PriorityClass

DISPATCH_SECONDS = 0.003
HEARTBEAT_SECONDS = 1


@dataclass(eq=False)
class SimulatedJob:
    team: int
    seconds: float
    arrival: float = 0
    priority_class: PriorityClass = PriorityClass.UPLOAD
    memory_mb: float = 0
    private: SimulatedJob | None = None
    """Arrives when this job ends."""
    start_count: int = 0
    end: float | None = None
    id: int = 0
    team_seconds: float = 0
    is_exclusive: bool = False

    @property
    def latency(self):
        return self.end - self.arrival


def generate_deadline_load(slow_seconds, *, window=60, team_count=500, seed=0):
    """Return the fast and the slow uploads. Every team uploads within `window` seconds, and one in twenty is slow."""
    rng = random.Random(seed)

    def create_upload(team, seconds):
        private = SimulatedJob(team, 4 * seconds, priority_class=PriorityClass.FINAL)
        return SimulatedJob(team, seconds, rng.uniform(0, window), private=private)

    fast = [create_upload(team, rng.uniform(0.03, 0.1)) for team in range(team_count) if team % 20]
    return fast, [create_upload(team, slow_seconds * rng.uniform(0.5, 1)) for team in range(0, team_count, 20)]


class _Worker:
    def __init__(self, paused_memory_mb):
        self.scheduler, self.burst_detector = scheduling.Scheduler(paused_memory_mb), scheduling.BurstDetector()
        self.simulated_jobs, self.next_heartbeat = {}, 0


class Simulation:
    def __init__(self, jobs, workers=2, paused_memory_mb=2048):
        self.now = self.max_job_count = 0
        self._events, self._counter, self._idle = [], count(), [_Worker(paused_memory_mb) for _ in range(workers)]
        self._queues, self._unfinished = defaultdict(list), defaultdict(set)
        for job in jobs:
            self._schedule(job.arrival, self._submit, job)
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def _schedule(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._counter), action, arguments))

    def _submit(self, job):
        job.id, job.arrival = next(self._counter), self.now
        self._set_class(job, job.priority_class)
        self._enqueue(job)

    def _set_class(self, job, priority_class):
        self._unfinished[job.team, job.priority_class].discard(job)
        team_jobs = self._unfinished[job.team, priority_class]
        max_seconds = max((other.team_seconds for other in team_jobs), default=None)
        job.priority_class, job.team_seconds = priority_class, scheduling.compute_initial_team_seconds(max_seconds)
        team_jobs.add(job)

    def _enqueue(self, job):
        insort(self._queues[job.priority_class], job, key=_get_sort_key)
        if self._idle:
            (worker := self._idle.pop(0)).burst_detector.record_upload(self.now)
            self._schedule(self.now, self._dispatch, worker)

    def _dispatch(self, worker):
        if self.now >= worker.next_heartbeat:
            self._send_heartbeat(worker)
        scheduler, is_burst = worker.scheduler, worker.burst_detector.is_burst(self.now)
        heads = dict(self._iter_queue_heads(scheduler.get_admission_filter(is_burst=is_burst)))
        selected = scheduler.select_job(heads)
        if selected is None:
            if is_burst:
                self._schedule(self.now + scheduling.IDLE_PERIOD_SECONDS, self._wake, worker)
            return self._idle.append(worker)
        while evicted := scheduler.select_job_to_evict(selected):
            job = self._release(worker, evicted)
            job.is_exclusive = True
            self._enqueue(job)
        if job := heads.get(selected):
            self._queues[job.priority_class].remove(job)
            worker.simulated_jobs[selected], selected.memory_mb = job, job.memory_mb
            scheduler.jobs.append(selected)
            job.start_count += 1
            self.max_job_count = max(self.max_job_count, len(scheduler.jobs))
        seconds = min(scheduling.TIME_SLICE_SECONDS, worker.simulated_jobs[selected].seconds - selected.seconds_used)
        return self._schedule(self.now + DISPATCH_SECONDS + seconds, self._finish_slice, worker, selected, seconds)

    def _wake(self, worker):
        if worker in self._idle:
            self._idle.remove(worker)
            self._dispatch(worker)

    def _finish_slice(self, worker, scheduled, seconds):
        worker.scheduler.record_usage(scheduled, seconds)
        if scheduled.priority_class == PriorityClass.UPLOAD:
            worker.burst_detector.record_upload(self.now)
        if scheduled.seconds_used >= worker.simulated_jobs[scheduled].seconds - 1e-9:
            job = self._release(worker, scheduled)
            job.end = self.now
            self._unfinished[job.team, job.priority_class].remove(job)
            if job.private:
                self._submit(job.private)
        self._dispatch(worker)

    def _release(self, worker, scheduled):
        worker.scheduler.jobs.remove(scheduled)
        return worker.simulated_jobs.pop(scheduled)

    def _iter_queue_heads(self, admission):
        for priority_class in admission.priority_classes:
            for job in self._queues[priority_class]:
                if priority_class in scheduling.UPLOAD_CLASSES:
                    is_admitted = job.team not in admission.throttled_teams
                else:
                    is_admitted = self.now - job.arrival >= admission.min_wait_seconds
                if is_admitted and (admission.is_idle or not job.is_exclusive):
                    yield scheduling.Job(job.id, job.team, priority_class, job.team_seconds), job
                    break

    def _send_heartbeat(self, worker):
        worker.next_heartbeat = self.now + HEARTBEAT_SECONDS
        usage = worker.scheduler.pop_usage()
        for team_and_class, seconds in usage.items():
            for job in self._unfinished[team_and_class]:
                job.team_seconds += seconds
        for priority_class in {priority_class for _, priority_class in usage}:
            self._queues[priority_class].sort(key=_get_sort_key)
        for scheduled, job in worker.simulated_jobs.items():
            new_class = scheduling.get_priority_class(job.priority_class, scheduled.seconds_used)
            if new_class != job.priority_class:
                self._set_class(job, new_class)
            scheduled.priority_class, scheduled.team_seconds = job.priority_class, job.team_seconds


def _get_sort_key(job):
    return job.team_seconds, job.id
