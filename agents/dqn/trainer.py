"""Deep Q-learning with a replay buffer, epsilon-greedy exploration and soft target updates."""

import json
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from gridarena.agents.dqn.reader import get_default_options
from gridarena.agents.training.envs import Observation, TrainingEnv, encode_observations, load_training_suite
from gridarena.agents.training.learner import (
    Count,
    CountBasedBonus,
    CountOrZero,
    Fraction,
    Learner,
    Positive,
    Size,
    State,
    Weight,
    parse_settings,
)
from gridarena.agents.training.neural import get_torch_state, init_torch, set_torch_state, step_optimiser
from gridarena.agents.training.run import run_training
from gridarena.plugins.errors import OptionError, TaskError
from gridarena.plugins.hooks import Training


@dataclass(frozen=True)
class Settings:
    steps: Count = 1_000_000
    episodes: CountOrZero = 0  # If set, the training also ends after this many.
    envs: Size = 128  # Parallel environments. Each vector step is followed by one update.
    warm_up: CountOrZero = 200_000  # Random steps before the first update.
    buffer: Count = 200_000
    batch: Size = 128
    learning_rate: Positive = 1e-3
    anneal: bool = True  # The learning rate falls to zero.
    gamma: Fraction = 0.95
    tau: Fraction = 0.1
    epsilon_start: Fraction = 1.0
    epsilon_end: Fraction = 0.05
    epsilon_steps: Count = 100_000
    double: bool = True
    # Partial observations alias many states. One-step targets average their values, and the greedy policy then
    # loops. N-step targets along greedy actions reduce that bias.
    lookahead: Size = 8
    rewarded_share: Fraction = 0.03  # The fraction of each batch that is sampled from rewarded transitions.
    clip_rewards: bool = True  # Minigrid's reward depends on the step count, which is not observed.
    novelty: Weight = 0.0  # The exploration bonus for a new image. Large grids need about 0.1.
    standardise: bool = True  # Standardise the input with the warm-up's statistics.
    validations: Count = 40
    threads: Size = 1


# The published recipe, with our additions disabled. Its episode limit is reached long before its step limit.
_COURSE = Settings(
    steps=1_000_000_000,
    episodes=1500,
    envs=1,
    warm_up=256,
    buffer=100_000,
    batch=256,
    learning_rate=1e-3,
    anneal=False,
    gamma=0.9,
    tau=1e-3,
    epsilon_start=1.0,
    epsilon_end=0.3,
    epsilon_steps=100_000,
    double=False,
    lookahead=1,
    rewarded_share=0,
    clip_rewards=False,
    standardise=False,
)
PRESETS = {"course": _COURSE}

# Other tasks have dense rewards and full observability, so they need more updates and less exploration.
_GYMNASIUM_DEFAULTS = Settings(
    steps=400_000,
    envs=8,
    warm_up=5000,
    gamma=0.99,
    tau=0.01,
    lookahead=3,
    rewarded_share=0,
    clip_rewards=False,
    validations=20,
)


