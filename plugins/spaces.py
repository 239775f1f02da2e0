"""Observation and action spaces, as immutable and serializable descriptions of Gymnasium's.

`import gymnasium.spaces` runs all of `gymnasium/__init__.py`: 50 ms of CPU time after NumPy, or 7% of a whole
`gridarena evaluate` command, which needs no Gymnasium once its suite is cached.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np


@dataclass(frozen=True)
class Box:
    """An array of numbers. Each bound is a scalar, or a flat tuple with one entry for each element."""

    shape: tuple[int, ...]
    dtype: str
    low: float | tuple[float, ...]
    high: float | tuple[float, ...]

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    def get_first_value(self, rows: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        return rows[0].copy()

    def get_finite_bounds(self) -> np.ndarray:
        """Return the lower and upper bounds as two flat rows, with -1 and 1 replacing infinite ones."""
        return np.nan_to_num([np.broadcast_to(end, self.size) for end in (self.low, self.high)], neginf=-1, posinf=1)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` flat rows, uniform between the finite bounds."""
        low, high = self.get_finite_bounds()
        if self.is_integer:
            return rng.integers(low.astype(np.int64), high.astype(np.int64), (count, self.size), endpoint=True)
        return rng.uniform(low, high, size=(count, self.size))


class MultiDiscrete(Box):
    """An array of categorical values. Both bounds are inclusive."""

    @property
    def counts(self) -> list[int]:
        """The number of values of each element: Gymnasium's `nvec`, flattened."""
        low, high = self.get_finite_bounds()
        return (high - low + 1).astype(np.int64).tolist()


class MultiBinary(MultiDiscrete):
    """An array of zeros and ones."""


@dataclass(frozen=True)
class Discrete:
    """One of the `n` integers from `start`."""

    n: int
    start: int = 0
    dtype: str = "int64"
    shape: ClassVar[tuple[int, ...]] = ()

    def get_first_value(self, rows: np.ndarray, texts: Sequence[str]) -> int:
        return rows.item(0)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.start + rng.integers(self.n, size=count)


@dataclass(frozen=True)
class Text:
    """A string, which a batch stores as its index in `batch.texts`."""

    dtype: ClassVar[str] = "int32"
    shape: ClassVar[tuple[int, ...]] = ()

    def get_first_value(self, rows: np.ndarray, texts: Sequence[str]) -> str:
        return texts[rows.item(0)]


Part = Box | Discrete | Text  # Not a type statement, because isinstance takes it.
type Space = Part | tuple[Space, ...] | dict[str, Space]
"""A plain tuple or dict represents Gymnasium's `Tuple` or `Dict`."""

_PART_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (Box, Discrete, MultiBinary, MultiDiscrete, Text)}


@dataclass(frozen=True)
class Spaces:
    observation: Space
    action: Discrete | Box
    full_observation: Space | None = None
    """The observation under `view=full`, where the task has one."""
    extra_action_count: int = 0
    """The number of actions that `step` accepts beyond those of the action space."""

    def select_view(self, view: str | None) -> Spaces:
        return replace(self, observation=self.full_observation) if view == "full" and self.full_observation else self

    @cached_property
    def parts(self) -> list[Part]:
        """The leaves of the observation space, in the order of a batch's arrays."""
        return list(iter_parts(self.observation, self.observation))

    @property
    def action_count(self) -> int:
        """The number of discrete actions, or the size of an action that is an array."""
        return self.action.n if isinstance(self.action, Discrete) else self.action.size

    @property
    def max_actions(self) -> int:
        return self.action_count + self.extra_action_count

    @cached_property
    def has_array_actions(self) -> bool:
        """Whether an action is an array: of a Box, MultiDiscrete or MultiBinary space."""
        return isinstance(self.action, Box)

    @cached_property
    def action_start(self) -> int:
        """The first Discrete action. A `BatchedEnv` takes, and a recording holds, an action's offset from it."""
        return self.action.start if isinstance(self.action, Discrete) else 0

    def to_env_action(self, recorded: np.ndarray) -> Any:
        """Convert one recorded action to the argument of the reference environment's `step`."""
        return recorded.copy() if self.has_array_actions else self.action_start + recorded.item()

    @property
    def recorded_dtype(self) -> np.dtype:
        """The dtype in which an episode's actions are stored."""
        return np.dtype(self.action.dtype) if self.has_array_actions else np.min_scalar_type(self.max_actions - 1)

    @cached_property
    def has_grid_image(self) -> bool:
        """Whether the observation is Minigrid's, with its image, direction and mission."""
        return isinstance(self.observation, dict) and self.observation.get("mission") == Text()

    def unflatten(self, values: Sequence[Any]) -> Any:
        """Nest one value for each part in the structure of the observation space."""
        return _unflatten(self.observation, iter(values))

    def get_first_observation(self, arrays: Sequence[np.ndarray], texts: Sequence[str]) -> Any:
        """Return the first row of a batch's arrays. Flat dicts have a fast path, since this runs on every step."""
        if not self._flat_dict:
            return self.unflatten([part.get_first_value(arrays[index], texts) for index, part in enumerate(self.parts)])
        observation = {}
        for name, index, first_value in self._flat_dict:
            observation[name] = first_value(arrays[index], texts)
        return observation

    def to_json(self) -> list[Any]:
        return [*map(_to_json, (self.observation, self.action, self.full_observation)), self.extra_action_count]

    @classmethod
    def from_json(cls, stored: list[Any]) -> Spaces:
        observation, action, full_observation = map(_from_json, stored[:3])
        return cls(observation, action, full_observation, stored[3])

    @cached_property
    def _flat_dict(self) -> list[tuple[str, int, Callable[..., Any]]]:
        named = self.observation.items() if isinstance(self.observation, dict) else []
        flat = [
            (name, index, part.get_first_value) for index, (name, part) in enumerate(named) if isinstance(part, Part)
        ]
        return flat if len(flat) == len(self.parts) else []


