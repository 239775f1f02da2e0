"""Converts a transform of Minigrid's observations into a lookup table, by probing it.

Most preprocessing is written in NumPy, which torch cannot trace, but is separable: each value of the input depends on
one source, which is a cell, the direction or the mission of one frame. The table is an equivalent transform that can be
traced.
"""

import copy
from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import numpy as np

from gridarena.plugins.transforms.arrays import (
    Constant,
    cast,
    get_namespace,
    iter_arrays,
    map_arrays,
    permute,
    to_arrays,
)
from gridarena.plugins.transforms.layouts import DIRECTION_COUNT
from gridarena.plugins.transforms.pipeline import FrameStack, Transform
from gridarena.plugins.transforms.scenes import CODE_LIMITS, Cell, list_possible_cells

_CODE_STRIDES = (CODE_LIMITS[1] * CODE_LIMITS[2], CODE_LIMITS[2], 1)
_RANDOM_TRIAL_COUNT = 200
_OTHER_MISSIONS = ("go to the red door", "pick up a blue key and put it next to the green ball")
_MAX_BLOCKS, _MAX_BLOCK_WIDTH = 64, 64


class NotSeparableError(Exception):
    """Some value of the input depends on more than one source."""


def create_lookup_transform(
    transform: Transform, example: dict[str, Any], missions: Sequence[str], view: str | None
) -> tuple[Transform, bool]:
    """Tabulate `transform`.

    Args:
        transform: The transform to probe.
        example: A real observation, whose mission is `missions[0]`.
        missions: The missions to tabulate.
        view: The view that `example` shows.

    Returns:
        A transform to a tuple of flat float32 inputs, which takes a mission as its index in `missions`, and whether
        it reads the direction. A direction or mission that it does not read may be left out of its observations.

    Raises:
        NotSeparableError: No table is equivalent to `transform`.
    """
    prober = _Prober(transform, example["image"].shape, missions, list_possible_cells(view))
    table, sources = prober.build_table()
    prober.verify(table, sources)
    # An unsupported cell gets a row beyond the table, so that the exported file fails where the original does.
    cell_rows = np.full(CODE_LIMITS[0] * _CODE_STRIDES[0], len(table))
    cell_rows[prober.cells[1:] @ _CODE_STRIDES] = np.arange(1, len(prober.cells))
    used_sources = sources[np.ptp(table[1:], axis=0) > 0] % prober.source_count
    distinct_columns, columns = np.unique(table, axis=1, return_inverse=True)
    lookup = TableLookup(distinct_columns, sources, columns.ravel(), prober.cell_count, prober.input_sizes)
    reads_direction = bool((used_sources == prober.cell_count).any())
    if stack := transform.frame_stack:
        frame_stack = FrameStack(stack.size, pads_with_zeros=stack.pads_with_zeros)
        return Transform((_RowEncoder(cell_rows),), frame_stack, (lookup,)), reads_direction
    return Transform((_RowEncoder(cell_rows), lookup)), reads_direction


def depends_on_mission(transform: Transform, example: dict[str, Any], missions: Sequence[str]) -> bool:
    """Return whether the input changes with the mission, among `missions` and those of other tasks."""

    def compute_input(mission: str) -> list[bytes]:
        value = transform.start_episode()(copy.deepcopy(example) | {"mission": mission})
        return [array.tobytes() for array in iter_arrays(to_arrays(value))]

    expected = compute_input(example["mission"])
    try:
        return any(compute_input(mission) != expected for mission in (*missions, *_OTHER_MISSIONS))
    except Exception:  # The author's code fails on another mission, so it reads the mission.
        return True


class _RowEncoder:
    """Maps observations to the table's row for each source: the cells, then the direction, then the mission."""

    def __init__(self, cell_rows: np.ndarray) -> None:
        self._cell_rows = Constant(cell_rows)
        # ONNX Runtime multiplies floats many times faster than integers, and these products are exact.
        self._strides = Constant(np.array(_CODE_STRIDES, np.float32)[:, None])

    def __call__(self, observations: Any) -> Any:
        images = observations["image"]
        codes = cast(images.reshape(-1, 3), np.float32) @ self._strides.get_like(images)
        rows = self._cell_rows.get_like(images)[cast(codes.reshape(len(images), -1), np.int64)]
        # A missing source is derived from the image, because ONNX batching needs a row of it for each observation.
        others = [
            cast(observations[name], np.int64)[:, None] + 1 if name in observations else rows[:, :1] * 0 + 1
            for name in ("direction", "mission")
        ]
        return get_namespace(rows).concat([rows, *others], axis=1)


