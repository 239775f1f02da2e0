"""Networks on a GPU, against the CPU path and against a loop in the caller's process. It has no rows without a GPU."""

import copy
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import DOORKEY, Row, make_course_mlp
from torch import nn
from torchscript_files import trace_module

import gridarena
from gridarena.evaluator.devices import has_gpu

FOUR_ROOMS = "MiniGrid-FourRooms-v0"
OPTIONS = {"axes": "xyc", "scale": 1, "actions": "greedy"}
_IDLE_SECONDS = 2
"""The next process starts CUDA in this time, as it does between uploads."""


class Lstm(nn.Module):
    def __init__(self, width=768):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(147, width), nn.Linear(width, 7)
        self.state_shapes = [(width,), (width,)]

    def forward(self, image, hidden, memory):
        hidden, memory = self.cell(image.flatten(1), (hidden, memory))
        return self.head(hidden), hidden, memory


class Transformer(nn.Module):
    """Attends over the 49 cells and one token of memory, which keeps its episodes from repeating one observation."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.positions = nn.Linear(3, width), nn.Parameter(torch.randn(49, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(width, 7)
        self.state_shapes = [(width,)]

    def forward(self, image, memory):
        tokens = torch.cat([memory[:, None], self.embedding(image.flatten(1, 2)) + self.positions], 1)
        memory = self.encoder(tokens)[:, 0]
        return self.head(memory), memory


def create_network(network_class):
    """Untrained, and biased towards the three moves, so that its episodes are long and varied."""
    torch.manual_seed(0)
    network = network_class().eval()
    with torch.no_grad():
        network.head.bias[3:] -= 100
    return network


def write_files(network, directory: Path) -> dict[str, Path]:
    inputs = (torch.zeros(1, 7, 7, 3), *(torch.zeros(1, *shape) for shape in network.state_shapes))
    paths = {"ONNX": directory / "network.onnx", "TorchScript": directory / "network.pt"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, inputs, paths["ONNX"], external_data=False, verbose=False)
        trace_module(network, inputs, check_trace=False).save(paths["TorchScript"])
    return paths


def measure_device(path: Path, task: str, count: int, device: str, repeats: int, **options):
    """Return the median time of warm evaluations, and the last result."""
    gridarena.evaluate(path, task, range(2), device=device, **options)
    times = []
    for _ in range(repeats):
        time.sleep(_IDLE_SECONDS * (device == "cuda"))
        started = time.perf_counter()
        result = gridarena.evaluate(path, task, range(count), device=device, **options)
        times.append(time.perf_counter() - started)
    assert result.device == device, result.notes
    return float(np.median(times)), result


@torch.inference_mode()
def measure_loop(network, count: int, step_count: int) -> float:
    """The environments are reset before the clock starts, as the suite is loaded before an evaluation's."""
    network, envs = copy.deepcopy(network).cuda(), gridarena.make_vec(FOUR_ROOMS, count, image_only=True, copy=False)
    times = []
    for _ in range(3):
        images, _ = envs.reset(seed=0)
        started = time.perf_counter()
        states = [torch.zeros(count, *shape, device="cuda") for shape in network.state_shapes]
        for _ in range(step_count):
            scores, *states = network(torch.from_numpy(images).cuda().float(), *states)
            images = envs.step(scores.argmax(1).cpu().numpy())[0]
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def count_differing_episodes(actual, expected) -> int:
    """Nearly all episodes of an untrained network time out, so their actions are compared too."""
    pairs = zip(actual.episodes.actions, expected.episodes.actions, strict=True)
    return sum(not np.array_equal(left, right) for left, right in pairs)


def measure_network(name: str, network_class, directory: Path, count: int) -> Iterator[Row]:
    network, loop_seconds = create_network(network_class), None
    for file_format, path in write_files(network, directory).items():
        gpu_seconds, on_gpu = measure_device(path, FOUR_ROOMS, count, "cuda", 3, **OPTIONS)
        cpu_seconds, on_cpu = measure_device(path, FOUR_ROOMS, count, "cpu", 1, **OPTIONS)
        # One step fewer than the time limit, which would make the loop generate new episodes.
        loop_seconds = loop_seconds or measure_loop(network, count, int(on_gpu.episodes.steps.max()) - 1)
        case = f"{name} as {file_format}, FourRooms, {count:,} seeds, on the GPU"
        yield Row(case, gpu_seconds, cpu_seconds, "the CPU", target=20)
        yield Row(case, gpu_seconds, loop_seconds, "in-process loop on the GPU", target=0.5)
        differing_count = count_differing_episodes(on_gpu, on_cpu)
        yield Row(f"{case}: other actions than on the CPU", differing_count, count / 1000, "the limit", "episodes", 1)


def run_benchmark() -> Iterator[Row]:
    if not has_gpu():
        print("This machine has no GPU, so the GPU rows are omitted.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as name:
        torch.save(make_course_mlp().state_dict(), path := Path(name, "mlp.pt"))
        seconds, _ = measure_device(path, DOORKEY, 1000, "cuda", 5)
        yield Row("The course MLP, DoorKey-6x6, 1,000 seeds, on the GPU", seconds, 0.1, "the limit", target=1)
        yield from measure_network("LSTM of 11 MB", Lstm, Path(name), 10_000)
        yield from measure_network("Small transformer", Transformer, Path(name), 10_000)
