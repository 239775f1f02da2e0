"""How long a roster of 5,000 holds the write lock, which is how long an upload that arrives meanwhile waits."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import Row
from server_organiser import make_members_challenge_toml

from gridarena.server.competition import challenges
from gridarena.server.courses import courses
from gridarena.server.courses.rosters import importing, parsing, spreadsheets
from gridarena.server.reports import previews
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext

USER_COUNT = 5000


def build_roster(domain: str, team_size: int) -> parsing.Roster:
    lines = (f"s{number},s{number}@{domain},{number},Team {number // team_size}" for number in range(1, USER_COUNT + 1))
    return parsing.parse_roster(spreadsheets.open_sheet("\n".join(["username,email,sid,team", *lines]).encode()))


def run_benchmark() -> Iterator[Row]:
    for where, count in (("a challenge", 1), ("a course of three challenges", 3)):
        with tempfile.TemporaryDirectory() as directory:
            app_context = AppContext(Settings(data=Path(directory)))
            app_context.upgrade_database()
            with app_context.open_session() as db:
                rules = "team_size = 4" + '\ncourse = "term"' * (count > 1)
                saved = [
                    challenges.save_challenge(app_context, db, make_members_challenge_toml(rules, f"part-{n}"))
                    for n in range(count)
                ]
                scope = courses.get_roster_scope(saved[0])
                for case, read in {
                    "new people": build_roster("example.com", 3),
                    "the same again": build_roster("example.com", 3),
                    "every email and team changed": build_roster("example.org", 4),
                }.items():
                    change = partial(importing.import_roster, db, scope, read, importing.ImportOptions(), None)
                    started = time.perf_counter()
                    previews.preview_change(db, [scope], change, lambda _: True)
                    yield Row(
                        f"Write lock held by {USER_COUNT:,} rows for {where}: {case}", time.perf_counter() - started
                    )
            app_context.engine.dispose()
