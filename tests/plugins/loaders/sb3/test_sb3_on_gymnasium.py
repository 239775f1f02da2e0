"""Stable-Baselines3 models on tasks other than Minigrid's, against the library's own `predict`."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from networks import randomize_weights
from reference_loop import get_steps_and_returns, run_gymnasium_loop
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import gridarena
from gridarena.plugins.errors import CheckpointError, OptionsNeeded
from gridarena.plugins.loaders.sb3.gymnasium_checks import SavedSpace, is_raw, was_normalised
from gridarena.plugins.loaders.sb3.normalisation import TrainingRecord

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS, ENV_KWARGS = range(4), {"max_episode_steps": 20}
SETTINGS = {PPO: {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, A2C: {}} | {
    algorithm: {"buffer_size": 50} for algorithm in (DQN, SAC, TD3, DDPG)
}


def train_model(algorithm, env, *, normalised=False, wrap=lambda env: env, policy_kwargs=None, **settings):
    envs = DummyVecEnv([lambda: wrap(gymnasium.make(env, **ENV_KWARGS))])
    envs = VecNormalize(envs) if normalised else envs
    policy_kwargs = {"net_arch": [16, 16]} | (policy_kwargs or {})
    model = algorithm("MlpPolicy", envs, seed=0, policy_kwargs=policy_kwargs, **SETTINGS[algorithm] | settings).learn(
        16
    )
    randomize_weights(model.policy)
    return model


def save_model(model, directory):
    model.save(directory / "model.zip")
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().save(directory / "vecnormalize.pkl")
    return directory / "model.zip"


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (PPO, "CartPole-v1", {}),
        (A2C, "Taxi-v4", {}),
        (DQN, "LunarLander-v3", {}),
        (DQN, "Acrobot-v1", {"normalised": True}),
        (PPO, "LunarLanderContinuous-v3", {"normalised": True}),
        (PPO, "Pendulum-v1", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (SAC, "Pendulum-v1", {}),
        (SAC, "Pendulum-v1", {"use_sde": True, "policy_kwargs": {"clip_mean": 0.3}, "normalised": True}),
        (TD3, "LunarLanderContinuous-v3", {}),
        (DDPG, "Pendulum-v1", {}),
    ],
)
def test_model_equals_predict_in_every_form(tmp_path, algorithm, env, settings):
    model = train_model(algorithm, env, **settings)
    normalise = model.get_vec_normalize_env().normalize_obs if settings.get("normalised") else np.asarray

    def act(observation):
        action = model.predict(normalise(observation), deterministic=True)[0]
        return action if action.ndim else int(action)

    expected = np.array(run_gymnasium_loop(lambda: gymnasium.make(env, **ENV_KWARGS), act, SEEDS))
    exported = gridarena.export(model, tmp_path / "agent.onnx", env=env, env_kwargs=ENV_KWARGS)
    for agent in (save_model(model, tmp_path), model, exported):
        result = gridarena.evaluate(agent, env, SEEDS, env_kwargs=ENV_KWARGS)
        assert np.array(get_steps_and_returns(result)) == pytest.approx(expected, rel=1e-4), agent


def test_foreign_statistics_are_rejected(tmp_path):
    save_model(train_model(PPO, "Pendulum-v1", normalised=True), tmp_path)
    for algorithm in (A2C, SAC):
        train_model(algorithm, "Pendulum-v1").save(other := tmp_path / "other.zip")
        with pytest.raises(CheckpointError, match="statistics of another model"):
            gridarena.evaluate(other, "Pendulum-v1", SEEDS)


def test_missing_statistics_are_rejected(tmp_path):
    train_model(PPO, "Pendulum-v1", normalised=True).save(path := tmp_path / "model.zip")
    for agent in (path, PPO.load(path)):
        with pytest.raises(CheckpointError, match="trained with VecNormalize"):
            gridarena.evaluate(agent, "Pendulum-v1", SEEDS)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        (DQN, "Acrobot-v1"),
        (DQN, "CartPole-v1"),
        (DQN, "LunarLander-v3"),
        (DQN, "MountainCar-v0"),
        (SAC, "Pendulum-v1"),
        (TD3, "BipedalWalker-v3"),
    ],
)
def test_an_off_policy_model_shows_at_every_step_whether_it_was_normalised(algorithm, env):
    setup = SimpleNamespace(env=env, env_kwargs={})
    for normalised in (False, True):
        model = train_model(algorithm, env, normalised=normalised, learning_starts=1000, train_freq=1)
        for _ in range(45):  # Past the ends of episodes.
            model.learn(1, reset_num_timesteps=False)
            assert is_raw(model._last_obs[0], model._last_original_obs[0], setup) is not normalised


@pytest.mark.parametrize(("last", "expected"), [(1.5, True), (0.5, None)])
def test_on_an_unknown_task_only_an_observation_beyond_its_bounds_shows_normalising(last, expected):
    space = SavedSpace("Box", (1,), "float32", np.array([[0], [1]]))
    observation, setup = np.array([[last], [0.9]], np.float32), SimpleNamespace(env="Steer-v0", env_kwargs={})
    record = TrainingRecord.from_attributes({}, *observation[:, None], is_off_policy=True)
    assert was_normalised(space, record, setup) is expected


def test_an_off_policy_model_without_its_statistics_is_never_scored_as_raw(tmp_path):
    path = save_model(model := train_model(DQN, "CartPole-v1", normalised=True), tmp_path)
    (tmp_path / "vecnormalize.pkl").unlink()
    for agent in (path, DQN.load(path)):
        with pytest.raises(CheckpointError, match="trained with VecNormalize"):
            gridarena.evaluate(agent, "CartPole-v1", SEEDS)
    model._last_obs = None  # As when it is loaded and saved again for the Hub.
    model.save(path)
    for agent in (path, DQN.load(path)):
        with pytest.raises(OptionsNeeded, match="needs its vecnormalize"):
            gridarena.evaluate(agent, "CartPole-v1", SEEDS)
        assert gridarena.evaluate(agent, "CartPole-v1", SEEDS, options={"scale": 1}).calibrated == []


@pytest.mark.parametrize(
    ("training_env", "wrap", "env", "message"),
    [
        ("CartPole-v1", lambda env: env, "Acrobot-v1", r"takes input \[4\], but Acrobot-v1 gives"),
        ("LunarLander-v3", lambda env: env, "LunarLanderContinuous-v3", r"actions are a Discrete of shape \[4\]"),
        (
            "Pendulum-v1",
            lambda env: gymnasium.wrappers.RescaleAction(env, -1, 1),
            "Pendulum-v1",
            "between other bounds",
        ),
    ],
)
def test_a_model_for_another_task_is_rejected(tmp_path, training_env, wrap, env, message):
    with pytest.raises(CheckpointError, match=message):
        gridarena.evaluate(save_model(train_model(A2C, training_env, wrap=wrap), tmp_path), env, SEEDS)


def test_the_environment_that_a_model_was_trained_on_gives_the_task():
    model = train_model(SAC, "Pendulum-v1", normalised=True)
    by_id = gridarena.evaluate(model, "Pendulum-v1", SEEDS, env_kwargs=ENV_KWARGS)
    by_env = gridarena.evaluate(model, model.get_env(), SEEDS)
    assert by_env.env_kwargs == ENV_KWARGS
    assert by_env.episodes.returns == pytest.approx(by_id.episodes.returns, rel=1e-4)
    with pytest.raises(gridarena.GridArenaError, match="between other bounds"):
        gridarena.evaluate(model, gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1), SEEDS)


@pytest.mark.parametrize("env", ["Pendulum-v1", "FrozenLake-v1"])
def test_a_model_trains_on_the_kernels(env):
    envs = gridarena.make_sb3_vec(env, 4, start_pool=20, **ENV_KWARGS)
    model = A2C("MlpPolicy", envs, seed=0).learn(100)
    assert len(model.ep_info_buffer) >= 4
    assert gridarena.evaluate(model, envs, SEEDS).engine == "kernel"
