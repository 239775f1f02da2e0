"""Exports all data that is stored about one user, as a zip archive for that user."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import IO, Any

from sqlalchemy import select

from gridarena.server.accounts.details import MentionMatcher
from gridarena.server.competition.erasure import build_authorship_filter
from gridarena.server.reports import lti_records
from gridarena.server.reports.archives import write_archive
from gridarena.server.reports.gradebooks import GradebookColumn
from gridarena.server.scoring import deadlines
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    Action,
    Challenge,
    Course,
    FormerName,
    Member,
    Removal,
    Score,
    Student,
    Submission,
    Token,
    User,
)


def write_personal_data(app_context: AppContext, db: Db, user: User, output: IO[bytes]) -> None:
    """Write `person.json` and `submissions/ID/NAME` to `output`.

    The archive contains no secret, no other user's details, and no private result of a challenge that has not closed.
    """
    members = db.scalars(select(Member).filter_by(user_id=user.id).order_by(Member.id)).all()
    is_included = build_authorship_filter(user) | Submission.team_id.in_([member.team_id for member in members])
    submissions = db.scalars(select(Submission).where(is_included).order_by(Submission.id)).all()
    courses = select(Course).order_by(Course.slug)
    tokens = db.scalars(select(Token).filter_by(user_id=user.id).order_by(Token.id))
    removals = db.scalars(select(Removal).filter_by(user_id=user.id).order_by(Removal.id)).all()
    document = {
        "account": _get_fields(user, "name", "email", "student_id", "full_name", "role", "oidc_subject", "created_at"),
        "former_names": db.scalars(select(FormerName.name).filter_by(user_id=user.id).order_by(FormerName.id)).all(),
        "tokens": [_get_fields(token, "kind", "label", "created_at", "expires_at") for token in tokens],
        "lms_accounts": lti_records.describe_identities(db, user),
        "student_of": [course.slug for course in db.scalars(courses.join(Student).where(Student.user_id == user.id))],
        "staff_of": [course.slug for course in db.scalars(courses.where(Course.staff.contains(user)))],
        "challenges": [_describe_membership(db, member) for member in members],
        "removed_from": [db.get_one(Challenge, removal.challenge_id).slug for removal in removals],
        "submissions": [_describe_submission(db, submission, user) for submission in submissions],
        "log": _find_log_entries(db, user),
    }
    digests = {
        f"submissions/{submission.id}/{file.name}": file.digest
        for submission in submissions
        if not submission.pruned
        for file in submission.all_files
    }
    db.release()
    text = json.dumps(document, indent=2, ensure_ascii=False, default=datetime.isoformat)
    write_archive(app_context.store, output, {"person.json": text}, digests)


def _get_fields(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _describe_membership(db: Db, member: Member) -> dict[str, Any]:
    team, challenge = member.team, member.team.challenge
    description: dict[str, Any] = {
        "challenge": challenge.slug,
        "team": team.display_name,
        "deadline": deadlines.get_deadline(challenge, team),
        "disqualified": team.disqualified,
    }
    if deadlines.is_closed(challenge):
        column = GradebookColumn(db, challenge)
        result = column.get_result(member.user_id)
        description |= _get_fields(result, "final_rank", "final_score", "late_penalty", "grade")
        description["marks"] = column.get_marks(member.user_id)
    return description


def _describe_submission(db: Db, submission: Submission, user: User) -> dict[str, Any]:
    scores = db.scalars(select(Score).filter_by(submission_id=submission.id).order_by(Score.version, Score.private))
    is_closed = deadlines.is_closed(submission.challenge)
    return {
        **_get_fields(submission, "id", "created_at", "status", "error", "agent", "options", "penalty", "hidden"),
        "challenge": submission.challenge.slug,
        "uploaded_by_them": submission.user_id == user.id,
        "files": [_get_fields(file, "name", "size") for file in submission.all_files],
        "files_deleted": submission.pruned,
        "scores": [
            _get_fields(score, "version", "private", "figure") for score in scores if is_closed or not score.private
        ],
    }


def _find_log_entries(db: Db, user: User) -> Sequence[dict[str, Any]]:
    matcher = MentionMatcher(db, user)
    return [
        _get_fields(action, "created_at", "course", "challenge")
        | {"by_them": action.actor_id == user.id, "text": matcher.replace_others(action.text, "(another user)")}
        for action in db.scalars(select(Action).order_by(Action.id))
        if action.actor_id == user.id or user.id in (action.subject_ids or ())
    ]
