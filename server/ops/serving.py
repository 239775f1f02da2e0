"""Supervises the web server and the workers: it starts them, restarts any that exit, and stops them on a signal."""

import fcntl
import logging
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

from sqlalchemy import select

from gridarena.evaluator.placement import list_worker_gpus
from gridarena.evaluator.sandbox import get_unconfined_reason, is_readable, set_parent_death_signal
from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.competition.built_in import add_built_in_challenges
from gridarena.server.errors import ApiError, Conflict
from gridarena.server.jobs import plugin_routing, run_queue
from gridarena.server.logs import configure_logging
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, Run, SiteValue, Submission, User

log = logging.getLogger(__name__)

_PRINTED_TOKEN_LIFETIME = timedelta(days=1)
_GRACE_SECONDS = 15
_FIRST_BASELINE_TIMEOUT_SECONDS = 60


class _Supervisor:
    def __init__(self, settings: Settings) -> None:
        single_threaded = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._environment = single_threaded | dict(os.environ) | settings.as_environment()
        self._running: list[tuple[Callable[[], subprocess.Popen[bytes]], subprocess.Popen[bytes]]] = []
        self.stopping = threading.Event()

    def start(self, module: str, *arguments: int, descriptors: Sequence[int] = ()) -> None:
        def launch() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                # -P keeps a user's own agents.py or server.py off the import path.
                [sys.executable, "-P", "-m", f"gridarena.server.{module}", *map(str, arguments)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # Only the supervisor receives Ctrl-C, and it stops the children.
                preexec_fn=partial(set_parent_death_signal, signal.SIGTERM) if sys.platform == "linux" else None,
            )

        self._running.append((launch, launch()))

    def start_workers(self, count: int) -> None:
        for index in range(count):
            self.start("ops.worker_process", index, count)

    def watch(self, until: Callable[[], bool] = lambda: False, interval: float = 0.5) -> None:
        while not until() and not self.stopping.wait(interval):
            for index, (launch, child) in enumerate(self._running):
                if child.poll() is not None:
                    log.warning("Process %d exited with status %d. Restarting it.", child.pid, child.returncode)
                    self._running[index] = launch, launch()

    def stop(self) -> None:
        for _, child in self._running:
            child.terminate()
        for _, child in self._running:
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


@contextmanager
def _supervise(settings: Settings) -> Iterator[_Supervisor]:
    configure_logging()
    supervisor = _Supervisor(settings)
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: supervisor.stopping.set())
    try:
        yield supervisor
    finally:
        supervisor.stop()


def check_confinement(settings: Settings) -> None:
    if settings.trust_uploads or not settings.workers:
        return
    if reason := get_unconfined_reason():
        raise ApiError(
            f"Uploads cannot be confined on this machine: {reason.rstrip('.')}. "
            "Pass --trust-uploads only if you trust everyone who can upload."
        )
    if is_readable(settings.data):
        raise ApiError(f"Uploaded code could read {settings.data}. Give --data a directory outside Python's.")


def _check_workers(settings: Settings) -> None:
    check_confinement(settings)
    if settings.workers and settings.device == "cuda":
        list_worker_gpus("cuda")


def run_workers(settings: Settings) -> None:
    _check_workers(settings)
    with closing(AppContext(settings)), _supervise(settings) as supervisor:
        supervisor.start_workers(settings.workers)
        print(f"Started {settings.workers} workers. Stop them with Ctrl-C.", flush=True)
        supervisor.watch()


def serve(settings: Settings) -> None:
    _check_workers(settings)
    app_context = AppContext(settings)
    with _lock_data_directory(app_context), _bind(settings.bind) as listener:
        app_context.upgrade_database()
        with closing(app_context):
            _serve(app_context, listener)


def _serve(app_context: AppContext, listener: socket.socket) -> None:
    settings = app_context.settings
    with _supervise(settings) as supervisor, app_context.open_session() as db:
        plugin_routing.record_site_plugins(db)
        supervisor.start_workers(settings.workers)
        add_built_in_challenges(app_context, db)
        # Wait for one baseline, so that the first page shows a score.
        deadline = time.monotonic() + _FIRST_BASELINE_TIMEOUT_SECONDS * bool(settings.workers)
        supervisor.watch(lambda: time.monotonic() > deadline or not _is_first_baseline_pending(db), interval=0.1)
        listener.listen(2048)
        supervisor.start("web.gunicorn_app", listener.fileno(), descriptors=[listener.fileno()])
        with db.begin_write():
            db.merge(SiteValue(name="address", value=settings.public_url or _get_listener_url(listener)))
        print(_format_startup_message(db, app_context.get_public_url(db), settings), flush=True)
        db.close()
        supervisor.watch()


@contextmanager
def _lock_data_directory(app_context: AppContext) -> Iterator[None]:
    """Allow one server per data directory. The kernel releases the lock when this process exits."""
    path = app_context.settings.data / "server-lock"
    path.touch(0o600)
    with path.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"Another server is running on {app_context.settings.data}. "
                "Stop it first, or give this one its own --data. To add workers to it, run `gridarena worker`."
            ) from None
        yield


def _bind(bind: str) -> socket.socket:
    try:
        address = urlsplit(f"//{bind}")
        if address.port is None:
            raise ValueError("it has no port")
        listener = socket.socket(socket.AF_INET6 if ":" in (address.hostname or "") else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Gunicorn sets this too late for connections made during its start-up, whose responses would be delayed 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.bind((address.hostname or "127.0.0.1", address.port))
    except (OSError, ValueError) as error:
        raise ApiError(f"Cannot listen on {bind}: {error}. Give another, as in --bind 127.0.0.1:8001.") from None
    return listener


def _get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _is_first_baseline_pending(db: Db) -> bool:
    query = select(Run.id).join(Submission).where(Run.priority == run_queue.UPLOAD_PRIORITY)
    return db.scalar(query.where(Run.state.in_(UNFINISHED), Submission.user_id.is_(None))) is not None


def _format_startup_message(db: Db, address: str, settings: Settings) -> str:
    """Secrets are printed only until an admin has a password or single sign-on."""
    address = address.rstrip("/")
    lines = [f"GridArena is running at {address}", f"Its data is in {settings.data}", ""]
    admins = db.scalars(select(User).where(User.role == "admin").order_by(User.id)).all()
    token = "$GRIDARENA_TOKEN"
    if not any(admin.can_sign_in for admin in admins):
        name = next(name for name in ("admin", f"admin-{secrets.token_hex(3)}") if not auth.find_user(db, name))
        admin = admins[0] if admins else auth.add_user(db, name, role="admin")
        link = auth.issue_token(db, admin, "sign-in", lifetime=_PRINTED_TOKEN_LIFETIME)
        lines += [f"Sign in as {admin.name}, once:", f"  {address}/link/{link}", ""]
        token = auth.issue_token(db, admin, label="printed at start", lifetime=_PRINTED_TOKEN_LIFETIME)
    slug = challenges.FIRST_CHALLENGE
    first = challenges.find_challenge(db, slug)
    example = (first and challenges.find_baseline_agents(first.spec).get("dqn")) or "model.onnx"
    return "\n".join(
        [
            *lines,
            "Upload a checkpoint (this one ships with GridArena):",
            f'  curl -H "Authorization: Bearer {token}" -F {shlex.quote(f"checkpoint=@{example}")}'
            f" '{address}/api/v1/challenges/{slug}/submissions?wait=30'",
            "",
        ]
    )
