"""The starter notebook and the calls that it makes, against a live server."""

import ast
import json

import pytest
import student_networks
import torch
from checkpoints import make_course_mlp
from installing import ROOT
from server_site import create_small_server, make_challenge_toml

import gridarena

TWO_TASKS = make_challenge_toml(
    'allow_code = false\nassume = { axes = "cyx", scale = 1 }', env='" }, { env = "'.join(student_networks.TASKS)
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("notebook")
    with create_small_server(directory) as server, pytest.MonkeyPatch.context() as patch:
        (directory / "course.toml").write_text(TWO_TASKS)
        server.run("admin", "save-challenge", directory / "course.toml")
        patch.setenv("GRIDARENA_SERVER", server.address)
        patch.setenv("GRIDARENA_TOKEN", server.add_user("student-1"))
        yield server


def test_starter_notebook_submission_scores_as_it_does_locally(server):
    cells = json.loads((ROOT / "examples" / "starter.ipynb").read_text())["cells"]
    names, shown = {}, []
    for source in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
        *statements, last = ast.parse(source.replace("ROUNDS, STEPS = 8, 32_768", "ROUNDS, STEPS = 1, 2048")).body
        is_shown = isinstance(last, ast.Expr)
        exec(compile(ast.Module([*statements, *[last] * (not is_shown)], []), "cell", "exec"), names)
        shown += [eval(compile(ast.Expression(last.value), "cell", "eval"), names)] if is_shown else []
    shown = [output for output in shown if output is not None]
    assert len(shown) == 4
    assert all(output._repr_html_() for output in shown)
    assert shown[-1].mean_return == names["result"].mean_return


def test_recurrent_network_is_submitted_to_two_tasks_in_one_call(server):
    student = student_networks.make_recurrent_one_hot_agent()
    submission = gridarena.submit(student.model, "course", **student.arguments)
    local = gridarena.evaluate(student.model, challenge="course", **student.arguments)
    assert (submission.agent, submission.mean_return) == ("onnx", local.mean_return)
    assert [task["mean_steps"] for task in submission.tasks] == [task.mean_steps for task in local]


def test_local_score_is_the_ranking_metric(server, tmp_path):
    ranked = make_challenge_toml('rank_by = "mean_minus_std"', env="CartPole-v1").replace('"course"', '"balance"')
    (tmp_path / "balance.toml").write_text(ranked)
    server.run("admin", "save-challenge", tmp_path / "balance.toml")
    path = tmp_path / "agent.py"
    path.write_text("class Agent:\n    def act(self, observation):\n        return int(observation[2] > 0)\n")
    local = gridarena.evaluate(path, challenge="balance")
    returns = local.episodes.returns
    assert local.score == gridarena.submit(path, "balance").score == pytest.approx(returns.mean() - returns.std())
    assert f"{local.score:.4f}" in local._repr_html_()


def test_submission_reports_assumed_options(server):
    assert "axes=cyx scale=1 was assumed" in repr(gridarena.submit(make_course_mlp(trained=False), "course"))


def test_submit_raises_until_the_missing_option_is_given(server, tmp_path):
    torch.save(make_course_mlp(trained=False).state_dict(), path := tmp_path / "model.pt")
    with pytest.raises(gridarena.GridArenaError, match="--option activation=relu"):
        gridarena.submit(path, "course")
    assert gridarena.submit(path, "course", options={"activation": "relu"}).status == "scored"


def test_seeds_are_rejected_with_a_challenge():
    with pytest.raises(gridarena.GridArenaError, match="leave out the id, seeds"):
        gridarena.evaluate("random", seeds=range(3), challenge="course")
