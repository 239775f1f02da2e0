"""The kernels that reset, step and observe a batch of Minigrid episodes.

They take only arrays and integers, because Numba needs longer to infer a tuple's type than to step an episode.
`settings` holds the fields of `EnvParams`, then whether the view is the full grid, then the cycle mode.
"""

import numpy as np

from gridarena.evaluator.envs.minigrid.grid import write_observation
from gridarena.evaluator.envs.minigrid.layout import DIRECTION, OBSTACLES, EnvParams
from gridarena.evaluator.envs.minigrid.rules import advance, compute_reward, get_episode_params
from gridarena.evaluator.envs.outcomes import IGNORE_CYCLES, LOOP, RUNNING, TIMEOUT, TRUNCATE_CYCLES
from gridarena.evaluator.kernels.jit import compile_inline, compile_kernel
from gridarena.evaluator.kernels.rng import GAMMA, hash_counter
from gridarena.evaluator.kernels.row_table import are_equal, copy_row

_IS_FULL, _CYCLE_MODE = len(EnvParams._fields), len(EnvParams._fields) + 1


@compile_inline
def _unpack_params(settings: np.ndarray) -> EnvParams:
    return EnvParams(settings[0], settings[1], settings[2], settings[3], settings[4], settings[5])


@compile_kernel
def observe_slots(
    settings: np.ndarray, states: np.ndarray, images: np.ndarray, directions: np.ndarray, slots: np.ndarray
) -> None:
    """Write the observations of `slots` to the first rows of `images` and `directions`."""
    params, is_full = _unpack_params(settings), settings[_IS_FULL] != 0
    for row in range(len(slots)):
        state = states[slots[row]]
        write_observation(params, state, images[row], is_full)
        directions[row] = state[DIRECTION]


@compile_kernel
def reset_slots(
    states: np.ndarray,
    anchors: np.ndarray,
    cycles: np.ndarray,
    outcomes: np.ndarray,
    returns: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    initial_states: np.ndarray,
    slots: np.ndarray,
) -> None:
    for slot in slots:
        copy_row(initial_states[slot], states[slot])
        copy_row(initial_states[slot].view(np.uint64), anchors[slot])
        cycles[slot, 0] = cycles[slot, 1] = outcomes[slot] = returns[slot] = rewards[slot] = 0
        terminated[slot] = truncated[slot] = False


@compile_kernel
def step_slots(
    settings: np.ndarray,
    states: np.ndarray,
    images: np.ndarray,
    directions: np.ndarray,
    anchors: np.ndarray,
    cycles: np.ndarray,
    outcomes: np.ndarray,
    returns: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    lengths: np.ndarray,
    slots: np.ndarray,
    actions: np.ndarray,
    step: int,
) -> bool:
    """Step `slots` in lockstep, and return whether an episode ended. If none did, also write their observations."""
    task_params, cycle_mode, words = _unpack_params(settings), settings[_CYCLE_MODE], states.view(np.uint64)
    # Brent's cycle detection: each state is compared with its anchor, the state at the last power of two.
    updates_anchor, anchor_step = step & step - 1 == 0, step - 1
    while anchor_step & anchor_step - 1:
        anchor_step &= anchor_step - 1
    any_ended = False
    for row in range(len(slots)):
        slot = slots[row]
        params = get_episode_params(task_params, states[slot])
        outcome, _ = advance(params, states[slot], actions[row])
        lengths[slot] = step
        if outcome == RUNNING and cycle_mode != IGNORE_CYCLES and not cycles[slot, 1]:
            if are_equal(words[slot], anchors[slot]):
                cycles[slot, 0], cycles[slot, 1] = anchor_step, step
                if cycle_mode == TRUNCATE_CYCLES:
                    lengths[slot] = params.max_steps
            elif updates_anchor:
                copy_row(words[slot], anchors[slot])
        if outcome != RUNNING or lengths[slot] >= params.max_steps:
            terminated[slot], truncated[slot], any_ended = outcome != RUNNING, lengths[slot] >= params.max_steps, True
            returns[slot] = rewards[slot] = compute_reward(params, outcome, step)
            outcomes[slot] = outcome if outcome != RUNNING else LOOP if cycles[slot, 1] else TIMEOUT
    if not any_ended:
        observe_slots(settings, states, images, directions, slots)
    return any_ended


@compile_kernel
def step_or_resample(
    settings: np.ndarray,
    states: np.ndarray,
    images: np.ndarray,
    directions: np.ndarray,
    missions: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    lengths: np.ndarray,
    rng_counters: np.ndarray,
    pool_states: np.ndarray,
    pool_missions: np.ndarray,
    pool_indices: np.ndarray,
    actions: np.ndarray,
    reset_mask: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """For the slots from `start` to `stop`: start a new episode in the masked ones, and step the others.

    Sampling is fused with the step so that training makes one call for each step and thread, without the GIL. With
    empty `pool_indices` the caller has loaded the new states. With empty `actions` the unmasked slots are skipped.
    """
    task_params, is_full = _unpack_params(settings), settings[_IS_FULL] != 0
    for slot in range(start, stop):
        state, outcome, has_changed = states[slot], RUNNING, True
        if reset_mask[slot]:
            lengths[slot] = 0
            if len(pool_indices):
                rng_counters[slot] += GAMMA
                random_bits = hash_counter(rng_counters[slot])
                index = pool_indices[random_bits % np.uint64(len(pool_indices))]
                copy_row(pool_states[index], state)
                missions[slot] = pool_missions[index]
                if task_params.rule == OBSTACLES:
                    # Episodes from the same pool entry must not repeat its obstacles' moves.
                    state.view(np.uint64)[-4] ^= random_bits
        elif len(actions):
            outcome, has_changed = advance(task_params, state, actions[slot])
            lengths[slot] += 1
        else:
            continue
        params = get_episode_params(task_params, state)
        rewards[slot] = compute_reward(params, outcome, lengths[slot])
        terminated[slot], truncated[slot] = outcome != RUNNING, lengths[slot] >= params.max_steps
        if has_changed:
            write_observation(task_params, state, images[slot], is_full)
            directions[slot] = state[DIRECTION]
