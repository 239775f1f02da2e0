"""The transforms that options describe, and the conversion of a network's output into a continuous action."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from gridarena.plugins.api import Batch
from gridarena.plugins.errors import AgentError, OptionError
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, Discrete, Part, Spaces, iter_parts, list_categories
from gridarena.plugins.transforms.arrays import Constant, cast, convert_like, get_namespace, permute
from gridarena.plugins.transforms.layouts import (
    CODE_COUNTS,
    DIRECTION_COUNT,
    MISSION_LENGTH,
    MISSION_LETTERS,
    Shape,
    get_image_shape,
    get_tile_size,
    permute_shape,
)
from gridarena.plugins.transforms.pipeline import Transform
from gridarena.plugins.transforms.scenes import render_pixels

_ONE_HOT_DIRECTIONS = Constant(np.eye(DIRECTION_COUNT, dtype=np.float32))
_ONE_HOT = Options(encoding="onehot")


def create_transform(options: Options, spaces: Spaces, shape: Shape, dtype: Any = None) -> Transform:
    """Return the transform that `options` describe, for a network whose input for one observation has `shape`.

    `dtype` defaults to float32, or to float64 if the task's own values have that type.
    """
    if not spaces.has_grid_image:
        return Transform((partial(_encode_observations, options, spaces, shape, dtype),))
    image_shape = spaces.select_view(options.view).observation["image"].shape  # type: ignore[call-overload, index, union-attr]
    encoder = _ImageEncoder(options, image_shape, shape, np.dtype(dtype or np.float32))
    return Transform((encoder,), reads_mission=encoder.mission_size > 0)


def encode_vectors(batch: Batch) -> np.ndarray:
    """Return a flat float32 row for each observation, with its discrete parts one-hot."""
    return _encode_parts(_ONE_HOT, batch.spaces.parts, batch.parts).astype(np.float32, copy=False)


def to_action(outputs: np.ndarray, output: str | None, space: Box) -> np.ndarray:
    """Apply the option `output` to rows of continuous actions. The evaluator clips them to the bounds."""
    if output in (None, "raw"):
        return outputs
    # NumPy's float32 tanh differs between processors.
    squashed = np.tanh(outputs.astype(np.float64)).astype(space.dtype)
    if output == "tanh":
        return squashed
    low, high = space.get_finite_bounds().astype(space.dtype)
    return low + 0.5 * (squashed + 1) * (high - low)


class _ImageEncoder:
    """Encodes Minigrid's image. The direction or the mission fills whatever remains of the input."""

    def __init__(self, options: Options, image_shape: Shape, shape: Shape, dtype: np.dtype) -> None:
        self._options, self._shape, self._dtype = options, shape, dtype
        self._axes = (0, *permute_shape(options.axes, (1, 2, 3)))
        self._tile_size = get_tile_size(options, prod(shape), image_shape)
        extra_size = prod(shape) - prod(get_image_shape(options, image_shape, self._tile_size))
        self._has_direction = extra_size == DIRECTION_COUNT
        self.mission_size = 0 if self._has_direction else extra_size
        # On a GPU, torch replaces division by a Python number with a multiplication that rounds differently.
        scale = np.array(options.scale or 1, np.float32)
        scale = scale.reshape(permute_shape(options.axes, (1, 1, -1))) if scale.ndim else scale
        self._scale = Constant(scale) if (scale != 1).any() else None
        keeps_bytes = dtype == np.uint8 and not self._scale and not extra_size
        self._is_identity = keeps_bytes and options.encoding == "raw" and (options.axes, shape) == ("xyc", image_shape)

    def __call__(self, observations: Any) -> Any:
        images, options = observations["image"], self._options
        if self._is_identity:
            return images
        xp = get_namespace(images)
        if options.encoding == "pixels":
            images = render_pixels(images, self._tile_size, is_full=options.view == "full")
        elif options.encoding == "objects":
            images = images[..., :1]
        elif options.encoding == "onehot":
            channels = [_to_one_hot(images[..., index], 0, count) for index, count in enumerate(CODE_COUNTS)]
            images = xp.concat(channels, axis=3)
        if isinstance(options.scale, tuple) and images.shape[3] != len(options.scale):
            raise OptionError(f"The encoding {options.encoding} does not have 3 channels, so give one scale.")
        images = permute(images, self._axes)
        # Transposing the bytes before widening them is several times faster than doing both at once.
        images = cast(np.ascontiguousarray(images) if xp is np else images, np.float32)
        if self._scale:
            images /= self._scale.get_like(images)
        rows = images.reshape(len(images), -1)
        if self._has_direction:
            directions = _ONE_HOT_DIRECTIONS.get_like(rows)[cast(observations["direction"], np.int64)]
            rows = xp.concat([directions, rows] if options.direction == "first" else [rows, directions], axis=1)
        elif self.mission_size:
            rows = xp.concat([rows, self._encode_missions(observations["mission"], rows)], axis=1)
        return cast(rows.reshape(len(rows), *self._shape), self._dtype)

    def _encode_missions(self, missions: Sequence[str], reference: Any) -> Any:
        index_of = {mission: index for index, mission in enumerate(dict.fromkeys(missions))}
        indices = np.fromiter(map(index_of.__getitem__, missions), np.int64, len(missions))
        letters = np.stack([_encode_mission(mission, self.mission_size) for mission in index_of])
        letters /= np.float32(1 if isinstance(self._options.scale, tuple) else self._options.scale or 1)
        return convert_like(letters, reference)[convert_like(indices, reference)]


