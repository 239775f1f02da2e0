"""Every neural loader's policy for "cuda": its episodes, its operations, and what is copied to and from the device."""

import subprocess
import sys
from dataclasses import replace
from functools import cache

import device_agents
import numpy as np
import pytest
import torch
from checkpoints import DOORKEY
from device_agents import AGENTS, WORDS
from networks import SEEDS, SETUP, SHORT_EPISODE_KWARGS, evaluate_in_process, open_checkpoint
from simulated_cuda import alias_cuda_to_cpu, simulate_cuda

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally
from gridarena.evaluator.evaluation import Entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import BATCHED, Batch
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.plugins.loaders.onnx import conversion
from gridarena.plugins.loaders.torch import torch_export
from gridarena.plugins.loaders.torch.layers import Lambda
from gridarena.plugins.loaders.torch.module_loader import ModuleInputs, SelectedMethod, create_module_policy
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry


@pytest.fixture(scope="module")
def write_agent(tmp_path_factory):
    @cache
    def write(name):
        path = tmp_path_factory.mktemp("agent") / "agent"
        return path, AGENTS[name][1](path)

    return write


@pytest.fixture
def load_agent(write_agent):
    def load(name, device):
        path, options = write_agent(name)
        setup = replace(SETUP, options=Options.parse(options), device=device)
        policy = get_registry().get_agent(AGENTS[name][0]).load(open_checkpoint(path), setup)
        policy.use(policy.conventions[0])
        return policy

    return load


def create_batch(episodes, first=(), needs_scores=False):
    count = len(episodes)
    parts = (
        np.ones((count, 7, 7, 3), np.uint8) * np.uint8([1, 0, 0]),
        np.zeros(count, np.uint8),
        np.zeros(count, np.int32),
    )
    return Batch(SETUP.spaces, parts, [WORDS], np.array(episodes), np.isin(episodes, first), needs_scores)


def check_steps(policy, device):
    """Episodes continue, end and start. Each step must upload only integers, and wait only for its actions."""
    policy.act(create_batch(range(6), first=range(6), needs_scores=True))
    for batch in (create_batch(range(6)), create_batch([0, 2, 5]), create_batch([2, 5, 8], first=[8])):
        device.synchronizations.clear()
        device.uploads.clear()
        assert policy.act(batch).shape == (len(batch),)
        assert device.synchronizations == [("read", (len(batch),), torch.int64)]
        assert [upload for upload in device.uploads if len(upload[0]) > 1] == [((len(batch), 7, 7, 3), torch.uint8)]


@pytest.mark.parametrize("name", AGENTS)
def test_a_step_stays_on_the_device(write_agent, load_agent, monkeypatch, name):
    path, _ = write_agent(name)
    if AGENTS[name][0] == "torch-export":  # Its reader makes fake tensors of its own.
        program = torch_export._read_program(open_checkpoint(path))
        monkeypatch.setattr(torch_export, "_read_program", lambda checkpoint: program)
    # Fake tensors have no values to compare with ONNX Runtime's.
    monkeypatch.setattr(conversion, "are_outputs_close", lambda actual, expected: True)
    with simulate_cuda() as device:
        policy = load_agent(name, "cuda")
        assert (policy.device, policy.execution_path, policy.cpu_fallback_reason) == ("cuda", BATCHED, "")
        check_steps(policy, device)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda scores: scores + torch.ones(7), RuntimeError),
        (lambda scores: scores + torch.ones(7).to("cuda"), AssertionError),
        (lambda scores: scores * scores.max().item(), AssertionError),
        (lambda scores: scores * scores.cpu().sum(), AssertionError),
        (lambda scores: scores[:, torch.arange(7)], AssertionError),
    ],
    ids=["wrong device", "blocking upload", "item", "download", "index on the host"],
)
def test_the_check_of_a_step_detects_faults(write_agent, load_agent, fault, error):
    write_agent("mlp")
    with simulate_cuda() as device:
        check_steps(policy := load_agent("mlp", "cuda"), device)
        policy.module.append(Lambda(fault))
        with pytest.raises(error, match="device" if error is RuntimeError else "synchronizations|read"):
            check_steps(policy, device)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_scores_come_back_if_needed_or_if_their_maximum_is_not_finite(load_agent, value):
    with alias_cuda_to_cpu():
        policy = load_agent("mlp", "cuda")
        scores = policy.act(create_batch([0, 1], needs_scores=True))
        assert policy.act(create_batch([0, 1])).tolist() == scores.argmax(1).tolist()
        policy.module.append(
            Lambda(lambda scores: scores.index_put((torch.tensor(1), torch.tensor(3)), torch.tensor(value)))
        )
        scores[1, 3] = value
        expected = scores.argmax(1) if value == -np.inf else scores
        assert np.array_equal(policy.act(create_batch([0, 1])), expected, equal_nan=True)


