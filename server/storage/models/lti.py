"""LTI 1.3: the registered platforms, their courses and users, and the marks that are sent to them."""

from datetime import datetime

from sqlalchemy import JSON, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gridarena.server.storage.models.accounts import Course, User
from gridarena.server.storage.models.base import Base, Record
from gridarena.server.storage.models.challenges import Challenge


class LtiPlatform(Record):
    """A learning management system (LMS) that an admin has registered."""

    __tablename__ = "lti_platforms"
    __table_args__ = (UniqueConstraint("issuer", "client_id"), {"sqlite_autoincrement": True})

    name: Mapped[str]
    issuer: Mapped[str]
    client_id: Mapped[str]
    deployment_ids: Mapped[str]
    """Separated by spaces, as are `extra_origins`."""
    authorization_url: Mapped[str]
    token_url: Mapped[str]
    key_set_url: Mapped[str]
    token_audience: Mapped[str]
    """Empty if it is `token_url`."""
    extra_origins: Mapped[str]


class LtiLink(Record):
    """Links a course to one course of a platform, which LTI calls a context."""

    __tablename__ = "lti_links"
    __table_args__ = (UniqueConstraint("platform_id", "deployment_id", "context_id"), {"sqlite_autoincrement": True})

    course_id: Mapped[int] = mapped_column(ForeignKey("courses.id"), unique=True)
    platform_id: Mapped[int] = mapped_column(ForeignKey("lti_platforms.id"))
    deployment_id: Mapped[str]
    context_id: Mapped[str]
    title: Mapped[str]
    memberships_url: Mapped[str | None]
    line_items_url: Mapped[str | None]
    grade_scopes: Mapped[list[str]] = mapped_column(JSON)

    course: Mapped[Course] = relationship()
    platform: Mapped[LtiPlatform] = relationship()


class LtiIdentity(Record):
    """The account of a platform's user in one linked course. It grants access to that course only."""

    __tablename__ = "lti_identities"
    __table_args__ = (
        UniqueConstraint("link_id", "subject"),
        UniqueConstraint("user_id", "link_id"),
        {"sqlite_autoincrement": True},  # Otherwise a deleted identity's tokens could become valid again.
    )

    link_id: Mapped[int] = mapped_column(ForeignKey("lti_links.id"))
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    subject: Mapped[str]
    """The `sub` claim, which is the platform's permanent id of the user."""

    link: Mapped[LtiLink] = relationship(lazy="joined")
    user: Mapped[User] = relationship()


class LtiAssignment(Record):
    """A column of the platform's gradebook, which LTI calls a line item, for one challenge."""

    __tablename__ = "lti_assignments"
    __table_args__ = (UniqueConstraint("link_id", "line_item_url"), {"sqlite_autoincrement": True})

    link_id: Mapped[int] = mapped_column(ForeignKey("lti_links.id"))
    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    line_item_url: Mapped[str]
    label: Mapped[str]
    is_released: Mapped[bool] = mapped_column(default=False)

    challenge: Mapped[Challenge] = relationship()


class LtiMark(Base):
    """The latest value that the platform may have received. It is stored before the request is sent."""

    __tablename__ = "lti_marks"

    assignment_id: Mapped[int] = mapped_column(ForeignKey("lti_assignments.id"), primary_key=True)
    identity_id: Mapped[int] = mapped_column(ForeignKey("lti_identities.id"), primary_key=True)
    score: Mapped[float]
    maximum: Mapped[float]
    sent_at: Mapped[datetime | None]
    """None until the platform has accepted this value."""
    failure_count: Mapped[int] = mapped_column(default=0)
    retry_at: Mapped[datetime | None]
    error: Mapped[str | None]


class LtiNonce(Base):
    """The nonce of an accepted launch. It is kept until the launch's `state` expires, to reject a replay."""

    __tablename__ = "lti_nonces"

    value: Mapped[str] = mapped_column(primary_key=True)
    expires_at: Mapped[datetime]
