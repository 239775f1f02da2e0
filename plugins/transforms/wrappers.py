"""Reads a task and a `Transform` from the wrapped environment that a model was trained on, without modifying it."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
from minigrid import wrappers as minigrid_wrappers

from gridarena.plugins.errors import OptionError, TaskError
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.arrays import iter_arrays, map_arrays, to_arrays
from gridarena.plugins.transforms.env_layers import (
    DESCRIPTION_ATTRIBUTE,
    TASK_ID_REMEDY,
    StepRecorder,
    is_registered,
    list_members,
    read_task_arguments,
    split_layers,
)
from gridarena.plugins.transforms.hidden_state import find_minigrid_envs, reject_hidden_state
from gridarena.plugins.transforms.pipeline import AgentConfig, FrameStack, Transform
from gridarena.plugins.transforms.scenes import env_to_scene, render_pixels
from gridarena.plugins.transforms.task_wrappers import format_action_wrapper_advice

_VERIFIED_EPISODES, _VERIFIED_STEPS = 3, 21
_TRANSPARENT_STEPS = {
    wrapper_class.step
    for wrapper_class in (
        *(gymnasium.Wrapper, gymnasium.ActionWrapper, gymnasium.ObservationWrapper),
        gymnasium.wrappers.FrameStackObservation,
    )
}
"""The `step` methods that change neither the reward nor the end of an episode."""
_REWARD_STEPS = {
    wrapper_class.step
    for wrapper_class in (
        *(gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward),
        *(minigrid_wrappers.ActionBonus, minigrid_wrappers.PositionBonus),
    )
}
"""The `step` methods that change only the reward."""


def read_wrappers(env: Any, *, is_scored: bool = True) -> tuple[Any, dict[str, Any], AgentConfig]:
    """Return the task's id, its arguments, and the transform and options that the wrappers of `env` amount to.

    An unregistered environment is returned unwrapped in place of an id.

    The result is verified against a copy of `env` on a few episodes. Unless `is_scored`, wrappers that change only
    rewards are skipped, since they cannot change an agent's actions.
    """
    vector_layers, wrappers, base = split_layers(env)
    if description := vars(base).get(DESCRIPTION_ATTRIBUTE):
        env_id, kwargs, config = description
        return env_id, kwargs, replace(config, transform=_add_vector_wrappers(vector_layers, config.transform))
    env_id, kwargs = _read_shared_task(env)
    source: Any = env_id if is_registered(base) else base
    wrappers = [wrapper for wrapper in wrappers if is_scored or _get_step(wrapper) not in _REWARD_STEPS]
    _reject_reward_wrappers(wrapper for wrapper in wrappers if isinstance(wrapper, gymnasium.RewardWrapper))
    if not hasattr(base, "gen_obs"):
        _reject_action_wrappers(wrappers)
    if not wrappers and len(vector_layers) <= 1:
        return source, kwargs, AgentConfig(Options())
    # The stub's environment is never stepped, so a wrapper that reads its state fails the verification.
    inner: Any
    inner, idle = (
        copy.deepcopy(base) if source is base else gymnasium.make(env_id, **kwargs).unwrapped for _ in range(2)
    )
    stub = _EnvStub(idle)
    identity = Transform().append(stub.observe)
    outer, transform, options = inner, identity, Options()
    if wrappers:
        idle.reset(seed=_VERIFIED_EPISODES)
        for wrapper in wrappers:
            outer = _freeze_statistics(copy.deepcopy(wrapper, {id(wrapper.env): outer}))
            transform, options = _add_wrapper(outer, transform, options, stub)
        options = replace(options, action_map=_verify_wrappers(outer, inner, transform, options))
    # No number of episodes can show that a `step` never changes a reward.
    _reject_reward_wrappers(wrapper for wrapper in wrappers if _get_step(wrapper) not in _TRANSPARENT_STEPS)
    config = AgentConfig(options, transform, action_wrapper=_detach_rescale_action(wrappers, stub))
    if transform is identity and len(vector_layers) <= 1 and not config.action_wrapper:
        return source, kwargs, AgentConfig(options)
    if not vector_layers:
        return source, kwargs, config
    if transform is not identity:
        transform = transform.append(partial(cast_to_space, outer.observation_space))
    return source, kwargs, replace(config, transform=_add_vector_wrappers(vector_layers[1:], transform))


class _EnvStub:
    """Replaces the environment beneath a wrapper, which may read from it what the observation also holds."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.env = self.unwrapped = self

    def observe(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            self.agent_dir, self.mission = observation.get("direction"), observation.get("mission")
        return observation

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Unpickling looks up `__setstate__` before `_env` exists.
            raise AttributeError(name)
        return getattr(self._env, name)


def _read_shared_task(env: Any) -> tuple[str, dict[str, Any]]:
    """Return the id and the arguments. All members of a vector environment must share these and their wrappers."""
    first, *rest = (
        (*read_task_arguments(member), [type(wrapper).__name__ for wrapper in split_layers(member).wrappers])
        for member in list_members(env)
    )
    if other := next((description for description in rest if repr(description) != repr(first)), None):
        raise TaskError(
            f"The members of this vector environment differ in their id, arguments or wrappers: {first} and {other}. "
            "Give one of them as env=."
        )
    return first[:2]


def _get_step(wrapper: Any) -> Any:
    return getattr(wrapper.step, "__func__", None)


def _reject_reward_wrappers(wrappers: Iterable[Any]) -> None:
    for wrapper in wrappers:
        raise TaskError(
            f"The wrapper {type(wrapper).__name__} may change rewards or the end of an episode, and a score is the "
            "return of the task itself. Give env= without it: an agent needs only the ObservationWrappers and "
            "ActionWrappers of its training. To score other rewards, give env= a function that makes the "
            "wrapped environment."
        )


def _reject_action_wrappers(wrappers: list[Any]) -> None:
    """Outside Minigrid their effect cannot be verified. One RescaleAction is applied, and the evaluator clips."""
    allowed = (gymnasium.ObservationWrapper, gymnasium.wrappers.FrameStackObservation, gymnasium.wrappers.ClipAction)
    for wrapper in wrappers:
        if not isinstance(wrapper, allowed) and wrapper is not _find_rescale_action(wrappers):
            raise OptionError(
                f"The wrapper {type(wrapper).__name__} may change actions, steps or rewards, so it is part of the "
                f"task. Leave it out if it only shapes rewards for training. {format_action_wrapper_advice(wrappers)}"
            )


def _find_rescale_action(wrappers: list[Any]) -> Any:
    return next((wrapper for wrapper in wrappers if type(wrapper) is gymnasium.wrappers.RescaleAction), None)


def _detach_rescale_action(wrappers: list[Any], stub: _EnvStub) -> Any:
    if detached := copy.copy(_find_rescale_action(wrappers)):
        detached.env = stub
    return detached


def _freeze_statistics(wrapper: Any) -> Any:
    if hasattr(wrapper, "update_running_mean"):
        wrapper.update_running_mean = False
    return wrapper


def _add_wrapper(wrapper: Any, transform: Transform, options: Options, stub: _EnvStub) -> tuple[Transform, Options]:
    match wrapper:
        case minigrid_wrappers.FullyObsWrapper():
            options = Options(view="full")
        case minigrid_wrappers.RGBImgObsWrapper():
            transform = transform.append(partial(_render_observation, wrapper.tile_size, True))
            options = Options(view="full", encoding="scene")
        case minigrid_wrappers.RGBImgPartialObsWrapper():
            transform = transform.append(partial(_render_observation, wrapper.tile_size, False))
        case minigrid_wrappers.ViewSizeWrapper(agent_view_size=size):
            raise OptionError(f"A view of another size is another task. Make it with agent_view_size={size} instead.")
        case gymnasium.wrappers.FrameStackObservation():
            frame_stack = FrameStack(wrapper.stack_size, pads_with_zeros=wrapper.padding_type != "reset")
            transform = _add_frame_stack(transform, frame_stack)
        case gymnasium.ObservationWrapper():
            detached = copy.copy(wrapper)
            detached.env = stub  # type: ignore[assignment]
            transform = transform.append(detached.observation)
    return transform, options


def _add_vector_wrappers(wrappers: list[Any], transform: Transform | None) -> Transform | None:
    for wrapper in wrappers:
        transform = _add_vector_wrapper(wrapper, transform or Transform())
    return transform and replace(transform, has_vector_wrappers=True)


def _add_vector_wrapper(wrapper: Any, transform: Transform) -> Transform:
    class_names = {base.__name__ for base in type(wrapper).__mro__}
    if "VecNormalize" in class_names:
        return transform.append(wrapper.normalize_obs)
    if "VecTransposeImage" in class_names:
        return transform.append(wrapper.transpose_observations)
    if "VecFrameStack" in class_names and hasattr(stacker := wrapper.stacked_obs, "channels_first"):
        axis = 0 if stacker.channels_first else -1
        return _add_frame_stack(transform, FrameStack(stacker.n_stack, axis, pads_with_zeros=True))
    if "NormalizeObservation" in class_names:
        return transform.append(_freeze_statistics(copy.copy(wrapper)).observations)
    raise OptionError(f"GridArena cannot follow the vector wrapper {type(wrapper).__name__}. {TASK_ID_REMEDY}")


def _add_frame_stack(transform: Transform, frame_stack: FrameStack) -> Transform:
    if transform.frame_stack:
        raise OptionError(f"The environment stacks its frames twice. {TASK_ID_REMEDY}")
    return transform.with_frame_stack(frame_stack)


def _render_observation(tile_size: int, is_full: bool, observation: dict[str, Any]) -> dict[str, Any]:
    pixels = render_pixels(observation["image"][None], tile_size, is_full=is_full)
    return observation | {"image": pixels[0].swapaxes(0, 1)}


def cast_to_space(space: Any, value: Any) -> Any:
    """A vector environment stores observations in the dtype of their space, whatever dtype they had."""
    return np.asarray(value, space.dtype) if isinstance(space, gymnasium.spaces.Box) else value


def _verify_wrappers(outer: Any, inner: Any, transform: Transform, options: Options) -> tuple[int, ...] | None:
    """Compare `transform` with the wrappers between `outer` and `inner`. Return their action map, if they have one."""
    recorder, action_map, rng = StepRecorder(inner), dict[int, int](), np.random.default_rng(0)
    is_minigrid, find_envs = hasattr(inner, "gen_obs"), cache(find_minigrid_envs)
    action_count = int(getattr(outer.action_space, "n", 0)) if is_minigrid else 0
    inner.action_space.seed(0)
    for seed in range(_VERIFIED_EPISODES):
        recorder.clear()
        (expected, _), transform_observation = outer.reset(seed=seed), transform.start_episode()
        if recorder.resets != [(seed, None)] or recorder.actions:
            raise TaskError(
                "One of the wrappers changes the seed, the options or the first steps of a reset, so its episodes "
                "are not the task's. Give env= without it."
            )
        for index in rng.permutation(_VERIFIED_STEPS).tolist():
            observation = _get_task_observation(inner, options) if is_minigrid else recorder.observation
            with reject_hidden_state(find_envs):
                _check_equal(transform_observation(observation), expected)
            recorder.clear()
            action = index % action_count if action_count else inner.action_space.sample()
            expected, _, terminated, truncated, _ = outer.step(action)
            received = recorder.actions
            if len(received) != 1 or (action_count and action_map.setdefault(action, int(received[0])) != received[0]):
                raise OptionError(
                    f"The wrappers repeat, drop or vary actions, which an agent's file cannot. {TASK_ID_REMEDY}"
                )
            if terminated or truncated:
                break
    if not action_map:
        return None
    for action in set(range(action_count)) - action_map.keys():
        outer.reset(seed=0)
        outer.step(action)
        action_map[action] = int(recorder.actions[-1])
    actions = tuple(action_map[action] for action in range(action_count))
    return None if actions == tuple(range(inner.action_space.n)) else actions


def _get_task_observation(env: Any, options: Options) -> dict[str, Any]:
    """Return the observation that an evaluation would give in the current state of `env`."""
    observation = env.gen_obs()
    if options.encoding == "scene":
        return observation | {"image": env_to_scene(env, observation["image"])}
    return minigrid_wrappers.FullyObsWrapper(env).observation(observation) if options.view == "full" else observation


def _check_equal(actual: Any, expected: Any) -> None:
    try:
        are_equal = all(iter_arrays(map_arrays(np.array_equal, to_arrays(expected), to_arrays(actual))))
    except LookupError, ValueError:
        are_equal = False
    if not are_equal:
        raise OptionError(
            "One of the wrappers changes the observation in its own step, keeps a state or reads the environment's, "
            f"so GridArena cannot follow it. {TASK_ID_REMEDY}"
        )