@pytest.mark.parametrize("name", AGENTS)
def test_the_code_path_of_a_gpu_gives_the_same_episodes(write_agent, name):
    path, options = write_agent(name)
    expected = evaluate_in_process(path, **options)
    with alias_cuda_to_cpu():
        actual = evaluate_in_process(path, **options)
    assert (expected.device, actual.device, actual.execution_path) == ("cpu", "cuda", BATCHED)
    assert actual.episodes.actions == expected.episodes.actions
    assert len(set(b"".join(expected.episodes.actions))) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", AGENTS)
def test_a_gpu_gives_the_same_episodes(write_agent, name):
    path, options = write_agent(name)
    entry = Entry(find_checkpoint_files(path), None, Options.parse(options))
    suite = load_suite(Task(DOORKEY, SHORT_EPISODE_KWARGS), SEEDS)
    actual, expected = (evaluate_locally(entry, suite, device=name, record_actions=True) for name in ("cuda", "cpu"))
    assert (actual.device, actual.execution_path) == ("cuda", BATCHED)
    assert actual.episodes.actions == expected.episodes.actions


@pytest.mark.parametrize("network", ["CellLstm", "ConvolutionalGru", "MemoryTransformer"])
def test_operation_count_does_not_depend_on_the_format(load_agent, network):
    expected = {
        "CellLstm": 64 * (147 + 16) + 16 * 7,
        "ConvolutionalGru": 36 * 4 * 12 + 48 * (36 + 16) + 48 * (16 + 16) + 16 * 7,
        "MemoryTransformer": 49 * 3 * 8 + 51 * 8 * (4 * 8 + 2 * 51 + 2 * 16) + 8 * 7,
    }[network]
    policies = [load_agent(name, "cpu") for name in AGENTS if name.startswith(network)]
    selected = SelectedMethod(module := getattr(device_agents, network)())
    state = None if network == "CellLstm" else module.example[1]
    policies.append(create_module_policy(selected, SETUP, ModuleInputs(state=state), is_greedy=True))
    assert [policy.count_flops() for policy in policies] == [2 * expected] * 4


def test_counting_operations_imports_nothing_after_the_warm_up():
    script = (
        "import sys, torch; from gridarena.plugins.loaders.torch.flops import count_call_flops, warm_up;"
        "warm_up(); modules = set(sys.modules);"
        "print(count_call_flops(lambda: torch.ones(2, 3) @ torch.ones(3, 5)), len(set(sys.modules) - modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["60", "0"]


@pytest.mark.parametrize("name", ["mlp", "sb3 with pixels", "torch-ac", "lstm"])
def test_counting_operations_does_not_change_the_scores(load_agent, name):
    counted, fresh = load_agent(name, "cpu"), load_agent(name, "cpu")
    assert counted.count_flops() >= 2 * (147 * 32 + 32 * 7)
    batch = create_batch([0, 1], first=[0, 1])
    assert np.array_equal(counted.act(batch), fresh.act(batch))
