"""Accounts for the tensors, attributes, methods and initial state of a module that is run through `forward`.

The author's own loop may use any of them, as in `model(model.normalize(observation))`.
"""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from numbers import Real
from operator import methodcaller
from types import FunctionType, ModuleType, new_class
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.allow_lists import is_allowed_entry, is_state_method_name, is_training_name, split_words
from gridarena.plugins.loaders.torch.introspection import (
    TORCH_ATTRIBUTES,
    InputMismatchError,
    copy_module,
    find_assigned_attributes,
    find_used_attributes,
    is_compiled,
    is_output_method,
    list_own_methods,
    list_parameters,
    translate_call_errors,
)
from gridarena.plugins.randomness import seed_everything

_ALLOWED_TYPES = (str, bool, type, ModuleType, FunctionType, logging.Logger, nn.Module, nn.Parameter)
"""They hold no statistics, or are accounted for as submodules and parameters."""
_ALLOWED_LIBRARY_CLASSES = re.compile(r"torch\.(optim|amp|cuda|distributions)|gym(nasium)?\.(spaces|core|vector)")
"""The modules that define optimisers, schedulers, distributions, spaces and environments."""
_ALLOWED_WORDS = re.compile(
    r"saved|probs|logprobs|dones|writer|logger|criterion|transitions|trajectory|rollout|noise|lam|lmbda|temperature"
)
_SIZE_WORDS = re.compile(r"channels?|features|width|height|kernels?|strides?|padding|depth|heads|blocks|count|counter")
_ALLOWED_METHOD_WORDS = re.compile(
    r"save|load|init|initial|initiali[sz]e|reset|set|copy|sync|make|build|create|store|remember|learn|fit|train"
    r"|evaluate|freeze|plot|print"
)
_LAYER_PARAMETER = re.compile(r"weight|bias")
_DEVIATION_PARAMETER = re.compile(r"(log_?)?(std|sigma|var|temperature)(_param(eter)?)?")
_PARTIAL_METHOD_WORDS = re.compile(r"dist|distribution|probs?|probabilities|logits|q|values|features|encode|embed")
"""A method with such a word exposes a part of `forward`. It is allowed if it prepares its input as `forward` does."""
_BATCH_SIZE = re.compile(r"batch(_size)?|bsz?|n|(n|num)_envs")
_MAX_DEPTH, _MAX_ITEMS = 4, 64


class _Attribute(NamedTuple):
    path: str
    owner: nn.Module
    name: str
    value: Any


class _TensorReadRecorder(TorchFunctionMode):
    """Records every tensor that is passed to a torch function, and the input of the first layer."""

    def __init__(self) -> None:
        super().__init__()
        self.tensor_ids: set[int] = set()
        self.first_input: torch.Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensor_ids.update(map(id, pytree.tree_leaves((args, kwargs))))
        if self.first_input is None and function in (functional.linear, functional.conv2d) and args:
            self.first_input = args[0].flatten().clone()
        return function(*args, **kwargs or {})


def find_unused_members(
    module: nn.Module, run_forward: Callable[[], object], example: torch.Tensor, states: Sequence[torch.Tensor] = ()
) -> list[str]:
    """Return the members that `run_forward` does not use and the allow-list lacks.

    `module` must be a private copy. `run_forward` passes it `example` and the initial recurrent state `states`.
    """
    tensors, attributes = _list_tensors(module), list(_find_numeric_attributes(module))
    methods = [name for name in list_own_methods(module) if _may_take_observation(module, name)]
    if not (tensors or attributes or methods):
        return []
    with (
        _record_attribute_reads({attribute.owner for attribute in attributes}) as attribute_reads,
        _TensorReadRecorder() as reads,
    ):
        run_forward()
    unused = [
        f"the {'parameter' if name in dict(module.named_parameters()) else 'buffer'} {name}"
        for name, tensor in _select_unread(module, tensors, reads).items()
        if not _is_initial_state(tensor, states)
    ]
    for path, owner, name, value in attributes:
        is_read = (id(owner), name) in attribute_reads or id(value) in reads.tensor_ids
        is_accounted_for = is_read or getattr(owner, name, None) is not value or _is_initial_state(value, states)
        if not is_accounted_for and name not in find_used_attributes(owner, ["forward", "__init__"]):
            unused.append(f"the {'array' if hasattr(value, 'shape') else 'attribute'} {path}")
    used = find_used_attributes(module, ["forward", "__init__"])
    return unused + [
        f"the method {name}"
        for name in methods
        if name not in used and not _is_part_of_forward(module, name, example, reads.first_input)
    ]


