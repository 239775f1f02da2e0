"""Runs a policy on a suite, with every optimization that cannot change a result.

- Memoization: a deterministic, memoryless policy is called once for each distinct input.
- Deduplication: if an initial state always leads to the same episode, it is run once.
- Cycle detection: if both hold, an episode that revisits a state ends at once, with the result that it would reach.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from cachetools import LRUCache

from gridarena.evaluator.envs.base import BatchedEnv, Observations
from gridarena.evaluator.envs.info import get_kernel_info, stack_info
from gridarena.evaluator.envs.outcomes import DETECT_CYCLES, IGNORE_CYCLES, TRUNCATE_CYCLES
from gridarena.evaluator.envs.suite import Suite, get_ignored_parts
from gridarena.evaluator.envs.task import Vocabulary
from gridarena.evaluator.results.episodes import Episodes
from gridarena.evaluator.rollout.action_selection import ActionSelector
from gridarena.evaluator.rollout.buffer import RolloutBuffer
from gridarena.evaluator.rollout.sharding import RolloutPlan, collect_shards, split_plan
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.options import Options
from gridarena.plugins.transforms.scenes import get_required_view

_MAX_CACHED_SELECTORS = 4

ProgressCallback = Callable[[int], None]
"""Called after every step with the number of finished episodes. It may raise to stop the run."""


class RolloutCollector:
    """Collects the episodes of one loaded policy. All of its suites share one vocabulary of texts."""

    def __init__(self, policy: Policy, *, optimize: bool = True) -> None:
        self.policy, self.optimize = policy, optimize
        self.vocabulary = Vocabulary()
        self.has_drawn_random_numbers = False
        """Whether the agent's own code drew any in the last `collect`."""
        self._selectors: LRUCache[str, ActionSelector] = LRUCache(_MAX_CACHED_SELECTORS)

    def collect(
        self,
        suite: Suite,
        options: Options,
        *,
        record_actions: bool | int = False,
        progress: ProgressCallback | None = None,
    ) -> Episodes:
        """Run one episode for each of the suite's seeds. The caller has passed `options` to `policy.use`.

        Args:
            record_actions: Record actions and their scores: for every seed, or for that many of the first.
            progress: Called after every step with the number of finished episodes. It may raise to stop the run.

        Raises:
            AgentError: The policy failed, or returned an invalid action.
        """
        deduplicate = self.optimize and self.is_deterministic(suite, options)
        plan = RolloutPlan.from_suite(suite, deduplicate=deduplicate, keep_order=self.policy.max_episodes == 1)
        shards = split_plan(self.policy, suite, plan)
        if shards and (result := collect_shards(self, suite, options, shards, record_actions, progress)):
            episodes, self.has_drawn_random_numbers = result
        else:
            episodes = self.collect_plan(suite, options, plan, record_actions, progress)
        return episodes

    def collect_plan(
        self,
        suite: Suite,
        options: Options,
        plan: RolloutPlan,
        record_actions: bool | int,
        progress: ProgressCallback | None,
    ) -> Episodes:
        """Run the episodes of `plan` in this process."""
        policy, texts = self.policy, self.vocabulary.texts
        is_stateless, cycle_mode = policy.deterministic and policy.memoryless, IGNORE_CYCLES
        if is_stateless and self.is_deterministic(suite, options):
            cycle_mode = TRUNCATE_CYCLES if self.optimize else DETECT_CYCLES
        memoize = is_stateless and self.optimize and suite.family.has_repeated_observations(suite)
        if policy.reads_info and suite.task.info_keys and not suite.has_kernel:
            memoize = False  # Only on a kernel does the observation determine the info.
        reads_feedback = policy.reads_reward or policy.reads_info
        # A policy's own argmax would be an index, and an integer output is read as the task's action.
        always_needs_scores = options.actions == "sample" or bool(suite.spaces.action_start)
        spaces, selector = suite.spaces.select_view(options.view), self._get_selector(suite, options, memoize)
        buffer = None
        if record_actions:
            run_count = len(suite.seeds) if record_actions is True else min(record_actions, len(suite.seeds))
            recorded_count = int(plan.seed_indices.searchsorted(run_count))
            buffer = RolloutBuffer(spaces, policy.scores, options.action_map, plan.sources, recorded_count, run_count)
        finished_count = 0

        def run_group(env: BatchedEnv, slots: np.ndarray, episode_ids: np.ndarray, offset: int) -> None:
            """A simple agent pays for this loop at every step, so arrays are rebuilt only when an episode ends."""
            nonlocal finished_count
            observation, active = env.reset(slots), env.active
            recorder = buffer if buffer is not None and buffer.start_group(env, offset) else None
            active_ids, never_first = episode_ids[active], np.zeros(len(active), bool)
            is_first, needs_scores = ~never_first, True  # The first step's scores are validated in any case.
            while len(active):
                batch = Batch(spaces, observation, texts, active_ids, is_first, needs_scores)
                if reads_feedback:
                    self._add_feedback(batch, suite, env)
                actions = selector.select(batch, env.step_count + 1)
                if recorder is not None:
                    recorder.add(actions, selector.scores)
                observation = env.step(actions)[0]
                if env.active is not active:
                    if progress:
                        finished_count += int(seed_counts[offset + active] @ (env.outcomes[active] > 0))
                    active = env.active
                    active_ids, never_first = episode_ids[active], never_first[: len(active)]
                is_first, needs_scores = never_first, recorder is not None or always_needs_scores
                if progress:
                    progress(finished_count)
            if recorder is not None:
                recorder.end_group()

        episode_count, seed_counts = len(plan.episodes), np.bincount(plan.sources)
        lengths, outcomes = np.empty(episode_count, np.int32), np.empty(episode_count, np.uint8)
        returns, env_size = np.empty(episode_count), suite.family.get_max_batch_size(suite)
        group_size = 1 if _is_sequential(suite) else min(env_size, policy.max_episodes or env_size)
        for offset in range(0, episode_count, env_size):
            chunk = slice(offset, offset + env_size)
            env = suite.make_env(plan.episodes[chunk], self.vocabulary, get_required_view(options), cycle_mode)
            episode_ids = suite.episode_ids[plan.episodes[chunk]]
            slots = np.arange(len(episode_ids))
            for start in range(0, len(slots), group_size):
                run_group(env, slots[start : start + group_size], episode_ids, offset)
            lengths[chunk], outcomes[chunk], returns[chunk] = env.lengths, env.outcomes, env.returns
        self.has_drawn_random_numbers = not policy.deterministic and policy.has_drawn_random_numbers()

        seeds, rows = suite.seeds[plan.seed_indices], plan.sources
        weights = None if suite.probabilities is None else suite.probabilities[plan.seed_indices]
        episodes = Episodes(seeds, lengths[rows], outcomes[rows], returns[rows], weights=weights)
        if buffer is None:
            return episodes
        buffer.finish(outcomes, returns, lengths)
        return replace(episodes, actions=buffer, read_scores=buffer.get_scores, suite=suite)

    def is_deterministic(self, suite: Suite, options: Options) -> bool:
        """Return whether an initial state always leads to the same episode."""
        has_deterministic_steps = suite.initial_states is not None and suite.initial_states.params.is_deterministic
        return bool(self.policy.deterministic and options.actions != "sample" and has_deterministic_steps)

    def get_action_probabilities(
        self, suite: Suite, options: Options, observations: Observations, rewards: np.ndarray | None
    ) -> np.ndarray:
        """Return a row of probabilities for each observation. The policy must be deterministic and memoryless."""
        row_count, spaces = len(observations[0]), suite.spaces.select_view(options.view)
        batch = Batch(spaces, observations, self.vocabulary.texts, np.arange(row_count), np.ones(row_count, bool))
        batch.reward_rows = rewards
        batch.info_rows = get_kernel_info(suite, observations) if self.policy.reads_info else None
        return self._get_selector(suite, options, self.optimize).get_probabilities(batch)

    def _add_feedback(self, batch: Batch, suite: Suite, env: Any) -> None:
        """Cycle detection stays exact: the only kernels that have it pay no reward before an episode's last step."""
        if self.policy.reads_reward:
            batch.reward_rows = env.rewards[env.active] if env.step_count else np.zeros(len(batch))
        if self.policy.reads_info:
            is_kernel = suite.has_kernel
            batch.info_rows = (
                get_kernel_info(suite, batch.parts) if is_kernel else stack_info(suite.task, env.list_infos())
            )

    def _get_selector(self, suite: Suite, options: Options, memoize: bool) -> ActionSelector:
        """Outputs that were memoized in one rollout serve the next one with the same task and options."""
        key = repr((suite.task, options))
        if key not in self._selectors:
            spaces, ignored_parts = suite.spaces.select_view(options.view), get_ignored_parts(suite.family, self.policy)
            self._selectors[key] = ActionSelector(self.policy, spaces, ignored_parts.values(), options, memoize=memoize)
        return self._selectors[key]


def _is_sequential(suite: Suite) -> bool:
    if suite.has_kernel:
        return False
    from gridarena.evaluator.envs.factory import is_sequential  # Imports Gymnasium.

    return is_sequential(suite.task)
