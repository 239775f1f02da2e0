"""Assumed options, submissions that need options, and duplicate uploads."""

import io
import json
import re
from datetime import timedelta

import pytest
import torch
from checkpoints import DOORKEY, make_course_mlp
from server_agents import make_wall_follower
from server_site import format_time_in_hours, make_challenge_toml
from server_terms import cache_site_state
from site_snapshots import sign_in

from gridarena.cli.remote_output import format_status
from gridarena.server.storage.models import utc_now

ASSUME = 'assume = { axes = "cyx", scale = 1, activation = "relu" }\n'
QUOTA = "quota = { per_day = 2, failed_per_day = 1 }\n"
OPTIONS = {"axes": "cyx", "scale": 10, "activation": "relu"}
OPENS_WEIGHTS = b"class Agent:\n  def act(self, _): return int(open('weights.txt').read())"


def save_state_dict(trained=True, divisor=1, noise=0):
    weights = make_course_mlp(trained).state_dict()
    weights["fc.1.weight"] = (weights["fc.1.weight"] + noise * torch.randn(256, 147)) * divisor
    torch.save(weights, buffer := io.BytesIO())
    return buffer.getvalue()


HALF_TRAINED = save_state_dict(divisor=10, noise=0.01)


def get_quota_left(client):
    remaining = client.get("/challenges/course")["you"]["quota_left"]
    return remaining["today"], remaining["failed_today"]


@cache_site_state
def populate_question(site, admin_cli):
    site.save_challenge(make_challenge_toml(QUOTA, env=DOORKEY))
    assert site.add_user("student-1").score(HALF_TRAINED)["id"] == 1


@pytest.fixture
def student(site):
    """Their submission 1 needs options."""
    populate_question(site)
    return sign_in(site, "student-1")


def test_a_question_uses_no_quota(student):
    question = student.get("/submissions/1")
    assert (question["status"], question["result"], get_quota_left(student)) == ("failed", None, (2, 1))
    assert "--option axes=cyx --option scale=10 --option activation=relu" in question["error"]
    assert student.upload(HALF_TRAINED).json["id"] == 1


def test_other_teams_cannot_see_the_candidate_options(site, student):
    assert site.add_user("student-2").get("/submissions/1")["candidates"] is None


def test_one_click_answers_a_question(site, student):
    question, page = student.get("/submissions/1"), student.browser.get("/submissions/1").text
    button = re.search(r'<button name="options" value="(axes=cyx scale=10 activation=relu)"', page)[1]
    for _ in range(2):
        student.post_form("/submissions/1/options", options=button)
    site.run_worker()
    (answer, _) = student.get("/challenges/course/submissions")["submissions"]
    assert (answer["submitted_at"], answer["files"]) == (question["submitted_at"], question["files"])
    assert answer["result"]["tasks"][0]["options"].items() >= OPTIONS.items()
    assert 0.1 < student.get_leaderboard()[0]["score"] == answer["result"]["score"] < 0.95
    assert get_quota_left(student) == (1, 1)
    assert student.request_api("POST", f"/submissions/{answer['id']}/options", json={"options": {}}).status_code == 409


def test_each_valid_answer_uses_quota(site, student):
    def send_options(**options):
        return student.request_api("POST", "/submissions/1/options", json={"options": OPTIONS | options})

    assert "cannot be" in send_options(scale="big").json["error"]
    assert send_options().json["id"] == 2
    site.run_worker()
    assert send_options(scale=255).json["id"] == 3
    assert send_options(scale=5).status_code == 429


def test_an_answer_is_charged_to_its_own_day_if_the_upload_day_has_no_quota(site, monkeypatch):
    storage_mb = (len(HALF_TRAINED) + 2 * len(make_wall_follower())) / 1e6
    site.save_challenge(make_challenge_toml(f"quota = {{ per_day = 1, storage_mb = {storage_mb} }}", env=DOORKEY))
    student = site.add_user("student-1")
    with monkeypatch.context() as patch:
        patch.setattr("gridarena.server.competition.submissions.utc_now", lambda: utc_now() - timedelta(days=2))
        question = student.score(HALF_TRAINED)
        assert student.score(make_wall_follower())["status"] == "scored"
    path = f"/submissions/{question['id']}/options"
    answer = student.request_api("POST", path, json={"options": OPTIONS})
    assert (answer.status_code, answer.json["submitted_at"], get_quota_left(student)[0]) == (
        200,
        question["submitted_at"],
        0,
    )
    assert student.request_api("POST", path, json={"options": OPTIONS | {"scale": 5}}).status_code == 429


