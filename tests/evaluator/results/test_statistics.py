import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gridarena.evaluator.results.statistics import Z_95, compute_mean_interval, compute_paired_z

TRIALS = 2000


def sample_doorkey_returns(rng, count, failure_rate):
    """Returns whose true mean is 0.97 * (1 - failure_rate)."""
    return (1 - rng.integers(7, 18, count) / 400) * (rng.random(count) >= failure_rate)


@pytest.mark.parametrize("count", [50, 200, 1000])
@pytest.mark.parametrize("failure_rate", [0, 0.001, 0.003, 0.01, 0.05, 0.5, 0.98])
def test_intervals_cover_the_true_mean(count, failure_rate):
    rng, expected = np.random.default_rng(0), 0.97 * (1 - failure_rate)
    low, high = np.transpose(
        [compute_mean_interval(sample_doorkey_returns(rng, count, failure_rate)) for _ in range(TRIALS)]
    )
    coverage = np.mean((low <= expected) & (expected <= high))
    print(f"{count} seeds, failure rate {failure_rate}: covers {coverage:.3f}, width {np.mean(high - low):.4f}")
    assert coverage >= 0.94  # Two standard errors of this simulation below 0.95.


@pytest.mark.parametrize("failures", [0, 1, 2, 10, 100, 500, 999, 1000])
def test_on_all_or_nothing_returns_it_is_the_exact_binomial_interval(failures):
    exact = stats.binomtest(1000 - failures, 1000).proportion_ci()
    actual = compute_mean_interval((np.arange(1000) >= failures).astype(float))
    assert actual == pytest.approx(exact, abs=0.01 * (exact.high - exact.low))


@pytest.mark.parametrize(("count", "failure_rate"), [(1000, 0.2), (1000, 0.5), (10_000, 0.02)])
def test_where_a_normal_interval_is_right_it_is_barely_wider(count, failure_rate):
    returns = sample_doorkey_returns(np.random.default_rng(0), count, failure_rate)
    low, high = compute_mean_interval(returns)
    assert high - low < 1.05 * 2 * Z_95 * stats.sem(returns)


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=50))
def test_an_interval_brackets_the_mean_within_bounds(values):
    low, high = compute_mean_interval(np.array(values), (-1, 1))
    assert -1 <= low <= np.mean(values) + 1e-12
    assert np.mean(values) - 1e-12 <= high <= 1


UNBOUNDED = {
    "landings with rare crashes": lambda rng, count: np.where(
        rng.random(count) < 0.005, rng.normal(-80, 60, count), rng.normal(275, 20, count)
    ),
    "a ceiling with rare falls": lambda rng, count: np.where(rng.random(count) < 0.003, 30.0, 500.0),
    "a floor with rare successes": lambda rng, count: np.where(rng.random(count) < 0.005, -110.0, -200.0),
    "skewed costs": lambda rng, count: -rng.gamma(2, 75, count),
    "a heavy tail": lambda rng, count: rng.lognormal(3, 1.5, count),
    "around zero": lambda rng, count: rng.normal(0, 3, count),
}


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize("name", UNBOUNDED)
def test_intervals_of_unbounded_returns_cover_the_true_mean(name, count):
    rng = np.random.default_rng(0)
    expected = UNBOUNDED[name](rng, 1_000_000).mean()
    low, high = np.transpose([compute_mean_interval(UNBOUNDED[name](rng, count), (None, None)) for _ in range(1000)])
    coverage = np.mean((low <= expected) & (expected <= high))
    print(f"{name}, {count} seeds: covers {coverage:.3f}, width {np.mean(high - low):.3f}")
    assert coverage >= 0.936  # Two standard errors of this simulation below 0.95.


def test_paired_z_is_the_paired_t_statistic():
    first, second = np.random.default_rng(0).random((2, 100))
    assert compute_paired_z(first, second) == pytest.approx(stats.ttest_rel(first, second).statistic)
    assert compute_paired_z(first, first) == 0
    assert compute_paired_z(np.ones(5), np.zeros(5)) > Z_95
