"""Infers the Minigrid wrappers of a Stable-Baselines3 model from its space and its last observation."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isqrt, prod
from typing import Any

import numpy as np

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.network import NetworkPolicy
from gridarena.plugins.loaders.sb3.gymnasium_checks import OBSERVATION_WRAPPER_ADVICE
from gridarena.plugins.options import Options, read_space_label
from gridarena.plugins.transforms.layouts import (
    MISSION_SIZES,
    Shape,
    create_input_mismatch_error,
    find_layouts,
    format_shape,
    has_mission,
    list_input_candidates,
    permute_shape,
)

_MAX_CODES = (10, 5, 3)
_UNSEEN, _WALL, _AGENT = 0, 2, 10
# The library moves an image's channels to the front, and leaves any other input in its wrapper's order.
_CELL_ORDERS, _PIXEL_ORDERS = ("xyc", "cxy", "cyx", "yxc"), ("yxc", "cyx", "cxy", "xyc")


@dataclass(frozen=True)
class TrainingSpace:
    """A model's observation space and its last observation, both before any VecNormalize."""

    kind: str
    shape: Shape
    is_bytes: bool
    """Its values are uint8, so no wrapper has scaled them."""
    last: np.ndarray | None
    attributes: Mapping[str, Any]


def declare_labels(setup: Setup, action_space: Mapping[str, Any]) -> Setup:
    """A model that was trained on `make_sb3_vec` declares its view and actions in its action space's attributes."""
    if (label := read_space_label(action_space)) is None:
        raise create_rebuild_error("make_sb3_vec's preprocess or stack", setup)
    return setup.with_default_options(label)


def mark_action_map_as_guess(policy: NetworkPolicy, action_count: int, setup: Setup) -> None:
    """A model with fewer actions than Minigrid was trained behind a wrapper, whose mapping its space does not show."""
    if action_count < setup.action_count and not setup.options.action_map:
        first_actions = Options(action_map=tuple(range(action_count)))
        policy.conventions = [options.with_defaults(first_actions) for options in policy.conventions]
        policy.guesses = [*policy.guesses, "action_map"]


def find_candidate_options(space: TrainingSpace, setup: Setup) -> list[Options]:
    """Return the options that are consistent with `space`. A wrapper that cannot be rebuilt is rejected by name."""
    if space.kind != "Box":
        raise create_rebuild_error(f"a {space.kind} observation space (MultiInputPolicy, or a custom wrapper)", setup)
    trusts_options = setup.options.scale and setup.options.axes
    setup = setup.with_default_options(read_space_label(space.attributes) or Options())
    layouts = sorted(find_layouts(space.shape, setup), key=_rank_layout)
    if not layouts:
        raise _create_shape_error(space.shape, setup)
    candidates = list_input_candidates(layouts, scaled=not space.is_bytes)
    candidates = list(dict.fromkeys(map(setup.options.with_defaults, candidates)))
    if space.last is not None and not trusts_options:
        candidates = [options for options in candidates if _is_minigrid_image(space.last, options, setup)]
    if not candidates:
        raise create_rebuild_error(
            "a wrapper that changes the image's values in an unknown way (if it only reorders or divides them, give "
            "the options axes and scale; for FullyObsWrapper or RGBImgObsWrapper, give view=full)",
            setup,
        )
    is_standard_wrapper = candidates[0].encoding != "objects" and candidates[0].direction in (None, "none")
    return candidates[:1] if (space.is_bytes and is_standard_wrapper) or has_mission(space.shape, setup) else candidates


def create_rebuild_error(wrapper: str, setup: Setup) -> CheckpointError:
    cause = f"This Stable-Baselines3 model was trained with {wrapper}, which GridArena cannot rebuild from the model."
    if not setup.spaces.has_grid_image:
        return CheckpointError(f"{cause} {OBSERVATION_WRAPPER_ADVICE}")
    return CheckpointError(
        f"{cause} Load it, wrap {setup.env} as for its training, and save both as one file:\n\n"
        '    import gridarena\n    gridarena.export(model, "agent.onnx", env=wrapped_env)'
    )


def _rank_layout(layout: Options) -> int:
    return (_PIXEL_ORDERS if layout.encoding == "pixels" else _CELL_ORDERS).index(str(layout.axes))


def _create_shape_error(shape: Shape, setup: Setup) -> CheckpointError:
    size, image, description = prod(shape), prod(setup.image_shape), f"input {format_shape(shape)}"
    keeps_sides = len(shape) > 2 and setup.image_shape[:2] in (shape[-2:], shape[-3:-1])
    for frame in (image, image + MISSION_SIZES[0]):
        if size > frame and size % frame == 0 and (keeps_sides or len(shape) < 3):
            return create_rebuild_error(
                f"a frame stack of {size // frame}, such as VecFrameStack ({description})", setup
            )
    return create_input_mismatch_error(setup, description, size)


def _is_minigrid_image(last: np.ndarray, options: Options, setup: Setup) -> bool:
    """Whether `last`, decoded under `options`, is an image that Minigrid can produce."""
    if options.direction not in (None, "none") or options.encoding in ("objects", "onehot"):
        return True
    tile_size = isqrt(last.size // prod(setup.image_shape)) if options.encoding == "pixels" else 1
    axes, (width, height, _) = str(options.axes), setup.image_shape
    shape = permute_shape(axes, (width * tile_size, height * tile_size, 3))
    image = last.ravel()[: prod(shape)].reshape(shape).transpose([axes.index(axis) for axis in "xyc"])
    image = image * np.array(options.scale or 1, float)
    if not np.isfinite(image).all() or np.abs(image - image.round()).max() > 0.01 or image.min() < 0:
        return False
    if tile_size > 1:
        # In its own view the agent is a red triangle in the middle of the last row.
        red, green, _ = image[width * tile_size // 2, -tile_size // 2]
        return red <= 255.01 and (setup.options.view == "full" or red > green + 60)
    objects = image[..., 0].round()
    if (image.round().max(axis=(0, 1)) > _MAX_CODES).any():
        return False
    if setup.options.view == "full":
        return bool((objects == _AGENT).sum() == 1)
    adjacent_objects = objects[width // 2 - 1 : width // 2 + 2, -2:]
    return objects[width // 2, -1] != _WALL and _UNSEEN not in adjacent_objects and _AGENT not in objects
