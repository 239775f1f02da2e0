"""Loads scripted and traced archives, which `torch.jit.save` wrote until torch 2.16 removed it."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.errors import CheckpointError, GpuRequiredError
from gridarena.plugins.loaders.allow_lists import ACTION_METHODS
from gridarena.plugins.loaders.archives import has_archive_members
from gridarena.plugins.loaders.torch.introspection import get_last_line
from gridarena.plugins.loaders.torch.module_loader import ModuleInputs, SelectedMethod, create_module_policy

_ENTRY_POINTS = ("forward", *ACTION_METHODS)
_CUDA_IN_GRAPH = re.compile(r'Constant\[value="cuda|::cuda\(')


def recognise(checkpoint: Checkpoint) -> bool:
    return has_archive_members(checkpoint, "data.pkl", "constants.pkl")


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    if not recognise(checkpoint):
        raise CheckpointError(f"{checkpoint.name} is not a TorchScript archive.")
    module = load_script_module(checkpoint, setup.device)
    _retarget_constants(module, setup.device)
    is_greedy = setup.options.actions != "sample"
    try:
        return create_module_policy(SelectedMethod(module), setup, ModuleInputs(), is_greedy=is_greedy)
    except CheckpointError as error:
        graphs = (str(method.inlined_graph) for method in _list_methods(module, _ENTRY_POINTS))
        if setup.device == "cpu" and any(map(_CUDA_IN_GRAPH.search, graphs)):
            raise GpuRequiredError(
                "its TorchScript code moves tensors to CUDA, in a run without a GPU. Take the device from the input, "
                "as in torch.zeros(..., device=image.device), and save it again."
            ) from error
        raise


def _retarget_constants(module: torch.nn.Module, device: str) -> None:
    """Replace the devices that tracing recorded, or that the author named, with `device`."""
    for graph in _iter_graphs(module):
        for node in graph.findAllNodes("prim::Constant"):
            kind = node.output().type().kind()
            if kind == "DeviceObjType":
                node.s_("value", device)
            elif kind == "TensorType" and node.hasAttribute("value") and node.t("value").ndim == 0:
                # A trace computes sizes with scalar tensors, and reading one from a GPU would synchronise.
                node.t_("value", node.t("value").cpu())


def _iter_graphs(module: torch.nn.Module) -> Iterator[Any]:
    """Yield the graphs of the entry points, and of each submodule's methods with a name that any of them calls."""
    names = list(_ENTRY_POINTS)
    for name in names:
        for part in module.modules():
            for method in _list_methods(part, (name,)):
                yield method.graph
                called = {node.s("name") for node in method.graph.findAllNodes("prim::CallMethod")}
                names += sorted(called - set(names))


def _list_methods(module: torch.nn.Module, names: tuple[str, ...]) -> list[Any]:
    return [method for name in names if isinstance(method := getattr(module, name, None), torch.ScriptMethod)]


def load_script_module(checkpoint: Checkpoint, device: str) -> torch.nn.Module:
    """torch 2.16 removed `torch.jit.load`, and still ships the function that the name stood for."""
    try:
        from torch.jit._serialization import load as load_archive
    except ImportError as error:
        raise CheckpointError(
            f"{checkpoint.name} is TorchScript, which torch {torch.__version__} can no longer load. Write the "
            'original module with gridarena.export(model, "agent.onnx", env=task_id), and submit that file.'
        ) from error
    try:
        with checkpoint.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return load_archive(file, map_location=device)
    except RuntimeError as error:
        raise CheckpointError(
            f"{checkpoint.name} is damaged, or needs what torch {torch.__version__} lacks: {get_last_line(error)}"
        ) from error
