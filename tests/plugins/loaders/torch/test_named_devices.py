"""A graph that names a device runs on the device of the evaluation."""

import re
import warnings
import zipfile
from dataclasses import replace

import pytest
import torch
from networks import (
    IMAGE,
    RAW_OPTIONS,
    SETUP,
    Cnn,
    FunctionModule,
    evaluate_actions,
    evaluate_in_process,
    open_checkpoint,
    randomize_weights,
    run_module_episodes,
    write_zip,
)
from simulated_cuda import simulate_cuda
from torch import nn
from torchscript_files import script_module, trace_module

from gridarena.plugins.api import BATCHED
from gridarena.plugins.errors import GpuRequiredError
from gridarena.plugins.loaders.torch import torchscript


def make_module():
    return randomize_weights(nn.Sequential(FunctionModule(Cnn(), lambda cnn, image: cnn(image + torch.zeros(7)))))


def save_traced(path):
    with warnings.catch_warnings(action="ignore"):
        trace_module(make_module(), IMAGE).save(path)
    return path


def replace_in_archive(path, suffix, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    changed = {name: re.sub(pattern, replacement, members[name]) for name in members if name.endswith(suffix)}
    assert members | changed != members
    write_zip(path, members | changed, zipfile.ZIP_STORED)


def test_a_trace_from_a_gpu_runs_on_the_cpu(tmp_path):
    path = save_traced(tmp_path / "model.pt")
    replace_in_archive(path, ".py", rb'device\("cpu"\)', b'device("cuda:0")')
    assert evaluate_in_process(path, **RAW_OPTIONS).episodes.actions == run_module_episodes(make_module())


def test_a_trace_from_the_cpu_runs_on_a_gpu(tmp_path):
    path = save_traced(tmp_path / "model.pt")
    with simulate_cuda():
        policy = torchscript.load(open_checkpoint(path), replace(SETUP, device="cuda"))
    assert (policy.device, policy.execution_path) == ("cuda", BATCHED)


def test_a_program_from_a_gpu_runs_on_the_cpu(tmp_path):
    torch.export.save(torch.export.export(make_module(), (IMAGE,)), path := tmp_path / "model.pt2")
    replace_in_archive(path, ".json", rb'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
    assert evaluate_in_process(path, **RAW_OPTIONS).episodes.actions == run_module_episodes(make_module())


class CallsCuda(nn.Linear):
    def forward(self, image):
        return nn.functional.linear(image.flatten(1).cuda(), self.weight)


def test_a_script_that_calls_cuda_requires_a_gpu(tmp_path):
    script_module(CallsCuda(147, 7)).save(path := tmp_path / "model.pt")
    with pytest.raises(GpuRequiredError, match="moves tensors to CUDA"):
        evaluate_actions(path, **RAW_OPTIONS)
