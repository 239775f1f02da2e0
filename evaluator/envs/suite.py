"""`Suite`, a task with fixed seeds, and `TaskFamily`, which implements everything that depends on the kind of task."""

import hashlib
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from gridarena.evaluator.envs.base import BatchedEnv, FailureAnalysis, RecordedEpisode, Solution, VectorBackend
from gridarena.evaluator.envs.initial_states import InitialStates, hash_state
from gridarena.evaluator.envs.outcomes import IGNORE_CYCLES
from gridarena.evaluator.envs.task import Task, Vocabulary
from gridarena.evaluator.envs.tracing import EpisodeTrace, trace_reference_episode
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.hooks import TaskDescription
from gridarena.plugins.spaces import Box, Discrete, Spaces

if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode

FORMAT = 2
"""Part of the cache key. Format 1 assumed the registered threshold and Minigrid's bounds for a changed task too."""
ALL = "all"
"""The value of `seeds` that selects every initial state of the task, weighted by its probability."""
MAX_SOLVER_STATES = 50_000_000

_STRATIFIED_EPISODES = 2000
"""Allocated to the initial states in proportion to their probabilities."""
_MIN_REPEATS = 2
"""The variance of an initial state's return needs two samples."""


class EnumerationError(Exception):
    """A task's observations or initial states cannot be enumerated. The message is a sentence with the reason."""


class StoredSuite(NamedTuple):
    metadata: dict[str, Any]
    arrays: Mapping[str, np.ndarray]


class Animation(NamedTuple):
    frames: Iterable[np.ndarray]
    """RGB, each of shape (height, width, 3)."""
    milliseconds: int
    """The duration of one frame."""
    stride: int = 1
    """The number of steps between two frames. The last interval may be shorter."""


@dataclass(frozen=True)
class VectorSettings:
    """The arguments of `make_vec`."""

    num_envs: int
    view: str | None
    autoreset_mode: AutoresetMode
    uses_pool: bool
    threads: int
    copy: bool
    renders: bool


@dataclass(frozen=True, eq=False)
class Suite:
    family: TaskFamily
    task: Task
    seeds: np.ndarray
    episode_ids: np.ndarray
    """A one-way hash of each seed. A policy receives these, and never the seeds."""
    spaces: Spaces
    return_bounds: tuple[float | None, float | None]
    """The lowest and the highest return. None where the return is unbounded or the bound is unknown."""
    versions: dict[str, str]
    """The versions of the packages that determine a seed's episode."""
    initial_states: InitialStates | None
    """None if the task has no kernel, and runs on its reference environment."""
    reward_threshold: float | None = None
    """The lowest return of a successful episode, unless the task's state or `info` defines success."""
    probabilities: np.ndarray | None = None
    """Each episode's weight in a suite of all initial states, whose `seeds` are state indices. An exact score is
    defined by such a suite so that the collector, the solver and the cache need no separate path for it."""

    @property
    def has_kernel(self) -> bool:
        return self.initial_states is not None

    @property
    def size_label(self) -> str:
        """Such as "200 seeds" or "all 816 starts"."""
        if self.probabilities is None:
            return f"{len(self.seeds):,} seed{'s' * (len(self.seeds) > 1)}"
        return f"all {self.seeds.max() + 1:,} starts" if self.seeds.any() else "its only start"

    @cached_property
    def state_indices(self) -> np.ndarray:
        """For each seed, the index of its initial state. Without a kernel, this resets an environment for each seed."""
        if self.initial_states is not None:
            return self.initial_states.state_indices
        indices: dict[bytes, int] = {}
        return np.fromiter((indices.setdefault(key, len(indices)) for key in self._iter_state_hashes()), np.int32)

    @property
    def initial_state_count(self) -> int:
        return int(self.state_indices.max()) + 1

    @cached_property
    def digest(self) -> str:
        """Equal for two suites with the same episodes, whichever package versions generated them."""
        digest = hashlib.sha256(json.dumps([self.task.env, self.task.kwargs]).encode() + self.seeds.tobytes())
        if self.initial_states is not None:
            digest.update(self.initial_states.get_header())
            for chunk in self.initial_states.chunks:
                digest.update(zlib.decompress(chunk))
        return digest.hexdigest()

    def make_env(
        self,
        seed_indices: np.ndarray,
        vocabulary: Vocabulary | None = None,
        view: str | None = None,
        cycle_mode: int = IGNORE_CYCLES,
    ) -> BatchedEnv:
        """Make a `BatchedEnv` with one slot for each of `seed_indices`.

        Args:
            seed_indices: Indices into `seeds`.
            vocabulary: Encodes the texts in observations. The default is a new one.
            view: "full" or "scene" for Minigrid's whole grid. The default is the task's own observation.
            cycle_mode: What a Minigrid kernel does when a state recurs. Only a deterministic, memoryless policy is
                then certain to be in a cycle.

        Raises:
            OptionError: The task does not have `view`.
        """
        return self.family.make_env(self, seed_indices, vocabulary or Vocabulary(), view, cycle_mode)

    def count_shared_states(self, other: Suite) -> int | None:
        """Count the episodes whose initial state also occurs in `other`. None unless both suites have a kernel."""
        return int(self.find_shared_states(other).sum()) if self.has_kernel and other.has_kernel else None

    def find_shared_states(self, other: Suite) -> np.ndarray:
        """For each episode, whether its initial state occurs in `other`. Without a kernel, this resets every seed."""
        other_hashes = set(other._iter_state_hashes())
        is_shared = np.array([key in other_hashes for key in self._iter_state_hashes()])
        return is_shared[self.state_indices] if self.has_kernel else is_shared

    def _iter_state_hashes(self) -> Iterator[bytes]:
        states = self.initial_states
        return map(hash_state, self.family.iter_reference_states(self) if states is None else states.iter_keys())

    def to_bytes(self) -> bytes:
        """Serialise the suite as a NumPy archive, which `unpack_suite` reads."""
        metadata, arrays = self.family.pack(self)
        task = [self.task.env, self.task.kwargs]
        metadata |= {"format": FORMAT, "family": self.family.name, "task": task, "versions": self.versions}
        common = {"facts": np.bytes_(json.dumps(metadata)), "seeds": self.seeds, "episode_ids": self.episode_ids}
        if self.probabilities is not None:
            common["probabilities"] = self.probabilities
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **common, **arrays)  # type: ignore[arg-type]
        return buffer.getvalue()


