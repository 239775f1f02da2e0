"""Rejects an agent that reads the environment's state, when an evaluation provides only the observation."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import compress
from types import FrameType
from typing import Any

from gridarena.plugins.errors import CheckpointError

_STATE_ATTRIBUTES = frozenset({"agent_pos", "agent_dir", "carrying", "front_pos", "grid", "step_count"})
_DYNAMIC_READERS = frozenset({"getattr", "attrgetter", "__getattribute__"})
_LIBRARIES = sys.stdlib_module_names | {"numpy", "torch", "stable_baselines3"}
"""They use `getattr` throughout, and know nothing of Minigrid's attributes."""
_REMEDIES = {
    "agent_dir": 'Use observation["direction"].',
    "carrying": "What the agent carries is in its own cell of the image, in the middle of the last row.",
    "step_count": "A .py agent can count its own steps.",
}


def check_missing_key(error: KeyError) -> None:
    """Raise `CheckpointError` if the key that an observation lacked names the environment's state."""
    if error.args and isinstance(error.args[0], str) and error.args[0] in _STATE_ATTRIBUTES:
        raise _create_error(error.args[0]) from error


def find_minigrid_envs() -> list[Any]:
    """Return the Minigrid environments in this process, except any that `gc.freeze` has hidden.

    An agent may reach any of them, through any module.
    """
    if not (module := sys.modules.get("minigrid.minigrid_env")):
        return []
    classes = [module.MiniGridEnv]
    for env_class in classes:
        classes += env_class.__subclasses__()
    class_ids, objects = set(map(id, classes)), gc.get_objects()
    return list(compress(objects, map(class_ids.__contains__, map(id, map(type, objects)))))


@contextmanager
def reject_hidden_state(find_envs: Callable[[], list[Any]] = find_minigrid_envs) -> Iterator[None]:
    """Raise `CheckpointError` if a function that the block calls reads the state of a Minigrid environment.

    In the caller's process such an agent would read an environment that is never stepped, and get a wrong score. An
    environment that the block also writes to is the agent's own model of the task, and is allowed.

    Until the block ends each instance belongs to a recording subclass, so Minigrid's classes are not modified. Finding
    the instances scans the whole heap, so it is deferred until this thread calls a function that could read the state.
    """
    reads, written_ids, instances = dict[int, str](), set[int](), dict[int, Any]()

    def get_attribute(env: Any, name: str) -> Any:
        instances[id(env)] = env  # It may be a copy that the agent has just made.
        if name in _STATE_ATTRIBUTES:
            reads.setdefault(id(env), name)
        return _get_original_class(env).__getattribute__(env, name)

    def set_attribute(env: Any, name: str, value: Any) -> None:
        written_ids.add(id(env))
        _get_original_class(env).__setattr__(env, name, value)

    @cache
    def create_subclass(base: type) -> type:
        members = {"__getattribute__": get_attribute, "__setattr__": set_attribute, "_unrecorded_class": base}
        return type(base.__name__, (base,), members)

    def start_recording(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and _may_read_state(frame):
            sys.setprofile(previous_profiler)
            for env in find_envs():
                instances[id(env)] = env
                object.__setattr__(env, "__class__", create_subclass(_get_original_class(env)))

    previous_profiler = sys.getprofile()
    try:
        sys.setprofile(start_recording)
        yield
    except KeyError as error:
        check_missing_key(error)
        raise
    finally:
        sys.setprofile(previous_profiler)
        for env in list(instances.values()):
            object.__setattr__(env, "__class__", _get_original_class(env))
    for env_id in reads.keys() - written_ids:
        raise _create_error(reads[env_id])


def _may_read_state(frame: FrameType) -> bool:
    names, package = frame.f_code.co_names, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_dynamic = package not in _LIBRARIES and not _DYNAMIC_READERS.isdisjoint(names)
    return package != "gridarena" and (is_dynamic or not _STATE_ATTRIBUTES.isdisjoint(names))


def _get_original_class(env: Any) -> Any:
    return getattr(type(env), "_unrecorded_class", type(env))


def _create_error(name: str) -> CheckpointError:
    remedy = _REMEDIES.get(name, "Where a challenge allows view=full, that image shows the grid with the agent on it.")
    return CheckpointError(
        f"The agent needs the environment's {name}, which no observation has. An agent is given the image, the "
        f"direction and the mission, and nothing else. {remedy}"
    )
