"""What an exact score costs beside 1,000 seeds, and a whole study against the plain loop."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from harness import DOORKEY, Row, compute_reference_lengths, export_onnx, make_course_mlp, measure_median_time
from safetensors.torch import load_file

import gridarena
from gridarena.plugins.registry import get_registry

SEEDS, ALGORITHMS, RUNS = 1000, 3, 5
OPTIONS = {"axes": "cyx", "scale": 1}
TRAINED_ON = {
    "MiniGrid-Empty-5x5-v0": "MiniGrid-Empty-5x5-v0",
    "MiniGrid-DoorKey-5x5-v0": DOORKEY,
    DOORKEY: DOORKEY,
    "MiniGrid-DoorKey-8x8-v0": "MiniGrid-DoorKey-8x8-v0",
}


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield measure_exact_score(export_onnx(make_course_mlp(), Path(directory, "model.onnx")))
    with tempfile.TemporaryDirectory() as directory:
        yield measure_study(Path(directory))


def measure_exact_score(path: Path) -> Row:
    def measure_seeds(seeds: object) -> float:
        gridarena.evaluate(path, DOORKEY, seeds, options=OPTIONS, device="cpu")
        return measure_median_time(lambda: gridarena.evaluate(path, DOORKEY, seeds, options=OPTIONS, device="cpu"), 31)

    on_seeds = measure_seeds(range(SEEDS))
    return Row("Exact score, trained MLP", measure_seeds("all"), on_seeds, f"{SEEDS:,} seeds", target=1 / 1.5)


def measure_study(directory: Path) -> Row:
    """A task's checkpoints differ by a constant on every Q-value, so the plain loop needs to run only one."""
    plain = 0.0
    for env, trained_on in TRAINED_ON.items():
        model = make_course_mlp()
        model.load_state_dict(load_file(get_registry().get_agent("dqn").weights[trained_on]))
        started = time.perf_counter()
        compute_reference_lengths(model, env, range(SEEDS))
        plain += (time.perf_counter() - started) * ALGORITHMS * RUNS
        for algorithm, run in product(range(ALGORITHMS), range(RUNS)):
            model.fc[-1].bias.data += 0.01
            (task_directory := directory / f"algorithm-{algorithm}" / env).mkdir(parents=True, exist_ok=True)
            export_onnx(model, task_directory / f"seed-{run}.onnx")
    declared = [word for pair in OPTIONS.items() for word in ("--option", "{}={}".format(*pair))]
    command = [
        Path(sys.executable).with_name("gridarena"),
        "study",
        directory,
        "--seeds",
        f"0:{SEEDS}",
        "--json",
        *declared,
    ]
    assert len(json.loads(subprocess.check_output(command))["scores"]) == ALGORITHMS * RUNS * len(TRAINED_ON)
    seconds = measure_median_time(lambda: subprocess.check_output(command), 3)
    case = f"`gridarena study`, {ALGORITHMS} x {RUNS} x {len(TRAINED_ON)} checkpoints, whole process"
    return Row(case, seconds, plain, f"plain loop, from {len(TRAINED_ON)} checkpoints", target=30)
