"""Stable-Baselines3 models that have taken a few steps, as any saved one has."""

import warnings

import gymnasium
import torch
from checkpoints import DOORKEY
from networks import randomize_weights
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn


class MinigridFeaturesExtractor(BaseFeaturesExtractor):
    """The layers of Minigrid's training guide."""

    def __init__(self, observation_space, features_dim=32):
        super().__init__(observation_space, features_dim)
        convolutions = [nn.Conv2d(inputs, outputs, 2) for inputs, outputs in ((3, 16), (16, 32), (32, 64))]
        self.cnn = nn.Sequential(
            *(layer for convolution in convolutions for layer in (convolution, nn.ReLU())), nn.Flatten()
        )
        size = self.cnn(torch.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(size, features_dim), nn.ReLU())

    def forward(self, observations):
        return self.linear(self.cnn(observations))


GUIDE_POLICY_KWARGS = {"features_extractor_class": MinigridFeaturesExtractor}


def train_sb3_model(algorithm, policy, wrapper, vector_wrapper=lambda env: env, **policy_kwargs):
    env = vector_wrapper(DummyVecEnv([lambda: wrapper(gymnasium.make(DOORKEY))]))
    settings = {DQN: {"buffer_size": 64}, A2C: {"n_steps": 8}}.get(algorithm, {"n_steps": 8, "n_epochs": 1})
    with warnings.catch_warnings(action="ignore"):
        model = algorithm(policy, env, policy_kwargs=policy_kwargs, seed=0, device="cpu", **settings).learn(8)
    randomize_weights(model.policy)
    for name, bias in model.policy.named_parameters():
        # An image that is divided by 255 is too small to outweigh any bias.
        if "bias" in name:
            bias.data /= 1000
    return model
