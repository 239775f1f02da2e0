"""A module's recurrent state starts with its initial value and is fed back at each step, or the module is rejected."""

import pytest
import torch
from advice import expect_advice
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import nn
from torchscript_files import script_module

import gridarena
from gridarena.plugins.errors import CheckpointError

CARTPOLE, SEEDS = "CartPole-v1", range(3)


class Integrator(nn.Module):
    """Pushes the cart by the sign of the summed pole angle, so an episode depends on the initial state."""

    def compute_step(self, observation, total):
        total = observation.clone() if total is None else total + observation
        return torch.stack([-total[:, 2], total[:, 2]], 1), total

    def forward(self, observation, total):
        return self.compute_step(observation, total + 0)


class InPlace(Integrator):
    def forward(self, observation, total):
        return self.compute_step(0 * observation, total.add_(observation))[0], total


class OptionalInPlace(InPlace):
    def forward(self, observation, total=None):
        return super().forward(observation, torch.zeros_like(observation) if total is None else total)


class TwoStates(Integrator):
    def forward(self, observation, total, previous):
        scores, total = self.compute_step(observation, total + 0 * previous)
        return scores, total, observation


class ValueLast(Integrator):
    def forward(self, observation, total=None):
        return *self.compute_step(observation, total), observation[:, :1]


class StateFirst(Integrator):
    def forward(self, observation, total=None):
        return self.compute_step(observation, total)[::-1]


class MaskBeforeState(Integrator):
    def forward(self, observation, mask=None, total=None):
        scores, total = self.compute_step(observation, total)
        return scores if mask is None else scores + mask, total


class SlidingWindow(nn.Module):
    """Its state is a window of embeddings, whose length no weight shows."""

    def __init__(self, layer):
        super().__init__()
        self.embedding, self.layer, self.head = nn.Linear(4, 8), layer, nn.Linear(8, 2)

    def forward(self, observation, window):
        window = torch.cat([window[:, 1:], self.embedding(observation).unsqueeze(1)], 1)
        return self.head(self.layer(window.mean(1))), window


def run_reference_episodes():
    def run_episode(seed):
        angles = []

        def select_action(observation):
            angles.append(observation[2])
            return int(sum(angles) > 0)

        return run_gymnasium_loop(CARTPOLE, select_action, [seed])[0]

    return list(map(run_episode, SEEDS))


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    ("module_class", "state_count"),
    [(InPlace, 1), (OptionalInPlace, 0), (TwoStates, 2), (ValueLast, 1), (StateFirst, 1)],
)
def test_episodes_equal_those_of_a_plain_loop(tmp_path, module_class, state_count, is_exported):
    states = tuple(torch.zeros(1, 4) for _ in range(state_count))
    agent, arguments = module_class(), {"state": states[0] if state_count == 1 else states or None}
    if is_exported:
        agent, arguments = gridarena.export(agent, tmp_path / "agent.onnx", env=CARTPOLE, **arguments), {}
    assert get_steps_and_returns(gridarena.evaluate(agent, CARTPOLE, SEEDS, **arguments)) == run_reference_episodes()
    assert not any(state.any() for state in states)


@pytest.mark.parametrize("module_class", [Integrator, TwoStates, ValueLast, StateFirst, MaskBeforeState])
def test_a_state_that_cannot_be_inferred_is_requested(module_class):
    with pytest.raises(CheckpointError, match="state="):
        gridarena.evaluate(module_class(), CARTPOLE, SEEDS)


def test_the_length_of_a_window_is_not_guessed():
    for module in (SlidingWindow(nn.GRUCell(8, 8)), script_module(SlidingWindow(nn.Tanh()))):
        with pytest.raises(CheckpointError, match=r"\[1,1,8\] and of shape \[1,2,8\].*state="):
            gridarena.evaluate(module, CARTPOLE, SEEDS)


def test_the_advice_for_a_required_state_gives_the_score():
    with expect_advice("If they are a recurrent state, pass its initial value"):
        gridarena.evaluate(Integrator(), CARTPOLE, SEEDS)
    result = gridarena.evaluate(Integrator(), CARTPOLE, SEEDS, state=torch.zeros(1, 4))
    assert get_steps_and_returns(result) == run_reference_episodes()


def test_the_advice_for_a_state_that_is_not_fed_back_gives_the_score():
    with expect_advice("which would not be passed to the next step"):
        gridarena.evaluate(ValueLast(), CARTPOLE, SEEDS)
    result = gridarena.evaluate(ValueLast(), CARTPOLE, SEEDS, state=torch.zeros(1, 4))
    assert get_steps_and_returns(result) == run_reference_episodes()


def test_the_advice_for_a_window_gives_the_score():
    torch.manual_seed(0)
    module = SlidingWindow(nn.GRUCell(8, 8))

    def run_episode(seed):
        window = torch.zeros(1, 3, 8)

        def select_action(observation):
            nonlocal window
            scores, window = module(torch.tensor(observation)[None], window)
            return scores.argmax().item()

        return run_gymnasium_loop(CARTPOLE, select_action, [seed])[0]

    with expect_advice("so its shape is not known"):
        gridarena.evaluate(module, CARTPOLE, SEEDS)
    result = gridarena.evaluate(module, CARTPOLE, SEEDS, state=torch.zeros(1, 3, 8))
    assert get_steps_and_returns(result) == list(map(run_episode, SEEDS))


def test_an_optional_mask_is_not_a_state():
    class Masked(Integrator):
        def forward(self, observation, mask=None):
            scores, _ = self.compute_step(observation, None)
            return scores if mask is None else scores + mask, observation[:, :1]

    expected = run_gymnasium_loop(CARTPOLE, lambda observation: int(observation[2] > 0), SEEDS)
    assert get_steps_and_returns(gridarena.evaluate(Masked(), CARTPOLE, SEEDS)) == expected


def test_a_method_without_self_is_ignored():
    class Helper(OptionalInPlace):
        def get_description():
            return "integrator"

    assert get_steps_and_returns(gridarena.evaluate(Helper(), CARTPOLE, SEEDS)) == run_reference_episodes()
