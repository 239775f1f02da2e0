import os
import subprocess
import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from checkpoints import DOORKEY

import gridarena
from gridarena import Options, Policy
from gridarena.evaluator.envs.suite import make_stratified_suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.results.statistics import compute_mean, compute_stratified_interval
from gridarena.evaluator.rollout import exact
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import TaskError

SEEDS = int(os.environ.get("GRIDARENA_TEST_SEEDS", 4000))
SAMPLE = {"actions": "sample"}


class TablePolicy(Policy):
    """Fixed scores for each state of a table, or for what is ahead on a grid."""

    deterministic = memoryless = True
    scores = "probabilities"

    def __init__(self, actions=3):
        self.table = np.random.default_rng(1).random((500, actions)) ** 2

    def act(self, batch):
        observation = batch.observation
        return self.table[observation["image"][:, 3, 5, 0] if isinstance(observation, dict) else observation]


def assert_within_sampling_error(exact_result, sampled):
    episodes = sampled.episodes
    assert exact_result.exact and not sampled.exact
    assert exact_result.ci95 == (exact_result.mean_return, exact_result.mean_return)
    assert sum(exact_result.outcome_rates.values()) == pytest.approx(1)
    for metric, values in {"mean_return": episodes.returns, "mean_steps": episodes.steps}.items():
        error = values.std() / len(values) ** 0.5
        print(
            f"{metric}: exact {getattr(exact_result, metric)}, sampled {values.mean():.8f}, standard error {error:.1e}"
        )
        assert getattr(exact_result, metric) == pytest.approx(values.mean(), abs=3.5 * error + 1e-9)
    assert exact_result.success_rate == pytest.approx(sampled.success_rate, abs=2 / len(episodes) ** 0.5)


@pytest.mark.parametrize(("env", "count"), [(DOORKEY, 816), ("MiniGrid-DoorKey-8x8-v0", 20_400), ("Taxi-v4", 300)])
def test_a_task_has_its_known_number_of_initial_states(env, count):
    suite = load_suite(Task(env), "all")
    assert len(suite.seeds) == len(set(suite.initial_states.iter_keys())) == count
    assert compute_mean(suite.probabilities * count) == 1


def test_the_solver_has_an_exact_return():
    suite = load_suite(Task(DOORKEY), "all")
    assert round(compute_mean(suite.family.compute_optimal_returns(suite), suite.probabilities), 5) == 0.96931


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("MiniGrid-DoorKey-16x16-v0", "more than 200,000 ways"),
        ("MiniGrid-GoToDoor-5x5-v0", "more than 200,000 ways"),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", "steps are random"),
        ("BabyAI-GoToRedBall-v0", "draws a level again"),
        ("CartPole-v1", "no table of transitions"),
    ],
)
def test_other_tasks_are_rejected_with_the_reason(env, reason):
    with pytest.raises(TaskError, match=f"{env} cannot be scored exactly.*{reason}"):
        gridarena.evaluate("random", env, "all")


@pytest.mark.parametrize(("agent", "options"), [("dqn", {}), ("lstm", {}), ("dqn", SAMPLE), ("random", {})])
def test_exact_metrics_agree_with_many_seeds(agent, options):
    exact_result, sampled = (
        gridarena.evaluate(agent, DOORKEY, seeds, options=options) for seeds in ("all", range(SEEDS))
    )
    assert_within_sampling_error(exact_result, sampled)


@pytest.mark.parametrize(
    ("env", "actions", "options"),
    [
        ("MiniGrid-LavaGapS5-v0", 3, SAMPLE),
        ("MiniGrid-MemoryS7-v0", 4, SAMPLE | {"action_map": [2, 0, 1, 5]}),
        ("FrozenLake-v1", 4, {}),
        ("FrozenLake-v1", 4, SAMPLE),
        ("Taxi-v4", 6, SAMPLE),
    ],
)
def test_propagated_probabilities_agree_with_many_seeds(env, actions, options):
    exact_result, sampled = (
        gridarena.evaluate(TablePolicy(actions), env, seeds, options=options) for seeds in ("all", range(3000))
    )
    assert_within_sampling_error(exact_result, sampled)


def test_propagated_probabilities_equal_a_matrix_power():
    policy, table = TablePolicy(4), gymnasium.make("FrozenLake-v1").unwrapped.P
    matrix = np.zeros((16, 16))
    for state, by_action in table.items():
        for action, outcomes in by_action.items():
            for probability, next_state, _, _ in outcomes:
                matrix[state, next_state] += probability * policy.table[state, action] / policy.table[state].sum()
    result = gridarena.evaluate(policy, "FrozenLake-v1", "all", env_kwargs={"max_episode_steps": 9}, options=SAMPLE)
    assert (
        result.mean_return == result.success_rate == pytest.approx(np.linalg.matrix_power(matrix, 9)[0, 15], abs=1e-12)
    )


