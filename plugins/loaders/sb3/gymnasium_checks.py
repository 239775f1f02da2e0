"""Verifies a Stable-Baselines3 model against a task other than Minigrid's, whose observations it must take unchanged.

An off-policy model stores two observations. Behind VecNormalize they are one observation, after and before it.
Otherwise they are consecutive, or the last is an initial state. Its zip has no other trace of VecNormalize, so each
task's invariants decide which case holds. Asking about every such model would delay the many that had none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.sb3.normalisation import Statistics, TrainingRecord
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, Discrete, MultiBinary, MultiDiscrete, describe_space, list_categories
from gridarena.plugins.transforms.layouts import Shape, find_layouts, format_shape
from gridarena.plugins.transforms.task_wrappers import ACTION_WRAPPER_ADVICE

OBSERVATION_WRAPPER_ADVICE = (
    "Score the loaded model with gridarena.evaluate(model, env=wrapped_env), and send it with "
    "gridarena.submit(model, env=wrapped_env)."
)

_VALUE_ADVICE = (
    f"{OBSERVATION_WRAPPER_ADVICE} If the observations were only divided by a number, give that as the option scale, "
    "or scale=1 if they were unchanged."
)
_UNBOUNDED = 1e30
"""Earlier versions of CartPole have the highest float32 in place of infinity."""
_EARLIER_LANDER_BOUNDS = [
    np.array([(-reach, -reach, -5, -5, -np.pi, -5, 0, 0), (reach, reach, 5, 5, np.pi, 5, 1, 1)]) for reach in (1.5, 90)
]
_EARLIER_BOUNDS = {
    **dict.fromkeys(("LunarLander", "LunarLanderContinuous"), _EARLIER_LANDER_BOUNDS),
    **{name: [] for name in ("BipedalWalker", "BipedalWalkerHardcore")},
}
"""The tasks whose bounds Gym and Gymnasium have changed for the same observations. In Gym all began without any."""


class SavedSpace(NamedTuple):
    """One of a model's two spaces. A Discrete or MultiDiscrete one has the shape of its one-hot form."""

    kind: str
    shape: Shape
    dtype: str = ""
    bounds: np.ndarray | None = None
    """A Box's lowest values and its highest, as two flat rows."""
    start: int = 0
    is_from_gym: bool = False
    """Saved with Gym, the predecessor of Gymnasium."""
    counts: tuple[int, ...] = ()
    """A MultiDiscrete space's `nvec`."""

    @classmethod
    def from_counts(cls, nvec: np.ndarray) -> SavedSpace:
        return cls("MultiDiscrete", (int(nvec.sum()),), counts=tuple(nvec.ravel().tolist()))


class VerifiedInput(NamedTuple):
    candidates: list[Options]
    lacks_statistics: bool | None
    """Whether its input was normalised by statistics that are missing, or None if the model does not show it."""


def verify_gymnasium_model(
    observations: SavedSpace,
    actions: SavedSpace,
    record: TrainingRecord,
    statistics: Statistics | None,
    setup: Setup,
    *,
    squashes: bool,
) -> VerifiedInput:
    """Raises `CheckpointError` where the model's spaces or last observations are not the task's."""
    if observations.kind not in ("Box", "Discrete", "MultiBinary", "MultiDiscrete"):
        raise CheckpointError(
            f"This Stable-Baselines3 model has a {observations.kind} observation space, and only Box, Discrete, "
            "MultiDiscrete and MultiBinary are read. Give it as a .py file whose act(observation) calls model.predict."
        )
    if not (layouts := find_layouts(observations.shape, setup)):
        evidence = (
            f"it takes input {format_shape(observations.shape)}, but {setup.env} gives observations of "
            f"{describe_space(setup.observation_space)}"
        )
        raise make_wrapper_error(evidence, setup, OBSERVATION_WRAPPER_ADVICE)
    check_action_space(actions, setup)
    layout, is_normalised = layouts[0], bool(statistics and statistics.normalisation)
    # VecNormalize replaces the space of an image with one of floats between its clipping bounds.
    is_normalised_image = is_normalised and layout.encoding == "pixels" and len(observations.shape) == 3
    if not is_normalised_image:
        _check_observation_space(observations, layout, setup)
    lacks_statistics = False if statistics or setup.options.scale else was_normalised(observations, record, setup)
    raw_rows = record.original if is_normalised or lacks_statistics else record.last
    _check_last_observations(observations, raw_rows, layout, setup)
    # A wrapper that divides pixels leaves floats, and the model does not say by how much.
    scales = (255.0, 1.0) if layout.encoding == "pixels" and observations.dtype != "uint8" else (1.0,)
    output = ("tanh_rescaled" if squashes else "raw") if setup.spaces.has_array_actions else None
    return VerifiedInput(
        [Options(scale=scale, output=output).with_defaults(layout) for scale in scales], lacks_statistics
    )


