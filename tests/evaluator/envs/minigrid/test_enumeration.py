import os
from functools import cache

import numpy as np
import pytest
from scipy import stats

from gridarena.evaluator.envs.minigrid.enumeration import enumerate_initial_states
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite

QUICK_TASKS = [
    "DoorKey-6x6",
    "Empty-Random-5x5",
    "LavaCrossingS9N1",
    "LavaGapS7",
    "MemoryS13Random",
    "RedBlueDoors-6x6",
]
SLOW_TASKS = [
    *(f"Empty-{size}" for size in ("5x5", "6x6", "8x8", "16x16", "Random-6x6")),
    *("DoorKey-5x5", "DoorKey-8x8", "DistShift1", "DistShift2", "LavaGapS5", "LavaGapS6", "RedBlueDoors-8x8"),
    *("LavaCrossingS9N2", "LavaCrossingS9N3", "SimpleCrossingS9N1", "SimpleCrossingS9N2", "SimpleCrossingS9N3"),
    *(f"MemoryS{size}" for size in (7, 9, 11, 13, "17Random")),
]
RESETS = int(os.environ.get("GRIDARENA_TEST_RESETS", 0))


def compute_p_value(probabilities, counts):
    """The p-value of a chi-squared test. Rare states are pooled with others of similar probability."""
    order = np.argsort(probabilities, kind="stable")
    expected = probabilities[order] * counts.sum()
    _, pools = np.unique((expected.cumsum() - expected) // 10, return_inverse=True)
    if not pools.any():
        return 1.0
    return stats.chisquare(np.bincount(pools, counts[order]), np.bincount(pools, expected)).pvalue


@cache
def enumerate_and_sample(name, reset_count):
    suite = build_suite(Task(f"MiniGrid-{name}-v0"), range(reset_count))
    states, probabilities = enumerate_initial_states(suite)
    indices = {key: index for index, key in enumerate(states.iter_keys())}
    sampled = np.array([indices[key] for key in suite.initial_states.iter_keys()])[suite.state_indices]
    return probabilities, np.bincount(sampled, minlength=len(probabilities))


@pytest.mark.parametrize("name", QUICK_TASKS + SLOW_TASKS if RESETS else QUICK_TASKS)
def test_resets_follow_the_enumerated_probabilities(name, record_property):
    probabilities, counts = enumerate_and_sample(name, RESETS or 2000)
    record_property("fit", f"{len(counts)} starts, p = {compute_p_value(probabilities, counts):.3f}")
    assert probabilities.sum() == pytest.approx(1, abs=1e-12)
    assert compute_p_value(probabilities, counts) > 0.001


def test_a_uniform_distribution_does_not_fit():
    _, counts = enumerate_and_sample("MemoryS13Random", 2000)
    assert compute_p_value(np.full(len(counts), 1 / len(counts)), counts) < 1e-9
