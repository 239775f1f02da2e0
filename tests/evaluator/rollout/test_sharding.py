"""A long run is split into shards, with the same result on any number of cores."""

from dataclasses import replace

import numpy as np
import pytest
from checkpoints import DOORKEY, export_onnx, make_course_mlp
from shard_workers import force_shard_workers

from gridarena import Options
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.rollout import sharding
from gridarena.evaluator.sandbox import Limits, get_shared_sandbox, get_unconfined_reason
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError

pytestmark = pytest.mark.skipif(bool(get_unconfined_reason()), reason="needs the sandbox")

SHORT = Task(DOORKEY, {"max_steps": 3})
MODULE_STATE_AGENT = """
import time
episodes = 0
print("loaded")

class Agent:
    def reset(self):
        global episodes
        episodes += 1
        {reset_body}

    def act(self, observation):
        return episodes % 7
"""
EXPECTED_ACTIONS = [bytes([episode % 7] * 3) for count in (250, 250, 300) for episode in range(1, count + 1)]


def write_agent(tmp_path, reset_body=""):
    (tmp_path / "agent.py").write_text(MODULE_STATE_AGENT.format(reset_body=reset_body))
    return Entry({"agent.py": tmp_path / "agent.py"})


@pytest.mark.parametrize("sandboxed", [False, True])
def test_module_state_lasts_one_shard_on_one_core(monkeypatch, tmp_path, sandboxed):
    monkeypatch.setenv("GRIDARENA_CORES", "1")
    sandbox = get_shared_sandbox() if sandboxed else None
    result = evaluate_entry(write_agent(tmp_path), load_suite(SHORT, range(800)), sandbox, record_actions=True)
    assert list(result.episodes.actions) == EXPECTED_ACTIONS
    assert result.output == "loaded\n" * 3 * sandboxed


def test_module_state_lasts_one_shard_on_several_cores(monkeypatch, tmp_path):
    entry, suite, counts = write_agent(tmp_path), load_suite(SHORT, range(800)), []
    expected = evaluate_entry(entry, suite, get_shared_sandbox())
    stolen = force_shard_workers(monkeypatch, tmp_path, 2, shard_count=2)
    result = evaluate_entry(entry, suite, get_shared_sandbox(), record_actions=True, progress=counts.append)
    assert stolen == [1, 2]
    assert (result.episodes, list(result.episodes.actions)) == (expected.episodes, EXPECTED_ACTIONS)
    assert counts == sorted(counts)
    assert counts[-1] == 800


@pytest.mark.parametrize("engine", ["kernel", "stock"])
def test_a_large_network_gives_the_same_episodes_in_shards(monkeypatch, tmp_path, engine):
    path = tmp_path / "model.onnx"
    export_onnx(make_course_mlp(trained=False), path)
    entry = Entry(
        {path.name: path}, options=Options(axes="cyx", scale=1, actions="sample" if engine == "stock" else None)
    )
    suite = load_suite(SHORT, range(3000 if engine == "kernel" else 520))
    expected = evaluate_entry(entry, suite, get_shared_sandbox(), record_actions=400).episodes

    monkeypatch.setattr(sharding, "_LARGE_FILE_BYTES", 0)
    stolen = force_shard_workers(monkeypatch, tmp_path, 2, shard_count=1)
    suite = suite if engine == "kernel" else replace(suite, initial_states=None)
    sharded = evaluate_entry(entry, suite, get_shared_sandbox(), record_actions=400).episodes

    assert stolen
    assert sharded == expected
    assert list(sharded.actions) == list(expected.actions)
    for index in range(400):
        assert np.array_equal(
            sharded.read_scores().get_episode_scores(index), expected.read_scores().get_episode_scores(index)
        )


def test_shards_share_one_cpu_time_limit(monkeypatch, tmp_path):
    monkeypatch.setenv("GRIDARENA_CORES", "1")
    entry = write_agent(
        tmp_path, "start = time.process_time()\n        while episodes == 1 and time.process_time() < start + 0.3: pass"
    )
    with pytest.raises(AgentError, match="more than 1 s of CPU time") as error:
        evaluate_entry(
            entry, load_suite(SHORT, range(1500)), get_shared_sandbox(), rules=Rules(limits=Limits(cpu_seconds=1))
        )
    assert error.value.limit == "cpu_time"
