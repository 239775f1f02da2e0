"""Records actions and their scores during a rollout, for replays and the diagnosis.

Scores are recorded because querying the agent later would need a sandbox, and code might not repeat its output. Most
results are never inspected, so recording only appends, and the data is sorted into episodes on first use.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gridarena.evaluator.envs.base import BatchedEnv
from gridarena.evaluator.kernels.row_table import RowTable
from gridarena.evaluator.results.episodes import ActionScores, sort_worst_first
from gridarena.plugins.spaces import Spaces

MAX_RECORDED_STEPS = 10_000
"""For each episode. Only its first steps are kept, so that memory does not grow with the task's step limit."""
MAX_SCORED_STEPS = 2**15
"""For a whole run, as are the limits below."""
_MAX_ACTION_BYTES = 256 << 20
_MAX_SCORE_COUNT = 2**18
_MAX_RAW_SCORE_BYTES, _ENTRY_OVERHEAD_BYTES = 32 << 20, 400
_MAX_RETAINED_RAW_BYTES = 4 << 20


class BatchScores(NamedTuple):
    """A policy's scores for one batch."""

    blocks: list[np.ndarray]
    """An append-only list of blocks of rows. A plain action is a row without columns."""
    rows: np.ndarray | None
    """For each episode, its row in the concatenated blocks. None if the only block is the batch's own."""


class _ScoreEntry(NamedTuple):
    offset: int
    """The index of the environment's slot 0 among the plan's episodes."""
    active: np.ndarray
    scores: BatchScores


