"""Injects every known kind of GPU failure. Under "auto" none may lose a score."""

import ctypes
import io
import os
import re
from contextlib import suppress
from pathlib import Path

import fake_gpu
import pynvml
import pytest
import torch
from checkpoints import DOORKEY, make_course_mlp
from installing import SitePackages
from server_process import get_descendants, wait_until
from server_site import create_small_server
from torch import nn
from torchscript_files import trace_module

import gridarena
from gridarena.evaluator import devices, in_process, placement
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import Sandbox, get_unconfined_reason, process
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError, SandboxError
from gridarena.plugins.registry import get_registry
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext

pytestmark = pytest.mark.skipif(
    get_unconfined_reason() or devices.has_gpu() or not fake_gpu.can_be_built(),
    reason="fakes a GPU, which needs the sandbox, a C compiler and no real GPU",
)

SEEDS = range(5)
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 20.00 MiB."
WRONG_DEVICE = "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
CUDA_AGENT_SOURCE = """
import torch

class Agent:
    def act(self, observation):
        return int(torch.ones(1, device="cuda").sum())
"""


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    machine = fake_gpu.FakeGpuMachine(SitePackages(tmp_path_factory.mktemp("gpu")))
    with pytest.MonkeyPatch.context() as patch, Sandbox() as machine.sandbox:
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
            patch.setenv(name, machine.site.environment[name])
        patch.setattr(devices, "ROOT", machine.root)
        patch.setattr(pynvml, "nvmlLib", ctypes.CDLL(machine.libraries / "libnvidia-ml.so.1"))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield machine


@pytest.fixture
def machine(shared_machine):
    shared_machine.configure()
    return shared_machine


@pytest.fixture
def large_files(monkeypatch):
    """Every file counts as one that benefits from a GPU."""
    monkeypatch.setattr(placement, "_MIN_MEMORYLESS_FLOPS", 0)
    monkeypatch.setattr(placement, "_MIN_FLOPS_TIMES_EPISODES", 0)


@pytest.fixture
def evaluate(machine):
    def evaluate(path=None, device="auto"):
        path = path or get_registry().get_agent("dqn").weights[DOORKEY]
        suite = load_suite(Task(DOORKEY), SEEDS)
        return evaluate_entry(Entry({path.name: path}), suite, machine.sandbox, device=device)

    return evaluate


@pytest.fixture
def gpu_runs(machine, monkeypatch):
    """The runtime of each run that gets access to the GPU."""
    runtimes, acquire_process = [], machine.sandbox.acquire_process

    def record_and_acquire(runtime, *, gpu, packages=()):
        runtimes.extend([runtime] * gpu)
        return acquire_process(runtime, gpu=gpu, packages=packages)

    monkeypatch.setattr(machine.sandbox, "acquire_process", record_and_acquire)
    return runtimes


@pytest.fixture(scope="module")
def traced_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("traced") / "traced.pt"
    trace_module(make_course_mlp(), torch.ones(1, 3, 7, 7)).save(path)
    return path


@pytest.fixture
def cuda_agent_file(tmp_path):
    (tmp_path / "agent.py").write_text(CUDA_AGENT_SOURCE)
    return tmp_path / "agent.py"


def test_a_large_network_gets_the_gpu_also_just_after_a_boot(machine, evaluate, large_files):
    (machine.root / "dev/nvidia-uvm").unlink(missing_ok=True)
    result = evaluate()
    assert (result.device, result.notes) == ("cuda", [])
    assert list(result.episodes) == list(evaluate(device="cpu").episodes)


def test_a_small_network_does_not_wait_for_cuda_unless_requested(evaluate, gpu_runs):
    result = evaluate()
    assert (result.device, result.notes, gpu_runs) == ("cpu", [], [])
    assert (evaluate(device="cuda").device, gpu_runs) == ("cuda", ["torch"])


