"""A failed run says whether the server was at fault, so that a gradebook does not take that for missing work."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("runs", sa.Column("is_servers_fault", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.execute(
        "UPDATE runs SET is_servers_fault = true WHERE state = 'failed' AND error LIKE 'The server could not score%'"
    )
