"""A whole pickled module is read as its state dict, unless that would lose something that the pickle shows."""

import numpy as np
import pytest
import torch
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import nn

import gridarena
from gridarena.plugins.errors import CheckpointError, OptionsNeeded

TASK, SEEDS = "CartPole-v1", range(5)


class Network(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.fc1, self.fc2, self.tanh = nn.Linear(4, 8), nn.Linear(8, 2), nn.Tanh()
        vars(self).update(attributes)

    def forward(self, inputs):
        return self.fc2(self.tanh(self.fc1(inputs)))


def create_sequential(*hidden, last=()):
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(4, 8), *hidden, nn.Linear(8, 2), *last)


def evaluate_saved(directory, contents, **options):
    torch.save(contents, directory / "model.pt")
    return get_steps_and_returns(gridarena.evaluate(directory / "model.pt", TASK, SEEDS, options=options))


def run_module(module):
    return run_gymnasium_loop(TASK, lambda observation: int(module.eval()(torch.tensor(observation)).argmax()), SEEDS)


def test_a_sequential_declares_its_activation(tmp_path):
    module = create_sequential(nn.ELU(), nn.Dropout(), last=[nn.Softmax(-1)])
    checkpoint = {"model": module, "target_net": create_sequential(nn.ReLU()), "epoch": 3}
    assert evaluate_saved(tmp_path, module) == evaluate_saved(tmp_path, checkpoint) == run_module(module)


def test_the_activation_of_another_class_is_asked_for(tmp_path):
    module = Network(hidden_size=8)
    with pytest.raises(OptionsNeeded):
        evaluate_saved(tmp_path, module)
    assert evaluate_saved(tmp_path, module, activation="tanh") == run_module(module)


@pytest.mark.parametrize("value", [2.0, np.full(4, 2.0), torch.full((4,), 2.0)], ids=["number", "array", "tensor"])
def test_an_attribute_that_could_change_an_action_is_rejected(tmp_path, value):
    with pytest.raises(CheckpointError, match=r"obs_scale|whole pickled module"):
        evaluate_saved(tmp_path, Network(obs_scale=value), activation="tanh")


@pytest.mark.parametrize(
    "module",
    [
        create_sequential(),
        create_sequential(nn.LeakyReLU(0.2)),
        create_sequential(nn.Sigmoid()),
        create_sequential(nn.ReLU(), last=[nn.ReLU()]),
        create_sequential(nn.Tanh(), nn.Tanh()),
        create_sequential(nn.ReLU(), nn.Linear(8, 8), nn.Tanh()),
        create_sequential(nn.LayerNorm(8, elementwise_affine=False), nn.ReLU()),
        nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)),
    ],
    ids=["no activation", "slope", "sigmoid", "last", "repeated", "mixed", "normalisation", "stride"],
)
def test_a_module_that_is_not_a_plain_chain_is_rejected(tmp_path, module):
    with pytest.raises(CheckpointError, match="whole pickled module"):
        evaluate_saved(tmp_path, module, activation="relu")
