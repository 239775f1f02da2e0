"""Notifications across machines: Redis lists wake idle workers, and pub/sub channels wake waiting requests."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from gridarena.server.storage.notifications import Wait

log = logging.getLogger(__name__)

TIMEOUTS = {"socket_timeout": 2, "socket_connect_timeout": 2}
_MAX_LIST_LENGTH = 64


class RedisNotifier:
    def __init__(self, url: str) -> None:
        self.redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1), **TIMEOUTS)

    def wake_workers(self, queue: str) -> None:
        """A list delivers each notification to one worker, so the others stay idle."""
        name = f"gridarena.work.{queue}"
        with _ignore_outage(), self.redis.pipeline() as commands:
            commands.lpush(name, "")
            commands.ltrim(name, 0, _MAX_LIST_LENGTH)
            commands.execute()

    @contextmanager
    def listen_for_work(self, queues: list[str]) -> Iterator[Wait]:
        def wait(timeout: float) -> bool:
            try:
                return self.redis.blpop([f"gridarena.work.{queue}" for queue in queues], timeout) is not None
            except RedisError:
                time.sleep(timeout)
                return False

        yield wait

    def announce_end(self, submission_id: int) -> None:
        with _ignore_outage():
            self.redis.publish(f"gridarena.ended.{submission_id}", "")

    @contextmanager
    def listen_for_end(self, submission_id: int) -> Iterator[Wait]:
        def wait(timeout: float) -> bool:
            try:
                return channel.get_message(timeout=timeout) is not None
            except RedisError, RuntimeError:  # RuntimeError: the subscription failed.
                time.sleep(timeout)
                return False

        with self.redis.pubsub() as channel:
            with _ignore_outage():
                channel.subscribe(f"gridarena.ended.{submission_id}")
                channel.get_message(timeout=2)  # Wait for the confirmation, so that no message is missed.
            yield wait


@contextmanager
def _ignore_outage() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        log.warning("The broker is unreachable, so workers fall back to polling: %s", error)
