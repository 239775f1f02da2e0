"""Submissions with their files, scores and standings, and the run queue with its workers."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gridarena.server.storage.models.accounts import User
from gridarena.server.storage.models.base import Base, Record, create_enum_constraint
from gridarena.server.storage.models.challenges import Challenge, StoredSuite, Team

STATES = ("queued", "running", "scored", "failed", "cancelled")
UNFINISHED = ("queued", "running")


class Submission(Record):
    """`created_at` is the arrival time. `status`, `error` and `fault` reflect only the public runs."""

    __tablename__ = "submissions"
    __table_args__ = (
        create_enum_constraint("status", STATES),
        create_enum_constraint("charge", ("pending", "scored", "failed", "free")),
        Index(None, "team_id", "fingerprint"),
        Index(None, "challenge_id", "status"),
    )

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"))
    user_id: Mapped[int | None] = mapped_column(ForeignKey("users.id"))
    owner_id: Mapped[int | None]
    """The sole author, with whom it moves to another team. None: it belongs to the team."""
    handed_in: Mapped[bool] = mapped_column(default=False)
    """An organiser submitted it with `submit-folder`, and specified its arrival time."""
    by_staff: Mapped[bool] = mapped_column(default=False)
    """Its user managed the challenge when it arrived, so it takes no rank and gives no grade."""
    agent: Mapped[str | None]
    options: Mapped[dict[str, Any]]
    fingerprint: Mapped[str]
    """A hash of the files' content, the agent and the options."""
    size: Mapped[int] = mapped_column(BigInteger)
    """The checkpoint's size, without the attachments."""
    pruned: Mapped[bool] = mapped_column(default=False)
    is_result_lost: Mapped[bool] = mapped_column(default=False)
    """It had a score, a new version began after it was pruned, and no organiser has accepted that loss."""
    status: Mapped[str] = mapped_column(default="queued")
    error: Mapped[str | None]
    fault: Mapped[str | None]
    """The cause of a failure: "submission" or "server"."""
    passed_limit: Mapped[bool] = mapped_column(default=False)
    """It exceeded a load-dependent limit, such as time, so another attempt might succeed."""
    failed_in_private: Mapped[bool] = mapped_column(default=False)
    """A private run of the current version failed through its own fault, so the team's next submission counts."""
    question: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    """Why its options could not be determined, and the candidates that were evaluated."""
    assume: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """The challenge's `assume` options at its arrival."""
    charge: Mapped[str] = mapped_column(default="pending")
    """The quota that it counts against. Its first outcome sets this, so re-scoring is free."""
    charged_at: Mapped[datetime | None]
    """Set if it counts against the daily quota of a day other than that of `created_at`."""
    extensions: Mapped[dict[str, Any]] = mapped_column(default=dict)
    """The extensions that determine its penalty. They are copied here, so that team changes do not affect it."""
    penalty: Mapped[float | None]
    """The fraction of its score that is deducted for lateness. None: it arrived after its team's close."""
    chosen: Mapped[bool] = mapped_column(default=False)
    chosen_at: Mapped[datetime | None]
    """When someone last chose it. A move that restores a choice does not change this."""
    hidden: Mapped[str | None]
    """The reason."""
    attached_at: Mapped[datetime | None]
    """When its attachments arrived. None if it has none."""

    challenge: Mapped[Challenge] = relationship()
    team: Mapped[Team] = relationship()
    user: Mapped[User | None] = relationship()
    files: Mapped[list[File]] = relationship(
        order_by="File.name", primaryjoin="and_(File.submission_id == Submission.id, ~File.is_attachment)"
    )
    """The checkpoint's files, which are the only ones that the sandbox gets."""
    attachments: Mapped[list[File]] = relationship(
        order_by="File.name",
        primaryjoin="and_(File.submission_id == Submission.id, File.is_attachment)",
        overlaps="files",
    )

    @property
    def all_files(self) -> list[File]:
        return [*self.files, *self.attachments]

    @property
    def subject_ids(self) -> list[int]:
        """The users whom a log entry about it concerns: its team's members, its uploader and its owner."""
        return [*self.team.member_ids, *filter(None, (self.user_id, self.owner_id))]


