"""`Behaviour`: an agent's normalised outputs on the probes, and how much evidence a match with them would be."""

import json
import zlib
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from gridarena.evaluator.similarity.probes import ProbeSet

# Distances and errors are in standard deviations of the agent's own scores.
MAX_TOLERANCE = 0.25
ROUNDING_TOLERANCE = 0.005
_TOLERANCE_PER_ERROR = 0.5
_CONVERGED_ERROR = 0.02
_LINEAR_ERROR = 0.02
_ERROR_QUANTILE = 0.98
_ERROR_RANK = 5
_FULL_EVIDENCE_ENTRIES = 1000
_MAX_REGRESSION_FEATURES = 64
_TIE_TOLERANCE = 1e-6
_MASK_FACTOR = 1e3
_ACTION_HASHES = 2**15
_MIN_SCORE_LEVELS = 16
_MIN_REPRODUCED_SHARE = 0.8
_MAX_CONSTANT_SHARE = 0.99
_MIN_MODEL_COVERAGE = 0.9
_MIN_ARBITRARY_CHOICES, _MIN_MINORITY_ACTIONS = 20, 100


class Kind(StrEnum):
    SCORES = "scores"
    """Scores or continuous actions."""
    ACTIONS = "actions"
    FLAWLESS_ACTIONS = "flawless actions"
    """Actions of which none is provably suboptimal, on a task that is small enough to be solved."""
    CONVERGED = "converged"
    """Scores that satisfy the Bellman optimality equation, as every other correct solution's do."""
    TRIVIAL = "trivial"
    """Constant or random outputs."""
    UNKNOWN = "unknown"
    """It failed on every probe."""


