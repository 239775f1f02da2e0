"""The paired tests of large leaderboards, which workers compute."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gridarena.server.storage.models.base import Base


class StoredPairedTests(Base):
    """A cache entry. It names each score by a digest alone, so it cannot apply to another score, and names no team."""

    __tablename__ = "paired_tests"

    challenge_id: Mapped[int] = mapped_column(ForeignKey("challenges.id"), primary_key=True)
    board: Mapped[str] = mapped_column(primary_key=True)
    digests: Mapped[bytes]
    matrix: Mapped[bytes] = mapped_column(deferred=True)
    """One bit for each pair of `digests`, compressed with zlib."""
