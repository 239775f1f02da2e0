"""An author's recurrent module runs in batches, in which each row gets the output that it would get alone."""

import numpy as np
import pytest
import torch
from networks import RAW_OPTIONS, SETUP, evaluate_actions, randomize_weights, run_module_episodes
from torch import nn
from torchscript_files import script_module

from gridarena.plugins.api import BATCHED
from gridarena.plugins.loaders.torch.batching import NativeBatch, run_in_chunks, vectorize_module
from gridarena.plugins.loaders.torch.module_loader import ModuleInputs, SelectedMethod, create_module_policy


class Recurrent(nn.Module):
    """`prepare` maps the flat image to the layer's input."""

    def __init__(self, layer, prepare=lambda rows: rows):
        super().__init__()
        self.layer, self.prepare, self.head = layer, prepare, nn.Linear(16, 7)

    def forward(self, image, state=None):
        result = self.layer(self.prepare(image.flatten(1) / 3), state)
        features, state = result if isinstance(self.layer, nn.RNNBase) else (result, result)
        return self.head(features[0] if isinstance(features, tuple) else features).reshape(-1, 7), state


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(147, 16), nn.Linear(16, 7)

    def forward(self, image, state: tuple[torch.Tensor, torch.Tensor] | None = None):
        hidden, memory = self.cell(image.flatten(1) / 3, state)
        return self.head(hidden), (hidden, memory)


def check_module(module, reference=None):
    """Return the module's policy, after comparing its episodes with those of single calls."""
    reference = reference or module
    state = torch.utils._pytree.tree_map(torch.zeros_like, reference(torch.ones(1, 3, 7, 7))[1])
    assert evaluate_actions(module, **RAW_OPTIONS) == run_module_episodes(reference, state)
    return create_module_policy(SelectedMethod(module), SETUP, ModuleInputs(), is_greedy=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent(nn.LSTM(147, 16), lambda rows: rows[None]),
        lambda: Recurrent(nn.LSTM(147, 16, 2, batch_first=True), lambda rows: rows[:, None]),
        lambda: Recurrent(nn.GRU(147, 16, batch_first=True), lambda rows: rows[:, None]),
        lambda: Recurrent(nn.GRU(147, 16, 3), lambda rows: rows[None]),
        lambda: Recurrent(nn.LSTMCell(147, 16)),
        lambda: Recurrent(nn.GRUCell(147, 16)),
        lambda: Recurrent(nn.RNNCell(147, 16)),
    ],
)
def test_a_recurrent_module_gets_a_native_batch(make):
    assert isinstance(check_module(randomize_weights(make())).batch_function, NativeBatch)


def test_attention_gets_a_native_batch():
    encoder = nn.TransformerEncoderLayer(21, 3, 8, batch_first=True)
    module = Recurrent(nn.GRUCell(147, 16), lambda rows: encoder(rows.view(-1, 7, 21)).flatten(1))
    encoder.eval()
    assert isinstance(check_module(randomize_weights(module)).batch_function, NativeBatch)


def test_a_scripted_cell_gets_a_native_batch():
    module = randomize_weights(Scriptable())
    assert isinstance(check_module(script_module(module), module).batch_function, NativeBatch)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda rows: rows / rows.max(),
        lambda rows: rows - rows.mean(),
        lambda rows: rows + 1e-5 * rows.sum(0),
        lambda rows: rows.view(1, -1),
        lambda rows: rows * len(rows),
        lambda rows: rows / (rows.norm() / 20).clamp(min=1),
        lambda rows: torch.where(rows.norm() > 20, -rows, rows),
        lambda rows: rows * (1 - (rows > 1).sum().clamp(max=2)),
    ],
    ids=["maximum", "mean", "weak coupling", "fixed batch size", "batch size", "clipped norm", "threshold", "count"],
)
def test_a_module_that_mixes_rows_runs_under_vmap(prepare):
    policy = check_module(randomize_weights(Recurrent(nn.LSTMCell(147, 16), prepare)))
    assert policy.execution_path == BATCHED
    assert not isinstance(policy.batch_function, NativeBatch)


def test_a_branch_that_no_probe_takes_prevents_batching():
    module = Recurrent(nn.GRUCell(147, 16), lambda rows: rows / 10 if rows.max() > 2.5 else rows)
    assert check_module(randomize_weights(module)).execution_path.startswith("one observation at a time: torch.vmap")


@pytest.mark.parametrize("seed", range(24))
@torch.no_grad()
def test_batching_rules_equal_the_operators(seed):
    rng = np.random.default_rng(seed)
    settings = {name: bool(rng.integers(2)) for name in ("bias", "batch_first", "bidirectional")}
    layer_class, extras = [
        (nn.LSTM, {}),
        (nn.LSTM, {"proj_size": 2}),
        (nn.GRU, {}),
        (nn.RNN, {}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ][seed % 5]
    torch.manual_seed(seed)
    layer = layer_class(3, 4, int(rng.integers(1, 4)), **settings, **extras)

    def run_twice(sequence):
        return torch.utils._pytree.tree_leaves(layer(sequence, layer(sequence)[1]))

    sequences = torch.randn(5, 2, 6, 3)
    expected = [torch.stack(outputs) for outputs in zip(*map(run_twice, sequences), strict=True)]
    torch.testing.assert_close(run_in_chunks(vectorize_module(run_twice), 2, sequences), expected)
