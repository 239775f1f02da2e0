import shutil

import pytest
from typer.testing import CliRunner

import gridarena
from gridarena.agents.tabular import trainer
from gridarena.cli import app
from gridarena.plugins.errors import OptionError

EMPTY = "MiniGrid-Empty-5x5-v0"


def train(directory, *arguments, steps=2000):
    settings = ["--set", f"steps={steps}", "--set", "envs=16", "--set", "validations=1"]
    command = ["train", "tabular", "--env", EMPTY, "--out", str(directory), *settings, *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False).output


def test_a_trained_seed_is_skipped(tmp_path):
    train(tmp_path, "--seeds", "0:1")
    output = train(tmp_path, "--seeds", "0:2")
    assert "Seed 0 is already trained" in output and "Training seed 1" in output


def test_another_recipe_needs_a_name_of_its_own(tmp_path):
    train(tmp_path, "--seeds", "0:1")
    with pytest.raises(OptionError, match=r"another recipe.*--name"):
        train(tmp_path, "--seeds", "2:3", steps=1000)
    train(tmp_path, "--seeds", "7", "--name", "brief", steps=1000)
    study = gridarena.study(tmp_path, seeds=[0])
    runs = [(score.algorithm, score.run) for score in study.scores]
    assert runs == [("brief", "seed-7"), ("tabular", "seed-0")] and not study.problems


def test_concurrent_commands_share_a_directory(tmp_path, monkeypatch):
    learn, concurrent_seeds = trainer.run_training, ["1"]

    def run_with_concurrent_command(*arguments):
        if concurrent_seeds:
            train(tmp_path, "--seeds", concurrent_seeds.pop())
        learn(*arguments)

    monkeypatch.setattr(trainer, "run_training", run_with_concurrent_command)
    assert "Seed 1 is already trained" in train(tmp_path, "--seeds", "0:2")


def test_an_abandoned_checkpoint_does_not_count_as_a_run(tmp_path):
    train(tmp_path, "--seeds", "0:1")
    directory = tmp_path / "tabular" / EMPTY
    shutil.copy(directory / "seed-0.safetensors", directory / "seed-1.safetensors")
    assert "Moved the earlier seed-1" in train(tmp_path, "--seeds", "0:2")
    assert [score.run for score in gridarena.study(tmp_path, seeds=[0]).scores] == ["seed-0", "seed-1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "all"], "training seeds"),
        (["--seeds", "3:3"], "training seeds"),
        (["--seeds", "0:2", "--seed", "1"], "not both"),
        (["--seeds", "0:2", "--name", "../up"], "name of a directory"),
        (["--name", "x"], "runs of --seeds"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, arguments, message):
    with pytest.raises(OptionError, match=message):
        train(tmp_path, *arguments)
