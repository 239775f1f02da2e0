"""Rewrites a graph for one observation into a batched graph, in which each row gets the output it would get alone.

Every value that depends on the inputs gains a leading batch axis, and each operator's axes are shifted past it. A mean
over a whole tensor therefore becomes a mean for each row, whatever batch size the graph was traced with.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gridarena.plugins.transforms.layouts import Shape

_RESHAPES = {"Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_ELEMENTWISE = {
    *("Abs", "Cast", "Ceil", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin"),
    *("IsInf", "IsNaN", "Softplus", "Softsign", "Sqrt", "Tanh"),
}
_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul"),
    *("Or", "Pow", "PRelu", "Sub", "Sum", "Where"),
}
_BATCH_FIRST = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool"),
    *("GroupNormalization", "InstanceNormalization", "MaxPool"),
}
_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "GatherElements", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "OneHot"), -1),
}
RECURRENT_OPERATORS = {"GRU", "LSTM", "RNN"}


class UnbatchableError(Exception):
    """The graph cannot run in batches. The message gives the reason."""


def add_batch_axis(model: onnx.ModelProto, trace: Mapping[str, np.ndarray], inputs: Sequence[str]) -> None:
    """Rewrite the model in place. `trace` has the value of every input and every node's output in one run."""
    _Rewriter(model, trace, inputs).rewrite()


