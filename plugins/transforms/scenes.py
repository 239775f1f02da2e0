"""Scenes, and their rendering as Minigrid's RGBImgPartialObsWrapper and RGBImgObsWrapper do it.

A scene is an image of cell codes that also says which cells are highlighted and where the agent stands. Both are stored
in the unused bits of each cell's state.
"""

from functools import cache
from itertools import product
from typing import Any

import numpy as np

from gridarena.plugins.errors import AgentError
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.arrays import Constant, cast, get_namespace, permute

CODE_LIMITS = (11, 6, 64)
"""The exclusive upper bounds of a cell's object, colour and state in a scene."""
_STATE_MASK, _HIGHLIGHT, _AGENT_SHIFT = 3, 4, 3
"""The bits of a state from `_AGENT_SHIFT` upward hold the agent's direction plus one, or 0 where it is absent."""
_UNSEEN, _EMPTY, _FLOOR, _DOOR, _GOAL, _LAVA, _AGENT = 0, 1, 3, 4, 8, 9, 10
_AGENT_FACING_UP = 3 + 1 << _AGENT_SHIFT
_HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))

type Cell = tuple[int, int, int]


def get_required_view(options: Options) -> str | None:
    """Return the view that a task must supply. Rendering the full grid needs a scene, not only its image."""
    return "scene" if options.view == "full" and options.encoding in ("pixels", "scene") else options.view


def env_to_scene(env: Any, view: np.ndarray) -> np.ndarray:
    """Return the full grid of a reference environment, highlighted where `view` shows it."""
    return grid_to_scene(env.grid.encode(), np.array(env.agent_pos), int(env.agent_dir), view, env.highlight)


def grid_to_scene(
    scene: np.ndarray, position: np.ndarray, direction: int, view: np.ndarray, highlights: bool
) -> np.ndarray:
    """Convert an encoded grid into a scene, in place."""
    size, ahead, right = len(view), _HEADINGS[direction], _HEADINGS[(direction + 1) % 4]
    side, depth = np.nonzero(view[..., 0] != _UNSEEN)
    visible = position + np.outer(size - 1 - depth, ahead) + np.outer(side - size // 2, right)
    x, y = visible[((visible >= 0) & (visible < scene.shape[:2])).all(axis=1)].T
    scene[x, y, 2] |= _HIGHLIGHT * highlights
    scene[(*position, 2)] |= direction + 1 << _AGENT_SHIFT
    return scene


def list_possible_cells(view: str | None) -> list[Cell]:
    """Return every cell that Minigrid's own objects can produce in `view`."""
    cells = [(_EMPTY, 0, 0)]
    cells += [(kind, colour, 0) for kind in range(_EMPTY + 1, _AGENT) for colour in range(CODE_LIMITS[1])]
    cells += [(_DOOR, colour, state) for colour in range(CODE_LIMITS[1]) for state in (1, 2)]
    if view != "scene":
        return cells + ([(_AGENT, 0, direction) for direction in range(4)] if view == "full" else [(_UNSEEN, 0, 0)])
    walkable = [cell for cell in cells if cell[0] in (_EMPTY, _FLOOR, _DOOR, _GOAL, _LAVA) and not cell[2]]
    cells += [(kind, colour, direction + 1 << _AGENT_SHIFT) for kind, colour, _ in walkable for direction in range(4)]
    return [(kind, colour, state | bit) for (kind, colour, state), bit in product(cells, (0, _HIGHLIGHT))]


def render_pixels(images: Any, tile_size: int, *, is_full: bool) -> Any:
    """Render a batch of partial views, or of scenes if `is_full`, as uint8 of shape (n, x, y, 3)."""
    count, width, height = images.shape[:3]
    images = cast(images, np.int32)
    kinds, colours, states = (images[..., channel] for channel in range(3))
    if not is_full:
        # In its own view the agent is in the middle of the last row and faces up, and all that it sees is highlighted.
        states = states + (kinds != _UNSEEN) * _HIGHLIGHT + _create_agent_mask(int(width), int(height)).get_like(images)
    if get_namespace(images) is np:
        codes, indices = np.unique(kinds << 16 | colours << 8 | states, return_inverse=True)
        tiles = np.stack([_render_tile(*code.to_bytes(3), tile_size) for code in codes.tolist()])[indices]
    else:
        # Finding the distinct cells would synchronise with the host, so all possible ones are rendered in advance.
        atlas, atlas_indices = (constant.get_like(images) for constant in _create_atlas(tile_size, is_full))
        codes = kinds.clamp(max=CODE_LIMITS[0]) * (CODE_LIMITS[1] + 1) + colours.clamp(max=CODE_LIMITS[1])
        tiles = atlas[atlas_indices[cast(codes * 256 + states, np.int64)]]
    return permute(tiles, (0, 1, 4, 2, 3, 5)).reshape(count, width * tile_size, height * tile_size, 3)


@cache
def _create_agent_mask(width: int, height: int) -> Constant:
    mask = np.zeros((width, height), np.int32)
    mask[width // 2, -1] = _AGENT_FACING_UP
    return Constant(mask)


@cache
def _create_atlas(tile_size: int, is_full: bool) -> tuple[Constant, Constant]:
    """Return the tiles, and each cell's index among them. That of an unknown cell is out of range."""
    cells = list_possible_cells("scene" if is_full else "partial")
    if not is_full:
        cells = [
            (kind, colour, state | (kind != _UNSEEN) * _HIGHLIGHT | agent)
            for (kind, colour, state), agent in product(cells, (0, _AGENT_FACING_UP))
        ]
    indices = np.full((CODE_LIMITS[0] + 1, CODE_LIMITS[1] + 1, 256), len(cells))
    indices[tuple(np.transpose(cells))] = np.arange(len(cells))
    return Constant(np.stack([_render_tile(*cell, tile_size) for cell in cells])), Constant(indices.ravel())


@cache
def _render_tile(kind: int, colour: int, state: int, size: int) -> np.ndarray:
    # Only agents that take pixels need Minigrid, which is slow to import.
    from minigrid.core.grid import Grid
    from minigrid.core.world_object import WorldObj

    try:
        world_object = WorldObj.decode(kind, colour, state & _STATE_MASK)
    except KeyError, AssertionError:
        raise AgentError(f"it takes pixels, and Minigrid cannot render object {kind}.") from None
    direction = (state >> _AGENT_SHIFT) - 1
    tile = Grid.render_tile(world_object, direction if direction >= 0 else None, bool(state & _HIGHLIGHT), size)
    return tile.astype(np.uint8)
