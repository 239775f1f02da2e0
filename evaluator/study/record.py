"""The result of a study: every checkpoint's score, the statistics over them, and their tables."""

import csv
import io
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gridarena.evaluator.results.rendering import align_columns, escape_spreadsheet_cell
from gridarena.evaluator.study.aggregates import (
    AGGREGATE_TITLES,
    Estimate,
    estimate_aggregates,
    estimate_improvement_probability,
    estimate_means,
    estimate_profile,
)
from gridarena.evaluator.study.discovery import FileRole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_THRESHOLD_COUNT = 101
_MAX_CURVE_POINTS = 200
_MIN_RUNS_FOR_COVERAGE = 10
_LATEX_ESCAPES = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Score(NamedTuple):
    """The score of one checkpoint on one task."""

    algorithm: str
    run: str
    env: str
    step: int | None
    is_final: bool
    """Whether it represents its run. The others are only points of a learning curve."""
    mean_return: float
    success_rate: float
    exact: bool
    file: str


class Problem(NamedTuple):
    subject: str
    """A file, a run or an algorithm."""
    message: str


@dataclass(frozen=True, repr=False)
class Study:
    """The scores of a directory of training runs, and the statistics that compare its algorithms."""

    envs: list[str]
    episodes: str
    """The episodes of each score, such as "1,000 seeds"."""
    marks: Mapping[str, tuple[float, float]]
    """For each task, the returns that the aggregates count as 0 and as 1."""
    scores: list[Score]
    problems: list[Problem]
    """The excluded files and algorithms, with the reasons."""
    files: list[FileRole]
    """How each path was parsed."""

    def __repr__(self) -> str:
        return f"<Study of {', '.join(self.returns)}: {len(self.scores)} scores, {len(self.problems)} problems>"

    def __str__(self) -> str:
        return _format_text(self)

    @cached_property
    def returns(self) -> dict[str, dict[str, np.ndarray]]:
        """By algorithm and task, the final return of each run."""
        results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for score in self.scores:
            if score.is_final:
                results[score.algorithm][score.env].append(score.mean_return)
        return {
            name: {env: np.array(by_env[env]) for env in self.envs if env in by_env} for name, by_env in results.items()
        }

    @cached_property
    def by_task(self) -> dict[str, dict[str, Estimate]]:
        """By algorithm and task, the mean return over the runs."""
        return {
            name: {env: estimate_means(runs[None])[0] for env, runs in by_env.items()}
            for name, by_env in self.returns.items()
        }

    @cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """For each algorithm that has runs on every task: "mean", "median", "iqm" and "optimality_gap"."""
        return {name: estimate_aggregates(runs) for name, runs in self._normalised_returns.items()}

    @cached_property
    def improvement(self) -> dict[tuple[str, str], Estimate]:
        """For each pair, the probability that a run of the first beats a run of the second."""
        runs = self._normalised_returns
        return {
            (first, second): estimate_improvement_probability(runs[first], runs[second])
            for first, second in combinations(runs, 2)
        }

    @cached_property
    def profiles(self) -> dict[str, dict[float, Estimate]]:
        """By algorithm and threshold, the share of runs whose normalised score is above it."""
        all_scores = np.concatenate([[0, 1], *(task for runs in self._normalised_returns.values() for task in runs)])
        thresholds = np.linspace(all_scores.min(), all_scores.max(), _THRESHOLD_COUNT).round(6)
        return {
            name: dict(zip(thresholds.tolist(), estimate_profile(runs, thresholds), strict=True))
            for name, runs in self._normalised_returns.items()
        }

    @cached_property
    def curves(self) -> dict[str, dict[str, dict[int, Estimate]]]:
        """By algorithm, task and step, the mean return over the runs whose checkpoints are numbered."""
        points: dict[tuple[str, str], dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        for score in self.scores:
            if score.step is not None:
                points[score.algorithm, score.env][score.run][score.step] = score.mean_return
        results: dict[str, dict[str, dict[int, Estimate]]] = defaultdict(dict)
        for (name, env), runs in points.items():
            if curve := _estimate_curve([run for run in runs.values() if len(run) > 1]):
                results[name][env] = curve
        return dict(results)

    @cached_property
    def _normalised_returns(self) -> dict[str, list[np.ndarray]]:
        return {
            name: [
                (runs - self.marks[env][0]) / (self.marks[env][1] - self.marks[env][0]) for env, runs in by_env.items()
            ]
            for name, by_env in self.returns.items()
            if len(by_env) == len(self.envs)
        }

    def to_latex(self) -> str:
        """Return the tables as LaTeX source, which needs the package booktabs."""
        return _format_latex(self)

    def plots(self) -> dict[str, Figure]:
        """Matplotlib figures: "aggregates", "improvement", "profiles" and "curves", where there is data for them."""
        from gridarena.evaluator.study.plots import plot_study

        algorithms = [score.algorithm for score in self.scores]
        return plot_study(algorithms, self.envs, self.aggregates, self.improvement, self.profiles, self.curves)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the study as JSON, CSV, LaTeX and plots, replacing an earlier one.

        Args:
            folder: The output directory, which is created if necessary.

        Returns:
            The paths of the written files.
        """
        directory = Path(folder).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        texts = {
            "study.json": json.dumps(self.to_dict(), indent=1),
            "scores.csv": _format_scores_csv(self),
            "statistics.csv": _format_statistics_csv(self),
            "tables.tex": self.to_latex(),
        }
        for name, text in texts.items():
            (directory / name).write_text(text, "utf-8")
        paths, plots = [directory / name for name in texts], self.plots()
        for name in ("aggregates", "improvement", "profiles", "curves"):
            for path in (directory / f"{name}.png", directory / f"{name}.pdf"):
                path.unlink(missing_ok=True)
                if name in plots:
                    plots[name].savefig(path, dpi=150)
                    paths.append(path)
        return paths

    def to_dict(self) -> dict[str, Any]:
        """Return all scores and statistics as JSON-serializable values."""
        return {
            "envs": self.envs,
            "episodes": self.episodes,
            "marks": dict(self.marks),
            "aggregates": {name: _to_dicts(values) for name, values in self.aggregates.items()},
            "by_task": {name: _to_dicts(values) for name, values in self.by_task.items()},
            "improvement": [
                {"algorithm": first, "over": second, **estimate._asdict()}
                for (first, second), estimate in self.improvement.items()
            ],
            "profiles": {name: _to_rows("threshold", values) for name, values in self.profiles.items()},
            "curves": {
                name: {env: _to_rows("step", curve) for env, curve in by_env.items()}
                for name, by_env in self.curves.items()
            },
            "files": [file._asdict() for file in self.files],
            "scores": [score._asdict() for score in self.scores],
            "problems": [problem._asdict() for problem in self.problems],
        }


def _estimate_curve(runs: list[dict[int, float]]) -> dict[int, Estimate]:
    """Estimate over the steps that all runs span. A run that saved at other steps is interpolated linearly."""
    if not runs:
        return {}
    first, last = max(map(min, runs)), min(map(max, runs))
    steps = sorted({step for run in runs for step in run if first <= step <= last})
    if len(steps) > _MAX_CURVE_POINTS:
        steps = [steps[index] for index in np.linspace(0, len(steps) - 1, _MAX_CURVE_POINTS).astype(int)]
    returns = np.column_stack([np.interp(steps, sorted(run), [run[step] for step in sorted(run)]) for run in runs])
    return dict(zip(steps, estimate_means(returns), strict=True)) if steps else {}


def _to_dicts(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {name: estimate._asdict() for name, estimate in estimates.items()}


def _to_rows(key: str, estimates: Mapping[Any, Estimate]) -> list[dict[str, Any]]:
    return [{key: position, **estimate._asdict()} for position, estimate in estimates.items()]


def _format_text(study: Study) -> str:
    exact = sum(score.exact for score in study.scores)
    heading = f"{len(study.scores):,} scores on {study.episodes}" + (f", {exact:,} of them exact" if exact else "")
    tables = "\n\n".join("\n".join(align_columns(rows)) for rows in _build_tables(study))
    run_counts = {len(runs) for by_env in study.returns.values() for runs in by_env.values()}
    caveat = " A single run gives none." if 1 in run_counts else ""
    if any(1 < count < _MIN_RUNS_FOR_COVERAGE for count in run_counts):
        caveat += f" With fewer than {_MIN_RUNS_FOR_COVERAGE} runs they are too narrow."
    files = [
        [row.file, row.algorithm, row.run, "" if row.step is None else f"{row.step:,}", row.role] for row in study.files
    ]
    layout = "\n".join(align_columns([["File", "Algorithm", "Run", "Step", "Role"], *files]))
    return f"{layout}\n\n{heading}. In brackets are 95% intervals over the training runs.{caveat}\n\n{tables}"


def _format_latex(study: Study) -> str:
    lines = [r"% Needs \usepackage{booktabs}. In brackets are 95% intervals over the training runs."]
    for rows in _build_tables(study):
        heading, *body = (" & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\" for row in rows)
        begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
        lines += [begin, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def _format_scores_csv(study: Study) -> str:
    return _format_csv([study.scores[0]._fields, *study.scores])


def _format_statistics_csv(study: Study) -> str:
    """One row for each statistic. The column `of` names the task, or the other algorithm."""
    statistics = []
    for name, estimates in study.aggregates.items():
        statistics += [(name, statistic, "", estimate) for statistic, estimate in estimates.items()]
    for name, estimates in study.by_task.items():
        statistics += [(name, "mean_return", env, estimate) for env, estimate in estimates.items()]
    statistics += [(first, "improvement", second, estimate) for (first, second), estimate in study.improvement.items()]
    rows = [(*names, estimate.value, *(estimate.ci95 or (None, None))) for *names, estimate in statistics]
    return _format_csv([("algorithm", "statistic", "of", "value", "ci95_low", "ci95_high"), *rows])


def _build_tables(study: Study) -> list[list[list[str]]]:
    aggregates = [[name, *map(_format_estimate, results.values())] for name, results in study.aggregates.items()]
    by_task = [
        [env, name, str(len(study.returns[name][env])), _format_estimate(results[env])]
        for env in study.envs
        for name, results in study.by_task.items()
        if env in results
    ]
    pairs = [
        [first, second, _format_estimate(estimate, digits=2)] for (first, second), estimate in study.improvement.items()
    ]
    tables = [
        [["Algorithm", *AGGREGATE_TITLES.values()], *aggregates],
        [["Task", "Algorithm", "Runs", "Mean return"], *by_task],
        [["Algorithm", "Against", "Probability of improvement"], *pairs],
    ]
    return [rows for rows in tables if len(rows) > 1]


def _format_estimate(estimate: Estimate, digits: int = 4) -> str:
    interval = " ({:.{digits}f}, {:.{digits}f})".format(*estimate.ci95, digits=digits) if estimate.ci95 else ""
    return f"{estimate.value:.{digits}f}{interval}"


def _format_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    cells = ([escape_spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()
