"""Only GridArena's own programs pin themselves to the core of their run."""

import json
import os
import sys

import pytest

CORE_COUNT_AGENT = """
import os

class Agent:
    def act(self, observation):
        print(len(os.sched_getaffinity(0)))
        return 2
"""
several_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="one core cannot show pinning"
)


@several_cores
def test_a_callers_thread_keeps_its_cores(run):
    before, affinities = os.sched_getaffinity(0), []
    run("pass", steps=5, progress=lambda _: affinities.append(os.sched_getaffinity(0)))
    assert affinities
    assert all(cores == before for cores in affinities)


@several_cores
def test_the_command_line_shares_a_core_with_its_run(sandbox, python_site, tmp_path):
    (tmp_path / "agent.py").write_text(CORE_COUNT_AGENT)
    output = python_site.run_gridarena(
        "evaluate", "agent.py", "--env", "MiniGrid-Empty-5x5-v0", "--seeds", "0:1", "--json"
    ).stdout
    assert "1" in json.loads(output)["output"].split()
