"""Starts fork servers, and hands out their pre-forked processes.

A run's process is forked, confined and warmed up before its job arrives, because forking and the first page faults
take as long as a typical evaluation.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Self, get_args

from gridarena.evaluator.devices import list_device_files
from gridarena.plugins.hooks import Runtime

ServerKind = Runtime | Literal["gpu"]
"""The fork server for runs on a GPU has torch, and the readers of every runtime."""

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SIZE = 1033, 0b110
_SHARED_MEMORY_BYTES = 64 << 20
"""Only the pages that are used take memory."""
_CUDA_INIT_TIMEOUT_SECONDS = 30
_INHERITED_VARIABLES = (
    "CUDA_DEVICE_ORDER",
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "OPENBLAS_CORETYPE",
    "PYTHONPATH",
    "PYTHONUSERBASE",
)
_ENVIRONMENT = {
    # Two threads beside a busy process ran 18 times slower than one.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",
    # Freed memory stays in the heap, so the next batch causes no page faults.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with a fixed workspace.
    "CUDA_CACHE_DISABLE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTHONUTF8": "1",
}


@cache
def get_unconfined_reason() -> str | None:
    """Return why this machine cannot confine an upload, or None if it can."""
    if sys.platform != "linux":
        return "the sandbox needs Linux"
    try:
        import py_landlock

        py_landlock.get_abi_version()
    except py_landlock.LandlockError as error:
        return f"the sandbox needs Landlock, from Linux 5.13 ({error})"
    try:
        import pyseccomp  # noqa: F401
    except RuntimeError, OSError:
        return "the sandbox needs the system's libseccomp (package libseccomp2)"
    return None


class Sandbox:
    """A long-lived set of fork servers, one of each kind. Each starts on first use, and again if it dies."""

    def __init__(self, gpu_id: str | None = None) -> None:
        """`gpu_id` selects the GPU of its runs. The default is the first one that is visible to this process."""
        self._gpu_id = gpu_id
        self._servers: dict[ServerKind, ForkServerClient] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm_up(self, *kinds: ServerKind) -> None:
        """Start these fork servers, or those of all runtimes, without waiting. It does nothing without a sandbox."""
        if not get_unconfined_reason():
            for kind in kinds or get_args(Runtime):
                self._get_server(kind).prefork(())

    def acquire_process(self, runtime: Runtime, *, gpu: bool, packages: tuple[str, ...] = ()) -> PreforkedProcess:
        """Return a process for one run. With `gpu` it has a CUDA context. It can read the private `packages`."""
        return self._get_server("gpu" if gpu else runtime).acquire_process(packages)

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def _get_server(self, kind: ServerKind) -> ForkServerClient:
        if kind == "gpu":
            _create_uvm_device()
        with self._lock:
            if kind in self._servers and not self._servers[kind].is_alive():
                self._servers.pop(kind).close()
            if kind not in self._servers:
                self._servers[kind] = ForkServerClient(kind, self._gpu_id)
            return self._servers[kind]


def get_shared_sandbox() -> Sandbox:
    """Return this process's sandbox. A forked child gets its own, since it must not use its parent's fork servers."""
    return _get_sandbox(os.getpid())


@cache
def _get_sandbox(pid: int) -> Sandbox:
    return Sandbox()


def _create_uvm_device() -> None:
    """After a boot, /dev/nvidia-uvm exists only once an unconfined process has called cuInit. NVML does not create it.

    The call is made in a subprocess, because CUDA does not survive a fork. Any failure recurs in the run.
    """
    if not any(path.name in ("nvidia-uvm", "dxg") for path in list_device_files()):
        command = [sys.executable, "-I", "-S", "-c", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"]
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, capture_output=True, timeout=_CUDA_INIT_TIMEOUT_SECONDS)


class PreforkedProcess(NamedTuple):
    """The file descriptors and the directory of a process that confines itself and waits for a job."""

    server: ForkServerClient
    incoming: int
    outgoing: int
    output: int
    shared_memory: int
    directory: Path
    gpu: bool
    was_idle: bool = False
    """Whether it was forked before its job arrived."""

    def close(self) -> None:
        for descriptor in (self.incoming, self.outgoing, self.output, self.shared_memory):
            os.close(descriptor)


class ForkServerClient:
    def __init__(self, kind: ServerKind, gpu_id: str | None) -> None:
        self._gpu = kind == "gpu"
        self._directory = Path(tempfile.mkdtemp(prefix="gridarena-"))
        self._control, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        self._preforked: dict[tuple[str, ...], PreforkedProcess] = {}
        """By the private packages that the process can read."""
        arguments = [kind, str(server_socket.fileno()), str(self._directory)]
        environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ} | _ENVIRONMENT
        if gpu_id is not None:
            environment["CUDA_VISIBLE_DEVICES"] = gpu_id
        with server_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gridarena.evaluator.sandbox.fork_server", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[server_socket.fileno()],
                process_group=0,  # Ctrl-C does not reach it. A new session would also escape the worker's niceness.
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def prefork(self, packages: tuple[str, ...]) -> None:
        """An idle CUDA context holds hundreds of megabytes of GPU memory, so there is at most one."""
        with self._lock:
            if packages not in self._preforked and not (self._gpu and self._preforked):
                self._preforked[packages] = self._fork(packages)._replace(was_idle=True)

    def acquire_process(self, packages: tuple[str, ...]) -> PreforkedProcess:
        """Return the pre-forked process if there is one. The caller calls `prefork` once this one has started."""
        with self._lock:
            return self._preforked.pop(packages, None) or self._fork(packages)

    def preload(self, modules: Sequence[str]) -> None:
        """Import `modules` in the fork server, for future runs."""
        with self._lock, suppress(OSError):
            self._control.send(json.dumps({"import": list(modules)}).encode())

    def kill(self, pid: int, *, report: bool = False) -> tuple[int, float] | None:
        """Kill a run. With `report`, return its exit code and CPU time, or None if the fork server has died."""
        with self._lock, suppress(OSError, ValueError):
            self._control.send(json.dumps({"kill": pid, "report": report}).encode())
            return json.loads(self._control.recv(64)) if report else None
        return None

    def close(self) -> None:
        """Close the control socket. The fork server then exits, which kills its runs."""
        self._control.close()
        while self._preforked:
            self._preforked.popitem()[1].close()
        threading.Thread(target=self._process.wait, daemon=True).start()

    def _fork(self, packages: tuple[str, ...]) -> PreforkedProcess:
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        (incoming, child_outgoing), (child_incoming, outgoing) = os.pipe(), os.pipe()
        output, shared_memory = _create_memory_file(), _create_memory_file(_SHARED_MEMORY_BYTES)
        process = PreforkedProcess(self, incoming, outgoing, output, shared_memory, directory, self._gpu)
        request = json.dumps({"directory": str(directory), "packages": packages}).encode()
        try:
            socket.send_fds(self._control, [request], [child_incoming, child_outgoing, output, shared_memory])
        except OSError:
            process.close()
            raise
        finally:
            os.close(child_incoming)
            os.close(child_outgoing)
        return process


def _create_memory_file(fixed_size: int = 0) -> int:
    """A fixed size is sealed: if a run truncated the file, this process would crash on its mapping."""
    # A Python that was built for an older glibc, as conda-forge's is, has neither os.memfd_create nor the seals.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(b"gridarena", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor >= 0 and fixed_size:
        os.ftruncate(descriptor, fixed_size)
    if descriptor < 0 or (fixed_size and libc.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SIZE)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
