"""A state machine that runs two courses over two terms, and compares every gradebook with `grade_model`."""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import grade_model
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from server_site import Site
from sqlalchemy import select
from term_driver import AGENTS, TermDriver

from gridarena.server.accounts import auth
from gridarena.server.competition import final_choice, lifecycle
from gridarena.server.courses import courses
from gridarena.server.errors import Forbidden
from gridarena.server.settings import Settings
from gridarena.server.storage.models import Submission

SHIFT_DAYS = 182
RULES = {"deadline": 2, "late_days": 3, "late_penalty": 0.1, "weight": 1, "full_marks": 1.0, "allow_code": True}


@dataclass(eq=False)
class Course:
    slug: str
    organiser: str
    lab: grade_model.Challenge
    project: grade_model.Challenge
    lines: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    """The last roster: (email, student ID, team) by user name."""

    @property
    def challenges(self):
        return [self.lab, self.project]

    @property
    def students(self):
        return sorted(self.lab.teams)


class TermMachine(RuleBasedStateMachine):
    """An action is a public generator method of a subclass. It acts, yields, and undoes the action if it is resumed.

    It yields whether the manual promises that the undo restores every mark. It returns without yielding if it does
    not apply to the current state.
    """

    def __init__(self, actions, applied_actions):
        super().__init__()
        self.actions = actions
        self.exit_stack = ExitStack()
        site = Site(Settings(data=Path(self.exit_stack.enter_context(TemporaryDirectory())), database_url=None))
        self.exit_stack.callback(site.app_context.engine.dispose)
        self.driver = TermDriver(site, self.exit_stack)
        self.db, self.app_context = self.driver.db, site.app_context
        self.step_count, self.student_count, self.must_undo, self.history = 0, 0, False, []
        self.courses, self.archived_courses, self.standalone = [], [], None
        self.applied_actions, self.ever_chosen, self.member_sets = applied_actions, set(), defaultdict(set)
        for slug in ("rl", "ml"):
            organiser = auth.add_user(self.db, f"{slug}-lecturer", role="organiser")
            courses.add_course(self.db, slug, slug, organiser)
            lab = grade_model.Challenge(f"{slug}-lab", RULES | {"team_size": 1})
            project = grade_model.Challenge(f"{slug}-project", RULES | {"team_size": 3, "weight": 3, "deadline": -1})
            for challenge in (lab, project):
                self.driver.create_challenge(challenge.slug, slug, challenge.rules)
            self.begin_course(Course(slug, organiser.name, lab, project), {}, has_uploads=slug == "rl")

    def teardown(self):
        print(*self.history, sep="\n")
        self.exit_stack.close()

    def log_step(self, *words):
        self.history.append(" ".join(map(str, (f"day {self.driver.today}:", *words))))

    def run_action(self, generator, seed, undo):
        self.step_count += 1
        if self.step_count == len(self.actions) + 1:
            self.start_second_term()
        rng, marks_before = Random(f"{seed} {self.step_count}"), self.get_actual_marks()
        course, self.must_undo = rng.choices(self.courses, weights=[4, 1])[0], undo
        steps = generator(self, rng, course, rng.choice(course.challenges))
        if (is_undo_exact := next(steps, None)) is None:
            return
        self.check_marks()
        self.applied_actions.add(generator)
        if self.must_undo:
            self.log_step("undo")
            next(steps, None)
            self.check_marks()
            assert not is_undo_exact or self.get_actual_marks() == marks_before, "The undo left a mark changed"

    @rule(seed=st.integers(0, 2**32), undo=st.booleans())
    def act_in_rotation(self, seed, undo):
        """Hypothesis's first example repeats the alphabetically first rule, and so runs each action in each term."""
        term_index, action_index = divmod(self.step_count, len(self.actions))
        self.run_action(self.actions[action_index], seed, undo == bool(term_index))

    def get_actual_marks(self):
        return {key: value for key, value in self.driver.gradebook_values.items() if key[2] in ("marks", "total")}

    def check_marks(self):
        expected, today = {}, self.driver.today
        for course in self.courses + self.archived_courses:
            challenges = [challenge for challenge in course.challenges if challenge is not self.standalone]
            for student in course.students:
                expected[course.slug, student, "total"] = grade_model.compute_total(challenges, student, today)
                for challenge in challenges:
                    self.member_sets[challenge].add(frozenset(challenge.teams[student].members))
                    expected[challenge.slug, student, "marks"] = challenge.get_marks(student, today)
        # The tolerance is one unit of rounding, for a value that lies halfway between two.
        assert self.get_actual_marks() == pytest.approx(expected, abs=0.0101)

    def read_choices(self, challenge):
        """After a move. `run_action` checks that undoing the move brings the earlier choices back."""
        chosen_ids = set(self.db.scalars(select(Submission.id).where(Submission.chosen)))
        for team in set(challenge.teams.values()):
            choices = [upload for upload in team.uploads if upload.id in chosen_ids]
            assert len(choices) <= 1
            assert set(choices) <= self.ever_chosen, "A submission is chosen that nobody chose"
            is_new_team = frozenset(team.members) not in self.member_sets[challenge]
            assert not is_new_team or team.choice not in team.uploads or choices == [team.choice], "A choice was lost"
            team.choice = choices[0] if choices else None

    def create_roster_line(self, student_id, team_name):
        self.student_count += 1
        return {f"p{self.student_count}": (f"p{self.student_count}@example.org", str(student_id), team_name)}

    def import_lines(self, course, lines, **options):
        course.lines = lines
        self.driver.import_roster(course.slug, course.organiser, lines, **options)

    def enrol_team(self, course, students, team=None):
        team = team or grade_model.Team()
        for student in students:
            course.lab.add_member(student)
            course.project.add_member(student, team)

    def begin_course(self, course, returning_students, *, has_uploads):
        """Every course has the same team names, and the two lecturers number their students alike."""
        lines = dict(returning_students)
        for index, team_name in enumerate(["Red", "Red", "Blue", "Blue", "Green"][len(returning_students) :]):
            lines |= self.create_roster_line(1000 + self.driver.today * 10 + index, team_name)
        for team_name in ("Red", "Blue", "Green"):
            self.enrol_team(course, [student for student, line in lines.items() if line[2] == team_name])
        self.courses.append(course)
        self.driver.course_slugs.append(course.slug)
        self.import_lines(course, lines)
        first, second, third, _, last = lines
        uploads = [(course.project, first, "second")]
        if has_uploads:
            uploads += [(course.project, second, "raising"), (course.project, last, "code")]
            uploads += [(course.project, last, "second"), (course.lab, first, "second"), (course.lab, first, "best")]
            uploads += [(course.lab, third, "second"), (course.lab, third, "code")]
        for upload in uploads:
            self.upload_agent(*upload)
        if has_uploads:
            self.set_choice(course.lab.teams[first], course.lab.uploads[0])
            self.set_choice(course.project.teams[last], course.project.uploads[-1])
        self.driver.read_gradebook_values()
        self.check_marks()

    def start_second_term(self):
        """Each course is copied and archived, and one of its students repeats it."""
        old_courses, self.courses, self.driver.today = self.courses, [], SHIFT_DAYS
        self.archived_courses = old_courses
        self.driver.read_gradebook_values()
        for old in old_courses:
            slug = f"{old.slug}-2"
            self.log_step("copy", old.slug)
            draft = lifecycle.make_course_draft(self.db, self.driver.get_course(old.slug), slug, "", SHIFT_DAYS)
            organiser = self.driver.get_user(old.organiser)
            self.driver.apply_change([], partial(lifecycle.store_course_draft, self.db, draft, organiser))
            lab, project = (
                grade_model.Challenge(
                    challenge.slug.replace(old.slug, slug),
                    challenge.rules | {"deadline": challenge.rules["deadline"] + SHIFT_DAYS},
                )
                for challenge in old.challenges
            )
            returning_students = {
                student: (email, student_id, "Red") for student, (email, student_id, _) in [*old.lines.items()][:1]
            }
            self.begin_course(
                Course(slug, old.organiser, lab, project), returning_students, has_uploads=old is old_courses[0]
            )
            courses.set_archived(self.db, self.driver.get_course(old.slug), archived=True)

    def upload_agent(self, challenge, student, agent_name):
        agent, team, today = AGENTS[agent_name], challenge.teams[student], self.driver.today
        self.log_step(student, "uploads", agent_name, "to", challenge.slug)
        if team.is_disqualified or today > challenge.get_last_day(team):
            with pytest.raises(Forbidden):
                self.driver.upload_agent(challenge.slug, student, agent)
            return None
        upload_id = self.driver.upload_agent(challenge.slug, student, agent)
        return challenge.add_upload(student, upload_id, agent.score, agent.is_code, agent.fails_in_private, today)

    def set_choice(self, team, upload):
        if upload:
            final_choice.choose_submission(self.db, self.db.get(Submission, upload.id), by_organiser=True)
            self.ever_chosen.add(upload)
        else:
            final_choice.withdraw_choice(self.db, self.db.get(Submission, team.choice.id), by_organiser=True)
        team.choice = upload
        self.driver.read_gradebook_values()
