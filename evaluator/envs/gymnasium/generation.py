"""Generates the suite of a Gymnasium task, and rejects a task that cannot be scored fairly."""

import json
import logging
from importlib import import_module
from inspect import Parameter
from itertools import zip_longest
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.wrappers import TimeLimit

from gridarena.evaluator.envs.base import MAX_STEPS, BatchedEnv, find_first_difference
from gridarena.evaluator.envs.factory import OBSERVATION_WRAPPERS, is_sequential, parse_wrappers
from gridarena.evaluator.envs.gymnasium import kernels
from gridarena.evaluator.envs.gymnasium.env import GymnasiumKernelEnv, GymnasiumStates
from gridarena.evaluator.envs.gymnasium.reference import capture_state, is_goal_terminated, make_batched_reference
from gridarena.evaluator.envs.gymnasium.tabular import build_table, compute_highest_return
from gridarena.evaluator.envs.initial_states import InitialStateCollector
from gridarena.evaluator.envs.reference import sample_random_actions
from gridarena.evaluator.envs.suite import Suite, TaskFamily, compute_episode_ids, get_versions
from gridarena.evaluator.envs.task import ACTION_MASK, Task
from gridarena.evaluator.envs.validation import get_constructor_arguments, get_task_parameters
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import get_registry
from gridarena.plugins.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space, Spaces

log = logging.getLogger(__name__)


class _BuiltinSpec(NamedTuple):
    """A task as Gymnasium registers it, with the rule of its kernel."""

    rule: int
    class_name: str
    max_steps: int | None
    threshold: float | None
    kwargs: dict[str, Any]


_BUILTIN_SPECS = {
    "CartPole-v0": _BuiltinSpec(kernels.CART_POLE, "CartPoleEnv", 200, 195, {}),
    "CartPole-v1": _BuiltinSpec(kernels.CART_POLE, "CartPoleEnv", 500, 475, {}),
    "Pendulum-v1": _BuiltinSpec(kernels.PENDULUM, "PendulumEnv", 200, None, {}),
    "MountainCar-v0": _BuiltinSpec(kernels.MOUNTAIN_CAR, "MountainCarEnv", 200, -110, {}),
    "MountainCarContinuous-v0": _BuiltinSpec(kernels.CONTINUOUS_MOUNTAIN_CAR, "Continuous_MountainCarEnv", 999, 90, {}),
    "Acrobot-v1": _BuiltinSpec(kernels.ACROBOT, "AcrobotEnv", 500, -100, {}),
    "FrozenLake-v1": _BuiltinSpec(kernels.TABLE, "FrozenLakeEnv", 100, 0.7, {"map_name": "4x4"}),
    "FrozenLake8x8-v1": _BuiltinSpec(kernels.TABLE, "FrozenLakeEnv", 200, 0.85, {"map_name": "8x8"}),
    "CliffWalking-v1": _BuiltinSpec(kernels.TABLE, "CliffWalkingEnv", None, None, {}),
    "CliffWalkingSlippery-v1": _BuiltinSpec(kernels.TABLE, "CliffWalkingEnv", None, None, {"is_slippery": True}),
    "Taxi-v3": _BuiltinSpec(kernels.TABLE, "TaxiEnv", 200, 8, {}),
    "Taxi-v4": _BuiltinSpec(kernels.TABLE, "TaxiEnv", 200, 8, {}),
}
_PARAMETER_ATTRIBUTES = {
    kernels.CART_POLE: "_sutton_barto_reward",
    kernels.PENDULUM: "g",
    kernels.MOUNTAIN_CAR: "goal_velocity",
    kernels.CONTINUOUS_MOUNTAIN_CAR: "goal_velocity",
}
_NEUTRAL_ARGUMENTS = {"FrozenLakeEnv": {"desc", "map_name", "is_slippery", "success_rate", "max_episode_steps"}}
"""By class, the arguments that cannot change what a return means. FrozenLake's is 1 at the goal and otherwise 0."""
_SIMULATORS = {"gymnasium.envs.box2d": "Box2D", "gymnasium.envs.mujoco": "mujoco", "ale_py": "ale_py"}
"""By module prefix, the simulator's package. Several distributions provide Box2D, so its `__version__` is read."""
_VERIFIED_SEEDS, _VERIFIED_STEPS = 4, 200
_REPRODUCED_SEEDS, _REPRODUCED_STEPS = (0, 1), 100
_MAX_ACTION_VALUES = 1024


def generate_suite(family: TaskFamily, task: Task, env: Any, seeds: np.ndarray) -> Suite:
    spaces, threshold = _get_spaces(task, env), get_reward_threshold(task, env)
    _check_time_limit(task, env)
    states = _capture_initial_states(task, env, spaces, seeds, threshold) if is_builtin_id(task.env) else None
    if states is None:
        _check_reproducible(task, env, spaces)
    module = type(env.unwrapped).__module__
    versions = get_versions("gymnasium") | {
        package.lower().replace("_", "-"): import_module(package).__version__
        for prefix, package in _SIMULATORS.items()
        if module.startswith(prefix)
    }
    bounds = _get_return_bounds(states, env.unwrapped)
    env.close()
    return Suite(family, task, seeds, compute_episode_ids(seeds), spaces, bounds, versions, states, threshold)


