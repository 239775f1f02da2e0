"""Fails a test that calls the file store, the broker or an HTTP server while its thread holds the write lock."""

import threading
from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest import mock

import httpx2
import pytest
import requests

from gridarena.server.storage.database import Db
from gridarena.server.storage.files import DiskStore, RemoteStore, Store
from gridarena.server.storage.notifications import Notifier, PipeNotifier

_thread_state = threading.local()


def _guard_method(method):
    @wraps(method)
    def call_guarded(*arguments, **keywords):
        if getattr(_thread_state, "lock_count", 0):
            pytest.fail(f"{method.__qualname__} was called under the write lock")  # `except Exception` cannot hide it.
        return method(*arguments, **keywords)

    return call_guarded


@contextmanager
def _lock_writes(db, lock_writes=Db._lock_writes):
    with lock_writes(db):
        _thread_state.lock_count = getattr(_thread_state, "lock_count", 0) + 1
        try:
            yield
        finally:
            _thread_state.lock_count -= 1


@contextmanager
def forbid_network_calls_under_write_lock():
    """`DiskStore` and `PipeNotifier` have the same callers as their remote counterparts, and most tests use them."""
    methods = [(requests.Session, "send"), (httpx2.Client, "send")]
    for protocol, implementation in ((Store, DiskStore), (Store, RemoteStore), (Notifier, PipeNotifier)):
        methods += [(implementation, name) for name in vars(protocol) if not name.startswith("_")]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Db, "_lock_writes", _lock_writes))
        for owner, name in methods:
            stack.enter_context(mock.patch.object(owner, name, _guard_method(getattr(owner, name))))
        yield