class ReplayBuffer:
    """A ring buffer of transitions. Each step adds `num_envs` rows, so an episode's rows have that stride."""

    def __init__(self, capacity: int, num_envs: int, example: np.ndarray) -> None:
        """`example` is one network input. The columns' names are keys in .resume files."""
        self.capacity, self.num_envs, self.added_count = capacity, num_envs, 0
        self.columns: dict[str, np.ndarray] = {
            "image": np.zeros((capacity, example.size), example.dtype),
            "action": np.zeros(capacity, np.int64),
            "reward": np.zeros(capacity, np.float32),
            "next_image": np.zeros((capacity, example.size), example.dtype),
            "terminated": np.zeros(capacity, bool),
            # Whether the row continues its episode's previous row with a greedy action.
            "follows": np.zeros(capacity, bool),
        }

    def __len__(self) -> int:
        return min(self.added_count, self.capacity)

    def add(self, **transitions: np.ndarray) -> None:
        rows = (self.added_count + np.arange(self.num_envs)) % self.capacity
        for name, column in self.columns.items():
            column[rows] = transitions[name]
        self.columns["follows"][(rows + self.num_envs) % self.capacity] = False
        self.added_count += self.num_envs

    def sample_indices(self, size: int, rewarded_fraction: float, rng: np.random.Generator) -> np.ndarray:
        """Sample rows, with `rewarded_fraction` of them among the rewarded ones, which are rare early in training."""
        rows = rng.integers(len(self), size=size)
        if (rewarded_count := int(size * rewarded_fraction)) and len(
            rewarded := np.flatnonzero(self.columns["reward"] > 0.5)
        ):
            rows[:rewarded_count] = rng.choice(rewarded, rewarded_count)
        return rows

    def get_batch(self, rows: np.ndarray, lookahead: int, gamma: float) -> list[np.ndarray]:
        """Return each row's input, action, n-step reward for n <= `lookahead`, bootstrap input and discount."""
        image, action, reward, next_image, terminated, follows = self.columns.values()
        last_rows, rewards, discounts = rows, reward[rows], np.full(len(rows), gamma, np.float32)
        for _ in range(lookahead - 1):
            next_rows = (last_rows + self.num_envs) % self.capacity
            continues = follows[next_rows]
            last_rows = np.where(continues, next_rows, last_rows)
            rewards += continues * discounts * reward[next_rows]
            discounts[continues] *= gamma
        return [image[rows], action[rows], rewards, next_image[last_rows], discounts * ~terminated[last_rows]]

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: column[: len(self)] for name, column in self.columns.items()} | {
            "added": np.array(self.added_count)
        }

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.added_count = int(state["added"])
        for name, column in self.columns.items():
            column[: len(self)] = state[name]


class QNetwork(nn.Module):
    """The course's MLP, with a fixed standardisation of its input."""

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, input_size: int, actions: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Flatten()]
        for width, next_width in pairwise((input_size, 256, 256, 64, actions)):
            layers += [nn.Linear(width, next_width), nn.ReLU(inplace=True)]
        self.fc = nn.Sequential(*layers[:-1])
        self.register_buffer("mean", torch.zeros(input_size))
        self.register_buffer("spread", torch.ones(input_size))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.fc((images - self.mean) / self.spread)

    def export_weights(self) -> dict[str, torch.Tensor]:
        """Return equivalent weights for raw inputs, with the standardisation folded into the first layer."""
        weights = self.fc.state_dict(prefix="fc.")
        weights["fc.1.weight"] = weights["fc.1.weight"] / self.spread
        weights["fc.1.bias"] = weights["fc.1.bias"] - weights["fc.1.weight"] @ self.mean
        return weights


