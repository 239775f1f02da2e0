from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from gridarena.evaluator.results.statistics import Z_95
from gridarena.server.reports import significance
from gridarena.server.reports.significance import SeedSet, SubmissionScore, compare_intervals, run_paired_tests
from gridarena.server.scoring.standings import get_penalised_score


@pytest.mark.filterwarnings("ignore:Precision loss")
@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([(0.9, 0.05), (0, 1), (-1500, 300)]))
def test_incremental_blockwise_tests_agree_with_scipy(seed, scale):
    rng = np.random.default_rng(seed)
    shared = rng.normal(*scale, 30)
    returns = shared + scale[1] * (rng.normal(0, 0.2, (25, 1)) + rng.normal(0, 0.5, (25, 30)))
    returns[1], returns[2] = returns[0], returns[0] + scale[1] / 1000
    penalties = [0, 0, 0, *rng.choice([0, 0, 0.1, 1], 22).tolist()]
    entries = [
        SubmissionScore(index, get_penalised_score(returns[index].mean(), penalty), penalty)
        for index, penalty in enumerate(penalties)
    ]
    scores = np.array(
        [returns[entry.submission_id] * (entry.score / returns[entry.submission_id].mean()) for entry in entries]
    )
    scores[:3] = returns[:3]
    expected = np.abs(ttest_rel(scores[:, None], scores[None], axis=2).statistic) > Z_95
    assert (expected[0, 1], expected[0, 2]) == (False, True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(significance, "_MAX_BLOCK_SIZE", 2)
        patch.setattr(
            significance,
            "_load_centred_returns",
            lambda _, __, ids: [returns[key] - returns[key].mean() for key in ids],
        )
        tests = None
        for size in (20, 0, 25, 10, 18):
            order = rng.permutation(25)[:size]
            tests = run_paired_tests(Mock(), SeedSet(1, False, 30), [entries[index] for index in order], tests)
            assert (tests.separated == expected[np.ix_(order, order)]).all()


def test_interval_comparisons_agree_with_the_pairwise_definition():
    rng = np.random.default_rng(0)
    scores, (below, above) = rng.integers(0, 10, 40) / 10, rng.random((2, 40)) / 5 * (rng.random((2, 40)) < 0.4)
    intervals = [
        (score - low, score + high) if low or high else None
        for score, low, high in zip(scores, below, above, strict=True)
    ]
    is_better = scores[:, None] - scores > np.hypot(below[:, None], above)
    assert (compare_intervals(scores.tolist(), intervals) == is_better | is_better.T).all()
