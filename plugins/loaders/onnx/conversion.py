"""Converts a batched ONNX graph into a torch module, which is how an ONNX file runs on a GPU.

The operators come from onnx2pytorch. Its own module keeps shapes and indices as tensors on the device, and would
synchronise with the host to read each one, so `GraphModule` calls the operators itself. Only a run on a GPU imports
this module.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx2pytorch.convert.operations import convert_operations
from torch import Tensor, nn
from torch.nn import functional

from gridarena.plugins.api import Setup
from gridarena.plugins.loaders.network import ForwardFunction, Signature, are_outputs_close
from gridarena.plugins.loaders.onnx.batching import RECURRENT_OPERATORS, get_attribute, get_opset
from gridarena.plugins.loaders.torch.batching import BATCHING_ERRORS
from gridarena.plugins.loaders.torch.introspection import get_last_line
from gridarena.plugins.loaders.torch.policy import TorchPolicy

_CHECKED_STEP_COUNT = 3
_LAYERS = {"BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization", *RECURRENT_OPERATORS}
"""The operators that onnx2pytorch converts to modules that hold their constant inputs."""
_HOST_INPUTS = {
    **dict.fromkeys(("Expand", "OneHot", "Reshape", "Split"), (1,)),
    **dict.fromkeys(("Clip", "Pad", "Slice"), (1, 2, 3, 4)),
}
"""The indices of the inputs that torch takes as Python numbers."""


class ConversionError(Exception):
    """The graph cannot run in torch. The message is a clause that gives the reason."""


def create_converted_policy(
    model: onnx.ModelProto,
    trace: Mapping[str, np.ndarray],
    inputs: Sequence[str],
    signature: Signature,
    setup: Setup,
    reference: ForwardFunction,
    expected: list[np.ndarray],
) -> TorchPolicy:
    """Return a policy on `setup.device` whose outputs match ONNX Runtime's, or raise `ConversionError`.

    Args:
        model: A graph after `add_batch_axis`. It is not modified.
        trace: The value of every node's output in one run of the original graph.
        inputs: The names of the graph's inputs, in the order of `signature`.
        signature: Its inputs and outputs.
        setup: The task, the options and the device.
        reference: The original graph on ONNX Runtime.
        expected: The outputs of `reference` for the signature's probes.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            policy = TorchPolicy(GraphModule(model, trace, inputs, setup.device), signature, setup, probed=expected)
            _check_outputs(policy, reference, expected)
    except torch.OutOfMemoryError:
        raise
    except BATCHING_ERRORS as error:
        raise ConversionError(f"its conversion raised {type(error).__name__}: {get_last_line(error):.100}") from error
    return policy


def _check_outputs(policy: TorchPolicy, reference: ForwardFunction, expected: list[np.ndarray]) -> None:
    """Compare on several rows and on one, and with states that earlier steps computed."""
    inputs, state_count = policy.signature.create_probes(), len(policy.signature.states)
    for step in range(_CHECKED_STEP_COUNT):
        if step:
            inputs[len(inputs) - state_count :] = [
                expected[index].reshape(-1, *state.shape).astype(state.dtype)
                for index, state in zip(policy.state_indices, policy.signature.states, strict=True)
            ]
            inputs = [rows[: _CHECKED_STEP_COUNT - step] for rows in inputs]
            expected = reference(inputs)
        if not are_outputs_close(policy.run(inputs), expected):
            raise ConversionError("its conversion gives other outputs than ONNX Runtime")


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    """Constants, and the names of values that depend on the graph's inputs."""
    outputs: list[str]
    released: list[str]
    """The values that no later call reads."""


