"""BabyAI against EnvPool, in raw steps and in whole evaluations of a mission-conditioned agent, and its memory."""

import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from engine import measure_step_rate
from harness import Row, run_peer
from installing import GRIDARENA
from measure import measure_evaluation
from memory import measure_script_peak_mb
from mission_words import LENGTH, VOCABULARY, tokenize_mission
from torch import nn

import gridarena

GO_TO_LOCAL, BOSS_LEVEL = "BabyAI-GoToLocal", "BabyAI-BossLevel"


class MissionLstm(nn.Module):
    """The mission's words, embedded and in their order, go into an LSTM beside the image."""

    def __init__(self, width=64, embedding=4):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, embedding)
        self.cell, self.head = nn.LSTMCell(147 + LENGTH * embedding, width), nn.Linear(width, 7)

    def forward(self, image, words, hidden, memory):
        hidden, memory = self.cell(torch.cat([image.flatten(1), self.words(words).flatten(1)], 1), (hidden, memory))
        return self.head(hidden), hidden, memory


def preprocess_observation(observation):
    return observation["image"].T.astype(np.float32), tokenize_mission(observation["mission"])


def measure_raw_steps() -> Iterator[Row]:
    for task in (GO_TO_LOCAL, BOSS_LEVEL):
        measured, peer = (
            max(measure_step_rate(task, count) for count in (4096, 16384)),
            run_peer("engine_peers.py", "envpool", task),
        )
        yield Row(f"Raw steps, {task}", measured, peer, "EnvPool", "steps/s", 20)


def measure_mission_lstm(directory: Path, count: int = 1000) -> Row:
    torch.manual_seed(0)
    model, task, names = MissionLstm().eval(), f"{GO_TO_LOCAL}-v0", ["image", "words", "hidden", "memory"]
    inputs = (torch.zeros(1, 3, 7, 7), torch.zeros(1, LENGTH, dtype=torch.long), torch.zeros(1, 64), torch.zeros(1, 64))
    with warnings.catch_warnings(action="ignore"):
        axes = {name: {0: "batch"} for name in names}
        torch.onnx.export(model, inputs, directory / "peer.onnx", input_names=names, dynamic_axes=axes, dynamo=False)
    measured = measure_evaluation(
        gridarena.export(model, directory / "ours.onnx", env=task, preprocess=preprocess_observation), task, count
    )
    peer = run_peer("batched_peer.py", directory / "peer.onnx", task, count, "greedy")
    case = f"untrained LSTM that reads the mission, {GO_TO_LOCAL}, {count:,} seeds"
    return Row(case, measured.seconds, peer, "EnvPool + ONNX Runtime", "s", 3, measured.peak_mb)


def measure_memory(directory: Path, count: int = 30_000) -> Row:
    """With nothing in the cache but the kernels, as after `make install`, so that generating the suite counts too."""
    with mock.patch.dict(os.environ, GRIDARENA_CACHE=str(directory / "cache")):
        subprocess.run([GRIDARENA, "compile"], check=True, capture_output=True)
        peak = measure_script_peak_mb(
            f"import gridarena; gridarena.evaluate('random', '{BOSS_LEVEL}-v0', range({count}))"
        )
    return Row(f"Peak memory, {count:,} seeds of {BOSS_LEVEL}, random play", peak, 1000, "the limit", "MB", 1, peak)


def run_benchmark() -> Iterator[Row]:
    yield from measure_raw_steps()
    with tempfile.TemporaryDirectory() as directory:
        yield measure_mission_lstm(Path(directory))
        yield measure_memory(Path(directory))
