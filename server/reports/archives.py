"""Writes stored files to a zip archive."""

import re
import shutil
import unicodedata
import zipfile
from collections.abc import Mapping
from itertools import count
from pathlib import PurePosixPath
from typing import IO

from gridarena.server.storage.files import Store

_MAX_NAME_BYTES = 255
_MAX_SUFFIX_LENGTH = 16
UNPORTABLE_CHARACTERS = re.compile(r'[<>:"/\\|?*]|[. ]$')
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)


def write_archive(store: Store, output: IO[bytes], texts: Mapping[str, str], digests: Mapping[str, str]) -> None:
    """Write `texts` and the stored files with `digests`. Both are keyed by the path in the archive.

    A stored file is renamed if Linux, macOS or Windows could not extract it, or would overwrite another with it.
    """
    used_keys: set[str] = set()
    with zipfile.ZipFile(output, "w") as archive:
        for path, text in texts.items():
            archive.writestr(path, text)
        for path, digest in digests.items():
            entry_path = _allocate_path(PurePosixPath(path), used_keys)
            with store.open(digest) as content, archive.open(entry_path, "w", force_zip64=True) as entry:
                shutil.copyfileobj(content, entry)


def _allocate_path(path: PurePosixPath, used_keys: set[str]) -> str:
    """Return a portable form of `path` that differs from the earlier ones in more than case and Unicode form."""
    name = UNPORTABLE_CHARACTERS.sub("_", path.name)
    if _WINDOWS_DEVICE_NAME.match(name):
        name = f"_{name}"
    suffix = PurePosixPath(name).suffix[-_MAX_SUFFIX_LENGTH:]
    stem = name.removesuffix(suffix).encode()
    indices = count(2)
    ending = suffix
    while True:
        candidate = str(path.with_name(stem[: _MAX_NAME_BYTES - len(ending.encode())].decode(errors="ignore") + ending))
        if (key := unicodedata.normalize("NFD", candidate).casefold()) not in used_keys:
            used_keys.add(key)
            return candidate
        ending = f"-{next(indices)}{suffix}"
