"""Submissions are probed for the detection of copies, including those that exist already."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.create_table(
        "behaviours",
        sa.Column("submission_id", sa.Integer(), nullable=False),
        sa.Column("task", sa.Integer(), nullable=False),
        sa.Column("probe_digest", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("baseline", sa.Text()),
        sa.Column("code_digest", sa.Text()),
        sa.Column("code_node_count", sa.Integer(), nullable=False),
        sa.Column("packed", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["submission_id"], ["submissions.id"], name="fk_behaviours_submission_id"),
        sa.PrimaryKeyConstraint("submission_id", "task", name="pk_behaviours"),
    )
    op.execute(
        "INSERT INTO background_jobs (kind, key, payload, state, run_at, attempts, progress, created_at) "
        "SELECT 'probe', CAST(submissions.id AS TEXT), '{}', 'queued', submissions.created_at, 0, 0, "
        "submissions.created_at FROM submissions JOIN teams ON teams.id = submissions.team_id "
        "WHERE submissions.status = 'scored' AND NOT submissions.pruned AND NOT teams.is_baseline"
    )