def is_builtin_id(env_id: str) -> bool:
    """Whether the id has a kernel, and still has the spec that Gymnasium registered."""
    expected, spec = _BUILTIN_SPECS.get(env_id), gymnasium.registry.get(env_id)
    if not expected or not spec or spec.additional_wrappers or spec.nondeterministic:
        return False
    module, _, class_name = str(spec.entry_point).partition(":")
    actual = _BuiltinSpec(expected.rule, class_name, spec.max_episode_steps, spec.reward_threshold, spec.kwargs)
    return module.startswith("gymnasium.envs.") and actual == expected and env_id not in get_registry().environments


def _capture_initial_states(
    task: Task, env: Any, spaces: Spaces, seeds: np.ndarray, threshold: float | None
) -> GymnasiumStates | None:
    """None if an argument adds a wrapper, a rule or an info key that the kernel lacks, or if verification fails."""
    inner = env.unwrapped
    if type(env) is not TimeLimit or env.env is not inner or getattr(inner, "fickle_passenger", False):
        return None
    if set(task.info_keys) - {ACTION_MASK}:
        return None
    rule = _BUILTIN_SPECS[task.env].rule
    table = build_table(inner.get_wrapper_attr("P")) if rule == kernels.TABLE else np.zeros((0, 0, 0, 0))
    parameter = float(getattr(inner, _PARAMETER_ATTRIBUTES[rule])) if rule in _PARAMETER_ATTRIBUTES else 0.0
    is_deterministic = rule != kernels.TABLE or bool((table[:, :, 0, kernels.PROBABILITY] == 1).all())
    max_steps: Any = env.spec and env.spec.max_episode_steps
    params = kernels.EnvParams(rule, max_steps, parameter, is_deterministic, is_goal_terminated(task, env))
    collector = InitialStateCollector()
    for seed in seeds.tolist():
        collector.add(capture_state(params, inner, seed))
    states = GymnasiumStates(params, *collector.finish(), table)

    kernel_env = GymnasiumKernelEnv(states, states.state_indices[:_VERIFIED_SEEDS], spaces, threshold)
    reference = make_batched_reference(task, spaces, seeds[:_VERIFIED_SEEDS].tolist(), threshold)
    if (step := _compare_on_random_actions(kernel_env, reference, spaces, _VERIFIED_STEPS)) is None:
        return states
    # An unseeded argument, such as a random map, is a fault of the task and not of the kernel.
    _check_reproducible(task, env, spaces)
    log.warning(
        "%s runs on stock Gymnasium, which is far slower: the kernel differs from it at step %d.", task.env, step
    )
    return None


def _compare_on_random_actions(first: BatchedEnv, second: BatchedEnv, spaces: Spaces, max_steps: int) -> int | None:
    rng = np.random.default_rng(0)
    return find_first_difference(
        first, second, lambda env: sample_random_actions(spaces, rng, len(env.active)), max_steps
    )


def _check_reproducible(task: Task, env: Any, spaces: Spaces) -> None:
    if getattr(env.unwrapped.spec, "nondeterministic", False):
        raise TaskError(f"{task.env} is registered as nondeterministic, so a seed does not fix its episode.")
    if is_sequential(task):
        traces = [[_trace_episode(task, spaces, seed) for seed in _REPRODUCED_SEEDS] for _ in range(2)]
        pairs = (enumerate(zip_longest(*episodes)) for episodes in zip(*traces, strict=True))
        step = next((index for pair in pairs for index, (first, second) in pair if first != second), None)
    else:
        first_env, second_env = (make_batched_reference(task, spaces, _REPRODUCED_SEEDS) for _ in range(2))
        step = _compare_on_random_actions(first_env, second_env, spaces, _REPRODUCED_STEPS)
    if step is not None:
        location = f"at step {step}" if step else "from their first observation"
        raise TaskError(
            f"{task.env} does not repeat itself: two episodes with the same seed and actions differed {location}. "
            "It must draw its random numbers from self.np_random after super().reset(seed=seed), from the random or "
            "np.random module, or from a generator that reset seeds."
        )


def _trace_episode(task: Task, spaces: Spaces, seed: int) -> list[bytes]:
    """Return the observation and the return after each step of a random episode."""
    env, rng = make_batched_reference(task, spaces, [seed]), np.random.default_rng(0)
    trace = [b"".join(map(np.ndarray.tobytes, env.reset()))]
    while len(env.active) and env.step_count < _REPRODUCED_STEPS:
        observations = env.step(sample_random_actions(spaces, rng, 1))[0]
        trace.append(b"".join(map(np.ndarray.tobytes, (env.returns, *observations))))
    return trace


