"""The `TermMachine` actions that change who is enrolled: imports, removals and erasures."""

from functools import partial

import grade_model
from sqlalchemy import select
from term_machine import TermMachine

from gridarena.server.competition import erasure
from gridarena.server.courses import enrolment
from gridarena.server.storage.models import Submission


class RosterActions(TermMachine):
    def find_roster_teams(self, course):
        """Return the students of each team that is still exactly as the roster gives it, by team name."""
        listed = {}
        for student, (_, _, team_name) in course.lines.items():
            listed.setdefault(team_name, set()).add(student)
        return {
            team_name: sorted(students)
            for team_name, students in listed.items()
            if course.project.teams[min(students)].members == students
            and self.driver.get_member(course.project.slug, min(students)).team.name == team_name
        }

    def correct_details(self, rng, course, challenge):
        """Two student IDs are swapped, or an email is corrected. The old file undoes no move that was made manually."""
        old_lines = course.lines
        first, second = rng.sample(sorted(old_lines), 2)
        (email, student_id, team_name), (other_email, other_student_id, other_team_name) = (
            old_lines[first],
            old_lines[second],
        )
        swap = {first: (email, other_student_id, team_name), second: (other_email, student_id, other_team_name)}
        changes = rng.choice([swap, swap, {first: (f"x{email}", student_id, team_name)}])
        self.log_step("import", changes, "into", course.slug)
        self.import_lines(course, old_lines | changes)
        user = self.driver.get_user(first)
        assert (user.email, user.student_id) == changes[first][:2]
        yield True
        self.import_lines(course, old_lines)

    def rename_roster_team(self, rng, course, challenge):
        if roster_teams := self.find_roster_teams(course):
            old_lines, students = course.lines, roster_teams[rng.choice(sorted(roster_teams))]
            self.log_step("rename the team of", students, "by roster")
            changes = {student: (*old_lines[student][:2], f"Team {self.step_count}") for student in students}
            self.import_lines(course, old_lines | changes)
            yield True
            self.import_lines(course, old_lines)

    def move_by_roster(self, rng, course, challenge):
        project, old_lines = course.project, course.lines
        roster_teams = {
            team_name: students
            for team_name, students in self.find_roster_teams(course).items()
            if not project.teams[students[0]].is_disqualified
        }
        if len(roster_teams) > 1:
            source_name, target_name = rng.sample(sorted(roster_teams), 2)
            student, is_closed = rng.choice(roster_teams[source_name]), project.is_closed(self.driver.today)
            source, target = project.teams[student], project.teams[roster_teams[target_name][0]]
            self.log_step("move", student, "to", target_name, "by roster")
            self.import_lines(course, old_lines | {student: (*old_lines[student][:2], target_name)})
            if not is_closed:
                project.move_member(student, target)
                self.read_choices(project)
            yield True
            self.import_lines(course, old_lines)
            if not is_closed:
                project.move_member(student, source if source.members else grade_model.Team())
                self.read_choices(project)

    def import_newcomers(self, rng, course, challenge):
        """A newcomer joins a team, or two of them replace a team in the file and so form a new one under its name."""
        if roster_teams := self.find_roster_teams(course):
            old_lines, team_name = course.lines, rng.choice(sorted(roster_teams))
            students, is_new_team = roster_teams[team_name], rng.random() < 0.6
            new_lines = self.create_roster_line(9000 + self.student_count, team_name)
            new_lines |= self.create_roster_line(9000 + self.student_count, team_name) if is_new_team else {}
            retained = {
                student: line for student, line in old_lines.items() if not (is_new_team and student in students)
            }
            self.log_step("import", new_lines, "as a new team" * is_new_team)
            self.import_lines(course, retained | new_lines)
            self.enrol_team(course, new_lines, None if is_new_team else course.project.teams[students[0]])
            yield True
            self.remove_students(course, new_lines)
            self.import_lines(course, old_lines)

    def remove_students(self, course, students):
        """Return (challenge, student, former team) for each removed membership."""
        scope, users = self.driver.get_course(course.slug), [self.driver.get_user(student) for student in students]
        self.driver.apply_change([scope], partial(enrolment.remove_users, self.db, scope, users))
        return [
            (challenge, student, challenge.remove_member(student))
            for challenge in course.challenges
            for student in students
        ]

    def remove_student(self, rng, course, challenge):
        student = rng.choice(course.students)
        self.must_undo |= len(course.lines) < 5
        self.log_step("remove", student, "from", course.slug)
        memberships, old_lines = self.remove_students(course, [student]), course.lines
        course.lines = {name: line for name, line in old_lines.items() if name != student}
        yield True
        scope, user = self.driver.get_course(course.slug), self.driver.get_user(student)
        self.driver.apply_change([scope], partial(enrolment.enrol_users, self.db, scope, [user]))
        for challenge, _, team in memberships:
            challenge.add_member(student, team)
        course.lines = old_lines

    def erase_student(self, rng, course, challenge):
        if len(course.lines) < 5:
            return
        student, before, self.must_undo = rng.choice(course.students), self.get_actual_marks(), False
        self.log_step("erase", student)
        user = self.driver.get_user(student)
        change = partial(erasure.erase_user, self.app_context, self.db, user)
        self.driver.apply_change(erasure.find_scopes(self.db, user), change, allow_archived=True)
        remaining_ids = set(self.db.scalars(select(Submission.id)))
        for affected in self.courses + self.archived_courses:
            affected.lines.pop(student, None)
            for challenge in affected.challenges:
                if team := challenge.teams.get(student):
                    challenge.erase_member(student)
                    team.uploads = [item for item in team.uploads if item.owner != student or item.id in remaining_ids]
        for key, marks in self.get_actual_marks().items():
            assert key[2] == "total" or (marks or 0) == (before[key] or 0), f"The erasure changed {key}"
        yield False
