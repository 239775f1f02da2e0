"""Runs Gymnasium's reference environments, and converts their states to and from the kernel's rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from gridarena.evaluator.envs.base import Observations, VectorBackend
from gridarena.evaluator.envs.factory import is_sequential, iter_layers, make_env, reset_with_info
from gridarena.evaluator.envs.gymnasium import kernels
from gridarena.evaluator.envs.gymnasium.env import GymnasiumKernelEnv, GymnasiumStates
from gridarena.evaluator.envs.outcomes import get_outcome
from gridarena.evaluator.envs.reference import ReferenceEnv, ReferenceEpisode, sample_random_actions, stack_observations
from gridarena.evaluator.envs.suite import Suite, VectorSettings
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.kernels.rng import RNG_WORDS, get_rng_state
from gridarena.plugins.errors import TaskError
from gridarena.plugins.spaces import Part, Spaces, iter_parts

_GOAL_TERMINATED = ("AcrobotEnv", "CliffWalkingEnv", "Continuous_MountainCarEnv", "MountainCarEnv", "TaxiEnv")


def make_batched_reference(
    task: Task, spaces: Spaces, seeds: Sequence[int], reward_threshold: float | None = None
) -> ReferenceEnv:
    def start_episode(seed: int) -> ReferenceEpisode:
        env = make_env(task)
        return ReferenceEpisode(env, *reset_with_info(env, seed), partial(classify, env))

    def classify(env: Any, episode_return: float, terminated: bool, info: dict[str, Any]) -> int:
        is_success = None if reward_threshold is None else episode_return >= reward_threshold
        if "is_success" in info and task.success_threshold is None:
            is_success = bool(info["is_success"])
        elif is_goal_terminated(task, env):
            is_success = terminated
        return get_outcome(is_success, terminated)

    def stack(_: list[ReferenceEpisode], observations: list[Any], step_count: int) -> Observations:
        if isinstance(space := spaces.observation, Part):
            return (stack_observations(observations, space, task.env, step_count),)
        try:
            columns = list(zip(*(iter_parts(observation, space) for observation in observations), strict=True))
        except (TypeError, LookupError) as error:
            raise TaskError(f"{task.env} gave an observation that is not of its space: {error!r}.") from error
        return [stack_observations(*pair, task.env, step_count) for pair in zip(columns, spaces.parts, strict=True)]

    return ReferenceEnv(task, seeds, start_episode, stack, spaces.action_start)


def is_goal_terminated(task: Task, env: Any) -> bool:
    """Whether termination means success. A custom wrapper that defines `step` may terminate for another reason."""
    has_library_steps = all(type(layer).step.__module__.startswith("gymnasium.") for layer in iter_layers(env))
    is_listed = any(
        base.__module__.startswith("gymnasium.") and base.__name__ in _GOAL_TERMINATED
        for base in type(env.unwrapped).__mro__
    )
    return task.success_threshold is None and is_listed and has_library_steps


def iter_reference_states(suite: Suite) -> Iterator[bytes]:
    """Yield each seed's first observation, followed by the seed if a step consumes random numbers."""
    uses_shared_generators = is_sequential(suite.task)
    for seed in suite.seeds.tolist():
        env = make_batched_reference(suite.task, suite.spaces, [seed])
        key = b"".join(part.tobytes() for part in env.reset())
        bit_generator = env.episodes[0].env.np_random.bit_generator
        rng_state = bit_generator.state
        env.step(sample_random_actions(suite.spaces, np.random.default_rng(0), 1))
        yield key + (b"%d" % seed if uses_shared_generators or bit_generator.state != rng_state else b"")


def capture_state(params: kernels.EnvParams, env: Any, seed: int) -> bytes:
    """Reset an unwrapped reference environment with `seed`, and return its state as the kernel's row."""
    observation, _ = env.reset(seed=seed)
    if params.rule == kernels.TABLE:
        rng_state = [0] * RNG_WORDS if params.is_deterministic else get_rng_state(env.np_random)
        return np.array([observation, *rng_state], np.uint64).tobytes()
    variables = np.asarray(env.state, np.float64).tobytes().ljust(8 * kernels.VARIABLE_COUNT, b"\0")
    return (variables + observation.tobytes()).ljust(8 * kernels.CLASSIC_WORDS, b"\0")


class GymnasiumVectorBackend(VectorBackend):
    env: GymnasiumKernelEnv

    def __init__(self, pool: Suite, source: GymnasiumStates, settings: VectorSettings) -> None:
        self.reference = make_env(pool.task, render=settings.renders).unwrapped
        self.reference.reset()
        self.env = GymnasiumKernelEnv(source, np.zeros(settings.num_envs, int), pool.spaces, None)
        self.restored_names = ("s" if source.is_tabular else "state",)
        self._source, self._pool = source, source.take(source.state_indices)
        self._slots = np.arange(settings.num_envs)

    def reset(self, mask: np.ndarray, seeds: dict[int, int], rng: np.random.Generator) -> None:
        slots = np.flatnonzero(mask)
        states = self._pool[rng.integers(len(self._pool), size=len(slots))]
        if not self._source.params.is_deterministic:
            # Episodes from the same pool entry must not repeat its random transitions.
            states.view(np.uint64)[:, 1] = rng.bit_generator.random_raw(len(states))
        self.env.load_states(slots, states)
        for slot, seed in seeds.items():
            self.env.states[slot] = np.frombuffer(capture_state(self._source.params, self.reference, seed), np.uint8)

    def step(self, actions: np.ndarray, reset_mask: np.ndarray, rng: np.random.Generator) -> None:
        self.env.step_slots(self._slots, actions)
        if reset_mask.any():
            self.reset(reset_mask, {}, rng)

    def get_observations(self) -> np.ndarray:
        return self.env.observations.copy()

    def get_observation(self, slot: int) -> np.ndarray:
        return self.env.observations[slot].copy()

    def restore_reference(self, slot: int) -> Any:
        """Always returns the same object, which caches its rendering resources."""
        if self._source.is_tabular:
            self.reference.s = self.env.observations.item(slot)
        else:
            self.reference.state = self.env.states[slot].view(np.float64)[: len(self.reference.state)].copy()
        return self.reference
