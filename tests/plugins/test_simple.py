"""Agents written in many ways, each against the loop that its author would write."""

import random
import sys

import gymnasium
import numpy as np
import pytest
import torch
from checkpoints import DOORKEY
from networks import SEEDS, SHORT_EPISODE_KWARGS, evaluate_actions, evaluate_in_process

import gridarena
from gridarena.plugins.randomness import RngUseDetector, seed_everything
from gridarena.plugins.simple import EPISODES_PER_AGENT

EMPTY = "MiniGrid-Empty-5x5-v0"
PRELUDE = """
import argparse, collections, dataclasses, enum, functools, itertools, random
import gymnasium, numpy as np, torch

def get_checksum(observation):
    return int(observation["image"].sum()) + observation["direction"]

"""
DETERMINISTIC = {
    "a bound method": """
class Agent:
    def __init__(self):
        self.history = []
        self.remember = self.history.append
    def act(self, observation):
        self.remember(get_checksum(observation))
        return sum(self.history) % 6
""",
    "a sentinel": """
START = object()
class Agent:
    def __init__(self):
        self.plan = START
    def act(self, observation):
        if self.plan is START:
            self.plan = [get_checksum(observation) % 3, 2, 1, 2, 0] * 9
        return self.plan.pop()
""",
    "a table of 1,001 lists": """
class Agent:
    def __init__(self):
        self.table = {key: [] for key in range(1001)}
    def act(self, observation):
        (visits := self.table[get_checksum(observation) % 1001]).append(1)
        return len(visits) % 3
""",
    "a large array": """
class Agent:
    def __init__(self):
        self.counts = np.zeros(2_000_000)
    def act(self, observation):
        self.counts[get_checksum(observation)] += 1
        return int(self.counts[get_checksum(observation)]) % 3
""",
    "a generator function": """
class Agent:
    def __init__(self):
        self.moves = (step * step % 5 for step in itertools.count())
    def act(self, observation):
        return (next(self.moves) + get_checksum(observation)) % 6
""",
    "a closure": """
def Agent():
    total = 0
    def act(observation):
        nonlocal total
        total += get_checksum(observation)
        return total % 6
    return argparse.Namespace(act=act)
""",
    "slots and an enum": """
class Mode(enum.Enum):
    TURN, WALK = 1, 2
@dataclasses.dataclass(slots=True)
class Agent:
    mode: Mode = Mode.TURN
    def act(self, observation):
        self.mode = Mode.WALK if self.mode is Mode.TURN or get_checksum(observation) % 2 else Mode.TURN
        return self.mode.value
""",
    "a layer changed through its data": """
class Agent:
    def __init__(self):
        self.layer = torch.nn.Linear(1, 1, bias=False)
        self.layer.weight.data.zero_()
    def act(self, observation):
        self.layer.weight.data += get_checksum(observation)
        return self.layer(torch.ones(1)).long() % 6
""",
    "learning across episodes": """
class Agent:
    def __init__(self):
        self.visits, self.episodes = collections.Counter(), 0
    def reset(self):
        self.episodes += 1
    def act(self, observation):
        self.visits[get_checksum(observation)] += 1
        return (self.visits[get_checksum(observation)] + self.episodes) % 6
""",
    "a class variable": """
class Agent:
    steps = 0
    def reset(self):
        self.recent = collections.deque(maxlen=3)
    def act(self, observation):
        Agent.steps += 1
        self.recent.append(get_checksum(observation))
        return (sum(self.recent) + Agent.steps) % 6
""",
    "arguments parsed at import": """
parser = argparse.ArgumentParser()
parser.add_argument("--shift", type=int, default=2)
arguments = parser.parse_args()
class Agent:
    def act(self, observation):
        return (get_checksum(observation) + arguments.shift) % 3
""",
    "a seed set in reset": """
class Agent:
    def reset(self):
        self.rng = np.random.default_rng(7)
        random.seed(7)
    def act(self, observation):
        return (self.rng.integers(6) + random.randrange(6) + get_checksum(observation)) % 6
""",
    "a cached method": """
class Agent:
    def __init__(self):
        self.number = functools.cache(lambda key, counter=itertools.count(): next(counter))
    def act(self, observation):
        return self.number(get_checksum(observation)) % 3
""",
}


def run_reference_loop(source):
    exec(source, names := {"__name__": __name__})
    env, agent, episodes = gymnasium.make(DOORKEY, **SHORT_EPISODE_KWARGS), None, []
    for seed in SEEDS:
        agent = agent if hasattr(agent, "reset") else names["Agent"]()
        getattr(agent, "reset", int)()
        observation, actions, ended = env.reset(seed=seed)[0], [], False
        while not ended:
            actions.append(int(agent.act(observation)))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            ended = terminated or truncated
        episodes.append(bytes(actions))
    return episodes


