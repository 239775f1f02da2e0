"""Calls a module's own action method instead of `forward`, without its exploration.

Torch's samples are replaced by their mode, since every other network acts greedily by default, and since the method
can then be exported. The replacement is a `TorchFunctionMode`, which affects only the calling thread.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from math import prod
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import CheckpointError, OptionError
from gridarena.plugins.loaders.allow_lists import CLEANRL_METHOD
from gridarena.plugins.loaders.torch.introspection import (
    InputMismatchError,
    copy_module,
    list_parameters,
    translate_call_errors,
)
from gridarena.plugins.options import Options, format_options
from gridarena.plugins.randomness import get_exploration_keywords

_LARGE_NOISE = 1e3


class GreedySampling(TorchFunctionMode):
    """Replaces a categorical sample by the likeliest class, and standard Gaussian noise by the constant `noise`."""

    def __init__(self, noise: float = 0.0) -> None:
        super().__init__()
        self._noise = noise
        self.probabilities: list[torch.Tensor] = []
        """The weights of each categorical sample that was replaced."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.multinomial, torch.Tensor.multinomial) and args:
            if (args[1:2] or [kwargs.get("num_samples")])[0] == 1:
                self.probabilities.append(args[0])
                return args[0].argmax(-1, keepdim=True)
        elif function is torch.bernoulli and len(args) == 1:
            return args[0].round()
        elif function is torch.normal and len(args) == 2 and not kwargs:
            return args[0] + args[1] * self._noise
        elif function is torch.Tensor.normal_ and len(args) == 1 and not kwargs:
            return args[0].fill_(self._noise)
        elif function is torch.randn_like and len(args) == 1 and not kwargs:
            return torch.full_like(args[0], self._noise)
        return function(*args, **kwargs)


@dataclass
class MethodCall:
    """How a method is called. All copies of a module share one."""

    name: str
    keywords: dict[str, Any]
    """The arguments that switch exploration off."""
    parameters: dict[str, bool]
    """Its other parameters in order, from the observation on, and whether each is required."""
    is_greedy: bool
    continuous_size: int | None
    """The number of values in an action, where actions are continuous."""
    is_action_first: bool | None = None
    """Whether the first of several continuous outputs is a sample. It is measured on first use."""

    @classmethod
    def inspect_method(
        cls, module: nn.Module, name: str, setup: Setup, *, is_greedy: bool, switches_only: bool = False
    ) -> Self:
        """With `switches_only`, only boolean parameters are set."""
        parameters = list_parameters(method := getattr(module, name))
        keywords = get_exploration_keywords(method, is_greedy=is_greedy)
        if switches_only:
            keywords = {key: value for key, value in keywords.items() if isinstance(value, bool)}
        elif parameters.get("device"):
            keywords["device"] = get_device(module)
        others = {key: is_required for key, is_required in parameters.items() if key not in keywords}
        return cls(name, keywords, others, is_greedy, setup.action_count if setup.spaces.has_array_actions else None)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __str__(self) -> str:
        arguments = ["observation", *(f"{key}={value!r}" for key, value in self.keywords.items())]
        return f"{self.name}({', '.join(arguments)})"


