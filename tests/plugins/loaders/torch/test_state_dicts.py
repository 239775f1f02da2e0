import argparse
import collections
import io
import pickle
import re
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import DOORKEY, CourseMlp, make_course_mlp
from networks import RAW_OPTIONS, Dueling, evaluate_actions, evaluate_in_process, randomize_weights, run_module_episodes
from torch import nn
from torchscript_files import trace_module

import gridarena
from gridarena import CheckpointError

EMPTY = "MiniGrid-Empty-5x5-v0"


def make_network(seed=0):
    return randomize_weights(CourseMlp((147, 40, 24, 7)), seed)


def add_prefix(weights, prefix):
    return {prefix + key: value for key, value in weights.items()}


def save_training_checkpoint(weights, path):
    optimiser = torch.optim.Adam((other := make_network(1)).parameters())
    other(torch.ones(3, 7, 7)).sum().backward()
    optimiser.step()
    entries = {
        "returns": np.arange(5.0),
        "epsilon": np.float64(0.1),
        "arguments": argparse.Namespace(gamma=0.9),
        "replay": collections.deque([(np.zeros(3), torch.ones(2), {1, 2}, b"\xff")], maxlen=9),
        "random": np.random.default_rng(0),
    }
    torch.save({"target_net": other.state_dict(), "adam": optimiser.state_dict(), "net": weights, **entries}, path)


