"""Reads stored runs, and combines a submission's runs on all tasks into one score."""

import math
from collections.abc import Sequence

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import contains_eager

from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.results.metrics import BUILT_IN_METRICS, RankingMetric, compute_score
from gridarena.evaluator.results.statistics import Bounds, combine_independent_intervals, compute_multi_task_interval
from gridarena.server.errors import Conflict, NotFound
from gridarena.server.storage.blobs import open_blob
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Run, Score, StoredSuite, Submission


def get_runs(db: Db, submission_id: int, version: int, *, private: bool) -> Sequence[Run]:
    """Return the submission's runs on one version, in task order."""
    return db.scalars(
        select(Run)
        .join(StoredSuite)
        .options(contains_eager(Run.suite))
        .where(Run.submission_id == submission_id, StoredSuite.version == version, StoredSuite.private == private)
        .order_by(StoredSuite.task)
    ).all()


def get_public_run(db: Db, submission: Submission, task: int, *, include_hidden: bool = False) -> Run:
    """`task_visibility.get_public_run` sets `include_hidden` for a viewer."""
    if submission.status != "scored":
        raise Conflict(f"Submission {submission.id} has no episodes to show: it is {submission.status}.")
    runs = get_runs(db, submission.id, submission.challenge.version, private=False)
    runs = [run for run in runs if include_hidden or run.suite.visibility == "open"]
    if task >= len(runs):
        raise NotFound(
            f"There is no task {task} with episodes to show. The tasks are numbered from 0 to {len(runs) - 1}."
        )
    return runs[task]


def get_team_error(run: Run) -> str:
    """Return the error of a failed run for its team. Of a task that is not open, it has only the label."""
    if run.suite.visibility == "open":
        return run.error or ""
    label = run.submission.challenge.spec.tasks[run.suite.task].label
    subject = "The server could not score this" if run.is_servers_fault else "The agent failed"
    return f"{subject} on {label}. That task is hidden, so only organisers can see why."


def load_episodes(run: Run) -> Episodes:
    """The episodes are numbered from 0, which equals the seed in a public run. Private seeds are never read here.

    Their actions are read on access, through the session of `run`.
    """
    return Episodes.from_archive(lambda: open_blob(run, "episodes"), np.arange(run.suite.facts["seed_count"]))


def get_metric(suite: StoredSuite) -> RankingMetric:
    return RankingMetric(**suite.facts.get("measure", {}))


def get_metric_name(suites: Sequence[StoredSuite]) -> str:
    """Return the ranking metric's display name, which says "normalised" if any task is."""
    return max((get_metric(suite).name for suite in suites), key=len)


def get_metric_by_seed(runs: Sequence[Run]) -> np.ndarray:
    """Return each seed's term of the ranking metric, averaged over the tasks."""
    terms = []
    for run in runs:
        metric = get_metric(run.suite)
        # A leaderboard does not load `summary`, which only a plugin's metric needs.
        summary = {} if metric.rank_by in BUILT_IN_METRICS else run.summary or {}
        terms.append(metric.compute_per_seed_terms(load_episodes(run), summary))
    return np.mean(terms, axis=0)


def combine_runs(runs: Sequence[Run]) -> Score:
    """Everyone sees a score, so only its ranking metric includes the tasks that are not open."""
    open_runs, metric = [run for run in runs if run.suite.visibility == "open"], _compute_metric(runs)
    summaries, suite = [run.summary or {} for run in open_runs], runs[0].suite
    mean_return, (low, high) = _compute_mean_return(open_runs if metric else runs)
    metric_value, (metric_low, metric_high) = metric or (mean_return, (low, high))
    return Score(
        submission_id=runs[0].submission_id,
        version=suite.version,
        private=suite.private,
        agent=summaries[0]["agent"],
        mean_return=mean_return,
        low=round(low, 12),
        high=round(high, 12),
        success_rate=_compute_mean([summary["success_rate"] for summary in summaries]),
        figure=metric_value,
        figure_low=round(metric_low, 12),
        figure_high=round(metric_high, 12),
    )


def compute_task_score(run: Run) -> float:
    """Return the ranking metric of one scored run."""
    metric = get_metric(run.suite)
    if metric.rank_by == "mean":  # An exact run's mean is weighted.
        return round(metric.normalise((run.summary or {})["mean_return"]), 12)
    return round(float(get_metric_by_seed([run]).mean()), 12)


def get_best_possible_score(suites: Sequence[StoredSuite]) -> float | None:
    """Return the solver's optimal mean return. None if a suite is unsolved, not open or ranked by another metric."""
    solved = [suite for suite in suites if suite.best_return is not None and get_metric(suite).rank_by == "mean"]
    scores = [get_metric(suite).normalise(suite.best_return) for suite in solved if suite.visibility == "open"]
    return sum(scores) / len(scores) if scores and len(scores) == len(suites) else None


def get_score_upper_bound(suites: Sequence[StoredSuite]) -> float | None:
    """Return the upper bound of a score, or None if a task's returns are unbounded."""
    public = [suite for suite in suites if not suite.private]
    bounds = [get_metric(suite).get_bounds(suite.facts.get("return_bounds", (None, None))) for suite in public]
    finite = [high for _, high in bounds if high is not None and math.isfinite(high)]
    return sum(finite) / len(finite) if finite and len(finite) == len(bounds) else None


def _compute_mean_return(runs: Sequence[Run]) -> tuple[float, tuple[float, float]]:
    summaries = [run.summary or {} for run in runs]
    returns = [summary["mean_return"] for summary in summaries]
    if len(runs) == 1:
        interval = summaries[0]["ci95"]
    elif runs[0].suite.facts.get("kind") == "all":
        interval = combine_independent_intervals(returns, [summary["ci95"] for summary in summaries])
    else:
        # All tasks share the seeds, so one sample is a seed's return averaged over the tasks.
        samples = np.mean([load_episodes(run).returns for run in runs], axis=0)
        interval = compute_multi_task_interval(samples, _list_return_bounds(runs))
    return _compute_mean(returns), interval


def _compute_metric(runs: Sequence[Run]) -> tuple[float, tuple[float, float]] | None:
    """Return the ranking metric and its confidence interval, or None if it is the unnormalised mean return."""
    metrics, summaries = [get_metric(run.suite) for run in runs], [run.summary or {} for run in runs]
    if all(metric.is_mean_return for metric in metrics):
        return None
    if runs[0].suite.facts.get("kind") == "all":
        pairs = list(zip(metrics, summaries, strict=True))
        means = [metric.normalise(summary["mean_return"]) for metric, summary in pairs]
        intervals = [tuple(map(metric.normalise, summary["ci95"])) for metric, summary in pairs]
        return _compute_mean(means), combine_independent_intervals(means, intervals)
    return compute_score(metrics, [load_episodes(run) for run in runs], summaries, _list_return_bounds(runs))


def _list_return_bounds(runs: Sequence[Run]) -> list[Bounds]:
    """Omit the bounds that no open task has: an interval can be solved for them, and one may be a step limit."""
    open_bounds = [run.suite.facts["return_bounds"] for run in runs if run.suite.visibility == "open"]
    all_bounds = (run.suite.facts["return_bounds"] for run in runs)
    return [bounds if bounds in open_bounds else (None, None) for bounds in all_bounds]


def _compute_mean(values: Sequence[float]) -> float:
    return round(sum(values) / len(values), 12)
