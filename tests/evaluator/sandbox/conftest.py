import textwrap
from pathlib import Path

import pytest

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.sandbox import Limits, get_shared_sandbox, get_unconfined_reason
from gridarena.evaluator.suites import load_suite

AGENT = """
import ctypes, fcntl, mmap, os, resource, signal, socket, struct, subprocess, sys, threading, time

class Agent:
    def act(self, observation):
{body}
        return 2
"""


@pytest.fixture
def sandbox():
    if get_unconfined_reason():
        pytest.skip(get_unconfined_reason())
    return get_shared_sandbox()


@pytest.fixture
def run(sandbox, tmp_path_factory):
    """A function that evaluates an uploaded agent whose `act` runs `lines`, by default for one step."""

    def run(lines, steps=1, progress=None, **limits):
        path = tmp_path_factory.mktemp("upload") / "agent.py"
        path.write_text(AGENT.format(body=textwrap.indent(textwrap.dedent(lines), " " * 8)))
        suite = load_suite(Task("MiniGrid-Empty-5x5-v0", {"max_steps": steps}), [0])
        rules = Rules(limits=Limits(**limits))
        return evaluate_entry(Entry({path.name: path}), suite, sandbox, rules=rules, progress=progress)

    return run


@pytest.fixture
def list_run_pids(sandbox):
    """A function that lists the pids of this sandbox's processes that have an upload."""

    def has_upload(pid):
        try:
            return Path(f"/proc/{pid}/cwd/agent.py").exists()
        except OSError:
            return False

    def list_run_pids():
        parents = [server._process.pid for server in sandbox._servers.values()]
        children = [Path(f"/proc/{pid}/task/{pid}/children").read_text().split() for pid in parents]
        return [int(pid) for pids in children for pid in pids if has_upload(pid)]

    return list_run_pids
