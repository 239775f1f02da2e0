"""Converts between Minigrid's reference environments and the kernels' parameters and states."""

import copy
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from minigrid.core import world_object
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import WorldObj
from minigrid.envs.babyai.core import verifier
from minigrid.minigrid_env import MiniGridEnv

from gridarena.evaluator.envs.minigrid import babyai, layout
from gridarena.evaluator.envs.minigrid.cells import CELLS, CODES, EMPTY, OUTSIDE, Cell
from gridarena.evaluator.envs.minigrid.env import get_cell_codes
from gridarena.evaluator.envs.minigrid.layout import CARRYING, DIRECTION, EnvParams, UnsupportedTaskError, X, Y
from gridarena.evaluator.envs.minigrid.rules import get_episode_params
from gridarena.evaluator.kernels.rng import get_rng_state
from gridarena.evaluator.kernels.row_table import pad_to_words

_KINDS: dict[type, int] = {
    verifier.GoToInstr: babyai.GO_TO,
    verifier.OpenInstr: babyai.OPEN,
    verifier.PickupInstr: babyai.PICK_UP,
    verifier.PutNextInstr: babyai.PUT_NEXT,
}
# By the class that defines a task's `step`, the equivalent rule.
_RULES = {
    "MiniGridEnv": layout.PLAIN,
    "BlockedUnlockPickupEnv": layout.PICK_UP_TARGET,
    "DynamicObstaclesEnv": layout.OBSTACLES,
    "FetchEnv": layout.FETCH,
    "GoToDoorEnv": layout.GO_TO_DOOR,
    "GoToObjectEnv": layout.GO_TO_OBJECT,
    "KeyCorridorEnv": layout.PICK_UP_TARGET,
    "MemoryEnv": layout.MEMORY,
    "ObstructedMazeEnv": layout.PICK_UP_TARGET,
    "PutNearEnv": layout.PUT_NEAR,
    "RedBlueDoorEnv": layout.RED_THEN_BLUE,
    "RoomGridLevel": layout.INSTRUCTION,
    "UnlockEnv": layout.UNLOCK,
    "UnlockPickupEnv": layout.PICK_UP_TARGET,
}


@cache
def _get_code(kind: str, colour: str) -> int:
    return CODES[Cell(OBJECT_TO_IDX[kind], COLOR_TO_IDX[colour])]


_TARGETS: dict[int, Callable[[Any], Sequence[int]]] = {
    layout.UNLOCK: lambda env: _find_object(env, env.door),
    layout.FETCH: lambda env: [_get_code(env.targetType, env.targetColor)],
    layout.GO_TO_DOOR: lambda env: _encode_position(env.target_pos),
    layout.GO_TO_OBJECT: lambda env: [_get_code(env.targetType, env.target_color)],
    layout.MEMORY: lambda env: [*_encode_position(env.success_pos), *_encode_position(env.failure_pos)],
    layout.PUT_NEAR: lambda env: [
        _get_code(env.move_type, env.moveColor),
        _get_code(env.target_type, env.target_color),
        *_encode_position(env.target_pos),
    ],
    layout.RED_THEN_BLUE: lambda env: [*_find_object(env, env.red_door), *_find_object(env, env.blue_door)],
    layout.OBSTACLES: lambda env: [len(env.obstacles)],
}


def get_env_params(env: MiniGridEnv) -> EnvParams:
    rule = _RULES.get(type(env).step.__qualname__.removesuffix(".step"))
    if rule is None:
        raise UnsupportedTaskError("it overrides step")
    if max(env.width, env.height) > layout.MAX_SIDE or env.agent_view_size > layout.MAX_VIEW:
        raise UnsupportedTaskError("its grid or view is too large")
    max_steps = env.max_steps if getattr(env, "fixed_max_steps", True) else layout.PER_EPISODE_LIMIT
    return EnvParams(rule, env.width, env.height, env.agent_view_size, int(env.see_through_walls), max_steps)


def capture_state(params: EnvParams, env: Any) -> bytes:
    """Return the state of an environment that was just reset."""
    target = env.obj if params.rule == layout.PICK_UP_TARGET else None
    codes = bytes([EMPTY if obj is None else _encode_object(obj, obj is target) for obj in env.grid.grid])
    wall = bytes([OUTSIDE])
    edge = wall * (params.height + 3)
    grid = edge + (wall * 2).join([codes[x :: params.width] for x in range(params.width)]) + edge
    if params.rule == layout.INSTRUCTION:
        target_bytes, marks, tail = _encode_instruction(env)
    else:
        target_bytes, marks = bytes(_TARGETS[params.rule](env) if params.rule in _TARGETS else []), b""
        tail = _encode_obstacles(env) if params.rule == layout.OBSTACLES else b""
    carried = _encode_object(env.carrying, env.carrying is target) if env.carrying else EMPTY
    header = bytes([*_encode_position(env.agent_pos), env.agent_dir, carried, *target_bytes])
    head = header.ljust(layout.GRID, b"\0") + grid + marks
    return head.ljust(pad_to_words(len(head) + len(tail)) - len(tail), b"\0") + tail