class GraphModule(nn.Module):
    """A batched graph on one device. Its constants are folded by taking their values from `trace`."""

    def __init__(
        self, model: onnx.ModelProto, trace: Mapping[str, np.ndarray], inputs: Sequence[str], device: str
    ) -> None:
        super().__init__()
        graph, variables, nodes = model.graph, set(inputs), []
        self._inputs, self._outputs = inputs, [output.name for output in graph.output]
        for node in graph.node:
            if not variables.isdisjoint(node.input):
                variables.update(filter(None, node.output))
                nodes.append(node)
        weights = {tensor.name: tensor for tensor in graph.initializer}
        constants = {
            name: numpy_helper.to_array(weights[name]) if name in weights else trace[name]
            for name in {name for node in nodes for name in node.input if name} - variables
        }
        functions = _convert_nodes(nodes, constants, get_opset(model), device)
        tensors: dict[str, Tensor] = {}

        def get_argument(node: onnx.NodeProto, index: int, name: str) -> Any:
            if name not in constants:
                return name or None
            if _is_host_input(node, index, constants[name]):
                return constants[name].tolist()
            if name not in tensors:
                tensors[name] = torch.as_tensor(constants[name], device=device)
            return tensors[name]

        last_readers = {name: node for node in nodes for name in node.input if name in variables}
        self._calls = []
        for node, function in zip(nodes, functions, strict=True):
            names = [name for name in node.input if node.op_type not in _LAYERS or name in variables]
            released = [name for name in set(names) - set(self._outputs) if last_readers.get(name) is node]
            arguments = [get_argument(node, index, name) for index, name in enumerate(names)]
            self._calls.append(_Call(function, arguments, list(node.output), released))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self._inputs, inputs, strict=True))
        for function, arguments, outputs, released in self._calls:
            result = function(*[values[argument] if type(argument) is str else argument for argument in arguments])
            values.update(zip(outputs, (result,) if isinstance(result, Tensor) else result, strict=False))
            for name in released:
                del values[name]
        return tuple(values[name] for name in self._outputs)


def _is_host_input(node: onnx.NodeProto, index: int, value: np.ndarray) -> bool:
    if node.op_type == "Gather":
        return index == 1 and value.ndim == 0
    return index in _HOST_INPUTS.get(node.op_type, (1,) if node.op_type.startswith("Reduce") else ())


def _convert_nodes(
    nodes: Sequence[onnx.NodeProto], constants: Mapping[str, np.ndarray], opset: int, device: str
) -> list[Callable[..., Any]]:
    """Return a function of its inputs for each node."""
    functions = [_create_direct_function(node) for node in nodes]
    remaining = [node for node, function in zip(nodes, functions, strict=True) if not function]
    names = {name for node in remaining if node.op_type in _LAYERS for name in node.input if name in constants}
    graph = helper.make_graph(remaining, "", [], [], [numpy_helper.from_array(constants[name], name) for name in names])
    # Layers initialise their weights at random before they load them.
    with torch.random.fork_rng(devices=[]):
        converted = iter([module for _, _, module in convert_operations(graph, opset, enable_pruning=False)])
    return [function or next(converted).to(device).eval().forward for function in functions]


def _create_direct_function(node: onnx.NodeProto) -> Callable[..., Any] | None:
    """Return None unless onnx2pytorch's operator is unfused, copies weights or reads its arguments from tensors."""
    read = partial(get_attribute, node)
    match node.op_type:
        case "Clip" if not node.attribute:
            return torch.clamp if any(node.input[1:]) else lambda values, *_: values
        case "Concat":
            return partial(_concatenate_tensors, read("axis"))
        case "Gather":
            return partial(_gather_values, read("axis"))
        case "Gemm":
            return partial(_compute_gemm, read("alpha", 1.0), read("beta", 1.0), read("transB"))
        case "LayerNormalization" if len(node.output) == 1:
            return partial(_normalize_layer, read("axis", -1), read("epsilon", 1e-5))
        case "MatMul":
            return torch.matmul
        case "Slice":
            return _slice_tensor
    return None


def _concatenate_tensors(axis: int, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, axis)


def _gather_values(axis: int, values: Tensor, indices: Tensor | int) -> Tensor:
    if isinstance(indices, int):
        return values.select(axis, indices)
    leading_axes: list[Any] = [slice(None)] * (axis % values.ndim)
    return values[(*leading_axes, indices.long())]


def _compute_gemm(
    alpha: float, beta: float, is_transposed: int, inputs: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    weight = weight.t() if is_transposed else weight
    return inputs @ weight * alpha if bias is None else torch.addmm(bias, inputs, weight, beta=beta, alpha=alpha)


def _normalize_layer(axis: int, epsilon: float, values: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = values.shape[axis:]
    return functional.layer_norm(
        values, shape, scale.expand(shape), bias if bias is None else bias.expand(shape), epsilon
    )


def _slice_tensor(values: Tensor, starts: list[int], ends: list[int], axes: list[int], steps: Any = None) -> Tensor:
    for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(axes), strict=True):
        size = values.shape[axis]
        start, end, step = slice(start, end, step).indices(size)
        if step < 0:
            values, start, end, step = values.flip(axis), size - 1 - start, size - 1 - end, -step
        values = values[(*[slice(None)] * (axis % values.ndim), slice(start, end, step))]
    return values
