"""Drives an installation on a simulated clock, and checks each preview against the change that applying it makes."""

import io
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import make_members_challenge_toml as build_source
from sqlalchemy import select

from gridarena.server.accounts import auth
from gridarena.server.competition import challenges, submissions, toml_edits, uploads
from gridarena.server.courses import courses, teams
from gridarena.server.courses.rosters import importing, parsing, spreadsheets
from gridarena.server.reports import exports, previews
from gridarena.server.reports.pending_results import get_pending_teams
from gridarena.server.storage.models import Challenge, Run, base

FIRST_DATE = date(2030, 1, 10)
_CODE = """
step_count = 0  # {salt}

class Agent:
    def act(self, observation):
        global step_count
        step_count += 1
        assert step_count <= {max_steps}
        return 1 if observation["image"][3, 5, 0] == 2 else 2
"""


@dataclass(frozen=True)
class Agent:
    score: float
    build: object
    is_code: bool = False
    fails_in_private: bool = False


def _build_code(max_steps, salt):
    return _CODE.format(salt=salt, max_steps=max_steps).encode()


AGENTS = {
    "best": Agent(0.955, make_wall_follower),
    "second": Agent(0.892, make_left_wall_follower),
    "zero": Agent(0.0, make_spinning_agent),
    "code": Agent(0.955, partial(_build_code, 1000), is_code=True),
    # The 2 public episodes take 10 steps, and the 4 private ones take 20.
    "raising": Agent(0.955, partial(_build_code, 15), is_code=True, fails_in_private=True),
}


def get_date(day):
    return FIRST_DATE + timedelta(days=day)


class TermDriver:
    def __init__(self, site, exit_stack):
        self.site, self.db = site, exit_stack.enter_context(site.app_context.open_session())
        self.today, self.upload_count = 0, 0
        self.course_slugs = []
        self.gradebook_values = {}
        """The values last read from the gradebooks, by (scope slug, user name, column)."""
        start = datetime.now(UTC)
        offset = datetime.fromisoformat(f"{FIRST_DATE} 12:00Z") - start
        clock = SimpleNamespace(now=lambda zone: datetime.now(zone) + offset + timedelta(days=self.today))
        exit_stack.enter_context(mock.patch.object(base, "datetime", clock))

    def get_course(self, slug):
        return courses.get_course(self.db, slug)

    def get_challenge(self, slug):
        return challenges.get_challenge(self.db, slug)

    def get_user(self, name):
        return auth.get_user(self.db, name)

    def get_member(self, slug, name):
        self.db.expire_all()
        return teams.find_member(self.db, self.get_challenge(slug), self.get_user(name))

    def read_gradebook_values(self):
        self.db.rollback()
        self.gradebook_values = {}
        for slug in self.course_slugs:
            table = exports.build_export(self.db, self.get_course(slug), "gradebook")
            rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
            for row in rows:
                self.gradebook_values[slug, row["username"], "total"] = row["total"]
                for heading, value in row.items():
                    slug_prefix, _, column = heading.partition("_")
                    if column in ("marks", "score", "late_penalty"):
                        self.gradebook_values[slug_prefix, row["username"], column] = value
        return self.gradebook_values

    def is_being_scored(self, slug, name):
        pending_ids = {team.team_id for team in get_pending_teams(self.db, self.get_challenge(slug))}
        return self.get_member(slug, name).team_id in pending_ids

    def apply_change(self, scopes, change, **options):
        """Preview `change`, apply it, compare the two, and then run the queue."""
        before, versions = self.gradebook_values, set(self.db.execute(select(Challenge.slug, Challenge.version)))
        preview = previews.preview_change(self.db, scopes, change, lambda _: False, **options)
        applied = previews.preview_change(
            self.db, scopes, change, lambda repeated: repeated.digest == preview.digest, **options
        )
        assert applied.is_applied, f"The first preview differs from the second: {preview}, {applied}"
        after = self.read_gradebook_values()
        actual = {key: (before.get(key), after.get(key)) for key in before | after}
        previewed = {
            (effect.scope_slug, effect.subject, column): tuple(
                None if value == "not yet known" else value for value in values
            )
            for effect in preview.effects
            for name, values in effect.changes.items()
            if (column := name.removeprefix("final_")) in ("marks", "total", "score", "late_penalty")
        }
        # A challenge that leaves or joins a course keeps its results, although the gradebook's columns change.
        moved = {key[0] for key in before} ^ {key[0] for key in after}
        rescored = {slug for slug, _ in versions - set(self.db.execute(select(Challenge.slug, Challenge.version)))}
        queued = {(key[0], key[1]) for key in after if key[0] in rescored and self.is_being_scored(*key[:2])}
        for key in actual.keys() | previewed.keys():
            old, new = actual.get(key, (None, None))
            if key[:2] in queued:  # The gradebook's score is provisional, so the preview must state none.
                new = None
            is_zero_row = (key in before) != (key in after) and not (old or new) and key[2] in ("marks", "total")
            if key[0] not in moved and not is_zero_row:
                assert previewed.get(key, (old, old)) == (old, new), f"The preview is wrong for {key}"
        if self.db.scalar(select(Run.id).where(Run.state == "queued").limit(1)):
            self.site.run_worker()
            self.read_gradebook_values()
        return applied

    def create_challenge(self, slug, course_slug, rules):
        edits = {"course": course_slug, "timezone": "Europe/Paris", "private_seeds": 4} | rules
        self.site.save_challenge(
            toml_edits.apply_toml_edits(build_source(slug=slug), edits | {"deadline": get_date(rules["deadline"])})
        )

    def edit_challenge(self, slug, organiser, edits):
        draft = challenges.make_draft(self.db, toml_edits.apply_toml_edits(self.get_challenge(slug).source, edits))
        change = partial(challenges.store_draft, self.db, draft, self.get_user(organiser))
        return self.apply_change(challenges.find_affected_scopes(self.db, draft), change)

    def import_roster(self, course_slug, organiser, lines, **import_options):
        """`lines` has (email, student ID, team) by user name."""
        rows = [f"{name},Student {name},{','.join(cells)}" for name, cells in lines.items()]
        sheet = spreadsheets.open_sheet("\n".join(["username,name,email,student id,team", *rows]).encode())
        course, arguments = (
            self.get_course(course_slug),
            (importing.ImportOptions(**import_options), self.get_user(organiser)),
        )
        self.apply_change(
            [course], partial(importing.import_roster, self.db, course, parsing.parse_roster(sheet), *arguments)
        )

    def upload_agent(self, slug, name, agent):
        """Return the submission's id, after its runs have ended."""
        self.upload_count += 1
        file = ("agent.py" if agent.is_code else "model.onnx", io.BytesIO(agent.build(self.upload_count)))
        upload = uploads.read_upload([file], 10**6)
        submission, _ = submissions.submit_upload(
            self.site.app_context, self.db, self.get_challenge(slug), self.get_user(name), upload
        )
        self.site.run_worker()
        return submission.id
