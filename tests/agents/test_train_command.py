import csv
import shutil
import signal
import subprocess
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from installing import GRIDARENA, ROOT
from PIL import Image
from typer.testing import CliRunner

import gridarena
from gridarena.agents.dqn import trainer as dqn
from gridarena.agents.lstm import trainer as lstm
from gridarena.agents.tabular import trainer as tabular
from gridarena.agents.training.learner import parse_settings
from gridarena.agents.training.run import VALIDATION_SEEDS, TrainingRun
from gridarena.cli import app
from gridarena.evaluator.vector import POOL_FIRST_SEED
from gridarena.plugins.errors import OptionError

DOORKEY = "MiniGrid-DoorKey-5x5-v0"
QUICK = {"steps": "3000", "envs": "16", "validations": "3"}
LEARNERS = [
    (tabular.TabularLearner, QUICK),
    (dqn.DqnLearner, QUICK | {"warm_up": "64", "envs": "128", "buffer": "1000", "novelty": "0.1"}),
    (lstm.RecurrentPpoLearner, QUICK | {"steps": "768", "width": "8"}),
]


def make_training(directory, settings=QUICK, seed=0, device="cpu"):
    return gridarena.Training(DOORKEY, seed, directory / "agent.safetensors", device, settings=settings)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A command that was interrupted after its first validation, and then run again."""
    out = tmp_path_factory.mktemp("resumed") / "new directory" / "agent.safetensors"
    arguments = ["train", "tabular", "--env", DOORKEY, "--seed", "1", "--out", str(out), "--set", "steps=2e6"]
    with subprocess.Popen([GRIDARENA, *arguments], stderr=subprocess.PIPE, text=True) as first:
        assert any("validation" in line for line in first.stderr)
        first.send_signal(signal.SIGINT)
        first_output = first.stderr.read()
    first_curve = Path(f"{out}.csv").read_text()
    second = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return SimpleNamespace(out=out, first=first, first_output=first_output, first_curve=first_curve, second=second)


def test_an_interrupted_command_says_how_to_resume(resumed):
    assert resumed.first.returncode == 130
    assert "Run the same command" in resumed.first_output


def test_a_resumed_command_extends_the_learning_curve(resumed):
    curve = Path(f"{resumed.out}.csv").read_text()
    assert resumed.second.exit_code == 0
    assert resumed.second.stderr.startswith("Resuming at step")
    assert curve.startswith(resumed.first_curve)
    assert len(curve.splitlines()) == 1 + tabular.Settings.validations


def test_a_resumed_command_keeps_the_best_checkpoint(resumed):
    points = csv.DictReader(Path(f"{resumed.out}.csv").read_text().splitlines())
    expected = max(float(point["validation_return"]) for point in points)
    assert gridarena.evaluate(resumed.out, DOORKEY, VALIDATION_SEEDS).mean_return == pytest.approx(expected, abs=1e-6)


def test_a_finished_command_leaves_only_its_outputs(resumed):
    assert Image.open(f"{resumed.out}.png").format == "PNG"
    assert {path.suffix for path in resumed.out.parent.iterdir()} == {".safetensors", ".csv", ".png"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("learner_class", "settings"), LEARNERS)
def test_resuming_restores_all_that_was_learned(learner_class, settings, device, tmp_path):
    training = make_training(tmp_path, settings, device="cpu" if learner_class is tabular.TabularLearner else device)
    first = TrainingRun(training, learner_class(training))
    next(filter(None, first.run_iterations()))
    first.save_state()
    checkpoint_bytes = training.out.read_bytes()
    training.out.unlink()

    second = TrainingRun(training, learner_class(training))
    np.testing.assert_equal(second.learner.get_state(), first.learner.get_state())
    assert (second.curve, second.learner.progress) == (first.curve, first.learner.progress)
    assert training.out.read_bytes() == checkpoint_bytes
    assert len(list(filter(None, second.run_iterations()))) == 2


@pytest.mark.parametrize(("learner_class", "settings"), [LEARNERS[0], LEARNERS[2]])
def test_a_training_of_an_earlier_release_resumes(learner_class, settings, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "agents" / "stored" / "0.1.0.zip", tmp_path)
    training = replace(make_training(tmp_path, settings), out=tmp_path / f"{learner_class.agent}.safetensors")
    run = TrainingRun(training, learner_class(training))
    assert (len(run.curve), len(list(filter(None, run.run_iterations())))) == (1, 2)


@pytest.mark.parametrize(("learner_class", "settings"), LEARNERS)
def test_a_seed_fixes_the_training(learner_class, settings, tmp_path):
    def train_briefly(seed):
        learner = learner_class(make_training(tmp_path, settings, seed))
        for _ in range(3):
            learner.learn()
        return [value.tobytes() for value in learner.get_state().values()]

    assert train_briefly(1) == train_briefly(1) != train_briefly(2)


def test_a_worse_checkpoint_does_not_replace_a_better_one(tmp_path):
    training = make_training(tmp_path, {"steps": "6e5", "validations": "2"})
    run = TrainingRun(training, tabular.TabularLearner(training))
    points = filter(None, run.run_iterations())
    good, checkpoint_bytes = next(points), training.out.read_bytes()
    run.learner.table.values[:] = np.eye(7)[6] * 1e9
    assert next(points).validation_return < good.validation_return
    assert (run.best, training.out.read_bytes()) == (good, checkpoint_bytes)


def test_earlier_work_is_never_overwritten(tmp_path):
    training = make_training(tmp_path)
    training.out.write_text("a night's training")
    run = TrainingRun(training, tabular.TabularLearner(training))
    list(islice(run.run_iterations(), 100))
    assert run.backup_path.read_text() == "a night's training"

    run.save_state()
    other = replace(training, seed=1)
    with pytest.raises(OptionError, match=r"another training.*--seed 0"):
        TrainingRun(other, tabular.TabularLearner(other))
    run.get_sibling_path("resume").write_bytes(run.get_sibling_path("resume").read_bytes()[:-1])
    with pytest.raises(OptionError, match="damaged"):
        TrainingRun(training, tabular.TabularLearner(training))


def test_validation_seeds_are_disjoint_from_all_others():
    assert 2**32 + 256 < VALIDATION_SEEDS.start < VALIDATION_SEEDS.stop < POOL_FIRST_SEED


def test_settings_are_parsed_leniently():
    arguments = {"Preset": "Course", "learning-rate": "3E-4", "buffer": "5e4", "batch": "1_024", "double": "True"}
    expected = replace(dqn.PRESETS["course"], learning_rate=3e-4, buffer=50_000, batch=1024, double=True)
    assert parse_settings(dqn.Settings(), arguments, dqn.PRESETS) == expected


def test_the_course_preset_ends_with_its_episodes(tmp_path):
    training = make_training(tmp_path, {"preset": "course", "episodes": "1"})
    run = TrainingRun(training, dqn.DqnLearner(training))
    list(run.run_iterations())
    assert [point.episodes for point in run.curve] == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dqm", "Did you mean dqn"),
        ("random", "has no trainer. These have one: dqn, lstm, tabular"),
        ("dqn --set gama=0.9", "Did you mean gamma"),
        ("dqn --set gamma=1,5", "gamma cannot be '1,5'"),
        ("dqn --set gamma=nan", "gamma cannot be 'nan'"),
        ("dqn --set steps=many", "It should be a number"),
        ("dqn --set envs=0", "greater than or equal to 1"),
        ("dqn --set buffer=1e12", "does not fit in memory"),
        ("dqn --set gamma", "takes KEY=VALUE"),
        ("dqn --preset cours", "Did you mean course"),
        ("dqn --core gru", "Unknown setting 'core'"),
        ("dqn --device tpu", "device cannot be 'tpu'"),
        ("lstm --core transformer", "'lstm', 'gru', 'rnn' or 'attention'"),
        ("lstm --set learning_rate=1e30 --set envs=4 --set steps=512", "diverged"),
        ("tabular --device cuda", "--device cpu"),
        ("tabular --env-arg sise=5", "cannot be made with the arguments"),
        ("tabular --env DoorKey-6x6", "Did you mean MiniGrid-DoorKey-6x6-v0"),
        ("tabular --out .", "must be a file"),
    ],
)
def test_an_invalid_argument_is_rejected_without_output_files(arguments, message, tmp_path):
    result = CliRunner().invoke(app, ["train", "--env", DOORKEY, "--out", str(tmp_path / "out"), *arguments.split()])
    assert isinstance(result.exception, gridarena.GridArenaError)
    assert message in str(result.exception)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("trainer", [dqn, lstm, tabular])
def test_every_setting_is_documented(trainer):
    page = (ROOT / "docs" / "agents.md").read_text()
    assert [field.name for field in fields(trainer.Settings) if f"`{field.name}`" not in page] == []
