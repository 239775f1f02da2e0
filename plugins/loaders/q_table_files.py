"""Reads a Q-table for a task with discrete states: an array with a row for each state, or a dict keyed by state.

It may be a `.npy` file or a pickle, alone or as the one table of a dict or an object. Nothing in a pickle is run.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gridarena.plugins.api import Setup
from gridarena.plugins.checkpoint import NPY_MAGIC, Checkpoint, create_damaged_file_error
from gridarena.plugins.errors import CheckpointError
from gridarena.plugins.loaders.allow_lists import TRAILING_DATA, is_allowed_entry, is_table_name, list_unused_paths
from gridarena.plugins.loaders.pickles import OpaqueKey, PickledObject, read_pickle, to_array, to_number
from gridarena.plugins.spaces import Discrete

_MAX_VALUES, _MAX_KEY_LENGTH = 1 << 24, 16
_LAKE_ARGUMENTS = {"map_name": "map_name", "slippery": "is_slippery", "is_slippery": "is_slippery"}
"""FrozenLake's arguments, by their keys in the Hugging Face course's pickle."""
_STATE_COUNT_NAME = re.compile(r"(n|num)_states|state_size")
_IGNORED_NAME = re.compile(r"(action|observation)_space|(training|td)_errors?")
_NEUTRAL_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics")
_CONSTANT_FUNCTIONS = ("zeros", "ones", "full")


class QTableFile(NamedTuple):
    table: np.ndarray | dict[Any, Any]
    metadata: dict[Any, Any]
    """The other entries of the pickled dict, or the other attributes of the object."""
    has_trailing_data: bool
    load_code: str
    """The expression that loads the table, for advice."""


def convert_to_array(
    table: dict[Any, Any], parts: list[Discrete], actions: Discrete
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the values, and whether each state's are known. None if the keys are not observations of the task.

    A state without a row is known only if the file shows that new rows are constant: by the factory of a `defaultdict`,
    or by a row that was created and never updated. The first action is then the greedy one, whatever the constant.
    """
    shape = (*(part.n for part in parts), actions.n)
    keys, has_pair_keys = list(map(_to_key, table)), to_number(next(iter(table.values()))) is not None
    axes = [*parts, actions] if has_pair_keys else parts
    if np.prod(shape, dtype=float) > _MAX_VALUES or any(key is None or len(key) != len(axes) for key in keys):
        return None
    indices = np.array(keys) - [axis.start for axis in axes]
    if indices.min() < 0 or (indices >= shape[: len(axes)]).any():
        return None
    entries = [to_number(entry) if has_pair_keys else _to_row(entry, actions) for entry in table.values()]
    if any(entry is None for entry in entries):
        return None
    factory = _get_factory_name(table)
    if has_pair_keys:
        # Keys (row, column) on a small grid, with actions or state values, would also be in range.
        if not any(isinstance(entry, float) for entry in entries) or indices[:, 0].max() < actions.n:
            return None
        has_default = factory in ("float", "int")
    else:
        has_default = factory in _CONSTANT_FUNCTIONS or bool((np.ptp(np.array(entries, float), axis=1) == 0).any())
    values, is_stored = np.zeros(shape), np.full(shape, has_default)
    values[tuple(indices.T)], is_stored[tuple(indices.T)] = entries, True
    return values, is_stored.all(axis=-1)


def _get_factory_name(table: dict[Any, Any]) -> str | None:
    """Return the name of the builtin or NumPy function that is a `defaultdict`'s factory, alone or in a `partial`."""
    if not isinstance(table, PickledObject) or table.name != "collections.defaultdict" or not table.arguments:
        return None
    factory = table.arguments[0]
    if getattr(factory, "name", "") == "functools.partial":
        # numpy.full could also be given a row of different values.
        function, arguments, keywords = factory.state[:3]
        fill_values = [*arguments[1:2], keywords.get("fill_value", 0)] if function.name.endswith(".full") else []
        factory = function if all(to_number(value) is not None for value in fill_values) else None
    module, _, name = getattr(factory, "name", "").rpartition(".")
    name = "int" if name == "long" else name  # Protocol 2 uses Python 2's names.
    return name if module.partition(".")[0] in ("builtins", "__builtin__", "numpy") else None


def _to_key(key: Any) -> list[int] | None:
    """Return the integers of a key such as `3`, `(14, 10, True)` or `((14, 10, True), 1)`, or None."""
    items = [key.value if isinstance(key, OpaqueKey) else key]
    for _ in range(2):
        if sum(len(item) if isinstance(item, tuple) else 1 for item in items) > _MAX_KEY_LENGTH:
            return None
        items = [inner for item in items for inner in (item if isinstance(item, tuple) else [item])]
    numbers = [number for number in map(to_number, items) if isinstance(number, int) and abs(number) < 2**31]
    return list(map(int, numbers)) if len(numbers) == len(items) else None


def _to_row(entry: Any, actions: Discrete) -> Any:
    """Return the value of each action, or None. A dict must list them in order, since `max` breaks ties by that."""
    if (array := to_array(entry)) is not None:
        return array if array.shape == (actions.n,) else None
    if not isinstance(entry, dict | list | tuple) or len(entry) != actions.n:
        return None
    if isinstance(entry, dict):
        if list(map(_to_key, entry)) != [[actions.start + index] for index in range(actions.n)]:
            return None
        entry = entry.values()
    numbers = list(map(to_number, entry))
    return None if None in numbers else numbers


