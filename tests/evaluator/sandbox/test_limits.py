"""Agents that use too much or break the protocol: each fails with its cause, and the next job runs as usual."""

import os
import signal
from pathlib import Path

import pytest
from server_process import wait_until

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import Sandbox
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError, SandboxError


def make_frame_source(kind, payload):
    return f"os.write(3, struct.pack('<BI', {kind}, len({payload!r})) + {payload!r}); time.sleep(60)"


FAULTS = {
    "private memory": ("kept = [bytearray(10 << 20) for _ in range(100)]", {"memory_mb": 100}, "memory"),
    "shared memory": ("kept = mmap.mmap(-1, 1 << 30)", {"memory_mb": 100}, "memory"),
    "threads": (
        "[threading.Thread(target=time.sleep, args=[60]).start() for _ in range(40)]; time.sleep(60)",
        {"threads": 16},
        "threads",
    ),
    "a busy loop": ("while True: pass", {"cpu_seconds": 1}, "cpu_time"),
    "ignoring SIGXCPU": (
        "signal.signal(signal.SIGXCPU, signal.SIG_IGN)\nwhile True: pass",
        {"cpu_seconds": 1},
        "cpu_time",
    ),
    "killing itself": ("os.kill(os.getpid(), signal.SIGKILL)", {}, None),
    "sleeping": ("time.sleep(60)", {"answer_seconds": 0.5}, "answer_time"),
    "slow steps": ("time.sleep(0.03)", {"wall_seconds": 0.5, "steps": 1000}, "wall_time"),
    "a trickled response": (
        "while True: os.write(3, b'\\0\\xff\\0\\0\\0'); time.sleep(0.04)",
        {"answer_seconds": 0.5},
        "answer_time",
    ),
    "flooding output": ("while True: print('x' * 10000)", {"output_bytes": 1 << 20}, "output"),
    "crashing": ("ctypes.string_at(0)", {}, "crash"),
    "exiting": ("os._exit(0)", {}, "crash"),
    "closing the pipe": ("os.close(3); time.sleep(60)", {}, "crash"),
    "a huge frame": ("os.write(3, struct.pack('<BI', 3, 2**32 - 1)); time.sleep(60)", {}, "protocol"),
    "a huge shared frame": ("os.write(3, struct.pack('<BI', 0x83, 1 << 20)); time.sleep(60)", {}, "protocol"),
    "an unknown frame": (make_frame_source(99, b"x"), {}, "protocol"),
    "too few actions": (make_frame_source(2, b"\0"), {}, "protocol"),
    "ragged scores": (make_frame_source(3, b"\0" * 13), {}, "protocol"),
    "an unexpected file": (make_frame_source(4, b'"name"\ncontent'), {}, "protocol"),
    "a pickle": (make_frame_source(0, b"\x80\x04N."), {}, "protocol"),
    "deep JSON": (make_frame_source(0, b"[" * 5000), {}, "protocol"),
    "a forged score": (make_frame_source(0, b'{"mean_return": 1.0, "status": "scored"}'), {}, "protocol"),
    "blaming the sandbox": (
        make_frame_source(0, b'{"error": "SandboxError", "message": "not me", "limit": null}'),
        {},
        None,
    ),
}


@pytest.mark.parametrize(("lines", "kwargs", "limit"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_reported_with_its_cause(run, lines, kwargs, limit):
    with pytest.raises(AgentError) as error:
        run(lines, **kwargs)
    assert error.value.limit == limit
    assert run("pass").episodes[0].outcome == "timeout"


def test_output_is_sanitized(run):
    assert run("print('\\x1b[2J\\0xxx')").output == "\ufffd[2J\ufffdxxx\n"


def test_output_is_truncated(run):
    assert len(run("print('x' * 100_000)").output) == 64 << 10


def test_an_exception_is_reported_with_its_context(run):
    with pytest.raises(AgentError, match=r"step 1: it raised ZeroDivisionError.*agent\.py, line 7") as error:
        run("print('so far so good')\n1 / 0")
    assert "so far so good" in error.value.output


def test_a_run_that_is_killed_from_outside_is_not_the_agents_fault(run, list_run_pids):
    def kill_the_run(_):
        for pid in list_run_pids():
            os.kill(pid, signal.SIGKILL)

    with pytest.raises(SandboxError, match="killed from outside"):
        run("pass", steps=500, progress=kill_the_run)


@pytest.fixture
def private_sandbox(sandbox):
    with Sandbox() as private_sandbox:
        yield private_sandbox


def evaluate_random_agent(sandbox, progress=None):
    """Its runtime is NumPy, whose fork server starts much faster than torch's."""
    suite = load_suite(Task("MiniGrid-Empty-16x16-v0"), range(20))
    return evaluate_entry(Entry({}, "random"), suite, sandbox, progress=progress)


def list_children(server):
    return Path(f"/proc/{server._process.pid}/task/{server._process.pid}/children").read_text().split()


def test_a_dead_fork_server_is_replaced_after_a_sandbox_error(private_sandbox):
    def kill_fork_server(_):
        (server,) = private_sandbox._servers.values()
        server._process.kill()
        server._process.wait()

    with pytest.raises(SandboxError):
        evaluate_random_agent(private_sandbox, kill_fork_server)
    assert evaluate_random_agent(private_sandbox).sandboxed


def test_a_closed_sandbox_leaves_no_process_or_directory(private_sandbox):
    paths = set()

    def record_paths(_):
        (server,) = private_sandbox._servers.values()
        paths.update([server._directory, *server._directory.iterdir()])
        paths.update(Path("/proc", pid) for pid in list_children(server))

    evaluate_random_agent(private_sandbox, record_paths)
    assert {path.parent == Path("/proc") for path in paths} == {False, True}
    private_sandbox.close()
    wait_until(lambda: not any(path.exists() for path in paths), 30)
