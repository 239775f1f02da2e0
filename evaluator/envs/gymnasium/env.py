"""The `BatchedEnv` on the classic-control and tabular kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from gridarena.evaluator.envs.base import KernelEnv, Observations, StepResult, Transitions
from gridarena.evaluator.envs.gymnasium import kernels
from gridarena.evaluator.envs.gymnasium.kernels import NEXT_STATE, PROBABILITY, REWARD, TERMINATES, EnvParams
from gridarena.evaluator.envs.initial_states import InitialStates
from gridarena.evaluator.envs.outcomes import FAILURE, FINISHED, RUNNING, SUCCESS, TIMEOUT
from gridarena.evaluator.kernels.rng import get_rng_state
from gridarena.plugins.spaces import Spaces


@dataclass(frozen=True, eq=False)
class GymnasiumStates(InitialStates):
    params: EnvParams
    table: np.ndarray
    """The transition table, laid out as `kernels` describes. It is empty for a classic-control task."""

    @property
    def is_tabular(self) -> bool:
        return self.params.rule == kernels.TABLE

    def repeat(self, indices: np.ndarray, rng: np.random.Generator) -> Self:
        states = self.take(indices)
        if not self.params.is_deterministic:
            states.view(np.uint64)[:, 1:] = np.array(list(map(get_rng_state, rng.spawn(len(states)))), np.uint64)
        return self._replace_states(states)

    def get_header(self) -> bytes:
        return super().get_header() + self.table.tobytes()


class GymnasiumKernelEnv(KernelEnv):
    """Has one slot for each of `state_indices`, which index `source`."""

    def __init__(
        self, source: GymnasiumStates, state_indices: np.ndarray, spaces: Spaces, reward_threshold: float | None
    ) -> None:
        super().__init__(source.take(state_indices))
        self._params, self._table, self._reward_threshold = source.params, source.table, reward_threshold
        self.observations: np.ndarray = self.states.view(np.int64)[:, 0]
        """By slot, a view into `states`."""
        if not source.is_tabular:
            self.observations = self.states.view(np.float32)[:, 2 * kernels.VARIABLE_COUNT :]
            self.observations = self.observations[:, : spaces.parts[0].shape[0]]
        settings = np.array([*source.params[:3], 2.0])
        statistics = (self.lengths, self.returns, self.rewards, self.terminated, self.truncated)
        self._step = partial(kernels.step_slots, settings, source.table, self.states, *statistics)

    def _reset_active(self) -> Observations:
        self.load_states(self.active, self.initial_states[self.active])
        return self.observe()

    def observe(self, slots: np.ndarray | None = None) -> Observations:
        return (self.observations[self.active if slots is None else slots],)

    def step(self, actions: np.ndarray) -> StepResult:
        self.step_count += 1
        if self.step_slots(self.active, actions):
            ended = self.active[(self.terminated | self.truncated)[self.active]]
            self.outcomes[ended] = self._classify(self.terminated[ended], self.returns[ended])
            self._remove_ended()
        return (self.observations[self.active],), self.rewards, self.terminated, self.truncated

    def load_states(self, slots: np.ndarray, states: np.ndarray) -> None:
        """Start new episodes in `slots`, without changing `active`."""
        self.states[slots] = states
        self._clear_statistics(slots)

    def step_slots(self, slots: np.ndarray, actions: np.ndarray) -> bool:
        """Step `slots` without changing `active`, and return whether an episode ended."""
        return self._step(slots, actions.astype(np.float64).ravel())

    @property
    def initial_keys(self) -> np.ndarray:
        return self.initial_states.view(np.uint64)[:, :1].copy()

    @property
    def reward_factors(self) -> np.ndarray:
        return np.ones(self._params.max_steps)

    def observe_states(self, keys: np.ndarray) -> Observations:
        return (keys[:, 0].astype(np.int64),)

    def get_transitions(self, keys: np.ndarray, actions: np.ndarray) -> Transitions:
        candidates = self._table[keys[:, 0], actions]
        sources, columns = np.nonzero(candidates[..., PROBABILITY])
        rows = candidates[sources, columns]
        terminated, rewards = rows[:, TERMINATES] != 0, rows[:, REWARD]
        outcomes = np.where(terminated, self._classify(terminated, rewards), RUNNING)
        return Transitions(sources, rows[:, PROBABILITY], rows[:, [NEXT_STATE]].astype(np.uint64), outcomes, rewards)

    def _classify(self, terminated: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """Return the outcomes of episodes that have ended."""
        if self._params.ends_at_goal:
            return np.where(terminated, SUCCESS, TIMEOUT)
        if self._reward_threshold is None:
            return np.full(len(returns), FINISHED)
        return np.where(returns >= self._reward_threshold, SUCCESS, np.where(terminated, FAILURE, TIMEOUT))
