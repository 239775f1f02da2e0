"""Tests which pairs of submissions differ significantly. The leaderboards and the Compare page both use it.

Every pair is tested, because "not significantly different" is not transitive and groups of neighbours would hide that.
A change tests only the new entries, for which each process caches up to `_MAX_CACHE_BYTES` of returns.
"""

import struct
from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import groupby
from threading import Lock
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from sqlalchemy import select
from sqlalchemy.orm import contains_eager, load_only

from gridarena.evaluator.results.statistics import Z_95, compute_paired_z
from gridarena.server.scoring import results
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Run, StoredSuite

_MAX_CACHE_BYTES = 256_000_000
_RETURNS_PER_BLOCK = 1_000_000
_MAX_BLOCK_SIZE = 250
_returns_cache: LRUCache[object, np.ndarray] = LRUCache(_MAX_CACHE_BYTES, getsizeof=lambda returns: returns.nbytes)
_returns_lock = Lock()


class SeedSet(NamedTuple):
    version: int
    private: bool
    size: int

    @classmethod
    def from_challenge(cls, challenge: Challenge, *, private: bool) -> SeedSet:
        spec = challenge.spec
        return cls(challenge.version, private, spec.private_seeds if private else spec.public_seeds)


class SubmissionScore(NamedTuple):
    submission_id: int
    score: float
    """The ranking metric after the penalty."""
    penalty: float


class _Samples(NamedTuple):
    means: np.ndarray
    deviations: np.ndarray
    """From the submission's mean, with shape (submissions, seeds)."""
    variances: np.ndarray


class PairedTests(NamedTuple):
    digests: list[int]
    """Identifies the score of each row and column. See `compute_digests`."""
    separated: np.ndarray
    """A symmetric Boolean matrix: whether each pair differs significantly."""


def compute_digests(seeds: SeedSet, scores: Sequence[SubmissionScore]) -> list[int]:
    """Return a 64-bit hash for each score, of all that determines its tests."""
    return [int.from_bytes(blake2b(struct.pack("<q?qqdd", *seeds, *score), digest_size=8).digest()) for score in scores]


