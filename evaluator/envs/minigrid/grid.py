"""The dynamics that all Minigrid tasks share, and their observations as flat (x, y, channel) images."""

import numpy as np

from gridarena.evaluator.envs.minigrid import cells
from gridarena.evaluator.envs.minigrid.layout import (
    CARRYING,
    DIRECTION,
    DROP,
    FORWARD,
    GRID,
    PICKUP,
    TOGGLE,
    EnvParams,
    X,
    Y,
)
from gridarena.evaluator.envs.outcomes import LAVA, RUNNING, SUCCESS
from gridarena.evaluator.kernels.jit import compile_inline, to_signed

STEP_X = np.array([1, 0, -1, 0], np.int64)
STEP_Y = np.array([0, 1, 0, -1], np.int64)
_TURN = np.array([3, 1, 0, 0, 0, 0, 0], np.uint8)


@compile_inline
def get_offset(params: EnvParams, x: int, y: int) -> np.uint64:
    """Return a cell's offset in a state. It is unsigned, so that Numba does not test for a negative index."""
    return np.uint64(GRID + x * (params.height + 2) + y)


@compile_inline
def get_front_position(state: np.ndarray) -> tuple[int, int]:
    return state[X] + STEP_X[state[DIRECTION]], state[Y] + STEP_Y[state[DIRECTION]]


@compile_inline
def apply_action(params: EnvParams, state: np.ndarray, action: int) -> tuple[int, bool]:
    """Return the outcome, and whether the state changed."""
    x, y = get_front_position(state)
    front = get_offset(params, x, y)
    cell, carried = state[front], state[CARRYING]

    # Actions are hard to predict, so conditions are combined without branching.
    turn = _TURN[np.uint64(action)]
    walks = (action == FORWARD) & cells.IS_WALKABLE[cell]
    picks_up = (action == PICKUP) & cells.IS_PORTABLE[cell] & (carried == cells.EMPTY)
    drops = (action == DROP) & (cell == cells.EMPTY)
    key = cells.KEY_NEEDED[cell]
    toggles = (action == TOGGLE) & ((key == cells.EMPTY) | (key == cells.APPEARANCE[carried]))
    toggled = cells.TOGGLED[cell]
    new_cell = carried if picks_up | drops else toggled if toggles else cell

    state[DIRECTION] = (state[DIRECTION] + turn) & 3
    state[X] += (x - state[X]) * walks
    state[Y] += (y - state[Y]) * walks
    state[CARRYING] = cell if picks_up | drops else carried
    state[front] = new_cell

    entered = cells.KIND[cell] * walks
    outcome = SUCCESS if entered == cells.GOAL else LAVA if entered == cells.LAVA else RUNNING
    return outcome, (turn != 0) | walks | (new_cell != cell)


@compile_inline
def write_observation(params: EnvParams, state: np.ndarray, image: np.ndarray, is_full: bool) -> None:
    if is_full:
        _write_grid(params, state, image)
    elif params.view_size == 7:
        # With the usual size a constant, the compiler unrolls the loops.
        _write_view(params, state, image, 7)
    else:
        _write_view(params, state, image, params.view_size)


@compile_inline
def _write_grid(params: EnvParams, state: np.ndarray, image: np.ndarray) -> None:
    for x in range(params.width):
        for y in range(params.height):
            _write_pixel(image, x * params.height + y, cells.PIXEL[state[get_offset(params, x + 1, y + 1)]])
    agent = (state[X] - 1) * params.height + state[Y] - 1
    _write_pixel(image, agent, cells.AGENT | to_signed(state[DIRECTION]) << 16)


@compile_inline
def _write_view(params: EnvParams, state: np.ndarray, image: np.ndarray, size: int) -> None:
    """Write rows by increasing depth until no cell is lit. A row's masks are the bits of one integer."""
    direction = state[DIRECTION]
    faces_along_y = direction & 1
    column = params.height + 2
    depth_start = to_signed(state[np.uint64(X + faces_along_y)])
    side_start = to_signed(state[np.uint64(Y - faces_along_y)])
    depth_step, side_step = STEP_X[direction] + STEP_Y[direction], STEP_X[direction] - STEP_Y[direction]
    depth_edge, side_edge = (params.height, params.width) if faces_along_y else (params.width, params.height)
    depth_stride, side_stride = (1, column) if faces_along_y else (column, 1)

    for index in range(size * size * 3):
        image[index] = 0
    whole_row = (1 << size) - 1
    lit = whole_row if params.sees_through_walls else 1 << size // 2
    for depth in range(size):
        row = GRID + min(max(depth_start + depth * depth_step, 0), depth_edge + 1) * depth_stride
        reach = whole_row
        if not params.sees_through_walls:
            opaque = 0
            for side in range(size):
                offset = min(max(side_start + (side - size // 2) * side_step, 0), side_edge + 1) * side_stride
                opaque |= to_signed(cells.PIXEL[state[np.uint64(row + offset)]] >> cells.OPAQUE_BIT) << side
            reach = _propagate_visibility(lit, whole_row ^ opaque, size) & whole_row
        visible = lit | reach
        for side in range(size):
            offset = min(max(side_start + (side - size // 2) * side_step, 0), side_edge + 1) * side_stride
            pixel = cells.PIXEL[state[np.uint64(row + offset)]] & -(visible >> side & 1)
            _write_pixel(image, side * size + size - 1 - depth, pixel)
        lit = reach
        if not lit:
            break
    _write_pixel(image, size // 2 * size + size - 1, cells.PIXEL[state[CARRYING]])


@compile_inline
def _propagate_visibility(lit: int, transparent: int, size: int) -> int:
    """Visibility spreads sideways through transparent cells and one cell further, and then to the next row."""
    rightward = leftward = lit & transparent
    rightward |= (transparent + rightward ^ transparent) & transparent
    distance = 1
    while distance < size:
        leftward |= transparent & leftward >> distance
        transparent &= transparent >> distance
        distance *= 2
    flooded = rightward | leftward
    return flooded | flooded << 1 | flooded >> 1


@compile_inline
def _write_pixel(image: np.ndarray, position: int, pixel: int) -> None:
    image[np.uint64(position * 3)] = pixel
    image[np.uint64(position * 3 + 1)] = pixel >> 8
    image[np.uint64(position * 3 + 2)] = pixel >> 16
