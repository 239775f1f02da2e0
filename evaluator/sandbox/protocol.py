"""The frames between a worker and its sandboxed process: a kind, a length and that many bytes. Never pickle."""

import json
import mmap
import os
import select
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from gridarena.plugins.api import Batch
from gridarena.plugins.spaces import Spaces

MESSAGE, BATCH, ACTIONS, SCORES, FILE = range(5)
MAX_MESSAGE_BYTES = 64 << 10

_HEADER = struct.Struct("<BI")
_HEADER_BYTES = _HEADER.size
_SHARED = 0x80
"""The flag in a frame's kind that says that its bytes are in shared memory, and not in the pipe."""
_COUNTS = struct.Struct("<II?7x")
_READ_BYTES = 64 << 10
"""A pipe's capacity. A larger frame would take several round trips."""
_SPIN_SECONDS = 0.0005

type _FeedbackLayout = tuple[bool, list[tuple[str, str, Sequence[int]]] | None]
"""Whether a batch has rewards, and the key, dtype and row shape of each array of its `info`, if it has one."""
_NO_FEEDBACK: _FeedbackLayout = (False, None)


class ProtocolError(Exception):
    """The peer sent a frame of an unexpected kind or size."""


class Channel:
    """Two pipes, and shared memory for large arrays. Requests and responses alternate, so they use the same memory.

    A `.py` agent needs a round trip for every step, which takes 1.5 times as long on a socket.
    """

    def __init__(self, incoming: int, outgoing: int, shared_memory: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._shared = np.frombuffer(mmap.mmap(shared_memory, 0), np.uint8)
        self._unread = bytearray()
        self._watchdog: Callable[[], None] | None = None
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(incoming, select.POLLIN)
        self._writable.register(outgoing, select.POLLOUT)
        self.spins = False
        """Whether to busy-wait briefly before sleeping. Waking an idle core takes longer than most steps."""

    def set_watchdog(self, watchdog: Callable[[], None], seconds: float) -> None:
        """Call `watchdog`, which may raise, before each read and at least every `seconds` while waiting."""
        self._watchdog, self._poll_ms = watchdog, int(seconds * 1000)
        # A run can reopen its own pipe and drain it, so a blocking read after a poll could still hang.
        os.set_blocking(self._incoming, False)
        os.set_blocking(self._outgoing, False)

    def send(self, kind: int, payload: bytes) -> None:
        self._write(_HEADER.pack(kind, len(payload)) + payload)

    def send_arrays(self, kind: int, size: int, arrays: Sequence[np.ndarray], head: bytes = b"") -> None:
        """Send `head` and the elements of `arrays`, which together have `size` bytes."""
        if not _READ_BYTES < size <= len(self._shared):
            return self._write(b"".join([_HEADER.pack(kind, size), head, *map(np.ndarray.tobytes, arrays)]))
        offset = 0
        for array in (np.frombuffer(head, np.uint8), *arrays):
            np.ndarray(array.shape, array.dtype, self._shared, offset)[...] = array
            offset += array.nbytes
        return self._write(_HEADER.pack(kind | _SHARED, size))

    def _write(self, unsent: bytes | memoryview) -> None:
        while True:
            try:
                sent = os.write(self._outgoing, unsent)
            except BlockingIOError:
                sent = 0
            if sent == len(unsent):
                return
            unsent = memoryview(unsent)[sent:]
            if self._watchdog:
                self._watchdog()
                self._writable.poll(self._poll_ms)

    def send_message(self, **fields: Any) -> None:
        self.send(MESSAGE, json.dumps(fields).encode())

    def receive(self, max_bytes: dict[int, int] | None = None) -> tuple[int, Any]:
        """Return the next frame's kind and bytes.

        With `max_bytes` the peer is untrusted: the frame must be of one of those kinds and within its size limit, and
        is copied out of shared memory. Without it, the bytes may be a view that is valid until the next frame is sent.
        """
        unread = self._unread
        while len(unread) < _HEADER_BYTES:
            unread += self._read()
        kind, size = _HEADER.unpack_from(unread)
        if max_bytes is not None and size > max_bytes.get(kind & ~_SHARED, -1):
            raise ProtocolError
        if kind & _SHARED:
            del unread[:_HEADER_BYTES]
            view = self._shared[:size].data
            return kind & ~_SHARED, view if max_bytes is None else bytearray(view)
        end = _HEADER_BYTES + size
        while len(unread) < end:
            unread += self._read()
        payload = unread[_HEADER_BYTES:end]
        del unread[:end]
        return kind, payload

    def _read(self) -> bytes:
        """Return the available bytes, which may be none if there is a watchdog."""
        if self.spins:
            deadline = time.perf_counter() + _SPIN_SECONDS
            while not self._readable.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
        if self._watchdog:
            self._watchdog()
            self._readable.poll(self._poll_ms)
        try:
            received = os.read(self._incoming, _READ_BYTES)
        except BlockingIOError:
            return b""
        if not received:
            raise EOFError
        return received


class BatchWriter:
    """Packs batches: the row count, as JSON the metadata that the reader does not have yet, and the arrays."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._spaces: Spaces | None = None
        self._layout: _FeedbackLayout = _NO_FEEDBACK
        self._texts_sent = 0

    def send(self, batch: Batch) -> None:
        metadata, row_count, layout = b"", len(batch.episode), _NO_FEEDBACK
        arrays = (batch.episode, batch.first, *batch.parts)
        if (reward := batch.reward_rows) is not None:
            arrays, layout = (*arrays, reward), (True, None)
        if (info := batch.info_rows) is not None:
            arrays += tuple(info.values())
            layout = (reward is not None, [(key, rows.dtype.str, rows.shape[1:]) for key, rows in info.items()])
        if batch.spaces is not self._spaces or len(batch.texts) > self._texts_sent or layout != self._layout:
            # The full view's shape would reveal the grid size of a hidden task.
            spaces = None if batch.spaces is self._spaces else replace(batch.spaces, full_observation=None).to_json()
            metadata = json.dumps([spaces, batch.texts[self._texts_sent :], layout]).encode()
            metadata += b" " * (-len(metadata) % _COUNTS.size)  # Keeps the arrays aligned.
            self._spaces, self._texts_sent, self._layout = batch.spaces, len(batch.texts), layout
            columns = _list_columns(batch.spaces, layout)
            self._order_arrays = itemgetter(*_sort_by_alignment(columns))
            self._row_bytes = sum(dtype.itemsize * prod(shape) for dtype, shape in columns)
        head = _COUNTS.pack(row_count, len(metadata), batch.needs_scores) + metadata
        self._channel.send_arrays(BATCH, len(head) + row_count * self._row_bytes, self._order_arrays(arrays), head)


class BatchReader:
    """Unpacks batches without a copy. While a small batch's shape stays the same, it reuses the arrays of the last."""

    def __init__(self) -> None:
        self._frame, self._row_count = bytearray(), 0
        self._texts: list[str] = []

    def read(self, frame: Any) -> Batch:
        count, metadata_bytes, needs_scores = _COUNTS.unpack_from(frame)
        if metadata_bytes:
            spaces, texts, self._layout = json.loads(bytes(frame[_COUNTS.size : _COUNTS.size + metadata_bytes]))
            self._texts += texts
            if spaces:
                self._spaces = Spaces.from_json(spaces)
        if not metadata_bytes and count == self._row_count and len(frame) == len(self._frame) <= _READ_BYTES:
            self._frame[:] = frame
        else:
            self._create_views(frame, count, _COUNTS.size + metadata_bytes)
        self._batch.needs_scores = needs_scores
        return self._batch

    def _create_views(self, frame: Any, count: int, offset: int) -> None:
        columns, arrays = _list_columns(self._spaces, self._layout), {}
        for index in _sort_by_alignment(columns):
            dtype, shape = columns[index]
            arrays[index] = np.ndarray((count, *shape), dtype, frame, offset)
            offset += arrays[index].nbytes
        ordered, (has_reward, info_columns) = (arrays[index] for index in range(len(columns))), self._layout
        episode, first, *parts = islice(ordered, 2 + len(self._spaces.parts))
        reward = next(ordered) if has_reward else None
        info = None if info_columns is None else {key: next(ordered) for key, _, _ in info_columns}
        self._batch = Batch(self._spaces, parts, self._texts, episode, first, reward_rows=reward, info_rows=info)
        self._frame, self._row_count = frame, count


def _list_columns(spaces: Spaces, layout: _FeedbackLayout) -> list[tuple[np.dtype, tuple[int, ...]]]:
    """Return the dtype and the row shape of each array of a batch."""
    has_reward, info_columns = layout
    return [
        (np.dtype(np.int64), ()),
        (np.dtype(bool), ()),
        *((np.dtype(part.dtype), part.shape) for part in spaces.parts),
        *([(np.dtype(np.float64), ())] if has_reward else []),
        *((np.dtype(dtype), tuple(shape)) for _, dtype, shape in info_columns or ()),
    ]


def _sort_by_alignment(columns: list[tuple[np.dtype, tuple[int, ...]]]) -> list[int]:
    """Return the column indices by descending alignment, which keeps every array of a frame aligned."""
    return sorted(range(len(columns)), key=lambda index: -columns[index][0].alignment)
