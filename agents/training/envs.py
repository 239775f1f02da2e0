"""The training environment of the reference agents: `make_vec`'s `VectorEnv`, with progress counters."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from gridarena.evaluator.envs.sources import create_task
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.evaluator.suites import load_suite
from gridarena.evaluator.vector import POOL_FIRST_SEED, make_vec
from gridarena.plugins.api import Batch
from gridarena.plugins.errors import TaskError
from gridarena.plugins.hooks import Training
from gridarena.plugins.spaces import Box, Spaces, describe_space, iter_parts
from gridarena.plugins.transforms.encoders import encode_vectors

Observation = Any
"""Batched: an array, or a tuple or dict of them."""

_MAX_OBSERVATION_SIZE = 1024


class Transition(NamedTuple):
    observation: Observation
    """The next observation, which is the final one if the episode ended."""
    reward: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    """Terminated or truncated."""


class TrainingEnv:
    """Resets finished episodes by mask, which keeps final observations batched. `observation` is never a final one."""

    def __init__(self, training: Training, count: int) -> None:
        self._envs = make_vec(training.env, count, autoreset_mode="Disabled", **training.env_kwargs)
        self.num_envs = count
        self.spaces = load_training_suite(training).spaces
        self.action_count = self.spaces.action_count
        self.steps = self.episodes = 0
        self.total_reward = 0.0
        self._seed = training.seed
        self.reset()

    def reset(self) -> None:
        """Start new episodes, with seeds derived from the training's seed and the step count."""
        offset = int(np.random.default_rng([self._seed, self.steps]).integers(1 << 60))
        self.observation: Observation = self._envs.reset(seed=POOL_FIRST_SEED + offset)[0]

    def step(self, actions: np.ndarray) -> Transition:
        next_observation, reward, terminated, truncated, _ = self._envs.step(actions + self.spaces.action_start)
        done = terminated | truncated
        self.observation = self._envs.reset(options={"reset_mask": done})[0] if done.any() else next_observation
        self.steps += self.num_envs
        self.episodes += int(done.sum())
        self.total_reward += float(reward.sum())
        return Transition(next_observation, reward, terminated, done)


def load_training_suite(training: Training) -> Suite:
    """Return a suite of one seed, for the task's spaces and family."""
    suite = load_suite(create_task(training.env, training.env_kwargs), [0])
    if not suite.spaces.has_grid_image and max(prod(part.shape) for part in suite.spaces.parts) > _MAX_OBSERVATION_SIZE:
        raise TaskError(
            f"The observations of {training.env} are too large for the reference agents, which read no pixels."
        )
    if isinstance(action_space := suite.spaces.action, Box) and action_space.is_integer:
        raise TaskError(
            f"The actions of {training.env} are {describe_space(action_space)}, and the reference agents train only "
            "on Discrete or continuous ones."
        )
    return suite


def encode_observations(observation: Observation, spaces: Spaces) -> np.ndarray:
    """For a task other than Minigrid's: a flat float32 row for each environment, with discrete parts one-hot."""
    parts = list(iter_parts(observation, spaces.observation))
    batch = Batch(spaces, parts, [], np.arange(len(parts[0])), np.zeros(len(parts[0]), bool))
    return encode_vectors(batch)


def encode_missions(observation: Observation, vocabulary: Vocabulary) -> np.ndarray:
    texts = observation["mission"]
    if texts.count(texts[0]) == len(texts):  # The usual case, and much faster.
        return np.full(len(texts), vocabulary.encode(texts[0]))
    return np.fromiter(map(vocabulary.encode, texts), np.int64)
