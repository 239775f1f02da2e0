"""The `TermMachine` actions that change one challenge: moves, extensions, disqualifications and edits."""

from functools import partial

import grade_model
from term_driver import get_date
from term_machine import TermMachine

from gridarena.server.competition import pruning
from gridarena.server.courses import team_assignment, teams

EDITS = {"late_penalty": [0.1, 0.25], "late_days": [1, 3, 5], "weight": [0, 1, 3], "full_marks": [0.9, 1.0]}


class OrganiserActions(TermMachine):
    @staticmethod
    def choose_student(rng, challenge):
        """Mostly one whose team has uploads, since a correction changes no other mark."""
        students = sorted(challenge.teams)
        return rng.choices(students, [1 + 5 * len(challenge.teams[student].uploads) for student in students])[0]

    def move_member(self, challenge, student, target):
        """A `target` without members is a new team."""
        scope, user = self.driver.get_challenge(challenge.slug), self.driver.get_user(student)
        name = self.driver.get_member(challenge.slug, min(target.members)).team.name if target.members else ""
        self.driver.apply_change([scope], partial(team_assignment.assign_team, self.db, scope, user, name))
        moved_uploads = challenge.move_member(student, target)
        self.read_choices(challenge)
        return moved_uploads

    def move_student(self, rng, course, challenge):
        yield from self._move_and_return(rng, course, challenge, self.choose_student(rng, challenge))

    def move_student_with_choice(self, rng, course, challenge):
        options = [
            (course, challenge, student)
            for course in self.courses
            for challenge in course.challenges
            for student in course.students
            if challenge.teams[student].choice
        ]
        if options:
            yield from self._move_and_return(rng, *rng.choice(options))

    def _move_and_return(self, rng, course, challenge, student):
        source = challenge.teams[student]
        others = [challenge.teams[name] for name in course.students if name not in source.members]
        target = rng.choice(others + [grade_model.Team()] * (len(source.members) > 1))
        # The model has no record of who was disqualified where, so such a move is undone at once.
        self.must_undo |= source.is_disqualified or target.is_disqualified
        self.log_step("move", student, "in", challenge.slug, "to", sorted(target.members))
        if not target.members:
            target.is_disqualified = source.is_disqualified
        hidden = [upload for upload in self.move_member(challenge, student, target) if not upload.is_hidden]
        for upload in hidden:
            upload.is_hidden = source.is_disqualified
        yield True
        for upload in hidden:
            upload.is_hidden = False
        original_team = source if source.members else grade_model.Team(is_disqualified=source.is_disqualified)
        self.move_member(challenge, student, original_team)

    def set_extension(self, challenge, student, day, for_team):
        member = self.driver.get_member(challenge.slug, student)
        until = "" if day is None else str(get_date(day))
        change = partial(teams.set_extension, self.db, member.team if for_team else member, until)
        self.driver.apply_change([member.team.challenge], change)
        challenge.set_extension(student, day, for_team=for_team)

    def extend_deadline(self, rng, course, challenge):
        challenge = rng.choice([challenge, course.project])
        student, for_team = self.choose_student(rng, challenge), rng.random() < 0.5
        day = max(challenge.rules["deadline"] + 1, self.driver.today + rng.randint(-2, 1))
        team = challenge.teams[student]
        is_first = not challenge.get_extensions(team) and not any(
            upload.extensions
            for upload in challenge.uploads
            if upload in team.uploads or team.members & {*upload.extensions}
        )
        self.log_step("extend", "the team of" * for_team, student, "in", challenge.slug, "to day", day)
        self.set_extension(challenge, student, day, for_team)
        yield is_first
        self.set_extension(challenge, student, None, for_team)

    def set_disqualified(self, challenge, student, is_disqualified):
        team = self.driver.get_member(challenge.slug, student).team
        reason = f"Case {self.step_count}" if is_disqualified else None
        self.driver.apply_change([team.challenge], partial(teams.set_disqualification, self.db, team, reason))
        challenge.teams[student].is_disqualified = is_disqualified

    def toggle_disqualification(self, rng, course, challenge):
        student = self.choose_student(rng, challenge)
        was_disqualified = challenge.teams[student].is_disqualified
        self.log_step("reinstate" if was_disqualified else "disqualify", student, "in", challenge.slug)
        self.set_disqualified(challenge, student, not was_disqualified)
        yield True
        self.set_disqualified(challenge, student, was_disqualified)

    def set_rule(self, course, challenge, key, value):
        if value != challenge.rules[key]:
            self.log_step("set", key, "of", challenge.slug, "to", value)
            edits = {key: get_date(value) if key == "deadline" else value}
            self.driver.edit_challenge(challenge.slug, course.organiser, edits)
            challenge.rules = challenge.rules | {key: value}
            challenge.score_uploads()

    def edit_challenge(self, rng, course, challenge):
        deadlines = [self.driver.today + offset for offset in (-4, -2, -1, -1, 0, 2)]
        key = rng.choice(["deadline"] * 3 + [*EDITS])
        previous = challenge.rules[key]
        self.set_rule(
            course, challenge, key, rng.choice([value for value in EDITS.get(key, deadlines) if value != previous])
        )
        yield True
        self.set_rule(course, challenge, key, previous)

    def prune_and_rescore(self, rng, course, challenge):
        """Without `allow_code` a team's code fails, so an upload that was pruned may be the one that would count."""
        keep, previous = rng.choice([0, 0, 1, 3]), challenge.rules["allow_code"]
        self.log_step("prune, keeping", keep)
        pruned_ids = {
            submission.id
            for submission in pruning.prune_files(
                self.app_context, self.db, keep=keep, dry_run=False, include_open=True
            )
        }
        for affected in self.courses + self.archived_courses:
            for upload in [*affected.lab.uploads, *affected.project.uploads]:
                upload.is_pruned |= upload.id in pruned_ids
        self.driver.read_gradebook_values()
        self.check_marks()
        self.set_rule(course, challenge, "allow_code", not previous)
        yield True
        self.set_rule(course, challenge, "allow_code", previous)

    def take_challenge_out_of_course(self, rng, course, challenge):
        self.must_undo, self.standalone = True, course.lab
        self.log_step("take", course.lab.slug, "out of its course")
        self.driver.edit_challenge(course.lab.slug, course.organiser, {"course": None})
        yield True
        self.standalone = None
        self.driver.edit_challenge(course.lab.slug, course.organiser, {"course": course.slug})
