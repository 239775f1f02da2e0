"""The scheduling policy. It uses no database and no clock, so a simulation can run it.

A worker holds several jobs and executes one at a time, for one time slice, while the others are paused. Restarting a
slow job would lose its work, and running it beside others would make its time limits depend on the load.

Before each slice the scheduler selects a priority class by weighted fair queueing, and within that class the job with
the least `team_seconds`. One sort key makes the next job a single index look-up, and needs no predicted durations.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gridarena.server.storage.models import PriorityClass

TIME_SLICE_SECONDS = 0.2
DEMOTION_SECONDS = 2
"""An upload that has run for this long is demoted to `SLOW_UPLOAD`."""
UPLOAD_CLASSES = (PriorityClass.UPLOAD, PriorityClass.SLOW_UPLOAD)
WEIGHTS = {PriorityClass.SLOW_UPLOAD: 8, PriorityClass.BACKGROUND: 4, PriorityClass.FINAL: 4, PriorityClass.PRIVATE: 1}
"""`UPLOAD` has strict priority. The other classes share the remaining time in these proportions."""
IDLE_PERIOD_SECONDS = 0.2
GPU_WAIT_TIMEOUT_SECONDS = 60
"""How long a run in the GPU queue is reserved for workers with a GPU, while one is active."""

_CLASS_ORDER = {priority_class: index for index, priority_class in enumerate(PriorityClass)}
_EXPECTED_RUN_SECONDS = 0.1
_MAX_BURST_SECONDS = 10
_MAX_SLOW_UPLOADS_PER_TEAM = 2
_JOB_OVERHEAD_MB = 40
_ADMISSION_DELAY_PER_JOB = 1
_MAX_SHARED_ATTEMPTS = 3


@dataclass(eq=False)
class Job:
    """The scheduler's view of a run."""

    id: int
    team_id: int
    priority_class: PriorityClass
    team_seconds: float
    seconds_used: float = 0
    memory_mb: float = 0


@dataclass(frozen=True)
class AdmissionFilter:
    """Which queued runs a worker may start now."""

    priority_classes: frozenset[PriorityClass]
    throttled_teams: frozenset[int]
    """The ids of the teams whose uploads are not admitted."""
    is_idle: bool
    """Only an idle worker admits a run that needs an exclusive worker."""
    min_wait_seconds: float
    """For runs other than uploads. A paused job cannot migrate, so the least loaded worker admits it first."""


def compute_initial_team_seconds(max_team_seconds: float | None) -> float:
    """Order a new run after its team's unfinished runs in the class, so that a team with many delays only itself."""
    return 0 if max_team_seconds is None else max_team_seconds + _EXPECTED_RUN_SECONDS


def get_priority_class(current: PriorityClass, seconds_used: float) -> PriorityClass:
    is_demoted = current == PriorityClass.UPLOAD and seconds_used >= DEMOTION_SECONDS
    return PriorityClass.SLOW_UPLOAD if is_demoted else current


def needs_exclusive_worker(attempts: int) -> bool:
    """A run that crashes its worker also aborts the paused jobs there, so it is isolated after repeated attempts."""
    return attempts >= _MAX_SHARED_ATTEMPTS


class Scheduler:
    """The scheduling state of one worker."""

    def __init__(self, paused_memory_mb: float) -> None:
        self.jobs: list[Job] = []
        self._paused_memory_mb = paused_memory_mb
        self._unrecorded_usage: defaultdict[tuple[int, PriorityClass], float] = defaultdict(float)
        self._class_virtual_times = dict.fromkeys(WEIGHTS, 0.0)
        self._virtual_time = 0.0

    def get_admission_filter(self, *, is_burst: bool) -> AdmissionFilter:
        classes = set(PriorityClass)
        # Half of the memory is reserved for new uploads, and for classes that have no job on this worker.
        if sum(map(_get_memory_mb, _get_evictable_jobs(self.jobs))) > self._paused_memory_mb / 2:
            classes -= {job.priority_class for job in self.jobs} - {PriorityClass.UPLOAD}
        if is_burst:
            classes -= {PriorityClass.FINAL, PriorityClass.PRIVATE}
        slow_counts = Counter(job.team_id for job in self.jobs if job.priority_class == PriorityClass.SLOW_UPLOAD)
        throttled = frozenset(team_id for team_id, count in slow_counts.items() if count >= _MAX_SLOW_UPLOADS_PER_TEAM)
        return AdmissionFilter(frozenset(classes), throttled, not self.jobs, len(self.jobs) * _ADMISSION_DELAY_PER_JOB)

    def select_job(self, queue_heads: Iterable[Job]) -> Job | None:
        """Select the job for the next time slice, from `jobs` and the first queued job of each class."""
        return min([*self.jobs, *queue_heads], key=self._get_sort_key, default=None)

    def record_usage(self, job: Job, seconds: float) -> None:
        """Account for one time slice. An overrun is not charged: it is server work, such as building a suite."""
        seconds, priority_class = min(seconds, TIME_SLICE_SECONDS), job.priority_class
        job.seconds_used += seconds
        self._unrecorded_usage[job.team_id, priority_class] += seconds
        if priority_class in WEIGHTS:
            self._virtual_time = self._get_virtual_time(priority_class)
            self._class_virtual_times[priority_class] = self._virtual_time + seconds / WEIGHTS[priority_class]

    def pop_usage(self) -> dict[tuple[int, PriorityClass], float]:
        """Return the seconds used since the last call, by team id and priority class."""
        usage, self._unrecorded_usage = self._unrecorded_usage, defaultdict(float)
        return usage

    def select_job_to_evict(self, next_job: Job) -> Job | None:
        """If the paused jobs exceed their memory limit, select the one with the most memory per second of lost work."""
        candidates = _get_evictable_jobs([job for job in self.jobs if job is not next_job])
        if sum(map(_get_memory_mb, candidates)) <= self._paused_memory_mb:
            return None
        return max(candidates, key=lambda job: _get_memory_mb(job) / max(job.seconds_used, TIME_SLICE_SECONDS))

    def _get_sort_key(self, job: Job) -> tuple[float, ...]:
        team_seconds = job.team_seconds + self._unrecorded_usage.get((job.team_id, job.priority_class), 0)
        return self._get_virtual_time(job.priority_class), _CLASS_ORDER[job.priority_class], team_seconds, job.id

    def _get_virtual_time(self, priority_class: PriorityClass) -> float:
        """Virtual time, as in weighted fair queueing. A class accumulates no credit while it is empty."""
        if priority_class not in WEIGHTS:
            return -math.inf
        return max(self._class_virtual_times[priority_class], self._virtual_time)


class BurstDetector:
    """Detects a burst of uploads. Private runs wait for an idle period, since public scores need the low latency."""

    def __init__(self) -> None:
        self._burst_start = self._last_upload = -math.inf

    def record_upload(self, now: float) -> None:
        if not self.has_recent_upload(now):
            self._burst_start = now
        self._last_upload = now

    def has_recent_upload(self, now: float) -> bool:
        return now - self._last_upload < IDLE_PERIOD_SECONDS

    def is_burst(self, now: float) -> bool:
        return self.has_recent_upload(now) and now - self._burst_start < _MAX_BURST_SECONDS


def _get_evictable_jobs(jobs: list[Job]) -> list[Job]:
    """The job with the most `seconds_used` is never evicted, which guarantees progress."""
    return sorted(jobs, key=lambda job: job.seconds_used)[:-1]


def _get_memory_mb(job: Job) -> float:
    return _JOB_OVERHEAD_MB + job.memory_mb
