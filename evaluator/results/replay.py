"""One recorded episode, with the agent's action scores, its loop, and the solver's episode for comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.base import Observations, RecordedEpisode, Solution, replay_actions
from gridarena.evaluator.envs.descriptions import format_action, list_action_names
from gridarena.evaluator.envs.outcomes import LOOP, TIMEOUT
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.results.episodes import ActionScores, Episodes, sort_worst_first
from gridarena.evaluator.results.stages import (
    FAILURE_OUTCOMES,
    find_success_threshold,
    format_threshold,
    summarize_failures,
    trace_episodes,
)
from gridarena.plugins.errors import OptionError
from gridarena.plugins.hooks import Episode
from gridarena.plugins.spaces import Discrete

_MIN_PERIODS, _MIN_LOOP_STEPS = 3, 24
"""The evidence for a loop that cycle detection did not report. A random agent also repeats briefly."""
_MAX_OBSERVATION_BYTES = 32 << 20


class Loop(NamedTuple):
    first_step: int
    """From this step on, counted from 1, the same steps repeat until the episode ends."""
    length: int

    @property
    def last_step(self) -> int:
        """The last step of the first period."""
        return self.first_step + self.length - 1


@dataclass(frozen=True, repr=False, eq=False)
class Replay:
    """Steps are counted from 1, so step `n` is `actions[n - 1]`, chosen by `scores[n - 1]`."""

    suite: Suite
    episodes: Episodes
    recorded: RecordedEpisode

    @property
    def episode(self) -> Episode:
        return self.episodes[self.recorded.seed_index]

    @property
    def name(self) -> str:
        return f"{self.episodes.numbered_by} {self.episode.seed}"

    @property
    def actions(self) -> np.ndarray:
        return self.recorded.actions

    @cached_property
    def action_names(self) -> list[str]:
        """A name for each action of a Discrete space. Empty for any other action space."""
        return self._names if isinstance(self.suite.spaces.action, Discrete) else []

    def format_action(self, step: int) -> str:
        """Return the name of the action of `step`, or the names and values of its components."""
        return format_action(self._names, self.actions[step - 1])

    @cached_property
    def description(self) -> str | None:
        """How far the episode got and how it ended, such as "crashed". None if the task has no terms for that."""
        traced = trace_episodes(self.suite, [self.recorded])
        if self.recorded.outcome not in FAILURE_OUTCOMES:
            return traced.traces[0].ending
        if not (traced.description.has_callbacks or traced.description.termination):
            return None
        (summary,) = summarize_failures(self.suite, traced, self._success_threshold)
        return "; it ".join(filter(None, summary))

    @property
    def score_kind(self) -> str | None:
        """ "values", "logits" or "probabilities". None where no episode of the run has scores."""
        return self._all_scores.kind if self._all_scores else None

    @cached_property
    def scores(self) -> np.ndarray | None:
        """A row for each step and a column for each action, or None if the episode has no recorded scores."""
        if not self._all_scores or (rows := self._all_scores.get_episode_scores(self.recorded.seed_index)) is None:
            return None
        if self.recorded.outcome != LOOP or not self.loop or len(rows) < self.loop.last_step:
            return rows[: len(self.actions)]
        # Cycle detection ended the policy calls after the first period.
        steps, start = np.arange(len(self.actions)), self.loop.first_step - 1
        return rows[np.where(steps < start, steps, start + (steps - start) % self.loop.length)]

    @cached_property
    def loop(self) -> Loop | None:
        outcome, suite = self.recorded.outcome, self.suite
        is_detected = outcome == LOOP
        if outcome not in (LOOP, TIMEOUT) or not isinstance(suite.spaces.action, Discrete):
            return None
        # Testing the actions first avoids a replay for most episodes.
        if suite.family.has_repeated_observations(suite) and _find_periodic_suffix(self.actions.tolist(), is_detected):
            return _find_periodic_suffix(self._list_observed_steps(), is_detected)
        return None

    @property
    def solver_actions(self) -> np.ndarray | None:
        """A shortest win, which is the agent's own episode up to its first wrong step. None where none is known."""
        return np.frombuffer(self._solution.actions, self.suite.spaces.recorded_dtype) if self._solution else None

    @property
    def first_wrong_step(self) -> int | None:
        """The first step that leaves every shortest win."""
        return self._solution.first_wrong_step if self._solution else None

    @property
    def remarks(self) -> list[str]:
        remarks = [f"It {self.description}."] if self.description else []
        if self.recorded.outcome in FAILURE_OUTCOMES and self._success_threshold is not None:
            remarks.append(format_threshold(self._success_threshold))
        if (solver_actions := self.solver_actions) is not None:
            if wrong := self.first_wrong_step:
                taken, better = (self.action_names[actions[wrong - 1]] for actions in (self.actions, solver_actions))
                remarks.append(
                    f"Step {wrong} is the first to leave every shortest win: it chose {taken} where the solver "
                    f"chooses {better}. The solver wins in {_format_step_count(len(solver_actions))}."
                )
            else:
                remarks.append("No win is shorter than this one.")
        if self.loop:
            repeated = "that step" if self.loop.length == 1 else f"the same {self.loop.length} steps"
            remarks.append(f"Its loop begins at step {self.loop.first_step}: it repeats {repeated} to the end.")
        return remarks

    def __repr__(self) -> str:
        _, steps, outcome, total_reward = self.episode
        ending = f"{self.name.capitalize()}: {outcome}, {_format_step_count(steps)}, return {total_reward:.4f}."
        return " ".join([ending, *self.remarks])

    @property
    def _all_scores(self) -> ActionScores | None:
        return self.episodes.read_scores() if self.episodes.read_scores else None

    @cached_property
    def _names(self) -> list[str]:
        return list_action_names(self.suite)

    @cached_property
    def _success_threshold(self) -> float | None:
        return find_success_threshold(self.episodes)

    @cached_property
    def _solution(self) -> Solution | None:
        return self.suite.family.solve_episode(self.suite, self.recorded)

    def _list_observed_steps(self) -> list[tuple[bytes, int]]:
        """Return each step's fullest observation and its action, or [] if they would exceed the memory limit."""
        view = "full" if self.suite.spaces.full_observation else None
        env = self.suite.make_env(np.array([self.recorded.seed_index]), view=view)

        def serialize(observation: Observations) -> bytes:
            return b"".join(part.tobytes() for part in observation)

        observations = [serialize(env.reset())]
        if len(self.actions) * len(observations[0]) > _MAX_OBSERVATION_BYTES:
            return []
        observations += (serialize(observation) for _, _, observation in replay_actions(env, [self.actions[:-1]]))
        return list(zip(observations, self.actions.tolist(), strict=False))


