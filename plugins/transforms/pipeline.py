"""`Transform`, the pipeline from observations to the inputs of a network.

Options (`encoders`), an environment's wrappers (`wrappers`) and the caller's `preprocess` each construct one. It runs
on NumPy arrays or on torch tensors on any device, and torch can trace it to ONNX. A batch is a tree of arrays with one
row for each episode, in which a text is a list of strings.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np

from gridarena.plugins.api import Batch, EpisodeMemory
from gridarena.plugins.errors import OptionError
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.arrays import get_namespace, iter_arrays, map_arrays, to_arrays, upload

type Step = Callable[[Any], Any]
"""A function from one batch to another."""

_MAX_FRAMES = 64
_VARYING_SHAPE = "preprocess gives arrays of other sizes from one observation to the next. Pad them to a fixed size."


@dataclass(frozen=True)
class MapStep:
    """Applies functions of a single observation to each row. They may pass any Python object to each other."""

    functions: tuple[Callable[[Any], Any], ...]

    def __call__(self, rows: Any) -> Any:
        if not isinstance(rows, list):
            first_array = next(iter_arrays(rows))
            xp = get_namespace(first_array)
            # The functions may modify their argument, so they get a copy of the environment's buffers.
            batch = map_arrays(copy.copy, rows) if xp is np else rows
            rows = [map_arrays(itemgetter(index), batch) for index in range(len(first_array))]
            if xp is not np:
                return map_arrays(lambda *tensors: xp.stack(tensors), *map(self.apply_single, rows))
        # Each result is copied at once, since a function may return the same buffer every time.
        return _collate_rows([to_arrays(self.apply_single(row)) for row in rows])

    def apply_single(self, value: Any) -> Any:
        for function in self.functions:
            value = function(value)
        return value


@dataclass(frozen=True)
class FrameStack:
    """Combines the last `size` frames of each episode, oldest first."""

    size: int
    axis: int | None = None
    """The axis of a frame along which they are concatenated. None stacks them on a new first axis."""
    pads_with_zeros: bool = False
    """Whether zeros fill the stack at the start of an episode. Otherwise its first frame does."""

    def push(self, frames: Any, history: Any = None, is_first: Any = None) -> Any:
        """Return the stacks, of shape (rows, size, ...), that end in `frames`. `history` holds the previous ones."""
        xp, newest = get_namespace(frames), frames[:, None]
        if self.size == 1:
            return newest
        if history is None:
            return xp.concat([self._get_padding(newest)] * (self.size - 1) + [newest], axis=1)
        earlier = history[:, 1 - self.size :]
        if xp is not np and is_first is not None:
            # Indexing by a mask would synchronise with the host, and cannot be traced.
            earlier = xp.where(is_first.reshape(-1, *[1] * frames.ndim), self._get_padding(newest), earlier)
        if xp is np and earlier.shape[2:] != frames.shape[1:]:
            raise OptionError(_VARYING_SHAPE)
        stacks = xp.concat([earlier, newest], axis=1)
        if xp is np and is_first is not None:
            stacks[is_first, :-1] = self._get_padding(newest[is_first])
        return stacks

    def join(self, stacks: Any) -> Any:
        """Return the stacks in the layout of `axis`, as a copy that a network may modify."""
        if self.axis is None:
            return stacks.copy() if isinstance(stacks, np.ndarray) else stacks.clone()
        frames = [stacks[:, index] for index in range(self.size)]
        return get_namespace(stacks).concat(frames, axis=self.axis + (self.axis >= 0))

    def _get_padding(self, frames: Any) -> Any:
        return get_namespace(frames).zeros_like(frames) if self.pads_with_zeros else frames


@dataclass(frozen=True)
class Transform:
    """Steps from observations to frames, an optional frame stack, and further steps. By default it is the identity."""

    frame_steps: tuple[Step, ...] = ()
    frame_stack: FrameStack | None = None
    stack_steps: tuple[Step, ...] = ()
    """The steps that follow `frame_stack`."""
    reads_mission: bool = False
    """Whether its first step is batched and needs Minigrid's missions as strings."""
    has_preprocess: bool = False
    """Whether one function is the caller's `preprocess`, rather than a wrapper's."""
    has_vector_wrappers: bool = False
    """Whether it was read from a vector environment, and so includes any VecNormalize that the model had."""

    @classmethod
    def from_preprocess(cls, preprocess: Callable[[Any], Any] | None, stack: int | None) -> Transform | None:
        """Validate the arguments of a public call. Return None if both are None."""
        if preprocess is not None and not callable(preprocess):
            raise OptionError(f"preprocess must be a function of one observation, not a {type(preprocess).__name__}.")
        if stack is not None and (type(stack) is not int or not 1 <= stack <= _MAX_FRAMES):
            raise OptionError(f"stack must be a number of frames from 1 to {_MAX_FRAMES}, not {stack!r}.")
        if stack and not preprocess:
            raise OptionError(
                'stack needs a function that makes a frame: preprocess=lambda obs: obs["image"] on Minigrid, or '
                "preprocess=lambda obs: obs where the observation is an array."
            )
        if not preprocess:
            return None
        return cls((MapStep((preprocess,)),), FrameStack(stack) if stack else None, has_preprocess=True)

    @property
    def stack_size(self) -> int:
        return self.frame_stack.size if self.frame_stack else 1

    @cached_property
    def takes_single_observations(self) -> bool:
        """Whether its first step is a function of one observation, which needs the environment's own types."""
        return bool(self.frame_steps) and isinstance(self.frame_steps[0], MapStep)

    def append(self, function: Callable[[Any], Any]) -> Transform:
        """Return this transform followed by `function`, which takes a single value."""
        return self.compose(Transform((MapStep((function,)),)))

    def with_frame_stack(self, frame_stack: FrameStack) -> Transform:
        return self.compose(Transform(frame_stack=frame_stack))

    def compose(self, other: Transform | None) -> Transform:
        """Return this transform followed by `other`. At most one of them may stack frames."""
        if not other:
            return self
        result = replace(self, has_preprocess=self.has_preprocess or other.has_preprocess)
        if not self.frame_stack:
            frame_steps = _concat_steps(self.frame_steps, other.frame_steps)
            return replace(
                result, frame_steps=frame_steps, frame_stack=other.frame_stack, stack_steps=other.stack_steps
            )
        if other.frame_stack:
            raise OptionError("The wrappers stack frames already, so leave out stack.")
        return replace(result, stack_steps=_concat_steps(self.stack_steps, other.frame_steps))

    def apply(self, observations: Any, history: Any = None, is_first: Any = None) -> tuple[Any, Any]:
        """Transform a batch.

        Args:
            observations: A batch, or a list of single observations.
            history: What the previous call returned for the same rows. None starts an episode in every row.
            is_first: For each row, whether its episode starts with this observation. None means that none does.

        Returns:
            The batch of inputs, and the history for the next call, which is None without a frame stack.
        """
        values = observations
        if isinstance(values, list) and not self.takes_single_observations:
            values = _collate_rows(values)
        for step in self.frame_steps:
            values = step(values)
        if not self.frame_stack:
            return values, None
        history = self._push_frames(values, history, is_first)
        values = map_arrays(self.frame_stack.join, history)
        for step in self.stack_steps:
            values = step(values)
        return values, history

    def start_episode(self) -> Callable[[Any], Any]:
        """Return a function that transforms the observations of one episode, in order, and keeps their own types."""
        if not self.frame_stack:
            return self.compute_frame
        history = None

        def transform_observation(observation: Any) -> Any:
            nonlocal history
            frames = map_arrays(itemgetter(np.newaxis), to_arrays(self.compute_frame(observation)))
            history = self._push_frames(frames, history, None)
            return self.compute_input(history)

        return transform_observation

    def compute_frame(self, observation: Any) -> Any:
        """Apply the steps before the frame stack to a single observation."""
        return _apply_single(self.frame_steps, observation)

    def compute_input(self, history: Any) -> Any:
        """Apply the steps from the frame stack onward to a `history` with one row, and return a single input."""
        assert self.frame_stack
        join = self.frame_stack.join
        return _apply_single(self.stack_steps, map_arrays(lambda stacks: join(stacks)[0], history))

    def _push_frames(self, frames: Any, history: Any, is_first: Any) -> Any:
        assert self.frame_stack
        push = self.frame_stack.push
        if history is None:
            return map_arrays(push, frames)
        return map_arrays(lambda newest, stacks: push(newest, stacks, is_first), frames, history)