class TableLookup:
    """Value `i` of the flattened inputs is `table[rows[sources[i]], columns[i]]`. Row 0 is for a frame of zeros."""

    def __init__(
        self, table: np.ndarray, sources: np.ndarray, columns: np.ndarray, cell_count: int, input_sizes: Sequence[int]
    ) -> None:
        self._input_ranges = list(pairwise([0, *accumulate(input_sizes)]))
        self._width, self._table = table.shape[1], Constant(table.ravel())
        self._sources, self._columns = Constant(sources), Constant(columns)
        # ONNX Runtime gathers single values more slowly than it runs a network, so regular parts are copied by rows.
        self._blocks = [
            (block, Constant(table[:, block.columns]), Constant(block.sources))
            for block in find_blocks(table, sources, columns, cell_count) or ()
        ]

    def __call__(self, rows: Any) -> tuple[Any, ...]:
        rows = rows.reshape(len(rows), -1)
        if self._blocks:
            values = get_namespace(rows).concat([_read_block(rows, *block) for block in self._blocks], axis=1)
        else:
            offsets = (rows * self._width)[:, self._sources.get_like(rows)]
            values = self._table.get_like(rows)[offsets + self._columns.get_like(rows)]
        if len(self._input_ranges) == 1:
            return (values,)
        return tuple(values[:, start:stop] for start, stop in self._input_ranges)


class Block(NamedTuple):
    """Consecutive values of the input: the same columns of the table for each of several sources."""

    sources: np.ndarray
    columns: np.ndarray
    is_channels_first: bool

    @property
    def size(self) -> int:
        return len(self.sources) * len(self.columns)


def find_blocks(table: np.ndarray, sources: np.ndarray, columns: np.ndarray, cell_count: int) -> list[Block] | None:
    """Partition the input into blocks. Return None if that takes too many, as when each cell has its own statistics."""
    # A constant value may be read from any source.
    sources, blocks = np.where(np.ptp(table, axis=0)[columns] == 0, -1, sources), list[Block]()
    while len(columns):
        if len(blocks) == _MAX_BLOCKS:
            return None
        other_sources = np.flatnonzero((sources >= 0) & (sources != sources[(sources >= 0).argmax()]))
        run_length = int(other_sources[0]) if len(other_sources) else len(sources)
        widths = [*range(1, min(run_length, _MAX_BLOCK_WIDTH)), run_length]
        candidates = [_match_channels_last(sources, columns, width) for width in widths]
        block = max([*candidates, _match_channels_first(sources, columns, cell_count)], key=lambda block: block.size)
        blocks.append(block)
        sources, columns = sources[block.size :], columns[block.size :]
    return blocks


def _read_block(rows: Any, block: Block, table: Constant, sources: Constant) -> Any:
    start, count = int(block.sources[0]), len(block.sources)
    is_contiguous = block.sources.tolist() == list(range(start, start + count))
    values = table.get_like(rows)[rows[:, slice(start, start + count) if is_contiguous else sources.get_like(rows)]]
    return (permute(values, (0, 2, 1)) if block.is_channels_first else values).reshape(len(rows), -1)


def _match_channels_last(sources: np.ndarray, columns: np.ndarray, width: int) -> Block:
    sources, columns = _split_rows(sources, width), _split_rows(columns, width)
    source = sources.max(axis=1, keepdims=True)
    count = _count_leading_matches((columns == columns[0]) & ((sources == source) | (sources < 0)))
    return Block(source[:count, 0].clip(0), columns[0], False)


def _match_channels_first(sources: np.ndarray, columns: np.ndarray, cell_count: int) -> Block:
    sources, columns = _split_rows(sources, cell_count), _split_rows(columns, cell_count)
    if not len(sources):
        return Block(sources.ravel(), columns.ravel(), True)
    plane = sources[(sources >= 0).any(axis=1).argmax()]
    count = _count_leading_matches((columns == columns[:, :1]) & ((sources == plane.clip(0)) | (sources < 0)))
    return Block(plane.clip(0), columns[:count, 0], True)


