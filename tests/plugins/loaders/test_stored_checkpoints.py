"""Files that each release wrote. Add an archive for each release, and never change one."""

import json
import shutil
from pathlib import Path

import pytest

import gridarena


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("stored/*.zip")), ids=lambda path: path.stem)
def test_stored_checkpoints_give_their_original_episodes(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert {entry["agent"] for entry in expected.values()} >= {"onnx", "table", "dqn", "lstm", "tabular"}
    for name, entry in expected.items():
        result = gridarena.evaluate(tmp_path / name, entry["env"], range(len(entry["steps"])))
        assert (result.agent, result.options, result.episodes.steps.tolist()) == (
            entry["agent"],
            entry["options"],
            entry["steps"],
        )