class TransformRunner:
    """Applies a transform to a policy's batches, and carries each episode's frames from one batch to the next."""

    def __init__(self, transform: Transform, device: str | None = None) -> None:
        """With a `device` the inputs are torch tensors on it. Otherwise they are NumPy arrays."""
        self._transform, self._device = transform, device
        has_functions = any(isinstance(step, MapStep) for step in transform.frame_steps + transform.stack_steps)
        # Raw observations are smaller than inputs, so they cross to a GPU unless Python code must read them.
        self._runs_on_device = device not in (None, "cpu") and not has_functions
        self._memory = EpisodeMemory()
        self._history: Any = None

    def __call__(self, batch: Batch) -> Any:
        transform, history, is_first = self._transform, None, None
        if transform.takes_single_observations:
            observations: Any = [batch.take(slice(row, row + 1)).get_first_observation() for row in range(len(batch))]
        else:
            observations = self._upload(batch.observation) if self._runs_on_device else batch.observation
            if transform.reads_mission:
                observations["mission"] = batch.mission
        if transform.stack_size > 1:
            rows, is_first = self._memory.previous_rows(batch), batch.first
            if self._runs_on_device:
                rows, is_first = self._upload((rows, is_first))
            history = None if self._history is None else map_arrays(itemgetter(rows), self._history)
        inputs, self._history = transform.apply(observations, history, is_first)
        return inputs if self._device is None or self._runs_on_device else self._upload(inputs)

    def _upload(self, tree: Any) -> Any:
        return map_arrays(partial(upload, device=self._device), tree)


