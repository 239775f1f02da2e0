"""A machine with GPUs that fail on request. The sandbox, the readers and the calls into the driver are real.

Each process that must see the GPUs imports a copy of this module, which keeps its state in its own directory.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from gridarena.evaluator import devices

GPU_IDS = ["GPU-a000", "GPU-b000"]
# It serves as both libcuda and NVML.
DRIVER_SOURCE = r"""
#include <stdio.h>

/* The file has NVML's status, and each GPU's free megabytes. */
static long read_state(int index) {
    long values[3] = {0};
    FILE *file = fopen(DIRECTORY "/driver-state", "r");
    fscanf(file, "%ld %ld %ld", values, values + 1, values + 2);
    fclose(file);
    return values[index];
}
int cuInit(unsigned flags) { return fopen(DIRECTORY "/root/dev/nvidia-uvm", "a") ? 0 : 304; }
int nvmlInitWithFlags(unsigned flags) { return read_state(0); }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) { *handle = 2; return 0; }
int nvmlDeviceGetName(long handle, char *name, int size) { return !snprintf(name, size, "Model %c", 64 + (int)handle); }
int nvmlDeviceGetUUID(long handle, char *id, int size) { return !snprintf(id, size, "GPU-%c000", 96 + (int)handle); }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *memory) { memory[1] = read_state(handle) << 20; return 0; }
"""


class FakeGpuMachine:
    """A site-packages directory whose plugin adds two GPUs to every process that loads the plugins."""

    sandbox = None

    def __init__(self, site):
        self.site, self.directory, self.root = site, site.packages, site.packages / "root"
        site.add_plugin("fake_gpu", Path(__file__).read_text() + "\n_install_fakes()\n")
        (site.packages / "sitecustomize.py").write_text("import fake_gpu\n")
        (self.root / "dev").mkdir(parents=True)
        (self.root / "dev/nvidia0").touch()
        self.libraries = site.directory / "libraries"
        self.libraries.mkdir()
        command = ["cc", "-shared", "-fPIC", f'-DDIRECTORY="{self.directory}"', "-xc", "-", "-o", "libcuda.so.1"]
        subprocess.run(command, input=DRIVER_SOURCE, text=True, cwd=self.libraries, check=True)
        shutil.copy(self.libraries / "libcuda.so.1", self.libraries / "libnvidia-ml.so.1")
        site.environment["LD_LIBRARY_PATH"] = str(self.libraries)
        self.configure()

    def configure(self, free_mb=16_000, second_free_mb=16_000, nvml_status=0, gpu_id=None, **faults):
        """A fault is a message to raise, "crash" or "hang", at `start` or on `loading`. `gpu_id` limits it to one."""
        (self.directory / "driver-state").write_text(f"{nvml_status} {free_mb} {second_free_mb}")
        (self.directory / "faults.json").write_text(json.dumps({"gpu_id": gpu_id, **faults}))
        if "start" in faults and self.sandbox:  # The idle process has started CUDA already.
            self.sandbox.acquire_process("torch", gpu=True).close()


def can_be_built():
    return sys.platform == "linux" and bool(shutil.which("cc"))


def _inject_fault(stage):
    faults = json.loads(Path(__file__).with_name("faults.json").read_text())
    fault = faults.get(stage) if faults["gpu_id"] in (None, os.environ.get("CUDA_VISIBLE_DEVICES")) else None
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(600)
    if fault:
        raise (sys.modules["torch"].OutOfMemoryError if "CUDA out of memory" in fault else RuntimeError)(fault)


def _start_torch():
    """Open the files that CUDA needs, under the real confinement. From then on "cuda" is an alias of the CPU."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise RuntimeError("No CUDA GPUs are available")
    ctypes.CDLL("libcuda.so.1")
    (devices.ROOT / "dev/nvidia-uvm").open("r+").close()
    _inject_fault("start")
    if torch.cuda.is_available():
        return
    torch.cuda.is_available = lambda: True

    def redirect_to_cpu(function):
        def call(*args, **kwargs):
            if any(isinstance(value, str) and value == "cuda" for value in [*args, *kwargs.values()]):
                _inject_fault("loading")
                _allocations.append(function)
            translate = lambda value: "cpu" if isinstance(value, str) and value == "cuda" else value  # noqa: E731
            return function(*map(translate, args), **{name: translate(value) for name, value in kwargs.items()})

        return call

    patched = {torch.Tensor: "to", torch.nn.Module: "to", torch.jit._serialization: "load", torch: _FACTORIES}
    for owner, names in patched.items():
        for name in names.split():
            setattr(owner, name, redirect_to_cpu(getattr(owner, name)))


_FACTORIES = "asarray as_tensor empty ones tensor zeros"
_allocations = []


def _install_fakes():
    devices.ROOT = Path(__file__).with_name("root")
    devices._start_torch = _start_torch
    devices.count_gpu_allocations = _allocations.__len__
    devices.load_common_kernels = lambda: None
    devices.cap_torch_memory = lambda megabytes: None
