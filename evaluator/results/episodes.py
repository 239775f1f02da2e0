"""The episodes of one run as columns, with the agent's action scores and the expected values that follow."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from gridarena.evaluator.envs.base import RecordedEpisode
from gridarena.evaluator.envs.outcomes import OUTCOMES
from gridarena.evaluator.results.archived_actions import ArchivedActions, ArchiveOpener
from gridarena.evaluator.results.statistics import compute_mean
from gridarena.plugins.errors import OptionError
from gridarena.plugins.hooks import Episode


@dataclass(frozen=True, eq=False)
class ActionScores:
    """The policy's score for each action at each step. A long run records them for some episodes only.

    They are recorded during the run, because asking the agent later would need a sandbox and might give other scores.
    The fields' names are keys of the stored archive.
    """

    kind: str
    """"values", "logits" or "probabilities"."""
    table: np.ndarray
    """The distinct score rows in float32, with a column for each action. An action that was not scored has NaN."""
    rows: np.ndarray
    """Each step's index in `table`, for the recorded episodes in sequence."""
    ends: np.ndarray
    """The end offset of each recorded episode in `rows`, after a leading 0."""
    kept_as: np.ndarray
    """For each seed, its episode's index in `ends`, or 0 if it was not recorded."""

    def get_episode_scores(self, index: int) -> np.ndarray | None:
        """Return a row for each policy call. An episode that cycle detection ended has fewer rows than steps."""
        position = int(self.kept_as[index])
        return self.table[self.rows[self.ends[position - 1] : self.ends[position]]] if position else None

    @classmethod
    def concatenate(
        cls, shards: Sequence[ActionScores | None], seed_indices: Sequence[np.ndarray]
    ) -> ActionScores | None:
        """Join the scores of a run's shards. `seed_indices` has the indices of each shard's seeds."""
        scored = [(shard, indices) for shard, indices in zip(shards, seed_indices, strict=True) if shard]
        if not scored:
            return None
        kept_as, rows, ends = np.zeros(sum(map(len, seed_indices)), np.uint16), [], [0]
        row_offset = 0
        for shard, indices in scored:
            kept_as[indices] = np.where(shard.kept_as, shard.kept_as + len(ends) - 1, 0)
            ends += (shard.ends[1:] + ends[-1]).tolist()
            rows.append(shard.rows + row_offset)
            row_offset += len(shard.table)
        table = np.concatenate([shard.table for shard, _ in scored])
        return cls(scored[0][0].kind, table, np.concatenate(rows), np.array(ends, np.uint16), kept_as)

    def to_bytes(self) -> bytes:
        """Serialize as an uncompressed NumPy archive: compression would be the slowest step of recording."""
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **vars(self))
        return archive.getvalue()

    @classmethod
    def from_bytes(cls, archive: bytes) -> ActionScores:
        with np.load(io.BytesIO(archive)) as arrays:
            return cls(arrays["kind"].item(), arrays["table"], arrays["rows"], arrays["ends"], arrays["kept_as"])


if TYPE_CHECKING:
    from gridarena.evaluator.envs.suite import Suite


