"""Finds a valid call of an author's module and its initial state, by trying the common signatures of `forward`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice, product
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from gridarena.plugins.api import Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.network import Signature, are_outputs_close
from gridarena.plugins.loaders.torch.action_method import ActionMethod
from gridarena.plugins.loaders.torch.introspection import (
    InputMismatchError,
    copy_module,
    list_parameters,
    translate_call_errors,
)
from gridarena.plugins.loaders.torch.step import StepModule, flatten_outputs, to_numpy
from gridarena.plugins.options import Options
from gridarena.plugins.randomness import seed_everything
from gridarena.plugins.transforms.arrays import iter_arrays, map_arrays
from gridarena.plugins.transforms.layouts import Shape, create_input_mismatch_error, format_shape, iter_layout_groups

_MAX_DTYPE_COMBINATIONS = 64


@torch.no_grad()
def infer_step(module: nn.Module, setup: Setup, state: Any = None) -> tuple[StepModule, Signature]:
    """Return the first call that works on a built-in encoding. The signature has every layout that fits it."""
    errors = []
    for dtype in (_get_float_dtype(module), torch.int64):
        for shapes in _iterate_candidate_shapes(module, setup):
            steps = {}
            for shape in dict.fromkeys(shapes.values()):
                example = torch.ones(shape, dtype=dtype, device=setup.device)
                try:
                    steps[shape] = StepModule(module, example, _complete_arguments(module, (example,), state))
                except InputMismatchError as error:
                    errors.append(f"{format_shape(shape)}, it raises {error}")
            if step := next(iter(steps.values()), None):
                return step, step.create_signature({key: shape for key, shape in shapes.items() if shape in steps})
    if state is None and any(_list_remaining_parameters(module, 1)):
        raise CheckpointError(
            f"The model takes none of the usual inputs (given {errors[0]}). It requires more arguments than the "
            "observation. If they are a recurrent state, pass its initial value, such as state=torch.zeros(1, 64), to "
            "gridarena.submit, evaluate or export. Otherwise pass preprocess=, a function from one observation to a "
            "tuple with an item for each argument."
        )
    first_weight = next((weight for weight in module.parameters() if weight.ndim > 1), torch.empty(0, 0))
    input_size = first_weight.shape[1] if first_weight.ndim == 2 else None
    raise create_input_mismatch_error(setup, f"none of the usual inputs (given {errors[0]})", input_size)


@torch.no_grad()
def infer_step_from_example(
    module: nn.Module, example: Any, device: str, state: Any = None, states: Sequence[torch.Tensor] | None = None
) -> tuple[StepModule, Signature]:
    """Return the first call that works on `example`, the arrays that the author's transform returned.

    `state` is the declared initial state. `states` are all remaining arguments, if the caller knows them.
    """
    errors, trial_module = [], copy_module(module)
    for inputs in _iterate_example_tensors(module, example, device):
        try:
            arguments = _complete_arguments(trial_module, inputs, state) if states is None else (*inputs, *states)
        except InputMismatchError as error:
            errors.append(error)
            continue
        tensors = list(iter_arrays(inputs))
        step = StepModule(module, tensors[0], arguments)
        return step, Signature({}, states=to_numpy(step.states[len(tensors) - 1 :]), examples=to_numpy(tensors))
    shapes = " and ".join(format_shape(array.shape) for array in iter_arrays(example))
    raise CheckpointError(
        f"The model cannot be called with the preprocessed observation, {shapes}. With a leading batch axis, it raises "
        f"{errors[0]}. preprocess must return one array for each argument of forward, with no batch axis."
    )


def _get_float_dtype(module: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)


def _list_batch_shapes(module: nn.Module) -> list[Shape]:
    """An action method often adds the batch axis itself, and would reduce over the wrong axis if given one."""
    return [(), (1,)] if isinstance(module, ActionMethod) and module.call.name != "forward" else [(1,), ()]


def _iterate_candidate_shapes(module: nn.Module, setup: Setup) -> Iterator[dict[Options, Shape]]:
    """Each encoding, starting with the raw image, is tried with every batch shape before the next one is."""
    for _, groups in groupby(iter_layout_groups(setup), key=lambda group: replace(next(iter(group)), axes=None)):
        for batch_shape, shapes in product([*_list_batch_shapes(module), (1, 1)], groups):
            yield {layout: (*batch_shape, *shape) for layout, shape in shapes.items()}


def _iterate_example_tensors(module: nn.Module, example: Any, device: str) -> Iterator[tuple[Any, ...]]:
    """Yield `example` as tensors, with and without a batch axis. Integers may be indices or may stand for floats."""

    def convert_example(batch_shape: Shape, dtypes: Iterator[torch.dtype]) -> tuple[Any, ...]:
        def convert_array(array: np.ndarray) -> torch.Tensor:
            return torch.tensor(array, dtype=next(dtypes), device=device).reshape(batch_shape + array.shape)

        return map_arrays(convert_array, example if isinstance(example, tuple) else (example,))

    float_dtype = _get_float_dtype(module)
    choices = [
        [float_dtype] if array.dtype.kind == "f" else [torch.bool if array.dtype == bool else torch.int64, float_dtype]
        for array in iter_arrays(example)
    ]
    for batch_shape, dtypes in product(_list_batch_shapes(module), islice(product(*choices), _MAX_DTYPE_COMBINATIONS)):
        yield convert_example(batch_shape, iter(dtypes))


def _complete_arguments(module: nn.Module, inputs: tuple[Any, ...], state: Any) -> tuple[Any, ...]:
    """Return `inputs` and the arguments that follow them on an episode's first step, or raise `InputMismatchError`."""
    if _is_reduced_over_batch_axis(module, inputs):
        raise InputMismatchError("no error, but reduces over the batch axis")
    errors = []
    for extras in _iterate_initial_arguments(module, inputs) if state is None else _list_state_arguments(state):
        try:
            with translate_call_errors():
                resolved = _resolve_initial_state(module, inputs, extras)
        except InputMismatchError as error:
            errors.append(error)
            continue
        if state is None and flatten_outputs(extras):
            _reject_ambiguous_state_shape(module, inputs, extras)
        return (*inputs, *resolved)
    raise errors[0]


