"""PostgreSQL and S3 as `.ci/services` starts them, and a Redis that a test may restart."""

import os
import secrets
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
from server_process import wait_until
from sqlalchemy import make_url, text

from gridarena.server.storage.database import create_database_engine

POSTGRES = os.environ.get("GRIDARENA_TEST_POSTGRES")
S3 = os.environ.get("GRIDARENA_TEST_S3")
needs_cluster = pytest.mark.skipif(
    not (POSTGRES and S3 and shutil.which("redis-server")),
    reason="PostgreSQL, Redis and S3 are not set up, so SQLite alone is tested: source .ci/services",
)


@contextmanager
def create_database(template="template1"):
    name = f"test_{secrets.token_hex(6)}"
    engine = create_database_engine(POSTGRES).execution_options(isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name} TEMPLATE {template}"))
        yield make_url(POSTGRES).set(database=name).render_as_string(hide_password=False)
        connection.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))
    engine.dispose()


def create_bucket_url():
    return f"{S3}/{secrets.token_hex(6)}"


def create_certificate(directory):
    """Return the paths of a self-signed certificate for 127.0.0.1 and of its key."""
    certificate = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-out", "arena.pem"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "arena.key"]
    subprocess.run(["openssl", "req", "-x509", *key, *certificate], cwd=directory, check=True, capture_output=True)
    return directory / "arena.pem", directory / "arena.key"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Redis:
    def __init__(self, certificate=None, key=None):
        self.port = find_free_port()
        self._options = ["--port", str(self.port)]
        if certificate:
            self._options = ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            self._options += ["--tls-cert-file", certificate, "--tls-key-file", key]
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", *self._options, "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()
