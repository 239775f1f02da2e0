"""Uploads: validation, duplicates, quotas and the storage of their files."""

import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
from server_agents import ROOM_ENV, make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_site import API, make_challenge_toml

import gridarena
from gridarena.server.competition import pruning, uploads
from gridarena.server.storage.models import Submission


def test_the_servers_result_equals_the_local_one(site, tmp_path):
    (path := tmp_path / "walker.onnx").write_bytes(make_wall_follower())
    local = gridarena.evaluate(path, env=ROOM_ENV, seeds=range(40))
    student = site.add_user("student-1")
    scored = student.score(make_wall_follower())
    assert (scored["status"], scored["error"]) == ("scored", None)
    assert local.success_rate == 1
    assert (scored["result"]["mean_return"], tuple(scored["result"]["ci95"])) == (local.mean_return, local.ci95)
    assert student.get(f"/submissions/{scored['id']}/episodes")["episodes"] == local.to_dict()["episodes"]


def test_the_worst_episode_is_listed_first(site):
    student = site.add_user("student-1")
    submission_id = student.score(make_wall_follower())["id"]
    episodes = student.get(f"/submissions/{submission_id}/episodes?order=worst")["episodes"]
    returns = [episode["total_reward"] for episode in episodes]
    assert returns == sorted(returns)


def test_a_replay_ends_on_the_goal(site):
    student = site.add_user("student-1")
    path = f"/submissions/{student.score(make_wall_follower())['id']}/episodes"
    worst = student.get(f"{path}?order=worst")["episodes"][0]
    replay = student.get(f"{path}/{worst['seed']}")
    assert len(replay["frames"]) == worst["steps"] + 1
    assert replay["frames"][-1]["position"] == [4, 4]
    assert len(replay["frames"][0]["changes"]) == 36
    assert student.request_api("GET", f"{path}/40").status_code == 404


