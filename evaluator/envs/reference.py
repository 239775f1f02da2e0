"""The `BatchedEnv` for a task of any family that has no kernel: one reference environment for each episode."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gridarena.evaluator.envs.base import BatchedEnv, Observations, StepResult
from gridarena.evaluator.envs.factory import make_env, reset_env
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.plugins.errors import AgentError, TaskError
from gridarena.plugins.spaces import Discrete, MultiDiscrete, Part, Spaces, describe_space

_MAX_PROBE_STEPS = 100_000


class ReferenceEpisode(NamedTuple):
    env: Any
    first_observation: Any
    first_info: dict[str, Any]
    classify: Callable[[float, bool, dict[str, Any]], int]
    """Maps the return, `terminated` and the last step's `info` to the outcome."""


class ReferenceEnv(BatchedEnv):
    """Every episode gets a new environment, since Box2D and some BabyAI levels carry state across a reset.

    Args:
        task: Named in error messages.
        seeds: The seed of each slot.
        start_episode: Makes an environment, and resets it with a seed.
        stack: Converts episodes and their observations to arrays. It also receives the step count, for errors.
        action_start: The environment's action for the index 0.
    """

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        start_episode: Callable[[int], ReferenceEpisode],
        stack: Callable[[list[ReferenceEpisode], list[Any], int], Observations],
        action_start: int = 0,
    ) -> None:
        super().__init__(len(seeds))
        self._task, self._seeds, self._start_episode, self._stack = task, seeds, start_episode, stack
        self.episodes: dict[int, ReferenceEpisode] = {}
        """By slot, the episodes of the last reset."""
        self._action_start = action_start
        self._observations: dict[int, Any] = {}
        self._infos: dict[int, dict[str, Any]] = {}

    def _reset_active(self) -> Observations:
        self._clear_statistics(self.active)
        self.episodes.clear()
        self.episodes |= {slot: self._start_episode(self._seeds[slot]) for slot in self.active.tolist()}
        self._observations = {slot: episode.first_observation for slot, episode in self.episodes.items()}
        self._infos = {slot: episode.first_info for slot, episode in self.episodes.items()}
        observations = self.observe()
        self._empty_observations = [part[:0] for part in observations]
        return observations

    def observe(self, slots: np.ndarray | None = None) -> Observations:
        if not (indices := (self.active if slots is None else slots).tolist()):
            return self._empty_observations
        episodes, observations = self.episodes, self._observations
        return self._stack([episodes[i] for i in indices], [observations[i] for i in indices], self.step_count)

    def list_infos(self) -> list[dict[str, Any]]:
        """Return the whole latest `info` of each active episode."""
        return [self._infos[slot] for slot in self.active.tolist()]

    def step(self, actions: np.ndarray) -> StepResult:
        self.step_count += 1
        episodes, observations, rewards, any_ended = self.episodes, self._observations, self.rewards, False
        if self._action_start:
            actions = actions + self._action_start
        # An environment may modify an array, or keep a reference to it.
        rows = actions.copy() if actions.ndim > 1 or actions.dtype.kind == "f" else actions.tolist()
        for slot, action in zip(self.active.tolist(), rows, strict=True):
            env = episodes[slot].env
            try:
                observations[slot], reward, terminated, truncated, info = env.step(action)
                rewards[slot] = reward = float(reward)
                self._infos[slot] = info
            except Exception as error:
                raise self._make_step_error(env, action, error) from error
            if reward:
                self.returns[slot] += reward
            if terminated or truncated:
                self._end_episode(slot, bool(terminated), bool(truncated), info)
                any_ended = True
        if any_ended:
            self._remove_ended()
        # Final observations are not converted: no policy reads them, so an invalid one must not fail the run.
        return self.observe(), rewards, self.terminated, self.truncated

    def _end_episode(self, slot: int, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        episode, episode_return = self.episodes[slot], self.returns.item(slot)
        if not math.isfinite(episode_return):
            raise TaskError(f"{self._task.env} gave a reward that is NaN or infinite, so there is no score.")
        self.terminated[slot], self.truncated[slot], self.lengths[slot] = terminated, truncated, self.step_count
        self.outcomes[slot] = episode.classify(episode_return, terminated, info)
        episode.env.close()

    def _make_step_error(self, env: Any, action: Any, error: Exception) -> Exception:
        if isinstance(action, int) and not env.action_space.contains(action):
            return AgentError(f"at step {self.step_count} it chose action {action}, which the task lacks.")
        return TaskError(f"{self._task.env} itself failed at step {self.step_count}. {type(error).__name__}: {error}")


def stack_observations(values: Sequence[Any], space: Part, env_id: str, step_count: int) -> np.ndarray:
    """Return one row for each value. Raises `TaskError` if the space's shape or dtype cannot represent a value."""
    try:
        return _convert_rows(np.array(values), space)
    except (TypeError, ValueError) as error:
        raise TaskError(
            f"At step {step_count}, {env_id} gave an observation that is not of its space {describe_space(space)}: "
            f"{error}. Correct its observation_space, or the observations that it returns."
        ) from error


def _convert_rows(rows: np.ndarray, space: Part) -> np.ndarray:
    if rows.shape[1:] != space.shape:
        if [size for size in rows.shape[1:] if size != 1] != [size for size in space.shape if size != 1]:
            raise ValueError(f"it has the shape {list(rows.shape[1:])}")
        rows = rows.reshape(len(rows), *space.shape)
    if rows.dtype != space.dtype:
        if rows.dtype.kind not in "biuf":
            raise TypeError(f"it has the dtype {rows.dtype}")
        with np.errstate(all="ignore"):
            converted = rows.astype(space.dtype)
        is_preserved = converted == rows
        if rows.dtype.kind == "f" and space.dtype in ("float32", "float64"):
            # Gymnasium's vector environments round to float32 too, so only overflow is an error.
            is_preserved = np.isfinite(converted) == np.isfinite(rows)
        if not is_preserved.all():
            raise ValueError(f"the dtype {space.dtype} cannot hold its value {rows[~is_preserved][0]}")
        rows = converted
    if isinstance(space, Discrete) and (is_outside := (rows < space.start) | (rows >= space.start + space.n)).any():
        raise ValueError(f"its value {rows[is_outside][0]} is not from {space.start} to {space.start + space.n - 1}")
    if isinstance(space, MultiDiscrete):
        values = rows.reshape(len(rows), -1)
        if (is_outside := ((values < space.low) | (values > space.high)).any(axis=1)).any():
            raise ValueError(f"its value {values[is_outside][0].tolist()} is out of range")
    return rows


def sample_random_actions(spaces: Spaces, rng: np.random.Generator, count: int) -> np.ndarray:
    """Return actions as a `BatchedEnv` takes them."""
    actions = spaces.action.sample(rng, count) - spaces.action_start
    return actions.astype(spaces.action.dtype).reshape(count, *spaces.action.shape)


def has_success_criterion(suite: Suite) -> bool:
    """Whether the task defines success, which ranking by the success rate requires.

    Without a threshold or a rule of its family, the last step of a random episode must report `is_success`.
    """
    with make_env(suite.task) as env:
        reset_env(env, 0)
        if suite.reward_threshold is not None or suite.family.has_success_state(suite.task, env):
            return True
        rng = np.random.default_rng(0)
        for _ in range(_MAX_PROBE_STEPS):
            (action,) = sample_random_actions(suite.spaces, rng, 1)
            *_, terminated, truncated, info = env.step(suite.spaces.to_env_action(action))
            if terminated or truncated:
                break
        return "is_success" in info
