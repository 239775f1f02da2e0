import json
import pickle

import pytest
from typer.testing import CliRunner

from gridarena.cli import app
from gridarena.plugins.errors import OptionError
from gridarena.plugins.hooks import AgentSpec
from gridarena.plugins.registry import get_registry

DEFAULTS = {"iterations": "10"}
LOOKUPS = {
    "get": lambda settings: settings.get("iterations", "10"),
    "contains": lambda settings: settings["iterations"] if "iterations" in settings else "10",
    "pop": lambda settings: settings.pop("iterations", "10"),
    "union": lambda settings: (DEFAULTS | settings)["iterations"],
}
COPIES = {
    "dict": lambda settings: dict(settings)["iterations"],
    "copy": lambda settings: settings.copy()["iterations"],
    "keywords": lambda settings: (lambda iterations: iterations)(**settings),
    "json": lambda settings: json.loads(json.dumps(settings))["iterations"],
    "pickle": lambda settings: pickle.loads(pickle.dumps(settings))["iterations"],
}


@pytest.fixture
def run_training(monkeypatch):
    def run(read_iterations, *arguments):
        spec = AgentSpec("custom", None, train=lambda job: job.out.write_text(read_iterations(job.settings)))
        monkeypatch.setitem(get_registry().agents, spec.name, spec)
        command = ["train", spec.name, "--env", "MiniGrid-Empty-5x5-v0", *map(str, arguments)]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return run


@pytest.mark.parametrize("style", LOOKUPS | COPIES)
def test_a_setting_that_is_read_is_accepted(run_training, tmp_path, style):
    result = run_training((LOOKUPS | COPIES)[style], "--out", tmp_path / "model", "--set", "iterations=2")
    assert (result.exit_code, (tmp_path / "model").read_text()) == (0, "2")


@pytest.mark.parametrize("style", LOOKUPS)
def test_a_setting_that_is_never_read_is_reported(run_training, tmp_path, style):
    with pytest.raises(OptionError, match=r"never read the setting iteratons.*Did you mean iterations"):
        run_training(LOOKUPS[style], "--out", tmp_path / "model", "--set", "iteratons=2")
    assert (tmp_path / "model").read_text() == "10"


def test_the_corrected_command_trains_every_seed_again(run_training, tmp_path):
    with pytest.raises(OptionError, match="iteratons"):
        run_training(LOOKUPS["get"], "--out", tmp_path, "--seeds", "0:2", "--set", "iteratons=2")
    run_training(LOOKUPS["get"], "--out", tmp_path, "--seeds", "0:2", "--set", "iterations=2")
    assert [path.read_text() for path in tmp_path.glob("custom/*/seed-*")] == ["2", "2"]


def test_a_required_setting_that_is_missing_is_named(run_training, tmp_path):
    with pytest.raises(OptionError, match=r"needs --set iterations=VALUE\. Settings given: iteratons"):
        run_training(lambda settings: settings["iterations"], "--out", tmp_path / "model", "--set", "iteratons=2")
