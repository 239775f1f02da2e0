"""A run's private directory: it holds the upload, and is the only one in which the run can write."""

import errno
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gridarena.evaluator.sandbox.resources import MAX_SCRATCH_ENTRIES
from gridarena.plugins.checkpoint import MAX_UNPACKED_BYTES, MAX_UNPACKED_FILES, is_unsafe_path
from gridarena.plugins.errors import CheckpointError, SandboxError


class RunDirectory:
    """Names and sizes are untrusted. A run can create no links, so a path in this directory never leads out of it."""

    def __init__(self, path: Path) -> None:
        self.path, self._file_count = path.resolve(), 0
        self.bytes_left = MAX_UNPACKED_BYTES
        self._upload_paths: set[Path] = set()
        self._upload_bytes, self._previous_state = 0, 0

    def copy_upload(self, source: Path) -> Path:
        path = shutil.copyfile(source, self.path / f"upload-{len(self._upload_paths)}")
        self._upload_paths.add(path)
        self._upload_bytes += path.stat().st_size
        return path

    def write_file(self, name: str, content: bytes | bytearray) -> Path:
        """Store one member of an archive."""
        relative = PurePosixPath(name)
        if is_unsafe_path(name) or not 0 < len(relative.parts) <= 16 or "\\" in name:
            raise CheckpointError(f"The archive's path {name[:200]!r} points outside it, or is nested too deeply.")
        self._file_count += 1
        self.bytes_left -= len(content)
        if self._file_count > MAX_UNPACKED_FILES or self.bytes_left < 0:
            raise CheckpointError(
                f"The archive unpacks to over {MAX_UNPACKED_FILES} files or {MAX_UNPACKED_BYTES >> 20} MB."
            )
        path = self.path / "unpacked" / relative
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            os.utime(path, (0, time.time()))  # The access time then shows whether the agent opens it.
        except (ValueError, OSError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise SandboxError(f"The archive cannot be unpacked: {error}") from error
            raise CheckpointError(f"The archive's path {name[:200]!r} is invalid or clashes with another.") from error
        self._upload_paths.update([path, *path.parents[: len(relative.parts)]])
        self._upload_bytes += len(content)
        return path

    def exceeds_scratch_limit(self, pid: int, max_bytes: int) -> bool:
        """Return whether process `pid` has stored more than `max_bytes` or `MAX_SCRATCH_ENTRIES` beside its upload.

        A size limit on a directory needs a mount, and so root. A deleted file counts while it is still open or mapped.
        """
        max_entries = len(self._upload_paths) + MAX_SCRATCH_ENTRIES
        try:
            sizes, state = self._scan_entries(max_entries)
        except OSError:  # The directories are nested beyond the maximum length of a path.
            return True
        deleted_sizes = self._scan_deleted_files(pid)
        sizes |= deleted_sizes
        # The list of mappings is long, and can gain a deleted file only through a deletion or a close.
        previous_state, self._previous_state = self._previous_state, hash((state, *deleted_sizes))
        is_unmeasurable = previous_state != self._previous_state and self._has_unmeasurable_file(pid)
        return is_unmeasurable or len(sizes) > max_entries or sum(sizes.values()) - self._upload_bytes > max_bytes

    def _scan_entries(self, max_entries: int) -> tuple[dict[int, int], int]:
        """Return each entry's size by inode, and a hash of the directories' modification times."""
        sizes, pending, times = dict[int, int](), [str(self.path)], []
        while pending and len(sizes) <= max_entries:
            # The run may be replacing any entry.
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory := pending.pop()) as entries:
                times.append(Path(directory).stat().st_mtime_ns)
                for entry in entries:
                    with suppress(FileNotFoundError):
                        sizes[entry.inode()] = 0 if entry.is_dir() else entry.stat().st_size
                        pending.extend([entry.path] * entry.is_dir())
        return sizes, hash(tuple(times))

    def _scan_deleted_files(self, pid: int) -> dict[int, int]:
        """Return the size of each deleted file that the process has open, by inode."""
        sizes, prefix = {}, f"{self.path}/"
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:  # The process may have exited.
            for descriptor in descriptors:
                with suppress(OSError):
                    if os.readlink(descriptor).startswith(prefix) and not (status := descriptor.stat()).st_nlink:  # noqa: PTH115
                        sizes[status.st_ino] = status.st_size
        return sizes

    def _has_unmeasurable_file(self, pid: int) -> bool:
        """Return whether a file is deleted and closed but still mapped, so that only root could read its size."""

        def list_deleted_mappings() -> set[int]:
            pattern = rb" (\d+) +" + re.escape(bytes(self.path)) + rb"/.* \(deleted\)\n"
            with suppress(OSError):
                return set(map(int, re.findall(pattern, Path(f"/proc/{pid}/maps").read_bytes())))
            return set()

        # Read twice, since a file may be unmapped and closed in between.
        closed_files = list_deleted_mappings()
        return bool(closed_files and (closed_files - self._scan_deleted_files(pid).keys()) & list_deleted_mappings())
