import gc
from collections import Counter

import pytest
from server_organiser import make_members_challenge_toml
from sqlalchemy import event

from gridarena.server.competition import challenges
from gridarena.server.courses.rosters import importing, parsing, spreadsheets
from gridarena.server.reports import previews


def test_an_import_inserts_in_bulk_with_the_garbage_collector_paused(site):
    lines = ["username,team", *(f"student-{number},Team {number // 3}" for number in range(30))]
    roster, statements = parsing.parse_roster(spreadsheets.open_sheet("\n".join(lines).encode())), Counter()

    def count_statement(connection, cursor, statement, *_):
        statements[statement.partition(" (")[0], gc.isenabled()] += 1

    with site.app_context.open_session() as db:
        source = make_members_challenge_toml('team_size = 3\ncourse = "term"', "part-1")
        course = challenges.save_challenge(site.app_context, db, source).course

        def import_roster(plan):
            return importing.import_roster(db, course, roster, importing.ImportOptions(), None, plan)

        event.listen(site.app_context.engine, "before_cursor_execute", count_statement)
        assert len(previews.preview_change(db, [course], import_roster, lambda _: True).plan.added) == 30
        assert [statements[f"INSERT INTO {table}", False] for table in ("students", "members")] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            previews.preview_change(db, [course], lambda _: 1 / 0, lambda _: True)
    assert gc.isenabled()
