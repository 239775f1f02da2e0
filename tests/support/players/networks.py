"""Networks as users write them, and their actions in the reference Minigrid environment."""

import warnings
import zipfile
from pathlib import Path

import gymnasium
import minigrid  # noqa: F401  Registers the tasks.
import torch
from checkpoints import DOORKEY
from torch import nn

from gridarena.evaluator.arguments import read_arguments
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally, evaluate_object
from gridarena.evaluator.evaluation import Entry, Rules, evaluate_entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import Setup
from gridarena.plugins.checkpoint import Checkpoint, find_checkpoint_files
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import make_minigrid_spaces

SEEDS = range(8)
SHORT_EPISODE_KWARGS = {"max_steps": 24}
RAW_OPTIONS = {"axes": "cyx", "scale": 1}
SETUP = Setup(DOORKEY, make_minigrid_spaces(7, (7, 7), (6, 6)), Options.parse(RAW_OPTIONS), "cpu")


def randomize_weights(module, seed=0, gain=2.0):
    """Set random weights under which the action depends on the observation, unlike the default initialisation's."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            values = values.flatten(1)
            weight.data = ((values - values.mean(1, keepdim=True)) * gain / values.shape[1] ** 0.5).view_as(weight)
        else:
            weight.data = values / 50 + ("weight" in name)
    return module.eval()


class Cnn(nn.Module):
    def __init__(self, outputs=7):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 2), nn.Tanh())
        self.dropout, self.head = nn.Dropout(0.5), nn.Linear(32, outputs)

    def forward(self, image):
        return self.head(self.dropout(self.body(image).view(1, -1)))


class Dueling(nn.Module):
    """Takes the mean over the whole batch, as many notebooks do."""

    def __init__(self):
        super().__init__()
        self.body, self.value, self.advantage = nn.Linear(147, 32), nn.Linear(32, 1), nn.Linear(32, 7)

    def forward(self, image):
        features = self.body(image.flatten(1) / image.max()).tanh()
        advantage = self.advantage(features - features.mean())
        return self.value(features) + advantage - advantage.mean()


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.actor, self.critic = nn.LSTM(147, 16, 2, batch_first=True), nn.Linear(16, 7), nn.Linear(16, 1)

    def forward(self, image, state: tuple[torch.Tensor, torch.Tensor] | None = None):
        features, state = self.lstm(image.reshape(1, 1, -1) / 3, state)
        return self.actor(features[:, 0]), self.critic(features[:, 0]), state


class GruCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(147, 7), nn.Linear(7, 7)

    def forward(self, image, hidden):
        hidden = self.cell(image.flatten(1) / 3, hidden)
        return self.head(hidden), hidden


class ActorCritic(nn.Module):
    """The layers that rl-starter-files trains, for one observation at a time."""

    def __init__(self, has_memory, vocabulary):
        super().__init__()
        convolutions = [nn.Conv2d(inputs, outputs, 2) for inputs, outputs in ((3, 16), (16, 32), (32, 64))]
        layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
        self.image_conv = nn.Sequential(*layers[:2], nn.MaxPool2d(2), *layers[2:])
        self.memory_rnn, self.vocabulary = nn.LSTMCell(64, 64) if has_memory else None, vocabulary
        if vocabulary:
            self.word_embedding, self.text_rnn = nn.Embedding(100, 4), nn.GRU(4, 8)
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(72 if vocabulary else 64, 64), nn.Tanh(), nn.Linear(64, size)) for size in (7, 1)
        )

    def select_action(self, observation, state):
        features = self.image_conv(torch.tensor(observation["image"]).permute(2, 0, 1).float()).flatten()
        if self.memory_rnn:
            features, _ = state = self.memory_rnn(features, state)
        if self.vocabulary:
            words = torch.tensor([self.vocabulary[word] for word in observation["mission"].split()])
            features = torch.cat([features, self.text_rnn(self.word_embedding(words))[1][-1]])
        return self.actor(features).argmax(), state


class FunctionModule(nn.Module):
    """Any function of a network and its inputs, as a module."""

    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, image):
        return self.function(self.network, image)


LSTM_STATE = (torch.zeros(2, 1, 16), torch.zeros(2, 1, 16))
IMAGE = torch.ones(1, 3, 7, 7)


def save_onnx(module, path, example=(IMAGE,), dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **options)
    return path


def run_reference_episodes(select_action, wrapper=lambda env: env, env_id=DOORKEY):
    """`select_action(observation, state)` returns an action and the next state, which is None at an episode's start."""
    env, episodes = wrapper(gymnasium.make(env_id, **SHORT_EPISODE_KWARGS)), []
    for seed in SEEDS:
        observation, state, actions, is_done = env.reset(seed=seed)[0], None, [], False
        while not is_done:
            action, state = select_action(observation, state)
            actions.append(int(action))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            is_done = terminated or truncated
        episodes.append(bytes(actions))
    assert len(set(b"".join(episodes))) > 1, "a constant policy would not detect a wrong input"
    return episodes


@torch.no_grad()
def run_module_episodes(module, initial_state=None):
    """For (C,y,x) raw input. The scores come first among several outputs, and a state comes last."""

    def select_action(observation, state):
        image = torch.from_numpy(observation["image"].T.copy()).float()[None]
        result = module(image) if initial_state is None else module(image, initial_state if state is None else state)
        return (result[0].argmax(), result[-1]) if isinstance(result, tuple) else (result.argmax(), None)

    return run_reference_episodes(select_action)


def evaluate_actions(agent, env_id=DOORKEY, seeds=SEEDS, described=None, **options):
    """Return the actions under `gridarena.evaluate`: a file runs in the sandbox, anything else in this process."""
    suite, declared = load_suite(Task(env_id, SHORT_EPISODE_KWARGS), seeds), Options.parse(options)
    if isinstance(agent, str | Path):
        entry = Entry(find_checkpoint_files(Path(agent)), None, declared)
        return evaluate_locally(entry, suite, device="cpu", record_actions=True).episodes.actions
    _, description = read_arguments(None, None, declared, **described or {})
    return evaluate_object(agent, description, suite, Rules(), "cpu", record_actions=True).episodes.actions


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def evaluate_in_process(path, rules=None, **options):
    entry = Entry(find_checkpoint_files(path), None, Options.parse(options))
    suite = load_suite(Task(DOORKEY, SHORT_EPISODE_KWARGS), SEEDS)
    return evaluate_entry(entry, suite, None, rules=rules, device="cpu", record_actions=True)


def open_checkpoint(path):
    return Checkpoint(find_checkpoint_files(path), None)
