"""Pickles an agent with cloudpickle, so that it loads on a machine that has neither its author's files nor a GPU."""

import dis
import functools
import hashlib
import io
import marshal
import pickle
import socket
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from gridarena.plugins.errors import CheckpointError

_LOCK_FACTORIES = {type(factory()): factory for factory in (threading.Lock, threading.RLock)}
_GLOBAL_GENERATORS = ("random:random.__self__", "numpy.random:random.__self__", "torch:default_generator")
_SB3_TRAINING_ATTRIBUTES = ("env", "replay_buffer", "rollout_buffer")
_CACHED_FUNCTION_TYPE: Any = type(functools.cache(len))
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_INSTALLATION_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


class BundleError(CheckpointError):
    """The agent runs, and its bundle cannot be written or does not run."""


class Pickled(NamedTuple):
    content: bytes
    packages: set[str]
    """The top-level packages that define its modules, classes and functions."""
    deferred_imports: set[str]
    """The modules that its functions import when they run."""


def pickle_by_value(value: Any, user_modules: Mapping[str, ModuleType] | None = None) -> Pickled:
    """Pickle `value` with the code of `user_modules`, by default `get_user_modules()`, or raise `BundleError`."""
    user_modules = get_user_modules() if user_modules is None else user_modules
    torch, file = sys.modules.get("torch"), io.BytesIO()
    has_gpu = torch is not None and (torch.cuda.is_initialized() or torch.backends.mps.is_available())
    pickler = (_GpuPickler if has_gpu else _Pickler)(file, user_modules)
    try:
        with _register_modules(user_modules):
            pickler.dump(value)
    except Exception as error:  # The author's __reduce__ or __getstate__ may raise anything.
        location = "".join(f", {note}" for note in getattr(error, "__notes__", ())[:4])
        raise BundleError(
            f"The agent cannot be saved as a bundle: {error}{location}. Remove that object from the agent, or give a "
            "function that only chooses the action and does not refer to it."
        ) from error
    return Pickled(file.getvalue(), pickler.packages, pickler.deferred_imports)


def hash_state(value: Any, user_modules: Mapping[str, ModuleType] | None = None) -> bytes:
    """Return a digest that changes with `value`, or with any variable that its code uses."""
    return hashlib.sha256(pickle_by_value(value, user_modules).content).digest()


def get_user_modules() -> dict[str, ModuleType]:
    """Return the imported Python modules that belong to no installed package, nor to the standard library."""
    modules = {name: module for name, module in list(sys.modules.items()) if type(module) is ModuleType}
    packages = {name for name, module in modules.items() if "." not in name and _is_user_package(name, module)}
    return {
        name: module
        for name, module in modules.items()
        if name.partition(".")[0] in packages and module.__name__ == name
    }


def _is_user_package(name: str, module: ModuleType) -> bool:
    if name in ("__main__", "gridarena") or not (spec := vars(module).get("__spec__")):
        return False
    location = next(iter(spec.submodule_search_locations or ()), None) or str(spec.origin)
    if not location.endswith(".py") and not spec.submodule_search_locations:
        return False
    path = Path(location)
    return _INSTALLATION_DIRECTORIES.isdisjoint(path.parts) and not path.is_relative_to(sysconfig.get_path("stdlib"))


@contextmanager
def _register_modules(user_modules: Mapping[str, ModuleType]) -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for name, module in user_modules.items() if name not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, user_modules: Mapping[str, ModuleType]) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.packages, self.deferred_imports = set[str](), set[str]()
        self._user_modules = user_modules
        names = [name for name in _GLOBAL_GENERATORS if name.partition(":")[0] in sys.modules]
        self._generator_names = {id(resolve_name(name)): name for name in names}

    def reducer_override(self, value: Any) -> Any:
        self._record_imports(value)
        if isinstance(value, type | FunctionType):
            return super().reducer_override(value)
        if name := self._generator_names.get(id(value)):  # `from random import choice` must not copy the generator.
            return resolve_name, (name,)
        if isinstance(value, ModuleType) and value.__name__ in self._user_modules:
            # Unlike cloudpickle's own reduction, this allows modules that import each other.
            state = {name: item for name, item in vars(value).items() if name not in ("__builtins__", "__loader__")}
            return ModuleType, (value.__name__,), state | {"__spec__": None}
        if factory := _LOCK_FACTORIES.get(type(value)):
            return factory, ()
        if _is_process_resource(value):
            return resolve_name, ("builtins:None",)
        if type(value) is _CACHED_FUNCTION_TYPE and value.__module__ in ("__main__", *self._user_modules):
            is_bounded = value.cache_parameters()["maxsize"] is not None
            return functools.lru_cache if is_bounded else functools.cache, (value.__wrapped__,)
        return _reduce_library_object(value)

    def _record_imports(self, value: Any) -> None:
        if isinstance(value, CodeType):
            instructions = dis.get_instructions(value)
            self.deferred_imports.update(each.argval for each in instructions if each.opcode == _IMPORT_NAME)
            for constant in value.co_consts:
                self._record_imports(constant)
        elif isinstance(value, ModuleType):
            self.packages.add(value.__name__.partition(".")[0])
        elif isinstance(value, type | FunctionType | BuiltinFunctionType):
            self.packages.add(str(value.__module__).partition(".")[0])


class _GpuPickler(_Pickler):
    """Also replaces each name of a GPU, such as `self.device = "cuda"`. `reducer_override` never sees a string."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        self._record_imports(value)
        return marshal.loads, (marshal.dumps(value),)  # As bytes, names such as the one in `torch.cuda` are kept.

    def persistent_id(self, value: Any) -> str | None:
        is_device = type(value) is str and value.rstrip(":0123456789") in ("cuda", "mps")
        return "cpu" if is_device else None


def _is_process_resource(value: Any) -> bool:
    """A log file or a writer's thread is saved as None. The reference trace shows that acting does not need it."""
    if isinstance(value, io.IOBase):
        is_in_memory = isinstance(value, io.BytesIO | io.StringIO)
        return not is_in_memory and value is not sys.stdout and value is not sys.stderr
    return isinstance(value, threading.Thread | socket.socket)


def _reduce_library_object(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and not value.is_cpu:
        tensor = value.detach().cpu().requires_grad_(value.requires_grad)
        is_parameter = isinstance(value, torch.nn.Parameter)
        return (torch.nn.Parameter, (tensor, value.requires_grad)) if is_parameter else tensor.__reduce_ex__(2)
    if (spaces := sys.modules.get("gymnasium.spaces")) and isinstance(value, spaces.Space):
        _ = value.np_random  # It is created on first use, from the system's entropy.
    if (sb3 := sys.modules.get("stable_baselines3.common.base_class")) and isinstance(value, sb3.BaseAlgorithm):
        state = vars(value) | dict.fromkeys(vars(value).keys() & _SB3_TRAINING_ATTRIBUTES)
        return object.__new__, (type(value),), state
    return NotImplemented
