import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from installing import ROOT
from safetensors import safe_open

import gridarena
from gridarena.agents.lstm import reader
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import create_setup
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.registry import get_registry

FRESH_SEEDS = range(1_000_000, 1_010_000)
MEMORY, GO_TO_DOOR = "MiniGrid-MemoryS7-v0", "MiniGrid-GoToDoor-5x5-v0"
SHIPPED = [(name, env) for name in ("dqn", "lstm", "tabular") for env in get_registry().get_agent(name).weights]


@pytest.mark.parametrize(
    ("agent", "task", "min_score"),
    [
        ("dqn", "DoorKey-6x6", 0.968),
        ("lstm", "DoorKey-6x6", 0.968),
        ("tabular", "DoorKey-6x6", 0.965),
        ("dqn", "Empty-5x5", 0.954),
        ("lstm", "Empty-5x5", 0.954),
        ("tabular", "Empty-5x5", 0.954),
        ("tabular", "DoorKey-8x8", 0.97),
        ("dqn", "DoorKey-8x8", 0.96),
        ("lstm", "DoorKey-8x8", 0.96),
        ("lstm", "MemoryS7", 0.95),
        ("lstm", "GoToDoor-5x5", 0.95),
    ],
)
def test_scores_on_fresh_seeds(agent, task, min_score):
    result = gridarena.evaluate(agent, f"MiniGrid-{task}-v0", FRESH_SEEDS)
    assert result.mean_return >= min_score
    assert not result.calibrated


@pytest.mark.parametrize(("level", "min_score"), [("GoToRedBall", 0.99), ("GoToLocal", 0.9)])
def test_lstm_follows_babyais_missions_on_fresh_seeds(level, min_score):
    assert gridarena.evaluate("lstm", f"BabyAI-{level}-v0", FRESH_SEEDS[:500]).success_rate >= min_score


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Taxi-v4"])
def test_tabular_is_within_a_hundredth_of_value_iteration(env):
    suite = load_suite(Task(env), "all")
    best = suite.family.compute_optimal_returns(suite) @ suite.probabilities
    assert 0.99 * best <= gridarena.evaluate("tabular", env, "all").mean_return <= best + 1e-9


@pytest.mark.parametrize(
    ("agent", "env", "min_score"),
    [("dqn", "CartPole-v1", 475), ("dqn", "LunarLander-v3", 200), ("lstm", "Pendulum-v1", -170)],
)
def test_scores_on_gymnasiums_tasks(agent, env, min_score):
    assert gridarena.evaluate(agent, env, FRESH_SEEDS[:200]).mean_return >= min_score


class AblatedPolicy(gridarena.Policy):
    """The shipped lstm, on batches that `ablate` has modified."""

    deterministic = True

    def __init__(self, env, ablate):
        checkpoint = gridarena.Checkpoint({"shipped": get_registry().get_agent("lstm").weights[env]}, None)
        self.policy = reader.load(checkpoint, create_setup(load_suite(Task(env), [0]), gridarena.Options()))
        self.policy.use(self.policy.conventions[0])
        self.ablate = ablate

    def act(self, batch):
        return self.policy.act(self.ablate(batch))


@pytest.mark.parametrize(
    ("env", "ablate"),
    [
        (MEMORY, lambda batch: replace(batch, first=np.ones(len(batch), bool))),
        (GO_TO_DOOR, lambda batch: replace(batch, texts=["go to the door"] * len(batch.texts))),
        ("BabyAI-GoToLocal-v0", lambda batch: replace(batch, texts=["go to the red ball"] * len(batch.texts))),
    ],
    ids=["state cleared each step", "colour left out of the mission", "another mission"],
)
def test_lstm_fails_under_ablation(env, ablate):
    seeds = FRESH_SEEDS[:300]
    assert gridarena.evaluate(AblatedPolicy(env, lambda batch: batch), env, seeds).success_rate >= 0.95
    assert gridarena.evaluate(AblatedPolicy(env, ablate), env, seeds).success_rate < 0.6


@pytest.mark.parametrize(("agent", "env"), SHIPPED)
def test_the_docs_give_the_command_that_made_each_file(agent, env):
    with safe_open(get_registry().get_agent(agent).weights[env], "numpy") as file:
        metadata = file.metadata()
    expected = ["gridarena", "train", agent, "--env", env, "--seed", metadata["seed"]]
    assert shlex.split(metadata["command"])[:7] == expected
    assert f"`{metadata['command']}`" in (ROOT / "docs" / "agents.md").read_text()


def list_imported_libraries(script):
    script += "\nimport sys\nprint(*{'numpy', 'numba', 'torch'} & set(sys.modules))"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_registration_imports_no_numeric_library():
    script = """
from gridarena.agents import dqn, lstm, tabular
for plugin in (dqn, lstm, tabular):
    plugin.register_agents()
"""
    assert list_imported_libraries(script) == []


def test_the_tabular_loader_needs_only_numpy():
    assert list_imported_libraries("import gridarena.agents.tabular.reader") == ["numpy"]
