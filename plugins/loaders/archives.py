"""Zip archives, validated before any member is extracted. Most of torch's formats are zip archives."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from gridarena.plugins.checkpoint import MAX_UNPACKED_BYTES, Checkpoint, create_damaged_file_error, is_unsafe_path
from gridarena.plugins.errors import CheckpointError

_MAX_MEMBERS = 20_000
_DIRECTORY_ENTRY = b"PK\x01\x02"


class Archive:
    def __init__(self, name: str, content: bytes) -> None:
        self.name = name
        # Listing a million members would itself take seconds.
        if len(content) > 46 * _MAX_MEMBERS and content.count(_DIRECTORY_ENTRY) > _MAX_MEMBERS:
            raise CheckpointError(f"{name} holds over {_MAX_MEMBERS:,} files.")
        with self._translate_errors():
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        members = self._zip.infolist()
        # In a truncated archive, zipfile may find the central directory of a nested zip instead.
        if min((member.header_offset for member in members), default=0):
            raise create_damaged_file_error(name, "zip archive")
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise CheckpointError(f"{name} unpacks to over {MAX_UNPACKED_BYTES >> 20} MB.")
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            path = member.filename.replace("\\", "/")
            if is_unsafe_path(path):
                raise CheckpointError(f"{name} holds a path that points outside it: {path[:200]!r}.")
            if not path.endswith("/") and not path.startswith("__MACOSX/"):
                self.members[path] = member

    def read(self, path: str) -> bytes:
        member = self.members[path]
        # Only these two methods unpack no more than the size that the member states.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise CheckpointError(f"{self.name} is encrypted or unusually compressed. Make a plain zip of it.")
        with self._translate_errors(), self._zip.open(member) as file:
            return file.read(member.file_size)

    def find_directory(self, *paths: str) -> str | None:
        """Return the top-level directory that contains all of `paths`: "" for the root, and None if there is none."""
        directories = dict.fromkeys(["", *(path.partition("/")[0] + "/" for path in self.members)])
        return next(
            (directory for directory in directories if all(directory + path in self.members for path in paths)), None
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OverflowError) as error:
            raise create_damaged_file_error(self.name, "zip archive") from error


def open_archive(checkpoint: Checkpoint) -> Archive | None:
    return checkpoint.parse_once(_parse_archive)


def has_archive_members(checkpoint: Checkpoint, *paths: str) -> bool:
    archive = open_archive(checkpoint)
    return archive is not None and archive.find_directory(*paths) is not None


def _parse_archive(checkpoint: Checkpoint) -> Archive | None:
    is_zip = checkpoint.head.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    return Archive(checkpoint.name, checkpoint.path.read_bytes()) if is_zip else None
