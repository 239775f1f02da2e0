"""Bundled agents against their authors' own loops, and a long run of one on one core and on two."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Row, measure_median_time
from measure import measure_evaluation
from notebook_agents import CELLS, run_cell

import gridarena

SEED_COUNTS = {
    "lambda": 200,
    "tile coding": 200,
    "planner with state": 200,
    "DQN with its optimizer and log": 400,
    "CleanRL's SAC": 200,
    "lambda around predict": 400,
}


def export_cell(style: str, path: Path) -> dict:
    names = run_cell(CELLS[style].source, CELLS[style].env)
    names["ENV_KWARGS"] = {}
    gridarena.export(names["agent"], path, env=CELLS[style].env)
    return names


def run_authors_loop(names: dict, count: int) -> list[int]:
    """One environment serves all episodes, as in most authors' loops."""
    env, act, reset, lengths = names["make_task"](), names.get("act", names["agent"]), names.get("reset", list), []
    for seed in range(count):
        (observation, _), length, is_over = env.reset(seed=seed), 0, False
        reset()
        while not is_over:
            observation, _, terminated, truncated, _ = env.step(act(observation))
            length, is_over = length + 1, terminated or truncated
        lengths.append(length)
    return lengths


def measure_style(style: str, path: Path, count: int) -> Row:
    """Under 500 seeds a run has one shard. Its time includes loading the bundle and replaying its trace."""
    names, env = export_cell(style, path), CELLS[style].env
    measured = measure_evaluation(path, env, count)
    assert measured.steps == run_authors_loop(names, count)
    plain = measure_median_time(lambda: run_authors_loop(names, count), 3)
    return Row(
        f"bundle: {style}, {env}, {count:,} seeds", measured.seconds, plain, "plain loop", "s", 0.8, measured.peak_mb
    )


def measure_sharding(path: Path, count: int = 8000) -> Row:
    """Each run is pinned to its cores, since even an unsharded run's sandbox would use an idle second core."""
    style, cores = "planner with state", sorted(os.sched_getaffinity(0))
    export_cell(style, path)
    two, one = (measure_evaluation(path, CELLS[style].env, count, cores=cores[:number]) for number in (2, 1))
    assert two.digest == one.digest
    case = f"bundle: {style}, {CELLS[style].env}, {count:,} seeds, two cores"
    return Row(case, two.seconds, one.seconds, "one core", "s", 1.7, two.peak_mb)


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "agent.bundle"
        yield from (measure_style(style, path, count) for style, count in SEED_COUNTS.items())
        yield measure_sharding(path)