@pytest.mark.parametrize(
    ("megaflops", "episodes", "memoryless", "expected"),
    [
        (0.25, 100_000, True, False),
        (0.25, 100_000, False, True),
        (0.25, 1000, False, False),
        (5.5, 200, True, False),
        (5.5, 1000, True, True),
        (50, 200, True, True),
    ],
)
def test_gpu_benefit_depends_on_operations_times_episodes(megaflops, episodes, memoryless, expected):
    assert placement.benefits_from_gpu(int(megaflops * 1e6), episodes, memoryless=memoryless) == expected


def test_continuous_actions_stay_on_the_cpu_under_auto(machine, gpu_runs, large_files):
    path, suite = get_registry().get_agent("lstm").weights["Pendulum-v1"], load_suite(Task("Pendulum-v1"), range(2))
    assert (evaluate_entry(Entry({path.name: path}), suite, machine.sandbox).device, gpu_runs) == ("cpu", [])


def test_a_table_never_gets_gpu_access(evaluate, gpu_runs, large_files):
    for device in ("auto", "cuda"):
        result = evaluate(get_registry().get_agent("tabular").weights[DOORKEY], device)
        assert (result.device, result.notes, gpu_runs) == ("cpu", [], [])


FAULTS = {
    "a crash at the start": ({"start": "crash"}, "CUDA could not start: its process crashed (Segmentation fault)"),
    "a GPU too new for the wheel": ({"start": "CUDA error: no kernel image is available"}, "no kernel image"),
    "a GPU too full to start on": ({"start": "CUDA error: out of memory", "free_mb": 0}, "only 0 MB free"),
    "a GPU that others fill": ({"loading": OUT_OF_MEMORY, "free_mb": 100}, "only 100 MB free"),
    "over its memory limit": ({"loading": OUT_OF_MEMORY}, "more than 4096 MB of GPU memory"),
    "a hard-coded device": ({"loading": WRONG_DEVICE}, "on the same device"),
    "a crash later": ({"loading": "crash"}, "crashed"),
}


@pytest.mark.parametrize(("faults", "reason"), FAULTS.values(), ids=FAULTS)
def test_auto_falls_back_with_the_reason(machine, evaluate, large_files, traced_file, faults, reason):
    machine.configure(**faults)
    result = evaluate(traced_file)
    assert (result.device, result.success_rate) == ("cpu", 1)
    assert reason in result.notes[-1]


def test_a_hung_cuda_start_times_out(machine, evaluate, large_files, monkeypatch):
    monkeypatch.setattr(process, "_CUDA_START_TIMEOUT_SECONDS", 0.5)
    machine.configure(start="hang")
    assert "CUDA could not start: it took too long" in evaluate().notes[-1]


def test_explicit_cuda_fails_with_a_sandbox_error(machine, evaluate):
    machine.configure(start="CUDA driver version is insufficient")
    with pytest.raises(SandboxError, match="could not start: CUDA driver version is insufficient"):
        evaluate(device="cuda")
    machine.configure(loading=OUT_OF_MEMORY, free_mb=100)
    with pytest.raises(SandboxError, match="only 100 MB free"):
        evaluate(device="cuda")