def find_unread_tensors(module: nn.Module, run_forward: Callable[[], object]) -> dict[str, torch.Tensor]:
    """Return the buffers and parameters that `run_forward` does not read and the allow-list lacks."""
    with _TensorReadRecorder() as reads:
        run_forward()
    return _select_unread(module, _list_tensors(module), reads)


@torch.no_grad()
def reset_state(module: nn.Module, method_name: str) -> nn.Module:
    """Return `module`, or a copy on which methods such as `reset_hidden()` have run.

    Raises `CheckpointError` for a recurrent state in an attribute that is not zeros and that no method resets.
    """
    if any(_find_state_methods(module)):
        parameters, module = dict(module.named_parameters()), copy_module(module)
        seed_everything(0)
        # A method that returns the state leaves it to its caller to store it.
        results = [method() for _, method in _find_state_methods(module)]
        # A method such as `init_lstm` may initialise weights instead.
        module.load_state_dict(parameters, strict=False)
        if any(result is None for result in results):
            return module
    if not hasattr(module, "reset") and (name := _find_stale_attribute(module, method_name)):
        raise CheckpointError(
            f"The module keeps its recurrent state in {name}, which is not zeros and may be left from an earlier "
            "episode. Give the module a reset() that sets the state in which an episode starts."
        )
    return module


@torch.no_grad()
def check_zero_initial_state(module: nn.Module, unused_tensors: dict[str, torch.Tensor], sizes: set[int]) -> None:
    """Raise `CheckpointError` if the module has an initial state other than the zeros that it would be passed."""
    sources = [name for name, tensor in unused_tensors.items() if tensor.numel() in sizes and tensor.any()]
    if any(_find_state_methods(module)):
        methods = _find_state_methods(copy_module(module))
        sources += [f"{name}()" for name, method in methods if _has_nonzero_tensor(method())]
    if sources:
        raise CheckpointError(
            f"The module's recurrent state would start as zeros, but it has {' and '.join(sources)}, which may be its "
            "initial state. Pass the initial state as state= to gridarena.submit, evaluate or export."
        )


def _find_numeric_attributes(module: nn.Module) -> Iterator[_Attribute]:
    """Yield the instance and class attributes that hold numbers and are not on the allow-list."""
    sizes = {size for parameter in module.parameters() for size in parameter.shape}
    for prefix, part in module.named_modules():
        classes = [base for base in reversed(type(part).__mro__[:-1]) if not base.__module__.startswith("torch.")]
        if is_compiled(part) or (prefix and not classes) or is_training_name(prefix.removeprefix("actor_critic")):
            continue
        # A layer of torch's own has constants that its forward may not read, such as `in_features`.
        constants = {name for base in type(part).__mro__ for name in vars(base).get("__constants__", ())}
        for name, value in {name: value for owner in (*classes, part) for name, value in vars(owner).items()}.items():
            is_internal = name in TORCH_ATTRIBUTES or name in constants or name.startswith("__")
            if not is_internal and _has_unlisted_numbers(name, value, sizes):
                yield _Attribute(f"{prefix}.{name}".lstrip("."), part, name, value)


def _has_unlisted_numbers(name: str, value: Any, sizes: set[int], depth: int = 0) -> bool:
    """`sizes` are the dimensions of the module's weights, which an integer may repeat under any name."""
    words = split_words(name)
    if isinstance(value, _ALLOWED_TYPES) or any(map(_ALLOWED_WORDS.fullmatch, words)) or name == "values":
        return False
    if any(_ALLOWED_LIBRARY_CLASSES.match(base.__module__) for base in type(value).__mro__):
        return False
    if isinstance(value, np.generic):
        value = value.item()
    if is_allowed_entry(name, value) or (not isinstance(value, Real) and is_training_name(name)):
        return False
    if isinstance(value, int):
        is_size = any(map(_SIZE_WORDS.fullmatch, words)) or (value in sizes and not {"max", "scale"} & set(words))
        return not is_size
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f"
    if torch.is_tensor(value):
        return value.is_floating_point()
    if isinstance(value, Real):
        return True
    if isinstance(value, list | tuple | deque):
        children: Any = ((name, item) for item in value)
    else:
        children = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()
    return depth < _MAX_DEPTH and any(
        _has_unlisted_numbers(str(key), item, sizes, depth + 1) for key, item in islice(children, _MAX_ITEMS)
    )


