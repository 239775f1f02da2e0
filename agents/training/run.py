"""The training loop: runs a learner, validates it, saves its best checkpoint, and resumes after an interrupt."""

import csv
import json
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from threading import Event, current_thread, main_thread
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from gridarena.agents.specs import AGENT_VERSION
from gridarena.agents.training.learner import Learner
from gridarena.evaluator.envs.sources import create_task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import OptionError
from gridarena.plugins.hooks import Training
from gridarena.plugins.options import Options

VALIDATION_SEEDS = range(1 << 36, (1 << 36) + 5000)
"""Disjoint from the seeds of scoring, calibration and training."""

_QUICK_SEED_COUNT, _FULL_VALIDATION_MARGIN = 100, 0.2
_SAVE_INTERVAL_SECONDS = 30


class CurvePoint(NamedTuple):
    steps: int
    episodes: int
    seconds: float
    training_return: float | None
    """The mean of the episodes that ended since the last point, exploration included."""
    validation_return: float
    validation_episodes: int


class TrainingRun:
    def __init__(self, training: Training, learner: Learner) -> None:
        self.training, self.learner = training, learner
        self.curve: list[CurvePoint] = []
        self.backup_path: Path | None = None
        """The new path of a file that already existed at `out`."""
        self._task = create_task(training.env, training.env_kwargs)
        self._quick_suite = load_suite(self._task, VALIDATION_SEEDS[:_QUICK_SEED_COUNT])
        # Thousands of episodes are fast only where memoization saves most policy calls.
        is_memoizable = self._quick_suite.has_kernel and self._quick_suite.family.has_repeated_observations(
            self._quick_suite
        )
        self._full_suite = load_suite(self._task, VALIDATION_SEEDS) if is_memoizable else None
        self._recipe = json.dumps(
            [AGENT_VERSION, learner.agent, training.env, self._task.kwargs, training.seed, asdict(learner.settings)]
        )
        self._resumed_seconds, self._start_time = 0.0, time.perf_counter()
        self._previous_totals = (0, 0.0)
        if self.get_sibling_path("resume").exists():
            self._resume()
        elif training.out.exists():
            self._move_existing_output()

    @property
    def best(self) -> CurvePoint:
        """The point with the highest validation return. A tie goes to the latest, which has had more training."""
        return max(reversed(self.curve), key=lambda point: point.validation_return)

    @property
    def seconds(self) -> float:
        return self._resumed_seconds + time.perf_counter() - self._start_time

    @property
    def command(self) -> str:
        training = self.training
        arguments = ["gridarena", "train", self.learner.agent, "--env", training.env, "--seed", str(training.seed)]
        for name, value in self._task.kwargs.items():
            arguments += ["--env-arg", f"{name}={value}"]
        for name, value in training.settings.items():
            arguments += [f"--{name}", value] if name in ("core", "preset") else ["--set", f"{name}={value}"]
        return shlex.join(arguments)

    @property
    def _full_validation_threshold(self) -> float:
        threshold = 1 if self._quick_suite.reward_threshold is None else self._quick_suite.reward_threshold
        return threshold - _FULL_VALIDATION_MARGIN * abs(threshold)

    def get_sibling_path(self, extension: str) -> Path:
        return self.training.out.with_name(f"{self.training.out.name}.{extension}")

    def run_iterations(self) -> Iterator[CurvePoint | None]:
        """Yield after each iteration, when `save_state` is safe: the new point if it was validated, or else None."""
        learner, validations = self.learner, self.learner.settings.validations
        saved_at = self.seconds
        while (previous_progress := learner.progress) < 1:
            learner.learn()
            is_due = int(learner.progress * validations) > int(previous_progress * validations)
            point = self._validate() if is_due else None
            if self.seconds > saved_at + _SAVE_INTERVAL_SECONDS:
                self.save_state()
                saved_at = self.seconds
            yield point
        self.get_sibling_path("resume").unlink(missing_ok=True)

    def save_state(self) -> None:
        envs = self.learner.envs
        record = [envs.steps, envs.episodes, self.seconds, self.curve]
        state = self.learner.get_state()
        if self.curve:
            # After a crash the file at `out` may be newer than this record, so the matching checkpoint is stored too.
            state["kept"] = np.fromfile(self.training.out, np.uint8)
        metadata = {"recipe": self._recipe, "command": self.command, "record": json.dumps(record)}
        safetensors.numpy.save_file(state, self.get_sibling_path("partial"), metadata)
        self.get_sibling_path("partial").replace(self.get_sibling_path("resume"))

    def _resume(self) -> None:
        path, envs = self.get_sibling_path("resume"), self.learner.envs
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata, state = file.metadata() or {}, {name: file.get_tensor(name) for name in list(file.keys())}
            recipe, command, record = metadata["recipe"], metadata["command"], json.loads(metadata["record"])
        except safetensors.SafetensorError, KeyError:
            raise OptionError(f"{path} is damaged. Delete it to train from the start.") from None
        if self._add_missing_settings(json.loads(recipe)) != json.loads(self._recipe):
            raise OptionError(
                f"{path} holds another training, which was interrupted: {command}. "
                "Run that to finish it, choose another --out, or delete the file."
            )
        envs.steps, envs.episodes, self._resumed_seconds, curve = record
        self.curve, self._previous_totals = [CurvePoint(*point) for point in curve], (envs.episodes, 0.0)
        envs.reset()
        self.learner.set_state(state)
        if self.curve:
            state["kept"].tofile(self.training.out)

    def _add_missing_settings(self, recipe: list[Any]) -> list[Any]:
        """Add the settings that an earlier release lacked. Their class defaults reproduce that release's behaviour."""
        return [*recipe[:-1], asdict(type(self.learner.settings)()) | recipe[-1]]

    def _move_existing_output(self) -> None:
        out = self.training.out
        names = (out.with_stem(f"{out.stem}.{number}") for number in count(1))
        self.backup_path = out.rename(next(name for name in names if not name.exists()))
        for extension in ("csv", "png"):
            if self.get_sibling_path(extension).exists():
                self.get_sibling_path(extension).replace(f"{self.backup_path}.{extension}")

    def _validate(self) -> CurvePoint:
        """Evaluate a checkpoint as an upload would be, and move it to `out` if it is the best so far."""
        agent, envs, candidate = self.learner.agent, self.learner.envs, self.get_sibling_path("partial")
        metadata = {"agent": agent, "agent_version": AGENT_VERSION, "task": self._task.env, "command": self.command}
        self.learner.save(candidate, metadata | {"seed": str(self.training.seed), "steps": str(envs.steps)})
        entry = Entry({self.training.out.name: candidate}, agent, Options(actions="greedy"))
        try:
            # A weak agent has long episodes, so it is validated on few seeds.
            result = evaluate_entry(entry, self._quick_suite, None, device="cpu")
            if self._full_suite and result.mean_return >= self._full_validation_threshold:
                result = evaluate_entry(entry, self._full_suite, None, device="cpu")
            episodes, reward = envs.episodes - self._previous_totals[0], envs.total_reward - self._previous_totals[1]
            self._previous_totals = (envs.episodes, envs.total_reward)
            training_return = round(reward / episodes, 6) if episodes else None
            validation_return = round(result.mean_return, 6)
            point = CurvePoint(
                envs.steps,
                envs.episodes,
                round(self.seconds, 2),
                training_return,
                validation_return,
                len(result.episodes),
            )
            self.curve.append(point)
            if self.best is point:
                candidate.replace(self.training.out)
        finally:
            candidate.unlink(missing_ok=True)
        with self.get_sibling_path("csv").open("w", newline="") as file:
            csv.writer(file).writerows([CurvePoint._fields, *self.curve])
        return point


