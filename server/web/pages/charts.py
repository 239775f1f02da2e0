"""Lays out the histogram and the score timeline. Positions are percentages, so the SVG fits any width."""

import math
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from gridarena.server.reports.leaderboards import ScoreHistory
from gridarena.server.storage.models import Team

_MAX_BARS = 30


@dataclass(frozen=True)
class Bar:
    low: str
    high: str
    """With `low`, the minimum and maximum return in the bin."""
    count: int
    height: float
    is_failure: bool


def build_histogram(returns: np.ndarray, solved: np.ndarray) -> list[Bar | None]:
    """Return the bars in order of return, with None for an empty bin."""
    # Failures with at most two distinct low returns get their own bars, or all successes would share one bin.
    failures = np.unique(returns[~solved])
    is_separate = len(failures) <= 2 and failures.max(initial=-np.inf) < returns[solved].min(initial=np.inf)
    groups = [returns == failure for failure in failures] if is_separate else []
    binned = solved if is_separate else np.ones_like(solved)
    if binned.any():
        # Returns are often quantised. The bin width is a multiple of the step, so that all bins span as many values.
        values = np.unique(returns[binned].round(9))
        step = np.diff(values).min() if len(values) > 1 else 1
        width = step * math.ceil((np.ptp(values) / step + 1) / _MAX_BARS)
        bin_indices = ((returns - values[0] + step / 2) // width).astype(int)
        groups += [binned & (bin_indices == index) for index in range(bin_indices[binned].max() + 1)]
    max_count, digits = max(group.sum() for group in groups), 4 if np.abs(returns).max() < 10 else 1

    def make_bar(group: np.ndarray) -> Bar:
        low, high = (f"{round(end, digits):z,.10g}" for end in (returns[group].min(), returns[group].max()))
        count = int(group.sum())
        return Bar(low, high, count, max(1, 100 * count / max_count), not solved[group].any())

    return [make_bar(group) if group.any() else None for group in groups]


@dataclass(frozen=True)
class Timeline:
    start: datetime
    end: datetime
    ticks: list[tuple[float, str]]
    lines: list[tuple[Team, list[tuple[float, float, float]]]]
    """Each team's points, as x, y and score."""


def build_timeline(history: list[ScoreHistory], end: datetime) -> Timeline:
    times, scores = zip(*(point for line in history for point in line.records), strict=True)
    start, end = min(times), max(end, *times)
    # Clamp early scores that are far below the rest to the axis, or the leading teams would overlap.
    lowest_latest_score = min(line.records[-1][1] for line in history)
    floor = max(min(scores), lowest_latest_score - max(2 * (max(scores) - lowest_latest_score), 0.02))
    spread = max(max(scores) - floor, 0.004)
    magnitude = 10 ** math.floor(math.log10(spread / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if spread / (magnitude * factor) <= 5)
    lowest, highest = math.floor(floor / step), math.floor(max(scores) / step) + 1

    def to_x(timestamp: datetime) -> float:
        return round(100 * (timestamp - start).total_seconds() / max((end - start).total_seconds(), 1), 2)

    def to_y(score: float) -> float:
        return round(100 * min(1, (highest - score / step) / (highest - lowest)), 2)

    ticks = [(to_y(tick * step), f"{round(tick * step, 6):g}") for tick in range(lowest, highest + 1)]
    if min(scores) < lowest * step:
        ticks[0] = (100, f"\N{LESS-THAN OR EQUAL TO} {ticks[0][1]}")
    return Timeline(
        start,
        end,
        ticks,
        [(team, [(to_x(timestamp), to_y(score), score) for timestamp, score in records]) for team, records in history],
    )
