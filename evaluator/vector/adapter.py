"""Adapts the kernels of any family to Gymnasium's `VectorEnv`. Autoreset is implemented here and nowhere else."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

from gridarena.evaluator.envs.base import VectorBackend
from gridarena.evaluator.envs.suite import Suite, VectorSettings
from gridarena.plugins.spaces import Spaces

_CONSTANT_NAMES = ("action_space", "metadata", "observation_space", "render_mode", "spec")


def make_vector_env(pool: Suite, settings: VectorSettings) -> VectorEnv:
    """Use the kernels where they support the task and the settings, and otherwise Gymnasium's `SyncVectorEnv`."""
    if backend := pool.family.make_vector_backend(pool, settings):
        return KernelVectorEnv(backend, pool.spaces, settings)
    make = partial(pool.family.make_reference_env, pool.task, settings.view, render=settings.renders)
    return SyncVectorEnv([make] * settings.num_envs, copy=settings.copy, autoreset_mode=settings.autoreset_mode)


class KernelVectorEnv(VectorEnv):
    """Has the interface of a `SyncVectorEnv`, except that attributes are read-only and limited to the kernel state."""

    def __init__(self, backend: VectorBackend, spaces: Spaces, settings: VectorSettings) -> None:
        self._backend, self._spaces, self._mode = backend, spaces, settings.autoreset_mode
        self._action_shape, self._has_reset = (settings.num_envs, *spaces.action.shape), False
        reference = backend.reference
        self.num_envs, self.render_mode = settings.num_envs, reference.render_mode
        self.metadata = reference.metadata | {"autoreset_mode": self._mode}
        self.single_observation_space, self.single_action_space = reference.observation_space, reference.action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @cached_property
    def observation_space(self) -> Space:  # type: ignore[override]
        """Lazy, since Gymnasium copies Minigrid's mission space once for each sub-environment."""
        return batch_space(self.single_observation_space, self.num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = options or {}
        if (unknown := options.keys() - {"reset_mask"}) and not self._backend.ignores_reset_options:
            raise ValueError(
                f"The kernels support only options['reset_mask'], got {min(unknown)!r}. "
                "Pass start_pool=None to make_vec."
            )
        mask = np.array(options.get("reset_mask", np.ones(self.num_envs)), bool)
        if mask.shape != (self.num_envs,):
            raise ValueError(f"options['reset_mask'] must have shape ({self.num_envs},), got {mask.shape}.")
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int | np.integer) else seed
        if seeds is not None and len(seeds) != self.num_envs:
            raise ValueError(f"seed must be an integer or have length {self.num_envs}, got length {len(seeds)}.")
        if not self._has_reset and not mask.all():
            raise ResetNeeded("Call reset without options['reset_mask'] first.")
        self._has_reset, seed_by_slot = True, {}
        if seeds is not None:
            seed_by_slot = {slot: int(value) for slot, value in enumerate(seeds) if value is not None and mask[slot]}
            if seeds[0] is not None:
                super().reset(seed=int(seeds[0]))
        self._backend.reset(mask, seed_by_slot, self.np_random)
        return self._backend.get_observations(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        backend, env, info = self._backend, self._backend.env, {}
        done = env.terminated | env.truncated
        if not self._has_reset or (self._mode == AutoresetMode.DISABLED and done.any()):
            raise ResetNeeded("Call reset before stepping a sub-environment that has ended or was never reset.")
        backend.step(self._validate_actions(actions), done, self.np_random)
        rewards, terminated, truncated = env.rewards.copy(), env.terminated.copy(), env.truncated.copy()
        if self._mode == AutoresetMode.SAME_STEP and (done := terminated | truncated).any():
            final_observations = np.full(self.num_envs, None)
            for slot in np.flatnonzero(done).tolist():
                final_observations[slot] = backend.get_observation(slot)
            info = {"final_obs": final_observations, "_final_obs": done, "final_info": {}, "_final_info": done}
            backend.reset(done, {}, self.np_random)
        return backend.get_observations(), rewards, terminated, truncated, info

    def _validate_actions(self, values: Any) -> np.ndarray:
        """The kernels index tables with an action, and do not check bounds."""
        spaces = self._spaces
        actions = np.asarray(values).astype(spaces.action.dtype, order="C", casting="same_kind", copy=False)
        if actions.shape != self._action_shape:
            raise ValueError(f"actions must have shape {self._action_shape}, got {actions.shape}.")
        if not spaces.has_array_actions and actions.view(np.uint64).max() >= spaces.max_actions:
            value = actions[actions.view(np.uint64).argmax()]
            raise ValueError(f"actions must be from 0 to {spaces.max_actions - 1}, got {value}.")
        return actions

    def close_extras(self, **kwargs: Any) -> None:
        self._backend.close()

    def render(self) -> tuple[Any, ...]:
        if not self.render_mode:
            raise ValueError('render_mode is None. To render, pass render_mode="rgb_array" to make_vec.')
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """For each sub-environment, return the attribute `name`, or the result of calling it."""
        backend = self._backend
        constant_names, restored_names = _CONSTANT_NAMES + backend.constant_names, ("render", *backend.restored_names)
        if name in constant_names:
            return (getattr(backend.reference.unwrapped, name),) * self.num_envs
        if name not in restored_names:
            # A restored environment has its other attributes from an unrelated episode.
            available = ", ".join(sorted(constant_names + restored_names))
            raise AttributeError(f"The kernels do not keep {name}. The available names are {available}.")
        if not self._has_reset:
            raise ResetNeeded(f"Call reset before reading {name}.")
        values = (getattr(backend.restore_reference(slot), name) for slot in range(self.num_envs))
        return tuple(value(*args, **kwargs) if callable(value) else value for value in values)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        raise AttributeError(f"{name} cannot be set on the kernels. Pass it as an argument of the task instead.")
