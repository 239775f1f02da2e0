"""Batches the entries of `info` that a task passes to its agents, in the layout of `Batch.info`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from gridarena.evaluator.envs.base import Observations
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import ACTION_MASK, INFO_KEYS, Task
from gridarena.plugins.errors import TaskError
from gridarena.plugins.spaces import Discrete


def stack_info(task: Task, infos: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Return the entries of `task.info_keys` in the `info` of each episode. A value of None counts as missing."""
    arrays = {}
    for key in task.info_keys:
        values = [info.get(key) for info in infos]
        is_present = np.array([value is not None for value in values])
        if not is_present.any():
            continue
        try:
            rows = np.array([value for value in values if value is not None])
            if rows.dtype.kind not in "biufU":
                raise ValueError(f"its value is {values[is_present.argmax()]!r:.60}")
        except ValueError as error:
            raise TaskError(
                f"info[{key!r}] of {task.env} must be a number, a string or an array that has the same shape in every "
                f"episode, but {str(error).rstrip('.')}. Change its type, or remove it from {INFO_KEYS}."
            ) from error
        arrays[key], arrays[f"_{key}"] = np.zeros((len(infos), *rows.shape[1:]), rows.dtype), is_present
        arrays[key][is_present] = rows
    return arrays


def get_kernel_info(suite: Suite, observations: Observations) -> dict[str, np.ndarray]:
    """A kernel's only entry is the action mask of a tabular task, which is a function of the observation."""
    space = suite.spaces.observation
    if ACTION_MASK not in suite.task.info_keys or not isinstance(space, Discrete):
        return {}
    if (masks := _load_action_masks(suite.task, space.n)) is None:
        return {}
    return {ACTION_MASK: masks[observations[0]], f"_{ACTION_MASK}": np.ones(len(observations[0]), bool)}


@cached(LRUCache(8), key=lambda task, state_count: repr(task))
def _load_action_masks(task: Task, state_count: int) -> np.ndarray | None:
    from gridarena.evaluator.envs.factory import make_env  # Imports Gymnasium, which a cached suite does not need.

    with make_env(task) as env:
        get_mask = getattr(env.unwrapped, ACTION_MASK, None)
        return np.array(list(map(get_mask, range(state_count)))) if get_mask else None
