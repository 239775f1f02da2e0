"""Every file that expected.json lists gives its episode lengths, requires options, or is rejected."""

import json
import os
from pathlib import Path

import pytest
from one_hot_lstm import export_one_hot_lstm

import gridarena
from gridarena.plugins.errors import OptionsNeeded

_DIRECTORY = os.environ.get("GRIDARENA_TEST_CHECKPOINTS")
EXPECTED = {
    part + name: entry
    for part in ("", "prepared/")
    for name, entry in (
        json.loads(Path(_DIRECTORY, part, "expected.json").read_text()) if _DIRECTORY else {"none": {}}
    ).items()
}
CAUSES = {
    "course/missing_weights.onnx": r"\.onnx\.data, which is missing.*external_data=False",
    "public/goal_conditioned.pt": r"6 input channels.*3 channels",
    "public/other_task.onnx": r"input \[1,24\] and gives 4 outputs.*another task",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_file_gives_what_is_expected(real_checkpoints, tmp_path, name):
    entry, path = EXPECTED[name], real_checkpoints / name
    if "refuse" in entry:
        with pytest.raises(gridarena.CheckpointError, match=CAUSES.get(name)):
            gridarena.evaluate(path, entry["env"], range(4))
        return
    if entry.get("asks"):
        with pytest.raises(OptionsNeeded, match="--option"):
            gridarena.evaluate(path, entry["env"], range(4), options={"view": entry["options"].get("view")})
    if "through" in entry:
        path = export_one_hot_lstm(path, entry["env"], tmp_path / "agent.onnx")
    seeds = range(*map(int, entry["seeds"].split(":")))
    result = gridarena.evaluate(path, entry["env"], seeds, options=entry.get("options"))
    assert [episode.steps for episode in result.episodes] == entry["steps"]
    assert result.mean_return == pytest.approx(entry["mean_return"], abs=1e-6)


def test_torch_ac_samples_as_its_own_evaluation_does(real_checkpoints):
    result = gridarena.evaluate(real_checkpoints / "public/torch_ac_cuda.pt", "MiniGrid-DoorKey-5x5-v0")
    assert result.options["actions"] == "sample"
    assert result.mean_return == pytest.approx(0.92, abs=0.02)
