"""Statistics over training runs and tasks, as Agarwal et al. (2021) define them.

`Runs` has one array for each task, with a score for each training run along its last axis. Every task has equal
weight, even if it has fewer runs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

Runs = Sequence[np.ndarray]

_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 10_000, 1000


class Estimate(NamedTuple):
    value: float
    ci95: tuple[float, float] | None
    """None where a task has a single run, which gives no estimate of the variance between runs."""


def compute_mean(runs: Runs) -> np.ndarray:
    return np.mean([task.mean(axis=-1) for task in runs], axis=0)


def compute_median(runs: Runs) -> np.ndarray:
    """Return the median of the tasks' means."""
    return np.median([task.mean(axis=-1) for task in runs], axis=0)


def compute_iqm(runs: Runs) -> np.ndarray:
    """The mean of the middle half of all the scores."""
    pooled, counts = np.concatenate(runs, axis=-1), [task.shape[-1] for task in runs]
    if len(set(counts)) == 1:
        return stats.trim_mean(pooled, 0.25, axis=-1)
    order, trim = pooled.argsort(axis=-1), sum(counts) // 4 / sum(counts)
    weights = np.repeat(1 / len(counts) / np.array(counts), counts)[order]
    trimmed_weights = np.diff(weights.cumsum(axis=-1).clip(trim, 1 - trim), prepend=trim, axis=-1)
    return np.average(np.take_along_axis(pooled, order, axis=-1), weights=trimmed_weights, axis=-1)


def compute_optimality_gap(runs: Runs) -> np.ndarray:
    """How far the scores fall short of 1, on average."""
    return 1 - compute_mean([np.minimum(task, 1) for task in runs])


AGGREGATE_TITLES = {"mean": "Mean", "median": "Median", "iqm": "IQM", "optimality_gap": "Optimality gap"}
AGGREGATES = {
    "mean": compute_mean,
    "median": compute_median,
    "iqm": compute_iqm,
    "optimality_gap": compute_optimality_gap,
}


def estimate_aggregates(runs: Runs) -> dict[str, Estimate]:
    estimates = _estimate_with_bootstrap(
        lambda resampled: np.array([compute(resampled) for compute in AGGREGATES.values()]), runs
    )
    return dict(zip(AGGREGATES, estimates, strict=True))


def estimate_means(rows: np.ndarray) -> list[Estimate]:
    """Estimate the mean of each row. A column is one training run."""
    runs = np.arange(rows.shape[1])
    return _estimate_with_bootstrap(lambda resampled: rows[:, resampled[0].astype(int)].mean(axis=-1), [runs])


def estimate_improvement_probability(first: Runs, second: Runs) -> Estimate:
    """Estimate the probability that a run of `first` beats one of `second` on a random task. A tie counts half."""

    def compute_probability(resampled: Runs) -> np.ndarray:
        pairs = zip(resampled[: len(first)], resampled[len(first) :], strict=True)
        signs = [
            np.sign(first_runs[..., None] - second_runs[..., None, :]).mean(axis=(-2, -1))
            for first_runs, second_runs in pairs
        ]
        return (np.mean(signs, axis=0)[None] + 1) / 2

    return _estimate_with_bootstrap(compute_probability, [*first, *second])[0]


def estimate_profile(runs: Runs, thresholds: np.ndarray) -> list[Estimate]:
    """Estimate, for each threshold, the fraction of runs that score above it."""
    return _estimate_with_bootstrap(
        lambda resampled: compute_mean([np.less.outer(thresholds, task) for task in resampled]), runs
    )


def _estimate_with_bootstrap(statistic: Callable[[Runs], np.ndarray], runs: Runs) -> list[Estimate]:
    """Percentile intervals from a stratified bootstrap, which resamples each task's runs independently."""
    values = statistic(runs).tolist()
    if min(map(len, runs)) < 2:
        return [Estimate(value, None) for value in values]
    low, high = stats.bootstrap(
        tuple(runs),
        lambda *resampled, axis: statistic(resampled),
        n_resamples=_RESAMPLE_COUNT,
        batch=_RESAMPLE_BATCH_SIZE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return [
        Estimate(value, (below, above)) for value, below, above in zip(values, low.tolist(), high.tolist(), strict=True)
    ]
