"""The declarative base and its column types, the site's key-value table, tombstones and the audit log."""

from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import JSON, CheckConstraint, DateTime, Dialect, Double, MetaData, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


def utc_now() -> datetime:
    return datetime.now(UTC)


class _UtcTime(TypeDecorator[datetime]):
    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class _AnyText(TypeDecorator[str]):
    """Replaces NUL and lone surrogates, which an agent may print and the databases reject."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


def create_enum_constraint(column: str, values: tuple[str, ...]) -> CheckConstraint:
    return CheckConstraint(f"{column} IN {values}", name=f"known_{column}")


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {datetime: _UtcTime, str: _AnyText, float: Double, dict[str, Any]: JSON}
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
        }
    )


class Record(Base):
    __abstract__ = True

    id: Mapped[int] = mapped_column(primary_key=True, sort_order=-1)
    created_at: Mapped[datetime] = mapped_column(default=utc_now)


class SiteValue(Base):
    """A site-wide value: the cookie signing key, the URL that was last served, or the site's plugins."""

    __tablename__ = "site_values"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Tombstone(Base):
    """One deletion of a stored file. `storage.tombstones` describes the protocol."""

    __tablename__ = "tombstones"

    token: Mapped[str] = mapped_column(primary_key=True)
    digest_prefix: Mapped[str] = mapped_column(index=True)
    """A whole digest would identify an erased file. A collision only makes an upload repeat its put."""
    created_at: Mapped[datetime] = mapped_column(default=utc_now, index=True)
    is_finished: Mapped[bool] = mapped_column(default=False)


class Action(Record):
    """An audit log entry."""

    __tablename__ = "actions"

    actor: Mapped[str]
    actor_id: Mapped[int | None]
    """The actor's user id. None for the command line."""
    challenge: Mapped[str | None]
    course: Mapped[str | None]
    text: Mapped[str]
    subject_ids: Mapped[list[int] | None] = mapped_column(JSON(none_as_null=True))
    """The ids of the users whom it is about. None if an earlier release wrote it and they are not known."""
