"""Challenges with their versions and suites, and the teams and members that take part in them."""

from datetime import datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gridarena.server.spec import ChallengeSpec, TaskVisibility, parse_spec
from gridarena.server.storage.models.accounts import Course, User
from gridarena.server.storage.models.base import Base, Record


class Challenge(Record):
    __tablename__ = "challenges"

    slug: Mapped[str] = mapped_column(unique=True)
    course_id: Mapped[int | None] = mapped_column(ForeignKey("courses.id"))
    creator_id: Mapped[int | None] = mapped_column(ForeignKey("users.id", ondelete="SET NULL"))
    """The organiser who manages it while it has no course. None: only admins do."""
    source: Mapped[str]
    """The organiser's TOML."""
    secret: Mapped[str]
    """The private seeds are derived from it."""
    join_code: Mapped[str | None] = mapped_column(unique=True)
    version: Mapped[int] = mapped_column(default=0)
    revision: Mapped[int] = mapped_column(default=0)
    """Incremented whenever a leaderboard may have changed."""
    closes_at: Mapped[datetime | None]
    """When the last team's late window ends."""
    archived: Mapped[bool] = mapped_column(default=False)
    """Its own flag. `is_read_only` includes its course's."""

    course: Mapped[Course | None] = relationship()

    @property
    def spec(self) -> ChallengeSpec:
        return parse_spec(self.source)

    @property
    def is_read_only(self) -> bool:
        return self.archived or (self.course is not None and self.course.archived)


class Version(Record):
    __tablename__ = "versions"
    __table_args__ = (UniqueConstraint("challenge_id", "number"),)

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    number: Mapped[int]
    scoring: Mapped[dict[str, Any]]


class StoredSuite(Record):
    __tablename__ = "suites"
    __table_args__ = (UniqueConstraint("challenge_id", "version", "private", "task"),)

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    version: Mapped[int]
    private: Mapped[bool]
    task: Mapped[int]
    """The index in the challenge's list of tasks."""
    packed: Mapped[bytes | None] = mapped_column(deferred=True)
    """None until a worker first needs a private suite."""
    facts: Mapped[dict[str, Any]]
    """Metadata: the task, seed count, digest, package versions and return bounds."""
    studied: Mapped[bool] = mapped_column(default=False)
    """Whether the two metrics below have been computed. Both stay None for some tasks."""
    best_return: Mapped[float | None]
    shared_starts: Mapped[int | None]

    @property
    def visibility(self) -> TaskVisibility:
        """The task's visibility in this version."""
        return self.facts.get("visibility", "open")

    @property
    def seed_version(self) -> int:
        """The version that a private suite's seeds are derived from: its own, or an earlier one with the same tasks."""
        return self.facts.get("draw", self.version)


class Team(Record):
    __tablename__ = "teams"
    __table_args__ = (UniqueConstraint("challenge_id", "is_baseline", "key"),)

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    name: Mapped[str]
    key: Mapped[str]
    alias: Mapped[str | None]
    invite_code: Mapped[str] = mapped_column(unique=True)
    is_baseline: Mapped[bool] = mapped_column(default=False)
    extension: Mapped[datetime | None]
    disqualified: Mapped[str | None]
    """The reason."""

    challenge: Mapped[Challenge] = relationship()
    members: Mapped[list[Member]] = relationship(back_populates="team", order_by="Member.id")

    @property
    def display_name(self) -> str:
        return self.alias or self.name

    @property
    def member_ids(self) -> list[int]:
        return [member.user_id for member in self.members]


class Member(Record):
    __tablename__ = "members"
    __table_args__ = (UniqueConstraint("user_id", "challenge_id"),)

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), index=True)
    extension: Mapped[datetime | None]
    roster_team: Mapped[str | None]
    """The team in the challenge's latest roster. Empty: no team. None: no roster has specified one.

    It lets an import distinguish a correction from an outdated file that would undo a move.
    """
    is_guest: Mapped[bool] = mapped_column(default=False)
    """They entered a public challenge without a roster or a join code, so its organisers cannot read their details."""

    user: Mapped[User] = relationship()
    team: Mapped[Team] = relationship(back_populates="members")

    @property
    def display_name(self) -> str:
        """The user name for previews and the log."""
        return self.user.masked_name if self.is_guest else self.user.name


class Removal(Record):
    """A member whom an organiser removed, with the state that is needed to reinstate them."""

    __tablename__ = "removals"
    __table_args__ = (UniqueConstraint("user_id", "challenge_id"),)

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id"))
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id", ondelete="SET NULL"))
    extension: Mapped[datetime | None]
    roster_team: Mapped[str | None]
    is_guest: Mapped[bool] = mapped_column(default=False)

    user: Mapped[User] = relationship()


class SavedChoice(Record):
    """The final choice that a team had when its members changed, at `created_at`."""

    __tablename__ = "saved_choices"

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id", ondelete="CASCADE"))
    member_ids: Mapped[list[int]] = mapped_column(JSON)
    """The sorted user ids of its members until then."""
    submission_id: Mapped[int | None] = mapped_column(ForeignKey("submissions.id", ondelete="CASCADE"))
    """None if it had not chosen."""


class DisqualificationOverride(Base):
    """A user who was moved out of a disqualified team, or into one, and whose own status is not their team's."""

    __tablename__ = "disqualification_overrides"

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id", ondelete="CASCADE"), primary_key=True)
    user_id: Mapped[int] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"), primary_key=True)
    is_disqualified: Mapped[bool]
    """True if the user left `team`, and False if they joined it."""
    team_id: Mapped[int | None] = mapped_column(ForeignKey("teams.id", ondelete="SET NULL"))
    reason: Mapped[str]
    """`team.disqualified` at the time of the move. The override is void while that has another value."""

    team: Mapped[Team | None] = relationship()
