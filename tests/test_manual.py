"""The manual's commands and code, run as written. Those of plugins and deployment are tested beside that code."""

import os
import re
import subprocess

import pytest
import torch
from checkpoints import export_onnx, make_course_mlp
from installing import GRIDARENA, ROOT, read_code_blocks
from server_site import create_small_server

import gridarena

PAGES = ["README.md", "CONTRIBUTING.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """A function that runs shell lines in a directory with the files that the manual names, beside a running server."""
    directory = tmp_path_factory.mktemp("manual")
    (directory / "examples").symlink_to(ROOT / "examples")
    (directory / "roster.csv").write_text("username\nstudent-1\n")
    (directory / "downloads").mkdir()
    for name in ("model.onnx", "downloads/student-1.onnx"):
        export_onnx(make_course_mlp(), directory / name)
    for name in ("a.pt", "b.pt"):
        torch.save(make_course_mlp(seed=ord(name[0])).state_dict(), directory / name)
    with create_small_server(directory) as server:
        signed_in = {"GRIDARENA_SERVER": server.address, "GRIDARENA_TOKEN": server.add_user("reader")}
        environment = server.environment | signed_in | {"PATH": f"{GRIDARENA.parent}:{os.environ['PATH']}"}

        def run_shell(lines):
            lines = re.sub(r" /(srv|var/lib)/", " ./", lines.replace("http://127.0.0.1:8000", server.address))
            finished = subprocess.run(
                ["bash", "-ec", lines], cwd=directory, env=environment, capture_output=True, text=True
            )
            assert finished.returncode == 0, finished.stderr
            return finished.stdout + finished.stderr

        yield run_shell


@pytest.mark.parametrize(
    ("page", "blocks", "expected"),
    [
        ("README.md", [1], "to doorkey-6x6: scored"),
        ("docs/scoring.md", [0], "not separable"),
        ("docs/gymnasium.md", [0], "tabular on Taxi-v4"),
        ("docs/exact.md", [0], "(exact)"),
        ("docs/api.md", [0], '"status":"scored"'),
        ("docs/challenges.md", [0, 1], "student-1.onnx: submission"),
        ("docs/courses.md", [0, 1], "Removed:\n  student-1"),
        ("docs/first_submission.md", [1], "Public rank: "),
        ("docs/first_course.md", [0], "backups/autumn"),
        ("docs/deployment.md", [0], "Restored backups/monday"),
    ],
)
def test_commands_work(shell, page, blocks, expected):
    assert expected in shell("".join(read_code_blocks(page, "sh")[block] for block in blocks))


@pytest.mark.parametrize("page", ["docs/scoring.md", "docs/training.md", "docs/diagnosis.md"])
def test_python_works(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_code_blocks(page, "python")), {})
    assert capsys.readouterr().out


def test_training_works(shell):
    brief = read_code_blocks("docs/agents.md", "sh")[0].replace(
        " --out ", " --set steps=2e4 --set validations=1 --out "
    )
    assert "dqn.safetensors on MiniGrid-DoorKey-6x6-v0" in shell(brief)


def test_a_study_works(shell):
    commands, python = (read_code_blocks("docs/studies.md", kind)[0] for kind in ("sh", "python"))
    brief = commands.replace("0:3", "0:2").replace(" --out runs", " --set validations=1 --out runs")
    assert "Estimate(value=" in shell(f"{brief}\npython - <<'END'\n{python}\nEND")


def test_export_example_works(shell):
    printed = shell(f"python - <<'END'\n{read_code_blocks('docs/export.md', 'python')[0]}\nEND\nls agent.onnx")
    assert "to doorkey-6x6 scored" in printed


@pytest.mark.parametrize("block", [0, 1])
def test_the_python_agents_work(tmp_path, block):
    (tmp_path / "agent.py").write_text(read_code_blocks("docs/formats.md", "python")[block])
    assert gridarena.evaluate(tmp_path / "agent.py", "MiniGrid-Empty-5x5-v0", [0]).success_rate == 1


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / page).read_text()):
        assert ((ROOT / page).parent / target).exists(), target
