"""`gridarena worker` with a broker is a Celery worker like any other."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest
from installing import GRIDARENA
from server_agents import make_hanging_agent, make_wall_follower
from server_process import Server, wait_until
from server_services import Redis, create_certificate, needs_cluster
from server_site import Site, make_challenge_toml

from gridarena.server.settings import Settings

pytestmark = needs_cluster


@contextmanager
def start_worker(directory, broker_url):
    environment = Server(directory, broker_url=broker_url, preload_torch=False).environment
    with subprocess.Popen([GRIDARENA, "worker", "--workers", "1"], env=environment) as process:
        try:
            yield
        finally:
            process.terminate()
    assert process.returncode == 0


def test_celerys_tools_track_a_worker_through_a_broker_outage(tmp_path):
    from kombu import pools

    from gridarena.server.jobs.celery_worker import TASK_NAME, create_celery_app

    with Redis() as redis:
        site = Site(Settings(data=tmp_path / "data", broker_url=redis.url))
        site.save_challenge(make_challenge_toml())
        hung, student, control = site.add_user("hung"), site.add_user("student-1"), create_celery_app(redis.url).control

        def list_active_tasks():
            return [task["name"] for tasks in (control.inspect(limit=1).active() or {}).values() for task in tasks]

        def is_scored(submission_id):
            return student.get(f"/submissions/{submission_id}?wait=1")["status"] == "scored"

        with start_worker(tmp_path, redis.url):
            wait_until(lambda: control.ping(limit=1), 180)
            command = [sys.executable, "-m", "celery", "--broker", redis.url, "inspect", "--json", "-t5", "registered"]
            assert list(json.loads(subprocess.check_output(command)).values()) == [[TASK_NAME]]

            hung.upload(make_hanging_agent(), name="agent.py")
            wait_until(lambda: list_active_tasks() == [TASK_NAME])
            student.upload(make_wall_follower(1))
            wait_until(lambda: is_scored(2))
            hung.request_api("POST", "/submissions/1/cancel")
            wait_until(lambda: not list_active_tasks())

            redis.stop()
            student.upload(make_wall_follower(2))
            wait_until(lambda: is_scored(3))
            redis.start()
            pools.reset()  # This test's own connections to the old Redis.
            control = create_celery_app(redis.url).control
            wait_until(lambda: control.ping(limit=1))
            hung.upload(make_hanging_agent(1), name="agent.py")
            wait_until(lambda: hung.get("/submissions/4")["status"] == "running" and list_active_tasks() == [TASK_NAME])
        assert hung.get("/submissions/4")["status"] == "queued"


@pytest.mark.parametrize(
    ("host", "is_trusted", "connects"),
    [("127.0.0.1", True, True), ("127.0.0.1", False, False), ("localhost", True, False)],
)
def test_a_tls_broker_needs_a_trusted_certificate_for_its_name(tmp_path, host, is_trusted, connects):
    from kombu.exceptions import OperationalError
    from redis import RedisError

    from gridarena.server.jobs.celery_worker import create_celery_app
    from gridarena.server.storage.redis_notifications import RedisNotifier

    certificate, key = create_certificate(tmp_path)
    with Redis(certificate, key) as redis:
        url = f"rediss://{host}:{redis.port}/0" + f"?ssl_ca_certs={certificate}" * is_trusted
        for connect in (RedisNotifier(url).redis.ping, lambda: create_celery_app(url).send_task("probe")):
            if connects:
                connect()
                continue
            with pytest.raises((OperationalError, RedisError), match="CERTIFICATE_VERIFY_FAILED"):
                connect()
