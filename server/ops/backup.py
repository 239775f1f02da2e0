"""Backup, restore and migration to other services. Each copies an installation into an empty one."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, delete, func, select, text

from gridarena.server.competition.pruning import select_used_digests
from gridarena.server.errors import ApiError, Conflict, NotFound
from gridarena.server.jobs import leases, run_queue
from gridarena.server.settings import Settings, load_settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import SQLITE_FILE
from gridarena.server.storage.files import compute_digest
from gridarena.server.storage.models import Base, Challenge, Run, SiteValue, Tombstone, User, WorkerRecord

_MAX_MISS_COUNT = 5


def create_backup(source: AppContext, directory: Path) -> None:
    """Create `directory` atomically, as a data directory with SQLite, whichever database `source` uses."""
    if directory.exists():
        raise Conflict(f"{directory} exists. Name a new directory for the backup.")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary:
        target = _open_directory(Path(temporary) / "backup")
        _copy_installation(source, target)
        target.engine.dispose()
        target.settings.data.rename(directory)


def restore_backup(directory: Path, target: AppContext) -> None:
    if not (directory / SQLITE_FILE).is_file():
        raise NotFound(f"{directory} is not a backup: it has no {SQLITE_FILE}.")
    # An older backup needs a schema migration, so a copy of its database is opened.
    with tempfile.TemporaryDirectory(dir=target.scratch) as scratch:
        for path in directory.glob(f"{SQLITE_FILE}*"):
            shutil.copyfile(path, Path(scratch) / path.name)
        (Path(scratch) / "files").symlink_to(directory.resolve() / "files")
        source = _open_directory(Path(scratch))
        source.upgrade_database()
        _copy_installation(source, target)
        source.engine.dispose()


def move_installation(source: AppContext, database_url: str, storage_url: str | None) -> None:
    overrides = {"database_url": database_url, "storage_url": storage_url or source.settings.storage_url}
    with source.open_session() as db:
        if run_queue.get_active_workers(db):
            raise Conflict("Workers are running. Stop the server first, or later uploads would not be copied.")
    _copy_installation(source, AppContext(load_settings(**dict(source.settings) | overrides)))


def _open_directory(directory: Path) -> AppContext:
    return AppContext(Settings(data=directory, database_url=None, storage_url=None, broker_url=None))


def _copy_installation(source: AppContext, target: AppContext) -> None:
    target.upgrade_database()
    with target.open_session() as db, source.engine.connect() as snapshot:
        if db.scalar(select(User.id).limit(1)) or db.scalar(select(Challenge.id).limit(1)):
            raise Conflict(f"The database at {target.engine.url} is in use. Give a new, empty one.")
        db.release()
        _begin_complete_snapshot(source, target, snapshot)
        with db.begin_write():
            _copy_rows(snapshot, db.connection())
            for run in db.scalars(select(Run).where(Run.state == "running")).all():
                leases.release_run(db, leases.Lease.from_run(run))


def _begin_complete_snapshot(source: AppContext, target: AppContext, snapshot: Connection) -> None:
    """Leave `snapshot` in a read transaction whose files are all in `target`.

    It takes no lock, so a file may be deleted before it is copied. The next snapshot then no longer refers to it.
    """
    digests = set(snapshot.scalars(select_used_digests()))
    snapshot.rollback()
    copied = _copy_files(source, target, digests)  # Most files are copied first, to keep the transaction short.
    miss_counts: Counter[str] = Counter()
    is_sqlite = source.engine.name == "sqlite"
    while True:
        snapshot.execute(text("BEGIN" if is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
        digests = set(snapshot.scalars(select_used_digests()))
        copied |= _copy_files(source, target, digests - copied)
        if digests <= copied:
            return
        snapshot.rollback()
        miss_counts.update(digests - copied)
        [(digest, miss_count)] = miss_counts.most_common(1)
        if miss_count == _MAX_MISS_COUNT:
            raise ApiError(f"The stored file {digest} is missing. Restore it from an earlier backup.")


def _copy_files(source: AppContext, target: AppContext, digests: Iterable[str]) -> set[str]:
    """Return the digests that were copied. A missing file is skipped."""
    copied = set()
    for digest in digests:
        with suppress(FileNotFoundError), source.store.open(digest) as content:
            if compute_digest(content) != digest:
                raise ApiError(f"The stored file {digest} is damaged: its content no longer has that SHA-256.")
            if not target.store.has(digest, content.seek(0, os.SEEK_END)):
                target.store.put(digest, content)
            copied.add(digest)
    return copied


def _copy_rows(source: Connection, target: Connection) -> None:
    target.execute(delete(SiteValue))
    for table in Base.metadata.sorted_tables:
        if table in (WorkerRecord.__table__, Tombstone.__table__):
            continue
        for rows in source.execution_options(yield_per=200).execute(table.select()).mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
        if target.engine.name == "postgresql" and "id" in table.c:
            target.execute(select(func.setval(func.pg_get_serial_sequence(table.name, "id"), func.max(table.c.id))))
