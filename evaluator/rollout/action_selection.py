"""Converts a policy's output into actions, outside the sandbox."""

from collections.abc import Collection

import numpy as np

from gridarena.evaluator.kernels.rng import sample_actions
from gridarena.evaluator.kernels.row_table import RowTable, pad_to_words
from gridarena.evaluator.rollout.buffer import BatchScores
from gridarena.plugins.api import Batch, Policy
from gridarena.plugins.errors import AgentError, OptionError
from gridarena.plugins.options import Options
from gridarena.plugins.spaces import Box, MultiBinary, MultiDiscrete, Spaces, count_row_bytes, describe_space

_MEMO_BYTES = 32 << 20
_FORCED_CALL_INTERVAL = 1024


class ActionSelector:
    """Serves one checkpoint under one set of options, so that no memoized output outlives either.

    The policy returns scores and sampling happens here, so memoization is also valid for sampled actions.
    """

    def __init__(
        self, policy: Policy, spaces: Spaces, ignored_parts: Collection[int], options: Options, *, memoize: bool
    ) -> None:
        is_sampling, action_map = options.actions == "sample", options.action_map
        for action in sorted(action_map or (), reverse=True):
            if spaces.has_array_actions or not 0 <= action - spaces.action_start < spaces.max_actions:
                raise OptionError(f"action_map names action {action}, which the task lacks.")
        if is_sampling and isinstance(spaces.action, Box) and spaces.action.is_integer:
            raise OptionError(
                f"GridArena samples only Discrete actions, and the task's are {describe_space(spaces.action)}. Leave "
                "out actions=sample, and let the agent's own code sample."
            )
        if is_sampling and spaces.has_array_actions:
            raise OptionError(
                "The task's actions are continuous, so there are no scores to sample. Leave out actions=sample."
            )
        self._policy, self._is_sampling, self._action_space = policy, is_sampling, spaces.action
        self._action_map = np.array(action_map) - spaces.action_start if action_map else None
        self._action_start = 0 if action_map else spaces.action_start
        self._max_actions = len(action_map) if action_map else spaces.max_actions
        self._key_parts = [index for index in range(len(spaces.parts)) if index not in ignored_parts]
        self._key_bytes = pad_to_words(
            sum(count_row_bytes(spaces.parts[index]) for index in self._key_parts) + 8 * policy.reads_reward
        )
        self._memoize = memoize
        self._memo_keys: RowTable | None = None
        self._memo_outputs = np.empty(0)
        self._memo_scores: list[np.ndarray] = []
        self.scores: BatchScores | None = None
        """The scores behind the latest actions, if the policy returned any."""

    def select(self, batch: Batch, step: int) -> np.ndarray:
        """Return actions as a `BatchedEnv` takes them."""
        actions = outputs = self._call_memoized(batch, step) if self._memoize else self._call_policy(batch, step)
        if self._is_sampling:
            sample_actions(outputs, batch.episode, step, actions := np.empty(len(batch), np.int64))
        return actions if self._action_map is None else self._action_map[actions]

    def get_probabilities(self, batch: Batch) -> np.ndarray:
        """Return, for each row, the probability that `select` chooses each of the task's actions."""
        outputs = self._call_memoized(batch, 1) if self._memoize else self._call_policy(batch, 1)
        rows = outputs / outputs.sum(axis=1, keepdims=True) if self._is_sampling else np.eye(self._max_actions)[outputs]
        return rows if self._action_map is None else rows @ np.eye(self._action_map.max() + 1)[self._action_map]

    def _call_memoized(self, batch: Batch, step: int) -> np.ndarray:
        if step % _FORCED_CALL_INTERVAL == 0:
            # A run's time limit is checked only during calls, and an episode could run on cache hits for ever.
            self._call_policy(batch.take(slice(1)), step)
        keys = self._compute_keys(batch)
        if self._memo_keys is None or self._memo_keys.count * keys[0].nbytes > _MEMO_BYTES:
            self._memo_keys, self._memo_scores = RowTable(keys.shape[1]), []
        memo_indices, new_rows = self._memo_keys.add_rows(keys)
        if len(new_rows):
            outputs, key_count = self._call_policy(batch.take(new_rows), step), self._memo_keys.count
            self._memo_scores += self.scores.blocks if self.scores else [np.empty((len(new_rows), 0))]
            if len(previous := self._memo_outputs) < key_count:
                self._memo_outputs = np.empty((len(self._memo_keys.rows), *outputs.shape[1:]), outputs.dtype)
                if len(previous):
                    self._memo_outputs[: len(previous)] = previous
            self._memo_outputs[key_count - len(new_rows) : key_count] = outputs
        self.scores = BatchScores(self._memo_scores, memo_indices)
        return self._memo_outputs[memo_indices]

    def _compute_keys(self, batch: Batch) -> np.ndarray:
        keys, offset = np.zeros((len(batch), self._key_bytes), np.uint8), 0
        arrays = [batch.parts[index] for index in self._key_parts]
        for array in arrays if batch.reward_rows is None else [*arrays, batch.reward_rows]:
            rows = array.reshape(len(keys), -1).view(np.uint8)
            keys[:, offset : offset + rows.shape[1]] = rows
            offset += rows.shape[1]
        return keys.view(np.uint64)

    def _call_policy(self, batch: Batch, step: int) -> np.ndarray:
        """Return actions, or when sampling a weight for each action."""
        try:
            output, self.scores = self._policy.act(batch), None
            if isinstance(self._action_space, Box):
                convert = _convert_integer_actions if self._action_space.is_integer else _clip_actions
                return convert(self._action_space, output)
            if output.ndim == 1:
                return self._convert_actions(output)
            if not 1 < output.shape[1] <= self._max_actions:
                raise AgentError(f"it scored {output.shape[1]} actions where the task has {self._max_actions}.")
            self.scores = BatchScores([output.copy()], None)
            return self._convert_scores(output)
        except AgentError as error:
            error.step = step
            raise

    def _convert_actions(self, actions: np.ndarray) -> np.ndarray:
        if start := self._action_start:
            actions = actions - start
        # Viewed as unsigned, a negative action is the largest, so one argmax checks both bounds.
        largest = actions.item(actions.view(np.uint64).argmax() if len(actions) > 1 else 0)
        if not 0 <= largest < self._max_actions:
            raise AgentError(
                f"it chose action {start + largest}, and actions are {start} to {start + self._max_actions - 1}."
            )
        return np.eye(self._max_actions)[actions] if self._is_sampling else actions

    def _convert_scores(self, scores: np.ndarray) -> np.ndarray:
        greedy_actions = scores.argmax(axis=1)
        max_scores = scores[np.arange(len(scores)), greedy_actions]
        if not np.isfinite(max_scores).all():
            kind = "NaN" if np.isnan(max_scores).any() else "infinite"
            raise AgentError(f"its scores are {kind}. Its training has probably diverged.")
        if not self._is_sampling:
            return greedy_actions
        weights = np.zeros((len(scores), self._max_actions))
        are_probabilities = self._policy.scores == "probabilities"
        if are_probabilities and (scores.min() < 0 or max_scores.min() <= 0):
            raise AgentError("its probabilities are negative or all zero.")
        weights[:, : scores.shape[1]] = scores if are_probabilities else np.exp(scores - max_scores[:, None])
        return weights