@pytest.mark.parametrize(
    ("contents", "fields", "status", "cause"),
    [
        ([], {}, 400, "has no file"),
        ([b""], {}, 400, "model.onnx is empty"),
        ([b"1", b"2", b"3"], {}, 400, "has 3 files"),
        ([b"x" * 10_001], {}, 413, "the limit is 0.01 MB"),
        ([b"x" * 200_000], {}, 413, "the limit is 0.01 MB"),
        ([b"x"], {"agent": "onx"}, 400, "Did you mean onnx?"),
        ([b"x"], {"options": "axis=cyx"}, 400, "Did you mean axes?"),
        ([b"x"], {"options": "{axes"}, 400, "not valid JSON"),
        ([b"x"], {"options": "cyx"}, 400, "KEY=VALUE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_upload_is_rejected_without_side_effects(site, contents, fields, status, cause):
    site.save_challenge(make_challenge_toml("quota = { upload_mb = 0.01 }"))
    student = site.add_user("student-1")
    response = student.upload(*contents, **fields)
    assert (response.status_code, set(response.json)) == (status, {"error", "code"})
    assert cause in response.json["error"]
    assert not site.list_stored_files()
    assert student.get("/challenges/course/submissions")["total"] == 0


@pytest.mark.parametrize(
    "text", ['{"axes": "(C,y,x)", "scale": 10}', "axes=(C,y,x) scale=10", "axes = (C,y,x), scale=10"]
)
def test_options_are_parsed_in_each_syntax(text):
    upload = uploads.read_upload([("m", io.BytesIO(b"x"))], 10, None, uploads.parse_options([text]))
    assert upload.options == {"axes": "cyx", "scale": 10}


def test_a_damaged_file_fails_without_being_ranked(site):
    student = site.add_user("student-1")
    failed = student.score(make_wall_follower()[:2000])
    assert (failed["status"], failed["fault"], failed["result"]) == ("failed", "submission", None)
    assert "model.onnx" in failed["error"]
    assert "problem is in this submission" in student.browser.get(failed["url"]).text
    assert student.get_leaderboard() == []


def test_uploading_requires_an_api_token(site):
    student = site.add_user("student-1")
    assert site.anonymous.upload(make_wall_follower()).status_code == 401
    form = {"checkpoint": (io.BytesIO(make_wall_follower()), "model.onnx")}
    assert student.browser.post(f"{API}/challenges/course/submissions", data=form).status_code == 401
    student.token += "x"
    assert student.upload(make_wall_follower()).status_code == 401


def test_a_teams_resubmission_returns_its_first_result(site):
    site.save_challenge(make_challenge_toml("quota = { total = 2 }"))
    student, partner = site.add_user("student-1", team="pair"), site.add_user("student-2", team="pair")
    first = student.score(make_wall_follower())
    other_options = student.score(make_wall_follower(), options="scale=1")
    repeated = partner.upload(make_wall_follower(), name="renamed.onnx")
    assert (repeated.status_code, repeated.json["id"], repeated.json["result"]) == (200, first["id"], first["result"])
    assert other_options["id"] != first["id"]
    assert site.add_user("rival").upload(make_wall_follower()).status_code == 201
    assert len(site.list_stored_files()) == 1


def test_concurrent_uploads_cannot_exceed_a_quota(site):
    site.save_challenge(make_challenge_toml("quota = { per_day = 3 }"))
    student = site.add_user("student-1")
    with ThreadPoolExecutor(12) as pool:
        responses = list(pool.map(lambda salt: student.upload(make_wall_follower(salt=salt)), range(12)))
    assert sorted(response.status_code for response in responses) == [201] * 3 + [429] * 9
    assert len(site.list_stored_files()) == 3


def test_failed_submissions_have_their_own_quota(site):
    site.save_challenge(make_challenge_toml("quota = { total = 2, failed_per_day = 2 }"))
    student = site.add_user("student-1")
    student.score(b"not a model")
    scored = student.score(make_wall_follower())
    assert student.request_api("POST", f"/submissions/{scored['id']}/cancel").status_code == 409
    remaining = student.get("/challenges/course")["you"]["quota_left"]
    assert (remaining["total"], remaining["failed_today"], len(site.list_stored_files())) == (1, 1, 2)
    student.score(b"nor is this")
    assert "2 failed attempts a day" in student.upload(make_left_wall_follower()).json["error"]


def test_a_cancelled_submission_uses_no_quota(site):
    site.save_challenge(make_challenge_toml("quota = { total = 2, failed_per_day = 2 }"))
    student = site.add_user("student-1")
    cancelled = student.request_api("POST", f"/submissions/{student.upload(make_spinning_agent()).json['id']}/cancel")
    assert cancelled.json["status"] == "cancelled"
    remaining = student.get("/challenges/course")["you"]["quota_left"]
    assert (remaining["total"], remaining["failed_today"], site.list_stored_files()) == (2, 2, set())


def test_the_daily_quota_resets_at_midnight_in_the_challenges_zone(site):
    site.save_challenge(make_challenge_toml('timezone = "Asia/Tokyo"\nquota = { per_day = 1 }'))
    student = site.add_user("student-1")
    submission_id = student.upload(make_wall_follower()).json["id"]
    assert "00:00 (Asia/Tokyo)" in student.upload(make_spinning_agent()).json["error"]
    with site.app_context.open_session() as db, db.begin_write():
        submission = db.get(Submission, submission_id)
        submission.created_at = submission.created_at.astimezone(submission.challenge.spec.zone).replace(
            hour=0, minute=0, second=0
        )
        submission.created_at -= timedelta(seconds=1)
    assert student.upload(make_spinning_agent()).status_code == 201


def test_deleting_files_frees_storage_quota(site):
    site.save_challenge(make_challenge_toml("quota = { storage_mb = 0.01 }"))
    student = site.add_user("student-1")
    best, worst = student.score(make_wall_follower()), student.score(make_spinning_agent())
    assert "0.01 MB of storage" in student.upload(make_left_wall_follower()).json["error"]
    assert "still needed" in student.post_form(f"/submissions/{best['id']}/delete-files").text
    student.post_form(f"/submissions/{worst['id']}/delete-files")
    assert student.upload(make_left_wall_follower()).status_code == 201


def test_pruning_deletes_only_files_that_no_team_needs(site):
    student, other_student = site.add_user("student-1"), site.add_user("rival")
    best, shared, unused = (
        student.score(agent) for agent in (make_wall_follower(), make_spinning_agent(), make_spinning_agent("other"))
    )
    other_student.score(make_spinning_agent())
    with site.app_context.open_session() as db:
        assert len(pruning.prune_files(site.app_context, db, keep=0, include_open=True, dry_run=True)) == 2
        assert len(site.list_stored_files()) == 3
        pruning.prune_files(site.app_context, db, keep=0, include_open=True, dry_run=False)
    assert site.list_stored_files() == {item["files"][0]["sha256"] for item in (best, shared)}
    assert student.request_api("GET", f"/submissions/{best['id']}/files/model.onnx").data == make_wall_follower()
    assert student.request_api("GET", f"/submissions/{unused['id']}/files/model.onnx").status_code == 404
    assert student.get(f"/submissions/{unused['id']}")["result"] == unused["result"]


def test_a_full_disk_fails_the_upload_without_side_effects(site, monkeypatch):
    site.save_challenge(make_challenge_toml("quota = { total = 1 }"))
    student = site.add_user("student-1")

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert student.upload(make_wall_follower()).status_code == 503
    assert not list((site.app_context.settings.data / "files").iterdir())
    assert student.upload(make_wall_follower()).status_code == 201


def test_a_failed_cleanup_is_logged_without_hiding_the_rejection(site, monkeypatch, caplog):
    site.save_challenge(make_challenge_toml("quota = { total = 1 }"))
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    monkeypatch.setattr(site.app_context.store, "delete", Mock(side_effect=OSError("read-only file system")))
    assert student.upload(make_spinning_agent()).status_code == 429
    assert "read-only file system" in caplog.text


def test_the_full_view_is_rejected_by_default(site):
    assert "view=full" in site.add_user("student-1").score(make_wall_follower(), options="view=full")["error"]


def test_a_challenge_can_restrict_the_agents(site):
    site.save_challenge(make_challenge_toml('agents = ["random"]'))
    assert "The challenge accepts random" in site.add_user("student-1").score(make_wall_follower())["error"]


def test_a_part_without_a_name_is_rejected(site):
    body = "--b\r\nContent-Disposition: form-data\r\n\r\nx\r\n--b--\r\n"
    options = {"data": body, "content_type": "multipart/form-data; boundary=b"}
    response = site.add_user("student-1").request_api("POST", "/challenges/course/submissions", **options)
    assert (response.status_code, "would be ignored" in response.json["error"]) == (400, True)
