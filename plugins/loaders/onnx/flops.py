"""Counts the floating-point operations of a graph's matrix products, convolutions and attention."""

from collections.abc import Mapping
from math import prod

import numpy as np
import onnx

from gridarena.plugins.loaders.onnx.batching import RECURRENT_OPERATORS


def count_graph_flops(graph: onnx.GraphProto, trace: Mapping[str, np.ndarray]) -> int:
    """`trace` has the value of every input and every node's output in one run."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes |= {name: value.shape for name, value in trace.items() if isinstance(value, np.ndarray)}
    product_count = 0
    for node in graph.node:
        operator = node.op_type.removeprefix("DynamicQuantize").removesuffix("Integer")
        inputs, output = [shapes.get(name, (1,)) for name in node.input], shapes.get(node.output[0], ())
        if operator == "MatMul":
            product_count += prod(output) * inputs[0][-1]
        elif operator == "Gemm":
            product_count += prod(inputs[0]) * output[1]
        elif operator in ("Conv", "ConvTranspose"):
            product_count += prod(output if operator == "Conv" else inputs[0]) * prod(inputs[1][1:])
        elif operator in RECURRENT_OPERATORS:
            product_count += prod(inputs[0][:2]) * (prod(inputs[1]) + prod(inputs[2]))
        elif operator == "Attention":
            product_count += (prod(inputs[0]) + prod(output)) * inputs[1][-2]
    return 2 * product_count
