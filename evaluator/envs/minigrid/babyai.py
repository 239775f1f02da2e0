"""BabyAI's verifier, with all of its state in the episode's row.

An instruction has one or two stages, and a stage has one or two clauses. A clause has up to two descriptions, such as
"a ball on your left", whose matching objects are fixed at reset. Instead of an identity, every object therefore has a
byte of marks, with one bit for each description. States that differ only in interchangeable objects are then equal for
the solver and for cycle detection. The verifier's irregularities are reproduced, since scores must equal Minigrid's.

The grid is followed by the marks of each cell. The row ends with the four clauses and the time limit.
"""

import numpy as np

from gridarena.evaluator.envs.minigrid import cells
from gridarena.evaluator.envs.minigrid.grid import STEP_X, STEP_Y, get_front_position, get_offset
from gridarena.evaluator.envs.minigrid.layout import CARRYING, DROP, GRID, PICKUP, TARGET, TOGGLE, EnvParams
from gridarena.evaluator.envs.outcomes import FAILURE, RUNNING, SUCCESS
from gridarena.evaluator.kernels.jit import compile_inline

CARRIED_MARKS, HAS_STALE_MARKS, DONE_CLAUSES, WAS_HOLDING = range(TARGET, TARGET + 4)
"""The last two have a bit for each clause."""
CLAUSES, CLAUSE_COUNT = -8, 4
FIRST_STAGE, SECOND_STAGE = 0, 2

NO_CLAUSE, GO_TO, OPEN, PICK_UP, PUT_NEXT = range(5)
_KIND = 7
STRICT = 8
"""Acting on a wrong object is a failure."""
STRICT_ORDER = 16
"""On the second stage's first clause: to complete that stage before the first is a failure."""


@compile_inline
def verify_instruction(params: EnvParams, state: np.ndarray, action: int, carried: int) -> tuple[int, bool]:
    """After an action, return the outcome and whether the verifier's state changed."""
    previous_progress = _get_progress(state)
    _update_marks(params, state, action, carried)
    return _verify_stages(params, state, action), _get_progress(state) != previous_progress


@compile_inline
def _get_progress(state: np.ndarray) -> int:
    return state[HAS_STALE_MARKS] | state[DONE_CLAUSES] << 8 | state[WAS_HOLDING] << 16


@compile_inline
def _count_cells(params: EnvParams) -> int:
    return (params.width + 2) * (params.height + 2)


@compile_inline
def _get_marks_offset(params: EnvParams, x: int, y: int) -> np.uint64:
    return get_offset(params, x, y) + np.uint64(_count_cells(params))


@compile_inline
def _update_marks(params: EnvParams, state: np.ndarray, action: int, carried: int) -> None:
    """BabyAI updates object positions only at a drop. Until then, "go to" accepts an object's former position."""
    x, y = get_front_position(state)
    front = _get_marks_offset(params, x, y)
    if action == DROP:
        if state[HAS_STALE_MARKS]:
            state[HAS_STALE_MARKS] = 0
            for offset in range(GRID, GRID + _count_cells(params)):
                state[np.uint64(offset + _count_cells(params))] *= state[np.uint64(offset)] != cells.EMPTY
        if state[CARRYING] != carried:
            state[front], state[CARRIED_MARKS] = state[CARRIED_MARKS], 0
    elif state[front] and state[get_offset(params, x, y)] == cells.EMPTY:
        state[HAS_STALE_MARKS] = 1
        if state[CARRYING] != carried:
            state[CARRIED_MARKS] = state[front]


@compile_inline
def _verify_stages(params: EnvParams, state: np.ndarray, action: int) -> int:
    second = state[CLAUSES + SECOND_STAGE]
    was_first_done = state[DONE_CLAUSES] >> FIRST_STAGE & 3 == 3
    first_outcome = SUCCESS if was_first_done else _verify_stage(params, state, action, FIRST_STAGE)
    if second == NO_CLAUSE or first_outcome == FAILURE or (first_outcome == RUNNING and not second & STRICT_ORDER):
        return first_outcome
    outcome = _verify_stage(params, state, action, SECOND_STAGE)
    if first_outcome == RUNNING:
        return FAILURE if outcome == SUCCESS else RUNNING
    # The action that completes the first stage may complete the second too, but cannot fail it.
    return outcome if was_first_done or outcome == SUCCESS else RUNNING


@compile_inline
def _verify_stage(params: EnvParams, state: np.ndarray, action: int, first: int) -> int:
    """Two clauses that are joined by "and" never fail, even if they are strict."""
    is_single = state[CLAUSES + first + 1] == NO_CLAUSE
    for index in range(first, first + 2 - is_single):
        if not state[DONE_CLAUSES] >> index & 1:
            outcome = _verify_clause(params, state, action, index)
            if outcome == SUCCESS:
                state[DONE_CLAUSES] |= (3 if is_single else 1) << index
            elif is_single:
                return outcome
    return SUCCESS if state[DONE_CLAUSES] >> first & 3 == 3 else RUNNING


@compile_inline
def _verify_clause(params: EnvParams, state: np.ndarray, action: int, index: int) -> int:
    clause, mark = state[CLAUSES + index], 1 << 2 * index
    kind, error_outcome = clause & _KIND, FAILURE if clause & STRICT else RUNNING
    x, y = get_front_position(state)
    faces_target = state[_get_marks_offset(params, x, y)] & mark != 0
    if kind == GO_TO:
        return SUCCESS if faces_target else RUNNING
    if kind == OPEN:
        front = state[get_offset(params, x, y)]
        if action != TOGGLE or cells.KIND[front] != cells.DOOR:
            return RUNNING
        return SUCCESS if faces_target and cells.IS_WALKABLE[front] else error_outcome

    # A clause records the carried object only at the steps at which it is verified.
    holds, holds_target = state[CARRYING] != cells.EMPTY, state[CARRIED_MARKS] & mark != 0
    was_holding = state[WAS_HOLDING] >> index & 1
    state[WAS_HOLDING] ^= (was_holding ^ (holds if kind == PICK_UP else holds_target)) << index
    if action == PICKUP and holds:
        if kind == PICK_UP:
            return SUCCESS if holds_target and not was_holding else error_outcome
        return RUNNING if holds_target else error_outcome
    if kind == PUT_NEXT and action == DROP and was_holding and not holds:
        for side in range(4):
            if state[_get_marks_offset(params, x + STEP_X[side], y + STEP_Y[side])] & mark << 1:
                return SUCCESS
    return RUNNING
