"""Revision 0009 infers which members of a public challenge are guests."""

from functools import partial

import pytest
from server_migrations import insert_record, upgrade_schema
from sqlalchemy import select

from gridarena.server.storage import database

# By slug: the course's id, the visibility, the members and the removed members.
CHALLENGES = {
    "built-in": (None, "public", ["student", "unenrolled"], []),
    "in-course": (1, "public", ["student", "stranger", "unenrolled"], ["removed"]),
    "of-other-course": (2, "members", ["stranger"], ["removed stranger"]),
    "with-roster": (None, "public", ["listed", "stranger", "removed stranger"], []),
}
EXPECTED_GUESTS = {
    ("built-in", "student"),
    ("built-in", "unenrolled"),
    ("in-course", "stranger"),
    ("in-course", "unenrolled"),
    ("with-roster", "stranger"),
    ("with-roster", "removed stranger"),
}


@pytest.mark.empty_database
def test_members_who_were_on_no_roster_of_a_public_challenge_become_guests(tmp_path, database_url):
    engine = database.create_database_engine(database_url or database.get_sqlite_url(tmp_path))
    with engine.begin() as connection:
        tables = upgrade_schema(connection, "0008")
        insert_row = partial(insert_record, connection, tables)

        names = {name for _, _, members, removed in CHALLENGES.values() for name in members + removed}
        details = {"role": "participant", "full_name": "", "student_id": ""}
        user_ids = {name: insert_row("users", name=name, key=name, **details) for name in sorted(names)}
        for slug, name in (("own", "student"), ("other", "stranger")):
            insert_row("students", course_id=insert_row("courses", slug=slug, title=slug), user_id=user_ids[name])
        insert_row("actions", actor="admin", course="own", text="Imported a roster of 2")
        insert_row("actions", actor="admin", challenge="with-roster", text="Imported a roster of 1")
        for slug, (course_id, visibility, members, removed) in CHALLENGES.items():
            values = {"source": f'visibility = "{visibility}"', "secret": "", "version": 1, "revision": 0}
            row = {"challenge_id": insert_row("challenges", slug=slug, course_id=course_id, **values)}
            row["team_id"] = insert_row("teams", name="a", key="a", invite_code=slug, is_baseline=False, **row)
            for name in members + removed:
                insert_row("members" if name in members else "removals", user_id=user_ids[name], **row)

        tables, guests = upgrade_schema(connection, "0009"), set()
        for table in (tables["members"], tables["removals"]):
            query = select(tables["challenges"].c.slug, tables["users"].c.name).select_from(table)
            query = query.join(tables["challenges"]).join(tables["users"]).where(table.c.is_guest)
            guests |= set(map(tuple, connection.execute(query)))
    engine.dispose()
    assert guests == EXPECTED_GUESTS
