"""Finds a study's checkpoints, and selects each run's final checkpoint and the points of its learning curve."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from gridarena.evaluator.study.naming import (
    NUMBER,
    NamedPath,
    PathFields,
    extract_stage,
    make_layout_error,
    parse_number,
    parse_path,
    remove_match,
    resolve_algorithms,
)
from gridarena.plugins.checkpoint import get_primary_suffix
from gridarena.plugins.errors import OptionError

_OTHER_FILES = re.compile(
    r".*\.(csv|tsv|json|jsonl|ya?ml|toml|txt|md|log|tex|pdf|png|svg|gif|jpe?g|mp4|ipynb|pyc|sh|resume|partial)"
    r"|.*replay_buffer.*|evaluations\.npz|events\.out\..*|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
"""The files that trainers and file managers write beside checkpoints."""
_FIELDS = ("{algorithm}", "{run}", "{task}", "{step}")
_NUMBERED_RUN, _ANY_TEXT = r"(?:(?:seed|run)[-_= ]?)?\d+", "[^/]+"


def find_checkpoints(
    directory: Path, envs: Sequence[str], patterns: Sequence[str] = ()
) -> tuple[list[NamedPath], list[Path]]:
    """Return the checkpoints, also those of other tasks than `envs`, and the files that match none of `patterns`."""
    compiled, default_algorithm = [_PathPattern(pattern) for pattern in patterns], directory.resolve().name
    checkpoints, unmatched = [], []
    for path in sorted(directory.rglob("*")):
        file = path.relative_to(directory)
        is_hidden = any(part.startswith((".", "__")) for part in file.parts)
        if is_hidden or path.is_dir() or _OTHER_FILES.fullmatch(file.name) or get_primary_suffix(file.name):
            continue
        if not compiled:
            env, parts = _extract_task([*file.parent.parts, file.stem], envs)
            checkpoints.append(NamedPath(file, env, parse_path(parts, default_algorithm)))
        elif named := next(filter(None, (regex.parse(file, envs, default_algorithm) for regex in compiled)), None):
            checkpoints.append(named)
        else:
            unmatched.append(file)
    if unmatched and not checkpoints:
        raise OptionError(f"No path in {directory} matches {' or '.join(patterns)}. One is {unmatched[0].as_posix()}.")
    return checkpoints if compiled else resolve_algorithms(checkpoints), unmatched


def get_directory_name(env: str) -> str:
    return env.replace("/", "_")


class _PathPattern:
    """Such as `{algorithm}/*/seed{run}_ep{step}`. It matches a whole relative path, with or without its suffix."""

    def __init__(self, pattern: str) -> None:
        tokens = re.split(r"(\{[^{}]*\}|\*)", pattern.removeprefix("./"))
        self._fields = [token for token in tokens[1::2] if token != "*"]
        for field in self._fields:
            if field not in _FIELDS:
                raise OptionError(f"The pattern {pattern} has {field}. Its fields are {', '.join(_FIELDS)}.")
            if field in ("{task}", "{step}") and self._fields.count(field) > 1:
                raise OptionError(f"The pattern {pattern} has {field} twice. Write * for one of them.")
        # Each pair is a greedy and a lazy regex. A path is ambiguous if they split it differently.
        self._pattern = pattern
        self._regex_pairs = [
            [_compile_tokens(tokens, run, greed) for greed in ("", "?")] for run in (_NUMBERED_RUN, _ANY_TEXT)
        ]

    def _match(self, file: Path) -> re.Match[str] | None:
        for (greedy, lazy), text in product(self._regex_pairs, [file.with_name(file.stem).as_posix(), file.as_posix()]):
            if (match := greedy.fullmatch(text)) and (other := lazy.fullmatch(text)):
                if match.groups() != other.groups():
                    raise OptionError(
                        f"The pattern {self._pattern} splits {text} as {match.groups()} or as {other.groups()}. "
                        "Write out more of the path."
                    )
                return match
        return None

    def parse(self, file: Path, envs: Sequence[str], default_algorithm: str) -> NamedPath | None:
        if not (match := self._match(file)):
            return None
        pairs = list(zip(self._fields, match.groups(), strict=True))
        algorithm, run, task, step = (
            "/".join(dict.fromkeys(value for name, value in pairs if name == field)) for field in _FIELDS
        )
        env, _ = _extract_task([task] if task else [*file.parent.parts, file.stem], envs)
        if task and not env:
            raise OptionError(f"In {file.as_posix()}, {{task}} is {task!r}, which is no task's id.")
        number = re.fullmatch(NUMBER, step, re.IGNORECASE)
        step_count, (stage, _) = parse_number(*number.groups()) if number else None, extract_stage(file.stem)
        return NamedPath(file, env, PathFields(algorithm or default_algorithm, run, step_count, stage))


def _compile_tokens(tokens: Sequence[str], run: str, greed: str) -> re.Pattern[str]:
    text, step = f"({_ANY_TEXT}{greed})", r"(\d+(?:\.\d+[km]|e\d\d?|[km])?)"
    regexes = {"{algorithm}": text, "{task}": text, "{run}": f"({run}{greed})", "{step}": step, "*": f"[^/]*{greed}"}
    return re.compile("".join(regexes.get(token) or re.escape(token) for token in tokens), re.IGNORECASE)


def _extract_task(parts: list[str], envs: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the task that the path names, and the path without that name."""
    if found := _match_task(parts, envs):
        return found
    # Importing Gymnasium is slow, and most directories name only the tasks that were asked for.
    from gridarena.evaluator.envs.factory import list_env_ids

    return _match_task(parts, sorted(list_env_ids(), reverse=True)) or (None, parts)