def check_action_space(saved: SavedSpace, setup: Setup) -> None:
    space, description = setup.action_space, f"{saved.kind} of shape {format_shape(saved.shape)}"
    if isinstance(space, Discrete):
        fits = saved.kind == "Discrete" and (saved.shape == (space.n,) or bool(setup.options.action_map))
        if fits and saved.start:
            fits, description = False, f"{description} that starts at {saved.start}"
        fits &= not space.start or bool(setup.options.action_map)
    elif isinstance(space, MultiDiscrete):
        fits = _is_same_multi_space(saved, space)
    elif (fits := saved.kind == "Box" and saved.shape == space.shape) and not _has_bounds_of(saved, space):
        fits, description = False, f"{description} between other bounds"
    if not fits:
        raise CheckpointError(
            f"This Stable-Baselines3 model's actions are a {description}, and those of {setup.env} are "
            f"{describe_space(space)}. It is a model for another task, or was trained behind a wrapper that the task "
            f"lacks. {ACTION_WRAPPER_ADVICE}"
        )


def _is_same_multi_space(saved: SavedSpace, space: MultiDiscrete) -> bool:
    """The library ignores `start`, so only a space that starts at 0 can be the model's."""
    if isinstance(space, MultiBinary):
        return (saved.kind, saved.shape) == ("MultiBinary", space.shape)
    return saved.counts == tuple(space.counts) and space.low == 0


def _has_bounds_of(saved: SavedSpace, space: Box) -> bool:
    return saved.bounds is not None and all(map(np.allclose, saved.bounds, (space.low, space.high)))


def _check_observation_space(saved: SavedSpace, layout: Options, setup: Setup) -> None:
    """Raises `CheckpointError` unless it is the task's, or the option scale explains the difference."""
    space, scale = setup.observation_space, _get_scale(setup)
    if saved.bounds is None:
        if isinstance(space, Discrete):
            fits = (saved.kind, saved.shape, saved.start, space.start) == ("Discrete", (space.n,), 0, 0)
        else:
            fits = isinstance(space, MultiDiscrete) and _is_same_multi_space(saved, space)
        if not fits:
            raise make_wrapper_error(
                f"its observations are {saved.kind}, and the task's are {describe_space(space)}", setup
            )
        return
    actual, expected = _limit_bounds(saved.bounds), _compute_task_bounds(layout, setup)
    if _is_scaled_image(saved, layout):
        if _are_close(actual, expected / 255):
            return
    elif type(space) is Box and saved.dtype != space.dtype and not setup.options.scale:
        raise make_wrapper_error(f"its observations are {saved.dtype}, and the task's are {space.dtype}", setup)
    earlier_bounds = _EARLIER_BOUNDS.get(_get_task_name(setup))
    if any(_are_close(actual, bounds) for bounds in (expected, expected / scale, *(earlier_bounds or ()))):
        return
    if np.isinf(actual).all() and (setup.options.scale or (saved.is_from_gym and earlier_bounds is not None)):
        return
    index = int((~np.isclose(actual, expected)).any(axis=0).argmax())
    description, task = (f"{bounds[0, index]:.4g} to {bounds[1, index]:.4g}" for bounds in (actual, expected))
    raise make_wrapper_error(f"its observation space has the bounds {description} at index {index}, not {task}", setup)


