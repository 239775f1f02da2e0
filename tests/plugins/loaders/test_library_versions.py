"""Files that are newer or older than the installed ONNX Runtime and torch support."""

import re
import sys

import onnx
import pytest
import torch
from checkpoints import DOORKEY, export_onnx, make_course_mlp
from torchscript_files import trace_module

import gridarena
from gridarena.plugins.loaders.torch.torchscript import load_script_module


@pytest.fixture
def model(tmp_path):
    return onnx.load(export_onnx(make_course_mlp(), tmp_path / "model.onnx"))


def evaluate_model(model, directory):
    onnx.save(model, directory / "model.onnx")
    return gridarena.evaluate(directory / "model.onnx", DOORKEY, range(3))


def test_an_unsupported_opset_is_named_with_the_highest_supported_one(model, tmp_path):
    model.opset_import[0].version = 99
    with pytest.raises(gridarena.CheckpointError, match=r"uses opset 99 of ai\.onnx") as raised:
        evaluate_model(model, tmp_path)
    model.opset_import[0].version = int(re.search(r"supports up to opset (\d+)", str(raised.value))[1])
    assert evaluate_model(model, tmp_path).success_rate == 1
    model.opset_import[0].version += 1
    with pytest.raises(gridarena.CheckpointError, match="Export it again with opset_version="):
        evaluate_model(model, tmp_path)


def test_an_unsupported_ir_version_is_named_with_its_remedy(model, tmp_path):
    model.ir_version = 31
    with pytest.raises(gridarena.CheckpointError, match="has ONNX IR version 31") as raised:
        evaluate_model(model, tmp_path)
    model.ir_version = int(re.search(r"model.ir_version = (\d+)", str(raised.value))[1])
    assert evaluate_model(model, tmp_path).success_rate == 1


def test_torchscript_is_rejected_with_the_remedy_when_torch_has_no_loader(monkeypatch, tmp_path):
    trace_module(make_course_mlp(), torch.ones(1, 3, 7, 7)).save(tmp_path / "traced.pt")
    monkeypatch.setitem(sys.modules, "torch.jit._serialization", None)
    with pytest.raises(gridarena.CheckpointError, match=r"can no longer load.*gridarena\.export"):
        load_script_module(gridarena.Checkpoint({"traced.pt": tmp_path / "traced.pt"}, write_file=None), "cpu")


def test_export_names_the_remedy_for_torchscript_inside_a_module(tmp_path):
    module = torch.nn.Sequential(trace_module(make_course_mlp(), torch.ones(1, 3, 7, 7)))
    with pytest.raises(gridarena.CheckpointError, match="Export the module that it was made from"):
        gridarena.export(module, tmp_path / "agent.onnx", axes="cyx", scale=1)
