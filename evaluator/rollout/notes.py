"""The notes in a result: what was run, what had no effect, and which option would score far higher."""

from itertools import count

import numpy as np

from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.envs.task import DEFAULT_MAX_EPISODE_STEPS, Task
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.rollout.calibration import FORWARD_PASS_WARNING, SCREENING_SEEDS
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import Policy
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.options import Options, format_options

_MAX_LISTED_ENTRIES = 12
_MIN_RELATIVE_GAIN = 0.2
"""As a fraction of the largest absolute return, or of 1 if that is more."""
_MAX_TRIAL_STEPS = 50_000


class _StepLimitError(Exception):
    """On a task with a high step limit, sampled episodes may run almost for ever."""


def check_unused_entries(policy: Policy) -> None:
    """Readers only report unused entries, so that a stored submission can be scored again without this check."""
    if policy.unused_entries:
        raise CheckpointError(
            f"This agent is not scored, because it has entries that would not be used and could change its actions: "
            f"{_format_entries(policy)}. If acting needs them, as it needs observation statistics, use them in the "
            "model's forward or act(observation), and pass the model to gridarena.submit(model) or "
            "gridarena.evaluate(model), with state= for an initial recurrent state. Otherwise leave them out: save "
            "only model.state_dict() or the Q-table's array, or pass model.forward in place of a module."
        )


def _format_entries(policy: Policy) -> str:
    names = policy.unused_entries
    return ", ".join(names[:_MAX_LISTED_ENTRIES]) + " and more" * (len(names) > _MAX_LISTED_ENTRIES)


def get_policy_notes(policy: Policy, declared: Options, forward_pass: str | None) -> list[str]:
    """Return the notes on how the policy was loaded."""
    notes = []
    if forward_pass:
        notes.append(f"The file holds weights and no code, so it was run as: {forward_pass}. {FORWARD_PASS_WARNING}")
    if policy.unused_entries:  # Only a stored submission that predates `check_unused_entries` gets here.
        notes.append(
            f"As when this submission was first scored, these entries were not used: {_format_entries(policy)}. "
            "If acting needs them, this is not the agent's score: pass the model to gridarena.submit(model)."
        )
    if policy.action_method:
        notes.append(
            f"The actions came from the module's own {policy.action_method}. Pass model.forward to run that instead."
        )
    if ignored := {name: value for name, value in declared.to_dict().items() if name in policy.ignores}:
        notes.append(f"This kind of agent has no use for {format_options(ignored)}, so that had no effect.")
    return notes


def get_randomness_notes(collector: RolloutCollector, options: Options) -> list[str]:
    if options.actions != "greedy" or not collector.has_drawn_random_numbers:
        return []
    return [
        "The agent's own code drew random numbers, which were seeded for each episode. If they change its actions, "
        "this is not its greedy score: switch off its exploration or sampling for that."
    ]


def get_sampling_notes(collector: RolloutCollector, task: Task, options: Options, episodes: Episodes) -> list[str]:
    """Try sampled actions, since a policy that was trained to sample often gets stuck when it is run greedily."""
    success_rate = (episodes.outcomes == SUCCESS).mean()
    if options.actions != "greedy" or collector.policy.scores == "values" or success_rate > 0.8:
        return []
    suite, step_counter = load_suite(task, SCREENING_SEEDS), count()
    if suite.spaces.has_array_actions:
        return []

    def count_step(finished_count: int) -> None:
        if next(step_counter) > _MAX_TRIAL_STEPS:
            raise _StepLimitError

    try:
        sampled = collector.collect(suite, Options(actions="sample").with_defaults(options), progress=count_step)
    except AgentError, _StepLimitError:
        return []  # The score is already known, and a note must not lose it.
    if sampled.returns.mean() < episodes.returns.mean() + _MIN_RELATIVE_GAIN * max(1, np.abs(episodes.returns).max()):
        return []
    return [
        f"With sampled actions this agent scored about {sampled.returns.mean():.2f} on {len(suite.seeds)} other seeds. "
        "If that is how it was trained, give the option actions=sample."
    ]


def get_time_limit_notes(task: Task, episodes: Episodes) -> list[str]:
    if episodes.steps.max() != DEFAULT_MAX_EPISODE_STEPS:
        return []
    from gridarena.evaluator.envs.factory import has_default_time_limit  # Imports Gymnasium.

    if not has_default_time_limit(task):
        return []
    return [
        f"The task has no time limit, so episodes were truncated at {DEFAULT_MAX_EPISODE_STEPS:,} steps. Give the "
        "task argument max_episode_steps for another."
    ]
