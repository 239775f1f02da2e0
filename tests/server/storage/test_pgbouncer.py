import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from server_agents import make_wall_follower
from server_process import wait_until
from server_services import create_database, find_free_port, is_listening, needs_cluster
from server_site import Site, make_challenge_toml
from sqlalchemy import make_url, text

from gridarena.server.settings import Settings

pytestmark = [needs_cluster, pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs pgbouncer")]


@pytest.fixture
def pooled_url(tmp_path):
    """Of a new database, through PgBouncer in its strictest usual mode."""
    with create_database() as direct:
        url, port = make_url(direct), find_free_port()
        (config := tmp_path / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={url.host} port={url.port} user={url.username}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 4\n"
        )
        as_user = ["--user", "nobody"] if os.getuid() == 0 else []
        with subprocess.Popen(["pgbouncer", "--quiet", *as_user, config]) as process:
            try:
                wait_until(lambda: is_listening(port), 30)
                yield url.set(port=port).render_as_string(hide_password=False)
            finally:
                process.kill()


def test_a_site_works_through_pgbouncer(tmp_path, pooled_url):
    site = Site(Settings(data=tmp_path / "data", database_url=pooled_url))
    site.save_challenge(make_challenge_toml())
    students = [site.add_user(f"student-{index}") for index in range(4)]
    with ThreadPoolExecutor(4) as pool:  # Often enough that psycopg would prepare its statements.
        status_codes = pool.map(
            lambda student: [student.upload(make_wall_follower()).status_code for _ in range(8)], students
        )
        assert list(status_codes) == [[201] + [200] * 7] * 4
    site.run_worker()
    assert len(students[0].get_leaderboard()) == 4

    with site.app_context.open_session() as db:
        timeout = text("SHOW idle_in_transaction_session_timeout")
        with db.begin_write():
            assert db.scalar(timeout) == "1min"
        assert db.scalar(timeout) == "0", "It must not stay on a connection that other clients will get."
    site.app_context.engine.dispose()
