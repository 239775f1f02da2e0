import csv
import json

import pytest
from server_agents import make_spinning_agent, make_wall_follower
from server_site import Site, UserClient, make_challenge_toml
from typer.testing import CliRunner

from gridarena.cli import app
from gridarena.plugins.errors import GridArenaError
from gridarena.server.settings import Settings


def run_admin(command, data="data"):
    return CliRunner().invoke(app, ["admin", *command.split(), "--data", data], catch_exceptions=False).stdout


def test_a_user_added_to_a_new_directory_can_submit_immediately(tmp_path):
    token = json.loads(run_admin("add-user student-1 --json", str(tmp_path / "new")))["token"]
    site = Site(Settings(data=tmp_path / "new"))
    site.save_challenge(make_challenge_toml())
    assert UserClient(site, "student-1", token).upload(make_wall_follower()).status_code == 201


def test_a_mistyped_data_directory_is_rejected_without_being_created(tmp_path):
    with pytest.raises(GridArenaError, match="not a server's data directory"):
        run_admin("prune", str(tmp_path / "typo"))
    assert not (tmp_path / "typo").exists()


def test_a_course_from_the_command_line_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "course.toml").write_text(
        make_challenge_toml("deadline = 2001-05-31\nthresholds = { pass = 0.5 }"), "utf-8-sig"
    )
    (tmp_path / "roster.csv").write_text("username\nstudent-1\nstudent-2\n")
    (tmp_path / "files").mkdir()
    for name, content in (
        ("student-1_a", make_wall_follower()),
        ("student-1_b", make_spinning_agent()),
        ("student-2", make_wall_follower("late")),
    ):
        (tmp_path / "files" / f"{name}.onnx").write_bytes(content)

    assert "2001-05-31 23:59 (UTC)" in run_admin("save-challenge course.toml")
    invited = list(csv.DictReader(run_admin("import-roster roster.csv --challenge course").splitlines()))
    run_admin("extend student-1 2001-06-02 --challenge course")
    assert run_admin("submit-folder files --challenge course --arrived 2001-06-01").count(": submission") == 3
    site = Site(Settings(data="data"))
    site.run_worker()
    assert "of 1 submissions" in run_admin("prune --keep 0")  # An extension would make student-2's late file count.
    run_admin("backup saved")
    run_admin("restore saved", "restored")

    grades = json.loads(run_admin("export gradebook --challenge course --json", "restored"))
    assert [(row["username"], row["grade"]) for row in grades] == [("student-1", "pass"), ("student-2", None)]
    links = [invited[0]["link"], run_admin("reset-password student-1").strip()]
    assert [site.anonymous.browser.get(link).status_code for link in links] == [404, 200]
