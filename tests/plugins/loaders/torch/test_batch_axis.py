"""A module that runs both with a batch axis and without receives the form that it was written for."""

from functools import cache

import pytest
import torch
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import nn
from torchscript_files import script_module

import gridarena

CARTPOLE, SEEDS = "CartPole-v1", range(2)


class SoftmaxNetwork(nn.Module):
    def __init__(self, softmax_axis):
        super().__init__()
        self.layer, self.softmax = nn.Linear(4, 2, bias=False), nn.Softmax(softmax_axis)
        self.layer.load_state_dict({"weight": torch.tensor([[0.0] * 4, [0.01, 0.03, 1.0, 0.3]])})

    def forward(self, inputs):
        return self.softmax(self.layer(inputs))


@cache
def run_reference_loop(softmax_axis, shape):
    model = SoftmaxNetwork(softmax_axis)
    return run_gymnasium_loop(CARTPOLE, lambda state: model(torch.tensor(state).reshape(shape)).argmax().item(), SEEDS)


@pytest.mark.parametrize("form", ["in_process", "preprocess", "export", "torchscript"])
@pytest.mark.parametrize(("softmax_axis", "shape"), [(0, (4,)), (1, (1, 4)), (-1, (4,))])
def test_a_softmax_is_taken_over_the_actions(tmp_path, softmax_axis, shape, form):
    agent = model = SoftmaxNetwork(softmax_axis)
    if form == "export":
        agent = gridarena.export(model, tmp_path / "agent.onnx", env=CARTPOLE)
    elif form == "torchscript":
        script_module(model).save(agent := tmp_path / "agent.pt")
    result = gridarena.evaluate(agent, CARTPOLE, SEEDS, preprocess=torch.tensor if form == "preprocess" else None)
    assert get_steps_and_returns(result) == run_reference_loop(softmax_axis, shape) == [(500, 500)] * 2


def test_a_module_without_forward_is_told_to_pass_its_method():
    class ActorCritic(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = SoftmaxNetwork(0)

        def pi(self, inputs):
            return self.actor(inputs)

    with pytest.raises(gridarena.CheckpointError, match=r"has no forward.*model\.pi"):
        gridarena.evaluate(ActorCritic(), CARTPOLE, SEEDS)
    assert gridarena.evaluate(ActorCritic().pi, CARTPOLE, SEEDS).mean_return == 500
