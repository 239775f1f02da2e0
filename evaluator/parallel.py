"""Runs functions in worker processes: the shards of a long job on idle cores, or one call in a fresh interpreter.

`ProcessPoolExecutor` cannot start these workers. Its spawn and forkserver methods import the user's `__main__` again,
which reruns a script that has no `__main__` guard, and forking is unsafe once threads or CUDA have started.
"""

import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from gridarena.evaluator.cache import get_cache_directory
from gridarena.plugins.errors import OptionError

type WorkerFactory[T] = Callable[[], AbstractContextManager[Callable[[int], T]]]
"""Pickled for each shard worker, where it yields the function that runs a shard by its index."""

# Both are read on import, before an evaluation pins its thread to one core.
CORES = os.sched_getaffinity(0) if sys.platform == "linux" else set()
_AFFINITY_COUNT = len(CORES) or os.cpu_count() or 1

MIN_REMAINING_SECONDS = 4.0
"""Shard workers take seconds to start, so they start only if the estimated remaining work exceeds this."""
_POLL_SECONDS = 0.2
_WORKER_NICENESS = 19
_WORKER_MEMORY_BYTES = 1 << 30
_WORKER_ENV = {"GRIDARENA_CORES": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_CGROUP, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_usable_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroups' quotas allow, and at least 1.

    A container sees all of its host's cores, and has a quota of time on them.
    """
    return max(1, min([_AFFINITY_COUNT, *(quota // period for quota, period in _read_cpu_quotas())]))


def _read_cpu_quotas() -> Iterator[tuple[int, int]]:
    """Yield the quota and the period of this process's cgroup and of each ancestor that has a limit."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for ancestor in (group, *group.parents):
                # cgroup v2 lists no controllers. v1 mounts each on its own, and writes -1 for no limit.
                directory = _CGROUP / controllers / ancestor
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                if len(limit := [number for file in files for number in _read_integers(directory / file)]) == 2:
                    yield limit[0], limit[1]


def get_core_limit() -> int:
    """Return the number of cores that one job may use. Shard workers need Linux, so elsewhere it is 1."""
    if not (value := os.environ.get("GRIDARENA_CORES")):
        return count_usable_cores() if CORES else 1
    if not value.isdecimal() or not int(value):
        raise OptionError(f"GRIDARENA_CORES must be a number of cores, from 1 up, not {value!r}.")
    return int(value) if CORES else 1


def acquire_worker_slots(core_count: int) -> Iterator[IO[bytes]]:
    """Yield a locked file for each shard worker that may start. All of a user's evaluations share these slots.

    A slot is released when every process has closed its file.
    """
    import fcntl  # Unix only.

    capacity, directory = _read_free_memory() // _WORKER_MEMORY_BYTES, get_cache_directory() / "helpers"
    for index in range(1, core_count):
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with (directory / str(index)).open("wb") as slot:
                fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (capacity := capacity - 1) < 0:
                    return
                yield slot


def _read_free_memory() -> int:
    available = int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
    limit, used = _read_integers(_CGROUP / "memory.max"), _read_integers(_CGROUP / "memory.stat")
    # The first value in memory.stat is anonymous memory, which cannot be reclaimed.
    return min(available, limit[0] - used[0]) if limit and used else available


def _read_integers(path: Path) -> list[int]:
    with suppress(OSError):
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    return []


class WorkerExitError(Exception):
    """A worker process exited before it returned a result."""

    def __init__(self, returncode: int) -> None:
        super().__init__(f"The worker process exited with status {returncode}.")
        self.returncode = returncode


class _WorkerProcess:
    """A fresh, single-threaded interpreter that runs pickled calls in order. It exits when its parent does."""

    def __init__(self, env: Mapping[str, str] | None = None, **popen_kwargs: Any) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve_calls; _serve_calls()"],
            env={**os.environ, **_WORKER_ENV, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **popen_kwargs,
        )
        self.kill = self._process.kill

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        assert self._process.stdin and self._process.stdout
        # Pickled twice, so that the worker's reader thread imports nothing.
        request = pickle.dumps(pickle.dumps((function, args)))
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as failure:
            if isinstance(failure, pickle.UnpicklingError):  # It may still be running.
                self.kill()
            raise WorkerExitError(self._process.wait()) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        with suppress(OSError), self._process:
            self.kill()


def run_in_subprocess[T](
    function: Callable[..., T], *args: Any, timeout: float | None = None, env: Mapping[str, str] | None = None
) -> T:
    """Call `function(*args)` on the main thread of a fresh interpreter, whose stdout is redirected to stderr.

    Args:
        function: A module-level function. It, `args`, its result and its exception are pickled.
        timeout: The limit in seconds, after which the process is killed.
        env: Environment variables to set in addition to this process's own.

    Raises:
        TimeoutError: The call took longer than `timeout`.
        WorkerExitError: The process exited without a result.
        Exception: Whatever `function` raised.
    """
    with closing(_WorkerProcess(env)) as worker, ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(worker.call, function, *args).result(timeout)
        finally:
            worker.kill()


def iter_in_subprocess[T](
    function: Callable[..., Iterator[T]], *args: Any, timeout: float, env: Mapping[str, str] | None = None
) -> Generator[T]:
    """Like `run_in_subprocess`, for a generator function that does not yield None. `timeout` applies to each item.

    The process computes an item only when it is requested, so it is idle while the caller is.
    """
    with closing(_WorkerProcess(env)) as worker, ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(worker.call, _start_iteration, function, *args).result(timeout)
            while (item := executor.submit(worker.call, _get_next_item).result(timeout)) is not None:
                yield item
        finally:
            worker.kill()


# The state of a worker process.
_iterator: Iterator[Any]
_responses: IO[bytes]
_run_shard: Callable[[int], Any]
_shard_resources = ExitStack()


def abort_call(error: Exception) -> NoReturn:
    """In a worker process: make `run_in_subprocess` raise `error`, and exit. The running code cannot catch this."""
    _send_response(None, error)
    os._exit(1)


def _start_iteration(function: Callable[..., Iterator[Any]], *args: Any) -> None:
    global _iterator
    _iterator = function(*args)


def _get_next_item() -> Any:
    return next(_iterator, None)


def _send_response(result: Any, error: Exception | None) -> None:
    _responses.write(pickle.dumps((result, error)))
    _responses.flush()


def _serve_calls() -> None:
    global _responses
    _responses, requests = os.fdopen(os.dup(1), "wb"), SimpleQueue[bytes]()
    os.dup2(2, 1)  # What a task prints must not corrupt the responses.

    def read_requests() -> None:
        # Not sys.stdin: the interpreter cannot exit while a thread holds the lock of that buffer.
        with suppress(EOFError, pickle.UnpicklingError), os.fdopen(os.dup(0), "rb") as stream:
            while True:
                requests.put(pickle.load(stream))
        os.kill(os.getpid(), signal.SIGTERM)  # The parent has died, so stop even in the middle of a call.

    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        try:
            function, args = pickle.loads(requests.get())
            _send_response(function(*args), None)
        except Exception as error:
            _send_response(None, error)


def _initialize_shard_worker(niceness: int, cores: set[int], pickled_factory: bytes) -> None:
    """Use idle CPU time only, and be the first process that is killed when memory runs out."""
    global _run_shard
    os.nice(niceness)
    os.sched_setaffinity(0, cores)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    _run_shard = _shard_resources.enter_context(pickle.loads(pickled_factory)())


def _run_worker_shard(index: int) -> Any:
    return _run_shard(index)


class _ShardFinished(Exception):
    """A worker has finished the shard that the caller is running."""


def map_shards[T](
    shard_count: int, run_shard: Callable[[int, Callable[[], None]], T], factory: WorkerFactory[T] | None
) -> Generator[T]:
    """Yield the result of each shard in order, while workers on idle cores steal shards from the end.

    The caller never waits for a worker, and runs every shard that none has finished. A worker that is starved, fails
    or dies therefore costs nothing, and an error is always that of the first failing shard, on any number of cores.
    Workers are processes because reference environments hold the GIL. Close the generator to stop them early.

    Args:
        run_shard: Gets a shard's index, and a function to call periodically, which raises if a worker was faster.
        factory: Sets up a worker, which must give the same result for each shard. None starts no workers.
    """
    pool = _WorkerPool[T](shard_count)
    if factory and shard_count > 1 and (core_count := get_core_limit()) > 1:
        threading.Thread(target=pool.start_workers, args=(factory, core_count), daemon=True).start()
    with closing(pool):
        for index in range(shard_count):
            pool.caller_index = index
            try:
                pool.check_shard(index)
                result = run_shard(index, partial(pool.check_shard, index))
            except _ShardFinished:
                result = pool.results.pop(index)
            yield result


class _WorkerPool[T]:
    """Its threads are daemons and not an executor's, or the program could not exit before a starved worker has."""

    def __init__(self, shard_count: int) -> None:
        self.results: dict[int, T] = {}
        self.caller_index = 0
        self._first_claimed = shard_count
        self._workers: list[_WorkerProcess] = []
        self._lock, self._closed = threading.Lock(), threading.Event()

    def check_shard(self, index: int) -> None:
        if index in self.results:
            raise _ShardFinished

    def start_workers(self, factory: WorkerFactory[T], core_count: int) -> None:
        """Wait until the caller's speed shows that enough work remains, then start a worker in each free slot."""
        start_time = time.monotonic()
        while not self._closed.wait(_POLL_SECONDS):
            pending_count = self._first_claimed - self.caller_index - 1
            if (time.monotonic() - start_time) / (self.caller_index + 1) * pending_count > MIN_REMAINING_SECONDS:
                break
        else:
            return
        pickled_factory = pickle.dumps(factory)
        with suppress(OSError):
            for _, slot in zip(range(pending_count), acquire_worker_slots(core_count), strict=False):
                with self._lock:
                    if self._closed.is_set():
                        return
                    self._workers.append(worker := _WorkerProcess(pass_fds=[slot.fileno()], stderr=subprocess.DEVNULL))
                threading.Thread(target=self._steal_shards, args=(worker, pickled_factory), daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for worker in self._workers:
                worker.kill()

    def _steal_shards(self, worker: _WorkerProcess, pickled_factory: bytes) -> None:
        # After any failure the caller runs the shard itself, and raises the error if it recurs.
        with suppress(Exception), closing(worker):
            worker.call(_initialize_shard_worker, _WORKER_NICENESS, CORES, pickled_factory)
            while (index := self._claim_shard()) is not None:
                self.results[index] = worker.call(_run_worker_shard, index)

    def _claim_shard(self) -> int | None:
        with self._lock:
            if self._first_claimed - 1 <= self.caller_index:
                return None
            self._first_claimed -= 1
            return self._first_claimed
