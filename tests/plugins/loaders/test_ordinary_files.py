"""Python files as they are written for training, each against its author's evaluation loop."""

import io
import pickle
import subprocess
import sys

import gymnasium
import pytest
import torch
from networks import write_zip
from reference_loop import get_steps_and_returns, run_gymnasium_loop

import gridarena
from gridarena.plugins.errors import AgentError, CheckpointError, OptionError, OptionsNeeded

CARTPOLE, SEEDS, ENV_KWARGS = "CartPole-v1", range(3), {"max_episode_steps": 60}
PRELUDE = """
import abc, os, pickle, random
import gymnasium, numpy as np, torch

def push(observation):
    return int(observation[2] > 0)

class ReplayBuffer:
    def sample(self, count): ...

class Noise:
    def get_action(self, action): return action
"""
NETWORK = """
class Network(torch.nn.Module):
    def __init__(self, state_size, action_size):
        super().__init__()
        self.layer = torch.nn.Linear(state_size, action_size)
    def act(self, state):
        return self.layer(torch.as_tensor(state)).argmax()

class DQNAgent:
    def __init__(self, state_size, action_size, gamma=0.99):
        self.network, self.buffer = Network(state_size, action_size), ReplayBuffer()
        {load}
    def select_action(self, state, epsilon):
        return random.randrange(2) if random.random() < epsilon else self.network.act(state)
"""
LOAD = "self.network.load_state_dict(torch.load('dqn.pt'))"
torch.save(
    {"layer.weight": torch.eye(4)[[2, 2]] * torch.tensor([[-1], [1]]), "layer.bias": torch.zeros(2)},
    WEIGHTS := io.BytesIO(),
)


@pytest.fixture(scope="module")
def expected():
    return run_gymnasium_loop(CARTPOLE, lambda observation: int(observation[2] > 0), SEEDS)


def evaluate_source(directory, source, members=None, env=CARTPOLE, **options):
    (path := directory / "solution.py").write_text(PRELUDE + source)
    if members:
        path = write_zip(directory / "solution.zip", {path.name: path.read_text()} | members)
    return get_steps_and_returns(gridarena.evaluate(path, env, SEEDS, env_kwargs=ENV_KWARGS, options=options))


ACCEPTED = {
    **{
        name: f"class Balancer:\n  def {name}(self, state): return push(state)"
        for name in ("act", "get_action", "select_action", "choose_action", "predict")
    },
    "Agent without act": "class Agent:\n  def get_action(self, state): return push(state)",
    "function": "def select_action(state): return push(state)",
    "abstract base": """
class Agent(abc.ABC):
    @abc.abstractmethod
    def act(self, state): raise NotImplementedError
class Balancer(Agent):
    def act(self, state): return push(state)
""",
    "spaces": """
class Agent:
    def __init__(self, action_space, *, observation_space=None, state_size=9):
        env = gymnasium.make("CartPole-v1")
        assert (observation_space, action_space, state_size) == (env.observation_space, env.action_space, 9)
    def act(self, state): return push(state)
""",
    "action and log_prob": "class A:\n  def act(self, s): return torch.tensor([push(s)]), torch.tensor(-0.0), None",
    "value and action": "class A:\n  def act(self, s): return 1.0, np.int64(push(s))",
    "zero epsilon": """
class Balancer:
    epsilon, epsilon_min = 0, 0.01
    def act(self, state): return random.randrange(2) if random.random() < self.epsilon else push(state)
""",
    "pyplot": """
import matplotlib.pyplot as plt
class Balancer:
    def reset(self): plt.plot([1, 2]); plt.savefig("curve.png"); plt.show(); plt.close()
    def act(self, state): return push(state)
""",
    "cached numba function": """
from numba import njit
@njit(cache=True)
def is_leaning_right(state): return state[2] > 0
class Balancer:
    def act(self, state): return int(is_leaning_right(state))
""",
}


@pytest.mark.parametrize("style", ACCEPTED)
def test_file_equals_its_authors_loop(tmp_path, expected, style):
    assert evaluate_source(tmp_path, ACCEPTED[style]) == expected


def test_agent_beside_its_network_loads_its_weights(tmp_path, expected):
    assert evaluate_source(tmp_path, NETWORK.format(load=LOAD), {"dqn.pt": WEIGHTS.getvalue()}) == expected


