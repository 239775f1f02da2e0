"""Turns what a local user gives as an environment into a `Task`: an id, "module:Class", a factory or an object.

`create_task` imports code, so a name from a server, a challenge or a file must go to `Task` instead.
"""

import copy
import sys
from collections.abc import Mapping
from importlib import import_module, invalidate_caches
from operator import attrgetter
from pathlib import Path
from typing import Any

from gridarena.evaluator.envs.task import Task
from gridarena.plugins.errors import TaskError, suggest_name


def create_task(source: Any, kwargs: Mapping[str, Any]) -> Task:
    """An environment object is copied as it is now. Raises `TaskError`."""
    if isinstance(source, str) and ":" in source:
        source = _import_source(source)
    if isinstance(source, str):
        return Task(source, kwargs)
    factory = source if is_factory(source) else _EnvSnapshot(source)
    return Task(_format_name(factory), kwargs, factory=factory)


def is_factory(value: Any) -> bool:
    return isinstance(value, type) or (callable(value) and not hasattr(value, "step"))


class _EnvSnapshot:
    """Makes copies of an environment, so that no episode changes the user's object or depends on another."""

    def __init__(self, env: Any) -> None:
        try:
            self._env = copy.deepcopy(env)
        except Exception as error:
            raise TaskError(
                f"The {type(env.unwrapped).__name__} in env= cannot be copied for each episode: {error}. Give its "
                "class as env=, or a function that returns a new one."
            ) from error
        self._env.unwrapped.render_mode = None
        self.__module__, self.__name__ = type(env.unwrapped).__module__, type(env.unwrapped).__name__

    def __call__(self) -> Any:
        return copy.deepcopy(self._env)


def _format_name(factory: Any) -> str:
    """The colon keeps it apart from every registered id."""
    factory = getattr(factory, "func", factory)
    return f"{factory.__module__}:{getattr(factory, '__name__', type(factory).__name__)}"


def _import_source(reference: str) -> Any:
    """Return the factory of "module:name" or "path.py:name", or the id of Gymnasium's form "module:Id-v0"."""
    location, _, name = reference.rpartition(":")
    path = Path(location).expanduser().absolute()
    directory, module_name = (path.parent, path.stem) if path.suffix == ".py" else (Path.cwd(), location)
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # Last, so that no file there can hide an installed package.
    invalidate_caches()
    try:
        module = import_module(module_name)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == module_name.partition(".")[0]
        remedy = f" It is neither installed nor in {directory}." if is_missing else ""
        raise TaskError(f"{location} cannot be imported. {type(error).__name__}: {error}.{remedy}") from error
    if path.suffix == ".py" and Path(module.__file__ or "").resolve() != path.resolve():
        raise TaskError(f"{location} has the name of the module {module.__file__ or module_name}. Rename the file.")
    if "-" in name:
        return name
    try:
        factory = attrgetter(name)(module)
    except AttributeError:
        hint = suggest_name(name, dir(module))
        raise TaskError(f"{getattr(module, '__file__', location)} does not define {name!r}.{hint}") from None
    if not is_factory(factory):
        raise TaskError(f"{reference} must be a class or a function that makes an environment, got {factory!r:.80}.")
    return factory
