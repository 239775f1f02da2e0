"""A study's plots."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from gridarena.evaluator.study.aggregates import AGGREGATE_TITLES, Estimate

Series = Mapping[str, Mapping[Any, Estimate]]

_PANELS_PER_ROW = 3


def plot_study(
    algorithms: Iterable[str],
    envs: Sequence[str],
    aggregates: Series,
    improvement: Mapping[tuple[str, str], Estimate],
    profiles: Series,
    curves: Mapping[str, Series],
) -> dict[str, Figure]:
    """Plot each statistic that has data. An algorithm has the same colour in all plots."""
    colours = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(algorithms))}
    # An algorithm's name may contain dollar signs, which are not mathtext.
    with matplotlib.rc_context({"text.parse_math": False}):
        figures = {
            "aggregates": _plot_aggregates(aggregates, colours) if aggregates else None,
            "improvement": _plot_improvement(improvement, colours) if improvement else None,
            "profiles": _plot_profiles(profiles, colours) if profiles else None,
            "curves": _plot_curves(curves, envs, colours) if curves else None,
        }
    return {name: figure for name, figure in figures.items() if figure}


def _plot_aggregates(aggregates: Series, colours: Mapping[str, str]) -> Figure:
    figure = Figure(figsize=(11, 1.2 + 0.4 * len(aggregates)), layout="constrained")
    panels = figure.subplots(1, len(AGGREGATE_TITLES), sharey=True)
    for axes, (statistic, title) in zip(panels, AGGREGATE_TITLES.items(), strict=True):
        _plot_bars(axes, [(name, estimates[statistic], colours[name]) for name, estimates in aggregates.items()])
        axes.set_title(title)
    figure.supxlabel("normalised score, with 95% interval", fontsize="medium")
    return figure


def _plot_improvement(improvement: Mapping[tuple[str, str], Estimate], colours: Mapping[str, str]) -> Figure:
    figure = Figure(figsize=(6, 1.2 + 0.4 * len(improvement)), layout="constrained")
    axes = figure.subplots()
    _plot_bars(
        axes, [(f"{first} > {second}", estimate, colours[first]) for (first, second), estimate in improvement.items()]
    )
    axes.axvline(0.5, color="0.5", linestyle="--", linewidth=1)
    axes.set(xlim=(-0.02, 1.02), xlabel="probability of improvement, with 95% interval")
    return figure


def _plot_profiles(profiles: Series, colours: Mapping[str, str]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    _plot_lines(axes, profiles, colours)
    axes.set(ylim=(-0.02, 1.02), xlabel="normalised score", ylabel="share of runs above that score")
    return figure


def _plot_curves(curves: Mapping[str, Series], envs: Sequence[str], colours: Mapping[str, str]) -> Figure:
    envs = [env for env in envs if any(env in estimates for estimates in curves.values())]
    columns, rows = min(len(envs), _PANELS_PER_ROW), -(-len(envs) // _PANELS_PER_ROW)
    figure = Figure(figsize=(4.5 * columns, 3.3 * rows), layout="constrained")
    for index, env in enumerate(envs, 1):
        axes = figure.add_subplot(rows, columns, index)
        _plot_lines(axes, {name: estimates[env] for name, estimates in curves.items() if env in estimates}, colours)
        axes.set(title=env, xlabel="training steps", ylabel="mean return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _plot_bars(axes: Axes, bars: list[tuple[str, Estimate, str]]) -> None:
    for index, (_, estimate, colour) in enumerate(bars):
        low, high = estimate.ci95 or (estimate.value, estimate.value)
        axes.barh(index, high - low, 0.6, low, color=colour, alpha=0.6)
        axes.vlines(estimate.value, index - 0.3, index + 0.3, color="black")
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(bars)), [label for label, _, _ in bars])
    axes.set_ylim(len(bars) - 0.5, -0.5)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.locator_params("x", nbins=4)
    axes.grid(axis="x", alpha=0.3)


def _plot_lines(axes: Axes, lines: Series, colours: Mapping[str, str]) -> None:
    handles = []
    for name, points in lines.items():
        handles += axes.plot(list(points), [estimate.value for estimate in points.values()], color=colours[name])
        low, high = zip(
            *(estimate.ci95 or (estimate.value, estimate.value) for estimate in points.values()), strict=True
        )
        axes.fill_between(list(points), low, high, color=colours[name], alpha=0.2, linewidth=0)
    axes.legend(handles, list(lines))
    axes.grid(alpha=0.3)