def run_training(training: Training, learner: Learner) -> None:
    """Train with a progress display. After Ctrl-C or SIGTERM, save the state and raise `KeyboardInterrupt`."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    run, title = TrainingRun(training, learner), f"{learner.agent} on {training.env}"
    if run.backup_path:
        console.print(f"The earlier {training.out} is now {run.backup_path}.")
    if learner.envs.steps:
        console.print(f"Resuming at step {learner.envs.steps:,}.")
    columns = (BarColumn(20), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    with (
        _defer_stop_signals() as stop,
        Progress(*columns, console=console, disable=not console.is_terminal) as progress,
    ):
        bar = progress.add_task("", total=1)
        for point in run.run_iterations():
            progress.update(bar, completed=learner.progress)
            if point:
                best = run.best.validation_return
                status = f"step {point.steps:,}: validation {point.validation_return:.4f}, best {best:.4f}"
                progress.update(bar, description=status)
                if not console.is_terminal:
                    console.print(f"{learner.progress:4.0%} {point.seconds:6.1f} s  {status}")
            if stop.is_set():
                run.save_state()
                break
    if run.curve:
        csv_path, png_path = run.get_sibling_path("csv"), run.get_sibling_path("png")
        _plot_curve(png_path, run.curve, run.best, f"{title}, seed {training.seed}")
        console.print(
            f"Kept {training.out}: {run.best.validation_return:.4f} on {run.best.validation_episodes:,} validation "
            f"seeds, at step {run.best.steps:,}.\nLearning curve: {csv_path} and {png_path}"
        )
    if run.get_sibling_path("resume").exists():
        console.print(f"Interrupted at step {learner.envs.steps:,}. Run the same command to go on.")
        raise KeyboardInterrupt


def _plot_curve(path: Path, curve: Sequence[CurvePoint], best: CurvePoint, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    columns = dict(zip(CurvePoint._fields, np.array(curve, float).T, strict=True))
    axes.plot(columns["steps"], columns["training_return"], color="0.65")
    axes.plot(columns["steps"], columns["validation_return"], color="C0")
    axes.plot(best.steps, best.validation_return, "C1o")
    axes.legend(["training, with exploration", "validation", f"kept: {best.validation_return:.4f}"])
    axes.set(title=title, xlabel="environment steps", ylabel="mean return")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params("x", nbins=6)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


@contextmanager
def _defer_stop_signals() -> Iterator[Event]:
    """Turn SIGINT and SIGTERM into an event, so that the training stops between iterations."""
    stop = Event()
    signals = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    previous_handlers = {number: signal.signal(number, lambda *_: stop.set()) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
