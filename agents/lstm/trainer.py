"""PPO for a recurrent policy, with backpropagation through time truncated at each rollout's start."""

import json
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from pydantic import Field
from torch import Tensor

from gridarena.agents.lstm.network import GRID_NETWORKS, MAX_WIDTH, VectorInputs, VectorNetwork, make_grid_inputs
from gridarena.agents.lstm.reader import DEFAULT_OPTIONS
from gridarena.agents.training.envs import TrainingEnv, encode_missions, encode_observations, load_training_suite
from gridarena.agents.training.learner import (
    Count,
    CountBasedBonus,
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
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.plugins.errors import OptionError
from gridarena.plugins.hooks import Training
from gridarena.plugins.spaces import Box
from gridarena.plugins.transforms.encoders import to_action


@dataclass(frozen=True)
class Settings:
    core: Literal["lstm", "gru", "rnn", "attention"] = "lstm"
    words: Literal["bag", "ordered"] = "bag"  # The mission's encoder.
    width: Annotated[int, Field(ge=1, le=MAX_WIDTH)] = 64
    steps: Count = 1_500_000
    envs: Size = 256
    horizon: Size = 16  # The length of a rollout, and so of backpropagation through time.
    epochs: Size = 2
    minibatches: Size = 4
    learning_rate: Positive = 3e-3  # Falls to zero, as do entropy and novelty.
    gamma: Fraction = 0.95
    gae_lambda: Fraction = 0.9
    clip: Positive = 0.2
    entropy: Weight = 0.02
    value_weight: Weight = 0.5
    max_gradient: Positive = 0.5
    novelty: Weight = 0.05  # The exploration bonus for a new image.
    clip_rewards: bool = True  # Minigrid's reward depends on the step count, which is not observed.
    reward_scale: Positive = 1.0  # With values of about 1, the critic's loss does not dominate the actor's.
    validations: Count = 30
    threads: Size = 1


# A guess succeeds half the time, so the policy needs a high discount and entropy until it finds the cue.
_MEMORY = Settings(steps=3_000_000, gamma=0.99, entropy=0.1)
# Among many objects nearly every image is new, so the bonus would exceed the task's reward.
_READING = Settings(words="ordered", steps=4_000_000, novelty=0, validations=10)
PRESETS = {"memory": _MEMORY, "reading": _READING}

_GYMNASIUM_DEFAULTS = Settings(
    steps=500_000,
    envs=128,
    epochs=4,
    learning_rate=1e-3,
    gae_lambda=0.95,
    entropy=0,
    novelty=0,
    clip_rewards=False,
    reward_scale=0.02,
    validations=20,
)


class CategoricalDistribution:
    """For discrete actions. The actor's outputs are logits."""

    def sample(self, logits: Tensor) -> Tensor:
        """Sample with the Gumbel-max trick."""
        log_probs = logits.log_softmax(-1)
        return (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(-1, keepdim=True)

    def compute_log_prob_and_entropy(self, logits: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(-1)
        return log_probs.gather(-1, samples)[..., 0], -(log_probs.exp() * log_probs).sum(-1)

    def to_actions(self, samples: Tensor) -> np.ndarray:
        return samples[:, 0].cpu().numpy()


class SquashedGaussianDistribution:
    """For continuous actions. The actor's outputs are means, and a sample goes through tanh and is rescaled."""

    def __init__(self, space: Box, log_std: Tensor) -> None:
        self._space, self._log_std = space, log_std

    def sample(self, means: Tensor) -> Tensor:
        return means + self._log_std.exp() * torch.randn_like(means)

    def compute_log_prob_and_entropy(self, means: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        normal = torch.distributions.Normal(means, self._log_std.exp(), validate_args=False)
        return normal.log_prob(samples).sum(-1), normal.entropy().sum(-1)

    def to_actions(self, samples: Tensor) -> np.ndarray:
        return to_action(samples.cpu().numpy(), "tanh_rescaled", self._space).reshape(-1, *self._space.shape)


class RolloutBuffer(NamedTuple):
    initial_state: Tensor
    """The recurrent state before the first step. The other fields have the leading axes (time, environment)."""
    inputs: Any
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    returns: Tensor


class RecurrentPpoLearner(Learner):
    agent = "lstm"
    settings: Settings

    def __init__(self, training: Training) -> None:
        spaces = load_training_suite(training).spaces
        minigrid_defaults = _READING if training.env.startswith("BabyAI-") else Settings()
        defaults = minigrid_defaults if spaces.has_grid_image else _GYMNASIUM_DEFAULTS
        self.settings = settings = parse_settings(defaults, training.settings, PRESETS)
        self.device = init_torch(training, settings.threads)
        self.envs, self.missions = TrainingEnv(training, settings.envs), Vocabulary()
        if spaces.has_grid_image:
            self.cell_count = prod(spaces.parts[0].shape[:2])
            network: Any = GRID_NETWORKS[settings.words](
                settings.core, settings.width, self.cell_count, spaces.action_count
            )
        elif settings.novelty:
            raise OptionError("The setting novelty counts Minigrid's images, so it must be 0 on this task.")
        else:
            self.cell_count, input_size = 0, encode_observations(self.envs.observation, spaces).shape[1]
            network = VectorNetwork(settings.core, settings.width, input_size, spaces.action_count)
        self.network = network.to(self.device)
        self.distribution = (
            SquashedGaussianDistribution(spaces.action, network.log_deviation)
            if isinstance(spaces.action, Box)
            else CategoricalDistribution()
        )
        self.optimiser = torch.optim.Adam(self.network.parameters(), eps=1e-5, fused=True)
        self.novelty = CountBasedBonus(3 * self.cell_count)
        self.recurrent_state = torch.zeros(settings.envs, self.network.core.state_size, device=self.device)
        self.is_first, self.mission_encodings = np.ones(settings.envs, bool), torch.empty(0, device=self.device)

    def learn(self) -> None:
        settings = self.settings
        learning_rate = settings.learning_rate * (1 - self.progress)
        rollout = self._collect_rollout()
        for _ in range(settings.epochs):
            for env_indices in torch.randperm(settings.envs, device=self.device).chunk(settings.minibatches):
                self._compute_loss(rollout, env_indices).backward()
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), settings.max_gradient, foreach=True)
                step_optimiser(self.optimiser, learning_rate)

    @torch.no_grad()
    def _collect_rollout(self) -> RolloutBuffer:
        settings, initial_state = self.settings, self.recurrent_state
        step_inputs, records = [], []
        for _ in range(settings.horizon):
            step_inputs.append(self._observe())
            outputs, values, self.recurrent_state = self.network(
                step_inputs[-1], self.mission_encodings, self.recurrent_state
            )
            actions = self.distribution.sample(outputs[0])
            transition = self.envs.step(self.distribution.to_actions(actions))
            reward = settings.reward_scale * (
                np.sign(transition.reward) if settings.clip_rewards else transition.reward
            )
            if settings.novelty:
                reward += settings.novelty * (1 - self.progress) * self.novelty.visit(transition.observation["image"])
            self.is_first = transition.done
            feedback = torch.tensor(np.stack([reward, ~transition.done]), dtype=torch.float32, device=self.device)
            log_prob, _ = self.distribution.compute_log_prob_and_entropy(outputs[0], actions)
            records.append((actions, log_prob, values[0], *feedback))
        actions, log_probs, values, rewards, continues = map(torch.stack, zip(*records, strict=True))

        # Generalised advantage estimation, bootstrapped from the value of the last observation.
        last_inputs = self._observe()
        next_value = self.network(last_inputs, self.mission_encodings, self.recurrent_state)[1][0]
        advantages, advantage = torch.empty_like(values), torch.zeros_like(next_value)
        for time in reversed(range(settings.horizon)):
            bootstrap = settings.gamma * continues[time] * (next_value + settings.gae_lambda * advantage)
            advantages[time] = advantage = rewards[time] + bootstrap - values[time]
            next_value = values[time]
        inputs = last_inputs._make(map(torch.cat, zip(*step_inputs, strict=True)))
        normalised = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        return RolloutBuffer(initial_state, inputs, actions, log_probs, normalised, advantages + values)

    def _observe(self) -> Any:
        observation = self.envs.observation
        if not self.envs.spaces.has_grid_image:
            return VectorInputs.from_arrays(
                encode_observations(observation, self.envs.spaces), self.is_first, self.recurrent_state
            )
        missions = encode_missions(observation, self.missions)
        self.mission_encodings = self.network.extend_missions(self.mission_encodings, self.missions.texts)
        return make_grid_inputs(observation["image"], observation["direction"], missions, self.is_first, self.device)

    def _compute_loss(self, rollout: RolloutBuffer, env_indices: Tensor) -> Tensor:
        """Compute the PPO loss by unrolling the environments `env_indices` again from their initial recurrent state."""
        settings = self.settings
        inputs = rollout.inputs._make(column.index_select(1, env_indices) for column in rollout.inputs)
        actions, old_log_probs, advantages, returns = (column.index_select(1, env_indices) for column in rollout[2:])
        outputs, values, _ = self.network(inputs, self.mission_encodings, rollout.initial_state[env_indices])
        log_probs, entropy = self.distribution.compute_log_prob_and_entropy(outputs, actions)
        ratio = (log_probs - old_log_probs).exp()
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages)
        value_loss = (values - returns).square()
        return (
            settings.value_weight * value_loss - surrogate - settings.entropy * (1 - self.progress) * entropy
        ).mean()

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        architecture = {
            "core": self.settings.core,
            "words": self.settings.words,
            "cells": str(self.cell_count),
            "convention": json.dumps(DEFAULT_OPTIONS.to_dict()),
        }
        path.write_bytes(safetensors.torch.save(self.network.state_dict(), metadata | architecture))

    def get_state(self) -> State:
        return get_torch_state(self.network, self.optimiser) | {"counts": self.novelty.counts}

    def set_state(self, state: State) -> None:
        set_torch_state(self.network, self.optimiser, state)
        self.novelty.counts[:] = state["counts"]


def train(training: Training) -> None:
    run_training(training, RecurrentPpoLearner(training))
