"""Tabular policies, which need only NumPy.

The `table` format is safetensors, keyed by Minigrid observations. The `q-table` format is keyed by discrete state.
"""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gridarena.plugins.api import Batch, Policy, Setup
from gridarena.plugins.checkpoint import Checkpoint, create_damaged_file_error, read_metadata
from gridarena.plugins.errors import TASK_ARGUMENTS, AgentError, CheckpointError
from gridarena.plugins.loaders.advice import format_q_table_advice
from gridarena.plugins.loaders.allow_lists import list_unused_paths
from gridarena.plugins.loaders.q_table_files import (
    check_training_task,
    convert_to_array,
    list_unused_entries,
    read_q_table_file,
)
from gridarena.plugins.options import NETWORK_OPTIONS, Options
from gridarena.plugins.spaces import Discrete, describe_space, list_discrete_components
from gridarena.plugins.transforms.layouts import check_output_count, create_input_mismatch_error, format_shape

MAX_KEY_BYTES = 128 << 20
_LAYOUT_KEY, _VERSION = "gridarena.table", 1


class TablePolicy(Policy):
    """Returns the rows of `values` at the index that `find_rows` computes from a batch."""

    deterministic = memoryless = True

    def __init__(self, values: np.ndarray, find_rows: Callable[[Batch], Any]) -> None:
        self._values, self._find_rows = values, find_rows

    def act(self, batch: Batch) -> np.ndarray:
        return self._values[self._find_rows(batch)]


def write_table(
    path: str | PathLike[str],
    images: np.ndarray,
    values: np.ndarray,
    *,
    directions: Sequence[int] | np.ndarray | None = None,
    missions: Sequence[str] | None = None,
    view: str = "partial",
    metadata: Mapping[str, str] | None = None,
    complete: bool = False,
) -> None:
    """Write a row of `values` for each of `images`, and for each direction and mission where those are given.

    An observation that has no row scores zero for every action, as in a fresh Q-table, so the greedy action is 0
    (turn left). In a `complete` table it fails the run instead.
    """
    texts = None if missions is None else sorted(set(missions))
    mission_ids = {text: index for index, text in enumerate(texts or ())}
    keys = _encode_keys(images, directions, None if missions is None else [mission_ids[text] for text in missions])
    layout = {
        "version": _VERSION,
        "image_shape": images.shape[1:],
        "view": view,
        "directions": directions is not None,
        "missions": texts,
        "complete": complete,
    }
    tensors = {
        "keys": np.frombuffer(zlib.compress(keys.tobytes(), 9), np.uint8),
        # Narrowing float64 could make two different values equal.
        "values": np.ascontiguousarray(values, np.result_type(values, np.float32)),
    }
    Path(path).write_bytes(safetensors.numpy.save(tensors, {**(metadata or {}), _LAYOUT_KEY: json.dumps(layout)}))


def recognise(checkpoint: Checkpoint) -> bool:
    return _LAYOUT_KEY in checkpoint.parse_once(read_metadata)


def load(checkpoint: Checkpoint, setup: Setup) -> Policy:
    if not recognise(checkpoint):
        raise CheckpointError(f"{checkpoint.name} is not a GridArena table. gridarena.export writes one.")
    try:
        layout = json.loads(checkpoint.parse_once(read_metadata)[_LAYOUT_KEY])
        if layout["version"] > _VERSION:
            raise CheckpointError(f"{checkpoint.name} was written by a newer GridArena. Upgrade to open it.")
        tensors = safetensors.numpy.load(checkpoint.path.read_bytes())
        policy = _build_minigrid_policy(layout, tensors["keys"], tensors["values"], setup)
    except (ValueError, TypeError, LookupError, zlib.error, safetensors.SafetensorError) as error:
        raise create_damaged_file_error(checkpoint.name, "table") from error
    policy.unused_entries = list_unused_paths(tensors, ["keys", "values"])
    return policy


def _build_minigrid_policy(layout: dict[str, Any], compressed: np.ndarray, values: np.ndarray, setup: Setup) -> Policy:
    declared = Options.parse({"view": layout["view"]})
    setup, shape = setup.with_default_options(declared), tuple(layout["image_shape"])
    if shape != setup.image_shape or setup.options.view != declared.view:
        raise create_input_mismatch_error(setup, f"{format_shape(shape)} images of the {declared.view} view")
    row_count, action_count = values.shape
    check_output_count(action_count, setup)
    has_directions, has_missions = bool(layout["directions"]), layout["missions"] is not None
    is_complete = bool(layout["complete"])
    mission_ids = {text: index for index, text in enumerate(layout["missions"] or ())}
    key_size = prod(shape) + has_directions + 4 * has_missions
    if row_count * key_size > MAX_KEY_BYTES:
        raise CheckpointError(f"The table's observations unpack to over {MAX_KEY_BYTES >> 20} MB.")
    stored_keys = zlib.decompressobj().decompress(compressed.tobytes(), row_count * key_size + 1)
    rows_by_key = dict(zip(np.frombuffer(stored_keys, f"V{key_size}").tolist(), range(row_count), strict=True))

    def find_rows(batch: Batch) -> list[int]:
        missions = [mission_ids.get(text, -1) for text in batch.mission] if has_missions else None
        keys = _encode_keys(batch.image, batch.direction if has_directions else None, missions)
        rows = [rows_by_key.get(key, -1) for key in keys.view(f"V{key_size}").ravel().tolist()]
        if is_complete and -1 in rows:
            raise AgentError("its table has no row for what it saw. Export it for this task, from more seeds.")
        return rows

    policy = TablePolicy(np.concatenate([values, np.zeros((1, action_count), values.dtype)]), find_rows)
    policy.conventions, policy.ignores = [declared], NETWORK_OPTIONS
    policy.reads_direction, policy.reads_mission = has_directions, has_missions
    return policy


