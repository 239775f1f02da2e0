"""Unregistered environments and global generators, against a plain loop."""

import pickle
import random
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from custom_envs import GlobalWalk, LateWalk, ModuleWalk, SelfSeedingWalk, Walk, list_returns, run_plain_loop
from gymnasium.wrappers import TimeLimit, TransformObservation
from minigrid.envs import EmptyEnv

import gridarena
from gridarena.evaluator.envs.factory import is_sequential, make_env
from gridarena.evaluator.envs.sources import create_task
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import build_suite
from gridarena.plugins.errors import TaskError

SEEDS = range(5)


def select_action(observation):
    return int(observation[0] < 0)


class DrawingPolicy(gridarena.Policy):
    """Acts as `select_action`, and draws from the global generators in between."""

    def act(self, batch):
        random.random(), np.random.normal()
        return (batch.observation[:, 0] < 0).astype(int)


@pytest.mark.parametrize("env_class", [Walk, GlobalWalk, SelfSeedingWalk, ModuleWalk, LateWalk])
@pytest.mark.parametrize("is_object", [False, True])
def test_episodes_equal_a_plain_loop(env_class, is_object):
    expected = run_plain_loop(env_class(), select_action, SEEDS)

    result = gridarena.evaluate(DrawingPolicy(), env_class() if is_object else env_class, SEEDS)

    assert list_returns(result) == expected


