"""Builds probe observations from random walks, which mostly leave the optimal trajectories.

The walks are open-loop, so every agent gets the same observations, whatever it does.
"""

import hashlib
import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from gridarena.evaluator.envs.base import BatchedEnv
from gridarena.evaluator.envs.info import get_kernel_info, stack_info
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.evaluator.sandbox.resources import get_pause_controller
from gridarena.evaluator.similarity.task_model import Samples, TaskModel
from gridarena.plugins.api import Batch
from gridarena.plugins.spaces import Box, count_row_bytes

_MIN_PROBES, MAX_PROBES = 128, 1024
_MAX_PROBE_BYTES = 32 << 20
_MAX_WALK_STEPS = 256
_MAX_REPEAT_PROBABILITY = 0.9


def get_walk_count(suite: Suite) -> int:
    """Return how many seeds a `ProbeSet` of this suite's task needs. A `TaskModel` needs many samples."""
    if suite.family.has_repeated_observations(suite):
        return min(1024 if suite.has_kernel else 256, suite.family.get_max_batch_size(suite))
    return min(256 if suite.has_kernel else 32, suite.family.get_max_batch_size(suite))


@dataclass(frozen=True, eq=False)
class ProbeSet:
    suite: Suite
    """It has one secret seed for each walk."""
    view: str | None
    """None or "full". Agents with the full view get probes of their own, since it distinguishes more states."""
    positions: np.ndarray
    """For each probe, the index of its first occurrence among all the observations of the walks."""
    model: TaskModel | None

    @classmethod
    def from_suite(cls, suite: Suite, view: str | None = None) -> ProbeSet:
        """Half of the probes are the most frequent observations, so that many have their successors among them."""
        indices_by_hash: dict[int, int] = {}
        steps, latest = [], np.zeros(len(suite.seeds), np.int64)
        visits = []
        for env, slots, actions in _iter_walk(suite, view, Vocabulary()):
            rows = np.hstack([np.reshape(part, (len(slots), -1)).view(np.uint8) for part in env.observe(slots)])
            indices = np.array([indices_by_hash.setdefault(hash(bytes(row)), len(indices_by_hash)) for row in rows])
            if actions is not None and not suite.spaces.has_array_actions:
                steps.append((latest[slots], actions, env.rewards[slots], np.where(env.terminated[slots], -1, indices)))
            latest[slots] = indices
            visits.append(indices[np.isin(slots, env.active)])
        observed, positions, counts = np.unique(np.concatenate(visits), return_index=True, return_counts=True)
        row_bytes = sum(map(count_row_bytes, suite.spaces.select_view(view).parts))
        probe_count = max(_MIN_PROBES, min(MAX_PROBES, _MAX_PROBE_BYTES // row_bytes))
        rng = np.random.default_rng(suite.seeds[-4:])
        order = np.lexsort([rng.random(len(counts)), -counts])
        frequent, others = np.split(order, [probe_count // 2])
        selected = np.concatenate([frequent, rng.permutation(others)])[:probe_count]
        selected = selected[np.argsort(positions[selected])]
        model = None
        if steps and suite.family.has_repeated_observations(suite):
            samples = Samples(*map(np.concatenate, zip(*steps, strict=True)))
            model = TaskModel(samples, observed[selected], suite.spaces.action_count)
        return cls(suite, view, positions[selected], model)

    @cached_property
    def digest(self) -> str:
        """Two behaviours are comparable only if their probes have the same digest."""
        batch, task = self.default_batch, self.suite.task
        header = json.dumps([task.env, task.kwargs, batch.texts]).encode()
        return hashlib.sha256(b"".join([header, *(part.tobytes() for part in batch.parts)])).hexdigest()

    @cached_property
    def default_batch(self) -> Batch:
        return self._build_batch(self.view)

    def get_batch(self, view: str | None) -> Batch:
        """Return one row for each probe. Every view shows the same states."""
        return self.default_batch if (view or "partial") == (self.view or "partial") else self._build_batch(view)

    def _build_batch(self, view: str | None) -> Batch:
        suite, vocabulary, offset = self.suite, Vocabulary(), 0
        chunks, rewards, infos = [], [], []
        for env, _, _ in _iter_walk(suite, view, vocabulary):
            start, stop = self.positions.searchsorted([offset, offset + len(env.active)])
            if len(rows := self.positions[start:stop] - offset):
                chunks.append([np.array(part) for part in env.observe(env.active[rows])])
                rewards.append(env.rewards[env.active[rows]])
                if suite.task.info_keys and not suite.has_kernel:
                    infos += deepcopy([cast("Any", env).list_infos()[row] for row in rows])
            offset += len(env.active)
            if stop == len(self.positions):
                break
        parts, count = list(map(np.concatenate, zip(*chunks, strict=True))), len(self.positions)
        spaces = suite.spaces.select_view("full" if view == "scene" else view)
        batch = Batch(spaces, parts, vocabulary.texts, np.arange(count), np.ones(count, bool))
        batch.reward_rows = np.concatenate(rewards)
        batch.info_rows = get_kernel_info(suite, parts) if suite.has_kernel else stack_info(suite.task, infos)
        return batch


def _iter_walk(
    suite: Suite, view: str | None, vocabulary: Vocabulary
) -> Iterator[tuple[BatchedEnv, np.ndarray, np.ndarray | None]]:
    """Yield the env after its reset and after each step, with the slots that were stepped and their actions."""
    walk_count, space, rng = len(suite.seeds), suite.spaces.action, np.random.default_rng(suite.seeds[:4])
    env = suite.make_env(np.arange(walk_count), vocabulary, view)

    def sample_actions() -> np.ndarray:
        if not isinstance(space, Box):
            return rng.integers(suite.spaces.action_count, size=walk_count)
        return space.sample(rng, walk_count).astype(space.dtype).reshape(-1, *space.shape)

    # A physical system leaves its initial region only if actions are repeated.
    max_probability = 0 if suite.family.has_repeated_observations(suite) else _MAX_REPEAT_PROBABILITY
    repeat_probabilities, actions = rng.uniform(0, max_probability, walk_count), sample_actions()
    env.reset()
    yield env, env.active, None
    while len(slots := env.active) and env.step_count < _MAX_WALK_STEPS:
        get_pause_controller().poll()
        is_changed = rng.random(walk_count) >= repeat_probabilities
        actions[is_changed] = sample_actions()[is_changed]
        env.step(actions[slots])
        yield env, slots, actions[slots]
