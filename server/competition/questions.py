"""The state of a submission whose options could not be determined. Its stored status stays "failed"."""

from functools import cache
from typing import Literal, NamedTuple

from sqlalchemy import Select, exists, select
from sqlalchemy.orm import aliased

from gridarena.server.scoring.deadlines import get_team_phase
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import File, Submission

QuestionState = Literal["waiting", "answered", "expired"]


class Question(NamedTuple):
    state: QuestionState
    answer_id: int | None = None


@cache
def select_answers() -> Select[int]:
    """Return a subquery, correlated to `Submission`, of the team's later submissions with all of its files.

    The newest comes first. It is cached because building the aliases takes longer than running the query.
    """
    answer, answer_file = aliased(Submission), aliased(File)
    is_in_answer = exists().where(answer_file.submission_id == answer.id, answer_file.digest == File.digest)
    is_checkpoint_file = (File.submission_id == Submission.id) & ~File.is_attachment
    lacks_a_file = exists().where(is_checkpoint_file, ~is_in_answer.correlate_except(answer_file))
    return (
        select(answer.id)
        .where(answer.team_id == Submission.team_id, answer.id > Submission.id)
        .where((answer.status != "cancelled") | (answer.charge != "free"), ~lacks_a_file.correlate_except(File))
        .order_by(answer.id.desc())
        .correlate(Submission)
    )


def get_question(db: Db, submission: Submission) -> Question | None:
    """Return the state of the submission's question, or None if it did not fail for missing options."""
    if not (submission.question and submission.status == "failed" and submission.fault == "submission"):
        return None
    newest_answer = select_answers().limit(1).scalar_subquery()
    if answer_id := db.scalar(select(newest_answer).select_from(Submission).where(Submission.id == submission.id)):
        return Question("answered", answer_id)
    # The owner of a bulk upload never saw the question, so it stays open for an organiser after the close.
    return Question("waiting" if is_answerable(submission, by_organiser=submission.handed_in) else "expired")


def is_answerable(submission: Submission, *, by_organiser: bool) -> bool:
    if submission.pruned or submission.hidden or submission.team.disqualified or submission.challenge.is_read_only:
        return False
    return by_organiser or get_team_phase(submission.challenge, submission.team).phase != "closed"


def get_display_status(db: Db, submission: Submission) -> str:
    question = get_question(db, submission)
    labels = {"waiting": "needs options", "answered": "answered", "expired": "unanswered"}
    return labels[question.state] if question else submission.status