def test_pickle_that_the_script_wrote_is_loaded(tmp_path, expected):
    (tmp_path / "agent.py").write_text("""
import pickle
class Tiles:
    def __init__(self, index): self.index = index
class Agent:
    def act(self, state): return int(state[pickle.load(open("tiles.pkl", "rb")).index] > 0)
if __name__ == "__main__":
    pickle.dump(Tiles(2), open("tiles.pkl", "wb"))
""")
    subprocess.run([sys.executable, "-S", "agent.py"], cwd=tmp_path, check=True)
    members = {name: (tmp_path / name).read_bytes() for name in ("agent.py", "tiles.pkl")}
    assert b"__main__" in members["tiles.pkl"]
    assert (
        get_steps_and_returns(gridarena.evaluate(write_zip(tmp_path / "a.zip", members), CARTPOLE, SEEDS)) == expected
    )


SEVERAL = """
class Balancer:
    def get_action(self, state): return push(state)
    def predict(self, state): return 0
    def decide_late(self, state): return push(state)
"""
OTHER_MODULE = {"baselines/fixed.py": "class Fixed:\n  def act(self, state): return 1"}


def test_each_offered_entry_point_runs_its_own_code(tmp_path, expected):
    with pytest.raises(OptionsNeeded) as question:
        evaluate_source(tmp_path, SEVERAL, OTHER_MODULE)
    episodes = {
        trial.options["entry_point"]: evaluate_source(tmp_path, SEVERAL, OTHER_MODULE, **trial.options)
        for trial in question.value.trials
    }
    assert episodes == {
        "solution:Balancer.get_action": expected,
        "solution:Balancer.predict": run_gymnasium_loop(CARTPOLE, lambda _: 0, SEEDS),
        "baselines.fixed:Fixed.act": run_gymnasium_loop(CARTPOLE, lambda _: 1, SEEDS),
    }


@pytest.mark.parametrize(
    "entry_point", ["solution.py:Balancer.decide_late", "Balancer.get_action", "get_action", "solution:push"]
)
def test_entry_point_spellings(tmp_path, expected, entry_point):
    assert evaluate_source(tmp_path, SEVERAL, OTHER_MODULE, entry_point=entry_point) == expected


@pytest.mark.parametrize(
    ("entry_point", "cause"),
    [
        ("solutoin:Balancer", "Did you mean solution"),
        ("solution:Balancr.predict", "Did you mean Balancer"),
        ("Balancer.predikt", "Did you mean predict"),
        ("a b", "module:Class.method"),
    ],
)
def test_wrong_entry_point_is_named(tmp_path, entry_point, cause):
    with pytest.raises(OptionError, match=cause):
        evaluate_source(tmp_path, SEVERAL, OTHER_MODULE, entry_point=entry_point)


def test_live_object_with_several_methods_takes_an_entry_point(expected):
    exec(PRELUDE + SEVERAL, namespace := {})
    for agent in (namespace["Balancer"], namespace["Balancer"]()):
        with pytest.raises(OptionsNeeded) as question:
            gridarena.evaluate(agent, CARTPOLE, SEEDS)
        result = gridarena.evaluate(agent, CARTPOLE, SEEDS, options=question.value.trials[0].options)
        assert get_steps_and_returns(result) == expected


TABLE_AGENT = """
class Learner:
    def __init__(self): self.Q = np.zeros((2, 2))
    def act(self, state): return self.Q[push(state)].argmax()
"""
UNTRAINED = {
    "weights in the zip": (NETWORK.format(load=""), {"dqn.pt": WEIGHTS.getvalue()}, "never opens dqn.pt"),
    "configuration only": (NETWORK.format(load="open('a.json').read()"), {"a.json": "1", "dqn.pt": ""}, "never opens"),
    "optional load": (NETWORK.format(load=f"os.path.exists('dqn.pt') and {LOAD}"), None, "has torch.load"),
    "training script": (NETWORK.format(load=""), None, "random initial weights"),
    "empty table": (TABLE_AGENT, None, "Q is empty or all zeros"),
    "global network": (
        "net = torch.nn.Linear(4, 2)\ndef act(state): return net(torch.as_tensor(state)).argmax()",
        None,
        "random initial weights",
    ),
    "class Agent": ("class Agent:\n  def act(self, s): return 0", {"q.pkl": pickle.dumps({})}, "never opened"),
}


