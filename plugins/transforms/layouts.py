"""Matches the shape of a network's input and output to a task, and lists the candidate options for calibration.

A layout is the subset of options that determines an input's shape and order: `axes`, `encoding` and `direction`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import isqrt, prod

import numpy as np

from gridarena.plugins.api import Batch, Setup
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.options import CHOICES, Options, format_option_value, format_options
from gridarena.plugins.spaces import Box, MultiDiscrete, Spaces, describe_space, list_categories

Shape = tuple[int, ...]

CODE_COUNTS = (11, 6, 3)
"""The numbers of objects, colours and states, as OneHotPartialObsWrapper counts them."""
DIRECTION_COUNT = 4
# FlatObsWrapper appends the mission, one-hot by letter. It had no comma before Minigrid 2.
MISSION_LENGTH, MISSION_LETTERS = 96, "abcdefghijklmnopqrstuvwxyz ,"
MISSION_SIZES = (MISSION_LENGTH * len(MISSION_LETTERS), MISSION_LENGTH * (len(MISSION_LETTERS) - 1))
COMMON_ACTIVATIONS = ("relu", "tanh")

_CHANNEL_COUNTS = {"raw": 3, "objects": 1, "onehot": sum(CODE_COUNTS), "pixels": 3, "scene": 3}
_MAX_CHANNELS = 16
_DEFAULT_TILE_SIZE, _TILE_SIZES = 8, range(4, 33)
_COMMON_SCALES = (1.0, 10.0, 255.0)
_SCALES_BY_ENCODING: dict[str | None, tuple[float, ...]] = {"onehot": (1.0,), "pixels": (255.0, 1.0)}
# Three outputs are always left, right and forward, and six are all actions but `done`.
_ACTION_MAPS: dict[int, list[tuple[int, ...]]] = {
    4: [(0, 1, 2, 3), (0, 1, 2, 5)],
    5: [(0, 1, 2, 3, 5), (0, 1, 2, 3, 4)],
}


@dataclass(frozen=True)
class AuxiliaryInput:
    """Minigrid's direction or mission as a separate input of a network.

    A direction is an index, or one-hot if `shape` has four values. A mission is its index in `missions`.
    """

    part: str
    shape: Shape
    dtype: np.dtype
    missions: Sequence[str] = ()

    def read(self, batch: Batch) -> np.ndarray:
        if self.part == "direction":
            return self.encode(batch.direction)
        missions, indices = index_missions(batch)
        try:
            return self.encode(np.array([self._mission_indices[text] for text in missions]))[indices]
        except KeyError as error:
            raise AgentError(f"it was exported without the mission {error}. Export it for this task.") from None

    def encode(self, indices: np.ndarray) -> np.ndarray:
        values = np.eye(DIRECTION_COUNT)[indices] if prod(self.shape) > 1 else indices
        return (values % (len(self.missions) or DIRECTION_COUNT)).astype(self.dtype).reshape(len(indices), *self.shape)

    @cached_property
    def _mission_indices(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(self.missions)}


def index_missions(batch: Batch) -> tuple[list[str], np.ndarray]:
    """Return the distinct missions of `batch`, and each row's index among them."""
    text_indices, indices = np.unique(batch.mission_index, return_inverse=True)
    return [batch.missions[index] for index in text_indices.tolist()], indices


def get_layout(options: Options) -> Options:
    """Return the layout in `options`, with None for the defaults `encoding=raw` and `direction=none`."""
    return Options(
        axes=options.axes,
        encoding=None if options.encoding == "raw" else options.encoding,
        direction=None if options.direction == "none" else options.direction,
    )


def find_layouts(shape: Sequence[int], setup: Setup) -> list[Options]:
    """Return the layouts in which an observation fills an input of `shape`, most likely first."""
    sizes = _squeeze_shape(shape)
    if not setup.spaces.has_grid_image:
        groups = iter_layout_groups(setup)
        return [layout for group in groups for layout in group if _squeeze_shape(group[layout]) == sizes]
    if has_mission(sizes, setup):
        return [Options(axes=setup.options.axes or "xyc")]
    layouts = []
    for layout in _iter_image_layouts(setup.options):
        image = get_image_shape(layout, setup.image_shape, get_tile_size(layout, prod(sizes), setup.image_shape))
        first, second, third = image
        flat_cells = (first, second * third) if str(layout.axes)[0] == "c" else (first * second, third)
        shapes = [(prod(image) + DIRECTION_COUNT,)] if layout.direction else [image, flat_cells, (prod(image),)]
        if sizes in map(_squeeze_shape, shapes):
            layouts.append(layout)
    return layouts


