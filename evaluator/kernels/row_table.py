"""A hash table that indexes distinct rows of uint64 words in order of insertion."""

import numpy as np

from gridarena.evaluator.kernels.jit import compile_inline, compile_kernel, to_signed
from gridarena.evaluator.kernels.rng import GAMMA


def pad_to_words(size: int) -> int:
    """Rows are hashed and compared eight bytes at a time."""
    return (size + 7) // 8 * 8


class RowTable:
    def __init__(self, width: int) -> None:
        self.count = 0
        self.rows = np.empty((0, width), np.uint64)
        self.slots = np.zeros(0, np.int32)
        """Open addressing. A slot holds a row's index plus one, or 0."""

    def reserve(self, capacity: int) -> None:
        if capacity <= len(self.rows):
            return
        stored = self.rows[: self.count]
        capacity = 1 << capacity.bit_length()
        self.rows = np.empty((capacity, stored.shape[1]), np.uint64)
        self.slots = np.zeros(2 * capacity, np.int32)
        self.count = 0
        self.add_rows(stored)

    def add_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's index, and the positions in `rows` of those that were new."""
        self.reserve(self.count + len(rows))
        indices, new_positions = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
        previous_count, self.count = (
            self.count,
            _add_rows(self.rows, self.slots, self.count, rows, indices, new_positions),
        )
        return indices, new_positions[: self.count - previous_count]


@compile_kernel
def _add_rows(
    stored: np.ndarray, slots: np.ndarray, count: int, rows: np.ndarray, indices: np.ndarray, new_positions: np.ndarray
) -> int:
    previous_count = count
    for position in range(len(rows)):
        indices[position] = find_or_add(stored, slots, count, rows[position])
        if indices[position] == count:
            new_positions[count - previous_count] = position
            count += 1
    return count


@compile_inline
def find_or_add(stored: np.ndarray, slots: np.ndarray, count: int, row: np.ndarray) -> int:
    """Return the row's index. A new row is stored at the index `count`."""
    digest = np.uint64(0)
    for word in row:
        digest = (digest ^ word) * GAMMA
        digest ^= digest >> np.uint64(32)
    slot = to_signed(digest * GAMMA >> np.uint64(32)) & len(slots) - 1
    while slots[slot]:
        if are_equal(stored[slots[slot] - 1], row):
            return slots[slot] - 1
        slot = slot + 1 & len(slots) - 1
    slots[slot] = count + 1
    copy_row(row, stored[count])
    return count


@compile_inline
def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    for index in range(len(first)):  # noqa: SIM110  Numba has no generator expressions
        if first[index] != second[index]:
            return False
    return True


@compile_inline
def copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]
