"""Validates what a user gives as a task: the types of its arguments, and an `env=` object.

Constructors rarely check types: any non-empty string is true, so `is_slippery="false"` would select the slippery task.
"""

import copy
import json
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter, Signature, isclass, signature
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.utils.env_checker import data_equivalence

from gridarena.evaluator.envs.factory import get_registered_spec, make_env, parse_wrappers, reset_env, try_reset
from gridarena.evaluator.envs.global_generators import GlobalGenerators
from gridarena.evaluator.envs.task import RESERVED_ARGUMENTS, SUCCESS_THRESHOLD, Task
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import get_registry
from gridarena.plugins.transforms.env_layers import list_members

_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number, such as 9.81",
    str: "a string",
    list: "a list",
    dict: "a table",
}
_TIME_LIMIT = Parameter("max_episode_steps", Parameter.KEYWORD_ONLY, default=None, annotation=int)
_EPISODE_COUNT, _MAX_STEPS = 3, 100
_PROBE_EPISODE_COUNT, _PROBE_STEPS = 12, 3
_IGNORED_ATTRIBUTES = {
    *("spec", "metadata", "render_mode", "observation_space", "action_space"),
    *("screen_width", "screen_height", "screen_dim", "screen_size", "window_size", "cell_size", "tile_size"),
    *("render_size", "highlight", "isopen", "render_index", "camera_id", "camera_name"),
    *("_ezpickle_args", "_ezpickle_kwargs"),
}
"""These affect only rendering and bookkeeping."""
_MISSING = object()


def check_argument_types(task: Task) -> None:
    """Raises `TaskError` for an argument of the task, or of one of its wrappers, whose value has the wrong type."""
    if not task.kwargs:
        return
    parameters = get_task_parameters(task)
    if SUCCESS_THRESHOLD in task.kwargs and SUCCESS_THRESHOLD in parameters:
        raise TaskError(f"{SUCCESS_THRESHOLD} is reserved by GridArena. Rename that parameter of {task.env}.")
    _check_arguments(task.env, get_constructor_arguments(task), parameters)
    for wrapper_class, arguments in parse_wrappers(task.kwargs.get("wrappers", [])):
        _check_arguments(f"the wrapper {wrapper_class.__name__}", arguments, _get_parameters(wrapper_class))


def get_constructor_arguments(task: Task) -> dict[str, Any]:
    return {name: value for name, value in task.kwargs.items() if name not in RESERVED_ARGUMENTS}


def get_task_parameters(task: Task) -> dict[str, Parameter]:
    """The named parameters of the task's entry point. A factory function may forward arguments to the class."""
    creator: Any
    parameters, plugin = {_TIME_LIMIT.name: _TIME_LIMIT}, get_registry().environments.get(task.env)
    if not (creator := task.factory or getattr(plugin, "make", None)):
        creator = get_registered_spec(task.env).entry_point
        if isinstance(creator, str):
            try:
                creator = load_env_creator(creator)
            except Exception:
                return parameters  # make_env reports the cause, such as a missing package.
    parameters = _get_parameters(creator) | parameters
    if not isclass(creator) and get_constructor_arguments(task).keys() - parameters.keys():
        env: gymnasium.Env[Any, Any]
        with make_env(task) as env:
            parameters = _get_parameters(type(env.unwrapped)) | parameters
    return parameters


def _get_parameters(creator: Any) -> dict[str, Parameter]:
    """A class includes those of its base classes, for as long as each constructor forwards `**kwargs`."""
    functions = [creator]
    if isclass(creator):
        functions = [vars(base)["__init__"] for base in creator.__mro__[:-1] if "__init__" in vars(base)]
    parameters: dict[str, Parameter] = {}
    for function in functions:
        declared = _get_signature(function).parameters
        variadic = {parameter.kind: name for name, parameter in declared.items() if parameter.kind.name[:3] == "VAR"}
        parameters = {name: declared[name] for name in declared if name not in variadic.values()} | parameters
        if Parameter.VAR_KEYWORD not in variadic:
            break
    return parameters


def _get_signature(function: Callable[..., Any]) -> Signature:
    """An annotation that cannot be evaluated stays a string, and the parameter's default then gives its type."""
    with suppress(NameError, AttributeError, TypeError, SyntaxError):
        return signature(function, eval_str=True)
    from annotationlib import Format

    return signature(function, annotation_format=Format.STRING)


