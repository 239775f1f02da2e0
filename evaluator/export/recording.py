"""Records the reference trace of an author's agent, on seeds that no score uses."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.evaluation import create_setup
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.rollout.sharding import RolloutPlan
from gridarena.evaluator.sandbox.runner import wrap_policy
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.loaders.traces import MAX_TRACE_BYTES, MAX_TRACE_STEPS, ReferenceTrace, to_task_actions
from gridarena.plugins.options import Options
from gridarena.plugins.randomness import seed_everything

_EPISODE_COUNT = 4
_TIMEOUT_SECONDS = 2.0
"""Ends the trace of a slow agent, since every load of its file replays it."""


class _Step(NamedTuple):
    seed: int
    step_index: int
    batch: Batch
    action: np.ndarray


class _EpisodeTruncated(Exception):
    pass


class TraceRecorder(Policy):
    """Runs a policy on the first seeds of a suite, one episode at a time, and records its steps."""

    max_episodes = 1

    def __init__(
        self,
        policy: Policy,
        suite: Suite,
        options: Options,
        max_episode_steps: int = MAX_TRACE_STEPS,
        on_first_step: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_first_step` is called after the first action of the first seed."""
        self._policy, self._suite, self._options = wrap_policy(policy), suite, options
        self._max_episode_steps, self._on_first_step = max_episode_steps, on_first_step
        self.reads_reward, self.reads_info, self.scores = policy.reads_reward, policy.reads_info, policy.scores
        self._collector = RolloutCollector(self)

    def record(self, episode_count: int = _EPISODE_COUNT) -> ReferenceTrace:
        """Raises `AgentError` if the agent fails."""
        self._steps, self._byte_count, self._seconds = list[_Step](), 0, 0.0
        self._policy.use(self._options)
        seed_everything(0)
        for index in range(episode_count):
            self._seed, self._step_index, indices = int(self._suite.seeds[index]), 0, np.array([index])
            with suppress(_EpisodeTruncated):
                plan = RolloutPlan(indices, np.array([0]), indices)
                self._collector.collect_plan(self._suite, self._options, plan, False, None)
        self.has_drawn_random_numbers()  # It rejects an agent that explores.
        return self._build_trace()

    def has_drawn_random_numbers(self) -> bool:
        return self._policy.has_drawn_random_numbers()

    def act(self, batch: Batch) -> np.ndarray:
        is_full = len(self._steps) == MAX_TRACE_STEPS or self._byte_count > MAX_TRACE_BYTES // 4
        if is_full or self._seconds > _TIMEOUT_SECONDS or self._step_index == self._max_episode_steps:
            raise _EpisodeTruncated
        batch.needs_scores = True
        copied, start_time = batch.take(np.arange(1)), time.perf_counter()
        output = self._policy.act(batch)
        if self._steps:  # The first call may compile or import.
            self._seconds += time.perf_counter() - start_time
        else:
            self._on_first_step()
        action = to_task_actions(output, batch.spaces, self._options)
        self._steps.append(_Step(self._seed, self._step_index, copied, action))
        self._step_index += 1
        self._byte_count += sum(part.nbytes for part in copied.parts)
        # As JSON a value takes up to 25 characters.
        self._byte_count += sum(25 * rows.size for rows in (copied.info_rows or {}).values())
        return output

    def _build_trace(self) -> ReferenceTrace:
        seeds, indices, batches, actions = zip(*self._steps, strict=True)
        return ReferenceTrace(
            create_setup(self._suite, self._options),
            seeds=np.array(seeds),
            episodes=np.concatenate([batch.episode for batch in batches]),
            steps=np.array(indices),
            parts=[np.concatenate(rows) for rows in zip(*(batch.parts for batch in batches), strict=True)],
            texts=list(self._collector.vocabulary.texts),
            rewards=np.array([batch.reward.item(0) if self.reads_reward else 0.0 for batch in batches]),
            infos=[dict(batch.info) for batch in batches if self.reads_info],
            actions=np.concatenate(actions),
        )
