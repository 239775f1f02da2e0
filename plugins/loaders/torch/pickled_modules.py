"""Converts the description of a whole pickled module to its state dict, where that loses nothing that it shows."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from gridarena.plugins.loaders.pickles import PickledObject, is_pickled_module

_MAX_MODULES, _MAX_DEPTH = 1000, 16
_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "LeakyReLU": "leaky_relu", "ELU": "elu", "GELU": "gelu", "SiLU": "silu"}
_LAYERS, _CONTAINERS = ("Linear", "Conv2d"), ("Sequential", "ModuleList", "ModuleDict")
_NEUTRAL = ("Flatten", "Identity", "Dropout", "Dropout2d")
"""They compute nothing in evaluation mode."""
_OUTPUTS = ("Softmax", "LogSoftmax", "Tanh")
"""As the last module, they keep the best action. With continuous actions the option `output` is asked for."""
_DEFAULT_SETTINGS: dict[str, Any] = {
    **{"negative_slope": 0.01, "alpha": 1.0, "approximate": "none"},
    **{"stride": (1, 1), "dilation": (1, 1), "groups": 1, "padding_mode": "zeros"},
}
_TORCH_ATTRIBUTE = re.compile(r"training|_(modules|parameters|buffers|non_persistent_buffers_set|\w+_hooks?(_\w+)?)")


def convert_to_state_dict(root: PickledObject) -> dict[Any, Any] | None:
    """Return the tensors by name, or None if the module has a part that a plain chain of layers lacks.

    The attributes of the author's own classes are included, so that they are checked as any checkpoint's entries are.
    So is `activation`, if one `Sequential` has all the layers.
    """
    modules = dict(islice(_iter_modules(root, "", 0), _MAX_MODULES + 1))
    if len(modules) > _MAX_MODULES or not all(map(_is_supported, modules.values())):
        return None
    sequences = [_list_steps(module) for module in modules.values() if _get_kind(module) == "Sequential"]
    steps = _list_steps(root)
    if len({module.state["padding"] == (0, 0) for module in modules.values() if _get_kind(module) == "Conv2d"}) > 1:
        return None
    # Layers and activations must alternate.
    pairs = [pair for sequence in sequences for pair in pairwise(sequence) if pair[1] not in ("Softmax", "LogSoftmax")]
    if any((before in _LAYERS) == (after in _LAYERS) for before, after in pairs):
        return None
    # A function that is not in a `Sequential` may be applied anywhere, and the user is asked for the activation.
    is_ordered = steps in sequences
    hidden = steps[:-1] if steps and steps[-1] in _OUTPUTS else steps
    functions = {step for step in hidden if step not in _LAYERS}
    if len(functions) > 1 or not functions <= _ACTIVATIONS.keys():
        return None
    if is_ordered and hidden and not (hidden[0] in _LAYERS and hidden[-1] in _LAYERS):
        return None
    entries: dict[Any, Any] = {}
    for prefix, module in modules.items():
        own = {} if _get_kind(module) else module.state
        attributes = {name: value for name, value in own.items() if not _TORCH_ATTRIBUTE.fullmatch(name)}
        for name, value in (module.state["_parameters"] | module.state["_buffers"] | attributes).items():
            entries[f"{prefix}{name}"] = value
    return {"activation": _ACTIVATIONS[functions.pop()]} | entries if is_ordered and functions else entries


def _iter_modules(module: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    yield prefix, module if depth < _MAX_DEPTH else None
    if is_pickled_module(module) and depth < _MAX_DEPTH:
        for name, child in module.state["_modules"].items():
            yield from _iter_modules(child, f"{prefix}{name}.", depth + 1)


def _get_kind(module: PickledObject) -> str | None:
    """Return the name of one of torch's own classes, or None for the author's."""
    return module.name.rpartition(".")[2] if module.name.startswith("torch.nn.modules.") else None


def _list_steps(module: PickledObject) -> list[str]:
    kinds = [_get_kind(child) for _, child in _iter_modules(module, "", 0)]
    return [kind for kind in kinds if kind and kind not in (*_CONTAINERS, *_NEUTRAL)]


def _is_supported(module: Any) -> bool:
    if not is_pickled_module(module) or module.state.get("_forward_hooks") or module.state.get("_forward_pre_hooks"):
        return False
    if not (kind := _get_kind(module)):  # A layer of the author's own could compute anything from its weights.
        return "weight" not in module.state["_parameters"] and bool(module.state["_modules"])
    if kind == "Conv2d":
        half_kernel = tuple(size // 2 for size in module.state["kernel_size"])
        if module.state["padding"] not in ((0, 0), half_kernel):
            return False
    has_defaults = all(module.state.get(name, value) == value for name, value in _DEFAULT_SETTINGS.items())
    return has_defaults and kind in (*_ACTIVATIONS, *_LAYERS, *_CONTAINERS, *_NEUTRAL, *_OUTPUTS)
