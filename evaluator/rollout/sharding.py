"""Plans which episodes are run, and splits a long run into shards that any core may run.

Shards depend only on the file and the suite, so the result is the same on any number of cores. A file that is code
gets a fresh process for each shard, even on one core, or its modules' state would depend on the shards before it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.parallel import map_shards
from gridarena.evaluator.results.episodes import ActionScores, Episodes
from gridarena.evaluator.sandbox import Sandbox, allow_pinning
from gridarena.evaluator.sandbox.runner import PolicyProxy
from gridarena.evaluator.sandbox.session import RunConfig, Session
from gridarena.plugins.api import Policy, PolicyInfo, Setup
from gridarena.plugins.errors import TaskError
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry
from gridarena.plugins.simple import EPISODES_PER_AGENT

MAX_SHARDS = 32
"""Bounds the cost of loading code again for each shard."""
_LARGE_FILE_BYTES = 4 << 20


class RolloutPlan(NamedTuple):
    """The episodes that are run for some or all of a suite's seeds."""

    episodes: np.ndarray
    """The suite's indices of the episodes to run, in execution order."""
    sources: np.ndarray
    """For each seed, the index in `episodes` of the episode that gives its result."""
    seed_indices: np.ndarray
    """The suite's indices of the seeds, ascending."""

    @classmethod
    def from_suite(cls, suite: Suite, *, deduplicate: bool, keep_order: bool) -> RolloutPlan:
        """`keep_order` is for a policy whose state may carry over from one episode to the next."""
        indices = np.arange(len(suite.seeds))
        if suite.initial_states is None or (keep_order and not deduplicate):
            return cls(indices, indices, indices)
        state_indices = suite.initial_states.state_indices
        if deduplicate:
            # Initial states are numbered in order of first appearance.
            first_seeds = np.flatnonzero(np.diff(np.maximum.accumulate(state_indices), prepend=-1))
            return cls(first_seeds, state_indices, indices)
        # Sorted by initial state, a batch needs only a few of the suite's chunks.
        episodes = np.argsort(state_indices, kind="stable")
        return cls(episodes, np.argsort(episodes), indices)

    def get_shard(self, start: int, stop: int) -> RolloutPlan:
        is_included = (self.sources >= start) & (self.sources < stop)
        return RolloutPlan(self.episodes[start:stop], self.sources[is_included] - start, self.seed_indices[is_included])


