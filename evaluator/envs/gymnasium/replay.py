"""Replays an episode on its reference environment, and renders it with the environment's own renderer."""

import base64
import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gridarena.evaluator.envs.suite import Animation, Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.parallel import WorkerExitError, iter_in_subprocess
from gridarena.plugins.errors import OptionError, TaskError

log = logging.getLogger(__name__)

MAX_FRAMES = 200
FRAME_TIMEOUT_SECONDS = 60
_MAX_SIDE, _MAX_IMAGE_BYTES = 480, 40_000
_DEFAULT_FPS, _MAX_FRAME_MILLISECONDS = 30, 400
_HEADLESS_VARIABLES = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


class _Episode(NamedTuple):
    task: Task
    seed: int
    actions: list[Any]
    """As `env.step` takes them."""
    stride: int
    """It gives at most `MAX_FRAMES` after the first."""


class _Frame(NamedTuple):
    step: int
    reward: float
    """Summed since the previous frame."""
    picture: Any
    milliseconds: int


def render_episode(suite: Suite, index: int, actions: bytes) -> Animation:
    episode = _decode_episode(suite, index, actions)
    frames = list(_iter_frames(episode, render=True))
    return Animation((np.asarray(frame.picture) for frame in frames), frames[0].milliseconds, episode.stride)


def render_replay(suite: Suite, index: int, actions: bytes, progress: Callable[[float], None]) -> dict[str, Any]:
    """Render in a subprocess, since renderers are not thread-safe and some crash without a display.

    If the renderer fails, the frames have no pictures. If it is only slow, this raises `TimeoutError` instead.
    """
    episode = _decode_episode(suite, index, actions)

    def collect_frames(*, render: bool) -> list[_Frame]:
        frames: list[_Frame] = []
        options: dict[str, Any] = {"timeout": FRAME_TIMEOUT_SECONDS, "env": _HEADLESS_VARIABLES}
        with closing(iter_in_subprocess(_iter_encoded_frames, episode, render, **options)) as results:
            for frame in results:
                frames.append(frame)
                progress(frame.step / len(episode.actions))
        return frames

    try:
        frames = collect_frames(render=True)
    except (TaskError, WorkerExitError) as error:
        log.warning("A replay of %s could not be rendered: %s", suite.task.env, error)
        frames = collect_frames(render=False)
    values = [None, *(action if isinstance(action, int) else action.ravel().tolist() for action in episode.actions)]
    pictures = [
        {"step": step, "action": values[step], "reward": reward, "picture": picture}
        for step, reward, picture, _ in frames
    ]
    return {"pictures": pictures, "milliseconds": frames[0].milliseconds}


def _decode_episode(suite: Suite, index: int, actions: bytes) -> _Episode:
    if suite.probabilities is not None:
        raise OptionError(f"{suite.task.env} is drawn from an episode's seed, so give seeds such as 0:200, not all.")
    decoded = np.frombuffer(actions, suite.spaces.recorded_dtype).reshape(-1, *suite.spaces.action.shape)
    stride = -(-len(decoded) // MAX_FRAMES) or 1
    return _Episode(suite.task, int(suite.seeds[index]), list(map(suite.spaces.to_env_action, decoded)), stride)


def _iter_encoded_frames(episode: _Episode, render: bool) -> Iterator[_Frame]:
    if hasattr(os, "nice"):
        os.nice(10)  # Requests and evaluations take precedence.
    for frame in _iter_frames(episode, render=render):
        yield frame._replace(picture=frame.picture and _encode_data_url(frame.picture))


def _iter_frames(episode: _Episode, *, render: bool) -> Iterator[_Frame]:
    # The worker's own process imports this module, and does not need Gymnasium.
    from gridarena.evaluator.envs.factory import make_env, reset_env

    with make_env(episode.task, render=render) as env:
        fps, reward = env.metadata.get("render_fps") or _DEFAULT_FPS, 0.0
        milliseconds = min(round(1000 * episode.stride / fps), _MAX_FRAME_MILLISECONDS)
        reset_env(env, episode.seed)
        yield _Frame(0, 0.0, _render_image(env) if render else None, milliseconds)
        for step, action in enumerate(episode.actions, 1):
            reward += float(env.step(action)[1])
            if step % episode.stride == 0 or step == len(episode.actions):
                yield _Frame(step, reward, _render_image(env) if render else None, milliseconds)
                reward = 0.0


def _render_image(env: Any) -> Image.Image:
    try:
        image = Image.fromarray(np.asarray(env.render(), np.uint8)).convert("RGB")
    except Exception as error:
        raise TaskError(f"The task cannot be drawn on this machine. {type(error).__name__}: {error}") from error
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image


def _encode_data_url(image: Image.Image) -> str:
    """Halve the image's sides until it fits in `_MAX_IMAGE_BYTES`, which bounds the size of a stored replay."""
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=70, method=0)
    if buffer.tell() > _MAX_IMAGE_BYTES:
        return _encode_data_url(image.reduce(2))
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
