"""Explains why an agent fails, and where its return is lost.

A diagnosis is computed on first use from the recorded actions. No score waits for it, it needs neither the agent nor a
sandbox, and submissions of any age have one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gridarena.evaluator.envs.base import FailureAnalysis, FailureSummary, RecordedEpisode
from gridarena.evaluator.envs.descriptions import get_action_names_warning, list_action_names
from gridarena.evaluator.envs.outcomes import FINISHED, SUCCESS
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.results.episodes import Episodes, sort_worst_first
from gridarena.evaluator.results.stages import (
    FAILURE_OUTCOMES,
    describe_length,
    find_success_threshold,
    format_threshold,
    summarize_failures,
    trace_episodes,
)

QUICK_SEARCH_STATES = 5_000_000
"""The solver's state limit in interactive use."""

_MAX_EXAMINED_FAILURES = 5_000
_RETURN_TOLERANCE = 1e-9


@dataclass(frozen=True)
class FailureGroup:
    stage: str
    """How far these episodes got, such as "never reached the key"."""
    count: int
    """The number of examined failures in this group."""
    share: float
    """The fraction of all episodes. It is an estimate if not every failure was examined."""
    mean_return: float
    lost_return: float | None
    """This group's part of `lost_to_failures`."""
    endings: dict[str, int]
    """The count of each final behaviour, in descending order."""
    example_seed: int


@dataclass(frozen=True, repr=False)
class Diagnosis:
    episode_count: int
    won: int
    failed: int
    examined: int
    """How many of the failures are in `groups`. Of very many, these are a random sample."""
    groups: list[FailureGroup]
    """In descending order of `share`."""
    unused_actions: list[str]
    """The solver wins with these, and the agent never takes them."""
    best_return: float | None
    """The reference for the losses, or None if the task has no upper bound."""
    best_is_reachable: bool
    """Whether that is the return of the shortest wins. Otherwise it is the upper bound of the task's return."""
    lost_to_failures: float | None
    lost_to_extra_steps: float | None
    """In the episodes that it won. With `lost_to_failures` and the mean return, it adds up to `best_return`."""
    slowest_win_seed: int | None
    """The win that lost the most, where any lost something."""
    worst_seed: int
    numbered_by: str
    """"seed", or "start" if all initial states were run and the seeds above are their indices."""
    success_threshold: float | None
    """The lowest return of a successful episode, where the return decides success."""
    endings: dict[str, int]
    """For a task without a goal, which has no groups: the count of each ending, in descending order."""
    warnings: list[str]
    """The faults in a plugin's description of its task."""

    @property
    def headline(self) -> str:
        if not self.failed:
            verdict = "No episode failed" if self.won else "The task has no goal, so no episode wins or fails"
            return f"{verdict}. The lowest return is on {self.numbered_by} {self.worst_seed}."
        sample = f" These are {self.examined:,} of them, drawn at random." if self.examined < self.failed else ""
        return f"{self.failed:,} of {self.episode_count:,} episode{'s' * (self.episode_count > 1)} failed.{sample}"

    @property
    def remarks(self) -> list[str]:
        """The sentences that follow the groups."""
        remarks = []
        if self.failed and self.success_threshold is not None:
            remarks.append(format_threshold(self.success_threshold))
        if self.endings:
            counts = "; ".join(f"{count:,} {ending}" for ending, count in self.endings.items())
            remarks.append(f"Among the episodes examined: {counts}.")
        if self.unused_actions:
            remarks.append(f"It never chooses {' or '.join(self.unused_actions)}, which the solver wins with.")
        if self.lost_to_failures or self.lost_to_extra_steps:
            reference, steps = ("the most that the task pays", "in its wins")
            if self.best_is_reachable:
                reference, steps = ("the best possible return", "to steps beyond the shortest win")
            remarks.append(
                f"Of {reference}, {self.best_return:.4f}, it loses {self.lost_to_failures:.4f} to failures "
                f"and {self.lost_to_extra_steps:.4f} {steps}."
            )
        return remarks + self.warnings

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines, width = [self.headline], len(f"{self.examined:,}") + 2
        for group in self.groups:
            cost = f", costs {group.lost_return:.4f}" if group.lost_return is not None else ""
            lines.append(f"{group.count:>{width},} {group.stage} ({self.numbered_by} {group.example_seed}{cost})")
            lines += [f"{count:>{2 * width},} {ending}" for ending, count in group.endings.items()]
        lines += self.remarks
        if self.slowest_win_seed is not None:
            lines.append(f"Its costliest win is on {self.numbered_by} {self.slowest_win_seed}.")
        return "\n".join(lines)


