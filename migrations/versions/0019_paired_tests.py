"""The paired tests of large leaderboards, which workers compute."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.create_table(
        "paired_tests",
        sa.Column("challenge_id", sa.Integer(), nullable=False),
        sa.Column("board", sa.Text(), nullable=False),
        sa.Column("digests", sa.LargeBinary(), nullable=False),
        sa.Column("matrix", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["challenge_id"], ["challenges.id"], name="fk_paired_tests_challenge_id"),
        sa.PrimaryKeyConstraint("challenge_id", "board", name="pk_paired_tests"),
    )