def _list_state_arguments(state: Any) -> list[tuple[Any, ...]]:
    """A declared `state` is one argument, or a sequence with an argument for each parameter, as in forward(x, h, c)."""
    return [(state,), tuple(state)] if isinstance(state, tuple | list) else [(state,)]


def _call_on_copies(module: nn.Module, *arguments: Any) -> Any:
    """Call `module` on copies of the tensors in `arguments`, which it may modify in place."""
    return module(*pytree.tree_map_only(torch.Tensor, torch.clone, arguments))


def _is_reduced_over_batch_axis(module: nn.Module, inputs: tuple[Any, ...]) -> bool:
    """Whether a leading axis of size 1 changes the outputs because the module mixes rows, as softmax(dim=0) does."""

    def compute_outputs(reshape: Callable[[torch.Tensor], torch.Tensor], index: Any = ...) -> list[np.ndarray]:
        seed_everything(0)
        with translate_call_errors():
            result = copy_module(module)(*pytree.tree_map_only(torch.Tensor, reshape, inputs))
            return [output[index].ravel() for output in to_numpy(flatten_outputs(result))]

    if not all(tensor.ndim > 1 and len(tensor) == 1 for tensor in flatten_outputs(inputs)):
        return False
    try:
        unbatched, batched = compute_outputs(lambda tensor: tensor[0].clone()), compute_outputs(torch.clone)
        if are_outputs_close(unbatched, batched):
            return False
        return not are_outputs_close(compute_outputs(lambda tensor: torch.cat([tensor, 0 * tensor]), 0), batched)
    except InputMismatchError, CheckpointError:  # It accepts only one of the forms, so there is no ambiguity.
        return False


def _list_remaining_parameters(module: nn.Module, input_count: int) -> list[bool]:
    """Return whether each parameter after the first `input_count` is required."""
    parameters = module.call.parameters if isinstance(module, ActionMethod) else list_parameters(module.forward)
    return list(parameters.values())[input_count:]


