"""The advice in each rejection of Python code is followed, and the result equals a plain loop."""

import random
from pathlib import Path

import numpy as np
import pytest
from advice import choose_push, evaluate_episodes, expect_advice, run_push_episodes
from networks import write_zip

SOURCE = """
class Balancer:
    def __init__(self{parameters}): {body}
    def {method}(self, observation): return int(observation[2] > 0)
"""


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_source(parameters="", body="pass", method="act", appended=""):
    Path("agent.py").write_text(SOURCE.format(parameters=parameters, body=body, method=method) + appended)
    return "agent.py"


def test_another_method_name():
    with expect_advice("For a method or a function of another name") as advice:
        evaluate_episodes(write_source(method="move"))
    assert advice.find(r"option entry_point=(\S+)\.") == "module:Class.method"
    assert evaluate_episodes("agent.py", options={"entry_point": "agent:Balancer.move"}) == run_push_episodes()


def test_several_agents():
    with expect_advice("--option entry_point=") as advice:
        evaluate_episodes(write_source(appended="class Copy(Balancer): pass"))
    lines = advice.code.splitlines()
    assert len(lines) == 2
    for line in lines:
        assert evaluate_episodes("agent.py", options=dict([line.split()[1].split("=")])) == run_push_episodes()


def test_class_without_an_action_method():
    with expect_advice("has no method act(self, observation), nor get_action"):
        evaluate_episodes(write_source(method="move", appended="Agent = Balancer"))
    assert evaluate_episodes(write_source(method="get_action", appended="Agent = Balancer")) == run_push_episodes()


def test_constructor_with_another_parameter():
    with expect_advice("requires seed. Give it a default"):
        evaluate_episodes(write_source(", state_size, seed"))
    assert evaluate_episodes(write_source(", state_size, seed=0")) == run_push_episodes()


def test_untrained_agent():
    members = {"agent.py": Path(write_source()).read_text(), "q.pkl": ""}
    with expect_advice("it would run untrained"):
        evaluate_episodes(write_zip("agent.zip", members))
    loading = {"agent.py": Path(write_source(body="open('q.pkl').read()")).read_text()}
    assert evaluate_episodes(write_zip("agent.zip", members | loading)) == run_push_episodes()
    with expect_advice("its Q is empty"):
        evaluate_episodes(write_source(body="self.Q = {}"))
    path = write_source(body="self.Q = {}", appended="class Agent(Balancer): pass")
    assert evaluate_episodes(path) == run_push_episodes()


LOADED_SOURCE = """
import numpy as np
class {name}:
    def __init__(self): self.gains, self.step_count = {initial}, 0
    def {method}(self, observation):
        self.step_count += 1
        return int(self.gains @ observation > 0)
agent = {name}()
agent.gains = np.load("gains.npy")
agent.{method}(np.ones(4))
"""


@pytest.mark.parametrize(("name", "method"), [("Agent", "act"), ("Balancer", "select_action")])
def test_weights_that_are_loaded_into_a_module_level_instance(name, method):
    np.save("gains.npy", [0.0, 0, 1, 0])

    def write_agent(initial):
        source = LOADED_SOURCE.format(name=name, method=method, initial=initial)
        return write_zip("agent.zip", {"agent.py": source, "gains.npy": Path("gains.npy").read_bytes()})

    with expect_advice(f"a new {name} lacks the weights") as advice:
        evaluate_episodes(write_agent("np.zeros(4)"))
    options = dict([advice.code.split()[1].split("=")])
    assert evaluate_episodes("agent.zip", options=options) == run_push_episodes()
    assert evaluate_episodes(write_agent("np.load('gains.npy')")) == run_push_episodes()


def test_object_without_reset():
    class Agent:
        act, reset_hidden = staticmethod(choose_push), staticmethod(lambda: None)

    with expect_advice("Give it a reset() that does what you do"):
        evaluate_episodes(Agent())
    Agent.reset = staticmethod(Agent.reset_hidden)
    assert evaluate_episodes(Agent()) == run_push_episodes()


def test_exploring_object():
    class Agent:
        def act(self, observation, epsilon=0.5):
            return random.randrange(2) if random.random() < epsilon else choose_push(observation)

    with expect_advice("If its actions are meant to be random") as advice:
        evaluate_episodes(Agent())
    assert evaluate_episodes(Agent(), options=advice.find_options()) != run_push_episodes()
    assert evaluate_episodes(lambda observation: Agent().act(observation, 0)) == run_push_episodes()


def test_value_that_is_no_agent():
    with expect_advice("a function of the observation, an object"):
        evaluate_episodes({"weight": 1})
    assert evaluate_episodes(choose_push) == run_push_episodes()
