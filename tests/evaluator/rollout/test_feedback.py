"""The last reward and the listed entries of `info` reach a policy as they reach a plain loop."""

import gymnasium
import numpy as np
import pytest
from custom_envs import Walk, list_returns

import gridarena
from gridarena.evaluator.envs.info import stack_info
from gridarena.evaluator.envs.task import Task
from gridarena.plugins.errors import AgentError, TaskError

SEEDS = range(20)
MASKED_POLICY = """
import numpy as np
import gridarena

class Agent(gridarena.Policy):
    reads_reward = reads_info = True

    def act(self, batch):
        assert set(batch.info) == {"action_mask", "_action_mask"}
        scores = np.sin(batch.observation[:, None] * np.arange(1, 7) + batch.reward[:, None])
        return np.where(batch.info["action_mask"], scores, -9)
"""


class RewardPolicy(gridarena.Policy):
    """After an illegal pickup it sees the same observation again, with another reward."""

    deterministic = memoryless = reads_reward = reads_info = True

    def act(self, batch):
        return np.where(batch.reward == -10, batch.info["action_mask"].argmax(axis=1), 4 + batch.observation % 2)


def run_plain_loop(env_id, select_action, seeds=SEEDS):
    env, returns = gymnasium.make(env_id), []
    for seed in seeds:
        (observation, info), rewards, is_done = env.reset(seed=seed), [0], False
        while not is_done:
            observation, reward, terminated, truncated, info = env.step(select_action(observation, rewards[-1], info))
            rewards.append(reward)
            is_done = terminated or truncated
        returns.append(sum(rewards))
    return returns


def test_sandboxed_policy_gets_reward_and_action_mask(tmp_path):
    (path := tmp_path / "agent.py").write_text(MASKED_POLICY)

    def select_action(observation, reward, info):
        return int(np.where(info["action_mask"], np.sin(observation * np.arange(1, 7) + reward), -9).argmax())

    result = gridarena.evaluate(path, "Taxi-v4", SEEDS)

    assert result.engine == "kernel"
    assert list_returns(result) == run_plain_loop("Taxi-v4", select_action)


@pytest.mark.parametrize(("info_keys", "engine"), [(["action_mask"], "kernel"), (["action_mask", "prob"], "stock")])
def test_memoization_distinguishes_rewards(info_keys, engine):
    def select_action(observation, reward, info):
        return int(info["action_mask"].argmax()) if reward == -10 else 4 + observation % 2

    result = gridarena.evaluate(RewardPolicy(), "Taxi-v4", SEEDS, env_kwargs={"info_keys": info_keys})

    assert result.engine == engine
    assert list_returns(result) == run_plain_loop("Taxi-v4", select_action)


def test_exact_score_includes_the_reward_in_the_state():
    """Sampling from one-hot weights takes the Markov chain's path, and must equal the rollout of every start."""
    greedy = gridarena.evaluate(RewardPolicy(), "Taxi-v4", "all")
    sampled = gridarena.evaluate(RewardPolicy(), "Taxi-v4", "all", options={"actions": "sample"})

    assert sampled.mean_return == pytest.approx(greedy.mean_return)


@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "expected"),
    [
        ("FrozenLake-v1", {}, set()),
        ("FrozenLake-v1", {"info_keys": ["prob"]}, {"prob"}),
        ("Taxi-v4", {"info_keys": []}, set()),
        ("Taxi-v4", {"wrappers": [{"name": "RepeatAction", "num_repeats": 2}]}, {"action_mask"}),
        ("MiniGrid-Empty-5x5-v0", {}, set()),
    ],
)
def test_only_listed_info_keys_reach_the_policy(env_id, env_kwargs, expected):
    keys = set()

    class Reader(gridarena.Policy):
        reads_info = True

        def act(self, batch):
            keys.update(batch.get_first_info())
            return np.zeros(len(batch), int)

    gridarena.evaluate(Reader(), env_id, range(2), env_kwargs=env_kwargs)

    assert keys == expected


def test_undeclared_reward_is_an_error():
    policy = RewardPolicy()
    policy.reads_reward = False

    with pytest.raises(AgentError, match="reads_reward = True"):
        gridarena.evaluate(policy, "Taxi-v4", range(2))


def test_missing_info_entries_are_masked():
    info = stack_info(Task("A-v0", {"info_keys": ["a", "b"]}), [{"c": 1}, {"a": [1, 2]}])

    assert {key: rows.tolist() for key, rows in info.items()} == {"a": [[0, 0], [1, 2]], "_a": [False, True]}


@pytest.mark.parametrize("values", [[{"nested": 1}], [[1], [1, 2]]])
def test_info_that_is_no_array_is_rejected(values):
    with pytest.raises(TaskError, match=r"info\['a'\]"):
        stack_info(Task("A-v0", {"info_keys": ["a"]}), [{"a": value} for value in values])


@pytest.mark.parametrize("info_keys", ["prob", [1], ["_prob"]])
def test_invalid_info_keys_are_rejected(info_keys):
    with pytest.raises(TaskError, match="info_keys must be a list"):
        Task("Taxi-v4", {"info_keys": info_keys})


def test_info_of_changing_shape_crosses_the_sandbox(tmp_path):
    class HintWalk(Walk):
        def step(self, action):
            *results, _ = super().step(action)
            return *results, {"hint": [1] * self.step_count, "word": "ab" * self.step_count, "secret": 0}

    (path := tmp_path / "agent.py").write_text(
        "class Agent:\n"
        " def act(self, observation, info):\n"
        "  step_count = int(observation[1])\n"
        "  assert set(info) == ({'hint', 'word'} if step_count else set())\n"
        "  assert info.get('word', '') == 'ab' * step_count and sum(info.get('hint', [])) == step_count\n"
        "  return 0\n"
    )

    assert gridarena.evaluate(path, HintWalk, range(3), env_kwargs={"info_keys": ["hint", "word"]}).mean_steps == 6
