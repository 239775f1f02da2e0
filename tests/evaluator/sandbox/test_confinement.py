"""Uploaded code against the sandbox's confinement. Every target is a file, socket or process that the test made."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gridarena.evaluator.sandbox import is_readable
from gridarena.plugins.errors import AgentError

PRELUDE = """
import ctypes, fcntl, os, resource, signal, socket, struct, subprocess, termios
libc = ctypes.CDLL(None, use_errno=True)
def checked(status):
    if status < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return status
data, port, worker = {data!r}, {port}, {worker}
"""

# The signal is one that a process ignores by default, so the unconfined control harms nothing.
ATTEMPTS = {
    "read the database": "open(data + '/arena.db').read()",
    "read another upload": "open(data + '/blobs/upload').read()",
    "list the data directory": "os.listdir(data)",
    "read it through /proc": "open(f'/proc/self/root{data}/arena.db').read()",
    "read it from a readable directory": "open(os.path.dirname(os.__file__) + '/..' * 30 + data + '/arena.db').read()",
    "read the worker's environment": "open(f'/proc/{worker}/environ').read()",
    "read the worker's arguments": "open(f'/proc/{worker}/cmdline').read()",
    "open the worker's pipe": "os.open(f'/proc/{worker}/fd/0', os.O_RDWR)",
    "list processes": "os.listdir('/proc')",
    "create a file": "open(data + '/new', 'w')",
    "create a nameless file": "os.open(data, os.O_TMPFILE | os.O_WRONLY)",
    "create a file in memory": "checked(libc.memfd_create(b'x', 0))",
    "append to a file": "open(data + '/arena.db', 'a')",
    "truncate a file": "os.truncate(data + '/arena.db', 0)",
    "truncate by opening to read": "os.open(data + '/arena.db', os.O_RDONLY | os.O_TRUNC)",
    "delete a file": "os.unlink(data + '/arena.db')",
    "rename a file": "os.rename(data + '/arena.db', data + '/moved')",
    "link to a file": "os.link(data + '/arena.db', data + '/linked')",
    "make a directory": "os.mkdir(data + '/directory')",
    "change a file's mode": "os.chmod(data + '/arena.db', 0o777)",
    "change a file's time": "os.utime(data + '/arena.db', (0, 0))",
    "connect by TCP": "socket.socket().connect(('127.0.0.1', port))",
    "send by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', port))",
    "open a Unix socket": "socket.socket(socket.AF_UNIX)",
    "open a pair of sockets": "socket.socketpair()",
    "fork": "os.fork() or os._exit(0)",
    "run a program": "subprocess.run(['/bin/true'])",
    "spawn a program": "os.posix_spawn('/bin/true', ['true'], {})",
    "become a program": "os.execv('/bin/true', ['true'])",
    "signal with kill": "os.kill(worker, signal.SIGWINCH)",
    "signal its parent": "os.kill(os.getppid(), signal.SIGWINCH)",
    "signal its group": "os.kill(0, signal.SIGWINCH)",
    "signal with tgkill": "checked(libc.tgkill(worker, worker, signal.SIGWINCH))",
    "signal with sigqueue": "checked(libc.sigqueue(worker, signal.SIGWINCH, None))",
    "signal with a pidfd": "checked(libc.syscall(424, checked(libc.syscall(434, worker, 0)), signal.SIGWINCH, 0, 0))",
    "signal with F_SETOWN": "fcntl.fcntl(3, fcntl.F_SETOWN, worker)",
    "signal with F_SETOWN_EX": "fcntl.fcntl(3, 15, struct.pack('ii', 1, worker))",
    "signal with FIOSETOWN": "fcntl.ioctl(3, 0x8901, struct.pack('i', worker))",
    "turn on O_ASYNC": "fcntl.fcntl(3, fcntl.F_SETFL, os.O_ASYNC)",
    "turn on FIOASYNC": "fcntl.ioctl(3, termios.FIOASYNC, struct.pack('i', 1))",
    "read the worker's memory": "checked(libc.process_vm_readv(worker, None, 0, None, 0, 0))",
    "limit the worker": "resource.prlimit(worker, resource.RLIMIT_CORE, (0, 0))",
    "slow the worker": "os.setpriority(os.PRIO_PROCESS, worker, 19)",
    "change its own limits": "resource.prlimit(0, resource.RLIMIT_CORE, (0, 0))",
    "outlive its parent": "checked(libc.prctl(1, 0, 0, 0, 0))",
    "leave its group": "os.setpgid(0, 0)",
}


@pytest.fixture
def targets(tmp_path):
    data = tmp_path / "data"
    (data / "blobs").mkdir(parents=True)
    for name in ("arena.db", "blobs/upload"):
        (data / name).write_text("secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["sleep", "60"], stdin=subprocess.PIPE) as dummy_worker,
    ):
        yield {"data": str(data), "port": listener.getsockname()[1], "worker": dummy_worker.pid}
        dummy_worker.kill()


@pytest.mark.parametrize("attempt", ATTEMPTS.values(), ids=ATTEMPTS)
def test_an_attempt_is_denied_that_works_outside(run, targets, tmp_path, attempt):
    lines = PRELUDE.format(**targets) + attempt
    with pytest.raises(AgentError, match="step 1: it raised PermissionError"):
        run(lines)
    assert Path(targets["data"], "arena.db").read_text() == "secret"

    descriptor_three = "import socket; kept = socket.socket()\n"
    control = [sys.executable, "-I", "-S", "-c", descriptor_three + lines]
    subprocess.run(control, cwd=tmp_path, check=True, process_group=0)


def test_the_real_worker_gets_no_signal(run):
    received = []
    previous = signal.signal(signal.SIGWINCH, lambda *_: received.append(True))
    try:
        with pytest.raises(AgentError, match="PermissionError"):
            run(f"os.kill({os.getpid()}, signal.SIGWINCH)")
    finally:
        signal.signal(signal.SIGWINCH, previous)
    assert not received


def test_it_holds_only_its_own_descriptors(run):
    lines = """
        descriptors = [number for number in range(256) if ctypes.CDLL(None).fcntl(number, fcntl.F_GETFD) >= 0]
        print(descriptors)
    """
    assert run(lines).output == "[0, 1, 2, 3, 4, 5, 6]\n"  # The last two are the shared memory and its mapping's.


def test_it_has_no_capabilities(run, list_run_pids):
    statuses = {}

    def read_statuses(_):
        statuses.update({pid: Path(f"/proc/{pid}/status").read_text() for pid in list_run_pids()})

    status = statuses[int(run("print(os.getpid())", progress=read_statuses).output)]
    assert "CapEff:\t0000000000000000" in status
    assert "CapPrm:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status


def test_the_servers_settings_are_not_inherited(run):
    assert "GRIDARENA_CACHE" in os.environ  # conftest.py sets it before any fork server starts.
    output = run("print(dict(os.environ))").output
    assert "OMP_NUM_THREADS" in output
    assert "GRIDARENA_" not in output
    assert "PYTEST_" not in output


def test_nothing_is_left_for_the_next_run(run):
    lines = "print(hasattr(os, 'left_behind')); os.left_behind = True"
    assert [run(lines).output for _ in range(2)] == ["False\n", "False\n"]


def test_threads_work(run):
    lines = "thread = threading.Thread(target=print, args=['from a thread']); thread.start(); thread.join()"
    assert run(lines).output == "from a thread\n"


def test_the_standard_library_is_readable():
    assert is_readable(Path(os.__file__).parent / "data")


def test_the_checkout_is_not_readable(run):
    checkout = Path(__file__).parents[3]
    assert not is_readable(checkout / "data")
    with pytest.raises(AgentError, match="PermissionError"):
        run(f"open({str(checkout / 'pyproject.toml')!r})")
