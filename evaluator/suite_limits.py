"""Generates a challenge's suite in a subprocess with resource limits. It requires a Unix.

A task's arguments can make its code exhaust the memory or loop forever, as Minigrid's rejection sampling does when the
objects do not fit, and a thread cannot be stopped.
"""

import resource
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from statistics import median
from typing import Any

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import SUCCESS_THRESHOLD, Task
from gridarena.evaluator.parallel import WorkerExitError, abort_call, run_in_subprocess
from gridarena.evaluator.suites import build_suite, unpack_suite, validate_arguments
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import log

MEMORY_MB = 2048
# These limits are CPU seconds, so that the machine's load cannot cause a rejection.
MAKE_TIMEOUT = 10
RESET_TIMEOUT = 3
MAX_GENERATION_SECONDS = 300
_STALL_TIMEOUT = 120
"""Between two resets, which may include compiling the kernels."""

_TIMED_RESETS = 20
_WALL_CLOCK_FACTOR = 20


def build_suite_with_limits(task: Task, seeds: Iterable[int], planned_seeds: int = 0) -> Suite:
    """As `build_suite`, but raises `TaskError` if the task exceeds a limit, or would for `planned_seeds` seeds."""
    # A task's author chose its defaults, and these arguments do not affect the layout.
    if not task.kwargs.keys() - {"max_steps", "max_episode_steps", SUCCESS_THRESHOLD}:
        return build_suite(task, seeds)
    worker = _SuiteWorker(task, list(map(int, seeds)), planned_seeds)
    try:
        return unpack_suite(run_in_subprocess(worker.run))
    except WorkerExitError as error:
        raise _make_error(task, f"the process that generated it exited with status {error.returncode}") from None


class _SuiteWorker:
    """Runs only in the subprocess, since it changes the process's limits, its signal handlers and the task's class."""

    def __init__(self, task: Task, seeds: list[int], planned_seeds: int) -> None:
        self._task, self._seeds, self._planned_seeds = task, seeds, planned_seeds
        self._reset_times: list[float] = []
        self._reset_timeout, self._timeout_reason = RESET_TIMEOUT, ""

    def run(self) -> bytes:
        log.disabled = True  # The parent has already reported any broken plugin.
        _set_soft_limit(resource.RLIMIT_DATA, MEMORY_MB << 20)
        for signal_number in (signal.SIGPROF, signal.SIGALRM):
            signal.signal(signal_number, lambda *_: abort_call(_make_error(self._task, self._timeout_reason)))
        try:
            return self._generate().to_bytes()
        except Exception as error:
            if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
                abort_call(_make_error(self._task, f"it needs over {MEMORY_MB} MB of memory, which is the limit"))
            if isinstance(error, TaskError):
                raise
            raise _make_error(self._task, f"generating it raised {type(error).__name__}: {error}") from error

    def _generate(self) -> Suite:
        from gridarena.evaluator.envs.factory import make_env, try_reset

        self._set_timeout(MAKE_TIMEOUT, f"making it takes over {MAKE_TIMEOUT} s, which is the limit")
        validate_arguments(self._task)
        env = make_env(self._task)
        self._limit_resets(type(env.unwrapped))
        suite = build_suite(self._task, self._seeds)
        if not suite.has_kernel:  # Such a suite resets no seeds while it is generated.
            for seed in self._seeds[:_TIMED_RESETS]:
                try_reset(self._task, env, seed)
        return suite

    def _limit_resets(self, env_class: Any) -> None:
        original_reset = env_class.reset
        reason = f"starting an episode takes over {self._reset_timeout} s, which is the limit"

        def reset(*args: Any, **kwargs: Any) -> Any:
            self._check_estimated_time()
            self._set_timeout(self._reset_timeout, f"{reason}. Perhaps its objects do not fit into its grid")
            result = original_reset(*args, **kwargs)
            self._set_timeout(_STALL_TIMEOUT, f"generating its episodes stalled for {_STALL_TIMEOUT} s")
            return result

        env_class.reset = reset

    def _check_estimated_time(self) -> None:
        """Extrapolate from the first resets, or from fewer if they are slow."""
        times = self._reset_times
        if len(times) > _TIMED_RESETS:
            return
        times.append(time.thread_time())  # While a CPU timer is armed, the process's clock advances only at each tick.
        if len(times) > _TIMED_RESETS or (len(times) > 3 and times[-1] - times[0] > self._reset_timeout):
            seconds = median(later - earlier for earlier, later in pairwise(times)) * self._planned_seeds
            if seconds > MAX_GENERATION_SECONDS:
                estimate = f"starting {self._planned_seeds:,} episodes would take about {seconds:,.0f} s"
                remedy = f"the limit is {MAX_GENERATION_SECONDS} s. Use fewer seeds or a smaller task"
                abort_call(_make_error(self._task, f"{estimate}, and {remedy}"))

    def _set_timeout(self, seconds: float, reason: str) -> None:
        self._timeout_reason = reason
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, seconds * _WALL_CLOCK_FACTOR)  # For a task that blocks.
        # A loop in native code never lets a signal handler run.
        _set_soft_limit(resource.RLIMIT_CPU, int(time.process_time() + 2 * seconds) + 1)


def _set_soft_limit(limit: int, value: int) -> None:
    with suppress(ValueError):  # The hard limit is lower.
        resource.setrlimit(limit, (value, resource.getrlimit(limit)[1]))


def _make_error(task: Task, reason: str) -> TaskError:
    return TaskError(f"{task.env} cannot be used with the arguments {task.kwargs}: {reason}.")