def create_replay(episodes: Episodes, seed: int | None = None) -> Replay:
    """Return the replay of `seed`, by default the worst recorded episode. Raises `OptionError` if it has none."""
    suite = episodes.get_recorded_suite()
    indices = np.arange(len(episodes)) if seed is None else np.flatnonzero(episodes.seeds == seed)
    if not len(indices):
        raise OptionError(f"Seed {seed!r} is not among those that were evaluated.")
    for index in indices[sort_worst_first(episodes.returns[indices], episodes.steps[indices])]:
        if recorded := episodes.get_recording(int(index)):
            return Replay(suite, episodes, recorded)
    raise OptionError(f"Seed {seed} was not recorded, since only the first seeds are. Evaluate it alone to watch it.")


def _find_periodic_suffix(items: Sequence[object], is_detected: bool) -> Loop | None:
    """Return the loop that covers the longest suffix. With `is_detected`, it need not complete a second period."""
    reversed_items, borders, longest_border, loop = items[::-1], [0], 0, None
    for size, item in enumerate(reversed_items[1:], 2):
        # The Knuth-Morris-Pratt failure function gives the shortest period of each prefix.
        repeated = borders[-1]
        while repeated and item != reversed_items[repeated]:
            repeated = borders[repeated - 1]
        repeated += item == reversed_items[repeated]
        borders.append(repeated)
        is_long = size >= max(_MIN_PERIODS * (size - repeated), min(_MIN_LOOP_STEPS, len(items)))
        if repeated > longest_border and (is_detected or is_long):
            longest_border, loop = repeated, Loop(len(items) - size + 1, size - repeated)
    return loop


def _format_step_count(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"
