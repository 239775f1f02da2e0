"""Runs the wrappers of an in-memory model's environment, to detect changes to its observations and actions."""

import copy
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from gridarena.plugins.api import Setup
from gridarena.plugins.loaders.sb3.gymnasium_checks import make_wrapper_error
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.env_layers import StepRecorder, list_members, split_layers
from gridarena.plugins.transforms.task_wrappers import format_action_wrapper_advice

_STEP_COUNT = 60
_KNOWN_VECTOR_WRAPPERS = {"VecNormalize", "VecTransposeImage"}


def verify_training_env(model: Any, setup: Setup, *, checks_observations: bool) -> Options:
    """Return the `action_map` of the wrappers. Raises `CheckpointError` for any other change to the model's view.

    On Minigrid, the model's space and last observation tell which observation wrappers it had.
    """
    env, spec = model.get_env(), gymnasium.registry.get(setup.env)
    # The wrappers of a plugin's task, or of one that lists its own, cannot be told from the model's.
    if not env or not list_members(env) or not spec or spec.additional_wrappers or setup.env_kwargs.get("wrappers"):
        return Options()
    checks_observations &= not setup.spaces.has_grid_image
    vector_layers, wrappers, base = split_layers(env)
    unknown_names = {type(layer).__name__ for layer in vector_layers[1:]} - _KNOWN_VECTOR_WRAPPERS
    if unknown_names and checks_observations:
        raise make_wrapper_error(f"its environment has the vector wrapper {min(unknown_names)}", setup)
    if not wrappers or not getattr(base, "spec", None):
        return Options()
    if unknown_names and wrappers[-1].action_space != model.action_space:
        return Options()  # A vector wrapper maps the actions, and is not run.
    inner = outer = gymnasium.make(base.spec).unwrapped
    for wrapper in wrappers:
        outer = copy.deepcopy(wrapper, {id(wrapper.env): outer})
    outer.action_space = model.action_space  # It may have been assigned to a passive wrapper, which is left out.
    evidence = f"in its environment, {' and '.join(type(wrapper).__name__ for wrapper in wrappers)} changed"
    with closing(inner):
        recorder = StepRecorder(inner)
        if (action_map := _read_action_map(outer, recorder)) is None:
            raise make_wrapper_error(f"{evidence} the actions", setup, format_action_wrapper_advice(wrappers))
        if checks_observations and _has_changed_observations(outer, recorder, setup):
            raise make_wrapper_error(f"{evidence} the observations", setup)
    return Options() if action_map in ((), tuple(range(setup.action_count))) else Options(action_map=action_map)


def _run_steps(env: Any, recorder: StepRecorder) -> Iterator[tuple[Any, Any]]:
    """Yield each step's action and observation. `recorder` then holds that step alone."""
    space, has_ended = copy.deepcopy(env.action_space), True
    space.seed(0)
    action_count = int(space.n) if isinstance(space, Discrete) else 0
    for step_index in range(max(_STEP_COUNT, action_count)):
        if has_ended:
            env.reset(seed=step_index)
        recorder.clear()
        action = int(space.start) + step_index % action_count if action_count else space.sample()
        observation, _, terminated, truncated, _ = env.step(copy.copy(action))
        yield action, observation
        has_ended = terminated or truncated


def _read_action_map(env: Any, recorder: StepRecorder) -> tuple[int, ...] | None:
    """Empty for continuous actions that arrive unchanged, and None for a change that no `action_map` describes."""
    is_discrete = isinstance(env.action_space, Discrete) and isinstance(env.unwrapped.action_space, Discrete)
    action_map = dict[int, int]()
    for action, _ in _run_steps(env, recorder):
        if len(recorder.actions) != 1:
            return None
        actual = recorder.actions[0]
        expected = action_map.setdefault(action, int(actual)) if is_discrete else action
        if np.shape(actual) != np.shape(expected) or not np.allclose(actual, expected):
            return None
    return tuple(action_map.values())


def _has_changed_observations(env: Any, recorder: StepRecorder, setup: Setup) -> bool:
    observations = chain([env.reset(seed=0)[0]], (observation for _, observation in _run_steps(env, recorder)))
    return not all(_is_unchanged(observation, recorder.observation, env, setup) for observation in observations)


def _is_unchanged(observation: Any, raw: Any, env: Any, setup: Setup) -> bool:
    """The layout accounts for flattening, and the option `scale` for division."""
    actual = np.ravel(observation) * (setup.options.scale or 1)
    candidates: list[Any] = [gymnasium.spaces.flatten(env.unwrapped.observation_space, raw)]
    if not isinstance(raw, dict):
        candidates.append(np.hstack(raw) if isinstance(raw, tuple) else np.ravel(raw))
    return any(actual.shape == np.shape(values) and np.allclose(actual, values) for values in candidates)
