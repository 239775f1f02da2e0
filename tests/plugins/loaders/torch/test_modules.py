"""Torch modules: in memory, as TorchScript and as torch.export archives."""

import argparse
import copy
import random
import threading

import numpy as np
import pytest
import torch
from checkpoints import DOORKEY, CourseMlp, compute_reference_lengths, make_course_mlp
from networks import (
    IMAGE,
    LSTM_STATE,
    RAW_OPTIONS,
    SEEDS,
    SETUP,
    SHORT_EPISODE_KWARGS,
    Cnn,
    Dueling,
    FunctionModule,
    GruCell,
    Lstm,
    evaluate_actions,
    evaluate_in_process,
    randomize_weights,
    run_module_episodes,
    run_reference_episodes,
)
from student_networks import CleanRlAgent
from torch import nn
from torchscript_files import freeze_module, script_module, trace_module

import gridarena
from gridarena import CheckpointError
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Rules
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import BATCHED
from gridarena.plugins.loaders.torch.module_loader import ModuleInputs, SelectedMethod, create_module_policy

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

NETWORKS = [(Cnn, None), (Dueling, None), (Lstm, LSTM_STATE), (GruCell, torch.zeros(1, 7))]


def get_example_arguments(state):
    return (IMAGE,) if state is None else (IMAGE, state)


@pytest.mark.parametrize(("network", "state"), NETWORKS)
def test_module_equals_its_reference_loop_in_every_form(tmp_path, network, state):
    module = randomize_weights(network())
    expected = run_module_episodes(module, state)
    trace_module(module, get_example_arguments(state)).save(tmp_path / "traced")
    script_module(module.train()).save(tmp_path / "scripted")
    for agent in (module, tmp_path / "traced", tmp_path / "scripted"):
        assert evaluate_actions(agent, **RAW_OPTIONS) == expected
    assert module.training


@pytest.mark.parametrize(("network", "state"), NETWORKS)
def test_exported_program_equals_its_reference_loop(tmp_path, network, state):
    module = randomize_weights(network())
    torch.export.save(torch.export.export(module, get_example_arguments(state)), path := tmp_path / "model.pt2")
    assert list(evaluate_in_process(path, **RAW_OPTIONS).episodes.actions) == run_module_episodes(
        torch.export.load(path).module(), state
    )


@pytest.mark.parametrize("dynamic_shapes", [None, [{0: torch.export.Dim("batch")}]], ids=["fixed", "free"])
def test_exported_program_traced_on_a_batch(tmp_path, dynamic_shapes):
    module = randomize_weights(Dueling())
    program = torch.export.export(module, (torch.ones(4, 3, 7, 7),), dynamic_shapes=dynamic_shapes)
    assert evaluate_actions(program, **RAW_OPTIONS) == run_module_episodes(module)


@pytest.fixture(scope="module", params=["torchscript", "model.pt2"])
def archive(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / request.param
    if request.param == "torchscript":
        trace_module(make_course_mlp(), IMAGE).save(path)
    else:
        torch.export.save(torch.export.export(make_course_mlp(), (IMAGE,)), path)
    return path


def test_an_archive_runs_in_the_sandbox(archive):
    result = gridarena.evaluate(archive, DOORKEY, range(20))
    assert (result.runs_code, result.sandboxed, result.output) == (True, True, "")
    assert [episode.steps for episode in result.episodes] == compute_reference_lengths(
        make_course_mlp(), DOORKEY, range(20)
    )


def test_an_archive_is_rejected_where_code_is(archive):
    with pytest.raises(CheckpointError, match="is code"):
        evaluate_in_process(archive, Rules(allow_code=False))


def load_module(module):
    return create_module_policy(SelectedMethod(module), SETUP, ModuleInputs(), is_greedy=True)


@pytest.mark.parametrize("make", [Cnn, Dueling, Lstm, lambda: script_module(Cnn()), CleanRlAgent])
def test_a_module_that_vmap_supports_is_batched(make):
    assert load_module(make()).execution_path == BATCHED


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda: FunctionModule(Cnn(), lambda cnn, image: cnn(image / float(image.max() + 1))),
            "torch.vmap cannot batch",
        ),
        (lambda: StatefulGru(), "the module keeps state in its attributes"),
        (lambda: FunctionModule(Cnn(), lambda cnn, image: cnn(image) + torch.rand(7)), "the module draws random"),
    ],
)
def test_the_result_says_why_a_module_is_not_batched(make, reason):
    result = gridarena.evaluate(make(), DOORKEY, [0], env_kwargs=SHORT_EPISODE_KWARGS, options=RAW_OPTIONS)
    assert result.execution_path.startswith(f"one observation at a time: {reason}")