def make_minigrid_spaces(action_count: int, view_shape: Sequence[int], grid_shape: Sequence[int]) -> Spaces:
    """Minigrid's `step` accepts all seven actions, also in tasks whose action space lists fewer."""
    partial, full = (
        {"image": Box((*size, 3), "uint8", 0, 255), "direction": Discrete(4, dtype="uint8"), "mission": Text()}
        for size in (view_shape, grid_shape)
    )
    return Spaces(partial, Discrete(action_count), full, max(7 - action_count, 0))  # type: ignore[arg-type]


def iter_parts(value: Any, space: Space) -> Iterator[Any]:
    """Yield the leaves of `value`, which has the structure of `space`."""
    if isinstance(space, dict):
        for name, subspace in space.items():
            yield from iter_parts(value[name], subspace)
    elif isinstance(space, tuple):
        for index, subspace in enumerate(space):
            yield from iter_parts(value[index], subspace)
    else:
        yield value


def list_discrete_components(parts: Sequence[Part]) -> list[Discrete] | None:
    """Return the space of each scalar in `parts`, in order. None if a part is a plain Box or a Text."""
    components: list[Discrete] = []
    for part in parts:
        if isinstance(part, MultiDiscrete):
            components += map(Discrete, part.counts, part.get_finite_bounds()[0].astype(np.int64).tolist())
        elif isinstance(part, Discrete):
            components.append(part)
        else:
            return None
    return components


def list_categories(part: Part) -> list[Discrete]:
    """Return the components that `gymnasium.spaces.flatten` encodes one-hot. A MultiBinary space has none."""
    return [] if isinstance(part, MultiBinary) else list_discrete_components([part]) or []


def to_gymnasium(space: Space) -> Any:
    from gymnasium import spaces

    if isinstance(space, dict):
        return spaces.Dict([(name, to_gymnasium(subspace)) for name, subspace in space.items()])
    if isinstance(space, tuple):
        return spaces.Tuple(map(to_gymnasium, space))
    if not isinstance(space, Box):
        return spaces.Discrete(space.n, start=space.start) if isinstance(space, Discrete) else spaces.Text(1000)
    if isinstance(space, MultiBinary):
        return spaces.MultiBinary(space.size if len(space.shape) == 1 else space.shape)
    low, high = (np.resize(np.array(bound, space.dtype), space.shape) for bound in (space.low, space.high))
    if isinstance(space, MultiDiscrete):
        return spaces.MultiDiscrete(np.reshape(space.counts, space.shape), np.dtype(space.dtype).type, start=low)
    return spaces.Box(low, high, space.shape, np.dtype(space.dtype).type)


def count_row_bytes(part: Part) -> int:
    return prod(part.shape) * np.dtype(part.dtype).itemsize


def describe_space(space: Space) -> str:
    """Format the space for an error message."""
    if isinstance(space, dict):
        return f"Dict({', '.join(f'{name}: {describe_space(subspace)}' for name, subspace in space.items())})"
    if isinstance(space, tuple):
        return f"Tuple({', '.join(map(describe_space, space))})"
    if isinstance(space, MultiBinary):
        return f"MultiBinary({list(space.shape)})"
    if isinstance(space, MultiDiscrete):
        return f"MultiDiscrete({space.counts})"
    if isinstance(space, Box):
        return f"Box({list(space.shape)}, {space.dtype})"
    if isinstance(space, Discrete):
        return f"Discrete({space.n}, start={space.start})" if space.start else f"Discrete({space.n})"
    return "Text"


def _unflatten(space: Space, values: Iterator[Any]) -> Any:
    if isinstance(space, dict):
        return {name: _unflatten(subspace, values) for name, subspace in space.items()}
    return tuple(_unflatten(subspace, values) for subspace in space) if isinstance(space, tuple) else next(values)


def _to_json(space: Space | None) -> Any:
    if isinstance(space, dict):
        return ["Dict", {name: _to_json(subspace) for name, subspace in space.items()}]
    if isinstance(space, tuple):
        return ["Tuple", list(map(_to_json, space))]
    return space and [type(space).__name__, list(vars(space).values())]


def _from_json(stored: Any) -> Any:
    if stored is None:
        return None
    kind, content = stored
    if kind == "Dict":
        return {name: _from_json(subspace) for name, subspace in content.items()}
    if kind == "Tuple":
        return tuple(map(_from_json, content))
    return _PART_TYPES[kind](*(tuple(value) if isinstance(value, list) else value for value in content))
