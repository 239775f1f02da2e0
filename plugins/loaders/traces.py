"""The reference trace of an exported file: what its author's agent observed and did in a few episodes.

A trace holds its own observations, so replaying it builds no environment and is independent of the task that is scored.
It is parsed and replayed where the file is loaded. It detects mistakes, and is no defence against cheating.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.options import Options
from gridarena.plugins.randomness import seed_everything
from gridarena.plugins.spaces import Box, MultiDiscrete, Spaces

MAX_TRACE_BYTES = 8 << 20
MAX_TRACE_STEPS = 1000
TOLERANCE = 1e-3
"""Relative to the best score. For a continuous action it is absolute up to a magnitude of 1, and relative above."""
_VERSION = 1
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


@dataclass(frozen=True)
class ReferenceTrace:
    """Each array has a row for each step. The steps of an episode are consecutive."""

    setup: Setup
    """The task and the options under which the file reproduces the trace."""
    seeds: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    """The index of the step in its episode."""
    parts: list[np.ndarray]
    texts: list[str]
    rewards: np.ndarray
    infos: list[dict[str, np.ndarray]]
    """`Batch.info` of each step, or nothing for an agent that does not read it."""
    actions: np.ndarray
    """The result of `to_task_actions`."""
    allowed_mismatch_count: int = 0
    """How many discrete actions may differ if the agent returns no scores from which to tell a near tie."""

    def to_bytes(self) -> bytes:
        setup = self.setup
        header = {
            "version": _VERSION,
            "task": [setup.env, setup.env_kwargs, setup.spaces.to_json(), setup.options.to_dict()],
            "texts": self.texts,
            "infos": [{key: [rows.dtype.str, rows.tolist()] for key, rows in info.items()} for info in self.infos],
            "allowed_mismatch_count": self.allowed_mismatch_count,
        }
        arrays = {name: getattr(self, name) for name in ("seeds", "episodes", "steps", "rewards", "actions")}
        arrays |= {f"part{index}": np.ascontiguousarray(part) for index, part in enumerate(self.parts)}
        arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        return zlib.compress(safetensors.numpy.save(arrays))

    @classmethod
    def from_bytes(cls, content: bytes) -> ReferenceTrace:
        """Raises `CheckpointError` if `content` is malformed, or exceeds `MAX_TRACE_BYTES` or `MAX_TRACE_STEPS`."""
        try:
            arrays = safetensors.numpy.load(zlib.decompressobj().decompress(content, MAX_TRACE_BYTES))
            header = json.loads(arrays.pop("header").tobytes())
            if header["version"] > _VERSION:
                raise CheckpointError(
                    "The file's reference trace was written by a newer GridArena. Upgrade to open it."
                )
            env, env_kwargs, stored_spaces, stored_options = header["task"]
            spaces, options = Spaces.from_json(stored_spaces), Options.parse(stored_options)
            if len({len(rows) for rows in arrays.values()}) != 1 or not 0 < len(arrays["steps"]) <= MAX_TRACE_STEPS:
                raise ValueError
            parts = [arrays.pop(f"part{index}") for index in range(len(spaces.select_view(options.view).parts))]
            return cls(
                Setup(env, spaces, options, "cpu", env_kwargs=env_kwargs),
                parts=parts,
                texts=header["texts"],
                infos=[{key: np.array(rows, dtype) for key, (dtype, rows) in info.items()} for info in header["infos"]],
                allowed_mismatch_count=int(header["allowed_mismatch_count"]),
                **arrays,
            )
        except (*_PARSE_ERRORS, zlib.error, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"The file's reference trace is damaged, or has over {MAX_TRACE_STEPS:,} steps or "
                f"{MAX_TRACE_BYTES >> 20} MB. Export the agent again."
            ) from error

    def get_batch(self, rows: np.ndarray) -> Batch:
        spaces = self.setup.spaces.select_view(self.setup.options.view)
        batch = Batch(
            spaces, [part[rows] for part in self.parts], self.texts, self.episodes[rows], self.steps[rows] == 0
        )
        batch.reward_rows, batch.info_rows = self.rewards[rows], self.infos[rows[0]] if self.infos else {}
        return batch


def to_task_actions(output: np.ndarray, spaces: Spaces, options: Options) -> np.ndarray:
    """Convert what `Policy.act` returns to float64 rows that hold the task's greedy action."""
    if not isinstance(space := spaces.action, Box):
        indices = output.astype(np.int64) if output.ndim == 1 else output.argmax(axis=1)
        if options.action_map:
            return np.array(options.action_map, float).take(indices, mode="clip")[:, None]
        return (indices + (space.start if output.ndim > 1 else 0)).astype(float)[:, None]
    values = output.reshape(len(output), -1).astype(float)
    if isinstance(space, MultiDiscrete) and values.shape[1] != space.size:
        scores = np.split(values, np.cumsum(space.counts[:-1], dtype=int), axis=1)
        return np.stack([component.argmax(axis=1) for component in scores], axis=1) + np.array(space.low, float)
    return values.clip(space.low, space.high) if values.shape[1] == space.size else values


