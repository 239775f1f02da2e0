"""The interface to a loaded checkpoint, its in-process implementation, and the proxy that exposes it as a `Policy`."""

import re
import sys
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gridarena.evaluator.devices import cap_torch_memory, count_gpu_allocations, resolve_device
from gridarena.evaluator.sandbox.run_directory import RunDirectory
from gridarena.plugins.api import Batch, Policy, PolicyInfo, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.errors import AgentError, CheckpointError, GpuRequiredError, GridArenaError, UnknownCheckpoint
from gridarena.plugins.hooks import AgentSpec, Runtime
from gridarena.plugins.loaders.code_fingerprint import CodeFingerprint, compute_code_fingerprint
from gridarena.plugins.options import Options
from gridarena.plugins.randomness import RngUseDetector, find_generators
from gridarena.plugins.registry import get_registry

_INT64 = np.dtype(np.int64)
_ALLOCATION_STATUS = re.compile(r"CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED|CUDA error: out of memory")
"""torch raises these statuses of NVIDIA's libraries as plain runtime errors, and not as `OutOfMemoryError`."""


class Runner(ABC):
    """Recognises, loads and runs one checkpoint. Every failure of the agent is raised as a `GridArenaError`."""

    def load(self, spec: AgentSpec, setup: Setup) -> PolicyProxy:
        return PolicyProxy(self, self.load_policy(spec, setup))

    @abstractmethod
    def recognise(self) -> AgentSpec | None:
        """Return the agent of this runner's runtime that accepts the file. None of the file's code runs."""

    @abstractmethod
    def compute_code_fingerprint(self) -> CodeFingerprint:
        """Parse the upload's code. None of it runs."""

    @abstractmethod
    def load_policy(self, spec: AgentSpec, setup: Setup) -> PolicyInfo:
        """Load the policy that `use`, `act` and `has_drawn_random_numbers` call."""

    @abstractmethod
    def use(self, convention: Options) -> None: ...

    @abstractmethod
    def act(self, batch: Batch) -> np.ndarray:
        """Return n int64 actions, or n float64 rows of scores or of continuous actions."""

    @abstractmethod
    def has_drawn_random_numbers(self) -> bool: ...

    @abstractmethod
    def has_carried_state(self) -> bool: ...

    @abstractmethod
    def count_flops(self) -> int | None: ...

    @abstractmethod
    def has_used_gpu(self) -> bool:
        """Return whether the policy has computed on a GPU since it was loaded, whatever its `device` says."""

    @abstractmethod
    def list_unused_files(self) -> list[str]:
        """Return the names of the files that the loaded agent has not used so far."""

    @abstractmethod
    def close(self) -> None: ...

    def get_cpu_seconds(self) -> float:
        """Return the CPU time used so far, if the agent has a process of its own."""
        return 0.0

    def get_output(self) -> str:
        """Return the start of what the agent has printed."""
        return ""


class PolicyProxy(Policy):
    """The policy in a `Runner`, whether that is in this process or in the sandbox."""

    def __init__(self, runner: Runner, info: PolicyInfo) -> None:
        self.runner, self.info = runner, info
        vars(self).update(vars(info))

    def use(self, convention: Options) -> None:
        self.runner.use(convention)

    def act(self, batch: Batch) -> np.ndarray:
        return self.runner.act(batch)

    def has_drawn_random_numbers(self) -> bool:
        return self.runner.has_drawn_random_numbers()

    def count_flops(self) -> int | None:
        return self.runner.count_flops()


def wrap_policy(policy: Policy) -> PolicyProxy:
    """Return a proxy that validates the output of an in-process policy, and raises its exceptions as `AgentError`."""
    runner = LocalRunner()
    return PolicyProxy(runner, runner.set_policy(policy))


