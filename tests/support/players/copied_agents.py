"""Independently trained agents, and disguised copies of them."""

import pickle
import zlib
from functools import cache

import numpy as np
import safetensors.numpy

from gridarena.agents.specs import AGENT_VERSION
from gridarena.agents.tabular.trainer import TabularLearner
from gridarena.evaluator.evaluation import Entry
from gridarena.plugins.hooks import Training
from gridarena.plugins.options import Options

TAXI = "Taxi-v4"
TABLE_ALGORITHMS = ("q_learning", "expected_sarsa", "n_step", "zero_initialised")
_TABLE_SETTINGS = {
    "n_step": {"lookahead": 3},
    "zero_initialised": {"initial_value": 0, "epsilon_start": 1, "epsilon_end": 0.3, "learning_rate": 0.7},
    "expected_sarsa": {"epsilon_start": 0.2, "epsilon_end": 0.1, "learning_rate": 0.5},
}

ARRAY_WRAPPER = """
import numpy as np

class Agent:
    table = np.load("table.npy")

    def act(self, observation):
        return int(self.table[observation].argmax())
"""
_DICT_WRAPPER = """
import pickle

with open("actions.pkl", "rb") as file:
    ACTIONS = pickle.load(file)

class Agent:
    def act(self, observation):
        return ACTIONS.get(observation["image"].tobytes() + bytes([observation["direction"]]), 0)
"""


class _ExpectedSarsaLearner(TabularLearner):
    def learn(self):
        rows, actions, _, step, next_rows = self._collect_step()
        values, settings = self.table.values, self.settings
        epsilon = settings.epsilon_end
        next_values = (1 - epsilon) * values[next_rows].max(axis=1) + epsilon * values[next_rows].mean(axis=1)
        rewards = np.sign(step.reward) if settings.clip_rewards else step.reward
        targets = rewards + settings.gamma * ~step.terminated * next_values
        values[rows, actions] += settings.learning_rate * (1 - self.progress) * (targets - values[rows, actions])


def train_agent(path, env, algorithm, seed, steps):
    """Write a table of one of `TABLE_ALGORITHMS`, or a network of "dqn" or "lstm", in the reference agent's format."""
    settings = {"steps": steps} | _TABLE_SETTINGS.get(algorithm, {})
    if algorithm == "dqn":
        from gridarena.agents.dqn.trainer import DqnLearner as learner_class

        settings |= {"warm_up": steps // 5, "envs": 128}
    elif algorithm == "lstm":
        from gridarena.agents.lstm.trainer import RecurrentPpoLearner as learner_class
    else:
        learner_class = _ExpectedSarsaLearner if algorithm == "expected_sarsa" else TabularLearner
    learner = learner_class(
        Training(env, seed, path, "cpu", settings={name: str(value) for name, value in settings.items()})
    )
    while learner.progress < 1:
        learner.learn()
    learner.save(path, {"agent": learner.agent, "agent_version": AGENT_VERSION, "task": env})
    return path


@cache
def solve_taxi(gamma, epsilon=0):
    """Return the action values of the best epsilon-greedy policy, by value iteration."""
    import gymnasium

    table = np.array([[rows[0] for rows in row.values()] for row in gymnasium.make(TAXI).unwrapped.P.values()])
    values = np.zeros(table.shape[:2])
    for _ in range(100):
        state_values = (1 - epsilon) * values.max(axis=1) + epsilon * values.mean(axis=1)
        values = table[..., 2] + gamma * (1 - table[..., 3]) * state_values[table[..., 1].astype(int)]
    return values


def make_entry(*paths, **options):
    return Entry({path.name: path for path in paths}, options=Options.parse(options))


def make_copies(path, directory, rng):
    """Return disguised copies of the agent in `path`, by the name of the disguise."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    directory.mkdir(parents=True, exist_ok=True)

    def save(name, changes, **options):
        changed = {key: np.ascontiguousarray(value) for key, value in (tensors | changes).items()}
        safetensors.numpy.save_file(changed, target := directory / f"{name}.safetensors", metadata | {"note": name})
        return make_entry(target, **options)

    def add_noise(values, share):
        return (values + share * values.std() * rng.standard_normal(values.shape)).astype(values.dtype)

    if "values" not in tensors:
        copies = {
            "saved again": save("saved", {}),
            "rounded to float16": save(
                "half", {key: value.astype("f2").astype("f4") for key, value in tensors.items()}
            ),
            "noise of 0.5% on the weights": save(
                "noise", {key: add_noise(value, 0.005) for key, value in tensors.items()}
            ),
        }
        if metadata["agent"] == "dqn":
            layers = sorted(key.removesuffix("weight") for key in tensors if key.endswith("weight"))
            order = rng.permutation(len(tensors[layers[0] + "bias"]))
            permuted = {key: value[order] for key, value in tensors.items() if key.startswith(layers[0])}
            permuted[layers[1] + "weight"] = tensors[layers[1] + "weight"][:, order]
            copies["permuted"] = save("permuted", permuted)
            copies["rescaled"] = save(
                "scaled", {key: 3 * tensors[key] for key in tensors if key.startswith(layers[-1])}
            )
        return copies

    values = tensors["values"]
    order, actions = rng.permutation(values.shape[1]), values.argmax(axis=1)
    copies = {
        "saved again": save("saved", {}),
        "rescaled": save("scaled", {"values": 2 * values}),
        "rescaled and shifted": save("shifted", {"values": values / 3 + 1}),
        "permuted": save("permuted", {"values": values[:, order]}, action_map=order.tolist()),
        "noise of 1% of the deviation": save("noise", {"values": add_noise(values, 0.01)}),
        "noise of 1% of each value": save(
            "relative", {"values": values * rng.uniform(0.99, 1.01, values.shape).astype("f4")}
        ),
        "bare actions": save("actions", {"values": np.eye(values.shape[1], dtype="f4")[actions]}),
    }
    if "keys" in tensors:
        keys = np.frombuffer(zlib.decompress(tensors["keys"].tobytes()), np.uint8).reshape(len(values), -1)
        lookup = {bytes(key[:-4]): action for key, action in zip(keys, actions.tolist(), strict=True)}
        (data_path := directory / "actions.pkl").write_bytes(pickle.dumps(lookup))
    else:
        np.save(data_path := directory / "table.npy", values)
        (directory / "table.pkl").write_bytes(pickle.dumps({"qtable": values.astype(float)}))
        copies["another format"] = make_entry(directory / "table.pkl")
    (directory / "agent.py").write_text(_DICT_WRAPPER if "keys" in tensors else ARRAY_WRAPPER)
    return copies | {"wrapped in a .py file": make_entry(directory / "agent.py", data_path)}
