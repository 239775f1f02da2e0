"""How often a study's 95% intervals cover the true value, on simulated training runs. It times nothing."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from harness import Row

from gridarena.evaluator.study import aggregates

TRIAL_COUNT = 300
FAILURE_RATES = (0.1, 0.3, 0.5)
"""For each task, the probability that a training run learns little."""


def sample_runs(rng: np.random.Generator, run_count: int) -> list[np.ndarray]:
    return [
        np.where(rng.random(run_count) < rate, rng.uniform(0, 0.3, run_count), rng.uniform(0.7, 1, run_count))
        for rate in FAILURE_RATES
    ]


def run_benchmark() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    population = sample_runs(rng, 200_000)
    expected = {name: compute(population) for name, compute in aggregates.AGGREGATES.items()}
    expected |= {"probability of improvement": 0.5, "one task's mean": population[1].mean()}
    for run_count in (3, 5, 10, 20):
        covered_counts: Counter[str] = Counter()
        for _ in range(TRIAL_COUNT):
            runs = sample_runs(rng, run_count)
            estimates = aggregates.estimate_aggregates(runs) | {
                "probability of improvement": aggregates.estimate_improvement_probability(
                    runs, sample_runs(rng, run_count)
                ),
                "one task's mean": aggregates.estimate_means(runs[1][None])[0],
            }
            covered_counts.update(name for name, (_, (low, high)) in estimates.items() if low <= expected[name] <= high)
        for name in expected:
            yield Row(f"Coverage of {name}, {run_count} runs", 100 * covered_counts[name] / TRIAL_COUNT, unit="%")
