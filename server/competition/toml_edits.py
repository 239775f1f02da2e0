"""Edits keys of a challenge's TOML in place, preserving its other keys, comments and layout.

Only changed keys are written, so keys without a form field and another organiser's concurrent save are kept.
tomlkit is imported on first use, because most commands and all workers never edit a challenge.
"""

import tomllib
from collections.abc import Mapping
from typing import Any

from gridarena.server.spec import normalize_toml

TomlEdits = Mapping[str, Any]
"""New values by key, which is `name` or `table.name`. None removes the key."""


def read_toml_values(source: str) -> dict[str, Any]:
    return flatten_tables(tomllib.loads(normalize_toml(source)))


def flatten_tables(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `document` under the keys of `TomlEdits`."""
    values: dict[str, Any] = {}
    for key, value in document.items():
        values |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return values


def compute_toml_edits(old: str, new: str) -> TomlEdits:
    before, after = read_toml_values(old), read_toml_values(new)
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def apply_toml_edits(source: str, edits: TomlEdits) -> str:
    import tomlkit

    if not edits:
        return source
    document = tomlkit.parse(normalize_toml(source))
    for key, value in edits.items():
        table, _, name = key.partition(".")
        if name and table not in document:
            document[table] = {}
        container: Any = document[table] if name else document
        if value is None:
            container.pop(name or key, None)
        elif isinstance(value, str) and "\n" in value:
            container[name or key] = tomlkit.string(value, multiline=True)
        elif key == "tasks" and value:
            container[key] = _build_tasks_item(container.get(key), value)
        else:
            container[name or key] = value
    return tomlkit.dumps(document)


def _build_tasks_item(current: Any, tasks: list[dict[str, Any]]) -> Any:
    """Keep the form of `current`, because a table that replaces an inline array would capture the keys below it."""
    import tomlkit

    is_inline = isinstance(current, tomlkit.items.Array)
    array: Any = tomlkit.array() if is_inline else tomlkit.aot()
    for task in tasks:
        table = tomlkit.inline_table() if is_inline else tomlkit.table()
        table.update({key: to_inline_table(value) for key, value in task.items()})
        array.append(table)
    return array


def to_inline_table(value: Any) -> Any:
    import tomlkit

    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table