def _check_time_limit(task: Task, env: Any) -> None:
    max_steps = getattr(env.spec, "max_episode_steps", None) or task.kwargs.get("max_episode_steps") or 0
    if max_steps > MAX_STEPS:
        raise TaskError(f"max_episode_steps can be at most {MAX_STEPS:,}, got {max_steps:,}.")


def _get_spaces(task: Task, env: Any) -> Spaces:
    space = env.action_space
    is_discrete = isinstance(space, gym_spaces.Discrete) and space.n > 1
    is_array = isinstance(space, gym_spaces.MultiDiscrete | gym_spaces.MultiBinary) or (
        isinstance(space, gym_spaces.Box) and (space.dtype.kind == "f" or (space.shape and space.is_bounded()))
    )
    action: Any = _convert_space(task, space) if is_discrete or is_array else None
    if not action or (action.n if is_discrete else action.size) > _MAX_ACTION_VALUES:
        raise TaskError(
            f"The actions of {task.env} are {space}. GridArena scores tasks with 2 to {_MAX_ACTION_VALUES:,} "
            f"Discrete actions, or with a Box, MultiDiscrete or MultiBinary of up to {_MAX_ACTION_VALUES:,} values."
        )
    return Spaces(_convert_space(task, env.observation_space), action)


def _convert_space(task: Task, space: Any) -> Space:
    if isinstance(space, gym_spaces.Dict) and len(space):
        return {name: _convert_space(task, subspace) for name, subspace in space.items()}
    if isinstance(space, gym_spaces.Tuple) and len(space):
        return tuple(_convert_space(task, subspace) for subspace in space)
    if isinstance(space, gym_spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if isinstance(space, gym_spaces.Box):
        return Box(space.shape, str(space.dtype), _convert_bound(space.low), _convert_bound(space.high))
    if isinstance(space, gym_spaces.MultiBinary):
        return MultiBinary(space.shape, str(space.dtype), 0, 1)
    if isinstance(space, gym_spaces.MultiDiscrete):
        high = space.start.astype(np.int64) + space.nvec - 1
        return MultiDiscrete(space.shape, str(space.dtype), _convert_bound(space.start), _convert_bound(high))
    raise TaskError(
        f"The observations of {task.env} hold a {type(space).__name__} space. GridArena scores tasks whose "
        "observations are made of Box, Discrete, MultiDiscrete, MultiBinary, Tuple and Dict. The wrapper "
        "FlattenObservation makes a Box of most others."
    )


def _convert_bound(values: np.ndarray) -> float | tuple[float, ...]:
    flat = values.astype(float).ravel()
    return flat.item(0) if (flat == flat[0]).all() else tuple(flat.tolist())


def get_reward_threshold(task: Task, env: Any) -> float | None:
    """Return the task's `success_threshold`, or else the registered threshold if the task is unchanged."""
    if task.success_threshold is not None:
        return task.success_threshold
    spec = env.unwrapped.spec
    if spec is None or spec.id != task.env or spec.reward_threshold is None:
        return None
    wrapper_names = {wrapper_class.__name__ for wrapper_class, _ in parse_wrappers(task.kwargs.get("wrappers", []))}
    neutral_arguments = _NEUTRAL_ARGUMENTS.get(type(env.unwrapped).__name__, set())
    is_unchanged = wrapper_names <= OBSERVATION_WRAPPERS and _find_changed_arguments(task) <= neutral_arguments
    return float(spec.reward_threshold) if is_unchanged else None


def _find_changed_arguments(task: Task) -> set[str]:
    if not (arguments := get_constructor_arguments(task)):
        return set()
    defaults = {name: parameter.default for name, parameter in get_task_parameters(task).items()}
    if spec := gymnasium.registry.get(task.env):
        defaults |= spec.kwargs | {"max_episode_steps": spec.max_episode_steps}
    return {
        name
        for name, value in arguments.items()
        if value != json.loads(json.dumps(defaults.get(name, Parameter.empty), default=repr))
    }


def _get_return_bounds(states: GymnasiumStates | None, env: Any) -> tuple[float | None, float | None]:
    """Return only attainable bounds. A bound far beyond every real return would only widen a confidence interval."""
    if states is None:
        return None, None
    params = states.params
    if states.is_tabular:
        highest = compute_highest_return(states.table, params.max_steps, np.flatnonzero(env.initial_state_distrib))
        return 0.0 if states.table[..., kernels.REWARD].min() >= 0 else None, highest
    if params.rule == kernels.CART_POLE:
        return (-1.0, 0.0) if params.parameter else (0.0, float(params.max_steps))
    if params.rule in (kernels.MOUNTAIN_CAR, kernels.ACROBOT):
        return -float(params.max_steps), 0.0
    return None, 0.0 if params.rule == kernels.PENDULUM else 100.0
