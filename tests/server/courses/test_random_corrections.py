"""Random imports, moves, removals and extensions, checked against their previews and a model of the roster."""

import io
import os
import random
from collections import Counter
from datetime import timedelta
from functools import partial

import pytest
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import make_members_challenge_toml
from sqlalchemy import select

from gridarena.server.competition import challenges, submissions, uploads
from gridarena.server.courses import courses, enrolment, team_assignment, teams
from gridarena.server.courses.rosters import importing, parsing, spreadsheets
from gridarena.server.reports import exports, previews
from gridarena.server.storage.models import Standing, Submission, Team, User, utc_now

STUDENT_IDS, TEAMS, STEPS = range(1, 9), ["Red", "Blue", "Green", "Gold", "s1", ""], 40
COLUMNS = ("public_score", "final_rank", "final_score", "late_penalty", "grade")


class Term:
    """Students are identified by their student IDs, as integers."""

    def __init__(self, site, db, seed):
        self.site, self.db, self.rng = site, db, random.Random(seed)
        self.course = courses.get_course(db, "term")
        self.challenges = [challenges.get_challenge(db, slug) for slug in ("course", "second")]
        self.enrolled, self.removed, self.accounts, self.upload_count, self.previewed_columns = (
            set(),
            set(),
            {},
            0,
            Counter(),
        )
        self.last_values = None

    def read_gradebooks(self):
        """Return the exported values by (scope slug, student ID, column)."""
        self.db.rollback()
        all_values = {}
        for scope in (*self.challenges, self.course):
            table = exports.build_export(self.db, scope, "gradebook")
            rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
            assert sorted(int(row["student_id"]) for row in rows) == sorted(self.enrolled), (
                "A student is missing or duplicated"
            )
            for row in rows:
                values = {name: row[name] for name in (["total"] if scope is self.course else COLUMNS)}
                all_values |= {(scope.slug, int(row["student_id"]), name): value for name, value in values.items()}
        return all_values

    def read_penalties(self):
        return dict(self.db.execute(select(Submission.id, Submission.penalty)).all())

    def apply_change(self, scope, change, *, enrolled, may_change_penalties=False):
        before, old_penalties = self.last_values or self.read_gradebooks(), self.read_penalties()
        preview = previews.preview_change(self.db, [scope], change, lambda _: False)
        assert (self.read_gradebooks(), self.read_penalties()) == (before, old_penalties), (
            "the preview changed something"
        )
        assert previews.preview_change(
            self.db, [scope], change, lambda repeated: repeated.digest == preview.digest
        ).is_applied
        self.enrolled = enrolled
        self.last_values = after = self.read_gradebooks()
        users = self.db.scalars(select(User)).all()

        student_ids = {user.name: int(user.student_id) for user in users}
        assert all(self.accounts.setdefault(student_ids[user.name], user.id) == user.id for user in users), (
            "A student has two accounts"
        )
        previewed = {
            (effect.scope_slug, student_ids[effect.subject], name): values
            for effect in preview.effects
            for name, values in effect.changes.items()
            if name in (*COLUMNS, "total")
        }
        changed = {
            key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
        }
        # A row that appears or disappears with a total of 0 is not a change of grade.
        unlisted = {key for key in before.keys() ^ after.keys() if key[2] == "total" and (before | after)[key] == 0}
        assert previewed == {key: values for key, values in changed.items() if key not in unlisted}
        self.previewed_columns.update(name for _, _, name in previewed)
        assert all(team.members for team in self.db.scalars(select(Team).join(Standing))), "an empty team ranks"
        assert len(self.read_penalties()) == self.upload_count
        assert may_change_penalties or self.read_penalties() == old_penalties

    def choose_user(self):
        return self.db.get(User, self.accounts[self.rng.choice(sorted(self.enrolled))])

    def import_roster(self, listed=None):
        listed = listed or self.rng.sample(STUDENT_IDS, self.rng.randint(1, len(STUDENT_IDS)))
        scope, override = self.rng.choice([self.course, *self.challenges]), self.rng.random() < 0.6
        remove_missing, choose = self.rng.random() < 0.15, self.rng.choice
        team_names = {student_id: choose(TEAMS) for student_id in listed}
        # A user name may be mistyped or be someone else's, and an email may be mistyped.
        lines = [
            f"{sid},s{sid + choose([0, 0, 0, 1])},s{sid}@{choose(['example', 'exmaple'])}.org,{team_names[sid]}"
            for sid in listed
        ]
        roster = parsing.parse_roster(spreadsheets.open_sheet("\n".join(["sid,username,email,team", *lines]).encode()))
        options = importing.ImportOptions(override=override, remove_missing=remove_missing)
        admitted = set(listed) - (set() if override else self.removed)
        enrolled = admitted if remove_missing else self.enrolled | admitted
        self.removed = (self.removed | self.enrolled) - enrolled
        self.apply_change(
            scope, partial(importing.import_roster, self.db, scope, roster, options, None), enrolled=enrolled
        )
        for student_id in listed if override and scope is not self.course and any(team_names.values()) else ():
            team = teams.find_user_team(self.db, scope, self.db.get(User, self.accounts[student_id]))
            assert team.name == team_names[student_id] if team_names[student_id] else len(team.members) == 1

    def move_user(self):
        scope, user, name = self.rng.choice(self.challenges), self.choose_user(), self.rng.choice(TEAMS)
        self.apply_change(
            scope, partial(team_assignment.assign_team, self.db, scope, user, name), enrolled=self.enrolled
        )
        team = teams.find_user_team(self.db, scope, user)
        assert team.name == name if name else len(team.members) == 1

    def remove_user(self):
        self.removed.add(student_id := int((user := self.choose_user()).student_id))
        change = partial(enrolment.remove_users, self.db, self.course, [user])
        self.apply_change(self.course, change, enrolled=self.enrolled - {student_id})

    def extend_deadline(self):
        scope = self.rng.choice(self.challenges)
        member, days = teams.find_member(self.db, scope, self.choose_user()), self.rng.choice([0, 1, 2, 3])
        until = (scope.spec.deadline + timedelta(days=days)).isoformat() if days else ""
        change = partial(teams.set_extension, self.db, self.rng.choice([member, member.team]), until)
        self.apply_change(scope, change, enrolled=self.enrolled, may_change_penalties=True)

    def upload_agent(self):
        self.upload_count += 1
        self.last_values = None
        content = self.rng.choice(
            [make_wall_follower, make_wall_follower, make_left_wall_follower, make_spinning_agent]
        )(self.upload_count)
        upload = uploads.read_upload([("model.onnx", io.BytesIO(content))], 10**6)
        submissions.submit_upload(
            self.site.app_context, self.db, self.rng.choice(self.challenges), self.choose_user(), upload
        )
        self.site.run_worker()


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRIDARENA_TEST_TERMS", 2))))
def test_random_corrections_match_their_previews(site, seed):
    deadline = (utc_now() - timedelta(hours=36)).isoformat()
    rules = f'course = "term"\nteam_size = 3\ndeadline = {deadline}\nlate_days = 5\nlate_penalty = 0.1\n'
    for slug in ("course", "second"):
        site.save_challenge(
            make_members_challenge_toml(f"{rules}thresholds = {{ pass = 0.5, good = 0.8, top = 0.9 }}", slug)
        )
    with site.app_context.open_session() as db:
        term = Term(site, db, seed)
        term.import_roster(STUDENT_IDS)
        for _ in range(6):
            term.upload_agent()
        steps = [term.import_roster, term.move_user, term.remove_user, term.extend_deadline, term.upload_agent]
        for _ in range(STEPS):
            step = term.rng.choices(steps, [3, 4, 1, 3, 1])[0] if term.enrolled else term.import_roster
            step()
    assert term.previewed_columns.keys() == {*COLUMNS, "total"}, "A column never changed, so the seed tests too little"