def _clip_actions(space: Box, output: np.ndarray) -> np.ndarray:
    """Return continuous actions in the space's shape and dtype, clipped to its bounds."""
    values = output.reshape(len(output), -1)
    if values.shape[1] != space.size:
        raise AgentError(f"its action has {values.shape[1]} values where the task's has {space.size}.")
    if not np.isfinite(values).all():
        raise AgentError("its action is NaN or infinite. Its training has probably diverged.")
    return values.clip(space.low, space.high).astype(space.dtype).reshape(-1, *space.shape)


def _convert_integer_actions(space: Box, output: np.ndarray) -> np.ndarray:
    """Return actions in the space's shape and dtype. Nothing is rounded or clipped, since a float may be a score."""
    values = output.reshape(len(output), -1)
    if not np.isfinite(values).all():
        raise AgentError("its action is NaN or infinite. Its training has probably diverged.")
    if values.shape[1] != space.size:
        if (
            not isinstance(space, MultiDiscrete)
            or isinstance(space, MultiBinary)
            or values.shape[1] != sum(space.counts)
        ):
            raise AgentError(
                f"its action has {values.shape[1]} values where the task's, {describe_space(space)}, has {space.size}."
            )
        component_scores = np.split(values, np.cumsum(space.counts[:-1], dtype=int), axis=1)
        values = np.stack([scores.argmax(axis=1) for scores in component_scores], axis=1) + space.low
    if (is_invalid := ((values % 1 != 0) | (values < space.low) | (values > space.high)).any(axis=1)).any():
        raise AgentError(
            f"it chose action {values[is_invalid][0].round(3).tolist()!s:.80}, which is not in "
            f"{describe_space(space)}. Return the integers, after any threshold or argmax."
        )
    return values.astype(space.dtype).reshape(-1, *space.shape)