def iter_layout_groups(setup: Setup) -> Iterator[dict[Options, Shape]]:
    """Yield the layouts that agree with the declared options, with their shapes, in groups, most likely first."""
    declared = setup.options
    if not setup.spaces.has_grid_image:
        for group in _iter_space_layout_groups(setup.spaces):
            if allowed := {layout: shape for layout, shape in group.items() if _is_allowed(layout, declared)}:
                yield allowed
        return
    layouts = list(_iter_image_layouts(declared))
    for encoding, direction in dict.fromkeys((layout.encoding, layout.direction) for layout in layouts):
        group = {
            layout: get_image_shape(layout, setup.image_shape, _DEFAULT_TILE_SIZE)
            for layout in layouts
            if (layout.encoding, layout.direction) == (encoding, direction)
        }
        size = prod(next(iter(group.values())))
        if not direction:
            yield group
        yield dict.fromkeys(group, (size + DIRECTION_COUNT * bool(direction),))
        if not encoding and not direction:
            yield {Options(axes=declared.axes or "xyc"): (size + MISSION_SIZES[0],)}


def has_mission(shape: Sequence[int], setup: Setup) -> bool:
    """Return whether `shape` is that of FlatObsWrapper's observations."""
    is_flat = prod(shape) == max(shape, default=0)
    return setup.spaces.has_grid_image and is_flat and prod(shape) - prod(setup.image_shape) in MISSION_SIZES


def permute_shape(axes: str | None, image_shape: Sequence[int]) -> Shape:
    return tuple(image_shape["xyc".index(axis)] for axis in axes or "xyc")


def get_image_shape(layout: Options, image_shape: Sequence[int], tile_size: int) -> Shape:
    """Return the shape that Minigrid's image has in `layout`."""
    width, height = (size * (tile_size if layout.encoding == "pixels" else 1) for size in image_shape[:2])
    return permute_shape(layout.axes, (width, height, _CHANNEL_COUNTS[layout.encoding or "raw"]))


