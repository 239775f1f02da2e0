"""Pagination, and the two long tables: submissions and leaderboard rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from flask import get_template_attribute, request
from markupsafe import Markup
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import joinedload, selectinload

from gridarena.server.competition.access import Viewer
from gridarena.server.reports.leaderboards import Leaderboard, LeaderboardEntry, LeaderboardSnapshot
from gridarena.server.storage.models import Score, Submission
from gridarena.server.web.context import get_int_argument

PAGE_SIZE = 50


class Page(NamedTuple):
    rows: Sequence[Any]
    offset: int
    total: int


def get_page_start(index: int) -> int:
    return index - index % PAGE_SIZE


def get_page_offset(total: int) -> int:
    """Return the requested offset, or that of the last page if it is past the end."""
    offset = get_int_argument("offset")
    return offset if offset < total else get_page_start(max(total - 1, 0))


def paginate(rows: Sequence[Any]) -> Page:
    offset = get_page_offset(len(rows))
    return Page(rows[offset : offset + PAGE_SIZE], offset, len(rows))


def paginate_submissions(viewer: Viewer, *conditions: ColumnElement[bool]) -> Page:
    """Return the requested page of (submission, public score), newest first."""
    is_public_score = (
        (Score.submission_id == Submission.id) & (Score.version == viewer.challenge.version) & ~Score.private
    )
    query = (
        select(Submission, Score)
        .outerjoin(Score, is_public_score)
        .where(*conditions)
        .options(joinedload(Submission.team), joinedload(Submission.user), selectinload(Submission.files))
        .order_by(Submission.id.desc())
    )
    total = viewer.db.scalars(select(func.count(Submission.id)).where(*conditions)).one()
    offset = get_page_offset(total)
    return Page(viewer.db.execute(query.offset(offset).limit(PAGE_SIZE)).all(), offset, total)


class LeaderboardRowRenderer:
    """Caches the HTML of a snapshot's rows, so that each is rendered once for all pages and searches."""

    def __init__(self, snapshot: LeaderboardSnapshot) -> None:
        rows = snapshot.ranking.rows
        self._best = snapshot.ranking.best_possible
        self._has_successes = snapshot.ranking.has_successes
        self._floor = min(0.0, rows[-1].score) if rows else 0.0
        self._cache: dict[object, Markup] = {}
        self._macro = get_template_attribute("leaderboard_row.html", "leaderboard_row")

    def render_page(self, board: Leaderboard) -> Markup:
        root = request.script_root
        return Markup(
            "".join(self._render_row(root, entry, "listed" if entry is board.you else None) for entry in board.entries)
        )

    def render_pinned(self, entry: LeaderboardEntry, jump_url: str) -> Markup:
        return self._macro(
            entry, self._compute_progress(entry), self._has_successes, request.script_root, "pinned", jump_url
        )

    def _render_row(self, root: str, entry: LeaderboardEntry, highlight: str | None) -> Markup:
        key = (root, entry.team_id, highlight)
        if key not in self._cache:
            self._cache[key] = self._macro(entry, self._compute_progress(entry), self._has_successes, root, highlight)
        return self._cache[key]

    def _compute_progress(self, entry: LeaderboardEntry) -> float:
        """Return the score as a fraction of the range from min(0, lowest score) to the best possible score."""
        if self._best is None or self._best <= self._floor:
            return 1
        return round((entry.score - self._floor) / (self._best - self._floor), 3)


_renderers: WeakKeyDictionary[LeaderboardSnapshot, LeaderboardRowRenderer] = WeakKeyDictionary()


def get_row_renderer(snapshot: LeaderboardSnapshot) -> LeaderboardRowRenderer:
    return _renderers.get(snapshot) or _renderers.setdefault(snapshot, LeaderboardRowRenderer(snapshot))
