"""Loads a state dict of sequential layers, such as the course's `Sequential(Flatten(), Linear, ReLU(), ...)`."""

import io
from dataclasses import replace

import torch
from torch import nn

from gridarena.plugins.api import ACTIVATION, Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.allow_lists import Entry
from gridarena.plugins.loaders.network import Signature
from gridarena.plugins.loaders.torch import layers, state_dicts
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.state_dicts import StateDict
from gridarena.plugins.loaders.torch.unknown_files import explain_unknown_file
from gridarena.plugins.options import CHOICES, Options
from gridarena.plugins.transforms import layouts

_MAX_LAYERS = 200


def recognise(checkpoint: Checkpoint) -> bool:
    return bool(state_dicts.find_policy_state_dict(checkpoint, layers.find_sequential_names))


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    if not (state_dict := state_dicts.find_policy_state_dict(checkpoint, layers.find_sequential_names)):
        explain_unknown_file(checkpoint)
        raise CheckpointError(
            f"{checkpoint.name} holds no state dict. Name no reader, so that its content selects one."
        )
    unused = state_dicts.find_unused_beside(checkpoint, state_dict)
    activations = {entry.value for entry in unused if _is_activation(entry)}
    if len(activations) == 1:
        setup = setup.with_default_options(Options.parse({"activation": activations.pop()}))
        unused = [entry for entry in unused if not _is_activation(entry)]
    policy = _create_policy(state_dict, setup)
    policy.unused_entries = [entry.path for entry in unused]
    return policy


def warm_up() -> None:
    (state_dict,) = state_dicts.find_state_dicts(state_dicts.read_bytes("", _WARM_UP_FILE.getvalue())).values()
    layers.build_sequential(state_dict, ["0"], "relu", "relu")(torch.zeros(64, 147)).numpy()


def _create_policy(state_dict: StateDict, setup: Setup) -> TorchPolicy:
    if len(names := layers.find_sequential_names(state_dict)) > _MAX_LAYERS:
        raise CheckpointError(
            f"The state dict has {len(names)} layers, and the limit is {_MAX_LAYERS}. Save the model with "
            "gridarena.export."
        )
    output_size = len(state_dict[f"{names[-1]}.bias"])
    network, shapes = _build_network(state_dicts.move_to_device(state_dict, setup.device), names, output_size, setup)
    layouts.check_output_count(output_size, setup)
    if layers.select_dtype(network, setup) == torch.float64:
        network.double().insert(0, layers.Lambda(torch.Tensor.double))
    policy = TorchPolicy(network, Signature(shapes, output_size=output_size), setup)
    policy.layers = layers.describe_layers(network)

    candidates = layouts.list_input_candidates(list(shapes), scaled=layouts.may_be_scaled(setup))
    candidates = layouts.expand_outputs(layouts.expand_activations(candidates) if len(names) > 1 else candidates, setup)
    # Weights show neither strides nor pooling, so the convolutions are a guess unless the author declares them.
    if layers.has_convolution(network) and not setup.options.activation:
        policy.set_candidates([replace(candidate, extractor="guide") for candidate in candidates])
        policy.guesses = [*policy.guesses, "extractor"]
    else:
        policy.set_candidates(candidates)
    return policy


def _build_network(
    state_dict: StateDict, names: list[str], output_size: int, setup: Setup
) -> tuple[nn.Sequential, dict[Options, layouts.Shape]]:
    """Return the network, and its input shape for each layout that fits."""
    first_weight = state_dict[f"{names[0]}.weight"]
    input_size = first_weight.shape[1]
    if first_weight.ndim == 2:
        if matches := layouts.find_layouts([input_size], setup):
            return layers.build_sequential(state_dict, names, ACTIVATION), dict.fromkeys(matches, (input_size,))
        description = f"{input_size} inputs and gives {output_size} outputs"
        raise layouts.create_input_mismatch_error(setup, description, input_size)
    for group in layouts.iter_layout_groups(setup):
        shapes = {layout: shape for layout, shape in group.items() if (layout.axes or "c")[0] == "c"}
        if shapes and (network := layers.fit_sequential(state_dict, names, next(iter(shapes.values())), ACTIVATION)):
            return network, shapes
    if input_size != 3 and setup.spaces.has_grid_image:
        raise layouts.create_input_mismatch_error(setup, f"{input_size} input channels")
    raise CheckpointError(
        f"The network's convolutions do not fit its linear layers on the image of {setup.env}. It has strides or "
        "pooling, which weights do not show, or it is for another task or view. Load it where its class is defined, "
        f'and save it with gridarena.export(model, "agent.onnx", env="{setup.env}").'
    )


def _is_activation(entry: Entry) -> bool:
    """Whether the entry declares the option `activation`, as `{"activation": "Tanh"}` does."""
    return entry.name == "activation" and isinstance(entry.value, str) and entry.value.lower() in CHOICES["activation"]


_WARM_UP_FILE = io.BytesIO()
torch.save({"0.weight": torch.zeros(64, 147), "0.bias": torch.zeros(64)}, _WARM_UP_FILE)
