"""A module's own action method comes before `forward`: in memory, in TorchScript and in an export."""

import random
from functools import cache
from operator import attrgetter

import numpy as np
import pytest
import torch
from checkpoints import DOORKEY
from networks import (
    RAW_OPTIONS,
    GruCell,
    evaluate_actions,
    randomize_weights,
    run_module_episodes,
    run_reference_episodes,
)
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import distributions, nn
from torchscript_files import script_module, trace_methods

import gridarena
from gridarena.plugins.errors import CheckpointError, OptionError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

MOUNTAIN_CAR, CONTINUOUS_CAR, SEEDS = "MountainCar-v0", "MountainCarContinuous-v0", range(5)


class Car(nn.Module):
    """Pushes in the direction of motion if the velocity is scaled by 1000, and otherwise never reaches the goal."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 3)
        self.layer.load_state_dict(
            {"weight": torch.tensor([[0, -1.0], [0, 0], [0, 1]]), "bias": torch.tensor([0.1, -9, 0])}
        )

    def forward(self, inputs):
        return self.layer(inputs)


class ScalingCar(Car):
    def act(self, observation):
        return self(torch.as_tensor(observation) * 1000).argmax()


def evaluate_episodes(agent, env=MOUNTAIN_CAR, **arguments):
    return get_steps_and_returns(gridarena.evaluate(agent, env, SEEDS, **arguments))


def export_agent(agent, directory, env=MOUNTAIN_CAR, **options):
    """Export verifies the file on whole episodes, so short ones save time. The tests compare full episodes."""
    return gridarena.export(agent, directory / "agent.onnx", env=env, env_kwargs={"max_episode_steps": 8}, **options)


@cache
def compute_expected_episodes():
    episodes = run_gymnasium_loop(MOUNTAIN_CAR, lambda observation: int(ScalingCar().act(observation)), SEEDS)
    assert max(steps for steps, _ in episodes) < 200
    return episodes


def test_scaling_act_is_run_in_every_form(tmp_path):
    trace_methods(ScalingCar(), dict.fromkeys(["forward", "act"], torch.zeros(2))).save(
        script := tmp_path / "script.pt"
    )
    exported = export_agent(ScalingCar(), tmp_path)
    for agent in (ScalingCar(), script, exported, nn.DataParallel(ScalingCar())):
        assert evaluate_episodes(agent) == compute_expected_episodes()
    assert "the module's own act(observation)" in gridarena.evaluate(script, MOUNTAIN_CAR, [0]).notes[0]


def test_bound_method_selects_what_is_run(tmp_path):
    class TwoMethods(Car):
        select_action = ScalingCar.act

        def greedy_action(self, observation):
            return 1

    model = TwoMethods()
    with pytest.raises(CheckpointError, match="several action methods: select_action, greedy_action"):
        evaluate_episodes(model)
    assert evaluate_episodes(model.select_action) == compute_expected_episodes()
    exported = export_agent(model.forward, tmp_path)
    assert evaluate_episodes(model.forward) == evaluate_episodes(exported) == [(200, -200)] * len(SEEDS)


def test_helper_is_not_taken_for_the_action_method():
    class Helpers(Car):
        def predict(self, inputs):
            return self(inputs)

        def choose_action(self, observation):
            return self.predict(torch.as_tensor(observation) * 1000).argmax().item()

    class ActivationNamedAct(Car):
        def act(self, x):
            return x * 1000

        def sample_action(self, logits):
            return logits.argmax()

        def forward(self, inputs):
            return self.layer(self.act(inputs))

    class Inherits(ActivationNamedAct):
        def forward(self, inputs):
            return super().forward(inputs)

    for model in (Helpers(), ActivationNamedAct(), Inherits(), script_module(ActivationNamedAct())):
        assert evaluate_episodes(model) == compute_expected_episodes()


def test_method_that_adds_the_batch_axis_is_given_none():
    class AddsBatch(Car):
        def act(self, state):
            return self(state.unsqueeze(0) * 1000).softmax(dim=1).max(-1).indices

    assert evaluate_episodes(AddsBatch()) == compute_expected_episodes()


def test_method_that_cannot_be_called_is_never_skipped():
    class NeedsGoal(Car):
        def act(self, observation, goal):
            return self(torch.as_tensor(observation) - goal).argmax()

    with pytest.raises(
        CheckpointError, match=r"own action method, act\(observation\), cannot be run.*goal.*model\.forward"
    ):
        evaluate_episodes(NeedsGoal())


def test_preprocess_is_never_applied_twice():
    model, arguments = ScalingCar(), {"preprocess": lambda observation: observation * 1000}
    with pytest.raises(OptionError, match="both before and after preprocess"):
        evaluate_episodes(model, **arguments)
    assert evaluate_episodes(model.forward, **arguments) == compute_expected_episodes()


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (
            lambda self, state: 1 if state[0] > 0.3 else ScalingCar.act(self, state),
            "No file of data acts as the module's own act",
        ),
        (
            lambda self, state: random.randrange(3) if random.random() < 0.02 else ScalingCar.act(self, state),
            r"act\(observation\) draws random numbers",
        ),
    ],
    ids=["late branch", "exploration"],
)
def test_export_that_rarely_differs_from_the_method_is_rejected(tmp_path, act, cause):
    with pytest.raises(CheckpointError, match=cause):
        gridarena.export(type("Agent", (Car,), {"act": act})(), tmp_path / "agent.onnx", env=MOUNTAIN_CAR)


def test_untraceable_method_is_exported_through_an_equivalent_forward(tmp_path):
    class Untraceable(Car):
        def forward(self, inputs):
            return self.layer(inputs * 1000)

        def act(self, observation):
            return int(np.argmax(self(torch.tensor([float(value) for value in observation])).tolist()))

    assert evaluate_episodes(export_agent(Untraceable(), tmp_path)) == compute_expected_episodes()


def test_sampling_method_is_greedy_unless_actions_are_sampled(tmp_path):
    class Reinforce(Car):
        def act(self, state):
            logits = self(torch.from_numpy(state).unsqueeze(0) * 1000)
            distribution = distributions.Categorical(logits=logits * 1e-6)
            action = distribution.sample()
            return action.item(), distribution.log_prob(action)

    assert evaluate_episodes(Reinforce()) == compute_expected_episodes()
    exported = export_agent(Reinforce(), tmp_path, actions="sample")
    for agent in (Reinforce(), exported):
        episodes = gridarena.evaluate(agent, MOUNTAIN_CAR, SEEDS, options={"actions": "sample"}).episodes
        counts = np.bincount(list(b"".join(episodes.actions)))
        assert counts / counts.sum() == pytest.approx([1 / 3] * 3, abs=0.06)


def test_recurrent_method_is_given_its_state(tmp_path):
    class Recurrent(GruCell):
        def act(self, image, hidden=None):
            scores, hidden = self(image.reshape(1, -1) * 2, hidden)
            return scores.argmax().item(), hidden

    model = randomize_weights(Recurrent())
    expected = run_reference_episodes(
        lambda observation, state: model.act(torch.tensor(observation["image"].T.copy()).float(), state)
    )
    assert expected != run_module_episodes(model, torch.zeros(1, 7))
    assert (
        evaluate_actions(model, **RAW_OPTIONS)
        == evaluate_actions(
            gridarena.export(model, tmp_path / "a.onnx", env=DOORKEY, env_kwargs={"max_steps": 8}, **RAW_OPTIONS)
        )
        == expected
    )


def test_state_in_an_attribute_is_reset_for_each_episode():
    class Counting(nn.Module):
        def reset(self):
            self.step_count = 0

        def act(self, observation):
            self.step_count += 1
            return self.step_count % 5

    assert evaluate_actions(Counting()) == run_reference_episodes(
        lambda _, count: (((count or 0) + 1) % 5, (count or 0) + 1)
    )


class GaussianCar(nn.Module):
    def forward(self, inputs):
        return distributions.Normal((300 * inputs[..., 1:] + 0.3).tanh(), 1.0), -inputs[..., :1].abs()


class CleanRlCar(GaussianCar):
    def get_action_and_value(self, x, action=None):
        distribution, value = self(x)
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action).sum(1), distribution.entropy().sum(1), value


@pytest.mark.parametrize("model", [GaussianCar(), CleanRlCar()], ids=["Normal and value", "CleanRL"])
def test_critics_value_is_never_the_action(tmp_path, model):
    expected = run_gymnasium_loop(CONTINUOUS_CAR, lambda state: model(torch.tensor(state))[0].mean.numpy(), SEEDS)
    assert min(total for _, total in expected) > 80
    for agent in (model, export_agent(model, tmp_path, CONTINUOUS_CAR)):
        assert np.array(evaluate_episodes(agent, CONTINUOUS_CAR)) == pytest.approx(np.array(expected), rel=1e-4)


def test_method_that_returns_its_value_first_is_rejected():
    class ValueFirst(GaussianCar):
        def act(self, observation):
            distribution, value = self(torch.as_tensor(observation))
            return value, distribution.sample()

    with pytest.raises(CheckpointError, match="could each be its action"):
        evaluate_episodes(ValueFirst(), CONTINUOUS_CAR)


def test_method_that_exposes_part_of_forward_must_share_its_preprocessing():
    class Consistent(Car):
        def forward(self, inputs):
            return self.layer(inputs * 1000)

        def get_probs(self, observation):
            return self(observation).softmax(-1)

        def get_value(self, observation):
            return observation.sum()

        def save(self, path):
            raise AssertionError("save must not be called")

    class Inconsistent(Car):
        def get_probs(self, observation):
            return self(torch.from_numpy(observation) * 1000).softmax(-1)

    assert evaluate_episodes(Consistent()) == compute_expected_episodes()
    with pytest.raises(CheckpointError, match="the method get_probs"):
        evaluate_episodes(Inconsistent())


def test_numpy_method_runs_without_its_noise(tmp_path):
    class Ddpg(GaussianCar):
        def select_action(self, state, noise=0.5):
            mean = self(torch.tensor(np.array([state])))[0].mean.cpu().data.numpy().flatten()
            return np.clip(mean / 2 + np.random.normal(0, noise, 1), -1, 1)

    expected = run_gymnasium_loop(CONTINUOUS_CAR, lambda state: np.float32(Ddpg().select_action(state, 0)), SEEDS)
    for agent in (Ddpg(), export_agent(Ddpg(), tmp_path, CONTINUOUS_CAR)):
        assert np.array(evaluate_episodes(agent, CONTINUOUS_CAR)) == pytest.approx(np.array(expected), rel=1e-4)


def scale_observation(observation):
    import numpy

    return numpy.asarray(observation) * np.float32(1000)


class TensorConverter:
    def convert(self, array):
        return torch.from_numpy(array)


def test_export_traces_numpy_in_the_authors_other_code(tmp_path):
    class Base(Car):
        @torch.no_grad()
        def act(self, array):
            return self(self.converter.convert(np.asarray(array))).argmax().item()

    class Derived(Base):
        converter = TensorConverter()

        def act(self, observation):
            return super().act(scale_observation(observation))

    path = export_agent(Derived(), tmp_path)
    assert evaluate_episodes(path) == compute_expected_episodes()


def make_cleanrl_agent(select_action):
    class Agent(Car):
        def get_action_and_value(self, x, action=None):
            distribution = distributions.Categorical(logits=self(x * 1000))
            action = select_action(distribution) if action is None else action
            return action, distribution.log_prob(action), distribution.entropy(), x.sum()

    return Agent()


@pytest.mark.parametrize(
    "select_action", [distributions.Categorical.sample, attrgetter("mode")], ids=["sample", "mode"]
)
def test_cleanrl_agent_acts_on_its_distribution(select_action):
    assert evaluate_episodes(make_cleanrl_agent(select_action)) == compute_expected_episodes()


def test_cleanrl_agent_whose_second_output_is_not_log_prob_acts_on_its_distribution():
    class Reordered(Car):
        def get_action_and_value(self, x, action=None):
            distribution = distributions.Categorical(logits=self(x * 1000))
            action = distribution.sample() if action is None else action
            return action, -distribution.log_prob(action), x.sum()

    assert evaluate_episodes(Reordered()) == compute_expected_episodes()


def test_cleanrl_agent_with_several_samples_is_rejected():
    agent = make_cleanrl_agent(lambda distribution: torch.maximum(distribution.sample(), distribution.sample()))
    with pytest.raises(CheckpointError, match="does not choose from one Categorical"):
        evaluate_episodes(agent)
