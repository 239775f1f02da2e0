"""Runs a plugin's trainer for one seed or for several, and detects the settings that it ignores."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gridarena.plugins.errors import OptionError, suggest_name
from gridarena.plugins.hooks import AgentSpec, Training

MAX_RUNS = 1000
_MANIFEST_FILE = "trainings.json"


class _MissingSettingError(KeyError):
    pass


class _TrackedSettings(dict[str, Any]):
    """Records the names that are looked up. Iterating reads them all, and `defaults | settings` stays tracked."""

    def __init__(self, values: Mapping[str, Any], read_names: set[str]) -> None:
        super().__init__(values)
        self._read_names = read_names

    def __getitem__(self, name: str) -> Any:
        self._read_names.add(name)
        return super().__getitem__(name)

    def __missing__(self, name: str) -> Any:
        raise _MissingSettingError(name)

    def __contains__(self, name: object) -> bool:
        self._read_names.add(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read_names.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self._read_names.add(name)
        return super().pop(name, *default)

    def setdefault(self, name: str, default: Any = None) -> Any:
        self._read_names.add(name)
        return super().setdefault(name, default)

    def __iter__(self) -> Iterator[str]:
        # With this override, dict(settings) and ** copy through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        self._read_names.update(self)
        return super().items()

    def __ror__(self, defaults: Any) -> Any:
        return _TrackedSettings({**defaults, **dict(super().items())}, self._read_names)


def run_trainer(spec: AgentSpec, training: Training) -> None:
    """Train, and then raise `OptionError` if the trainer has ignored any of `training.settings`."""
    assert spec.train
    read_names: set[str] = set()
    try:
        spec.train(replace(training, settings=_TrackedSettings(training.settings, read_names)))
    except _MissingSettingError as error:
        name = error.args[0]
        provided = ", ".join(training.settings) or "none"
        raise OptionError(
            f"The trainer of {spec.name} needs --set {name}=VALUE. Settings given: {provided}."
        ) from error
    if unread := [name for name in training.settings if name not in read_names]:
        raise OptionError(
            f"The trainer of {spec.name} never read the setting {' or '.join(unread)}, so {training.out.name} "
            f"was trained without it.{suggest_name(unread[0], read_names)} "
            f"It read: {', '.join(sorted(read_names)) or 'none'}."
        )


def train_each_seed(spec: AgentSpec, training: Training, seeds: Sequence[int] | str, name: str | None) -> None:
    """Train once per seed under `training.out`, in the layout that `gridarena study` reads. Skip finished runs."""
    from gridarena.evaluator.study.discovery import get_directory_name

    if isinstance(seeds, str) or not seeds or seeds[MAX_RUNS:] or not all(0 <= seed < 2**63 for seed in seeds):
        raise OptionError(f"--seeds takes 1 to {MAX_RUNS:,} training seeds, none below 0, such as 0:5.")
    if training.out.is_file():
        raise OptionError(f"With --seeds, --out must be a directory, and {training.out} is a file.")
    variants = (training.settings.get(key) for key in ("core", "preset"))
    name = name or "-".join(filter(None, [spec.name, *variants]))
    if Path(name).name != name or name.startswith((".", "__")):
        raise OptionError(f"--name becomes the name of a directory, so it cannot be {name!r}.")
    directory = training.out / name / get_directory_name(training.env)
    config: dict[str, object] = {"agent": spec.name, "env_kwargs": training.env_kwargs, "settings": training.settings}
    suffix = next((path.suffix for path in spec.weights.values()), ".checkpoint")
    for seed in dict.fromkeys(seeds):
        out = directory / f"seed-{seed}{suffix}"
        # Reread the manifest each time: another process may be training other seeds in this directory.
        if seed in (finished := _read_finished_seeds(directory, config)) and out.exists():
            print(f"Seed {seed} is already trained: {out}.", file=sys.stderr)
            continue
        print(f"Training seed {seed}.", file=sys.stderr)
        _write_manifest(directory, config, finished - {seed})
        _hide_abandoned_checkpoint(out)
        try:
            run_trainer(spec, replace(training, seed=seed, out=out))
        except OptionError:
            _hide_abandoned_checkpoint(out)
            raise
        _write_manifest(directory, config, _read_finished_seeds(directory, config) | {seed})
    print(f"Compare the runs with: gridarena study {training.out}", file=sys.stderr)


def _hide_abandoned_checkpoint(out: Path) -> None:
    """Move a checkpoint that cannot be resumed into a hidden directory, so that a study does not count it."""
    if out.exists() and not out.with_name(f"{out.name}.resume").exists():
        hidden_path = out.rename(Path(tempfile.mkdtemp(prefix=".earlier-", dir=out.parent), out.name))
        print(f"Moved the earlier {out.name} to {hidden_path}.", file=sys.stderr)


def _read_finished_seeds(directory: Path, config: dict[str, object]) -> set[int]:
    path = directory / _MANIFEST_FILE
    if not path.exists() or not any(directory.glob("seed-*")):
        return set()
    try:
        manifest = json.loads(path.read_text("utf-8"))
        finished = set(manifest.pop("finished"))
    except ValueError, KeyError:
        raise OptionError(f"{path} is damaged. Delete {directory} to train from the start.") from None
    if manifest != config:
        raise OptionError(
            f"{directory} holds runs of another recipe, {json.dumps(manifest)}, and a study would mix the two. "
            "Give these runs a name of their own with --name."
        )
    return finished


def _write_manifest(directory: Path, config: dict[str, object], finished: set[int]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f".{_MANIFEST_FILE}.{os.getpid()}"
    temporary_path.write_text(json.dumps(config | {"finished": sorted(finished)}), "utf-8")
    temporary_path.replace(directory / _MANIFEST_FILE)
