"""Looks up a task's `TaskDescription`, and names its actions."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from gridarena.evaluator.envs.suite import Suite
from gridarena.plugins.hooks import TaskDescription
from gridarena.plugins.registry import get_registry
from gridarena.plugins.spaces import Discrete

_MAX_FORMATTED_COMPONENTS = 8


def get_description(suite: Suite) -> TaskDescription:
    """Return the description of the task's plugin if it gives one, and otherwise that of the task's family."""
    spec = get_registry().environments.get(suite.task.env)
    return spec if spec and (spec.has_callbacks or spec.termination) else suite.family.describe_task(suite)


def list_action_names(suite: Suite) -> list[str]:
    """Return a name for each action of a Discrete space, or for each component of another space, which may lack any."""
    names = _get_plugin_action_names(suite)
    if names is None or get_action_names_warning(suite):
        names = suite.family.describe_task(suite).action_names
    if not isinstance(space := suite.spaces.action, Discrete):
        return list(names)
    return [*names, *(f"action {space.start + index}" for index in range(len(names), suite.spaces.max_actions))]


def get_action_names_warning(suite: Suite) -> str | None:
    """Return a sentence if the task's plugin gives invalid names. That must not prevent the task from being scored."""
    space, names = suite.spaces.action, _get_plugin_action_names(suite)
    count = space.n if isinstance(space, Discrete) else prod(space.shape)
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if names is None or (is_list and len(names) == count):
        return None
    return f"The task's action_names are ignored: they must be a list of {count} strings, got {names!r:.80}."


def format_action(names: Sequence[str], action: np.ndarray) -> str:
    """Format one recorded action. `names` is the result of `list_action_names`."""
    if not action.ndim and action.dtype.kind != "f":
        return names[action.item()]
    values = [f"{value:.2f}" if isinstance(value, float) else str(int(value)) for value in action.ravel().tolist()]
    if names:
        values = [f"{name} {value}" for name, value in zip(names, values, strict=True)]
    return ", ".join(values[:_MAX_FORMATTED_COMPONENTS]) + ", ..." * (len(values) > _MAX_FORMATTED_COMPONENTS)


def _get_plugin_action_names(suite: Suite) -> Any:
    """None if it has none, or if a wrapper replaces the actions that they name. They are not validated."""
    spec = get_registry().environments.get(suite.task.env)
    if spec is None or "DiscretizeAction" in str(suite.task.kwargs.get("wrappers")):
        return None
    return None if isinstance(spec.action_names, list | tuple) and not spec.action_names else spec.action_names
