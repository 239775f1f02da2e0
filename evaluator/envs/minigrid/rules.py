"""What each Minigrid task adds to the shared dynamics: its termination rule, its reward, and moving obstacles."""

import numpy as np

from gridarena.evaluator.envs.minigrid import cells, layout
from gridarena.evaluator.envs.minigrid.babyai import verify_instruction
from gridarena.evaluator.envs.minigrid.grid import STEP_X, STEP_Y, apply_action, get_front_position, get_offset
from gridarena.evaluator.envs.minigrid.layout import (
    CARRYING,
    DONE,
    DROP,
    FORWARD,
    LEFT,
    PICKUP,
    RNG_BYTES,
    TARGET,
    TOGGLE,
    EnvParams,
    X,
    Y,
)
from gridarena.evaluator.envs.outcomes import FAILURE, RUNNING, SUCCESS
from gridarena.evaluator.kernels.jit import compile_inline, to_signed
from gridarena.evaluator.kernels.rng import sample_uint32

_MAX_PLACEMENT_ATTEMPTS = 101
_HALF, _LOW_HALF = np.uint64(32), np.uint64(0xFFFFFFFF)


@compile_inline
def move_obstacles(params: EnvParams, state: np.ndarray) -> None:
    """Move Dynamic-Obstacles' balls, with the random numbers of NumPy's `Generator.integers`.

    The state ends with the balls' positions in reverse order, then the RNG state. TARGET holds the number of balls.
    """
    end = len(state) - RNG_BYTES
    rng_state = state[end:].view(np.uint64)
    for ball in range(state[TARGET]):
        offset = end - 2 * ball - 2
        old_x, old_y = to_signed(state[offset]), to_signed(state[offset + 1])
        left, top = max(old_x - 1, 1), max(old_y - 1, 1)
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            x = left + _sample_below(rng_state, min(3, params.width + 1 - left))
            y = top + _sample_below(rng_state, min(3, params.height + 1 - top))
            if state[get_offset(params, x, y)] == cells.EMPTY and (x != state[X] or y != state[Y]):
                state[get_offset(params, x, y)] = state[get_offset(params, old_x, old_y)]
                state[get_offset(params, old_x, old_y)] = cells.EMPTY
                state[offset], state[offset + 1] = x, y
                break


@compile_inline
def _sample_below(rng_state: np.ndarray, bound: int) -> int:
    """Lemire's method, for a bound of 2 or 3."""
    while True:
        product = sample_uint32(rng_state) * np.uint64(bound)
        if product & _LOW_HALF >= np.uint64(bound == 3):
            return to_signed(product >> _HALF)


@compile_inline
def advance(params: EnvParams, state: np.ndarray, action: int) -> tuple[int, bool]:
    """Step any task. Return the outcome, ignoring the time limit, and whether the state changed."""
    carried = state[CARRYING]
    collides = False
    if params.rule == layout.MEMORY:
        action = TOGGLE if action == PICKUP else action
    elif params.rule == layout.OBSTACLES:
        action = LEFT if action > FORWARD else action
        collides = action == FORWARD and _is_blocked(params, state)
        move_obstacles(params, state)
    outcome, changed = apply_action(params, state, action)
    if params.rule == layout.PLAIN:
        return outcome, changed
    if params.rule == layout.INSTRUCTION:
        rule_outcome, rule_changed = verify_instruction(params, state, action, carried)
    else:
        rule_outcome = FAILURE if collides else _apply_rule(params, state, action, carried)
        rule_changed = params.rule == layout.OBSTACLES
    return outcome if rule_outcome == RUNNING else rule_outcome, changed | rule_changed


@compile_inline
def get_episode_params(params: EnvParams, state: np.ndarray) -> EnvParams:
    """Return `params` with this episode's time limit, which also determines its reward."""
    if params.max_steps != layout.PER_EPISODE_LIMIT:
        return params
    limit = to_signed(state.view(np.uint32)[-1])
    return EnvParams(params.rule, params.width, params.height, params.view_size, params.sees_through_walls, limit)


