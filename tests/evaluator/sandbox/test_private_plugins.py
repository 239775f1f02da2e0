"""A task plugin's source reaches only the runs on its own open tasks."""

import sys
from pathlib import Path

import pytest
from installing import SitePackages

from gridarena.evaluator.sandbox import get_unconfined_reason
from gridarena.evaluator.sandbox.filesystem import subtract_paths

pytestmark = pytest.mark.skipif(get_unconfined_reason(), reason="needs the sandbox")

HOOK_PLUGIN = """
import gridarena
def make():
    import gymnasium
    return gymnasium.make("FrozenLake-v1", max_episode_steps=1)
@gridarena.hookimpl
def register_environments():
    return [gridarena.EnvironmentSpec({env_id!r}, make)]
"""
REGISTERING_PLUGIN = """
import gymnasium
from gymnasium.envs.toy_text import FrozenLakeEnv
class Lake(FrozenLakeEnv): pass
gymnasium.register("Registered-v0", "registered_task:Lake", max_episode_steps=1)
"""
AGENTS_HOOK = "@gridarena.hookimpl\ndef register_agents():\n    return []\n"
PLUGINS = ["hook_task", "registered_task", "broken_task", "mixed_plugin"]
AGENT = """
import importlib.util, sys
class Agent:
    def act(self, observation):
        for name in {plugins}:
            exposures = ["memory"] * (name in sys.modules)
            for label, suffix in (("source", ".py"), ("metadata", "-1.2.dist-info/METADATA")):
                try:
                    open("{site}/" + name + suffix).read()
                    exposures.append(label)
                except PermissionError:
                    pass
            if exposures:
                print(name, *exposures, end=";")
        return 0
"""
SCRIPT = """
from pathlib import Path
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.sandbox import get_readable_source_reason, get_shared_sandbox
from gridarena.evaluator.suites import load_suite

def print_exposures(env_id, rules):
    suite = load_suite(Task(env_id, {"max_episode_steps": 1} if env_id == "Taxi-v4" else {}), [0])
    print(evaluate_entry(Entry({"agent.py": Path("agent.py")}), suite, get_shared_sandbox(), rules=rules).output)

print_exposures("Taxi-v4", Rules())
print_exposures("Hook-v0", Rules(open_tasks=[]))
print_exposures("Hook-v0", Rules())
print_exposures("Hook-v0", Rules(open_tasks=[Task("Registered-v0")]))
for env_id in ("Taxi-v4", "Hook-v0", "Registered-v0", "Mixed-v0"):
    print(get_readable_source_reason(env_id))
"""
MIXED = "mixed_plugin memory source metadata;"


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    site = SitePackages(tmp_path_factory.mktemp("private"))
    sources = [HOOK_PLUGIN.format(env_id="Hook-v0"), REGISTERING_PLUGIN, "raise ImportError"]
    for name, source in zip(PLUGINS, [*sources, HOOK_PLUGIN.format(env_id="Mixed-v0") + AGENTS_HOOK], strict=True):
        site.add_plugin(name, source)
        (site.packages / f"{name}-1.2.dist-info/RECORD").write_text(f"{name}.py,,\n{name}-1.2.dist-info/METADATA,,\n")
    (site.directory / "agent.py").write_text(AGENT.format(plugins=PLUGINS, site=site.packages))
    return site.run(sys.executable, "-c", SCRIPT).stdout.splitlines()


def test_a_run_on_another_task_gets_no_task_plugin(lines):
    assert lines[0] == MIXED


def test_a_run_on_a_hidden_task_does_not_get_its_plugin(lines):
    assert lines[1] == MIXED


def test_a_run_gets_the_plugins_of_its_open_tasks(lines):
    assert lines[2:4] == [f"{name} memory source metadata;{MIXED}" for name in ("hook_task", "registered_task")]


def test_only_a_task_whose_plugin_registers_agents_is_reported_as_readable(lines):
    assert lines[4:7] == ["None"] * 3
    assert "source of Mixed-v0 in the package mixed_plugin" in lines[7]


def test_subtract_paths_follows_no_link_into_an_excluded_directory(tmp_path):
    for name in ("lib/site/open/a.py", "lib/site/secret/b.py", "lib/other.so"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "lib/link").symlink_to("site")
    paths = subtract_paths([tmp_path / "lib", tmp_path / "lib/site/secret/b.py"], [tmp_path / "lib/site/secret"])
    assert {path.relative_to(tmp_path) for path in paths} == {Path("lib/site/open"), Path("lib/other.so")}
