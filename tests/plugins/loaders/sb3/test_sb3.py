"""Stable-Baselines3 models on Minigrid, against the library's own `predict`."""

import gymnasium
import numpy as np
import pytest
from checkpoints import DOORKEY
from gymnasium.wrappers import FlattenObservation, TransformObservation
from minigrid.wrappers import (
    FlatObsWrapper,
    FullyObsWrapper,
    ImgObsWrapper,
    OneHotPartialObsWrapper,
    RGBImgPartialObsWrapper,
)
from networks import SEEDS, SHORT_EPISODE_KWARGS, FunctionModule, evaluate_actions, run_reference_episodes, save_onnx
from sb3_contrib import QRDQN, RecurrentPPO
from sb3_models import GUIDE_POLICY_KWARGS, MinigridFeaturesExtractor, train_sb3_model
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

import gridarena
from gridarena import CheckpointError
from gridarena.plugins.errors import OptionsNeeded


def make_image_wrapper(function):
    space = gymnasium.spaces.Box(0, 1, (7, 7, 3), np.float32)
    return lambda env: TransformObservation(ImgObsWrapper(env), lambda image: function(np.float32(image)), space)


def run_predict_episodes(model, wrapper):
    return run_reference_episodes(
        lambda observation, state: model.predict(observation, state, deterministic=True), wrapper
    )


