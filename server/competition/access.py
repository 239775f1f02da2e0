"""Authorization for challenges and submissions, shared by the pages, the API and the exports."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from sqlalchemy import select

from gridarena.plugins.errors import suggest_name
from gridarena.server.competition.challenges import find_challenge
from gridarena.server.courses.permissions import Access, Permissions
from gridarena.server.courses.teams import find_user_team
from gridarena.server.errors import Forbidden, NotFound
from gridarena.server.scoring import deadlines
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Submission, Team, User


@dataclass
class Viewer:
    """The permissions of `user` on `challenge`. A `user` of None is anonymous."""

    db: Db
    user: User | None
    challenge: Challenge

    @cached_property
    def team(self) -> Team | None:
        return find_user_team(self.db, self.challenge, self.user) if self.user and self.is_reachable else None

    @property
    def is_reachable(self) -> bool:
        """False if the user came from an LMS and the challenge is outside that course, even a public one."""
        return self.db.lti_course_id in (None, self.challenge.course_id)

    @cached_property
    def is_organiser(self) -> bool:
        """Whether the user manages this challenge. Other organisers have a participant's permissions."""
        return self.user is not None and Permissions(self.db, self.user).get_access(self.challenge) is Access.MANAGE

    @property
    def can_view_challenge(self) -> bool:
        is_public = self.challenge.spec.visibility == "public" and self.is_reachable
        return is_public or self.is_organiser or self.team is not None

    @property
    def can_view_private(self) -> bool:
        return self.is_organiser or deadlines.is_closed(self.challenge)

    @property
    def frozen_since(self) -> datetime | None:
        """The time after which other teams' submissions are hidden from this user, if any."""
        return None if self.is_organiser else deadlines.get_freeze_time(self.challenge)

    def can_manage_submission(self, submission: Submission) -> bool:
        """Return whether the user may read its files, errors and output, and modify it."""
        return self.is_organiser or (self.team is not None and self.team.id == submission.team_id)

    def can_view_submission(self, submission: Submission) -> bool:
        if self.can_manage_submission(submission):
            return True
        if not self.can_view_challenge or submission.hidden or submission.team.disqualified:
            return False
        freeze = self.frozen_since
        return freeze is None or submission.created_at <= freeze or submission.team.is_baseline

    def resolve_board(self, requested: str | None) -> str:
        """Return the leaderboard to show. `requested` is "public", "frozen", "final", or None for the default."""
        if requested == "final" or (requested is None and deadlines.is_closed(self.challenge)):
            if not self.can_view_private:
                raise Forbidden("Final ranks are shown once the challenge has closed for every team.")
            return "final"
        is_frozen = deadlines.get_freeze_time(self.challenge) if requested == "frozen" else self.frozen_since
        return "frozen" if is_frozen else "public"


def list_visible_challenges(db: Db, user: User | None) -> list[Viewer]:
    """Return a viewer for each challenge that `user` may see, with their own challenges first."""
    viewers = [Viewer(db, user, challenge) for challenge in db.scalars(select(Challenge).order_by(Challenge.id)).all()]
    return sorted((viewer for viewer in viewers if viewer.can_view_challenge), key=lambda viewer: viewer.team is None)


def authorize_challenge_view(db: Db, user: User | None, slug: str) -> Viewer:
    challenge = find_challenge(db, slug)
    if challenge and (viewer := Viewer(db, user, challenge)).can_view_challenge:
        return viewer
    hint = suggest_name(slug[:100], [visible.challenge.slug for visible in list_visible_challenges(db, user)])
    raise NotFound(f"There is no challenge {slug!r}, or it is for members and you are not signed in as one.{hint}")


def authorize_submission_view(db: Db, user: User | None, submission_id: int) -> tuple[Viewer, Submission]:
    submission = db.get(Submission, submission_id)
    if submission and (viewer := Viewer(db, user, submission.challenge)).can_view_submission(submission):
        return viewer, submission
    raise NotFound(f"There is no submission {submission_id} that you may see.")


def authorize_submission_owner(db: Db, user: User | None, submission_id: int) -> tuple[Viewer, Submission]:
    viewer, submission = authorize_submission_view(db, user, submission_id)
    if not viewer.can_manage_submission(submission):
        raise Forbidden("That is for the submission's own team and the organisers.")
    return viewer, submission
