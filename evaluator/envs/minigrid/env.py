"""The `BatchedEnv` on Minigrid's kernels."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, cast

import numpy as np

from gridarena.evaluator.envs.base import KernelEnv, Observations, StepResult, Transitions
from gridarena.evaluator.envs.initial_states import InitialStates
from gridarena.evaluator.envs.minigrid import cells, kernels
from gridarena.evaluator.envs.minigrid.layout import GRID, EnvParams, X, Y
from gridarena.evaluator.envs.minigrid.rules import compute_reward
from gridarena.evaluator.envs.outcomes import IGNORE_CYCLES, SUCCESS
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.plugins.transforms.scenes import grid_to_scene

_ENCODINGS = np.array([cell[:3] for cell in cells.CELLS], np.uint8)


@dataclass(frozen=True, eq=False)
class MinigridStates(InitialStates):
    params: EnvParams
    mission_indices: np.ndarray
    """For each state, an index into `missions`."""
    missions: list[str]

    def repeat(self, indices: np.ndarray, rng: np.random.Generator) -> Self:
        return replace(super().repeat(indices, rng), mission_indices=self.mission_indices[indices])

    def iter_keys(self) -> Iterator[bytes]:
        for state, mission_index in zip(self, self.mission_indices.tolist(), strict=True):
            yield state.tobytes() + self.missions[mission_index].encode()

    def get_header(self) -> bytes:
        header = json.dumps([self.params, self.missions]).encode()
        return header + self.state_indices.tobytes() + self.mission_indices.tobytes()

    def encode_missions(self, indices: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
        """Return the code in `vocabulary` of the mission of each state at `indices`."""
        mission_indices = self.mission_indices[indices].tolist()
        codes = {index: vocabulary.encode(self.missions[index]) for index in dict.fromkeys(mission_indices)}
        return np.fromiter(map(codes.__getitem__, mission_indices), np.int32)


def get_initial_states(suite: Suite) -> MinigridStates | None:
    return cast(MinigridStates | None, suite.initial_states)


def get_cell_codes(params: EnvParams, state: np.ndarray) -> np.ndarray:
    """Return the grid without its padding, indexed by x and y."""
    return state[GRID : GRID + (params.width + 2) * (params.height + 2)].reshape(params.width + 2, -1)[1:-1, 1:-1]


def encode_grid(params: EnvParams, state: np.ndarray) -> np.ndarray:
    """Return the whole grid without the agent, in Minigrid's encoding."""
    return _ENCODINGS[get_cell_codes(params, state)]


class MinigridKernelEnv(KernelEnv):
    """A state's key is its row, followed by one word with its mission's code.

    Args:
        params: The task's constants.
        initial_states: One row for each slot.
        missions: The int32 code of each slot's mission. The default is zeros.
        view: "full" for the whole grid, or "scene" for the whole grid with the agent's field of view.
        cycle_mode: What to do when a state recurs.
        highlight: Whether a scene highlights the field of view.
    """

    def __init__(
        self,
        params: EnvParams,
        initial_states: np.ndarray,
        missions: np.ndarray | None = None,
        view: str | None = None,
        cycle_mode: int = IGNORE_CYCLES,
        highlight: bool = True,
    ) -> None:
        super().__init__(initial_states)
        count, self.params, self._view, self._highlight = len(initial_states), params, view, highlight
        sides = (params.width, params.height) if view == "full" else (params.view_size, params.view_size)
        self.images, self.directions = np.empty((count, *sides, 3), np.uint8), np.empty(count, np.uint8)
        self.missions = np.zeros(count, np.int32) if missions is None else missions
        settings = np.array([*params, view == "full", cycle_mode], np.int64)
        self.kernel_arguments = (settings, self.states, self.images.reshape(count, -1), self.directions)
        """The first arguments of every kernel that writes observations."""
        anchors = np.empty_like(self.states).view(np.uint64)
        statistics = (anchors, self.cycles, self.outcomes, self.returns, self.rewards, self.terminated, self.truncated)
        self._reset = partial(kernels.reset_slots, self.states, *statistics, initial_states)
        self._observe = partial(kernels.observe_slots, *self.kernel_arguments)
        self._step = partial(kernels.step_slots, *self.kernel_arguments, *statistics, self.lengths)
        self._observed_slots: np.ndarray | None = None
        """The slots that `_observations` belongs to. A step reuses those views while no episode ends."""

    def _reset_active(self) -> Observations:
        self._reset(self.active)
        return self.observe()

    def observe(self, slots: np.ndarray | None = None) -> Observations:
        slots = self.active if slots is None else slots
        self._observe(slots)
        images, directions = self.images[: len(slots)], self.directions[: len(slots)]
        if self._view == "scene":
            images = self._build_scenes(slots, images)
        else:
            self._observed_slots = slots
        self._observations = (images, directions, self.missions[slots])
        return self._observations

    def step(self, actions: np.ndarray) -> StepResult:
        self.step_count += 1
        if self._step(self.active, actions, self.step_count):
            self._remove_ended()
        observations = self._observations if self.active is self._observed_slots else self.observe()
        return observations, self.rewards, self.terminated, self.truncated

    def _build_scenes(self, slots: np.ndarray, views: np.ndarray) -> np.ndarray:
        rows = zip(self.states[slots], self.directions.tolist(), views, strict=False)
        return np.array(
            [
                grid_to_scene(encode_grid(self.params, state), state[[X, Y]] - 1, direction, view, self._highlight)
                for state, direction, view in rows
            ]
        )

    @property
    def initial_keys(self) -> np.ndarray:
        return np.column_stack([self.initial_states.view(np.uint64), self.missions.astype(np.uint64)])

    @property
    def reward_factors(self) -> np.ndarray:
        steps = np.arange(1, self.params.max_steps + 1)
        return compute_reward.py_func(self.params, SUCCESS, steps)  # type: ignore[attr-defined]

    def observe_states(self, keys: np.ndarray) -> Observations:
        return self._load_keys(keys).observe(np.arange(len(keys)))

    def get_transitions(self, keys: np.ndarray, actions: np.ndarray) -> Transitions:
        env, slots = self._load_keys(keys), np.arange(len(keys))
        env._step(slots, actions, 1)
        next_keys = np.column_stack([env.states.view(np.uint64), keys[:, -1]])
        return Transitions(slots, np.ones(len(keys)), next_keys, env.outcomes, (env.outcomes == SUCCESS).astype(float))

    def _load_keys(self, keys: np.ndarray) -> MinigridKernelEnv:
        """Return an env in these states, whose first step does not reach the time limit."""
        states, missions = keys[:, :-1].copy().view(np.uint8), keys[:, -1].astype(np.int32)
        params = self.params._replace(max_steps=2)
        return MinigridKernelEnv(params, states, missions, self._view, highlight=self._highlight)
