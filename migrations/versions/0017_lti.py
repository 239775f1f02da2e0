"""LTI 1.3: platforms, linked courses, identities, assignments, marks and nonces."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"


def upgrade() -> None:
    op.add_column("tokens", sa.Column("lti_identity_id", sa.Integer()))
    _create_record_table(
        "lti_platforms",
        *_create_text_columns("name", "issuer", "client_id", "deployment_ids", "authorization_url", "token_url"),
        *_create_text_columns("key_set_url", "token_audience", "extra_origins"),
        sa.UniqueConstraint("issuer", "client_id", name="uq_lti_platforms_issuer_client_id"),
    )
    _create_record_table(
        "lti_links",
        _create_foreign_key("lti_links", "course_id", "courses"),
        _create_foreign_key("lti_links", "platform_id", "lti_platforms"),
        *_create_text_columns("deployment_id", "context_id", "title"),
        sa.Column("memberships_url", sa.Text()),
        sa.Column("line_items_url", sa.Text()),
        sa.Column("grade_scopes", sa.JSON(), nullable=False),
        sa.UniqueConstraint("course_id", name="uq_lti_links_course_id"),
        sa.UniqueConstraint(
            "platform_id", "deployment_id", "context_id", name="uq_lti_links_platform_id_deployment_id_context_id"
        ),
    )
    _create_record_table(
        "lti_identities",
        _create_foreign_key("lti_identities", "link_id", "lti_links"),
        _create_foreign_key("lti_identities", "user_id", "users"),
        *_create_text_columns("subject"),
        sa.UniqueConstraint("link_id", "subject", name="uq_lti_identities_link_id_subject"),
        sa.UniqueConstraint("user_id", "link_id", name="uq_lti_identities_user_id_link_id"),
    )
    _create_record_table(
        "lti_assignments",
        _create_foreign_key("lti_assignments", "link_id", "lti_links"),
        _create_foreign_key("lti_assignments", "challenge_id", "challenges"),
        *_create_text_columns("line_item_url", "label"),
        sa.Column("is_released", sa.Boolean(), nullable=False),
        sa.UniqueConstraint("link_id", "line_item_url", name="uq_lti_assignments_link_id_line_item_url"),
    )
    op.create_table(
        "lti_marks",
        _create_foreign_key("lti_marks", "assignment_id", "lti_assignments"),
        _create_foreign_key("lti_marks", "identity_id", "lti_identities"),
        sa.Column("score", sa.Double(), nullable=False),
        sa.Column("maximum", sa.Double(), nullable=False),
        sa.Column("sent_at", sa.DateTime()),
        sa.Column("failure_count", sa.Integer(), nullable=False),
        sa.Column("retry_at", sa.DateTime()),
        sa.Column("error", sa.Text()),
        sa.PrimaryKeyConstraint("assignment_id", "identity_id", name="pk_lti_marks"),
    )
    op.create_table(
        "lti_nonces",
        *_create_text_columns("value"),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("value", name="pk_lti_nonces"),
    )


def _create_record_table(name: str, *items: sa.Column | sa.Constraint) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        *items,
        sa.PrimaryKeyConstraint("id", name=f"pk_{name}"),
        sqlite_autoincrement=True,
    )


def _create_text_columns(*names: str) -> list[sa.Column]:
    return [sa.Column(name, sa.Text(), nullable=False) for name in names]


def _create_foreign_key(table: str, column: str, parent: str) -> sa.Column:
    return sa.Column(column, sa.Integer(), sa.ForeignKey(f"{parent}.id", name=f"fk_{table}_{column}"), nullable=False)
