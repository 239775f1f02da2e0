"""The `TaskFamily` of Gymnasium's tasks. Gymnasium and the kernels are imported on first use, to save start-up time."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gridarena.evaluator.envs.base import BatchedEnv, VectorBackend
from gridarena.evaluator.envs.initial_states import InitialStates, split_chunks
from gridarena.evaluator.envs.suite import (
    MAX_SOLVER_STATES,
    Animation,
    EnumerationError,
    StoredSuite,
    Suite,
    TaskFamily,
    VectorSettings,
)
from gridarena.evaluator.envs.task import Task, Vocabulary
from gridarena.evaluator.envs.tracing import EpisodeTrace
from gridarena.plugins.api import Batch
from gridarena.plugins.errors import OptionError
from gridarena.plugins.hooks import TaskDescription
from gridarena.plugins.spaces import Box, Discrete, Spaces, count_row_bytes

if TYPE_CHECKING:
    from gridarena.evaluator.envs.gymnasium.env import GymnasiumStates

_KERNEL_BATCH, _REFERENCE_BATCH, _MIN_BATCH = 4096, 256, 16
_BATCH_BYTES = 1 << 20
_MAX_OBSERVATIONS = 200_000


class GymnasiumFamily(TaskFamily):
    name = "Gymnasium"
    optional_parts = {}  # noqa: RUF012

    def accepts(self, env: Any) -> bool:
        return True

    def is_builtin(self, env_id: str) -> bool:
        from gridarena.evaluator.envs.gymnasium.generation import is_builtin_id

        return is_builtin_id(env_id)

    def generate(self, task: Task, env: Any, seeds: np.ndarray) -> Suite:
        from gridarena.evaluator.envs.gymnasium.generation import generate_suite

        return generate_suite(self, task, env, seeds)

    def has_success_state(self, task: Task, env: Any) -> bool:
        from gridarena.evaluator.envs.gymnasium.reference import is_goal_terminated

        return is_goal_terminated(task, env)

    def pack(self, suite: Suite) -> StoredSuite:
        spaces, bounds = suite.spaces.to_json(), suite.return_bounds
        metadata: dict[str, Any] = {"spaces": spaces, "bounds": bounds, "threshold": suite.reward_threshold}
        if (states := _get_states(suite)) is None:
            return StoredSuite(metadata, {})
        metadata["starts"] = [states.params, states.state_bytes, list(map(len, states.chunks))]
        arrays = {"chunks": states.join_chunks(), "indices": states.state_indices, "table": states.table}
        return StoredSuite(metadata, arrays)

    def unpack(self, task: Task, stored: StoredSuite) -> Suite:
        from gridarena.evaluator.envs.gymnasium.env import EnvParams, GymnasiumStates

        (metadata, arrays), states = stored, None
        if "starts" in metadata:
            params, state_bytes, sizes = metadata["starts"]
            chunks = split_chunks(arrays["chunks"], sizes)
            states = GymnasiumStates(EnvParams(*params), state_bytes, chunks, arrays["indices"], arrays["table"])
        seeds, ids, spaces = arrays["seeds"], arrays["episode_ids"], Spaces.from_json(metadata["spaces"])
        low, high = metadata["bounds"]
        return Suite(self, task, seeds, ids, spaces, (low, high), metadata["versions"], states, metadata["threshold"])

    def iter_reference_states(self, suite: Suite) -> Iterator[bytes]:
        from gridarena.evaluator.envs.gymnasium.reference import iter_reference_states

        return iter_reference_states(suite)

    def get_max_batch_size(self, suite: Suite) -> int:
        if suite.has_kernel:
            return _KERNEL_BATCH
        # A task with large observations has a large simulator too.
        observation_bytes = sum(map(count_row_bytes, suite.spaces.parts))
        return min(_REFERENCE_BATCH, max(_MIN_BATCH, _BATCH_BYTES // observation_bytes))

    def make_env(
        self, suite: Suite, seed_indices: np.ndarray, vocabulary: Vocabulary, view: str | None, cycle_mode: int
    ) -> BatchedEnv:
        _check_view(suite.task, view)
        spaces, threshold = suite.spaces, suite.reward_threshold
        if (states := _get_states(suite)) is None:
            from gridarena.evaluator.envs.gymnasium.reference import make_batched_reference

            return make_batched_reference(suite.task, spaces, suite.seeds[seed_indices].tolist(), threshold)
        from gridarena.evaluator.envs.gymnasium.env import GymnasiumKernelEnv

        return GymnasiumKernelEnv(states, states.state_indices[seed_indices], spaces, threshold)

    def make_reference_env(self, task: Task, view: str | None, *, render: bool) -> Any:
        from gridarena.evaluator.envs.factory import make_env

        _check_view(task, view)
        return make_env(task, render=render)

    def make_vector_backend(self, pool: Suite, settings: VectorSettings) -> VectorBackend | None:
        from gridarena.evaluator.envs.gymnasium.reference import GymnasiumVectorBackend

        _check_view(pool.task, settings.view)
        states = _get_states(pool)
        return GymnasiumVectorBackend(pool, states, settings) if states is not None and settings.uses_pool else None

    def has_repeated_observations(self, suite: Suite) -> bool:
        return all(isinstance(part, Discrete) for part in suite.spaces.parts)

    def get_exploration_space(self, suite: Suite) -> Discrete | Box:
        return suite.spaces.action

    def enumerate_observations(self, suite: Suite, view: str | None) -> Batch:
        _check_view(suite.task, view)
        parts = [part for part in suite.spaces.parts if isinstance(part, Discrete)]
        count = prod(part.n for part in parts)
        if len(parts) < len(suite.spaces.parts) or count > _MAX_OBSERVATIONS or suite.spaces.has_array_actions:
            raise EnumerationError(f"The observations and actions of {suite.task.env} cannot be listed for a table.")
        indices = np.unravel_index(np.arange(count), [part.n for part in parts])
        columns = [part.start + column for part, column in zip(parts, indices, strict=True)]
        return Batch(suite.spaces, columns, [], np.arange(count), np.ones(count, bool))

    def enumerate_initial_states(self, sample: Suite) -> tuple[InitialStates, np.ndarray]:
        from gridarena.evaluator.envs.gymnasium.tabular import enumerate_initial_states

        return enumerate_initial_states(sample.task, _get_states(sample), sample.reward_threshold)

    def compute_optimal_returns(self, suite: Suite, max_states: int = MAX_SOLVER_STATES) -> np.ndarray | None:
        if (states := _get_states(suite)) is None or not states.is_tabular:
            return None
        from gridarena.evaluator.envs.gymnasium.tabular import compute_optimal_returns

        return compute_optimal_returns(states, max_states)

    def get_unsolved_reason(self, suite: Suite) -> str:
        is_tabular = (states := _get_states(suite)) is not None and states.is_tabular
        return "the task is too large to solve" if is_tabular else "the task has no table of transitions to solve"

    def describe_task(self, suite: Suite) -> TaskDescription:
        from gridarena.evaluator.envs.gymnasium.descriptions import describe_task

        return describe_task(suite.task)

    def get_success_threshold(self, suite: Suite) -> float | None:
        if (states := _get_states(suite)) is not None:
            return None if states.params.ends_at_goal else suite.reward_threshold
        from gridarena.evaluator.envs.gymnasium.descriptions import ends_at_goal

        return None if suite.reward_threshold is None or ends_at_goal(suite.task) else suite.reward_threshold

    def traces_on_kernel(self, suite: Suite) -> bool:
        return suite.has_kernel

    def trace_episodes(self, suite: Suite, traces: Sequence[EpisodeTrace]) -> None:
        from gridarena.evaluator.envs.gymnasium.descriptions import trace_kernel_episodes

        (trace_kernel_episodes if suite.has_kernel else super().trace_episodes)(suite, traces)

    def render_replay(
        self, suite: Suite, index: int, actions: bytes, progress: Callable[[float], None]
    ) -> dict[str, Any]:
        from gridarena.evaluator.envs.gymnasium.replay import render_replay

        return render_replay(suite, index, actions, progress)

    def render_episode(self, suite: Suite, index: int, actions: bytes) -> Animation:
        from gridarena.evaluator.envs.gymnasium.replay import render_episode

        return render_episode(suite, index, actions)


def _get_states(suite: Suite) -> GymnasiumStates | None:
    return cast("GymnasiumStates | None", suite.initial_states)


def _check_view(task: Task, view: str | None) -> None:
    if view not in (None, "partial"):
        raise OptionError(f"{task.env} has only one view, got view={view!r}. That option is for Minigrid's tasks.")
