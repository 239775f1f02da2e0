import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from gridarena.evaluator.study import aggregates

# A row for each task. The expected figures are what rliable 1.2.0 gives for these scores.
FIRST = np.array([[8, 10, 7, 10, 10], [3, 11, 11, 0, 6], [0, 7, 10, 9, 4], [0, 9, 0, 2, 5]]) / 10
SECOND = np.array([[0, 7, 8, 2, 6], [1, 5, 8, 9, 11], [8, 12, 8, 6, 11], [8, 12, 5, 4, 4]]) / 10

scores = st.lists(st.integers(0, 12).map(lambda tenths: tenths / 10), min_size=1, max_size=6).map(np.array)


def assert_equal(estimate, value, interval):
    assert estimate.value == pytest.approx(value, abs=1e-12)
    assert estimate.ci95 == pytest.approx(interval, abs=0.011)


def test_the_estimates_match_rliable():
    estimates = aggregates.estimate_aggregates(list(FIRST))
    assert_equal(estimates["mean"], 0.61, (0.465, 0.755))
    assert_equal(estimates["median"], 0.61, (0.39, 0.83))
    assert_equal(estimates["iqm"], 0.68, (0.43, 0.87))
    assert_equal(estimates["optimality_gap"], 0.4, (0.26, 0.54))
    assert_equal(aggregates.estimate_improvement_probability(list(FIRST), list(SECOND)), 0.485, (0.335, 0.645))
    low, middle, high = aggregates.estimate_profile(list(FIRST), np.array([0.2, 0.5, 1]))
    assert_equal(low, 0.75, (0.6, 0.9))
    assert_equal(middle, 0.6, (0.45, 0.75))  # The binomial quantiles. 2.3% of samples reach 0.8.
    assert_equal(high, 0.1, (0, 0.2))


def test_the_median_is_that_of_the_tasks_means():
    assert aggregates.compute_median([np.array([0, 0, 0.9]), np.array([0.1]), np.array([1.0, 1.0])]) == pytest.approx(
        0.3
    )


@settings(max_examples=20)
@given(scores, scores)
def test_the_probability_of_improvement_is_mann_whitneys(first, second):
    share = stats.mannwhitneyu(first, second, method="asymptotic").statistic / len(first) / len(second)
    assert aggregates.estimate_improvement_probability([first], [second]).value == pytest.approx(share)


def test_a_task_with_fewer_runs_weighs_as_much_as_the_others():
    uneven, even = [FIRST[0, :2], np.tile(FIRST[1, :2], 3)], [FIRST[0, :2], FIRST[1, :2]]
    for statistic in aggregates.AGGREGATES.values():
        assert statistic(uneven) == pytest.approx(statistic(even))
    low, high = aggregates.estimate_aggregates(uneven)["iqm"].ci95
    assert low < aggregates.compute_iqm(uneven) < high


def test_tasks_are_resampled_independently():
    estimates = aggregates.estimate_aggregates([np.zeros(5), np.ones(5)])
    assert estimates["mean"].ci95 == (0.5, 0.5)


def test_one_run_has_no_interval():
    assert aggregates.estimate_aggregates([FIRST[0], FIRST[1, :1]])["mean"] == (pytest.approx(0.6), None)