def split_plan(policy: Policy, suite: Suite, plan: RolloutPlan) -> list[RolloutPlan]:
    """Return shards of whole blocks of episodes, the last with the remainder, or none if the plan is run in one piece.

    An agent that is an object in the caller's process cannot be loaded again, so it is never sharded.
    """
    if not isinstance(policy, PolicyProxy) or not isinstance(session := policy.runner, Session):
        return []
    if policy.carries_state:
        return []
    # A plugin's own generator would draw the same numbers in each process.
    if not policy.deterministic and not session.spec.runs_code:
        return []
    block_size, episode_count = suite.family.get_max_batch_size(suite), len(plan.episodes)
    is_large = sum(path.stat().st_size for path in session.config.files.values()) >= _LARGE_FILE_BYTES
    if policy.max_episodes == 1 or (is_large and not session.spec.runs_code and policy.device == "cpu"):
        block_size = EPISODES_PER_AGENT
    shard_size = block_size * max(1, -(-(episode_count // block_size) // MAX_SHARDS))
    splits = range(shard_size, episode_count - block_size + 1, shard_size)
    return [plan.get_shard(*bounds) for bounds in pairwise([0, *splits, episode_count])] if splits else []


class _Collector(Protocol):
    """What sharding needs from `RolloutCollector`, which imports this module."""

    policy: Any
    has_drawn_random_numbers: bool

    def __init__(self, policy: Policy) -> None: ...

    def collect_plan(
        self, suite: Suite, options: Options, plan: RolloutPlan, record_actions: bool | int, progress: Any
    ) -> Episodes: ...


class _ShardResult(NamedTuple):
    episodes: Episodes
    cpu_seconds: float
    has_drawn_random_numbers: bool
    has_carried_state: bool


def collect_shards(
    collector: _Collector,
    suite: Suite,
    options: Options,
    shards: Sequence[RolloutPlan],
    record_actions: bool | int,
    progress: Callable[[int], None] | None,
) -> tuple[Episodes, bool] | None:
    """Return the episodes of all shards, and whether the agent's own code drew random numbers.

    Return None if a shard leaves state that the next one would need. The agent is then unloaded.
    """
    session: Session = collector.policy.runner
    job = _ShardedJob(suite, options, shards, record_actions)
    results, finished_count, cpu_seconds = list[_ShardResult](), 0, session.get_cpu_seconds()
    initial_cpu_seconds = cpu_seconds

    def run_shard(index: int, check_shard: Callable[[], None]) -> _ShardResult:
        def report_progress(shard_finished_count: int) -> None:
            check_shard()
            if progress:
                progress(finished_count + shard_finished_count)

        return job.run_shard(collector, index, report_progress)

    factory = None
    # Another process might import other code for an unregistered environment than this one has loaded.
    if session.sandbox and not session.config.gpu and not suite.task.factory:
        agent = (session.config, session.spec.name, session.setup, collector.policy.info)
        factory = partial(job.open_worker, type(collector), _format_env_spec(suite), *agent)
    with closing(map_shards(len(shards), run_shard, factory)) as shard_results:
        for result in shard_results:
            if session.spec.runs_code:
                session.unload()
            if result.has_carried_state:
                session.set_cpu_seconds(initial_cpu_seconds)
                return None
            session.set_cpu_seconds(cpu_seconds := cpu_seconds + result.cpu_seconds)
            results.append(result)
            finished_count += len(result.episodes)
            if progress:
                progress(finished_count)
    episodes = _merge_episodes(suite, [result.episodes for result in results], [shard.seed_indices for shard in shards])
    return episodes, any(result.has_drawn_random_numbers for result in results)


@dataclass(frozen=True)
class _ShardedJob:
    """It is pickled for each shard worker."""

    suite: Suite
    options: Options
    shards: Sequence[RolloutPlan]
    record_actions: bool | int

    def run_shard(self, collector: _Collector, index: int, progress: Callable[[int], None] | None) -> _ShardResult:
        session: Session = collector.policy.runner
        start_seconds = session.get_cpu_seconds()
        episodes = collector.collect_plan(self.suite, self.options, self.shards[index], self.record_actions, progress)
        has_carried_state = session.spec.runs_code and index + 1 < len(self.shards) and session.has_carried_state()
        cpu_seconds = session.get_cpu_seconds() - start_seconds
        return _ShardResult(episodes, cpu_seconds, collector.has_drawn_random_numbers, has_carried_state)

    @contextmanager
    def open_worker(
        self,
        collector_type: type[_Collector],
        env_spec: str,
        config: RunConfig,
        agent: str,
        setup: Setup,
        info: PolicyInfo,
    ) -> Iterator[Callable[[int], _ShardResult]]:
        """In a shard worker: load the agent in a sandbox of its own, and yield the function that runs a shard."""
        if _format_env_spec(self.suite) != env_spec:
            raise TaskError(f"{self.suite.task.env} is registered differently in this process.")
        allow_pinning()
        with Sandbox() as sandbox, closing(Session(sandbox, config)) as session:
            session.load_policy(get_registry().get_agent(agent), setup)
            session.use(self.options)
            collector = collector_type(PolicyProxy(session, info))

            def run_shard(index: int) -> _ShardResult:
                if session.spec.runs_code:
                    session.unload()
                result = self.run_shard(collector, index, None)
                episodes = replace(result.episodes, suite=None)
                if episodes.actions is not None and episodes.read_scores:  # Decoded, they are small enough to send.
                    read_scores = partial(_get_identity, episodes.read_scores())
                    episodes = replace(episodes, actions=list(episodes.actions), read_scores=read_scores)
                return result._replace(episodes=episodes)

            yield run_shard


def _format_env_spec(suite: Suite) -> str:
    """An id that the caller has registered may be missing in another process, or name another environment."""
    if suite.has_kernel:
        return ""
    from gridarena.evaluator.envs.factory import make_env  # Imports Gymnasium.

    with make_env(suite.task) as env:
        return repr(env.spec)


def _merge_episodes(suite: Suite, shards: list[Episodes], seed_indices: list[np.ndarray]) -> Episodes:
    order = np.concatenate(seed_indices).argsort()
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(shard, name) for shard in shards])[order]
        for name in ("steps", "outcomes", "returns")
    }
    episodes = Episodes(suite.seeds, **columns, weights=suite.probabilities)
    if shards[0].actions is None:
        return episodes
    all_actions = [actions for shard in shards for actions in shard.actions or ()]
    actions = [all_actions[index] for index in order.tolist()]
    scores = ActionScores.concatenate([shard.read_scores and shard.read_scores() for shard in shards], seed_indices)
    return replace(episodes, actions=actions, read_scores=partial(_get_identity, scores), suite=suite)


def _get_identity[T](value: T) -> T:
    """Unlike a lambda, this keeps a result picklable."""
    return value
