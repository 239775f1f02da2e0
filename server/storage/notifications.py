"""Wakes an idle worker or a waiting request. A notification carries no data, and listeners also poll the database.

A run's row is the only record of the job, so a lost notification only delays it.
"""

import os
import secrets
import selectors
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

BACKGROUND_QUEUE = "background"
"""The queue of background jobs. The other queues are those of runs."""

Wait = Callable[[float], bool]
"""Takes a timeout in seconds, and returns whether a notification has arrived since the previous call."""


class Notifier(Protocol):
    def wake_workers(self, queue: str) -> None: ...
    def listen_for_work(self, queues: list[str]) -> AbstractContextManager[Wait]: ...
    def announce_end(self, submission_id: int) -> None: ...
    def listen_for_end(self, submission_id: int) -> AbstractContextManager[Wait]: ...


class PipeNotifier:
    """For one machine: each listener has a named pipe in a shared directory."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory

    def wake_workers(self, queue: str) -> None:
        self._notify(queue if queue == BACKGROUND_QUEUE else "work")

    def listen_for_work(self, queues: list[str]) -> AbstractContextManager[Wait]:
        return self._listen(BACKGROUND_QUEUE if BACKGROUND_QUEUE in queues else "work")

    def announce_end(self, submission_id: int) -> None:
        self._notify(str(submission_id))

    def listen_for_end(self, submission_id: int) -> AbstractContextManager[Wait]:
        return self._listen(str(submission_id))

    def _notify(self, topic: str) -> None:
        for entry in os.scandir(self._directory):
            if not entry.name.startswith(f"{topic}."):
                continue
            try:
                pipe = os.open(entry, os.O_WRONLY | os.O_NONBLOCK)
            except OSError:  # The listener has exited.
                Path(entry).unlink(missing_ok=True)
                continue
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(pipe, b"!")
            os.close(pipe)

    @contextmanager
    def _listen(self, topic: str) -> Iterator[Wait]:
        # The pipe is renamed only once it is open. Otherwise a sender would remove it as stale.
        temporary = self._directory / secrets.token_hex(8)
        os.mkfifo(temporary)
        pipe = os.open(temporary, os.O_RDWR | os.O_NONBLOCK)
        path = temporary.rename(self._directory / f"{topic}.{temporary.name}")
        selector = selectors.PollSelector()
        selector.register(pipe, selectors.EVENT_READ)
        try:
            yield lambda timeout: bool(selector.select(timeout) and os.read(pipe, 65536))
        finally:
            path.unlink(missing_ok=True)
            os.close(pipe)
