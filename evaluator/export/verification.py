"""Compares an exported file with the policy that it was written from."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.evaluation import create_setup
from gridarena.evaluator.rollout.collector import RolloutCollector
from gridarena.evaluator.sandbox.run_directory import RunDirectory
from gridarena.evaluator.sandbox.runner import wrap_policy
from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.network import are_outputs_close
from gridarena.plugins.loaders.output_roles import is_consistent_with_actions
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, Discrete

_STEP_COUNT = 64
_METHOD_OBSERVATION_COUNT = 4096
"""An action method may be exported as `forward`, which a rare branch in the method could contradict."""
_METHOD_TOLERANCE = 1e-4


def load_exported(load: Callable[[Checkpoint, Setup], Policy], path: Path, suite: Suite) -> Policy:
    return load(open_checkpoint(path), create_setup(suite, Options()))


def open_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint({path.name: path}, RunDirectory(path.parent).write_file)


def verify_export(original: Policy, exported: Policy, suite: Suite, options: Options) -> None:
    """Raise `CheckpointError` unless `exported`, under the options in its file, acts as `original` under `options`."""
    original.use(options)
    exported.use(exported.conventions[0])
    policy = _ComparingPolicy(wrap_policy(original), wrap_policy(exported), options)
    with suppress(_ComparisonFinished):
        RolloutCollector(policy).collect(suite, options)


class _ComparisonFinished(Exception):
    pass


class _ComparingPolicy(Policy):
    """Runs both policies on each batch. Half of the episodes act at random, to reach what a weak agent would not."""

    def __init__(self, original: Policy, exported: Policy, options: Options) -> None:
        self._original, self._exported, self._action_map = original, exported, options.action_map
        self._rng, self._step, self._observation_count = np.random.default_rng(0), 0, 0
        self.max_episodes = original.max_episodes
        self.reads_reward, self.reads_info = original.reads_reward, original.reads_info

    def act(self, batch: Batch) -> np.ndarray:
        self._step += 1
        self._observation_count += len(batch)
        is_method = bool(self._original.action_method)
        if self._step > _STEP_COUNT and (not is_method or self._observation_count > _METHOD_OBSERVATION_COUNT):
            raise _ComparisonFinished
        expected, actual, space = self._original.act(batch), self._exported.act(batch), batch.spaces.action
        if not (_has_same_actions(actual, expected, space) if is_method else are_outputs_close([actual], [expected])):
            raise CheckpointError(
                f"At step {self._step} the exported graph did not act as the module does, so nothing was written. "
                "An export follows one path through forward: use torch.where in place of an `if` on a tensor's "
                "values, and keep NumPy and .item() out of it."
            )
        if batch.spaces.has_array_actions:
            return expected
        random_actions = self._rng.integers(len(self._action_map or ()) or batch.spaces.action_count, size=len(batch))
        start = 0 if self._action_map else batch.spaces.action_start
        greedy_actions = to_greedy_actions(expected) + start * (expected.ndim > 1)
        return np.where(batch.episode % 2, start + random_actions, greedy_actions)


def to_greedy_actions(outputs: np.ndarray) -> np.ndarray:
    """Convert what `Policy.act` returns on a discrete task, either actions or scores, to actions."""
    return outputs if outputs.ndim == 1 else outputs.argmax(axis=1)


def _has_same_actions(actual: np.ndarray, expected: np.ndarray, space: Box | Discrete) -> bool:
    """A method may return a clipped action or an index where its graph returns the raw action or the scores."""
    if isinstance(space, Box):
        actual, expected = (actions.clip(space.low, space.high) for actions in (actual, expected))
        return np.allclose(actual, expected, rtol=_METHOD_TOLERANCE, atol=_METHOD_TOLERANCE)
    return is_consistent_with_actions(actual.reshape(len(actual), -1), to_greedy_actions(expected))
