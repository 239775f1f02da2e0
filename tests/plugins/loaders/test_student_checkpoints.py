"""Every file that students/expected.json lists gives its expected episodes, or is rejected. None is misread."""

import io
import json
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import CheckpointError, OptionsNeeded
from gridarena.plugins.loaders.pickles import read_pickle, to_array
from gridarena.plugins.options import Options

_INDEX_PATH = Path(os.environ.get("GRIDARENA_TEST_CHECKPOINTS", ""), "students", "expected.json")
EXPECTED = json.loads(_INDEX_PATH.read_text()) if _INDEX_PATH.is_file() else {}


def export_binned_table(path, entry, target):
    """Export the agent that the entry's note describes."""
    table, space = to_array(read_pickle(io.BytesIO(path.read_bytes()))), gymnasium.make(entry["env"]).observation_space
    edges = [np.linspace(low, high, 20) for low, high in zip(space.low, space.high, strict=True)]

    def choose_action(observation):
        return int(table[tuple(map(np.digitize, observation, edges))].argmax())

    return gridarena.export(choose_action, target, env=entry["env"], env_kwargs=entry["env_kwargs"])


@pytest.mark.parametrize("name", EXPECTED)
def test_file_gives_expected_episodes_or_is_rejected(tmp_path, name):
    entry, path = EXPECTED[name], _INDEX_PATH.parent / name

    def evaluate_file(options=None):
        seeds = range(*map(int, entry["seeds"].split(":")))
        return gridarena.evaluate(path, entry["env"], seeds, env_kwargs=entry.get("env_kwargs"), options=options)

    if entry.get("refuse"):
        with pytest.raises(CheckpointError, match=entry["names"]):
            evaluate_file()
        return
    if entry.get("asks"):
        with pytest.raises(OptionsNeeded) as question:
            evaluate_file()
        assert entry["options"] in [trial.options for trial in question.value.trials]
    if "through" in entry:
        path = export_binned_table(path, entry, tmp_path / "agent.bundle")
    result = evaluate_file(entry.get("options"))
    assert result.mean_return == pytest.approx(entry["mean_return"], abs=1e-6)
    column = "steps" if "steps" in entry else "returns"
    assert getattr(result.episodes, column).round(6).tolist() == entry[column]  # The file has 6 decimals.


def test_true_assumption_holds_although_a_rare_activation_scores_higher(real_checkpoints):
    entry = Entry({"model.pt": real_checkpoints / "students/tanh_cartpole.pt"})
    suite = load_suite(Task("CartPole-v1"), range(20))
    result = evaluate_entry(entry, suite, None, rules=Rules(assume=Options(activation="tanh")))
    assert result.episodes.returns.tolist() == EXPECTED["tanh_cartpole.pt"]["returns"]
    with pytest.raises(OptionsNeeded, match="assumption is not used"):
        evaluate_entry(entry, suite, None, rules=Rules(assume=Options(activation="relu")))
