"""The results of probing, from which copies are found. Only organisers may learn anything about them."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gridarena.server.storage.models.base import Base


class StoredBehaviour(Base):
    """One submission's outputs on the probes of one task. Pruning keeps it, so deleting files removes no evidence."""

    __tablename__ = "behaviours"

    submission_id: Mapped[int] = mapped_column(ForeignKey("submissions.id"), primary_key=True)
    task: Mapped[int] = mapped_column(primary_key=True)
    probe_digest: Mapped[str]
    kind: Mapped[str]
    baseline: Mapped[str | None]
    """The agent whose shipped weights it is derived from."""
    code_digest: Mapped[str | None]
    code_node_count: Mapped[int]
    packed: Mapped[bytes] = mapped_column(deferred=True)
