"""The `VectorBackend` on Minigrid's kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.utils.seeding import np_random

from gridarena.evaluator.envs.base import VectorBackend
from gridarena.evaluator.envs.minigrid.capture import capture_state, restore_env, restore_rng_state
from gridarena.evaluator.envs.minigrid.env import MinigridKernelEnv, MinigridStates
from gridarena.evaluator.envs.minigrid.kernels import step_or_resample
from gridarena.evaluator.envs.suite import VectorSettings
from gridarena.evaluator.envs.task import Vocabulary

_NO_ACTIONS = np.empty(0, np.int64)


class MinigridVectorBackend(VectorBackend):
    """New episodes sample a pool of initial states, since Minigrid's reset takes as long as a thousand kernel steps."""

    env: MinigridKernelEnv
    ignores_reset_options = True
    constant_names = ("actions", "agent_view_size", "height", "highlight", "see_through_walls", "tile_size", "width")
    restored_names = (
        *("agent_dir", "agent_pos", "carrying", "dir_vec", "front_pos", "grid", "max_steps", "mission", "step_count"),
        *("agent_sees", "gen_obs", "get_frame", "hash", "in_view", "pprint_grid", "steps_remaining"),
    )

    def __init__(self, reference: Any, pool: MinigridStates, settings: VectorSettings) -> None:
        self.reference, self._uses_pool, self._copy = reference, settings.uses_pool, settings.copy
        states = np.zeros((settings.num_envs, pool.state_bytes), np.uint8)
        self.env = env = MinigridKernelEnv(pool.params, states, view=settings.view)
        self._vocabulary, self._texts = Vocabulary(pool.missions), np.empty(0, object)
        self._missions: tuple[str, ...] = ()
        self._rngs: dict[int, np.random.Generator] = {}
        """Without a pool, the generator of each slot's reference episodes."""
        self._rng_counters = np.random.SeedSequence().generate_state(settings.num_envs, np.uint64)
        self._pool_indices = pool.state_indices if settings.uses_pool else pool.state_indices[:0]
        self._kernel: Callable[..., None] = partial(
            step_or_resample,
            *(*env.kernel_arguments, env.missions, env.rewards, env.terminated, env.truncated, env.lengths),
            *(self._rng_counters, pool.take(np.arange(len(pool))), pool.mission_indices),
        )
        self._shards = list(pairwise(np.linspace(0, settings.num_envs, settings.threads + 1, dtype=int).tolist()))
        self._executor = ThreadPoolExecutor(settings.threads)

    def reset(self, mask: np.ndarray, seeds: dict[int, int], rng: np.random.Generator) -> None:
        if seeds:
            for slot, seed in seeds.items():
                self._rng_counters[slot] = seed
                self._generate_state(slot, np_random(seed)[0])
            is_seeded = np.isin(np.arange(len(mask)), list(seeds))
            self._run_kernel(self._pool_indices[:0], _NO_ACTIONS, is_seeded)
            mask = mask & ~is_seeded
        self.step(_NO_ACTIONS, mask, rng)

    def step(self, actions: np.ndarray, reset_mask: np.ndarray, rng: np.random.Generator) -> None:
        if not self._uses_pool:
            for slot in np.flatnonzero(reset_mask).tolist():
                self._generate_state(slot, self._resume_rng(slot))
        self._run_kernel(self._pool_indices, actions, reset_mask)

    def _run_kernel(self, *arguments: np.ndarray) -> None:
        futures = [self._executor.submit(self._kernel, *arguments, *shard) for shard in self._shards[1:]]
        self._kernel(*arguments, *self._shards[0])
        for future in futures:
            future.result()

    def _resume_rng(self, slot: int) -> np.random.Generator:
        if slot not in self._rngs:
            return np_random()[0]
        if not self.env.params.is_deterministic:
            self._rngs[slot].bit_generator.state = restore_rng_state(self.env.states[slot])
        return self._rngs[slot]

    def _generate_state(self, slot: int, rng: np.random.Generator) -> None:
        reference = self.reference.unwrapped
        reference.np_random = rng
        reference.reset()
        self.env.states[slot] = np.frombuffer(capture_state(self.env.params, reference), np.uint8)
        self.env.missions[slot] = self._vocabulary.encode(reference.mission)
        if not self._uses_pool:
            self._rngs[slot] = rng

    def get_observations(self) -> dict[str, Any]:
        env, texts = self.env, self._vocabulary.texts
        if len(texts) > 1 or not self._missions:
            if len(self._texts) != len(texts):
                self._texts = np.array(texts, object)
            self._missions = tuple(self._texts[env.missions].tolist())
        images = env.images.copy() if self._copy else env.images
        return {"image": images, "direction": env.directions.astype(np.int64), "mission": self._missions}

    def get_observation(self, slot: int) -> dict[str, Any]:
        env = self.env
        mission = self._vocabulary.texts[env.missions[slot]]
        return {"image": env.images[slot].copy(), "direction": env.directions.item(slot), "mission": mission}

    def restore_reference(self, slot: int) -> Any:
        env = restore_env(self.reference.unwrapped, self.env.params, self.env.states[slot])
        env.mission, env.step_count = self._vocabulary.texts[self.env.missions[slot]], self.env.lengths.item(slot)
        return env

    def close(self) -> None:
        self._executor.shutdown()
