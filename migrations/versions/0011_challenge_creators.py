"""A challenge records its creator, who manages it while it has no course."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    with op.batch_alter_table("challenges", table_kwargs={"sqlite_autoincrement": True}) as challenges:
        challenges.add_column(sa.Column("creator_id", sa.Integer()))
        challenges.create_foreign_key("fk_challenges_creator_id", "users", ["creator_id"], ["id"], ondelete="SET NULL")
    # The log names the creator of a challenge that was created on the pages.
    op.execute(
        "UPDATE challenges SET creator_id = (SELECT min(users.id) FROM users "
        "JOIN actions ON actions.actor = users.name "
        "WHERE actions.challenge = challenges.slug AND actions.text = 'Created the challenge' "
        "AND users.role <> 'participant')"
    )
