"""Builds the preprocessing of an agent for one of Gymnasium's tasks into its network, so that torch can trace both."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.sb3.in_process import convert_for_predict
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.traced_method import CodeCopier, TracedArray
from gridarena.plugins.spaces import Box, Discrete, Space, describe_space
from gridarena.plugins.transforms.arrays import cast, iter_arrays, map_arrays
from gridarena.plugins.transforms.pipeline import MapStep, Step, Transform
from gridarena.plugins.transforms.wrappers import cast_to_space

_CONVERSIONS = (torch.Tensor.__bool__, torch.Tensor.__int__, torch.Tensor.__float__, torch.Tensor.__index__)


class TransformedNetwork(nn.Module):
    """Takes the raw observation and then `states`, and returns the new states last, as `PreprocessedNetwork` does."""

    def __init__(
        self, network: TorchPolicy, transform: Transform, action_wrapper: Any, space: Space, example: Any
    ) -> None:
        """Raises `CheckpointError` if a step of `transform` cannot be traced."""
        super().__init__()
        if not isinstance(space, Box | Discrete):
            raise CheckpointError(f"Preprocessing of a {describe_space(space)} cannot be built into an ONNX file.")
        self.network, self.roles, self._space, self._action_wrapper = (
            network.module,
            network.roles,
            space,
            action_wrapper,
        )
        convert_step = partial(_convert_step, CodeCopier(network.module))
        self._transform = replace(
            transform,
            frame_steps=tuple(map(convert_step, transform.frame_steps)),
            stack_steps=tuple(map(convert_step, transform.stack_steps)),
        )
        self._network_inputs = [torch.from_numpy(array) for array in network.signature.examples]
        dtype = np.float64 if space.dtype == "float64" else np.float32
        self.inputs = {"observation": torch.from_numpy(np.array(example, dtype).reshape(1, *space.shape or (1,)))}
        self.states = [torch.tensor(state) for state in network.signature.states]
        try:
            with _RejectConversions():
                self._frames = self._transform.apply(self._to_observations(self.inputs["observation"]))[1]
            if transform.stack_size > 1:
                # The earlier frames are one more state. Its last value is 0 only on an episode's first step.
                self.states.append(torch.zeros(self._frames[:, 1:].numel() + 1))
            self(*self.inputs.values(), *self.states)
        except Exception as error:  # The author's code may raise anything for a tensor.
            raise CheckpointError(
                f"torch cannot trace the preprocessing ({type(error).__name__}: {error!s:.200}). Write it as "
                "arithmetic on the whole array, with no `if` on its values."
            ) from error

    def forward(self, observation: torch.Tensor, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        states, history, is_first = list(arguments), None, None
        if has_history := self._transform.stack_size > 1:
            state = states.pop()
            history, is_first = state[:-1].reshape(self._frames[:, 1:].shape).to(self._frames.dtype), state[-1:] == 0
        values, history = self._transform.apply(self._to_observations(observation), history, is_first)
        pairs = zip(iter_arrays(values), self._network_inputs, strict=True)
        outputs = list(self.network(*(value.reshape(like.shape).to(like.dtype) for value, like in pairs), *states))
        if self._action_wrapper:
            actions = outputs[self.roles.head].reshape(self._action_wrapper.action_space.shape)
            outputs[self.roles.head] = _call_traced(self._action_wrapper.action, actions)[None]
        if has_history:
            outputs.append(torch.cat([history[0, 1:].flatten().float(), torch.ones(1)]))
        return tuple(outputs)

    def _to_observations(self, observation: torch.Tensor) -> torch.Tensor:
        return cast(observation.reshape(1, *self._space.shape), self._space.dtype)


class _RejectConversions(TorchFunctionMode):
    """A trace would keep the example's value as a constant, and no comparison is sure to reach the other branch."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _CONVERSIONS:
            raise TypeError("it converts a value of the observation to a Python number")
        return function(*args, **kwargs or {})


def _convert_step(copier: CodeCopier, step: Step) -> Step:
    if not isinstance(step, MapStep):
        return step
    return MapStep(tuple(partial(_call_traced, _convert_function(copier, function)) for function in step.functions))


def _call_traced(function: Callable[[Any], Any], value: Any) -> Any:
    result = function(map_arrays(lambda tensor: tensor.as_subclass(TracedArray), value))
    return map_arrays(lambda array: array.as_subclass(torch.Tensor), result)


def _convert_function(copier: CodeCopier, function: Any) -> Callable[[Any], Any]:
    """Return a function of a `TracedArray`. The libraries' own wrappers are written in a way that rejects one."""
    owner, bound_function = getattr(function, "__self__", None), getattr(function, "func", None)
    method = getattr(function, "__qualname__", "")
    if bound_function is convert_for_predict:
        shape = function.args[0].observation_space.shape
        return lambda array: array.permute(2, 0, 1) if array.ndim == 3 and array.shape != shape else array
    if bound_function is cast_to_space:
        return lambda array: array.astype(function.args[0].dtype)
    if method in ("NormalizeObservation.observation", "NormalizeObservation.observations"):
        return partial(_normalise, owner, np.inf)
    if method == "VecNormalize.normalize_obs":
        return partial(_normalise, owner, owner.clip_obs) if owner.norm_obs else lambda array: array  # type: ignore[union-attr]
    if type(owner) is gymnasium.wrappers.FlattenObservation:
        return torch.flatten  # For a Discrete space it is one-hot, and the network then rejects the size.
    return copier.copy(owner.func if method == "TransformObservation.observation" else function)  # type: ignore[union-attr]


def _normalise(wrapper: Any, limit: float, array: torch.Tensor) -> torch.Tensor:
    statistics = wrapper.obs_rms
    mean, deviation = map(torch.as_tensor, (statistics.mean, np.sqrt(statistics.var + wrapper.epsilon)))
    return ((array - mean) / deviation).clamp(-limit, limit).float()
