import json
import sys
from importlib.metadata import EntryPoint
from types import ModuleType

import pytest

from gridarena import ScoredSubmission
from gridarena.plugins.registry import Registry

HEAD = "from gridarena import *\n@hookimpl\n"
GOOD = HEAD + "def register_agents():\n    return [AgentSpec('good', print)]\n"
WRAPPER = "from gridarena import *\n@hookimpl(wrapper=True)\ndef register_agents():\n"
OLD_WRAPPER = WRAPPER.replace("wrapper=", "hookwrapper=")


def make_agent_source(name, options=""):
    return GOOD.replace("'good'", repr(name)).replace("@hookimpl", f"@hookimpl({options})")


@pytest.fixture
def load_plugins(monkeypatch):
    def load(**sources):
        for name, source in sources.items():
            monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
            exec(source, vars(module))
        return Registry(EntryPoint(name, name, "gridarena") for name in sources)

    return load


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (HEAD + "def register_agent(): pass", "register_agent"),
        (HEAD + "def register_agents(extra): pass", "extra"),
        (HEAD + "def register_agents(): return ['name']", "must return AgentSpec objects, not str"),
        (HEAD + "def register_agents(): raise SystemExit('no GPU')", "no GPU"),
        (GOOD, "'good', and that name is taken"),
        (GOOD.replace("'good'", "'half'") + "@hookimpl\ndef register_metrics(): return 1 / 0", "ZeroDivisionError"),
        (make_agent_source("good", "tryfirst=True"), "'good', and that name is taken"),
        (WRAPPER + "    1 / 0\n    yield", "ZeroDivisionError"),
        (WRAPPER + "    (yield).clear()\n    1 / 0", "ZeroDivisionError"),
        (WRAPPER + "    yield", "must return the results"),
        (WRAPPER + "    yield\n    yield", "second yield"),
        (WRAPPER + "    return [*(yield), ['name']]", "must return AgentSpec objects, not str"),
        (WRAPPER + "    return (yield) * 2", "'good', and that name is taken"),
        (OLD_WRAPPER + "    (yield).force_exception(KeyError('lost'))", "lost"),
    ],
)
def test_a_broken_plugin_is_excluded_by_name(load_plugins, caplog, source, cause):
    registry = load_plugins(a_good=GOOD, broken=source)
    assert list(registry.agents) == ["good"]
    assert cause in registry.plugins[1].error
    assert "Plugin broken" in caplog.text


def test_hookimpl_options_order_the_loaders(load_plugins):
    registry = load_plugins(
        a=make_agent_source("a", "tryfirst=True"),
        b=make_agent_source("b"),
        c=make_agent_source("c"),
        d=make_agent_source("d", "trylast=True"),
    )
    assert list(registry.agents) == ["a", "c", "b", "d"]


CHANGED = "[[spec for spec in specs if spec.name != 'dropped'] for specs in {}] + [AgentSpec('added', print)]"


@pytest.mark.parametrize(
    "wrapper",
    [
        WRAPPER + "    results = yield\n    return " + CHANGED.format("results"),
        OLD_WRAPPER + f"    outcome = yield\n    outcome.force_result({CHANGED.format('outcome.get_result()')})",
    ],
    ids=["wrapper", "hookwrapper"],
)
def test_a_wrapper_changes_the_specs_of_healthy_plugins(load_plugins, wrapper):
    broken = HEAD + "def register_agents(): 1 / 0"
    registry = load_plugins(a_wrapper=wrapper, broken=broken, dropped=make_agent_source("dropped"), good=GOOD)
    assert list(registry.agents) == ["good", "added"]
    assert [plugin.provides for plugin in registry.plugins] == [["added"], [], [], ["good"]]
    assert [plugin.name for plugin in registry.plugins if plugin.error] == ["broken"]


def test_healthy_plugins_are_called_once(load_plugins, capsys):
    load_plugins(first=HEAD + "def register_agents(): print('called')", second=GOOD)
    assert capsys.readouterr().out == "called\n"


def test_several_broken_plugins_are_all_named(load_plugins):
    failing = HEAD + "def register_metrics(): 1 / 0"
    registry = load_plugins(a=failing, b=GOOD, c=GOOD, d=failing, e=make_agent_source("e"))
    assert [plugin.name for plugin in registry.plugins if plugin.error] == ["a", "c", "d"]
    assert list(registry.agents) == ["e", "good"]


def test_a_plugin_may_be_an_object(monkeypatch):
    monkeypatch.setitem(sys.modules, "holder", module := ModuleType("holder"))
    source = "from gridarena import *\nclass Hooks:\n    @hookimpl(specname='register_agents')\n"
    exec(source + "    def mine(self): yield AgentSpec('mine', print)\nhooks = Hooks()", vars(module))
    assert list(Registry([EntryPoint("holder", "holder:hooks", "gridarena")]).agents) == ["mine"]


def test_failures_do_not_change_the_order_of_listeners(load_plugins, capsys, caplog):
    def make_listener_source(options, body):
        return f"from gridarena import *\n@hookimpl({options})\ndef submission_scored(submission): {body}"

    registry = load_plugins(
        a=make_listener_source("tryfirst=True", "print('first')"),
        b=make_listener_source("", "print('second')"),
        c=make_listener_source("wrapper=True", "print('before'); yield; print('after', submission.id)"),
        d=make_listener_source("wrapper=True", "1 / 0; yield"),
        e=make_listener_source("wrapper=True", "yield; 1 / 0"),
        f=make_listener_source("", "raise SystemExit"),
    )
    registry.notify_submission_scored(ScoredSubmission(7, "doorkey-6x6", "team", "onnx", 0.5, (0.4, 0.6)))
    assert capsys.readouterr().out.splitlines() == ["before", "first", "second", "after 7"]
    assert [message.split()[1] for message in caplog.messages] == ["d", "f", "e"]


def test_every_listener_is_called_even_if_one_fails(load_plugins, caplog):
    listening = "heard = []\n" + HEAD + "def submission_scored(submission): heard.append(submission.id)"
    registry = load_plugins(a_first=listening, failing=HEAD + "def submission_scored(): 1 / 0", last=listening)
    registry.notify_submission_scored(ScoredSubmission(7, "doorkey-6x6", "team", "onnx", 0.5, (0.4, 0.6)))
    assert sys.modules["a_first"].heard == sys.modules["last"].heard == [7]
    assert "Plugin failing failed" in caplog.text


def test_commands_keep_working_beside_a_plugin_that_cannot_be_imported(python_site):
    python_site.add_plugin("broken", "import no_such_library")
    python_site.add_plugin("good", GOOD)

    listed = python_site.run_gridarena("plugins", "list").stdout
    evaluated = python_site.run_gridarena("evaluate", "random", "--env", "MiniGrid-Empty-5x5-v0", "--json")

    assert "broken (broken 1.2) is broken: ModuleNotFoundError" in listed
    assert "good (good 1.2)\n  good" in listed
    assert evaluated.stderr.count("Plugin broken") == 1
    assert json.loads(evaluated.stdout)["mean_return"] > 0
