"""`plugins check` finds each way of breaking the contract."""

import numpy as np
import pytest

from gridarena import AgentSpec, EpisodeMemory, Policy
from gridarena.evaluator.contract import SEEDS, ContractChecker
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.registry import get_registry


class Counting(Policy):
    """Keeps the contract: it counts each episode's steps."""

    deterministic = True

    def __init__(self, *_):
        self.memory, self.counts = EpisodeMemory(), np.zeros(1, int)

    def act(self, batch):
        rows = self.memory.previous_rows(batch)
        self.counts = np.where(rows < 0, 0, self.counts[rows] + 1)
        return self.counts % 3


class NeverResets(Counting):
    def __init__(self, *_):
        self.counts = {}

    def act(self, batch):
        self.counts |= {episode: self.counts.get(episode, 0) + 1 for episode in batch.episode.tolist()}
        return np.array([self.counts[episode] % 7 for episode in batch.episode.tolist()])


def make_policy_class(act, **attributes):
    return type("Answering", (Policy,), {"__init__": lambda *_: None, "act": lambda _, batch: act(batch), **attributes})


CASES = {
    "sound": (Counting, []),
    "out of range": (make_policy_class(lambda batch: batch.direction + 7), ["valid actions"]),
    "unseeded": (make_policy_class(lambda batch: np.random.default_rng().random((len(batch), 7))), ["loaded again"]),
    "keeps state": (NeverResets, ["afresh"]),
    "mixes rows": (make_policy_class(lambda batch: np.arange(len(batch)) % 3), ["any batch"]),
    "uses the id": (make_policy_class(lambda batch: batch.episode % 2, deterministic=True), ["is deterministic"]),
    "has memory": (type("Remembering", (Counting,), {"memoryless": True}), ["is memoryless"]),
    "two false claims": (
        make_policy_class(
            lambda batch: (batch.direction + len(batch.mission[0])) % 3, reads_direction=False, reads_mission=False
        ),
        ["the direction", "the mission"],
    ),
}


@pytest.mark.parametrize(("policy", "expected"), CASES.values(), ids=CASES)
def test_exactly_the_contract_violations_are_reported(monkeypatch, policy, expected):
    monkeypatch.setitem(get_registry().agents, "checked", AgentSpec("checked", policy))
    suite = load_suite(Task("MiniGrid-DoorKey-5x5-v0", {"max_steps": 30}), SEEDS)

    failed = [check for check, failure in ContractChecker(Entry({}, "checked"), suite, None).run_checks() if failure]

    assert len(failed) == len(expected), failed
    assert all(words in check for words, check in zip(expected, failed, strict=True))
