"""An episode's whole state as one row of bytes: a header, the grid, then the data of the task's rule.

Equal rows are equal states, which is all that deduplication, cycle detection and the solver need. The grid is stored in
column order and padded with walls, which Minigrid shows beyond the edge. Coordinates are thus Minigrid's plus one.

To give a new task a kernel, add its rule to `rules` and its target to `capture`.
"""

from typing import NamedTuple

LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE, DONE = range(7)
ACTION_COUNT = 7

X, Y, DIRECTION, CARRYING, TARGET = range(5)
"""The four bytes at TARGET describe the mission. Each rule interprets them differently."""
GRID = 8

MAX_SIDE = 253
MAX_VIEW = 61

(
    PLAIN,
    PICK_UP_TARGET,
    UNLOCK,
    FETCH,
    GO_TO_DOOR,
    GO_TO_OBJECT,
    MEMORY,
    PUT_NEAR,
    RED_THEN_BLUE,
    OBSTACLES,
    INSTRUCTION,
) = range(11)

RNG_BYTES = 40

PER_EPISODE_LIMIT = 0
"""As `EnvParams.max_steps`: each episode has its own time limit, in the last four bytes of its row."""


class UnsupportedTaskError(Exception):
    """The kernels cannot reproduce this task exactly."""


class EnvParams(NamedTuple):
    """The constants that all episodes of a task share. Suites store them in this order."""

    rule: int
    width: int
    height: int
    view_size: int
    sees_through_walls: int
    max_steps: int
    """May be `PER_EPISODE_LIMIT`, which `rules.get_episode_params` resolves."""

    @property
    def is_deterministic(self) -> bool:
        return self.rule != OBSTACLES
