"""The forward pass of a Stable-Baselines3 policy, and its reconstruction from the weights in a zip."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import TASK_ARGUMENTS, CheckpointError, UnknownCheckpoint
from gridarena.plugins.loaders.torch import layers
from gridarena.plugins.loaders.torch.state_dicts import StateDict, get_cell_parameters, get_layer_keys, move_to_device
from gridarena.plugins.spaces import MultiBinary
from gridarena.plugins.transforms.layouts import Shape

_NATURE_CNN_LAYERS, _NATURE_CNN_STRIDES = ("cnn.0", "cnn.2", "cnn.4", "linear.0"), (4, 2, 1, 1)
_TRAINING_KEY = re.compile(r"((mlp_extractor\.)?value_net|vf_features_extractor|(lstm_)?critic)\.|log_std")
_BODY_KEY = re.compile(r"(pi_)?features_extractor\.|lstm_actor\.(weight|bias)_[ih]h_l\d+$")


class Actor(nn.Module):
    """The deterministic policy of every supported algorithm, from a zip or in memory."""

    def __init__(
        self,
        normalisation: nn.Module | None,
        extractor: nn.Module,
        lstm_weights: Sequence[Sequence[torch.Tensor]],
        head: nn.Module,
    ) -> None:
        """`lstm_weights` is RecurrentPPO's `lstm_actor.all_weights`, and is empty for the other algorithms."""
        super().__init__()
        self.normalisation, self.extractor, self.head = normalisation, extractor, head
        self.lstm_weights = nn.ModuleList(map(nn.ParameterList, lstm_weights))
        self.state_sizes = [weights[1].shape[1] for weights in lstm_weights for _ in ("hidden", "cell")]

    def forward(self, observation: Any, *states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self.extractor(self.normalisation(observation) if self.normalisation else observation)
        if not states:
            return (self.head(features),)
        next_states: list[torch.Tensor] = []
        # torch.vmap does not support nn.LSTM. Both it and the ONNX exporters support this arithmetic.
        weights: Any
        for weights, hidden, cell in zip(self.lstm_weights, states[::2], states[1::2], strict=True):
            weight_ih, weight_hh, *biases = weights
            gates = functional.linear(features, weight_ih, *biases[:1])
            gates = gates + functional.linear(hidden.type_as(features), weight_hh, *biases[1:])
            input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
            features = output_gate.sigmoid() * cell.tanh()
            next_states += [features, cell]
        return self.head(features), *next_states


def build_actor(
    state_dict: StateDict,
    shape: Shape,
    setup: Setup,
    *,
    activation: str,
    normalisation: nn.Module | None,
    custom_extractor: str | None,
    scales_image: bool,
    clip_mean: float,
) -> tuple[Actor, list[str]]:
    """Rebuild the actor from `policy.pth`.

    Args:
        state_dict: The whole policy's weights.
        shape: The observation's shape.
        setup: The task and the device.
        activation: The function between the head's layers.
        normalisation: VecNormalize's statistics.
        custom_extractor: The class name of a features extractor that is not the library's.
        scales_image: Whether the library divides the observation by 255.
        clip_mean: The bound on the outputs of a SAC actor that uses gSDE, or 0.

    Returns:
        The actor, and its steps for `Policy.layers`.
    """
    is_dqn, has_actor = "q_net.q_net.0.weight" in state_dict, any(key.startswith("actor.mu.") for key in state_dict)
    if is_dqn or has_actor:
        state_dict = _select_prefix(state_dict, "q_net." if is_dqn else "actor.")
    state_dict = move_to_device(
        {key: state_dict[key] for key in state_dict if not _TRAINING_KEY.match(key)}, setup.device
    )
    extractor = _build_extractor(state_dict, shape, custom_extractor)

    names = _list_head_layers(state_dict, is_dqn=is_dqn, has_actor=has_actor)
    if unknown_keys := {key for key in state_dict if not _BODY_KEY.match(key)} ^ get_layer_keys(*names):
        raise create_export_error(f"layers of its own, such as {min(unknown_keys):.100}")
    head = layers.build_sequential(state_dict, names, activation)
    if clip_mean and names[-1] == "mu.0":
        head.append(layers.Lambda(lambda means: means.clamp(-clip_mean, clip_mean)))
    if isinstance(setup.action_space, MultiBinary):
        head.append(layers.Lambda(threshold_logits))
    depth = sum(key.startswith("lstm_actor.weight_ih_l") for key in state_dict)
    steps = ["VecNormalize"] * bool(normalisation) + ["/ 255"] * scales_image + layers.describe_layers(extractor)
    steps += ["lstm_actor: LSTM"] * depth + layers.describe_layers(head)

    dtype = layers.select_dtype(extractor, setup)
    cast = layers.Lambda(lambda values: (values.float() / 255 if scales_image else values.float()).to(dtype))
    lstm_weights = [get_cell_parameters(state_dict, "lstm_actor", f"_l{index}") for index in range(depth)]
    actor = Actor(None, layers.Sequential(cast, *extractor, nn.Flatten()), lstm_weights, head).to(dtype)
    actor.normalisation = normalisation and normalisation.to(setup.device)  # It stays in float64.
    return actor, steps


def threshold_logits(logits: torch.Tensor) -> torch.Tensor:
    """Return the mode of each Bernoulli distribution of a MultiBinary action. NaN stays NaN."""
    return logits.sigmoid().round()


def create_export_error(feature: str, suffix: str = ".onnx") -> CheckpointError:
    return UnknownCheckpoint(
        f"This Stable-Baselines3 model has {feature}. Load it where its code is, and give the model itself to "
        "gridarena.submit, or save it as a file that carries its own network: "
        f'gridarena.export(model, "agent{suffix}", {TASK_ARGUMENTS}).'
    )


def _build_extractor(state_dict: StateDict, shape: Shape, custom_name: str | None) -> nn.Sequential:
    """Build FlattenExtractor, NatureCNN, or a custom extractor as in Minigrid's guide: a ReLU after every layer."""
    weights = _select_prefix(state_dict, "pi_features_extractor.") or _select_prefix(state_dict, "features_extractor.")
    if not custom_name:
        nature_names = _NATURE_CNN_LAYERS if weights else ()
        return layers.build_sequential(weights, nature_names, "relu", "relu", strides=_NATURE_CNN_STRIDES)
    names = layers.find_sequential_names(weights)
    is_complete = names and set(weights) == get_layer_keys(*names)
    if is_complete and (extractor := layers.fit_sequential(weights, names, shape, "relu", "relu")):
        return extractor
    raise create_export_error(f"a features extractor that GridArena does not know, {custom_name}")


def _list_head_layers(state_dict: StateDict, *, is_dqn: bool, has_actor: bool) -> list[str]:
    """Return the linear layers after the extractor. In each `nn.Sequential`, the odd indices are activations."""

    def list_layers(name: str) -> list[str]:
        return [f"{name}.{index}" for index in range(0, len(_select_prefix(state_dict, f"{name}.")), 2)]

    if has_actor:
        return list_layers("latent_pi") + (["mu"] if "mu.weight" in state_dict else list_layers("mu"))
    if is_dqn:
        return list_layers("q_net")
    return [*list_layers("mlp_extractor.shared_net"), *list_layers("mlp_extractor.policy_net"), "action_net"]


def _select_prefix(state_dict: StateDict, prefix: str) -> StateDict:
    return {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