def test_a_module_with_continuous_actions_is_not_batched():
    assert "depends on the batch size" in gridarena.evaluate(nn.Linear(3, 1), "Pendulum-v1", [0]).execution_path


def test_an_unexpected_error_under_vmap_is_not_suppressed():
    def fail_on_batches(network, image):
        try:
            image.sum().item()
        except RuntimeError:
            raise OSError("unrelated to batching") from None
        return network(image)

    with pytest.raises(OSError, match="unrelated to batching"):
        load_module(FunctionModule(Cnn(), fail_on_batches))


def test_a_frozen_recurrent_module_without_a_state_input_is_rejected():
    traced = trace_module(FunctionModule(Lstm(), lambda network, image: network(image)[0]).eval(), IMAGE)
    with pytest.raises(CheckpointError, match="aten::lstm"):
        evaluate_actions(freeze_module(traced))


def test_a_branch_on_a_value_is_taken_for_each_observation():
    module = FunctionModule(
        randomize_weights(Cnn()), lambda network, image: network(image) * (1 if image.sum() % 2 else -1)
    )
    assert evaluate_actions(module, **RAW_OPTIONS) == run_module_episodes(module)


def test_a_distribution_is_preferred_to_a_value():
    network = randomize_weights(Cnn())
    module = FunctionModule(
        network, lambda network, image: (torch.distributions.Categorical(logits=network(image)), image.sum())
    )
    assert evaluate_actions(module, **RAW_OPTIONS) == run_module_episodes(network)


class StatefulGru(GruCell):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(1, 7)

    def forward(self, image):
        self.hidden = self.cell(image.flatten(1) / 3, self.hidden)
        return self.head(self.hidden)


@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_state_in_an_attribute_is_restored_for_each_episode(tmp_path, is_scripted):
    module = randomize_weights(StatefulGru())
    if is_scripted:
        script_module(module).save(tmp_path / "model.pt")
    actions = evaluate_actions(tmp_path / "model.pt" if is_scripted else module, **RAW_OPTIONS)
    assert actions == run_module_episodes(randomize_weights(GruCell()), torch.zeros(1, 7))
    assert not module.hidden.any()


class ScriptAttributeNetwork(nn.Module):
    """It samples, and keeps every kind of attribute that TorchScript has."""

    last: torch.Tensor | None
    actions: list[int]

    def __init__(self):
        super().__init__()
        self.network, self.norm, self.steps, self.last, self.actions = (
            randomize_weights(Cnn()),
            nn.BatchNorm1d(7),
            0,
            None,
            [],
        )
        self.register_buffer("total", torch.zeros(1, 7))

    def forward(self, image):
        scores, last = self.norm(self.network(image)), self.last
        self.total.add_(scores)
        self.steps, self.last = self.steps + 1, scores
        mixed = (self.total + self.steps + sum(self.actions) + (scores if last is None else last)).sin()
        self.actions.append(int(mixed.softmax(1).multinomial(1)))
        return torch.tensor(self.actions[-1])


class MutableBufferNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = randomize_weights(Cnn())
        self.register_buffer("total", torch.zeros(1, 7))

    def forward(self, image):
        return self.total.add_(self.network(image)).sin() + torch.rand(1, 7)


