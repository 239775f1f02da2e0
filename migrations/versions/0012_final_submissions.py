"""What decides a team's final submission: failed private runs, lost results, staff uploads and moves.

A challenge that has closed keeps its published results, so none of its submissions is flagged.
"""

from datetime import UTC, datetime
from itertools import groupby

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_OF_UNCLOSED_CHALLENGE = "challenge_id IN (SELECT id FROM challenges WHERE closes_at IS NULL OR closes_at >= :now)"
_FLAG_PRIVATE_FAILURES = f"""
    UPDATE submissions SET failed_in_private = true WHERE {_OF_UNCLOSED_CHALLENGE} AND id IN (
        SELECT runs.submission_id FROM runs
        JOIN suites ON suites.id = runs.suite_id
        JOIN challenges ON challenges.id = suites.challenge_id AND challenges.version = suites.version
        WHERE suites.private AND runs.state = 'failed' AND NOT runs.is_servers_fault
    )"""
_FLAG_LOST_RESULTS = f"""
    UPDATE submissions SET is_result_lost = true
    WHERE {_OF_UNCLOSED_CHALLENGE} AND pruned AND status = 'cancelled' AND id IN (SELECT submission_id FROM scores)"""
_FALLBACK_CANDIDATES = """
    SELECT sub.id, sub.team_id, sub.penalty, private_score.figure FROM submissions AS sub
    JOIN challenges ON challenges.id = sub.challenge_id
    JOIN teams ON teams.id = sub.team_id
    JOIN scores AS public_score ON public_score.submission_id = sub.id
        AND public_score.version = challenges.version AND NOT public_score.private
    LEFT JOIN scores AS private_score ON private_score.submission_id = sub.id
        AND private_score.version = challenges.version AND private_score.private
    WHERE sub.hidden IS NULL AND sub.penalty IS NOT NULL AND NOT sub.failed_in_private AND teams.disqualified IS NULL
        AND teams.id IN (SELECT team_id FROM members)
        AND teams.id IN (SELECT team_id FROM submissions WHERE failed_in_private)
        AND teams.id NOT IN (SELECT team_id FROM standings WHERE board = 'final')
    ORDER BY sub.team_id, sub.chosen DESC, public_score.figure - sub.penalty * abs(public_score.figure) DESC,
        sub.created_at, sub.id"""
_ADD_STANDING = """
    INSERT INTO standings (team_id, board, challenge_id, submission_id, score, arrived_at)
    SELECT team_id, 'final', challenge_id, id, :score, created_at FROM submissions WHERE id = :id"""
_AWAIT_RUNS = "UPDATE runs SET lane = 'final' WHERE submission_id = :id AND lane = 'private'"


def upgrade() -> None:
    for name in ("by_staff", "failed_in_private", "is_result_lost"):
        op.add_column("submissions", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    for name in ("chosen_at", "charged_at"):
        op.add_column("submissions", sa.Column(name, sa.DateTime(), nullable=True))
    _create_tables()
    now = sa.bindparam("now", datetime.now(UTC).replace(tzinfo=None), type_=sa.DateTime())
    for statement in (_FLAG_PRIVATE_FAILURES, _FLAG_LOST_RESULTS):
        op.execute(sa.text(statement).bindparams(now))
    _apply_fallbacks()


def _make_reference(table: str, column: str, target: str, on_delete: str, *, nullable: bool = False) -> sa.Column:
    foreign_key = sa.ForeignKey(f"{target}.id", name=f"fk_{table}_{column}", ondelete=on_delete)
    return sa.Column(column, sa.Integer(), foreign_key, nullable=nullable)


def _create_tables() -> None:
    op.create_table(
        table := "saved_choices",
        sa.Column("id", sa.Integer(), nullable=False),
        _make_reference(table, "challenge_id", "challenges", "CASCADE"),
        sa.Column("member_ids", sa.JSON(), nullable=False),
        _make_reference(table, "submission_id", "submissions", "CASCADE", nullable=True),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=f"pk_{table}"),
    )
    op.create_table(
        table := "disqualification_overrides",
        _make_reference(table, "challenge_id", "challenges", "CASCADE"),
        _make_reference(table, "user_id", "users", "CASCADE"),
        sa.Column("is_disqualified", sa.Boolean(), nullable=False),
        _make_reference(table, "team_id", "teams", "SET NULL", nullable=True),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("challenge_id", "user_id", name=f"pk_{table}"),
    )


def _apply_fallbacks() -> None:
    connection = op.get_bind()
    for _, candidates in groupby(connection.execute(sa.text(_FALLBACK_CANDIDATES)).all(), lambda row: row.team_id):
        fallback = next(candidates)
        if fallback.figure is None:
            connection.execute(sa.text(_AWAIT_RUNS), {"id": fallback.id})
        else:
            score = round(fallback.figure - fallback.penalty * abs(fallback.figure), 12)
            connection.execute(sa.text(_ADD_STANDING), {"id": fallback.id, "score": score})
