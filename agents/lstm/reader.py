"""Loads an `lstm` file."""

from math import prod
from typing import Any

import numpy as np
import safetensors.torch
import torch

from gridarena.agents.lstm.network import (
    CORES,
    GRID_NETWORKS,
    MAX_WIDTH,
    GridInputs,
    RecurrentActorCritic,
    VectorInputs,
    VectorNetwork,
    encode_cells,
)
from gridarena.agents.specs import is_written_by, read_agent_metadata
from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error
from gridarena.plugins.loaders.allow_lists import list_unused_paths
from gridarena.plugins.loaders.network import MissionInput, Signature
from gridarena.plugins.loaders.torch.policy import TorchPolicy
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.arrays import upload
from gridarena.plugins.transforms.encoders import create_transform
from gridarena.plugins.transforms.layouts import (
    AuxiliaryInput,
    check_output_count,
    create_input_mismatch_error,
    get_vector_size,
)
from gridarena.plugins.transforms.pipeline import Transform

DEFAULT_OPTIONS = Options(view="partial", actions="greedy")


class _Actor(torch.nn.Module):
    """One time step of the network, without its value."""

    def __init__(self, network: Any, device: str) -> None:
        super().__init__()
        self.network, self.missions = network.to(device), torch.empty(0, device=device)
        """The embedding of each mission so far."""
        self.active_missions = self.missions
        """The embeddings of the distinct missions in the current batch."""

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        *parts, state = inputs
        # The policy has already reset the state of each new episode.
        first = state.new_zeros(1, len(state), dtype=torch.bool)
        if isinstance(self.network, VectorNetwork):
            outputs, _, state = self.network(VectorInputs(parts[0][None].to(state), first), self.missions, state)
        else:
            grid_inputs = GridInputs._make([*(part[None] for part in parts), first])
            features = self.network.encode_views(grid_inputs, self.active_missions)
            outputs, _, state = self.network.compute_outputs(features, first, state)
        return outputs[0], state

    @torch.inference_mode()
    def register_missions(self, batch: Batch) -> np.ndarray:
        """Embed the missions that are new, and return each row's index in `active_missions`."""
        if new_texts := batch.missions[len(self.missions) :]:
            rows = self.network.extend_missions(self.missions[:0], new_texts)
            self.missions = torch.cat([self.missions, self.network.embed_missions(rows)])
        # On a GPU, finding the distinct missions would synchronise with the host.
        distinct, indices = np.unique(batch.mission_index, return_inverse=True)
        self.active_missions = self.missions[upload(distinct.astype(np.int64), self.missions.device)]
        return indices


def recognise(checkpoint: Checkpoint) -> bool:
    return is_written_by(checkpoint, "lstm")


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    metadata = read_agent_metadata(checkpoint, "lstm")
    try:
        weights = safetensors.torch.load(checkpoint.path.read_bytes())
        (action_count, width), cell_count = weights["actor.weight"].shape, int(metadata["cells"])
        if metadata["core"] not in CORES or not 0 < width <= MAX_WIDTH:
            raise create_damaged_file_error(checkpoint.name, "lstm checkpoint")
        check_output_count(action_count, setup)
        network = _build_network(metadata, width, cell_count, weights, setup)
        missing, unexpected = network.load_state_dict(weights, strict=False)
        if missing:
            raise create_damaged_file_error(checkpoint.name, "lstm checkpoint")
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise create_damaged_file_error(checkpoint.name, "lstm checkpoint") from error
    policy = _create_policy(network, setup)
    policy.unused_entries = list_unused_paths({key: weights[key] for key in unexpected})
    return policy


def _build_network(
    metadata: dict[str, str], width: int, cell_count: int, weights: dict[str, torch.Tensor], setup: Setup
) -> RecurrentActorCritic:
    """A file with no cells is for a task other than Minigrid's."""
    core, action_count = metadata["core"], len(weights["actor.weight"])
    if cell_count:
        if cell_count != prod(setup.view_shape) or setup.options.view == "full":
            raise create_input_mismatch_error(setup, f"the agent's own view, of {cell_count} cells")
        # 0.1.0 had only the bag of words, and no `words` key.
        return GRID_NETWORKS[metadata.get("words", "bag")](core, width, cell_count, action_count)
    input_size = weights["read_values.weight"].shape[1]
    if setup.spaces.has_grid_image or input_size != get_vector_size(setup.spaces):
        raise create_input_mismatch_error(setup, f"{input_size} values")
    # In float32 a row's output would depend on the batch size.
    return VectorNetwork(core, width, input_size, action_count).double()


def _create_policy(network: RecurrentActorCritic, setup: Setup) -> TorchPolicy:
    state = network.actor.weight.new_zeros(network.core.state_size).numpy()
    actor, signature = _Actor(network, setup.device), Signature({}, states=[state], output_size=len(network.actor.bias))
    if setup.spaces.has_grid_image:
        transform = Transform((lambda observations: encode_cells(observations["image"]),))
        signature.extras = [AuxiliaryInput("direction", (), np.dtype(np.int64)), MissionInput(actor.register_missions)]
    else:
        transform = create_transform(Options(encoding="onehot"), setup.spaces, (-1,), np.float32)
    policy = TorchPolicy(actor, signature, setup, transform)
    policy.conventions, policy.scores, policy.output_transform = [DEFAULT_OPTIONS], "logits", "tanh_rescaled"
    return policy