@dataclass(frozen=True, eq=False)
class Behaviour:
    kind: Kind
    actions: np.ndarray
    """int16: each probe's greedy action, or a hash of a vector action. -1 for a tie, a failure or a random action."""
    scores: np.ndarray
    """float16, flat, with zero mean for each action and unit variance. Empty if the agent has only actions."""
    tolerance: float = 0
    """The largest difference in any score at which another agent is a copy. At 0, scores are no evidence."""
    has_parameters: bool = False
    """False for code without data. Two people can write the same rule or planner independently."""
    has_distinctive_actions: bool = False
    """Whether an independent agent would not choose all of `actions`."""

    def to_bytes(self) -> bytes:
        header = [len(self.actions), self.kind, self.tolerance, self.has_parameters, self.has_distinctive_actions]
        arrays = self.actions.astype("<i2").tobytes() + self.scores.astype("<f2").tobytes()
        return zlib.compress(json.dumps(header).encode() + b"\n" + arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> Behaviour:
        header, _, arrays = zlib.decompress(content).partition(b"\n")
        count, kind, *fields = json.loads(header)
        return cls(Kind(kind), np.frombuffer(arrays, "<i2", count), np.frombuffer(arrays[2 * count :], "<f2"), *fields)


@np.errstate(all="ignore")  # An agent's outputs can be any floats.
def summarise_outputs(
    probes: ProbeSet, outputs: np.ndarray, repeated: np.ndarray, *, has_parameters: bool = True
) -> Behaviour:
    """`outputs` and `repeated` are from two passes over the probes. Each has a row of scores for each probe."""
    has_array_actions, no_scores = probes.suite.spaces.has_array_actions, np.empty(0, np.float16)
    no_actions, is_answered = np.full(len(outputs), -1, np.int16), np.isfinite(outputs).any(axis=1)
    is_same = np.isclose(outputs, repeated, atol=1e-6, equal_nan=True).all(axis=1)
    is_repeated = is_answered & np.isfinite(repeated).any(axis=1)
    if not is_repeated.any():
        return Behaviour(Kind.UNKNOWN, no_actions, no_scores)
    if is_same[is_repeated].mean() < _MIN_REPRODUCED_SHARE:
        return Behaviour(Kind.TRIVIAL, no_actions, no_scores)
    scores = np.where(is_same[:, None] & np.isfinite(outputs), outputs, np.nan)
    scores /= np.nanmax(np.abs(scores)) or 1
    if not has_array_actions:  # A mask such as -1e9 would dominate the variance.
        scores[scores < -_MASK_FACTOR * np.nanmax(np.abs(np.fmax.reduce(scores, axis=1)))] = np.nan
    is_known = np.isfinite(scores)
    centred = np.where(is_known, scores - np.nansum(scores, axis=0) / is_known.sum(axis=0), 0)
    deviation = float(np.sqrt(np.mean(centred[is_known] ** 2)))
    if has_array_actions:
        hashes = [zlib.crc32(row.astype(np.float32) + 0) % _ACTION_HASHES for row in outputs]
        actions = np.where(is_known.all(axis=1), hashes, -1).astype(np.int16)
    else:
        actions = _get_greedy_actions(scores, _TIE_TOLERANCE * deviation)
    choices = actions[actions >= 0]
    if not len(choices) or np.bincount(choices).max() >= _MAX_CONSTANT_SHARE * len(choices):
        return Behaviour(Kind.TRIVIAL, no_actions, no_scores)
    if not deviation or len(np.unique(scores[is_known].astype(np.float32))) < _MIN_SCORE_LEVELS:
        # With the full view, two people can compute one table with the same search algorithm.
        is_distinctive = not probes.view and _has_distinctive_actions(probes, actions, needs_mistakes=True)
        kind = Kind.FLAWLESS_ACTIONS if _count_choices(probes, actions, only_mistakes=True) == 0 else Kind.ACTIONS
        return Behaviour(kind, actions, no_scores, 0, has_parameters, has_parameters and is_distinctive)

    centred /= deviation
    normalised = centred.astype(np.float16).ravel()
    errors = probes.model.compute_bellman_errors(scores / deviation) if probes.model else None
    if errors is not None and np.quantile(errors, _ERROR_QUANTILE, method="lower") < _CONVERGED_ERROR:
        return Behaviour(Kind.CONVERGED, actions, normalised, 0, has_parameters)
    if not has_parameters:
        return Behaviour(Kind.SCORES, actions, normalised)
    # A copy must be closer to its source than the source is to any solution that others would find too.
    error = _compute_regression_error(probes, centred, actions)
    error = error if errors is None else min(error, float(np.sort(errors)[-_ERROR_RANK]))
    tolerance = min(MAX_TOLERANCE, _TOLERANCE_PER_ERROR * error) * min(1, is_known.sum() / _FULL_EVIDENCE_ENTRIES)
    is_distinctive = error >= _LINEAR_ERROR and _has_distinctive_actions(probes, actions, needs_mistakes=False)
    return Behaviour(Kind.SCORES, actions, normalised, max(ROUNDING_TOLERANCE, float(tolerance)), True, is_distinctive)


def _get_greedy_actions(scores: np.ndarray, tie_tolerance: float) -> np.ndarray:
    is_best = scores >= np.fmax.reduce(scores, axis=1, keepdims=True) - tie_tolerance
    return np.where(is_best.sum(axis=1) == 1, is_best.argmax(axis=1), -1).astype(np.int16)


def _has_distinctive_actions(probes: ProbeSet, actions: np.ndarray, *, needs_mistakes: bool) -> bool:
    """Without scores, a choice between optimal actions may be a solver's convention, so it `needs_mistakes`."""
    if (choice_count := _count_choices(probes, actions, only_mistakes=needs_mistakes)) is not None:
        return choice_count >= _MIN_ARBITRARY_CHOICES
    counts = np.bincount(actions[actions >= 0], minlength=1)
    return bool(counts.sum() - counts.max() >= _MIN_MINORITY_ACTIONS)


def _count_choices(probes: ProbeSet, actions: np.ndarray, *, only_mistakes: bool) -> int | None:
    """Count the actions that the task does not force. None if the task is too large for its model."""
    if not (model := probes.model) or model.coverage < _MIN_MODEL_COVERAGE:
        return None
    is_arbitrary = model.regrets > 0 if only_mistakes else model.has_alternative
    rows = np.flatnonzero((actions >= 0) & (actions < is_arbitrary.shape[1]))
    return int(is_arbitrary[rows, actions[rows]].sum())


def _compute_regression_error(probes: ProbeSet, scores: np.ndarray, actions: np.ndarray) -> float:
    """Return how far `scores` are from a linear function of the observation, or from saturated outputs.

    Either has so few degrees of freedom that independent agents come close to each other.
    """
    parts = [part.reshape(len(scores), -1) for part in probes.default_batch.parts]
    feature_sets = [np.sign(scores) if probes.suite.spaces.has_array_actions else np.eye(scores.shape[1])[actions]]
    if sum(part.shape[1] for part in parts) <= _MAX_REGRESSION_FEATURES:
        feature_sets.append(np.nan_to_num(np.hstack(parts), posinf=0, neginf=0))
    errors = []
    for features in feature_sets:
        design = np.column_stack([features, np.ones(len(scores))])
        errors.append(np.quantile(np.abs(design @ np.linalg.lstsq(design, scores)[0] - scores), _ERROR_QUANTILE))
    return float(min(errors))
