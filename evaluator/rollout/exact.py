"""Scores a policy over all of a task's initial states: exactly where the policy allows it, or by stratified sampling.

All initial states form a suite with a probability for each episode, so the collector, the solver and the cache serve
exact scores unchanged.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.base import KernelEnv, Observations
from gridarena.evaluator.envs.outcomes import OUTCOMES, RUNNING, TIMEOUT
from gridarena.evaluator.envs.suite import Suite, make_stratified_suite
from gridarena.evaluator.kernels.row_table import RowTable
from gridarena.evaluator.results.episodes import Episodes, Expectation
from gridarena.evaluator.results.statistics import DIGITS
from gridarena.evaluator.rollout.collector import ProgressCallback, RolloutCollector
from gridarena.evaluator.rollout.kernels import propagate_step
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.scenes import get_required_view

MAX_STATES = 1_000_000
_MAX_STATE_BYTES = 128 << 20
_BATCH_SIZE = 4096
_NEGLIGIBLE_MASS = 1e-30
"""Less remaining probability than this cannot change a digit of any metric."""

ActionProbabilities = Callable[[Observations, np.ndarray | None], np.ndarray]
"""Takes the observations, and the last rewards if the policy reads them."""


class TooManyStatesError(Exception):
    """The policy can reach more states than fit in memory."""


class SuiteRollout(NamedTuple):
    episodes: Episodes
    exact: Expectation | None
    notes: list[str]


class _Edges(NamedTuple):
    """The transitions of the policy's Markov chain, as columns."""

    sources: np.ndarray
    targets: np.ndarray
    """A state's index, or the negated outcome if the episode ends."""
    probabilities: np.ndarray
    rewards: np.ndarray


def run_suite(
    collector: RolloutCollector,
    suite: Suite,
    options: Options,
    *,
    record_actions: bool | int,
    progress: ProgressCallback | None,
) -> SuiteRollout:
    """Run a suite of seeds as it is, and a suite of all initial states by the best method for the policy."""
    policy, collect = collector.policy, partial(collector.collect, options=options, record_actions=record_actions)
    if suite.initial_states is None or suite.probabilities is None:
        return SuiteRollout(collect(suite, progress=progress), None, [])
    if collector.is_deterministic(suite, options):
        episodes = collect(suite, progress=progress)
        return SuiteRollout(episodes, Expectation.from_episodes(episodes), [])
    report = progress or (lambda finished_count: None)
    if not policy.deterministic:
        reason = "it is code, or has randomness of its own"
    elif not policy.memoryless:
        reason = "it has a memory, and its actions are sampled or the task's steps are random"
    else:
        env = suite.make_env(np.arange(len(suite.seeds)), collector.vocabulary, get_required_view(options))
        assert isinstance(env, KernelEnv)  # Only such tasks have enumerable initial states.
        get_probabilities = partial(collector.get_action_probabilities, suite, options)
        try:
            exact = propagate(
                env, suite.probabilities, get_probabilities, partial(report, 0), reads_reward=policy.reads_reward
            )
            # The metrics need no episodes. These are examples for replays.
            return SuiteRollout(collect(suite, progress=progress), exact, [])
        except TooManyStatesError:
            reason = "it can reach too many states"
    sample = make_stratified_suite(suite)
    episodes = collect(sample, progress=lambda count: report(count * len(suite.seeds) // len(sample.seeds)))
    note = f"This agent's score cannot be exact, because {reason}. It is estimated from {len(episodes):,} episodes."
    return SuiteRollout(episodes, None, [note])


def propagate(
    env: KernelEnv,
    initial_probabilities: np.ndarray,
    policy: ActionProbabilities,
    heartbeat: Callable[[], None],
    *,
    reads_reward: bool = False,
) -> Expectation:
    """Propagate a memoryless policy's state distribution up to the time limit. Raises `TooManyStatesError`.

    With `reads_reward`, the last reward is part of the state, as the last word of its key.
    """
    initial_keys = _append_rewards(env.initial_keys, np.zeros(len(env.initial_keys)), reads_reward)
    states = RowTable(initial_keys.shape[1])
    initial_indices, _ = states.add_rows(initial_keys)
    edges = _explore_states(env, states, policy, heartbeat, reads_reward)
    mass: np.ndarray = np.bincount(initial_indices, initial_probabilities, states.count)
    mean_return = mean_steps = 0.0
    outcome_mass = np.zeros(len(OUTCOMES))
    for reward_factor in env.reward_factors.tolist():
        if (active_mass := float(mass.sum())) < _NEGLIGIBLE_MASS:
            break
        previous_mass, mass = mass, np.zeros(len(mass))
        mean_return += reward_factor * propagate_step(*edges, previous_mass, mass, outcome_mass)
        mean_steps += active_mass
        heartbeat()
    outcome_mass[TIMEOUT] += mass.sum()
    return Expectation(round(mean_return, DIGITS), round(mean_steps, DIGITS), outcome_mass.round(DIGITS).tolist())


def _explore_states(
    env: KernelEnv, states: RowTable, policy: ActionProbabilities, heartbeat: Callable[[], None], reads_reward: bool
) -> _Edges:
    """Add every reachable state to `states` by breadth-first search, and query the policy once for each."""
    max_states, batches, expanded_count = min(MAX_STATES, _MAX_STATE_BYTES // states.rows[0].nbytes), [], 0
    while expanded_count < states.count:
        if states.count > max_states:
            raise TooManyStatesError
        keys = states.rows[expanded_count : min(expanded_count + _BATCH_SIZE, states.count)]
        rewards = None
        if reads_reward:
            keys, rewards = keys[:, :-1].copy(), keys[:, -1].copy().view(np.float64)
        action_probabilities = policy(env.observe_states(keys), rewards)
        rows, actions = np.nonzero(action_probabilities)
        transitions = env.get_transitions(keys[rows], np.ascontiguousarray(actions, np.int64))
        targets, is_running = -transitions.outcomes.astype(np.int32), transitions.outcomes == RUNNING
        next_keys = _append_rewards(transitions.states, transitions.rewards, reads_reward)
        targets[is_running] = states.add_rows(next_keys[is_running])[0]
        sources = (expanded_count + rows[transitions.sources]).astype(np.int32)
        probabilities = action_probabilities[rows, actions][transitions.sources] * transitions.probabilities
        batches.append(_Edges(sources, targets, probabilities, transitions.rewards))
        expanded_count += len(keys)
        heartbeat()
    return _Edges(*map(np.concatenate, zip(*batches, strict=True)))


def _append_rewards(keys: np.ndarray, rewards: np.ndarray, reads_reward: bool) -> np.ndarray:
    return np.column_stack([keys, rewards.astype(np.float64).view(np.uint64)]) if reads_reward else keys
