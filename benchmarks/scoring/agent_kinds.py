"""Each kind of agent on a small task, a large one and two without a kernel, and then from 50 to 100,000 seeds."""

import contextlib
import os
import runpy
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import gymnasium
from harness import DOORKEY, Row
from installing import ROOT, SitePackages
from measure import measure_evaluation
from sample_agents import SampleAgent, build_sample_agents

LARGE, BABYAI, PLUGINS = "MiniGrid-DoorKey-16x16-v0", "BabyAI-GoToLocal-v0", "Chase-v0"
_PLAIN_SECONDS = 2


def measure_plain_loop(agent, task: str, steps: list[int]) -> tuple[float, str]:
    """A loop that would take long is stopped, and its time scaled by the steps that are left."""
    env, step_count, started = gymnasium.make(task), 0, time.perf_counter()
    with contextlib.redirect_stdout(None):
        for seed in range(len(steps)):
            if time.perf_counter() - started > _PLAIN_SECONDS:
                return (time.perf_counter() - started) * sum(steps) / step_count, f"plain loop, from {seed} seeds"
            observation, ended = env.reset(seed=seed)[0], False
            getattr(agent, "reset", int)()
            while not ended:
                observation, _, terminated, truncated, _ = env.step(agent.act(observation))
                ended = terminated or truncated
            step_count += env.unwrapped.step_count
    return time.perf_counter() - started, "plain loop"


def measure_agent(kind: str, sample: SampleAgent, task: str, count: int) -> Row:
    measured = measure_evaluation(sample.path, task, count, options=sample.options)
    target = 0.5 if kind.startswith(".py") or "TorchScript" in kind else 1
    case = f"{kind}, {task.removeprefix('MiniGrid-').removesuffix('-v0')}, {count:,} seeds"
    return Row(
        case,
        measured.seconds,
        *measure_plain_loop(sample.plain, task, measured.steps),
        target=target,
        peak_mb=measured.peak_mb,
    )


@contextlib.contextmanager
def install_example_task(directory: Path) -> Iterator[None]:
    """Installed as a plugin for the processes that are measured, and registered here for the plain loop."""
    site = SitePackages(directory)
    site.pip_install(shutil.copytree(ROOT / "examples" / "chase", directory / "chase"))
    gymnasium.register(PLUGINS, runpy.run_path(ROOT / "examples/chase/gridarena_chase/env.py")["Chase"])
    with mock.patch.dict(os.environ, site.environment):
        yield


def run_benchmark() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, install_example_task(Path(directory)):
        samples = build_sample_agents(Path(directory))
        for task, count in ((DOORKEY, 200), (LARGE, 20), (BABYAI, 300), (PLUGINS, 500)):
            for kind, sample in samples.items():
                yield measure_agent(kind, sample, task, count)
        for kind in ("MLP", "sampling MLP"):
            scaled = [measure_agent(kind, samples[kind], DOORKEY, count) for count in (50, 1000, 10_000, 100_000)]
            yield from scaled
            largest, tenth = scaled[-1], scaled[-2]
            yield Row(
                f"{kind}, 100,000 seeds", largest.value, 10 * tenth.value, "10 x 10,000 seeds", "s", 1, largest.peak_mb
            )
