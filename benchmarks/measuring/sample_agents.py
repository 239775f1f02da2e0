"""Agents of each kind: the file that GridArena gets, and the same agent as a plain loop would call it."""

import inspect
import io
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium
import numpy as np
import torch
from harness import DOORKEY, make_course_mlp
from networks import write_zip
from torch import nn
from torchscript_files import script_module

from gridarena.plugins.loaders.tables import write_table

OPTIONS = {"axes": "cyx", "scale": 1}


class Lstm(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.width, self.cell, self.head = width, nn.LSTMCell(147, width), nn.Linear(width, 7)

    def forward(self, image, hidden, memory):
        hidden, memory = self.cell(image.flatten(1), (hidden, memory))
        return self.head(hidden), hidden, memory


def build_cnn(width=16):
    layers = []
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(inputs, outputs, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 8 * width), nn.ReLU(), nn.Linear(8 * width, 7))


def make_zero_inputs(model, count=1):
    states = [torch.zeros(count, model.width) for _ in range(2)] if isinstance(model, Lstm) else []
    return (torch.zeros(count, 3, 7, 7), *states)


class NetworkAgent:
    def __init__(self, model, samples):
        self.model, self.samples = model, samples

    def reset(self):
        self.state = make_zero_inputs(self.model)[1:]

    @torch.inference_mode()
    def act(self, observation):
        scores = self.model(torch.from_numpy(observation["image"].T).float()[None], *self.state)
        if self.state:
            scores, *self.state = scores
        return (torch.multinomial(scores.softmax(1), 1) if self.samples else scores.argmax()).item()


class TableAgent:
    def __init__(self, table):
        self.table = table

    def act(self, observation):
        return self.table.get(observation["image"].tobytes(), 0)


class Agent:
    """As cheap as a .py agent can be, which is the worst case for the sandbox."""

    def act(self, observation):
        return 2 if observation["image"][3, 5, 0] == 1 else 1


@dataclass
class SampleAgent:
    path: Path
    plain: object
    options: dict = field(default_factory=dict)


def export_network(make: Callable[[], nn.Module], path: Path, actions: str = "greedy") -> SampleAgent:
    torch.manual_seed(0)
    model = make().eval()
    inputs = make_zero_inputs(model)
    names = ["image", "hidden", "memory"][: len(inputs)]
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "batch"} for name in names}
        torch.onnx.export(model, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)
    return SampleAgent(path, NetworkAgent(model, actions == "sample"), OPTIONS | {"actions": actions})


def export_table(path: Path) -> SampleAgent:
    """A table of the trained MLP's actions on DoorKey-6x6."""
    teacher, env, table = NetworkAgent(make_course_mlp(), False), gymnasium.make(DOORKEY), {}
    teacher.reset()
    for seed in range(3000):
        observation, ended = env.reset(seed=seed)[0], False
        while not ended:
            if (key := observation["image"].tobytes()) not in table:
                table[key] = teacher.act(observation)
            observation, _, terminated, truncated, _ = env.step(table[key])
            ended = terminated or truncated
    images = np.frombuffer(b"".join(table), np.uint8).reshape(-1, 7, 7, 3)
    write_table(path, images, np.eye(7, dtype=np.float32)[list(table.values())])
    return SampleAgent(path, TableAgent(table))


class StatefulSampler(nn.Module):
    """It counts its steps and samples, so no two episodes can share a call."""

    def __init__(self):
        super().__init__()
        self.network, self.steps = make_course_mlp().fc, 0

    def forward(self, image):
        self.steps += 1
        return -(self.network(image) * 5000).softmax(1).reciprocal() * torch.empty(1, 7).exponential_()


def save_torchscript(path: Path) -> SampleAgent:
    module = script_module(StatefulSampler())
    module.save(path)
    return SampleAgent(path, NetworkAgent(module, False), OPTIONS)


NETWORK_AGENT_SOURCE = """
import torch

class Agent:
    def __init__(self):
        self.network = torch.load("network.pt", weights_only=False)

    def reset(self):
        pass

    @torch.inference_mode()
    def act(self, observation):
        return self.network(torch.from_numpy(observation["image"].T).float()[None]).argmax().item()
"""


def save_network_agent(model: nn.Module, path: Path) -> SampleAgent:
    torch.save(model.eval(), saved := io.BytesIO())
    write_zip(path, {"agent.py": NETWORK_AGENT_SOURCE, "network.pt": saved.getvalue()})
    return SampleAgent(path, NetworkAgent(model, False))


TABLE_AGENT_SOURCE = f"""
import pickle
{inspect.getsource(TableAgent)}
class Agent(TableAgent):
    def __init__(self):
        super().__init__(pickle.load(open("table.pickle", "rb")))

    def reset(self):
        pass
"""


def save_table_agent(table: dict, path: Path) -> SampleAgent:
    """Padded to the size of a larger task's."""
    table = table | dict.fromkeys(range(200_000), 0)
    write_zip(path, {"agent.py": TABLE_AGENT_SOURCE, "table.pickle": pickle.dumps(table)})
    return SampleAgent(path, TableAgent(table))


def build_sample_agents(directory: Path) -> dict[str, SampleAgent]:
    (directory / "agent.py").write_text(inspect.getsource(Agent))
    table = export_table(directory / "table.safetensors")
    return {
        "MLP": export_network(make_course_mlp, directory / "mlp.onnx"),
        "sampling MLP": export_network(make_course_mlp, directory / "mlp.onnx", "sample"),
        "untrained CNN": export_network(build_cnn, directory / "cnn.onnx"),
        "untrained LSTM": export_network(Lstm, directory / "lstm.onnx"),
        "table": table,
        "TorchScript that samples and remembers": save_torchscript(directory / "restless.pt"),
        ".py agent": SampleAgent(directory / "agent.py", Agent()),
        ".py agent with a large Q-table": save_table_agent(table.plain.table, directory / "table.zip"),
        ".py agent with the MLP": save_network_agent(make_course_mlp().fc, directory / "mlp.zip"),
        ".py agent with a CNN": save_network_agent(build_cnn(), directory / "cnn.zip"),
    }
