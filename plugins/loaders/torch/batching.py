"""Runs a module for one observation on many: under `torch.vmap`, or with the rows along the module's own batch axis.

`torch.vmap` gives each row the output that it would get alone, whatever the module computes. A native batch reaches
torch's fused recurrent and attention kernels, and is used only where it is shown to give the same outputs.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gridarena.plugins.loaders.network import are_outputs_close
from gridarena.plugins.loaders.torch.recurrent_rules import register_recurrent_rules
from gridarena.plugins.loaders.torch.step import to_numpy
from gridarena.plugins.transforms.layouts import Shape

BatchFunction = Callable[..., Sequence[Tensor]]
"""Maps tensors to tensors, each with a leading axis that has one row per observation."""
BATCHING_ERRORS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError, torch.jit.Error)
"""What torch and NumPy raise for a batch that an operation does not support."""
_MAX_AXIS_COMBINATIONS = 16
_TRIAL_ROWS, _FIXED_ROW = [0, 1, 2, 3, 1], 2
"""The probes in a trial batch, and the index of the row that both trial batches share."""


def vectorize_module(module: nn.Module) -> BatchFunction:
    register_recurrent_rules()
    return torch.vmap(module)


def run_in_chunks(function: BatchFunction, chunk_size: int, *inputs: Tensor) -> Sequence[Tensor]:
    if len(inputs[0]) <= chunk_size:
        return function(*inputs)
    chunks = [function(*chunk) for chunk in zip(*(rows.split(chunk_size) for rows in inputs), strict=True)]
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]


class NativeBatch:
    """Calls a module once, with the rows along one axis of each input."""

    def __init__(self, module: nn.Module, input_axes: Sequence[int | None]) -> None:
        """Each of `input_axes` has size 1 for one observation. None stands for a new first axis."""
        self._module, self._input_axes = module, input_axes
        self.output_layouts: list[tuple[int, Shape]] = []
        """The batch axis of each output, and the output's shape for one observation."""

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if len(inputs[0]) == 1:  # A `squeeze()` in the module would remove a new axis of size 1.
            return [output[None] for output in self._module(*(rows[0] for rows in inputs))]
        pairs = zip(self.call_module(inputs), self.output_layouts, strict=True)
        return [output.movedim(axis, 0).reshape(len(inputs[0]), *shape) for output, (axis, shape) in pairs]

    def call_module(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        pairs = zip(inputs, self._input_axes, strict=True)
        return self._module(
            *(rows if axis is None else rows.squeeze(axis + 1).movedim(0, axis).contiguous() for rows, axis in pairs)
        )


def find_native_batch(module: nn.Module, vectorized: BatchFunction, probes: Sequence[Tensor]) -> NativeBatch | None:
    """Return a native batch whose rows are independent and equal to those of `vectorized`, or None.

    That `vectorized` runs shows that no branch of `module` depends on a tensor's values. Any other dependence between
    rows is arithmetic. It changes some bit of a fixed row's outputs when the other rows change, or it starts at a
    threshold that the probes do not reach, which `_are_rows_isolated` detects.
    """
    mixed = [rows[_TRIAL_ROWS] for rows in probes]
    isolated = [torch.zeros_like(rows) for rows in mixed]
    for rows, zeros in zip(mixed, isolated, strict=True):
        # Its values are smaller than the other rows', so that it does not hold the batch's maximum.
        zeros[_FIXED_ROW] = rows[_FIXED_ROW] = (rows[_FIXED_ROW] / 2).to(rows.dtype)

    def run_trial(function: BatchFunction, inputs: Sequence[Tensor]) -> list[np.ndarray]:
        return to_numpy(function(*map(torch.clone, inputs)))

    try:
        expected = run_trial(vectorized, mixed)
    except BATCHING_ERRORS:
        return None
    for input_axes in _iterate_input_axes([tuple(rows.shape[1:]) for rows in probes]):
        batch = NativeBatch(module, input_axes)
        try:
            outputs = batch.call_module([rows.clone() for rows in mixed])
            batch.output_layouts = [
                (_find_output_axis(output, rows), rows.shape[1:])
                for output, rows in zip(to_numpy(outputs), expected, strict=True)
            ]
            pairs = zip(run_trial(batch, mixed), run_trial(batch, isolated), strict=True)
        except BATCHING_ERRORS:
            continue
        if all(np.array_equal(left[_FIXED_ROW], right[_FIXED_ROW]) for left, right in pairs):
            return batch if _are_rows_isolated(batch, mixed) else None
    return None


def _are_rows_isolated(batch: NativeBatch, inputs: Sequence[Tensor]) -> bool:
    """Whether the fixed row's outputs stay free of NaN when every other row of each float input is NaN."""
    tainted = [torch.full_like(rows, torch.nan) if rows.is_floating_point() else rows.clone() for rows in inputs]
    for tainted_rows, rows in zip(tainted, inputs, strict=True):
        tainted_rows[_FIXED_ROW] = rows[_FIXED_ROW]
    try:
        with _NanPropagationCheck():
            outputs = batch(*tainted)
    except BATCHING_ERRORS:
        return False
    return not _contains_nan([rows[_FIXED_ROW] for rows in outputs])


class _NanPropagationCheck(TorchDispatchMode):
    """Raises `ValueError` for an operator that drops NaN, such as a comparison or a cast to an integer.

    The operator's result could reach another row undetected, or be an invalid index, which is fatal on a GPU.
    """

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, has_nan_input = function.overloadpacket.__name__, _contains_nan((args, kwargs))
        result = function(*args, **kwargs or {})
        reads_only_shape = name.startswith("new_") or name.endswith("_like")
        has_values = any(torch.is_tensor(leaf) and leaf.numel() for leaf in pytree.tree_leaves(result))
        if has_nan_input and has_values and not reads_only_shape and not _contains_nan(result):
            raise ValueError(f"The operator {name} does not propagate NaN.")
        return result


def _contains_nan(values: Any) -> bool:
    return any(leaf.isnan().any().item() for leaf in pytree.tree_leaves(values) if torch.is_tensor(leaf))


def _iterate_input_axes(shapes: Sequence[Shape]) -> Iterator[list[int | None]]:
    """Yield a batch axis for each input. The inputs after the first share an axis if they share a shape."""
    keys = [(index > 0, shape) for index, shape in enumerate(shapes)]
    choices: dict[tuple[bool, Shape], list[int | None]] = {
        key: [axis for axis, size in enumerate(key[1][:2]) if size == 1] or [None] for key in keys
    }
    for axes in islice(product(*choices.values()), _MAX_AXIS_COMBINATIONS):
        axis_by_key = dict(zip(choices, axes, strict=True))
        yield [axis_by_key[key] for key in keys]


def _find_output_axis(output: np.ndarray, expected: np.ndarray) -> int:
    """Return the axis along which `output` has the rows of `expected`, or raise `LookupError`."""
    for axis, size in enumerate(output.shape):
        if size == len(expected) and are_outputs_close([np.moveaxis(output, axis, 0).ravel()], [expected.ravel()]):
            return axis
    raise LookupError(f"No axis of an output of shape {output.shape} has the expected rows.")
