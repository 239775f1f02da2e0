"""Supplies the paired tests behind a leaderboard's rank ranges: a request runs a few, and a worker stores the rest."""

import zlib
from collections.abc import Sequence

import numpy as np
from sqlalchemy import delete, select

from gridarena.server.jobs import rank_range_queue
from gridarena.server.jobs.background import JobContext, JobKind, Workload
from gridarena.server.reports import significance
from gridarena.server.reports.rankings import Ranking
from gridarena.server.reports.significance import PairedTests, SeedSet, SubmissionScore
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, StoredPairedTests

_MAX_REQUEST_RETURNS = 5_000_000
_MAX_REQUEST_MULTIPLICATIONS = 500_000_000
_DIGEST_DTYPE = "<u8"


def get_paired_tests(
    db: Db, challenge: Challenge, board: str, ranking: Ranking, previous: PairedTests | None, *, is_required: bool
) -> PairedTests | None:
    """Return the tests of `ranking`. Unless `is_required`, return None if they are too much work for a request."""
    seeds, scores = _list_scores(challenge, board, ranking)
    digests = set(significance.compute_digests(seeds, scores))
    untested_count = len(digests.difference(previous.digests if previous else ()))
    query = select(StoredPairedTests.digests).filter_by(challenge_id=challenge.id, board=board)
    stored_digests = db.scalar(query) if untested_count else None
    unstored_count = len(digests.difference(np.frombuffer(stored_digests or b"", _DIGEST_DTYPE).tolist()))
    new_count = min(untested_count, unstored_count)
    if new_count and not is_required:
        return_count = len(scores) * seeds.size
        if return_count > _MAX_REQUEST_RETURNS or new_count * return_count > _MAX_REQUEST_MULTIPLICATIONS:
            return None
        if not significance.preload_returns(db, seeds, scores, rank_range_queue.get_decoding_limit(challenge, board)):
            return None
    if unstored_count < untested_count:
        previous = _load_tests(db, challenge.id, board)
    return significance.run_paired_tests(db, seeds, scores, previous)


def _list_scores(challenge: Challenge, board: str, ranking: Ranking) -> tuple[SeedSet, Sequence[SubmissionScore]]:
    seeds = SeedSet.from_challenge(challenge, private=board == "final")._replace(version=ranking.version)
    return seeds, [SubmissionScore(row.submission, row.score, row.late_penalty) for row in ranking.rows]


def _load_tests(db: Db, challenge_id: int, board: str) -> PairedTests | None:
    query = select(StoredPairedTests.digests, StoredPairedTests.matrix)
    if not (row := db.execute(query.filter_by(challenge_id=challenge_id, board=board)).first()):
        return None
    digests = np.frombuffer(row.digests, _DIGEST_DTYPE).tolist()
    bits = np.unpackbits(np.frombuffer(zlib.decompress(row.matrix), np.uint8), count=len(digests) ** 2)
    return PairedTests(digests, bits.view(bool).reshape(len(digests), len(digests)))


def _store_tests(job: JobContext) -> None:
    db, challenge_id, board = job.db, job.payload["challenge_id"], job.payload["board"]
    query = select(Challenge).filter_by(id=challenge_id)
    if not (challenge := db.scalar(query)) or (ranking := Ranking(db, challenge, board)).is_exact:
        return

    def report_progress(fraction: float) -> None:
        db.release()
        job.report_progress(fraction)

    previous = _load_tests(db, challenge_id, board)
    tests = significance.run_paired_tests(db, *_list_scores(challenge, board, ranking), previous, report_progress)
    if tests is previous:
        return
    key = {"challenge_id": challenge_id, "board": board}
    digests = np.array(tests.digests, _DIGEST_DTYPE).tobytes()
    matrix = zlib.compress(np.packbits(tests.separated).tobytes(), 1)
    with job.begin_write():
        if db.scalar(query):
            db.execute(delete(StoredPairedTests).filter_by(**key))
            db.add(StoredPairedTests(**key, digests=digests, matrix=matrix))


COMPUTE_RANK_RANGES = JobKind(rank_range_queue.RANK_RANGE_JOB, "Rank ranges", _store_tests, Workload.INTERACTIVE)
