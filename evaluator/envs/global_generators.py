"""Supports a task that draws from the `random` or `np.random` module, or from a module-level generator.

Such a task gets its own copy of the two global generators, which `reset(seed=s)` seeds with s, so neither an agent in
the same process nor the caller can disturb it. A module-level generator is shared by all instances of the task, so
its episodes must run one after another.
"""

import dis
import gc
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from functools import cache, partial
from threading import RLock
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import Space

_NUMPY_SEED_COUNT = 2**32
_PROBE_EPISODE_COUNT, _PROBE_STEPS = 2, 100
_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator)
_LIBRARIES = {*sys.stdlib_module_names, "gymnasium", "minigrid", "numpy", "pandas", "scipy", "torch"} - {"__main__"}
_lock = RLock()

type _States = tuple[Any, Any]


class GlobalGenerators:
    """Private states of `random` and `np.random`. They are in effect inside each `with` block."""

    def __init__(self, seed: int | None = 0) -> None:
        self._states = _get_default_states() if seed == 0 else _create_states(seed)
        self._depth = 0  # An environment's reset may call its step.

    def __enter__(self) -> None:
        _lock.acquire()
        if not self._depth:
            self._swap_states()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._swap_states()
        _lock.release()

    def are_unused(self) -> bool:
        """Whether the states are still those of seed 0."""
        return self._states == _get_default_states()

    def _swap_states(self) -> None:
        (python_state, numpy_state), self._states = self._states, (random.getstate(), _get_numpy_state(np.random))
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _create_states(seed: int | None) -> _States:
    numpy_seed = None if seed is None else seed % _NUMPY_SEED_COUNT
    return random.Random(seed).getstate(), _get_numpy_state(np.random.RandomState(numpy_seed))


@cache
def _get_default_states() -> _States:
    return _create_states(0)


def _get_numpy_state(generator: Any) -> tuple[Any, ...]:
    """The key is a list, which `set_state` reads several times faster than an array."""
    name, key, *rest = generator.get_state()
    return name, key.tolist(), *rest


def isolate_generators(env: Any) -> None:
    """Make `env.reset` and `env.step` use private generators. A wrapper would hide whose `step` the task has."""
    reset_env, step_env, generators = env.reset, env.step, None

    def reset(*, seed: int | None = None, **arguments: Any) -> Any:
        nonlocal generators
        if seed is not None or generators is None:
            generators = GlobalGenerators(seed)
        try:
            with generators:
                return reset_env(seed=seed, **arguments)
        except ValueError:
            # np.random.seed(seed) rejects the 64-bit seeds of private suites and of calibration.
            if seed is None or seed < _NUMPY_SEED_COUNT:
                raise
        return reset(seed=seed % _NUMPY_SEED_COUNT, **arguments)

    def step(action: Any) -> Any:
        with generators or GlobalGenerators(None):
            return step_env(action)

    env.reset, env.step = reset, step


def uses_global_generators(env: Any) -> bool:
    """Run two random episodes of `env`. This finds the draws of a library that it calls."""
    with (generators := GlobalGenerators()), redirect_stdout(None), suppress(Exception):  # A later step reports it.
        env.action_space.seed(0)
        for seed in range(_PROBE_EPISODE_COUNT):
            env.reset(seed=seed)
            for _ in range(_PROBE_STEPS):
                if any(env.step(env.action_space.sample())[2:4]):
                    break
    return not generators.are_unused()


def refers_to_shared_generators(roots: Iterable[Any]) -> bool:
    """Whether a generator is reachable from `roots`, or reachable code assigns a global.

    `roots` are the classes of an environment and the values that its instances share. This finds a draw that random
    episodes would not reach. A false positive only makes the task slower.
    """
    queue, visited = list(roots), set()
    has_space = calls_sample = False
    for value in queue:
        if id(value) in visited:
            continue
        visited.add(id(value))
        owner = getattr(value, "__self__", value) if callable(value) else value
        if value is random or value is np.random or isinstance(owner, _GENERATOR_TYPES) or value is np.random.seed:
            return True
        has_space |= isinstance(owner, Space)
        queue += _list_members(value)
        if isinstance(value, FunctionType) and not _is_library_code(value):
            instructions = list(_iter_instructions(value.__code__))
            if any(instruction.opname == "STORE_GLOBAL" for instruction in instructions):
                return True
            calls_sample |= any((each.opname, each.argval) == ("LOAD_ATTR", "sample") for each in instructions)
            queue += _iter_global_references(instructions, value.__globals__)
    # A space has a generator of its own, but most tasks that share one never draw from it.
    return has_space and calls_sample


def _is_library_code(value: type | FunctionType) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARIES


def _list_members(value: Any) -> list[Any]:
    """Return the objects that `value` holds. The classes, functions and instances of libraries count as empty."""
    match value:
        case dict() | list() | tuple():
            items = value.values() if isinstance(value, dict) else value
            return [item for item in items if not isinstance(item, int | float | str)]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case MethodType():
            return [value.__self__, value.__func__]
        case partial():
            return [value.func, value.args, value.keywords]
        case type() | FunctionType() if _is_library_code(value):
            return []
        case type():
            return [*value.__bases__, *vars(value).values()]
        case FunctionType():
            # An empty cell has no referent, whereas its cell_contents raises ValueError.
            return [value.__defaults__, value.__kwdefaults__, *gc.get_referents(*value.__closure__ or ())]
    is_inspected = isinstance(value, SimpleNamespace) or not _is_library_code(type(value))
    return gc.get_referents(value) if is_inspected else []


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _iter_global_references(instructions: list[dis.Instruction], variables: dict[str, Any]) -> Iterator[Any]:
    """Yield the value of each global or imported name, after the attributes of modules: `np.random.rand`."""
    value = None
    for instruction in instructions:
        if instruction.opname in ("LOAD_ATTR", "IMPORT_FROM") and isinstance(value, ModuleType):
            value = vars(value).get(instruction.argval)
            continue
        if value is not None:
            yield value
        namespace = {"LOAD_GLOBAL": variables, "IMPORT_NAME": sys.modules}.get(instruction.opname)
        value = namespace.get(instruction.argval) if namespace else None
