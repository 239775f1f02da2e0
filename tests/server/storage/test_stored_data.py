"""Migrations, backups, and moving to PostgreSQL."""

import hashlib
import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_process import Server
from server_services import create_bucket_url, create_database, needs_cluster
from server_site import Site, UserClient, make_challenge_toml
from sqlalchemy import text

from gridarena.server.errors import ApiError
from gridarena.server.ops import backup
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.models import Base

pytestmark = pytest.mark.empty_database

STORED = sorted(Path(__file__).parent.glob("stored/*.zip"))
STORED_TASKS = sorted(Path(__file__).parent.glob("stored/tasks/*.zip"))


def test_the_migrations_make_the_models_schema(site):
    with site.app_context.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_database_from_a_newer_release_is_rejected(site):
    with site.app_context.open_session() as db, db.begin_write():
        db.execute(text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(ApiError, match="newer GridArena"):
        site.app_context.upgrade_database()


def test_concurrent_starts_migrate_once(tmp_path, database_url):
    app_contexts = [AppContext(Settings(data=tmp_path, database_url=database_url)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(AppContext.upgrade_database, app_contexts))
    with app_contexts[0].open_session() as db:
        assert db.scalar(text("SELECT count(*) FROM site_values")) == 1
    for app_context in app_contexts:
        app_context.engine.dispose()


@pytest.mark.parametrize("archive", STORED, ids=lambda path: path.stem)
def test_a_data_directory_from_an_earlier_release_opens_whole(archive, tmp_path):
    """Each holds a scored and a queued submission. Add one for each release, and never change one."""
    shutil.unpack_archive(archive, tmp_path)
    site = Site(Settings(data=tmp_path))
    admin = site.add_user("new admin", "admin")
    assert [(entry["team"], entry["mean_return"]) for entry in admin.get_leaderboard()] == [("student-1", 0.93765625)]
    assert admin.get("/submissions/1/episodes/0")["frames"][-1]["position"] == [4, 4]
    assert admin.request_api("GET", "/submissions/1/files/model.onnx").data
    site.run_worker()
    assert [admin.browser.get(f"/submissions/{key}").text.count("On the private seeds") for key in (1, 2)] == [
        1,
        1,
    ]


@pytest.fixture
def admin(archive, tmp_path, database_url):
    """An admin's client on a site that was restored from `archive`."""
    shutil.unpack_archive(archive, tmp_path / "backup")
    site = Site(Settings(data=tmp_path / "data", database_url=database_url))
    backup.restore_backup(tmp_path / "backup", site.app_context)
    yield Site(site.app_context.settings).add_user("new admin", "admin")
    site.app_context.engine.dispose()


@pytest.mark.parametrize("archive", STORED_TASKS, ids=lambda path: path.stem)
def test_a_stored_backup_with_every_family_of_tasks_is_restored_whole(admin, tmp_path):
    for slug, expected in json.loads((tmp_path / "backup" / "expected.json").read_text()).items():
        for board, entries in expected["boards"].items():
            actual = admin.get(f"/challenges/{slug}/leaderboard?board={board}")["entries"]
            assert [{key: entry[key] for key in entries[0]} for entry in actual] == entries
        episodes = f"/submissions/{expected['submission']}/episodes"
        assert admin.get(episodes)["episodes"] == expected["episodes"]
        admin.request_api("GET", f"{episodes}/3?wait=0")
        admin.site.run_jobs()
        assert admin.get(f"{episodes}/3")["steps"] == expected["episodes"][3]["steps"]


@pytest.mark.parametrize("archive", STORED, ids=lambda path: path.stem)
def test_a_backup_from_an_earlier_release_is_restored(admin):
    assert [(entry["team"], entry["mean_return"]) for entry in admin.get_leaderboard()] == [("student-1", 0.93765625)]


def read_contents(client):
    submissions = client.get("/challenges/course/submissions?limit=1000")["submissions"]
    files = [
        client.request_api("GET", f"/submissions/{submission['id']}/files/model.onnx").data
        for submission in submissions
    ]
    return client.get_leaderboard(), client.get_leaderboard("board=final"), submissions, files


def test_a_backup_under_load_restores_the_same_contents(site, tmp_path):
    admin, busy, stop = site.add_user("admin", "admin"), site.add_user("busy"), threading.Event()
    admin.score(make_wall_follower())
    busy.score(make_left_wall_follower())

    def generate_load():
        for salt in count():
            busy.score(make_spinning_agent(salt))
            busy.request_api("POST", f"/submissions/{busy.upload(make_spinning_agent(-1 - salt)).json['id']}/cancel")
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(generate_load)
        try:
            for attempt in range(3):
                backup.create_backup(site.app_context, tmp_path / f"backup-{attempt}")
        finally:
            stop.set()
    loading.result()

    restored = AppContext(Settings(data=tmp_path / "restored"))
    backup.restore_backup(tmp_path / "backup-2", restored)
    copy = Site(restored.settings)
    copy.run_worker()
    assert read_contents(UserClient(copy, "admin", admin.token)) == read_contents(admin)
    submissions = UserClient(copy, "busy", busy.token).get("/challenges/course/submissions?limit=1000")["submissions"]
    assert len(submissions) > 1
    for submission in submissions:
        assert submission["status"] == "cancelled" or (
            submission["status"] == "scored" and submission["files"][0]["sha256"] in copy.list_stored_files()
        )
    with pytest.raises(ApiError, match="in use"):
        backup.restore_backup(tmp_path / "backup-0", restored)


def test_a_corrupt_file_aborts_the_backup_without_output(site, tmp_path):
    digest = site.add_user("student-1").score(make_wall_follower())["files"][0]["sha256"]
    (site.app_context.settings.data / "files" / digest).write_bytes(b"corrupt")
    with pytest.raises(ApiError, match="damaged"):
        backup.create_backup(site.app_context, tmp_path / "backups" / "monday")
    assert not list((tmp_path / "backups").iterdir())


@pytest.fixture
def bucket_site(tmp_path):
    site = Site(Settings(data=tmp_path, storage_url=create_bucket_url()))
    site.save_challenge(make_challenge_toml())
    return site


@needs_cluster
def test_an_empty_object_in_the_bucket_is_replaced(bucket_site):
    student, store = bucket_site.add_user("student-1"), bucket_site.app_context.store
    store.put(hashlib.sha256(make_wall_follower()).hexdigest(), io.BytesIO())
    assert student.score(make_wall_follower())["status"] == "scored"


@needs_cluster
def test_a_corrupt_object_in_the_bucket_is_a_server_fault(bucket_site):
    student, store = bucket_site.add_user("student-1"), bucket_site.app_context.store
    store.put(student.upload(make_spinning_agent()).json["files"][0]["sha256"], io.BytesIO(b"corrupt"))
    bucket_site.run_worker()
    assert student.get("/submissions/1")["fault"] == "server"


@needs_cluster
def test_move_database_copies_an_installation_to_cluster_services(tmp_path):
    old = Site(Settings(data=tmp_path / "old"))
    old.save_challenge(make_challenge_toml())
    admin = old.add_user("admin", "admin")
    admin.score(make_wall_follower())
    with create_database() as url:
        bucket = create_bucket_url()
        Server(tmp_path).run("admin", "move-database", url, "--storage-url", bucket, "--data", tmp_path / "old")
        moved = UserClient(
            Site(Settings(data=tmp_path / "new", database_url=url, storage_url=bucket)), "admin", admin.token
        )
        assert read_contents(moved) == read_contents(admin)
        assert moved.score(make_left_wall_follower())["id"] == 2
        moved.site.app_context.engine.dispose()
