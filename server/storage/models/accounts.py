"""Users with their credentials, and courses with their rosters and staff."""

from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gridarena.server.storage.models.base import Base, Record, create_enum_constraint
from gridarena.server.text import mask_email

ROLES = ("participant", "organiser", "admin")


class User(Record):
    __tablename__ = "users"
    __table_args__ = (create_enum_constraint("role", ROLES),)

    name: Mapped[str]
    key: Mapped[str] = mapped_column(unique=True)
    role: Mapped[str] = mapped_column(default="participant")
    full_name: Mapped[str] = mapped_column(default="")
    student_id: Mapped[str] = mapped_column(default="")
    self_registered: Mapped[bool] = mapped_column(default=False)
    """The user registered with a join code and chose the name, so it does not establish their identity."""
    email: Mapped[str | None] = mapped_column(unique=True)
    password_hash: Mapped[str | None]
    oidc_subject: Mapped[str | None] = mapped_column(unique=True)

    @property
    def is_organiser(self) -> bool:
        return self.role != "participant"

    @property
    def can_sign_in(self) -> bool:
        return bool(self.password_hash or self.oidc_subject)

    @property
    def masked_name(self) -> str:
        return mask_email(self.name)


class Token(Record):
    __tablename__ = "tokens"
    __table_args__ = (
        create_enum_constraint("kind", ("api", "sign-in", "password", "session")),
        {"sqlite_autoincrement": True},  # Otherwise revoking an old token could revoke a new one with its id.
    )

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    kind: Mapped[str]
    digest: Mapped[str] = mapped_column(unique=True)
    label: Mapped[str]
    expires_at: Mapped[datetime | None]
    lti_identity_id: Mapped[int | None]
    """Limits the token to that identity's course. With a foreign key, deleting the identity would lift the limit."""

    user: Mapped[User] = relationship(lazy="joined")


class Attempt(Record):
    """An attempt to authenticate with a password or a code, or an expensive anonymous request, for rate limiting."""

    __tablename__ = "attempts"

    address: Mapped[str] = mapped_column(index=True)
    target: Mapped[str] = mapped_column(index=True)


class FormerName(Record):
    """A name before a rename. Log messages contain user names, so erasure must redact the former ones too."""

    __tablename__ = "former_names"

    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), index=True)
    name: Mapped[str]


class Course(Record):
    __tablename__ = "courses"

    slug: Mapped[str] = mapped_column(unique=True)
    title: Mapped[str]
    join_code: Mapped[str | None] = mapped_column(unique=True)
    archived: Mapped[bool] = mapped_column(default=False)

    staff: Mapped[list[User]] = relationship(secondary="staff", order_by=User.key)


class Staff(Base):
    """An organiser who manages a course."""

    __tablename__ = "staff"

    course_id: Mapped[int] = mapped_column(ForeignKey("courses.id"), primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"), primary_key=True)


class Student(Record):
    """A user on a course's roster, and therefore a member of each of its challenges."""

    __tablename__ = "students"
    __table_args__ = (UniqueConstraint("user_id", "course_id"),)

    course_id: Mapped[int] = mapped_column(ForeignKey("courses.id"))
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    roster_team: Mapped[str | None]
    """The team in the course's latest roster. Empty: no team. None: no roster has specified one."""

    user: Mapped[User] = relationship()
