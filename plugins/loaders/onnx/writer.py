"""Writes a torch module as one ONNX file, with its options in the metadata or its transform in the graph."""

import contextlib
import io
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.onnx.reader import MISSIONS_KEY, OPTIONS_KEY, STATE_KEY
from gridarena.plugins.loaders.output_roles import OutputRoles
from gridarena.plugins.loaders.torch.introspection import get_last_line
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.loaders.torch.step import StepModule
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.arrays import iter_arrays
from gridarena.plugins.transforms.layouts import get_layout
from gridarena.plugins.transforms.pipeline import Transform

_TRACER_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
"""What torch's tracing exporter raises for code that it does not support."""


class PreprocessedNetwork(nn.Module):
    """A network behind a transform, as one module that takes Minigrid's observation.

    `forward` takes the parts of the observation in `inputs`, then `states`, and returns the new states last.
    """

    def __init__(
        self,
        network: TorchPolicy,
        transform: Transform,
        example: dict[str, Any],
        input_names: Sequence[str],
        *,
        is_lookup: bool,
    ) -> None:
        """Unless `is_lookup`, `transform` is the author's, and must neither stack frames nor read the mission."""
        super().__init__()
        self.network, self.roles, self._transform = network.module, network.roles, transform
        self._is_lookup = is_lookup
        self._network_inputs = [(array, torch.from_numpy(array).dtype) for array in network.signature.examples]
        example = example | {"mission": 0}
        self.inputs = {name: torch.tensor(np.array([example[name]], np.int64)) for name in input_names}
        self.states = [torch.tensor(state) for state in network.signature.states]
        if transform.stack_size > 1:
            # The earlier frames are one more state, as the table's row for each cell, the direction and the mission.
            self.states.append(torch.zeros(transform.stack_size - 1, example["image"][..., 0].size + 2))

    def forward(self, *arguments: torch.Tensor) -> tuple[torch.Tensor, ...]:
        observations: dict[str, Any] = dict(zip(self.inputs, arguments, strict=False))
        states, history, is_first = list(arguments[len(self.inputs) :]), None, None
        if not self._is_lookup:
            observations |= {"image": observations["image"].to(torch.uint8), "mission": [""]}
        if has_history := self._transform.stack_size > 1:
            history = states.pop().long()[None]
            is_first = history[:, -1, 0] == 0  # No real cell has the table's row 0.
        values, history = self._transform.apply(observations, history, is_first)
        pairs = zip(iter_arrays(values), self._network_inputs, strict=True)
        # The shapes are Python numbers, since the tracing exporter cannot split a cell's gates of unknown size.
        inputs = [value.reshape(like.shape).to(dtype) for value, (like, dtype) in pairs]
        outputs = self.network(*inputs, *states)
        return (*outputs, history[0, 1:].float()) if has_history else outputs

    def can_run_on_tensors(self) -> bool:
        try:
            self(*self.inputs.values(), *self.states)
        except Exception:  # The author's code may raise anything for a tensor.
            return False
        return True


def check_exportable(network: TorchPolicy) -> None:
    if network.is_random:
        raise CheckpointError(
            "The module draws random numbers, which a data file cannot repeat. Export one that returns its logits "
            'or Q-values, and give actions="sample" if it should sample.'
        )
    if network.is_stateful:
        raise CheckpointError(
            "The module changes its own attributes when it is called, which a graph cannot. Pass the state in and "
            "out instead: forward(image, state) -> (scores, state)."
        )


def serialize_network(network: TorchPolicy, options: Options) -> bytes:
    """Return an ONNX file whose input is the observation as `options` encode it."""
    shape = network.signature.shapes[get_layout(options)]
    image = torch.ones(shape, dtype=torch.float32 if network.signature.dtype.kind == "f" else torch.int64)
    model = _trace(network.module, {"image": image}, network.module.states)
    return _serialize(model, network.roles, network.module.states, {OPTIONS_KEY: options.to_dict()})


def serialize_preprocessed_network(module: PreprocessedNetwork, options: Options, missions: Sequence[str]) -> bytes:
    """Return an ONNX file whose inputs are the raw observation, with a mission as its index in `missions`."""
    metadata: dict[str, Any] = {MISSIONS_KEY: list(missions)} if "mission" in module.inputs else {}
    axes = "xyc" if "image" in module.inputs else None
    metadata[OPTIONS_KEY] = Options(axes=axes, scale=1.0).with_defaults(options).to_dict()
    return _serialize(_trace(module, module.inputs, module.states), module.roles, module.states, metadata)


def _serialize(
    model: onnx.ModelProto, roles: OutputRoles, states: Sequence[torch.Tensor], metadata: dict[str, Any]
) -> bytes:
    for index in sorted(roles.overruled, reverse=True):
        del model.graph.output[index]
    if any(state.any() for state in states):
        metadata |= {STATE_KEY: [state.ravel().tolist() for state in states]}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


def _trace(module: nn.Module, inputs: dict[str, torch.Tensor], states: Sequence[torch.Tensor]) -> onnx.ModelProto:
    # The tracer restores the root's mode on the whole tree when it ends, and a new root is in training mode.
    module.training = False
    example = (*inputs.values(), *(state.detach().clone() for state in states))
    try:
        with warnings.catch_warnings(action="ignore"), _discard_stdout():
            return _run_exporters(module, example, list(inputs))
    except CheckpointError:
        raise
    except Exception as error:  # The exporters run the author's code.
        raise CheckpointError(
            f"Torch cannot write this module as ONNX: {get_last_line(error.__cause__ or error)} "
            "Submit it as a .py agent, zipped with its weights."
        ) from error


@contextlib.contextmanager
def _discard_stdout() -> Iterator[None]:
    """When the tracing exporter fails, its C++ code prints the graph to file descriptor 1, whatever `verbose` is."""
    original = os.dup(1)
    try:
        with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):  # noqa: PTH123
            os.dup2(null.fileno(), 1)
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _run_exporters(module: nn.Module, example: tuple[torch.Tensor, ...], names: list[str]) -> onnx.ModelProto:
    """The tracing exporter takes a tenth of a second. The dynamo one takes several seconds, and supports more."""
    scripts = [submodule for submodule in module.modules() if isinstance(submodule, torch.jit.ScriptModule)]
    # The tracer reads a TorchScript module, but cannot follow a call into one.
    source = module.wrapped_module if isinstance(module, StepModule) and module.wrapped_module in scripts else module
    try:
        torch.onnx.export(source, example, file := io.BytesIO(), input_names=names, dynamo=False)  # type: ignore[arg-type]
        return onnx.ModelProto.FromString(file.getvalue())
    except _TRACER_ERRORS as error:
        if scripts:
            raise CheckpointError(
                f"torch {torch.__version__} cannot write this TorchScript module as ONNX. Export the module that it "
                "was made from, or submit the TorchScript file itself."
            ) from error
    return torch.onnx.export(module, example, input_names=names, dynamo=True, verbose=False).model_proto  # type: ignore[union-attr]
