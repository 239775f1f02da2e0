import shutil
import sqlite3
from contextlib import closing

import pytest
from server_process import Server
from server_site import Site

from gridarena.server.errors import Conflict
from gridarena.server.ops import serving
from gridarena.server.settings import Settings


def read_user_names(server):
    """Read a copy of the database file alone, without its write-ahead log."""
    with closing(sqlite3.connect(shutil.copy(server.data / "gridarena.db", server.data.parent))) as copy:
        return {name for (name,) in copy.execute("SELECT name FROM users")}


def test_a_server_owns_its_data_directory_until_a_clean_stop_checkpoints_the_database(tmp_path):
    site = Site(Settings(data=tmp_path / "data"))  # Its open connection represents any other program's.
    site.add_light_built_in_challenges()
    with Server(tmp_path, workers=0, web_workers=1) as server:
        with pytest.raises(Conflict, match="Another server is running on"):
            serving.serve(Settings(data=server.data, bind="127.0.0.1:0", workers=0))
        site.add_user("student-1")
        assert read_user_names(server) != {"admin", "student-1"}
        assert f"{server.address}/password/" in server.invoke("admin", "add-user", "student-2")
        site.add_user("student-3")
    assert read_user_names(server) == {"admin", "student-1", "student-2", "student-3"}


def test_an_admin_command_checkpoints_the_database(tmp_path):
    server = Server(tmp_path)
    server.add_user("student-1")
    assert read_user_names(server) == {"student-1"}
