import csv
import json
import shutil

import pytest
import torch
from checkpoints import DOORKEY, make_course_mlp
from PIL import Image
from typer.testing import CliRunner

import gridarena
from gridarena.cli import app
from gridarena.plugins.errors import GridArenaError
from gridarena.plugins.registry import get_registry

EMPTY = "MiniGrid-Empty-5x5-v0"
ODD = "=q_1 & $2^"


def copy_weights(directory, name, agent="tabular", env=DOORKEY):
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(get_registry().get_agent(agent).weights[env], directory / name)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Two algorithms with two runs on two tasks. On DoorKey, the tables have an early checkpoint that fails."""
    directory = tmp_path_factory.mktemp("runs")
    for run in ("seed-0", "seed-1"):
        copy_weights(directory, f"{ODD}/{DOORKEY}/{run}/step-100.safetensors", env=EMPTY)
        copy_weights(directory, f"{ODD}/{DOORKEY}/{run}/step-900.safetensors")
        copy_weights(directory, f"{ODD}/{EMPTY}/{run}.safetensors", env=EMPTY)
        copy_weights(directory, f"dqn/{DOORKEY}/{run}.safetensors", "dqn")
        copy_weights(directory, f"dqn/{EMPTY}/{run}.safetensors", "dqn", EMPTY)
    (directory / "dqn" / EMPTY / "seed-2.safetensors").write_bytes(b"cut short")
    return directory


@pytest.fixture(scope="module")
def studied(directory):
    reports = []
    return gridarena.study(directory, seeds="all", progress=lambda *report: reports.append(report)), reports


def test_each_run_gets_the_score_of_its_last_checkpoint(studied):
    study, reports = studied
    for name, agent in ((ODD, "tabular"), ("dqn", "dqn")):
        exact = gridarena.evaluate(agent, DOORKEY, "all").mean_return
        assert study.returns[name][DOORKEY].tolist() == [exact, exact]
        assert study.aggregates[name]["mean"].value == pytest.approx((exact + 0.955) / 2)
    assert [done for _, done, _ in reports] == list(range(12)) and reports[-1][2] == 11


def test_only_the_bad_file_is_excluded(studied):
    assert [problem.subject for problem in studied[0].problems] == [f"dqn/{EMPTY}/seed-2.safetensors"]


def test_numbered_checkpoints_give_a_curve(studied):
    study = studied[0]
    assert list(study.curves) == [ODD]
    early, late = study.curves[ODD][DOORKEY].items()
    assert (early[0], late[0]) == (100, 900) and early[1].value < 0.1 < 0.9 < late[1].value


def test_it_is_saved_in_every_form_with_names_as_text(studied, tmp_path):
    study = studied[0]
    assert {path.name for path in study.save(tmp_path)} == {path.name for path in tmp_path.iterdir()}
    assert json.loads((tmp_path / "study.json").read_text())["aggregates"]["dqn"]["iqm"]["value"] > 0.95
    rows = list(csv.DictReader((tmp_path / "statistics.csv").read_text().splitlines()))
    assert (rows[0]["algorithm"], float(rows[0]["value"])) == (f"'{ODD}", study.aggregates[ODD]["mean"].value)
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 11
    assert r"=q\_1 \& \$2\textasciicircum{} & 0.96" in (tmp_path / "tables.tex").read_text()
    for name in ("aggregates", "improvement", "profiles", "curves"):
        assert Image.open(tmp_path / f"{name}.png").format == "PNG"


def test_the_command_prints_a_complete_report(directory):
    result = CliRunner().invoke(app, ["study", str(directory), "--env", EMPTY, "--seeds", "0:5"])
    assert "4 scores on 5 seeds" in result.stdout and "0.9550 (0.9550, 0.9550)" in result.stdout
    assert "0.50 (0.50, 0.50)" in result.stdout and DOORKEY not in result.stdout
    assert "fewer than 10 runs they are too narrow" in result.stdout
    assert result.exit_code == 1 and "Left out dqn/" in result.output


def test_a_failed_run_is_scored_with_the_options_that_the_others_prove(tmp_path):
    (tmp_path / "dqn").mkdir()
    for run, trained in (("a", False), ("b", True)):
        torch.save(make_course_mlp(trained).state_dict(), tmp_path / "dqn" / f"{run}.pt")
    study = gridarena.study(tmp_path, DOORKEY, range(20))
    assert not study.problems and study.returns["dqn"][DOORKEY].round().tolist() == [0, 1]


def test_an_option_may_apply_to_one_algorithm(tmp_path):
    for name in ("a", "b"):
        copy_weights(tmp_path, f"{name}.safetensors", "dqn", EMPTY)
    study = gridarena.study(tmp_path, EMPTY, "all", options={"b:actions": "sample"})
    assert study.improvement["a", "b"].value == 1


def test_marks_rescale_the_aggregates(tmp_path):
    copy_weights(tmp_path, "a.safetensors", "dqn", EMPTY)
    study = gridarena.study(tmp_path, EMPTY, "all", marks={EMPTY: (0.9, 1.0)})
    assert study.aggregates["a"]["mean"] == (pytest.approx(0.55), None)


def test_an_algorithm_that_lacks_a_task_is_reported(tmp_path):
    for name in (f"a/{DOORKEY}/0.st", f"a/{EMPTY}/0.st", f"b/{DOORKEY}/0.st"):
        copy_weights(tmp_path, name)
    study = gridarena.study(tmp_path, seeds=[1])
    assert list(study.aggregates) == ["a"] and list(study.by_task["b"]) == [DOORKEY]
    assert [problem.subject for problem in study.problems] == ["b"]


@pytest.mark.parametrize(
    ("early", "late", "arguments"),
    [
        ("q_seed0_ep100.st", "q_seed0_ep5000.st", []),
        ("q/seed0/best_model.st", "q/seed0/final_model.st", []),
        ("q_100.st", "q_5000.st", ["--pattern", "{algorithm}_{step}"]),
    ],
)
def test_the_command_scores_a_run_by_its_final_checkpoint(tmp_path, early, late, arguments):
    copy_weights(tmp_path, early, env=EMPTY)
    copy_weights(tmp_path, late)
    result = CliRunner().invoke(app, ["study", str(tmp_path), "--env", DOORKEY, "--seeds", "0:5", *arguments])
    expected = gridarena.evaluate("tabular", DOORKEY, range(5)).mean_return
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert [DOORKEY, "q", "1", f"{expected:.4f}"] in rows
    assert [(row[0], row[1]) for row in rows if row[-1:] == ["final"]] == [(late, "q")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "names a task"),
        ({"env": "CartPole-v1"}, "--marks CartPole-v1=LOW:HIGH"),
        ({"env": EMPTY, "marks": {EMPTY: (1, 0)}}, "the lower first"),
        ({"env": EMPTY, "options": {"pop:scale": 1}}, "Did you mean ppo"),
        ({"env": EMPTY}, "No checkpoint in .* could be scored. ppo.pt"),
    ],
)
def test_an_invalid_argument_is_rejected_with_its_cause(tmp_path, arguments, message):
    (tmp_path / "ppo.pt").write_text("not a checkpoint")
    with pytest.raises(GridArenaError, match=message):
        gridarena.study(tmp_path, seeds=[0], **arguments)
