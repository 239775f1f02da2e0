"""Stored files are deleted outside the write lock, and a tombstone records each deletion."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    op.create_table(
        "tombstones",
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("digest_prefix", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("is_finished", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("token", name="pk_tombstones"),
    )
    op.create_index("ix_tombstones_digest_prefix", "tombstones", ["digest_prefix"])
    op.create_index("ix_tombstones_created_at", "tombstones", ["created_at"])
