"""For weights without code, `OptionsNeeded` and every result show the forward pass."""

import html
import io
import json

import pytest
import torch
from checkpoints import DOORKEY
from networks import ActorCritic
from server_site import Site, make_challenge_toml
from torch import nn

import gridarena
from gridarena.cli import report
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import OptionsNeeded
from gridarena.server.settings import Settings

CARTPOLE = "CartPole-v1"
OPEN_PASS = "observation -> fc1: Linear(4, 8) -> <activation> -> fc2: Linear(8, 2) -> argmax"
TANH_PASS = OPEN_PASS.replace("<activation>", "tanh")


def save_chain(directory, input_size=4, output_size=2):
    layers = nn.ModuleDict({"fc1": nn.Linear(input_size, 8), "fc2": nn.Linear(8, output_size)})
    torch.save(layers.state_dict(), path := directory / "model.pt")
    return path


def test_options_needed_shows_the_forward_pass(tmp_path):
    with pytest.raises(OptionsNeeded) as error:
        gridarena.evaluate(save_chain(tmp_path), CARTPOLE, range(2))
    assert OPEN_PASS in str(error.value)
    assert "gridarena.submit(model)" in str(error.value)


def test_result_shows_the_forward_pass(tmp_path, capsys):
    result = gridarena.evaluate(save_chain(tmp_path), CARTPOLE, range(2), options={"activation": "tanh"})
    suites = [load_suite(Task(CARTPOLE), range(2))]
    report.print_results("model.pt", [result], suites)
    assert report.serialize_results([result], suites)["forward_pass"] == result.forward_pass == TANH_PASS
    for text in (capsys.readouterr().out, json.dumps(result.to_dict()), repr(result), result._repr_html_()):
        assert TANH_PASS in text.replace("&gt;", ">")
        assert "gridarena.submit(model)" in text


@pytest.mark.parametrize(
    ("env", "sizes", "options", "expected"),
    [
        (
            "Pendulum-v1",
            (3, 1),
            {"output": "tanh_rescaled"},
            "observation -> fc1: Linear(3, 8) -> elu -> fc2: Linear(8, 1) -> tanh -> rescale to the action bounds"
            " -> clip to the action bounds",
        ),
        (
            "FrozenLake-v1",
            (16, 4),
            {},
            "observation(encoding=onehot) -> fc1: Linear(16, 8) -> elu -> fc2: Linear(8, 4) -> argmax",
        ),
        (
            DOORKEY,
            (147, 4),
            {"axes": "cxy", "scale": 10, "actions": "sample", "action_map": [0, 1, 2, 5]},
            "observation(axes=cxy, scale=10) -> fc1: Linear(147, 8) -> elu -> fc2: Linear(8, 4) -> sample"
            " -> action_map=0,1,2,5",
        ),
    ],
)
def test_forward_pass_includes_every_step(tmp_path, env, sizes, options, expected):
    result = gridarena.evaluate(save_chain(tmp_path, *sizes), env, range(2), options=options | {"activation": "elu"})
    assert result.forward_pass == expected


def test_torch_ac_shows_its_layers(tmp_path):
    torch.save({"model_state": ActorCritic(True, None).state_dict()}, path := tmp_path / "status.pt")
    steps = gridarena.evaluate(path, DOORKEY, range(1)).forward_pass.split(" -> ")
    assert steps[1:4] == ["image_conv.0: Conv2d(3, 16, kernel=2x2, stride=1, padding=0)", "relu", "MaxPool2d(2)"]
    assert steps[-5:-2] == ["memory_rnn: LSTMCell(64, 64)", "actor.0: Linear(64, 64)", "tanh"]


@pytest.mark.parametrize("agent", ["dqn", nn.Linear(4, 2)])
def test_agent_with_known_code_has_no_forward_pass(agent):
    assert gridarena.evaluate(agent, CARTPOLE, range(1)).forward_pass is None


def test_server_shows_the_forward_pass(tmp_path):
    content, site = save_chain(tmp_path).read_bytes(), Site(Settings(data=tmp_path / "data"))
    site.save_challenge(make_challenge_toml(env=CARTPOLE, public_seeds=4))
    student = site.add_user("student-1", team="team-1")
    for options, expected in (({}, OPEN_PASS), ({"activation": "tanh"}, TANH_PASS)):
        fields = {"checkpoint": (io.BytesIO(content), "model.pt"), "options": json.dumps(options)}
        submission_id = student.request_api("POST", "/challenges/course/submissions", data=fields).json["id"]
        site.run_worker(private=False)
        submission = student.get(f"/submissions/{submission_id}")
        assert expected in (submission["result"]["tasks"][0]["forward_pass"] if options else submission["error"])
        page = html.unescape(student.browser.get(f"/submissions/{submission_id}").text)
        assert expected in page
        assert "gridarena.submit(model)" in page
