"""Renders results as text tables and as HTML for Jupyter. The HTML has no scripts, so it shows in saved notebooks."""

import base64
import os
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.results.diagnosis import Diagnosis
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.results.replay import Replay, create_replay
from gridarena.plugins.errors import GridArenaError, OptionError

_BIN_COUNT, _BAR_WIDTH, _CHART_HEIGHT = 24, 18, 90
_SUCCESS_COLOUR, _OTHER_COLOUR = "#2e9e6b", "#d9822b"
_CELL_STYLE = 'style="text-align:left;vertical-align:top"'


class RenderedDiagnosis(Diagnosis):
    """A diagnosis that Jupyter shows as a table."""

    def _repr_html_(self) -> str:
        rows = []
        for group in self.groups:
            endings = "<br/>".join(f"{count:,} {escape(ending)}" for ending, count in group.endings.items())
            loss = "" if group.lost_return is None else f"{group.lost_return:.4f}"
            call = f"<code>.replay({group.example_seed})</code>"
            rows.append(_render_row("td", (f"{group.count:,}", escape(group.stage), endings, loss, call)))
        head = _render_row("th", ("Episodes", "How far they got", "How they ended", "Return lost", "Watch one"))
        table = f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>" if rows else ""
        parts = [_render_paragraph(self.headline), table, *map(_render_paragraph, self.remarks)]
        if self.slowest_win_seed is not None:
            parts.append(f"<p>Watch its costliest win with <code>.replay({self.slowest_win_seed})</code>.</p>")
        return f"<div>{''.join(parts)}</div>"


class RenderedReplay(Replay):
    """A replay that can be saved as a GIF, and that Jupyter shows as one."""

    @classmethod
    def from_episodes(cls, episodes: Episodes, seed: int | None) -> RenderedReplay:
        return cls(**vars(create_replay(episodes, seed)))

    def save_gif(self, path: str | os.PathLike[str]) -> None:
        """Render the episode, with the solver's beside it. A loop is shown for one period.

        Args:
            path: The file to write.

        Raises:
            GridArenaError: The task cannot be rendered, or `path` cannot be written.
        """
        content = self._render_gif()
        try:
            Path(path).expanduser().write_bytes(content)
        except OSError as error:
            raise OptionError(f"The GIF cannot be written to {path}: {error.strerror}.") from error

    def _render_gif(self) -> bytes:
        from gridarena.evaluator.results.gif import render_gif  # Only a GIF needs Pillow.

        return render_gif(self)

    def _repr_html_(self) -> str:
        try:
            url = f"data:image/gif;base64,{base64.b64encode(self._render_gif()).decode()}"
            image = f'<img src="{url}" alt="A replay of {self.name}" style="max-width:100%"/>'
        except GridArenaError as error:
            image = _render_paragraph(str(error))
        return f"<div>{_render_paragraph(repr(self))}{image}</div>"


def render_score_html(mean_return: float, ci95: tuple[float, float], is_exact: bool, score: float | None) -> str:
    """`score` is the leaderboard's, and is shown only where it differs from the mean return."""
    precision = "exact" if is_exact else "95% interval {:.4f} to {:.4f}".format(*ci95)
    html = f'<b style="font-size:1.5em">{mean_return:.4f}</b> mean return ({precision})'
    if score is not None and abs(score - mean_return) > 1e-9:
        html += f". Its score on the board is <b>{score:.4f}</b>"
    return html


def render_details_html(notes: Sequence[str], episodes: Episodes, diagnosis: RenderedDiagnosis | None) -> str:
    """Render a result's notes and histogram and, with a diagnosis, that and a replay of its largest group."""
    parts = [*(_render_paragraph(f"Note: {note}") for note in notes), _render_histogram(episodes)]
    if diagnosis:
        seed = next((group.example_seed for group in diagnosis.groups), None)
        parts += [diagnosis._repr_html_(), RenderedReplay.from_episodes(episodes, seed)._repr_html_()]
    return "".join(parts)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def escape_spreadsheet_cell(cell: str) -> str:
    """Prevent formula injection: a spreadsheet would evaluate a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _render_histogram(episodes: Episodes) -> str:
    """Successful episodes are green."""
    returns, width = episodes.returns, _BIN_COUNT * _BAR_WIDTH
    low, high = float(returns.min()), float(returns.max())
    bins = np.minimum((returns - low) / (high - low or 1) * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    counts, success_counts = (
        np.bincount(sample, minlength=_BIN_COUNT) for sample in (bins, bins[episodes.outcomes == SUCCESS])
    )
    shapes = []
    for index in np.flatnonzero(counts).tolist():
        for count, colour in ((counts[index], _OTHER_COLOUR), (success_counts[index], _SUCCESS_COLOUR)):
            height = max(_CHART_HEIGHT * count / counts.max(), 2 if count else 0)
            shapes.append(
                f'<rect x="{index * _BAR_WIDTH}" y="{_CHART_HEIGHT - height:.1f}" width="{_BAR_WIDTH - 2}" '
                f'height="{height:.1f}" fill="{colour}"><title>{counts[index]:,} episodes</title></rect>'
            )
    labels = [(0, "start", f"{low:.4g}"), (width / 2, "middle", "Returns"), (width, "end", f"{high:.4g}")]
    for x, anchor, text in labels if high > low else labels[:2]:
        position = f'x="{x}" y="{_CHART_HEIGHT + 16}" text-anchor="{anchor}"'
        shapes.append(f'<text {position} fill="currentColor">{text}</text>')
    return (
        f'<svg role="img" aria-label="The returns, from {low:.4g} to {high:.4g}" font-size="12" width="{width}" '
        f'viewBox="0 0 {width} {_CHART_HEIGHT + 22}" style="max-width:100%">{"".join(shapes)}</svg>'
    )


def _render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _render_row(tag: str, cells: tuple[str, ...]) -> str:
    return "<tr>" + "".join(f"<{tag} {_CELL_STYLE}>{cell}</{tag}>" for cell in cells) + "</tr>"
