"""Loads a `dqn` file: the course's MLP, with known options."""

from gridarena.agents.specs import is_written_by, read_agent_metadata
from gridarena.plugins.api import Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.loaders.torch import mlp
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Spaces


def get_default_options(spaces: Spaces) -> Options:
    return Options(axes="cyx" if spaces.has_grid_image else None, scale=1.0, activation="relu")


def recognise(checkpoint: Checkpoint) -> bool:
    return is_written_by(checkpoint, "dqn")


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    read_agent_metadata(checkpoint, "dqn")
    policy = mlp.load(checkpoint, setup.with_default_options(get_default_options(setup.spaces)))
    policy.layers = ()  # The trainer's code defines the forward pass.
    return policy
