import numpy as np
import pytest
from server_agents import ROOM_ENV, make_spinning_agent, make_wall_follower
from server_site import make_challenge_toml
from sqlalchemy import select

import gridarena
from gridarena.server.reports import diagnoses
from gridarena.server.storage.models import Run

PLAIN_AGENT = b"class Agent:\n    def act(self, observation):\n        return 2\n"


@pytest.mark.parametrize("agent", [make_spinning_agent, make_wall_follower])
def test_the_api_agrees_with_the_python_result(site, tmp_path, agent):
    (tmp_path / "model.onnx").write_bytes(agent())
    local, student = gridarena.evaluate(tmp_path / "model.onnx", ROOM_ENV, range(40)), site.add_user("student-1")
    path = f"/submissions/{student.score(agent())['id']}"
    diagnosis = site.anonymous.get(f"{path}/diagnosis")
    assert diagnosis["text"] == str(local.diagnosis)
    assert diagnosis["lost_to_extra_steps"] == local.diagnosis.lost_to_extra_steps

    replay = local.replay()
    explanation = student.get(f"{path}/episodes/{replay.episode.seed}/explanation")
    assert explanation["first_wrong_step"] == replay.first_wrong_step
    assert explanation["loop"] == (replay.loop and replay.loop._asdict())
    assert [frame["action"] for frame in explanation["solver_frames"]] == [None, *replay.solver_actions]
    np.testing.assert_array_equal(explanation["scores"]["steps"], replay.scores)


def test_action_scores_are_hidden_from_other_teams(site):
    student, teammate = site.add_user("student-1", team="pair"), site.add_user("student-2", team="pair")
    path = f"/submissions/{student.score(make_spinning_agent())['id']}/episodes/0/explanation"
    own = student.get(path)
    assert own["scores"]["steps"][-1] == [1, 0, 0, 0, 0, 0, 0]
    assert teammate.get(path) == site.add_user("organiser", "admin").get(path) == own
    for other in (site.add_user("student-3"), site.anonymous):
        explanation = other.get(path)
        assert "own team" in explanation["why_no_scores"]
        assert explanation | {"why_no_scores": None} == own | {"scores": None}


def test_only_public_runs_store_action_scores(site):
    site.add_user("student-1").score(make_spinning_agent())
    with site.app_context.open_session() as db:
        stored = {(run.suite.private, run.action_scores is not None) for run in db.scalars(select(Run)) if run.summary}
    assert stored == {(False, True), (True, False)}


def test_deleting_files_deletes_the_action_scores(site):
    student = site.add_user("student-1")
    unused, _ = student.score(make_spinning_agent()), student.score(make_wall_follower())
    student.post_form(f"/submissions/{unused['id']}/delete-files")
    explanation = student.get(f"/submissions/{unused['id']}/episodes/0/explanation")
    assert (explanation["scores"], explanation["loop"]) == (None, {"first_step": 1, "length": 4})
    assert "deleted" in explanation["why_no_scores"]


def test_only_an_uncached_diagnosis_needs_the_analysis_lock(site, monkeypatch):
    monkeypatch.setattr(diagnoses, "_WAIT_SECONDS", 0)
    student = site.add_user("student-1")
    with diagnoses.lock_analysis():
        path = f"/submissions/{student.score(make_spinning_agent())['id']}"
        assert student.browser.get(path).status_code == 200
        assert student.request_api("GET", f"{path}/diagnosis").status_code == 503
    diagnosis = student.get(f"{path}/diagnosis")
    with diagnoses.lock_analysis():
        assert student.get(f"{path}/diagnosis") == diagnosis


def test_a_request_that_cannot_be_diagnosed_gets_the_cause(site):
    site.save_challenge(make_challenge_toml("allow_code = true", visibility="members"))
    student = site.add_user("student-1", team="pair")
    path = f"/submissions/{student.upload(PLAIN_AGENT, name='agent.py').json['id']}"
    assert "it is queued" in student.request_api("GET", f"{path}/diagnosis").json["error"]
    site.run_worker()
    assert "action alone" in student.get(f"{path}/episodes/0/explanation")["why_no_scores"]
    assert "no task 1" in student.request_api("GET", f"{path}/diagnosis?task=1").json["error"]
    assert "0 to 39" in student.request_api("GET", f"{path}/episodes/40/explanation").json["error"]
    for route in ("diagnosis", "episodes/0/explanation"):
        assert site.anonymous.request_api("GET", f"{path}/{route}").status_code == 404