def _split_rows(values: np.ndarray, width: int) -> np.ndarray:
    return values[: len(values) // width * width].reshape(-1, width)


def _count_leading_matches(matches: np.ndarray) -> int:
    """Return the index of the first row that is not all True."""
    return int(np.append(matches.all(axis=1), False).argmin())


class _Prober:
    """Runs a transform on synthetic observations, given as the table's row for each source of each frame."""

    def __init__(
        self, transform: Transform, shape: tuple[int, ...], missions: Sequence[str], cells: list[Cell]
    ) -> None:
        self._transform, self._shape, self._missions = transform, shape, missions
        self._pads_with_zeros = bool(transform.frame_stack and transform.frame_stack.pads_with_zeros)
        self.cell_count = shape[0] * shape[1]
        self.source_count = self.cell_count + 2
        self.cells = np.array([(0, 0, 0), *cells], np.uint8)
        self.cells = self.cells[[row == 0 or self._is_supported_cell(row) for row in range(len(self.cells))]]
        if len(self.cells) == 1:
            raise NotSeparableError
        self._base_rows = np.ones((transform.stack_size, self.source_count), np.int64)
        self._base_frame = self._compute_frame(self._base_rows[0])
        self.input_sizes: list[int] = []
        self._base_values = self._compute_values(self._base_rows)

    def build_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a table with one column for each value of the input, and the source of each value."""
        row_counts = [len(self.cells) - 1, DIRECTION_COUNT, len(self._missions)]
        table, sources = np.tile(self._base_values, (max(row_counts) + 1, 1)), np.full(len(self._base_values), -1)
        groups = zip([range(self.cell_count), [self.cell_count], [self.cell_count + 1]], row_counts, strict=True)
        for frame, (group, row_count) in product(range(len(self._base_rows)), groups):
            for row in range(2, row_count + 1):
                values = self._compute_with_row(frame, group, row)
                differs = values != self._base_values
                table[row, differs] = values[differs]
                # All cells were varied at once. Each is varied alone only if some value's source is still unknown.
                for source in group if (sources[differs] < 0).any() else ():
                    sources[self._compute_with_row(frame, source, row) != self._base_values] = (
                        frame * self.source_count + source
                    )
                if (sources[differs] < 0).any():
                    raise NotSeparableError
        for frame in range(len(self._base_rows) - 1 if self._pads_with_zeros else 0):
            values = self._compute_with_row(frame, slice(None), 0)
            differs = values != self._base_values
            table[0, differs] = values[differs]
            sources[differs & (sources < 0)] = frame * self.source_count + self.cell_count
        return table, sources.clip(0)

    def verify(self, table: np.ndarray, sources: np.ndarray) -> None:
        """Compare on random frames, which expose a value that depends on two sources."""
        row_counts = [len(self.cells) - 1] * self.cell_count + [DIRECTION_COUNT, len(self._missions)]
        rng, columns = np.random.default_rng(0), np.arange(len(sources))
        for _ in range(_RANDOM_TRIAL_COUNT):
            rows = rng.integers(row_counts, size=self._base_rows.shape) + 1
            if self._pads_with_zeros:
                rows[: rng.integers(len(rows))] = 0
            # Vector instructions may round one value differently at different indices.
            if not np.allclose(table[rows.ravel()[sources], columns], self._compute_values(rows), rtol=1e-6, atol=1e-7):
                raise NotSeparableError

    def _is_supported_cell(self, row: int) -> bool:
        try:
            self._compute_frame(np.array([row] * self.cell_count + [1, 1]))
        except Exception:  # The author's code may raise anything.
            return False
        return True

    def _compute_with_row(self, frame: int, sources: Any, row: int) -> np.ndarray:
        rows = self._base_rows.copy()
        rows[frame, sources] = row
        return self._compute_values(rows)

    def _compute_frame(self, rows: np.ndarray) -> Any:
        image = self.cells[rows[: self.cell_count]].reshape(self._shape)
        observation = {"image": image, "direction": int(rows[-2]) - 1, "mission": self._missions[rows[-1] - 1]}
        return to_arrays(self._transform.compute_frame(observation))

    def _get_frame(self, rows: np.ndarray) -> Any:
        return self._base_frame if (rows == 1).all() else self._compute_frame(rows)

    def _compute_values(self, rows: np.ndarray) -> np.ndarray:
        try:
            value = self._get_frame(rows[-1])
            if self._transform.frame_stack:
                frames = [self._get_frame(row) if row[0] else map_arrays(np.zeros_like, value) for row in rows[:-1]]
                history = map_arrays(lambda *stack: np.array([stack]), *frames, value)
                value = to_arrays(self._transform.compute_input(history))
            arrays = [array.ravel() for array in iter_arrays(value)]
            values = np.concatenate(arrays, dtype=np.float32)
        except Exception as error:  # The author's code may raise anything.
            raise NotSeparableError from error
        sizes = list(map(len, arrays))
        self.input_sizes = self.input_sizes or sizes
        if not np.isfinite(values).all() or sizes != self.input_sizes:
            raise NotSeparableError
        return values
