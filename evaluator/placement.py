"""Chooses the device of an evaluation, and falls back to the other device when the first one fails.

A fallback repeats the whole evaluation: GPU failures have too many causes to tell apart, and a process is unusable
after a CUDA error.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import replace

from gridarena.evaluator.devices import DriverError, Gpu, GpuError, check_device, has_gpu, list_gpus
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.results.result import Result
from gridarena.evaluator.sandbox.runner import PolicyProxy
from gridarena.plugins.api import BATCHED
from gridarena.plugins.errors import AgentError, CheckpointError, GpuRequiredError, GridArenaError

log = logging.getLogger(__name__)

LoadCallback = Callable[[PolicyProxy], None]
"""Called with the loaded policy, before its first episode. It may raise to end the attempt."""
Attempt = Callable[[str, LoadCallback], Result]
"""Runs the whole evaluation, from loading onwards, on "cpu" or "cuda"."""

_MIN_FLOPS_TIMES_EPISODES = 2 * 10**9
"""On episodes of 50 steps, one core takes about as long for this as CUDA takes to start."""
_MIN_MEMORYLESS_FLOPS = 500_000
"""Below this, memoization and the other cores keep the CPU ahead on any number of episodes."""
_TIME_LIMITS = ("wall_time", "cpu_time", "answer_time")
_MAX_REASON_LENGTH = 400


class GpuMemoryError(GpuError):
    """The GPU has less free memory than a run is allowed."""


class _GpuPreferred(Exception):
    """Ends an attempt on the CPU whose policy benefits from a GPU."""


def estimate_flops(weight_bytes: int) -> int:
    """A dense layer multiplies and adds once for each float32 weight."""
    return weight_bytes // 2


def benefits_from_gpu(flop_count: int, episode_count: int, *, memoryless: bool = True) -> bool:
    """Decide by counts and never by timing: the devices round differently, so one job must always get the same one."""
    is_small = memoryless and flop_count < _MIN_MEMORYLESS_FLOPS
    return not is_small and flop_count * episode_count >= _MIN_FLOPS_TIMES_EPISODES


def run_on_best_device(
    requested: str, attempt: Attempt, suite: Suite, *, weight_bytes: int, gpu_memory_mb: int
) -> Result:
    """Run `attempt`. Under "auto", any agent that a machine without a GPU would score is scored.

    Args:
        weight_bytes: The size of the agent's weights, for a policy that cannot count its operations.
    """
    check_device(requested)
    if requested == "cpu" or (requested == "auto" and not has_gpu()):
        return _run_attempt(attempt, "cpu")
    if requested == "cuda":
        return _run_on_gpu(attempt, gpu_memory_mb)

    def check_benefit(policy: PolicyProxy) -> None:
        # A GPU is slower for single observations. With continuous actions, its rounding would change every episode.
        if policy.execution_path == BATCHED and not suite.spaces.has_array_actions:
            flop_count = policy.count_flops() or estimate_flops(weight_bytes)
            if flop_count and benefits_from_gpu(flop_count, len(suite.seeds), memoryless=policy.memoryless):
                raise _GpuPreferred

    try:
        return _run_attempt(attempt, "cpu", check_benefit)
    except GpuRequiredError as cpu_error:
        try:
            return _run_on_gpu(attempt, gpu_memory_mb)
        except GpuError as gpu_error:
            raise _select_error(cpu_error, gpu_error) from None
    except _GpuPreferred:
        pass
    try:
        return _run_on_gpu(attempt, gpu_memory_mb)
    except (GpuError, AgentError, CheckpointError) as gpu_error:
        try:
            return _add_fallback_note(_run_attempt(attempt, "cpu"), str(gpu_error))
        except (AgentError, CheckpointError) as cpu_error:
            raise _select_error(cpu_error, gpu_error) from None


def assign_gpu(device: str, worker_index: int) -> None:
    """Restrict this worker process to one GPU, round-robin, or to none. Call it before a sandbox starts."""
    gpus = list_worker_gpus(device)
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[worker_index % len(gpus)].id if gpus else ""


def list_worker_gpus(device: str) -> list[Gpu]:
    """Return the GPUs that workers with this `device` setting share. Under "cuda", a driver failure is an error."""
    check_device(device)
    try:
        gpus = list_gpus() if device != "cpu" and has_gpu() else []
        if device == "cuda" and not gpus:
            raise DriverError("NVIDIA's driver lists no visible GPU. Check CUDA_VISIBLE_DEVICES.")
    except DriverError as error:
        if device == "cuda":
            raise GpuError(f"The device cuda was requested, but it cannot be used: {error}") from None
        log.warning("The GPU cannot be used, so agents run on the CPU: %s", error)
        return []
    return gpus


def _run_attempt(attempt: Attempt, device: str, on_load: LoadCallback = lambda policy: None) -> Result:
    """Add a note to the result of a network that was given a GPU and computed on the CPU."""
    cpu_fallback_reasons = []

    def record_reason(policy: PolicyProxy) -> None:
        cpu_fallback_reasons.append(policy.cpu_fallback_reason)
        on_load(policy)

    result = attempt(device, record_reason)
    if device == "cuda" and result.neural and result.device == "cpu":
        reason = cpu_fallback_reasons[0] or f"The reader {result.agent} could not compute it there."
        return _add_fallback_note(result, reason)
    return result


def _run_on_gpu(attempt: Attempt, gpu_memory_mb: int) -> Result:
    try:
        return _run_attempt(attempt, "cuda")
    except (AgentError, GpuError) as error:
        # The driver is queried, not the run: an upload could otherwise claim a server fault and escape its quota.
        may_lack_memory = isinstance(error, GpuError) or error.limit == "gpu_memory"
        if may_lack_memory and (free_mb := _query_free_memory_mb()) is not None and free_mb < gpu_memory_mb:
            raise GpuMemoryError(
                f"The GPU has only {free_mb} MB free, and a run may use {gpu_memory_mb} MB."
            ) from error
        raise


def _select_error(cpu_error: GridArenaError, gpu_error: Exception) -> Exception:
    """Return the error to report when both devices fail. A GPU that cannot start counts as no GPU."""
    needs_gpu = isinstance(cpu_error, GpuRequiredError)
    if isinstance(gpu_error, GpuMemoryError):
        return gpu_error if needs_gpu or getattr(cpu_error, "limit", None) in _TIME_LIMITS else cpu_error
    return gpu_error if needs_gpu and not isinstance(gpu_error, GpuError) else cpu_error


def _query_free_memory_mb() -> int | None:
    try:
        return next((gpu.free_memory_mb for gpu in list_gpus(default_visible="0")), None)
    except DriverError:
        return None


def _add_fallback_note(result: Result, reason: str) -> Result:
    note = f"It ran on the CPU, because the GPU did not work. {' '.join(reason.split())[:_MAX_REASON_LENGTH]}"
    return replace(result, notes=[*result.notes, note])