def verify_trace(policy: Policy, trace: ReferenceTrace, remedy: str, *, is_batched: bool) -> None:
    """Raise `CheckpointError` with `remedy` unless `policy` takes the recorded action after each recorded history.

    Unless `is_batched`, it gets one episode after another, as the author's agent did.
    """
    spaces, options = trace.setup.spaces, trace.setup.options
    policy.use(options)
    seed_everything(0)
    mismatches = []
    for rows in _iter_batch_rows(trace, policy, is_batched=is_batched and policy.max_episodes is None):
        output = np.asarray(policy.act(trace.get_batch(rows)))
        actual, expected = to_task_actions(output, spaces, options), trace.actions[rows]
        has_scores = output.ndim > 1 and not spaces.has_array_actions
        if actual.shape != expected.shape:
            is_equal = np.zeros(len(rows), bool)
        elif has_scores:
            is_equal = _is_near_maximum(output, expected, spaces, options)
        else:
            tolerance = TOLERANCE if _has_float_actions(spaces) else 0
            is_equal = (np.abs(actual - expected) <= tolerance * np.maximum(1, np.abs(expected))).all(axis=1)
        mismatches += [(rows[index], actual[index]) for index in np.flatnonzero(~is_equal)]
        if len(mismatches) > (0 if has_scores or _has_float_actions(spaces) else trace.allowed_mismatch_count):
            row, action = mismatches[0]
            raise CheckpointError(
                f"The file does not reproduce its reference trace. On {trace.setup.env:.80} with seed "
                f"{trace.seeds[row]}, at step {trace.steps[row] + 1}, its author's agent chose action "
                f"{_format_action(trace.actions[row])} and the file chose {_format_action(action)}. {remedy}"
            )


def _iter_batch_rows(trace: ReferenceTrace, policy: Policy, *, is_batched: bool) -> Iterator[np.ndarray]:
    rows = np.arange(len(trace.steps))
    if not is_batched:
        yield from rows[:, None]
    elif policy.memoryless:
        yield rows
    else:
        yield from (rows[trace.steps == step] for step in np.unique(trace.steps))


def _has_float_actions(spaces: Spaces) -> bool:
    return isinstance(spaces.action, Box) and not spaces.action.is_integer


def _is_near_maximum(scores: np.ndarray, expected: np.ndarray, spaces: Spaces, options: Options) -> Any:
    column_actions = to_task_actions(np.eye(scores.shape[1]), spaces, options).T
    expected_scores = np.where(column_actions == expected, scores, -np.inf).max(axis=1)
    magnitudes = np.abs(np.nan_to_num(scores.max(axis=1), posinf=0, neginf=0))
    return expected_scores >= scores.max(axis=1) - TOLERANCE * magnitudes


def _format_action(values: np.ndarray) -> str:
    text = ", ".join(f"{value:.6g}" for value in values.ravel()[:32].tolist())
    return text if values.size == 1 else f"[{text}]"