def diagnose(episodes: Episodes, max_states: int = QUICK_SEARCH_STATES) -> Diagnosis:
    """Group the failed episodes, and attribute the lost return. `max_states` limits the solver's search."""
    suite = episodes.get_recorded_suite()
    has_failed, has_won = np.isin(episodes.outcomes, FAILURE_OUTCOMES), episodes.outcomes == SUCCESS
    weights = np.full(len(episodes), 1 / len(episodes)) if episodes.weights is None else episodes.weights
    best, is_reachable = _get_best_returns(suite, max_states) if (has_failed | has_won).all() else (None, False)
    regrets = (
        None if best is None else np.where(best - episodes.returns > _RETURN_TOLERANCE, best - episodes.returns, 0)
    )
    failures, analysis = list(_sample_recordings(episodes, has_failed)), FailureAnalysis([])
    threshold, endings, warning = find_success_threshold(episodes), dict[str, int](), None
    if failures:
        analysis, warning = _analyze_failures(episodes, failures, threshold)
    elif (episodes.outcomes == FINISHED).all():
        endings, warning = _count_endings(episodes)
    summaries = {
        failure.seed_index: FailureSummary(stage, ending or describe_length(failure))
        for failure, (stage, ending) in zip(failures, analysis.summaries, strict=False)
    }
    slowest_win_seed = (
        None if regrets is None or not (regrets * has_won).any() else int(episodes.seeds[(regrets * has_won).argmax()])
    )
    return Diagnosis(
        episode_count=len(episodes),
        won=int(has_won.sum()),
        failed=int(has_failed.sum()),
        examined=len(summaries),
        groups=_group_failures(episodes, summaries, weights * has_failed, regrets),
        unused_actions=_list_unused_actions(suite, episodes, analysis.required_actions),
        best_return=None if best is None else round(float(weights @ best), 12),
        best_is_reachable=is_reachable,
        lost_to_failures=None if regrets is None else round(float(weights @ (regrets * has_failed)), 12),
        lost_to_extra_steps=None if regrets is None else round(float(weights @ (regrets * has_won)), 12),
        slowest_win_seed=slowest_win_seed,
        worst_seed=int(episodes.seeds[sort_worst_first(episodes.returns, episodes.steps)[0]]),
        numbered_by=episodes.numbered_by,
        success_threshold=threshold,
        endings=endings,
        warnings=[text for text in (get_action_names_warning(suite), warning) if text],
    )


def _get_best_returns(suite: Suite, max_states: int) -> tuple[np.ndarray | None, bool]:
    # With stochastic transitions the solver gives an expectation, which a lucky episode exceeds.
    is_deterministic = suite.initial_states is not None and suite.initial_states.params.is_deterministic
    if is_deterministic and (best := suite.family.compute_optimal_returns(suite, max_states)) is not None:
        return best, True
    highest = suite.return_bounds[1]
    return None if highest is None else np.full(len(suite.seeds), highest), False


def _sample_recordings(episodes: Episodes, mask: np.ndarray) -> Iterator[RecordedEpisode]:
    """Yield the episodes of `mask` in a fixed random order, so that every prefix is an unbiased sample."""
    indices = np.flatnonzero(mask & np.fromiter(map(bool, episodes.actions or ()), bool))
    sample = np.random.default_rng(0).permutation(indices)[:_MAX_EXAMINED_FAILURES]
    return episodes.iter_recordings(sample.tolist())


def _analyze_failures(
    episodes: Episodes, failures: list[RecordedEpisode], threshold: float | None
) -> tuple[FailureAnalysis, str | None]:
    """Also return a warning if the task's description failed. It takes precedence over the family's analysis."""
    suite = episodes.get_recorded_suite()
    traced, analysis = trace_episodes(suite, failures), None
    if not traced.description.has_callbacks:
        successes = _sample_recordings(episodes, episodes.outcomes == SUCCESS)
        analysis = suite.family.analyze_failures(suite, failures, successes)
    return analysis or FailureAnalysis(summarize_failures(suite, traced, threshold)), traced.warning


def _count_endings(episodes: Episodes) -> tuple[dict[str, int], str | None]:
    """For a task without a goal. Also return a warning if the task's description failed."""
    traced = trace_episodes(episodes.get_recorded_suite(), _sample_recordings(episodes, episodes.outcomes == FINISHED))
    return dict(Counter(trace.ending for trace in traced.traces if trace.ending).most_common()), traced.warning


def _group_failures(
    episodes: Episodes, summaries: dict[int, FailureSummary], weights: np.ndarray, regrets: np.ndarray | None
) -> list[FailureGroup]:
    """Only failures have a weight. Totals are extrapolated from the examined ones."""
    by_stage, examined, groups = defaultdict(list), list(summaries), []
    for index, summary in sorted(summaries.items()):
        by_stage[summary.stage].append(index)
    scores = episodes.read_scores() if episodes.read_scores and summaries else None

    def extrapolate(amounts: np.ndarray, indices: list[int]) -> float:
        return round(float(amounts.sum() * amounts[indices].sum() / (amounts[examined].sum() or 1)), 12)

    for stage, indices in by_stage.items():
        endings = dict(Counter(summaries[index].ending or "" for index in indices).most_common())
        typical = [index for index in indices if summaries[index].ending == next(iter(endings))]
        example = next((index for index in typical if scores and scores.kept_as[index]), typical[0])
        mean = float(np.average(episodes.returns[indices], weights=weights[indices]))
        cost = None if regrets is None else extrapolate(weights * regrets, indices)
        seed = int(episodes.seeds[example])
        groups.append(FailureGroup(stage, len(indices), extrapolate(weights, indices), mean, cost, endings, seed))
    return sorted(groups, key=lambda group: -group.share)


def _list_unused_actions(suite: Suite, episodes: Episodes, required_actions: frozenset[int]) -> list[str]:
    unused = set(required_actions)
    for actions in filter(None, episodes.actions or ()):
        if not unused:
            break
        unused = {action for action in unused if action not in np.frombuffer(actions, suite.spaces.recorded_dtype)}
    return [list_action_names(suite)[action] for action in sorted(unused)]
