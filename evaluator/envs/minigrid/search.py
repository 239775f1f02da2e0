"""Breadth-first search over an episode's full state."""

import numpy as np

from gridarena.evaluator.envs.minigrid.layout import ACTION_COUNT, EnvParams
from gridarena.evaluator.envs.minigrid.rules import advance, get_episode_params
from gridarena.evaluator.envs.outcomes import RUNNING, SUCCESS
from gridarena.evaluator.kernels.jit import compile_kernel
from gridarena.evaluator.kernels.row_table import RowTable, copy_row, find_or_add

MAX_TABLE_BYTES = 256 << 20
"""A state holds the whole grid, so a limit on the number of states does not bound the memory."""

_NO_SOLUTION, _TABLE_FULL = -1, -2


class SearchLimitError(Exception):
    """The search would exceed its limit of states or of bytes."""


class BreadthFirstSearch:
    def __init__(self, params: EnvParams, state_bytes: int, max_states: int) -> None:
        self.states_visited = 0
        self._params, self._max_states = params, min(max_states, MAX_TABLE_BYTES // state_bytes)
        self._table = RowTable(state_bytes // 8)
        self._table.reserve(256)

    def find_shortest_solution(self, initial_state: np.ndarray) -> list[int] | None:
        """Return the shortest action sequence that succeeds within the time limit, or None."""
        last, _, links = self._run(initial_state[None], stops_at_success=True)
        if last == _NO_SOLUTION:
            return None
        actions = []
        while last:
            last, action, _ = links[last].tolist()
            actions.append(action)
        return actions[::-1]

    def find_reachable_states(self, initial_states: np.ndarray) -> np.ndarray:
        """Return every reachable non-terminal state. The next search overwrites the result."""
        _, count, _ = self._run(initial_states, stops_at_success=False)
        return self._table.rows[:count].view(np.uint8)

    def _run(self, initial_states: np.ndarray, *, stops_at_success: bool) -> tuple[int, int, np.ndarray]:
        table, words, scratch = self._table, initial_states.view(np.uint64), initial_states[0].copy()
        table.reserve(len(initial_states))
        while True:
            table.slots.fill(0)
            links = np.empty((len(table.rows), 3), np.int32)
            last, visited = _search(self._params, words, scratch, table.rows, table.slots, links, stops_at_success)
            self.states_visited += visited
            if last != _TABLE_FULL:
                return last, visited, links
            if len(table.rows) >= self._max_states:
                raise SearchLimitError
            table.reserve(len(table.rows) + 1)


@compile_kernel
def _search(
    params: EnvParams,
    initial_states: np.ndarray,
    scratch: np.ndarray,
    stored: np.ndarray,
    slots: np.ndarray,
    links: np.ndarray,
    stops_at_success: bool,
) -> tuple[int, int]:
    """Fill `links` with each state's parent, action and depth. Return the solution's last link and the state count."""
    words, parent, count = scratch.view(np.uint64), 0, 0
    max_steps = get_episode_params(params, scratch).max_steps
    for row in range(len(initial_states)):
        links[count, 2] = 0
        count += find_or_add(stored, slots, count, initial_states[row]) == count
    while parent < count and links[parent, 2] < max_steps:
        if count + ACTION_COUNT > len(stored):
            return _TABLE_FULL, count
        changed = True
        for action in range(ACTION_COUNT):
            if changed:
                copy_row(stored[parent], words)
            outcome, changed = advance(params, scratch, action)
            links[count, 0], links[count, 1], links[count, 2] = parent, action, links[parent, 2] + 1
            if outcome == SUCCESS and stops_at_success:
                return count, count
            if changed and outcome == RUNNING and find_or_add(stored, slots, count, words) == count:
                count += 1
        parent += 1
    return _NO_SOLUTION, count
