"""Builds an `nn.Sequential` of convolutions and linear layers from a state dict, for every loader of bare weights."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from gridarena.plugins.api import ACTIVATION, Setup
from gridarena.plugins.loaders.torch.state_dicts import StateDict, get_layer_keys, get_layer_parameters
from gridarena.plugins.transforms.layouts import Shape

_CRITIC_NAME = re.compile(r"(?<!actor_)(?<!actor)critic|(?<![a-z])(value|vf?)(?![a-z])|targ", re.IGNORECASE)


class Sequential(nn.Sequential):
    """Skips the hook dispatch of `nn.Module.__call__`, which takes longer than a small layer."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        for module in self:
            inputs = module.forward(inputs)
        return inputs


class Activation(nn.Module):
    """A function of `torch.nn.functional`. If `name` is `ACTIVATION`, the policy sets `function` from its options."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.function = name, getattr(functional, "relu" if name == ACTIVATION else name)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.function(inputs)


class Lambda(nn.Module):
    """Computes `function(inputs)`, or `function(module, inputs)` with a `module`."""

    def __init__(self, function: Callable[..., torch.Tensor], module: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.module = function, module

    def forward(self, inputs: Any) -> torch.Tensor:
        return self.function(inputs) if self.module is None else self.function(self.module, inputs)


class _LoadedLayer(nn.Module):
    name: str
    """Its prefix in the state dict."""

    def reset_parameters(self) -> None:
        """Skip the initialisation, which imports 0.4 s of modules when it first runs on the meta device."""


class _Linear(_LoadedLayer, nn.Linear):
    pass


class _Conv2d(_LoadedLayer, nn.Conv2d):
    pass


def build_sequential(
    state_dict: StateDict,
    names: Sequence[str],
    activation: str,
    last_activation: str | None = None,
    *,
    strides: Sequence[int] = (),
    is_padded: bool = False,
) -> nn.Sequential:
    """Return the layers `names`, with `activation` between them and `last_activation` after them."""
    modules: list[nn.Module] = []
    layer: _Linear | _Conv2d | None = None
    for index, name in enumerate(names):
        weight, bias = get_layer_parameters(state_dict, name)
        output_size, input_size, *kernel = weight.shape
        if len(kernel) == 2:
            stride, padding = strides[index] if strides else 1, kernel[1] // 2 if is_padded else 0
            layer = _Conv2d(input_size, output_size, (kernel[0], kernel[1]), stride, padding, device="meta")
        else:
            modules += [nn.Flatten()] if isinstance(layer, nn.Conv2d) else []
            layer = _Linear(input_size, output_size, device="meta")
        layer.name, layer.weight, layer.bias = name, nn.Parameter(weight, False), nn.Parameter(bias, False)
        activation_name = last_activation if name == names[-1] else activation
        modules += [layer, Activation(activation_name)] if activation_name else [layer]
    return Sequential(*modules)


def fit_sequential(
    state_dict: StateDict, names: Sequence[str], shape: Shape, activation: str, last_activation: str | None = None
) -> nn.Sequential | None:
    """Return the layers with "valid" or else "same" padding, whichever accepts an input of `shape`, or None."""
    for is_padded in (False, True):
        network = build_sequential(state_dict, names, activation, last_activation, is_padded=is_padded)
        if not has_convolution(network):
            network.insert(0, nn.Flatten())
        elif len(shape) != 3:
            return None
        try:
            network(next(network.parameters()).new_zeros(1, *shape))
        except RuntimeError:
            continue
        return network
    return None


def has_convolution(network: nn.Sequential) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in network)


def select_dtype(network: nn.Sequential, setup: Setup) -> torch.dtype:
    """In float32 a row's output depends on the batch size. In float64 rounded to float32 it does not.

    Continuous actions magnify that difference. On Minigrid's integers and on pixels it only breaks an exact tie, which
    does not justify the cost of float64.
    """
    only_breaks_ties = setup.spaces.has_grid_image or has_convolution(network)
    return torch.float32 if only_breaks_ties and not setup.spaces.has_array_actions else torch.float64


def describe_layers(network: Iterable[nn.Module]) -> list[str]:
    """Return the value of `Policy.layers` for `network`."""
    steps = []
    for module in network:
        if isinstance(module, _Conv2d):
            kernel = "x".join(map(str, module.kernel_size))
            geometry = f"kernel={kernel}, stride={module.stride[0]}, padding={module.padding[0]}"
            steps.append(f"{module.name:.40}: Conv2d({module.in_channels}, {module.out_channels}, {geometry})")
        elif isinstance(module, _Linear):
            steps.append(f"{module.name:.40}: Linear({module.in_features}, {module.out_features})")
        elif isinstance(module, nn.MaxPool2d):
            steps.append(f"MaxPool2d({module.kernel_size})")
        elif isinstance(module, Activation):
            steps.append(module.name)
    return steps


def find_sequential_names(state_dict: StateDict) -> list[str]:
    """Return the layers in execution order, without a critic's. The list is empty if they form no sequence."""
    # In a dueling network the value stream is part of the Q-values.
    is_dueling = any("adv" in key.lower() for key in state_dict)
    actor_keys = [key for key in state_dict if is_dueling or not _CRITIC_NAME.search(key.rpartition(".")[0])]
    for keys in filter(None, (list(state_dict), actor_keys)):
        names = list(dict.fromkeys(key.rpartition(".")[0] for key in keys))
        # safetensors sorts its keys lexically, which puts layer 10 before layer 2.
        orders = [sorted(names, key=_get_natural_sort_key), names] if names == sorted(names) else [names]
        for order in orders if set(keys) == get_layer_keys(*names) else ():
            if _are_connected(state_dict, order):
                return order
    return []


def _get_natural_sort_key(name: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _are_connected(state_dict: StateDict, names: list[str]) -> bool:
    layers = [get_layer_parameters(state_dict, name) for name in names]
    if not all(weight.ndim in (2, 4) and weight.numel() and bias.shape == weight.shape[:1] for weight, bias in layers):
        return False
    return layers[-1][0].ndim == 2 and all(_can_feed(before, after) for (before, _), (after, _) in pairwise(layers))


def _can_feed(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.ndim == after.ndim:
        return after.shape[1] == len(before)
    return before.ndim == 4 and after.shape[1] % len(before) == 0
