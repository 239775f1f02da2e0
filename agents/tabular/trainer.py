"""Epsilon-greedy tabular Q-learning, on Minigrid's observations or on discrete states."""

import json
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from gridarena.agents.training.envs import Observation, TrainingEnv, Transition, encode_missions, load_training_suite
from gridarena.agents.training.learner import Count, Fraction, Learner, Size, State, Weight, parse_settings
from gridarena.agents.training.run import run_training
from gridarena.evaluator.devices import check_device
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.evaluator.kernels.row_table import RowTable, pad_to_words
from gridarena.plugins.errors import OptionError, TaskError
from gridarena.plugins.hooks import Training
from gridarena.plugins.loaders.tables import MAX_KEY_BYTES, write_table
from gridarena.plugins.spaces import Discrete


@dataclass(frozen=True)
class Settings:
    steps: Count = 10_000_000
    envs: Size = 512
    learning_rate: Fraction = 0.5  # Falls to zero.
    gamma: Fraction = 0.95
    epsilon_start: Fraction = 0.3
    epsilon_end: Fraction = 0.0
    # Partial observations alias many states of a large grid, and one-step targets average their values.
    lookahead: Size = 1  # The n of n-step targets, which follow greedy actions only.
    initial_value: Weight = 1.0  # Optimistic, so that every action is tried.
    clip_rewards: bool = True  # Minigrid's reward depends on the step count, which is not observed.
    validations: Count = 30


_REFERENCE_ENV_DEFAULTS = Settings(steps=200_000, envs=16)
_DISCRETE_DEFAULTS = Settings(envs=128, learning_rate=0.2, gamma=0.99, epsilon_end=0.3, clip_rewards=False)


class DiscreteQTable:
    """Action values for a `Discrete` observation space."""

    def __init__(self, states: Discrete, actions: int, initial_value: float) -> None:
        self.values, self._first_state = np.full((states.n, actions), initial_value, np.float32), states.start

    def get_rows(self, observation: np.ndarray) -> np.ndarray:
        return observation - self._first_state

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        safetensors.numpy.save_file(self.get_state(), path, metadata)

    def get_state(self) -> State:
        return {"values": self.values}

    def set_state(self, state: State) -> None:
        self.values = state["values"].copy()


class MinigridQTable:
    """Action values by image, direction and mission. It grows by a row for each new observation."""

    def __init__(self, image_shape: tuple[int, ...], actions: int, initial_value: float) -> None:
        self.values = np.empty((0, actions), np.float32)
        self._initial_value, self._shape, self._size = initial_value, image_shape, prod(image_shape)
        # A key is the image, one byte for the direction, padding, and four bytes for the mission.
        self._key_bytes = pad_to_words(self._size + 5)
        self._keys, self._missions = RowTable(self._key_bytes // 8), Vocabulary()

    def get_rows(self, observation: Observation) -> np.ndarray:
        count = len(observation["image"])
        keys = np.zeros((count, self._key_bytes), np.uint8)
        keys[:, : self._size] = observation["image"].reshape(count, -1)
        keys[:, self._size] = observation["direction"]
        keys.view(np.int32)[:, -1] = encode_missions(observation, self._missions)
        rows, _ = self._keys.add_rows(keys.view(np.uint64))
        if self._keys.count * self._key_bytes > MAX_KEY_BYTES:
            raise TaskError(f"The task has over {self._keys.count:,} observations, too many for a table. Train lstm.")
        if self._keys.count > len(self.values):
            self.values = np.pad(self.values, ((0, self._keys.count), (0, 0)), constant_values=self._initial_value)
        return rows

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        keys = self._keys.rows[: self._keys.count].view(np.uint8)
        write_table(
            path,
            keys[:, : self._size].reshape(-1, *self._shape),
            self.values[: len(keys)],
            directions=keys[:, self._size],
            missions=[self._missions.texts[index] for index in keys.view(np.int32)[:, -1].tolist()],
            metadata=metadata,
        )

    def get_state(self) -> State:
        keys = self._keys.rows[: self._keys.count]
        missions = np.frombuffer(json.dumps(self._missions.texts).encode(), np.uint8)
        return {"keys": keys, "values": self.values, "missions": missions}

    def set_state(self, state: State) -> None:
        self._keys.add_rows(state["keys"])
        self.values = state["values"].copy()
        self._missions = Vocabulary(json.loads(state["missions"].tobytes()))


class Experience(NamedTuple):
    rows: np.ndarray
    actions: np.ndarray
    is_greedy: np.ndarray
    step: Transition
    next_rows: np.ndarray


class TabularLearner(Learner):
    agent = "tabular"
    settings: Settings

    def __init__(self, training: Training) -> None:
        check_device(training.device)
        if training.device == "cuda":
            raise OptionError("The agent tabular learns on the CPU. Use --device cpu or auto.")
        suite = load_training_suite(training)
        spaces, defaults = suite.spaces, Settings() if suite.has_kernel else _REFERENCE_ENV_DEFAULTS
        if not spaces.has_grid_image:
            if not isinstance(spaces.observation, Discrete) or spaces.has_array_actions:
                raise TaskError(f"The agent tabular needs discrete states and actions, which {training.env} lacks.")
            defaults = replace(_DISCRETE_DEFAULTS, steps=min(_DISCRETE_DEFAULTS.steps, defaults.steps))
        self.settings = settings = parse_settings(defaults, training.settings, {})
        self.rng = np.random.default_rng(training.seed)
        self.envs = TrainingEnv(training, settings.envs)
        self.table: MinigridQTable | DiscreteQTable = (
            DiscreteQTable(spaces.observation, spaces.action_count, settings.initial_value)
            if isinstance(spaces.observation, Discrete)
            else MinigridQTable(spaces.parts[0].shape, spaces.action_count, settings.initial_value)
        )

    def learn(self) -> None:
        settings, table = self.settings, self.table
        experiences = [self._collect_step() for _ in range(settings.lookahead)]
        learning_rate = settings.learning_rate * (1 - self.progress)
        targets, next_is_greedy = np.zeros(settings.envs), np.zeros(settings.envs, bool)
        for rows, actions, is_greedy, step, next_rows in reversed(experiences):
            next_values = np.where(next_is_greedy & ~step.done, targets, table.values[next_rows].max(axis=1))
            rewards = np.sign(step.reward) if settings.clip_rewards else step.reward
            targets, next_is_greedy = rewards + settings.gamma * ~step.terminated * next_values, is_greedy
            table.values[rows, actions] += learning_rate * (targets - table.values[rows, actions])

    def _collect_step(self) -> Experience:
        rows = self.table.get_rows(self.envs.observation)
        values = self.table.values[rows]
        actions = self._select_actions(values)
        step = self.envs.step(actions)
        return Experience(rows, actions, actions == values.argmax(axis=1), step, self.table.get_rows(step.observation))

    def _select_actions(self, values: np.ndarray) -> np.ndarray:
        epsilon = np.interp(self.progress, (0, 1), (self.settings.epsilon_start, self.settings.epsilon_end))
        is_exploring = self.rng.random(len(values)) < epsilon
        return np.where(is_exploring, self.rng.integers(values.shape[1], size=len(values)), values.argmax(axis=1))

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        self.table.save(path, metadata)

    def get_state(self) -> State:
        return self.table.get_state()

    def set_state(self, state: State) -> None:
        self.table.set_state(state)


def train(training: Training) -> None:
    run_training(training, TabularLearner(training))
