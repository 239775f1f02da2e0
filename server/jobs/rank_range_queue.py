"""Enqueues the jobs that compute the rank ranges of large leaderboards. `reports.rank_ranges` executes them."""

from datetime import timedelta

from sqlalchemy import func, select

from gridarena.server.jobs import background_queue
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, Challenge, Standing, utc_now

RANK_RANGE_JOB = "rank_ranges"
_MAX_DECODING_COST = 2_000_000
"""For one request, in episodes. It takes about 0.1 s."""
_COST_PER_RUN = 20_000
_COALESCING_DELAY = timedelta(seconds=2)


def get_decoding_limit(challenge: Challenge, board: str) -> int:
    """Return the number of submissions whose episodes one request for `board` may decode."""
    spec = challenge.spec
    seed_count = spec.private_seeds if board == "final" else spec.public_seeds
    return _MAX_DECODING_COST // (len(spec.tasks) * (seed_count + _COST_PER_RUN))


def enqueue_large_boards(db: Db, challenge: Challenge, *, private: bool) -> None:
    """Call it after a new score. A leaderboard that one request can decode gets no job."""
    counts = select(Standing.board, func.count()).filter_by(challenge_id=challenge.id).group_by(Standing.board)
    for board, entry_count in db.execute(counts).all():
        if (board == "final") == private and entry_count > get_decoding_limit(challenge, board):
            _enqueue_board(db, challenge, board, _COALESCING_DELAY)


def request_board(db: Db, challenge: Challenge, board: str) -> None:
    """Ensure that `board` has a job. It takes the write lock only if there is none."""
    job = background_queue.find_job(db, RANK_RANGE_JOB, _get_job_key(challenge, board))
    if job is None or job.state not in UNFINISHED:
        _enqueue_board(db, challenge, board, timedelta())


def _enqueue_board(db: Db, challenge: Challenge, board: str, delay: timedelta) -> None:
    key, payload = _get_job_key(challenge, board), {"challenge_id": challenge.id, "board": board}
    background_queue.enqueue_job(db, RANK_RANGE_JOB, key, payload, run_at=utc_now() + delay)


def _get_job_key(challenge: Challenge, board: str) -> str:
    return f"{challenge.id}/{board}"
