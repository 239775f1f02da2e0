"""Copies an author's module, calls into it, and finds its action method and the attributes that its code uses."""

import copy
import dis
import inspect
import pickle
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.allow_lists import ACTION_METHODS, CLEANRL_METHOD, is_action_method_name

TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_COPY_ERRORS = (
    TypeError,
    ValueError,
    RuntimeError,
    LookupError,
    AttributeError,
    OSError,
    copy.Error,
    pickle.PickleError,
)
_OUTPUT_PARAMETER = re.compile(
    r"(action_|policy_|log_)?(logits|probs|scores|dist|distribution|mean|mu|outputs?)|q|q_?val(ue)?s|features|latent"
)


class InputMismatchError(Exception):
    """The author's code rejects these inputs. The message is the exception that it raised."""


@contextmanager
def translate_call_errors() -> Iterator[None]:
    """Raise `InputMismatchError` for an exception in a trial call of the author's code, which may raise any type."""
    try:
        yield
    except CheckpointError, MemoryError:
        raise
    except Exception as error:
        raise InputMismatchError(f"{type(error).__name__}: {get_last_line(error)}") from error


def get_last_line(error: BaseException) -> str:
    """TorchScript puts a whole traceback before the cause."""
    return str(error).strip().rpartition("\n")[2][:300]


def unwrap_module(module: nn.Module) -> nn.Module:
    # torch.compile would recompile for every trial shape, and DataParallel moves its input to a GPU.
    while isinstance(module, nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    return module


def copy_for_evaluation(module: nn.Module, device: str | None) -> nn.Module:
    """Return a copy in evaluation mode, on `device` or else on the original's device."""
    copied = copy_module(unwrap_module(module)).to(device)
    # The mode of a torch.export program is fixed.
    with suppress(NotImplementedError):
        copied.eval()
    return copied


@torch.no_grad()
def copy_module[M: nn.Module](module: M) -> M:
    """Return a deep copy. An attribute that cannot be copied, such as a lock or an open file, is shared."""
    values = list_attribute_values(module)
    memo = {id(value): value.detach().clone() for value in values if torch.is_tensor(value) and not value.is_leaf}
    with warnings.catch_warnings(action="ignore"):
        with suppress(*_COPY_ERRORS):
            return copy.deepcopy(module, dict(memo))
        for value in values:
            try:
                if not callable(value):
                    copy.deepcopy(value, dict(memo))
            except _COPY_ERRORS:
                memo[id(value)] = value
        return copy.deepcopy(module, memo)


def list_attribute_values(module: nn.Module) -> list[Any]:
    """Return the buffers, and the leaves of each submodule's own Python attributes."""
    parts = [part for part in module.modules() if not is_compiled(part)]
    values = [value for part in parts for name, value in vars(part).items() if name not in TORCH_ATTRIBUTES]
    return [*pytree.tree_leaves(values), *module.buffers()]


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)


def has_forward(module: nn.Module) -> bool:
    # A TorchScript module's forward cannot be read from its class.
    return getattr(getattr(module, "forward", None), "__func__", None) is not nn.Module.forward


def find_action_method(module: nn.Module) -> str | None:
    """Return the name of the method that chooses the module's actions, or None where only `forward` does.

    A method that `forward` or another action method calls is a part of its caller.
    """
    if isinstance(module, torch.jit.ScriptModule):
        names = [name for name in ACTION_METHODS if isinstance(getattr(module, name, None), torch.ScriptMethod)]
    else:
        names = list_action_methods(module)
    called = find_used_attributes(module, ["forward", *names]) if names else set()
    names = [name for name in names if name not in called and not is_output_method(module, name)]
    if len(names) > 1:
        names = ["act"] if "act" in names else [name for name in names if name != CLEANRL_METHOD]
    if len(names) > 1:
        raise CheckpointError(
            f"The module has several action methods: {', '.join(names)}. Pass the one to run, such as "
            f"model.{names[0]}, in place of the model to gridarena.submit, evaluate or export."
        )
    return names[0] if names else None


def list_action_methods(module: nn.Module) -> list[str]:
    return [name for name in list_own_methods(module) if is_action_method_name(name)]


def list_parameters(method: Any) -> dict[str, bool]:
    """Return the named parameters of a bound Python or TorchScript method in order, and whether each is required."""
    if schema := getattr(method, "schema", None):
        return {argument.name: not argument.has_default_value() for argument in schema.arguments[1:]}
    if inspect.ismethod(method) and not inspect.signature(method.__func__).parameters:
        return {}  # A function without `self` has no bound signature.
    return {
        parameter.name: parameter.default is parameter.empty
        for parameter in inspect.signature(method).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def list_own_methods(module: nn.Module) -> list[str]:
    """Return the public methods that the author added to torch's."""
    if is_compiled(module):
        return []
    owners = [module, *(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))]
    members = {name: member for owner in reversed(owners) for name, member in vars(owner).items()}
    return [
        name
        for name, member in members.items()
        if (inspect.isfunction(member) or inspect.ismethod(member))
        and not (name.startswith("_") or hasattr(nn.Module, name) or str(member.__module__).startswith("torch."))
    ]


def is_output_method(module: nn.Module, name: str) -> bool:
    """Whether the method comes after `forward`, as `sample_action(logits)` does."""
    return bool(_OUTPUT_PARAMETER.fullmatch(next(iter(list_parameters(getattr(module, name))), "")))


def find_used_attributes(module: nn.Module, callers: Iterable[str]) -> set[str]:
    """Return the attributes of `self` that the methods `callers` use, directly or through other methods."""
    used: set[str] = set()
    pending = list(callers)
    for caller in pending:
        names = _find_attributes_of_method(module, caller) - {caller}
        pending += names - used
        used |= names
    return used


def find_assigned_attributes(module: nn.Module, methods: Iterable[str]) -> set[str]:
    """Return the attributes of `self` that the Python methods `methods` assign to."""
    return set().union(*(_find_attributes_of_method(module, name, "STORE_ATTR") for name in methods))


def _find_attributes_of_method(module: nn.Module, name: str, operation: str = "LOAD_ATTR") -> set[str]:
    if isinstance(module, torch.jit.ScriptModule):
        graph = getattr(getattr(module, name, None), "graph", "")
        return set(re.findall(r'CallMethod\[name="(\w+)"\]\(%self\b', str(graph)))
    attributes: set[str] = set()
    for owner in (module, *type(module).__mro__):
        method = vars(owner).get(name)
        if inspect.isroutine(method) and (code := getattr(inspect.unwrap(method), "__code__", None)):
            attributes |= _find_self_attributes(code, operation)
            if "super" not in code.co_names:
                break
    return attributes


def _find_self_attributes(code: CodeType, operation: str) -> set[str]:
    names = set()
    for previous, instruction in pairwise(dis.get_instructions(code)):
        # One instruction may load two variables.
        loaded = previous.argval[-1:] if isinstance(previous.argval, tuple) else (previous.argval,)
        if instruction.opname == operation and loaded == ("self",):
            names.add(instruction.argval)
    return names.union(
        *(_find_self_attributes(value, operation) for value in code.co_consts if isinstance(value, CodeType))
    )
