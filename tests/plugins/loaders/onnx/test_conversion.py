"""ONNX graphs through torch, as on a GPU, and the reasons for which one stays on ONNX Runtime."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from checkpoints import DOORKEY
from device_agents import CellLstm
from networks import (
    IMAGE,
    RAW_OPTIONS,
    SETUP,
    FunctionModule,
    evaluate_in_process,
    open_checkpoint,
    randomize_weights,
    save_onnx,
)
from simulated_cuda import alias_cuda_to_cpu
from torch import nn

import gridarena
from gridarena.plugins.api import BATCHED
from gridarena.plugins.loaders.onnx import conversion, reader

ROWS, COLUMNS = torch.tensor([0, 2, -1]), torch.tensor([6, 1, 1])
TABLE = torch.arange(121.0).sin().reshape(11, 11)


def index_by_tensors(head, image):
    codes = image.long()
    parts = [
        image[:, :, ROWS],
        image[0, ROWS, COLUMNS],
        TABLE[codes[:, 0], codes[:, 1]],
        TABLE[codes[0, 0, 3]],
        image.flatten()[codes[:, 0, 3]],
    ]
    parts += [image.flip(3)[..., 1::2].clamp(max=4)]
    return head(torch.cat([part.flatten() for part in parts]))


def load_for_gpu(path):
    with alias_cuda_to_cpu():
        return reader.load(open_checkpoint(path), replace(SETUP, device="cuda"))


def check_both_runtimes(path, **options):
    expected = evaluate_in_process(path, **options)
    with alias_cuda_to_cpu():
        actual = evaluate_in_process(path, **options)
    assert (expected.execution_path, actual.execution_path, actual.device) == (BATCHED, BATCHED, "cuda")
    assert actual.episodes.actions == expected.episodes.actions
    assert len(set(b"".join(expected.episodes.actions))) > 1


def test_indexing_from_the_dynamo_exporter(tmp_path):
    module = FunctionModule(randomize_weights(nn.Linear(63 + 21 + 49 + 77 + 7 + 63, 7)), index_by_tensors)
    check_both_runtimes(save_onnx(module.eval(), tmp_path / "model.onnx", dynamo=True), **RAW_OPTIONS)


@pytest.mark.parametrize("layer_class", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_along_the_image(tmp_path, layer_class):
    def read_rows(layers, image):
        outputs, final_state = layers[0](image.flatten(2) / 3)
        return layers[1](torch.cat([outputs.flatten(1), final_state[-1].reshape(1, -1)[:, :8]], 1))

    layers = nn.ModuleList([layer_class(49, 8, batch_first=True, bidirectional=True), nn.Linear(56, 7)])
    path = save_onnx(randomize_weights(FunctionModule(layers, read_rows)), tmp_path / "model.onnx")
    check_both_runtimes(path, **RAW_OPTIONS)


class MissionNetwork(nn.Module):
    def __init__(self, cell_class):
        super().__init__()
        self.words, self.cell, self.head = nn.Embedding(10, 2), cell_class(147 + 8, 16), nn.Linear(16, 7)

    def forward(self, image, words, state=None):
        state = self.cell(torch.cat([image.flatten(1), self.words(words).flatten(1)], 1), state)
        return self.head(state[0] if isinstance(state, tuple) else state), state


def preprocess_mission(observation):
    word_lengths = [len(word) for word in observation["mission"].split()[:4]]
    return observation["image"].T.astype(np.float32) / 3, np.array(word_lengths)


@pytest.mark.parametrize(
    ("cell_class", "operator"), [(nn.RNNCell, "Gather"), (nn.LSTMCell, "GatherND")], ids=["tracer", "dynamo"]
)
def test_an_exported_lookup_table_is_batched_and_prints_nothing(tmp_path, capfd, cell_class, operator):
    module = randomize_weights(MissionNetwork(cell_class))
    path = gridarena.export(module, tmp_path / "model.onnx", env=DOORKEY, preprocess=preprocess_mission)
    assert capfd.readouterr() == ("", "")
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert max(operators & {"Gather", "GatherND"}) == operator
    check_both_runtimes(path)


@pytest.fixture
def lstm_path(tmp_path):
    module = randomize_weights(CellLstm())
    return save_onnx(module, tmp_path / "model.onnx", module.example)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda outputs: [output + 0.01 for output in outputs], "gives other outputs than ONNX Runtime"),
        (lambda outputs: [output[:1].expand_as(output) for output in outputs], "gives other outputs"),
        (lambda outputs: [output + (len(output) == 1) for output in outputs], "gives other outputs"),
        (lambda outputs: outputs[0] @ outputs[0], "raised RuntimeError"),
    ],
    ids=["offset", "first row only", "single row", "error"],
)
def test_a_wrong_conversion_stays_batched_on_the_cpu(lstm_path, monkeypatch, change, reason):
    forward = conversion.GraphModule.forward
    monkeypatch.setattr(conversion.GraphModule, "forward", lambda *arguments: tuple(change(forward(*arguments))))
    policy = load_for_gpu(lstm_path)
    assert (policy.device, policy.execution_path) == ("cpu", BATCHED)
    assert reason in policy.cpu_fallback_reason


def test_an_unbatched_graph_stays_on_the_cpu(tmp_path):
    module = FunctionModule(nn.Linear(147, 7), lambda head, image: head(image.cumsum(1).flatten(1)))
    policy = load_for_gpu(save_onnx(module, tmp_path / "model.onnx", (IMAGE,)))
    assert policy.device == "cpu"
    assert "CumSum" in policy.cpu_fallback_reason


def test_the_cpu_path_does_not_import_torch(lstm_path):
    script = (
        "import sys, onnx; from gridarena.plugins.loaders.onnx import reader;"
        "policy = reader.create_graph_policy(onnx.load(sys.argv[1]), reader._WARM_UP_SETUP);"
        "print(policy.count_flops(), 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", script, lstm_path], capture_output=True, text=True, check=True)
    assert output.stdout.split() == [str(2 * (64 * (147 + 16) + 16 * 7)), "False"]
