"""Releases marks to a platform, and keeps its gradebook equal to the course's.

One job for each linked course compares the gradebook with what was sent, and schedules itself again. Polling covers
every cause of a correction, including the passing of a deadline, without a hook in each.
"""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from sqlalchemy import select, update

from gridarena.server.courses import enrolment
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import Conflict
from gridarena.server.jobs import background_queue
from gridarena.server.jobs.background import JobContext, JobError, JobKind, Workload
from gridarena.server.lti import identities, links, platforms, services
from gridarena.server.lti.platforms import PlatformError, ScoreRejected
from gridarena.server.reports.gradebooks import GradebookColumn
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, LtiAssignment, LtiIdentity, LtiLink, LtiMark, User, utc_now

_POLL_INTERVAL = timedelta(minutes=1)
_MAX_RETRY_DELAY = timedelta(hours=1)
_MAX_BATCH_SECONDS = 10
"""The gradebook is read again after so long, so that no outdated mark is sent."""
_MAX_BATCH_SIZE = 200

Status = Literal["unlinked", "pending", "unreleased", "queued", "failed", "sent"]


class StudentMark(NamedTuple):
    """One student's mark in one assignment."""

    assignment: LtiAssignment
    user: User
    identity: LtiIdentity | None
    score: float | None
    """None while it is pending, or while the challenge is open and its private results are secret."""
    maximum: float
    stored: LtiMark | None

    @property
    def current(self) -> LtiMark | None:
        """`stored`, unless the mark has been corrected since."""
        is_equal = self.stored and (self.stored.score, self.stored.maximum) == (self.score, self.maximum)
        return self.stored if is_equal else None

    @property
    def status(self) -> Status:
        if self.identity is None:
            return "unlinked"
        if self.score is None:
            return "pending"
        if self.current and self.current.sent_at:
            return "sent"
        if not self.assignment.is_released:
            return "unreleased"
        return "failed" if self.current and self.current.error else "queued"

    @property
    def is_due(self) -> bool:
        retry_at = self.current.retry_at if self.current else None
        return self.status in ("queued", "failed") and (retry_at is None or retry_at <= utc_now())


def read_marks(db: Db, link: LtiLink, assignments: Sequence[LtiAssignment]) -> list[StudentMark]:
    users = enrolment.list_enrolled_users(db, link.course)
    identities_by_user = {identity.user_id: identity for identity in identities.list_identities(db, link)}
    marks = []
    for assignment in assignments:
        column = GradebookColumn(db, assignment.challenge)
        stored = {mark.identity_id: mark for mark in db.scalars(select(LtiMark).filter_by(assignment_id=assignment.id))}
        for user in users:
            identity, score = identities_by_user.get(user.id), None if column.is_open else column.get_points(user.id)
            stored_mark = stored.get(identity.id) if identity else None
            marks.append(StudentMark(assignment, user, identity, score, column.spec.points, stored_mark))
    return marks


def get_link(db: Db, challenge: Challenge) -> LtiLink:
    if challenge.course is None:
        raise Conflict(f"{challenge.slug} is in no course, and only a course can be linked to an LMS.")
    return links.get_course_link(db, challenge.course)


def list_challenge_assignments(db: Db, challenge: Challenge) -> list[LtiAssignment]:
    return [item for item in links.list_assignments(db, get_link(db, challenge)) if item.challenge is challenge]


def release_marks(db: Db, challenge: Challenge, plan: Plan) -> None:
    """Start sending the marks of `challenge`. `plan` lists each one."""
    with db.begin_write():
        link, assignments = get_link(db, challenge), list_challenge_assignments(db, challenge)
        if not assignments:
            raise Conflict(
                f"{link.platform.name} has no graded assignment for {challenge.slug}. Add one by selecting the "
                "challenge there, and check that Assignment and Grade Services are enabled for this tool."
            )
        column = GradebookColumn(db, challenge)
        if column.is_open:
            raise Conflict(f"{challenge.slug} has not closed for every team, so its final scores are still secret.")
        if not column.has_scale:
            raise Conflict(f"{challenge.slug} has no marks until you set its full_marks.")
        if not (unreleased := [assignment for assignment in assignments if not assignment.is_released]):
            return
        if column.spec.deadline is None:
            plan.warnings.append(
                "This challenge has no deadline. Students will see a mark from the private seeds after each upload, "
                "and 0 until their first one."
            )
        for assignment in unreleased:
            assignment.is_released = True
            plan.changed.append(
                f"Marks are sent to “{assignment.label}” in {link.platform.name}, now and on any change"
            )
        for mark in read_marks(db, link, unreleased[:1]):
            note = column.get_result(mark.user.id).note
            if mark.identity is None:
                plan.warnings.append(f"{mark.user.name} gets no mark until a launch or a roster import links them.")
            elif mark.score is None:
                plan.warnings.append(f"The mark of {mark.user.name} is pending, and is sent once it is known. {note}.")
            else:
                line = f"{mark.user.name}: {mark.score:.10g} of {mark.maximum:.10g}"
                plan.added.append(f"{line} ({note})" if note else line)
        db.log(challenge, f"Released the marks to {link.platform.name}")
        enqueue_sending(db, link)


