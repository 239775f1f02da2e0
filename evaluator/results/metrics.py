"""The metric that a challenge ranks by, on one task and over several.

Each metric is decomposed into one term for each seed, whose mean is the metric and whose dispersion is its sampling
error. Intervals and paired tests can then treat every metric like returns.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.results.statistics import (
    Bounds,
    average_bounds,
    compute_iqm_interval,
    compute_mean_minus_std_interval,
    compute_mean_minus_std_terms,
    compute_multi_task_interval,
    compute_normal_interval,
)
from gridarena.plugins.errors import AgentError
from gridarena.plugins.registry import get_registry

BUILT_IN_METRICS = {
    "mean": "mean return",
    "mean_minus_std": "mean return less its standard deviation",
    "iqm": "interquartile mean return",
    "success_rate": "success rate",
}
_JACKKNIFE_BLOCK_COUNT = 40

Summary = Mapping[str, Any]


@dataclass(frozen=True)
class RankingMetric:
    """A ranking metric on one task."""

    rank_by: str = "mean"
    low: float = 0
    high: float = 1
    """With `low`, the values that are normalised to 0 and 1."""

    @property
    def name(self) -> str:
        """Such as "normalised mean return"."""
        return "normalised " * ((self.low, self.high) != (0, 1)) + BUILT_IN_METRICS.get(self.rank_by, self.rank_by)

    @property
    def is_mean_return(self) -> bool:
        return self == RankingMetric()

    def normalise(self, value: Any) -> Any:
        return (value - self.low) / (self.high - self.low)

    def get_bounds(self, return_bounds: Bounds) -> Bounds:
        """Return the bounds of the normalised metric."""
        if self.rank_by == "success_rate":
            return 0.0, 1.0
        low, high = return_bounds if self.rank_by in BUILT_IN_METRICS else (None, None)
        ends = (None if self.rank_by == "mean_minus_std" else low, high)
        return [None if end is None else self.normalise(end) for end in ends]

    def compute_summary_fields(self, episodes: Episodes) -> dict[str, Any]:
        """Return what `compute_per_seed_terms` needs in a result's summary: the jackknife of a plugin's metric."""
        if self.rank_by in BUILT_IN_METRICS:
            return {}
        compute: Callable[[Any], float] = get_registry().metrics[self.rank_by].compute
        blocks = _assign_blocks(len(episodes))
        try:
            subsamples = (_select_episodes(episodes, blocks != block) for block in np.unique(blocks))
            estimates = [float(compute(sample)) for sample in (episodes, *subsamples)]
        except Exception as error:
            raise AgentError(f"the metric {self.rank_by} failed on its episodes with {error!r}.") from error
        if not math.isfinite(estimates[0]):
            raise AgentError(f"the metric {self.rank_by} is {estimates[0]} on its episodes, which cannot be ranked.")
        return {"jackknife": [value if math.isfinite(value) else estimates[0] for value in estimates]}

    def compute_per_seed_terms(self, episodes: Episodes, summary: Summary) -> np.ndarray:
        values = episodes.returns
        if self.rank_by == "success_rate":
            values = (episodes.outcomes == SUCCESS).astype(float)
        elif self.rank_by == "mean_minus_std":
            values = compute_mean_minus_std_terms(values)
        elif self.rank_by == "iqm":
            values = _compute_iqm_terms(values)
        elif self.rank_by != "mean":
            values = _compute_jackknife_terms(summary["jackknife"], len(values))
        return self.normalise(values)


def compute_score(
    metrics: Sequence[RankingMetric],
    episodes: Sequence[Episodes],
    summaries: Sequence[Summary],
    bounds: Sequence[Bounds],
) -> tuple[float, tuple[float, float]]:
    """Return the mean of the tasks' metrics with its 95% interval. The tasks share seeds. `bounds` are of returns."""
    tasks = list(zip(metrics, episodes, summaries, bounds, strict=True))
    values = np.mean(
        [metric.compute_per_seed_terms(task_episodes, summary) for metric, task_episodes, summary, _ in tasks], axis=0
    )
    score = math.fsum(values.tolist()) / len(values)
    rank_by, limits = metrics[0].rank_by, [metric.get_bounds(task_bounds) for metric, _, _, task_bounds in tasks]
    if rank_by in ("mean", "success_rate"):
        low, high = compute_multi_task_interval(values, limits)
    elif rank_by in BUILT_IN_METRICS:
        # Both metrics commute with the normalisation, and neither can pass a bound of its own.
        compute_interval = compute_iqm_interval if rank_by == "iqm" else compute_mean_minus_std_interval
        samples = [metric.normalise(task_episodes.returns) for metric, task_episodes, _, _ in tasks]
        low, high = compute_interval(
            samples, [replace(metric, rank_by="mean").get_bounds(task_bounds) for metric, _, _, task_bounds in tasks]
        )
        lowest, highest = average_bounds(limits)
        low = min(score, low if lowest is None else max(low, lowest))
        high = max(score, high if highest is None else min(high, highest))
    else:
        low, high = compute_normal_interval(values)
    return round(score, 12), (round(low, 12), round(high, 12))


def _compute_iqm_terms(returns: np.ndarray) -> np.ndarray:
    """A quarter of the episodes, rounded down, is trimmed at each end."""
    middle = np.sort(returns)[len(returns) // 4 : len(returns) - len(returns) // 4]
    clipped = returns.clip(middle[0], middle[-1])
    return middle.mean() + (clipped - clipped.mean()) * len(returns) / len(middle)


def _compute_jackknife_terms(estimates: Sequence[float], count: int) -> np.ndarray:
    estimate, *block_estimates = estimates
    by_block = (len(block_estimates) - 1) * (np.mean(block_estimates) - np.array(block_estimates))
    deviations = by_block[_assign_blocks(count)] * (count / len(block_estimates)) ** 0.5
    return estimate + deviations - deviations.mean()


def _assign_blocks(count: int) -> np.ndarray:
    return np.arange(count) % _JACKKNIFE_BLOCK_COUNT


def _select_episodes(episodes: Episodes, mask: np.ndarray) -> Episodes:
    return Episodes(episodes.seeds[mask], episodes.steps[mask], episodes.outcomes[mask], episodes.returns[mask])
