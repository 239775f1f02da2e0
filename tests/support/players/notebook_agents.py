"""Agents in the styles that people write them in. Each is a notebook's cell, which defines `agent`.

A cell may also define `arguments` for `submit`, and what its author's loop uses: `make_env`, `reset` and `act`.
"""

import sys
from types import ModuleType
from typing import NamedTuple

import gymnasium

DOORKEY, CARTPOLE, PENDULUM, TAXI = "MiniGrid-DoorKey-5x5-v0", "CartPole-v1", "Pendulum-v1", "Taxi-v4"
LANDER, MOUNTAIN_CAR, BLACKJACK = "LunarLander-v3", "MountainCar-v0", "Blackjack-v1"
TASK_KWARGS = {
    DOORKEY: {"max_steps": 30},
    **{env: {"max_episode_steps": 40} for env in (CARTPOLE, PENDULUM, TAXI, LANDER, MOUNTAIN_CAR, BLACKJACK)},
}

_IMPORTS = """
import collections, dataclasses, functools, random
import gymnasium as gym, minigrid, numpy as np, torch
from torch import nn

def make_task():
    return gym.make(ENV, **ENV_KWARGS)

def create_model(algorithm, env, policy="MlpPolicy", **settings):
    model = algorithm(policy, env, seed=0, device="cpu", **settings)
    for parameter in model.policy.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model

def predict(observation):
    return agent.predict(observation, deterministic=True)[0]

torch.manual_seed(0)
weights = np.random.default_rng(0)
"""


class Cell(NamedTuple):
    env: str
    loader: str
    """The format that `submit` chooses where code is allowed."""
    source: str


