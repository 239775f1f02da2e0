"""Renders a replay as a GIF: the agent's episode with its actions and scores, and the solver's beside it."""

import io
from collections.abc import Iterator
from textwrap import wrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gridarena.evaluator.results.replay import Replay

_MIN_WIDTH, _MAX_IMAGE_SIZE, _MARGIN, _LINE_HEIGHT = 240, 480, 8, 18
_MAX_SCORE_BARS, _MIN_LABEL_WIDTH, _BAR_WIDTH, _BAR_AND_SCORE_WIDTH = 8, 56, 100, 168
_SHORT_FRAME_COUNT, _SLOW_FRAME_MILLISECONDS, _LAST_FRAME_MILLISECONDS = 50, 400, 1500
_BACKGROUND, _TEXT, _MUTED, _ALERT, _BAR = "#ffffff", "#1b2230", "#5d6878", "#b3261e", "#9db8e8"
_CHARACTER_WIDTH = 7
_FONT = ImageFont.load_default(13)


def render_gif(replay: Replay) -> bytes:
    agent_panel = _Panel(
        replay, replay.actions[: replay.loop.last_step] if replay.loop else replay.actions, is_agent=True
    )
    panels = [agent_panel]
    if replay.first_wrong_step and (solver_actions := replay.solver_actions) is not None:
        panels.append(_Panel(replay, solver_actions, is_agent=False))
    frame_count, buffer = max(len(panel.images) for panel in panels), io.BytesIO()
    duration = max(agent_panel.frame_milliseconds, _SLOW_FRAME_MILLISECONDS if frame_count < _SHORT_FRAME_COUNT else 0)
    frames, durations = _render_frames(panels, frame_count), [duration] * (frame_count - 1) + [_LAST_FRAME_MILLISECONDS]
    next(frames).save(buffer, "GIF", save_all=True, append_images=frames, loop=0, duration=durations)
    return buffer.getvalue()


def _render_frames(panels: list[_Panel], frame_count: int) -> Iterator[Image.Image]:
    width, height = panels[0].size
    for index in range(frame_count):
        frame = Image.new("RGB", (width * len(panels), height), _BACKGROUND)
        for column, panel in enumerate(panels):
            frame.paste(panel.render(min(index, len(panel.images) - 1)), (width * column, 0))
        yield frame.quantize(method=Image.Quantize.FASTOCTREE)


class _Panel:
    """The column of one episode, the agent's or the solver's."""

    def __init__(self, replay: Replay, actions: np.ndarray, *, is_agent: bool) -> None:
        self._replay, self._actions, self._is_agent = replay, actions, is_agent
        frames, self.frame_milliseconds, self._stride = replay.suite.family.render_episode(
            replay.suite, replay.recorded.seed_index, actions.tobytes()
        )
        self.images = []
        for image in map(Image.fromarray, frames):
            image.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
            self.images.append(image)
        self._scores = replay.scores if 0 < len(replay.action_names) <= _MAX_SCORE_BARS else None
        self._bar_left = 2 * _MARGIN + max([_MIN_LABEL_WIDTH, *map(round, map(_FONT.getlength, replay.action_names))])
        lines = 4 + (0 if self._scores is None else len(replay.action_names))
        width, height = self.images[0].size
        self.size = (
            max(width, _MIN_WIDTH, self._bar_left + _BAR_AND_SCORE_WIDTH) + 2 * _MARGIN,
            height + lines * _LINE_HEIGHT + 3 * _MARGIN,
        )

    def render(self, index: int) -> Image.Image:
        image, step_count = self.images[index], min(index * self._stride, len(self._actions))
        canvas = Image.new("RGB", self.size, _BACKGROUND)
        draw, top = ImageDraw.Draw(canvas), _LINE_HEIGHT + image.height + 2 * _MARGIN
        title = f"The agent, on {self._replay.name}" if self._is_agent else "The solver"
        draw.text((_MARGIN, _MARGIN), title, _MUTED, _FONT)
        canvas.paste(image, (_MARGIN, _MARGIN + _LINE_HEIGHT))
        for line, text in enumerate(self._format_captions(step_count)):
            draw.text((_MARGIN, top + line * _LINE_HEIGHT), text, _ALERT if line else _TEXT, _FONT)
        if (loop := self._replay.loop) and step_count == loop.last_step:
            step_count = loop.first_step - 1
        if self._is_agent and self._scores is not None and step_count < min(len(self._scores), len(self._actions)):
            self._draw_scores(draw, top + 3 * _LINE_HEIGHT, self._scores[step_count], int(self._actions[step_count]))
        return canvas

    def _format_captions(self, step_count: int) -> list[str]:
        """Return the next step's action and annotations, for the image after `step_count` steps."""
        replay, loop, step = self._replay, self._replay.loop, step_count + 1
        if step_count < len(self._actions):
            name = replay.format_action(step) if self._is_agent else replay.action_names[self._actions[step_count]]
            annotations = {
                "Leaves every shortest win": replay.first_wrong_step,
                "The loop begins": loop and loop.first_step,
            }
            return [
                f"Step {step}: {name}",
                *(text for text, at in annotations.items() if at == step and self._is_agent),
            ]
        if not self._is_agent:
            return [f"Ended at step {step_count}: success"]
        if loop:
            return [f"Back at step {loop.first_step}", "It repeats this to the end"]
        _, steps, outcome, _ = replay.episode
        if step_count < steps:
            return [f"Goes on until step {steps}"]
        description = f"It {replay.description}" if outcome != "success" and replay.description else ""
        return [f"Ended at step {step_count}: {outcome}", *wrap(description, self.size[0] // _CHARACTER_WIDTH)[:2]]

    def _draw_scores(self, draw: ImageDraw.ImageDraw, top: int, scores: np.ndarray, taken: int) -> None:
        """Each bar starts at the step's lowest score."""
        finite = scores[np.isfinite(scores)].tolist()
        for action, (name, score) in enumerate(zip(self._replay.action_names, scores.tolist(), strict=True)):
            y, colour = top + action * _LINE_HEIGHT, _TEXT if action == taken else _MUTED
            draw.text((_MARGIN, y), name, colour, _FONT)
            if np.isfinite(score):
                length = 2 + _BAR_WIDTH * (score - min(finite)) / (max(finite) - min(finite) or 1)
                box = (self._bar_left, y + 4, self._bar_left + length, y + _LINE_HEIGHT - 5)
                draw.rectangle(box, _TEXT if action == taken else _BAR)
                draw.text((self._bar_left + _BAR_WIDTH + 10, y), f"{score:.4g}", colour, _FONT)
