"""The confinement of a GPU run. All but the last test run without a GPU."""

import os
import subprocess
import sys

import pytest

from gridarena.evaluator import devices
from gridarena.plugins.errors import AgentError

OPEN_FILES_SCRIPT = """
import os, sys
from pathlib import Path
from gridarena.evaluator import devices
from gridarena.evaluator.sandbox.confinement import restrict_files
from gridarena.evaluator.sandbox.filesystem import list_gpu_readable_paths

devices.ROOT = root = Path(sys.argv[1])
restrict_files(list_gpu_readable_paths([]), gpu=True)
for name in sys.argv[2:]:
    try:
        os.open(root / name, os.O_RDWR if name.startswith("dev/") else os.O_RDONLY)
        print(name)
    except PermissionError:
        pass
"""


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dev/nvidia3", True),
        ("proc/driver/nvidia/gpus/0000:01:00.0/information", True),
        ("usr/lib/wsl/lib/libcuda.so.1", True),
        ("dev/nvidiactl", False),
        ("dev/dxg", False),
    ],
)
def test_has_gpu_detects_the_drivers_files(tmp_path, monkeypatch, name, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "ROOT", create_files(tmp_path, name))
    assert devices.has_gpu() == expected


def test_the_gpu_profile_allows_only_the_files_that_cuda_needs(sandbox, tmp_path):
    allowed = ["dev/nvidia0", "dev/nvidia-uvm", "dev/nvidia-caps/nvidia-cap1", "dev/dxg", "proc/modules"]
    allowed += ["proc/driver/nvidia/params", "proc/driver/nvidia-uvm/suspend", "home/libcudnn.so.9"]
    denied = ["dev/sda", "proc/driver/rtc", "home/.env", "home/data/gridarena.db"]
    command = [sys.executable, "-c", OPEN_FILES_SCRIPT, create_files(tmp_path, *allowed, *denied), *allowed, *denied]
    libraries = f"{tmp_path}/home::{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert (
        subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": libraries}, text=True).split() == allowed
    )


def test_a_gpu_without_compiled_kernels_is_not_used(tmp_path, monkeypatch, caplog):
    import torch

    def raise_no_kernel_error(*arguments, **keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nAnd more advice")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "ROOT", create_files(tmp_path, "dev/nvidia0"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_no_kernel_error)
    devices._start_torch.cache_clear()
    assert devices.resolve_device("auto") == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(devices.GpuError, match=r"no kernel image is available for execution on the device\.$"):
        devices.resolve_device("cuda")


def test_the_gpu_filter_allows_memfd_but_no_socket(sandbox):
    script = (
        "import ctypes, socket\n"
        "from gridarena.evaluator.sandbox.confinement import restrict_syscalls\n"
        "restrict_syscalls(gpu=True)\n"
        "print(ctypes.CDLL(None).memfd_create(b'for CUDA', 0))\n"
        "socket.socket()"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.strip().isdigit()
    assert "PermissionError" in process.stderr


@pytest.mark.gpu
def test_code_on_the_gpu_stays_within_its_limits(run):
    assert run("import torch; print(torch.ones(4, device='cuda').sum().item())").output == "4.0\n"
    with pytest.raises(AgentError, match="GPU memory"):
        run("import torch; torch.empty(1 << 28, device='cuda')", gpu_memory_mb=256)
    with pytest.raises(AgentError, match="PermissionError"):
        run("import torch; torch.ones(1, device='cuda'); socket.socket()")
