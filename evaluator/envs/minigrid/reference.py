"""Runs Minigrid's reference environments, for tasks without a kernel.

Success is read from the environment's state, since a subclass may change every reward. Computing the agent's view takes
most of Minigrid's step, so a faster implementation replaces it where both give the same observations. That one reads
the grid again at every step, since a plugin's objects may change in any way.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
from minigrid import envs
from minigrid.core.constants import DIR_TO_VEC
from minigrid.core.grid import Grid
from minigrid.core.world_object import Wall
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.envs.obstructedmaze import ObstructedMazeEnv
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import FullyObsWrapper

from gridarena.evaluator.envs.base import BatchedEnv, Observations, find_first_difference
from gridarena.evaluator.envs.factory import make_env, reset_with_info
from gridarena.evaluator.envs.outcomes import FAILURE, LAVA, get_outcome
from gridarena.evaluator.envs.reference import ReferenceEnv, ReferenceEpisode, stack_observations
from gridarena.evaluator.envs.task import Task, Vocabulary
from gridarena.plugins.spaces import Box, Discrete
from gridarena.plugins.transforms.scenes import env_to_scene

VERIFIED_SEEDS, VERIFIED_STEPS = 3, 100

_DIRECTION_SPACE = Discrete(4, dtype="uint8")
_VIEW_METHODS = ("gen_obs_grid", "get_view_exts")
_WALL = Wall()
_OUTSIDE, _EMPTY, _UNSEEN = bytes(_WALL.encode()), Grid(3, 3).encode()[0, 0].tobytes(), bytes(3)
_CARRIED_INDEX, _OUTSIDE_INDEX, _UNSEEN_INDEX = -3, -2, -1
_to_pixel = cache(bytes)
_is_fast_view_exact: dict[str, bool] = {}

type _Selector = Callable[[Sequence[Any]], tuple[Any, ...]]
type SuccessRule = Callable[[], bool]
"""Whether an episode that has just terminated is a success."""


class _SceneWrapper(FullyObsWrapper):
    def observation(self, obs: dict[str, Any]) -> dict[str, Any]:
        return obs | {"image": env_to_scene(self.unwrapped, obs["image"])}


def make_reference_env(task: Task, view: str | None, *, render: bool = False) -> Any:
    env = make_env(task, render=render)
    return FullyObsWrapper(env) if view == "full" else _SceneWrapper(env) if view == "scene" else env


def make_batched_reference(
    task: Task,
    seeds: Sequence[int],
    vocabulary: Vocabulary,
    view: str | None = None,
    reward_threshold: float | None = None,
    *,
    fast_view: bool = False,
) -> ReferenceEnv:
    """`reward_threshold` classifies an episode whose state and `info` do not define success."""

    def start_episode(seed: int) -> ReferenceEpisode:
        env = make_reference_env(task, view)
        if fast_view:
            _enable_fast_view(env.unwrapped)
        first_step = reset_with_info(env, seed)
        return ReferenceEpisode(env, *first_step, partial(classify, env.unwrapped, make_success_rule(env.unwrapped)))

    def classify(env: Any, rule: SuccessRule | None, episode_return: float, terminated: bool, info: Any) -> int:
        is_success = None
        if task.success_threshold is not None:
            is_success = episode_return >= task.success_threshold
        elif "is_success" in info:
            is_success = bool(info["is_success"])
        elif rule:
            is_success = terminated and rule()
        elif reward_threshold is not None:
            is_success = episode_return >= reward_threshold
        outcome = get_outcome(is_success, terminated)
        return LAVA if outcome == FAILURE and _get_cell_type(env) == "lava" else outcome

    def stack(episodes: list[ReferenceEpisode], observations: list[Any], step_count: int) -> Observations:
        image_space = Box(episodes[0].env.observation_space["image"].shape, "uint8", 0, 255)
        return (
            stack_observations([row["image"] for row in observations], image_space, task.env, step_count),
            stack_observations([row["direction"] for row in observations], _DIRECTION_SPACE, task.env, step_count),
            np.array([vocabulary.encode(row["mission"]) for row in observations], np.int32),
        )

    return ReferenceEnv(task, seeds, start_episode, stack)


def compare_on_actions(first: BatchedEnv, second: BatchedEnv, actions: np.ndarray) -> int | None:
    """Return the step at which the envs first differ. `actions` is indexed by slot and step."""
    return find_first_difference(first, second, lambda env: actions[env.active, env.step_count], actions.shape[1])


def make_success_rule(env: Any) -> SuccessRule | None:
    """For the episode that an unwrapped environment has just started. None without a mission or a goal cell."""
    if isinstance(env, RoomGridLevel):
        return _record_verifier_status(vars(env)["instrs"])
    for env_class, is_complete in _MISSIONS.items():
        if isinstance(env, env_class):
            env.__class__ = _add_mixin(env.__class__, _ActionRecorder)
            return lambda: _get_cell_type(env) == "goal" or bool(is_complete(env, env.last_base_action))
    if any(cell is not None and cell.type == "goal" for cell in env.grid.grid):
        return lambda: _get_cell_type(env) == "goal"
    return None


@lru_cache(128)
def _add_mixin(env_class: type, mixin: type) -> type:
    """The mixin precedes only `MiniGridEnv` in the subclass's MRO, so a task's `super()` calls reach it too."""
    return env_class if issubclass(env_class, mixin) else type(env_class.__name__, (env_class, mixin), {})


class _ActionRecorder(MiniGridEnv):
    last_base_action: Any = None
    """The action that `MiniGridEnv.step` received, after any wrapper or subclass has mapped it."""

    def step(self, action: Any) -> Any:
        self.last_base_action = action
        return super().step(action)


def _record_verifier_status(instruction: Any) -> SuccessRule:
    """BabyAI's verifier is stateful, so its last status is recorded instead of verifying again."""
    verify, status = instruction.verify, None

    def record_status(action: int) -> Any:
        nonlocal status
        status = verify(action)
        return status

    instruction.verify = record_status
    return lambda: status == "success"


