"""Orders the uploads and deletions of one digest, although neither calls the file store under the write lock.

A deleter adds a tombstone in the transaction that finds the file unused, deletes the file, and marks the tombstone as
finished. An upload commits only if every tombstone of its digests was finished before its put began.
"""

import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta

from sqlalchemy import delete, select, update

from gridarena.server.storage.database import Db
from gridarena.server.storage.files import Store, StoreUnavailableError
from gridarena.server.storage.models import Tombstone, utc_now

DELETION_LEASE = timedelta(minutes=2)
"""An older tombstone counts as finished: its deleter was killed, or its request to the store timed out."""
_RETENTION = timedelta(days=1)
"""It must exceed the duration of any put."""
_RETRY_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.05
_PREFIX_LENGTH = 8


def delete_file(db: Db, store: Store, digest: str, is_used: Callable[[], object]) -> None:
    """Delete `digest`, unless `is_used()` is true under the write lock. Call it outside `begin_write()`."""
    token = secrets.token_hex(16)
    with db.begin_write():
        if is_used():
            return
        db.execute(delete(Tombstone).where(Tombstone.created_at < utc_now() - _RETENTION))
        db.add(Tombstone(token=token, digest_prefix=digest[:_PREFIX_LENGTH]))
    try:
        store.delete(digest)
    except OSError as error:
        if not isinstance(error, StoreUnavailableError):  # A remote store may still execute a request that timed out.
            _finish_tombstone(db, token)
        raise
    _finish_tombstone(db, token)


@contextmanager
def begin_write_after_put(db: Db, digests: Collection[str], put_files: Callable[[], None]) -> Iterator[None]:
    """Call `put_files` outside the write lock, and open a write transaction in which all `digests` are in the store.

    Raises:
        StoreUnavailableError: Deletions of these digests did not finish within `_RETRY_TIMEOUT_SECONDS`.
    """
    deadline = None
    while True:
        is_finished_by_token = _read_tombstones(db, digests)
        db.release()
        if all(is_finished_by_token.values()):
            put_files()
            with db.begin_write():
                if _read_tombstones(db, digests).keys() <= is_finished_by_token.keys():
                    yield
                    return
        deadline = deadline or time.monotonic() + _RETRY_TIMEOUT_SECONDS
        if time.monotonic() > deadline:
            raise StoreUnavailableError(f"a deletion of one of the files {', '.join(digests)} has not finished")
        time.sleep(_POLL_SECONDS)


def _finish_tombstone(db: Db, token: str) -> None:
    with db.begin_write():
        db.execute(update(Tombstone).filter_by(token=token).values(is_finished=True))


def _read_tombstones(db: Db, digests: Collection[str]) -> dict[str, bool]:
    """Map the token of each tombstone of `digests` to whether it counts as finished."""
    is_finished = Tombstone.is_finished | (Tombstone.created_at < utc_now() - DELETION_LEASE)
    prefixes = [digest[:_PREFIX_LENGTH] for digest in digests]
    return dict(db.execute(select(Tombstone.token, is_finished).where(Tombstone.digest_prefix.in_(prefixes))).all())
