"""What a newcomer does first. It is short, because .ci/distributions repeats it on a wheel and a git URL."""

import json
from pathlib import Path

import pytest
from checkpoints import DOORKEY, export_onnx, make_course_mlp
from server_process import Server, get_descendants, wait_until

from gridarena.plugins.registry import get_registry


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """One for each of the sandbox's runtimes."""
    graph = export_onnx(make_course_mlp(), tmp_path_factory.mktemp("first-use") / "model.onnx")
    return [graph, get_registry().get_agent("dqn").weights[DOORKEY]]


def test_each_agent_kind_is_evaluated_in_the_sandbox(python_site, checkpoints, tmp_path):
    (tmp_path / "agent.py").write_text("class Agent:\n    def act(self, observation):\n        return 0\n")
    finished = python_site.run_gridarena(
        "evaluate", *checkpoints, "agent.py", "--env", DOORKEY, "--seeds", "0:5", "--json"
    )
    results = [(result["success_rate"], result["sandboxed"]) for result in json.loads(finished.stdout)]
    assert results == [(1, True), (1, True), (0, True)]


def test_server_that_scored_uploads_stops_cleanly(checkpoints, tmp_path):
    with Server(tmp_path, workers=1, web_workers=1) as server:
        token = server.add_user("student-1")
        for checkpoint in checkpoints:
            assert server.upload(token, checkpoint.read_bytes()).json()["result"]["mean_return"] > 0.96
        processes = get_descendants(server.process.pid)
    assert processes
    wait_until(lambda: not any(map(is_running, processes)))
    assert "Traceback" not in server.log.read_text()


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
