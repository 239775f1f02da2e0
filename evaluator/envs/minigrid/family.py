"""The `TaskFamily` of Minigrid and BabyAI. The Minigrid package is imported on first use, to save start-up time."""

from collections.abc import Iterable, Iterator
from math import prod, ulp
from typing import Any

import numpy as np

from gridarena.evaluator.envs.base import BatchedEnv, FailureAnalysis, RecordedEpisode, Solution, VectorBackend
from gridarena.evaluator.envs.initial_states import InitialStates, split_chunks
from gridarena.evaluator.envs.minigrid import replay, solver
from gridarena.evaluator.envs.minigrid.env import MinigridKernelEnv, MinigridStates, get_initial_states
from gridarena.evaluator.envs.minigrid.layout import FORWARD, OBSTACLES, EnvParams
from gridarena.evaluator.envs.suite import MAX_SOLVER_STATES, Animation, StoredSuite, Suite, TaskFamily, VectorSettings
from gridarena.evaluator.envs.task import Task, Vocabulary
from gridarena.plugins.api import Batch
from gridarena.plugins.hooks import TaskDescription
from gridarena.plugins.spaces import Discrete, make_minigrid_spaces

_ACTION_NAMES = ("left", "right", "forward", "pickup", "drop", "toggle", "done")
_KERNEL_BATCH, _REFERENCE_BATCH = 4096, 256
_BATCH_BYTES = 32 << 20