def test_the_question_state_is_consistent_in_every_view(site, student):
    def read_state():
        view, page = student.get("/submissions/1"), student.browser.get("/submissions/1").text
        badge = re.search(r'Submission 1 <span class="badge ([^"]+)"', page)[1]
        assert f'class="badge {badge}"' in student.browser.get("/challenges/course/team").text
        assert (view["status"], format_status(view), "badge failed" in page) == ("failed", badge, False)
        return badge, view["answered_by"], "Score with these" in page, "Choose its options" in view["next_step"]

    assert read_state() == ("needs options", None, True, True)
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}", env=DOORKEY))
    assert read_state() == ("unanswered", None, False, False)
    assert "Score with these" not in student.browser.get("/submissions/1?options=").text
    assert "Score with these" in site.add_user("admin", "admin").browser.get("/submissions/1?options=").text
    site.save_challenge(make_challenge_toml(env=DOORKEY))
    student.request_api("POST", "/submissions/1/options", json={"options": OPTIONS})
    assert read_state() == ("answered", 2, False, False)
    assert "Score with these" in student.browser.get("/submissions/1?options=").text
    student.request_api("POST", "/submissions/2/cancel")
    student.upload(make_wall_follower())
    assert read_state() == ("needs options", None, True, True)


def test_after_the_close_only_an_organiser_can_answer(site, student):
    question = student.get("/submissions/1")
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}", env=DOORKEY))
    path, body = f"/submissions/{question['id']}/options", {"options": OPTIONS}
    assert student.request_api("POST", path, json=body).status_code == 403
    answer = site.add_user("admin", "admin").request_api("POST", path, json=body).json
    assert (answer["team"], answer["late_penalty"]) == ("student-1", 0)


@pytest.mark.parametrize("remedy", ["options", "hide"])
def test_a_bulk_uploads_question_is_not_graded_as_missing_work(site, admin_cli, student, remedy):
    admin_cli.enrol("username\nstudent-1\nstudent-2\n")
    admin_cli.write_file("download/student-2.pt", HALF_TRAINED)
    admin_cli.run("submit-folder download --challenge course")
    site.run_worker()
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}", env=DOORKEY))
    assert admin_cli.get_canvas_marks() == {"student-1": "0%"}
    warning = "Incomplete: an organiser must choose the options of submission 2, or hide it"
    assert admin_cli.get_grades("note")["student-2"] == f"{warning}. Submission 2 is waiting for its options"

    fields = {"options": "axes=cyx scale=10 activation=relu", "reason": "It is not a DoorKey agent"}
    site.add_user("admin", "admin").post_form(f"/submissions/2/{remedy}", **fields)
    site.run_worker()
    marks = admin_cli.get_canvas_marks()["student-2"]
    assert float(marks.removesuffix("%")) > 10 if remedy == "options" else marks == "0%"
    assert admin_cli.get_grades("note")["student-1"] == "Submission 1 was never given its options"


def test_rescoring_keeps_the_stated_assumption(site):
    site.save_challenge(make_challenge_toml(ASSUME, env=DOORKEY))
    student, untrained = site.add_user("student-1"), save_state_dict(trained=False)
    assert "channel, y, x, as image.T gives them" in student.browser.get("/challenges/course/rules").text
    first = student.score(untrained)
    task = first["result"]["tasks"][0]
    assert (task["mean_return"], task["assumed"], task["calibrated"]) == (0, ["axes", "scale", "activation"], [])
    assert "axes=cyx scale=1 activation=relu was assumed" in task["notes"][0]
    assert student.score(save_state_dict(divisor=255, noise=0.01))["candidates"]

    site.save_challenge(make_challenge_toml(ASSUME.replace("scale = 1", "scale = 255"), env=DOORKEY, public_seeds=30))
    site.run_worker()
    repeated = student.get(f"/submissions/{first['id']}")
    assert repeated["version"] == first["version"] + 1
    assert [repeated["result"]["tasks"][0][key] for key in ("options", "assumed")] == [task["options"], task["assumed"]]
    assert "--option scale=1 " in repeated["reproduce"]
    assert student.score(untrained)["result"]["tasks"][0]["options"]["scale"] == 255


