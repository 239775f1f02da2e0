"""Reconstructs an episode from its recorded actions, for the replay page and for GIFs."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from gridarena.evaluator.envs.minigrid import cells
from gridarena.evaluator.envs.minigrid.env import MinigridKernelEnv, encode_grid, get_initial_states
from gridarena.evaluator.envs.minigrid.layout import CARRYING, DIRECTION, X, Y
from gridarena.evaluator.envs.suite import Animation, Suite

_MAX_CELLS = 10_000_000
"""Summed over the frames of one replay."""
_MAX_RENDERED_STEPS, _FRAME_MILLISECONDS, _MAX_TILE_PIXELS, _MAX_FRAME_PIXELS = 200, 200, 32, 1024


class Frame(NamedTuple):
    grid: np.ndarray
    """The whole grid without the agent, in Minigrid's encoding."""
    position: tuple[int, int]
    direction: int
    carrying: tuple[int, int, int] | None
    view: np.ndarray
    action: int | None
    """The preceding action. None in the first frame."""
    reward: float


class Replay(NamedTuple):
    mission: str
    frames: list[Frame]


def replay_episode(suite: Suite, index: int, actions: bytes) -> Replay:
    """On a very large grid, the result has only the first steps."""
    actions = actions[: _MAX_CELLS // prod(suite.spaces.select_view("full").parts[0].shape[:2])]
    if (states := get_initial_states(suite)) is not None:
        indices = states.state_indices[[index]]
        frames = list(_iter_kernel_frames(MinigridKernelEnv(states.params, states.take(indices)), actions))
        return Replay(states.missions[states.mission_indices[indices[0]]], frames)
    from gridarena.evaluator.envs.factory import make_env, reset_env

    env = make_env(suite.task)
    observation = reset_env(env, int(suite.seeds[index]))
    replay = Replay(observation["mission"], [_capture_frame(env.unwrapped, observation, None, 0.0)])
    for action in actions:
        observation, reward, *_ = env.step(action)
        replay.frames.append(_capture_frame(env.unwrapped, observation, action, float(reward)))
    return replay


def serialize_replay(replay: Replay) -> dict[str, Any]:
    """Return JSON data in which each frame lists only the cells that differ from the previous frame."""
    width, height, _ = replay.frames[0].grid.shape
    previous, frames = np.full((width, height, 3), -1), []
    for frame in replay.frames:
        is_changed, previous = (frame.grid != previous).any(axis=2), frame.grid
        frames.append(
            {
                "changes": np.hstack([np.argwhere(is_changed), frame.grid[is_changed]]).tolist(),
                "position": list(frame.position),
                "direction": frame.direction,
                "carrying": frame.carrying and [int(channel) for channel in frame.carrying],
                "view": frame.view.ravel().tolist(),
                "action": frame.action,
                "reward": frame.reward,
            }
        )
    size = {"width": width, "height": height, "view_size": len(replay.frames[0].view)}
    return {"mission": replay.mission, **size, "frames": frames}


def render_episode(suite: Suite, index: int, actions: bytes) -> Animation:
    from minigrid.core.grid import Grid

    frames = replay_episode(suite, index, actions[:_MAX_RENDERED_STEPS]).frames
    tile_size = max(1, min(_MAX_TILE_PIXELS, _MAX_FRAME_PIXELS // max(frames[0].grid.shape)))
    images = (Grid.decode(frame.grid)[0].render(tile_size, frame.position, frame.direction) for frame in frames)
    return Animation(images, _FRAME_MILLISECONDS)


def _iter_kernel_frames(env: MinigridKernelEnv, actions: bytes) -> Iterator[Frame]:
    (views, *_), state, slots = env.reset(), env.states[0], env.active
    for action in [None, *actions]:
        if action is not None:
            env.step(np.array([action]))
            views = env.observe(slots)[0]
        carrying = None if state[CARRYING] == cells.EMPTY else cells.CELLS[state[CARRYING]][:3]
        grid, position = encode_grid(env.params, state), (int(state[X]) - 1, int(state[Y]) - 1)
        yield Frame(grid, position, int(state[DIRECTION]), carrying, views[0].copy(), action, env.rewards.item(0))


def _capture_frame(env: Any, observation: dict[str, Any], action: int | None, reward: float) -> Frame:
    position = (int(env.agent_pos[0]), int(env.agent_pos[1]))
    carrying = env.carrying.encode() if env.carrying else None
    return Frame(env.grid.encode(), position, int(env.agent_dir), carrying, observation["image"], action, reward)
