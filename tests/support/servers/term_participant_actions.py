"""The `TermMachine` actions of participants, and of the clock."""

from term_driver import AGENTS
from term_machine import TermMachine

from gridarena.server.competition import submissions
from gridarena.server.storage.models import Submission


class ParticipantActions(TermMachine):
    def upload_and_hide(self, rng, course, challenge):
        if upload := self.upload_agent(challenge, rng.choice(course.students), rng.choice([*AGENTS])):
            self.driver.read_gradebook_values()
            yield True
            submissions.set_hidden(self.db, self.db.get(Submission, upload.id), "Sent by mistake")
            upload.is_hidden = True
            self.driver.read_gradebook_values()

    def advance_clock(self, rng, course, challenge):
        self.must_undo = False
        self.driver.today += rng.choice([1, 1, 1, 3])
        self.log_step("begins")
        self.driver.read_gradebook_values()
        yield False

    @staticmethod
    def is_choosable(challenge, upload):
        return challenge.has_score(upload) and not upload.is_pruned and challenge.get_late_score(upload) is not None

    def choose_submission(self, rng, course, challenge):
        options = [
            (team, upload)
            for _, team in sorted(challenge.teams.items())
            for upload in team.uploads
            if self.is_choosable(challenge, upload)
        ]
        if options:
            team, upload = rng.choice(options)
            previous = team.choice
            self.log_step("choose", upload.id)
            self.set_choice(team, upload)
            can_restore = previous is None or self.is_choosable(challenge, previous)
            yield can_restore
            self.set_choice(team, previous if can_restore else None)
