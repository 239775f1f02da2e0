"""The replays that workers have rendered."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "renderings",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("seed", sa.Integer(), nullable=False),
        sa.Column("run_ended_at", sa.DateTime()),
        sa.Column("expires_at", sa.DateTime()),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["runs.id"], name="fk_renderings_run_id"),
        sa.PrimaryKeyConstraint("id", name="pk_renderings"),
        sa.UniqueConstraint("run_id", "seed", name="uq_renderings_run_id_seed"),
    )
