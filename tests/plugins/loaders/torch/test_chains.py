"""State dicts of sequential layers under any names, with each built-in encoding."""

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import DOORKEY
from minigrid import wrappers
from networks import RAW_OPTIONS, FunctionModule, evaluate_actions, randomize_weights, run_reference_episodes, save_onnx
from student_networks import encode_one_hot
from torch import nn

from gridarena import CheckpointError, Options
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_named
from gridarena.evaluator.evaluation import Rules
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.errors import OptionsNeeded


def run_layers(layers, preprocess, wrapper=lambda env: env, actions=range(7)):
    @torch.no_grad()
    def select_action(observation, _):
        values = torch.tensor(np.array(preprocess(observation)), dtype=torch.float32)[None]
        for layer in layers:
            values = layer(values if isinstance(layer, nn.Conv2d) else values.flatten(1))
            values = values if layer is layers[-1] else values.tanh()
        return actions[values.argmax()], None

    return run_reference_episodes(select_action, wrapper)


def encode_direction(observation):
    return np.eye(4)[observation["direction"]]


ENCODINGS = {
    "objects": (49, "encoding=objects axes=cyx scale=10", lambda observation: observation["image"][..., 0].T / 10),
    "one-hot": (980, "encoding=onehot axes=xyc", encode_one_hot),
    "per channel": (
        147,
        "axes=cxy scale=10,5,2",
        lambda observation: (observation["image"] / [10, 5, 2]).transpose(2, 0, 1),
    ),
    "direction last": (
        151,
        "axes=xyc scale=10 direction=last",
        lambda observation: [*observation["image"].ravel() / 10, *encode_direction(observation)],
    ),
    "direction first": (
        984,
        "axes=xyc direction=first",
        lambda observation: [*encode_direction(observation), *encode_one_hot(observation).ravel()],
    ),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_options_select_the_encoding(tmp_path, name):
    size, options, preprocess = ENCODINGS[name]
    model = randomize_weights(nn.ModuleDict({"hidden": nn.Linear(size, 24), "out": nn.Linear(24, 4)}), gain=4)
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    options = dict(pair.split("=") for pair in options.split()) | {"activation": "tanh", "action_map": "0,1,2,5"}
    assert evaluate_actions(path, **options) == run_layers(list(model.values()), preprocess, actions=[0, 1, 2, 5])


@pytest.mark.parametrize(
    ("wrapper", "view", "cells"),
    [(wrappers.RGBImgPartialObsWrapper, "partial", 49), (wrappers.RGBImgObsWrapper, "full", 36)],
)
def test_pixels_equal_minigrids_rendering(tmp_path, wrapper, view, cells):
    model = randomize_weights(nn.ModuleDict({"a": nn.Linear(cells * 3 * 16, 24), "b": nn.Linear(24, 7)}), gain=9)
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    expected = run_layers(
        list(model.values()), lambda observation: observation["image"] / 255, lambda env: wrapper(env, tile_size=4)
    )
    assert evaluate_actions(path, view=view, axes="yxc", scale=255, activation="tanh") == expected


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_deep_actor_is_found_beside_a_critic(tmp_path, save):
    actor = [nn.Linear(147, 16), *(nn.Linear(16, 16) for _ in range(10)), nn.Linear(16, 7)]
    model = randomize_weights(nn.ModuleDict({"critic": nn.Linear(147, 1), "actor": nn.Sequential(*actor)}))
    save(model.state_dict(), path := tmp_path / "model")
    assert evaluate_actions(path, activation="tanh", **RAW_OPTIONS) == run_layers(
        actor, lambda observation: observation["image"].T
    )


@pytest.mark.parametrize(("padding", "side"), [(0, 3), (1, 7)])
def test_convolutions_are_never_scored_on_an_assumption(tmp_path, padding, side):
    layers = [nn.Conv2d(3, 4, 3, padding=padding), nn.Conv2d(4, 4, 3, padding=padding), nn.Linear(4 * side**2, 7)]
    model = randomize_weights(
        nn.ModuleDict(zip(("conv1", "conv2", "policy", "value"), [*layers, nn.Linear(4 * side**2, 1)], strict=True))
    )
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    assert evaluate_actions(path, activation="tanh", **RAW_OPTIONS) == run_layers(
        layers, lambda observation: observation["image"].T
    )
    rules = Rules(assume=Options(axes="cyx", scale=1, activation="relu"))
    with pytest.raises(OptionsNeeded, match="extractor"):
        evaluate_named(path, None, Options(), load_suite(Task(DOORKEY), [0]), rules)


def test_pooling_that_the_weights_do_not_show_is_rejected(tmp_path):
    torch.save(nn.Sequential(nn.Conv2d(3, 4, 2), nn.MaxPool2d(2), nn.Linear(36, 7)).state_dict(), tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"strides or pooling.*gridarena\.export"):
        evaluate_actions(tmp_path / "model.pt", activation="relu", **RAW_OPTIONS)


@pytest.mark.parametrize(
    ("name", "example"), [("direction", torch.zeros(1, dtype=torch.int64)), ("x", torch.zeros(1, 4))]
)
def test_onnx_receives_its_direction_input(tmp_path, name, example):
    class Network(FunctionModule):
        def forward(self, image, direction):
            return self.network(torch.cat([image.flatten(1) / 9, 3 * direction.reshape(1, -1).float()], 1))

    layer = randomize_weights(nn.Linear(147 + example.numel(), 7), gain=5)
    path = save_onnx(
        Network(layer, None), tmp_path / "m.onnx", (torch.ones(1, 3, 7, 7), example), input_names=["a", name]
    )

    def preprocess(observation):
        return [
            *observation["image"].T.ravel() / 9,
            *3 * (encode_direction(observation) if name == "x" else np.array([observation["direction"]])),
        ]

    assert evaluate_actions(path, **RAW_OPTIONS) == run_layers([layer], preprocess)
