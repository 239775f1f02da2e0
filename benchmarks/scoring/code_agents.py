"""A batched `.py` agent, and a long run of an unbatched one on one core and on two."""

import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import DOORKEY, Row, compute_reference_lengths, make_course_mlp, measure_median_time
from measure import measure_evaluation
from networks import write_zip
from sample_agents import save_network_agent

import gridarena

BATCHED = """
import gridarena, torch

class Agent(gridarena.Policy):
    def __init__(self):
        self.network = torch.load("network.pt", weights_only=False)

    @torch.inference_mode()
    def act(self, batch):
        return self.network(torch.tensor(batch.image).permute(0, 3, 2, 1).float()).argmax(1)
"""


def measure_batched_agent(directory: Path, count: int = 1000) -> Row:
    model, saved = make_course_mlp().fc, io.BytesIO()
    torch.save(model, saved)
    measured = measure_evaluation(
        write_zip(directory / "batched.zip", {"agent.py": BATCHED, "network.pt": saved.getvalue()}), DOORKEY, count
    )
    assert measured.steps == compute_reference_lengths(make_course_mlp(), DOORKEY, range(count))
    plain = measure_median_time(lambda: compute_reference_lengths(make_course_mlp(), DOORKEY, range(count)), 3)
    return Row(
        f"batched .py MLP, DoorKey-6x6, {count:,} seeds",
        measured.seconds,
        plain,
        "plain loop",
        "s",
        8,
        measured.peak_mb,
    )


def measure_sharding(directory: Path, count: int = 40_000) -> Row:
    """Each run is pinned to its cores, since even an unsharded run's sandbox would use an idle second core."""
    path, cores = (
        save_network_agent(make_course_mlp().fc, directory / "simple.zip").path,
        sorted(os.sched_getaffinity(0)),
    )
    gridarena.evaluate("random", DOORKEY, range(count))
    two, one = (measure_evaluation(path, DOORKEY, count, cores=cores[:number]) for number in (2, 1))
    assert two.digest == one.digest
    case = f".py agent with the MLP, DoorKey-6x6, {count:,} seeds, two cores"
    return Row(case, two.seconds, one.seconds, "one core", "s", 1.7, two.peak_mb)


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        yield measure_batched_agent(Path(directory))
        yield measure_sharding(Path(directory))
