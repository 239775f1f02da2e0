"""The file store is called outside the write lock: a bucket that hangs, and uploads that race with deletions."""

import hashlib
import io
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_site import make_challenge_toml
from sqlalchemy import func, select

from gridarena.server.competition import pruning
from gridarena.server.errors import ApiError
from gridarena.server.jobs import leases
from gridarena.server.ops import backup
from gridarena.server.storage import files, tombstones
from gridarena.server.storage.database import Db
from gridarena.server.storage.files import RemoteStore, StoreUnavailableError
from gridarena.server.storage.models import Submission, Tombstone


def delete_if_unused(site, content):
    with site.app_context.open_session() as db:
        pruning.delete_unused_files(site.app_context, db, [hashlib.sha256(content).hexdigest()])


def test_a_store_call_under_the_write_lock_fails_the_test(site):
    expected_failure = pytest.raises(pytest.fail.Exception, match=r"DiskStore\.has was called under the write lock")
    with site.app_context.open_session() as db, db.begin_write(), expected_failure:
        site.app_context.store.has("0" * 64, 1)


@pytest.fixture
def silent_bucket(monkeypatch):
    """A listening socket that is configured as the S3 endpoint, and never responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        yield listener


def test_a_hanging_bucket_blocks_no_other_write_and_uses_no_quota(site, silent_bucket, monkeypatch):
    site.save_challenge(make_challenge_toml("quota = { total = 1 }"))
    first, second = site.add_user("student-1"), site.add_user("student-2")
    first.upload(make_spinning_agent())
    with site.app_context.open_session() as db:
        lease = leases.Lease.from_run(site.claim_run(db))
    with monkeypatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setattr(files, "_SOCKET_TIMEOUT_SECONDS", 2)
        patch.setattr(files, "MAX_REMOTE_CALLS", 1)
        patch.setattr(site.app_context, "store", RemoteStore("s3://bucket/uploads"))
        upload = threads.submit(second.upload, make_wall_follower())
        with silent_bucket.accept()[0]:
            assert site.app_context.engine.pool.checkedout() == 0
            with site.app_context.open_session() as db, db.begin_write():
                assert leases.renew_lease(db, lease, timedelta(hours=1), 1, 1.0)
            # The only call slot is taken, so these fail without waiting.
            assert second.upload(make_spinning_agent()).status_code == 503
            assert first.request_api("GET", "/submissions/1/files/model.onnx").status_code == 503
            assert not upload.done()
            response = upload.result(60)
        assert (response.status_code, "No quota was used" in response.json["error"]) == (503, True)
        silent_bucket.settimeout(0)
        silent_bucket.accept()[0].close()  # The only retry.
        with pytest.raises(BlockingIOError):
            silent_bucket.accept()
    assert second.upload(make_wall_follower()).status_code == 201


def test_a_put_times_out_while_the_bucket_does_not_read_its_body(silent_bucket, monkeypatch):
    monkeypatch.setattr(files, "_SOCKET_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(files, "_MIN_PUT_BYTES_PER_SECOND", 20_000_000)
    with pytest.raises(StoreUnavailableError, match="Timeout"):
        RemoteStore("s3://bucket/uploads").put("0" * 64, io.BytesIO(bytes(20_000_000)))


class SeededScheduler:
    """Runs one of its threads at a time, and switches at random whenever that one calls `switch_thread`."""

    def __init__(self, seed):
        self._random, self._condition = random.Random(seed), threading.Condition()
        self._local, self._runnable, self._current = threading.local(), [], None

    def run_all(self, functions):
        self._runnable = list(range(len(functions)))
        self._select_thread()
        with ThreadPoolExecutor(len(functions)) as threads:
            return list(threads.map(self._run_function, range(len(functions)), functions))

    def switch_thread(self, *_):
        self._select_thread()
        self._wait_until_selected()

    def _run_function(self, index, function):
        self._local.index = index
        self._wait_until_selected()
        try:
            return function()
        finally:
            self._runnable.remove(index)
            self._select_thread()

    def _select_thread(self):
        with self._condition:
            self._current = self._random.choice(self._runnable) if self._runnable else None
            self._condition.notify_all()

    def _wait_until_selected(self):
        with self._condition:
            assert self._condition.wait_for(lambda: self._current == self._local.index, 60)


def count_lost_files(site, seeds):
    """Interleave one upload with two deletions of the same bytes, at each store call and each write transaction."""
    store, lock_writes, lost_count = site.app_context.store, Db._lock_writes, 0
    for seed in seeds:
        student, scheduler, content = site.add_user(f"student-{seed}"), SeededScheduler(seed), b"checkpoint %d" % seed
        digest = hashlib.sha256(content).hexdigest()
        if seed % 2:
            store.put(digest, io.BytesIO(content))

        @contextmanager
        def switch_and_lock(db, scheduler=scheduler):
            scheduler.switch_thread()
            with lock_writes(db):
                yield

        def add_switch(method, scheduler=scheduler):
            return lambda *arguments: scheduler.switch_thread() or method(*arguments)

        with (
            mock.patch.multiple(store, **{name: add_switch(getattr(store, name)) for name in ("has", "put", "delete")}),
            mock.patch.object(Db, "_lock_writes", switch_and_lock),
            mock.patch.object(tombstones, "time", mock.Mock(sleep=scheduler.switch_thread, monotonic=lambda: 1)),
        ):
            deleters = [lambda content=content: delete_if_unused(site, content)] * 2
            response, *_ = scheduler.run_all([lambda user=student, content=content: user.upload(content), *deleters])
        assert response.status_code == 201, response.text
        lost_count += not store.has(digest, len(content))
    return lost_count


def test_no_interleaving_with_deletions_leaves_a_submission_without_its_file(site):
    assert count_lost_files(site, range(24)) == 0


def test_the_interleavings_lose_files_if_tombstones_are_ignored(site, monkeypatch):
    monkeypatch.setattr(tombstones, "_read_tombstones", lambda *_: {})
    assert count_lost_files(site, range(10)) > 0


def test_a_deletion_that_timed_out_rejects_the_same_bytes_until_its_lease_expires(site, monkeypatch):
    student = site.add_user("student-1")
    failing_store = mock.patch.object(site.app_context.store, "delete", side_effect=StoreUnavailableError)
    with failing_store, pytest.raises(StoreUnavailableError):
        delete_if_unused(site, make_wall_follower())
    monkeypatch.setattr(tombstones, "_RETRY_TIMEOUT_SECONDS", 0)
    assert student.upload(make_wall_follower()).status_code == 503
    assert student.upload(make_spinning_agent()).status_code == 201
    monkeypatch.setattr(tombstones, "DELETION_LEASE", timedelta())
    assert student.upload(make_wall_follower()).status_code == 201


def test_a_deletion_removes_the_expired_tombstones(site, monkeypatch):
    monkeypatch.setattr(tombstones, "_RETENTION", timedelta())
    for content in (b"first", b"second"):
        delete_if_unused(site, content)
    with site.app_context.open_session() as db:
        assert db.scalar(select(func.count()).select_from(Tombstone)) == 1


def test_a_backup_takes_a_new_snapshot_if_a_file_is_deleted_during_the_copy(site, tmp_path):
    student, store = site.add_user("student-1"), site.app_context.store
    student.upload(make_wall_follower())

    def write_and_open(digest, open_file=store.open):
        if digest == hashlib.sha256(make_wall_follower()).hexdigest():
            assert student.upload(make_spinning_agent()).status_code == 201
        else:
            assert student.request_api("POST", "/submissions/2/cancel").status_code == 200
        return open_file(digest)

    with mock.patch.object(store, "open", write_and_open):
        backup.create_backup(site.app_context, tmp_path / "backup")
    copy = backup._open_directory(tmp_path / "backup")
    with copy.open_session() as db:
        assert db.scalars(select(Submission.status).order_by(Submission.id)).all() == ["queued", "cancelled"]
    assert set(copy.store.iter_digests()) == site.list_stored_files()
    copy.close()


def test_a_missing_file_aborts_the_backup(site, tmp_path):
    site.app_context.store.delete(site.add_user("student-1").upload(make_wall_follower()).json["files"][0]["sha256"])
    with pytest.raises(ApiError, match="is missing"):
        backup.create_backup(site.app_context, tmp_path / "backup")
