"""Whole sandboxed evaluations, with declared options, against batched peers: EnvPool, and the network alone."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from harness import DOORKEY, Row, make_course_mlp, run_peer
from measure import measure_evaluation
from sample_agents import Lstm, build_cnn, export_network, make_zero_inputs
from torchscript_files import script_module

MEDIUM = "MiniGrid-DoorKey-8x8-v0"
# Nearly every seed has a distinct initial state here, and an LSTM's inputs never repeat.
VARIED = "MiniGrid-FourRooms-v0"

AGAINST_ENVPOOL = [
    ("MLP, DoorKey-6x6", make_course_mlp, "greedy", DOORKEY, 4),
    ("untrained MLP, DoorKey-6x6", partial(make_course_mlp, trained=False), "greedy", DOORKEY, 4),
    ("untrained CNN, DoorKey-8x8", build_cnn, "greedy", MEDIUM, 4),
    ("sampling MLP, DoorKey-6x6", make_course_mlp, "sample", DOORKEY, 2),
    ("untrained LSTM, FourRooms", Lstm, "greedy", VARIED, 2),
]


def measure_forward_passes(path: Path, model: Lstm, steps: list[int]) -> float:
    """The batches that the evaluation needs, on one thread as it has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    inputs = dict(zip(["image", "hidden", "memory"], map(np.asarray, make_zero_inputs(model, len(steps))), strict=True))
    return time_batches(lambda size: session.run(None, {name: rows[:size] for name, rows in inputs.items()}), steps)


def time_batches(run_batch: Callable[[int], object], steps: list[int]) -> float:
    """Call `run_batch` with the number of active episodes at each step, given each episode's length."""
    sizes = [sum(length > step for length in steps) for step in range(max(steps))]
    started = time.perf_counter()
    for size in sizes:
        run_batch(size)
    return time.perf_counter() - started


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        for case, make, actions, task, target in AGAINST_ENVPOOL:
            measured = measure_evaluation(path, task, 1000, options=export_network(make, path, actions).options)
            peer = run_peer("batched_peer.py", path, task, 1000, actions)
            yield Row(
                f"{case}, 1,000 seeds", measured.seconds, peer, "EnvPool + ONNX Runtime", "s", target, measured.peak_mb
            )

        large = export_network(partial(Lstm, 768), path)
        measured = measure_evaluation(path, VARIED, 1000, options=large.options)
        bare = measure_forward_passes(path, large.plain.model, measured.steps)
        case = "LSTM of 2.8 million parameters, FourRooms"
        yield Row(f"{case}, 1,000 seeds", measured.seconds, bare, "its forward passes", "s", 0.8, measured.peak_mb)
        yield measure_scripted_lstm(case, large.plain.model, Path(directory, "model.pt"), large.options)


@torch.inference_mode()
def measure_scripted_lstm(case: str, model: Lstm, path: Path, options: dict, count: int = 1000) -> Row:
    (scripted := script_module(model)).save(path)
    measured = measure_evaluation(path, VARIED, count, options=options)
    inputs, thread_count = make_zero_inputs(model, count), torch.get_num_threads()
    torch.set_num_threads(1)
    bare = time_batches(lambda size: scripted(*(values[:size] for values in inputs)), measured.steps)
    torch.set_num_threads(thread_count)
    case = f"{case}, as TorchScript, {count:,} seeds"
    return Row(case, measured.seconds, bare, "its forward passes", "s", 1 / 3, measured.peak_mb)
