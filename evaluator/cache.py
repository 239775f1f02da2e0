"""The cache directory, for data that can be regenerated: suites, solutions and compiled kernels."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 4


def get_cache_directory() -> Path:
    return Path(os.environ.get("GRIDARENA_CACHE") or platformdirs.user_cache_dir("gridarena"))


def read_cached(name: str | Path) -> bytes | None:
    """Return what `write_cached` stored, or None if the file is missing or does not match its checksum."""
    with suppress(OSError), (get_cache_directory() / name).open("rb") as file:
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        return content if checksum == _compute_checksum(content) else None
    return None


def write_cached(name: str | Path, content: bytes) -> None:
    """Write the file atomically, after a checksum. Errors are ignored, since an unwritable cache only costs time."""
    path = get_cache_directory() / name
    temporary_path = path.with_name(f"{os.urandom(8).hex()}.part")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("xb") as file:
                file.writelines([_compute_checksum(content), content])
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _compute_checksum(content: bytes) -> bytes:
    """Inverted, so that a file of zeros does not verify as empty content."""
    return (zlib.crc32(content) ^ 0xFFFFFFFF).to_bytes(_CHECKSUM_BYTES)
