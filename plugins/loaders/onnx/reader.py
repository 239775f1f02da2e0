"""Loads an ONNX graph as a policy: on ONNX Runtime for the CPU, and converted to a torch module for a GPU."""

import json
from functools import partial
from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gridarena.plugins.api import BATCHED, Policy, Setup, format_unbatched_path
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error, is_python_source
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.network import (
    ForwardFunction,
    NetworkPolicy,
    Signature,
    are_outputs_close,
    find_observation_input,
    run_row_by_row,
    select_first_copy,
)
from gridarena.plugins.loaders.onnx.batching import UnbatchableError, add_batch_axis
from gridarena.plugins.loaders.onnx.flops import count_graph_flops
from gridarena.plugins.loaders.onnx.graph import (
    is_onnx_file,
    read_model,
    reject_random_operators,
    reject_stateless_recurrence,
)
from gridarena.plugins.loaders.onnx.sessions import RUNTIME, RUNTIME_ERRORS, Session, describe_runtime_error
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import make_minigrid_spaces
from gridarena.plugins.transforms.layouts import DIRECTION_COUNT, AuxiliaryInput

OPTIONS_KEY, STATE_KEY = "gridarena.options", "gridarena.initial_state"
MISSIONS_KEY = "gridarena.missions"
"""Keys of a model's metadata, with JSON values: its options, the initial value of each recurrent input, and the
missions that its input `mission` indexes."""
_MALFORMED_GRAPH_ERRORS = (ValueError, TypeError, LookupError, AttributeError)
_SESSION_ERRORS = (*RUNTIME_ERRORS, RuntimeError, MemoryError)
_WARM_UP_SETUP = Setup("", make_minigrid_spaces(7, (7, 7), (7, 7)), Options(), "cpu")
_MAX_STATE_SIZE = 1 << 16
_CONTINUOUS_REASON = "in torch's float32 a continuous action depends on the batch size"


def recognise(checkpoint: Checkpoint) -> bool:
    paths = checkpoint.files.values()
    # Beside a .py agent, the graph is a resource of that agent.
    return any(map(is_onnx_file, paths)) and not any(map(is_python_source, paths))


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    try:
        return create_graph_policy(read_model(checkpoint), setup)
    except RUNTIME_ERRORS as error:
        raise CheckpointError(describe_runtime_error(error)) from error
    except _MALFORMED_GRAPH_ERRORS as error:
        raise create_damaged_file_error(checkpoint.name, "ONNX model") from error


def create_graph_policy(model: onnx.ModelProto, setup: Setup) -> Policy:
    """Return the policy of `model`, which is rewritten in place and cannot be used afterwards.

    On a GPU it is a `TorchPolicy` unless its `cpu_fallback_reason` says why not.
    """
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    setup = setup.with_default_options(Options.parse(json.loads(metadata.get(OPTIONS_KEY, "{}"))))
    reject_random_operators(model)
    names, signature, batch_size = _read_signature(model.graph, setup, json.loads(metadata.get(MISSIONS_KEY, "[]")))
    for state, values in zip(signature.states, json.loads(metadata.get(STATE_KEY, "[]")), strict=False):
        state[...] = np.reshape(values, state.shape)

    probes = signature.create_probes()
    unbatched = _UnbatchedSession(model, names, batch_size)
    trace = unbatched.trace([values[0, ...] for values in probes])
    reject_stateless_recurrence(model, names[1 + len(signature.extras) :], trace)
    reference, flop_count = partial(run_row_by_row, unbatched.run), count_graph_flops(model.graph, trace)
    expected, unbatched_reason = reference(probes), _rewrite_for_batches(model, trace, names, batch_size)
    policy: NetworkPolicy | None = None
    cpu_reason = ""
    if setup.device == "cuda":
        from gridarena.plugins.loaders.onnx.conversion import ConversionError, create_converted_policy

        if not (cpu_reason := _CONTINUOUS_REASON if setup.spaces.has_array_actions else unbatched_reason):
            try:
                policy = create_converted_policy(model, trace, names, signature, setup, reference, expected)
            except ConversionError as error:
                cpu_reason = str(error)
    if not policy:
        forward: ForwardFunction = reference
        if not unbatched_reason:
            try:
                forward = _create_batched_forward(model, names, probes, expected)
            except UnbatchableError as error:
                unbatched_reason = str(error)
        policy = NetworkPolicy(forward, signature, setup, expected)
        policy.execution_path = format_unbatched_path(unbatched_reason) if unbatched_reason else BATCHED
        policy.cpu_fallback_reason = cpu_reason and f"The ONNX graph needs {RUNTIME}: {cpu_reason.rstrip('.')}."
    policy.flop_count, policy.ignores = flop_count, ("activation", "extractor")
    return policy


