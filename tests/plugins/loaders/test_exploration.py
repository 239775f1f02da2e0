"""An agent's exploration is switched off, rejected by name, or reported. No result claims greedy actions in silence."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from torch import distributions, nn
from torchscript_files import script_module

import gridarena
from gridarena.plugins.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

CARTPOLE, SEEDS, GAINS = "CartPole-v1", range(2), [0.01, 0.03, 1.0, 0.3]
NOTE = "drew random numbers"


def choose_greedy_action(observation):
    return int(np.dot(GAINS, observation) > 0)


def choose_action(observation, epsilon):
    return random.randrange(2) if random.random() < epsilon else choose_greedy_action(observation)


def evaluate(agent, **options):
    return gridarena.evaluate(agent, CARTPOLE, SEEDS, options=options)


def assert_greedy(agent):
    assert (
        get_steps_and_returns(evaluate(agent))
        == run_gymnasium_loop(CARTPOLE, choose_greedy_action, SEEDS)
        == [(500, 500)] * 2
    )


class Balancer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2, bias=False)
        self.layer.load_state_dict({"weight": torch.tensor([[0.0] * 4, GAINS])})

    def forward(self, inputs):
        return self.layer(inputs)


class SwitchInForward(Balancer):
    def forward(self, inputs, deterministic: bool = False):
        logits = self.layer(inputs)
        return logits.argmax(-1) if deterministic else logits.softmax(-1).multinomial(1)


class EpsilonInForward(Balancer):
    def forward(self, inputs, epsilon=0.9):
        return self.layer(inputs) + epsilon * torch.rand(2)


class DivisionGuardInForward(Balancer):
    def forward(self, inputs, eps=1e-6):
        return self.layer(inputs) * eps / eps


@pytest.mark.parametrize("module_class", [SwitchInForward, EpsilonInForward, DivisionGuardInForward])
def test_forward_is_greedy(module_class):
    assert_greedy(module_class())
    assert_greedy(module_class().forward)


def test_the_greedy_switch_is_set_in_saved_modules(tmp_path):
    script_module(SwitchInForward()).save(tmp_path / "script.pt")
    assert_greedy(tmp_path / "script.pt")
    assert_greedy(gridarena.export(SwitchInForward(), tmp_path / "agent.onnx", env=CARTPOLE))
    assert evaluate(SwitchInForward(), actions="sample").mean_return < 100
    with pytest.raises(CheckpointError, match="draws random numbers"):
        gridarena.export(SwitchInForward(), tmp_path / "agent.onnx", env=CARTPOLE, actions="sample")


def test_forward_with_a_switch_is_checked_for_unused_members():
    model = SwitchInForward()
    model.obs_std = [1.0, 2.0, 3.0, 4.0]
    with pytest.raises(CheckpointError, match="the attribute obs_std"):
        evaluate(model)


class EpsilonAgent:
    def act(self, observation, epsilon=0.9):
        return choose_action(observation, epsilon)


class SwitchAgent:
    def act(self, observation, *, deterministic=False):
        return choose_action(observation, 0 if deterministic else 1)


@pytest.mark.parametrize("agent", [EpsilonAgent(), SwitchAgent(), SwitchAgent, EpsilonAgent().act])
def test_plain_object_whose_default_explores_is_rejected_unless_actions_are_sampled(agent):
    with pytest.raises(CheckpointError, match=r"may explore through (epsilon=0\.9|deterministic=False)"):
        evaluate(agent)
    assert evaluate(agent, actions="sample").mean_return < 100


def test_plain_object_whose_default_is_greedy_is_scored():
    class Agent:
        def act(self, observation, epsilon=0.0):
            return choose_action(observation, epsilon)

    assert_greedy(Agent())


def test_argument_that_the_caller_fixed_is_kept():
    assert evaluate(partial(EpsilonAgent().act, epsilon=1)).mean_return < 100
    assert evaluate(lambda observation, epsilon=1: choose_action(observation, epsilon)).mean_return < 100


UNKNOWN_PARAMETERS = {
    "is_training=True": lambda self, observation, is_training=True: choose_action(observation, is_training),
    "exploit=False": lambda self, observation, exploit=False: choose_action(observation, not exploit),
    "threshold=0.1": lambda self, observation, threshold=0.1: choose_action(observation, threshold),
    "mode='train'": lambda self, observation, mode="train": choose_action(observation, mode == "train"),
}


@pytest.mark.parametrize("base", [object, Balancer])
@pytest.mark.parametrize("parameter", UNKNOWN_PARAMETERS)
def test_unknown_parameter_of_a_random_method_is_rejected(base, parameter):
    agent = type("Agent", (base,), {"act": UNKNOWN_PARAMETERS[parameter]})()
    with pytest.raises(CheckpointError, match=f"may explore through {parameter}"):
        evaluate(agent)
    assert not any(NOTE in note for note in evaluate(agent, actions="sample").notes)
    assert_greedy(lambda observation: agent.act(observation, parameter == "exploit=False"))


def test_unknown_parameter_of_a_random_forward_is_rejected():
    class Tempered(Balancer):
        def forward(self, inputs, temperature=1.0):
            return distributions.Categorical(logits=self.layer(inputs) / temperature).sample()

    with pytest.raises(CheckpointError, match=r"temperature=1\.0"):
        evaluate(Tempered())


def test_method_that_explores_by_an_attribute_is_rejected():
    class TwoMethods(Balancer):
        epsilon = 0.3

        def act(self, observation):
            return random.randrange(2) if random.random() < self.epsilon else self.greedy_action(observation)

        def greedy_action(self, observation):
            return self(torch.as_tensor(observation)).argmax().item()

    model = TwoMethods()
    with pytest.raises(CheckpointError, match=r"draws random numbers.*self\.epsilon.*model\.greedy_action"):
        evaluate(model)
    assert_greedy(model.greedy_action)
    model.epsilon = 0
    assert_greedy(model)


@pytest.mark.parametrize(
    ("base", "signature", "action", "has_note"),
    [
        ("object", "observation", "int(self.generator.integers(2))", True),
        ("object", "observation, temperature=1.0", "np.random.randint(2)", True),
        ("object", "observation, explore=True", "np.random.randint(2) if explore else 0", True),
        ("gridarena.Policy", "batch", "self.generator.integers(2, size=len(batch))", True),
        ("gridarena.Policy", "batch", "np.zeros(len(batch), int)", False),
    ],
)
def test_python_agent_that_draws_random_numbers_is_scored_with_a_note(tmp_path, base, signature, action, has_note):
    (path := tmp_path / "agent.py").write_text(
        f"import gridarena\nimport numpy as np\nclass Agent({base}):\n    generator = np.random.default_rng()\n"
        f"    def act(self, {signature}):\n        return {action}\n"
    )
    for seed_count in (1, 500):
        notes = gridarena.evaluate(path, CARTPOLE, range(seed_count), env_kwargs={"max_episode_steps": 2}).notes
        assert any(NOTE in note for note in notes) == has_note


def test_an_in_process_agent_has_the_note_only_if_it_draws_random_numbers():
    class Samples(Balancer):
        def forward(self, inputs):
            return self.layer(inputs).softmax(-1).multinomial(1)

    cases = [(Samples(), True), (lambda _: random.randrange(2), True), (Balancer(), False), (lambda _: 0, False)]
    for agent, has_note in cases:
        assert any(NOTE in note for note in evaluate(agent).notes) == has_note


def test_object_without_act_runs_its_only_action_method():
    class Agent:
        def select_action(self, observation):
            return choose_greedy_action(observation)

    assert_greedy(Agent())
    assert_greedy(Agent().select_action)