def sort_worst_first(returns: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the episodes' indices by ascending return. Among equal returns, the longest episode is first."""
    return np.lexsort((-steps, returns))


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(Sequence[Episode]):
    """A sequence of `Episode`, in the order of the seeds."""

    seeds: np.ndarray
    steps: np.ndarray
    outcomes: np.ndarray
    returns: np.ndarray
    actions: Sequence[bytes] | None = None
    """Each episode's actions, in the task's `recorded_dtype`, where they were recorded. A long one is truncated."""
    read_scores: Callable[[], ActionScores | None] | None = None
    """Loads the action scores. `to_bytes` omits them, because access to them is more restricted."""
    weights: np.ndarray | None = None
    """Each episode's probability, if they cover all initial states. `seeds` are then those states' indices."""
    suite: Suite | None = None
    """The evaluated suite, if the actions were recorded."""

    @property
    def numbered_by(self) -> str:
        return "seed" if self.weights is None else "start"

    def get_recorded_suite(self) -> Suite:
        if self.suite is None or self.actions is None:
            raise OptionError("These episodes' actions were not recorded, so they cannot be replayed or diagnosed.")
        return self.suite

    def get_recording(self, index: int) -> RecordedEpisode | None:
        """Return the episode at `index`, or None if its actions were not recorded."""
        return self._decode_recording(index, self.actions[index] if self.actions else b"")

    def iter_recordings(self, indices: Sequence[int]) -> Iterator[RecordedEpisode]:
        """Yield the recorded episodes among `indices`, in that order. It reads the actions in one pass."""
        selected = set(indices)
        contents = {index: content for index, content in enumerate(self.actions or ()) if index in selected}
        yield from filter(None, (self._decode_recording(index, contents[index]) for index in indices))

    def _decode_recording(self, index: int, content: bytes) -> RecordedEpisode | None:
        spaces = self.get_recorded_suite().spaces
        if not content:
            return None
        actions = np.frombuffer(content, spaces.recorded_dtype).reshape(-1, *spaces.action.shape)
        return RecordedEpisode(index, self.outcomes.item(index), self.steps.item(index), actions)

    def __len__(self) -> int:
        return len(self.seeds)

    def __iter__(self) -> Iterator[Episode]:
        outcomes = (OUTCOMES[code] for code in self.outcomes.tolist())
        return map(Episode, self.seeds.tolist(), self.steps.tolist(), outcomes, self.returns.tolist())

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        outcome = OUTCOMES[self.outcomes[index]]
        return Episode(int(self.seeds[index]), int(self.steps[index]), outcome, float(self.returns[index]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes>"

    def to_bytes(self) -> bytes:
        """Serialize as a NumPy archive. The seeds are omitted, because the suite has them."""
        columns = {"steps": self.steps, "outcomes": self.outcomes, "returns": self.returns}
        if self.actions is not None:
            columns["actions"] = np.frombuffer(b"".join(self.actions), np.uint8)
            columns["action_bytes"] = np.fromiter(map(len, self.actions), np.int64)
        if self.weights is not None:
            columns |= {"weights": self.weights, "starts": self.seeds}
        archive = io.BytesIO()
        np.savez_compressed(archive, allow_pickle=False, **columns)
        return archive.getvalue()

    @classmethod
    def from_bytes(cls, archive: bytes, seeds: np.ndarray) -> Episodes:
        return cls.from_archive(lambda: io.BytesIO(archive), seeds)

    @classmethod
    def from_archive(cls, open_archive: ArchiveOpener, seeds: np.ndarray) -> Episodes:
        """Read the output of `to_bytes`. The actions stay in the archive, which each access to them opens again."""
        with open_archive() as file, np.load(file) as columns:
            steps = columns["steps"]
            actions = ArchivedActions(open_archive, len(steps)) if "actions" in columns else None
            seeds, weights = columns.get("starts", seeds), columns.get("weights")
            return cls(seeds, steps, columns["outcomes"], columns["returns"], actions, weights=weights)


class Expectation(NamedTuple):
    mean_return: float
    mean_steps: float
    outcome_rates: list[float]
    """The probability of each of `OUTCOMES`."""

    @classmethod
    def from_episodes(cls, episodes: Episodes) -> Expectation:
        weights = episodes.weights
        if weights is None:
            rates = (np.bincount(episodes.outcomes, minlength=len(OUTCOMES)) / len(episodes)).tolist()
            return cls(compute_mean(episodes.returns), float(episodes.steps.mean()), rates)
        rates = [round(math.fsum(weights[episodes.outcomes == code].tolist()), 12) for code in range(len(OUTCOMES))]
        return cls(compute_mean(episodes.returns, weights), compute_mean(episodes.steps, weights), rates)
