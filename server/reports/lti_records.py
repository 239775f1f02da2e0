"""What LTI has stored about one user, for the export of personal data."""

from typing import Any

from sqlalchemy import select

from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, LtiAssignment, LtiIdentity, LtiMark, User


def describe_identities(db: Db, user: User) -> list[dict[str, Any]]:
    columns = (Challenge.slug.label("challenge"), LtiMark.score, LtiMark.maximum, LtiMark.sent_at)
    marks = select(*columns).select_from(LtiMark).join(LtiAssignment).join(Challenge).order_by(LtiAssignment.id)
    return [
        {
            "platform": identity.link.platform.name,
            "course": identity.link.course.slug,
            "subject": identity.subject,
            "created_at": identity.created_at,
            "marks": [dict(row) for row in db.execute(marks.where(LtiMark.identity_id == identity.id)).mappings()],
        }
        for identity in db.scalars(select(LtiIdentity).filter_by(user_id=user.id).order_by(LtiIdentity.id)).all()
    ]
