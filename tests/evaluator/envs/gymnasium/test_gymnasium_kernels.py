"""The kernels against the reference Gymnasium. GRIDARENA_TEST_STEPS sets the minimum number of steps for each case."""

import os
from itertools import count

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from reference_loop import CONTROLLERS, FunctionAgent, get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite, load_suite, unpack_suite

STEPS = int(os.environ.get("GRIDARENA_TEST_STEPS", 1500))
LIMIT = {"max_episode_steps": 60}
TASKS = [
    *map(Task, [*CONTROLLERS, "FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4"]),
    Task("CliffWalking-v1", LIMIT),
    Task("CliffWalkingSlippery-v1", LIMIT),
    Task("CartPole-v1", {"sutton_barto_reward": True}),
    Task("Pendulum-v1", {"g": 9.81}),
    Task("MountainCar-v0", {"goal_velocity": 0.03}),
    Task("MountainCarContinuous-v0", {"goal_velocity": 0.05}),
    Task("FrozenLake-v1", {"desc": ["SFS", "FHF", "FFG"], "is_slippery": False}),
    Task("Taxi-v4", {"is_rainy": True}),
]


def compute_action_values(transitions, steps):
    """Textbook value iteration: each action's value in each state, with a horizon of `steps`."""
    values = dict.fromkeys(transitions, 0.0)
    for _ in range(steps):
        by_action = {
            state: [
                sum(
                    p * (reward + (0 if terminates else values[next_state]))
                    for p, next_state, reward, terminates in results
                )
                for results in row.values()
            ]
            for state, row in transitions.items()
        }
        values = {state: max(row) for state, row in by_action.items()}
    return by_action


def make_expert(task, env):
    if task.env in CONTROLLERS:
        return CONTROLLERS[task.env]
    by_action = compute_action_values(env.P, 40)
    return lambda state: int(np.argmax(by_action[state]))


@pytest.mark.parametrize("agent", ["expert", "random"])
@pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.env}{task.kwargs or ''}")
def test_every_step_matches_the_reference(task, agent):
    env = gymnasium.make(task.env, **task.kwargs)
    env.action_space.seed(0)
    act = make_expert(task, env.unwrapped) if agent == "expert" else lambda _: env.action_space.sample()
    episodes, steps = [], 0
    for seed in count():
        if steps >= STEPS:
            break
        (observation, _), episode_return, done, episode = env.reset(seed=seed), 0.0, False, []
        while not done:
            before, action = np.asarray(observation).tobytes(), act(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            episode.append((before, action, (float(reward), terminated, truncated)))
            episode_return, done = episode_return + float(reward), terminated or truncated
        episodes.append((episode, episode_return))
        steps += len(episode)

    suite = unpack_suite(build_suite(task, range(len(episodes))).to_bytes())
    assert suite.has_kernel
    kernel_env = suite.make_env(np.arange(len(episodes)))
    observations = kernel_env.reset()
    while len(slots := kernel_env.active):
        expected, actions, results = zip(*(episodes[slot][0][kernel_env.step_count] for slot in slots), strict=True)
        assert observations[0].tobytes() == b"".join(expected)
        observations, *columns = kernel_env.step(np.array(actions))
        assert tuple(zip(*(column[slots].tolist() for column in columns), strict=True)) == results
    assert kernel_env.lengths.tolist() == [len(episode) for episode, _ in episodes]
    assert kernel_env.returns.tolist() == [episode_return for _, episode_return in episodes]


@pytest.mark.parametrize(
    "task", [Task("FrozenLake-v1"), Task("Taxi-v4", LIMIT), Task("CliffWalkingSlippery-v1", LIMIT)]
)
def test_the_optimal_return_matches_value_iteration(task):
    suite, env = load_suite(task, range(20)), gymnasium.make(task.env, **task.kwargs)
    by_action = compute_action_values(env.unwrapped.P, env.spec.max_episode_steps)
    expected = [max(by_action[env.reset(seed=seed)[0]]) for seed in range(20)]
    assert suite.family.compute_optimal_returns(suite) == pytest.approx(expected, abs=1e-9)
    assert suite.family.compute_optimal_returns(suite, max_states=20) is None


def test_initial_states_are_deduplicated_only_in_deterministic_tasks():
    assert load_suite(Task("Taxi-v4"), range(3000)).initial_state_count == 300
    assert load_suite(Task("FrozenLake-v1", {"is_slippery": False}), range(50)).initial_state_count == 1
    assert load_suite(Task("FrozenLake-v1"), range(50)).initial_state_count == 50


def test_a_gymnasium_with_other_rules_falls_back_with_a_warning(monkeypatch, caplog):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: step(self, 1 - action))
    assert not build_suite(Task("CartPole-v1"), range(5)).has_kernel
    assert "runs on stock Gymnasium" in caplog.text


def test_a_reregistered_id_gets_neither_kernel_nor_cached_suite(monkeypatch):
    assert load_suite(Task("CartPole-v1"), range(5)).has_kernel
    monkeypatch.setattr(gymnasium.registry["CartPole-v1"], "max_episode_steps", 7)
    result = gridarena.evaluate(FunctionAgent(CONTROLLERS["CartPole-v1"]), "CartPole-v1", range(5))
    assert (result.engine, result.mean_return) == ("stock", 7)


def test_a_rule_outside_the_table_runs_on_the_reference():
    kwargs = {"fickle_passenger": True, **LIMIT}
    act = make_expert(Task("Taxi-v4"), gymnasium.make("Taxi-v4").unwrapped)
    result = gridarena.evaluate(FunctionAgent(act), "Taxi-v4", range(8), env_kwargs=kwargs)
    assert result.engine == "stock"
    assert get_steps_and_returns(result) == run_gymnasium_loop(
        lambda: gymnasium.make("Taxi-v4", **kwargs), act, range(8)
    )
