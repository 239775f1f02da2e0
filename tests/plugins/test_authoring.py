"""A plugin author's path, from `plugins new` or the manual to a score on a server."""

import json
import sys

import pytest
from checkpoints import DOORKEY
from custom_envs import Walk
from installing import ROOT, SitePackages, read_code_blocks
from server_site import create_small_server
from typer.testing import CliRunner

from gridarena import GridArenaError
from gridarena.cli import app
from gridarena.evaluator.contract import check_task
from gridarena.evaluator.envs.sources import create_task
from gridarena.plugins import hooks

# The commands share one process and its sandbox, because start-up would dominate separate ones.
RUN_COMMANDS = """
import json, pathlib, sys
import pytest
from typer.testing import CliRunner
from gridarena.cli import app

outputs = {}
for name, arguments in json.loads(sys.argv[1]).items():
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    outputs[name] = result.stdout
outputs["pytest"] = pytest.main(["-q", "--disable-plugin-autoload", "my-agent", "my-task"])
pathlib.Path("outputs.json").write_text(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def new_plugin(tmp_path_factory):
    """The site in which a plugin from `plugins new` is installed, and the output of each command that was run on it."""
    site = SitePackages(tmp_path_factory.mktemp("author"))
    site.run_gridarena("plugins", "new", "my-agent")
    site.run_gridarena("plugins", "new", "my-task", "--task")
    site.pip_install(site.directory / "my-agent")
    site.pip_install(site.directory / "my-task")
    commands = {
        "list": "plugins list",
        "train": f"train my-agent --env {DOORKEY} --seed 1 --out trained.npz",
        "check": "plugins check my-agent --checkpoint trained.npz",
        "evaluate": f"evaluate trained.npz random --env {DOORKEY} --seeds 0:1000 --json",
        "check_task": "plugins check my-task",
        "save_challenge": "admin save-challenge my-task/challenge.toml --data task-data",
    }
    site.run(sys.executable, "-c", RUN_COMMANDS, json.dumps({name: line.split() for name, line in commands.items()}))
    return site, json.loads((site.directory / "outputs.json").read_text())


def test_a_new_plugin_is_listed(new_plugin):
    assert "my-agent (gridarena_my_agent 0.1.0)" in new_plugin[1]["list"]


def test_a_new_plugin_passes_its_own_test(new_plugin):
    assert new_plugin[1]["pytest"] == pytest.ExitCode.OK


def test_a_new_plugin_keeps_the_contract(new_plugin):
    assert "ok " in new_plugin[1]["check"] and "FAIL" not in new_plugin[1]["check"]


def test_a_new_task_passes_its_checks_and_becomes_a_challenge(new_plugin):
    assert new_plugin[1]["check_task"].count("ok ") == 4
    assert "my-task" in new_plugin[1]["save_challenge"]


def test_check_reports_a_task_that_keeps_state_in_its_class():
    class SharedWalk(Walk):
        lengths = []  # noqa: RUF012

        def reset(self, *, seed=None, options=None):
            self.lengths[:] = [5 + seed // 2]
            return super().reset(seed=seed)

        def step(self, action):
            self.length = self.lengths[0]
            return super().step(action)

    failures = [result.check for result in check_task(create_task(SharedWalk, {})) if result.failure]

    assert failures == ["gives the same episodes in a batch as one at a time"]


def test_a_new_plugin_scores_above_the_random_agent(new_plugin):
    trained, baseline = json.loads(new_plugin[1]["evaluate"])
    assert trained["agent"] == "my-agent"
    assert trained["ci95"][0] > baseline["ci95"][1]


def test_a_new_plugin_gets_the_same_score_on_a_server(new_plugin, monkeypatch):
    site, outputs = new_plugin
    expected, _ = json.loads(outputs["evaluate"])
    monkeypatch.setenv("PYTHONPATH", str(site.packages))
    with create_small_server(site.directory) as server:
        submission = server.upload(server.add_user("author"), (site.directory / "trained.npz").read_bytes()).json()
        assert submission["result"]["mean_return"] == expected["mean_return"]
        arguments = ["trained.npz", "--challenge", "doorkey-6x6", "--server", server.address, "--json"]
        assert json.loads(site.run_gridarena("evaluate", *arguments).stdout)["episodes"] == expected["episodes"]


@pytest.mark.parametrize(
    ("name", "message"), [("../up", "cannot be"), ("dqn", "already installed"), ("taken", "exists")]
)
def test_an_unusable_name_is_rejected(tmp_path, name, message):
    (tmp_path / "taken").mkdir()
    with pytest.raises(GridArenaError, match=message):
        CliRunner().invoke(app, ["plugins", "new", name, "--in", str(tmp_path)], catch_exceptions=False)


def test_the_manuals_plugin_works(python_site):
    project = python_site.directory / "wall-follower"
    project.mkdir()
    (project / "pyproject.toml").write_text(read_code_blocks("docs/plugins.md", "toml")[0])
    (project / "wall_follower.py").write_text("\n".join(read_code_blocks("docs/plugins.md", "python")[:2]))
    python_site.pip_install(project)

    python_site.run_gridarena("plugins", "check", "wall-follower")
    result = json.loads(python_site.run_gridarena("evaluate", "wall-follower", "--env", "BigRoom-v0", "--json").stdout)

    assert (result["success_rate"], result["engine"]) == (1, "stock")
    assert result["metrics"]["longest_episode"] == max(episode["steps"] for episode in result["episodes"])


def test_the_manual_describes_every_hook():
    names = [name for name, value in vars(hooks).items() if hasattr(value, "gridarena_spec")]
    assert len(names) == 4
    assert all(f"`{name}" in (ROOT / "docs/plugins.md").read_text() for name in names)
