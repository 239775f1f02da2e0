"""`BatchedEnv`, the interface through which every episode is stepped, and the algorithms that need only it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gridarena.evaluator.envs.outcomes import RUNNING

MAX_STEPS = 2_000_000_000
"""The highest time limit of a task, since episode lengths are int32."""

Observations = Sequence[np.ndarray]
"""One array for each part of the observation space, with one row for each episode."""
type StepResult = tuple[Observations, np.ndarray, np.ndarray, np.ndarray]


class BatchedEnv(ABC):
    """Episodes of one task, stepped in lockstep. Slot `i` holds the episode that starts in initial state `i`.

    Attributes:
        active: The slots of the running episodes, in the row order of observations and actions. The array is replaced
            when an episode ends, and never modified.
        step_count: The number of steps since the last reset.
        rewards, terminated, truncated: By slot, the result of the episode's latest step.
        lengths, returns, outcomes: By slot, the statistics of an episode that has ended.
        cycles: By slot, two step numbers after which the episode was in the same state, or zeros.
    """

    def __init__(self, slot_count: int) -> None:
        self.active = np.arange(0)
        self.step_count = 0
        self.rewards, self.returns = np.zeros(slot_count), np.zeros(slot_count)
        self.terminated, self.truncated = np.zeros(slot_count, bool), np.zeros(slot_count, bool)
        self.lengths = np.zeros(slot_count, np.int32)
        self.outcomes = np.zeros(slot_count, np.uint8)
        self.cycles = np.zeros((slot_count, 2), np.int32)

    def reset(self, initial_states: np.ndarray | None = None) -> Observations:
        """Start episodes, which replace the active ones. The other slots keep their statistics.

        Args:
            initial_states: The int64 indices of the initial states, and therefore of the slots. The default is all.

        Returns:
            The first observation of each episode.
        """
        self.active = np.arange(len(self.outcomes)) if initial_states is None else initial_states
        self.step_count = 0
        return self._reset_active()

    @abstractmethod
    def step(self, actions: np.ndarray) -> StepResult:
        """Step the active episodes, and remove those that end from `active`.

        Args:
            actions: One row for each active slot, with the dtype of the action space.

        Returns:
            The observations of the episodes that are still active, then `rewards`, `terminated` and `truncated`, which
            are indexed by slot. The next call may overwrite all four.

        Raises:
            TaskError: A reference environment failed, or returned an invalid observation or reward.
            AgentError: A reference environment rejected an action outside its action space.
        """

    @abstractmethod
    def observe(self, slots: np.ndarray | None = None) -> Observations:
        """Return the observations of `slots`, by default the active ones. An ended episode gives its final one."""

    @abstractmethod
    def _reset_active(self) -> Observations: ...

    def _clear_statistics(self, slots: np.ndarray) -> None:
        for column in (self.rewards, self.returns, self.terminated, self.truncated, self.lengths, self.outcomes):
            column[slots] = 0

    def _remove_ended(self) -> None:
        """Requires that at least one active episode has ended."""
        active = self.active
        self.active = active[self.outcomes[active] == RUNNING] if len(active) > 1 else active[:0]


class Transitions(NamedTuple):
    """One row for each possible result of a batch of state-action pairs."""

    sources: np.ndarray
    """The index of the state-action pair."""
    probabilities: np.ndarray
    """Conditional on that pair."""
    states: np.ndarray
    """The key of the next state."""
    outcomes: np.ndarray
    """Ignoring the time limit."""
    rewards: np.ndarray


class KernelEnv(BatchedEnv):
    """A `BatchedEnv` on Numba kernels. Its states are rows of bytes, so it also exposes the task's Markov model.

    A state's key is a row of uint64 words without the step count and the RNG state. The model is available for the
    tasks whose initial states can be enumerated.
    """

    def __init__(self, initial_states: np.ndarray) -> None:
        super().__init__(len(initial_states))
        self.initial_states, self.states = initial_states, initial_states.copy()

    @property
    @abstractmethod
    def initial_keys(self) -> np.ndarray:
        """The key of each initial state."""

    @property
    @abstractmethod
    def reward_factors(self) -> np.ndarray:
        """For each step up to the time limit, the factor that multiplies a transition's reward at that step."""

    @abstractmethod
    def observe_states(self, keys: np.ndarray) -> Observations:
        """Return the observation of each state."""

    @abstractmethod
    def get_transitions(self, keys: np.ndarray, actions: np.ndarray) -> Transitions:
        """Return the possible results of taking one int64 action in each state."""


