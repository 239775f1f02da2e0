"""Supervises a sandboxed process from outside: enforces its limits, and reports why it exited."""

import json
import os
import re
import resource
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from gridarena.evaluator.devices import GpuError
from gridarena.evaluator.sandbox.launcher import PreforkedProcess
from gridarena.evaluator.sandbox.protocol import Channel
from gridarena.evaluator.sandbox.resources import Limits, SharedCore, get_pause_controller
from gridarena.evaluator.sandbox.run_directory import RunDirectory
from gridarena.plugins.errors import AgentError, GridArenaError, SandboxError

_WATCHDOG_SECONDS = 0.05
_START_TIMEOUT_SECONDS = 300
_CUDA_START_TIMEOUT_SECONDS = 60
"""It starts when the process has been forked, so it covers only CUDA's initialization."""
_MAX_RLIMIT = 2**62
_MAX_OUTPUT_BYTES = 64 << 10
_CUDA_CONTEXT_MB = 500
"""An estimate. CUDA starts before the process's memory is first measured."""
_FORK_SERVER_DIED = "The sandbox's fork server died during the run."


class SandboxProcess:
    def __init__(self, preforked: PreforkedProcess, limits: Limits) -> None:
        self._preforked, self._limits = preforked, limits
        self._pid: int | None = None
        self._core: SharedCore | None = None
        self._controller = get_pause_controller()
        self.has_gpu = False
        self.channel = Channel(preforked.incoming, preforked.outgoing, preforked.shared_memory)
        self.directory = RunDirectory(preforked.directory)

    def start(self) -> None:
        """Wait until the process has confined itself, then set its limits. No untrusted code has run in it yet."""
        try:
            self._core = SharedCore(self._wait_until_confined())
        except SandboxError as error:
            if not self._preforked.gpu:
                raise
            raise GpuError(f"CUDA could not start: {self._get_cuda_failure_reason(error)}") from error
        self._core.tick()
        self._start_time = self._request_time = self._check_time = self._controller.get_time()
        self.channel.set_watchdog(self._check_limits, _WATCHDOG_SECONDS)
        self._controller.processes.add(self)

    def pause(self) -> float:
        allocated_mb = max(0, self._read_status().get("VmRSS", 0) - self._initial_rss_kb) / 1024
        self._send_signal(signal.SIGSTOP)
        return allocated_mb + _CUDA_CONTEXT_MB * self.has_gpu

    def resume(self) -> None:
        self._send_signal(signal.SIGCONT)

    def reset_response_timeout(self) -> None:
        self._request_time = self._controller.get_time()

    def get_exit_error(self) -> GridArenaError:
        """Reap the process after its channel has closed, and return the error that says why."""
        self._detach()
        status, pid, self._pid = self._read_status(), self._pid, None
        exit_report = self._preforked.server.kill(pid, report=True) if pid else None
        if exit_report is None:
            return SandboxError(_FORK_SERVER_DIED)
        code, cpu_seconds = exit_report
        if code == -signal.SIGXCPU or cpu_seconds > self._limits.cpu_seconds:
            return self._limits.create_error("cpu_time")
        if code == -signal.SIGXFSZ:
            return self._limits.create_error("output" if self._exceeds_output_limit() else "scratch")
        if code == -signal.SIGKILL:
            # A dying process releases its memory before it closes its pipes.
            if "VmSize" not in status and status["Threads"] <= 1:
                return SandboxError("The run was killed from outside, perhaps because the machine is out of memory.")
            return AgentError("it closed its connection.", limit="crash")
        cause = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return AgentError(f"its process {cause}.", limit="crash")

    def get_cpu_seconds(self) -> float:
        fields = self._read_proc_file("stat").rpartition(b")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def get_output(self) -> str:
        return sanitize_output(os.pread(self._preforked.output, _MAX_OUTPUT_BYTES, 0).decode(errors="replace"))

    def check_written_bytes(self) -> None:
        if self._exceeds_output_limit():
            raise self._limits.create_error("output")
        if self._pid and self.directory.exceeds_scratch_limit(self._pid, self._limits.scratch_mb << 20):
            raise self._limits.create_error("scratch")

    def close(self) -> None:
        self._detach()
        if self._pid:
            self._preforked.server.kill(self._pid)
        self._preforked.close()
        shutil.rmtree(self._preforked.directory, ignore_errors=True)

    def _wait_until_confined(self) -> int:
        deadline = self._controller.get_time() + _START_TIMEOUT_SECONDS

        def check_deadline() -> None:
            self._controller.poll()
            if self._controller.get_time() > deadline:
                raise TimeoutError

        self.channel.set_watchdog(check_deadline, _WATCHDOG_SECONDS)
        try:
            self._pid = pid = json.loads(self.channel.receive()[1])["pid"]
            if self._preforked.gpu:
                deadline = self._controller.get_time() + _CUDA_START_TIMEOUT_SECONDS
            self.has_gpu = json.loads(self.channel.receive()[1])["gpu"]
        except (EOFError, OSError) as error:
            raise SandboxError(f"The sandbox could not start. {self.get_output()[-1000:]}") from error
        self._set_limits(pid)
        return pid

    def _set_limits(self, pid: int) -> None:
        limits, status = self._limits, self._read_status()
        if "VmSize" not in status:
            raise SandboxError("The sandbox's process was killed before the run.")
        self._initial_rss_kb, self._max_threads = status["VmRSS"], status["Threads"] + limits.threads
        rlimits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256, resource.RLIMIT_CPU: limits.cpu_seconds}
        # CUDA reserves terabytes of addresses and resizes files of its own, so there only the watchdog enforces these.
        if not self.has_gpu:
            # RLIMIT_DATA would miss shared mappings.
            rlimits[resource.RLIMIT_AS] = (status["VmSize"] + limits.memory_mb * 1024) * 1024
            rlimits[resource.RLIMIT_FSIZE] = max(limits.output_bytes, limits.scratch_mb << 20) + 1
        for kind, value in rlimits.items():
            soft_limit = min(value, _MAX_RLIMIT)
            # The soft CPU limit sends the signal that names the cause, and the hard one cannot be caught.
            hard_limit = soft_limit + (kind == resource.RLIMIT_CPU)
            inherited_limit = resource.getrlimit(kind)[1]
            if inherited_limit == resource.RLIM_INFINITY or hard_limit <= inherited_limit:
                resource.prlimit(pid, kind, (soft_limit, hard_limit))

    def _get_cuda_failure_reason(self, error: SandboxError) -> str:
        if isinstance(error.__cause__, TimeoutError):
            return "it took too long."
        # The process prints the reason if it can. None of the upload's code has run in it.
        exit_reason, last_line = self.get_exit_error().args[0], self.get_output().strip().rpartition("\n")[2]
        return f"{last_line}." if last_line and "exited" in exit_reason else exit_reason

    def _send_signal(self, signal_number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError):  # The next read reports why it has exited.
                os.kill(self._pid, signal_number)

    def _detach(self) -> None:
        self._controller.processes.discard(self)
        if self._core:
            self._core.release()
        self._core = None

    def _check_limits(self) -> None:
        now = self._controller.get_time()
        if now - self._check_time < _WATCHDOG_SECONDS:
            return
        self._controller.poll()
        self._check_time, limits, status = now, self._limits, self._read_status()
        if self._core:
            self._core.tick()
        is_exceeded = {
            # RLIMIT_NPROC would count all of the user's threads, and does not apply to root.
            "threads": status.get("Threads", 0) > self._max_threads,
            "memory": status.get("VmRSS", 0) - self._initial_rss_kb > limits.memory_mb * 1024,
            "wall_time": now - self._start_time > limits.wall_seconds,
            "answer_time": now - self._request_time > limits.answer_seconds,
        }
        for limit in filter(is_exceeded.get, is_exceeded):
            raise limits.create_error(limit)
        self.check_written_bytes()

    def _exceeds_output_limit(self) -> bool:
        return os.fstat(self._preforked.output).st_size > self._limits.output_bytes

    def _read_status(self) -> dict[str, int]:
        matches = re.findall(rb"\n(VmSize|VmRSS|Threads):\s+(\d+)", self._read_proc_file("status"))
        return {name.decode(): int(value) for name, value in matches}

    def _read_proc_file(self, name: str) -> bytes:
        try:
            return Path(f"/proc/{self._pid}/{name}").read_bytes()
        except OSError as error:
            raise SandboxError(_FORK_SERVER_DIED) from error


def sanitize_output(text: str) -> str:
    """Replace control characters and surrogates in an agent's text, which could corrupt a terminal or a database."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text.replace("\r\n", "\n"))
