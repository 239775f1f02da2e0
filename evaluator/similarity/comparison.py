"""Finds the pairs of behaviours that match too closely to be independent.

Scores are compared in the maximum norm. Noise moves every score slightly, whereas independent agents differ greatly on
some probes, however well they agree on most.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.similarity.behaviour import ROUNDING_TOLERANCE, Behaviour

MAX_MATCHED_TEAMS = 30
_SCREENING_SIZE = 64
"""So many scores or actions are compared first, which rules out most pairs."""
_MIN_SHARED_PROBES = 100
_MIN_SHARED_FRACTION = 0.8
_MAX_DISAGREEMENT = 0.001
_NEIGHBOUR_RANK, _ISOLATION_FACTOR = 3, 3


class Match(NamedTuple):
    similarity: float
    """The correlation of the scores, or the fraction of equal actions."""
    evidence: str


def find_matches(behaviours: Sequence[Behaviour], team_ids: Sequence[int]) -> dict[tuple[int, int], Match]:
    """Return the matches between different teams, by ascending pair of indices. All are on the same probes.

    A pair is omitted if each of the two matches `MAX_MATCHED_TEAMS` teams already, which bounds the work.
    """
    if not behaviours:
        return {}
    teams, matches = np.array(team_ids), {}
    score_index, action_index = _ScoreIndex(behaviours, teams), _ActionIndex(behaviours)
    matched_teams: list[set[int]] = [set() for _ in behaviours]
    for second in range(len(behaviours)):
        lower_bounds = score_index.compute_lower_bounds(second)
        has_close_scores = lower_bounds <= np.minimum(score_index.tolerances, score_index.tolerances[second])
        is_candidate = (has_close_scores[:second] | action_index.screen(second)) & (teams[:second] != teams[second])
        for first in np.flatnonzero(is_candidate).tolist():
            if min(len(matched_teams[first]), len(matched_teams[second])) >= MAX_MATCHED_TEAMS:
                continue
            match = score_index.match(first, second, lower_bounds) if has_close_scores[first] else None
            if match := match or _match_actions(behaviours[first], behaviours[second]):
                matches[first, second] = match
                matched_teams[first].add(team_ids[second])
                matched_teams[second].add(team_ids[first])
    return matches


def is_derived_from(behaviour: Behaviour, reference: Behaviour) -> bool:
    """Return whether `reference`, which every team may use, explains `behaviour`. It needs less proof than a match."""
    if not behaviour.has_parameters:
        return False
    if len(behaviour.scores) and len(reference.scores):
        distance = np.abs(behaviour.scores.astype(np.float32) - reference.scores).max()
        if distance <= max(reference.tolerance, behaviour.tolerance, ROUNDING_TOLERANCE):
            return True
        if not reference.has_distinctive_actions:
            return False
    return _count_equal_actions(behaviour, reference) is not None


class _ScoreIndex:
    def __init__(self, behaviours: Sequence[Behaviour], teams: np.ndarray) -> None:
        self._behaviours, self._teams = behaviours, teams
        self.tolerances = np.array([behaviour.tolerance or -1 for behaviour in behaviours])
        self._scores = np.zeros((len(behaviours), max(1, *(len(other.scores) for other in behaviours))), np.float32)
        for row, behaviour in zip(self._scores, behaviours, strict=True):
            row[: len(behaviour.scores)] = behaviour.scores
        self._samples = self._scores.T[np.argsort(-self._scores.var(axis=0), kind="stable")[:_SCREENING_SIZE]].copy()

    def compute_lower_bounds(self, index: int) -> np.ndarray:
        """Return a lower bound on each behaviour's distance from the one at `index`."""
        return np.abs(self._samples - self._samples[:, index, None]).max(axis=0)

    def match(self, first: int, second: int, lower_bounds: np.ndarray) -> Match | None:
        """The two must be within both tolerances, and much closer to each other than to other teams' agents."""
        scores, teams, limits = self._scores, self._teams, np.minimum(self.tolerances, self.tolerances[second])
        if (distance := float(np.abs(scores[first] - scores[second]).max())) > limits[first]:
            return None
        difference = "rounding"
        if distance > ROUNDING_TOLERANCE:
            # Where independent agents crowd together, some pair is close by chance.
            radius, difference = _ISOLATION_FACTOR * distance, f"{distance:.1%} of their standard deviation"
            nearby = np.flatnonzero((teams != teams[first]) & (teams != teams[second]) & (lower_bounds <= radius))
            distances = np.abs(scores[nearby] - scores[second]).max(axis=1)
            if len(set(teams[nearby[(distances > limits[nearby]) & (distances <= radius)]])) >= _NEIGHBOUR_RANK:
                return None
        probe_count = len(self._behaviours[first].actions)
        evidence = f"The same outputs on {probe_count:,} probes, up to scale, to within {difference}"
        return Match(float(np.corrcoef(scores[first], scores[second])[0, 1]), evidence)


class _ActionIndex:
    def __init__(self, behaviours: Sequence[Behaviour]) -> None:
        stride = max(1, len(behaviours[0].actions) // (2 * _SCREENING_SIZE))
        self._samples = np.array([behaviour.actions[::stride] for behaviour in behaviours])
        self._is_known = self._samples >= 0
        self._is_distinctive = np.array([behaviour.has_distinctive_actions for behaviour in behaviours])

    def screen(self, index: int) -> np.ndarray:
        """For each behaviour before `index`, whether its actions may match those of the one at `index`."""
        differences = (self._samples[:index] != self._samples[index]) & self._is_known[:index] & self._is_known[index]
        return (differences.sum(axis=1) <= 1) & (self._is_distinctive[:index] | self._is_distinctive[index])


def _match_actions(first: Behaviour, second: Behaviour) -> Match | None:
    """The scores of one agent can show that its actions are distinctive, and so vouch for a copy without scores."""
    witnesses = [behaviour for behaviour in (first, second) if len(behaviour.scores)] or [first, second]
    if not (first.has_parameters and second.has_parameters):
        return None
    if not all(behaviour.has_distinctive_actions for behaviour in witnesses):
        return None
    if not (counts := _count_equal_actions(first, second)):
        return None
    equal_count, shared_count = counts
    return Match(equal_count / shared_count, f"The same action on {equal_count:,} of {shared_count:,} probes")


def _count_equal_actions(first: Behaviour, second: Behaviour) -> tuple[int, int] | None:
    """Return the numbers of equal and of comparable actions, or None unless nearly all of enough actions are equal."""
    is_known = [behaviour.actions >= 0 for behaviour in (first, second)]
    is_shared = is_known[0] & is_known[1]
    shared_count, equal_count = int(is_shared.sum()), int((first.actions == second.actions)[is_shared].sum())
    # A table's ties are decided in a copy without scores, so the actions of the table are the ones to reproduce.
    known_counts = [
        known.sum() for known, behaviour in zip(is_known, (first, second), strict=True) if len(behaviour.scores)
    ]
    required_count = _MIN_SHARED_FRACTION * max(known_counts or map(np.sum, is_known))
    is_enough = shared_count >= max(_MIN_SHARED_PROBES, required_count)
    return (equal_count, shared_count) if is_enough and equal_count >= (1 - _MAX_DISAGREEMENT) * shared_count else None
