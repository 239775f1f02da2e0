"""A small file for each neural loader, to run on a device."""

import warnings
from functools import partial

import torch
from checkpoints import DOORKEY, CourseMlp
from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper
from networks import IMAGE, RAW_OPTIONS, ActorCritic, randomize_weights, save_onnx
from sb3_models import train_sb3_model
from stable_baselines3 import A2C
from torch import nn
from torchscript_files import script_module, trace_module

from gridarena.plugins.registry import get_registry

WORDS = "use the key to open door and then get goal"


class CellLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(147, 16), nn.Linear(16, 7)
        self.example = (IMAGE, torch.zeros(1, 16), torch.zeros(1, 16))

    def forward(self, image, hidden, memory):
        hidden, memory = self.cell(image.flatten(1) / 3, (hidden, memory))
        return self.head(hidden), hidden, memory


class ConvolutionalGru(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten())
        self.gru, self.head = nn.GRU(36, 16, 2), nn.Linear(16, 7)
        self.example = (IMAGE, torch.zeros(2, 1, 16))

    def forward(self, image, hidden):
        features, hidden = self.gru(self.body(image)[None], hidden)
        return self.head(features[0]), hidden


class MemoryTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Linear(3, 8), nn.Parameter(torch.zeros(50, 8))
        self.class_token = nn.Parameter(torch.zeros(1, 1, 8))
        self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.Linear(8, 7)
        self.example = (IMAGE, torch.zeros(1, 8))

    def forward(self, image, memory):
        cells = self.embedding(image.flatten(2).transpose(1, 2))
        tokens = torch.cat([self.class_token.expand(image.size(0), -1, -1), cells], 1) + self.positions
        memory = self.layer(torch.cat([memory[:, None], tokens], 1))[:, 0]
        return self.head(memory), memory


def write_mlp(path):
    torch.save(randomize_weights(CourseMlp((147, 32, 7), nn.Tanh)).state_dict(), path)
    return RAW_OPTIONS | {"activation": "tanh"}


def write_pixel_sb3(path):
    wrap = lambda env: ImgObsWrapper(RGBImgPartialObsWrapper(env))  # noqa: E731
    with path.open("wb") as file:
        train_sb3_model(A2C, "CnnPolicy", wrap, features_extractor_kwargs={"features_dim": 16}).save(file)
    return {}


def write_torch_ac(path):
    vocabulary = {word: token for token, word in enumerate(WORDS.split(), 1)}
    torch.save(
        {"model_state": randomize_weights(ActorCritic(True, vocabulary)).state_dict(), "vocab": vocabulary}, path
    )
    return {"actions": "greedy"}


def write_reference_lstm(path):
    path.write_bytes(get_registry().get_agent("lstm").weights[DOORKEY].read_bytes())
    return {}


def write_network(network_class, file_format, path):
    network = randomize_weights(network_class())
    with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
        if file_format == "scripted":
            script_module(network).save(path)
        elif file_format == "traced":
            trace_module(network, network.example, check_trace=False).save(path)
        elif file_format == "exported":
            torch.export.save(torch.export.export(network, network.example), file)
        else:
            save_onnx(network, path, network.example, file_format == "dynamo", external_data=False)
    return RAW_OPTIONS


AGENTS = {
    "mlp": ("mlp", write_mlp),
    "sb3 with pixels": ("sb3", write_pixel_sb3),
    "torch-ac": ("torch-ac", write_torch_ac),
    "lstm": ("lstm", write_reference_lstm),
    **{
        f"{network_class.__name__}, {file_format}": (loader, partial(write_network, network_class, file_format))
        for network_class, file_format, loader in [
            (CellLstm, "scripted", "torchscript"),
            (CellLstm, "exported", "torch-export"),
            (CellLstm, "onnx", "onnx"),
            (ConvolutionalGru, "traced", "torchscript"),
            (ConvolutionalGru, "exported", "torch-export"),
            (ConvolutionalGru, "onnx", "onnx"),
            (MemoryTransformer, "traced", "torchscript"),
            (MemoryTransformer, "exported", "torch-export"),
            (MemoryTransformer, "dynamo", "onnx"),
        ]
    },
}
"""The loader of each agent, and a function that writes its file and returns its options."""
