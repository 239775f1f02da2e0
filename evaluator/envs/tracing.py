"""Replays recorded episodes through the callbacks of a `TaskDescription`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from gridarena.evaluator.envs.base import RecordedEpisode
from gridarena.evaluator.envs.outcomes import LOOP
from gridarena.evaluator.envs.task import Task
from gridarena.plugins.hooks import Step, TaskDescription

KERNEL_STEPS, REFERENCE_STEPS = 500_000, 30_000
"""The budget of replayed steps for one diagnosis."""
_STEPS_PER_RESET = 100
_CYCLE_DISCOUNT = 4
"""Replay stops when it detects a cycle, which is usually within the first few steps."""


def limit_steps(budget: int, episodes: Iterable[RecordedEpisode]) -> list[RecordedEpisode]:
    """Return the first episodes that fit in `budget`, and at least one."""
    selected: list[RecordedEpisode] = []
    for episode in episodes:
        budget -= _STEPS_PER_RESET + len(episode.actions) // (_CYCLE_DISCOUNT if episode.outcome == LOOP else 1)
        if selected and budget < 0:
            break
        selected.append(episode)
    return selected


class EpisodeTrace:
    """The results of a description's callbacks on one episode.

    Attributes:
        stages: The stages that it reached.
        mistakes: How often each mistake occurred in the second half of its recorded steps.
        ending: The result of `describe_ending`, unless the recording stops before the last step.
    """

    def __init__(self, description: TaskDescription, episode: RecordedEpisode) -> None:
        self.episode, self._description = episode, description
        self.needs_every_step = bool(description.stages or description.mistakes)
        self.stages: set[str] = set()
        self.mistakes = Counter[str]()
        self.ending: str | None = None

    def add_step(self, step_count: int, step: Step) -> None:
        """`step_count` includes this step. Under a wrapper that repeats actions, several steps have the same count."""
        for name, is_reached in self._description.stages.items():
            if name not in self.stages and is_reached(step):
                self.stages.add(name)
        if 2 * step_count > len(self.episode.actions):
            for name, is_mistake in self._description.mistakes.items():
                if is_mistake(step):
                    self.mistakes[name] += 1

    def end_episode(self, step: Step) -> None:
        if describe_ending := self._description.describe_ending:
            ending = describe_ending(step)
            if not isinstance(ending, str | None):
                raise TypeError(f"describe_ending must return a string or None, got {ending!r:.80}")
            self.ending = ending


def trace_reference_episode(task: Task, seed: int, trace: EpisodeTrace, actions: Iterable[Any]) -> None:
    """Replay an episode on a new reference environment. Raises `ValueError` if it ends at another step."""
    from gridarena.evaluator.envs.factory import make_env, reset_env

    last_step: Step | None = None

    def step_and_trace(action: Any) -> Any:
        nonlocal last_step
        observation, reward, terminated, _, info = result = step_unwrapped(action)
        last_step = Step(env.unwrapped, action, observation, reward, bool(terminated), info)
        trace.add_step(step_count, last_step)
        return result

    with make_env(task) as env:
        reset_env(env, seed)
        # A description is written for the environment itself, whichever wrappers a challenge adds to it.
        step_unwrapped, env.unwrapped.step = env.unwrapped.step, step_and_trace
        for step_count, action in enumerate(actions, 1):
            if (has_ended := any(env.step(action)[2:4])) != (step_count == trace.episode.steps):
                raise ValueError(f"the replay of seed {seed} differs from its recording at step {step_count}")
            if has_ended and last_step:
                trace.end_episode(last_step)