@pytest.mark.parametrize("assume", ['{ scale = "big" }', '{ view = "full" }', "{ axis = 1 }"])
def test_an_invalid_assumption_is_rejected(site, assume):
    with pytest.raises(Exception, match=r"Invalid challenge\. assume"):
        site.save_challenge(make_challenge_toml(f"assume = {assume}"))


def send_files(client, files, **fields):
    data = {"checkpoint": [(io.BytesIO(content), name) for name, content in files.items()], **fields}
    return client.request_api("POST", "/challenges/course/submissions", data=data)


def test_a_renamed_companion_file_makes_a_new_submission(site):
    student = site.add_user("student-1")
    for name, statuses in (("weights (1).txt", (201, 200, "failed")), ("weights.txt", (201, 200, "scored"))):
        first = send_files(student, {"agent.py": OPENS_WEIGHTS, name: b"2"})
        site.run_worker()
        repeated = send_files(student, {name: b"2", "agent.py": OPENS_WEIGHTS})
        assert (first.status_code, repeated.status_code, repeated.json["status"]) == statuses
    assert (
        student.score(make_wall_follower())["id"]
        == student.upload(make_wall_follower(), name="model (1).onnx").json["id"]
    )


def test_an_upload_that_timed_out_can_be_repeated(site):
    site.save_challenge(make_challenge_toml("limits = { answer_seconds = 1 }"))
    student, slow = site.add_user("student-1"), b"import time\nclass Agent:\n  def act(self, _): time.sleep(9)"
    assert "no answer within 1 s" in student.score(slow)["error"]
    assert student.upload(slow).status_code == 201


def test_no_part_of_an_upload_is_ignored(site):
    student, files = site.add_user("student-1"), {"a.onnx": make_wall_follower()}
    assert "does not use" in student.score(make_wall_follower(), make_wall_follower("other"))["error"]
    assert "`scale`" in send_files(student, files, scale="255").json["error"]
    assert "`weights`" in send_files(student, files, weights=(io.BytesIO(b"1"), "a.data")).json["error"]
    assert "scale twice" in send_files(student, files, options=["scale=1", json.dumps({"scale": 10})]).json["error"]
    assert (
        send_files(student, files, options="--option axes=cyx --option scale=10,5,2  # return 0.9").status_code == 201
    )


def test_the_api_accepts_an_answer_as_key_value_pairs(student):
    path = "/submissions/1/options"
    responses = [
        student.request_api("POST", path, json={"options": options})
        for options in ("axes=cyx scale=10 activation=relu", OPTIONS, "cyx")
    ]
    assert [response.status_code for response in responses] == [200, 200, 400]
    assert responses[0].json["id"] == responses[1].json["id"]


def test_one_click_chooses_an_entry_point(site):
    site.save_challenge(make_challenge_toml(QUOTA))
    student = site.add_user("student-1")
    question = student.score(b"class Walker:\n  def get_action(self, _): return 2\n  def predict(self, _): return 0")
    entry_points = [candidate["options"]["entry_point"] for candidate in question["candidates"]]
    assert [entry_point.rpartition(":")[2] for entry_point in entry_points] == ["Walker.get_action", "Walker.predict"]
    assert get_quota_left(student) == (2, 1)
    page = student.browser.get("/submissions/1").text
    assert "Which part of your code is the agent?" in page
    assert "In trials" not in page
    student.post_form("/submissions/1/options", options=re.search(r'<button name="options" value="(.*?)"', page)[1])
    site.run_worker()
    assert student.get("/submissions/2")["result"]["tasks"][0]["options"]["entry_point"] == entry_points[0]
