"""Describes episodes in the terms of their task's `TaskDescription`, or in generic terms where it has none."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.base import FailureSummary, RecordedEpisode
from gridarena.evaluator.envs.descriptions import format_action, get_description, list_action_names
from gridarena.evaluator.envs.outcomes import FAILURE, LAVA, LOOP, SUCCESS, TIMEOUT
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.tracing import KERNEL_STEPS, REFERENCE_STEPS, EpisodeTrace, limit_steps
from gridarena.evaluator.results.episodes import Episodes
from gridarena.plugins.hooks import TaskDescription

FAILURE_OUTCOMES = (FAILURE, LAVA, TIMEOUT, LOOP)
_MIN_REPEATED_ACTIONS, _MIN_ALTERNATING_ACTIONS, _MIN_REPEATED_MISTAKES = 4, 8, 2
_LENGTH_BOUNDS = (0, 10, 20, 50, 100, 200, 500, 1000)


class Traces(NamedTuple):
    description: TaskDescription
    traces: list[EpisodeTrace]
    warning: str | None
    """Why the description's callbacks could not be used, in which case `description` is empty."""


def trace_episodes(suite: Suite, episodes: Iterable[RecordedEpisode]) -> Traces:
    """If the task's description has callbacks, replay the first `episodes`, up to a fixed step budget."""
    episodes, description = list(episodes), get_description(suite)
    try:
        _validate_description(description)
        if not description.has_callbacks:
            return Traces(description, [EpisodeTrace(description, episode) for episode in episodes], None)
        budget = KERNEL_STEPS if suite.family.traces_on_kernel(suite) else REFERENCE_STEPS
        traces = [EpisodeTrace(description, episode) for episode in limit_steps(budget, episodes)]
        suite.family.trace_episodes(suite, traces)
        return Traces(description, traces, None)
    except (Exception, SystemExit) as error:  # A plugin's callbacks and its environment may raise any type.
        cause = f"{type(error).__name__}: {str(error).rstrip('.'):.200}"
        warning = f"The task's own description failed, which affects no score. {cause}."
    return Traces(TaskDescription(), [EpisodeTrace(TaskDescription(), episode) for episode in episodes], warning)


def _validate_description(description: TaskDescription) -> None:
    for field in (description.stages, description.mistakes):
        if not isinstance(field, Mapping) or not all(isinstance(phrase, str) for phrase in field):
            raise TypeError(f"stages and mistakes must be dicts from a phrase to a predicate, got {field!r:.80}")
    if not isinstance(description.termination, str | None):
        raise TypeError(f"termination must be a string, got {description.termination!r:.80}")


def summarize_failures(suite: Suite, traced: Traces, threshold: float | None) -> list[FailureSummary]:
    names = list_action_names(suite)
    return [_summarize_failure(traced.description, trace, names, threshold) for trace in traced.traces]


def find_success_threshold(episodes: Episodes) -> float | None:
    """Return the lowest return of a success, if the return decides it. A task's `is_success` may overrule it."""
    suite = episodes.get_recorded_suite()
    threshold = suite.family.get_success_threshold(suite)
    is_decisive = threshold is not None and np.array_equal(episodes.returns >= threshold, episodes.outcomes == SUCCESS)
    return threshold if is_decisive else None


def format_threshold(threshold: float) -> str:
    return f"An episode succeeds with a return of at least {threshold:.10g}."


def describe_length(episode: RecordedEpisode) -> str:
    """The ending of a failure about which nothing more specific is known."""
    if not _is_terminated(episode):
        return "kept varying its actions"
    index = bisect_left(_LENGTH_BOUNDS, episode.steps)
    if index == len(_LENGTH_BOUNDS):
        return f"lasted over {_LENGTH_BOUNDS[-1]:,} steps"
    return f"lasted {_LENGTH_BOUNDS[index - 1] + 1} to {_LENGTH_BOUNDS[index]:,} steps"


def _is_terminated(failure: RecordedEpisode) -> bool:
    return failure.outcome in (FAILURE, LAVA)


def _summarize_failure(
    description: TaskDescription, trace: EpisodeTrace, action_names: list[str], threshold: float | None
) -> FailureSummary:
    episode, stages = trace.episode, list(description.stages)
    ending = trace.ending or (description.termination if _is_terminated(episode) else None)
    behaviour = _describe_behaviour(trace, action_names)
    missed_index = next((index for index, stage in enumerate(stages) if stage not in trace.stages), None)
    shortfall = None if threshold is None else f"with a return below {threshold:.10g}"
    # A single stage only says whether the goal was reached, so the ending separates the failures better.
    if ending and (not stages or (len(stages) == 1 and missed_index == 0)):
        return FailureSummary(ending, behaviour)
    if not stages:
        terminated = f"ended {shortfall or "without reaching the task's goal"}"
        return FailureSummary(terminated if _is_terminated(episode) else "ran out of time", behaviour)
    if missed_index is None:
        stage = f"{stages[-1]}, but {shortfall or 'did not win'}"
    else:
        stage = f"{f'{stages[missed_index - 1]}, but ' if missed_index else ''}never {stages[missed_index]}"
    if len(episode.actions) < episode.steps:
        stage = f"in its first {len(episode.actions):,} steps, {stage}"
    return FailureSummary(stage, behaviour if ending in (None, "", *stages) else ending)


def _describe_behaviour(trace: EpisodeTrace, action_names: list[str]) -> str | None:
    """Return what the agent kept doing in the second half of the episode."""
    for mistake, count in trace.mistakes.most_common(1):
        if count >= _MIN_REPEATED_MISTAKES:
            return f"kept {mistake}"
    actions = trace.episode.actions[len(trace.episode.actions) // 2 :]
    if len(actions) >= _MIN_REPEATED_ACTIONS and (actions == actions[0]).all():
        is_continuous = actions.dtype.kind == "f"
        return f"kept choosing {'the same action' if is_continuous else format_action(action_names, actions[0])}"
    if actions.ndim == 1 and len(actions) >= _MIN_ALTERNATING_ACTIONS and (actions[2:] == actions[:-2]).all():
        first, second = (format_action(action_names, action) for action in sorted(actions[:2]))
        return f"kept alternating between {first} and {second}"
    return None