class File(Base):
    __tablename__ = "files"

    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(index=True)
    size: Mapped[int] = mapped_column(BigInteger)
    is_attachment: Mapped[bool] = mapped_column(default=False)


class Score(Base):
    """A submission's result over all the tasks of one version."""

    __tablename__ = "scores"

    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True)
    private: Mapped[bool] = mapped_column(primary_key=True)
    agent: Mapped[str]
    mean_return: Mapped[float]
    low: Mapped[float]
    high: Mapped[float]
    success_rate: Mapped[float]
    figure: Mapped[float]
    """The ranking metric, before any late penalty. By default it is the mean return."""
    figure_low: Mapped[float]
    figure_high: Mapped[float]


class Standing(Base):
    """A team's entry on one leaderboard. It is materialised, so that a read never scans the submissions."""

    __tablename__ = "standings"
    __table_args__ = (
        create_enum_constraint("board", ("public", "frozen", "final")),
        Index(None, "challenge_id", "board", "score"),
    )

    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"), primary_key=True)
    board: Mapped[str] = mapped_column(primary_key=True)
    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"))
    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"))
    score: Mapped[float]
    """The ranking metric after any late penalty."""
    arrived_at: Mapped[datetime]


class PriorityClass(StrEnum):
    """The values of `Run.lane`. `jobs.scheduling` divides the workers' time between the classes."""

    UPLOAD = "upload"
    SLOW_UPLOAD = "slow upload"
    BACKGROUND = "background"
    """Baselines, files from `submit-folder` and re-scoring."""
    FINAL = "final"
    """The private runs that determine a final rank."""
    PRIVATE = "private"


class Run(Record):
    """One submission on one suite. This row is the source of truth, even if a notification or a task is lost."""

    __tablename__ = "runs"
    __table_args__ = (
        create_enum_constraint("state", STATES),
        UniqueConstraint("submission_id", "suite_id"),
        Index(None, "state", "lane", "team_seconds", "id"),
        Index(None, "team_id", "state", "lane"),
    )

    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"))
    suite_id: Mapped[int] = mapped_column(ForeignKey("suites.id"))
    team_id: Mapped[int] = mapped_column(ForeignKey("teams.id"))
    priority: Mapped[int]
    lane: Mapped[str] = mapped_column(default=PriorityClass.BACKGROUND)
    team_seconds: Mapped[float] = mapped_column(default=0)
    """The time that its team has used in this priority class, since the team last had no unfinished run in it."""
    needs_room: Mapped[bool] = mapped_column(default=False)
    """Whether it needs an exclusive worker, which holds no other run."""
    needs_plugin: Mapped[str | None]
    """An agent or task that it needs, and that at least one worker lacks."""
    queue: Mapped[str]
    state: Mapped[str] = mapped_column(default="queued")
    attempts: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    lease: Mapped[str | None]
    """Only the holder of this token may record a result."""
    lease_until: Mapped[datetime | None]
    episodes_done: Mapped[int] = mapped_column(default=0)
    ended_at: Mapped[datetime | None]
    summary: Mapped[dict[str, Any] | None]
    error: Mapped[str | None]
    is_servers_fault: Mapped[bool] = mapped_column(default=False)
    """Refers to the latest failure."""
    output: Mapped[str] = mapped_column(default="")
    episodes: Mapped[bytes | None] = mapped_column(deferred=True, sort_order=1)
    action_scores: Mapped[bytes | None] = mapped_column(deferred=True, sort_order=2)
    """Recorded in public runs, and visible to the team and the organisers."""

    submission: Mapped[Submission] = relationship()
    suite: Mapped[StoredSuite] = relationship()


class WorkerRecord(Base):
    __tablename__ = "workers"

    name: Mapped[str] = mapped_column(primary_key=True)
    has_gpu: Mapped[bool]
    provides: Mapped[list[str]] = mapped_column(JSON, default=list)
    """The names of its agents, and of its plugins' tasks."""
    seen_at: Mapped[datetime]
