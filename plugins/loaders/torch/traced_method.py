"""Lets the ONNX exporter trace an action method through NumPy and through `.item()`.

Only the common conversions are supported. An export is always verified against the method itself.
"""

import builtins
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from gridarena.plugins.loaders.torch.action_method import ActionMethod, GreedySampling, MethodCall
from gridarena.plugins.loaders.torch.introspection import is_compiled

_TORCH_NAMES = {"absolute": "abs", "expand_dims": "unsqueeze", "power": "pow"}
_CONSTRUCTORS = (torch.from_numpy, torch.tensor, torch.FloatTensor, np.asarray, np.array)
"""The conversions that a tensor subclass cannot override."""
_IDENTITIES = (torch.Tensor.item, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


class TracedArray(torch.Tensor):
    """A tensor that stands in for a NumPy array, and stays a tensor where it would become an array or a number."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _IDENTITIES:
            return args[0]
        if function in (torch.ravel, torch.Tensor.ravel):
            function = torch.flatten  # The tracing exporter has no ravel.
        return super().__torch_function__(function, types, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        return self.__array_function__(ufunc, (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args = pytree.tree_map_only((np.ndarray, np.generic), torch.as_tensor, args)
        return getattr(torch, _TORCH_NAMES.get(function.__name__, function.__name__))(*args, **kwargs)

    def astype(self, dtype: Any) -> torch.Tensor:
        return self.to(dtype if isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name))


class TracedMethod(ActionMethod):
    """With `returns_probabilities`, it returns the distribution from which the method samples its action."""

    def __init__(self, module: nn.Module, call: MethodCall, *, returns_probabilities: bool) -> None:
        super().__init__(CodeCopier(module).copy(module), call)
        self._returns_probabilities = returns_probabilities

    def forward(self, *inputs: Any) -> Any:
        inputs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(TracedArray), inputs)
        with _ConversionRecorder() as recorder:
            result = self.invoke(self.module, inputs)
        items = list(result) if type(result) in (tuple, list) else [result]
        if self._returns_probabilities and len(recorder.probabilities) == 1:
            items[0] = recorder.probabilities[0]
        elif isinstance(items[0], int | float) and recorder.converted:
            items[0] = recorder.converted[0]
        # A state follows the action. Anything else is of no use in a graph, and may not be traceable.
        state_count = len(self.call.parameters.keys() - {"action"}) - 1  # CleanRL passes an action only to train.
        states = [item for item in items[1:][-state_count:] if item is not None] if state_count else []
        return pytree.tree_map_only(TracedArray, lambda array: array.as_subclass(torch.Tensor), (items[0], *states))


class _ConversionRecorder(GreedySampling):
    """Also records each tensor that `int` or `float` converts, since neither can return a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.converted: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.__int__, torch.Tensor.__float__):
            self.converted.append(args[0].long() if function is torch.Tensor.__int__ else args[0])
        return super().__torch_function__(function, types, args, kwargs)


class CodeCopier:
    """Copies a module and the author's code that it references, with `_CONSTRUCTORS` replaced in the copy.

    Patching torch and NumPy instead would affect every other thread of the caller's process.
    """

    def __init__(self, module: nn.Module) -> None:
        classes = [base for part in module.modules() for base in type(part).__mro__]
        self._packages = {base.__module__.partition(".")[0] for base in classes} - {"torch", *sys.stdlib_module_names}
        # Each original is stored with its copy, so that its id is not reused.
        self._copies: dict[int, Any] = {id(value): (value, _wrap_constructor(value)) for value in _CONSTRUCTORS}
        self._builtins = vars(builtins) | {"__import__": lambda *args, **kwargs: self.copy(__import__(*args, **kwargs))}

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, ModuleType) and (value in (torch, np) or self._is_authored(value.__name__)):
            proxy = self._register(value, ModuleType(value.__name__))
            proxy.__getattr__ = lambda name: self.copy(getattr(value, name))
            return proxy
        if isinstance(value, FunctionType):
            return self._copy_function(value)
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self.copy(value.__func__))
        if isinstance(value, dict) and any(isinstance(item, nn.Module) for item in value.values()):
            return {key: self.copy(item) for key, item in value.items()}
        if isinstance(value, type):
            return self._copy_class(value)
        instance_class = self.copy(type(value))
        if instance_class is type(value) and (not isinstance(value, nn.Module) or is_compiled(value)):
            return value
        instance = self._register(value, object.__new__(instance_class))
        vars(instance).update({name: self.copy(item) for name, item in vars(value).items()})
        return instance

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Of a library's decorator, such as `torch.no_grad()`, only the closure is copied."""
        namespace, is_authored = function.__globals__, self._is_authored(function.__globals__.get("__name__", ""))
        if is_authored:
            private_namespace = namespace | {"__builtins__": self._builtins}
            namespace = self._copies.setdefault(id(namespace), (namespace, private_namespace))[1]
        elif not hasattr(function, "__wrapped__"):
            return function
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copied = self._register(
            function, FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        )
        copied.__kwdefaults__, copied.__dict__ = function.__kwdefaults__, function.__dict__
        for cell, original_cell in zip(cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is unbound.
                cell.cell_contents = self.copy(original_cell.cell_contents)
        for name in function.__globals__.keys() & _iterate_names(function.__code__) if is_authored else ():
            namespace[name] = self.copy(function.__globals__[name])
        return copied

    def _copy_class(self, original: type) -> type:
        is_plain = type(original) in (type, ABCMeta) and original.__new__ is object.__new__
        if not is_plain or "__slots__" in vars(original) or not self._is_authored(original.__module__):
            return original
        bases = tuple(map(self.copy, original.__bases__))
        if id(original) not in self._copies:
            members = {name: item for name, item in vars(original).items() if name not in ("__dict__", "__weakref__")}
            copied = self._register(original, type(original)(original.__name__, bases, members))
            for name, member in members.items():
                if (copied_member := self.copy(member)) is not member:
                    setattr(copied, name, copied_member)
        return self.copy(original)

    def _register(self, original: Any, copied: Any) -> Any:
        self._copies[id(original)] = original, copied
        return copied

    def _is_authored(self, module_name: str) -> bool:
        """Whether a Python module belongs to a package that defines the network, or is not an installed library."""
        package, path = module_name.partition(".")[0], str(getattr(sys.modules.get(module_name), "__file__", ""))
        is_library = package in ("torch", "numpy", *sys.stdlib_module_names) or "-packages" in path
        return package in self._packages or not is_library


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _wrap_constructor(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Return `convert`, changed to pass a `TracedArray` through."""

    def convert_or_pass(value: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, list) and value and all(isinstance(item, TracedArray) for item in value):
            value = torch.stack(value)
        if not isinstance(value, TracedArray):
            return convert(value, *args, **kwargs)
        dtype = args[0] if args else kwargs.get("dtype", np.float32 if convert is torch.FloatTensor else None)
        return value if dtype is None else value.astype(dtype)

    return convert_or_pass
