"""A leaderboard's entries, shared by the page, the API and the CSV, and its teams' score histories."""

from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from sqlalchemy import bindparam, select

from gridarena.server.competition.access import Viewer
from gridarena.server.jobs import rank_range_queue, run_queue
from gridarena.server.reports.pending_results import PendingTeam, get_pending_teams
from gridarena.server.reports.rank_ranges import get_paired_tests
from gridarena.server.reports.rankings import LeaderboardCache, get_ranking
from gridarena.server.reports.significance import PairedTests, compare_intervals
from gridarena.server.scoring import standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Run, Standing, StoredSuite, Submission, Team
from gridarena.server.text import normalize_name


class LeaderboardEntry(BaseModel):
    rank: int | None = Field(description="Null for a baseline or a staff upload, which take no rank.")
    rank_range: tuple[int, int] | None = Field(
        description="The best and worst rank that the paired tests allow. Null without a rank, or while pending."
    )
    team: str
    team_id: int
    baseline: bool
    staff: bool = Field(description="Whether an organiser of the challenge uploaded it.")
    submission: int
    agent: str
    score: float = Field(description="What the challenge ranks by, less any late penalty. The board is in this order.")
    score_ci95: tuple[float, float]
    exact: bool = Field(description="Whether the score is the true expected one. Its interval is then a point.")
    mean_return: float
    ci95: tuple[float, float]
    success_rate: float
    late_penalty: float
    gap: float | None = Field(description="The best possible return less the score.")
    grade: str | None = Field(description="The highest threshold that the score reaches.")
    group: int | None = Field(description="A paired test cannot separate an entry from the first one of its group.")
    tied: bool | None = Field(description="Whether its group has other entries. `rank_range` says more.")
    submitted_at: datetime


class UnrankedTeam(BaseModel):
    team: str
    team_id: int
    submission: int


class Leaderboard(BaseModel):
    challenge: str
    version: int
    board: Literal["public", "frozen", "final"]
    exact: bool = Field(description="Whether it ranks on all initial states. Equal scores then share a rank.")
    best_possible: float | None
    has_successes: bool = Field(description="Whether any entry has a success. Some tasks define none.")
    team_count: int = Field(description="The ranked teams of the whole board.")
    total: int = Field(description="The entries that match `q`, baselines included.")
    offset: int
    entries: list[LeaderboardEntry]
    you: LeaderboardEntry | None = Field(description="Your team's entry, on whichever page it is.")
    unranked: list[UnrankedTeam] = Field(description="On the final board, the teams left without a private result.")
    provisional: bool = Field(description="Whether this is a final board that still waits for results.")
    awaited: list[PendingTeam] = Field(description="The teams whose final result is missing, or may yet change.")
    ranges_pending: bool = Field(
        description="Whether `rank_range`, `group` and `tied` are null until a worker is done."
    )


class ScoreHistory(NamedTuple):
    team: Team
    records: list[tuple[datetime, float]]
    """The time and the new value of each improvement of its public score."""


class LeaderboardSnapshot:
    """One leaderboard at one revision. Entries are built lazily."""

    def __init__(
        self,
        db: Db,
        challenge: Challenge,
        board: str,
        previous: LeaderboardSnapshot | None,
        *,
        require_ranges: bool = False,
    ) -> None:
        self.ranking = get_ranking(db, challenge, board)
        self.unranked = _find_unranked_teams(db, challenge) if board == "final" else []
        self.pending_teams: list[PendingTeam] = []
        """It changes without a new revision, so `get_snapshot` sets it on every call."""
        self._spec, self._board = challenge.spec, board
        rows = self.ranking.rows
        self._tests: PairedTests | None = previous._tests if previous else None
        """The latest that are known. While the ranges are pending, they are of other scores."""
        self._separated: np.ndarray | None = None
        if self.ranking.is_exact:
            intervals = [None if row.exact else row.score_interval for row in rows]
            self._separated = compare_intervals([row.score for row in rows], intervals)
        elif tests := get_paired_tests(db, challenge, board, self.ranking, self._tests, is_required=require_ranges):
            self._tests, self._separated = tests, tests.separated
        self.has_pending_ranges = self._separated is None
        self._exact_scores = np.array([row.score if row.exact and row.rank else np.nan for row in rows])
        self._is_ranked = np.array([row.rank is not None for row in rows], bool)
        self._groups = [] if self._separated is None else _assign_groups(self._separated)
        self._entries: dict[int, LeaderboardEntry] = {}

    def get_page(
        self, offset: int = 0, limit: int | None = None, *, search: str = "", own_team: Team | None = None
    ) -> Leaderboard:
        indices = self.ranking.search_rows(search)
        return Leaderboard(
            challenge=self._spec.slug,
            version=self.ranking.version,
            board=self._board,  # type: ignore[arg-type]
            exact=self.ranking.is_exact,
            best_possible=self.ranking.best_possible,
            has_successes=self.ranking.has_successes,
            team_count=self.ranking.team_count,
            total=len(indices),
            offset=offset,
            entries=[self._get_entry(index) for index in indices[offset:][:limit]],
            you=self.get_team_entry(own_team),
            unranked=[row for row in self.unranked if not search or normalize_name(search) in normalize_name(row.team)],
            provisional=bool(self.pending_teams),
            awaited=self.pending_teams,
            ranges_pending=self.has_pending_ranges,
        )

    def get_team_entry(self, team: Team | None) -> LeaderboardEntry | None:
        index = self.ranking.index_by_team.get(team.id) if team else None
        return None if index is None else self._get_entry(index)

    def _get_entry(self, index: int) -> LeaderboardEntry:
        if index not in self._entries:
            row, best = self.ranking.rows[index], self.ranking.best_possible
            group = self._groups[index] if self._groups else None
            self._entries[index] = LeaderboardEntry(
                **row._asdict(),
                rank_range=self._compute_rank_range(index) if row.rank else None,
                ci95=(row.low, row.high),
                score_ci95=row.score_interval,
                gap=None if best is None else round(best - row.score, 12),
                grade=self._spec.get_grade(row.score) if row.rank else None,
                group=group,
                tied=self._groups[max(index - 1, 0) : index + 2].count(group) > 1 if group else None,
            )
        return self._entries[index]

    def _compute_rank_range(self, index: int) -> tuple[int, int] | None:
        """A team ranks below every significantly better team, and above every significantly worse one."""
        if self._separated is None:
            return None
        separated = self._separated[index] & self._is_ranked
        better_count, worse_count = np.count_nonzero(separated[:index]), np.count_nonzero(separated[index:])
        tie_count = max(int(np.sum(self._exact_scores == self._exact_scores[index])) - 1, 0)
        return 1 + int(better_count), self.ranking.team_count - int(worse_count + tie_count)


