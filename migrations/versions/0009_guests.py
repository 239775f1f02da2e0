"""A member who entered a public challenge without a roster or a join code is a guest."""

import tomllib

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

# No earlier revision records how a member entered. A member of a public challenge who is not its course's student
# becomes a guest if another roster has the account, or if the challenge has never had a roster or a join code.
_MARK_GUESTS = """
UPDATE {table} SET is_guest = true
WHERE challenge_id = :challenge_id AND roster_team IS NULL
AND user_id NOT IN (SELECT user_id FROM students WHERE course_id = :course_id)
AND (
    :has_no_roster
    OR user_id IN (SELECT user_id FROM students)
    OR user_id IN (SELECT user_id FROM members WHERE challenge_id IN :other_private_ids)
    OR user_id IN (SELECT user_id FROM removals WHERE challenge_id IN :other_private_ids)
)
"""


def upgrade() -> None:
    connection = op.get_bind()
    challenges = connection.execute(sa.text("SELECT id, slug, course_id, source FROM challenges")).all()
    public = [row for row in challenges if tomllib.loads(row.source).get("visibility") == "public"]
    is_roster_action = "text LIKE 'Imported a roster%' OR text = 'Made a new join code'"
    actions = connection.execute(sa.text(f"SELECT challenge, course FROM actions WHERE {is_roster_action}")).all()
    course_slugs = {row.id: row.slug for row in connection.execute(sa.text("SELECT id, slug FROM courses"))}
    for table in ("members", "removals"):
        op.add_column(table, sa.Column("is_guest", sa.Boolean(), nullable=False, server_default=sa.false()))
        statement = sa.text(_MARK_GUESTS.format(table=table)).bindparams(
            sa.bindparam("other_private_ids", expanding=True, type_=sa.Integer())
        )
        for row in public:
            # A student whom a course removed has no row in `students`, but is still that course's.
            roster_actions = {(row.slug, None), (None, table == "removals" and course_slugs.get(row.course_id))}
            parameters = {
                "challenge_id": row.id,
                "course_id": row.course_id or 0,
                "has_no_roster": roster_actions.isdisjoint(map(tuple, actions)),
                "other_private_ids": [
                    other.id
                    for other in challenges
                    if other not in public and (row.course_id is None or other.course_id != row.course_id)
                ],
            }
            connection.execute(statement, parameters)
