"""A `.py` file that defines a `gridarena.Policy`."""

import pytest
from checkpoints import DOORKEY
from networks import write_zip

import gridarena
from gridarena import CheckpointError, Options
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.evaluator.suites import load_suite

SUITE = Task("BabyAI-GoToObjS4-v0", {"max_steps": 20}), range(300)
FALSE_ATTRIBUTES = """
import numpy as np, torch, gridarena

class {name}(gridarena.Policy):
    deterministic = memoryless = True
    reads_mission = reads_direction = False
    step = 0

    def act(self, batch):
        self.step = 0 if batch.first[0] else self.step + 1
        print(len(batch))
        lengths = np.array([len(mission) for mission in batch.mission])
        return torch.eye(3, requires_grad=True)[(lengths + batch.direction + self.step // 3) % 3]
"""
ONE_AT_A_TIME = """
class Agent:
    step = -1

    def act(self, observation):
        self.step += 1
        return (len(observation["mission"]) + observation["direction"] + self.step // 3) % 3
"""
RANDOM = """
import numpy as np
from gridarena import Policy

class Agent(Policy):
    max_episodes = 1
    generator = np.random.default_rng()

    def act(self, batch):
        return (self.generator.integers(3, size=len(batch)) + np.random.randint(3)) % 3
"""


def write_source(path, source):
    path.write_text(source)
    return path


def evaluate_file(path, sandbox=None):
    entry = Entry({path.name: path}, options=Options(actions="greedy"))
    return evaluate_entry(entry, load_suite(*SUITE), sandbox, record_actions=True)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return evaluate_file(write_source(tmp_path_factory.mktemp("simple") / "agent.py", ONE_AT_A_TIME))


@pytest.mark.parametrize("form", ["sandboxed", "under another name", "zipped"])
def test_an_uploaded_policy_is_called_on_every_step_whatever_it_declares(tmp_path, expected, form):
    source = FALSE_ATTRIBUTES.format(name="Agent" if form == "sandboxed" else "Mine")
    upload = write_source(tmp_path / "mine.py", source)
    if form == "zipped":
        upload = write_zip(tmp_path / "mine.zip", {"mine.py": source, "other.py": "import os"})
    batched = evaluate_file(upload, get_shared_sandbox() if form == "sandboxed" else None)
    assert batched.episodes == expected.episodes
    assert batched.episodes.actions == expected.episodes.actions
    if form == "sandboxed":
        active_counts = [(expected.episodes.steps > step).sum() for step in range(20)]
        assert list(map(int, batched.output.split())) == active_counts


@pytest.fixture(scope="module")
def random_runs(tmp_path_factory):
    """The actions of two runs of a random policy."""
    path = write_source(tmp_path_factory.mktemp("random") / "agent.py", RANDOM)
    return [list(evaluate_file(path).episodes.actions) for _ in range(2)]


def test_a_random_policy_repeats_between_runs(random_runs):
    assert random_runs[0] == random_runs[1]


def test_a_random_policys_episodes_differ(random_runs):
    assert len(set(random_runs[0])) > 100


def test_two_policies_need_a_name(tmp_path):
    (tmp_path / "mine.py").write_text(FALSE_ATTRIBUTES.format(name="First") + FALSE_ATTRIBUTES.format(name="Second"))
    with pytest.raises(CheckpointError, match=r"entry_point=mine:First\s.*entry_point=mine:Second"):
        gridarena.evaluate(tmp_path / "mine.py", DOORKEY, range(2))
