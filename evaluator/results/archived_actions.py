"""Streams recorded actions from an episode archive, so that memory use is independent of the archive's size."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

type ArchiveOpener = Callable[[], AbstractContextManager[IO[bytes]]]

_CHUNK_BYTES = 1 << 18


class ArchivedActions(Sequence[bytes]):
    """Each episode's actions. Every access decompresses from the start, so iterate to read several episodes."""

    def __init__(self, open_archive: ArchiveOpener, episode_count: int) -> None:
        self._open_archive, self._episode_count = open_archive, episode_count

    def __len__(self) -> int:
        return self._episode_count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        with self._open_stream() as (stream, sizes):
            size, offset = int(sizes[index]), int(sizes[:index].sum())
            for start in range(0, offset, _CHUNK_BYTES):  # `seek` would decompress 16 MB at a time.
                stream.read(min(_CHUNK_BYTES, offset - start))
            return stream.read(size)

    def __iter__(self) -> Iterator[bytes]:
        with self._open_stream() as (stream, sizes):
            yield from map(stream.read, sizes.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[IO[bytes], np.ndarray]]:
        """Yield the concatenated actions, and each episode's size in bytes."""
        with self._open_archive() as file, ZipFile(file) as archive:
            # 0.1.0 stored every step, as one byte.
            sizes_name = "action_bytes.npy" if "action_bytes.npy" in archive.namelist() else "steps.npy"
            with archive.open(sizes_name) as member:
                sizes = np.lib.format.read_array(member)
            with io.BufferedReader(archive.open("actions.npy"), _CHUNK_BYTES) as stream:  # type: ignore[type-var]
                np.lib.format.read_magic(stream)
                np.lib.format.read_array_header_1_0(stream)
                yield stream, sizes
