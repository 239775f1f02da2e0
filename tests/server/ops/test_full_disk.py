"""A data directory that cannot be written. A file size limit causes that for any user, including root."""

import resource
from contextlib import contextmanager
from unittest import mock

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_process import get_children, wait_until
from server_site import create_small_server, make_challenge_toml
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from gridarena.server.settings import Settings
from gridarena.server.storage import files, suites
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.files import StoreUnavailableError
from gridarena.server.storage.models import Run, Submission

_FILE_SIZE_LIMIT = 32_768
"""The server's log stays below it, and its database is above it."""


@contextmanager
def limit_file_size(pids):
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (_FILE_SIZE_LIMIT, original[1]))
    yield
    for pid in pids:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, original)


def test_a_server_reports_failing_writes_recovers_and_stops_cleanly(tmp_path):
    with create_small_server(tmp_path) as server:
        token = server.add_user("student-1")
        assert server.http.get("/healthz").status_code == 200
        pids = [server.process.pid, *get_children(server.process.pid), *server.get_web_worker_pids()]
        with limit_file_size(pids):
            assert server.http.get("/healthz").status_code == 503
            response = server.upload(token, make_wall_follower())
            assert (response.status_code, "No quota was used" in response.json()["error"]) == (503, True)
            wait_until(lambda: "A heartbeat failed" in server.log.read_text())
        assert server.http.get("/healthz").status_code == 200
        submission = server.upload(token, make_wall_follower()).json()
        assert (submission["id"], submission["status"]) == (1, "scored")

        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (_FILE_SIZE_LIMIT, _FILE_SIZE_LIMIT))
        assert server.stop() == 0
    assert "could not be checkpointed" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
    reopened = AppContext(Settings(data=server.data))
    with reopened.open_session() as db:
        assert db.scalars(select(Submission.status)).all() == ["scored"]
    reopened.close()


def test_a_database_that_fails_during_a_run_uses_no_attempt(site):
    site.add_user("student-1").upload(make_wall_follower())
    error = OperationalError("COMMIT", None, Exception("database or disk is full"))
    with mock.patch.object(suites, "open_suite", side_effect=error), pytest.raises(OperationalError):
        site.run_worker()
    with site.app_context.open_session() as db:
        assert db.execute(select(Run.state, Run.attempts)).all() == [("queued", 0)]


def test_uploads_and_runs_wait_for_free_space(site, monkeypatch, caplog):
    site.save_challenge(make_challenge_toml("quota = { total = 2 }"))
    student = site.add_user("student-1")
    student.upload(make_wall_follower())
    with monkeypatch.context() as patch:
        patch.setattr(files, "RESERVED_BYTES", 10**18)
        health = site.anonymous.browser.get("/healthz")
        assert (health.status_code, health.json["code"]) == (503, "unavailable")
        assert "MB" not in health.text
        assert "is full" in caplog.text
        assert student.upload(make_spinning_agent()).status_code == 503
        with pytest.raises(StoreUnavailableError, match="is full"):
            site.run_worker()
    with site.app_context.open_session() as db:
        assert db.execute(select(Run.state, Run.attempts)).all() == [("queued", 0)]
    assert student.score(make_spinning_agent())["status"] == "scored"
    assert student.get("/submissions/1")["status"] == "scored"
