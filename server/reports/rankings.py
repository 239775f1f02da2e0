"""The order and the ranks of a leaderboard, and the per-process cache of values that are derived from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from threading import Lock
from typing import NamedTuple, cast

import numpy as np
from cachetools import LRUCache
from sqlalchemy import bindparam, func, select

from gridarena.server.jobs import run_queue
from gridarena.server.scoring import results, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Score, Standing, Submission, Team
from gridarena.server.text import normalize_name

_SELECT_ROWS = (
    select(Team.is_baseline, Submission.by_staff, Team.id, func.coalesce(Team.alias, Team.name))
    .add_columns(Standing.submission_id, Standing.arrived_at, Standing.score, Submission.penalty, Score.agent)
    .add_columns(Score.mean_return, Score.low, Score.high, Score.success_rate, Score.figure_low, Score.figure_high)
    .select_from(Standing)
    .join(Team, Team.id == Standing.team_id)
    .join(Submission, Submission.id == Standing.submission_id)
    .join(Score, Score.submission_id == Submission.id)
    .where(Standing.challenge_id == bindparam("challenge_id"), Standing.board == bindparam("board"))
    .where(Score.version == bindparam("version"), Score.private == bindparam("private"))
    .order_by(Standing.score.desc(), Standing.arrived_at, Standing.submission_id)
)


@dataclass
class _CacheEntry[T]:
    revision: int = -1
    value: T | None = None
    lock: Lock = field(default_factory=Lock)


class LeaderboardCache[T]:
    """One value per leaderboard and revision. Never use it inside `begin_write()`, where a revision can roll back."""

    def __init__(self, max_size: int) -> None:
        self._entries: LRUCache[object, _CacheEntry[T]] = LRUCache(max_size)
        self._lock = Lock()

    def get(
        self,
        db: Db,
        challenge: Challenge,
        board: str,
        build: Callable[[T | None], T],
        is_incomplete: Callable[[T], bool] = lambda _: False,
    ) -> T:
        """On a miss, `build` receives the stale value, if any. Other readers of this leaderboard block meanwhile."""
        with self._lock:
            entry = self._entries.setdefault((db.engine, challenge.id, board), _CacheEntry())
        with entry.lock:
            if entry.revision < challenge.revision or is_incomplete(cast(T, entry.value)):
                entry.value, entry.revision = build(entry.value), challenge.revision
            return cast(T, entry.value)


class RankingRow(NamedTuple):
    rank: int | None
    baseline: bool
    staff: bool
    team_id: int
    team: str
    submission: int
    submitted_at: datetime
    score: float
    late_penalty: float
    agent: str
    mean_return: float
    low: float
    high: float
    success_rate: float
    metric_low: float
    metric_high: float
    exact: bool

    @property
    def score_interval(self) -> tuple[float, float]:
        low = standings.get_penalised_score(self.metric_low, self.late_penalty)
        return low, standings.get_penalised_score(self.metric_high, self.late_penalty)


def is_exact(challenge: Challenge, board: str) -> bool:
    return board == "final" and challenge.spec.final == "exact"


def read_rows(db: Db, challenge: Challenge, board: str) -> list[RankingRow]:
    """Read a leaderboard, best first. It bypasses the cache, so it sees the flushed changes of an open transaction.

    On an exact leaderboard equal scores share a rank, and two teams at rank 1 are followed by rank 3.
    """
    values = {"challenge_id": challenge.id, "version": challenge.version, "board": board, "private": board == "final"}
    rows, exact = [], is_exact(challenge, board)
    team_count, rank, previous_score = 0, 0, None
    for row in db.connection().execute(_SELECT_ROWS, values).all():
        if is_ranked := not (row.is_baseline or row.by_staff):
            team_count += 1
            rank, previous_score = rank if exact and row.score == previous_score else team_count, row.score
        is_point = row.figure_low == row.figure_high
        rows.append(RankingRow._make((rank if is_ranked else None, *row, exact and is_point)))
    return rows


class Ranking:
    """A whole leaderboard at one revision, as plain values that all requests share."""

    def __init__(self, db: Db, challenge: Challenge, board: str) -> None:
        self.rows = read_rows(db, challenge, board)
        self.version = challenge.version
        self.is_exact = is_exact(challenge, board)
        self.team_count = sum(row.rank is not None for row in self.rows)
        self.has_successes = any(row.success_rate for row in self.rows)
        self.index_by_team = {row.team_id: index for index, row in enumerate(self.rows)}
        suites = run_queue.get_scored_suites(db, challenge, private=board == "final")
        self.best_possible = results.get_best_possible_score(suites)

    def get_team_row(self, team: Team | None) -> RankingRow | None:
        index = self.index_by_team.get(team.id) if team else None
        return None if index is None else self.rows[index]

    def search_rows(self, text: str) -> Sequence[int]:
        """Return the indices of the rows whose team name contains `text`, ignoring case."""
        if key := normalize_name(text):
            return np.flatnonzero(np.strings.find(self._name_keys, key.encode()) >= 0).tolist()
        return range(len(self.rows))

    def get_leaders(self, count: int) -> list[RankingRow]:
        """Return the top `count` teams, padded with the best unranked rows if there are fewer."""
        indices = sorted(range(len(self.rows)), key=lambda index: self.rows[index].rank is None)[:count]
        return [self.rows[index] for index in sorted(indices)]

    @cached_property
    def _name_keys(self) -> np.ndarray:
        return np.array([normalize_name(row.team).encode() for row in self.rows], bytes)


_rankings: LeaderboardCache[Ranking] = LeaderboardCache(256)


def get_ranking(db: Db, challenge: Challenge, board: str) -> Ranking:
    return _rankings.get(db, challenge, board, lambda _: Ranking(db, challenge, board))