def test_registered_task_with_global_generators_as_an_object(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("GlobalWalk-v0", GlobalWalk)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    result = gridarena.evaluate(select_action, gymnasium.make(spec.id), SEEDS)

    assert list_returns(result) == run_plain_loop(GlobalWalk(), select_action, SEEDS)


def test_shards_of_a_sandboxed_agent(tmp_path):
    (path := tmp_path / "agent.py").write_text("class Agent:\n def act(self, o): return int(o[0] < 0)")
    expected = run_plain_loop(ModuleWalk(), select_action, range(500))

    assert list_returns(gridarena.evaluate(path, ModuleWalk, range(500))) == expected


@pytest.mark.parametrize("agent", ["random", select_action])
def test_callers_generators_are_restored(agent):
    def sample_after(function):
        random.seed(7), np.random.seed(7), np.random.normal()
        function()
        return random.random(), np.random.normal()

    assert sample_after(lambda: gridarena.evaluate(agent, GlobalWalk(), SEEDS)) == sample_after(lambda: None)


def test_only_a_task_with_shared_generators_is_sequential():
    class IndirectWalk(Walk):
        def __init__(self):
            super().__init__()
            self.sample_noise = sys.modules["random"].random

    classes = [Walk, GlobalWalk, ModuleWalk, LateWalk, IndirectWalk]

    assert [is_sequential(create_task(env_class, {})) for env_class in classes] == [False, True, True, True, True]


class Dice:
    def __init__(self):
        self.rng = random.Random()


DICE, GENERATORS, NAMESPACE = Dice(), {"wind": [random.Random()]}, SimpleNamespace(rng=random.Random())


class IndirectLateWalk(Walk):
    """Seeds and draws from the result of `get_generator`. No trial episode is long enough for the draw."""

    def __init__(self, get_generator):
        super().__init__(120)
        self.get_generator = get_generator

    def reset(self, *, seed=None, options=None):
        self.get_generator().seed(seed)
        return super().reset(seed=seed)

    def sample_noise(self):
        return self.get_generator().uniform(2, 9) if getattr(self, "step_count", 0) == 110 else 0.0


def make_closure(rng):
    return lambda: rng


@pytest.mark.parametrize(
    "get_generator",
    [
        lambda: DICE.rng,
        lambda: GENERATORS["wind"][0],
        lambda: NAMESPACE.rng,
        lambda rng=DICE.rng: rng,
        make_closure(np.random.RandomState()),
        partial(getattr, Dice(), "rng"),
    ],
    ids=["object", "container", "namespace", "default", "closure", "partial"],
)
def test_indirectly_shared_generator_equals_a_plain_loop(get_generator):
    result = gridarena.evaluate(DrawingPolicy(), lambda: IndirectLateWalk(get_generator), SEEDS)

    assert list_returns(result) == run_plain_loop(IndirectLateWalk(get_generator), select_action, SEEDS)


def test_task_that_samples_a_class_level_space_equals_a_plain_loop():
    class SamplingWalk(Walk):
        noise_space = gymnasium.spaces.Discrete(9)

        def reset(self, *, seed=None, options=None):
            self.noise_space.seed(seed)
            return super().reset(seed=seed)

        def sample_noise(self):
            return self.noise_space.sample() / 4 - 1

    result = gridarena.evaluate(DrawingPolicy(), SamplingWalk, SEEDS)

    assert list_returns(result) == run_plain_loop(SamplingWalk(), select_action, SEEDS)


def test_task_that_seeds_numpy_takes_64_bit_seeds():
    result = gridarena.evaluate(select_action, SelfSeedingWalk, [2**40 + 3])

    assert list_returns(result) == run_plain_loop(SelfSeedingWalk(), select_action, [3])


def test_minigrid_task_with_global_generators():
    class RandomStart(EmptyEnv):
        def _gen_grid(self, width, height):
            self.agent_start_pos = (random.randint(1, 2), random.randint(1, 3))
            super()._gen_grid(width, height)

    def walk(observation):
        return 1 if observation["image"][3, 5, 0] == 2 else 2

    factory = partial(RandomStart, size=5)

    assert list_returns(gridarena.evaluate(walk, factory, SEEDS)) == run_plain_loop(factory(), walk, SEEDS)


def test_unseeded_generator_is_rejected():
    class UnseededWalk(GlobalWalk):
        rng = np.random.default_rng()

        def sample_noise(self):
            return self.rng.normal()

    with pytest.raises(TaskError, match="does not repeat itself"):
        gridarena.evaluate(select_action, UnseededWalk, SEEDS)


def test_object_keeps_its_attributes_and_wrappers_and_is_not_stepped():
    def make():
        env = Walk()
        env.length = 9
        return TransformObservation(TimeLimit(env, 8), np.negative, None)

    result = gridarena.evaluate(select_action, env := make(), SEEDS)

    assert list_returns(result) == run_plain_loop(make(), select_action, SEEDS)
    assert not hasattr(env.unwrapped, "position")


def test_factory_with_arguments_is_the_whole_task():
    def make(scale):
        return gymnasium.wrappers.TransformReward(TimeLimit(Walk(20), 3), lambda reward: scale * reward)

    result = gridarena.evaluate(select_action, make, SEEDS, env_kwargs={"scale": 2, "max_episode_steps": 7})

    assert list_returns(result) == [2 * total for total in run_plain_loop(Walk(7), select_action, SEEDS)]


def test_factory_that_returns_one_object_is_rejected():
    env = GlobalWalk()

    with pytest.raises(TaskError, match="same environment each time"):
        gridarena.evaluate(select_action, lambda: env, SEEDS)


def test_task_of_a_lambda_is_picklable():
    task = pickle.loads(pickle.dumps(create_task(lambda: Walk(3), {})))

    assert make_env(task).unwrapped.length == 3


def test_default_time_limit():
    result = gridarena.evaluate(lambda observation: 3, "CliffWalking-v1", range(1))

    assert (result.mean_return, result.engine) == (-1000, "kernel")
    assert any("truncated at 1,000 steps" in note for note in result.notes)
    assert gridarena.evaluate(lambda observation: 0, gymnasium.make("Blackjack-v1"), SEEDS).mean_steps == 1


@pytest.fixture
def module_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "my_walk.py").write_text("from custom_envs import Walk\nvalue = 1\n")
    yield path
    sys.modules.pop("my_walk", None)


@pytest.mark.parametrize("reference", ["my_walk:Walk", "my_walk.py:Walk"])
def test_class_is_imported_from_the_working_directory(module_path, reference):
    result = gridarena.evaluate(select_action, reference, SEEDS)

    assert list_returns(result) == run_plain_loop(Walk(), select_action, SEEDS)


def test_edited_class_is_not_served_from_a_cache(module_path):
    lengths = []
    for length in (3, 10):
        module_path.write_text(f"import custom_envs\ndef make(): return custom_envs.Walk({length})\n")
        sys.modules.pop("my_walk", None)
        lengths.append(gridarena.evaluate(select_action, "my_walk:make", SEEDS).mean_steps)

    assert lengths == [3, 10]


@pytest.mark.parametrize(
    ("reference", "message"),
    [("my_wlak:Walk", "neither installed"), ("my_walk:Wakl", "Walk"), ("my_walk:value", "must be a class")],
)
def test_invalid_reference_is_rejected(module_path, reference, message):
    with pytest.raises(TaskError, match=message):
        create_task(reference, {})


def test_task_of_a_challenge_or_a_file_imports_nothing(module_path):
    sys.path.append(str(module_path.parent))

    with pytest.raises(TaskError, match="cannot import one"):
        build_suite(Task("my_walk:Walk"), SEEDS)

    assert "my_walk" not in sys.modules
