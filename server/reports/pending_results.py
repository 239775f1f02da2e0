"""Finds the results that are missing or may still change, which make a leaderboard or a gradebook provisional."""

from collections.abc import Sequence

from pydantic import BaseModel
from sqlalchemy import BindParameter, and_, bindparam, exists, func, select, union
from sqlalchemy.orm import aliased

from gridarena.server.competition.questions import select_answers
from gridarena.server.scoring import standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    UNFINISHED,
    Challenge,
    PriorityClass,
    Run,
    Score,
    StoredSuite,
    Submission,
    Team,
)
from gridarena.server.text import normalize_name

# Every gradebook and preview runs these statements, and building one takes longer than executing it.
_CHALLENGE_ID: BindParameter[int] = bindparam("challenge_id")
_Later, _LaterScore = aliased(Submission), aliased(Score)
_IS_RANKABLE = and_(
    *(Submission.challenge_id == _CHALLENGE_ID, Submission.hidden.is_(None)),
    *(Submission.penalty.is_not(None), ~Submission.by_staff),
)
_MAY_COUNT = _IS_RANKABLE & Submission.team.has(~Team.is_baseline & Team.members.any())
_IS_RESUBMITTED = exists().where(
    *(_Later.team_id == Submission.team_id, _Later.fingerprint == Submission.fingerprint),
    *(_Later.id > Submission.id, _Later.status != "cancelled"),
)
# Any unfinished public run may change which submission counts.
_TEAMS_WITH_UNFINISHED_RUNS = union(
    select(Submission.team_id).where(Submission.status.in_(UNFINISHED), _IS_RANKABLE),
    select(Run.team_id).where(
        Run.state.in_(UNFINISHED), Run.lane == PriorityClass.FINAL, Run.submission.has(~Submission.by_staff)
    ),
)
_PENDING_TEAMS = (
    select(Team.id, func.coalesce(Team.alias, Team.name))
    .where(Team.id.in_(_TEAMS_WITH_UNFINISHED_RUNS), Team.challenge_id == _CHALLENGE_ID)
    .where(~Team.is_baseline, Team.disqualified.is_(None), Team.members.any())
)
_SERVER_FAILURES = (
    select(Submission, StoredSuite.private)
    .select_from(Run)
    .join(Submission)
    .join(StoredSuite)
    .where(Run.state == "failed", Run.is_servers_fault, _MAY_COUNT)
    .where(StoredSuite.private | (~Submission.pruned & ~_IS_RESUBMITTED))
    .where(StoredSuite.challenge_id == _CHALLENGE_ID, StoredSuite.version == bindparam("version"))
)
_NEEDING_OPTIONS = (
    select(Submission)
    .filter_by(status="failed", fault="submission", pruned=False)
    .where(Submission.question.is_not(None), _MAY_COUNT, ~select_answers().exists())
    .order_by(Submission.id)
)
_LOST_RESULTS = (
    select(Submission, Score.version, Score.figure)
    .join(Score)
    .where(Submission.is_result_lost, _MAY_COUNT, ~_IS_RESUBMITTED, ~Score.private)
    .where(~exists().where(_LaterScore.submission_id == Score.submission_id, _LaterScore.version > Score.version))
    .order_by(Submission.chosen.desc(), standings.SCORE.desc(), Submission.id)
)


class PendingTeam(BaseModel):
    team: str
    team_id: int


def get_pending_teams(db: Db, challenge: Challenge) -> list[PendingTeam]:
    """Return the teams whose final result depends on an unfinished run, sorted by name."""
    rows = db.execute(_PENDING_TEAMS, {"challenge_id": challenge.id})
    teams = [PendingTeam(team=name, team_id=team_id) for team_id, name in rows]
    return sorted(teams, key=lambda pending: normalize_name(pending.team))


def find_server_failures(db: Db, challenge: Challenge) -> dict[int, int]:
    """Map a team id to a submission that may count, and that has no score because of a server fault."""
    rows = db.execute(_SERVER_FAILURES, {"challenge_id": challenge.id, "version": challenge.version}).all()
    return {
        submission.team_id: submission.id
        for submission, private in rows
        if not private or standings.find_counting_submission(db, submission.team) == submission.id
    }


def find_submissions_needing_options(db: Db, challenge: Challenge) -> Sequence[Submission]:
    """Return the submissions that may count, that need options, and whose files have not been resubmitted."""
    return db.scalars(_NEEDING_OPTIONS, {"challenge_id": challenge.id}).all()


def find_lost_results(db: Db, challenge: Challenge) -> dict[int, int]:
    """Map a team id to the best submission that would count, had its files not been deleted before a new version."""
    rows = db.execute(_LOST_RESULTS, {"challenge_id": challenge.id}).all()
    best_lost = {row.Submission.team_id: row for row in reversed(rows)}
    return {team_id: row.Submission.id for team_id, row in best_lost.items() if _is_ranked_first(db, *row)}


def _is_ranked_first(db: Db, lost: Submission, version: int, metric_value: float) -> bool:
    """Whether `lost`, with the public `metric_value` on `version`, ranked above the submission that counts now."""
    counting = db.get(Submission, standings.find_counting_submission(db, lost.team) or 0)
    if counting is None or counting.failed_in_private or lost.chosen:
        return True
    if counting.chosen:
        return False
    score = db.get(Score, (counting.id, version, False))
    score = score or db.get_one(Score, (counting.id, lost.challenge.version, False))
    lost_score = standings.get_penalised_score(metric_value, lost.penalty)
    return lost_score > standings.get_penalised_score(score.figure, counting.penalty)
