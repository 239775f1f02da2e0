"""Networks with custom preprocessing, exported in one call, against their authors' loops on 1,000 seeds."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import DOORKEY, Row
from measure import measure_evaluation
from student_networks import STUDENTS, run_author_loop

import gridarena

SEEDS, PLAIN_SEEDS = 1000, range(12)


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for make in STUDENTS:
            student = make()
            measured = measure_evaluation(
                gridarena.export(student.model, Path(directory, "agent.onnx"), **student.arguments), DOORKEY, SEEDS
            )
            started = time.perf_counter()
            steps = list(map(len, run_author_loop(student, DOORKEY, PLAIN_SEEDS)))
            plain = (time.perf_counter() - started) * sum(measured.steps) / sum(steps)
            assert steps == measured.steps[: len(steps)]
            case, peer = make.__name__.replace("_", " "), f"plain loop, from {len(steps)} seeds"
            yield Row(case, measured.seconds, plain, peer, target=20, peak_mb=measured.peak_mb)
