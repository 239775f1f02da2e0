"""Generates torch agents from their parts. Each comes with its true action, computed without GridArena."""

import collections
import random
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import minigrid  # noqa: F401  Registers the tasks.
import numpy as np
import torch
from networks import randomize_weights
from torch import distributions, nn

Output = collections.namedtuple("Output", ["value", "action"])


@dataclass(frozen=True)
class TaskCase:
    env: str
    input_size: int
    output_size: int
    has_array_actions: bool = False
    action_bound: float = 1.0

    @property
    def is_minigrid(self):
        return self.env.startswith("MiniGrid")

    @property
    def env_kwargs(self):
        return {"max_steps" if self.is_minigrid else "max_episode_steps": 25}

    @property
    def options(self):
        return {"axes": "xyc", "scale": 1} if self.is_minigrid else {}

    def get_array(self, observation):
        return np.asarray(observation["image"] if self.is_minigrid else observation, np.float32).ravel()

    def make_env(self):
        return gymnasium.make(self.env, **self.env_kwargs)


DISCRETE_TASKS = [
    TaskCase("CartPole-v1", 4, 2),
    TaskCase("Acrobot-v1", 6, 3),
    TaskCase("MiniGrid-DoorKey-6x6-v0", 147, 7),
]
SCALAR_TASKS = [TaskCase("MountainCarContinuous-v0", 2, 1, True), TaskCase("Pendulum-v1", 3, 1, True, 2.0)]
VECTOR_TASKS = [TaskCase("LunarLanderContinuous-v3", 8, 2, True)]
CONTINUOUS_TASKS = SCALAR_TASKS + VECTOR_TASKS
TASKS = DISCRETE_TASKS + CONTINUOUS_TASKS


class Network(nn.Module):
    """An actor, a critic and observation statistics. `format_output(actor's output, value)` is what forward returns."""

    def __init__(self, task, seed, format_output=lambda output, value: output):
        super().__init__()
        self.task, self.format_output = task, format_output
        self.actor = nn.Sequential(nn.Linear(task.input_size, 16), nn.Tanh(), nn.Linear(16, task.output_size))
        self.critic = nn.Linear(task.input_size, 1)
        randomize_weights(self, seed)
        self.seed = seed

    @property
    def statistics(self):
        generator = np.random.default_rng(self.seed)
        return generator.uniform([[-0.1], [0.05]], [[0.1], [2]], (2, self.task.input_size)).tolist()

    @property
    def mean(self):
        return np.float32(self.statistics[0])

    @property
    def std(self):
        return np.float32(self.statistics[1])

    def forward(self, inputs):
        inputs = inputs.reshape(1, self.task.input_size)
        return self.format_output(self.actor(inputs), self.critic(inputs))


@torch.no_grad()
def compute_true_action(network, observation, *, normalises=False, finish=lambda output: output):
    task, array = network.task, network.task.get_array(observation)
    output = network.actor(torch.tensor((array - network.mean) / network.std if normalises else array)[None])[0]
    return (
        finish(output).numpy().clip(-task.action_bound, task.action_bound)
        if task.has_array_actions
        else int(output.argmax())
    )


@dataclass(frozen=True)
class OutputCase:
    tasks: list
    format_output: Callable
    rejection: str | None = None
    """The cause, where no reading of the outputs is certain."""
    finish: Callable = lambda output: output
    """From the actor's output to the true continuous action."""
    is_traceable: bool = False
    """Whether it returns only tensors in a tuple, which TorchScript and ONNX can hold."""


def _make_normal(mean):
    return distributions.Normal(mean, torch.ones_like(mean))


def _make_categorical(logits):
    return distributions.Categorical(logits=logits)


def _swap_best_after_probing(scores):
    """Equal to `scores` on the large inputs that a network is probed with, and opposite on a task's small ones."""
    return torch.where(scores.abs().max() > 0.35, scores, -scores)


