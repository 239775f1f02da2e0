"""A Gymnasium vector environment as Stable-Baselines3's `VecEnv`."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from gridarena.plugins.transforms.env_layers import DESCRIPTION_ATTRIBUTE


class Sb3VecEnv(VecEnv):
    """Behaves as a `DummyVecEnv` of environments wrapped in `Monitor`. `envs` must use same-step autoreset."""

    def __init__(self, envs: Any) -> None:
        self.env, self._list_info_env = envs, DictInfoToList(envs)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        setattr(self, DESCRIPTION_ATTRIBUTE, getattr(envs, DESCRIPTION_ATTRIBUTE))
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)
        self._start_time = time.time()

    def reset(self) -> Any:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("These environments are reset together, so set_options takes one dict for all of them.")
        observations, self.reset_infos = self._list_info_env.reset(seed=self._seeds, options=self._options[0] or None)  # type: ignore[arg-type]
        self._reset_seeds()
        self._reset_options()
        self._returns[:] = self._lengths[:] = 0
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self._list_info_env.step(self._actions)
        self._returns += rewards
        self._lengths += 1
        done, is_time_limit = terminated | truncated, (truncated & ~terminated).tolist()
        for index in np.flatnonzero(done).tolist():
            self.reset_infos[index] = reset_info = infos[index]
            infos[index] = reset_info.pop("final_info", {}) | {
                "terminal_observation": reset_info.pop("final_obs"),
                "episode": self._finish_episode(index),
            }
        # Stable-Baselines3 bootstraps from the final observation of an episode that was truncated and not terminated.
        for info, flag in zip(infos, is_time_limit, strict=True):
            info["TimeLimit.truncated"] = flag
        return observations, rewards.astype(np.float32), done, infos

    def _finish_episode(self, index: int) -> dict[str, float]:
        episode_return, length = self._returns.item(index), self._lengths.item(index)
        self._returns[index] = self._lengths[index] = 0
        return {"r": round(episode_return, 6), "l": length, "t": round(time.time() - self._start_time, 6)}

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.env.render())

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in ("observation_space", "action_space"):
            return [getattr(self, attr_name) for _ in self._get_indices(indices)]
        if envs := self._get_reference_envs(indices):
            return [env.get_wrapper_attr(attr_name) for env in envs]
        return self._select(self.env.get_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if not (envs := self._get_reference_envs(indices)):
            self.env.set_attr(attr_name, value)
        for env in envs:
            env.set_wrapper_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if envs := self._get_reference_envs(indices):
            return [env.get_wrapper_attr(method_name)(*args, **kwargs) for env in envs]
        return self._select(self.env.call(method_name, *args, **kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _get_reference_envs(self, indices: VecEnvIndices) -> list[Any]:
        """Empty on the kernels. Reference environments are mutable, so calls must reach only those at `indices`."""
        envs = getattr(self.env.unwrapped, "envs", None)
        return self._select(envs, indices) if envs else []

    def _select(self, values: Sequence[Any], indices: VecEnvIndices) -> list[Any]:
        return [values[index] for index in self._get_indices(indices)]