def _check_arguments(owner: str, arguments: Mapping[str, Any], parameters: Mapping[str, Parameter]) -> None:
    for name in sorted(arguments.keys() & parameters.keys()):
        value, expected_types = arguments[name], _get_expected_types(parameters[name])
        if expected_types and not any(_has_type(value, expected) for expected in expected_types):
            names = dict.fromkeys(filter(None, map(_describe_type, expected_types)))
            raise TaskError(
                f"The argument {name} of {owner} must be {' or '.join(names)}, got {json.dumps(value):.80}."
            )


def _get_expected_types(parameter: Parameter) -> list[Any]:
    """Empty where neither the annotation nor the default gives a type that a task argument can have."""
    annotated = list(_flatten_union(parameter.annotation))
    default_type = type(parameter.default)
    if all(_get_json_type(member) for member in annotated):
        is_covered = _get_json_type(default_type) in (None, *map(_get_json_type, annotated))
        types = annotated if is_covered else [*annotated, default_type]
    elif isinstance(parameter.annotation, str) or parameter.annotation is Parameter.empty:
        # An integer default does not exclude fractions: MountainCar has goal_velocity=0.
        types = [float if default_type is int else default_type] if _get_json_type(default_type) else []
    else:
        types = []
    return types if set(types) - {NoneType} else []