_AMBIGUOUS, _DISAGREE = "could each be its action", "could each be its choice of action"
OUTPUTS = {
    "tensor": OutputCase(TASKS, lambda output, value: output, is_traceable=True),
    "scores, value": OutputCase(DISCRETE_TASKS, lambda output, value: (output, value), is_traceable=True),
    "value, probabilities": OutputCase(
        DISCRETE_TASKS, lambda output, value: (value, output.softmax(-1)), is_traceable=True
    ),
    "action, scores": OutputCase(DISCRETE_TASKS, lambda output, value: (output.argmax(-1), output), is_traceable=True),
    "Categorical, value": OutputCase(DISCRETE_TASKS, lambda output, value: (_make_categorical(output), value)),
    "named action, other scores": OutputCase(
        DISCRETE_TASKS, lambda output, value: {"q": -output, "action": output.argmax(-1), "value": value}
    ),
    "scores, counter": OutputCase(
        DISCRETE_TASKS, lambda output, value: (output, (value * 0).long() + 1), _DISAGREE, is_traceable=True
    ),
    "two scores": OutputCase(
        DISCRETE_TASKS[:1],
        lambda output, value: (_swap_best_after_probing(output), output),
        _DISAGREE,
        is_traceable=True,
    ),
    "Bernoulli, scores": OutputCase(
        DISCRETE_TASKS, lambda output, value: (distributions.Bernoulli(logits=value), -output), "of type Bernoulli"
    ),
    "Normal, scores": OutputCase(
        DISCRETE_TASKS, lambda output, value: (_make_normal(value), -output), "a Normal distribution"
    ),
    "Normal, value": OutputCase(CONTINUOUS_TASKS, lambda output, value: (_make_normal(output), value)),
    "value, Independent": OutputCase(
        CONTINUOUS_TASKS, lambda output, value: (value, distributions.Independent(_make_normal(output), 1))
    ),
    "MultivariateNormal, value": OutputCase(
        CONTINUOUS_TASKS,
        lambda output, value: (distributions.MultivariateNormal(output, scale_tril=torch.eye(output.shape[1])), value),
    ),
    "squashed Normal, value": OutputCase(
        CONTINUOUS_TASKS,
        lambda output, value: (
            distributions.TransformedDistribution(_make_normal(output), distributions.TanhTransform()),
            value,
        ),
        finish=torch.tanh,
    ),
    "named tuple": OutputCase(CONTINUOUS_TASKS, lambda output, value: Output(value, output)),
    "vector, value": OutputCase(VECTOR_TASKS, lambda output, value: (output, value), is_traceable=True),
    "scalar, value": OutputCase(SCALAR_TASKS, lambda output, value: (value, output), _AMBIGUOUS, is_traceable=True),
    "mean and deviation joined, value": OutputCase(
        SCALAR_TASKS, lambda output, value: (torch.cat([output, output * 0], 1), value), _AMBIGUOUS, is_traceable=True
    ),
    "Normal, squashed mean": OutputCase(
        CONTINUOUS_TASKS, lambda output, value: (_make_normal(output), output.tanh()), _AMBIGUOUS
    ),
    "Beta, value": OutputCase(
        CONTINUOUS_TASKS,
        lambda output, value: (distributions.Beta(output.exp(), output.exp()), value),
        "of type Beta",
    ),
}


def _normalise(network, tensor):
    return (tensor.reshape(-1) - torch.from_numpy(network.mean)) / torch.from_numpy(network.std)


def _select_greedy(network, output):
    return output[0] if network.task.has_array_actions else output.argmax()


def _sample(network, output):
    distribution = _make_normal(output) if network.task.has_array_actions else _make_categorical(output)
    action = distribution.rsample() if network.task.has_array_actions else distribution.sample()
    return action, distribution.log_prob(action).sum()


def _convert_action(network, action):
    return action.detach().numpy().ravel() if network.task.has_array_actions else int(action.item())


def act_in_numpy(self, observation):
    array = observation["image"].ravel() if self.task.is_minigrid else np.asarray(observation, dtype=np.float32)
    output = self(torch.from_numpy((array - self.mean) / self.std).float())
    return _convert_action(self, _select_greedy(self, output))


def act_on_tensor(self, state):
    return _select_greedy(self, self(_normalise(self, state.float())))


def act_with_epsilon(self, state, epsilon=0.5):
    if random.random() < epsilon:
        return np.zeros(self.task.output_size) if self.task.has_array_actions else 0
    return _convert_action(self, _select_greedy(self, self(_normalise(self, torch.FloatTensor(state)))))


def act_by_sampling(self, state):
    action, log_prob = _sample(self, self(_normalise(self, torch.from_numpy(state).float())))
    return _convert_action(self, action), log_prob


def act_with_switch(self, obs, deterministic=False):
    output = self(_normalise(self, torch.as_tensor(obs)))
    return (_select_greedy(self, output) if deterministic else _select_greedy(self, -output)), None


def act_through_a_list(self, observation):
    """No tracer follows this."""
    values = [(float(value) - mean) / std for value, mean, std in zip(observation, self.mean, self.std, strict=True)]
    return _convert_action(self, _select_greedy(self, self(torch.tensor(values))))


METHOD_BODIES = [act_in_numpy, act_on_tensor, act_with_epsilon, act_by_sampling, act_with_switch, act_through_a_list]
METHOD_NAMES = ["act", "get_action", "select_action", "choose_action", "predict", "greedy_action", "getAction"]


def add_methods(network, **methods):
    network.__class__ = type("Agent", (Network,), methods | {"__module__": __name__})
    return network
