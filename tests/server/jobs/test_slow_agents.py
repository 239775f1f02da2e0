"""A real worker and sandbox, with the test running each time slice."""

import os

import pytest
from server_agents import ROOM_ENV, make_hanging_agent, make_slow_agent, make_wall_follower
from server_process import get_descendants, wait_until
from server_site import make_challenge_toml
from sqlalchemy import select

import gridarena
from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.server.jobs import scheduling
from gridarena.server.jobs.worker import Worker
from gridarena.server.storage.models import PriorityClass, Run


@pytest.fixture
def worker(site, monkeypatch):
    monkeypatch.setattr(scheduling, "TIME_SLICE_SECONDS", 0.05)
    worker = Worker(site.app_context, get_shared_sandbox())
    yield worker
    worker.stop()
    while worker.has_jobs:
        worker.run_time_slice()


def select_runs(site, *columns):
    with site.app_context.open_session() as db:
        return db.execute(select(*columns).order_by(Run.id)).all()


def get_status(client, submission_id):
    return client.get(f"/submissions/{submission_id}")["status"]


def run_slices(worker, until, *, private=False):
    for _ in range(1000):
        if until():
            return
        worker.run_time_slice(is_burst=not private)
        worker.send_heartbeat()
    pytest.fail("The condition was not met within 1000 time slices.")


def list_agent_pids():
    return [pid for pid in get_descendants(os.getpid()) if os.path.exists(f"/proc/{pid}/cwd/agent.py")]  # noqa: PTH110


def test_a_new_upload_preempts_slow_agents_without_restarting_them(site, worker, tmp_path):
    site.save_challenge(make_challenge_toml(public_seeds=4))
    slow, hung, fast = (site.add_user(name) for name in ("slow", "hung", "quick"))
    slow.upload(make_slow_agent(0.05), name="agent.py")
    hung.upload(make_hanging_agent(), name="agent.py")
    run_slices(worker, lambda: select_runs(site, Run.episodes_done)[0][0] and len(list_agent_pids()) == 2)
    leases = select_runs(site, Run.lease)
    fast.upload(make_wall_follower())
    run_slices(worker, lambda: get_status(fast, 3) == "scored")
    assert (get_status(slow, 1), get_status(hung, 2)) == ("running", "running")

    hung.request_api("POST", "/submissions/2/cancel")
    worker.send_heartbeat()
    worker.run_time_slice()
    wait_until(lambda: len(list_agent_pids()) == 1, 30)
    run_slices(worker, lambda: get_status(slow, 1) == "scored")
    assert select_runs(site, Run.lease)[:2] == leases
    (path := tmp_path / "agent.py").write_bytes(make_slow_agent(0))
    expected = gridarena.evaluate(path, env=ROOM_ENV, seeds=range(4)).mean_return
    assert slow.get("/submissions/1")["result"]["mean_return"] == expected > 0


def test_a_slow_upload_leaves_time_for_private_runs(site, worker, monkeypatch):
    monkeypatch.setattr(scheduling, "DEMOTION_SECONDS", 0.3)
    site.add_user("hung").upload(make_hanging_agent(), name="agent.py")
    site.add_user("quick").upload(make_wall_follower())
    run_slices(worker, lambda: select_runs(site, Run.state)[2:] == [("scored",)], private=True)
    assert select_runs(site, Run.state, Run.lane)[0] == ("running", PriorityClass.SLOW_UPLOAD)


def test_used_time_lowers_the_priority_of_a_teams_queued_runs(site, worker):
    greedy, modest = site.add_user("greedy"), site.add_user("modest")
    greedy.upload(make_hanging_agent(), name="agent.py")
    run_slices(worker, lambda: select_runs(site, Run.team_seconds)[0][0] > 0.3)
    greedy.upload(make_wall_follower())
    for salt in range(2):
        modest.upload(make_wall_follower(salt))
    with site.app_context.open_session() as db:
        assert [run.submission_id for run in iter(lambda: site.claim_run(db), None)] == [3, 4, 2]


def test_a_run_is_evicted_when_paused_runs_exceed_the_memory_limit(site):
    site.app_context.settings.paused_memory_mb = 100
    worker = Worker(site.app_context, get_shared_sandbox())
    for index in range(3):
        site.add_user(f"student-{index}").upload(make_hanging_agent(megabytes=70), name="agent.py")
    expected = [("queued", 0, True), ("running", 1, False), ("running", 1, False)]
    run_slices(worker, lambda: sorted(select_runs(site, Run.state, Run.attempts, Run.needs_room)) == expected)
    worker.stop()
    run_slices(worker, lambda: not worker.has_jobs)
    assert select_runs(site, Run.state, Run.attempts) == [("queued", 0)] * 3
    wait_until(lambda: not list_agent_pids(), 30)


def test_the_first_of_several_workers_prepares_no_suites(site):
    first, second = (Worker(site.app_context, None, index, 2) for index in range(2))
    for salt in range(2):
        site.add_user(f"student-{salt}").upload(make_wall_follower(salt))
    did_run = [worker.run_time_slice() for worker in (first, first, first, second, first)]
    assert did_run == [True, True, False, True, True]
    assert select_runs(site, Run.state) == [("scored",)] * 4
