"""Coverage by simulation. Run it with -s to see each figure."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

from gridarena.evaluator.results.statistics import compute_iqm_interval, compute_mean_minus_std_interval

TRIAL_COUNT = 200
MIN_COVERAGE = 0.95 - 3 * (0.95 * 0.05 / TRIAL_COUNT) ** 0.5
METRICS = {
    "iqm": (lambda returns: stats.trim_mean(returns, 0.25), compute_iqm_interval),
    "mean_minus_std": (lambda returns: returns.mean() - returns.std(), compute_mean_minus_std_interval),
}
DISTRIBUTIONS = {
    "rare successes": (lambda rng, count: 1.0 * (rng.random(count) < 0.02), (0, 1)),
    "a gap near the upper quartile": (lambda rng, count: 1.0 * (rng.random(count) < 0.27), (0, 1)),
    "a gap near the lower quartile": (lambda rng, count: 1.0 * (rng.random(count) < 0.73), (0, 1)),
    "doorkey": (lambda rng, count: (1 - rng.integers(7, 18, count) / 400) * (rng.random(count) > 0.22), (0, 1)),
    "skewed costs": (lambda rng, count: -rng.gamma(2, 75, count), (None, 0)),
}


@cache
def estimate_true_metric(metric, distribution):
    """Return the metric of a large sample, and the generator's state after that sample."""
    rng = np.random.default_rng(0)
    return METRICS[metric][0](DISTRIBUTIONS[distribution][0](rng, 400_000)), rng.bit_generator.state


@pytest.mark.parametrize(("seed_count", "task_count"), [(20, 1), (200, 1), (200, 2)])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("metric", METRICS)
def test_an_interval_covers_the_true_metric(metric, distribution, seed_count, task_count):
    (_, compute_interval), (sample, bounds) = METRICS[metric], DISTRIBUTIONS[distribution]
    rng = np.random.default_rng(0)
    expected, rng.bit_generator.state = estimate_true_metric(metric, distribution)
    trials = ([sample(rng, seed_count) for _ in range(task_count)] for _ in range(TRIAL_COUNT))
    low, high = np.transpose([compute_interval(samples, [bounds] * task_count) for samples in trials])
    coverage = np.mean((low <= expected + 1e-9) & (expected - 1e-9 <= high))
    print(f"{metric}, {distribution}, {seed_count} seeds, {task_count} tasks: covers {coverage:.3f}")
    assert coverage >= MIN_COVERAGE


def test_the_iqm_interval_is_barely_wider_than_the_sampling_error():
    samples = np.random.default_rng(0).normal(size=(1000, 1000))
    expected_width = np.ptp(np.percentile(stats.trim_mean(samples, 0.25, axis=1), [2.5, 97.5]))
    widths = [np.ptp(compute_iqm_interval([sample], [(None, None)])) for sample in samples[:20]]
    assert np.mean(widths) == pytest.approx(expected_width, rel=0.1)