class _Rewriter:
    def __init__(self, model: onnx.ModelProto, trace: Mapping[str, np.ndarray], inputs: Sequence[str]) -> None:
        self._graph, self._trace, self._inputs = model.graph, trace, inputs
        self._opset = get_opset(model)
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._nodes: list[onnx.NodeProto] = []
        self._batched = {name: (name, trace[name].shape) for name in inputs}
        """For each batched value, the tensor that holds it and that tensor's shape after the batch axis.

        A reshape only gives the tensor another name, and `_get_view` inserts the few that operators need.
        """

    def rewrite(self) -> None:
        graph = self._graph
        for node in graph.node:
            try:
                self._add_node(node)
            except UnbatchableError:
                raise UnbatchableError(f"no batching rule fits its operator {node.op_type[:40]}") from None
        for value in graph.input:
            if value.name in self._inputs:
                sizes: list[Any] = ["rows", *self._get_shape(value.name)]
                value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))
        if any(output.name not in self._batched for output in graph.output):
            raise UnbatchableError("one of its outputs is constant")
        names = [self._get_view(output.name) for output in graph.output]
        del graph.node[:], graph.output[:], graph.value_info[:]
        graph.node.extend(self._nodes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)

    def _add_node(self, original: onnx.NodeProto) -> None:
        node, operator = onnx.NodeProto(), original.op_type
        node.CopyFrom(original)
        batched_inputs = [index for index, name in enumerate(node.input) if name in self._batched]
        if node.domain not in ("", "ai.onnx") or any(attribute.HasField("g") for attribute in node.attribute):
            raise UnbatchableError
        if not batched_inputs:
            self._nodes.append(node)
        elif operator in ("Shape", "Size"):
            self._graph.initializer.append(numpy_helper.from_array(self._trace[node.output[0]], node.output[0]))
        elif operator in _RESHAPES and batched_inputs == [0]:
            self._batched[node.output[0]] = self._batched[node.input[0]]
        elif operator in _ELEMENTWISE and batched_inputs == [0]:
            node.input[0], shape = self._batched[node.input[0]]
            self._emit(node, shape)
        elif operator in _BROADCASTING or (operator == "MatMul" and batched_inputs != [0]):
            self._broadcast(node, batched_inputs)
        elif operator in _BATCH_FIRST or operator == "Gemm":
            self._add_batch_first(node, batched_inputs)
        elif operator in RECURRENT_OPERATORS:
            self._add_recurrent(node, batched_inputs)
        elif operator == "Gather" and batched_inputs == [1] and get_attribute(node, "axis", 0) == 0:
            node.input[1] = self._get_view(node.input[1])
            self._emit(node)
        elif operator == "GatherND":
            self._add_gather_nd(node, batched_inputs)
        elif operator == "Concat":
            self._add_concat(node, batched_inputs)
        elif batched_inputs == [0] or (operator == "GatherElements" and batched_inputs == [0, 1]):
            self._move_axes(node)
            for index in batched_inputs:
                node.input[index] = self._get_view(node.input[index])
            self._emit(node)
        else:
            raise UnbatchableError

    def _broadcast(self, node: onnx.NodeProto, batched_inputs: list[int]) -> None:
        result = self._get_shape(node.output[0])
        _require(node.op_type != "MatMul" or min(len(self._get_shape(name)) for name in node.input) > 1)
        for index in batched_inputs:
            shape = self._get_shape(node.input[index])
            node.input[index] = self._get_view(node.input[index], (1,) * (len(result) - len(shape)) + shape)
        self._emit(node)

    def _add_batch_first(self, node: onnx.NodeProto, batched_inputs: list[int]) -> None:
        """The batch axis is merged with the operator's own."""
        shape, result = self._get_shape(node.input[0]), self._get_shape(node.output[0])
        _require(batched_inputs == [0] and len(node.output) == 1)
        _require(not get_attribute(node, "transA") and not get_attribute(node, "training_mode"))
        node.input[0] = self._get_view(node.input[0], shape[1:])
        self._emit(node, result[1:])
        if shape[0] != 1:
            self._batched[node.output[0]] = (self._reshape(node.output[0], (-1, *result)), result)

    def _add_gather_nd(self, node: onnx.NodeProto, batched_inputs: list[int]) -> None:
        """The dynamo exporter writes every indexing by a tensor this way. Along one axis it becomes a faster Gather."""
        data, indices = node.input
        *index_shape, depth = self._get_shape(indices)
        batch_dims = get_attribute(node, "batch_dims")
        if batched_inputs == [0, 1]:
            _set_attribute(node, "batch_dims", batch_dims + 1)
            node.input[:] = [self._get_view(data), self._get_view(indices)]
        elif batched_inputs == [1] and not batch_dims and depth > 1:
            node.input[1] = self._get_view(indices)
        elif batched_inputs == [1] and not batch_dims:
            node = helper.make_node("Gather", [data, self._get_view(indices, tuple(index_shape))], node.output)
        else:
            _require(not batch_dims)
            # Constant indices into several axes are flat indices into their product.
            shape, coordinates = self._get_shape(data), np.moveaxis(self._get_value(indices), -1, 0)
            flat_indices = self._add_constant(np.ravel_multi_index(tuple(coordinates), shape[:depth], mode="wrap"))
            view = self._get_view(data, (prod(shape[:depth]), *shape[depth:]))
            node = helper.make_node("Gather", [view, flat_indices], node.output, axis=1)
        self._emit(node)

    def _add_concat(self, node: onnx.NodeProto, batched_inputs: list[int]) -> None:
        self._move_axes(node)
        for index in batched_inputs:
            node.input[index] = self._get_view(node.input[index])
        if constant_inputs := [index for index in range(len(node.input)) if index not in batched_inputs]:
            # A constant, such as a class token, gets its rows by broadcasting against one slice of a batched input.
            first_index, axis = self._add_constant([0]), get_attribute(node, "axis")
            rows = self._add_operator("Gather", [node.input[batched_inputs[0]], first_index], axis=axis)
            for index in constant_inputs:
                condition = self._add_constant(False, bool)
                node.input[index] = self._add_operator("Where", [condition, rows, node.input[index]])
        self._emit(node)

    def _add_recurrent(self, node: onnx.NodeProto, batched_inputs: list[int]) -> None:
        """The batch axis replaces the operator's batch of one, which is the second last axis of every value."""
        _require(0 in batched_inputs and set(batched_inputs) <= {0, 5, 6} and not get_attribute(node, "layout"))
        _require(not any(node.input[4:5]))
        for index, name in enumerate(node.input):
            if index in batched_inputs:
                length, count, width = self._get_shape(name)
                _require(count == 1)
                node.input[index] = (
                    self._reshape(self._batched[name][0], (1, -1, width))
                    if length == 1
                    else self._add_operator("Transpose", [self._get_view(name, (length, width))], perm=(1, 0, 2))
                )
            elif index in (5, 6) and name:
                # A layer that reads a mission or the cells of an image starts from zeros, which is the default.
                _require(not self._get_value(name).any())
                node.input[index] = ""
        _require(6 not in batched_inputs or 5 in batched_inputs)
        self._nodes.append(node)
        for name in filter(None, node.output):
            *leading, _, width = self._get_shape(name)
            order = (len(leading), *range(len(leading)), len(leading) + 1)
            rows = name if prod(leading) == 1 else self._add_operator("Transpose", [name], perm=order)
            self._batched[name] = (self._reshape(rows, (-1, prod(leading) * width)), (prod(leading) * width,))

    def _move_axes(self, node: onnx.NodeProto) -> None:
        operator, rank = node.op_type, len(self._get_shape(node.input[0]))
        if operator == "MatMul":
            _require(len(self._get_shape(node.input[1])) <= 2)
        elif operator in _DEFAULT_AXIS:
            _require(operator != "GatherElements" or node.input[1] in self._batched)
            _set_attribute(node, "axis", _shift_axes([get_attribute(node, "axis", _DEFAULT_AXIS[operator])])[0])
        elif operator in ("Softmax", "LogSoftmax"):
            _set_attribute(node, "axis", _shift_axes([get_attribute(node, "axis", 1 if self._opset < 13 else -1)])[0])
        elif operator == "Transpose":
            _set_attribute(node, "perm", [0, *_shift_axes(get_attribute(node, "perm", range(rank)[::-1]))])
        elif operator == "Slice" and self._opset >= 10:
            axes = self._get_input_list(node, 3) or range(len(self._get_input_list(node, 1)))
            self._set_input(node, 3, _shift_axes(axes), self._get_value(node.input[1]).dtype)
        elif operator == "Expand":
            _require(len(self._get_shape(node.output[0])) == rank)
        elif operator == "Pad" and self._opset >= 11 and not self._get_input_list(node, 3):
            pads = self._get_input_list(node, 1)
            self._set_input(node, 1, [0, *pads[:rank], 0, *pads[rank:]])
        elif operator.startswith("Reduce") and rank:
            axes = self._get_input_list(node, 1) or get_attribute(node, "axes", [])
            _require(bool(axes) or not get_attribute(node, "noop_with_empty_axes"))
            if self._opset >= (13 if operator == "ReduceSum" else 18):
                self._set_input(node, 1, _shift_axes(axes or range(rank)))
            else:
                _set_attribute(node, "axes", _shift_axes(axes or range(rank)))
        else:
            raise UnbatchableError

    def _emit(self, node: onnx.NodeProto, shape: Shape | None = None) -> None:
        self._nodes.append(node)
        for name in filter(None, node.output):
            self._batched[name] = (name, self._get_shape(name) if shape is None else shape)

    def _get_view(self, name: str, shape: Shape | None = None) -> str:
        """Return a tensor that holds the value with `shape` after the batch axis, by default its own shape."""
        _require(name in self._batched)
        requested = self._get_shape(name) if shape is None else shape
        tensor, tensor_shape = self._batched[name]
        return tensor if tensor_shape == requested else self._reshape(tensor, (-1, *requested))

    def _reshape(self, name: str, sizes: Shape) -> str:
        return self._add_operator("Reshape", [name, self._add_constant(sizes)])

    def _add_operator(self, operator: str, inputs: list[str], **attributes: Any) -> str:
        output = f"rows/value/{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _add_constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = f"rows/constant/{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def _set_input(self, node: onnx.NodeProto, index: int, values: Sequence[int], dtype: Any = np.int64) -> None:
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = self._add_constant(values, dtype)

    def _get_input_list(self, node: onnx.NodeProto, index: int) -> list[int]:
        return self._get_value(node.input[index]).tolist() if any(node.input[index : index + 1]) else []

    def _get_value(self, name: str) -> np.ndarray:
        return self._trace[name] if name in self._trace else numpy_helper.to_array(self._weights[name])

    def _get_shape(self, name: str) -> Shape:
        return self._trace[name].shape if name in self._trace else tuple(self._weights[name].dims)


def _shift_axes(axes: Sequence[int]) -> list[int]:
    return [axis + (axis >= 0) for axis in axes]


def get_opset(model: onnx.ModelProto) -> int:
    return max(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


def get_attribute(node: onnx.NodeProto, name: str, default: Any = 0) -> Any:
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def _set_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    remaining = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*remaining, helper.make_attribute(name, value)])


def _require(condition: bool) -> None:
    if not condition:
        raise UnbatchableError
