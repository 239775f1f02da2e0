"""The `lstm` agent's actor-critic: an observation encoder, a recurrent core, and two heads.

A core maps (input, state) to (output, next state), and its initial state is zeros. The layers' attribute names are the
keys of saved weights.
"""

import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_WIDTH = 1024
_OBJECT_COUNT, _COLOUR_COUNT, _STATE_COUNT, _DIRECTION_COUNT = 11, 6, 3, 4
_CELL_TOKEN_COUNT = _OBJECT_COUNT * _COLOUR_COUNT * _STATE_COUNT
CELL_FEATURE_COUNT, WORD_BUCKET_COUNT = 8, 512
_MAX_WORDS, _WORD_WIDTH = 64, 32
"""BabyAI's longest missions have fewer words."""
_PADDING_TOKEN = WORD_BUCKET_COUNT


class LstmCore(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.state_size = 2 * width
        self.cell = nn.LSTMCell(width, width)
        # A positive forget-gate bias lets gradients flow through time from the start.
        nn.init.constant_(self.cell.bias_hh[width : 2 * width], 2)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = self.cell(features, state.chunk(2, dim=1))
        return hidden, torch.cat([hidden, cell], dim=1)


class GruCore(nn.Module):
    cell_class: type[nn.GRUCell | nn.RNNCell] = nn.GRUCell

    def __init__(self, width: int) -> None:
        super().__init__()
        self.state_size = width
        self.cell = self.cell_class(width, width)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = self.cell(features, state)
        return state, state


class RnnCore(GruCore):
    cell_class = nn.RNNCell


class AttentionCore(nn.Module):
    """Attends over the inputs of the last `SPAN` steps, which are its state. The newest input is the query."""

    SPAN = 12

    def __init__(self, width: int) -> None:
        super().__init__()
        self.state_size = self.SPAN * width
        self.query = nn.Linear(width, width + self.SPAN)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        count, width = features.shape
        state = torch.cat([features, state[:, :-width]], dim=1)
        recent = state.view(count, self.SPAN, width)
        by_content, by_age = self.query(features).split([width, self.SPAN], dim=1)
        scores = (recent * by_content[:, None]).sum(2) / width**0.5 + by_age
        return (scores.softmax(1)[:, :, None] * recent).sum(1), state


CORES: dict[str, type[LstmCore | GruCore | AttentionCore]] = {
    "lstm": LstmCore,
    "gru": GruCore,
    "rnn": RnnCore,
    "attention": AttentionCore,
}


class GridInputs(NamedTuple):
    """Each has the leading axes (time, episode)."""

    cells: Tensor
    direction: Tensor
    mission: Tensor
    first: Tensor


class VectorInputs(NamedTuple):
    values: Tensor
    first: Tensor

    @classmethod
    def from_arrays(cls, values: np.ndarray, first: np.ndarray, like: Tensor) -> VectorInputs:
        """Return one time step of a batch of episodes, with the device and the dtype of `like`."""
        return cls(torch.from_numpy(values[None]).to(like), torch.tensor(first[None], device=like.device))


def encode_cells(images: Any) -> Any:
    """Return one token for each cell of a batch of images, which is a NumPy array or a tensor."""
    cells = images.reshape(len(images), -1, 3)
    # A task's own objects share tokens with Minigrid's.
    return ((cells[..., 0] * _COLOUR_COUNT + cells[..., 1]) * _STATE_COUNT + cells[..., 2]) % _CELL_TOKEN_COUNT


def make_grid_inputs(
    image: np.ndarray, direction: np.ndarray, mission: np.ndarray, first: np.ndarray, device: torch.device
) -> GridInputs:
    """Return one time step of a batch of episodes."""
    arrays = (encode_cells(image), direction.astype(np.int64), mission.astype(np.int64), first.astype(bool))
    return GridInputs(*(torch.from_numpy(array[None]).to(device) for array in arrays))


def tokenize_mission(text: str) -> list[int]:
    """Hash each word to a token, so that no vocabulary is stored."""
    return [zlib.crc32(word.encode()) % WORD_BUCKET_COUNT for word in re.findall(r"\w+", text.lower())]


class RecurrentActorCritic(nn.Module):
    """The core and the heads. A subclass encodes the observations."""

    def _add_core_and_heads(self, core: str, width: int, action_count: int) -> None:
        self.core = CORES[core](width)
        self.hidden = nn.Linear(2 * width, width)
        self.actor, self.critic = nn.Linear(width, action_count), nn.Linear(width, 1)

    def _initialise(self, *encoders: nn.Linear) -> None:
        for layer, gain in (
            *((encoder, 1.4) for encoder in (*encoders, self.hidden)),
            (self.actor, 0.01),
            (self.critic, 0.1),
        ):
            nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)
            nn.init.zeros_(layer.bias)

    def _encode_observations(self, inputs: Any, missions: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, inputs: GridInputs | VectorInputs, missions: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actor's outputs and the values at every time step, and the final state."""
        return self.compute_outputs(self._encode_observations(inputs, missions), inputs.first, state)

    def compute_outputs(self, features: Tensor, first: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The part of `forward` that follows the encoding of the observations."""
        outputs = []
        for step_features, mask in zip(features, (~first[..., None]).to(features.dtype), strict=True):
            output, state = self.core(step_features, state * mask)
            outputs.append(output)
        hidden = torch.relu(self.hidden(torch.cat([features, torch.stack(outputs)], dim=2)))
        return self.actor(hidden), self.critic(hidden)[..., 0], state


class VectorNetwork(RecurrentActorCritic):
    """For a task other than Minigrid's."""

    def __init__(self, core: str, width: int, input_size: int, action_count: int) -> None:
        super().__init__()
        self.read_values, self.read_again = nn.Linear(input_size, width), nn.Linear(width, width)
        self._add_core_and_heads(core, width, action_count)
        self._initialise(self.read_values, self.read_again)
        self.log_deviation = nn.Parameter(torch.zeros(action_count))
        """The log standard deviation of the exploration noise for continuous actions."""

    def _encode_observations(self, inputs: VectorInputs, missions: Tensor) -> Tensor:
        return torch.tanh(self.read_again(torch.tanh(self.read_values(inputs.values))))


class GridNetwork(RecurrentActorCritic):
    """For Minigrid. It encodes a mission as a bag of words, which trains faster if word order is irrelevant."""

    one_hot_cells: Tensor

    def __init__(self, core: str, width: int, cell_count: int, action_count: int) -> None:
        super().__init__()
        parts = torch.cartesian_prod(
            torch.arange(_OBJECT_COUNT), torch.arange(_COLOUR_COUNT), torch.arange(_STATE_COUNT)
        )
        self.register_buffer(
            "one_hot_cells", torch.cat([*map(functional.one_hot, parts.T)], 1).float(), persistent=False
        )
        self.read_cell = nn.Linear(_OBJECT_COUNT + _COLOUR_COUNT + _STATE_COUNT, CELL_FEATURE_COUNT, bias=False)
        self._add_mission_encoder()
        self.read_view = nn.Linear(cell_count * CELL_FEATURE_COUNT, width)
        self.read_direction = nn.Parameter(torch.zeros(_DIRECTION_COUNT, width))
        self._add_core_and_heads(core, width, action_count)
        nn.init.normal_(self.read_cell.weight, std=0.6)
        self._initialise_mission_encoder()
        self._initialise(self.read_view)

    def _add_mission_encoder(self) -> None:
        self.read_words = nn.Linear(WORD_BUCKET_COUNT, 2 * CELL_FEATURE_COUNT, bias=False)

    def _initialise_mission_encoder(self) -> None:
        nn.init.normal_(self.read_words.weight, std=0.2)

    def extend_missions(self, known: Tensor, texts: Sequence[str]) -> Tensor:
        """Return the `missions` argument of `forward`: `known`, extended by a row for each new text."""
        if not (new := texts[len(known) :]):
            return known
        rows = torch.stack([self._encode_tokens(tokenize_mission(text)) for text in new]).to(known.device)
        return torch.cat([known, rows]) if len(known) else rows

    def _encode_tokens(self, words: list[int]) -> Tensor:
        bag = torch.zeros(WORD_BUCKET_COUNT)
        bag[words] = 1
        return bag

    def embed_missions(self, missions: Tensor) -> Tensor:
        """Map rows of `extend_missions` to the `mission_embeddings` of `encode_views`."""
        return self.read_words(missions)

    def _compute_cell_features(self, mission_embeddings: Tensor) -> Tensor:
        scale, shift = mission_embeddings[:, None].chunk(2, dim=2)
        return torch.tanh(self.read_cell(self.one_hot_cells) * (1 + scale) + shift)

    def _compute_cell_embeddings(self, mission_embeddings: Tensor) -> Tensor:
        """Return an embedding for each pair of mission and cell token, so that "the red door" can select its cell."""
        features = self._compute_cell_features(mission_embeddings)
        # Most cells of a view are not visible. Their embedding is zero, so they do not dominate the input.
        return (features - features[:, :1]).flatten(0, 1)

    def _encode_observations(self, inputs: GridInputs, missions: Tensor) -> Tensor:
        unique_missions, mission = inputs.mission.unique(return_inverse=True)
        return self.encode_views(inputs._replace(mission=mission), self.embed_missions(missions[unique_missions]))

    def encode_views(self, inputs: GridInputs, mission_embeddings: Tensor) -> Tensor:
        """`inputs.mission` indexes `mission_embeddings`. Each of those costs an embedding of every cell token."""
        cells = inputs.cells + _CELL_TOKEN_COUNT * inputs.mission[..., None]
        embeddings = self._compute_cell_embeddings(mission_embeddings)
        view = embeddings.index_select(0, cells.flatten()).view(*cells.shape[:2], -1)
        direction = functional.one_hot(inputs.direction, _DIRECTION_COUNT).float() @ self.read_direction
        return torch.relu(self.read_view(view) + direction)


class GruMissionNetwork(GridNetwork):
    """Encodes a mission with a GRU, so that word order counts."""

    def _add_mission_encoder(self) -> None:
        self.embed_words = nn.Embedding(WORD_BUCKET_COUNT + 1, _WORD_WIDTH)
        self.read_sentence = nn.GRU(_WORD_WIDTH, _WORD_WIDTH, batch_first=True)
        self.look_for = nn.Linear(_WORD_WIDTH, self.read_cell.weight.numel(), bias=False)

    def _initialise_mission_encoder(self) -> None:
        nn.init.normal_(self.look_for.weight, std=0.2)

    def _encode_tokens(self, words: list[int]) -> Tensor:
        return torch.tensor((words + [_PADDING_TOKEN] * _MAX_WORDS)[:_MAX_WORDS])

    def embed_missions(self, missions: Tensor) -> Tensor:
        lengths = (missions != _PADDING_TOKEN).sum(1).clamp(min=1)
        read, _ = self.read_sentence(self.embed_words(missions[:, : int(lengths.max())]))
        return read[torch.arange(len(missions), device=missions.device), lengths - 1]

    def _compute_cell_features(self, mission_embeddings: Tensor) -> Tensor:
        """The mission's embedding generates the weights that embed a cell's object, colour and state."""
        weights = self.read_cell.weight.T + self.look_for(mission_embeddings).unflatten(1, (-1, CELL_FEATURE_COUNT))
        return torch.tanh(self.one_hot_cells @ weights)


GRID_NETWORKS: dict[str, type[GridNetwork]] = {"bag": GridNetwork, "ordered": GruMissionNetwork}
"""Keyed by the setting `words`."""
