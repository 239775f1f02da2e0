"""The kernel that steps the classic-control and tabular tasks, and the layout of their states.

A state is one row of eight-byte words. A classic-control state has up to four float64 variables, then the observation
as float32, which is stored because the first one comes from the reference environment. A tabular state has the state
index, then the RNG state, which is zero if the task is deterministic.
"""

from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.gymnasium import classic_control
from gridarena.evaluator.kernels.jit import compile_inline, compile_kernel, to_signed
from gridarena.evaluator.kernels.rng import sample_uniform

CART_POLE, PENDULUM, MOUNTAIN_CAR, CONTINUOUS_MOUNTAIN_CAR, ACROBOT, TABLE = range(6)

VARIABLE_COUNT = 4
CLASSIC_WORDS = VARIABLE_COUNT + 3

CUMULATIVE, PROBABILITY, NEXT_STATE, REWARD, TERMINATES = range(5)
"""The last axis of a transition table. The others are state, action and transition. Unused transitions are zero."""


class EnvParams(NamedTuple):
    """The constants that all episodes of a task share. Suites store them in this order."""

    rule: int
    max_steps: int
    parameter: float
    """CartPole's `sutton_barto_reward`, Pendulum's `g` or a mountain car's `goal_velocity`."""
    is_deterministic: bool
    ends_at_goal: bool
    """The task terminates only when the agent reaches its goal."""


@compile_kernel
def step_slots(
    settings: np.ndarray,
    table: np.ndarray,
    states: np.ndarray,
    lengths: np.ndarray,
    returns: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    slots: np.ndarray,
    actions: np.ndarray,
) -> bool:
    """Step `slots`, and return whether an episode ended. `settings` is the rule, max_steps, the parameter and 2.0."""
    rule, max_steps, parameter, two, any_ended = to_signed(settings[0]), settings[1], settings[2], settings[3], False
    for row in range(len(slots)):
        slot = slots[row]
        if rule == TABLE:
            reward, is_terminal = _step_tabular(table, states[slot].view(np.uint64), to_signed(actions[row]))
        else:
            reward, is_terminal = _step_classic(rule, states[slot], actions[row], parameter, two)
        lengths[slot] += 1
        returns[slot] += reward
        rewards[slot], terminated[slot], truncated[slot] = reward, is_terminal, lengths[slot] >= max_steps
        any_ended |= is_terminal | truncated[slot]
    return any_ended


@compile_inline
def _step_classic(rule: int, row: np.ndarray, action: float, parameter: float, two: float) -> tuple[float, bool]:
    state, observation = row.view(np.float64), row.view(np.float32)[2 * VARIABLE_COUNT :]
    if rule == CART_POLE:
        return classic_control.step_cart_pole(state, observation, action, parameter != 0)
    if rule == PENDULUM:
        return classic_control.step_pendulum(state, observation, action, parameter, two)
    if rule == MOUNTAIN_CAR:
        return classic_control.step_mountain_car(state, observation, action, parameter)
    if rule == CONTINUOUS_MOUNTAIN_CAR:
        return classic_control.step_continuous_car(state, observation, action, parameter, two)
    return classic_control.step_acrobot(state, observation, action, two)


@compile_inline
def _step_tabular(table: np.ndarray, words: np.ndarray, action: int) -> tuple[float, bool]:
    """As Gymnasium's `categorical_sample`: the first transition whose cumulative probability exceeds the sample."""
    transitions, sample, selected = table[words[0], action], sample_uniform(words[1:]), 0
    for index in range(len(transitions)):
        if transitions[index, CUMULATIVE] > sample:
            selected = index
            break
    words[0] = transitions[selected, NEXT_STATE]
    return transitions[selected, REWARD], transitions[selected, TERMINATES] != 0
