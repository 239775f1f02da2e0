"""The replays that workers have rendered."""

from datetime import datetime

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from gridarena.server.storage.models.base import Record


class Rendering(Record):
    """A cache entry: it can be deleted at any time, and is then rendered again on request."""

    __tablename__ = "renderings"
    __table_args__ = (UniqueConstraint("run_id", "seed"),)

    run_id: Mapped[int] = mapped_column(ForeignKey("runs.id"))
    seed: Mapped[int]
    run_ended_at: Mapped[datetime | None]
    """A run that has been repeated since then may have other episodes."""
    expires_at: Mapped[datetime | None]
    """Set if it has no pictures, since the cause may be transient."""
    size: Mapped[int]
    content: Mapped[bytes] = mapped_column(deferred=True, sort_order=1)
    """JSON, compressed with zlib."""
