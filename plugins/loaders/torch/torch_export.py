"""Loads the programs of `torch.export`, from an archive or in memory."""

import copy
import io
import re
import warnings
import zipfile
from functools import partial
from importlib import import_module
from typing import IO, Any

import torch
from torch.utils import _pytree as pytree

from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.archives import has_archive_members
from gridarena.plugins.loaders.network import find_observation_input
from gridarena.plugins.loaders.torch.introspection import copy_module, get_last_line
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.step import StepModule

_CUDA_DEVICE = re.compile(rb'"type": ?"cuda", ?"index": ?\w+')


def recognise(checkpoint: Checkpoint) -> bool:
    # The second is the layout of torch 2.7 and earlier.
    return any(has_archive_members(checkpoint, name) for name in ("archive_format", "serialized_exported_program.json"))


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    return create_program_policy(_read_program(checkpoint), setup)


def create_program_policy(program: Any, setup: Setup) -> TorchPolicy:
    if setup.device != "cpu":
        program = import_module("torch.export.passes").move_to_device_pass(copy.deepcopy(program), setup.device)
    placeholders = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    examples = [spec.arg.value if hasattr(spec.arg, "value") else placeholders[spec.arg.name] for spec in specs]
    input_shapes = [_get_declared_shape(tensor) for tensor in filter(torch.is_tensor, examples)]
    first_output = program.graph_signature.user_outputs[0]
    output = next(node.meta["val"] for node in program.graph.nodes if node.name == first_output)
    index, shapes, batch_size = find_observation_input(input_shapes, _get_declared_shape(output), setup)

    leaves = [_create_zeros(example, setup.device) if torch.is_tensor(example) else example for example in examples]
    observation = [leaf for leaf in leaves if torch.is_tensor(leaf)][index]
    arguments, keywords = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    create_step = partial(
        StepModule, example=observation, arguments=arguments, keywords=keywords, batch_size=batch_size
    )
    step = create_step(module := program.module())
    policy = TorchPolicy(step, step.create_signature(shapes), setup)
    policy.unused_entries = create_step(copy_module(module)).find_unused_members()
    return policy


def _read_program(checkpoint: Checkpoint) -> Any:
    if not recognise(checkpoint):
        raise CheckpointError(f"{checkpoint.name} is not an archive that torch.export.save wrote.")
    try:
        with checkpoint.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.export.load(_retarget_to_cpu(file))
    except (RuntimeError, AssertionError, LookupError, ValueError, zipfile.BadZipFile) as error:
        raise CheckpointError(
            f"{checkpoint.name} is damaged, or was exported by a torch that {torch.__version__} cannot read: "
            f"{get_last_line(error)} gridarena.export writes a file that any version reads."
        ) from error


def _retarget_to_cpu(file: IO[bytes]) -> IO[bytes]:
    """An archive names the device of each tensor in JSON, and `torch.export.load` has no `map_location`."""
    with zipfile.ZipFile(file) as archive:
        documents = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        if any(map(_CUDA_DEVICE.search, documents.values())):
            with zipfile.ZipFile(file := io.BytesIO(), "w") as retargeted:
                for name in archive.namelist():
                    content = archive.read(name)
                    if name in documents:
                        content = _CUDA_DEVICE.sub(b'"type": "cpu", "index": null', content)
                    retargeted.writestr(name, content)
    file.seek(0)
    return file


def _get_declared_shape(tensor: torch.Tensor) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in tensor.shape]


def _create_zeros(example: torch.Tensor, device: str) -> torch.Tensor:
    return torch.zeros([size or 1 for size in _get_declared_shape(example)], dtype=example.dtype, device=device)
