"""A module's attributes, initial state and input are used as its author uses them, or it is rejected by name."""

import argparse
import collections

import gymnasium
import numpy as np
import pytest
import torch
from checkpoints import DOORKEY
from networks import evaluate_actions, randomize_weights, run_reference_episodes
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import nn
from torch.nn import functional

import gridarena
from gridarena.plugins.errors import CheckpointError, OptionError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

PENDULUM, SEEDS = "Pendulum-v1", range(2)


def assert_equals_loop(agent, expected, **arguments):
    actual = get_steps_and_returns(gridarena.evaluate(agent, PENDULUM, SEEDS, **arguments))
    assert np.array(actual) == pytest.approx(np.array(expected), rel=1e-3)


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, inputs):
        return self.layer(inputs).tanh()


def test_training_attributes_are_accepted():
    model = randomize_weights(Actor())
    expected = run_gymnasium_loop(
        PENDULUM, lambda observation: model(torch.tensor(observation)).numpy(force=True), SEEDS
    )
    model.critic, model.std = nn.Linear(3, 1), nn.Parameter(torch.ones(1))
    model.optimizer = torch.optim.Adam(model.parameters())
    vars(model).update(
        gamma=0.99,
        n_actions=1,
        inputs=3,
        in_channels=5,
        hidden_sizes=(64, 64),
        device=torch.device("cpu"),
        continuous=True,
        saved_log_probs=[torch.ones(1)],
        memory=collections.deque([(np.ones(3), 1.0)]),
        observation_space=gymnasium.spaces.Box(-1, 1, (3,)),
        args=argparse.Namespace(lr=0.1, batch_size=32),
    )
    assert_equals_loop(model, expected)


@pytest.mark.parametrize("value", [2.0, 2])
def test_action_scale_outside_forward_is_rejected(value):
    class ScaleInClass(Actor):
        max_action = value

    class ScaleInForward(ScaleInClass):
        def forward(self, inputs):
            return self.max_action * super().forward(inputs)

    for model in (ScaleInClass(), nn.Sequential(ScaleInClass())):
        with pytest.raises(CheckpointError, match=r"the attribute (0\.)?max_action"):
            gridarena.evaluate(model, PENDULUM, SEEDS)
    model = randomize_weights(ScaleInForward())
    assert_equals_loop(
        model, run_gymnasium_loop(PENDULUM, lambda state: model(torch.tensor(state)).numpy(force=True), SEEDS)
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, 8), nn.Linear(8, 1)

    def forward(self, inputs, hidden):
        hidden = self.cell(inputs, hidden)
        return 2 * self.head(hidden).tanh(), hidden


class LearnedState(Recurrent):
    def __init__(self):
        super().__init__()
        self.h0 = nn.Parameter(torch.zeros(1, 8))


class ComputedState(Recurrent):
    def init_hidden(self, batch_size):
        return torch.full((batch_size, 8), 3.0)


class ZeroState(Recurrent):
    def init_hidden(self):
        return torch.zeros(1, 8)


@torch.no_grad()
def run_recurrent_loop(model, initial_state):
    hidden = initial_state

    def act(observation):
        nonlocal hidden
        action, hidden = Recurrent.forward(model, torch.tensor(observation)[None], hidden)
        return action[0].numpy()

    episodes = []
    for seed in SEEDS:
        hidden = initial_state
        episodes += run_gymnasium_loop(PENDULUM, act, [seed])
    return episodes


@pytest.mark.parametrize(("module_class", "source"), [(LearnedState, "h0"), (ComputedState, r"init_hidden\(\)")])
def test_initial_state_is_never_replaced_by_zeros(tmp_path, module_class, source):
    model, path = randomize_weights(module_class()), tmp_path / "agent.onnx"
    state = model.h0.detach().fill_(3) if module_class is LearnedState else model.init_hidden(1)
    for agent, arguments in [(model, {}), (model.forward, {}), (model, {"preprocess": np.array})]:
        with pytest.raises(CheckpointError, match=f"{source}.*state="):
            gridarena.evaluate(agent, PENDULUM, SEEDS, **arguments)
    with pytest.raises(CheckpointError, match=f"{source}.*state="):
        gridarena.export(model, path, env=PENDULUM)
    expected = run_recurrent_loop(model, state)
    assert_equals_loop(model, expected, state=state)
    assert_equals_loop(gridarena.export(model, path, env=PENDULUM, state=state), expected)


def test_exported_program_with_an_initial_state_is_rejected():
    program = torch.export.export(randomize_weights(LearnedState()), (torch.zeros(1, 3), torch.zeros(1, 8)))
    with pytest.raises(CheckpointError, match="the parameter h0"):
        gridarena.evaluate(program, PENDULUM, SEEDS)


