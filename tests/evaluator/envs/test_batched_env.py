"""The contract of `BatchedEnv`, on every engine and task family."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from minigrid.envs import EmptyEnv

import gridarena
from gridarena.evaluator.envs.base import replay_actions
from gridarena.evaluator.envs.reference import sample_random_actions
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import TaskError

LIMIT = 30
TIME_LIMIT = {"max_episode_steps": LIMIT}
TASKS = [
    Task("MiniGrid-LavaGapS5-v0", {"max_steps": LIMIT}),
    Task("MiniGrid-Dynamic-Obstacles-5x5-v0", {"max_steps": LIMIT}),
    Task("BabyAI-GoToLocal-v0", {"max_steps": LIMIT}),
    Task("MiniGrid-LavaGapS5-v0", TIME_LIMIT),
    Task("CartPole-v1", TIME_LIMIT),
    Task("Pendulum-v1", TIME_LIMIT),
    Task("Taxi-v4", TIME_LIMIT),
    Task("CliffWalking-v1", TIME_LIMIT),
    Task("FrozenLake-v1", TIME_LIMIT),
    Task("FrozenLake-v1", {"is_slippery": False, **TIME_LIMIT}),
    Task("Taxi-v4", {"fickle_passenger": True, **TIME_LIMIT}),
]
SLOT_COUNT = 5


@pytest.fixture(params=TASKS, ids=lambda task: f"{task.env}{task.kwargs}")
def suite(request):
    return load_suite(request.param, range(SLOT_COUNT))


@pytest.fixture
def actions(suite):
    """Indexed by slot and step."""
    rng = np.random.default_rng(0)
    return np.array([sample_random_actions(suite.spaces, rng, LIMIT) for _ in range(SLOT_COUNT)])


def get_first_part(observation):
    return np.asarray(observation["image"] if isinstance(observation, dict) else observation).tobytes()


def run_reference_episode(task, seed, actions):
    """Return the observations, the final one included, and each step's reward, terminated and truncated."""
    env = gymnasium.make(task.env, **task.kwargs)
    observations, results = [get_first_part(env.reset(seed=seed)[0])], []
    for action in actions:
        observation, reward, terminated, truncated, _ = env.step(action if action.shape else action.item())
        observations.append(get_first_part(observation))
        results.append((float(reward), terminated, truncated))
        if terminated or truncated:
            break
    return observations, results


def run_slots(env, slots, actions):
    """As `run_reference_episode`, for each of `slots`."""
    episodes, observations = {slot: ([], []) for slot in slots}, env.reset(np.array(slots))
    while len(active := env.active):
        for slot, row in zip(active.tolist(), observations[0], strict=True):
            episodes[slot][0].append(row.tobytes())
        observations, *columns = env.step(actions[active, env.step_count])
        for slot in active.tolist():
            episodes[slot][1].append(tuple(column.item(slot) for column in columns))
    assert [len(part) for part in observations] == [0] * len(observations)
    for slot, row in zip(slots, env.observe(np.array(slots))[0], strict=True):
        episodes[slot][0].append(row.tobytes())
    return episodes


def test_any_sequence_of_resets_gives_the_reference_episodes(suite, actions):
    expected = [run_reference_episode(suite.task, seed, actions[seed]) for seed in range(SLOT_COUNT)]
    env = suite.make_env(np.arange(SLOT_COUNT))
    for slots in ([3, 0, 4], [1], [2, 3], [1]):
        assert run_slots(env, slots, actions) == {slot: expected[slot] for slot in slots}
    assert env.lengths.tolist() == [len(results) for _, results in expected]
    assert env.returns.tolist() == pytest.approx([sum(row[0] for row in results) for _, results in expected])


@pytest.mark.parametrize("suite", [task for task in TASKS if task.env != "Pendulum-v1"], indirect=True, ids=str)
def test_recordings_of_unequal_lengths_are_replayed(suite, actions):
    recordings = [actions[slot, : 1 + 7 * slot] for slot in range(SLOT_COUNT)]
    env = suite.make_env(np.arange(SLOT_COUNT))
    actual = [[row.tobytes()] for row in env.reset()[0]]
    for _, slots, observations in replay_actions(env, recordings):
        for slot, row in zip(slots, observations[0], strict=True):
            actual[slot].append(row.tobytes())
    assert actual == [run_reference_episode(suite.task, seed, recordings[seed])[0] for seed in range(SLOT_COUNT)]


def test_a_failed_episode_can_be_replayed(suite):
    result = gridarena.evaluate(lambda _: 0, suite.task.env, range(3), env_kwargs=suite.task.kwargs)
    replay = result.replay()
    assert replay.episode.outcome != "success"
    assert f"{replay.episode.outcome}, {replay.episode.steps} steps" in repr(replay)
    if suite.task.env in ("Taxi-v4", "CliffWalking-v1") or suite.task.kwargs.get("is_slippery") is False:
        assert replay.loop.length == 1


def test_an_invalid_final_observation_does_not_fail_the_run(monkeypatch):
    class Absorbing(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 2, 1.0, True, False, {}

    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", Absorbing, max_episode_steps=5))
    assert gridarena.evaluate(lambda _: 0, "Own-v0", range(2)).mean_return == 1


def test_an_exception_in_a_minigrid_task_is_reported_as_the_tasks_fault(monkeypatch):
    class Faulty(EmptyEnv):
        def step(self, action):
            raise KeyError("enemy")

    monkeypatch.setitem(gymnasium.registry, "Faulty-v0", EnvSpec("Faulty-v0", Faulty))
    with pytest.raises(TaskError, match=r"Faulty-v0 itself failed at step 1\. KeyError: 'enemy'"):
        gridarena.evaluate(lambda _: 0, "Faulty-v0", [0])
