"""Opens a binary column as a seekable file, so that reading a part of a large value loads only that part."""

import io
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from sqlalchemy import func, select
from sqlalchemy.orm import Session, object_session

from gridarena.server.storage.models.base import Record

_BUFFER_BYTES = 1 << 18


@contextmanager
def open_blob(record: Record, column_name: str) -> Iterator[IO[bytes]]:
    """Open a column of `record`, which must be in a session. Do not commit that session while the file is open."""
    db, model = cast(Session, object_session(record)), type(record)
    db.flush()
    connection = db.connection().connection.driver_connection
    if isinstance(connection, sqlite3.Connection):  # SQLite's substr() loads the whole value.
        with connection.blobopen(model.__tablename__, column_name, record.id, readonly=True) as blob:
            reader = _RangeReader(len(blob), lambda start, end: cast(bytes, blob[start:end]))
            yield io.BufferedReader(reader, _BUFFER_BYTES)
        return
    column, is_record = getattr(model, column_name), model.id == record.id

    def read_range(start: int, end: int) -> bytes:
        return db.scalars(select(func.substr(column, start + 1, end - start)).where(is_record)).one()

    size = db.scalars(select(func.length(column)).where(is_record)).one()
    yield io.BufferedReader(_RangeReader(size, read_range), _BUFFER_BYTES)


class _RangeReader(io.RawIOBase):
    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._size, self._read_range, self._position = size, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        byte_count = max(0, min(len(buffer), self._size - self._position))
        if byte_count:
            buffer[:byte_count] = self._read_range(self._position, self._position + byte_count)
            self._position += byte_count
        return byte_count
