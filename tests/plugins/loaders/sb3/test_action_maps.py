"""A model with fewer actions than Minigrid is scored under an `action_map` that is read, declared or proven."""

from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from minigrid.wrappers import ImgObsWrapper
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from stable_baselines3 import A2C

import gridarena
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally
from gridarena.evaluator.evaluation import LOCAL_RULES, Entry
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import OptionsNeeded
from gridarena.plugins.options import Options

pytestmark = pytest.mark.filterwarnings("ignore")

TASK, SEEDS = "MiniGrid-Empty-Random-6x6-v0", range(5)
RIGHT, FORWARD, WALL = 1, 2, 2


def make_env(action_map):
    env = ImgObsWrapper(gymnasium.make(TASK))
    return gymnasium.wrappers.TransformAction(env, action_map.__getitem__, gymnasium.spaces.Discrete(len(action_map)))


def create_wall_follower(action_map, env=None):
    """Turns right if the cell ahead is a wall, and otherwise moves forward. It solves every episode."""
    settings = {"net_arch": [2], "activation_fn": torch.nn.ReLU, "normalize_images": False}
    model = A2C("MlpPolicy", env or make_env(action_map), seed=0, policy_kwargs=settings).learn(5)
    hidden, head = model.policy.mlp_extractor.policy_net[0], model.policy.action_net
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.zero_()
        # The object code is 1 for an empty cell and 8 for the goal.
        hidden.weight[:, np.ravel_multi_index((0, 3, 5), (3, 7, 7))] = 1
        hidden.bias[:] = torch.tensor([1 - WALL, -WALL])
        head.weight[action_map.index(RIGHT)] = torch.tensor([1, -2])
        head.bias[action_map.index(FORWARD)] = 0.5
    return model


def run_reference_loop(model, action_map):
    def act(observation):
        return int(model.predict(observation, deterministic=True)[0])

    episodes = run_gymnasium_loop(partial(make_env, action_map), act, SEEDS)
    assert all(total > 0.8 for _, total in episodes)
    return pytest.approx(np.array(episodes))


def evaluate_episodes(agent, env=TASK, **arguments):
    return np.array(get_steps_and_returns(gridarena.evaluate(agent, env, SEEDS, **arguments)))


def get_image(observation):
    return observation["image"]


@pytest.mark.parametrize("action_map", [[2, 0, 1], [2, 1], [2, 0, 1, 5], [5, 4, 3, 2, 1, 0]], ids=str)
def test_an_unusual_action_map_must_be_declared(tmp_path, action_map):
    model = create_wall_follower(action_map)
    model.save(path := tmp_path / "model.zip")
    expected = run_reference_loop(model, action_map)
    for agent, arguments in ((path, {}), (A2C.load(path), {}), (A2C.load(path), {"preprocess": get_image})):
        with pytest.raises(OptionsNeeded, match="which action_map it was trained with"):
            gridarena.evaluate(agent, TASK, SEEDS, **arguments)
        assert evaluate_episodes(agent, options={"action_map": action_map}, **arguments) == expected


def test_an_action_map_that_trials_prove_is_reported_as_calibrated(tmp_path):
    model = create_wall_follower(action_map := [0, 1, 2])
    model.save(tmp_path / "model.zip")
    result = gridarena.evaluate(tmp_path / "model.zip", TASK, SEEDS)
    assert np.array(get_steps_and_returns(result)) == run_reference_loop(model, action_map)
    assert list(result.calibrated) == ["action_map"]
    assert any("action_map=0,1,2 was guessed" in note for note in result.notes)


@pytest.mark.parametrize("action_map", [[0, 1, 2], [2, 0, 1]], ids=str)
def test_an_action_map_that_an_environment_or_a_label_shows_is_not_guessed(tmp_path, action_map):
    model = create_wall_follower(action_map)
    create_wall_follower(action_map, gridarena.make_sb3_vec(TASK, action_map=action_map, start_pool=20)).save(
        tmp_path / "label.zip"
    )
    model.save(tmp_path / "model.zip")
    for result in (
        gridarena.evaluate(model, TASK, SEEDS),
        gridarena.evaluate(model, TASK, SEEDS, preprocess=get_image),
        gridarena.evaluate(A2C.load(tmp_path / "model.zip"), make_env(action_map), SEEDS),
        gridarena.evaluate(tmp_path / "label.zip", TASK, SEEDS),
        gridarena.evaluate(gridarena.export(model, tmp_path / "agent.onnx", env=TASK), TASK, SEEDS),
    ):
        assert np.array(get_steps_and_returns(result)) == run_reference_loop(model, action_map)
        assert not result.calibrated


def test_a_challenge_may_assume_the_action_map(tmp_path):
    model = create_wall_follower(action_map := [2, 0, 1])
    model.save(path := tmp_path / "model.zip")
    rules = replace(LOCAL_RULES, assume=Options(action_map=tuple(action_map)))
    result = evaluate_locally(Entry({path.name: path}), load_suite(Task(TASK), SEEDS), rules=rules)
    assert np.array(get_steps_and_returns(result)) == run_reference_loop(model, action_map)
    assert list(result.assumed) == ["action_map"]