class VectorBackend(ABC):
    """What `KernelVectorEnv` needs from a family: new initial states, and conversion to Gymnasium's formats."""

    env: KernelEnv
    """One slot for each sub-environment."""
    reference: Any
    """A reference environment, which supplies the spaces and generates the initial state of a seed."""
    ignores_reset_options = False
    """Whether the reference environment's `reset` ignores `options`, so that the kernels may ignore them too."""
    constant_names: tuple[str, ...] = ()
    """The attributes of `reference` that are equal in every episode."""
    restored_names: tuple[str, ...] = ()
    """The attributes and side-effect-free methods that are valid in the result of `restore_reference`."""

    @abstractmethod
    def reset(self, mask: np.ndarray, seeds: dict[int, int], rng: np.random.Generator) -> None:
        """Start new episodes in the masked slots. A slot in `seeds` gets the initial state of its seed."""

    @abstractmethod
    def step(self, actions: np.ndarray, reset_mask: np.ndarray, rng: np.random.Generator) -> None:
        """Start new episodes in the masked slots, and step all the others."""

    @abstractmethod
    def get_observations(self) -> Any:
        """Return the batched observation of all slots."""

    @abstractmethod
    def get_observation(self, slot: int) -> Any:
        """Return a copy of one slot's observation."""

    @abstractmethod
    def restore_reference(self, slot: int) -> Any:
        """Return an unwrapped reference environment in the slot's state, for inspection only."""

    def close(self) -> None:  # noqa: B027
        """Release the backend's threads, if it has any."""


class RecordedEpisode(NamedTuple):
    seed_index: int
    outcome: int
    steps: int
    actions: np.ndarray
    """Truncated for a very long episode."""


class FailureSummary(NamedTuple):
    """Describes a failed episode. Both fields are phrases in the past tense, without a subject."""

    stage: str
    """Its progress through the task's milestones."""
    ending: str | None


class FailureAnalysis(NamedTuple):
    summaries: list[FailureSummary]
    """One for each of the first failures, up to a fixed step budget."""
    required_actions: frozenset[int] = frozenset()
    """The actions that occur in every optimal solution that was computed."""


class Solution(NamedTuple):
    actions: bytes
    """The optimal solution that shares the longest prefix with the agent's episode."""
    first_wrong_step: int | None
    """The agent's first step, counted from 1, that is on no optimal solution. None if its episode is optimal."""


def replay_actions(
    env: BatchedEnv, actions: Sequence[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray, Observations]]:
    """Step an env that was just reset with each slot's actions, until they are exhausted or the episode ends.

    Yields:
        For each step: the actions, the slots that took them, and those slots' observations, final ones included.
    """
    lengths = np.array([len(sequence) for sequence in actions])
    flat_actions, offsets = np.concatenate(actions), lengths.cumsum() - lengths
    if flat_actions.dtype.kind != "f":
        flat_actions = flat_actions.astype(np.int64)
    while True:
        if (is_exhausted := lengths[env.active] <= env.step_count).any():
            env.active = env.active[~is_exhausted]
        if not len(slots := env.active):
            return
        step_actions = flat_actions[offsets[slots] + env.step_count]
        observations = env.step(step_actions)[0]
        yield step_actions, slots, observations if env.active is slots else env.observe(slots)


def find_first_difference(
    first: BatchedEnv, second: BatchedEnv, get_actions: Callable[[BatchedEnv], np.ndarray], max_steps: int
) -> int | None:
    """Reset both envs and step them with the same actions. Return the step count at which they first differ."""

    def serialize(env: BatchedEnv, observations: Observations) -> list[bytes]:
        arrays: list[np.ndarray] = [env.active, env.outcomes, env.returns, *observations]
        return [array.tobytes() for array in arrays]

    expected = serialize(first, first.reset())
    actual = serialize(second, second.reset())
    while actual == expected:
        if not len(first.active) or first.step_count == max_steps:
            return None
        actions = get_actions(first)
        expected, actual = (serialize(env, env.step(actions)[0]) for env in (first, second))
    return first.step_count
