"""Runs a checkpoint in a series of processes that share one budget of CPU time and wall time."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

import numpy as np

from gridarena.evaluator.devices import GpuError
from gridarena.evaluator.sandbox.client import SandboxRunner
from gridarena.evaluator.sandbox.launcher import Sandbox
from gridarena.evaluator.sandbox.resources import Limits, get_pause_controller
from gridarena.evaluator.sandbox.runner import LocalRunner, Runner
from gridarena.plugins.api import Batch, PolicyInfo, Setup
from gridarena.plugins.errors import AgentError, SandboxError
from gridarena.plugins.hooks import AgentSpec, Runtime
from gridarena.plugins.loaders.code_fingerprint import CodeFingerprint
from gridarena.plugins.options import Options

_MAX_EARLIER_OUTPUT_LENGTH = 32 << 10
"""Leaves room for the output of the latest process, which is the one that can fail."""


@dataclass(frozen=True)
class RunConfig:
    """Everything that is needed to start a run's process."""

    runtime: Runtime
    files: Mapping[str, Path]
    limits: Limits
    gpu: bool = False
    packages: tuple[str, ...] = ()
    """The private plugins that the run may import."""


class Session(Runner):
    """A runner whose process can be replaced. Without a sandbox, the agent is loaded again in this process."""

    def __init__(self, sandbox: Sandbox | None, config: RunConfig) -> None:
        self.sandbox, self.config = sandbox, config
        self._get_time, self._earlier_cpu_seconds = get_pause_controller().get_time, 0.0
        self._earlier_output, self._unused_files = "", list(config.files)
        self._has_used_gpu = False
        self._runner: Runner | None = self._create_runner(config.limits)
        self._start_time = self._get_time()

    def recognise(self) -> AgentSpec | None:
        assert self._runner
        return self._runner.recognise()

    def compute_code_fingerprint(self) -> CodeFingerprint:
        assert self._runner
        return self._runner.compute_code_fingerprint()

    def load_policy(self, spec: AgentSpec, setup: Setup) -> PolicyInfo:
        assert self._runner
        self.spec, self.setup = spec, setup
        return self._runner.load_policy(spec, setup)

    def use(self, convention: Options) -> None:
        self._convention = convention
        if self._runner:
            self._runner.use(convention)

    def act(self, batch: Batch) -> np.ndarray:
        try:
            return (self._runner or self._reload()).act(batch)
        except AgentError as error:
            # The process was given only the remainder of these limits, and the message must name the whole.
            if error.limit in ("cpu_time", "wall_time"):
                raise self.config.limits.create_error(error.limit) from None
            raise

    def has_drawn_random_numbers(self) -> bool:
        return self._runner is not None and self._runner.has_drawn_random_numbers()

    def has_carried_state(self) -> bool:
        return self._runner is not None and self._runner.has_carried_state()

    def count_flops(self) -> int | None:
        assert self._runner
        return self._runner.count_flops()

    def has_used_gpu(self) -> bool:
        return self._has_used_gpu or (self._runner is not None and self._runner.has_used_gpu())

    def list_unused_files(self) -> list[str]:
        if self._runner:
            unused_files = self._runner.list_unused_files()
            self._unused_files = [name for name in self._unused_files if name in unused_files]
        return self._unused_files

    def get_output(self) -> str:
        return self._earlier_output + (self._runner.get_output() if self._runner else "")

    def get_cpu_seconds(self) -> float:
        return self._earlier_cpu_seconds + (self._runner.get_cpu_seconds() if self._runner else 0)

    def set_cpu_seconds(self, cpu_seconds: float) -> None:
        """Set the run's CPU time so far, including that of its shard workers, and enforce the limit."""
        self._earlier_cpu_seconds = cpu_seconds - (self._runner.get_cpu_seconds() if self._runner else 0)
        if cpu_seconds > self.config.limits.cpu_seconds:
            raise self.config.limits.create_error("cpu_time")

    def unload(self) -> None:
        """Discard all of the agent's state, including that of its modules. The next `act` loads it again."""
        self.list_unused_files()
        self._earlier_cpu_seconds, self._has_used_gpu = self.get_cpu_seconds(), self.has_used_gpu()
        self._earlier_output = self.get_output()[:_MAX_EARLIER_OUTPUT_LENGTH]
        self.close()

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None

    def _reload(self) -> Runner:
        limits = self.config.limits
        cpu_seconds = max(1, ceil(limits.cpu_seconds - self._earlier_cpu_seconds))
        wall_seconds = limits.wall_seconds - (self._get_time() - self._start_time)
        if self.sandbox and wall_seconds <= 0:
            raise limits.create_error("wall_time")
        self._runner = self._create_runner(replace(limits, cpu_seconds=cpu_seconds, wall_seconds=wall_seconds))
        self._runner.load_policy(self.spec, self.setup)
        self._runner.use(self._convention)
        return self._runner

    def _create_runner(self, limits: Limits) -> Runner:
        config = self.config
        if not self.sandbox:
            return LocalRunner.from_files(config.runtime, config.files)
        try:
            process = self.sandbox.acquire_process(config.runtime, gpu=config.gpu, packages=config.packages)
            runner = SandboxRunner(process, config.files, limits)
        except OSError as error:
            raise SandboxError(f"The sandbox could not start: {error}") from error
        except GpuError:
            if not process.was_idle:
                raise
            return self._create_runner(limits)  # It may have failed long ago, on a GPU that was full then.
        with suppress(OSError):  # The run reports a fork server that has died.
            process.server.prefork(config.packages)
        return runner
