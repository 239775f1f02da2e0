"""The wrappers that transform the observations and actions of `make_vec`, in all three autoreset modes."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, Space
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate

from gridarena.plugins.errors import OptionError
from gridarena.plugins.spaces import Spaces
from gridarena.plugins.transforms.arrays import map_arrays
from gridarena.plugins.transforms.pipeline import Transform


class _ForwardingWrapper(VectorWrapper):
    """Forwards the three methods that Gymnasium's wrappers hide."""

    env: Any

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.env.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.env.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        self.env.set_attr(name, values)


class TransformObservations(_ForwardingWrapper):
    """Applies a transform, whose frame stack, if it has one, must be its last step."""

    def __init__(self, env: VectorEnv, transform: Transform, frame_space: Space) -> None:
        super().__init__(env)
        self._transform, stack = transform, transform.frame_stack
        self.single_observation_space = batch_space(frame_space, stack.size) if stack else frame_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._resets_in_same_step = env.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
        self._ended = np.zeros(self.num_envs, bool)
        self._history: Any = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        is_running = ~np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        observations, info = self.env.reset(seed=seed, options=options)
        self._ended &= is_running
        previous_history, self._history = self._history, None
        inputs = self._apply_transform(observations, None)
        if previous_history is not None:

            def restore_running(previous: np.ndarray, history: np.ndarray, stacks: np.ndarray) -> None:
                history[is_running] = stacks[is_running] = previous[is_running]

            map_arrays(restore_running, previous_history, self._history, inputs)
        return inputs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        ended = terminated | truncated
        if "final_obs" in info:
            self._transform_final_observations(info["final_obs"], np.flatnonzero(ended))
        is_first, self._ended = ended if self._resets_in_same_step else self._ended, ended
        return self._apply_transform(observations, is_first), rewards, terminated, truncated, info

    def _apply_transform(self, observations: Any, is_first: np.ndarray | None) -> Any:
        if self._transform.takes_single_observations:
            observations = list(iterate(self.env.observation_space, observations))
        inputs, self._history = self._transform.apply(observations, self._history, is_first)
        return inputs

    def _transform_final_observations(self, observations: np.ndarray, indices: np.ndarray) -> None:
        history = None if self._history is None else map_arrays(itemgetter(indices), self._history)
        inputs, _ = self._transform.apply(list(observations[indices]), history)
        for row, index in enumerate(indices.tolist()):
            observations[index] = map_arrays(itemgetter(row), inputs)


class MapActions(_ForwardingWrapper):
    def __init__(self, env: VectorEnv, action_map: Sequence[int], spaces: Spaces) -> None:
        if spaces.has_array_actions or max(action_map) >= spaces.max_actions:
            valid = "continuous" if spaces.has_array_actions else f"0 to {spaces.max_actions - 1}"
            raise OptionError(f"action_map cannot be {list(action_map)}: the task's actions are {valid}.")
        super().__init__(env)
        self._action_map = np.array(action_map)
        self.single_action_space = Discrete(len(action_map))
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = np.asarray(actions)
        if actions.min() < 0 or actions.max() >= len(self._action_map):
            raise ValueError(f"actions must be from 0 to {len(self._action_map) - 1}, got {actions}.")
        return self.env.step(self._action_map[actions])