def _get_cell_type(env: Any) -> str | None:
    """Return the type of the object at the agent's position."""
    cell = env.grid.get(*env.agent_pos)
    return None if cell is None else cell.type


def _is_object(cell: Any, object_type: str, color: str) -> bool:
    return cell is not None and (cell.type, cell.color) == (object_type, color)


def _list_neighbors(env: Any) -> list[tuple[int, int]]:
    x, y = env.agent_pos
    return [(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)]


def _is_beside_door(env: Any, action: int) -> bool:
    return action == env.actions.done and tuple(env.target_pos) in _list_neighbors(env)


def _is_beside_object(env: Any, action: int) -> bool:
    cells = (env.grid.get(*position) for position in _list_neighbors(env))
    return action == env.actions.done and any(_is_object(cell, env.targetType, env.target_color) for cell in cells)


def _is_dropped_near_target(env: Any, action: int) -> bool:
    is_dropped = env.carrying is None and _is_object(env.grid.get(*env.front_pos), env.move_type, env.moveColor)
    has_target = _is_object(env.grid.get(*env.target_pos), env.target_type, env.target_color)
    return action == env.actions.drop and is_dropped and has_target and abs(env.front_pos - env.target_pos).max() <= 1


_PICKUP_CLASSES = (envs.BlockedUnlockPickupEnv, envs.KeyCorridorEnv, ObstructedMazeEnv, envs.UnlockPickupEnv)
_MISSIONS: dict[Any, Callable[[Any, int], bool]] = {
    _PICKUP_CLASSES: lambda env, _: env.carrying is env.obj,
    envs.FetchEnv: lambda env, _: _is_object(env.carrying, env.targetType, env.targetColor),
    envs.GoToDoorEnv: _is_beside_door,
    envs.GoToObjectEnv: _is_beside_object,
    envs.MemoryEnv: lambda env, _: tuple(env.agent_pos) == env.success_pos,
    envs.PutNearEnv: _is_dropped_near_target,
    envs.RedBlueDoorEnv: lambda env, _: env.red_door.is_open and env.blue_door.is_open,
    envs.UnlockEnv: lambda env, _: env.door.is_open,
}


