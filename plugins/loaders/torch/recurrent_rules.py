"""Batching rules for torch's recurrent operators, which `torch.vmap` lacks. Each rule is the operator's arithmetic.

They are registered in the dispatcher, so they apply alike to Python code, TorchScript and `torch.export` programs.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


@cache
def register_recurrent_rules() -> Any:
    """Return the library that holds the rules. They are unregistered when it is collected, so the cache keeps it."""
    library = torch.library.Library("aten", "IMPL", "FuncTorchBatched")
    cells: dict[str, Callable[..., Any]] = {
        "lstm": _compute_lstm_cell,
        "gru": _compute_gru_cell,
        "rnn_tanh": partial(_compute_rnn_cell, torch.tanh),
        "rnn_relu": partial(_compute_rnn_cell, torch.relu),
    }
    for name, compute_cell in cells.items():
        library.impl(f"{name}_cell", compute_cell)
        library.impl(f"{name}.input", partial(_compute_layers, compute_cell))
    return library


def _compute_projections(inputs: Tensor, hidden: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`weights` are `weight_ih` and `weight_hh`, followed by their biases if the cell has any."""
    return linear(inputs, *weights[0::2]), linear(hidden, *weights[1::2])


def _compute_lstm_cell(inputs: Tensor, state: Sequence[Tensor], *weights: Tensor) -> tuple[Tensor, Tensor]:
    input_gate, forget_gate, cell_gate, output_gate = torch.add(*_compute_projections(inputs, state[0], weights)).chunk(
        4, -1
    )
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _compute_gru_cell(inputs: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    resets, updates, candidates = zip(
        *(gates.chunk(3, -1) for gates in _compute_projections(inputs, hidden, weights)), strict=True
    )
    candidate = (candidates[0] + torch.add(*resets).sigmoid() * candidates[1]).tanh()
    return (hidden - candidate) * torch.add(*updates).sigmoid() + candidate


def _compute_rnn_cell(activation: Callable[[Tensor], Tensor], inputs: Tensor, hidden: Tensor, *weights: Tensor) -> Any:
    return activation(torch.add(*_compute_projections(inputs, hidden, weights)))


def _compute_layers(
    compute_cell: Callable[..., Any], inputs: Tensor, initial_state: Any, parameters: list[Tensor], *settings: Any
) -> tuple[Tensor, ...]:
    """Compute `nn.LSTM`, whose `initial_state` is a list of two tensors, or `nn.GRU` or `nn.RNN`."""
    has_biases, layer_count, dropout, is_training, is_bidirectional, is_batch_first = settings
    is_lstm, direction_count = isinstance(initial_state, list), 1 + is_bidirectional
    group_size, weight_count = len(parameters) // (layer_count * direction_count), 4 if has_biases else 2
    steps, final_states = inputs.unbind(int(is_batch_first)), []
    for layer in range(layer_count):
        if layer:
            steps = tuple(torch.dropout(step, dropout, is_training) for step in steps)
        directions = []
        for index, order in enumerate((1, -1)[:direction_count], layer * direction_count):
            weights, outputs = parameters[index * group_size : (index + 1) * group_size], []
            state: Any = [part[index] for part in initial_state] if is_lstm else initial_state[index]
            for step in steps[::order]:
                state = compute_cell(step, state, *weights[:weight_count])
                if group_size > weight_count:  # An LSTM with `proj_size`.
                    state = linear(state[0], weights[-1]), state[1]
                outputs.append(state[0] if is_lstm else state)
            directions.append(outputs[::order])
            final_states.append(state if is_lstm else (state,))
        steps = tuple(torch.cat(parts, -1) for parts in zip(*directions, strict=True))
    return torch.stack(steps, int(is_batch_first)), *map(torch.stack, zip(*final_states, strict=True))