MODELS = {
    "ppo-image": (PPO, "MlpPolicy", ImgObsWrapper, {}),
    "ppo-flat": (PPO, "MlpPolicy", FlatObsWrapper, {"activation_fn": nn.LeakyReLU, "net_arch": [24, 16, 16]}),
    "ppo-cnn": (PPO, "CnnPolicy", ImgObsWrapper, GUIDE_POLICY_KWARGS),
    "ppo-unshared-raw": (
        PPO,
        "CnnPolicy",
        ImgObsWrapper,
        {**GUIDE_POLICY_KWARGS, "share_features_extractor": False, "normalize_images": False},
    ),
    "a2c-flattened": (A2C, "MlpPolicy", lambda env: FlattenObservation(ImgObsWrapper(env)), {"net_arch": []}),
    "a2c-tenths": (
        A2C,
        "MlpPolicy",
        make_image_wrapper(lambda image: image / 10),
        {"net_arch": {"pi": [9], "vf": [5, 5]}},
    ),
    "a2c-one-hot": (A2C, "MlpPolicy", lambda env: ImgObsWrapper(OneHotPartialObsWrapper(env)), {}),
    "a2c-pixels": (A2C, "CnnPolicy", lambda env: ImgObsWrapper(RGBImgPartialObsWrapper(env)), {}),
    "dqn-image": (DQN, "MlpPolicy", ImgObsWrapper, {"activation_fn": nn.Tanh}),
    "dqn-flat": (DQN, "MlpPolicy", FlatObsWrapper, {}),
    "dqn-cnn": (DQN, "CnnPolicy", ImgObsWrapper, GUIDE_POLICY_KWARGS),
    "recurrent-flat": (RecurrentPPO, "MlpLstmPolicy", FlatObsWrapper, {"lstm_hidden_size": 16, "n_lstm_layers": 2}),
    "recurrent-cnn": (
        RecurrentPPO,
        "CnnLstmPolicy",
        ImgObsWrapper,
        {**GUIDE_POLICY_KWARGS, "lstm_hidden_size": 16, "enable_critic_lstm": False},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_equals_predict_in_every_form(tmp_path, name):
    algorithm, policy, wrapper, settings = MODELS[name]
    model = train_sb3_model(algorithm, policy, wrapper, **settings)
    model.save(path := tmp_path / "model.zip")
    expected = run_predict_episodes(model, wrapper)
    assert evaluate_actions(path, extractor="guide" if "Cnn" in policy else None) == expected
    assert evaluate_actions(model) == expected


def test_the_full_view_must_be_declared(tmp_path):
    def wrap_env(env):
        return ImgObsWrapper(FullyObsWrapper(env))

    (model := train_sb3_model(PPO, "MlpPolicy", wrap_env)).save(path := tmp_path / "model.zip")
    with pytest.raises(CheckpointError, match="view=full"):
        evaluate_actions(path)
    assert evaluate_actions(path, view="full") == run_predict_episodes(model, wrap_env)


def test_the_onnx_export_from_the_librarys_guide_equals_predict(tmp_path):
    model = train_sb3_model(PPO, "CnnPolicy", ImgObsWrapper, **GUIDE_POLICY_KWARGS)
    module = FunctionModule(model.policy, lambda policy, image: policy(image, deterministic=True))
    path = save_onnx(module.eval(), tmp_path / "model.onnx", opset_version=17)
    assert evaluate_actions(path, axes="cxy", scale=1) == run_predict_episodes(model, ImgObsWrapper)
    with pytest.raises(CheckpointError, match="Give the model itself"):
        evaluate_actions(model.policy)


def test_a_normalised_reward_is_accepted(tmp_path):
    model = train_sb3_model(PPO, "MlpPolicy", FlatObsWrapper, lambda env: VecNormalize(env, norm_obs=False))
    model.save(path := tmp_path / "model.zip")
    assert evaluate_actions(path) == evaluate_actions(model) == run_predict_episodes(model, FlatObsWrapper)


@pytest.mark.parametrize(
    ("algorithm", "wrapper", "vector_wrapper", "cause"),
    [
        (A2C, ImgObsWrapper, lambda env: VecFrameStack(env, 4), "frame stack of 4"),
        (A2C, FlatObsWrapper, lambda env: VecFrameStack(env, 2), "frame stack of 2"),
        (A2C, make_image_wrapper(lambda image: image / 7 - 0.3), lambda env: env, "changes the image's values"),
    ],
)
def test_the_rejection_of_a_wrapper_has_a_working_remedy(
    tmp_path, monkeypatch, algorithm, wrapper, vector_wrapper, cause
):
    (model := train_sb3_model(algorithm, "MlpPolicy", wrapper, vector_wrapper)).save(path := tmp_path / "model.zip")
    for agent in (path, model):
        with pytest.raises(CheckpointError, match=cause) as rejection:
            evaluate_actions(agent)
    monkeypatch.chdir(tmp_path)
    exec(
        "\n".join(map(str.strip, str(rejection.value).splitlines()[1:])),
        {"model": model, "wrapped_env": model.get_env()},
    )
    assert evaluate_actions("agent.onnx") == run_vector_episodes(model, wrapper, vector_wrapper)


def run_vector_episodes(model, wrapper, vector_wrapper):
    envs, episodes = vector_wrapper(DummyVecEnv([lambda: wrapper(gymnasium.make(DOORKEY, **SHORT_EPISODE_KWARGS))])), []
    for seed in SEEDS:
        envs.seed(seed)
        observations, actions, is_done = envs.reset(), [], False
        while not is_done:
            actions.append(model.predict(observations, deterministic=True)[0].item())
            observations, _, is_done, _ = envs.step(actions[-1:])
        episodes.append(bytes(actions))
    return episodes


@pytest.mark.parametrize(("algorithm", "wrapper"), [(PPO, FlatObsWrapper), (A2C, ImgObsWrapper), (DQN, FlatObsWrapper)])
@pytest.mark.parametrize("excluded", [[], ["_last_obs"]], ids=["as saved", "saved again for a hub"])
def test_a_normalised_model_requires_its_statistics(tmp_path, algorithm, wrapper, excluded):
    model = train_sb3_model(algorithm, "MlpPolicy", wrapper, VecNormalize)
    model.save(path := tmp_path / "model.zip", exclude=excluded)
    for agent in (path, algorithm.load(path)):
        with pytest.raises(CheckpointError, match="VecNormalize"):
            evaluate_actions(agent)
    (statistics := model.get_vec_normalize_env()).save(tmp_path / "vecnormalize.pkl")
    expected = run_reference_episodes(
        lambda observation, _: model.predict(statistics.normalize_obs(observation), deterministic=True), wrapper
    )
    assert evaluate_actions(path) == evaluate_actions(model) == expected


def test_statistics_of_another_model_are_rejected(tmp_path):
    train_sb3_model(A2C, "MlpPolicy", FlatObsWrapper).save(path := tmp_path / "model.zip")
    train_sb3_model(A2C, "MlpPolicy", FlatObsWrapper, VecNormalize).get_env().save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(CheckpointError, match="statistics of another model"):
        evaluate_actions(path)


def test_another_algorithm_is_named(tmp_path):
    model = QRDQN("MlpPolicy", FlatObsWrapper(gymnasium.make("MiniGrid-Empty-5x5-v0")), buffer_size=8)
    model.save(path := tmp_path / "model.zip")
    with pytest.raises(CheckpointError, match=r"(?i)qrdqn"):
        evaluate_actions(path)


@pytest.mark.parametrize(("algorithm", "policy"), [(PPO, "CnnPolicy"), (RecurrentPPO, "CnnLstmPolicy")])
def test_the_rejection_of_a_custom_extractor_has_a_working_remedy(tmp_path, algorithm, policy):
    class Changed(MinigridFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.cnn[1] = nn.ELU()

    model = train_sb3_model(algorithm, policy, ImgObsWrapper, features_extractor_class=Changed)
    model.save(path := tmp_path / "model.zip")
    with pytest.raises(CheckpointError, match=r"which extractor.*gridarena\.export"):
        evaluate_actions(path)
    assert evaluate_actions(gridarena.export(model, tmp_path / "agent.onnx")) == run_predict_episodes(
        model, ImgObsWrapper
    )


def list_custom_extractors():
    class Same(MinigridFeaturesExtractor):
        def forward(self, observations):
            """Written another way."""
            features = self.cnn(observations.float())
            return self.linear(features)

    class Rescaled(MinigridFeaturesExtractor):
        def forward(self, observations):
            return self.linear(self.cnn(observations * 25.5))

    class Squashed(MinigridFeaturesExtractor):
        def forward(self, observations):
            return self.linear(self.cnn(observations)).tanh()

    class LikeThePolicy(MinigridFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.linear[1] = nn.Tanh()

    class Transposed(MinigridFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            self.cnn.register_forward_pre_hook(lambda _, inputs: inputs[0].transpose(2, 3))

    class OtherByDefault(MinigridFeaturesExtractor):
        def __init__(self, observation_space, activation=nn.ELU):
            super().__init__(observation_space)
            self.linear[1] = activation()

    class NoLastRelu(MinigridFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space)
            del self.linear[1]

    return [Same, Rescaled, Squashed, LikeThePolicy, Transposed, OtherByDefault, NoLastRelu, MinigridFeaturesExtractor]


@pytest.mark.parametrize("extractor", list_custom_extractors())
def test_the_guides_layers_do_not_prove_the_guides_forward(tmp_path, extractor):
    model = train_sb3_model(PPO, "CnnPolicy", ImgObsWrapper, features_extractor_class=extractor, activation_fn=nn.Tanh)
    model.save(path := tmp_path / "model.zip")
    with pytest.raises(OptionsNeeded, match=r"(?s)cnn\.0: Conv2d\(3, 16.*action_net: Linear.*--option extractor=guide"):
        evaluate_actions(path)
    assert evaluate_actions(model) == run_predict_episodes(model, ImgObsWrapper)
