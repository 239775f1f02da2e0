"""The result of one agent on one task, and on several."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from html import escape
from statistics import fmean
from typing import Any

import numpy as np

from gridarena.evaluator.envs.outcomes import OUTCOMES, SUCCESS
from gridarena.evaluator.results.diagnosis import diagnose
from gridarena.evaluator.results.episodes import Episodes, Expectation
from gridarena.evaluator.results.rendering import (
    RenderedDiagnosis,
    RenderedReplay,
    render_details_html,
    render_score_html,
)
from gridarena.evaluator.results.statistics import (
    DIGITS,
    Z_95,
    Bounds,
    combine_independent_intervals,
    compute_mean,
    compute_mean_interval,
    compute_multi_task_interval,
    compute_paired_z,
    compute_stratified_interval,
)

RECORD_VERSION = 1


@dataclass(frozen=True)
class Result:
    """One agent's score on one task, with its episodes and how it was run."""

    mean_return: float
    ci95: tuple[float, float]
    exact: bool
    """Whether the metrics are the true expected values, over all initial states of the task."""
    success_rate: float
    mean_steps: float
    outcomes: dict[str, int]
    """The number of episodes with each outcome."""
    outcome_rates: dict[str, float] = field(repr=False)
    """The probability of each outcome."""
    episodes: Episodes
    env: str
    env_kwargs: dict[str, Any]
    agent: str
    """The agent or reader that ran it."""
    device: str
    options: dict[str, Any]
    """The options in effect. Declaring them gives the same result, with no calibration."""
    calibrated: list[str]
    """The options that calibration guessed, on conclusive evidence."""
    assumed: list[str]
    """The options that the challenge assumed."""
    engine: str
    """"kernel", or "stock" if the task ran on its reference environment."""
    neural: bool = field(repr=False)
    runs_code: bool = field(repr=False)
    sandboxed: bool = field(repr=False)
    metrics: dict[str, float] = field(repr=False)
    notes: list[str]
    """Advice for the agent's author."""
    output: str = field(repr=False)
    """The start of what the agent printed."""
    versions: dict[str, str] = field(repr=False)
    forward_pass: str | None = field(default=None, repr=False)
    """For a file that holds weights and no code: every step that was run, from observation to action."""
    score: float | None = field(default=None, repr=False)
    """The value that the leaderboard would rank, if it was evaluated for a challenge."""
    score_ci95: tuple[float, float] | None = field(default=None, repr=False)
    execution_path: str | None = field(default=None, repr=False)
    """"batched", or "one observation at a time" with the reason. Results that older releases stored lack it."""

    @classmethod
    def from_episodes(
        cls, episodes: Episodes, return_bounds: Bounds, exact: Expectation | None = None, **metadata: Any
    ) -> Result:
        """Take the metrics from `exact`, or else from `episodes`. `metadata` has the other fields."""
        mean_return, mean_steps, rates = exact or Expectation.from_episodes(episodes)
        if exact:
            low = high = mean_return
        elif episodes.weights is None:
            low, high = compute_mean_interval(episodes.returns, return_bounds)
        else:
            low, high = compute_stratified_interval(episodes.returns, episodes.weights, episodes.seeds, return_bounds)
        counts = np.bincount(episodes.outcomes, minlength=len(OUTCOMES)).tolist()
        return cls(
            mean_return=mean_return,
            ci95=(round(low, DIGITS), round(high, DIGITS)),
            exact=bool(exact),
            success_rate=rates[SUCCESS],
            mean_steps=mean_steps,
            outcomes={name: count for name, count in zip(OUTCOMES, counts, strict=True) if count},
            outcome_rates={name: rate for name, rate in zip(OUTCOMES, rates, strict=True) if rate},
            episodes=episodes,
            **metadata,
        )

    @cached_property
    def diagnosis(self) -> RenderedDiagnosis:
        """Why the agent fails, and where its return is lost. Computed on first use, from the recorded actions."""
        return RenderedDiagnosis(**vars(diagnose(self.episodes)))

    def replay(self, seed: int | None = None) -> RenderedReplay:
        """Return the replay of one episode.

        Args:
            seed: The episode's seed. The default is the worst episode's.

        Raises:
            OptionError: The seed's actions were not recorded.
        """
        return RenderedReplay.from_episodes(self.episodes, seed)

    def _repr_html_(self) -> str:
        score = render_score_html(self.mean_return, self.ci95, self.exact, self.score)
        success = "" if "finished" in self.outcomes else f", {self.success_rate:.1%} of them won"
        subject = escape(f"{self.agent} on {self.env}: {len(self.episodes):,} episodes{success}")
        details = render_details_html(self.notes, self.episodes, self.diagnosis if self.episodes.suite else None)
        return f"<div><p>{score}<br/>{subject}</p>{details}</div>"

    def summary(self) -> dict[str, Any]:
        """Return every field except the episodes, as JSON-serializable values."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name != "episodes"}
        if self.score is None:
            del values["score"], values["score_ci95"]
        return {"record_version": RECORD_VERSION, **values, "episode_count": len(self.episodes)}

    def to_dict(self) -> dict[str, Any]:
        """Return the summary and the episodes, as JSON-serializable values."""
        episodes = [episode._asdict() for episode in self.episodes]
        if (weights := self.episodes.weights) is not None:
            episodes = [
                episode | {"weight": weight} for episode, weight in zip(episodes, weights.tolist(), strict=True)
            ]
        return {**self.summary(), "episodes": episodes}


@dataclass(frozen=True)
class Results:
    """One agent's results on equally weighted tasks, which share their seeds unless the scores are exact."""

    mean_return: float
    ci95: tuple[float, float]
    success_rate: float
    tasks: Sequence[Result]
    score: float | None = field(default=None, repr=False)
    """The value that the leaderboard would rank, if it was evaluated for a challenge."""
    score_ci95: tuple[float, float] | None = field(default=None, repr=False)

    @classmethod
    def from_results(cls, results: Sequence[Result], return_bounds: Sequence[Any]) -> Results:
        means = [result.mean_return for result in results]
        if _has_shared_seeds(results):
            interval = compute_multi_task_interval(_average_returns_by_seed(results), return_bounds)
        else:
            interval = combine_independent_intervals(means, [result.ci95 for result in results])
        return cls(compute_mean(np.array(means)), interval, fmean(result.success_rate for result in results), results)

    @property
    def exact(self) -> bool:
        return all(result.exact for result in self.tasks)

    def is_significantly_better(self, other: Results) -> bool:
        """Return whether its lead over `other` exceeds the sampling error, at the 95% level."""
        if _has_shared_seeds(self.tasks):
            return compute_paired_z(_average_returns_by_seed(self.tasks), _average_returns_by_seed(other.tasks)) > Z_95
        margin = math.hypot(self.mean_return - self.ci95[0], other.ci95[1] - other.mean_return)
        return self.mean_return - other.mean_return > margin

    def __iter__(self) -> Iterator[Result]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __getitem__(self, task: int) -> Result:
        return self.tasks[task]

    def _repr_html_(self) -> str:
        score = render_score_html(self.mean_return, self.ci95, self.exact, self.score)
        tasks = "".join(f"<hr/>{result._repr_html_()}" for result in self.tasks)
        return f"<div><p>{score} over {len(self)} tasks</p>{tasks}</div>"

    def to_dict(self) -> dict[str, Any]:
        tasks = [result.to_dict() for result in self.tasks]
        score_fields = {} if self.score is None else {"score": self.score, "score_ci95": self.score_ci95}
        return {"mean_return": self.mean_return, "ci95": self.ci95, "exact": self.exact, "tasks": tasks, **score_fields}


def _has_shared_seeds(results: Sequence[Result]) -> bool:
    return results[0].episodes.weights is None


def _average_returns_by_seed(results: Sequence[Result]) -> np.ndarray:
    return np.mean([result.episodes.returns for result in results], axis=0)