def save_as_from_gpu(weights, path):
    torch.save(weights, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert b"cuda:0" in path.read_bytes()


SAVERS = {
    "bare": torch.save,
    "training-dict": save_training_checkpoint,
    "nested": lambda weights, path: torch.save({"agent": {"networks": [weights, weights]}}, path),
    "gpu": save_as_from_gpu,
    "data-parallel": lambda weights, path: torch.save(add_prefix(weights, "module."), path),
    "compiled": lambda weights, path: torch.save(add_prefix(weights, "_orig_mod.module."), path),
    "parameters": lambda weights, path: torch.save(
        {key: nn.Parameter(tensor) for key, tensor in weights.items()}, path
    ),
    "views": lambda weights, path: torch.save(
        {key: tensor.t().contiguous().t() for key, tensor in weights.items()}, path
    ),
    "before-1.6": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "protocol-5": lambda weights, path: torch.save(weights, path, pickle_protocol=5),
    "plain-pickle": lambda weights, path: path.write_bytes(pickle.dumps(weights)),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", SAVERS)
def test_course_mlp_loads_from_every_file_layout(tmp_path, name):
    SAVERS[name](make_network().state_dict(), path := tmp_path / "checkpoint.bin")
    assert evaluate_actions(path, activation="relu", **RAW_OPTIONS) == run_module_episodes(make_network())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_run_in_float32(tmp_path, dtype):
    torch.save(make_network().to(dtype).state_dict(), path := tmp_path / "model.pt")
    assert evaluate_actions(path, activation="relu", **RAW_OPTIONS) == run_module_episodes(
        make_network().to(dtype).float()
    )


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": make_network().state_dict(), "optimizer": Touches()}, path := tmp_path / "model.pt")
    assert evaluate_in_process(path, activation="relu", **RAW_OPTIONS).agent == "mlp"
    assert not (tmp_path / "touched").exists()


def test_two_candidate_networks_are_rejected(tmp_path):
    torch.save(
        {"last": make_network(0).state_dict(), "best": make_network(1).state_dict()}, path := tmp_path / "model.pt"
    )
    with pytest.raises(CheckpointError, match=r"several different networks, under \['last'\], \['best'\]"):
        evaluate_actions(path)


def test_a_critic_is_not_scored_in_place_of_an_unknown_actor(tmp_path):
    torch.save({"actor": Dueling().state_dict(), "critic": make_network().state_dict()}, path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="does not know"):
        evaluate_actions(path)


def make_cleanrl_ppo():
    actor = nn.Sequential(nn.Linear(147, 16), nn.LayerNorm(16), nn.Linear(16, 7))
    return nn.ModuleDict({"critic": nn.Linear(147, 1), "actor": actor})


Q_TABLE = collections.defaultdict(list, {(x, 1, True): np.zeros(7) for x in range(30)})


@pytest.mark.parametrize(
    ("contents", "expected_parts"),
    [
        (Dueling().state_dict(), ["value.weight [1,32]", "advantage.weight [7,32]", "gridarena.export(model, "]),
        (make_cleanrl_ppo().state_dict(), ["actor.1.weight [16]", "gridarena.export(model, "]),
        (Dueling(), ["whole pickled module", "Dueling", "value: Linear", "gridarena.export(model, "]),
        (Q_TABLE, ["dict of 30 entries", "gridarena.export(Agent(), "]),
    ],
)
@pytest.mark.parametrize("save", [torch.save, SAVERS["plain-pickle"]], ids=["torch", "pickle"])
def test_unknown_contents_are_listed_in_the_rejection(tmp_path, save, contents, expected_parts):
    save(contents, path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError) as rejection:
        evaluate_actions(path)
    assert all(part in str(rejection.value) for part in expected_parts), rejection.value


def run_suggested_code(rejection, **names):
    """Execute the indented lines of the error message."""
    exec(textwrap.dedent("\n".join(re.findall("^    .*", str(rejection.value), re.MULTILINE))), names)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.gate = make_course_mlp(), nn.Parameter(torch.ones(1))

    def forward(self, image):
        return self.network(image) * self.gate


@pytest.mark.parametrize("saved", [lambda model: {"online": model.state_dict()}, lambda model: model])
def test_the_suggested_code_for_a_network_works(tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    torch.save(saved(Gated()), "model.pt")
    with pytest.raises(CheckpointError, match=f'env="{DOORKEY}", env_kwargs=..max_steps.: 24') as rejection:
        evaluate_actions("model.pt")
    run_suggested_code(rejection, MyNetwork=Gated)
    assert evaluate_actions("agent.onnx") == run_module_episodes(Gated())


@pytest.mark.parametrize("kind", [dict, lambda rows: collections.defaultdict(list, rows)], ids=["dict", "defaultdict"])
@pytest.mark.parametrize("save", [torch.save, SAVERS["plain-pickle"]], ids=["torch", "pickle"])
def test_the_suggested_code_for_a_q_table_works(tmp_path, monkeypatch, kind, save):
    def state_of(observation):
        return observation["direction"], int(observation["image"][3, 5, 0])

    monkeypatch.chdir(tmp_path)
    save(kind({(0, 1): np.eye(7)[2], (0, 2): [0, 1.0, 0], (1, 1): np.eye(7)[2], (1, 8): np.eye(7)[2]}), Path("q.pkl"))
    with pytest.raises(CheckpointError) as rejection:
        evaluate_actions("q.pkl", EMPTY)
    run_suggested_code(rejection, state_of=state_of)
    assert gridarena.evaluate("agent.safetensors", EMPTY, [0]).mean_return == 0.955


@pytest.mark.parametrize(
    ("widths", "cause"), [((4, 8, 2), "4 inputs and gives 2 outputs.*another task"), ((108, 8, 7), "view=full")]
)
def test_a_network_for_another_task_is_rejected(tmp_path, widths, cause):
    torch.save(CourseMlp(widths).state_dict(), path := tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=cause):
        evaluate_actions(path)


@pytest.mark.gpu
def test_runs_on_a_gpu(tmp_path):
    torch.save(make_course_mlp().state_dict(), tmp_path / "weights.pt")
    trace_module(make_course_mlp(), torch.ones(1, 3, 7, 7)).save(tmp_path / "traced.pt")
    for agent in (tmp_path / "weights.pt", tmp_path / "traced.pt", make_course_mlp()):
        on_gpu, on_cpu = (gridarena.evaluate(agent, DOORKEY, device=device) for device in ("cuda", "cpu"))
        assert (on_gpu.device, on_cpu.device) == ("cuda", "cpu")
        assert list(on_gpu.episodes) == list(on_cpu.episodes)
