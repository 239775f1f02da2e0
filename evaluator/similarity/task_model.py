"""An empirical Markov model of a task, which tells what the task itself determines about an agent's outputs.

Independent agents agree wherever they are right. Only their errors and their arbitrary choices are evidence of copying.
"""

from typing import NamedTuple

import numpy as np

from gridarena.evaluator.sandbox.resources import get_pause_controller

_MIN_SAMPLES = 16
_MIN_EQUATIONS = 20
_STANDARD_ERRORS = 4
_DISCOUNT, _ITERATIONS = 0.95, 100
_FITTED_QUANTILE, _FIT_ITERATIONS = 0.8, 4
_DEFAULT_VALUE_SHARE = 0.1


class Samples(NamedTuple):
    """One row for each transition. Observations are numbered, and a target of -1 is a termination."""

    sources: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    targets: np.ndarray


class TaskModel:
    """The transitions that the random walks have sampled.

    Attributes:
        coverage: The fraction of the samples that start at a probe.
        regrets: By probe and action, the optimal value that the action loses. NaN unless the probe is deterministic.
        has_alternative: By probe and action, whether another action with another result is at least as good.
    """

    def __init__(self, samples: Samples, probes: np.ndarray, action_count: int) -> None:
        """`probes` has the number of each probe's observation."""
        sources, actions, rewards, targets = samples
        state_count, pairs = max(sources.max(), targets.max()) + 1, sources * action_count + actions
        probe_indices = np.full(state_count + 1, -1)
        probe_indices[probes] = np.arange(len(probes))
        self.coverage = float(np.mean(probe_indices[sources] >= 0))

        # Equal samples are merged into one edge.
        _, first, inverse, counts = np.unique(
            pairs * (state_count + 1) + targets + 1, return_index=True, return_inverse=True, return_counts=True
        )
        # A terminal reward that depends on the step count, as Minigrid's does, is not a function of the observation.
        is_variable = (rewards != rewards[first][inverse])[targets < 0].any()
        rewards = np.where((targets < 0) & is_variable, np.sign(rewards), rewards)
        rewards, pairs, targets = np.bincount(inverse, rewards) / counts, pairs[first], targets[first]
        shape = (state_count, action_count)
        totals = np.bincount(pairs, counts, state_count * action_count)
        weights = counts / totals[pairs]

        values = np.zeros(state_count + 1)
        for _ in range(_ITERATIONS):
            get_pause_controller().poll()
            action_values = np.bincount(pairs, weights * (rewards + _DISCOUNT * values[targets]), len(totals))
            action_values = np.where(totals > 0, action_values, -np.inf).reshape(shape)
            values[:-1] = np.nan_to_num(action_values.max(axis=1), neginf=0)
        successors = np.full(len(totals), -2)
        is_certain = (weights == 1) & (counts >= _MIN_SAMPLES // 4)
        successors[pairs[is_certain]] = targets[is_certain]
        successors = successors.reshape(shape)[probes]
        regrets = (values[probes, None] - action_values[probes]).round(9)
        self.regrets = np.where((successors > -2).all(axis=1, keepdims=True), regrets, np.nan)
        is_as_good = self.regrets[:, None, :] <= self.regrets[:, :, None]
        self.has_alternative = (is_as_good & (successors[:, None, :] != successors[:, :, None])).any(axis=2)

        # A Bellman equation can be checked if the source and all the successors are probes.
        leaves_probes = np.bincount(pairs, (targets >= 0) & (probe_indices[targets] < 0), len(totals)) > 0
        is_used = (probe_indices[pairs // action_count] >= 0) & (totals[pairs] >= _MIN_SAMPLES) & ~leaves_probes[pairs]
        used_pairs, self._equations = np.unique(pairs[is_used], return_inverse=True)
        self._entries = probe_indices[used_pairs // action_count], used_pairs % action_count
        self._weights, self._rewards, self._sample_counts = weights[is_used], rewards[is_used], totals[used_pairs]
        self._targets = probe_indices[targets[is_used]]

    def compute_bellman_errors(self, scores: np.ndarray) -> np.ndarray | None:
        """Return how far `scores` are from the optimal action values, under any discount, scale and offset.

        Returns:
            For each equation that can be checked, the error beyond sampling noise. None if there are too few.
        """
        entries, is_terminal = scores[self._entries], self._targets < 0
        # The mean is for SARSA, whose tables converge to the values of an epsilon-greedy policy.
        state_values = np.fmax.reduce(scores, axis=1), np.nansum(scores, axis=1) / np.isfinite(scores).sum(axis=1)
        next_values = [np.where(is_terminal, 0, values[self._targets]) for values in state_values]
        # An entry that was never updated still has the table's initial value.
        levels, counts = np.unique(scores[np.isfinite(scores)], return_counts=True)
        initial_value = levels[counts.argmax()] if counts.max() > _DEFAULT_VALUE_SHARE * counts.sum() else np.nan
        terms = np.stack([self._rewards, *next_values, is_terminal, np.ones(len(is_terminal))], axis=1)
        means = np.stack([self._average(term) for term in terms.T], axis=1)
        is_checked = np.isfinite(entries + means[:, 1]) & (entries != initial_value)
        if is_checked.sum() < _MIN_EQUATIONS:
            return None
        is_fitted = is_checked
        for _ in range(_FIT_ITERATIONS):  # Least trimmed squares.
            coefficients = np.linalg.lstsq(means[is_fitted], entries[is_fitted])[0]
            errors = np.abs(means @ coefficients - entries)
            is_fitted = is_checked & (errors <= np.quantile(errors[is_checked], _FITTED_QUANTILE))
        variances = self._average(((terms - means[self._equations]) @ coefficients) ** 2)
        return np.maximum(0, errors - _STANDARD_ERRORS * np.sqrt(variances / self._sample_counts))[is_checked]

    def _average(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._equations, self._weights * values, len(self._sample_counts))
