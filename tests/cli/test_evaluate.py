import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from textwrap import indent
from unittest import mock

import pytest
from checkpoints import DOORKEY, export_onnx, make_course_mlp
from installing import GRIDARENA
from PIL import Image

import gridarena
from gridarena.cli import main
from gridarena.cli.options import parse_env_args, parse_seeds

TASK = ["--env", DOORKEY]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return export_onnx(make_course_mlp(), tmp_path_factory.mktemp("models") / "trained.onnx")


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "untrained.onnx"
    return gridarena.export(make_course_mlp(trained=False), path, axes="cyx", scale=1)


def test_json_is_the_python_apis_result(python_site, trained):
    printed = json.loads(python_site.run_gridarena("evaluate", trained, *TASK, "--seeds", "0:200", "--json").stdout)
    result = gridarena.evaluate(trained, env=DOORKEY, seeds=range(200))
    assert printed == json.loads(json.dumps(result.to_dict()))
    assert {"mean_return", "ci95", "success_rate", "device"} <= printed.keys()
    assert list(printed["episodes"][0]) == ["seed", "steps", "outcome", "total_reward"]


@pytest.fixture
def run_evaluate(tmp_path, monkeypatch, capsys):
    """Run `gridarena evaluate` in this process, without its process-wide settings. Return (stdout, stderr, error)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    for target in ("gc", "evaluate.gc", "evaluate._start_sandbox"):
        monkeypatch.setattr(f"gridarena.cli.{target}", mock.Mock())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gridarena", "evaluate", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return *capsys.readouterr(), exit_info.value.code

    return run


def test_the_report_says_how_failures_ended(run_evaluate, untrained):
    report, _, error = run_evaluate(untrained, *TASK)
    assert not error
    assert "Mean return   0.0000000 (95% interval 0.0000 to" in report
    assert "Best possible 0.9696500" in report
    assert "200 stuck in a loop" in report
    assert indent(str(gridarena.evaluate(untrained, DOORKEY).diagnosis), "  ") in report


def test_gif_renders_the_episode_of_gif_seed(run_evaluate, untrained):
    _, stderr, error = run_evaluate(untrained, *TASK, "--gif", "seven.gif", "--gif-seed", "7")
    replay = gridarena.evaluate(untrained, DOORKEY).replay(7)
    assert not error
    assert str(replay) in stderr
    with Image.open("seven.gif") as image:
        assert image.n_frames == len(replay.solver_actions) + 1


def test_checkpoints_are_ranked_despite_one_bad_file(run_evaluate, trained, untrained):
    stdout, _, error = run_evaluate(untrained, "missing.pt", trained, "dqn", *TASK)
    best, tied, last, *notes = stdout.splitlines()[2:]
    assert notes[0].startswith(f"Note on {trained}: The file does not say how it is run")
    assert best.startswith(str(trained))
    assert tied.endswith("not separable")
    assert last.endswith("worse")
    assert "no file missing.pt" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dqn"], "Name the task with --env"),
        (["dqn", *TASK, "--challenge", "x"], "leave out --env"),
        (["dqn", *TASK, "--seeds", "0-200"], "such as 0:200"),
        (["dqn", *TASK, "--seeds", "0:9", "--seeds=3"], "--seeds is given more than once"),
        (["dqn", *TASK, *TASK], "given twice"),
        (["dqn", *TASK, "--option", "scale"], "KEY=VALUE"),
        (["dqn", *TASK, "--device", "gpu"], "Choose from auto, cpu, cuda"),
        (["dqn", *TASK, "--gif-seed", "3"], "Add --gif FILE"),
        (["dqn", *TASK, "--gif", "a.gif", "--gif-seed", "200"], "Seed 200 is not among"),
        (["dqm", *TASK], "Did you mean dqn?"),
        (["dqn", "--env", "MiniGrid-FourRooms-v0"], "ships no weights"),
        (["empty.onnx", *TASK], "is empty"),
        (["half.onnx", *TASK], "truncated"),
        (["models", *TASK], "Give the checkpoint file"),
    ],
)
def test_an_error_names_its_cause(run_evaluate, tmp_path, trained, arguments, message):
    (tmp_path / "models").mkdir()
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "half.onnx").write_bytes(trained.read_bytes()[:200_000])
    assert message in run_evaluate(*arguments)[2]


def test_an_error_exits_without_a_traceback(python_site):
    assert python_site.run_gridarena("evaluate", "dqn", succeeds=False).stderr.startswith("Error: Name the task")


def test_each_task_that_is_named_is_scored(run_evaluate):
    printed = json.loads(run_evaluate("dqn", "--env", "MiniGrid-Empty-5x5-v0", *TASK, "--json")[0])
    assert [task["mean_return"] for task in printed["tasks"]] == [0.955, 0.96955]
    assert printed["mean_return"] == pytest.approx((0.955 + 0.96955) / 2)


def test_a_terminal_gets_a_progress_bar():
    controller_fd, terminal_fd = pty.openpty()
    command = [GRIDARENA, "evaluate", "random", *TASK]
    with subprocess.Popen(
        command, stderr=terminal_fd, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):  # Reading a closed terminal raises EIO.
            while chunk := os.read(controller_fd, 1 << 16):
                output += chunk
    assert run.returncode == 0
    assert b"100%" in output
    os.close(controller_fd)


def get_imported_modules(python_site, *arguments):
    lines = python_site.run(sys.executable, "-X", "importtime", GRIDARENA, *arguments).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_heavy_libraries_are_imported_only_when_needed(python_site, trained):
    assert get_imported_modules(python_site, "--help").isdisjoint(
        {"numpy", "torch", "flask", "rich", "pydantic", "httpx2"}
    )
    python_site.run_gridarena("evaluate", trained, *TASK)
    warm = get_imported_modules(python_site, "evaluate", trained, *TASK)
    assert "numba" in warm
    assert warm.isdisjoint({"torch", "onnx", "gymnasium", "flask", "httpx2", "scipy.linalg"})


def test_seeds_are_parsed_as_ranges_or_lists():
    assert [parse_seeds(text) for text in ("0:3", ":3", " 1 : 3 ", "7", "3, 17,")] == [
        *(range(3), range(3), range(1, 3)),
        *([7], [3, 17]),
    ]


def test_env_args_are_parsed_as_literals():
    pairs = ["max_steps = 10", "agent_start_pos=(1,2)", "a=None", "b=True", "color=Red"]
    assert parse_env_args(pairs) == {"max_steps": 10, "agent_start_pos": [1, 2], "a": None, "b": True, "color": "Red"}


def test_the_command_prints_its_version():
    assert subprocess.check_output([GRIDARENA, "--version"], text=True) == f"gridarena {version('gridarena')}\n"
