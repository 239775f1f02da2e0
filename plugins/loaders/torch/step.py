"""Adapts an author's module to a flat function of one observation."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import distributions, nn
from torch.utils import _pytree as pytree

from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.network import Signature, select_first_copy
from gridarena.plugins.loaders.output_roles import CATEGORICAL, GAUSSIAN
from gridarena.plugins.loaders.torch.action_method import ActionMethod
from gridarena.plugins.loaders.torch.unused_members import find_unread_tensors, find_unused_members
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.layouts import Shape

_CATEGORICALS = (distributions.Categorical, distributions.OneHotCategorical)
_GAUSSIANS = (distributions.Normal, distributions.MultivariateNormal, distributions.LowRankMultivariateNormal)
_Slot = Enum("_Slot", ["OBSERVATION", "STATE"])
_OBSERVATION, _STATE = _Slot.OBSERVATION, _Slot.STATE
_SINGLE_ARGUMENT = pytree.tree_structure(((0,), {}))


class StepModule(nn.Module):
    """Maps one observation and the other tensor arguments of `wrapped_module` to a flat tuple of tensors."""

    def __init__(
        self, module: nn.Module, example: torch.Tensor, arguments: Any, keywords: Any = None, batch_size: int = 1
    ) -> None:
        """`arguments` and `keywords` are a valid call, with the observation `example` among them.

        A module with a fixed `batch_size` receives that many copies of the observation.
        """
        super().__init__()
        self.wrapped_module, self.batch_size, self.example, self.dtype = module, batch_size, example, example.dtype
        leaves, self._structure = pytree.tree_flatten((tuple(arguments), keywords or {}))
        self.states = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf is not example]
        self._slots = [
            _OBSERVATION if leaf is example else _STATE if torch.is_tensor(leaf) else leaf for leaf in leaves
        ]
        self._has_single_argument = self._structure == _SINGLE_ARGUMENT and batch_size == 1
        self.output_names: list[str] = []
        """Set by the first call."""

    def forward(self, observation: torch.Tensor, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        observation = observation if observation.dtype is self.dtype else observation.to(self.dtype)
        if self._has_single_argument:
            return self._flatten_result(self.wrapped_module(observation))
        if self.batch_size > 1:
            observation = observation.repeat_interleave(self.batch_size, dim=0)
        rest = iter(states)
        leaves = [
            observation if slot is _OBSERVATION else next(rest) if slot is _STATE else slot for slot in self._slots
        ]
        arguments, keywords = pytree.tree_unflatten(leaves, self._structure)
        outputs = self._flatten_result(self.wrapped_module(*arguments, **keywords))
        return tuple(select_first_copy(outputs, self.batch_size, [state.shape for state in states]))

    def create_signature(self, shapes: dict[Options, Shape]) -> Signature:
        dtype = np.dtype(np.float32 if self.dtype.is_floating_point else np.int64)
        return Signature(shapes, dtype, to_numpy(self.states))

    def get_script_graph(self) -> str:
        """Return TorchScript's graph as text, which includes the layers that a frozen module no longer lists."""
        module, name = self._get_entry_point()
        return str(getattr(module, name).inlined_graph) if isinstance(module, torch.jit.ScriptModule) else ""

    @torch.no_grad()
    def find_unused_members(self) -> list[str]:
        return find_unused_members(self._get_entry_point()[0], self._run_example, self.example, self.states)

    @torch.no_grad()
    def find_unread_tensors(self) -> dict[str, torch.Tensor]:
        return find_unread_tensors(self.wrapped_module, self._run_example)

    def _get_entry_point(self) -> tuple[nn.Module, str]:
        module = self.wrapped_module
        return (module.module, module.call.name) if isinstance(module, ActionMethod) else (module, "forward")

    def _run_example(self) -> object:
        return self(self.example.clone(), *map(torch.clone, self.states))

    def _flatten_result(self, result: Any) -> tuple[torch.Tensor, ...]:
        if not self.output_names:
            self.output_names = name_outputs(result)
        return flatten_outputs(result)


def flatten_outputs(result: Any) -> tuple[torch.Tensor, ...]:
    """Return the tensors in `result`. A value with no tensor form raises `CheckpointError`, and is never dropped."""
    if isinstance(result, torch.Tensor):
        return (result,)
    return tuple(_convert_output(leaf) for leaf in pytree.tree_leaves(result) if leaf is not None)


def name_outputs(result: Any) -> list[str]:
    """Return a name for each of `flatten_outputs`: the kind of a distribution, a dict's key or a tuple's field."""
    names = []
    for path, leaf in pytree.tree_leaves_with_path(result):
        if isinstance(leaf, distributions.Distribution):
            names.append(CATEGORICAL if isinstance(leaf, _CATEGORICALS) else GAUSSIAN)
        elif leaf is not None:
            names.append(str(getattr(path[-1], "key", getattr(path[-1], "name", ""))) if path else "")
    return names


def to_numpy(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    return [(tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True) for tensor in tensors]


@contextmanager
def disable_jit_optimization() -> Iterator[None]:
    """Disable warnings, and TorchScript's optimiser, which would recompile for each batch size."""
    with torch.jit.optimized_execution(False), warnings.catch_warnings(action="ignore"):
        yield


def _convert_output(leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, np.ndarray | np.number | np.bool_ | int | float):
        return torch.as_tensor(np.array(leaf))
    return leaf.logits if isinstance(leaf, _CATEGORICALS) else _compute_greedy_action(leaf)


def _compute_greedy_action(distribution: Any) -> torch.Tensor:
    """Return a Gaussian's mean, passed through the transforms that are applied to its samples."""
    if _is_unmodified_distribution(distribution, *_GAUSSIANS):
        return distribution.loc
    if _is_unmodified_distribution(distribution, distributions.Independent):
        return _compute_greedy_action(distribution.base_dist)
    if _is_unmodified_distribution(distribution, distributions.TransformedDistribution):
        action = _compute_greedy_action(distribution.base_dist)
        for transform in distribution.transforms:
            action = transform(action)
        return action
    raise CheckpointError(
        f"The model returns an object of type {type(distribution).__name__}, which has no known role. Return "
        "tensors, a Categorical or a Normal, or give the model an act(observation) that returns its action."
    )


def _is_unmodified_distribution(value: Any, *classes: Any) -> bool:
    """Whether `value` is an instance of one of `classes` that overrides neither of its sampling methods."""
    return any(
        isinstance(value, base) and (type(value).sample, type(value).rsample) == (base.sample, base.rsample)
        for base in classes
    )
