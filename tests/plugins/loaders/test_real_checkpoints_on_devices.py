"""Every neural file that an expected.json lists gives its expected episodes on the code path of a GPU."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from one_hot_lstm import export_one_hot_lstm
from simulated_cuda import alias_cuda_to_cpu

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.plugins.options import Options

SEED_COUNT = 4
_DIRECTORY = os.environ.get("GRIDARENA_TEST_CHECKPOINTS")
EXPECTED = {
    str((index.parent / name).relative_to(_DIRECTORY)): entry
    for index in (sorted(Path(_DIRECTORY).rglob("expected.json")) if _DIRECTORY else ())
    for name, entry in json.loads(index.read_text()).items()
    # The pickles hold Q-tables, and no reader accepts the whole module.
    if "refuse" not in entry and not name.endswith((".pkl", "module_lunarlander.pt"))
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EXPECTED)
def test_file_gives_its_expected_episodes(real_checkpoints, tmp_path, name, device):
    expected, path = EXPECTED[name], real_checkpoints / name
    if "through" in expected:
        path = export_one_hot_lstm(path, expected["env"], tmp_path / "agent.onnx")
    # Blackjack registers no time limit.
    kwargs = expected.get("env_kwargs", {}) | ({"max_episode_steps": 100} if "Blackjack" in expected["env"] else {})
    first_seed = int(expected.get("seeds", "0:").partition(":")[0])
    suite = load_suite(Task(expected["env"], kwargs), range(first_seed, first_seed + SEED_COUNT))
    entry = Entry(find_checkpoint_files(path), None, Options.parse(expected.get("options", {})))
    with alias_cuda_to_cpu() if device == "cpu" else nullcontext():
        result = evaluate_entry(entry, suite, None, device=device)
    assert result.device == "cuda"
    column = "steps" if "steps" in expected else "returns"
    if expected.get("chaotic"):
        # The expected episodes come from float32, and rounding changes each of them.
        assert result.mean_return == pytest.approx(
            evaluate_entry(entry, suite, None, device="cpu").mean_return, rel=0.1
        )
    else:
        assert getattr(result.episodes, column).tolist() == expected[column][:SEED_COUNT]
