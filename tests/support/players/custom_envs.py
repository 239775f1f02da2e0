"""Environments as course staff write them, and the plain loop that defines their scores."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces

shared_rng = np.random.default_rng()


class Walk(gymnasium.Env):
    """Has no time limit, and truncates itself."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=6):
        self.length = length

    def sample_noise(self):
        return self.np_random.normal()

    def observe(self):
        return np.array([self.position, self.step_count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.sample_noise(), 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position += float(np.ravel(action) @ np.arange(1, np.size(action) + 1)) - 0.5 + self.sample_noise()
        self.step_count += 1
        return self.observe(), -abs(self.position), False, self.step_count == self.length, {}


class GlobalWalk(Walk):
    def sample_noise(self):
        return random.random() + np.random.normal()


class SelfSeedingWalk(GlobalWalk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)


class ModuleWalk(Walk):
    def sample_noise(self):
        return shared_rng.normal()

    def reset(self, *, seed=None, options=None):
        global shared_rng
        shared_rng = np.random.default_rng(seed)
        return super().reset(seed=seed)


class LateWalk(Walk):
    """Draws from `random` only after more steps than a trial episode has."""

    def __init__(self):
        super().__init__(120)

    def sample_noise(self):
        return random.random() if getattr(self, "step_count", 0) == 110 else 0.0


class OffsetWalk(Walk):
    observation_space, action_space = spaces.Discrete(5, start=-2), spaces.Discrete(3, start=-1)

    def observe(self):
        return int(np.clip(round(self.position), -2, 2))


class MultiDiscreteWalk(Walk):
    observation_space, action_space = spaces.MultiDiscrete([5, 7]), spaces.MultiDiscrete([2, 3])

    def observe(self):
        return np.array([round(self.position) % 5, self.step_count])


class MultiBinaryWalk(Walk):
    observation_space, action_space = spaces.MultiBinary(3), spaces.MultiBinary(2)

    def observe(self):
        return np.array([self.position > 0, self.position > 2, self.step_count % 2], np.int8)


def run_plain_loop(env, select_action, seeds):
    """Return each episode's return. The agent's own draws must not reach the task, so `select_action` makes none."""
    returns = []
    for seed in seeds:
        random.seed(seed)
        np.random.seed(seed)
        (observation, _), total, is_done = env.reset(seed=seed), 0.0, False
        while not is_done:
            observation, reward, terminated, truncated, _ = env.step(select_action(observation))
            total, is_done = total + reward, terminated or truncated
        returns.append(total)
    return returns


def list_returns(result):
    return [episode.total_reward for episode in result.episodes]
