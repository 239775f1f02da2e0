"""Background jobs: their states, and real workers that execute them beside runs."""

import threading
from contextlib import contextmanager
from datetime import timedelta

import pytest
from server_agents import make_hanging_agent, make_wall_follower
from server_process import wait_until
from sqlalchemy import select, update

from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.server.jobs import background_queue, scheduling
from gridarena.server.jobs.background import BackgroundExecutor, JobError, JobKind, Workload
from gridarena.server.jobs.execution import JobInterrupted
from gridarena.server.jobs.worker import Worker
from gridarena.server.ops.job_kinds import JOB_KINDS
from gridarena.server.storage.models import BackgroundJob, utc_now


@pytest.fixture
def register():
    original_kinds = JOB_KINDS.copy()

    def register(handler, **fields):
        JOB_KINDS.append(JobKind("test", "Test jobs", handler, Workload.NETWORK, **fields))
        return JOB_KINDS[-1]

    yield register
    JOB_KINDS[:] = original_kinds


def enqueue(site, kind="test", key="1", **arguments):
    with site.app_context.open_session() as db:
        background_queue.enqueue_job(db, kind, key, **arguments)


def select_jobs(site, *columns, kind="test"):
    with site.app_context.open_session() as db:
        return db.execute(select(*columns or [BackgroundJob.state]).where(BackgroundJob.kind == kind)).all()


@contextmanager
def start_worker(site, *kinds):
    site.app_context.settings.lease_seconds = 2
    worker = Worker(site.app_context, get_shared_sandbox(), job_kinds=kinds)
    (thread := threading.Thread(target=worker.run_forever)).start()
    try:
        yield
    finally:
        worker.stop()
        thread.join()


def test_enqueueing_twice_gives_one_job_at_the_earlier_time(site, register):
    payloads = []
    register(lambda job: payloads.append(job.payload))
    enqueue(site, payload={"number": 1}, run_at=utc_now() + timedelta(hours=1))
    enqueue(site, payload={"number": 2}, run_at=utc_now() + timedelta(hours=3))
    site.run_worker()
    assert payloads == []
    site.run_jobs(hours_ahead=2)
    assert (payloads, select_jobs(site)) == ([{"number": 2}], [])


@pytest.mark.parametrize(("rerun", "expected_count"), [(True, 2), (False, 1)])
def test_enqueueing_a_running_job_makes_it_run_again(site, register, rerun, expected_count):
    keys = []

    def enqueue_once(job):
        keys.append(job.key)
        if len(keys) == 1:
            enqueue(site, rerun=rerun)

    register(enqueue_once)
    enqueue(site)
    site.run_jobs()
    assert (len(keys), select_jobs(site)) == (expected_count, [])


def test_a_job_backs_off_fails_and_can_start_afresh(site, register):
    def refuse(job):
        raise JobError("Refused for good" if job.is_last_attempt else "Refused")

    register(refuse, retry_delays=(60, 7200))
    enqueue(site)
    states = []
    for hours in (0, 0, 1, 1, 3):
        site.run_jobs(hours_ahead=hours)
        states += select_jobs(site, BackgroundJob.state, BackgroundJob.attempts, BackgroundJob.error)
    assert states == [
        *[("queued", 1, "Refused")] * 2,
        *[("queued", 2, "Refused")] * 2,
        ("failed", 3, "Refused for good"),
    ]
    page = site.add_user("admin", "admin").browser.get("/admin").text
    assert "Test jobs</td><td>0</td><td>0</td><td>1</td>" in page
    enqueue(site, rerun=False)
    assert select_jobs(site, BackgroundJob.state, BackgroundJob.attempts) == [("queued", 0)]


def test_a_killed_workers_job_is_retried_and_only_the_new_lease_can_write(site, register):
    kind = register(lambda job: None, retry_delays=(60,))
    executor = BackgroundExecutor(site.app_context, None, [kind])

    def acquire_after_expiry():
        with site.app_context.open_session() as db, db.begin_write():
            db.execute(update(BackgroundJob).values(run_at=utc_now()))
        return executor.acquire_job(kind)

    enqueue(site)
    first = executor.acquire_job(kind)
    assert executor.acquire_job(kind) is None
    assert acquire_after_expiry().is_last_attempt
    with pytest.raises(JobInterrupted), first.begin_write():
        pass
    first.execute()
    assert select_jobs(site) == [("running",)]
    assert (acquire_after_expiry(), select_jobs(site)) == (None, [("failed",)])


def test_hanging_jobs_delay_neither_an_upload_nor_another_kind(site):
    ended = threading.Event()
    hanging_kinds = [JobKind(load.name, "", lambda job: ended.wait(), load) for load in Workload]
    timed_kind = JobKind("test", "", lambda job: ended.wait(), Workload.NETWORK, (), timeout_seconds=0.1)
    student = site.add_user("student-1")
    for kind in hanging_kinds:
        enqueue(site, kind.name)
    with start_worker(site, *hanging_kinds, timed_kind):
        wait_until(lambda: all(select_jobs(site, kind=kind.name) == [("running",)] for kind in hanging_kinds))
        student.upload(make_wall_follower())
        enqueue(site)
        wait_until(lambda: student.get("/submissions/1")["status"] == "scored")
        wait_until(lambda: select_jobs(site, BackgroundJob.error) == [("It made no progress for 0.1 seconds.",)])
    assert select_jobs(site, BackgroundJob.state, BackgroundJob.attempts, kind="NETWORK") == [("queued", 0)]
    ended.set()


def test_an_interactive_job_alternates_with_a_slow_run_and_an_idle_one_waits(site, monkeypatch):
    monkeypatch.setattr(scheduling, "DEMOTION_SECONDS", 0.1)
    student = site.add_user("student-1")
    student.upload(make_hanging_agent(), name="agent.py")
    interactive, idle = (JobKind(load.name, "", lambda job: None, load) for load in list(Workload)[1:])
    with start_worker(site, interactive, idle):
        wait_until(lambda: student.get("/submissions/1")["status"] == "running")
        enqueue(site, "IDLE")
        enqueue(site, "INTERACTIVE")
        wait_until(lambda: not select_jobs(site, kind="INTERACTIVE"))
        assert select_jobs(site, kind="IDLE") == [("queued",)]
        student.request_api("POST", "/submissions/1/cancel")
        wait_until(lambda: not select_jobs(site, kind="IDLE"))