@lru_cache(1024)
def _encode_mission(mission: str, size: int) -> np.ndarray:
    letters = np.zeros((MISSION_LENGTH, size // MISSION_LENGTH), np.float32)
    try:
        letters[range(len(mission)), [MISSION_LETTERS.index(letter) for letter in mission.lower()]] = 1
    except ValueError, IndexError:
        raise AgentError(f"it reads the mission through FlatObsWrapper, which cannot encode {mission!r}.") from None
    return letters.ravel()


def _encode_observations(options: Options, spaces: Spaces, shape: Shape, dtype: Any, observations: Any) -> Any:
    is_nested = isinstance(observations, dict | tuple)
    arrays = list(iter_parts(observations, spaces.observation)) if is_nested else [observations]
    rows = _encode_parts(options, spaces.parts, arrays)
    rows = rows.reshape(len(rows), *shape)
    return rows if dtype is None else cast(rows, dtype)


def _encode_parts(options: Options, parts: Sequence[Part], arrays: Sequence[Any]) -> Any:
    """Flatten and concatenate the parts of a Tuple or Dict in the order of `gymnasium.spaces.flatten`."""
    columns = []
    for part, values in zip(parts, arrays, strict=True):
        if isinstance(part, Discrete) and options.encoding == "onehot":
            values = _to_one_hot(values, part.start, part.n)
        elif options.encoding == "onehot" and (categories := list_categories(part)):
            flat = values.reshape(len(values), -1)
            one_hots = [_to_one_hot(flat[:, index], item.start, item.n) for index, item in enumerate(categories)]
            values = get_namespace(values).concat(one_hots, axis=1)
        elif options.axes == "cyx":
            values = permute(values, (0, 3, 1, 2))
        dtype = np.float64 if part.dtype == "float64" else np.float32
        columns.append(cast(values.reshape(len(values), -1), dtype, copy=True))
    rows = columns[0] if len(columns) == 1 else get_namespace(columns[0]).concat(columns, axis=1)
    if isinstance(options.scale, tuple):
        raise OptionError("A scale for each channel is for Minigrid's images. Give one number.")
    if options.scale not in (None, 1):
        rows /= options.scale if isinstance(rows, np.ndarray) else rows.new_full((1,), options.scale)
    return rows


def _to_one_hot(values: Any, start: int, count: int) -> Any:
    return values[..., None] == get_namespace(values).arange(start, start + count, device=values.device)