def _check_last_observations(saved: SavedSpace, rows: np.ndarray | None, layout: Options, setup: Setup) -> None:
    """Raises `CheckpointError` for a row that the task cannot give. `rows` are before any VecNormalize."""
    if rows is None or saved.bounds is None or _is_scaled_image(saved, layout):
        return
    low, high = _compute_task_bounds(layout, setup)
    for row in rows.reshape(len(rows), -1) * _get_scale(setup):
        is_valid = _is_valid_observation(row, setup)
        if is_valid is None:
            # A task may exceed its own bounds, so the option scale overrides this evidence.
            is_valid = bool(setup.options.scale) or bool(((low - 1e-5 <= row) & (row <= high + 1e-5)).all())
        if not is_valid:
            values = np.array2string(row, precision=3, threshold=12, max_line_width=200, separator=", ")
            raise make_wrapper_error(f"the task cannot give its last observation, {values}", setup)


def was_normalised(saved: SavedSpace, record: TrainingRecord, setup: Setup) -> bool | None:
    """Whether the model was trained behind VecNormalize, or None where it does not show."""
    last, original = record.get_first_rows()
    if not record.is_off_policy or original is None:
        return original is not None
    if saved.dtype == "uint8" and len(saved.shape) == 3:
        return False  # VecNormalize would have made the space of an image one of floats.
    if (raw := is_raw(last, original, setup)) is not None:
        return not raw
    if last is None or saved.bounds is None:
        return None
    return bool(((last.ravel() < saved.bounds[0]) | (last.ravel() > saved.bounds[1])).any()) or None


def make_wrapper_error(evidence: str, setup: Setup, advice: str = _VALUE_ADVICE) -> CheckpointError:
    return CheckpointError(
        f"This Stable-Baselines3 model was trained behind a wrapper that {setup.env} lacks, or on another task: "
        f"{evidence}. {advice}"
    )


def _get_scale(setup: Setup) -> float:
    return setup.options.scale if isinstance(setup.options.scale, int | float) else 1


def _is_scaled_image(saved: SavedSpace, layout: Options) -> bool:
    """Its divisor is an option that calibration settles."""
    return layout.encoding == "pixels" and saved.dtype != "uint8"


def _compute_task_bounds(layout: Options, setup: Setup) -> np.ndarray:
    """Return two flat rows, in the order in which the layout gives the observation to a network."""
    columns: list[Any] = []
    for part in setup.spaces.parts:
        if layout.encoding == "onehot" and (categories := list_categories(part)):
            columns.append(np.tile([[0], [1]], sum(item.n for item in categories)))
        elif isinstance(part, Box):
            bounds = np.array([np.broadcast_to(end, part.size) for end in (part.low, part.high)], float)
            if layout.axes == "cyx":
                bounds = bounds.reshape(2, *part.shape).transpose(0, 3, 1, 2).reshape(2, -1)
            columns.append(bounds)
        elif isinstance(part, Discrete):
            columns.append([[part.start], [part.start + part.n - 1]])
    return _limit_bounds(np.hstack(columns))


def _limit_bounds(bounds: np.ndarray) -> np.ndarray:
    return np.where(np.abs(bounds.astype(float)) > _UNBOUNDED, np.copysign(np.inf, bounds), bounds)


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and bool(np.allclose(first, second))


def is_raw(last: np.ndarray | None, previous: np.ndarray, setup: Setup) -> bool | None:
    """Whether `last` is an unmodified observation of the task, or None if the two observations do not show it."""
    if not previous.ndim:
        return True  # A discrete observation cannot be normalised.
    if last is None:
        return None
    if np.array_equal(last, previous):
        return True  # As behind VecNormalize(norm_obs=False).
    if previous.dtype != np.float32:
        return last.dtype == previous.dtype  # VecNormalize gives float32.
    if (is_valid := _is_valid_observation(last, setup)) is None:
        return None
    return is_valid and _TRANSITIONS.get(_get_task_name(setup), lambda *_: True)(last, previous)