class TaskFamily(Protocol):
    """A family is stateless. Importing it imports neither Gymnasium nor the package of its tasks, which is slow."""

    name: str
    """The package of its reference environments. Stored suites contain this name."""
    optional_parts: Mapping[str, int]
    """The index of each observation part that a policy may declare unused, with `reads_NAME = False`."""

    def accepts(self, env: Any) -> bool:
        """Whether the reference environment belongs to this family."""

    def is_builtin(self, env_id: str) -> bool:
        """Whether the id still has the spec that the family's package registered. Only then is a suite cached."""

    def generate(self, task: Task, env: Any, seeds: np.ndarray) -> Suite:
        """`env` is the task's reference environment. Raises `TaskError` for a task that cannot be scored."""

    def has_success_state(self, task: Task, env: Any) -> bool:
        """Whether an episode's final state determines success. `env` is the reference environment after a reset."""

    def pack(self, suite: Suite) -> StoredSuite:
        """Return the family's own fields of a stored suite."""

    def unpack(self, task: Task, stored: StoredSuite) -> Suite:
        """The inverse of `pack`. `stored` also has the fields that `Suite.to_bytes` adds."""

    def iter_reference_states(self, suite: Suite) -> Iterator[bytes]:
        """For each seed of a suite without a kernel, yield a key that is equal for equal initial states."""

    def get_max_batch_size(self, suite: Suite) -> int:
        """Return the number of slots that one `BatchedEnv` can have within the memory bound."""

    def make_env(
        self, suite: Suite, seed_indices: np.ndarray, vocabulary: Vocabulary, view: str | None, cycle_mode: int
    ) -> BatchedEnv:
        """Implements `Suite.make_env`."""

    def make_reference_env(self, task: Task, view: str | None, *, render: bool) -> Any:
        """Make one reference environment whose observation is `view`."""

    def make_vector_backend(self, pool: Suite, settings: VectorSettings) -> VectorBackend | None:
        """New episodes may sample the initial states of `pool`. None if the kernels do not support the settings."""

    def has_repeated_observations(self, suite: Suite) -> bool:
        """Whether equal observations are common enough for memoization of a policy's outputs to save time."""

    def get_exploration_space(self, suite: Suite) -> Discrete | Box:
        """Return the actions from which a random policy should sample to visit many states."""

    def enumerate_observations(self, suite: Suite, view: str | None) -> Batch:
        """Return every distinct observation of the task. Raises `EnumerationError`."""

    def enumerate_initial_states(self, sample: Suite) -> tuple[InitialStates, np.ndarray]:
        """Return every initial state with its probability, verified against `sample`. Raises `EnumerationError`."""

    def compute_optimal_returns(self, suite: Suite, max_states: int = MAX_SOLVER_STATES) -> np.ndarray | None:
        """Return the optimal policy's return for each seed, or None if it is unknown."""

    def get_unsolved_reason(self, suite: Suite) -> str:
        """Return a clause that says why `compute_optimal_returns` returned None."""

    def describe_task(self, suite: Suite) -> TaskDescription:
        """Return the built-in description of the task, which may be empty. See `descriptions.get_description`."""

    def get_success_threshold(self, suite: Suite) -> float | None:
        """Return `reward_threshold`, unless the task's final state determines success."""
        return suite.reward_threshold

    def traces_on_kernel(self, suite: Suite) -> bool:
        """Whether `trace_episodes` steps a kernel, and so can afford more steps."""
        return False

    def trace_episodes(self, suite: Suite, traces: Sequence[EpisodeTrace]) -> None:
        """Replay each trace's episode, and pass it the steps."""
        for trace in traces:
            actions = map(suite.spaces.to_env_action, trace.episode.actions)
            trace_reference_episode(suite.task, int(suite.seeds[trace.episode.seed_index]), trace, actions)

    def analyze_failures(
        self, suite: Suite, failures: Iterable[RecordedEpisode], successes: Iterable[RecordedEpisode]
    ) -> FailureAnalysis | None:
        """Summarise failed episodes by their events. With None, they are grouped by outcome alone."""
        return None

    def solve_episode(self, suite: Suite, episode: RecordedEpisode) -> Solution | None:
        """Return an optimal solution of the episode. None if there is none, or the search exceeds its limit."""
        return None

    def build_replay(self, suite: Suite, index: int, actions: bytes) -> dict[str, Any] | None:
        """Return the states of an episode as JSON that the replay page draws. None if it needs `render_replay`."""
        return None

    def render_replay(
        self, suite: Suite, index: int, actions: bytes, progress: Callable[[float], None]
    ) -> dict[str, Any]:
        """Return the environment's own pictures of an episode as JSON. It is slow, and `progress` may pause it.

        Raises:
            TaskError, WorkerExitError: The episode cannot be replayed, even without pictures.
            TimeoutError: A frame took too long.
        """
        raise TypeError(f"The {self.name} family has no pictures to render. Call build_replay.")

    def render_episode(self, suite: Suite, index: int, actions: bytes) -> Animation:
        """Render the recorded actions of the seed at `index`. A long episode may be truncated or subsampled."""