@pytest.mark.parametrize("style", UNTRAINED)
def test_agent_without_its_weights_is_rejected(tmp_path, style):
    source, members, cause = UNTRAINED[style]
    with pytest.raises(CheckpointError, match=cause):
        evaluate_source(tmp_path, source, members)


def test_weights_in_the_source_are_not_taken_for_random_ones(tmp_path, expected):
    load = "layer = self.network.layer; layer.weight.data.zero_()[1, 2] = 1; layer.bias.data.zero_()"
    assert evaluate_source(tmp_path, NETWORK.format(load=load)) == expected


@pytest.mark.parametrize(
    ("signature", "rate", "cause"),
    [
        ("state, epsilon=0.1", "epsilon", "epsilon=0.1"),
        ("state", "self.epsilon", "self.epsilon=1.0"),
        ("state", "EPS_END", "EPS_END=0.05"),
        ("state", "state[2] > 0.1 and self.get_rate()", "self.epsilon=1.0"),
    ],
)
def test_exploring_agent_is_rejected_unless_actions_are_sampled(tmp_path, signature, rate, cause):
    source = f"""
EPS_END = 0.05
class Learner:
    epsilon = {1.0 if "self" in rate else 0}
    def get_rate(self): return self.epsilon
    def act(self, {signature}):
        return random.randrange(2) if (rate := {rate}) and random.random() < rate else push(state)
"""
    with pytest.raises(CheckpointError, match=f"may explore through {cause}"):
        evaluate_source(tmp_path, source)
    assert evaluate_source(tmp_path, source, actions="sample")


def test_continuous_action_is_taken_from_a_tuple_only_if_no_other_item_fits(tmp_path):
    source = "class A:\n  def predict(self, state): return np.float32([-state[1]]), {}"
    episodes = evaluate_source(tmp_path, source.format("None"), env="Pendulum-v1")
    assert episodes == evaluate_source(tmp_path, source.replace(", {}", ""), env="Pendulum-v1")
    with pytest.raises(AgentError, match="several items"):
        evaluate_source(tmp_path, source.format("-0.5"), env="Pendulum-v1")


def test_bound_method_runs_with_its_objects_reset():
    class Planner:
        def reset(self):
            self.step = 0

        def plan(self, observation):
            self.step += 1
            return self.step % 2

    planner = Planner()
    expected = []
    for seed in SEEDS:
        planner.reset()
        expected += run_gymnasium_loop(CARTPOLE, planner.plan, [seed])
    assert get_steps_and_returns(gridarena.evaluate(Planner().plan, CARTPOLE, SEEDS)) == expected


@pytest.mark.parametrize(
    "signature", ["state, reward, info", "reward, state, *, info=None", "state, info={}, reward=0"]
)
def test_reward_and_info_are_passed_by_name(tmp_path, signature):
    source = f"""
class Driver:
    total = 0
    def get_action(self, {signature}):
        assert list(info) == ["action_mask"]
        self.total += reward
        allowed = np.flatnonzero(info["action_mask"])
        return 5 if self.total == -3 else allowed[int(self.total + state) % len(allowed)]
"""
    exec(PRELUDE + source, namespace := {})
    env, expected = gymnasium.make("Taxi-v4", **ENV_KWARGS), []
    for seed in SEEDS:
        agent, (state, info), reward, rewards, is_over = namespace["Driver"](), env.reset(seed=seed), 0, [], False
        while not is_over:
            action = agent.get_action(state=state, reward=reward, info={"action_mask": info["action_mask"]})
            state, reward, terminated, truncated, info = env.step(action)
            rewards, is_over = [*rewards, reward], terminated or truncated
        expected.append((len(rewards), sum(rewards)))
    assert evaluate_source(tmp_path, source, env="Taxi-v4") == expected
    result = gridarena.evaluate(namespace["Driver"], "Taxi-v4", SEEDS, env_kwargs=ENV_KWARGS)
    assert get_steps_and_returns(result) == expected
