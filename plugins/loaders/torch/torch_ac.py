"""Loads the `status.pt` of torch-ac and rl-starter-files: a small CNN, with optional memory and mission text."""

import re
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error
from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.loaders.network import MissionInput, Signature
from gridarena.plugins.loaders.torch import state_dicts
from gridarena.plugins.loaders.torch.layers import build_sequential, describe_layers
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.state_dicts import StateDict, get_cell_parameters, get_layer_keys
from gridarena.plugins.options import Options
from gridarena.plugins.transforms import layouts
from gridarena.plugins.transforms.arrays import upload

_CONVOLUTIONS, _ACTOR_LAYERS = ("image_conv.0", "image_conv.3", "image_conv.5"), ("actor.0", "actor.2")
_BASE_KEYS = get_layer_keys(*_CONVOLUTIONS, *_ACTOR_LAYERS, "critic.0", "critic.2")
_MEMORY_KEYS = {f"memory_rnn.{name}" for name in state_dicts.CELL_PARAMETERS}
_TEXT_KEYS = {"word_embedding.weight", *(f"text_rnn.{name}_l0" for name in state_dicts.CELL_PARAMETERS)}
_DEFAULT_OPTIONS = Options(axes="cxy", scale=1.0, actions="sample")
"""Those of rl-starter-files' own evaluation."""


class _Actor(nn.Module):
    """The policy network of `ACModel`. Its inputs are the image, the mission's embedding and the LSTM's state."""

    def __init__(self, state_dict: StateDict, vocabulary: Any) -> None:
        super().__init__()
        self.image_conv = build_sequential(state_dict, _CONVOLUTIONS, "relu", "relu").insert(2, nn.MaxPool2d(2))
        self.actor = build_sequential(state_dict, _ACTOR_LAYERS, "tanh")
        self.memory_rnn = get_cell_parameters(state_dict, "memory_rnn") if state_dict.keys() >= _MEMORY_KEYS else []
        self.text_rnn = get_cell_parameters(state_dict, "text_rnn", "_l0") if state_dict.keys() >= _TEXT_KEYS else []
        self._state_dict, self._vocabulary, self._embed_cached = state_dict, vocabulary, cache(self._embed_mission)

    def forward(self, image: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features, state = self.image_conv(image).flatten(1), others[:0]
        if self.memory_rnn:
            features, _ = state = torch.lstm_cell(features, others[-2:], *self.memory_rnn)
        return self.actor(torch.cat([features, others[0]], dim=1) if self.text_rnn else features), *state

    def embed_missions(self, batch: Batch) -> torch.Tensor:
        missions, indices = layouts.index_missions(batch)
        embeddings = torch.cat([self._embed_cached(mission) for mission in missions])
        return embeddings[upload(indices, embeddings.device)]

    def _embed_mission(self, mission: str) -> torch.Tensor:
        """Without padding, as for a single episode. An unknown word gets the next token, as in a fresh process."""
        embeddings, vocabulary = self._state_dict["word_embedding.weight"], dict(self._vocabulary)
        state = embeddings.new_zeros(1, self.text_rnn[1].shape[1])
        for word in re.findall("[a-z]+", mission.lower()):
            token = vocabulary.setdefault(word, len(vocabulary) + 1)
            if token >= len(embeddings):
                raise AgentError(f"its vocabulary has no room for the word {word!r}.")
            state = torch.gru_cell(embeddings[token][None], state, *self.text_rnn)
        return state


def recognise(checkpoint: Checkpoint) -> bool:
    return bool(state_dicts.find_policy_state_dict(checkpoint, _is_actor_critic))


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    state_dict = state_dicts.find_policy_state_dict(checkpoint, _is_actor_critic)
    if not state_dict or not (file := state_dicts.open_torch_file(checkpoint)):
        raise CheckpointError(f"{checkpoint.name} is not a torch-ac status file.")
    vocabulary = file.contents.get("vocab") if isinstance(file.contents, dict) else None
    if "word_embedding.weight" in state_dict and not (vocabulary and isinstance(vocabulary, dict)):
        raise CheckpointError(
            f"The network reads the mission, but {checkpoint.name} has no vocab. Give the whole status.pt."
        )
    try:
        policy = _create_policy(state_dicts.move_to_device(state_dict, setup.device), vocabulary, setup)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise create_damaged_file_error(checkpoint.name, "torch-ac network") from error
    policy.unused_entries = [entry.path for entry in state_dicts.find_unused_beside(checkpoint, state_dict, vocabulary)]
    return policy


def _create_policy(state_dict: StateDict, vocabulary: Any, setup: Setup) -> TorchPolicy:
    network, options = _Actor(state_dict, vocabulary), setup.options.with_defaults(_DEFAULT_OPTIONS)
    shape, output_size = layouts.permute_shape(options.axes, setup.image_shape), len(state_dict["actor.2.bias"])
    if (channel_count := state_dict["image_conv.0.weight"].shape[1]) != 3:
        raise layouts.create_input_mismatch_error(setup, f"{channel_count} input channels")
    steps, states = describe_layers(network.image_conv), []
    feature_size = state_dict["actor.0.weight"].shape[1] - (network.text_rnn[1].shape[1] if network.text_rnn else 0)
    if network.memory_rnn:
        feature_size, width = (weight.shape[1] for weight in network.memory_rnn[:2])
        steps.append(f"memory_rnn: LSTMCell({feature_size}, {width})")
        states = [np.zeros(width, np.float32)] * 2
    image = torch.zeros(1, *shape, device=setup.device)
    if shape[0] != 3 or min(shape[1:]) < 7 or network.image_conv(image).numel() != feature_size:
        raise layouts.create_input_mismatch_error(setup, "an image of another size")
    layouts.check_output_count(output_size, setup)

    extras = [MissionInput(network.embed_missions)] if network.text_rnn else []
    signature = Signature({layouts.get_layout(options): shape}, states=states, extras=extras, output_size=output_size)
    policy = TorchPolicy(network, signature, setup)
    policy.set_candidates([_DEFAULT_OPTIONS])
    policy.scores = "logits"
    steps += ["concatenate text_rnn(word_embedding(mission))"] * len(extras)
    policy.layers = steps + describe_layers(network.actor)
    return policy


def _is_actor_critic(state_dict: StateDict) -> bool:
    optional_keys = (set[str](), _MEMORY_KEYS, _TEXT_KEYS, _MEMORY_KEYS | _TEXT_KEYS)
    has_keys = any(state_dict.keys() == _BASE_KEYS | keys for keys in optional_keys)
    # Other kernel sizes imply padding or strides, which weights do not show.
    return has_keys and all(state_dict[f"{name}.weight"].shape[2:] == (2, 2) for name in _CONVOLUTIONS)
