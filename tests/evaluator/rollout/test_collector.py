import zlib

import gymnasium
import numpy as np
import pytest
from checkpoints import DOORKEY
from hypothesis import given, settings
from hypothesis import strategies as st

import gridarena
from gridarena import Batch, EpisodeMemory, Options, Policy
from gridarena.evaluator.envs.minigrid import family
from gridarena.evaluator.envs.minigrid.replay import replay_episode
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.rollout import action_selection
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import AgentError


class HashPolicy(Policy):
    """Its scores are a hash of the observation, or with memory of the whole history."""

    deterministic = True

    def __init__(self, salt=0, memoryless=True):
        self.salt, self.memoryless, self.row_count = salt, memoryless, 0
        self.memory, self.state = EpisodeMemory(), []

    def act(self, batch):
        self.row_count += len(batch)
        previous = [-1] * len(batch) if self.memoryless else self.memory.previous_rows(batch)
        rows = zip(batch.image, batch.direction.tolist(), batch.mission, previous, strict=True)
        self.state = [
            zlib.crc32(image.tobytes() + f"{direction} {mission}".encode(), self.salt if row < 0 else self.state[row])
            for image, direction, mission, row in rows
        ]
        return np.sin(np.outer(self.state, np.arange(1, 8))) + np.array([0, 0, 0.7, 0, 0, 0, -0.5])


class ConstantPolicy(Policy):
    def __init__(self, output, from_step=1):
        self.output, self.steps_left = output, from_step

    def act(self, batch):
        self.steps_left -= 1
        return np.array([self.output] * len(batch)) if self.steps_left <= 0 else np.zeros(len(batch), int)


@settings(max_examples=40)
@given(
    st.sampled_from(["Empty-Random-5x5-v0", "Fetch-5x5-N2-v0", "LavaGapS5-v0", "Dynamic-Obstacles-5x5-v0"]),
    st.integers(0, 1000),
    st.booleans(),
    st.builds(Options, view=st.sampled_from(["partial", "full"]), actions=st.sampled_from(["greedy", "sample"])),
)
def test_neither_optimizations_nor_batching_change_an_episode(name, salt, memoryless, options):
    suite = load_suite(Task(f"MiniGrid-{name}", {"max_steps": 25}), range(30))
    optimized = RolloutCollector(HashPolicy(salt, memoryless)).collect(suite, options, record_actions=True)
    small_batch_policy = HashPolicy(salt, memoryless)
    small_batch_policy.max_episodes = 4
    unoptimized = RolloutCollector(small_batch_policy, optimize=False).collect(suite, options, record_actions=True)
    single = RolloutCollector(HashPolicy(salt, memoryless)).collect(load_suite(suite.task, [17]), options)
    assert optimized == unoptimized
    assert optimized.actions == unoptimized.actions
    assert single[0] == optimized[17]


@pytest.mark.parametrize("actions", ["greedy", "sample"])
def test_a_full_memo_changes_nothing(monkeypatch, actions):
    suite, options = (
        load_suite(Task("MiniGrid-Fetch-8x8-N3-v0", {"max_steps": 12}), range(1500)),
        Options(actions=actions),
    )
    expected = RolloutCollector(HashPolicy()).collect(suite, options)
    monkeypatch.setattr(action_selection, "_MEMO_BYTES", 50_000)
    monkeypatch.setattr(family, "_KERNEL_BATCH", 100)
    assert RolloutCollector(HashPolicy()).collect(suite, options) == expected


def test_outputs_stay_memoized_between_rollouts_with_the_same_options():
    suite, policy = load_suite(Task(DOORKEY), range(30)), HashPolicy()
    collector, row_counts = RolloutCollector(policy), []
    for options in (Options(), Options(scale=10), Options()):
        collector.collect(suite, options)
        row_counts.append(policy.row_count)
    assert 0 < 2 * row_counts[0] == row_counts[1] == row_counts[2]


