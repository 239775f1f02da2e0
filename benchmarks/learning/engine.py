"""Raw steps a second with random actions, observations included, against the other Minigrid engines."""

from collections.abc import Iterator

import numpy as np
from engine_peers import CORES, measure_rate
from harness import Row, run_peer
from measure import measure_evaluation
from memory import measure_script_peak_mb

import gridarena

PEERS = [("xland", "XLand-MiniGrid", 4), ("envpool", "EnvPool", 30)]


def measure_step_rate(task: str, count: int) -> float:
    """Through the public vector environment, resets included."""
    envs = gridarena.make_vec(f"{task}-v0", count, threads=CORES, copy=False)
    envs.reset()
    actions = np.random.default_rng(0).integers(7, size=(64, count))
    return measure_rate(lambda: [envs.step(row) and None for row in actions], actions.size)


def run_benchmark() -> Iterator[Row]:
    for task in ("MiniGrid-DoorKey-6x6", "MiniGrid-DoorKey-16x16"):
        measured, count = max((measure_step_rate(task, count), count) for count in (4096, 16384, 65536))
        peak = measure_script_peak_mb(
            f"import gridarena; envs = gridarena.make_vec('{task}-v0', {count}, threads={CORES}, copy=False)",
            "envs.reset(); [envs.step(envs.action_space.sample()) for _ in range(64)]",
        )
        for peer, name, target in PEERS:
            yield Row(
                f"Raw steps, {task.removeprefix('MiniGrid-')}",
                measured,
                run_peer("engine_peers.py", peer, task),
                name,
                "steps/s",
                target,
                peak,
            )
    peak = measure_evaluation("random", "MiniGrid-DoorKey-16x16-v0", 100_000).peak_mb
    yield Row("Peak memory, 100,000 seeds of DoorKey-16x16, random play", peak, 1000, "the limit", "MB", 1, peak)