@pytest.mark.parametrize("max_steps", [1, 6, 100])
def test_both_exact_methods_give_the_same_metrics(max_steps):
    class WallFollower(TablePolicy):
        def act(self, batch):
            return np.where(batch.image[:, 3, 5, 0] == 2, 1, 2)

    task = {"env": "MiniGrid-Empty-Random-6x6-v0", "seeds": "all", "env_kwargs": {"max_steps": max_steps}}
    rolled_out, propagated = (gridarena.evaluate(WallFollower(), **task, options=options) for options in ({}, SAMPLE))
    metrics = [(result.mean_return, result.mean_steps, result.success_rate) for result in (rolled_out, propagated)]
    assert metrics[0] == pytest.approx(metrics[1], abs=1e-11)
    assert rolled_out.success_rate > 0


@pytest.mark.parametrize(("env", "actions"), [("MiniGrid-Empty-Random-5x5-v0", 3), ("FrozenLake-v1", 4)])
@pytest.mark.parametrize("reason", ["has a memory", "randomness of its own", "too many states"])
def test_other_agents_get_an_estimate_around_the_exact_score(env, actions, reason, monkeypatch):
    policy = TablePolicy(actions)
    exact_result = gridarena.evaluate(policy, env, "all", options=SAMPLE)
    policy.memoryless, policy.deterministic = reason != "has a memory", reason != "randomness of its own"
    monkeypatch.setattr(exact, "MAX_STATES", 5)
    estimate = gridarena.evaluate(policy, env, "all", options=SAMPLE)
    assert not estimate.exact and reason in estimate.notes[0]
    assert estimate.ci95[0] < exact_result.mean_return < estimate.ci95[1] < estimate.ci95[0] + 0.04
    stored = Episodes.from_bytes(estimate.episodes.to_bytes(), np.arange(3))
    assert stored == estimate.episodes and compute_mean(stored.returns, stored.weights) == estimate.mean_return


def test_an_estimate_of_a_deterministic_agent_has_the_exact_mean_in_a_nonzero_interval():
    def act(observation):
        return 1 if observation["image"][3, 5, 0] == 2 else 2

    env = "MiniGrid-MemoryS13Random-v0"
    suite, policy = load_suite(Task(env), "all"), TablePolicy()
    policy.act = lambda batch: np.array([act({"image": image}) for image in batch.image])
    estimate, rolled_out = gridarena.evaluate(act, env, "all"), RolloutCollector(policy).collect(suite, Options())
    assert estimate.mean_return == pytest.approx(rolled_out.returns @ suite.probabilities, abs=1e-11)
    assert estimate.ci95[0] < estimate.mean_return < estimate.ci95[1]


@pytest.mark.parametrize("failure_rate", [0.0005, 0.01, 0.4])
def test_a_stratified_interval_covers_the_true_mean(failure_rate):
    sample, rng = make_stratified_suite(load_suite(Task(DOORKEY), "all")), np.random.default_rng(0)
    success_probabilities = 1 - failure_rate * 2 * rng.random(816)[sample.seeds]
    true_mean, covered = success_probabilities @ sample.probabilities, 0
    for _ in range(300):
        returns = (rng.random(len(success_probabilities)) < success_probabilities).astype(float)
        low, high = compute_stratified_interval(returns, sample.probabilities, sample.seeds, (0, 1))
        covered += low <= true_mean <= high
    assert covered / 300 > 0.92


def test_other_ids_hide_which_initial_state_an_episode_has():
    suite = load_suite(Task(DOORKEY), "all")
    known, secret = (
        make_stratified_suite(suite),
        make_stratified_suite(replace(suite, episode_ids=suite.episode_ids + 1)),
    )
    assert not set(known.episode_ids) & set(secret.episode_ids)
    assert (known.seeds == secret.seeds).mean() < 0.02
    assert sorted(known.seeds) == sorted(secret.seeds)


def test_the_command_marks_an_exact_score(run_evaluate):
    output = run_evaluate("random", "--env", DOORKEY, "--seeds", "all")
    assert "all 816 starts" in output and "(exact)" in output and "% out of time" in output
    assert "Best possible 0.9693056" in output


def test_the_command_reports_equal_exact_scores(run_evaluate):
    assert "+0.0000, equal" in run_evaluate("dqn", "tabular", "--env", "MiniGrid-Empty-5x5-v0", "--seeds", "all")


def test_the_command_marks_an_exact_mean_over_tasks(run_evaluate):
    output = run_evaluate("dqn", "--env", DOORKEY, "--env", "MiniGrid-Empty-5x5-v0", "--seeds", "all")
    assert output.splitlines()[-1].startswith("Mean over 2 tasks: 0.962") and output.endswith("(exact)\n")


def test_the_command_imports_neither_scipy_stats_nor_matplotlib():
    command = [sys.executable, "-X", "importtime", "-c", "from gridarena.cli import main; main()", "evaluate", "random"]
    imports = subprocess.run([*command, "--env", DOORKEY, "--seeds", "all"], capture_output=True, text=True, check=True)
    assert "gridarena.evaluator.rollout.exact" in imports.stderr
    assert "scipy.stats" not in imports.stderr and "matplotlib" not in imports.stderr