def _iterate_initial_arguments(module: nn.Module, inputs: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield what may follow `inputs` on a first step: nothing, None, or zeros that fit the recurrent layer."""
    yield (None,) * sum(_list_remaining_parameters(module, len(inputs)))
    recurrent_shapes = [weight.shape for name, weight in module.named_parameters() if "weight_hh" in name]
    if not recurrent_shapes:
        if isinstance(module, torch.jit.ScriptModule):
            yield from _iterate_returned_states(module, inputs)
        return
    (gate_size, width), dtype, device = recurrent_shapes[0], _get_float_dtype(module), flatten_outputs(inputs)[0].device
    for shape in ((len(recurrent_shapes), 1, width), (1, width), (width,), (1, 2 * width)):
        zeros = tuple(torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))
        if gate_size == 4 * width:
            yield from ((zeros,), zeros)
        yield zeros[:1]


def _iterate_returned_states(module: nn.Module, inputs: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """TorchScript declares no shapes. Yield zeros as wide as a layer, if the module returns them after its scores."""
    count, device = sum(_list_remaining_parameters(module, len(inputs))), flatten_outputs(inputs)[0].device
    widths = dict.fromkeys(len(weight) for weight in module.parameters() if weight.ndim and len(weight) > 1)
    for width, batch_shape in product(widths if count else (), [(1,), (1, 1), ()]):
        zeros = torch.zeros(count, *batch_shape, width, dtype=_get_float_dtype(module), device=device)
        try:
            with translate_call_errors():
                outputs = flatten_outputs(_call_on_copies(module, *inputs, *zeros))
        except InputMismatchError:
            continue
        if [output.shape for output in outputs[1:][-count:]] == [state.shape for state in zeros]:
            yield tuple(zeros)


def _resolve_initial_state(module: nn.Module, inputs: tuple[Any, ...], extras: tuple[Any, ...]) -> tuple[Any, ...]:
    """Call `module`, and return `extras` with zeros in place of a state that starts as None."""
    result = _call_on_copies(module, *inputs, *extras)
    if not flatten_outputs(result):
        raise TypeError(f"it returns {type(result).__name__}, with no tensor in it")
    if flatten_outputs(extras):
        return extras
    items = _list_items(result)
    for count in range(min(len(_list_remaining_parameters(module, len(inputs))), len(items) - 1), 0, -1):
        leaves = pytree.tree_leaves(items[-count:])
        if not all(torch.is_tensor(leaf) and leaf.numel() > 1 for leaf in leaves):
            continue
        zeros = pytree.tree_map(torch.zeros_like, items[-count:])
        with suppress(InputMismatchError):
            with translate_call_errors():
                actual = _call_on_copies(module, *inputs, *zeros)
            # Only the states are compared, since the action may be sampled.
            if are_outputs_close(*(to_numpy(flatten_outputs(value)[-len(leaves) :]) for value in (actual, result))):
                return zeros
            raise CheckpointError(
                "The module's state does not start as zeros. Say how it starts: "
                "gridarena.export(model, path, state=initial_state)."
            )
    _reject_unmatched_state(module, inputs, items)
    if extras and not any("weight_hh" in name for name, _ in module.named_parameters()):
        raise TypeError("its forward needs more arguments")
    return extras


def _reject_unmatched_state(module: nn.Module, inputs: tuple[Any, ...], items: tuple[Any, ...]) -> None:
    """Raise `CheckpointError` if one of the returned `items` acts as a recurrent state that would not be fed back.

    Such an item is unchanged if a parameter receives zeros in place of None, and changes if it receives the item.
    """
    parameter_count = len(_list_remaining_parameters(module, len(inputs))) if len(items) > 1 else 0
    for index, parameter_index in product(range(len(items)), range(parameter_count)):
        item, leaves = items[index], pytree.tree_leaves(items[index])
        if not leaves or not all(torch.is_tensor(leaf) and leaf.is_floating_point() for leaf in leaves):
            continue
        outputs = []
        with suppress(InputMismatchError), translate_call_errors():
            for state in (pytree.tree_map(torch.zeros_like, item), item):
                result = _call_on_copies(module, *inputs, *[None] * parameter_index, state)
                outputs.append(to_numpy(flatten_outputs(_list_items(result)[index])))
        expected = to_numpy(leaves)
        is_state = [are_outputs_close(output, expected) for output in outputs] == [True, False]
        other_items = [*items[:index], *items[index + 1 :]]
        # Beside only a critic's value, the item is the head, and the parameter is a mask or noise.
        has_other_head = index > 0 or any(output.numel() > 1 for output in flatten_outputs(other_items))
        if is_state and has_other_head:
            raise CheckpointError(
                f"The module's output {index} is a recurrent state, which would not be passed to the next step. Take "
                "it in the parameter after the observation, and pass its initial value as state= to gridarena.submit, "
                "evaluate or export."
            )


def _reject_ambiguous_state_shape(module: nn.Module, inputs: tuple[Any, ...], guessed: tuple[Any, ...]) -> None:
    """Raise `CheckpointError` if `module` also runs with a larger state than `guessed`, as a sliding window does."""

    def list_output_shapes(states: tuple[Any, ...]) -> list[Shape]:
        with translate_call_errors():
            outputs = flatten_outputs(_call_on_copies(copy_module(module), *inputs, *states))
        return [tuple(output.shape) for output in outputs]

    scripted_parts = [part for part in module.modules() if isinstance(part, torch.jit.ScriptModule)]
    if any("weight_hh_l0" in name for part in scripted_parts for name, _ in part.named_parameters()):
        return  # A traced recurrent layer does not validate the shape of its state.
    shape, output_shapes = tuple(flatten_outputs(guessed)[0].shape), list_output_shapes(guessed)
    for axis, size in enumerate(shape):
        larger_shape = (*shape[:axis], size + 1, *shape[axis + 1 :])
        enlarged = pytree.tree_map(methodcaller("new_zeros", larger_shape), guessed)
        with suppress(InputMismatchError):
            pairs = zip(output_shapes, list_output_shapes(enlarged), strict=False)
            changes = [(before, after) for before, after in pairs if before != after]
            # A larger batch axis would change the shape of the scores too.
            if changes == [(shape, larger_shape)] * len(flatten_outputs(guessed)):
                raise CheckpointError(
                    f"The module runs with a recurrent state of shape {format_shape(shape)} and of shape "
                    f"{format_shape(larger_shape)}, so its shape is not known. Pass the module, and its initial state "
                    "as state=, to gridarena.submit, evaluate or export."
                )


def _list_items(result: Any) -> tuple[Any, ...]:
    return tuple(result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else ())