def read_q_table_file(checkpoint: Checkpoint) -> QTableFile | None:
    is_npy, size = checkpoint.head.startswith(NPY_MAGIC), checkpoint.path.stat().st_size
    if is_npy and b"'|O'" not in checkpoint.head:
        try:
            # Memory-mapped first, so that a header cannot declare more data than the file has.
            mapped = np.load(checkpoint.path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise create_damaged_file_error(checkpoint.name, "NumPy array") from error
        has_trailing_data = mapped.offset + mapped.nbytes < size
        return QTableFile(np.array(mapped), {}, has_trailing_data, "") if _is_array_table(mapped) else None
    if not is_npy and not checkpoint.head.startswith(b"\x80"):
        return None
    with checkpoint.path.open("rb") as file:
        try:
            if is_npy:  # numpy.save pickles a dict after its header, as the one item of an object array.
                file.seek(checkpoint.head.index(b"\n", len(NPY_MAGIC) + 4) + 1)
                (contents,) = read_pickle(file).state[-1]
                load_code = f"numpy.load({checkpoint.name!r}, allow_pickle=True).item()"
            else:
                contents, load_code = read_pickle(file), f'pickle.load(open({checkpoint.name!r}, "rb"))'
            tables = list(_iter_tables(contents))
        except ValueError, TypeError, LookupError, AttributeError:
            return None
        if len(tables) != 1:
            return None
        accessor, table, metadata = tables[0]
        return QTableFile(table, metadata, file.tell() < size, load_code + accessor)


def _iter_tables(contents: Any) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    """Yield each table with the code that selects it from `contents`, and with the entries beside it."""
    is_object = isinstance(contents, PickledObject) and isinstance(contents.state, dict)
    if (table := _to_table(contents)) is not None:
        yield "", table, contents.state if is_object else {}
    elif isinstance(entries := contents.state if is_object else contents, dict):
        for name, value in entries.items():
            if not isinstance(name, str) or is_allowed_entry(name, value) or (table := _to_table(value)) is None:
                continue
            # Any other name could be that of a layer's weights, or of visit counts.
            if is_table_name(name):
                others = {key: item for key, item in entries.items() if key != name}
                yield f".{name:.60}" if is_object else f"[{name!r:.60}]", table, others


def _to_table(value: Any) -> Any:
    if (array := to_array(value)) is not None:
        return array if _is_array_table(array) else None
    if not isinstance(value, dict) or not value:
        return None
    key, entry = next(iter(value.items()))
    if not (numbers := _to_key(key)):
        return None
    is_row = to_array(entry) is not None or type(entry) in (list, tuple) or (isinstance(entry, dict) and bool(entry))
    return value if is_row or (len(numbers) > 1 and to_number(entry) is not None) else None


def _is_array_table(values: np.ndarray) -> bool:
    return values.ndim >= 2 and values.dtype.kind in "iuf"


def list_unused_entries(file: QTableFile, setup: Setup) -> list[str]:
    ignored = [name for name, value in file.metadata.items() if _is_ignored(str(name), value, setup)]
    unused = list_unused_paths(file.metadata, [*ignored, *_LAKE_ARGUMENTS])
    return [*unused, TRAILING_DATA.path] if file.has_trailing_data else unused


def _is_ignored(name: str, value: Any, setup: Setup) -> bool:
    """Whether an agent's attribute is a space, a metric, the list of all actions or an unmodified environment."""
    if name == "actions" and isinstance(value, list | tuple):
        return list(map(to_number, value)) == list(range(setup.action_count))
    if name == "env":
        for _ in _NEUTRAL_WRAPPERS:
            if isinstance(value, PickledObject) and value.name.endswith(_NEUTRAL_WRAPPERS):
                value = value.state.get("env")
        return isinstance(value, PickledObject) and value.name.startswith("gymnasium.envs.")
    return bool(_IGNORED_NAME.fullmatch(name))


def check_training_task(name: str, metadata: dict[Any, Any], setup: Setup) -> None:
    def get_base_name(task: str) -> str:
        return task.rpartition("-v")[0].removesuffix("8x8")

    if isinstance(env_id := metadata.get("env_id"), str) and get_base_name(env_id) != get_base_name(setup.env):
        raise CheckpointError(f"{name} says that it was trained on {env_id:.80}, and the task is {setup.env}.")
    if isinstance(space := setup.observation_space, Discrete):
        for key in filter(_STATE_COUNT_NAME.fullmatch, map(str, metadata)):
            if (count := to_number(metadata[key])) not in (None, 1, space.n):
                raise CheckpointError(f"{name} says that its task has {count} states, and {setup.env} has {space.n}.")
    if get_base_name(setup.env) != "FrozenLake":
        return
    arguments = {"map_name": "8x8" if "8x8" in setup.env else "4x4", "is_slippery": True} | dict(setup.env_kwargs)
    for key, argument in _LAKE_ARGUMENTS.items():
        if isinstance(value := metadata.get(key), str | bool) and str(value) != str(arguments[argument]):
            raise CheckpointError(
                f"{name} says that it was trained with {argument}={value!s:.40}, and this task has "
                f"{argument}={arguments[argument]}. Train it on this task, or score it on its own with "
                f"--env-arg {argument}={value!s:.40}."
            )
