"""Graded challenges that earlier releases stored, with the boards and the gradebooks that they gave.

In `term`, Red has a member's extension and Blue a team's. s5 is three days late, s6 was moved into Blue and left a
ranked team behind, s7 was charged two late days for one, s8 is disqualified, and s9 joined by the code. Its TOML has a
freeze after the deadline and a threshold of 80, which can no longer be saved.

`failures` has the challenges `closed` and `open`. In both, `staff` is an admin, the best upload of `fragile` failed in
private, and `pruned` lost its result to an edit. In `open`, the best upload of `waiting` failed in private, and the
private run of its other one is queued.
"""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from server_organiser import apply_preview, get_team_id
from server_site import Site
from sqlalchemy import MetaData, func, select, text

from gridarena.server.settings import Settings
from gridarena.server.storage.database import create_database_engine, get_sqlite_url

pytestmark = pytest.mark.empty_database


@pytest.fixture
def site(archive, tmp_path, database_url):
    shutil.unpack_archive(Path(__file__).parent / "stored" / archive, tmp_path / "data")
    if database_url:
        copy_stored_revision(
            create_database_engine(get_sqlite_url(tmp_path / "data")), create_database_engine(database_url)
        )
    site = Site(Settings(data=tmp_path / "data", database_url=database_url))
    yield site
    site.app_context.engine.dispose()


def copy_stored_revision(source, target):
    """So that the migrations run in PostgreSQL, on rows."""
    config, old, new = Config(), MetaData(), MetaData()
    config.set_main_option("script_location", str(files("gridarena.migrations")))
    with source.connect() as source_connection, target.begin() as target_connection:
        config.attributes["connection"] = target_connection
        command.upgrade(config, source_connection.scalar(text("SELECT version_num FROM alembic_version")))
        old.reflect(source_connection)
        new.reflect(target_connection)
        if "question" in new.tables["submissions"].c:  # A reflected column would store None as JSON's null.
            new.tables["submissions"].c.question.type.none_as_null = True
        for table in new.sorted_tables:
            rows = [dict(row) for row in source_connection.execute(old.tables[table.name].select()).mappings()]
            if rows and table.name != "alembic_version":
                target_connection.execute(table.insert(), rows)
                if "id" in table.c:
                    sequence = func.pg_get_serial_sequence(table.name, "id")
                    target_connection.execute(select(func.setval(sequence, func.max(table.c.id))))
    target.dispose()


@pytest.mark.parametrize("archive", ["term/0.1.0.zip"])
def test_the_upgrade_changes_no_published_result(site):
    text_content = (site.app_context.settings.data / "expected.json").read_text()
    expected = json.loads(text_content.replace("0.30000000000000004", "0.3"))
    organiser = site.add_user("new organiser", "admin")
    for board in ("public", "final"):
        keys = expected[board][0].keys()
        assert [{key: entry[key] for key in keys} for entry in organiser.get_leaderboard(f"board={board}")] == expected[
            board
        ]
    assert organiser.browser.get("/admin/challenges/course/gradebook.json").json == expected["gradebook"]


@pytest.mark.parametrize("archive", ["term/0.1.0.zip"])
def test_corrections_after_the_upgrade_give_correct_results(site, admin_cli):
    organiser = site.add_user("new organiser", "admin")
    assert "s6 has a rank and no members" in organiser.browser.get("/admin/challenges/course").text
    apply_preview(organiser, organiser.post_form(f"/admin/challenges/course/teams/{get_team_id(site, 's6')}/rank"))
    assert admin_cli.get_grades("final_rank")["s1"] == 1

    for name in ("s1", "s5"):
        admin_cli.run(f"move {name} Blue --challenge course --yes")
    for name in ("s2", "s3"):  # These assess both teams' penalties again.
        admin_cli.run(f"extend {name} '2020-10-31 20:01' --challenge course --yes")
    admin_cli.run("move s5 '' --challenge course --yes")
    penalties = admin_cli.get_grades("late_penalty")
    assert [penalties[name] for name in ("s2", "s3", "s5")] == [0, 0.1, 0.3]
    assert "who chose that name with a join code" in admin_cli.run_rejected(
        admin_cli.make_import_command("username\ns9\n")
    )


@pytest.mark.parametrize("archive", ["failures/0.2.0.zip"])
def test_a_closed_challenge_keeps_its_published_results(site):
    expected = json.loads((site.app_context.settings.data / "expected.json").read_text())
    admin = site.add_user("new admin", "admin")
    for _ in ("after the upgrade", "after the standings are refreshed"):
        for name in ("public", "final"):
            board, entries = admin.get(f"/challenges/closed/leaderboard?board={name}"), expected[name]["entries"]
            assert [{key: entry[key] for key in entries[0]} for entry in board["entries"]] == entries
            assert board["unranked"] == expected[name]["unranked"]
        assert admin.browser.get("/admin/challenges/closed/gradebook.json").json == expected["gradebook"]
        for reason in ("A mistake", None):
            site.disqualify_team("fragile", reason, "closed")


@pytest.mark.parametrize("archive", ["failures/0.2.0.zip"])
def test_an_open_challenge_falls_back_after_the_upgrade(site, admin_cli):
    admin = site.add_user("new admin", "admin")

    def read_results():
        return admin_cli.get_grades("submission", "final_score", "note", of="--challenge open")

    results = read_results()
    assert results["fragile"][:2] == (11, admin.get("/submissions/11")["private_result"]["score"])
    assert results["pruned"][2].endswith("Submission 4 cannot be scored again")
    assert results["waiting"][2].endswith("Still being scored")
    site.run_worker()
    assert read_results()["waiting"][:2] == (14, 0)


@pytest.mark.parametrize("archive", ["term/0.1.0.zip"])
def test_the_upgrade_queues_probes_of_the_existing_submissions(site):
    organiser = site.add_user("new organiser", "admin")
    assert "Not probed yet" in organiser.browser.get("/admin/challenges/course").text
    site.run_jobs(idle_jobs=True)
    assert "Not probed yet" not in organiser.browser.get("/admin/challenges/course").text