class MinigridFamily(TaskFamily):
    name = "Minigrid"
    optional_parts = {"direction": 1, "mission": 2}  # noqa: RUF012

    def accepts(self, env: Any) -> bool:
        from minigrid.minigrid_env import MiniGridEnv

        # A wrapper may have replaced the observation space.
        parts = getattr(env.observation_space, "spaces", ())
        return isinstance(env.unwrapped, MiniGridEnv) and all(name in parts for name in ("image", *self.optional_parts))

    def is_builtin(self, env_id: str) -> bool:
        from gridarena.evaluator.envs.minigrid.generation import is_builtin_id

        return is_builtin_id(env_id)

    def generate(self, task: Task, env: Any, seeds: np.ndarray) -> Suite:
        from gridarena.evaluator.envs.minigrid.generation import generate_suite

        return generate_suite(self, task, env, seeds)

    def has_success_state(self, task: Task, env: Any) -> bool:
        from gridarena.evaluator.envs.minigrid.reference import make_success_rule

        return make_success_rule(env.unwrapped) is not None

    def pack(self, suite: Suite) -> StoredSuite:
        shapes = [suite.spaces.action_count, _get_image_sides(suite), _get_image_sides(suite, "full")]
        if (states := get_initial_states(suite)) is None:
            metadata = {"shapes": shapes, "bounds": suite.return_bounds, "threshold": suite.reward_threshold}
            return StoredSuite(metadata, {})
        header = [states.params, states.state_bytes, states.missions, list(map(len, states.chunks))]
        indices = np.concatenate([states.state_indices, states.mission_indices])
        return StoredSuite({"shapes": shapes, "starts": header}, {"chunks": states.join_chunks(), "indices": indices})

    def unpack(self, task: Task, stored: StoredSuite) -> Suite:
        metadata, arrays = stored
        seeds, spaces, states = arrays["seeds"], make_minigrid_spaces(*metadata["shapes"]), None
        if "starts" in metadata:
            params, state_bytes, missions, sizes = metadata["starts"]
            state_indices, mission_indices = np.split(arrays["indices"], [len(seeds)])
            chunks = split_chunks(arrays["chunks"], sizes)
            states = MinigridStates(EnvParams(*params), state_bytes, chunks, state_indices, mission_indices, missions)
            (low, high), threshold = (-1.0 if states.params.rule == OBSTACLES else 0.0, 1.0), None
        else:
            # Format 1 stored neither: it assumed Minigrid's bounds, and counted any positive return as a success.
            (low, high), threshold = metadata.get("bounds", (0.0, 1.0)), metadata.get("threshold", ulp(0))
        ids, versions = arrays["episode_ids"], metadata["versions"]
        return Suite(self, task, seeds, ids, spaces, (low, high), versions, states, threshold)

    def iter_reference_states(self, suite: Suite) -> Iterator[bytes]:
        from gridarena.evaluator.envs.minigrid.generation import iter_reference_states

        return iter_reference_states(suite)

    def get_max_batch_size(self, suite: Suite) -> int:
        if (states := suite.initial_states) is None:
            return min(_REFERENCE_BATCH, _BATCH_BYTES // prod(_get_image_sides(suite, "full")))
        return min(_KERNEL_BATCH, _BATCH_BYTES // (states.state_bytes + states.params.view_size**2))

    def make_env(
        self, suite: Suite, seed_indices: np.ndarray, vocabulary: Vocabulary, view: str | None, cycle_mode: int
    ) -> BatchedEnv:
        task = suite.task
        if (states := get_initial_states(suite)) is None:
            from gridarena.evaluator.envs.minigrid.reference import has_exact_fast_view, make_batched_reference

            seeds, fast_view = suite.seeds[seed_indices].tolist(), has_exact_fast_view(task)
            return make_batched_reference(task, seeds, vocabulary, view, suite.reward_threshold, fast_view=fast_view)
        indices, highlight = states.state_indices[seed_indices], bool(task.kwargs.get("highlight", True))
        missions = states.encode_missions(indices, vocabulary)
        return MinigridKernelEnv(states.params, states.take(indices), missions, view, cycle_mode, highlight)

    def make_reference_env(self, task: Task, view: str | None, *, render: bool) -> Any:
        from gridarena.evaluator.envs.minigrid.reference import make_reference_env

        return make_reference_env(task, view, render=render)

    def make_vector_backend(self, pool: Suite, settings: VectorSettings) -> VectorBackend | None:
        from gridarena.evaluator.envs.minigrid.vector import MinigridVectorBackend

        if (states := get_initial_states(pool)) is None or settings.view == "scene":
            return None
        reference = self.make_reference_env(pool.task, settings.view, render=settings.renders)
        return MinigridVectorBackend(reference, states, settings)

    def has_repeated_observations(self, suite: Suite) -> bool:
        return True

    def get_exploration_space(self, suite: Suite) -> Discrete:
        return Discrete(min(suite.spaces.action_count, FORWARD + 1))

    def enumerate_observations(self, suite: Suite, view: str | None) -> Batch:
        return solver.enumerate_observations(suite, view)

    def enumerate_initial_states(self, sample: Suite) -> tuple[InitialStates, np.ndarray]:
        from gridarena.evaluator.envs.minigrid.enumeration import enumerate_initial_states

        return enumerate_initial_states(sample)

    def compute_optimal_returns(self, suite: Suite, max_states: int = MAX_SOLVER_STATES) -> np.ndarray | None:
        return solver.compute_optimal_returns(suite, max_states)

    def get_unsolved_reason(self, suite: Suite) -> str:
        if (states := suite.initial_states) is None:
            return "the task runs on stock Minigrid"
        return "the task is too large to search" if states.params.is_deterministic else "the task's steps are random"

    def describe_task(self, suite: Suite) -> TaskDescription:
        return TaskDescription(action_names=_ACTION_NAMES)

    def analyze_failures(
        self, suite: Suite, failures: Iterable[RecordedEpisode], successes: Iterable[RecordedEpisode]
    ) -> FailureAnalysis | None:
        from gridarena.evaluator.envs.minigrid.diagnosis import analyze_failures

        return analyze_failures(suite, failures, successes)

    def solve_episode(self, suite: Suite, episode: RecordedEpisode) -> Solution | None:
        return solver.solve_episode(suite, episode)

    def build_replay(self, suite: Suite, index: int, actions: bytes) -> dict[str, Any]:
        return replay.serialize_replay(replay.replay_episode(suite, index, actions))

    def render_episode(self, suite: Suite, index: int, actions: bytes) -> Animation:
        return replay.render_episode(suite, index, actions)


def _get_image_sides(suite: Suite, view: str | None = None) -> tuple[int, ...]:
    return suite.spaces.select_view(view).parts[0].shape[:2]