class RolloutBuffer(Sequence[bytes]):
    """Records groups of episodes that run together. Afterwards it is the sequence of each seed's actions.

    Those of a seed that was not recorded are empty.
    """

    def __init__(
        self,
        spaces: Spaces,
        score_kind: str,
        action_map: Sequence[int] | None,
        sources: np.ndarray,
        recorded_count: int,
        run_count: int,
    ) -> None:
        """Record the first `recorded_count` seeds, of `run_count` in all shards. `sources` is the `RolloutPlan`'s."""
        self._sources, self._recorded_count = sources, recorded_count
        self._is_recorded = np.zeros(int(sources.max()) + 1, bool)
        self._is_recorded[sources[:recorded_count]] = True

        self._action_shape, self._action_dtype = spaces.action.shape, spaces.recorded_dtype
        self._action_bytes = np.zeros(self._action_shape, self._action_dtype).nbytes
        self._max_steps = min(MAX_RECORDED_STEPS, max(1, _MAX_ACTION_BYTES // (run_count * self._action_bytes)))
        self._actions_by_episode: dict[int, bytes] = {}
        self._raw_actions = bytearray()
        """The latest group's row of actions at each step, until it is decoded."""

        self._score_kind, self._action_count = score_kind, spaces.max_actions
        self._column_actions = (
            np.array(action_map) - spaces.action_start if action_map else np.arange(self._action_count)
        )
        max_scored_steps = min(MAX_SCORED_STEPS, _MAX_SCORE_COUNT // self._action_count)
        self._max_scored_steps = int(recorded_count / run_count * max_scored_steps)
        self._score_entries: list[_ScoreEntry] = []
        self._raw_score_bytes = 0
        self._scores: ActionScores | None = None

    def start_group(self, env: BatchedEnv, offset: int) -> bool:
        """Return whether any of the episodes that were just reset is recorded. Their slots must be consecutive.

        `offset` is the index of the environment's slot 0 among the plan's episodes.
        """
        start = offset + env.active.item(0)
        recorded_rows = self._is_recorded[start : start + len(env.active)].nonzero()[0]
        if not len(recorded_rows):
            return False
        self._decode_actions()
        self._env, self._slots, self._offset, self._recorded_rows = env, env.active, offset, recorded_rows
        self._row = np.zeros((len(env.active), *self._action_shape), self._action_dtype)
        return True

    def add(self, actions: np.ndarray, scores: BatchScores | None) -> None:
        """Call it before the environment's step."""
        env = self._env
        if env.step_count < self._max_steps:
            if len(actions) == len(self._row):
                self._row[:] = actions
            else:
                self._row[env.active - self._slots[0]] = actions
            self._raw_actions += self._row.data
        if scores and env.step_count < MAX_RECORDED_STEPS and self._raw_score_bytes < _MAX_RAW_SCORE_BYTES:
            self._score_entries.append(_ScoreEntry(self._offset, env.active, scores))
            self._raw_score_bytes += _ENTRY_OVERHEAD_BYTES + 8 * (self._action_count + 1) * len(env.active)

    def end_group(self) -> None:
        """Call it when the group's episodes have ended. The buffer then holds no reference to the environment."""
        slots = self._slots[self._recorded_rows]
        self._group_lengths, self._group_cycles = self._env.lengths[slots], self._env.cycles[slots]
        del self._env

    def finish(self, outcomes: np.ndarray, returns: np.ndarray, lengths: np.ndarray) -> None:
        """Call it after the last group, with the statistics of the plan's episodes."""
        self._outcomes, self._returns, self._lengths = outcomes, returns, lengths
        if self._raw_score_bytes > _MAX_RETAINED_RAW_BYTES:  # A result may be kept for long.
            self.get_scores()

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: Any) -> Any:
        return self._actions_by_seed[index]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._actions_by_seed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._actions_by_seed == list(other)

    @cached_property
    def _actions_by_seed(self) -> list[bytes]:
        self._decode_actions()
        recorded = [self._actions_by_episode[episode] for episode in self._sources[: self._recorded_count].tolist()]
        return recorded + [b""] * (len(self) - len(recorded))

    def _decode_actions(self) -> None:
        """Split the latest group's actions by episode. One that was truncated in a cycle repeats that cycle."""
        if not self._raw_actions:
            return
        width, rows = self._action_bytes, self._recorded_rows
        joined = np.frombuffer(self._raw_actions, f"V{width}").reshape(-1, len(self._row)).T[rows].tobytes()
        episodes, starts = (self._offset + self._slots[rows]).tolist(), range(0, len(joined), len(joined) // len(rows))
        lengths, cycles = self._group_lengths.tolist(), self._group_cycles.tolist()
        for episode, start, length, (cycle_start, cycle_end) in zip(episodes, starts, lengths, cycles, strict=True):
            step_count = min(length, self._max_steps)
            actions = joined[start : start + min(cycle_end or step_count, step_count) * width]
            if 0 < cycle_end < step_count:
                actions += actions[cycle_start * width :] * (step_count // (cycle_end - cycle_start))
            self._actions_by_episode[episode] = actions[: step_count * width]
        self._raw_actions = bytearray()

    def get_scores(self) -> ActionScores | None:
        """Return None for a policy that outputs plain actions."""
        if self._score_entries:
            self._scores, self._score_entries = self._sort_scores(), []
        return self._scores

    def _sort_scores(self) -> ActionScores | None:
        # A segment is a series of steps with the same active episodes.
        segments = [list(entries) for _, entries in groupby(self._score_entries, lambda entry: id(entry.active))]
        step_counts = np.zeros(len(self._outcomes), np.int64)
        for entries in segments:
            step_counts[entries[0].offset + entries[0].active] += len(entries)
        is_selected = self._select_scored_episodes(step_counts)
        if not is_selected.any():
            return None
        values = self._gather_scores(segments, is_selected)
        if np.isnan(values).all():
            return None
        rows, distinct_rows = RowTable(values.shape[1] // 2).add_rows(values.view(np.uint64))
        table = np.full((len(distinct_rows), self._action_count), np.nan, np.float32)
        for column, action in enumerate(self._column_actions.tolist()):
            table[:, action] = np.fmax(table[:, action], values[distinct_rows, column])
        ends = np.append(0, step_counts[is_selected].cumsum())
        end_indices = (is_selected.cumsum() * is_selected)[self._sources]
        return ActionScores(self._score_kind, table, *(array.astype(np.uint16) for array in (rows, ends, end_indices)))

    def _select_scored_episodes(self, step_counts: np.ndarray) -> np.ndarray:
        """Select the worst episodes of each outcome, round-robin, up to the limit on scored steps."""
        order = sort_worst_first(self._returns, self._lengths)
        order = order[step_counts[order] > 0]
        outcomes, ranks = self._outcomes[order], np.empty(len(order), np.int64)
        for outcome in set(outcomes.tolist()):
            indices = np.flatnonzero(outcomes == outcome)
            ranks[indices] = np.arange(len(indices))
        order = order[ranks.argsort(kind="stable")]
        is_selected = np.zeros(len(step_counts), bool)
        is_selected[order[step_counts[order].cumsum() <= self._max_scored_steps]] = True
        return is_selected

    def _gather_scores(self, segments: list[list[_ScoreEntry]], is_selected: np.ndarray) -> np.ndarray:
        """Return a row for each step of the selected episodes, ordered by episode."""
        tables: dict[int, np.ndarray] = {}
        row_episodes, gathered = [], []
        for entries in segments:
            episodes = entries[0].offset + entries[0].active
            if len(selected := np.flatnonzero(is_selected[episodes])):
                row_episodes += [episodes[selected]] * len(entries)
                for _, _, (blocks, rows) in entries:
                    if rows is None:
                        gathered.append(blocks[0][selected])
                        continue
                    if id(blocks) not in tables:
                        tables[id(blocks)] = self._concatenate_scores(blocks)
                    gathered.append(tables[id(blocks)].take(rows[selected], axis=0))
        return self._concatenate_scores(gathered).take(np.concatenate(row_episodes).argsort(kind="stable"), axis=0)

    def _concatenate_scores(self, blocks: list[np.ndarray]) -> np.ndarray:
        """Return float32 rows that are padded with NaN to whole 64-bit words."""
        width = len(self._column_actions) + len(self._column_actions) % 2
        rows, start = np.full((sum(map(len, blocks)), width), np.nan, np.float32), 0
        with np.errstate(over="ignore"):
            for block in blocks:
                rows[start : start + len(block), : block.shape[1]] = block
                start += len(block)
        return rows
