"""The initial states of a suite with a kernel, each as one row of bytes."""

import hashlib
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

CHUNK_SIZE = 1024


@dataclass(frozen=True, eq=False)
class InitialStates:
    """The distinct initial states, compressed in chunks so that memory use depends on the batch, not on the suite."""

    params: Any
    """The family's `EnvParams`: a named tuple with the property `is_deterministic`."""
    state_bytes: int
    chunks: list[bytes]
    state_indices: np.ndarray
    """For each seed, the index of its state. States are indexed in order of first occurrence."""

    def __len__(self) -> int:
        return int(self.state_indices.max()) + 1

    def __iter__(self) -> Iterator[np.ndarray]:
        for chunk_index in range(len(self.chunks)):
            yield from self._read_chunk(chunk_index).copy()

    def take(self, indices: np.ndarray) -> np.ndarray:
        states = np.empty((len(indices), self.state_bytes), np.uint8)
        chunk_indices = indices // CHUNK_SIZE
        for chunk_index in set(chunk_indices.tolist()):
            mask = chunk_indices == chunk_index
            states[mask] = self._read_chunk(chunk_index)[indices[mask] % CHUNK_SIZE]
        return states

    def repeat(self, indices: np.ndarray, rng: np.random.Generator) -> Self:
        """Return the states at `indices` without deduplication. In a stochastic task each gets a new RNG state."""
        return self._replace_states(self.take(indices))

    def iter_keys(self) -> Iterator[bytes]:
        """For each state, yield a key that is equal for the same state in another suite."""
        return (state.tobytes() for state in self)

    def get_header(self) -> bytes:
        """Return everything but the states, for the suite's digest."""
        return repr(tuple(self.params)).encode() + self.state_indices.tobytes()

    def join_chunks(self) -> np.ndarray:
        return np.frombuffer(b"".join(self.chunks), np.uint8)

    def _replace_states(self, states: np.ndarray) -> Self:
        offsets = range(0, len(states), CHUNK_SIZE)
        chunks = [zlib.compress(states[offset : offset + CHUNK_SIZE].tobytes(), 3) for offset in offsets]
        return replace(self, chunks=chunks, state_indices=np.arange(len(states), dtype=np.int32))

    def _read_chunk(self, index: int) -> np.ndarray:
        return np.frombuffer(_decompress(self.chunks[index]), np.uint8).reshape(-1, self.state_bytes)


class InitialStateCollector:
    """Deduplicates and compresses the initial states of successive seeds."""

    def __init__(self) -> None:
        self._index_by_hash: dict[bytes, int] = {}
        self._state_indices: list[int] = []
        self._chunks: list[bytes] = []
        self._pending: list[bytes] = []

    def add(self, state: bytes, label: bytes = b"") -> bool:
        """Return whether the state is new. Equal states with different labels are distinct."""
        count = len(self._index_by_hash)
        index = self._index_by_hash.setdefault(hash_state(state + label), count)
        self._state_indices.append(index)
        if index == count:
            if len(self._pending) == CHUNK_SIZE:
                self._compress()
            self._pending.append(state)
        return index == count

    def finish(self) -> tuple[int, list[bytes], np.ndarray]:
        """Return the fields of `InitialStates` that follow `params`."""
        state_bytes = len(self._pending[0])
        self._compress()
        return state_bytes, self._chunks, np.array(self._state_indices, np.int32)

    def _compress(self) -> None:
        self._chunks.append(zlib.compress(b"".join(self._pending), 3))
        self._pending.clear()


def hash_state(state: bytes) -> bytes:
    return hashlib.blake2b(state, digest_size=16).digest()


def split_chunks(joined: np.ndarray, sizes: list[int]) -> list[bytes]:
    stream = io.BytesIO(joined.tobytes())
    return [stream.read(size) for size in sizes]


_decompress = lru_cache(2)(zlib.decompress)
"""Successive batches usually read the same chunk."""
