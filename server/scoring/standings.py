"""Maintains each team's entry on each leaderboard. Call these inside `begin_write()`, after any relevant change."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from sqlalchemy import Select, SQLColumnExpression, case, func, select, update

from gridarena.server.scoring import deadlines
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    UNFINISHED,
    Challenge,
    Member,
    PriorityClass,
    Run,
    Score,
    Standing,
    Submission,
    Team,
)

_DIGITS = 12
"""Scores are rounded like returns. Otherwise rounding error could put one that equals a threshold just below it."""


def apply_penalty(value: Any, penalty: Any, absolute: Any = abs) -> Any:
    """A late penalty also lowers a negative value. It accepts numbers, arrays and, with `func.abs`, SQL expressions."""
    return value - penalty * absolute(value)


def get_penalised_score(metric_value: float, penalty: float | None) -> float:
    return round(apply_penalty(metric_value, penalty or 0.0), _DIGITS)


def get_penalised_interval(score: Score, penalty: float | None) -> tuple[float, float]:
    return get_penalised_score(score.figure_low, penalty), get_penalised_score(score.figure_high, penalty)


SCORE = apply_penalty(Score.figure, Submission.penalty, func.abs)


def select_eligible(team: Team, *, private: bool = False) -> Select[int, datetime, float]:
    """Select the team's submissions that are eligible for a leaderboard, as (id, arrival, score), best first.

    A staff upload comes last, so that it never displaces a submission of a participant in the same team.
    """
    return (
        select(Submission.id, Submission.created_at, SCORE.label("score"))
        .join(Score)
        .where(Score.version == team.challenge.version, Score.private == private)
        .where(Submission.team_id == team.id, Submission.hidden.is_(None), Submission.penalty.is_not(None))
        .order_by(Submission.by_staff, SCORE.desc(), Submission.created_at, Submission.id)
    )


def find_final_choice(db: Db, team: Team) -> int | None:
    """Return the id of the team's chosen submission, or else of its best public one. No private run affects it."""
    return _find_preferred_submission(db, team)


def find_counting_submission(db: Db, team: Team) -> int | None:
    """Return the id of the submission that determines the final rank. It is secret until the close.

    It is `find_final_choice`, unless that failed in private: then the best public submission that did not, if any.
    """
    return _find_preferred_submission(db, team, Submission.failed_in_private)


def _find_preferred_submission(db: Db, team: Team, *sort_keys: SQLColumnExpression[bool]) -> int | None:
    order = (Submission.by_staff, *sort_keys, Submission.chosen.desc(), SCORE.desc(), Submission.created_at)
    return db.scalar(select_eligible(team).order_by(None).order_by(*order, Submission.id).limit(1))


def get_entry_submission_id(db: Db, team: Team, board: str) -> int | None:
    return db.scalar(select(Standing.submission_id).filter_by(team_id=team.id, board=board))


def refresh(db: Db, team: Team, boards: Iterable[str] = ("public", "frozen", "final")) -> None:
    entries = {entry.board: entry for entry in db.scalars(select(Standing).where(Standing.team_id == team.id))}
    for board in boards:
        query = _select_candidates(db, team, board)
        row = None if query is None else db.execute(query.limit(1)).first()
        best = row and (row.id, row.created_at, round(row.score, _DIGITS))
        entry = entries.get(board)
        if (entry and (entry.submission_id, entry.arrived_at, entry.score)) == best:
            continue
        team.challenge.revision += 1
        if not best:
            db.delete(entry)
            continue
        entry = entry or Standing(team_id=team.id, board=board, challenge_id=team.challenge_id)
        entry.submission_id, entry.arrived_at, entry.score = best
        db.add(entry)


def _select_candidates(db: Db, team: Team, board: str) -> Select[int, datetime, float] | None:
    freeze = team.challenge.spec.freeze
    if team.disqualified or not (team.challenge.spec.baselines if team.is_baseline else team.members):
        return None
    if board == "final":
        choice = find_counting_submission(db, team)
        _mark_final_runs(db, team, choice)
        return select_eligible(team, private=True).where(Submission.id == choice)
    if board == "frozen" and freeze is None:
        return None
    if board == "frozen" and not team.is_baseline:
        return select_eligible(team).where(Submission.created_at <= freeze)
    return select_eligible(team)


def _mark_final_runs(db: Db, team: Team, choice: int | None) -> None:
    private = (
        Run.team_id == team.id,
        Run.state.in_(UNFINISHED),
        Run.lane.in_((PriorityClass.FINAL, PriorityClass.PRIVATE)),
    )
    priority_class = case((Run.submission_id == choice, PriorityClass.FINAL), else_=PriorityClass.PRIVATE)
    db.execute(
        update(Run).where(*private).values(lane=priority_class), execution_options={"synchronize_session": False}
    )


def update_penalties(db: Db, challenge: Challenge, teams: Iterable[Team]) -> None:
    """Recompute the close time, and the late penalties and entries of `teams`, after a deadline has changed."""
    update_close_time(db, challenge)
    for team in teams:
        for submission in db.scalars(select(Submission).where(Submission.team_id == team.id)):
            submission.penalty = deadlines.compute_submission_penalty(submission)
        refresh(db, team)


def update_close_time(db: Db, challenge: Challenge) -> None:
    """Recompute `closes_at`, after a deadline has changed or the holder of an extension has joined or left."""
    deadline = challenge.spec.deadline
    query = select(func.max(Team.extension), func.max(Member.extension)).select_from(Member).join(Team)
    extensions = db.execute(query.where(Member.challenge_id == challenge.id)).one()
    challenge.closes_at = deadline and deadlines.compute_close_time(
        challenge, max(filter(None, [deadline, *extensions]))
    )
    challenge.revision += 1
