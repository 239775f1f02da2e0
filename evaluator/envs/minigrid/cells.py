"""Every object that a grid can contain, indexed so that a cell is one byte and its behaviour a table look-up.

Stored suites contain these indices, so new objects must be appended to `CELLS`.
"""

from typing import NamedTuple

import numpy as np

# Minigrid's own encoding.
EMPTY_KIND, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA, AGENT = range(1, 11)
OPEN, CLOSED, LOCKED = range(3)
COLOURS = range(6)
GREY = 5


class Cell(NamedTuple):
    kind: int
    colour: int = 0
    state: int = 0
    is_target: bool = False
    """Marks the object that the mission says to pick up, also while it is carried."""
    contains: Cell | None = None


_PORTABLE = (KEY, BALL, BOX)
CELLS = [
    Cell(EMPTY_KIND),
    *(Cell(kind, colour) for kind in (WALL, FLOOR, GOAL, LAVA, *_PORTABLE) for colour in COLOURS),
    *(Cell(DOOR, colour, state) for colour in COLOURS for state in (OPEN, CLOSED, LOCKED)),
    *(Cell(kind, colour, is_target=True) for kind in _PORTABLE for colour in COLOURS),
    *(Cell(BOX, box, contains=Cell(kind, colour)) for box in COLOURS for kind in _PORTABLE for colour in COLOURS),
]
CODES = {cell: code for code, cell in enumerate(CELLS)}
EMPTY = CODES[Cell(EMPTY_KIND)]
OUTSIDE = CODES[Cell(WALL, GREY)]
OPAQUE_BIT = 24


def _toggle(cell: Cell) -> Cell:
    if cell.kind == DOOR:
        return cell._replace(state=CLOSED if cell.state == OPEN else OPEN)
    if cell.kind == BOX:
        return cell.contains or Cell(EMPTY_KIND)
    return cell


def _encode_pixel(cell: Cell) -> int:
    opaque = cell.kind == WALL or cell.state != OPEN
    return cell.kind | cell.colour << 8 | cell.state << 16 | opaque << OPAQUE_BIT


def _is_walkable(cell: Cell) -> bool:
    return cell.kind in (EMPTY_KIND, FLOOR, GOAL, LAVA) or (cell.kind == DOOR and cell.state == OPEN)


KIND = np.array([cell.kind for cell in CELLS], np.uint8)
IS_WALKABLE = np.array([_is_walkable(cell) for cell in CELLS])
IS_PORTABLE = np.array([cell.kind in _PORTABLE for cell in CELLS])
IS_TARGET = np.array([cell.is_target for cell in CELLS])
TOGGLED = np.array([CODES[_toggle(cell)] for cell in CELLS], np.uint8)
KEY_NEEDED = np.array([CODES[Cell(KEY, cell.colour)] if cell.state == LOCKED else EMPTY for cell in CELLS], np.uint8)
APPEARANCE = np.array([CODES[Cell(*cell[:3])] for cell in CELLS], np.uint8)
"""The same object without its contents or mark."""
PIXEL = np.array([_encode_pixel(cell) for cell in CELLS], np.uint32)
"""The three bytes of an observation, then the opaque bit."""