def _encode_keys(images: np.ndarray, directions: Any, missions: list[int] | None) -> np.ndarray:
    columns = [np.asarray(images, np.uint8).reshape(len(images), prod(images.shape[1:]))]
    if directions is not None:
        columns.append(np.asarray(directions, np.uint8)[:, None])
    if missions is not None:
        columns.append(np.array(missions, "<i4")[:, None].view(np.uint8))
    return np.ascontiguousarray(np.hstack(columns))


def recognise_q_table(checkpoint: Checkpoint) -> bool:
    return checkpoint.parse_once(read_q_table_file) is not None


def load_q_table(checkpoint: Checkpoint, setup: Setup) -> Policy:
    if (file := checkpoint.parse_once(read_q_table_file)) is None:
        raise CheckpointError(f"{checkpoint.name} is not a NumPy array or a dict with action values for each state.")
    check_training_task(checkpoint.name, file.metadata, setup)
    if isinstance(file.table, np.ndarray):
        policy = build_q_table_policy(checkpoint.name, file.table, setup)
    else:
        policy = _build_dict_policy(checkpoint.name, file.table, file.load_code, setup)
    policy.unused_entries = list_unused_entries(file, setup)
    return policy


def _build_dict_policy(name: str, table: dict[Any, Any], load_code: str, setup: Setup) -> Policy:
    parts, actions = list_discrete_components(setup.spaces.parts) or [], setup.action_space
    if not parts or not isinstance(actions, Discrete) or (dense := convert_to_array(table, parts, actions)) is None:
        arguments = f'env="{setup.env}"' + (f", env_kwargs={dict(setup.env_kwargs)}" if setup.env_kwargs else "")
        raise CheckpointError(
            f"{name} holds a dict of {len(table):,} entries that does not map the observations of {setup.env}, "
            f"{describe_space(setup.observation_space)}, to {setup.action_count} action values. "
            + format_q_table_advice(load_code, table).replace(TASK_ARGUMENTS, arguments)
        )
    values, is_known = dense

    def find_rows(batch: Batch) -> tuple[np.ndarray, ...]:
        indices = get_state_indices(batch, parts)
        if not (is_found := is_known[indices]).all():
            state = batch.take(np.flatnonzero(~is_found)[:1]).get_first_observation()
            raise AgentError(
                f"its table lacks values for the state {state}, and nothing in {name} shows what your code does "
                "there. Save the table with a value for every state and action, or pass your agent itself to "
                "gridarena.submit(agent)."
            )
        return indices

    return TablePolicy(values, find_rows)


def build_q_table_policy(name: str, values: np.ndarray, setup: Setup) -> Policy:
    parts = list_discrete_components(setup.spaces.parts)
    if parts is None or setup.spaces.has_array_actions:
        raise CheckpointError(
            f"{name} is a NumPy array, but the states or actions of {setup.env} are not discrete: its observations "
            f"are {describe_space(setup.observation_space)}. If it is a Q-table, only your code knows how it is "
            "keyed. Give it as a .py file with class Agent, whose act(observation) looks the action up."
        )
    if values.shape != (shape := (*(part.n for part in parts), setup.action_count)):
        raise CheckpointError(
            f"{name} is a table of shape {format_shape(values.shape)}, and a Q-table for {setup.env} has the shape "
            f"{format_shape(shape)}. It is for another task, or for other arguments of this one."
        )
    return TablePolicy(values, lambda batch: get_state_indices(batch, parts))


def write_action_table(path: Path, states: np.ndarray, actions: np.ndarray, shape: tuple[int, ...]) -> None:
    """Write a Q-table that takes `actions` in `states`, which has a row for each axis. Other states fail the run."""
    values = np.full(shape, -np.inf, np.float32)
    values[*states, actions] = 0
    with path.open("wb") as file:
        np.save(file, values)


def get_state_indices(batch: Batch, parts: list[Discrete]) -> tuple[np.ndarray, ...]:
    columns = (column for rows in batch.parts for column in rows.reshape(len(rows), -1).T)
    return tuple(states.astype(np.int64) - part.start for states, part in zip(columns, parts, strict=True))
