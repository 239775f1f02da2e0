"""Infrequent operations: suite generation and replay."""

from collections.abc import Iterator
from functools import partial

import gymnasium
from harness import DOORKEY, Row, measure_median_time
from memory import measure_script_peak_mb

from gridarena.evaluator.envs.minigrid.replay import replay_episode
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite

LARGE = "MiniGrid-DoorKey-16x16-v0"
ACTIONS = bytes([1, 2, 2]) * 800
IMPORTS = (
    "from gridarena.evaluator.envs.minigrid.replay import replay_episode; "
    "from gridarena.evaluator.suites import Task, build_suite"
)


def reset_all_seeds(env: gymnasium.Env) -> None:
    for seed in range(10_000):
        env.reset(seed=seed)


def replay_on_reference(env: gymnasium.Env) -> list:
    env.reset(seed=0)
    return [(env.step(action), env.unwrapped.grid.encode()) for action in ACTIONS]


def run_benchmark() -> Iterator[Row]:
    for name in (DOORKEY, LARGE):
        measured = measure_median_time(partial(build_suite, Task(name), range(10_000)), 3)
        plain = measure_median_time(partial(reset_all_seeds, gymnasium.make(name)), 3)
        peak = measure_script_peak_mb(IMPORTS, f"build_suite(Task({name!r}), range(10_000))")
        yield Row(f"Generating 10,000 starts, {name[9:-3]}", measured, plain, "Minigrid's reset", peak_mb=peak)

    measured = measure_median_time(partial(replay_episode, build_suite(Task(LARGE), [0]), 0, ACTIONS))
    plain = measure_median_time(partial(replay_on_reference, gymnasium.make(LARGE)))
    peak = measure_script_peak_mb(IMPORTS, f"replay_episode(build_suite(Task({LARGE!r}), [0]), 0, {ACTIONS!r})")
    yield Row("Replaying 2,400 steps, DoorKey-16x16", measured, plain, "stock Minigrid", target=1, peak_mb=peak)