class LocalRunner(Runner):
    """Runs the agent in this process, which is the sandboxed one wherever there is a sandbox."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    def open(self, runtime: Runtime, checkpoint: Checkpoint) -> None:
        self._runtime, self._checkpoint = runtime, checkpoint

    @classmethod
    def from_files(cls, runtime: Runtime, files: Mapping[str, Path]) -> LocalRunner:
        """Return a runner that unpacks archives into a temporary directory, for a machine without a sandbox."""
        runner = cls()
        directory = runner._resources.enter_context(tempfile.TemporaryDirectory(prefix="gridarena-"))
        runner.open(runtime, Checkpoint(files, RunDirectory(Path(directory)).write_file))
        return runner

    def recognise(self) -> AgentSpec | None:
        return recognise_checkpoint(self._checkpoint, self._runtime)

    def compute_code_fingerprint(self) -> CodeFingerprint:
        return compute_code_fingerprint(self._checkpoint)

    def load_policy(self, spec: AgentSpec, setup: Setup) -> PolicyInfo:
        return self.set_policy(load_policy(spec, self._checkpoint, setup))

    def set_policy(self, policy: Policy) -> PolicyInfo:
        self._policy, self._call_context = policy, policy.call_context
        self._act, self._rng_detector = policy.act, RngUseDetector()
        if policy.rng_roots is None:
            info = PolicyInfo.from_policy(policy)
        else:
            # Its other attributes could enable optimizations, or be the author's own, such as a torch `device`.
            info = PolicyInfo.from_policy(
                policy, ["max_episodes", "scores", "conventions", "reads_reward", "reads_info"]
            )
            info = replace(info, conventions=info.conventions[:1])
            self._generators, self._act = find_generators([policy, *policy.rng_roots])[0], self._act_seeded
        self._error_handler = _ErrorHandler(AgentError, "it")
        self._initial_allocation_count = count_gpu_allocations()
        return info

    def use(self, convention: Options) -> None:
        with self._error_handler, self._call_context or nullcontext():
            self._policy.use(convention)
        self._rng_detector = RngUseDetector()

    def act(self, batch: Batch) -> np.ndarray:
        try:
            if self._call_context is None:
                output = np.asarray(self._act(batch))
            else:
                with self._call_context:
                    output = np.asarray(self._act(batch))
        except BaseException:
            with self._error_handler:  # Entered only on failure, since this runs at every step.
                raise
        if output.dtype is _INT64 and output.shape == batch.first.shape:
            return output
        return _validate_output(output, batch)

    def has_drawn_random_numbers(self) -> bool:
        if self._policy.rng_roots is None:
            return self._policy.has_drawn_random_numbers()
        return self._rng_detector.was_rng_used()

    def has_carried_state(self) -> bool:
        with self._error_handler, self._call_context or nullcontext():
            return self._policy.rng_roots is None and self._policy.has_carried_state()

    def count_flops(self) -> int | None:
        with self._error_handler:
            return self._policy.count_flops() if self._policy.rng_roots is None else None

    def has_used_gpu(self) -> bool:
        return count_gpu_allocations() > self._initial_allocation_count

    def list_unused_files(self) -> list[str]:
        return self._checkpoint.list_unused_files()

    def close(self) -> None:
        self._resources.close()

    def _act_seeded(self, batch: Batch) -> np.ndarray:
        """Seed every generator at the start of each group of episodes."""
        if batch.first.item(0):
            self._rng_detector.start_episode(self._generators, batch.episode.item(0))
        output: Any = self._policy.act(batch)
        return output.numpy(force=True) if hasattr(output, "detach") else output


def _validate_output(output: np.ndarray, batch: Batch) -> np.ndarray:
    if batch.spaces.has_array_actions and output.shape[:1] == batch.first.shape:
        output = output.reshape(len(batch), -1)
    if output.ndim not in (1, 2) or len(output) != len(batch) or output.dtype.kind not in "biuf":
        raise AgentError(
            f"it answered {len(batch)} observations with {output.dtype} of shape {list(output.shape)}, "
            "not with an action or a row of scores for each."
        )
    if output.ndim == 2:
        return np.ascontiguousarray(output, np.float64)
    if output.dtype.kind == "f" and (is_invalid := ~np.isfinite(output) | (output != np.round(output))).any():
        raise AgentError(
            f"it chose action {str(output[is_invalid][0]).replace('nan', 'NaN')}, which is not an integer."
        )
    return output.astype(np.int64)


def recognise_checkpoint(checkpoint: Checkpoint, runtime: Runtime) -> AgentSpec | None:
    """Return the first agent of `runtime` that accepts the file."""
    unknown_error = None
    for spec in get_registry().agents.values():
        if spec.runtime != runtime or not spec.recognise:
            continue
        try:
            if spec.recognise(checkpoint):
                return spec
        except UnknownCheckpoint as error:
            unknown_error = unknown_error or error
        except GridArenaError, MemoryError:
            raise
        except Exception:
            # A bug in one plugin's reader must not hide the file from the others.
            print(f"The reader {spec.name} failed on this file:")
            traceback.print_exc()
    if unknown_error:
        raise unknown_error
    if runtime == "torch":
        from gridarena.plugins.loaders.torch.unknown_files import explain_unknown_file  # Imports torch.

        explain_unknown_file(checkpoint)
    return None


def load_policy(spec: AgentSpec, checkpoint: Checkpoint, setup: Setup) -> Policy:
    setup = replace(setup, device=resolve_device(setup.device))
    if setup.device == "cuda" and setup.gpu_memory_mb:
        cap_torch_memory(setup.gpu_memory_mb)
    with _ErrorHandler(CheckpointError, f"The file cannot be loaded as {spec.name}: it"):
        policy = spec.load(checkpoint, setup)
    if not isinstance(policy, Policy):
        raise CheckpointError(f"The agent {spec.name} must load a gridarena.Policy, not {type(policy).__name__}.")
    return policy


class _ErrorHandler:
    """A context manager that converts whatever the agent's code raises into a `GridArenaError`."""

    def __init__(self, error_type: type[GridArenaError], subject: str) -> None:
        self._error_type, self._subject = error_type, subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        for cause in _iter_causes(error):
            if _is_out_of_gpu_memory(cause):
                raise AgentError("it ran out of GPU memory.", limit="gpu_memory") from error
            if _is_missing_gpu(cause):
                raise GpuRequiredError(
                    f"it requested CUDA in a run without a GPU ({cause}){_format_location(cause)}. Choose its device "
                    'with "cuda" if torch.cuda.is_available() else "cpu".'
                ) from error
        if error is None or isinstance(error, GridArenaError | KeyboardInterrupt):
            return
        if isinstance(error, MemoryError) or "allocate memory" in str(error) or "bad_alloc" in str(error):
            raise AgentError("it ran out of memory.", limit="memory") from error
        message = f"{self._subject} raised {type(error).__name__}: {error}{_format_location(error)}"
        raise self._error_type(message) from error


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of causes, since a reader reports any error of its library as a damaged file."""
    visited_ids = set()  # An agent can raise an error that is its own cause.
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__


def _is_out_of_gpu_memory(error: BaseException) -> bool:
    if not (torch := sys.modules.get("torch")) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or bool(_ALLOCATION_STATUS.search(str(error)))


def _is_missing_gpu(error: BaseException) -> bool:
    """torch has no class for this error. It comes from the module `torch.cuda`, while CUDA is unavailable."""
    frames = traceback.walk_tb(error.__traceback__)
    is_from_cuda = any(frame.f_globals.get("__name__") == "torch.cuda" for frame, _ in frames)
    return is_from_cuda and not sys.modules["torch"].cuda.is_available()


def _format_location(error: BaseException) -> str:
    """Return the innermost line of the traceback that is in the author's code, and not in a library or GridArena."""
    locations = [
        f" ({frame.f_code.co_filename.rpartition('/')[2]}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not str(frame.f_globals.get("__package__")).startswith("gridarena.")
        and not any(part in frame.f_code.co_filename for part in ("/lib/python", "<frozen "))
    ]
    return locations[-1] if locations else ""