@pytest.mark.parametrize("message", [OUT_OF_MEMORY, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"])
def test_running_out_of_gpu_memory_is_not_reported_as_a_damaged_file(machine, evaluate, tmp_path, traced_file, message):
    sb3 = pytest.importorskip("stable_baselines3")
    from minigrid.envs import DoorKeyEnv
    from minigrid.wrappers import ImgObsWrapper

    sb3.PPO("MlpPolicy", ImgObsWrapper(DoorKeyEnv(6)), device="cpu").save(tmp_path / "ppo.zip")
    machine.configure(loading=message)
    for path in (traced_file, tmp_path / "ppo.zip"):
        with pytest.raises(AgentError, match="more than 4096 MB of GPU memory"):
            evaluate(path, "cuda")


def test_small_code_that_requires_cuda_gets_the_gpu(machine, evaluate, gpu_runs, cuda_agent_file):
    result = evaluate(cuda_agent_file)
    assert (len(result.episodes), result.device, gpu_runs) == (len(SEEDS), "cuda", ["torch"])


def test_code_that_leaves_its_gpu_unused_is_reported_on_the_cpu(evaluate, cuda_agent_file):
    cuda_agent_file.write_text(CUDA_AGENT_SOURCE.replace('"cuda"', '"cpu"'))
    assert evaluate(cuda_agent_file, "cuda").device == "cpu"


def test_an_error_that_only_mentions_cuda_gets_no_gpu(evaluate, gpu_runs, cuda_agent_file):
    cuda_agent_file.write_text("class Agent:\n    def act(self, observation):\n        raise KeyError('barracuda')\n")
    with pytest.raises(AgentError, match="barracuda"):
        evaluate(cuda_agent_file)
    assert gpu_runs == []


def test_code_loads_tensors_that_were_saved_on_a_gpu_without_one(evaluate, gpu_runs, tmp_path):
    torch.save(torch.tensor(2), saved := io.BytesIO(), _use_new_zipfile_serialization=False)
    content = saved.getvalue().replace(b"\x03\x00\x00\x00cpu", b"\x06\x00\x00\x00cuda:0")
    assert b"cuda:0" in content
    source = f"import io, torch\nACTION = torch.load(io.BytesIO({content!r}), weights_only=False)\n"
    (tmp_path / "agent.py").write_text(source + "class Agent:\n    def act(self, observation):\n        return ACTION")
    assert (evaluate(tmp_path / "agent.py").device, gpu_runs) == ("cpu", [])


@pytest.mark.parametrize("size", ["small", "large"])
def test_code_that_needs_the_gpu_is_not_blamed_for_a_full_gpu(machine, evaluate, cuda_agent_file, request, size):
    if size == "large":
        request.getfixturevalue("large_files")
    machine.configure(loading=OUT_OF_MEMORY, free_mb=100)
    with pytest.raises(placement.GpuMemoryError):
        evaluate(cuda_agent_file)
    machine.configure(loading=OUT_OF_MEMORY)
    with pytest.raises(AgentError, match="GPU memory"):
        evaluate(cuda_agent_file)
    machine.configure(start="crash")
    with pytest.raises(AgentError, match=r"not compiled with CUDA|Found no NVIDIA driver"):
        evaluate(cuda_agent_file)


def test_an_agent_that_fails_everywhere_gets_the_cpu_error(machine, evaluate, large_files, tmp_path):
    (tmp_path / "agent.py").write_text("class Agent:\n    def act(self, observation):\n        return 1 / 0\n")
    machine.configure(start="crash")
    with pytest.raises(AgentError, match="ZeroDivisionError"):
        evaluate(tmp_path / "agent.py")


def test_an_in_process_module_with_a_plain_tensor_attribute_falls_back(machine, large_files, monkeypatch):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.scale = make_course_mlp(), torch.ones(7)

        def forward(self, image):
            return self.network(image) * self.scale

    # torch's meta device substitutes for the GPU: `to` does not move a plain attribute there either.
    monkeypatch.setattr(in_process, "resolve_device", lambda device: {"cuda": "meta"}.get(device, device))
    result = gridarena.evaluate(Scaled(), DOORKEY, SEEDS)
    assert (result.device, result.success_rate) == ("cpu", 1)
    assert "the GPU did not work" in result.notes[-1]


def test_the_next_run_finds_cuda_started(machine, evaluate, cuda_agent_file):
    cuda_agent_file.write_text(f"import os\nprint(os.getpid())\n{CUDA_AGENT_SOURCE}")
    first_pid = evaluate(cuda_agent_file, "cuda").output
    (idle_process,) = machine.sandbox._servers["gpu"]._preforked.values()
    assert evaluate(cuda_agent_file, "cuda").output != first_pid
    assert not idle_process.directory.exists()  # The second run has used and removed it.


def test_an_idle_process_that_could_not_start_cuda_is_replaced(machine, evaluate):
    machine.configure(start="CUDA error: out of memory")
    machine.sandbox.warm_up("gpu")
    (idle_process,) = machine.sandbox._servers["gpu"]._preforked.values()
    wait_until(lambda: os.fstat(idle_process.output).st_size, 120)
    machine.configure()
    assert evaluate(device="cuda").device == "cuda"


@pytest.mark.parametrize(
    ("device", "visible", "expected_ids"),
    [
        ("auto", None, [*fake_gpu.GPU_IDS, fake_gpu.GPU_IDS[0]]),
        ("cuda", "GPU-b,GPU-a", ["GPU-b", "GPU-a", "GPU-b"]),
        ("auto", "1,0", ["1", "0", "1"]),
        ("cpu", None, [""] * 3),
    ],
)
def test_workers_get_the_visible_gpus_round_robin(machine, monkeypatch, device, visible, expected_ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # So that it is restored afterwards.
    for worker_index, gpu_id in enumerate(expected_ids):
        os.environ.pop("CUDA_VISIBLE_DEVICES")
        os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
        placement.assign_gpu(device, worker_index)
        assert (os.environ["CUDA_VISIBLE_DEVICES"], devices.has_gpu()) == (gpu_id, bool(gpu_id))


def test_a_worker_whose_driver_fails_takes_no_gpu_work(machine, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    machine.configure(nvml_status=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    placement.assign_gpu("auto", 0)
    assert not devices.has_gpu()
    assert "Driver Not Loaded" in caplog.text


def test_cuda_is_rejected_if_no_gpu_is_visible(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(devices.GpuError, match="Check CUDA_VISIBLE_DEVICES"):
        placement.assign_gpu("cuda", 0)


@pytest.mark.parametrize(
    ("visible", "order", "expected"),
    [
        ("GPU-b, GPU-a000", "", [("GPU-b", "Model B", 200), ("GPU-a000", "Model A", 100)]),
        ("1,0", "PCI_BUS_ID", [("1", "Model B", 200), ("0", "Model A", 100)]),
        ("1", "", [("1", "Model A or Model B", 100)]),
        ("0,2,1", "PCI_BUS_ID", [("0", "Model A", 100)]),
        ("MIG-c000", "", [("MIG-c000", "Model B", 200)]),
        ("GPU-", "", []),
        ("-1", "", []),
        ("", "", []),
    ],
)
def test_list_gpus_applies_cuda_visible_devices(machine, monkeypatch, visible, order, expected):
    machine.configure(free_mb=100, second_free_mb=200)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert devices.list_gpus() == expected


def test_doctor_checks_each_gpu(machine):
    machine.configure(start="CUDA error: no kernel image is available", gpu_id=fake_gpu.GPU_IDS[1])
    output = machine.site.run_gridarena("doctor", succeeds=False).stdout
    assert "ok   gpu 0     Model A: dqn, lstm and an ONNX file ran confined" in output
    assert "FAIL gpu 1     Model B: CUDA could not start: CUDA error: no kernel image" in output


def test_a_cuda_server_scores_on_its_gpus(machine, tmp_path):
    with create_small_server(tmp_path, device="cuda", workers=2) as server:
        weights = get_registry().get_agent("dqn").weights[DOORKEY].read_bytes()
        result = server.upload(server.add_user("student-1"), weights).json()["result"]
        gpu_ids = set()
        for pid in get_descendants(server.process.pid):
            with suppress(OSError):
                gpu_ids.update(re.findall("CUDA_VISIBLE_DEVICES=([^\0]*)", Path(f"/proc/{pid}/environ").read_text()))
    assert (result["device"], result["mean_return"] > 0.96, gpu_ids) == ("cuda", True, set(fake_gpu.GPU_IDS))


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_server_without_a_gpu_rejects_cuda(python_site, command):
    python_site.environment["CUDA_VISIBLE_DEVICES"] = ""
    AppContext(Settings(data=python_site.directory / "data")).upgrade_database()
    assert "has no CUDA GPU" in python_site.run_gridarena(command, "--device", "cuda", succeeds=False).stderr
