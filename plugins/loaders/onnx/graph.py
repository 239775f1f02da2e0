"""Reads and validates an ONNX upload.

The result is one graph in memory, so that the runtime never opens a path that the file names.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from gridarena.plugins.checkpoint import (
    MAX_UNPACKED_BYTES,
    Checkpoint,
    create_damaged_file_error,
    is_unsafe_path,
    read_head,
)
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.network import create_missing_state_error
from gridarena.plugins.loaders.onnx.batching import RECURRENT_OPERATORS

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_SINGLE_FILE_REMEDY = "or export one file with torch.onnx.export(..., external_data=False)"


def is_onnx_file(path: Path) -> bool:
    """A model begins with its IR version, a small number in field 1, followed by another field."""
    head = read_head(path)
    return len(head) > 2 and head[0] == 0x08 and 0 < head[1] < 32 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42"


def read_model(checkpoint: Checkpoint) -> onnx.ModelProto:
    # Raw weights can begin as a model does, so the smaller file is tried first.
    names = [name for name, path in checkpoint.files.items() if is_onnx_file(path)]
    if not names:
        raise CheckpointError(f"{checkpoint.name} is not an ONNX model.")
    name = min(names, key=lambda name: checkpoint.files[name].stat().st_size)
    try:
        model = onnx.ModelProto.FromString(checkpoint.use(name).read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.graph.output or not model.opset_import:
        raise create_damaged_file_error(name, "ONNX model")
    _inline_weights(model, name, checkpoint)
    return model


def iter_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node, including those in functions and in the bodies of If and Loop."""
    for graph in [*_list_graphs(model), *model.functions]:
        yield from graph.node


def _list_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    containers = [model.graph, *model.functions]
    for container in containers:
        for node in container.node:
            for attribute in node.attribute:
                containers += [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs
    return [container for container in containers if isinstance(container, onnx.GraphProto)]


def _iter_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    sparse = []
    for graph in _list_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    attributes = [attribute for node in iter_nodes(model) for attribute in node.attribute]
    for attribute in attributes + [default for function in model.functions for default in function.attribute_proto]:
        yield from [attribute.t, *attribute.tensors]
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _inline_weights(model: onnx.ModelProto, name: str, checkpoint: Checkpoint) -> None:
    external = [tensor for tensor in _iter_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]
    if not external:
        return
    references = [{entry.key: entry.value for entry in tensor.external_data} for tensor in external]
    locations = {str(reference.get("location", "")) for reference in references}
    for location in locations:
        if is_unsafe_path(location):
            raise CheckpointError(f"{name} names a weights file outside the upload: {location[:200]!r}.")
    if len(locations) > 1:
        raise CheckpointError(f"{name} keeps its weights in {len(locations)} files. Use one, {_SINGLE_FILE_REMEDY}.")
    if len(other_files := [other for other in checkpoint.files if other != name]) != 1:
        raise CheckpointError(
            f"{name} keeps its weights in a separate file, {min(locations)[:200]}, which is missing. "
            f"Give the .onnx.data file together with it, {_SINGLE_FILE_REMEDY}."
        )
    weights, end, total = checkpoint.use(other_files[0]).read_bytes(), 0, 0
    for tensor, reference in zip(external, references, strict=True):
        offset = int(reference.get("offset", 0))
        length = int(reference.get("length", len(weights) - offset))
        end, total = max(end, offset + length), total + length
        if min(offset, length) < 0 or total > MAX_UNPACKED_BYTES:
            raise CheckpointError(f"{name} claims weights of an impossible size.")
        tensor.raw_data = weights[offset : offset + length]
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    if end != len(weights):
        raise CheckpointError(
            f"{name} needs a weights file of {end:,} bytes, and the one given has {len(weights):,}: "
            "it is truncated, or belongs to another model."
        )


def reject_random_operators(model: onnx.ModelProto) -> None:
    """ONNX Runtime has one random stream for a whole session, so an episode's result would depend on the others."""
    nodes = list(iter_nodes(model))
    if operators := _RANDOM & {node.op_type for node in nodes}:
        raise CheckpointError(
            f"The graph draws random numbers ({', '.join(sorted(operators))}), so its score could not be repeated. "
            "Export it to give its logits or probabilities, and use the option actions=sample."
        )
    mode_inputs = [node.input[2] for node in nodes if node.op_type.endswith("Dropout") and any(node.input[2:3])]
    if mode_inputs and not all(_is_false(model, name) for name in mode_inputs):
        raise CheckpointError(
            "The graph has Dropout in training mode, which draws random numbers. Call model.eval() before exporting."
        )


def reject_stateless_recurrence(model: onnx.ModelProto, states: Sequence[str], trace: Mapping[str, np.ndarray]) -> None:
    stateful_values = set(states)
    for node in model.graph.node:
        if not stateful_values.isdisjoint(node.input):
            stateful_values.update(filter(None, node.output))
    layers = [node for node in iter_nodes(model) if node.op_type.removeprefix("DynamicQuantize") in RECURRENT_OPERATORS]
    for layer in layers:
        # A layer that runs along the rows or cells of one image needs no state.
        is_one_step = layer.input[0] not in trace or len(trace[layer.input[0]]) == 1
        if is_one_step and stateful_values.isdisjoint(layer.input[5:7]):
            raise create_missing_state_error(f"it has the operator {layer.op_type}")
    # A cell is exported as plain arithmetic, so only the names of its weights identify it.
    cells = [tensor.name for tensor in model.graph.initializer if "weight_ih" in tensor.name]
    if cells and not layers and not states:
        raise create_missing_state_error(f"it has the weights {cells[0]}")


def _is_false(model: onnx.ModelProto, name: str) -> bool:
    tensors = [tensor for tensor in model.graph.initializer if tensor.name == name]
    tensors += [node.attribute[0].t for node in iter_nodes(model) if node.op_type == "Constant" and name in node.output]
    return bool(tensors) and not any(numpy_helper.to_array(tensor).any() for tensor in tensors)
