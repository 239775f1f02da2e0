import pickle
import zlib

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridarena import Options, Policy
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.results.episodes import ActionScores
from gridarena.evaluator.rollout import action_selection, buffer
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import load_suite

LAVA_GAP = Task("MiniGrid-LavaGapS5-v0", {"max_steps": 25})


def compute_scores(image, width):
    return np.sin(zlib.crc32(image.tobytes()) * np.arange(1, width + 1)) + 0.7 * (np.arange(width) == 2)


class ScoringPolicy(Policy):
    def __init__(self, is_stateless=True, max_episodes=None, width=7):
        self.deterministic = self.memoryless = is_stateless
        self.max_episodes, self.buffer = max_episodes, np.empty((100, width))

    def act(self, batch):
        self.buffer[: len(batch)] = [compute_scores(image, self.buffer.shape[1]) for image in batch.image]
        return self.buffer[: len(batch)]


@settings(max_examples=25)
@given(
    st.booleans(),
    st.sampled_from([None, 1, 4]),
    st.sampled_from(["greedy", "sample"]),
    st.sampled_from([(7, None), (3, None), (4, (5, 1, 2, 0))]),
    st.sampled_from([300, 1 << 20]),
)
def test_scores_match_each_step_of_the_reference_environment(is_stateless, max_episodes, actions, outputs, memo_bytes):
    (width, action_map), suite = outputs, load_suite(LAVA_GAP, range(12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(action_selection, "_MEMO_BYTES", memo_bytes)
        options = Options(actions=actions, action_map=action_map)
        episodes = RolloutCollector(ScoringPolicy(is_stateless, max_episodes, width)).collect(
            suite, options, record_actions=True
        )
    episodes = pickle.loads(pickle.dumps(episodes))
    stored, env = ActionScores.from_bytes(episodes.read_scores().to_bytes()), gymnasium.make(LAVA_GAP.env, max_steps=25)
    for seed, episode in enumerate(episodes):
        observation, rows = env.reset(seed=seed)[0], stored.get_episode_scores(seed)
        assert len(rows) == episode.steps or (episode.outcome == "loop" and len(rows))
        for row, action in zip(rows, episodes.actions[seed], strict=False):
            expected = np.full(7, np.nan, np.float32)
            expected[list(action_map or range(width))] = compute_scores(observation["image"], width)
            np.testing.assert_array_equal(row, expected)
            observation = env.step(action)[0]


@pytest.mark.parametrize("actions", ["greedy", "sample"])
def test_the_first_seeds_can_be_recorded_alone(actions):
    suite, options = load_suite(LAVA_GAP, range(30)), Options(actions=actions)
    all_recorded, first_recorded = (
        RolloutCollector(ScoringPolicy(max_episodes=4)).collect(suite, options, record_actions=record)
        for record in (True, 7)
    )
    assert list(first_recorded.actions) == all_recorded.actions[:7] + [b""] * 23


def test_a_full_buffer_keeps_the_worst_episodes_of_each_outcome(monkeypatch):
    monkeypatch.setattr(buffer, "MAX_SCORED_STEPS", 100)
    episodes = RolloutCollector(ScoringPolicy()).collect(
        load_suite(LAVA_GAP, range(100)), Options(actions="sample"), record_actions=True
    )
    scores = episodes.read_scores()
    scored = [episode for episode in episodes if scores.get_episode_scores(episode.seed) is not None]
    assert 50 < sum(episode.steps for episode in scored) <= 100
    assert {episode.outcome for episode in scored} == {episode.outcome for episode in episodes} >= {"lava", "timeout"}


@pytest.mark.parametrize("is_stateless", [False, True])
def test_plain_actions_have_no_scores(is_stateless):
    policy = ScoringPolicy(is_stateless)
    policy.act = lambda batch: np.ones(len(batch), np.int64)
    assert (
        RolloutCollector(policy).collect(load_suite(LAVA_GAP, range(5)), Options(), record_actions=True).read_scores()
        is None
    )
