import random
import zlib

import gymnasium
import numpy as np
import pytest
import torch
from checkpoints import DOORKEY, compute_reference_lengths, make_course_mlp
from gymnasium.wrappers import NormalizeReward, TransformObservation, TransformReward
from minigrid.wrappers import PositionBonus
from networks import (
    IMAGE,
    LSTM_STATE,
    RAW_OPTIONS,
    SHORT_EPISODE_KWARGS,
    Cnn,
    Dueling,
    FunctionModule,
    GruCell,
    Lstm,
    evaluate_actions,
    randomize_weights,
    run_module_episodes,
    run_reference_episodes,
)
from torchscript_files import script_module

import gridarena
from gridarena import CheckpointError
from gridarena.plugins.errors import AgentError
from gridarena.plugins.loaders.tables import write_table

EMPTY = "MiniGrid-Empty-5x5-v0"


@pytest.mark.parametrize(
    ("network", "state"), [(Cnn, None), (Dueling, None), (Lstm, LSTM_STATE), (GruCell, torch.zeros(1, 7))]
)
def test_exported_module_acts_as_the_original(tmp_path, network, state):
    module = randomize_weights(network()).train()
    path = gridarena.export(module, tmp_path / "agent.onnx", **RAW_OPTIONS)
    assert module.training
    assert list(tmp_path.iterdir()) == [path]
    assert evaluate_actions(path) == run_module_episodes(module.eval(), state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "form",
    [
        script_module,
        lambda module: torch.export.export(module, (IMAGE,)),
        torch.nn.Module.double,
        torch.nn.DataParallel,
    ],
    ids=["torchscript", "program", "float64", "data-parallel"],
)
def test_other_forms_of_a_module_export(tmp_path, form):
    path = gridarena.export(form(randomize_weights(Cnn())), tmp_path / "agent.onnx", **RAW_OPTIONS)
    assert evaluate_actions(path) == run_module_episodes(randomize_weights(Cnn()))


def test_calibrated_options_are_stored(tmp_path):
    module = FunctionModule(make_course_mlp(), lambda network, image: network(image.transpose(2, 3) * 255))
    result = gridarena.evaluate(gridarena.export(module, tmp_path / "agent.onnx"), DOORKEY)
    assert (result.options["axes"], result.options["scale"], result.calibrated) == ("cxy", 255, [])
    assert result.mean_return > 0.9
    assert not result.runs_code


def test_declared_options_are_stored(tmp_path):
    options = {"axes": "xyc", "scale": 10, "view": "full", "actions": "sample"}
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(108, 7))
    path = gridarena.export(module, tmp_path / "agent.onnx", **options)
    assert gridarena.evaluate(path, DOORKEY, range(2)).options == options


def test_a_nonzero_initial_state_is_stored(tmp_path):
    module, state = randomize_weights(GruCell()), torch.linspace(-9, 9, 7)[None]
    path = gridarena.export(module, tmp_path / "agent.onnx", state=state, **RAW_OPTIONS)
    assert evaluate_actions(path) == run_module_episodes(module, state) != run_module_episodes(module, 0 * state)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda network, image: network(image) * (1 if image.sum() % 2 else -1), "did not act as the module does"),
        (lambda network, image: network(image + torch.rand(1)), "random numbers"),
    ],
)
def test_a_failed_export_keeps_the_existing_file(tmp_path, function, cause):
    (path := tmp_path / "agent.onnx").write_text("earlier")
    with pytest.raises(CheckpointError, match=cause):
        gridarena.export(FunctionModule(randomize_weights(Cnn()), function), path, **RAW_OPTIONS)
    assert path.read_text() == "earlier"


class HashAgent:
    def act(self, observation):
        return zlib.crc32(observation["image"].tobytes(), observation["direction"]) % 6


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return gridarena.export(HashAgent(), tmp_path_factory.mktemp("table") / "agent.safetensors")


def test_a_table_acts_as_the_memoryless_agent(table_path):
    assert evaluate_actions(table_path) == run_reference_episodes(
        lambda observation, _: (HashAgent().act(observation), None)
    )


def test_a_table_serves_other_seeds_as_data(table_path):
    result = gridarena.evaluate(table_path, DOORKEY, range(10**9, 10**9 + 300), env_kwargs=SHORT_EPISODE_KWARGS)
    assert (result.agent, result.runs_code, result.neural) == ("table", False, False)


def test_an_exported_table_fails_on_an_unknown_observation(table_path):
    with pytest.raises(AgentError, match="no row"):
        evaluate_actions(table_path, EMPTY)


class CountingAgent:
    def reset(self):
        self.steps = 0

    def act(self, observation):
        self.steps += 1
        return self.steps % 3


class RandomAgent:
    def act(self, observation):
        return random.randrange(3)


@pytest.mark.parametrize(
    ("agent", "arguments", "cause"),
    [
        (CountingAgent(), {"env": EMPTY, "seeds": range(4)}, "same observation to the same action"),
        (RandomAgent(), {"env": EMPTY, "seeds": range(4)}, "same observation to the same action"),
        (HashAgent(), {"seeds": range(4)}, "do not show every observation"),
        (HashAgent(), {"env": "MiniGrid-Dynamic-Obstacles-5x5-v0", "seeds": range(4)}, "cannot be listed"),
        ({"state": 1}, {}, "not an agent"),
    ],
)
def test_an_agent_that_cannot_be_tabulated_is_rejected(tmp_path, agent, arguments, cause):
    with pytest.raises(CheckpointError, match=cause):
        gridarena.export(agent, tmp_path / "agent.safetensors", **arguments)
    assert not list(tmp_path.iterdir())


def test_an_observation_with_no_row_turns_left(tmp_path):
    write_table(path := tmp_path / "table", np.zeros((1, 7, 7, 3), np.uint8), np.eye(7)[[2]])
    assert set(b"".join(evaluate_actions(path))) == {0}


@pytest.fixture(params=[PositionBonus, NormalizeReward, lambda env: TransformReward(env, lambda reward: -1)])
def reward_wrapped_env(request):
    env = request.param(gymnasium.make(DOORKEY))
    return TransformObservation(env, lambda observation: observation["image"].T, None)


@pytest.fixture(scope="module")
def course_mlp_lengths():
    return compute_reference_lengths(make_course_mlp(), DOORKEY, range(5))


def test_evaluate_rejects_a_reward_wrapper(reward_wrapped_env):
    with pytest.raises(gridarena.GridArenaError, match="may change rewards"):
        gridarena.evaluate(make_course_mlp(), reward_wrapped_env, range(5))


def test_export_skips_a_reward_wrapper(tmp_path, reward_wrapped_env, course_mlp_lengths):
    path = tmp_path / "agent.onnx"
    gridarena.export(make_course_mlp(), path, env=reward_wrapped_env, env_kwargs=SHORT_EPISODE_KWARGS)
    assert gridarena.evaluate(path, DOORKEY, range(5)).episodes.steps.tolist() == course_mlp_lengths
