"""Detects this machine's GPUs, and checks that torch can compute on one."""

import logging
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gridarena.plugins.errors import OptionError, SandboxError

log = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "cuda")
ROOT = Path(os.environ.get("SYSTEMDRIVE", "") + "/")

# After a boot the driver may know a GPU that has no device file yet. Windows and WSL2 have only the driver's library.
_GPU_PATH_PATTERNS = (
    "dev/nvidia[0-9]*",
    "proc/driver/nvidia/gpus/*",
    "usr/lib/wsl/lib/libcuda.so*",
    "Windows/System32/nvcuda.dll",
)


class GpuError(SandboxError):
    """CUDA cannot be used. The agent is not at fault."""


class DriverError(Exception):
    """NVIDIA's driver is missing, or returned an error."""


class Gpu(NamedTuple):
    id: str
    """The value that selects it in CUDA_VISIBLE_DEVICES."""
    name: str
    free_memory_mb: int | None
    """None where the driver does not report it, as with unified memory."""


def check_device(requested: str) -> None:
    """Raise `OptionError` for a device that does not exist, or that this machine lacks."""
    if requested not in DEVICES:
        raise OptionError(f"The device cannot be {requested!r}. Choose from {', '.join(DEVICES)}.")
    if requested == "cuda" and not has_gpu():
        raise OptionError("The device cuda was requested, but this machine has no CUDA GPU. Use --device cpu or auto.")


def has_gpu() -> bool:
    """Return whether an NVIDIA GPU is visible. This does not initialize CUDA, which would not survive a fork."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_gpu_files(ROOT)


@cache
def _has_gpu_files(root: Path) -> bool:
    return any(any(root.glob(pattern)) for pattern in _GPU_PATH_PATTERNS)


def list_device_files() -> list[Path]:
    return [*ROOT.glob("dev/nvidia*"), *ROOT.glob("dev/dxg")]


def list_gpus(default_visible: str | None = None) -> list[Gpu]:
    """Return the GPUs that this process may use, without initializing CUDA. Raises `DriverError`.

    NVML ignores CUDA_VISIBLE_DEVICES, so it is applied here, or else `default_visible`. Without either, a GPU's id is
    its UUID, because NVML numbers GPUs by PCI bus and CUDA by speed.
    """
    import pynvml  # Slow to import, and most evaluations do not need it.

    def query_gpu(handle: object) -> Gpu:
        try:
            free_memory_mb = pynvml.nvmlDeviceGetMemoryInfo(handle).free >> 20
        except pynvml.NVMLError:
            free_memory_mb = None
        return Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), free_memory_mb)

    try:
        pynvml.nvmlInit()
        try:
            gpus = [query_gpu(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
            if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", default_visible)) is None:
                return gpus
            selected = []
            for gpu_id in map(str.strip, visible.split(",")):
                is_mig = gpu_id.startswith("MIG-")
                gpu = query_gpu(pynvml.nvmlDeviceGetHandleByUUID(gpu_id)) if is_mig else _find_gpu(gpus, gpu_id)
                if not gpu:
                    break  # CUDA stops at the first invalid entry too.
                selected.append(gpu._replace(id=gpu_id))
            return selected
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DriverError(f"NVIDIA's driver reports an error: {error}") from None


def _find_gpu(gpus: list[Gpu], gpu_id: str) -> Gpu | None:
    """Resolve an entry of CUDA_VISIBLE_DEVICES: a CUDA ordinal, or a unique prefix of a UUID."""
    if not gpu_id.isdecimal():
        matches = [gpu for gpu in gpus if gpu_id and gpu.id.startswith(gpu_id)]
        return matches[0] if len(matches) == 1 else None
    if int(gpu_id) >= len(gpus):
        return None
    names = sorted({gpu.name for gpu in gpus})
    if len(names) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return gpus[int(gpu_id)]
    # Only CUDA knows its order among different models. The least free memory gives the agent the benefit of the doubt.
    return min(gpus, key=lambda gpu: gpu.free_memory_mb or 0)._replace(name=" or ".join(names))


def resolve_device(requested: str) -> str:
    """Return "cpu" or "cuda". Call it in the process that will compute."""
    if requested in ("auto", "cuda"):
        if not (reason := get_cuda_failure_reason()):
            return "cuda"
        if has_gpu() and requested == "cuda":
            raise GpuError(f"CUDA could not start: {reason}.")
        if has_gpu():
            log.warning("Computing on the CPU, because CUDA could not start: %s.", reason)
    check_device(requested)
    return "cpu"


def get_cuda_failure_reason() -> str | None:
    """Initialize CUDA with a test computation. `is_available` is also true on GPUs that a build has no kernels for."""
    try:
        _start_torch()
    except Exception as error:
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None


@cache
def _start_torch() -> None:
    import torch

    if not torch.backends.cuda.is_built():
        raise GpuError(f"torch {torch.__version__} is built for the CPU alone, so install a CUDA build")
    # TF32 would round differently from the CPU, and so change scores.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    # One kernel each of cuDNN, cuBLAS and torch itself. Reading the result raises their asynchronous errors.
    images = torch.ones(2, 3, 7, 7, device="cuda")
    features = torch.conv2d(images, images).flatten(1)
    if not torch.allclose((features @ features).cpu(), torch.full((2, 2), 2.0 * 147**2), rtol=1e-3):
        raise GpuError("the GPU returned a wrong result for a test matrix product")


def load_common_kernels() -> None:
    """CUDA loads each kernel at its first launch, which takes longer than a small network's whole evaluation."""
    import torch

    with torch.inference_mode():
        for row_count in (1, 30, 1000):
            codes = torch.zeros(row_count, 7, 7, 3, dtype=torch.uint8).to("cuda")
            indices = torch.arange(row_count).to("cuda")
            inputs = (codes.permute(0, 3, 1, 2).float() / 10).reshape(row_count, -1)[indices]
            for size in (256, 64, 7):
                weight = torch.zeros(size, inputs.shape[1]).to("cuda")
                inputs = torch.nn.functional.linear(inputs, weight, weight[:, 0].contiguous()).relu()
            inputs = torch.cat([inputs.tanh() * inputs.sigmoid() + 1, inputs.softmax(1)], 1)
            tokens = torch.nn.functional.layer_norm(inputs[:, None].repeat(1, 8, 1), inputs.shape[1:])
            inputs = (tokens @ tokens.mT).softmax(2).mean(1).index_select(0, indices)
            torch.nn.LSTMCell(8, 8).to("cuda")(inputs)
            torch.where(inputs.isfinite().all(1), inputs.argmax(1), indices).cpu()


def count_gpu_allocations() -> int:
    """Return the number of tensors that this process has created on its GPU so far."""
    if not (torch := sys.modules.get("torch")) or not torch.cuda.is_initialized():
        return 0
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


def cap_torch_memory(megabytes: int) -> None:
    import torch

    total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (megabytes << 20) / total_bytes))
