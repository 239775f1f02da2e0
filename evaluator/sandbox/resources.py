"""Controls the resources of a sandboxed process: its limits, its pauses, its CPU affinity and its lifetime."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, Self

from gridarena.plugins.errors import AgentError

MAX_SCRATCH_ENTRIES = 1000
_PR_SET_PDEATHSIG = 1
_TICKS_PER_PINNING = 20
_pinning_allowed = threading.Event()


@dataclass(frozen=True)
class Limits:
    """The resources that one run may use."""

    memory_mb: int = 4096
    """In addition to the runtime's own memory."""
    gpu_memory_mb: int = 4096
    wall_seconds: float = 600
    cpu_seconds: int = 600
    answer_seconds: float = 60
    """The timeout for loading the file, and for each batch of actions."""
    threads: int = 64
    output_bytes: int = 16 << 20
    scratch_mb: int = 64
    """The files that it writes in its own directory."""

    def create_error(self, limit: str) -> AgentError:
        causes = {
            "memory": f"used more than {self.memory_mb} MB of memory",
            "gpu_memory": f"used more than {self.gpu_memory_mb} MB of GPU memory",
            "wall_time": f"ran for more than {self.wall_seconds:g} s",
            "cpu_time": f"used more than {self.cpu_seconds} s of CPU time",
            "answer_time": f"gave no answer within {self.answer_seconds:g} s",
            "threads": f"started more than {self.threads} threads",
            "scratch": f"wrote more than {self.scratch_mb} MB or {MAX_SCRATCH_ENTRIES:,} files",
            "output": f"printed more than {self.output_bytes:,} bytes",
        }
        return AgentError(f"it {causes[limit]}, which is the limit.", limit)


class Pausable(Protocol):
    def pause(self) -> float:
        """Stop the process, and return the memory that it has allocated since it started, in MB."""

    def resume(self) -> None: ...


class PauseController:
    """A context manager that can pause or cancel the sandboxed processes that this thread starts, even hung ones.

    They call `poll` many times a second. It may block inside `pause()`, or raise to end the evaluation.
    """

    def __init__(self, poll: Callable[[], None] = lambda: None) -> None:
        self.poll = poll
        self.processes: set[Pausable] = set()
        self._seconds_paused = 0.0

    def __enter__(self) -> Self:
        self._token = _controller.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _controller.reset(self._token)

    def get_time(self) -> float:
        """Return the monotonic time that limits are measured in. It excludes pauses."""
        return time.monotonic() - self._seconds_paused

    @contextmanager
    def pause(self) -> Iterator[float]:
        """Stop the processes, and yield the memory that they hold, in MB."""
        start_time = time.monotonic()
        try:
            yield sum(process.pause() for process in self.processes)
        finally:
            for process in self.processes:
                process.resume()
            self._seconds_paused += time.monotonic() - start_time


_controller: ContextVar[PauseController | None] = ContextVar("pause_controller", default=None)


def get_pause_controller() -> PauseController:
    return _controller.get() or PauseController()


def allow_pinning() -> None:
    """Enable `SharedCore`. Only GridArena's own programs do: a library user's subprocesses would inherit the pin."""
    _pinning_allowed.set()


def is_pinning_allowed() -> bool:
    return _pinning_allowed.is_set()


class SharedCore:
    """Pins this thread and a sandboxed process to one core.

    The two never run at once, and a round trip takes 6 times as long if it has to wake another core.
    """

    def __init__(self, pid: int) -> None:
        self._pids = (0, pid) if is_pinning_allowed() else ()
        self._allowed_cores, self._tick_count = os.sched_getaffinity(0), 0
        self._get_current_core = ctypes.CDLL(None).sched_getcpu

    def tick(self) -> None:
        """Periodically unpin both for one tick, so that the scheduler can move them off a busy core."""
        if self._tick_count % _TICKS_PER_PINNING == 0:
            self._set_affinity({self._get_current_core()})
        elif self._tick_count % _TICKS_PER_PINNING == _TICKS_PER_PINNING - 1:
            self.release()
        self._tick_count += 1

    def release(self) -> None:
        self._set_affinity(self._allowed_cores)

    def _set_affinity(self, cores: set[int]) -> None:
        for pid in self._pids:
            with suppress(OSError):
                os.sched_setaffinity(pid, cores)


def set_parent_death_signal(signal_number: int) -> None:
    """Have this process receive `signal_number` when its parent exits. Linux only."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