def _flatten_union(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _flatten_union(member)
    elif get_origin(annotation) is Literal:
        yield from map(type, get_args(annotation))
    else:
        yield NoneType if annotation is None else annotation


def _get_json_type(annotation: Any) -> type | None:
    origin = get_origin(annotation) or annotation
    if any(origin is sequence_type for sequence_type in (tuple, Sequence, np.ndarray)):
        return list
    return next((json_type for json_type in (*_TYPE_NAMES, NoneType) if origin is json_type), None)


def _get_element_types(annotation: Any) -> list[Any]:
    """Empty where they are not known. Gymnasium annotates fractional rewards as integers, so any number passes."""
    members = [
        member for argument in get_args(annotation) if argument is not ... for member in _flatten_union(argument)
    ]
    if _get_json_type(annotation) is not list or not all(map(_get_json_type, members)):
        return []
    return [float if member is int else member for member in members]


def _has_type(value: Any, annotation: Any) -> bool:
    json_type = _get_json_type(annotation)
    if json_type is bool:
        return isinstance(value, int) and value in (0, 1)
    if json_type in (int, float):
        return isinstance(value, Real) and not isinstance(value, bool) and (json_type is float or value % 1 == 0)
    if json_type is list and isinstance(value, list):
        # FrozenLake's rows are annotated as strings, and may be lists of characters.
        element_types = [list if member is str else member for member in _get_element_types(annotation)]
        element_types += _get_element_types(annotation)
        return not element_types or all(any(_has_type(item, member) for member in element_types) for item in value)
    # None is a valid value of many string and list parameters that are not annotated as optional.
    return value is None or type(value) is json_type


def _describe_type(annotation: Any) -> str:
    name = _TYPE_NAMES.get(_get_json_type(annotation) or NoneType, "")
    element_names = dict.fromkeys(filter(None, map(_describe_type, _get_element_types(annotation))))
    return f"{name} whose elements are each {' or '.join(element_names)}" if element_names else name


def verify_env_object(env: Any, task: Task) -> None:
    """Raise `TaskError`, naming the first difference, unless `env` equals the task that was rebuilt from its spec.

    The object is never reset or stepped, since it may be in the middle of a training episode. Its configuration, which
    is every attribute that resets and steps leave unchanged, is copied into a new environment. That replica must have
    the rebuilt task's attributes and episodes. Each member of a vector environment is verified.
    """
    if not (members := list_members(env)):
        return
    with make_env(task) as reference:
        state_names = _find_state_attributes(task, reference.unwrapped)
    for index, member in enumerate(members):
        with make_env(task) as reference, make_env(task) as replica:
            _compare_code(task, member.unwrapped, reference.unwrapped)
            names = _copy_configuration(member.unwrapped, replica.unwrapped, state_names)
            _compare_attributes(task, replica.unwrapped, reference.unwrapped, names)
            _compare_episodes(task, replica.unwrapped, reference.unwrapped, 1 if index else _EPISODE_COUNT)


def _find_state_attributes(task: Task, env: Any) -> set[str]:
    """The attributes that a reset or a step creates, reassigns to another value or modifies in place."""
    initial = {name: copy.deepcopy(value) if _is_plain(value) else value for name, value in vars(env).items()}
    names = set(_IGNORED_ATTRIBUTES)
    env.action_space.seed(0)
    for seed in range(_PROBE_EPISODE_COUNT):
        try_reset(task, env, seed)
        for _ in range(_PROBE_STEPS if seed else _MAX_STEPS):
            if any(env.step(env.action_space.sample())[2:4]):
                break
        names |= {name for name in vars(env).keys() - names if not _is_same(vars(env)[name], initial, name)}
    return names


def _is_same(value: Any, initial: dict[str, Any], name: str) -> bool:
    previous = initial.get(name, _MISSING)
    return value is previous or (_is_plain(value) and _is_plain(previous) and _are_equal(value, previous))


def _compare_code(task: Task, env: Any, reference: Any) -> None:
    if type(env).__qualname__ != type(reference).__qualname__:
        raise _make_mismatch_error(task, f"it is a {type(env).__name__}, not a {type(reference).__name__}")
    for name in vars(env).keys() - vars(reference).keys():
        if callable(getattr(type(reference), name, None)):
            raise _make_mismatch_error(task, f"its method {name} was replaced")


def _copy_configuration(env: Any, replica: Any, state_names: set[str]) -> list[str]:
    """Returns the copied names. `copy.deepcopy(env)` would recreate a simulator from its constructor's arguments."""
    memo, names = {id(env): replica}, []
    for name, value in vars(env).items():
        own_value = getattr(replica, name, _MISSING)
        # A constructor sets None for a resource that is created later, such as a window.
        is_resource = own_value is None and not _is_plain(value)
        if name not in state_names and own_value is not _MISSING and not is_resource and _is_copyable(value):
            vars(replica)[name] = copy.deepcopy(value, memo)
            names.append(name)
    return names


def _is_copyable(value: Any) -> bool:
    """False for a handle to native state, such as a Box2D world. A lambda can be copied, though not pickled."""
    try:
        with suppress(pickle.PicklingError, AttributeError):
            pickle.dumps(value)
    except TypeError, ValueError:
        return False
    return True


def _compare_attributes(task: Task, replica: Any, reference: Any, names: list[str]) -> None:
    """After a reset, which restores what only rendering or a rare event has changed."""
    for env in (replica, reference):
        with GlobalGenerators():
            try_reset(task, env, 0)
    for name in names:
        value, expected = getattr(replica, name), getattr(reference, name)
        if _is_plain(expected) and not (_is_plain(value) and _are_equal(value, expected)):
            values = f" is {value!r}, not {expected!r}" if np.isscalar(value) else " has other values"
            raise _make_mismatch_error(task, f"its attribute {name}{values}")


def _compare_episodes(task: Task, replica: Any, reference: Any, episode_count: int) -> None:
    for seed in range(episode_count):
        (actual_start, *actual), (expected_start, *expected) = (
            _trace_episode(env, seed) for env in (replica, reference)
        )
        if not data_equivalence(actual_start, expected_start, exact=True):
            raise _make_mismatch_error(task, f"with seed {seed}, its first observation differs")
        for step_count, steps in enumerate(zip(actual, expected, strict=False), 1):
            for name, *values in zip(("observation", "reward", "terminated", "truncated"), *steps, strict=True):
                if not data_equivalence(values[0], values[1], exact=True):
                    raise _make_mismatch_error(task, f"with seed {seed}, its {name} differs at step {step_count}")


def _trace_episode(env: Any, seed: int) -> list[Any]:
    """Return the first observation, then each random step's result without `info`. Instances may share a generator."""
    env.action_space.seed(seed)
    with GlobalGenerators(seed):
        trace = [copy.deepcopy(reset_env(env, seed))]
        for _ in range(_MAX_STEPS):
            trace.append(copy.deepcopy(env.step(env.action_space.sample())[:4]))
            if any(trace[-1][2:]):
                break
    return trace


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or np.isscalar(value) or (isinstance(value, np.ndarray) and value.dtype != object)


def _are_equal(first: Any, second: Any) -> bool:
    """For plain values. A list equals a tuple, since a task's arguments are stored as JSON."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if np.isscalar(first) and np.isscalar(second) and first == second:
        return True
    return first is second or np.array_equal(first, second) or repr(first) == repr(second) == "nan"


def _make_mismatch_error(task: Task, difference: str) -> TaskError:
    arguments = f" with the arguments {task.kwargs}" if task.kwargs else ""
    return TaskError(
        f"The env= object differs from {task.env}{arguments}: {difference}. Only a task that can be made again from "
        "its id and arguments is scored. Pass the change to gymnasium.make as an argument, or give a function that "
        "makes the changed environment. For the unchanged task, give a new environment or its id."
    )
