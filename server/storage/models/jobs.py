"""The queue of background jobs: work for the workers other than runs."""

from datetime import datetime
from typing import Any

from sqlalchemy import Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gridarena.server.storage.models.base import Record, create_enum_constraint


class BackgroundJob(Record):
    """It is deleted when it succeeds. Its handler stores the result in a table of its own."""

    __tablename__ = "background_jobs"
    __table_args__ = (
        create_enum_constraint("state", ("queued", "running", "failed")),
        UniqueConstraint("kind", "key"),
        Index(None, "kind", "state", "run_at"),
    )

    kind: Mapped[str]
    key: Mapped[str]
    payload: Mapped[dict[str, Any]]
    state: Mapped[str]
    run_at: Mapped[datetime]
    """When a worker may next start it: for a running job, when its lease expires. For a failed one, when it failed."""
    rerun_at: Mapped[datetime | None]
    """Set if it was enqueued while it was running."""
    attempts: Mapped[int] = mapped_column(default=0)
    lease: Mapped[str | None]
    """Only the holder of this token may record a result."""
    progress: Mapped[float] = mapped_column(default=0)
    """The fraction of the current attempt that is complete."""
    error: Mapped[str | None]
    """Why the latest attempt failed."""