CELLS = {
    "lambda": Cell(CARTPOLE, "bundle", "agent = lambda o: int(o[2] + 0.3 * o[3] > 0)"),
    "function of a state number": Cell(
        TAXI, "q-table", "Q = weights.normal(size=(500, 6))\ndef agent(state):\n    return Q[state].argmax()"
    ),
    "function of Minigrid's image": Cell(DOORKEY, "table", "agent = lambda o: int(o['image'].sum()) % 6"),
    "partial of a cached function": Cell(
        CARTPOLE,
        "bundle",
        """
@functools.cache
def get_gain(index):
    return 1.0 if index == 0 else get_gain(index - 1) * 2
def choose(observation, bias):
    return int(sum(get_gain(index) * value for index, value in enumerate(observation)) > bias)
agent = functools.partial(choose, bias=0.1)
""",
    ),
    "tile coding": Cell(
        MOUNTAIN_CAR,
        "bundle",
        """
@dataclasses.dataclass
class Tiles:
    weights: np.ndarray
    def get_tiles(self, o):
        scaled = (o - [-1.2, -0.07]) / [1.8, 0.14] * 8
        return [(tiling, *(scaled + tiling / 4).astype(int)) for tiling in range(4)]
    def choose_action(self, o):
        return sum(self.weights[tile] for tile in self.get_tiles(o)).argmax()
agent = Tiles(weights.normal(size=(4, 10, 10, 3)))
act = agent.choose_action
""",
    ),
    "binned table": Cell(
        MOUNTAIN_CAR,
        "bundle",
        """
q, edges = weights.normal(size=(21, 21, 3)), np.linspace([-1.2, -0.07], [0.6, 0.07], 20).T
def agent(o):
    return np.argmax(q[np.digitize(o[0], edges[0]), np.digitize(o[1], edges[1])])
""",
    ),
    "defaultdict": Cell(
        BLACKJACK,
        "bundle",
        """
Q = collections.defaultdict(lambda: np.zeros(2))
Q.update({(total, card, 0): weights.normal(size=2) for total in range(4, 19) for card in range(1, 11)})
agent = lambda state: int(np.argmax(Q[state]))
""",
    ),
    "planner with state": Cell(
        DOORKEY,
        "bundle",
        """
class Planner:
    def reset(self):
        self.plan, self.visits = collections.deque(), collections.Counter()
    def act(self, observation):
        self.visits[key := observation["image"].tobytes()] += 1
        if not self.plan:
            self.plan.extend([self.visits[key] % 2, 3, 5, 2])
        return self.plan.popleft()
agent = Planner()
act, reset = agent.act, agent.reset
""",
    ),
    "state that outlives an episode": Cell(
        CARTPOLE,
        "bundle",
        """
rng, step_count = np.random.default_rng(1), 0
def agent(o):
    global step_count
    step_count += 1
    return int(o[2] + 0.05 * rng.normal() > 0) if step_count % 3 else 0
""",
    ),
    "DQN with its optimizer and log": Cell(
        LANDER,
        "bundle",
        """
import os, threading
class DQNAgent:
    def __init__(self):
        self.device, self.network = torch.device("cpu"), nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        self.memory, self.lock, self.log = collections.deque(maxlen=100), threading.Lock(), open(os.devnull, "w")
        self.log.close()
    def select_action(self, state, epsilon=0.0):
        with torch.no_grad():
            return self.network(torch.as_tensor(state, device=self.device)).argmax().item()
agent = DQNAgent()
act = agent.select_action
""",
    ),
    "MLP": Cell(
        LANDER,
        "onnx",
        "agent = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))\n"
        "act = lambda o: agent(torch.as_tensor(o)).argmax().item()",
    ),
    "convolutions behind preprocess": Cell(
        DOORKEY,
        "onnx",
        """
agent = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(100, 7))
prepare = lambda o: o["image"].transpose(2, 0, 1).astype(np.float32) - 2
arguments, act = {"preprocess": prepare}, lambda o: agent(torch.as_tensor(prepare(o))[None]).argmax().item()
""",
    ),
    "transformer over the last frames": Cell(
        CARTPOLE,
        "onnx",
        """
class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 2, bias=False)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    def forward(self, frames):
        return self.head(self.encoder(self.embed(frames)).mean(1))
agent, frames = Transformer().eval(), []
prepare = lambda o: np.clip(o * np.float32([10, 10, 50, 10]), -9, 9)
arguments, reset = {"preprocess": prepare, "stack": 3}, frames.clear
def act(o):
    frames.extend([prepare(o)] * (1 if frames else 3))
    return agent(torch.as_tensor(np.array(frames[-3:]))[None]).argmax().item()
""",
    ),
    "preprocess with a branch": Cell(
        CARTPOLE,
        "bundle",
        """
agent, prepare = nn.Linear(4, 2, bias=False), lambda o: o * 2 if o[0] > -4 else -o
arguments, act = {"preprocess": prepare}, lambda o: agent(torch.as_tensor(prepare(o))).argmax().item()
""",
    ),
    "CleanRL's continuous PPO": Cell(
        PENDULUM,
        "bundle",
        """
def make_wrapped():
    env = gym.wrappers.ClipAction(gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FlattenObservation(make_task())))
    env = gym.wrappers.NormalizeObservation(env)
    env = gym.wrappers.TransformObservation(env, lambda o: np.clip(o, -10, 10), env.observation_space)
    return gym.wrappers.TransformReward(gym.wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.actor_mean = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
        self.actor_logstd = nn.Parameter(torch.zeros(1, 1))
    def get_value(self, x):
        return self.critic(x)
    def get_action_and_value(self, x, action=None):
        mean = self.actor_mean(x)
        distribution = torch.distributions.Normal(mean, self.actor_logstd.expand_as(mean).exp())
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action).sum(1), distribution.entropy().sum(1), self.critic(x)
agent, envs = Agent(), gym.vector.SyncVectorEnv([make_wrapped])
envs.reset(seed=0)
for _ in range(30):
    envs.step(np.ones((1, 1), np.float32))
statistics, arguments = envs.envs[0].get_wrapper_attr("obs_rms"), {"env": envs}
def act(o):
    normalised = np.float32((o - statistics.mean) / np.sqrt(statistics.var + 1e-8)).clip(-10, 10)
    return agent.actor_mean(torch.as_tensor(normalised)[None])[0].detach().numpy()
""",
    ),
    "CleanRL's SAC": Cell(
        PENDULUM,
        "bundle",
        """
class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc_mean, self.fc_logstd = nn.Linear(3, 8), nn.Linear(8, 1), nn.Linear(8, 1)
        self.register_buffer("action_scale", torch.tensor([2.0]))
        self.register_buffer("action_bias", torch.tensor([0.0]))
    def forward(self, x):
        x = self.fc1(x).relu()
        return self.fc_mean(x), -5 + 3.5 * (self.fc_logstd(x).tanh() + 1)
    def get_action(self, x):
        mean, log_std = self(x)
        normal = torch.distributions.Normal(mean, log_std.exp())
        squashed = torch.tanh(sample := normal.rsample())
        log_prob = normal.log_prob(sample) - torch.log(self.action_scale * (1 - squashed.pow(2)) + 1e-6)
        action, mean = (value * self.action_scale + self.action_bias for value in (squashed, torch.tanh(mean)))
        return action, log_prob.sum(1, keepdim=True), mean
agent = Actor()
act = lambda o: agent.get_action(torch.as_tensor(o)[None])[2][0].detach().numpy()
""",
    ),
    "A2C behind RescaleAction and a frame stack": Cell(
        PENDULUM,
        "bundle",
        """
from stable_baselines3 import A2C
def make_env():
    stacked = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(make_task(), 2))
    return gym.wrappers.RescaleAction(stacked, np.float32(-1), np.float32(1))
agent, act, arguments = create_model(A2C, make_env()), predict, {"env": make_env()}
""",
    ),
    "A2C behind VecNormalize and VecFrameStack": Cell(
        CARTPOLE,
        "onnx",
        """
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
envs = VecNormalize(VecFrameStack(DummyVecEnv([make_task]), 2))
agent, arguments = create_model(A2C, envs), {"env": envs}
agent.learn(20)
make_env = lambda: gym.wrappers.FrameStackObservation(make_task(), 2, padding_type="zero")
act = lambda o: predict(envs.normalize_obs(o.ravel()))
""",
    ),
    "A2C with Dict observations": Cell(
        CARTPOLE,
        "bundle",
        """
from stable_baselines3 import A2C
def make_env():
    half = gym.spaces.Box(-np.inf, np.inf, (2,))
    split = lambda o: {"cart": o[:2], "pole": o[2:] * 20}
    return gym.wrappers.TransformObservation(make_task(), split, gym.spaces.Dict(cart=half, pole=half))
agent, act, arguments = create_model(A2C, make_env(), "MultiInputPolicy"), predict, {"env": make_env()}
""",
    ),
    "QR-DQN": Cell(
        LANDER,
        "onnx",
        "from sb3_contrib import QRDQN\n"
        "agent, act = create_model(QRDQN, make_task(), buffer_size=8, policy_kwargs={'n_quantiles': 5}), predict",
    ),
    **{
        name: Cell(
            PENDULUM,
            "bundle",
            f"from sb3_contrib import {name}\nagent, act = create_model({name}, make_task(), {settings}), predict",
        )
        for name, settings in {
            "TQC": "buffer_size=8, policy_kwargs={'net_arch': [8]}",
            "CrossQ": "buffer_size=8, policy_kwargs={'net_arch': [8]}",
            "ARS": "policy_kwargs={'net_arch': [8]}",
        }.items()
    },
    "MaskablePPO": Cell(
        TAXI,
        "bundle",
        """
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
get_mask = lambda env: env.unwrapped.action_mask(env.unwrapped.s)
agent, taxi = create_model(MaskablePPO, ActionMasker(make_task(), get_mask)), make_task().unwrapped
act = lambda state: int(agent.predict(state, action_masks=taxi.action_mask(state), deterministic=True)[0])
""",
    ),
    "lambda around predict": Cell(
        CARTPOLE,
        "bundle",
        """
from stable_baselines3 import DQN
model = create_model(DQN, make_task(), buffer_size=1_000_000)
agent = lambda o: model.predict(o, deterministic=True)[0]
""",
    ),
    "function of the reward and info": Cell(
        TAXI,
        "bundle",
        """
def agent(state, reward, info):
    allowed = np.flatnonzero(info["action_mask"])
    return int(allowed[(state + int(reward)) % len(allowed)])
takes_feedback = True
""",
    ),
}


def run_cell(source, env=CARTPOLE):
    """Return the variables of `source`, whose classes and functions belong to `__main__` as a notebook's do."""
    module, original = ModuleType("__main__"), sys.modules["__main__"]
    vars(module).update(ENV=env, ENV_KWARGS=TASK_KWARGS[env])
    sys.modules["__main__"] = module
    try:
        exec(compile(_IMPORTS + source, "<cell>", "exec"), vars(module))
    finally:
        sys.modules["__main__"] = original
    return vars(module)


def run_plain_loop(names, seeds):
    """Return each seed's (steps, return) in the author's own loop, which uses nothing of GridArena."""
    act, episodes = names.get("act", names["agent"]), []
    for seed in seeds:
        env: gymnasium.Env = names.get("make_env", names["make_task"])()
        (observation, info), reward, steps, total, is_over = env.reset(seed=seed), 0.0, 0, 0.0, False
        names.get("reset", list)()
        while not is_over:
            action = act(observation, reward, info) if names.get("takes_feedback") else act(observation)
            observation, reward, terminated, truncated, info = env.step(action)
            steps, total, is_over = steps + 1, total + float(reward), terminated or truncated
        episodes.append((steps, total))
    return episodes
