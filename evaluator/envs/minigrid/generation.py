"""Generates the suite of a Minigrid task by resetting the reference environment with each seed.

No layout generator is implemented twice, and the kernels are verified against the installed Minigrid for every suite.
"""

import logging
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, partial
from math import ulp
from types import FunctionType
from typing import Any

import gymnasium
import minigrid
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from minigrid.envs import DynamicObstaclesEnv

from gridarena.evaluator.envs.base import MAX_STEPS
from gridarena.evaluator.envs.factory import iter_layers, make_env, reset_env, try_reset
from gridarena.evaluator.envs.initial_states import InitialStateCollector
from gridarena.evaluator.envs.minigrid.capture import capture_state, get_env_params
from gridarena.evaluator.envs.minigrid.env import MinigridKernelEnv, MinigridStates
from gridarena.evaluator.envs.minigrid.layout import ACTION_COUNT, UnsupportedTaskError
from gridarena.evaluator.envs.minigrid.reference import (
    VERIFIED_SEEDS,
    VERIFIED_STEPS,
    compare_on_actions,
    make_batched_reference,
)
from gridarena.evaluator.envs.minigrid.search import BreadthFirstSearch, SearchLimitError
from gridarena.evaluator.envs.suite import Suite, TaskFamily, compute_episode_ids, get_versions
from gridarena.evaluator.envs.task import Task, Vocabulary
from gridarena.evaluator.parallel import map_shards
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import get_registry
from gridarena.plugins.spaces import make_minigrid_spaces

log = logging.getLogger(__name__)

MAX_GRID_SIDE, MAX_VIEW_SIDE = 1000, 255
MAX_DRAWS = 200_000

_SHARD_SIZE = 250
_VERIFICATION_SEARCH_STATES = 1 << 14
_REWARD_PRESERVING_STEPS = {
    wrapper_class.step
    for wrapper_class in (
        *(gymnasium.Wrapper, gymnasium.ActionWrapper, gymnasium.ObservationWrapper),
        *(OrderEnforcing, PassiveEnvChecker, TimeLimit),
    )
}


def generate_suite(family: TaskFamily, task: Task, env: Any, seeds: np.ndarray) -> Suite:
    _check_limits(env.unwrapped)
    _check_spaces(task, env)
    states = None
    if is_builtin_id(task.env):
        try:
            states = _capture_initial_states(task, env, seeds)
        except UnsupportedTaskError as reason:
            log.warning("%s runs on stock Minigrid, which is far slower: %s.", task.env, reason)
    view_shape, grid_shape = env.observation_space["image"].shape[:2], (env.unwrapped.width, env.unwrapped.height)
    spaces = make_minigrid_spaces(int(env.action_space.n), view_shape, grid_shape)
    ids, bounds, versions = compute_episode_ids(seeds), _get_return_bounds(env), get_versions("minigrid")
    return Suite(family, task, seeds, ids, spaces, bounds, versions, states, task.success_threshold)


def is_builtin_id(env_id: str) -> bool:
    """Whether the id still has the spec that Minigrid registered. Only such a task gets a kernel and a cached suite."""
    if env_id in get_registry().environments:
        return False
    return env_id in _get_builtin_specs() and gymnasium.registry.get(env_id) == _get_builtin_specs()[env_id]


@cache
def _get_builtin_specs() -> dict[str, EnvSpec]:
    """Run a copy of Minigrid's registration function with another `register`, so Gymnasium's registry is unchanged."""
    specs = {}

    def register(id: str, **fields: Any) -> None:
        specs[id] = EnvSpec(id, **fields)

    FunctionType(minigrid.register_minigrid_envs.__code__, vars(minigrid) | {"register": register})()
    return specs


class _LimitedGenerator(np.random.Generator):
    draw_count = 0

    def integers(self, *args: Any, **kwargs: Any) -> Any:
        self.draw_count += 1
        if self.draw_count > MAX_DRAWS:
            raise ValueError(f"no layout is found in {MAX_DRAWS:,} random draws. Perhaps its objects do not fit")
        return super().integers(*args, **kwargs)


def check_layout_exists(task: Task) -> None:
    """Raise `TaskError` if a built-in task's objects do not fit, where Minigrid's rejection sampling never ends."""
    if is_builtin_id(task.env):
        env = make_env(task)
        env.unwrapped.np_random = _LimitedGenerator(np.random.PCG64(0))
        try_reset(task, env, None)


def iter_reference_states(suite: Suite) -> Iterator[bytes]:
    for seed in suite.seeds.tolist():
        # A task may carry state across a reset, so each seed gets a new environment.
        reset_env(wrapped := make_env(suite.task), seed)
        env = wrapped.unwrapped
        agent = (*map(int, env.agent_pos), int(env.agent_dir), env.carrying and env.carrying.encode(), env.mission)
        yield env.grid.encode().tobytes() + repr(agent).encode()