def test_a_single_episode_policy_runs_in_seed_order():
    class RecordingPolicy(Policy):
        max_episodes = 1

        def act(self, batch):
            episode_ids.extend(batch.episode[batch.first].tolist())
            return np.zeros(1, int)

    suite, episode_ids = load_suite(Task("MiniGrid-Empty-Random-5x5-v0", {"max_steps": 2}), range(100)), []
    RolloutCollector(RecordingPolicy()).collect(suite, Options())
    assert episode_ids == suite.episode_ids.tolist()


def test_optimizations_reduce_policy_calls():
    suite, optimized, unoptimized = load_suite(Task(DOORKEY), range(30)), HashPolicy(), HashPolicy()
    assert {episode.outcome for episode in RolloutCollector(optimized).collect(suite, Options())} == {"loop"}
    RolloutCollector(unoptimized, optimize=False).collect(suite, Options())
    assert unoptimized.row_count == 30 * 360 > 50 * optimized.row_count


@pytest.mark.parametrize("scores", ["logits", "probabilities"])
def test_sampling_follows_the_scores(scores):
    probabilities = np.array([0.7, 0.2, 0, 0.1])
    with np.errstate(divide="ignore"):
        policy = ConstantPolicy(np.log(probabilities) + 5 if scores == "logits" else probabilities)
    policy.scores = scores
    suite = load_suite(Task("MiniGrid-Empty-5x5-v0"), range(200))
    actions = np.frombuffer(
        b"".join(RolloutCollector(policy).collect(suite, Options(actions="sample"), record_actions=True).actions), "u1"
    )
    assert np.bincount(actions) / len(actions) == pytest.approx(probabilities, abs=0.01)
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (7, "action 7, and actions are 0 to 6"),
        (-1, "action -1"),
        (1.5, "action 1.5"),
        (np.nan, "NaN"),
        ([0, np.nan, 1], "NaN"),
        ([0, np.inf, 1], "infinite"),
        ([0] * 8, "scored 8 actions"),
        ("left", "not with an action"),
    ],
)
def test_an_invalid_output_fails_with_its_step(output, message):
    with pytest.raises(AgentError, match=f"at step 3: .*{message}"):
        gridarena.evaluate(ConstantPolicy(output, from_step=3), DOORKEY, range(5))


@pytest.mark.parametrize("name", ["MiniGrid-Unlock-v0", "MiniGrid-Dynamic-Obstacles-6x6-v0", "BabyAI-PickupLoc-v0"])
def test_stored_actions_replay_as_on_the_reference_environment(name):
    suite = load_suite(Task(name, {"max_steps": 60}), range(6))
    episodes = RolloutCollector(HashPolicy(memoryless=False)).collect(suite, Options(), record_actions=True)
    stored = Episodes.from_bytes(episodes.to_bytes(), suite.seeds)
    assert stored == episodes
    for index, episode in enumerate(stored):
        env, replay = gymnasium.make(name, max_steps=60).unwrapped, replay_episode(suite, index, stored.actions[index])
        observation, _ = env.reset(seed=episode.seed)
        assert (replay.mission, len(replay.frames)) == (env.mission, episode.steps + 1)
        for frame in replay.frames:
            observation = observation if frame.action is None else env.step(frame.action)[0]
            assert np.array_equal(frame.view, observation["image"])
            assert np.array_equal(frame.grid, env.grid.encode())
            assert (frame.position, frame.direction) == (tuple(env.agent_pos), env.agent_dir)
            assert frame.carrying == (env.carrying and env.carrying.encode())
        assert replay.frames[-1].reward == episode.total_reward


def test_episode_ids_do_not_reveal_seeds():
    class RecordingPolicy(HashPolicy):
        def act(self, batch: Batch):
            episode_ids.update(batch.episode.tolist())
            return super().act(batch)

    episode_ids = set()
    gridarena.evaluate(RecordingPolicy(), DOORKEY, range(300))
    assert episode_ids
    assert episode_ids.isdisjoint(range(300))


def test_progress_counts_every_seed():
    counts = []
    gridarena.evaluate(HashPolicy(), DOORKEY, range(300), progress=counts.append)
    assert counts == sorted(counts)
    assert counts[-1] == 300