_snapshots: LeaderboardCache[LeaderboardSnapshot] = LeaderboardCache(64)
_export_snapshots: LeaderboardCache[LeaderboardSnapshot] = LeaderboardCache(8)
"""A separate cache, so that no page waits for the tests that an export runs."""
_REVISION = select(Challenge.revision).where(Challenge.id == bindparam("id"))


def get_snapshot(db: Db, challenge: Challenge, board: str, *, require_ranges: bool = False) -> LeaderboardSnapshot:
    """With `require_ranges`, run the tests that no worker has stored yet, however long they take."""
    pending_teams = []
    if board == "final":
        pending_teams = get_pending_teams(db, challenge)
        # A run that has just ended is no longer pending, so the snapshot must include it.
        if db.connection().scalar(_REVISION, {"id": challenge.id}) != challenge.revision:
            db.refresh(challenge)
    build = partial(LeaderboardSnapshot, db, challenge, board)
    snapshot = _snapshots.get(db, challenge, board, build, lambda cached: cached.has_pending_ranges)
    if snapshot.has_pending_ranges:
        rank_range_queue.request_board(db, challenge, board)
        if require_ranges:
            snapshot = _export_snapshots.get(db, challenge, board, partial(build, require_ranges=True))
    snapshot.pending_teams = pending_teams
    return snapshot


def get_score_histories(viewer: Viewer, board: str, max_teams: int = 8) -> list[ScoreHistory]:
    """Return the histories of the leaders and the viewer's team. If frozen, other teams' end at the freeze."""
    db, challenge = viewer.db, viewer.challenge
    leaders = get_ranking(db, challenge, board).get_leaders(max_teams)
    teams = [team for row in leaders if row.rank and (team := db.get(Team, row.team_id))]
    if viewer.team and viewer.team not in teams and not viewer.team.disqualified:
        teams[max_teams - 1 :] = [viewer.team]
    histories = []
    for team in teams:
        query = standings.select_eligible(team)
        if board == "frozen" and team is not viewer.team:
            query = query.where(Submission.created_at <= challenge.spec.freeze)
        # In descending order of score, a submission was an improvement if it arrived before all better ones.
        records: list[tuple[datetime, float]] = []
        for _, arrival, score in db.execute(query):
            if not records or arrival < records[-1][0]:
                records.append((arrival, score))
        if records:
            histories.append(ScoreHistory(team, records[::-1]))
    return histories


def _assign_groups(separated: np.ndarray) -> list[int]:
    groups, first_index, group = [], 0, 1
    for index in range(len(separated)):
        if separated[first_index, index]:
            first_index, group = index, group + 1
        groups.append(group)
    return groups


def _find_unranked_teams(db: Db, challenge: Challenge) -> list[UnrankedTeam]:
    ranked_ids = select(Standing.team_id).filter_by(challenge_id=challenge.id, board="final")
    query = (
        select(Team, Run.submission_id)
        .join(Run, Run.team_id == Team.id)
        .join(StoredSuite)
        .where(Run.state == "failed", Run.priority == run_queue.PRIVATE_PRIORITY)
        .where(StoredSuite.version == challenge.version, Run.submission.has(~Submission.by_staff))
        .where(Team.challenge_id == challenge.id, ~Team.is_baseline, Team.disqualified.is_(None))
        .where(Team.members.any(), Team.id.not_in(ranked_ids))
        .distinct()
    )
    teams = [
        UnrankedTeam(team=team.display_name, team_id=team.id, submission=submission_id)
        for team, submission_id in db.execute(query).all()
        if standings.find_counting_submission(db, team) == submission_id
    ]
    return sorted(teams, key=lambda unranked: normalize_name(unranked.team))
