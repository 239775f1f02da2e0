"""Serves the site with Gunicorn. Run it with `python -m` and the file descriptor of a listening socket."""

import socket
import sys
import time
from contextlib import suppress
from typing import Any

from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.workers.gthread import ThreadWorker

from gridarena.plugins.registry import get_registry
from gridarena.server.logs import configure_logging
from gridarena.server.settings import Settings, load_settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.web import transfers
from gridarena.server.web.app import create_app

_LINGER_SECONDS = 10


class _LingeringThreadWorker(ThreadWorker):
    def handle(self, conn: Any) -> Any:
        keep_alive = super().handle(conn)
        if keep_alive is False:
            _drain_connection(conn.sock)
        return keep_alive

    def handle_exit(self, *signal_arguments: Any) -> None:
        transfers.stopping.set()
        super().handle_exit(*signal_arguments)


def _drain_connection(connection: socket.socket) -> None:
    """Drain the connection before it is closed, so that the client reads the error response and not a TCP reset.

    Gunicorn would do this on the thread that accepts connections, where a stalled upload blocks every page.
    """
    deadline = time.monotonic() + _LINGER_SECONDS
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(1)
        while connection.recv(1 << 20) and time.monotonic() < deadline:
            pass
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


class _Application(BaseApplication):
    def __init__(self, settings: Settings, descriptor: int) -> None:
        self._settings, self._descriptor = settings, descriptor
        super().__init__()

    def load_config(self) -> None:
        config = {
            "bind": f"fd://{self._descriptor}",
            "workers": self._settings.web_workers,
            "worker_class": _LingeringThreadWorker,
            "threads": transfers.THREAD_COUNT,
            "preload_app": True,
            "graceful_timeout": 10,
            "loglevel": "warning",
            "control_socket_disable": True,
        }
        for name, value in config.items():
            self.cfg.set(name, value)

    def load(self) -> Flask:
        app_context = AppContext(self._settings)
        app = create_app(app_context)
        get_registry()
        app_context.engine.dispose()  # The workers are forks, and must not share a connection.
        return app


if __name__ == "__main__":
    configure_logging()
    _Application(load_settings(), int(sys.argv[1])).run()