@dataclass(frozen=True)
class AgentConfig:
    """How an agent is run, from the arguments of a public call and the wrappers of its environment."""

    options: Options
    transform: Transform | None = None
    """None where the agent receives the observation as `options` describe it."""
    initial_state: Any = None
    """A recurrent module's initial state, if it is not zeros."""
    action_wrapper: Any = None
    """A detached RescaleAction, whose `action_space` the agent acts in, and whose `action` gives the task's action."""

    def validate_for_file(self) -> None:
        if self.transform or self.action_wrapper or self.initial_state is not None:
            raise OptionError(
                "preprocess, stack, state and wrappers are for a model in memory. Load the file into its model and "
                "give that, or describe the file's input with options."
            )


def _concat_steps(first: tuple[Step, ...], second: tuple[Step, ...]) -> tuple[Step, ...]:
    """Adjacent functions are fused, so that what passes between them is not converted to arrays."""
    if first and second and isinstance(first[-1], MapStep) and isinstance(second[0], MapStep):
        return (*first[:-1], MapStep(first[-1].functions + second[0].functions), *second[1:])
    return first + second


def _apply_single(steps: Sequence[Step], value: Any) -> Any:
    for step in steps:
        if isinstance(step, MapStep):
            value = step.apply_single(value)
        else:
            value = map_arrays(itemgetter(0), step(_collate_rows([value])))
    return value


def _collate_rows(rows: list[Any]) -> Any:
    """Combine single values into a batch."""
    try:
        return map_arrays(lambda *leaves: list(leaves) if isinstance(leaves[0], str) else np.array(leaves), *rows)
    except ValueError:
        raise OptionError(_VARYING_SHAPE) from None
