"""Listeners also poll the database, so only a direct test detects a notification that is never delivered."""

import pytest
from server_services import Redis, needs_cluster

from gridarena.server.storage.notifications import PipeNotifier


@pytest.fixture(params=["pipes", pytest.param("broker", marks=needs_cluster)])
def notifier(request, tmp_path):
    if request.param == "pipes":
        yield PipeNotifier(tmp_path)
        return
    from gridarena.server.storage.redis_notifications import RedisNotifier

    with Redis() as redis:
        yield RedisNotifier(redis.url)


def test_only_its_own_listener_receives_a_submissions_end_once(notifier):
    with notifier.listen_for_end(1) as own, notifier.listen_for_end(12) as other:
        notifier.announce_end(1)
        assert (own(30), own(0), other(0)) == (True, False, False)


def test_work_wakes_a_worker(notifier):
    with notifier.listen_for_work(["cpu"]) as wait:
        assert not wait(0.01)
        notifier.wake_workers("cpu")
        assert wait(1)


@needs_cluster
def test_the_broker_wakes_only_the_workers_of_one_queue():
    from gridarena.server.storage.redis_notifications import RedisNotifier

    with Redis() as redis, (notifier := RedisNotifier(redis.url)).listen_for_work(["cpu"]) as wait:
        notifier.wake_workers("gpu")
        assert not wait(0.01)


@needs_cluster
def test_the_broker_wakes_a_worker_again_after_it_restarts():
    from gridarena.server.storage.redis_notifications import RedisNotifier

    with Redis() as redis, (notifier := RedisNotifier(redis.url)).listen_for_work(["cpu"]) as wait:
        assert not wait(0.01)
        redis.stop()
        notifier.wake_workers("cpu")
        with notifier.listen_for_end(1) as wait_for_end:
            assert (wait(0.01), wait_for_end(0)) == (False, False)
        redis.start()
        notifier.wake_workers("cpu")
        assert wait(1)
