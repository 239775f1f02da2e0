"""A warm, sandboxed evaluation of an unseen checkpoint on 1,000 seeds, calibration included, against the plain loop."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import DOORKEY, Row, compute_reference_lengths, export_onnx, make_course_mlp
from measure import measure_evaluation

import gridarena

SEEDS = range(1000)
FILES = 11
TARGETS = {"ONNX": 60, "torch file": 40}
SAVERS = {"ONNX": export_onnx, "torch file": lambda model, path: torch.save(model.state_dict(), path)}


def run_benchmark() -> Iterator[Row]:
    for trained in (True, False):
        # Nothing could be guessed of an untrained network, so its options are given.
        settings = {} if trained else {"options": {"axes": "cyx", "scale": 1, "activation": "relu"}}
        started = time.perf_counter()
        lengths = compute_reference_lengths(make_course_mlp(trained, seed=1), DOORKEY, SEEDS)
        plain = time.perf_counter() - started
        for kind, save in SAVERS.items():
            with tempfile.TemporaryDirectory() as directory:
                paths = [Path(directory, str(seed)) for seed in range(FILES + 1)]
                for seed, path in enumerate(paths):
                    save(make_course_mlp(trained, seed), path)
                times, results = [], []
                for path in paths:
                    started = time.perf_counter()
                    results.append(gridarena.evaluate(path, DOORKEY, SEEDS, device="cpu", **settings))
                    times.append(time.perf_counter() - started)
                peak = measure_evaluation(paths[0], DOORKEY, len(SEEDS), **settings).peak_mb
            assert results[1].sandboxed and results[1].episodes.steps.tolist() == lengths
            # The first file only starts the fork server.
            case = f"Python API, {'trained' if trained else 'untrained'} MLP, {kind}"
            yield Row(
                case,
                statistics.median(times[1:]),
                plain,
                "plain loop",
                target=TARGETS[kind] if trained else 400,
                peak_mb=peak,
            )
