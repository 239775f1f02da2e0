"""Content-addressed storage of uploaded files, by SHA-256 digest."""

import hashlib
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Protocol

_DIGEST = re.compile("[0-9a-f]{64}")
_ABANDONED_AFTER_SECONDS = 24 * 3600
MAX_REMOTE_CALLS = 100
"""The number of threads per process that may wait for a remote store. A further call fails immediately."""
_SOCKET_TIMEOUT_SECONDS = 10
_ATTEMPT_COUNT = 2
_MIN_PUT_BYTES_PER_SECOND = 250_000
RESERVED_BYTES = 64_000_000
"""The free space that uploads leave, so that the database can still record results and deletions."""
_PROBE_BYTES = 1 << 16


def compute_digest(content: IO[bytes]) -> str:
    content.seek(0)
    return hashlib.file_digest(content, "sha256").hexdigest()  # type: ignore[call-overload]


class Store(Protocol):
    """Never call it inside `begin_write()`: a store that hangs would block every write."""

    def put(self, digest: str, content: IO[bytes]) -> None:
        """Store `content`, and return once it is durable."""

    def has(self, digest: str, size: int) -> bool:
        """`size` must match too: some S3 servers, such as SeaweedFS, keep an empty object after an aborted upload."""

    def open(self, digest: str) -> IO[bytes]: ...
    def delete(self, digest: str) -> None: ...
    def iter_digests(self) -> Iterator[str]: ...
    def get_local_path(self, digest: str, scratch: Path) -> Path:
        """Return a local path of the file. A remote file is downloaded into `scratch`, and its digest is verified."""


class DiskStore:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory

    def put(self, digest: str, content: IO[bytes]) -> None:
        content.seek(0)
        with tempfile.NamedTemporaryFile(dir=self._directory, suffix=".part", delete=False) as partial:
            try:
                shutil.copyfileobj(content, partial)
                partial.flush()
                os.fsync(partial.fileno())
                Path(partial.name).replace(self._directory / digest)
            finally:
                Path(partial.name).unlink(missing_ok=True)
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def has(self, digest: str, size: int) -> bool:
        with suppress(FileNotFoundError):
            return (self._directory / digest).stat().st_size == size
        return False

    def open(self, digest: str) -> IO[bytes]:
        return (self._directory / digest).open("rb")

    def delete(self, digest: str) -> None:
        (self._directory / digest).unlink(missing_ok=True)

    def iter_digests(self) -> Iterator[str]:
        """Also yield the partial files of killed processes, so that pruning removes them."""
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                is_abandoned = path.suffix == ".part" and path.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS
                if is_abandoned or _DIGEST.fullmatch(path.name):
                    yield path.name

    def get_local_path(self, digest: str, scratch: Path) -> Path:
        return (self._directory / digest).resolve(strict=True)


class StoreUnavailableError(OSError):
    """An outage of the whole store, as opposed to a missing or corrupt file."""


def check_free_space(directory: Path, size: int = 0) -> None:
    """Raise `StoreUnavailableError` unless `directory` is writable, and has `RESERVED_BYTES` free besides `size`."""
    try:
        free_bytes = shutil.disk_usage(directory).free
        # Only a write detects a quota, a lack of inodes or a read-only file system.
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        raise StoreUnavailableError(f"cannot write to {directory}: {error.strerror}") from error
    if free_bytes < RESERVED_BYTES + size:
        raise StoreUnavailableError(
            f"the disk of {directory} is full: {free_bytes / 1e6:.0f} MB are free, "
            f"and {(RESERVED_BYTES + size) / 1e6:.0f} MB are required"
        )


class RemoteStore:
    """An object store, accessed through fsspec."""

    def __init__(self, url: str) -> None:
        from fsspec import get_filesystem_class

        protocol, _, self._root = url.rstrip("/").partition("://")
        self._filesystem_class = get_filesystem_class(protocol)
        self._call_slots = threading.BoundedSemaphore(MAX_REMOTE_CALLS)

    def put(self, digest: str, content: IO[bytes]) -> None:
        content.seek(0)
        data = content.read()
        # The socket timeouts do not cover sending the request's body.
        timeout = _ATTEMPT_COUNT * _SOCKET_TIMEOUT_SECONDS + len(data) / _MIN_PUT_BYTES_PER_SECOND
        self._call("pipe_file", digest, data, timeout=timeout)

    def has(self, digest: str, size: int) -> bool:
        with suppress(FileNotFoundError):
            return self._call("size", digest) == size
        return False

    def open(self, digest: str) -> IO[bytes]:
        return self._call("open", digest)

    def delete(self, digest: str) -> None:
        with suppress(FileNotFoundError):
            self._call("rm_file", digest)

    def iter_digests(self) -> Iterator[str]:
        names = (path.rpartition("/")[2] for path in self._call("find", "", 1))
        return filter(_DIGEST.fullmatch, names)

    def get_local_path(self, digest: str, scratch: Path) -> Path:
        self._call("get_file", digest, str(scratch / digest))
        with (scratch / digest).open("rb") as copy:
            if compute_digest(copy) != digest:
                raise OSError(f"the stored file {digest} is damaged")
        return scratch / digest

    @cached_property
    def _filesystem(self) -> Any:
        """Created lazily, because it is not fork-safe."""
        config = {
            "connect_timeout": _SOCKET_TIMEOUT_SECONDS,
            "read_timeout": _SOCKET_TIMEOUT_SECONDS,
            "retries": {"total_max_attempts": 1},  # Those of s3fs would multiply those of botocore.
            "max_pool_connections": MAX_REMOTE_CALLS,  # Waiting for a pooled connection has no timeout.
        }
        filesystem = self._filesystem_class(use_listings_cache=False, skip_instance_cache=True, config_kwargs=config)
        filesystem.retries = _ATTEMPT_COUNT
        return filesystem

    def _call(self, operation: str, name: str, *arguments: object, **options: object) -> Any:
        if not self._call_slots.acquire(blocking=False):
            raise StoreUnavailableError(f"the file store at {self._root} has {MAX_REMOTE_CALLS} unanswered requests")
        try:
            return getattr(self._filesystem, operation)(f"{self._root}/{name}", *arguments, **options)
        except FileNotFoundError:
            raise
        except Exception as error:  # Each backend raises its own exception types.
            raise StoreUnavailableError(f"the file store at {self._root} failed: {error!r}") from error
        finally:
            self._call_slots.release()
