"""Revision 0013 resolves the users whom each existing log entry references."""

from functools import partial

import pytest
from server_migrations import insert_record, upgrade_schema
from sqlalchemy import select

from gridarena.server.storage import database

EXPECTED_SUBJECTS = {
    "Added participant will": {"will"},
    "Changed the details of ann, bob": {"ann", "bob"},
    "Disqualified Free Will: The panel will meet on Monday": {"ann", "bob"},
    "Hid submission 1: we will review it": {"ann"},
    "Moved bob: from bob to Free Will": {"ann", "bob"},
    "Set the deadline of will to 2030-05-31 23:59 (UTC)": {"will"},
    "Set the deadline of the team Free Will to 2030-05-31 23:59 (UTC)": {"ann", "bob"},
    "Changed title: from Lab to will": set(),
    "Removed successor": set(),
}


@pytest.mark.empty_database
def test_entries_reference_the_users_in_their_name_positions(tmp_path, database_url):
    engine = database.create_database_engine(database_url or database.get_sqlite_url(tmp_path))
    with engine.begin() as connection:
        tables = upgrade_schema(connection, "0012")
        insert_row = partial(insert_record, connection, tables)

        def insert_user(name):
            return insert_row("users", name=name, key=name, role="participant", full_name="", student_id="")

        user_ids = {name: insert_user(name) for name in ("ann", "bob", "will")}
        row = {"challenge_id": insert_row("challenges", slug="lab", source="", secret="", version=1, revision=0)}
        for name, members in (("will", ["will"]), ("Free Will", ["bob", "ann"])):
            team_id = insert_row("teams", name=name, key=name, invite_code=name, is_baseline=False, **row)
            for member in members:
                insert_row("members", user_id=user_ids[member], team_id=team_id, **row)
        values = {"options": {}, "fingerprint": "", "size": 0, "status": "scored", "charge": "scored"}
        values |= {"pruned": False, "chosen": False}
        insert_row("submissions", user_id=user_ids["ann"], team_id=team_id, **values, **row)
        for text in EXPECTED_SUBJECTS:
            insert_row("actions", actor="bob", challenge="lab", text=text)
        insert_user("successor")

        entries = connection.execute(select(upgrade_schema(connection, "0013")["actions"])).all()
    engine.dispose()
    names = {user_id: name for name, user_id in user_ids.items()}
    assert {entry.text: {names[key] for key in entry.subject_ids or ()} for entry in entries} == EXPECTED_SUBJECTS
    assert {entry.actor_id for entry in entries} == {user_ids["bob"]}