def test_initial_state_of_zeros_is_accepted():
    model = randomize_weights(ZeroState())
    assert_equals_loop(model, run_recurrent_loop(model, torch.zeros(1, 8)))


class StaleState(Recurrent):
    def __init__(self):
        super().__init__()
        self.hidden = torch.full((1, 8), 3.0)

    def forward(self, inputs):
        action, self.hidden = super().forward(inputs, self.hidden)
        return action


def test_stale_state_is_reset_or_rejected():
    class Resets(StaleState):
        def reset_hidden(self):
            self.hidden = None

        def init_gru(self):
            nn.init.zeros_(self.cell.weight_ih)

    model = randomize_weights(Resets())
    assert_equals_loop(model, run_recurrent_loop(model, None))
    assert model.hidden.eq(3).all()
    with pytest.raises(CheckpointError, match=r"recurrent state in hidden.*reset\(\)"):
        gridarena.evaluate(StaleState(), PENDULUM, SEEDS)


def test_plain_object_with_a_state_method_needs_reset():
    class Agent:
        def reset_state(self):
            self.step_count = 0

        def act(self, observation):
            self.step_count += 1
            return np.float32([min(self.step_count / 100, 2)])

    with pytest.raises(CheckpointError, match=r"reset_state\(\) and no reset\(\)"):
        gridarena.evaluate(Agent(), PENDULUM, SEEDS)
    Agent.reset, agent, expected = Agent.reset_state, Agent(), []
    for seed in SEEDS:
        agent.reset()
        expected += run_gymnasium_loop(PENDULUM, agent.act, [seed])
    assert_equals_loop(agent, expected)


def test_image_is_never_preprocessed_twice(tmp_path):
    class PreprocessesImage(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(147, 7)

        def forward(self, image):
            return self.layer(image.flatten(1))

        def act(self, image):
            return self(torch.as_tensor(image).float().permute(2, 0, 1)[None] / 10).argmax().item()

    model = randomize_weights(PreprocessesImage())
    expected = run_reference_episodes(lambda observation, _: (model.act(observation["image"]), None))
    assert (
        evaluate_actions(model)
        == evaluate_actions(gridarena.export(model, tmp_path / "agent", env=DOORKEY, env_kwargs={"max_steps": 8}))
        == expected
    )
    with pytest.raises(OptionError, match="would preprocess it twice"):
        evaluate_actions(model, axes="cxy", scale=10)


class StateTable(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        actions = [1, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0]
        self.table, self.look_up = nn.Embedding.from_pretrained(torch.eye(4)[actions]), look_up

    def forward(self, state):
        return self.look_up(self.table, state)


def evaluate_on_lake(model, **options):
    arguments = {"env_kwargs": {"is_slippery": False}, "options": options}
    return get_steps_and_returns(gridarena.evaluate(model, "FrozenLake-v1", [0], **arguments))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, state: table(state),
        lambda table, state: table(state.long().squeeze(-1)),
        lambda table, state: functional.one_hot(state.long(), 16).float() @ table.weight,
        lambda table, state: state @ table.weight,
    ],
    ids=["integer", "cast", "one_hot", "one-hot input"],
)
def test_state_is_given_as_the_module_takes_it(tmp_path, look_up):
    path = gridarena.export(StateTable(look_up), tmp_path / "agent.onnx", env="FrozenLake-v1")
    assert evaluate_on_lake(StateTable(look_up)) == evaluate_on_lake(path) == [(6, 1)]


def test_module_that_accepts_both_encodings_must_declare_one():
    model = StateTable(lambda table, state: table(state.long()).sum(1))
    with pytest.raises(OptionError, match="encoding=onehot or encoding=raw"):
        evaluate_on_lake(model)
    assert evaluate_on_lake(model, encoding="raw") == [(6, 1)]


def test_single_probability_is_rejected_with_a_working_remedy():
    class Thresholded(nn.Sequential):
        def act(self, observation):
            return int(self(torch.as_tensor(observation)) > 0.5)

    layers = nn.Linear(4, 1, bias=False), nn.Sigmoid()
    layers[0].load_state_dict({"weight": torch.tensor([[0.01, 0.03, 1, 0.3]])})
    with pytest.raises(CheckpointError, match=r"one float.*act\(observation\)"):
        gridarena.evaluate(nn.Sequential(*layers), "CartPole-v1", SEEDS)
    assert gridarena.evaluate(Thresholded(*layers), "CartPole-v1", SEEDS).mean_return == 500
