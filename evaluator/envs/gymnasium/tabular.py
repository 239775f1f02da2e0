"""Dynamic programming and enumeration for the tasks that publish a transition table."""

from typing import Any

import numpy as np

from gridarena.evaluator.envs.gymnasium.env import GymnasiumStates
from gridarena.evaluator.envs.gymnasium.kernels import CUMULATIVE, NEXT_STATE, PROBABILITY, REWARD, TERMINATES
from gridarena.evaluator.envs.initial_states import InitialStateCollector
from gridarena.evaluator.envs.suite import EnumerationError
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.kernels.rng import RNG_WORDS

_MAX_BOUND_ITERATIONS = 2000


def build_table(transitions: dict[int, dict[int, list[Any]]]) -> np.ndarray:
    """Convert the attribute `P` of a toy-text environment to the kernel's transition table."""
    width = max(len(rows) for by_action in transitions.values() for rows in by_action.values())
    table = np.zeros((len(transitions), len(transitions[0]), width, TERMINATES + 1))
    for state, by_action in transitions.items():
        for action, rows in by_action.items():
            table[state, action, : len(rows), PROBABILITY:] = rows
    table[..., CUMULATIVE] = table[..., PROBABILITY].cumsum(axis=2)
    return table


def enumerate_initial_states(
    task: Task, sample: GymnasiumStates | None, threshold: float | None
) -> tuple[GymnasiumStates, np.ndarray]:
    from gridarena.evaluator.envs.factory import make_env

    if sample is None or not sample.is_tabular:
        raise EnumerationError("It has no table of transitions that describes it, so its starts cannot be listed.")
    if not sample.params.ends_at_goal and sample.table[..., REWARD][sample.table[..., TERMINATES] == 0].any():
        raise EnumerationError("Its success depends on intermediate rewards, which its states do not contain.")
    if not sample.params.ends_at_goal and threshold is not None and threshold <= 0:
        raise EnumerationError(f"With success_threshold={threshold:g}, a timeout would count as a success.")
    probabilities = np.asarray(make_env(task).unwrapped.initial_state_distrib, float)
    if not all(probabilities[state.view(np.int64)[0]] for state in sample):
        raise EnumerationError("The installed Gymnasium has reset it to a state whose initial probability is 0.")
    collector = InitialStateCollector()
    for state_index in np.flatnonzero(probabilities).tolist():
        collector.add(np.array([state_index] + [0] * RNG_WORDS, np.uint64).tobytes())
    states = GymnasiumStates(sample.params, *collector.finish(), sample.table)
    return states.repeat(states.state_indices, np.random.default_rng(0)), probabilities[probabilities > 0]


def compute_optimal_returns(states: GymnasiumStates, max_states: int) -> np.ndarray | None:
    """Finite-horizon value iteration. None if the number of states times the iterations exceeds `max_states`."""
    table = states.table
    probabilities, successors = table[..., PROBABILITY], table[..., NEXT_STATE].astype(np.int64)
    rewards, weights = (probabilities * table[..., REWARD]).sum(axis=2), probabilities * (1 - table[..., TERMINATES])
    values = np.zeros(len(table))
    for horizon in range(1, states.params.max_steps + 1):
        if horizon * len(table) > max_states:
            return None
        previous, values = values, (rewards + (weights * values[successors]).sum(axis=2)).max(axis=1)
        if np.array_equal(previous, values):
            break
    return values[np.fromiter((state.view(np.int64)[0] for state in states), np.int64)][states.state_indices]


def compute_highest_return(table: np.ndarray, max_steps: int, initial_states: np.ndarray) -> float | None:
    """Value iteration with the maximum over transitions instead of their expectation. None if it does not converge."""
    rewards = np.where(table[..., PROBABILITY] > 0, table[..., REWARD], -np.inf)
    successors, continues = table[..., NEXT_STATE].astype(np.int64), table[..., TERMINATES] == 0
    if (rewards[continues] > 0).any():
        return None
    values = np.zeros(len(table))
    for horizon in range(1, _MAX_BOUND_ITERATIONS + 1):
        previous, values = values, (rewards + continues * values[successors]).max(axis=(1, 2))
        if horizon == max_steps or np.array_equal(previous, values):
            return float(values[initial_states].max())
    return None