class ActionMethod(nn.Module):
    """A module whose `forward` is the action method of another."""

    def __init__(self, module: nn.Module, call: MethodCall, convert_input: Callable[[Any], Any] | None = None) -> None:
        """`convert_input` converts the observation tensor to the type that the method takes."""
        super().__init__()
        self.module, self.call, self._convert_input = module, call, convert_input

    def __getattr__(self, name: str) -> Any:
        """Expose `reset` if and only if the module has it."""
        return self.module.reset if name == "reset" else super().__getattr__(name)

    def forward(self, observation: Any, *others: Any) -> Any:
        inputs = (self._convert_input(observation) if self._convert_input else observation, *others)
        with GreedySampling() if self.call.is_greedy else nullcontext():
            result = self.invoke(self.module, inputs)
        return self._name_action(result, inputs)

    def invoke(self, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
        if len(inputs) > max(len(self.call.parameters), 1):
            raise TypeError(f"{self.call.name} takes {len(self.call.parameters)} inputs, and was given {len(inputs)}")
        others = dict(zip(list(self.call.parameters)[1:], inputs[1:], strict=False))
        method = module if self.call.name == "forward" else getattr(module, self.call.name)
        return method(inputs[0], **others, **self.call.keywords)

    def _name_action(self, result: Any, inputs: tuple[Any, ...]) -> Any:
        """Name the first item of `(action, log_prob, ...)`, unless it could be a critic's value."""
        if not isinstance(result, tuple | list) or not result or hasattr(result, "_fields"):
            return result
        if self.call.continuous_size == len(result) and all(isinstance(item, Real) for item in result):
            return np.array(result)
        if self.call.continuous_size is None:
            first = result[0]
            is_action = (
                not torch.is_floating_point(first) if torch.is_tensor(first) else np.asarray(first).dtype.kind in "iu"
            )
        else:
            if self.call.is_action_first is None:
                self.call.is_action_first = self._is_first_sampled(inputs)
            is_action = self.call.is_action_first
        return {"action": result[0], **dict(enumerate(result[1:]))} if is_action else result

    def _is_first_sampled(self, inputs: tuple[Any, ...]) -> bool:
        samples = []
        for noise in (-_LARGE_NOISE, _LARGE_NOISE):
            module = copy_module(self.module)
            with GreedySampling(noise):
                first = self.invoke(module, pytree.tree_map(_copy_array, inputs))[0]
            samples.append(np.asarray(first.tolist() if hasattr(first, "tolist") else first))
        return samples[0].dtype.kind == "f" and not np.allclose(samples[0], samples[1])


def get_device(module: nn.Module) -> str:
    return next((parameter.device.type for parameter in module.parameters()), "cpu")


def _copy_array(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value.copy() if isinstance(value, np.ndarray) else value


def declare_raw_image(module: nn.Module, call: MethodCall, setup: Setup, *, is_selected: bool) -> Setup:
    """Return `setup` with `scale=1` if the method scales the image, and with `axes=xyc` if it permutes its axes.

    Raises `OptionError` where the user's options would do that a second time, unless the user selected the method.
    """
    if not setup.spaces.has_grid_image or isinstance(module, torch.jit.ScriptModule):
        return setup
    values = np.arange(1, prod(setup.image_shape) + 1, dtype=np.float32)
    network_input = _capture_network_input(module, call, values.reshape(setup.image_shape))
    if network_input is None or network_input.size != values.size:
        return setup
    sorted_input = np.sort(network_input)
    is_proportional = np.allclose(sorted_input, values * sorted_input[0], rtol=1e-3)
    implied = Options(
        axes="xyc" if is_proportional and not np.array_equal(network_input, sorted_input) else None,
        scale=None if np.array_equal(sorted_input, values) else 1.0,
    )
    if not is_selected and implied.with_defaults(setup.options) != setup.options.with_defaults(implied):
        raise OptionError(
            f"The module's {call.name} preprocesses the image itself, so it takes {format_options(implied.to_dict())}, "
            f"and these options would preprocess it twice. Leave out {' and '.join(implied.to_dict())}. If you do "
            f"preprocess the image before {call.name} too, pass model.{call.name} in place of the model."
        )
    return setup.with_default_options(implied)


@torch.no_grad()
def _capture_network_input(module: nn.Module, call: MethodCall, image: np.ndarray) -> np.ndarray | None:
    """Return the flattened tensor that the method first passes to the module or to a submodule, given `image`."""
    module, captured = copy_module(module), list[np.ndarray]()

    def capture_input(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        captured.extend(
            tensor.float().flatten().numpy(force=True).copy() for tensor in filter(torch.is_tensor, arguments)
        )

    for part in module.modules():
        if not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_pre_hook(capture_input)
    for argument in (image.copy(), torch.tensor(image), image[None].copy(), torch.tensor(image)[None]):
        captured.clear()
        with suppress(InputMismatchError), translate_call_errors():
            ActionMethod(module, call).invoke(module, (argument,))
            if captured:
                return captured[0]
    return None


def is_cleanrl_agent(module: nn.Module, method_name: str) -> bool:
    """Whether the action method is CleanRL's, which has the optional parameter `action`."""
    method = getattr(module, method_name)
    return (
        method_name == CLEANRL_METHOD and inspect.ismethod(method) and "action" in inspect.signature(method).parameters
    )


def adapt_cleanrl_agent(module: nn.Module) -> nn.Module:
    """Return a module whose `forward` returns the probabilities of the agent's categorical distribution."""
    is_recurrent = "done" in inspect.signature(module.get_action_and_value).parameters  # type: ignore[arg-type]
    return _RecurrentCleanRlAdapter(module) if is_recurrent else _CleanRlAdapter(module)


class _CategoricalRecorder(GreedySampling):
    """Also records the distribution in `Categorical.log_prob`, for an agent that does not sample in evaluation mode."""

    def __init__(self) -> None:
        super().__init__()
        self.queried_probabilities: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.broadcast_tensors and [tensor.is_floating_point() for tensor in args] == [False, True]:
            self.queried_probabilities.append(args[1].exp())
        return super().__torch_function__(function, types, args, kwargs)


class _ActionCounts(dict[torch.Size, int]):
    """By input shape, the number of actions whose `log_prob` the agent returns in one call, or 0. Copies share it."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _CleanRlAdapter(nn.Module):
    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent, self._action_counts = agent, _ActionCounts()

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return self._call_agent(observation)[0]

    def _call_agent(self, *inputs: Any) -> tuple[torch.Tensor, Any]:
        """Run the agent's method, with its own preprocessing, and return its action probabilities and its result."""
        if (shape := inputs[0].shape) not in self._action_counts and not torch.jit.is_tracing():
            self._action_counts[shape] = self._verify_query(inputs)
        # Recording doubles the time of a step, so it is used only in a trace and where `log_prob` is not returned.
        if not torch.jit.is_tracing() and (action_count := self._action_counts[shape]):
            return self._query_probabilities(inputs, action_count)
        return self._record_probabilities(inputs)

    def _record_probabilities(self, inputs: tuple[Any, ...]) -> tuple[torch.Tensor, Any]:
        with _CategoricalRecorder() as recorder:
            result = self.agent.get_action_and_value(*inputs, action=None)
        if len(scores := recorder.probabilities or recorder.queried_probabilities) != 1:
            raise CheckpointError(
                "The agent's get_action_and_value does not choose from one Categorical. Give it an act(observation) "
                "that returns its action."
            )
        return scores[0], result

    def _query_probabilities(self, inputs: tuple[Any, ...], action_count: int) -> tuple[torch.Tensor, Any]:
        """Pass every action at once, which `log_prob` broadcasts."""
        actions = torch.arange(action_count, device=inputs[0].device)[:, None]
        result = self.agent.get_action_and_value(*inputs, action=actions)
        return result[1].reshape(action_count, -1).T.exp(), result

    def _verify_query(self, inputs: tuple[Any, ...]) -> int:
        """Return the number of actions if `_query_probabilities` equals the recorded distribution, and otherwise 0."""
        expected = self._record_probabilities(pytree.tree_map(_copy_array, inputs))[0]
        with suppress(InputMismatchError), translate_call_errors():
            actual = self._query_probabilities(pytree.tree_map(_copy_array, inputs), expected.shape[-1])[0]
            return expected.shape[-1] if actual.shape == expected.shape and torch.allclose(actual, expected) else 0
        return 0


class _RecurrentCleanRlAdapter(_CleanRlAdapter):
    def forward(self, observation: torch.Tensor, state: Any) -> tuple[torch.Tensor, Any]:  # type: ignore[override]
        scores, result = self._call_agent(observation, state, observation.new_zeros(1, dtype=torch.float32))
        return scores, result[-1]
