"""A submission's files may include attachments, such as a report."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.add_column("files", sa.Column("is_attachment", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("submissions", sa.Column("attached_at", sa.DateTime(), nullable=True))