def _is_valid_observation(observation: np.ndarray, setup: Setup) -> bool | None:
    """Whether the task can give this observation to an agent. None for a task whose invariants are not known."""
    check = _INVARIANTS.get(_get_task_name(setup))
    return check(observation) if check else None


def _get_task_name(setup: Setup) -> str:
    """Return the id without its version, or an empty string for a task with wrappers, whose invariants differ."""
    return "" if setup.env_kwargs.get("wrappers") else setup.env.rpartition("-v")[0]


def _is_close(left: np.ndarray, right: np.ndarray | float) -> bool:
    return bool(np.allclose(left, right, rtol=0, atol=1e-5))


def _are_flags(values: np.ndarray) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _is_cart_pole_step(last: np.ndarray, previous: np.ndarray) -> bool:
    """Each push changes the cart's velocity by about 0.195."""
    is_step = _is_close(last[::2], previous[::2] + 0.02 * previous[1::2]) and 0.18 < abs(last[1] - previous[1]) < 0.21
    return bool(np.abs(last).max() <= 0.05 or is_step)


def _is_mountain_car_step(last: np.ndarray, previous: np.ndarray) -> bool:
    return bool(last[1] == 0) or _is_close(last[0], previous[0] + last[1])


def _is_discrete_mountain_car_step(last: np.ndarray, previous: np.ndarray) -> bool:
    """Besides gravity, one of three forces changes the velocity, unless the wall or the speed limit does."""
    force = last[1] - previous[1] + 0.0025 * np.cos(3 * previous[0])
    is_limited = last[1] == 0 or abs(last[1]) > 0.0699
    return _is_mountain_car_step(last, previous) and bool(is_limited or np.abs(force - [-0.001, 0, 0.001]).min() < 1e-6)


def _has_unit_angles(last: np.ndarray) -> bool:
    """Each angle is a cosine and a sine. Its velocity comes after all of them."""
    pairs = last[: len(last) // 3 * 2].reshape(-1, 2)
    return _is_close(np.square(pairs).sum(axis=1), 1)


def _is_lander_step(last: np.ndarray, previous: np.ndarray) -> bool:
    origins = np.array([previous[:2], (0, 1.4)])
    return bool(np.abs(last[:2] - origins).max(axis=1).min() < 0.1)


def _is_walker_observation(last: np.ndarray) -> bool:
    return _are_flags(last[[8, 13]]) and bool(((last[14:] >= 0) & (last[14:] <= 1)).all())


# A vector environment resets at once, so the last observation is never a terminal one.
_INVARIANTS: dict[str, Callable[[np.ndarray], bool]] = {
    "Acrobot": _has_unit_angles,
    "BipedalWalker": _is_walker_observation,
    "BipedalWalkerHardcore": _is_walker_observation,
    "CartPole": lambda last: bool(abs(last[0]) <= 2.4001 and abs(last[2]) <= 0.2095),
    "LunarLander": lambda last: _are_flags(last[6:8]) and bool(abs(last[0]) <= 1.0001),
    "LunarLanderContinuous": lambda last: _are_flags(last[6:8]) and bool(abs(last[0]) <= 1.0001),
    "MountainCar": lambda last: bool(-1.2001 <= last[0] <= 0.6001 and abs(last[1]) <= 0.0701),
    "MountainCarContinuous": lambda last: bool(-1.2001 <= last[0] <= 0.6001 and abs(last[1]) <= 0.0701),
    "Pendulum": lambda last: _has_unit_angles(last) and bool(abs(last[2]) <= 8.0001),
}
_TRANSITIONS: dict[str, Callable[[np.ndarray, np.ndarray], bool]] = {
    "CartPole": _is_cart_pole_step,
    "LunarLander": _is_lander_step,
    "LunarLanderContinuous": _is_lander_step,
    "MountainCar": _is_discrete_mountain_car_step,
    "MountainCarContinuous": _is_mountain_car_step,
}