def run_paired_tests(
    db: Db,
    seeds: SeedSet,
    scores: Sequence[SubmissionScore],
    previous: PairedTests | None = None,
    report_progress: Callable[[float], None] = lambda _: None,
) -> PairedTests:
    """Run the paired z-test on every pair in `scores` that is not in `previous`."""
    digests = compute_digests(seeds, scores)
    if previous and previous.digests == digests:
        return previous
    tested = {digest: index for index, digest in enumerate(previous.digests if previous else ())}
    if previous and tested:
        old_indices = [tested.get(digest, 0) for digest in digests]
        separated = previous.separated.take(old_indices, axis=0).take(old_indices, axis=1)
    else:
        separated = np.zeros((len(scores), len(scores)), bool)
    new_indices = [index for index, digest in enumerate(digests) if digest not in tested]
    remaining = set(range(len(scores)))

    def load_block(indices: Sequence[int]) -> _Samples:
        report_progress((len(scores) - len(remaining)) / len(new_indices))
        return _load_samples(db, seeds, scores, indices)

    # Blocks keep the peak memory independent of the leaderboard's size.
    size = max(1, min(_MAX_BLOCK_SIZE, _RETURNS_PER_BLOCK // seeds.size))
    for rows in _split_blocks(new_indices, 8 * size):
        row_samples = _Samples(*map(np.concatenate, zip(*map(load_block, _split_blocks(rows, size)), strict=True)))
        # Cached returns go first. Otherwise each miss would evict returns that this scan has yet to read.
        order = sorted(remaining, key=lambda index: (not _is_cached(db, seeds, scores[index]), index))
        for columns in _split_blocks(order, size):
            block = _test_pairs(row_samples, load_block(columns))
            separated[np.ix_(rows, columns)], separated[np.ix_(columns, rows)] = block, block.T
        remaining.difference_update(rows)
    return PairedTests(digests, separated)


def preload_returns(db: Db, seeds: SeedSet, scores: Sequence[SubmissionScore], max_count: int) -> bool:
    """Decode up to `max_count` of the uncached submissions in `scores`. Return whether that was all of them."""
    missing_ids = [score.submission_id for score in scores if not _is_cached(db, seeds, score)]
    _load_centred_returns(db, seeds, missing_ids[:max_count])
    return len(missing_ids) <= max_count


def _is_cached(db: Db, seeds: SeedSet, score: SubmissionScore) -> bool:
    with _returns_lock:
        return (db.engine, seeds, score.submission_id) in _returns_cache


def compare_intervals(scores: Sequence[float], intervals: Sequence[tuple[float, float] | None]) -> np.ndarray:
    """As `PairedTests.separated`, for an exact final leaderboard, whose entries share no seeds.

    A pair differs if its difference exceeds the combined margins of `intervals`. An exact score has None there.
    """
    pairs = zip(scores, intervals, strict=True)
    bounds = np.array([interval or (score, score) for score, interval in pairs]).reshape(-1, 2)
    values = np.array(scores)
    below, above = values - bounds[:, 0], bounds[:, 1] - values
    separated = values[:, None] != values
    for index in np.flatnonzero((below != 0) | (above != 0)).tolist():
        is_better = values[index] - values > np.hypot(below[index], above)
        separated[index] = separated[:, index] = is_better | (values - values[index] > np.hypot(below, above[index]))
    return separated


def _test_pairs(first: _Samples, second: _Samples) -> np.ndarray:
    """Test every pair as `compute_paired_z` does, with one matrix product."""
    count = first.deviations.shape[1]
    difference = first.means[:, None] - second.means
    variance_sum = first.variances[:, None] + second.variances
    variance = variance_sum - 2 * (first.deviations @ second.deviations.T) / (count - 1)
    margin = count * difference**2 - Z_95**2 * variance
    separated = (margin > 0) & (difference != 0)
    # A pair is tested individually where rounding error in the product could change the outcome.
    for row, column in np.argwhere((np.abs(margin) < 1e-9 * variance_sum) & (difference != 0)):
        pair = (first.means[row] + first.deviations[row], second.means[column] + second.deviations[column])
        separated[row, column] = abs(compute_paired_z(*pair)) > Z_95
    return separated


def _load_samples(db: Db, seeds: SeedSet, scores: Sequence[SubmissionScore], indices: Sequence[int]) -> _Samples:
    """A penalty scales all of a submission's returns by one factor, so that their mean is its score."""
    submission_ids, means, penalties = zip(*(scores[index] for index in indices), strict=True)
    deviations = np.array(_load_centred_returns(db, seeds, submission_ids))
    deviations *= (1 - np.array(penalties) * np.where(np.array(means) < 0, -1, 1))[:, None]
    variances = np.einsum("ij,ij->i", deviations, deviations) / (deviations.shape[1] - 1)
    return _Samples(np.array(means), deviations, variances)


def _load_centred_returns(db: Db, seeds: SeedSet, submission_ids: Sequence[int]) -> list[np.ndarray]:
    with _returns_lock:
        cached = {key: _returns_cache.get((db.engine, seeds, key)) for key in submission_ids}
    centred = {key: returns for key, returns in cached.items() if returns is not None}
    if missing := cached.keys() - centred.keys():
        query = (
            select(Run)
            .join(StoredSuite)
            .options(load_only(Run.submission_id), contains_eager(Run.suite))
            .where(Run.submission_id.in_(missing))
            .where(StoredSuite.version == seeds.version, StoredSuite.private == seeds.private)
            .order_by(Run.submission_id, StoredSuite.task)
        )
        for submission_id, runs in groupby(db.scalars(query), key=lambda run: run.submission_id):
            returns = results.get_metric_by_seed(list(runs))
            centred[submission_id] = returns - returns.mean()
            with _returns_lock:
                _returns_cache[db.engine, seeds, submission_id] = centred[submission_id]
    return [centred[submission_id] for submission_id in submission_ids]


def _split_blocks(indices: list[int], size: int) -> list[list[int]]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