def get_ignored_parts(family: TaskFamily, policy: Policy) -> dict[str, int]:
    """Return those of the family's optional parts that the policy declares unused."""
    return {name: index for name, index in family.optional_parts.items() if not getattr(policy, f"reads_{name}")}


def compute_episode_ids(seeds: np.ndarray) -> np.ndarray:
    hashes = (hashlib.blake2b(b"%d" % seed, digest_size=8).digest() for seed in seeds.tolist())
    return (np.frombuffer(b"".join(hashes), "<u8") >> 1).astype(np.int64)


@cache
def get_versions(*packages: str) -> dict[str, str]:
    """Return the installed versions of `packages`, GridArena and NumPy."""
    return {package: version(package) for package in ("gridarena", *packages)} | {"numpy": np.__version__}


def make_stratified_suite(suite: Suite) -> Suite:
    """Repeat each state of a suite of all initial states, for a policy whose score cannot be computed exactly.

    In the result, a seed is a state index and a probability is one episode's weight. The order and the ids of the
    episodes are derived from the suite's ids, which a server keeps secret, so neither reveals the state to an agent.
    """
    assert suite.initial_states is not None and suite.probabilities is not None
    rng = np.random.default_rng(suite.episode_ids[:4])
    repeats = np.maximum(_MIN_REPEATS, np.ceil((suite.probabilities * _STRATIFIED_EPISODES).round(9))).astype(int)
    indices = rng.permutation(np.repeat(suite.seeds, repeats))
    return replace(
        suite,
        seeds=indices,
        episode_ids=rng.integers(2**63, size=len(indices)),
        initial_states=suite.initial_states.repeat(indices, rng),
        probabilities=(suite.probabilities / repeats)[indices],
    )
