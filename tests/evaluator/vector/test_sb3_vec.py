import warnings

import gymnasium
import numpy as np
import pytest
from minigrid.wrappers import ImgObsWrapper
from scored_actions import get_default_actions
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import gridarena
from gridarena import CheckpointError

TASK, SHORT = "MiniGrid-DoorKey-5x5-v0", {"max_steps": 10}


@pytest.mark.parametrize(
    ("name", "wrapper", "arguments"),
    [("MiniGrid-GoToDoor-5x5-v0", ImgObsWrapper, {"max_steps": 4}), ("CartPole-v1", None, {})],
)
def test_it_matches_make_vec_env(name, wrapper, arguments):
    envs = gridarena.make_sb3_vec(name, 4, seed=5, start_pool=None, **arguments)
    reference = make_vec_env(lambda: gymnasium.make(name, **arguments), 4, seed=5, wrapper_class=wrapper)
    assert (envs.observation_space, envs.action_space) == (reference.observation_space, reference.action_space)
    assert np.array_equal(envs.reset(), reference.reset())
    truncation_flags = set()
    for actions in np.random.default_rng(0).integers(envs.action_space.n, size=(60, 4)):
        (*arrays, infos), (*expected_arrays, expected_infos) = envs.step(actions), reference.step(actions)
        assert all(map(np.array_equal, arrays, expected_arrays))
        for info, expected_info in zip(infos, expected_infos, strict=True):
            assert info.keys() == expected_info.keys()
            assert info["TimeLimit.truncated"] is bool(expected_info["TimeLimit.truncated"])
            if "episode" in info:
                truncation_flags.add(info["TimeLimit.truncated"])
                assert np.array_equal(info["terminal_observation"], expected_info["terminal_observation"])
                assert info["episode"] | {"t": 0} == expected_info["episode"] | {"t": 0}
    assert truncation_flags == ({True, False} if wrapper else {False})
    assert envs.get_attr("spec", 1)[0].id == name


def train_model(wrap=lambda envs: envs, **arguments):
    envs = wrap(gridarena.make_sb3_vec(TASK, 20, start_pool=20, **SHORT, **arguments))
    return PPO("MlpPolicy", envs, n_steps=12, batch_size=120, n_epochs=1, seed=0, device="cpu").learn(240), envs


def predict_actions(model, envs, action_map=range(7)):
    """Return the model's actions in its own environments, for the seeds 0 to 19."""
    envs.training = False
    envs.seed(0)
    observations, actions = envs.reset(), []
    for _ in range(SHORT["max_steps"]):
        actions.append(model.predict(observations, deterministic=True)[0])
        observations = envs.step(actions[-1])[0]
    return np.array(action_map)[np.transpose(actions)].tolist()


def get_scored_actions(path):
    return get_default_actions(path, TASK, range(20), **SHORT)


@pytest.fixture(scope="module")
def ppo():
    with warnings.catch_warnings(action="error", category=UserWarning):
        return train_model(render_mode="rgb_array")


def test_training_logs_episodes(ppo):
    assert [episode["l"] for episode in ppo[0].ep_info_buffer][:3] == [10] * 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_evaluate_policy_reads_the_episode_statistics(ppo):
    assert evaluate_policy(*ppo, 20, return_episode_rewards=True)[1] == [10] * 20


@pytest.mark.filterwarnings("error::UserWarning")
def test_render_returns_one_image(ppo):
    assert ppo[1].render().ndim == 3


def test_env_method_selects_by_index(ppo):
    assert ppo[1].env_method("in_view", 0, 0, indices=[0, 1]) == ppo[1].env_method("in_view", 0, 0)[:2]


@pytest.mark.parametrize(
    ("wrap", "arguments"),
    [
        (lambda envs: envs, {}),
        (lambda envs: envs, {"stack": 2, "scale": 10}),
        (lambda envs: VecFrameStack(VecNormalize(envs), 2), {"scale": 1}),
    ],
    ids=["image", "stack", "the library's wrappers"],
)
def test_a_model_is_exported_with_its_environments_alone(tmp_path, wrap, arguments):
    model, envs = train_model(wrap, **arguments)
    getattr(envs, "venv", envs).training = False
    assert get_scored_actions(gridarena.export(model, tmp_path / "agent.onnx", env=envs)) == predict_actions(
        model, envs
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"view": "full", "action_map": [5, 3, 2, 1, 0]},
        {"encoding": "onehot", "axes": "yxc", "direction": "first"},
        {"axes": "cyx", "scale": [10, 5, 2]},
    ],
    ids=str,
)
def test_a_model_needs_no_options_in_either_format(tmp_path, arguments):
    model, envs = train_model(**arguments)
    model.save(tmp_path / "model.zip")
    expected = predict_actions(model, envs, arguments.get("action_map", range(7)))
    assert get_scored_actions(tmp_path / "model.zip") == expected
    assert get_scored_actions(gridarena.export(model, tmp_path / "agent.onnx", env=TASK)) == expected


def test_a_zip_trained_with_preprocess_is_rejected(tmp_path):
    train_model(preprocess=lambda observation: observation["image"][::-1])[0].save(tmp_path / "model.zip")
    with pytest.raises(CheckpointError, match="make_sb3_vec's preprocess"):
        get_scored_actions(tmp_path / "model.zip")