def _encode_instruction(env: Any) -> tuple[bytes, bytes, bytes]:
    """For a BabyAI level that was just reset, return the four target bytes, the cells' marks and the row's end."""
    if verifier.use_done_actions:
        raise UnsupportedTaskError("BABYAI_DONE_ACTIONS is set")
    codes, marks = bytearray(babyai.CLAUSE_COUNT), bytearray((env.width + 2) * (env.height + 2))
    carried_marks = has_stale_marks = was_holding = 0
    for index, clause in _iter_clauses(env.instrs):
        kind = _KINDS.get(type(clause))
        if kind is None:
            raise UnsupportedTaskError(f"it has an instruction that the kernels do not know, {type(clause).__name__}")
        codes[index] = kind | babyai.STRICT * bool(getattr(clause, "strict", False))
        descriptions = [clause.desc_move, clause.desc_fixed] if kind == babyai.PUT_NEXT else [clause.desc]
        for bit, description in enumerate(descriptions, 2 * index):
            if any(obj.contains for obj in description.obj_set):
                raise UnsupportedTaskError("its instruction names a box that holds something")
            carried_marks |= (env.carrying in description.obj_set) << bit
            for x, y in description.obj_poss:
                marks[(x + 1) * (env.height + 2) + y + 1] |= 1 << bit
                has_stale_marks |= env.grid.get(x, y) is None
        previous_object = getattr(clause, "preCarrying", None)
        if previous_object and (kind == babyai.PICK_UP or previous_object in clause.desc_move.obj_set):
            was_holding |= 1 << index
    if codes[babyai.SECOND_STAGE] and env.instrs.strict:
        codes[babyai.SECOND_STAGE] |= babyai.STRICT_ORDER
    episode_limit = 0 if env.fixed_max_steps else env.max_steps
    target_bytes = bytes([carried_marks, has_stale_marks, 0, was_holding])
    return target_bytes, bytes(marks), struct.pack("=4sI", codes, episode_limit)


def _iter_clauses(instruction: Any) -> Iterator[tuple[int, Any]]:
    """Yield each clause with its index, in the order in which they must be completed."""
    stages = [instruction]
    if type(instruction) is verifier.BeforeInstr:
        stages = [instruction.instr_a, instruction.instr_b]
    elif type(instruction) is verifier.AfterInstr:
        stages = [instruction.instr_b, instruction.instr_a]
    for first, stage in zip((babyai.FIRST_STAGE, babyai.SECOND_STAGE), stages, strict=False):
        yield from enumerate([stage.instr_a, stage.instr_b] if type(stage) is verifier.AndInstr else [stage], first)


def restore_rng_state(state: np.ndarray) -> dict[str, Any]:
    """Return the RNG state of a Dynamic-Obstacles episode in NumPy's format."""
    high, low, increment_high, increment_low, buffered = state[-layout.RNG_BYTES :].view(np.uint64).tolist()
    pcg_state = {"state": high << 64 | low, "inc": increment_high << 64 | increment_low}
    has_uint32, uinteger = divmod(buffered, 1 << 32)
    return {"bit_generator": "PCG64", "state": pcg_state, "has_uint32": has_uint32, "uinteger": uinteger}


def _encode_obstacles(env: Any) -> bytes:
    positions = bytes(coordinate for ball in reversed(env.obstacles) for coordinate in _encode_position(ball.cur_pos))
    return positions + np.array(get_rng_state(env.np_random), np.uint64).tobytes()


def _encode_object(obj: Any, is_target: bool) -> int:
    if type(obj) is world_object.Wall:
        return _get_code("wall", obj.color)
    code = CODES.get(_to_cell(obj, is_target))
    if code is None or type(obj).__module__ != world_object.__name__:
        raise UnsupportedTaskError(f"it has a {type(obj).__name__} that the kernels do not know")
    return code


def _to_cell(obj: Any, is_target: bool = False) -> Cell:
    kind, colour, state = obj.encode()
    return Cell(kind, colour, state, is_target, obj.contains and _to_cell(obj.contains))


def _encode_position(position: Sequence[int]) -> list[int]:
    return [int(position[0]) + 1, int(position[1]) + 1]


def _find_object(env: MiniGridEnv, obj: Any) -> list[int]:
    y, x = divmod(env.grid.grid.index(obj), env.width)
    return _encode_position((x, y))


def restore_env(template: Any, params: EnvParams, state: np.ndarray) -> Any:
    """Return a copy of `template` in `state`. It cannot be stepped, since the task's target is not restored."""
    env = copy.copy(template)
    env.grid = Grid(params.width, params.height)
    env.grid.grid = [_decode_cell(CELLS[code]) for code in get_cell_codes(params, state).T.ravel().tolist()]
    env.agent_pos, env.agent_dir = (int(state[X]) - 1, int(state[Y]) - 1), int(state[DIRECTION])
    env.carrying = _decode_cell(CELLS[state[CARRYING]])
    env.max_steps = int(get_episode_params.py_func(params, state).max_steps)  # type: ignore[attr-defined]
    return env


def _decode_cell(cell: Cell) -> Any:
    obj = WorldObj.decode(*cell[:3])
    if obj and cell.contains:
        obj.contains = _decode_cell(cell.contains)
    return obj