class DqnLearner(Learner):
    agent = "dqn"
    settings: Settings

    def __init__(self, training: Training) -> None:
        spaces = load_training_suite(training).spaces
        if spaces.has_array_actions:
            raise TaskError(f"The agent dqn needs discrete actions, and {training.env}'s are continuous. Train lstm.")
        defaults = Settings() if spaces.has_grid_image else _GYMNASIUM_DEFAULTS
        self.settings = settings = parse_settings(defaults, training.settings, PRESETS)
        if settings.novelty and not spaces.has_grid_image:
            raise OptionError("The setting novelty counts Minigrid's images, so it must be 0 on this task.")
        self.device = init_torch(training, settings.threads)
        self.rng = np.random.default_rng(training.seed)
        self.envs = TrainingEnv(training, settings.envs)
        example = self._encode(self.envs.observation)[0]
        input_size = example.size
        self.replay_buffer = ReplayBuffer(settings.buffer, settings.envs, example)
        self.novelty = CountBasedBonus(input_size)
        self.is_first = np.ones(settings.envs, bool)
        self.online = QNetwork(input_size, self.envs.action_count).to(self.device)
        self.target = deepcopy(self.online).requires_grad_(False)
        self.optimiser = torch.optim.Adam(self.online.parameters(), fused=True)

    @property
    def progress(self) -> float:
        episode_progress = self.envs.episodes / self.settings.episodes if self.settings.episodes else 0
        return min(1, max(super().progress, episode_progress))

    def learn(self) -> None:
        settings, is_after_warm_up = self.settings, self.envs.steps >= self.settings.warm_up
        images = self._encode(self.envs.observation)
        actions, is_greedy = self._select_actions(images)
        transition = self.envs.step(actions)
        rewards = np.sign(transition.reward) if settings.clip_rewards else transition.reward
        if settings.novelty:
            rewards = rewards + settings.novelty * (1 - self.progress) * self.novelty.visit(
                transition.observation["image"]
            )
        self.replay_buffer.add(
            image=images,
            action=actions,
            reward=rewards,
            next_image=self._encode(transition.observation),
            terminated=transition.terminated,
            follows=is_greedy & ~self.is_first,
        )
        self.is_first = transition.done
        if is_after_warm_up:
            self._update()
        elif settings.standardise and self.envs.steps >= settings.warm_up:
            self._standardise()

    @torch.no_grad()
    def _select_actions(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions, and a mask of the greedy ones."""
        settings = self.settings
        schedule = (settings.warm_up, settings.warm_up + settings.epsilon_steps)
        epsilon = np.interp(self.envs.steps, schedule, (settings.epsilon_start, settings.epsilon_end), left=1)
        actions = self.rng.integers(self.envs.action_count, size=len(images))
        is_greedy = self.rng.random(len(images)) >= epsilon
        if is_greedy.any():
            actions[is_greedy] = self.online(self._to_tensor(images[is_greedy])).argmax(1).cpu().numpy()
        return actions, is_greedy

    def _update(self) -> None:
        settings = self.settings
        rows = self.replay_buffer.sample_indices(settings.batch, settings.rewarded_share, self.rng)
        batch = self.replay_buffer.get_batch(rows, settings.lookahead, settings.gamma)
        images, actions, rewards, next_images, discounts = map(self._to_tensor, batch)
        q_values = self.online(images).gather(1, actions[:, None])[:, 0]
        with torch.no_grad():
            next_values = self.target(next_images)
            next_actions = (self.online(next_images) if settings.double else next_values).argmax(1, keepdim=True)
            targets = rewards + discounts * next_values.gather(1, next_actions)[:, 0]
        functional.mse_loss(q_values, targets).backward()
        step_optimiser(self.optimiser, settings.learning_rate * (1 - self.progress if settings.anneal else 1))
        with torch.no_grad():
            for target_parameter, online_parameter in zip(
                self.target.parameters(), self.online.parameters(), strict=True
            ):
                target_parameter.lerp_(online_parameter, settings.tau)

    def _standardise(self) -> None:
        images = self._to_tensor(
            self.replay_buffer.columns["image"][self.replay_buffer.sample_indices(10_000, 0, self.rng)]
        ).float()
        for network in (self.online, self.target):
            network.mean.copy_(images.mean(0))
            network.spread.copy_(images.std(0) + 0.3)  # The offset avoids amplifying near-constant inputs.

    def _encode(self, observation: Observation) -> np.ndarray:
        """Flatten the observations. Minigrid's image takes the course's axis order, (channel, y, x)."""
        if not self.envs.spaces.has_grid_image:
            return encode_observations(observation, self.envs.spaces)
        return observation["image"].transpose(0, 3, 2, 1).reshape(self.envs.num_envs, -1)

    def _to_tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        convention = {"convention": json.dumps(get_default_options(self.envs.spaces).to_dict())}
        path.write_bytes(safetensors.torch.save(self.online.export_weights(), metadata | convention))

    def get_state(self) -> State:
        networks = get_torch_state(nn.ModuleList([self.online, self.target]), self.optimiser)
        return networks | self.replay_buffer.get_state() | {"counts": self.novelty.counts}

    def set_state(self, state: State) -> None:
        set_torch_state(nn.ModuleList([self.online, self.target]), self.optimiser, state)
        self.replay_buffer.set_state(state)
        self.novelty.counts[:] = state["counts"]


def train(training: Training) -> None:
    run_training(training, DqnLearner(training))
