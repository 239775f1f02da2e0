"""One upload is one agent, and each of its files must be used."""

import pytest
import torch
from checkpoints import DOORKEY, export_onnx, make_course_mlp

import gridarena
from gridarena import CheckpointError
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.evaluator.suites import load_suite

AGENT = """
import os
class Agent:
    def act(self, observation):
        return int(open("weights.txt").read()) if os.path.exists("weights.txt") else 0
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for name in ("a", "b"):
        export_onnx(make_course_mlp(), directory / f"{name}.onnx")
        torch.save(make_course_mlp().state_dict(), directory / f"{name}.pt")
    (directory / "agent.py").write_text(AGENT)
    for name in ("weights.txt", "weights (1).txt", "a.onnx.data"):
        (directory / name).write_text("2")
    return directory


def evaluate_files(directory, names, sandboxed):
    entry = Entry({name: directory / name for name in names})
    return evaluate_entry(
        entry, load_suite(Task(DOORKEY, {"max_steps": 30}), [0]), get_shared_sandbox() if sandboxed else None
    )


@pytest.mark.parametrize("sandboxed", [True, False])
@pytest.mark.parametrize(
    "names",
    [
        ("a.onnx", "b.onnx"),
        ("a.pt", "b.pt"),
        ("a.pt", "b.onnx"),
        ("a.onnx", "a.onnx.data"),
        ("agent.py", "weights (1).txt"),
    ],
    ids="+".join,
)
def test_an_unused_file_is_rejected(directory, names, sandboxed):
    with pytest.raises(CheckpointError, match=r"does not use .*one upload is one agent"):
        evaluate_files(directory, names, sandboxed)


def test_a_file_that_the_agent_opens_late_is_used(directory):
    assert evaluate_files(directory, ["agent.py", "weights.txt"], True).agent == "python"


def test_an_option_that_has_no_effect_is_named(directory):
    for name, options in (("agent.py", {"scale": 255}), ("a.onnx", {"activation": "tanh"})):
        assert (
            f"no use for {next(iter(options))}="
            in gridarena.evaluate(directory / name, DOORKEY, [0], options=options).notes[-1]
        )


def test_a_stale_weights_file_beside_a_whole_model_is_not_picked_up(directory):
    assert gridarena.evaluate(directory / "a.onnx", DOORKEY, [0]).success_rate == 1