@pytest.mark.parametrize("style", DETERMINISTIC)
def test_an_agent_acts_as_in_its_authors_loop(tmp_path, monkeypatch, style):
    (path := tmp_path / "agent.py").write_text(source := PRELUDE + DETERMINISTIC[style])
    sandboxed, unconfined = evaluate_actions(path), evaluate_in_process(path).episodes.actions
    monkeypatch.setattr(sys, "argv", ["agent.py"])
    assert sandboxed == unconfined == run_reference_loop(source)
    assert len(set(sandboxed)) > 1


# The module's code, the body of __init__, and the expression that act returns.
RANDOM = {
    "numpy": ("", "self.rng = np.random.default_rng()", "self.rng.integers(3)"),
    "numpy, seeded": ("", "self.draw = np.random.default_rng(0).integers", "self.draw(3)"),
    "legacy numpy": ("", "self.parts = {'a': [np.random.RandomState(0)]}", "self.parts['a'][0].randint(3)"),
    "random": ("", "self.rng = random.Random(0)", "self.rng.randrange(3)"),
    "torch": ("", "self.rng = torch.Generator()", "torch.randint(3, (1,), generator=self.rng)"),
    "a space": ("", "self.space = gymnasium.spaces.Discrete(3)", "self.space.sample()"),
    "the module's": ("RNG = np.random.default_rng(0)", "pass", "RNG.integers(3)"),
    "made for each step": ("", "pass", "(np.random.default_rng().integers(3) + random.Random().randrange(3)) % 3"),
}


@pytest.mark.parametrize("reset", ["", "def reset(self): pass"], ids=["built anew", "reset"])
@pytest.mark.parametrize("style", RANDOM)
def test_a_random_agents_stream_depends_only_on_the_episode(tmp_path, style, reset):
    before, init, draw = RANDOM[style]
    source = f"{before}\nclass Agent:\n def __init__(self): {init}\n def act(self, _): return {draw}\n {reset}"
    (path := tmp_path / "agent.py").write_text(PRELUDE + source)
    actions = evaluate_actions(path, EMPTY)
    assert len(set(actions)) == len(actions)
    assert evaluate_actions(path, EMPTY) == actions
    if style != "a space" or not reset:  # A space makes its generator in the first episode of a block.
        assert evaluate_actions(path, EMPTY, seeds=[5]) == [actions[5]]


def test_an_in_process_agents_own_generator_is_seeded():
    class Agent:
        def __init__(self):
            self.rng = np.random.default_rng()

        def act(self, observation):
            return self.rng.integers(3)

    first, second = (gridarena.evaluate(Agent(), EMPTY, range(300)) for _ in range(2))
    assert first.episodes == second.episodes
    assert first.ci95[0] < 0.45 < first.ci95[1] < first.ci95[0] + 0.1


THREADED_AGENT = """
import random, threading
import numpy as np

class Agent:
    def act(self, observation):
        thread = threading.Thread(target=self.record_unseeded_draws)
        thread.start()
        thread.join()
        return 0

    def record_unseeded_draws(self):
        with open({path!r}, "a") as file:
            print(np.random.default_rng().random(), random.Random().random(), file=file)
"""


@pytest.mark.parametrize("form", ["object", "unconfined file"])
def test_another_threads_unseeded_generators_use_system_entropy(tmp_path, form):
    (path := tmp_path / "agent.py").write_text(source := THREADED_AGENT.format(path=str(tmp_path / "draws")))
    exec(source, namespace := {})
    for _ in range(2):
        evaluate_actions(namespace["Agent"]) if form == "object" else evaluate_in_process(path)
    draws = (tmp_path / "draws").read_text().split()
    assert len(set(draws)) == len(draws) > 0


DRAWS = {
    "random": lambda generators: random.gauss(),
    "numpy": lambda generators: np.random.randint(2),
    "torch": lambda generators: torch.rand(1),
    "own": lambda generators: generators[0].integers(2),
}


@pytest.mark.parametrize("source", DRAWS)
@pytest.mark.parametrize("later_episode_count", [0, 2])
def test_a_single_draw_is_detected(source, later_episode_count):
    detector, generators = RngUseDetector(), [np.random.default_rng()]
    for seed in range(3):
        detector.start_episode(generators, seed)
        assert not detector.was_rng_used()
    DRAWS[source](generators)
    for seed in range(later_episode_count):
        detector.start_episode(generators, seed)
    assert detector.was_rng_used()


def test_detection_does_not_change_the_seeded_streams():
    seed_everything(7)
    expected = random.random(), np.random.random()
    (detector := RngUseDetector()).start_episode([], 7)
    detector.was_rng_used()
    assert (random.random(), np.random.random()) == expected


def test_each_block_of_seeds_is_independent():
    class Agent:
        episodes = 0

        def reset(self):
            self.episodes += 1

        def act(self, observation):
            return (self.episodes + int(observation["image"].sum())) % 3

    assert evaluate_actions(Agent, seeds=range(EPISODES_PER_AGENT + 20))[EPISODES_PER_AGENT:] == evaluate_actions(
        Agent, seeds=range(EPISODES_PER_AGENT, EPISODES_PER_AGENT + 20)
    )