def _check_limits(env: Any) -> None:
    if env.max_steps < 1:
        raise TaskError(f"max_steps must be at least 1, got {env.max_steps}.")
    if env.max_steps > MAX_STEPS:
        raise TaskError(f"max_steps can be at most {MAX_STEPS:,}, got {env.max_steps:,}.")
    if max(env.width, env.height) > MAX_GRID_SIDE:
        raise TaskError(f"A grid can have at most {MAX_GRID_SIDE:,} cells a side, got {env.width} by {env.height}.")
    if env.agent_view_size > MAX_VIEW_SIDE:
        raise TaskError(f"agent_view_size can be at most {MAX_VIEW_SIDE}, got {env.agent_view_size}.")


def _check_spaces(task: Task, env: Any) -> None:
    if not isinstance(actions := env.action_space, gymnasium.spaces.Discrete) or actions.start:
        raise TaskError(f"The actions of the Minigrid task {task.env} must be Discrete and start at 0, got {actions}.")
    if len(shape := env.observation_space["image"].shape) != 3 or shape[2] != 3:
        raise TaskError(
            f"The image of the Minigrid task {task.env} must have the shape (width, height, 3), got {shape}. "
            "Add ImgObsWrapper to score it as a Gymnasium task."
        )


def _get_return_bounds(env: Any) -> tuple[float | None, float | None]:
    """The bounds are known only if Minigrid's own code computes every reward."""
    *wrappers, env = iter_layers(env)
    if any(type(wrapper).step not in _REWARD_PRESERVING_STEPS for wrapper in wrappers):
        return None, None
    if not all(getattr(getattr(env, name), "__module__", "").startswith("minigrid.") for name in ("step", "_reward")):
        return None, None
    return -1.0 if isinstance(env, DynamicObstaclesEnv) else 0.0, 1.0


def _capture_initial_states(task: Task, env: Any, seeds: np.ndarray) -> MinigridStates:
    if env is not env.unwrapped:
        raise UnsupportedTaskError("it has a wrapper")
    if task.success_threshold is not None:
        raise UnsupportedTaskError("it has a success_threshold")
    params, collector, vocabulary, mission_indices = get_env_params(env), InitialStateCollector(), Vocabulary(), []
    open_worker, shard_count = partial(_open_shard_worker, task, seeds), -(-len(seeds) // _SHARD_SIZE)
    with (
        open_worker() as generate_shard,
        closing(map_shards(shard_count, lambda index, _: generate_shard(index), open_worker)) as shards,
    ):
        for shard in shards:
            for state, mission in pickle.loads(zlib.decompress(shard)):
                if collector.add(state, mission.encode()):
                    mission_indices.append(vocabulary.encode(mission))
    states = MinigridStates(params, *collector.finish(), np.array(mission_indices, np.int32), vocabulary.texts)
    _verify_kernels(task, states, seeds[:VERIFIED_SEEDS].tolist())
    return states


@contextmanager
def _open_shard_worker(task: Task, seeds: np.ndarray) -> Iterator[Callable[[int], bytes]]:
    """Yield a function that returns a shard's states and missions, compressed because finished shards are buffered."""
    with make_env(task) as env:
        env.reset(seed=0)
        params, env.gen_obs = get_env_params(env), dict  # The unused observation takes half of a reset's time.

        def generate_state(seed: int) -> tuple[bytes, str]:
            env.reset(seed=seed)
            return capture_state(params, env), env.mission

        def generate_shard(index: int) -> bytes:
            shard_seeds = seeds[index * _SHARD_SIZE :][:_SHARD_SIZE].tolist()
            return zlib.compress(pickle.dumps(list(map(generate_state, shard_seeds))), 1)

        yield generate_shard


def _verify_kernels(task: Task, states: MinigridStates, seeds: list[int]) -> None:
    """Compare the engines twice on each of the first seeds: on a shortest solution, and on random actions."""
    indices, vocabulary = np.tile(states.state_indices[: len(seeds)], 2), Vocabulary()
    env = MinigridKernelEnv(states.params, states.take(indices), states.encode_missions(indices, vocabulary))
    actions = np.random.default_rng(0).integers(ACTION_COUNT, size=(len(indices), VERIFIED_STEPS))
    with suppress(SearchLimitError):
        search = BreadthFirstSearch(states.params, states.state_bytes, _VERIFICATION_SEARCH_STATES)
        for slot in range(len(seeds)):
            solution = (search.find_shortest_solution(env.initial_states[slot]) or [])[:VERIFIED_STEPS]
            actions[slot, : len(solution)] = solution
    # Playground has no goal. With a threshold, the reference classifies its episodes as timeouts, as the kernel does.
    reference = make_batched_reference(task, seeds * 2, vocabulary, reward_threshold=ulp(0))
    if (step := compare_on_actions(env, reference, actions)) is not None:
        raise UnsupportedTaskError(f"the installed Minigrid differs from the kernel at step {step}")
