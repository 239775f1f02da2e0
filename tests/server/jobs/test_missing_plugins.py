import pytest
from server_agents import ROOM_ENV, make_wall_follower
from server_class import build_overfitted_agent
from server_site import make_challenge_toml

from gridarena.plugins.registry import get_registry
from gridarena.server.jobs import plugin_routing
from gridarena.server.jobs.worker import Worker
from gridarena.server.storage.models import WorkerRecord, utc_now


@pytest.fixture
def student(site):
    site.save_challenge(make_challenge_toml("quota = { total = 1, failed_total = 1 }"))
    with site.app_context.open_session() as db:
        plugin_routing.record_site_plugins(db)
    return site.add_user("student-1")


def run_worker_without(site, name, collection="agents"):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(getattr(get_registry(), collection), name)
        worker = Worker(site.app_context, None)
        while worker.run_time_slice():
            worker.send_heartbeat()


@pytest.mark.parametrize("fields", [{"agent": "onnx"}, {}])
def test_a_plugin_that_no_worker_has_is_an_uncharged_server_fault(site, student, fields):
    student.upload(make_wall_follower(), **fields)
    run_worker_without(site, "onnx")
    failed = student.get("/submissions/1")
    assert (failed["status"], failed["fault"]) == ("failed", "server")
    assert "no worker has the plugin that provides onnx" in failed["error"]
    assert "provides onnx" in site.add_user("admin", "admin").browser.get("/admin").text
    assert student.score(make_wall_follower(), **fields)["status"] == "scored"


@pytest.mark.parametrize("fields", [{"agent": "onnx"}, {}])
def test_a_run_is_routed_to_a_worker_that_has_its_plugin(site, student, fields):
    with site.app_context.open_session() as db, db.begin_write():
        db.add(WorkerRecord(name="elsewhere", has_gpu=False, provides=["onnx"], seen_at=utc_now()))
    student.upload(make_wall_follower(), **fields)
    run_worker_without(site, "onnx")
    assert student.get("/submissions/1")["status"] == "queued"
    site.run_worker()
    assert student.get("/submissions/1")["status"] == "scored"


def test_a_file_that_needs_no_missing_loader_is_scored(site, student):
    student.upload(make_wall_follower())
    run_worker_without(site, "dqn")
    assert student.get("/submissions/1")["status"] == "scored"


def test_a_task_whose_plugin_is_missing_is_the_servers_fault(site, student, monkeypatch):
    student.upload(make_wall_follower())
    with site.app_context.open_session() as db:
        monkeypatch.setitem(get_registry().environments, ROOM_ENV, None)
        plugin_routing.record_site_plugins(db)
    run_worker_without(site, ROOM_ENV, "environments")
    assert f"the plugin that provides {ROOM_ENV}" in student.get("/submissions/1")["error"]


@pytest.mark.parametrize("remedy", ["run-again", "hide"])
@pytest.mark.parametrize("private", [False, True])
def test_the_servers_fault_is_not_graded_as_missing_work(site, student, admin_cli, private, remedy):
    student.upload(make_wall_follower())
    if private:
        site.run_worker(private=False)
    run_worker_without(site, "onnx")
    assert "student-1" not in admin_cli.get_canvas_marks()
    for name in ("gradebook", "moodle"):
        warning = admin_cli.run(f"export {name} --challenge course").stderr
        assert "Incomplete: the server failed on submission 1, which an organiser must run again or hide" in warning
    site.add_user("admin", "admin").post_form(f"/submissions/1/{remedy}", reason="It stops the workers")
    site.run_worker()
    marks = admin_cli.get_canvas_marks()["student-1"].removesuffix("%")
    assert float(marks) > 80 if remedy == "run-again" else marks == "0"


def test_a_resubmitted_or_agent_caused_failure_blocks_no_grade(site, student, admin_cli):
    site.save_challenge(make_challenge_toml())
    student.upload(make_wall_follower())
    run_worker_without(site, "onnx")
    student.score(make_wall_follower())
    site.add_user("student-2").score(build_overfitted_agent(), name="agent.py")
    assert admin_cli.get_grades("note") == {"student-1": None, "student-2": "Its private run has failed"}
