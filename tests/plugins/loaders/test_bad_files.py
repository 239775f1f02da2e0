"""Damaged and hostile files. GRIDARENA_FUZZ_ROUNDS lengthens the fuzzing."""

import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import CourseMlp
from minigrid.wrappers import ImgObsWrapper
from networks import (
    IMAGE,
    LSTM_STATE,
    SETUP,
    ActorCritic,
    Lstm,
    evaluate_actions,
    evaluate_in_process,
    save_onnx,
    write_zip,
)
from sb3_models import train_sb3_model
from stable_baselines3 import A2C

from gridarena import Batch, Checkpoint, CheckpointError, GridArenaError
from gridarena.evaluator.sandbox import runner
from gridarena.plugins.checkpoint import MAX_UNPACKED_BYTES, rank_runtimes
from gridarena.plugins.loaders.tables import write_table

ROUNDS = int(os.environ.get("GRIDARENA_FUZZ_ROUNDS", 120))
FORMATS = ["onnx", "recurrent-onnx", "table", "torch", "old-torch", "pickle", "safetensors", "torch-ac", "sb3", "zip"]
AGENT = "class Agent:\n    def act(self, observation):\n        return 0\n"
VIEWS = np.ones((2, 7, 7, 3), np.uint8)
BATCH = Batch(
    SETUP.spaces, (VIEWS, np.zeros(2, np.uint8), np.zeros(2, np.int32)), ["go"], np.arange(2), np.ones(2, bool)
)


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    """A small file of each kind, so that most damage lands on its structure."""
    directory, mlp = tmp_path_factory.mktemp("whole"), CourseMlp((147, 2, 7))
    weights = mlp.state_dict()
    save_onnx(mlp, directory / "onnx")
    save_onnx(Lstm(), directory / "recurrent-onnx", (IMAGE, LSTM_STATE))
    write_table(directory / "table", VIEWS, np.ones((2, 7)), directions=[0, 1], missions=["go", "go"])
    torch.save({"model": weights, "best": np.float32(1)}, directory / "torch")
    torch.save(weights, directory / "old-torch", _use_new_zipfile_serialization=False)
    (directory / "pickle").write_bytes(pickle.dumps({"model": weights, "module": torch.nn.ReLU()}))
    safetensors.torch.save_file(weights, directory / "safetensors")
    torch.save({"model_state": ActorCritic(True, {"go": 1}).state_dict(), "vocab": {"go": 1}}, directory / "torch-ac")
    with (directory / "sb3").open("wb") as file:
        train_sb3_model(A2C, "MlpPolicy", ImgObsWrapper, net_arch=[2]).save(file)
    write_zip(directory / "zip", {"entry/agent.py": AGENT, "entry/weights": "1"})
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def mutate(content, rng):
    if content.startswith(b"PK") and rng.random() < 0.7:
        # Inside a member, where the checksum would otherwise catch everything.
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        parsed = [name for name in members if name.endswith(("data", "data.pkl", "policy.pth", "agent.py"))]
        name = rng.choice(parsed)
        return write_zip(io.BytesIO(), members | {name: mutate(members[name], rng)}, zipfile.ZIP_STORED).getvalue()
    damaged = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset = rng.choice([rng.randrange(len(damaged)), rng.randrange(-600, 1500) % len(damaged)])
        edits = [rng.randbytes(1), bytes([damaged[offset] ^ 1 << rng.randrange(8)]), b"9", b"\xff", b"\0"]
        edit = rng.choice([*edits, *edits, b"\xff\xff\xff\x7f", b"", damaged[offset : offset + 9] * 2])
        damaged[offset : offset + (len(edit) if len(edit) in (1, 4) else 9)] = edit
    return bytes(damaged)


@pytest.mark.parametrize("file_format", FORMATS)
def test_fuzzed_files_load_or_are_rejected(tmp_path, capsys, valid_files, file_format):
    """A reader's own fault would be printed by `hosting.recognise`, or reported as what the file "raised"."""
    rng, path, rejection_count = random.Random(file_format), tmp_path / "upload", 0
    for _ in range(ROUNDS):
        path.write_bytes(mutate(valid_files[file_format], rng))
        checkpoint = Checkpoint({"upload": path}, None)
        try:
            first, second = rank_runtimes([path])
            spec = runner.recognise_checkpoint(checkpoint, first) or runner.recognise_checkpoint(checkpoint, second)
            if spec and not spec.runs_code:
                policy = runner.load_policy(spec, checkpoint, SETUP)
                policy.use(policy.conventions[0])
                policy.act(BATCH)
        except GridArenaError as error:
            rejection_count += 1
            assert "cannot be loaded as" not in str(error)
    assert "failed on this file" not in capsys.readouterr().out
    assert rejection_count


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.99])
def test_truncated_files_say_so(tmp_path, valid_files, file_format, fraction):
    (path := tmp_path / "upload").write_bytes(
        valid_files[file_format][: max(12, int(fraction * len(valid_files[file_format])))]
    )
    with pytest.raises(CheckpointError, match="truncated"):
        evaluate_in_process(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><script>\nimport x from 'y'", "web page"),
        (b"dear reader", "not a checkpoint that GridArena can read"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_identified(tmp_path, content, cause):
    (path := tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        evaluate_actions(path)


@pytest.mark.parametrize("name", ["../outside", "/outside", "entry/../../outside", "..\\outside", "C:/outside"])
def test_paths_that_leave_the_archive(tmp_path, name):
    with pytest.raises(CheckpointError, match="points outside"):
        evaluate_actions(write_zip(tmp_path / "entry.zip", {"agent.py": AGENT, name: ""}))


def test_archive_bombs(tmp_path):
    with zipfile.ZipFile(large := tmp_path / "large.zip", "w") as archive:
        archive.writestr("agent.py", AGENT)
        archive.getinfo("agent.py").file_size = MAX_UNPACKED_BYTES + 1
    with zipfile.ZipFile(lying := tmp_path / "lying.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("agent.py", AGENT + "#" * 10**7)
        archive.getinfo("agent.py").file_size = len(AGENT)
    many = write_zip(tmp_path / "many.zip", dict.fromkeys(map(str, range(20_001)), ""), zipfile.ZIP_STORED)
    unbounded = write_zip(tmp_path / "bzip2.zip", {"agent.py": AGENT}, zipfile.ZIP_BZIP2)
    causes = {large: "unpacks to over", lying: "damaged", many: "over 20,000 files", unbounded: "plain zip"}
    for path, cause in causes.items():
        with pytest.raises(CheckpointError, match=cause):
            evaluate_actions(path)


def test_a_huge_broadcast_tensor_is_rejected(tmp_path):
    torch.save({"fc.1.weight": torch.ones(1).expand(10**7, 147), "fc.1.bias": torch.ones(1)}, path := tmp_path / "a")
    with pytest.raises(CheckpointError, match="unpack to over"):
        evaluate_in_process(path)


def test_an_exponentially_nested_pickle_is_rejected(tmp_path):
    doubled = b"".join(b"h%ch%c\x86q%c0" % (level, level, level + 1) for level in range(200))
    (path := tmp_path / "model.pt").write_bytes(b"\x80\x02)q\x000" + doubled + b"}h\xc8h\xc8s.")
    with pytest.raises(CheckpointError, match="no network's weights"):
        evaluate_in_process(path)
