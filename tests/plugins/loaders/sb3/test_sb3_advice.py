"""The advice in each rejection of a Stable-Baselines3 model is followed, and the result equals a plain loop."""

import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from advice import CARTPOLE, SEEDS, evaluate_episodes, expect_advice
from checkpoints import DOORKEY
from gymnasium import wrappers
from minigrid.wrappers import ImgObsWrapper
from networks import randomize_weights
from reference_loop import FunctionAgent, run_gymnasium_loop
from sb3_contrib import QRDQN, MaskablePPO
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import gridarena

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_model(env, policy="MlpPolicy", steps=0, **settings):
    model = A2C(policy, env, seed=0, policy_kwargs={"net_arch": [8], **settings})
    randomize_weights((model.learn(steps) if steps else model).policy)
    model.save("model.zip")
    return model


def run_model(model, make_env=CARTPOLE, transform=lambda observation: observation):
    return run_gymnasium_loop(
        make_env, lambda observation: model.predict(transform(observation), deterministic=True)[0], SEEDS
    )


def make_normalized_env():
    return VecNormalize(DummyVecEnv([lambda: gymnasium.make(CARTPOLE)]))


def test_part_of_a_zip():
    model = create_model(CARTPOLE)
    torch.save(model.policy.state_dict() | {"features_extractor.gain": torch.ones(1)}, "policy.pth")
    with expect_advice("Give the whole zip that model.save wrote"):
        evaluate_episodes("policy.pth")
    assert evaluate_episodes("model.zip") == run_model(model)


@pytest.mark.parametrize(
    "create",
    [
        lambda: create_model(CARTPOLE, activation_fn=torch.nn.Softsign),
        lambda: QRDQN("MlpPolicy", CARTPOLE, buffer_size=1),
    ],
    ids=["activation", "QR-DQN"],
)
def test_network_that_a_zip_does_not_describe(create):
    (model := create()).save("model.zip")
    with expect_advice("Load it where its code is") as advice:
        evaluate_episodes("model.zip")
    names = {"gridarena": gridarena, "model": type(model).load("model.zip")}
    assert evaluate_episodes(eval(advice.find(r"(gridarena\.export\(.*?\))"), names)) == run_model(model)


def test_divided_observations():
    def make_env():
        space = (env := gymnasium.make(CARTPOLE)).observation_space
        return wrappers.TransformObservation(env, lambda x: x / 4, gymnasium.spaces.Box(space.low / 4, space.high / 4))

    model = create_model(make_env())
    with expect_advice("Score the loaded model with gridarena.evaluate", "only divided by a number"):
        evaluate_episodes("model.zip")
    expected = run_model(model, make_env)
    assert evaluate_episodes("model.zip", options={"scale": 4}) == evaluate_episodes(model, make_env()) == expected


def test_dict_observations():
    def make_env():
        env = gymnasium.make(CARTPOLE)
        return wrappers.TransformObservation(env, lambda x: {"x": x}, gymnasium.spaces.Dict(x=env.observation_space))

    model = create_model(make_env(), "MultiInputPolicy")
    with expect_advice("observation space, and only"):
        evaluate_episodes("model.zip")
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.write("model.zip")
        archive.writestr(
            "agent.py",
            "from stable_baselines3 import A2C\nmodel = A2C.load('model.zip')\n"
            "def act(observation): return model.predict({'x': observation}, deterministic=True)",
        )
    assert evaluate_episodes("agent.zip") == run_model(model, make_env)


def test_minigrid_wrapper_that_changes_values():
    def make_env():
        env = ImgObsWrapper(gymnasium.make(DOORKEY, max_steps=20))
        return wrappers.TransformObservation(env, lambda x: np.float32(x / 7), gymnasium.spaces.Box(0, 2, (7, 7, 3)))

    model = create_model(make_env(), steps=5)
    with expect_advice("in an unknown way", "save both as one file") as advice:
        evaluate_episodes("model.zip", DOORKEY)
    exec(advice.code, {"model": model, "wrapped_env": make_env()})
    expected, env_kwargs = run_model(model, make_env), {"max_steps": 20}
    assert evaluate_episodes("agent.onnx", DOORKEY, env_kwargs=env_kwargs) == expected
    options = {"axes": "xyc", "scale": 7}
    assert evaluate_episodes("model.zip", DOORKEY, env_kwargs=env_kwargs, options=options) == expected


def test_normalisation_statistics():
    model = create_model(env := make_normalized_env(), steps=20)
    expected = run_model(model, transform=env.normalize_obs)
    make_normalized_env().save("vecnormalize.pkl")
    with expect_advice("Save those of its training with") as advice:
        evaluate_episodes("model.zip")
    with expect_advice("whose statistics it lacks"):
        evaluate_episodes(A2C.load("model.zip"))
    with expect_advice("Load those of its training with"):
        evaluate_episodes(A2C.load("model.zip", make_normalized_env(), force_reset=False))
    exec(advice.find(r"with (model\.\S+)\."), {"model": model, "path": "vecnormalize.pkl"})
    loaded = A2C.load("model.zip", env=VecNormalize.load("vecnormalize.pkl", make_normalized_env().venv))
    assert evaluate_episodes("model.zip") == evaluate_episodes(loaded) == expected


def test_zip_that_may_have_been_normalised():
    model = create_model(CARTPOLE, steps=5)
    model._last_obs, model._last_original_obs = None, model._last_obs
    model.save("model.zip")
    with expect_advice("submit a .py agent that does that wrapper's work") as advice:
        evaluate_episodes("model.zip")
    assert evaluate_episodes("model.zip", options=advice.find_options()) == run_model(model)


def test_wrapped_task():
    def make_env():
        return wrappers.DiscretizeAction(gymnasium.make("Pendulum-v1"), 3)

    model = create_model(make_env())
    with expect_advice("To score the model on the wrapped task") as advice:
        evaluate_episodes(model, "Pendulum-v1")
    episodes = evaluate_episodes(model, "Pendulum-v1", env_kwargs=eval(advice.find(r"env_kwargs=(\{.*\})")))
    assert np.allclose(episodes, run_model(model, make_env))


def test_model_with_its_own_choice_of_actions():
    def make_env():
        return wrappers.FlattenObservation(wrappers.FrameStackObservation(gymnasium.make(CARTPOLE), 2))

    class InvertedPolicy(QRDQN.policy_aliases["MlpPolicy"]):
        def _predict(self, observation, deterministic=True):
            return 1 - super()._predict(observation, deterministic)

    QRDQN(InvertedPolicy, make_env(), buffer_size=1).save("model.zip")
    model = QRDQN.load("model.zip")
    with expect_advice("If wrappers changed it"):
        evaluate_episodes(model)
    agent = FunctionAgent(lambda observation: model.predict(observation, deterministic=True))
    assert evaluate_episodes(model, make_env()) == evaluate_episodes(agent, make_env()) == run_model(model, make_env)


def test_masks_that_the_task_lacks():
    names = {"model": MaskablePPO("MlpPolicy", CARTPOLE), "mask": np.array([False, True])}
    with expect_advice("This model takes action masks") as advice:
        evaluate_episodes(names["model"])
    act = eval("lambda observation: " + advice.find(r"returns (.*)\."), names)
    assert evaluate_episodes(act) == run_gymnasium_loop(CARTPOLE, lambda _: 1, SEEDS)
