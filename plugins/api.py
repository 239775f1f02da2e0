"""The interface that a plugin's agent implements: its setup, its observations and its actions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from gridarena.plugins.errors import AgentError, CheckpointError
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, Discrete, Space, Spaces, describe_space

ACTIVATION = "<activation>"
"""The placeholder in `Policy.layers` for the value of the option `activation`."""
BATCHED = "batched"
"""The `Policy.execution_path` of a policy that computes a whole batch in one call."""


def format_unbatched_path(reason: str) -> str:
    """Return the `Policy.execution_path` of a policy that computes each row separately."""
    return f"one observation at a time: {reason}"


@dataclass(frozen=True)
class Setup:
    """The task, options and device that a policy is loaded for. It contains no seed."""

    env: str
    spaces: Spaces
    options: Options
    device: str
    """The device to compute on, "cpu" or "cuda"."""
    gpu_memory_mb: int | None = None
    """The limit on GPU memory. It is already enforced for torch."""
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def observation_space(self) -> Space:
        return self.spaces.select_view(self.options.view).observation

    @property
    def action_space(self) -> Discrete | Box:
        return self.spaces.action

    @property
    def action_count(self) -> int:
        return self.spaces.action_count

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of Minigrid's image as (x, y, channel). Raises `CheckpointError` on other tasks."""
        return (*(self.grid_shape if self.options.view == "full" else self.view_shape), 3)

    @property
    def view_shape(self) -> tuple[int, int]:
        return self._get_image_size(self.spaces.observation)

    @property
    def grid_shape(self) -> tuple[int, int]:
        return self._get_image_size(self.spaces.full_observation)

    def with_default_options(self, options: Options) -> Setup:
        """Return a copy with the options that the file declares or its format implies. The user's take precedence."""
        return replace(self, options=self.options.with_defaults(options))

    def _get_image_size(self, observation: Any) -> tuple[int, int]:
        if not self.spaces.has_grid_image:
            raise CheckpointError(
                f"This kind of agent is read for Minigrid's images alone, and the observations of {self.env} are "
                f"{describe_space(self.observation_space)}. Give the agent as an ONNX or a .py file."
            )
        return observation["image"].shape[:2]


@dataclass(slots=True)
class Batch:
    """One observation for each active episode. An episode that is missing from a batch has ended.

    The arrays are valid only during the call: copy what you keep.
    """

    spaces: Spaces
    parts: Sequence[np.ndarray]
    """The observations, as one array for each of `spaces.parts`, with a row for each episode."""
    texts: Sequence[str]
    """The strings that a `Text` part indexes. The list is append-only for the lifetime of a policy."""
    episode: np.ndarray
    """An int64 id for each episode. It is the same in every run of that seed, and does not reveal it."""
    first: np.ndarray
    """True on an episode's first step."""
    needs_scores: bool = True
    """False if only the greedy action is used, so that a policy may return it in place of finite scores."""
    reward_rows: np.ndarray | None = None
    """What `reward` returns. None unless the policy declares `reads_reward`."""
    info_rows: Mapping[str, np.ndarray] | None = None
    """What `info` returns. None unless the policy declares `reads_info`."""

    def __len__(self) -> int:
        return len(self.episode)

    @property
    def observation(self) -> Any:
        """The parts, nested as the observation space is: one array, or a tuple or dict of them."""
        return self.spaces.unflatten(self.parts)

    @property
    def reward(self) -> np.ndarray:
        """The float64 reward of each episode's previous step, which is 0 on its first."""
        if self.reward_rows is None:
            raise AgentError("it reads batch.reward, which is passed only to a policy with reads_reward = True.")
        return self.reward_rows

    @property
    def info(self) -> Mapping[str, np.ndarray]:
        """The entries of `info` that the task argument `info_keys` lists, as Gymnasium's vector environments give them.

        `info[key]` has a row for each episode, and the mask `info["_" + key]` is False where an episode lacks the
        entry, whose row is then zeros. An entry that every episode lacks may be missing.
        """
        if self.info_rows is None:
            raise AgentError("it reads batch.info, which is passed only to a policy with reads_info = True.")
        return self.info_rows

    @property
    def image(self) -> np.ndarray:
        """uint8 of shape (n, x, y, 3), in Minigrid's encoding."""
        return self.observation["image"]

    @property
    def direction(self) -> np.ndarray:
        return self.observation["direction"]

    @property
    def mission_index(self) -> np.ndarray:
        return self.observation["mission"]

    @property
    def missions(self) -> Sequence[str]:
        """The strings that `mission_index` indexes."""
        return self.texts

    @property
    def mission(self) -> list[str]:
        return [self.texts[index] for index in self.mission_index.tolist()]

    def get_first_observation(self) -> Any:
        """Return a copy of the first row's observation, in the environment's own types."""
        return self.spaces.get_first_observation(self.parts, self.texts)

    def get_first_info(self) -> dict[str, Any]:
        """Return a copy of the first row's `info`. A scalar is a Python value, and a sequence is an array."""
        info = self.info
        return {
            key: rows.item(0) if rows.ndim == 1 else rows[0].copy()
            for key, rows in info.items()
            if not key.startswith("_") and info[f"_{key}"].item(0)
        }

    def take(self, rows: np.ndarray | slice) -> Batch:
        batch = Batch(
            self.spaces, [part[rows] for part in self.parts], self.texts, self.episode[rows], self.first[rows]
        )
        if self.reward_rows is not None:
            batch.reward_rows = self.reward_rows[rows]
        if self.info_rows is not None:
            batch.info_rows = {key: values[rows] for key, values in self.info_rows.items()}
        return batch


