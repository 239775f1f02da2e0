import sys
import zlib
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import AtariPreprocessing, FlattenObservation, FrameStackObservation
from installing import read_code_blocks
from reference_loop import CONTROLLERS, FunctionAgent, get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.evaluator.contract import ContractChecker
from gridarena.evaluator.envs import factory
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry
from gridarena.evaluator.suites import load_suite, unpack_suite
from gridarena.plugins.errors import AgentError, OptionError, TaskError
from gridarena.plugins.registry import get_registry

SHORT = {"max_episode_steps": 40}


class Nested(gymnasium.Env):
    """Observations of every kind, and a reward that shows whether the agent received them."""

    observation_space = spaces.Dict(
        cell=spaces.Discrete(5, start=-2),
        direction=spaces.Tuple([spaces.Box(0, 9, (3,), np.uint8), spaces.Box(-1, 1, (2, 2), np.float64)]),
    )
    action_space = spaces.Discrete(300)

    def __init__(self, **changes):
        vars(self).update(changes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action) - 200, self.np_random.random() < 0.2, False, {}

    def observe(self):
        rng = self.np_random
        return {
            "cell": int(rng.integers(-2, 3)),
            "direction": (rng.integers(9, size=3, dtype="u1"), rng.random((2, 2))),
        }


class Unseeded(Nested):
    def step(self, action):
        return self.observe(), np.random.default_rng().random(), False, False, {}


class ReportsSuccess(Nested):
    def step(self, action):
        return self.observe(), 0.0, True, False, {"is_success": action == 1}


class InfiniteReward(Nested):
    def step(self, action):
        return self.observe(), np.inf, True, False, {}


@pytest.fixture
def register(monkeypatch):
    def register(env_class, max_episode_steps=10, **changes):
        spec = EnvSpec("Own-v0", lambda: env_class(**changes), max_episode_steps=max_episode_steps)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
        return spec.id

    return register


def make_hash_agent(action_space):
    """Acts on every bit of the observation."""

    def act(observation):
        digest = zlib.crc32(
            observation.tobytes() if isinstance(observation, np.ndarray) else repr(observation).encode()
        )
        if isinstance(action_space, spaces.Discrete):
            return int(digest % action_space.n)
        return np.sin(digest % 1000 + np.arange(action_space.shape[0])).astype(np.float32) * action_space.high

    return act


