"""A step limit of a billion costs no memory, and cannot bypass the time limit."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server_agents import make_spinning_agent

from gridarena import Options, Policy
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.rollout import buffer, notes
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.sandbox import Limits, get_shared_sandbox, get_unconfined_reason
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError

ROOM = "MiniGrid-Empty-Random-6x6-v0"
GREEDY = Options(view="partial", actions="greedy")
ENDLESS = Task(ROOM, {"max_steps": 10**9})


class HashPolicy(Policy):
    """A hash of the view, which ends some episodes and cycles in the others."""

    deterministic = memoryless = True

    def __init__(self, seed):
        self.weights = np.random.default_rng(seed).integers(100, size=147)

    def act(self, batch):
        return np.minimum(batch.image.reshape(len(batch), -1) @ self.weights % 5, 2)


class SpinningPolicy(Policy):
    deterministic = memoryless = True
    scores = "probabilities"

    def act(self, batch):
        return np.tile(np.eye(7)[0], (len(batch), 1))


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 150), st.booleans())
def test_only_the_first_steps_are_recorded(seed, step_limit, optimize):
    suite = load_suite(Task(ROOM), range(20))
    expected = RolloutCollector(HashPolicy(seed), optimize=False).collect(suite, GREEDY, record_actions=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buffer, "MAX_RECORDED_STEPS", step_limit)
        episodes = RolloutCollector(HashPolicy(seed), optimize=optimize).collect(suite, GREEDY, record_actions=True)
    stored = Episodes.from_bytes(episodes.to_bytes(), suite.seeds)
    assert stored == expected
    assert stored.actions == [actions[:step_limit] for actions in expected.actions]


@pytest.mark.parametrize(("seeds", "step_limit"), [(10, 10_000), (1000, 1048)])
def test_a_truncated_cycle_is_expanded_only_to_the_step_limit(monkeypatch, seeds, step_limit):
    monkeypatch.setattr(buffer, "_MAX_ACTION_BYTES", 1 << 20)
    episodes = RolloutCollector(SpinningPolicy()).collect(
        load_suite(ENDLESS, range(seeds)), GREEDY, record_actions=True
    )
    assert {(episode.steps, episode.outcome) for episode in episodes} == {(10**9, "loop")}
    assert set(episodes.actions) == {bytes(step_limit)}


def test_the_sampling_trial_stops_on_endless_episodes(monkeypatch):
    monkeypatch.setattr(notes, "_MAX_TRIAL_STEPS", 100)
    collector = RolloutCollector(SpinningPolicy())
    assert (
        notes.get_sampling_notes(collector, ENDLESS, GREEDY, collector.collect(load_suite(ENDLESS, [0]), GREEDY)) == []
    )


@pytest.mark.skipif(bool(get_unconfined_reason()), reason="needs the sandbox")
def test_the_time_limit_holds_while_every_output_is_memoized(tmp_path):
    (tmp_path / "model.onnx").write_bytes(make_spinning_agent())
    # On a kernel the cycle would be detected.
    suite = replace(load_suite(Task("BabyAI-GoToLocal-v0", {"max_steps": 10**9}), [0]), initial_states=None)
    entry, rules = Entry({"model.onnx": tmp_path / "model.onnx"}), Rules(limits=Limits(wall_seconds=1))
    with pytest.raises(AgentError, match="ran for more than 1 s"):
        evaluate_entry(entry, suite, get_shared_sandbox(), rules=rules)