class MutableParameterNetwork(MutableBufferNetwork):
    def __init__(self):
        super().__init__()
        del self.total
        self.weight = nn.Parameter(torch.arange(7.0))

    def forward(self, image):
        self.weight.detach().add_(1)
        return (self.network(image) + self.weight).sin()


@pytest.mark.parametrize(
    ("make", "is_script"),
    [(ScriptAttributeNetwork, True), (MutableBufferNetwork, False), (MutableParameterNetwork, True)],
)
def test_episodes_of_a_compiled_module_are_isolated(make, is_script):
    module = make().eval()
    compiled = script_module(module) if is_script else torch.export.export(module, (IMAGE,))
    episodes = iter(load_suite(Task(DOORKEY, SHORT_EPISODE_KWARGS), SEEDS).episode_ids.tolist())

    @torch.no_grad()
    def select_action(observation, module_copy):
        if module_copy is None:
            module_copy = copy.deepcopy(module)
            torch.manual_seed(next(episodes))
        output = module_copy(torch.from_numpy(observation["image"].T.copy()).float()[None])
        return output.argmax() if output.ndim else output, module_copy

    assert (
        evaluate_actions(compiled, **RAW_OPTIONS)
        == evaluate_actions(module, **RAW_OPTIONS)
        == run_reference_episodes(select_action)
    )


def test_a_state_in_an_object_of_the_modules_own_does_not_leak_between_episodes():
    class NamespaceStateGru(GruCell):
        def __init__(self):
            super().__init__()
            self.memory, self.lock = argparse.Namespace(hidden=torch.zeros(1, 7)), threading.Lock()

        def forward(self, image):
            scores, self.memory.hidden = super().forward(image, self.memory.hidden)
            return scores

    assert evaluate_actions(randomize_weights(NamespaceStateGru()), **RAW_OPTIONS) == run_module_episodes(
        randomize_weights(GruCell()), torch.zeros(1, 7)
    )


def test_a_sampled_episode_does_not_depend_on_the_other_seeds():
    module = FunctionModule(randomize_weights(Cnn()), lambda network, image: network(image).softmax(1).multinomial(1))
    many, one = evaluate_actions(module, **RAW_OPTIONS), evaluate_actions(module, seeds=[3], **RAW_OPTIONS)
    assert many[3] == one[0] != many[2]


def test_the_callers_state_is_unchanged():
    module = randomize_weights(Cnn()).train()
    module.body.eval()
    module.log, module.last_loss = threading.Lock(), module(IMAGE).sum()

    def sample_generators():
        return random.random(), np.random.random(), torch.rand(1).item()

    def seed_generators():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed_generators()
    evaluate_actions(module, **RAW_OPTIONS)
    after = sample_generators()
    seed_generators()
    assert after == sample_generators()
    assert (module.training, module.body.training, module.dropout.training) == (True, False, True)


def test_act_on_a_module_takes_a_tensor_or_the_observation():
    class ForTraining(Dueling):
        def act(self, state, epsilon=0.0):
            return self(state.unsqueeze(0)).argmax().item()

    class Simple(Dueling):
        def act(self, observation):
            return observation["direction"] % 2 * 2

    assert evaluate_actions(randomize_weights(ForTraining()), **RAW_OPTIONS) == run_module_episodes(
        randomize_weights(Dueling())
    )
    assert evaluate_actions(Simple()) == run_reference_episodes(
        lambda observation, _: (Simple().act(observation), None)
    )


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (CourseMlp((24, 8, 4)), r"given \[1,3,7,7\].*147 and 24x8.*another task"),
        (CourseMlp((108, 8, 7)), "view=full"),
        (FunctionModule(Lstm(), lambda network, image: network(image)[0]), "recurrent.*forget"),
        (nn.ModuleDict({"actor": Cnn()}), "forward"),
        (Cnn().state_dict(), "is not an agent.*state dict"),
        (None, "NoneType is not an agent"),
    ],
)
def test_rejection_names_its_cause(agent, cause):
    with pytest.raises(CheckpointError, match=cause):
        evaluate_actions(agent)