def get_tile_size(layout: Options, input_size: int, image_shape: Sequence[int]) -> int:
    """Return the side of a cell in pixels, for an input of `input_size` values."""
    tile_size = isqrt(input_size // prod(image_shape)) if layout.encoding == "pixels" else 1
    return tile_size if tile_size in _TILE_SIZES else _DEFAULT_TILE_SIZE


def get_vector_size(spaces: Spaces) -> int:
    """Return the length of a flattened observation whose discrete parts are one-hot."""
    return sum(sum(item.n for item in list_categories(part)) or prod(part.shape) for part in spaces.parts)


def list_input_candidates(layouts: Sequence[Options], *, scaled: bool = True) -> list[Options]:
    """Return each layout at each of its common scales, most likely first."""
    ranked = [
        (rank, Options(scale=scale).with_defaults(layout))
        for layout in layouts
        for rank, scale in enumerate(_SCALES_BY_ENCODING.get(layout.encoding, _COMMON_SCALES) if scaled else [1.0])
    ]
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def list_output_candidates(space: Box) -> tuple[str, ...]:
    """Return the possible values of the option `output`, most likely first."""
    if space.is_integer:
        return ("raw",)
    is_rescaled = np.isfinite(space.low).all() and np.isfinite(space.high).all() and (space.low, space.high) != (-1, 1)
    return ("tanh_rescaled", "tanh", "raw") if is_rescaled else ("tanh", "raw")


def may_be_scaled(setup: Setup) -> bool:
    """Minigrid's codes and pixels are often divided by a constant. Other observations are used unchanged."""
    return setup.spaces.has_grid_image or _has_bytes(setup.spaces)


def expand_outputs(candidates: Sequence[Options], setup: Setup) -> list[Options]:
    """Combine `candidates` with the values of `output`, which weights do not determine."""
    outputs = list_output_candidates(setup.action_space) if isinstance(setup.action_space, Box) else [None]
    return [Options(output=output).with_defaults(candidate) for candidate in candidates for output in outputs]


def expand_activations(candidates: Sequence[Options]) -> list[Options]:
    """Combine `candidates` with activations. Rare ones go with the first candidate only, to keep calibration short."""
    rare = [name for name in CHOICES["activation"] if name not in COMMON_ACTIVATIONS]
    pairs = [*product(COMMON_ACTIVATIONS, candidates), *product(rare, candidates[:1])]
    return [Options(activation=name).with_defaults(candidate) for name, candidate in pairs]


def expand_action_maps(candidates: Sequence[Options], output_count: int, setup: Setup) -> list[Options]:
    """Combine `candidates` with action maps, if the network selects four or five of Minigrid's seven actions."""
    check_output_count(output_count, setup)
    is_complete = output_count == setup.action_count or setup.spaces.has_array_actions
    if setup.options.action_map or is_complete or output_count not in _ACTION_MAPS:
        return list(candidates)
    pairs = product(candidates, _ACTION_MAPS[output_count])
    return [Options(action_map=action_map).with_defaults(candidate) for candidate, action_map in pairs]


def get_valid_output_counts(setup: Setup) -> Sequence[int]:
    """Only in Minigrid is a prefix of the actions known to be meaningful on its own."""
    if setup.spaces.has_array_actions and (categories := list_categories(setup.action_space)):
        return [setup.action_count, sum(item.n for item in categories)]
    return range(2 if setup.spaces.has_grid_image else setup.action_count, setup.spaces.max_actions + 1)


def check_output_count(count: int, setup: Setup) -> None:
    if (action_map := setup.options.action_map) and len(action_map) != count:
        raise CheckpointError(
            f"The model gives {count} outputs, and action_map={format_option_value(action_map)} is not that long."
        )
    if not action_map and count not in get_valid_output_counts(setup):
        raise CheckpointError(
            f"The model gives {count} outputs, but {setup.env} has {describe_actions(setup)}. "
            "It is a model for another task."
        )


def create_input_mismatch_error(setup: Setup, model_input: str, size: int | None = None) -> CheckpointError:
    """Return the error for a model whose input does not fit. `size` is the number of values that it takes, if known."""
    view, other_view = ("full", "partial") if setup.options.view == "full" else ("partial", "full")
    function = "export" if setup.spaces.has_grid_image else "evaluate"
    cause = (
        "It is a model for another task, or for input that was prepared in another way. If so, give the model to "
        f"gridarena.{function} with preprocess=, your function from one observation to its input."
    )
    if setup.spaces.has_grid_image:
        observation = f"a {format_shape(setup.image_shape)} image ({prod(setup.image_shape)} values in 3 channels)"
    else:
        observation = f"observations of {describe_space(setup.observation_space)}"
        cause += " For a challenge, submit a .py agent whose act(observation) does that work."
    if size and find_layouts([size], replace(setup, options=Options(view=view))):
        if declared := get_layout(setup.options).to_dict():
            cause = f"It does not fit {format_options(declared)}."
    elif size and find_layouts([size], replace(setup, options=Options(view=other_view))):
        cause = f"It would fit the other view: give the option view={other_view}."
    return CheckpointError(
        f"The model takes {model_input}, but {setup.env} gives {observation} and has {describe_actions(setup)}. {cause}"
    )


def describe_actions(setup: Setup) -> str:
    if isinstance(setup.action_space, MultiDiscrete):
        return f"actions of {describe_space(setup.action_space)}"
    count = setup.action_count
    if setup.spaces.has_array_actions:
        return f"a continuous action of {count} value{'s' * (count > 1)}"
    return f"{count} actions"


def format_shape(shape: Sequence[object]) -> str:
    return f"[{','.join(map(str, shape))}]"


def _squeeze_shape(shape: Sequence[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def _iter_image_layouts(declared: Options) -> Iterator[Options]:
    for encoding in [declared.encoding] if declared.encoding else ("raw", "objects", "onehot", "pixels"):
        # With one channel, only the order of x and y matters.
        orders = CHOICES["axes"][:2] if encoding == "objects" else CHOICES["axes"]
        for direction in [declared.direction] if declared.direction else ("none", "last", "first"):
            for axes in [declared.axes] if declared.axes else orders:
                yield get_layout(Options(axes=axes, encoding=encoding, direction=direction))


def _iter_space_layout_groups(spaces: Spaces) -> Iterator[dict[Options, Shape]]:
    """Yield all layouts of an observation that is not Minigrid's."""
    space, parts = spaces.observation, spaces.parts
    if any(map(list_categories, parts)):
        yield {Options(encoding="onehot"): (get_vector_size(spaces),)}
    default = Options(encoding="pixels" if _has_bytes(spaces) else None)
    shapes = {default: space.shape} if isinstance(space, Box) and len(space.shape) > 1 else {}
    if isinstance(space, Box) and len(space.shape) == 3 and space.shape[2] <= _MAX_CHANNELS < space.shape[0]:
        height, width, channels = space.shape
        shapes = {replace(default, axes="cyx"): (channels, height, width), replace(default, axes="yxc"): space.shape}
    if shapes:
        yield shapes
    yield dict.fromkeys(shapes or [default], (sum(prod(part.shape) for part in parts),))


def _is_allowed(layout: Options, declared: Options) -> bool:
    return (
        declared.axes in (None, layout.axes)
        and declared.direction in (None, "none")
        and declared.encoding in (None, layout.encoding or "raw")
    )


def _has_bytes(spaces: Spaces) -> bool:
    return all(type(part) is Box and part.dtype == "uint8" for part in spaces.parts)