class Policy(ABC):
    """Acts in many episodes at once. The attributes' defaults enable no optimization, so they are always safe."""

    deterministic: bool = False
    """The same history of observations always gives the same output, whatever else is in the batch."""
    memoryless: bool = False
    """The output depends only on the current observation, and on the reward and info if it reads those."""
    reads_direction: bool = True
    reads_mission: bool = True
    reads_reward: bool = False
    """Whether it is passed `batch.reward`."""
    reads_info: bool = False
    """Whether it is passed `batch.info`."""
    max_episodes: int | None = None
    """The maximum number of episodes that may be active at once."""
    carries_state: bool = False
    """Earlier episodes may change its actions, so all seeds run in order in one process, and are never sharded."""
    scores: str = "values"
    """The kind of scores: "values" (Q-values, or unknown), "logits" or "probabilities"."""
    device: str = "cpu"
    """The device that it actually computes on."""
    cpu_fallback_reason: str = ""
    """Why it computes on the CPU although it was loaded for a GPU, as a sentence. The result has it as a note."""
    conventions: Sequence[Options] = (Options(),)
    """The candidate options that it might be meant to run under, likeliest first. Calibration chooses among them.

    A file that requires the full view or sampling declares that here.
    """
    guesses: Sequence[str] = ()
    """The names of options that all its conventions share, but that the file does not prove."""
    ignores: Sequence[str] = ()
    """The names of options that have no effect on it. The result has a note if one is given."""
    layers: Sequence[str] = ()
    """For weights without code: each step of the forward pass. Results and `OptionsNeeded` show them."""
    unused_entries: Sequence[str] = ()
    """The names of the file's entries that it does not use, and that could change an action. Any one rejects it."""
    action_method: str = ""
    """For a module: the method that computes its actions, if that is not `forward`. Results name it."""
    execution_path: str = BATCHED
    """`BATCHED`, or the result of `format_unbatched_path`. Set it by the end of loading. Results record it."""

    convention: Options
    """The options in use."""
    call_context: AbstractContextManager[Any] | None = None
    """A reusable context manager that is entered around each call of `use` and `act`."""
    rng_roots: Sequence[Any] | None = None
    """Set by a loader on a policy that an upload defines: what else may hold its random number generators.

    They and the policy's own are then seeded for each group of episodes. Of the attributes above, only `max_episodes`,
    `scores`, `reads_reward`, `reads_info` and the first of `conventions` count.
    """

    @abstractmethod
    def act(self, batch: Batch) -> np.ndarray:
        """Choose the actions of one step.

        Args:
            batch: The observations of the n active episodes.

        Returns:
            n integer actions, or scores of shape (n, actions), where a shorter row scores the first actions. For
            Box, MultiDiscrete and MultiBinary actions, a flat row of values for each episode. For MultiDiscrete ones,
            the row may instead hold the scores of each component in turn.
        """

    def use(self, convention: Options) -> None:
        """Switch to other options. It is called before an episode's first `act`.

        Args:
            convention: One of `conventions`, combined with the user's options.
        """
        self.convention = convention

    def has_drawn_random_numbers(self) -> bool:
        """Return whether the agent's own code has drawn any since the last `use`. A greedy result then has a note."""
        return False

    def has_carried_state(self) -> bool:
        """Return whether the episodes since the last `use` may change later actions. It is called after a shard.

        If so, the shards are discarded and the run is repeated as with `carries_state`.
        """
        return False

    def count_flops(self) -> int | None:
        """Return the floating-point operations for one observation, or None to have them estimated from the file size.

        The device "auto" is chosen by this count. It is requested only on a machine with a GPU.
        """
        return None


@dataclass(frozen=True)
class PolicyInfo:
    """A snapshot of the attributes that a loaded `Policy` declares, which documents them. It crosses the sandbox."""

    deterministic: bool
    memoryless: bool
    reads_direction: bool
    reads_mission: bool
    reads_reward: bool
    reads_info: bool
    max_episodes: int | None
    carries_state: bool
    scores: str
    device: str
    cpu_fallback_reason: str
    conventions: Sequence[Options]
    guesses: Sequence[str]
    ignores: Sequence[str]
    layers: Sequence[str]
    unused_entries: Sequence[str]
    action_method: str
    execution_path: str

    @classmethod
    def from_policy(cls, policy: Policy, names: Collection[str] | None = None) -> PolicyInfo:
        """Read the attributes in `names`, or all of them. The others get their defaults."""
        all_names = [entry.name for entry in fields(cls)]
        info = cls(**{name: getattr(policy if name in (names or all_names) else Policy, name) for name in all_names})
        if info.max_episodes == 1 and info.execution_path == BATCHED:
            return replace(info, execution_path=format_unbatched_path("the agent runs one episode at a time"))
        return info


class EpisodeMemory:
    """Maps rows from one batch to the next, so that a recurrent policy can keep its state by episode."""

    def __init__(self) -> None:
        self._episodes = self._order = np.empty(0, np.int64)

    def previous_rows(self, batch: Batch) -> np.ndarray:
        """Return each episode's row in the previous batch, or -1 on its first step. Call it once for each batch."""
        if np.array_equal(batch.episode, self._episodes):
            rows = np.arange(len(batch))
        else:
            # A binary search for sorted keys is several times faster than one for keys in any order.
            order, rows = np.argsort(batch.episode), np.empty(len(batch), np.int64)
            positions = np.searchsorted(self._episodes[self._order], batch.episode[order])
            rows[order] = np.append(self._order, -1)[positions]
            self._episodes, self._order = batch.episode.copy(), order
        rows[batch.first] = -1
        return rows