def _match_task(parts: list[str], envs: Iterable[str]) -> tuple[str, list[str]] | None:
    """A whole part may be a short name, as DoorKey-6x6 is."""
    for env in envs:
        full, short = get_directory_name(env).lower(), re.sub(r"^minigrid-|-v\d+$", "", get_directory_name(env).lower())
        for index, part in enumerate(parts):
            lowered = part.lower()
            match = full in lowered and re.search(rf"(?<![a-z0-9]){re.escape(full)}(?!\d)", lowered)
            if match or lowered in (short, f"minigrid-{short}"):
                remainder = remove_match(part, match) if match else ""
                return env, [name for name in (*parts[:index], remainder, *parts[index + 1 :]) if name]
    return None


class Job(NamedTuple):
    """One checkpoint to score on one task."""

    path: NamedPath
    env: str
    is_final: bool


class FileRole(NamedTuple):
    """How one file's path was parsed."""

    file: str
    algorithm: str
    run: str
    step: int | None
    role: str
    """One of final and curve, or why the file is not used."""


def plan_jobs(paths: Sequence[NamedPath], envs: Sequence[str]) -> list[Job]:
    """A run's final checkpoint is the one without a step, or else the one with the highest."""
    runs: dict[tuple[str, str, str], list[NamedPath]] = defaultdict(list)
    for path in paths:
        for env in envs:
            if path.env in (None, env):
                runs[path.fields.algorithm, env, path.fields.run].append(path)
    jobs = []
    for (_, env, _), run_paths in runs.items():
        by_step: dict[int | None, NamedPath] = {}
        for path in _drop_superseded(run_paths):
            if (first := by_step.setdefault(step := path.fields.step, path)) is not path:
                position = "the end" if step is None else f"step {step:,}"
                raise make_layout_error([first.file, path.file], f"both stand for {position} of one run")
        final_step = None if None in by_step else max(step or 0 for step in by_step)
        jobs += [Job(path, env, is_final=step == final_step) for step, path in by_step.items()]
    return jobs


def list_roles(
    paths: Sequence[NamedPath], unmatched: Sequence[Path], jobs: Sequence[Job], envs: Sequence[str]
) -> list[FileRole]:
    roles = {job.path: "final" if job.is_final else "curve" for job in sorted(jobs, key=lambda job: job.is_final)}
    superseded = "not used: a final checkpoint replaces it"
    rows = [
        FileRole(path.file.as_posix(), *path.fields[:3], roles.get(path, superseded))
        for path in paths
        if path.env in (None, *envs)
    ]
    rows.sort(key=lambda row: (row.algorithm, Path(row.file).parent, row.run, row.step is None, row.step))
    return rows + [FileRole(file.as_posix(), "", "", None, "not used: it matches no pattern") for file in unmatched]


def _drop_superseded(paths: Sequence[NamedPath]) -> list[NamedPath]:
    """A best checkpoint was selected by its score, so it is used only if the run has no final one."""
    others = [path for path in paths if path.fields.stage != "best"]
    if any(path.fields.stage == "final" or path.fields.step is None for path in others):
        return others
    steps = {path.fields.step for path in others}
    return [path for path in paths if path.fields.stage != "best" or path.fields.step not in steps]
