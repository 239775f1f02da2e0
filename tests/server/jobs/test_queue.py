from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_site import make_challenge_toml
from sqlalchemy import func, select

from gridarena.plugins.errors import SandboxError
from gridarena.server.jobs import execution, leases, run_queue, worker
from gridarena.server.spec import parse_spec
from gridarena.server.storage.files import StoreUnavailableError
from gridarena.server.storage.models import Run, Score, WorkerRecord, utc_now

HOUR = timedelta(hours=1)


def drain_queue(site):
    with site.app_context.open_session() as db:
        return [(run.submission.team.name, run.priority) for run in iter(lambda: site.claim_run(db), None)]


def test_teams_are_served_round_robin(site):
    greedy, modest = site.add_user("greedy"), site.add_user("modest")
    for salt in range(3):
        greedy.upload(make_wall_follower(salt=salt))
    assert modest.upload(make_wall_follower()).json["queue_position"] == 2
    assert [team for team, _ in drain_queue(site)] == ["greedy", "modest", "greedy", "greedy"]


def test_new_uploads_have_the_highest_priority(site):
    site.add_user("old").score(make_wall_follower())
    site.save_challenge(make_challenge_toml(public_seeds=30))
    site.add_user("scored").upload(make_wall_follower())
    worker.Worker(site.app_context, None).run_time_slice()
    site.add_user("new").upload(make_wall_follower())
    assert drain_queue(site) == [
        ("new", run_queue.UPLOAD_PRIORITY),
        ("old", run_queue.BACKGROUND_PRIORITY),
        ("scored", run_queue.PRIVATE_PRIORITY),
    ]


def test_private_runs_that_determine_final_ranks_go_first(site):
    student = site.add_user("student-1")
    for agent in (make_wall_follower(), make_spinning_agent(1), make_spinning_agent(2)):
        student.upload(agent)
    site.run_worker(private=False)
    student.request_api("POST", "/submissions/3/choose")
    with site.app_context.open_session() as db:
        assert [run.submission_id for run in iter(lambda: site.claim_run(db), None)] == [3, 1, 2]


def test_private_limits_scale_with_the_seed_count():
    spec = parse_spec(make_challenge_toml("limits = { wall_seconds = 10 }", public_seeds=6))
    assert [execution.get_limits(spec, private=private).wall_seconds for private in (False, True)] == [10, 200]


def test_no_run_is_claimed_twice(site):
    student = site.add_user("student-1")
    for salt in range(12):
        student.upload(make_wall_follower(salt=salt))
    with ThreadPoolExecutor(6) as pool:
        assert sum(map(len, pool.map(drain_queue, [site] * 6))) == 12


def test_only_the_current_lease_holder_can_record_a_result(site):
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    with site.app_context.open_session() as db:
        run = site.claim_run(db, -HOUR)
        stale = leases.Lease.from_run(run)
        leases.reap_expired_leases(db)
        reacquired = site.claim_run(db)
        assert not leases.renew_lease(db, stale, HOUR, 0, 0)
        assert leases.complete_run(db, stale, {"mean_return": 1}, b"", "") is None
        leases.release_run(db, leases.Lease.from_run(reacquired))
        site.run_worker(private=False)
        leases.fail_run(db, stale, "too late")
        assert db.scalar(select(func.count()).select_from(Score)) == 1
    assert student.get("/submissions/1")["status"] == "scored"


def test_a_renewed_lease_keeps_the_run_running_with_its_progress(site):
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    with site.app_context.open_session() as db:
        run = site.claim_run(db, -HOUR)
        assert leases.renew_lease(db, leases.Lease.from_run(run), HOUR, 7, 0)
        leases.reap_expired_leases(db)
    submission = student.get("/submissions/1")
    assert (submission["status"], submission["progress"]) == ("running", {"done": 7, "total": 40})


def test_a_file_that_repeatedly_crashes_workers_is_an_uncharged_server_fault(site):
    site.save_challenge(make_challenge_toml("quota = { total = 1, failed_total = 1 }"))
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    with site.app_context.open_session() as db:
        attempts = 0
        while site.claim_run(db, -HOUR):
            attempts += 1
            leases.reap_expired_leases(db)
    failed = student.get("/submissions/1")
    assert (attempts, failed["status"], failed["fault"]) == (run_queue.MAX_ATTEMPTS, "failed", "server")
    assert student.score(make_wall_follower())["status"] == "scored"


def test_a_sandbox_error_is_a_server_fault_that_an_organiser_can_retry(site, monkeypatch):
    def raise_sandbox_error(*_, **__):
        raise SandboxError("a secret path")

    student, admin = site.add_user("student-1"), site.add_user("admin", "admin")
    with monkeypatch.context() as patch:
        patch.setattr(execution, "evaluate_entry", raise_sandbox_error)
        failed = student.score(make_wall_follower())
    assert failed["fault"] == "server"
    assert "secret path" not in failed["error"]
    assert "Submission 1" in admin.browser.get("/admin").text
    admin.post_form("/submissions/1/run-again")
    site.run_worker()
    assert len(student.get_leaderboard()) == 1


def test_a_stopping_worker_releases_its_run(site):
    site.add_user("student-1").upload(make_wall_follower())
    stopping = worker.Worker(site.app_context, None)
    stopping.stop()
    stopping.run_time_slice()
    with site.app_context.open_session() as db:
        assert db.execute(select(Run.state, Run.attempts)).all() == [("queued", 0)]


def test_an_outage_of_the_store_uses_up_no_attempt(site, monkeypatch):
    def raise_store_error(*_):
        raise StoreUnavailableError

    site.add_user("student-1").upload(make_wall_follower())
    monkeypatch.setattr(site.app_context.store, "get_local_path", raise_store_error)
    with pytest.raises(StoreUnavailableError):
        site.run_worker()
    with site.app_context.open_session() as db:
        assert db.execute(select(Run.state, Run.attempts)).all() == [("queued", 0)]


@pytest.mark.parametrize("gpu_is_active", [True, False])
def test_large_networks_wait_for_a_gpu_worker_only_while_there_is_one(site, gpu_is_active, monkeypatch):
    monkeypatch.setattr(run_queue, "benefits_from_gpu", lambda flop_count, episodes: flop_count * episodes > 500_000)
    with site.app_context.open_session() as db:
        with db.begin_write():
            db.add(gpu := WorkerRecord(name="gpu", has_gpu=True, seen_at=utc_now()))
        site.add_user("neural").upload(make_wall_follower("x" * 30_000), agent="onnx")
        site.add_user("plain").upload(make_wall_follower("x" * 30_000), agent="random")
        site.add_user("small").upload(make_wall_follower(), agent="onnx")
        with db.begin_write():
            gpu.seen_at -= HOUR * (not gpu_is_active)
        assert [team for team, _ in drain_queue(site)] == ["neural", "plain", "small"][gpu_is_active:]
        assert bool(site.claim_run(db, has_gpu=True)) == gpu_is_active


def test_plugins_are_notified_once_of_a_public_score(site, monkeypatch):
    notifications = []
    monkeypatch.setattr(execution.get_registry(), "notify_submission_scored", notifications.append)
    scored = site.add_user("student-1").score(make_wall_follower())
    assert [(event.id, event.team, event.mean_return) for event in notifications] == [
        (1, "student-1", scored["result"]["mean_return"])
    ]