def has_exact_fast_view(task: Task) -> bool:
    """Whether the task can use the fast view, and it equals Minigrid's under random actions. The result is cached."""
    if (key := repr(task)) not in _is_fast_view_exact:
        with make_env(task) as env:
            is_exact = _enable_fast_view(env.unwrapped)
            actions = np.random.default_rng(0).integers(env.action_space.n, size=(VERIFIED_SEEDS, VERIFIED_STEPS))
        make = partial(make_batched_reference, task, range(VERIFIED_SEEDS), Vocabulary())
        _is_fast_view_exact[key] = is_exact and compare_on_actions(make(fast_view=True), make(), actions) is None
    return _is_fast_view_exact[key]


def _enable_fast_view(env: Any) -> bool:
    """Return False, and change nothing, if the task overrides Minigrid's view or its class cannot be subclassed."""
    if any(getattr(getattr(env, name), "__func__", None) is not vars(MiniGridEnv)[name] for name in _VIEW_METHODS):
        return False
    try:
        env.__class__ = _add_mixin(env.__class__, _FastView)
    except TypeError:
        return False
    return True


class _FastView(MiniGridEnv):
    """Minigrid slices, rotates and masks a grid at every step. This caches the cell indices and the visibility mask."""

    def gen_obs(self) -> dict[str, Any]:
        if type(self.grid) is Grid and "get" not in vars(self.grid):
            try:
                return {"image": _encode_view(self), "direction": self.agent_dir, "mission": self.mission}
            except TypeError:
                pass  # An object's encoding is not hashable, such as a list.
        return super().gen_obs()


def _encode_view(env: Any) -> np.ndarray:
    grid, size = env.grid, env.agent_view_size
    select_cells, inside_mask = _get_cell_selector(grid.width, grid.height, size, *env.agent_pos, env.agent_dir)
    cells = select_cells(grid.grid)
    transparency = None if env.see_through_walls else tuple([cell is None or cell.see_behind() for cell in cells])
    pixels = [_EMPTY if cell is None else _to_pixel(cell.encode()) for cell in cells]
    pixels += (_to_pixel(env.carrying.encode()) if env.carrying else _EMPTY, _OUTSIDE, _UNSEEN)
    select_pixels = _get_pixel_selector(size, inside_mask, transparency)
    return np.ndarray((size, size, 3), np.uint8, bytearray().join(select_pixels(pixels)))


@lru_cache(1 << 14)
def _get_cell_selector(width: int, height: int, size: int, x: int, y: int, direction: int) -> tuple[_Selector, bytes]:
    """Return a selector of the grid's cells in view, in column order, and the mask of view positions in the grid."""
    forward_x, forward_y = DIR_TO_VEC[direction].tolist()
    side, depth = np.indices((size, size)).reshape(2, -1) - [[size // 2], [size - 1]]
    xs, ys = x - depth * forward_x - side * forward_y, y - depth * forward_y + side * forward_x
    is_inside = (xs >= 0) & (xs < width) & (ys >= 0) & (ys < height)
    return itemgetter(*(ys * width + xs)[is_inside].tolist()), is_inside.tobytes()


@lru_cache(1 << 14)
def _get_pixel_selector(size: int, inside_mask: bytes, transparency: tuple[bool, ...] | None) -> _Selector:
    """Return a selector of each view position's pixel: a visible cell's, or one of the three that follow those."""
    is_inside, agent = np.frombuffer(inside_mask, bool), (size // 2, size - 1)
    indices = np.where(is_inside, is_inside.cumsum() - 1, _OUTSIDE_INDEX).reshape(size, size)
    indices[agent] = _CARRIED_INDEX
    if transparency is not None:
        occluders, is_transparent = Grid(size, size), iter(transparency)
        columns = [None if inside and next(is_transparent) else _WALL for inside in inside_mask]
        occluders.grid = [cell for y in range(size) for cell in columns[y::size]]
        indices[~occluders.process_vis(agent)] = _UNSEEN_INDEX
    return itemgetter(*indices.ravel().tolist())
