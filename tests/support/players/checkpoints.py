"""Course checkpoints to test with, and the plain loop that says what they should score."""

import warnings
from itertools import pairwise

import gymnasium
import minigrid  # noqa: F401  Registers the tasks.
import torch
from safetensors.torch import load_file
from torch import nn

from gridarena.plugins.registry import get_registry

DOORKEY = "MiniGrid-DoorKey-6x6-v0"


class CourseMlp(nn.Module):
    def __init__(self, widths=(147, 256, 256, 64, 7), activation=nn.ReLU):
        super().__init__()
        layers = [nn.Flatten()]
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), activation()]
        self.fc = nn.Sequential(*layers[:-1])

    def forward(self, image):
        return self.fc(image.unsqueeze(0) if image.dim() == 3 else image)


def make_course_mlp(trained=True, seed=0):
    """Takes (C,y,x) raw input. A trained one is the shipped DQN, with the same random amount added to every Q-value."""
    torch.manual_seed(seed)
    model = CourseMlp()
    if trained:
        model.load_state_dict(load_file(get_registry().get_agent("dqn").weights[DOORKEY]))
        model.fc[-1].bias.data += torch.rand(1)
    return model.eval()


def export_onnx(model, path, shape=(3, 7, 7), **options):
    """As course notebooks do: one observation with no batch axis."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(shape),), path, dynamo=False, **options)
    return path


@torch.inference_mode()
def compute_reference_lengths(model, env_id, seeds):
    """Episode lengths on stock Minigrid, one episode at a time."""
    env, lengths = gymnasium.make(env_id), []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        ended = False
        while not ended:
            image = torch.from_numpy(observation["image"].T).float().unsqueeze(0)
            observation, _, terminated, truncated, _ = env.step(model(image).argmax().item())
            ended = terminated or truncated
        lengths.append(env.unwrapped.step_count)
    return lengths
