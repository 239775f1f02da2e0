"""Database connections, the write lock, cascading deletion and migrations."""

import fcntl
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from sqlalchemy import (
    URL,
    ColumnElement,
    Engine,
    Table,
    create_engine,
    delete,
    event,
    inspect,
    make_url,
    select,
    text,
    update,
)
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from gridarena.server.errors import ApiError
from gridarena.server.storage.models import Action, Base, Challenge, Course
from gridarena.server.storage.notifications import Notifier

_log = logging.getLogger(__name__)

SQLITE_FILE, LOCK_SUFFIX = "gridarena.db", "-lock"
# The timeout releases the lock of a writer whose host has failed. PgBouncer requires it to be transaction-local.
_TAKE_WRITE_LOCK = text(
    "SELECT set_config('idle_in_transaction_session_timeout', '60s', true), "
    f"pg_advisory_xact_lock({int.from_bytes(b'arena')})"
)


def get_sqlite_url(directory: Path) -> URL:
    return URL.create("sqlite", database=str(directory / SQLITE_FILE))


def create_database_engine(address: str | URL, *, durable: bool = True) -> Engine:
    """Without `durable`, a power failure may roll back SQLite's latest commits, but each stays atomic."""
    url = make_url(address)
    if url.get_backend_name() in ("postgres", "postgresql"):
        # Behind PgBouncer each transaction may get another connection, which lacks this one's prepared statements.
        options = {"prepare_threshold": None, "connect_timeout": 10}
        return create_engine(
            url.set(drivername="postgresql+psycopg"), pool_pre_ping=True, hide_parameters=True, connect_args=options
        )
    if url.get_backend_name() != "sqlite":
        raise ApiError("The database URL must start with postgresql://. Omit it to use SQLite.")
    engine = create_engine(url, pool_size=16, max_overflow=-1, pool_use_lifo=True, hide_parameters=True)
    pragmas = f"PRAGMA busy_timeout=30000; PRAGMA foreign_keys=ON; PRAGMA synchronous={'FULL' if durable else 'NORMAL'}"
    event.listen(engine, "connect", lambda connection, _: connection.executescript(pragmas))
    return engine


def close_engine(engine: Engine) -> None:
    """Checkpoint SQLite's write-ahead log into the database file, and close all connections."""
    if engine.name == "sqlite":
        try:
            with engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        except OperationalError as error:
            _log.warning("Keep %s-wal: its commits could not be checkpointed (%s)", engine.url.database, error.orig)
    engine.dispose()


class Db(Session):
    """Reads see committed data. One lock serialises all writes, so a quota checked under it holds at the commit."""

    def __init__(self, engine: Engine, notifier: Notifier, actor: str) -> None:
        super().__init__(engine, expire_on_commit=False)
        self.engine = engine
        self.notifier = notifier
        self.actor = actor
        self.actor_id: int | None = None
        self.lti_identity_id: int | None = None
        self.lti_course_id: int | None = None
        """Set if the actor came from an LMS, which vouches for them in this course only."""
        self._after_commit: list[Callable[[], None]] | None = None

    @contextmanager
    def begin_write(self) -> Iterator[None]:
        """Run one transaction under the write lock, and expire loaded objects first. A nested call joins it."""
        if self._after_commit is not None:
            yield
            return
        callbacks: list[Callable[[], None]] = []
        self._after_commit = callbacks
        try:
            with self._lock_writes():
                self.expire_all()
                try:
                    yield
                    self.commit()
                except BaseException:
                    self.rollback()
                    raise
        finally:
            self._after_commit = None
        for callback in callbacks:
            callback()

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        if self._after_commit is None:
            raise RuntimeError("call_after_commit() must be called inside begin_write()")
        self._after_commit.append(callback)

    def release(self) -> None:
        """Return the connection to the pool before a long wait. Loaded objects are not expired."""
        self.commit()

    def compact(self) -> None:
        """Remove deleted data from SQLite's free pages and write-ahead log. PostgreSQL has autovacuum."""
        if self.engine.name == "sqlite":
            with self.begin_write():
                self.execute(text("VACUUM"))
                self.execute(text("PRAGMA wal_checkpoint(TRUNCATE)")).close()

    def log(self, scope: Challenge | Course | None, message: str, subject_ids: Iterable[int] = ()) -> None:
        """Add an audit log entry. It is exported and redacted with the data of the users in `subject_ids`."""
        fields = {"course" if isinstance(scope, Course) else "challenge": scope and scope.slug, "text": message}
        self.add(Action(actor=self.actor, actor_id=self.actor_id, subject_ids=sorted({*subject_ids}), **fields))

    @contextmanager
    def _lock_writes(self) -> Iterator[None]:
        if self.engine.name == "postgresql":
            self.execute(_TAKE_WRITE_LOCK)
            yield
            return
        # SQLite's own lock is polled with backoff, whereas flock wakes the next writer immediately.
        with Path(f"{self.engine.url.database}{LOCK_SUFFIX}").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def migrate(db: Db) -> None:
    """Upgrade the schema, in one transaction under the write lock."""
    if _is_up_to_date(db):
        return
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", str(files("gridarena.migrations")).replace("%", "%%"))
    with db.begin_write():
        if db.engine.name == "sqlite":
            # SQLite alters a table by recreating it, which foreign keys that reference it would prevent.
            db.execute(text("PRAGMA foreign_keys=OFF"))
            db.connection().connection.detach()  # Keep this connection out of the pool.
            db.execute(text("PRAGMA journal_mode=WAL"))
            db.execute(text("BEGIN"))  # The driver begins no transaction for schema changes.
        config.attributes["connection"] = db.connection()
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise ApiError(f"A newer GridArena wrote this database ({error}). Upgrade GridArena.") from None


def _is_up_to_date(db: Db) -> bool:
    """Check without importing Alembic or taking the write lock. A revision's file name begins with its id."""
    newest = max(path.name for path in (files("gridarena.migrations") / "versions").iterdir() if path.name[0].isdigit())
    has_table = inspect(db.connection()).has_table("alembic_version")
    revision = db.scalar(text("SELECT version_num FROM alembic_version")) if has_table else None
    db.release()
    return revision == newest.partition("_")[0]


def delete_cascading(db: Db, model: type[Base], condition: ColumnElement[bool]) -> None:
    """Delete the rows of `model` that match `condition`. Call it inside `begin_write()`.

    It follows the schema's foreign keys, so a new table needs no code: a nullable key is set to NULL, and any other
    referencing row is deleted. `condition` must not depend on those rows. Loaded objects are expired.
    """
    db.flush()
    _delete_rows(db, Base.metadata.tables[model.__tablename__], condition)
    db.expire_all()


def _delete_rows(db: Db, table: Table, condition: ColumnElement[bool]) -> None:
    for child in reversed(Base.metadata.sorted_tables):
        for key in child.foreign_keys:
            if key.references(table):
                is_referencing = key.parent.in_(select(key.column).where(condition).correlate(None))
                if key.parent.nullable:
                    db.execute(update(child).where(is_referencing).values({key.parent: None}))
                else:
                    _delete_rows(db, child, is_referencing)
    db.execute(delete(table).where(condition))
