"""`gridarena plugins check`: tests a policy by replaying the same observations in different ways, and a task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gridarena.evaluator.envs.checks import check_description, check_rendering
from gridarena.evaluator.envs.factory import is_sequential
from gridarena.evaluator.envs.reference import sample_random_actions
from gridarena.evaluator.envs.suite import Suite, get_ignored_parts
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, Rules, create_setup, evaluate_entry, open_runner
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.sandbox import Sandbox
from gridarena.evaluator.suites import build_suite
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.errors import GridArenaError
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, Discrete

SEEDS = range(12)
_MAX_RECORDED_STEPS, _MAX_COMPARED_STEPS = 24, 1000

History = Sequence[Batch]
Outputs = dict[tuple[int, int], np.ndarray]
"""Policy outputs by episode index and step."""


class CheckResult(NamedTuple):
    check: str
    failure: str | None


class _RecordingPolicy(Policy):
    """Records the batches of a random rollout."""

    def __init__(self, actions: Discrete | Box, checked: Policy) -> None:
        self.reads_reward, self.reads_info = checked.reads_reward, checked.reads_info
        self.batches: list[Batch] = []
        self._rng, self._action_space = np.random.default_rng(0), actions

    def act(self, batch: Batch) -> np.ndarray:
        if len(self.batches) < _MAX_RECORDED_STEPS:
            self.batches.append(deepcopy(batch))
        return self._action_space.sample(self._rng, len(batch))


class ContractChecker:
    def __init__(self, entry: Entry, suite: Suite, sandbox: Sandbox | None) -> None:
        self._entry, self._suite, self._sandbox = entry, suite, sandbox

    def run_checks(self) -> Iterator[CheckResult]:
        """Yield the result of every applicable check, whether or not an earlier one failed."""
        if self._entry.files:
            yield _run_check("recognises its own file", self._check_recognition)
        yield _run_check("plays whole episodes with valid actions", self._check_rollout)
        try:
            with self._load_policy() as policy:
                recorder = _RecordingPolicy(self._suite.family.get_exploration_space(self._suite), policy)
                RolloutCollector(recorder).collect(self._suite, self._options)
                self._history = recorder.batches
                self._expected = _compute_outputs(policy, self._history)
        except GridArenaError as error:
            yield CheckResult("answers a batch, which the other checks need", str(error))
            return
        repeatability = _run_check("answers the same when loaded again", self._check_repeatability)
        yield repeatability
        checks: dict[str, tuple[bool, Callable[[], str | None]]] = {
            "starts each episode afresh": (not repeatability.failure, self._check_reset),
            "answers the same in any batch": (not repeatability.failure, self._check_batch_independence),
            "is deterministic, as it claims": (policy.deterministic, self._check_determinism),
            "is memoryless, as it claims": (policy.memoryless, self._check_memorylessness),
        }
        for name, index in get_ignored_parts(self._suite.family, policy).items():
            checks[f"ignores the {name}, as it claims"] = (True, partial(self._check_ignored_part, name, index))
        yield from (_run_check(name, check) for name, (applies, check) in checks.items() if applies)

    def _check_recognition(self) -> str | None:
        with open_runner(replace(self._entry, agent=None), self._sandbox, "cpu", Rules().limits) as (_, spec):
            return None if spec.name == self._entry.agent else f"the file is taken by {spec.name} instead"

    def _check_rollout(self) -> None:
        evaluate_entry(self._entry, self._suite, self._sandbox)

    def _check_repeatability(self) -> str | None:
        return self._compare_outputs(
            self._history, "Seed any randomness from batch.episode, or return scores and let GridArena sample."
        )

    def _check_reset(self) -> str | None:
        return self._compare_outputs(
            self._history, "Clear an episode's state where batch.first is true.", repeat_count=2
        )

    def _check_batch_independence(self) -> str | None:
        return self._compare_outputs(
            self._history, "Keep state by batch.episode, and mix nothing across rows.", is_unbatched=True
        )

    def _check_determinism(self) -> str | None:
        history = [replace(batch, episode=batch.episode ^ 1) for batch in self._history]
        return self._compare_outputs(history, "Set deterministic = False.")

    def _check_memorylessness(self) -> str | None:
        history = [replace(batch, first=np.ones_like(batch.first)) for batch in self._history]
        return self._compare_outputs(history, "Set memoryless = False.")

    def _check_ignored_part(self, name: str, index: int) -> str | None:
        return self._compare_outputs(
            [_perturb_batch(batch, index) for batch in self._history], f"Set reads_{name} = True."
        )

    def _compare_outputs(
        self, history: History, remedy: str, *, repeat_count: int = 1, is_unbatched: bool = False
    ) -> str | None:
        with self._load_policy() as policy:
            for _ in range(repeat_count):
                outputs = _compute_outputs(policy, history, is_unbatched=is_unbatched)
        for (episode, step), expected in self._expected.items():
            actual = outputs[episode, step]
            if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=1e-3, atol=1e-4):
                return f"its answer changed at step {step + 1} of seed {self._suite.seeds[episode]}. {remedy}"
        return None

    @contextmanager
    def _load_policy(self) -> Iterator[Policy]:
        with open_runner(self._entry, self._sandbox, "cpu", Rules().limits) as (runner, spec):
            policy = runner.load(spec, create_setup(self._suite, Options()))
            self._options = Options(actions="greedy").with_defaults(policy.conventions[0])
            policy.use(self._options)
            yield policy


def check_task(task: Task) -> Iterator[CheckResult]:
    """Yield the result of every check of a task. The later ones need a suite, which the first builds."""
    check = f"{task.env} has supported spaces, and repeats an episode from its seed"
    try:
        suite = build_suite(task, SEEDS)
    except GridArenaError as error:
        yield CheckResult(check, str(error))
        return
    yield CheckResult(check, None)
    yield _run_check("gives the same episodes in a batch as one at a time", partial(_check_episode_independence, suite))
    yield _run_check("gives valid info, action names and stages", partial(check_description, suite))
    yield _run_check("renders its replays, if it has a render method", partial(check_rendering, task))


def _check_episode_independence(suite: Suite) -> str | None:
    def run_episodes(groups: Sequence[np.ndarray]) -> list[tuple[int, float]]:
        env = suite.make_env(slots)
        for group in groups:
            env.reset(group)
            while len(env.active) and env.step_count < _MAX_COMPARED_STEPS:
                actions = sample_random_actions(suite.spaces, np.random.default_rng(env.step_count), len(slots))
                env.step(actions[env.active])
        return list(zip(env.lengths.tolist(), env.returns.tolist(), strict=True))

    slots = np.arange(len(suite.seeds))
    singles = list(slots[:, None])
    if run_episodes(singles if is_sequential(suite.task) else [slots]) == run_episodes(singles[::-1]):
        return None
    return "they differ. Keep an episode's state on the instance, not in its class or module, and set it in reset."


def _perturb_batch(batch: Batch, index: int) -> Batch:
    """Return the batch with other values in the part at `index`, which is `Discrete` or `Text`."""
    part, parts = batch.spaces.parts[index], list(batch.parts)
    if not isinstance(part, Discrete):
        return replace(batch, texts=["go to the red door"] * len(batch.texts))
    parts[index] = (parts[index] + 1) % part.n
    return replace(batch, parts=parts)


def _compute_outputs(policy: Policy, history: History, *, is_unbatched: bool = False) -> Outputs:
    episodes = history[0].episode
    size = 1 if is_unbatched else policy.max_episodes or len(episodes)
    positions = {episode: position for position, episode in enumerate(episodes.tolist())}
    outputs = {}
    for first in range(0, len(episodes), size):
        for step, full_batch in enumerate(history):
            batch = full_batch.take(np.isin(full_batch.episode, episodes[first : first + size]))
            for episode, output in zip(batch.episode.tolist(), policy.act(batch) if len(batch) else [], strict=True):
                outputs[positions[episode], step] = np.array(output)
    return outputs


def _run_check(name: str, check: Callable[[], str | None]) -> CheckResult:
    try:
        return CheckResult(name, check())
    except GridArenaError as error:
        return CheckResult(name, str(error))
