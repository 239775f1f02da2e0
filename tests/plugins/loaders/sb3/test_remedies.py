"""Each remedy in the rejection of a Stable-Baselines3 model is followed, and the result equals a reference loop."""

import ast
import re

import gymnasium
import numpy as np
import pytest
from advice import expect_advice
from gymnasium import wrappers
from networks import randomize_weights
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from stable_baselines3 import A2C, DQN, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import gridarena
from gridarena.plugins.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS, ENV_KWARGS = range(3), {"max_episode_steps": 25}
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"


class DiscreteTorque(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Discrete(3)

    def action(self, action):
        return np.array([2.0 * (int(action) - 1)], np.float32)


ACTION_WRAPPERS = {
    "DiscreteTorque": DiscreteTorque,
    "DiscretizeAction": lambda env: wrappers.DiscretizeAction(env, 5),
    "RescaleAction": lambda env: wrappers.RescaleAction(env, -1.0, 1.0),
    "TransformAction": lambda env: wrappers.TransformAction(env, np.negative, None),
}


def create_model(env, algorithm=A2C, **settings):
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [16]}, **settings)
    randomize_weights(model.policy)
    return model


def predict_action(model, observation):
    return model.predict(observation, deterministic=True)[0]


def run_reference_loop(make_env, model):
    episodes = run_gymnasium_loop(make_env, lambda observation: predict_action(model, observation), SEEDS)
    return pytest.approx(np.array(episodes), rel=1e-4)


def evaluate_episodes(agent, env, **arguments):
    return np.array(get_steps_and_returns(gridarena.evaluate(agent, env, SEEDS, **arguments)))


@pytest.mark.parametrize("name", ACTION_WRAPPERS)
def test_the_remedies_for_an_action_wrapper_work(name):
    def make_env():
        return ACTION_WRAPPERS[name](gymnasium.make(PENDULUM, **ENV_KWARGS))

    model, wrapper = create_model(make_env()), make_env()
    expected = run_reference_loop(make_env, model)
    if is_followed := name == "RescaleAction":
        with expect_advice("For RescaleAction alone"):
            gridarena.evaluate(model, PENDULUM, SEEDS)
        assert evaluate_episodes(model, wrapper) == expected
    for env in [PENDULUM] if is_followed else [PENDULUM, wrapper]:
        with expect_advice("For an ActionWrapper, give env= without it", name) as advice:
            gridarena.evaluate(model, env, SEEDS)
        message = advice.message
        assert "wrapped_env" not in message
        expression = re.search(r"returns (wrapper\.action\(.*\[0\]\))", message)[1]
        act = eval(f"lambda observation: {expression}", {"model": model, "wrapper": wrapper})
        assert evaluate_episodes(act, PENDULUM, env_kwargs=ENV_KWARGS) == expected
        match = re.search(r"env_kwargs=(\{.*\})", message)
        assert bool(match) == (name in ("DiscretizeAction", "RescaleAction"))
        if match:
            assert evaluate_episodes(model, PENDULUM, env_kwargs=ENV_KWARGS | ast.literal_eval(match[1])) == expected


def test_multi_discrete_actions_are_rejected_with_the_wrappers_name():
    model = create_model(wrappers.DiscretizeAction(gymnasium.make(PENDULUM), 5, multidiscrete=True))
    with pytest.raises(CheckpointError, match="DiscretizeAction changed the actions"):
        gridarena.evaluate(model, PENDULUM, SEEDS)


def test_a_zip_with_other_actions_gets_the_remedy_for_an_action_wrapper(tmp_path):
    create_model(DiscreteTorque(gymnasium.make(PENDULUM))).save(tmp_path / "model.zip")
    with pytest.raises(CheckpointError, match=r"actions are a Discrete.*wrapper\.action\("):
        gridarena.evaluate(tmp_path / "model.zip", PENDULUM, SEEDS)


@pytest.fixture(scope="module", params=[(TD3, PENDULUM), (SAC, PENDULUM), (DQN, CARTPOLE), (A2C, PENDULUM)])
def model_and_env(request):
    algorithm, env = request.param
    return create_model(env, algorithm, **({} if algorithm is A2C else {"buffer_size": 8})), env


def test_a_part_of_a_model_is_rejected(tmp_path, model_and_env):
    model, env = model_and_env
    actor, path = getattr(model, "actor", model.policy), tmp_path / "agent.onnx"
    for part in (model.policy, model.policy.forward, model.policy.predict, actor, actor.forward, model.predict):
        with pytest.raises(CheckpointError, match="Give the model itself"):
            gridarena.export(part, path, env=env)
        with pytest.raises(CheckpointError, match="Give the model itself"):
            gridarena.evaluate(part, env, SEEDS)


def test_the_model_itself_is_exported(tmp_path, model_and_env):
    (model, env), path = model_and_env, tmp_path / "agent.onnx"
    expected = run_reference_loop(lambda: gymnasium.make(env, **ENV_KWARGS), model)
    assert evaluate_episodes(gridarena.export(model, path, env=env), env, env_kwargs=ENV_KWARGS) == expected
    if isinstance(model, DQN):
        assert evaluate_episodes(model.q_net.forward, env, env_kwargs=ENV_KWARGS) == expected


def test_the_remedies_for_a_frame_stack_work(tmp_path):
    def make_env():
        stacked = wrappers.FrameStackObservation(gymnasium.make(CARTPOLE), 3, padding_type="zero")
        return wrappers.FlattenObservation(stacked)

    wrapped_env = VecFrameStack(DummyVecEnv([lambda: gymnasium.make(CARTPOLE)]), 3)
    create_model(wrapped_env).save(path := tmp_path / "model.zip")
    with expect_advice("Score the loaded model with", "[12]"):
        gridarena.evaluate(path, CARTPOLE, SEEDS)
    model = A2C.load(path)
    expected = run_reference_loop(make_env, model)
    assert evaluate_episodes(model, wrapped_env) == expected
    assert evaluate_episodes(gridarena.export(model, tmp_path / "agent.onnx", env=wrapped_env), CARTPOLE) == expected


def test_the_remedy_for_a_stack_from_make_sb3_vec_works():
    wrapped_env = gridarena.make_sb3_vec(CARTPOLE, stack=2, start_pool=20)
    model = create_model(wrapped_env)
    with pytest.raises(CheckpointError, match=r"evaluate\(model, env=wrapped_env\)"):
        gridarena.evaluate(model, CARTPOLE, SEEDS)
    expected = run_reference_loop(lambda: wrappers.FrameStackObservation(gymnasium.make(CARTPOLE), 2), model)
    assert evaluate_episodes(model, wrapped_env) == expected