def _rewrite_for_batches(
    model: onnx.ModelProto, trace: dict[str, np.ndarray], inputs: list[str], batch_size: int
) -> str:
    """Add a batch axis to `model`. Return the reason if that is impossible, and otherwise an empty string."""
    if batch_size > 1:
        return f"the graph has a fixed batch size of {batch_size}"
    try:
        add_batch_axis(model, trace, inputs)
    except UnbatchableError as error:
        return str(error)
    except _MALFORMED_GRAPH_ERRORS as error:
        return f"rewriting the graph raised {type(error).__name__}"
    return ""


def _create_batched_forward(
    model: onnx.ModelProto, inputs: list[str], probes: list[np.ndarray], expected: list[np.ndarray]
) -> ForwardFunction:
    """Return a function that maps `probes` to `expected` in one call, or raise `UnbatchableError`."""
    try:
        session = Session(model, inputs, is_optimized=True)
        forward = partial(session.run, [output.name for output in model.graph.output])
        if are_outputs_close(forward(probes), expected):
            return forward
    except (*_SESSION_ERRORS, *_MALFORMED_GRAPH_ERRORS) as error:
        raise UnbatchableError(f"{RUNTIME} rejects the batched graph with {type(error).__name__}") from error
    raise UnbatchableError("the batched graph gives different outputs")


class _UnbatchedSession:
    """Runs the original graph on one observation, repeated if its batch size is fixed, and exposes every value."""

    def __init__(self, model: onnx.ModelProto, inputs: list[str], batch_size: int) -> None:
        graph = model.graph
        self._inputs, self._batch_size = inputs, batch_size
        self._outputs = [output.name for output in graph.output]
        self._values = list(dict.fromkeys(name for node in graph.node for name in node.output if name))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._values if name not in self._outputs)
        self._session = Session(model, inputs)
        del graph.output[len(self._outputs) :]

    def trace(self, inputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        inputs = self._repeat_observation(inputs)
        values = self._session.run(self._values, inputs)
        return dict(zip([*self._inputs, *self._values], [*inputs, *values], strict=True))

    def run(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = self._session.run(self._outputs, self._repeat_observation(inputs))
        return select_first_copy(outputs, self._batch_size, [state.shape for state in inputs[1:]])

    def _repeat_observation(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return inputs if self._batch_size == 1 else [inputs[0].repeat(self._batch_size, axis=0), *inputs[1:]]


def _read_signature(graph: onnx.GraphProto, setup: Setup, missions: list[str]) -> tuple[list[str], Signature, int]:
    """Return the names of the inputs with the observation first, their signature, and the graph's batch size."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    index, shapes, batch_size = find_observation_input(
        [_get_sizes(value) for value in inputs], _get_sizes(graph.output[0]), setup
    )
    image = inputs[index]
    extras = {
        value.name: _identify_input(value, graph, missions) if setup.spaces.has_grid_image else None
        for value in inputs
        if value is not image
    }
    state_inputs = [value for value in inputs if value is not image and not extras[value.name]]
    auxiliary = {name: extra for name, extra in extras.items() if extra}
    state_shapes = [[size or 1 for size in _get_sizes(value)] for value in state_inputs]
    if sum(map(prod, state_shapes)) > _MAX_STATE_SIZE:
        raise CheckpointError(f"Beside the image the model takes over {_MAX_STATE_SIZE:,} values, which is the limit.")
    states = [np.zeros(shape, _get_dtype(value)) for shape, value in zip(state_shapes, state_inputs, strict=True)]
    signature = Signature(
        shapes, _get_dtype(image), states, [output.name for output in graph.output], [*auxiliary.values()]
    )
    return [image.name, *auxiliary, *(value.name for value in state_inputs)], signature, batch_size


def _identify_input(value: onnx.ValueInfoProto, graph: onnx.GraphProto, missions: list[str]) -> AuxiliaryInput | None:
    """Return the part of the observation that an input beside the image holds, or None for a recurrent state."""
    shape, dtype = tuple(size or 1 for size in _get_sizes(value)), _get_dtype(value)
    if value.name == "mission" and missions:
        return AuxiliaryInput("mission", shape, dtype, missions)
    # One unnamed value could be the last action or a mask, and four could be a state that is also an output.
    is_one_hot = prod(shape) == DIRECTION_COUNT and all(
        prod(filter(None, _get_sizes(output))) != DIRECTION_COUNT for output in graph.output[1:]
    )
    is_named = "dir" in value.name.lower() and prod(shape) in (1, DIRECTION_COUNT)
    return AuxiliaryInput("direction", shape, dtype) if is_named or is_one_hot else None


def _get_sizes(value: onnx.ValueInfoProto) -> list[int | None]:
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def _get_dtype(value: onnx.ValueInfoProto) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def warm_up() -> None:
    create_graph_policy(_create_warm_up_graph(), _WARM_UP_SETUP)


def _create_warm_up_graph() -> onnx.ModelProto:
    weights = [numpy_helper.from_array(np.zeros((7, 147), np.float32), "weights")]
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("Gemm", ["flat", "weights"], ["hidden"], transB=1),
        helper.make_node("Relu", ["hidden"], ["scores"]),
    ]
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 7, 7])
    scores = helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [1, 7])
    graph = helper.make_graph(nodes, "warm-up", [image], [scores], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
