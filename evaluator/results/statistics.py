"""Confidence intervals and paired comparisons of episode returns.

All are in closed form, so that no evaluation has to import SciPy.
"""

import math
from collections.abc import Sequence

import numpy as np

Z_95 = 1.959963984540054
DIGITS = 12
_QUARTILE_Z, _QUARTILE_CANDIDATES = 3, 7
_UNSEEN_EPISODES = 4
"""A 95% upper bound on the expected count of an outcome that the sample does not contain."""

Bounds = Sequence[float | None]
"""The lowest and the highest possible return. None where there is no such bound."""


def compute_mean(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The sum is exact and then rounded, so the mean is equal on every machine, and true ties stay ties."""
    if weights is None:
        return round(math.fsum(values.tolist()) / len(values), DIGITS)
    return round(math.fsum((values * weights).tolist()), DIGITS)


def compute_mean_interval(values: np.ndarray, bounds: Bounds = (0.0, 1.0)) -> tuple[float, float]:
    """A 95% interval for the mean of values that lie within `bounds`.

    A normal interval misses failures that are too rare to have been seen. So each end is a quantile of
    the Bayesian bootstrap with one more value at that end's bound, which for 0/1 data is Clopper-Pearson.
    """
    low, high = resolve_bounds(values, bounds)
    return (
        max(low, _compute_bootstrap_quantile(np.append(values, low), -Z_95)),
        min(high, _compute_bootstrap_quantile(np.append(values, high), Z_95)),
    )


def compute_stratified_interval(
    values: np.ndarray, weights: np.ndarray, strata: np.ndarray, bounds: Bounds
) -> tuple[float, float]:
    """A 95% interval for a weighted mean, where each stratum has at least two values and only they are random.

    It is `compute_mean_interval` of a plain sample that has this mean and this standard error.
    """
    counts = np.bincount(strata)[strata]
    residuals = (values - np.bincount(strata, values)[strata] / counts) * np.sqrt(counts / (counts - 1))
    low, high = compute_mean_interval(values @ weights + len(values) * weights * residuals, bounds)
    return low if bounds[0] is None else max(low, bounds[0]), high if bounds[1] is None else min(high, bounds[1])


def combine_independent_intervals(means: Sequence[float], intervals: Sequence[Sequence[float]]) -> tuple[float, float]:
    """Return the interval of the mean of independent estimates. Its width is 0 if all of theirs are."""
    mean, (below, above) = (
        compute_mean(np.array(means)),
        np.linalg.norm(np.transpose(intervals) - means, axis=1).tolist(),
    )
    return mean - below / len(means), mean + above / len(means)


def resolve_bounds(values: np.ndarray, bounds: Bounds) -> tuple[float, float]:
    """Replace a missing bound by one beyond the values, by the larger of their range and their absolute mean."""
    lowest, highest = float(values.min()), float(values.max())
    margin = max(highest - lowest, abs(float(values.mean())))
    low = lowest - margin if bounds[0] is None else min(bounds[0], lowest)
    return low, highest + margin if bounds[1] is None else max(bounds[1], highest)


def compute_multi_task_interval(returns_by_seed: np.ndarray, bounds: Sequence[Bounds]) -> tuple[float, float]:
    """The tasks share their seeds, so one sample is a seed's mean return over them. `bounds` has each task's."""
    return compute_mean_interval(returns_by_seed, average_bounds(bounds))


def average_bounds(bounds: Sequence[Bounds]) -> Bounds:
    """Return the bounds of a mean over tasks, given each task's."""
    return [None if None in end else float(np.mean(end)) for end in zip(*bounds, strict=True)]


def compute_paired_z(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean of `first - second` in standard errors. The samples are paired by seed."""
    difference = first - second
    mean = float(difference.mean())
    if mean == 0 or len(difference) < 2:
        return 0.0
    error = float(difference.std(ddof=1)) / len(difference) ** 0.5
    return mean / error if error else mean * np.inf


def _compute_bootstrap_quantile(values: np.ndarray, z: float) -> float:
    """From the first three moments of a Dirichlet-weighted mean (Wilson-Hilferty), so that nothing is sampled."""
    count, mean = len(values), float(values.mean())
    centred = values - mean
    squared = centred * centred
    deviation = float(squared.mean() / (count + 1)) ** 0.5
    if deviation < 1e-15:
        return mean
    skew = 2 * float((squared * centred).mean()) / ((count + 1) * (count + 2)) / deviation**3
    shift = z / 6 - skew / 36
    return mean + deviation * 2 * shift * (3 + 3 * skew * shift + (skew * shift) ** 2)


def compute_iqm_interval(samples: Sequence[np.ndarray], bounds: Sequence[Bounds]) -> tuple[float, float]:
    """Return the interval of the mean of the tasks' interquartile means. Each task has a sample and its bounds."""
    mirrored = [[None if end is None else -end for end in reversed(ends)] for ends in bounds]
    return _compute_iqm_lower_end(samples, bounds), -_compute_iqm_lower_end([-sample for sample in samples], mirrored)


def _compute_iqm_lower_end(samples: Sequence[np.ndarray], bounds: Sequence[Bounds]) -> float:
    """The interquartile mean is the mean of 2 clip(x, a, b) - (a + b) / 2, where a and b are the true quartiles.

    Another a can only raise that mean, and another b only lower it. The sample's a may lie across a gap from the true
    one, so every plausible a is tried, task by task, and the lowest end of the mean's interval is kept.
    """
    candidates = [_list_quartile_pairs(sample, ends) for sample, ends in zip(samples, bounds, strict=True)]
    selected = [pairs[-1] for pairs in candidates]

    def compute_end(pairs: list[tuple[float, float]]) -> float:
        terms = [2 * sample.clip(a, b) - (a + b) / 2 for sample, (a, b) in zip(samples, pairs, strict=True)]
        return compute_multi_task_interval(
            np.mean(terms, axis=0), [((3 * a - b) / 2, (3 * b - a) / 2) for a, b in pairs]
        )[0]

    for index, pairs in enumerate(candidates):
        selected = min(([*selected[:index], pair, *selected[index + 1 :]] for pair in pairs), key=compute_end)
    return compute_end(selected)


def _list_quartile_pairs(sample: np.ndarray, bounds: Bounds) -> list[tuple[float, float]]:
    """Return each plausible lower quartile with the sample's upper one. The sample's own pair is the last."""
    count, ordered = len(sample), np.append(resolve_bounds(sample, bounds)[0], np.sort(sample))
    lowest_rank = max(0, math.floor(count / 4 - _QUARTILE_Z * math.sqrt(count * 3 / 16)))
    ranks = np.linspace(lowest_rank, count // 4 + 1, _QUARTILE_CANDIDATES).round().astype(int)
    return [(lower, float(ordered[count - count // 4])) for lower in np.unique(ordered[ranks]).tolist()]


def compute_mean_minus_std_interval(samples: Sequence[np.ndarray], bounds: Sequence[Bounds]) -> tuple[float, float]:
    """Return the interval of the mean of the tasks' means less their standard deviations.

    Episodes that were too rare to be seen raise a deviation, whether they are good or bad. So the normal interval is
    joined with the ones that an added episode at either bound gives, and with the metric after several of them.
    """
    ends = [resolve_bounds(sample, limits) for sample, limits in zip(samples, bounds, strict=True)]
    candidates: list[float] = []
    for side in (0, 1):
        for count, z in ((0, Z_95), (1, Z_95), (_UNSEEN_EPISODES, 0)):
            extended = [np.append(sample, [end[side]] * count) for sample, end in zip(samples, ends, strict=True)]
            candidates += compute_normal_interval(np.mean(list(map(compute_mean_minus_std_terms, extended)), axis=0), z)
    return min(candidates), max(candidates)


def compute_mean_minus_std_terms(returns: np.ndarray) -> np.ndarray:
    """Return a value for each episode, whose mean is the metric and whose dispersion is its sampling error."""
    deviation = returns.std()
    return returns - ((returns - returns.mean()) ** 2 / deviation + deviation) / 2 if deviation else returns


def compute_normal_interval(terms: np.ndarray, z: float = Z_95) -> tuple[float, float]:
    mean, margin = float(terms.mean()), z * float(terms.std(ddof=1)) / len(terms) ** 0.5
    return mean - margin, mean + margin