@compile_inline
def compute_reward(params: EnvParams, outcome: int, steps: int) -> float:
    if outcome == SUCCESS:
        return 1 - 0.9 * (steps / params.max_steps)
    return -1.0 if outcome == FAILURE and params.rule == layout.OBSTACLES else 0.0


@compile_inline
def _apply_rule(params: EnvParams, state: np.ndarray, action: int, carried: int) -> int:
    if params.rule == layout.PICK_UP_TARGET:
        return SUCCESS if cells.IS_TARGET[state[CARRYING]] else RUNNING
    if params.rule == layout.UNLOCK:
        return SUCCESS if _is_open(params, state, TARGET) else RUNNING
    if params.rule == layout.FETCH:
        return _check_fetch(state)
    if params.rule == layout.GO_TO_DOOR:
        return _check_go_to_door(state, action)
    if params.rule == layout.GO_TO_OBJECT:
        return _check_go_to_object(params, state, action)
    if params.rule == layout.MEMORY:
        return FAILURE if _is_agent_at(state, TARGET + 2) else SUCCESS if _is_agent_at(state, TARGET) else RUNNING
    if params.rule == layout.PUT_NEAR:
        return _check_put_near(params, state, action, carried)
    if params.rule == layout.RED_THEN_BLUE:
        return _to_outcome(_is_open(params, state, TARGET)) if _is_open(params, state, TARGET + 2) else RUNNING
    return RUNNING


@compile_inline
def _check_fetch(state: np.ndarray) -> int:
    if state[CARRYING] == cells.EMPTY:
        return RUNNING
    return _to_outcome(cells.APPEARANCE[state[CARRYING]] == state[TARGET])


@compile_inline
def _check_go_to_door(state: np.ndarray, action: int) -> int:
    if action == DONE:
        return _to_outcome(_get_distance(state[X], state[TARGET]) + _get_distance(state[Y], state[TARGET + 1]) == 1)
    return FAILURE if action == TOGGLE else RUNNING


@compile_inline
def _check_go_to_object(params: EnvParams, state: np.ndarray, action: int) -> int:
    if action == DONE:
        for side in range(4):
            if (
                cells.APPEARANCE[state[get_offset(params, state[X] + STEP_X[side], state[Y] + STEP_Y[side])]]
                == state[TARGET]
            ):
                return SUCCESS
        return FAILURE
    return FAILURE if action == TOGGLE else RUNNING


@compile_inline
def _check_put_near(params: EnvParams, state: np.ndarray, action: int, carried: int) -> int:
    to_move, target, target_x, target_y = state[TARGET], state[TARGET + 1], state[TARGET + 2], state[TARGET + 3]
    carrying = state[CARRYING]
    if action == PICKUP and carrying != cells.EMPTY and cells.APPEARANCE[carrying] != to_move:
        return FAILURE
    if action == DROP and carried != cells.EMPTY:
        x, y = get_front_position(state)
        is_near = _get_distance(x, target_x) <= 1 and _get_distance(y, target_y) <= 1
        is_target_present = cells.APPEARANCE[state[get_offset(params, target_x, target_y)]] == target
        return _to_outcome(carrying == cells.EMPTY and is_near and is_target_present)
    return RUNNING


@compile_inline
def _to_outcome(is_success: bool | np.bool) -> int:
    return SUCCESS if is_success else FAILURE


@compile_inline
def _get_distance(first: int, second: int) -> int:
    return abs(to_signed(first) - to_signed(second))


@compile_inline
def _is_open(params: EnvParams, state: np.ndarray, door: int) -> bool:
    return cells.IS_WALKABLE[state[get_offset(params, state[door], state[door + 1])]]


@compile_inline
def _is_agent_at(state: np.ndarray, offset: int) -> bool:
    return state[X] == state[offset] and state[Y] == state[offset + 1]


@compile_inline
def _is_blocked(params: EnvParams, state: np.ndarray) -> bool:
    x, y = get_front_position(state)
    cell = state[get_offset(params, x, y)]
    return cell != cells.EMPTY and cells.KIND[cell] != cells.GOAL