def require_package(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.mark.parametrize(
    "name",
    [
        "Blackjack-v1",
        "LunarLander-v3",
        "LunarLanderContinuous-v3",
        "BipedalWalker-v3",
        pytest.param("Hopper-v5", marks=require_package("mujoco")),
    ],
)
def test_a_task_without_a_kernel_matches_the_reference_loop(name):
    act = make_hash_agent(gymnasium.make(name).action_space)
    result = gridarena.evaluate(FunctionAgent(act), name, range(4), env_kwargs=SHORT)
    assert result.engine == "stock"
    assert get_steps_and_returns(result) == run_gymnasium_loop(lambda: gymnasium.make(name, **SHORT), act, range(4))


def test_nested_observations_reach_a_file_in_the_sandbox_as_they_are(register, tmp_path):
    name, path = register(Nested), tmp_path / "agent.py"
    path.write_text(
        "import zlib\nclass Agent:\n    def act(self, seen):\n        return zlib.crc32(repr(seen).encode()) % 300"
    )
    result = gridarena.evaluate(path, name, range(20), trust_code=True)
    assert get_steps_and_returns(result) == run_gymnasium_loop(name, make_hash_agent(Nested.action_space), range(20))
    assert (result.outcomes, result.success_rate) == ({"finished": 20}, 0)


def test_a_continuous_action_may_be_a_number_or_a_list(tmp_path):
    path = tmp_path / "agent.py"
    path.write_text("class Agent:\n    def act(self, seen):\n        return [7] if seen[2] > 0 else -0.5")

    def act(observation):
        return np.float32([2 if observation[2] > 0 else -0.5])

    result = gridarena.evaluate(path, "Pendulum-v1", range(3), trust_code=True)
    assert get_steps_and_returns(result) == run_gymnasium_loop("Pendulum-v1", act, range(3))


def test_a_continuous_action_is_clipped():
    name = "MountainCarContinuous-v0"  # Its cost depends on the unclipped action.
    assert gridarena.evaluate(FunctionAgent(lambda _: 5), name, [0], env_kwargs=SHORT).mean_return == pytest.approx(-4)


@pytest.mark.parametrize(
    ("action", "message"),
    [([1, 2], "2 values where the task's has 1"), (np.nan, "NaN or infinite"), ("left", "not one action")],
)
def test_a_wrong_continuous_action_is_named(action, message):
    with pytest.raises(AgentError, match=f"at step 1: .*{message}"):
        gridarena.evaluate(FunctionAgent(lambda _: action), "Pendulum-v1", [0])


@pytest.mark.parametrize("name", ["Pendulum-v1", "Taxi-v4", "LunarLanderContinuous-v3"])
def test_the_random_agents_episode_depends_on_its_seed_alone(name):
    batched, alone = (gridarena.evaluate("random", name, seeds, env_kwargs=SHORT) for seeds in (range(6), [4]))
    assert batched.episodes[4] == alone.episodes[0]
    assert len(set(batched.episodes.returns)) > 2


def test_wrappers_are_applied_in_their_order():
    wrappers = [{"name": "FrameStackObservation", "stack_size": 3}, "FlattenObservation"]
    act = make_hash_agent(spaces.Discrete(2))
    result = gridarena.evaluate(FunctionAgent(act), "CartPole-v1", range(5), env_kwargs={"wrappers": wrappers})
    expected = run_gymnasium_loop(
        lambda: FlattenObservation(FrameStackObservation(gymnasium.make("CartPole-v1"), 3)), act, range(5)
    )
    assert (result.engine, get_steps_and_returns(result)) == ("stock", expected)


@require_package("ale_py")
def test_atari_with_its_preprocessing():
    kwargs = {"frameskip": 1, "max_num_frames_per_episode": 600}
    wrappers = ["AtariPreprocessing", {"name": "FrameStackObservation", "stack_size": 4}]
    act = make_hash_agent(spaces.Discrete(6))
    result = gridarena.evaluate(FunctionAgent(act), "ALE/Pong-v5", range(2), env_kwargs=kwargs | {"wrappers": wrappers})

    def make():
        return FrameStackObservation(AtariPreprocessing(gymnasium.make("ALE/Pong-v5", **kwargs)), 4)

    assert get_steps_and_returns(result) == run_gymnasium_loop(make, act, range(2))
    assert result.mean_return < 0


@pytest.mark.parametrize(
    ("name", "act", "outcome"),
    [
        ("CartPole-v1", CONTROLLERS["CartPole-v1"], "success"),
        ("CartPole-v1", lambda _: 0, "failure"),
        ("MountainCar-v0", CONTROLLERS["MountainCar-v0"], "success"),
        ("MountainCar-v0", lambda _: 0, "timeout"),
        ("Pendulum-v1", CONTROLLERS["Pendulum-v1"], "finished"),
        ("LunarLander-v3", lambda _: 0, "failure"),
    ],
)
def test_outcomes(name, act, outcome):
    assert gridarena.evaluate(FunctionAgent(act), name, range(3)).outcomes == {outcome: 3}


def test_a_task_may_report_success_in_info(register):
    outcomes = [
        gridarena.evaluate(FunctionAgent(act), register(ReportsSuccess), [0]).outcomes
        for act in (lambda _: 1, lambda _: 0)
    ]
    assert outcomes == [{"success": 1}, {"failure": 1}]


@pytest.mark.parametrize("task", [Task("Taxi-v4"), Task("Pendulum-v1"), Task("BipedalWalker-v3")], ids=str)
def test_a_suite_survives_serialization(task):
    suite = load_suite(task, range(1100))
    stored = unpack_suite(suite.to_bytes())
    for name in ("family", "digest", "task", "spaces", "return_bounds", "reward_threshold", "versions", "has_kernel"):
        assert getattr(stored, name) == getattr(suite, name)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task("LunarLander-v2"), "retired. Its successor is LunarLander-v3"),
        (Task("Hopper-v3"), "retired. Its successor is Hopper-v5"),
        (Task("cartpole"), "Did you mean CartPole-v"),
        (Task("CartPole-v1", {"gravity": 3}), "unexpected keyword argument 'gravity'"),
        (Task("FrozenLake-v1", {"map_name": None}), "does not repeat itself"),
        (Task("CartPole-v1", {"wrappers": "FlattenObservation"}), "must be a list"),
        (Task("CartPole-v1", {"wrappers": ["FrameStack"]}), "Did you mean FrameStackObservation"),
        (Task("CartPole-v1", {"wrappers": [{"name": "RecordVideo"}]}), "cannot have the wrapper 'RecordVideo'"),
        (Task("CartPole-v1", {"wrappers": ["FrameStackObservation"]}), "missing 1 required.*stack_size"),
    ],
)
def test_a_task_that_cannot_be_scored_is_rejected_with_the_cause(task, message):
    with pytest.raises(TaskError, match=message):
        load_suite(task, range(5))


@pytest.mark.parametrize(
    ("env_class", "changes", "message"),
    [
        (Unseeded, {}, "does not repeat itself.*at step 1"),
        (InfiniteReward, {}, "reward that is NaN or infinite"),
        (Nested, {"action_space": spaces.Tuple([spaces.Discrete(2)])}, "actions of Own-v0 are Tuple"),
        (Nested, {"observation_space": spaces.Text(5)}, "hold a Text space"),
        (Nested, {"observation_space": spaces.Box(0, 1, (3,))}, "not of its space"),
    ],
)
def test_a_faulty_environment_is_rejected_with_the_cause(register, env_class, changes, message):
    with pytest.raises(TaskError, match=message):
        load_suite(Task(register(env_class, **changes)), [0])


def test_a_missing_extra_is_named_with_its_install_line(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    monkeypatch.setattr(factory, "find_spec", lambda _: None)
    monkeypatch.delitem(gymnasium.registry, "ALE/Breakout-v5", raising=False)
    commands = {
        "LunarLander-v3": r'pip install swig && pip install --no-build-isolation "gridarena\[box2d\]"',
        "ALE/Breakout-v5": r'pip install "gridarena\[atari\]"',
    }
    for name, command in commands.items():
        with pytest.raises(TaskError, match=command):
            load_suite(Task(name), [0])


@pytest.mark.parametrize(
    ("options", "message"), [({"view": "full"}, "only one view"), ({"actions": "sample"}, "continuous")]
)
def test_options_that_the_task_cannot_have_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        gridarena.evaluate(FunctionAgent(lambda _: 0), "Pendulum-v1", [0], options=options)


def test_the_manuals_task_works(monkeypatch):
    plugin = {}
    exec(source := read_code_blocks("docs/plugins.md", "python")[-1], plugin)
    assert len(source.splitlines()) < 20
    monkeypatch.setitem(get_registry().environments, "Steer-v0", plugin["register_environments"]()[0])
    assert gridarena.evaluate(lambda position: -10 * position, "Steer-v0", range(9)).outcomes == {"success": 9}
    (finding,) = {
        check.failure
        for check in ContractChecker(Entry({}, "random"), load_suite(Task("Steer-v0"), range(3)), None).run_checks()
    }
    assert finding is None