def stop_sending(db: Db, challenge: Challenge) -> None:
    with db.begin_write():
        if released := [item for item in list_challenge_assignments(db, challenge) if item.is_released]:
            for assignment in released:
                assignment.is_released = False
            db.log(challenge, "Stopped sending the marks to the LMS")


def resend_marks(db: Db, challenge: Challenge, *, include_sent: bool) -> None:
    """Retry the failed marks now. With `include_sent`, also overwrite any edit that was made in the platform."""
    with db.begin_write():
        assignment_ids = [item.id for item in list_challenge_assignments(db, challenge) if item.is_released]
        values = {"retry_at": None, "error": None} | ({"sent_at": None} if include_sent else {})
        db.execute(update(LtiMark).where(LtiMark.assignment_id.in_(assignment_ids)).values(values))
        enqueue_sending(db, get_link(db, challenge))


def enqueue_sending(db: Db, link: LtiLink, run_at: datetime | None = None) -> None:
    background_queue.enqueue_job(db, SEND_MARKS.name, str(link.id), run_at=run_at)


def _send_due_marks(job: JobContext) -> None:
    db = job.db
    link = db.get(LtiLink, int(job.key))
    if not link or not (assignments := [item for item in links.list_assignments(db, link) if item.is_released]):
        return
    assignments = [assignment for assignment in assignments if not assignment.challenge.is_read_only]
    with job.begin_write():  # First, so that no failure below ends the polling.
        enqueue_sending(db, link, utc_now() + (_POLL_INTERVAL if assignments else _MAX_RETRY_DELAY))
    if not platforms.is_extra_installed():
        raise JobError(platforms.INSTALL_MESSAGE)
    due_ids = {mark.assignment.id for mark in read_marks(db, link, assignments) if mark.is_due}
    if not due_ids:
        return
    with job.begin_write():
        # Read again under the lock, so that a correction in progress cannot mix two states of the gradebook.
        scores = _store_due_marks(db, link, [item for item in links.list_assignments(db, link) if item.id in due_ids])
        timestamp, platform = utc_now(), link.platform
    deadline = time.monotonic() + _MAX_BATCH_SECONDS
    with services.open_client(db, platform) as client:
        for index, score in enumerate(scores):
            if index == _MAX_BATCH_SIZE or (index and time.monotonic() > deadline):
                background_queue.enqueue_job(db, SEND_MARKS.name, job.key)
                return
            job.report_progress(index / len(scores))
            try:
                client.send_score(score.line_item_url, score.subject, score.value, score.maximum, timestamp)
            except ScoreRejected as error:
                _record_failure(job, [score], f"{error} Check that its course still has this student and assignment.")
            except PlatformError as error:
                _record_failure(job, scores[index:], str(error))
                return
            else:
                with job.begin_write():
                    if mark := db.get(LtiMark, score.key):
                        mark.sent_at, mark.error, mark.retry_at, mark.failure_count = utc_now(), None, None, 0


class _Score(NamedTuple):
    """Plain values, since the rows may be deleted while the requests are sent."""

    failure_count: int
    key: tuple[int, int]
    line_item_url: str
    subject: str
    value: float
    maximum: float


def _store_due_marks(db: Db, link: LtiLink, assignments: Sequence[LtiAssignment]) -> list[_Score]:
    """Return the scores to send, those that have failed least first, so that one failure cannot block the others."""
    scores = []
    for mark in read_marks(db, link, assignments):
        if mark.is_due and mark.identity and mark.score is not None:
            key = (mark.assignment.id, mark.identity.id)
            row = mark.stored or LtiMark(assignment_id=key[0], identity_id=key[1])
            if not mark.current:
                row.score, row.maximum = mark.score, mark.maximum
                row.sent_at, row.error, row.retry_at, row.failure_count = None, None, None, 0
            db.add(row)
            url, subject = mark.assignment.line_item_url, mark.identity.subject
            scores.append(_Score(row.failure_count, key, url, subject, mark.score, mark.maximum))
    return sorted(scores)


def _record_failure(job: JobContext, scores: Sequence[_Score], message: str) -> None:
    """The first of `scores` has failed, and the others were not tried. All are retried with exponential backoff."""
    failure_count = scores[0].failure_count + 1
    retry_at = utc_now() + min(_POLL_INTERVAL * 2 ** min(failure_count - 1, 10), _MAX_RETRY_DELAY)
    with job.begin_write():
        for score in scores:
            if mark := job.db.get(LtiMark, score.key):
                mark.error, mark.retry_at = message, retry_at
                mark.failure_count += score is scores[0]


SEND_MARKS = JobKind("lti_marks", "Marks for an LMS", _send_due_marks, Workload.NETWORK, (60,), concurrency=4)