@contextmanager
def _record_attribute_reads(modules: set[nn.Module]) -> Iterator[set[tuple[int, str]]]:
    """Yield a set that receives the `id` and the name of each attribute read on `modules`, which are private copies.

    Each instance gets a temporary subclass, so no class that other code uses is modified.
    """
    reads, classes = set(), {module: type(module) for module in modules}

    def get_attribute(module: nn.Module, name: str) -> Any:
        reads.add((id(module), name))
        return object.__getattribute__(module, name)

    for module, base in classes.items():
        namespace = {"__getattribute__": get_attribute, "__module__": base.__module__}
        module.__class__ = new_class(base.__name__, (base,), exec_body=methodcaller("update", namespace))
    try:
        yield reads
    finally:
        for module, base in classes.items():
            module.__class__ = base


def _list_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the float buffers, and the parameters other than a layer's weights and a Gaussian's trained deviation."""
    parameters = {
        name: parameter
        for name, parameter in module.named_parameters()
        if not _LAYER_PARAMETER.search(name.rpartition(".")[2])
        and not (parameter.requires_grad and _DEVIATION_PARAMETER.fullmatch(name.rpartition(".")[2]))
    }
    return {
        name: tensor
        for name, tensor in (dict(module.named_buffers()) | parameters).items()
        if tensor.is_floating_point() and not is_training_name(name.removeprefix("actor_critic."))
    }


def _select_unread(
    module: nn.Module, tensors: dict[str, torch.Tensor], reads: _TensorReadRecorder
) -> dict[str, torch.Tensor]:
    scripts = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    graphs = "".join(str(part.inlined_graph) for part in scripts if hasattr(part, "forward"))
    return {
        name: tensor
        for name, tensor in tensors.items()
        if id(tensor) not in reads.tensor_ids and f'GetAttr[name="{name.rpartition(".")[2]}"]' not in graphs
    }


def _is_initial_state(value: Any, states: Sequence[torch.Tensor]) -> bool:
    """Whether `value` consists of tensors that are among `states`."""
    leaves = pytree.tree_leaves(value)
    return all(
        torch.is_tensor(leaf) and any(torch.equal(leaf.flatten().to(state), state.flatten()) for state in states)
        for leaf in leaves
    )


def _may_take_observation(module: nn.Module, name: str) -> bool:
    """Whether the method needs exactly one argument and is not on the allow-list, nor inherited from a library."""
    method = getattr(module, name)
    if method.__module__.partition(".")[0] != type(module).__module__.partition(".")[0]:
        return False
    if is_training_name(name) or any(map(_ALLOWED_METHOD_WORDS.fullmatch, split_words(name))):
        return False
    return sum(list_parameters(method).values()) == 1 and not is_output_method(module, name)


def _is_part_of_forward(module: nn.Module, name: str, example: torch.Tensor, first_input: torch.Tensor | None) -> bool:
    if not any(map(_PARTIAL_METHOD_WORDS.fullmatch, split_words(name))):
        return False
    for argument in (example.clone(), example.squeeze(0).numpy(force=True).copy()):
        with suppress(InputMismatchError), translate_call_errors(), _TensorReadRecorder() as reads:
            getattr(module, name)(argument)
        if reads.first_input is not None and first_input is not None:
            return torch.equal(reads.first_input, first_input)
    return True


def _find_state_methods(module: nn.Module) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield each method that is named for the start of an episode, and needs no argument but a batch size."""
    for part in module.modules():
        for name in list_own_methods(part):
            if is_state_method_name(name):
                method = getattr(part, name)
                required = [key for key, is_required in list_parameters(method).items() if is_required]
                if all(_BATCH_SIZE.fullmatch(key) for key in required):
                    yield name, partial(method, **dict.fromkeys(required, 1))


def _find_stale_attribute(module: nn.Module, method_name: str) -> str | None:
    widths = {weight.shape[-1] for name, weight in module.named_parameters() if "weight_hh" in name}
    for prefix, part in module.named_modules() if widths else ():
        if isinstance(part, torch.jit.ScriptModule | nn.RNNBase):
            continue
        read = find_used_attributes(part, callers := ["forward", method_name])
        for name in sorted(read & find_assigned_attributes(part, [*callers, *read])):
            leaves = pytree.tree_leaves(getattr(part, name, None))
            if _has_nonzero_tensor(
                [leaf for leaf in leaves if torch.is_tensor(leaf) and set(leaf.shape[-1:]) & widths]
            ):
                return f"{prefix}.{name}".lstrip(".")
    return None


def _has_nonzero_tensor(value: Any) -> bool:
    return any(torch.is_tensor(leaf) and leaf.any() for leaf in pytree.tree_leaves(value))
