"""The preprocessing of `make_vec`, against Gymnasium's and Minigrid's own wrappers."""

import gymnasium
import numpy as np
import pytest
import torch
from checkpoints import DOORKEY
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, TransformAction, TransformObservation
from minigrid import wrappers
from scored_actions import get_default_actions

import gridarena
from gridarena.plugins.errors import OptionError


def make_transform_wrapper(function):
    def wrap(env):
        example = function(env.reset(seed=0)[0])
        return TransformObservation(env, function, gymnasium.spaces.Box(0, 255, example.shape, example.dtype))

    return wrap


def make_image_wrapper(wrapper):
    return lambda env: wrappers.ImgObsWrapper(wrapper(env))


def append_direction(observation):
    scaled = observation["image"].astype(np.float32) / np.float32([10, 5, 2])
    return np.concatenate([scaled.transpose(2, 1, 0).ravel(), np.eye(4, dtype=np.float32)[observation["direction"]]])


def limit_actions(env):
    return TransformAction(wrappers.ImgObsWrapper(env), [0, 1, 2, 5].__getitem__, gymnasium.spaces.Discrete(4))


FORMS = {
    "image": ({"image_only": True}, wrappers.ImgObsWrapper),
    "full": ({"image_only": True, "view": "full"}, make_image_wrapper(wrappers.FullyObsWrapper)),
    "onehot": ({"encoding": "onehot"}, make_image_wrapper(wrappers.OneHotPartialObsWrapper)),
    "pixels": ({"encoding": "pixels"}, make_image_wrapper(wrappers.RGBImgPartialObsWrapper)),
    "scene": ({"encoding": "pixels", "view": "full"}, make_image_wrapper(wrappers.RGBImgObsWrapper)),
    "options": ({"axes": "cyx", "scale": [10, 5, 2], "direction": "last"}, make_transform_wrapper(append_direction)),
    "preprocess": ({"preprocess": append_direction}, make_transform_wrapper(append_direction)),
    "stack": ({"stack": 3}, lambda env: FrameStackObservation(wrappers.ImgObsWrapper(env), 3)),
    "actions": ({"image_only": True, "action_map": [0, 1, 2, 5]}, limit_actions),
}


@pytest.mark.parametrize(
    ("form", "mode"),
    [*((form, AutoresetMode.SAME_STEP) for form in FORMS), ("stack", "NextStep"), ("stack", "Disabled")],
)
def test_each_form_equals_the_usual_wrappers(form, mode):
    (arguments, wrap), name = FORMS[form], "MiniGrid-GoToDoor-5x5-v0"
    envs = gridarena.make_vec(name, 3, autoreset_mode=mode, start_pool=None, max_steps=6, **arguments)
    reference = SyncVectorEnv([lambda: wrap(gymnasium.make(name, max_steps=6))] * 3, autoreset_mode=mode)
    assert np.array_equal(envs.reset(seed=1)[0], reference.reset(seed=1)[0])
    assert envs.action_space == reference.action_space
    for actions in np.random.default_rng(0).integers(envs.single_action_space.n, size=(20, 3)):
        (observations, *signals, info), (expected, *expected_signals, expected_info) = (
            envs.step(actions),
            reference.step(actions),
        )
        assert np.array_equal(observations, expected)
        assert observations in envs.observation_space
        assert np.array_equal(signals, expected_signals)
        ended = signals[1] | signals[2]
        for slot in np.flatnonzero(ended) if expected_info else ():
            assert np.array_equal(info["final_obs"][slot], expected_info["final_obs"][slot])
        if mode == "Disabled" and ended.any():
            assert np.array_equal(*(env.reset(options={"reset_mask": ended})[0] for env in (envs, reference)))


@pytest.mark.parametrize("form", ["options", "stack", "actions", "full"])
def test_a_network_is_exported_with_its_environments_alone(form, tmp_path):
    torch.manual_seed(0)
    envs = gridarena.make_vec(DOORKEY, 30, start_pool=10, max_steps=12, **FORMS[form][0])
    sizes = np.prod(envs.single_observation_space.shape), envs.single_action_space.n
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(*sizes))
    observations, network_actions = envs.reset(seed=0)[0], []
    for _ in range(12):
        network_actions.append(network(torch.tensor(observations).float()).argmax(1).numpy())
        observations = envs.step(network_actions[-1])[0]

    path = gridarena.export(network, tmp_path / "agent.onnx", env=envs)

    task_actions = np.array(FORMS[form][0].get("action_map", range(7)))[np.transpose(network_actions)]
    assert get_default_actions(path, DOORKEY, range(30), max_steps=12) == task_actions.tolist()


@pytest.mark.parametrize("name", ["BabyAI-KeyInBox-v0", "BabyAI-MiniBossLevel-v0"])
def test_minigrid_introspection_matches_the_reference(name):
    envs = gridarena.make_vec(name, 2, start_pool=None, render_mode="rgb_array", image_only=True)
    reference = SyncVectorEnv([lambda: gymnasium.make(name, render_mode="rgb_array")] * 2)
    with pytest.raises(ResetNeeded):
        envs.get_attr("agent_pos")
    for env in (envs, reference):
        env.reset(seed=3)
        for actions in np.random.default_rng(0).integers(6, size=(40, 2)):
            env.step(actions)
    assert np.array_equal(envs.render(), reference.render())
    assert envs.call("in_view", 2, 2) == reference.call("in_view", 2, 2)
    for attribute in ("agent_pos", "agent_dir", "mission", "step_count", "max_steps", "width", "grid", "render_mode"):
        assert envs.get_attr(attribute) == reference.get_attr(attribute)
    for attribute in ("instrs", "step"):
        with pytest.raises(AttributeError, match=f"do not keep {attribute}"):
            envs.call(attribute)
    with pytest.raises(AttributeError, match="argument of the task"):
        envs.set_attr("max_steps", 5)


@pytest.mark.parametrize(("name", "attribute"), [("CartPole-v1", "state"), ("Taxi-v4", "s")])
def test_gymnasium_introspection_matches_the_reference(name, attribute):
    envs = gridarena.make_vec(name, 2, start_pool=5, render_mode="rgb_array")
    reference = SyncVectorEnv([lambda: gymnasium.make(name, render_mode="rgb_array")] * 2)
    for env in (envs, reference):
        env.reset(seed=3)
    assert np.array_equal(envs.get_attr(attribute), reference.get_attr(attribute))
    assert np.array_equal(envs.render(), reference.render())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        (DOORKEY, {"preprocess": append_direction, "scale": 10}, "Leave out scale: preprocess"),
        ("CartPole-v1", {"axes": "cyx"}, "Leave out axes: CartPole-v1 does not"),
        (DOORKEY, {"action_map": [0, 9]}, "actions are 0 to 6"),
        (DOORKEY, {"stack": 0}, "stack must be"),
        (DOORKEY, {"render_mode": "human"}, "rgb_array"),
        (DOORKEY, {"num_envs": 0}, "num_envs must be a positive integer, got 0"),
    ],
)
def test_the_error_names_the_invalid_argument(name, arguments, message):
    with pytest.raises(OptionError, match=message):
        gridarena.make_vec(name, **{"num_envs": 2, "start_pool": 5} | arguments)
