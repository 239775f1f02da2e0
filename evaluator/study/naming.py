"""The conventions by which paths name an algorithm, a training run and a step. Paths with two readings are rejected."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gridarena.plugins.errors import OptionError

NUMBER = r"(\d+(?:\.\d+(?=[ekm]))?(?:e\d\d?)?)([km](?![a-z]))?"
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6}
_STEP_UNITS = "steps?|timesteps?|frames?", "episodes?|ep|epochs?|iterations?|iters?|updates?|checkpoints?|ckpt"
_START, _END = r"(?<![a-z0-9])(?<!\d\.)", r"(?!\.?\d)"
# In order of precedence. `3step` and `n_steps128` are hyperparameters.
_STEP_PATTERNS = [
    *(
        re.compile(pattern, re.IGNORECASE)
        for units in _STEP_UNITS
        for pattern in (
            rf"{_START}(?<!\bn[-_])(?<!_n[-_])(?:{units})[-_=]?{NUMBER}{_END}",
            rf"{_START}{NUMBER}[-_]?(?!step(?!s))(?:{units})(?![a-z])",
        )
    ),
    re.compile(rf"{_START}(\d+(?:\.\d+)?)([km])(?![a-z0-9])", re.IGNORECASE),
]
# After a word, these may be a hyperparameter as well as a step: planning_steps_5, buffer_10k.
_WEAK_STEP = re.compile(r"[a-z][-_](?:(?:steps|episodes|epochs|updates)[-_=]?\d|[\d.]+[km]$)", re.IGNORECASE)
_UNTRAINED = re.compile(r"(?<![a-z])(?:init|initial|untrained)$", re.IGNORECASE)
_TIMESTAMP = re.compile(
    r"(?<![\d.])(?:20[2-9]\d[-_]?(?:0[1-9]|1[0-2])[-_]?(?:0[1-9]|[12]\d|3[01])(?:[-_T]\d\d[-:]?\d\d(?:[-:]?\d\d)?)?"
    r"|1[6-9](?!\d{4}0000)\d{8})(?!\d|[-_]?steps)"
)
_RUN_MARKER = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:seed|run)[-_= ]?\d+"
_RUN = re.compile(rf"{_RUN_MARKER}(?:[-_/ ]+{_RUN_MARKER})*", re.IGNORECASE)
_STAGE = re.compile(r"(?<![a-z])(?:best|final|last|latest)(?![a-z])", re.IGNORECASE)
_GENERIC_WORDS = {
    *("actor", "agent", "checkpoint", "checkpoints", "ckpt", "model", "models", "net", "network", "policy", "q", "rl"),
    *("saved", "table", "weights"),
}
_STORAGE_DIRECTORY = re.compile(
    r"(saved_|trained_)?(checkpoints|models|logs|outputs|results|runs|weights)", re.IGNORECASE
)
_SEPARATORS = "-_/ ."


class PathFields(NamedTuple):
    algorithm: str
    run: str
    step: int | None
    stage: str = ""
    """One of best and final, or empty."""
    variant: str = ""
    """What tells the algorithm's variants apart, such as a hyperparameter before the run."""
    remainder: str = ""
    """The text after a run that is marked as one, less its step."""


class NamedPath(NamedTuple):
    file: Path
    """Relative to the study's directory."""
    env: str | None
    fields: PathFields


def parse_number(digits: str, multiplier: str | None) -> int:
    return round(float(digits) * _MULTIPLIERS[(multiplier or "").lower()])


def remove_match(text: str, match: re.Match[str]) -> str:
    before, after = text[: match.start()], text[match.end() :]
    separator = "/" if before.endswith("/") or after.startswith("/") else "_"
    return separator.join(filter(None, [before.strip(_SEPARATORS), after.strip(_SEPARATORS)]))


def extract_stage(text: str) -> tuple[str, str]:
    """Return the stage that the text names, and the text without it."""
    stage = ""
    while match := _STAGE.search(text):
        text, stage = remove_match(text, match), "best" if match[0].lower() == "best" else "final"
    return stage, text


def parse_path(parts: Sequence[str], default_algorithm: str) -> PathFields:
    """Read the path of one checkpoint, given without its task and its suffix."""
    while len(parts) > 1 and _STORAGE_DIRECTORY.fullmatch(parts[0]):
        parts = parts[1:]
    # The first directory is a name, whatever it holds: dqn_10steps is an algorithm, and so is best in best/seed0.
    is_named = len(parts) > 1 and (not _STAGE.fullmatch(parts[0]) or _RUN.match(parts[1]))
    directory = f"{parts[0]}/" if is_named else ""
    stage, text = extract_stage("/".join(parts)[len(directory) :])
    text = _UNTRAINED.sub("step0", text)
    if run := _RUN.search(path := directory + text):
        prefix, remainder = (_TIMESTAMP.sub("", segment) for segment in (path[: run.start()], path[run.end() :]))
        algorithm, _, variant = (segment.strip(_SEPARATORS) for segment in prefix.lstrip(_SEPARATORS).partition("/"))
        remainder = _RUN.sub("", remainder).strip(_SEPARATORS)
        if not algorithm:  # As in seed0/sarsa, where the name follows the run.
            name = _extract_step(remainder.partition("/")[0])[1].strip(_SEPARATORS)
            is_name = name.lower() == "q" or (_remove_generic_words(name, "") and not _has_bare_number(name))
            algorithm = name if is_name else default_algorithm
        step, remainder = _extract_step_after_run(remainder, algorithm)
        return PathFields(algorithm, run[0], step, stage, _remove_generic_words(variant, algorithm), remainder)
    step, text = _extract_step(text)
    names = [name for name in (directory + text).split("/") if name]
    if not names or names[0].isdecimal():
        names.insert(0, default_algorithm)
    if len(names) == 1 and (numbered := re.fullmatch(r"(.+?)[-_ ]+(\d+)", names[0])):
        names = list(numbered.groups())
    has_run = len(names) > 1 and _remove_generic_words(names[1], names[0])
    return PathFields(names[0], names[1] if has_run else "", step, stage)


def resolve_algorithms(paths: Sequence[NamedPath]) -> list[NamedPath]:
    """Make an algorithm of each variant where there are several, once the paths are known to have one reading."""
    _check_spellings(paths)
    _check_steps_before_runs(paths)
    groups: dict[tuple[str, str | None], list[NamedPath]] = defaultdict(list)
    for path in paths:
        groups[path.fields.algorithm, path.env].append(path)
    for key, group in groups.items():
        _check_unexplained_text(group)
        groups[key] = _move_remainders_into_variants(group)
        _check_variants(groups[key])
    varied = {name for (name, _), group in groups.items() if len({path.fields.variant for path in group}) > 1}
    return [
        path._replace(fields=path.fields._replace(algorithm=f"{path.fields.algorithm}/{path.fields.variant}"))
        if path.fields.algorithm in varied and path.fields.variant
        else path
        for group in groups.values()
        for path in group
    ]


def make_layout_error(files: Iterable[Path], cause: str) -> OptionError:
    names = " and ".join([file.as_posix() for file in files][:2])
    return OptionError(
        f"The layout is ambiguous: {names} {cause}. Rename them as ALGORITHM/TASK/seed-0/step-1000, or describe the "
        "paths with --pattern (pattern=), writing {algorithm}, {run}, {step}, {task} or * for each part that varies."
    )


def _check_steps_before_runs(paths: Sequence[NamedPath]) -> None:
    groups: dict[tuple[str, str | None], dict[str, Path]] = defaultdict(dict)
    for path in paths:
        name = f"{path.fields.algorithm}/{path.fields.variant}"
        is_directory = path.fields.algorithm in path.file.parent.parts
        searched = path.fields.variant if is_directory else name
        stripped = name.removesuffix(searched) + _extract_step(searched)[1]
        groups[stripped.strip(_SEPARATORS), path.env][name] = path.file
    for files in groups.values():
        _check_single(files, "may be two steps of one algorithm, or two algorithms")


def _check_variants(group: Sequence[NamedPath]) -> None:
    """Variants that repeat each other's seeds are separate algorithms. Others may differ by a date alone."""
    runs = {(path.fields.variant, path.fields.run) for path in group}
    run_counts = Counter(run for _, run in runs)
    if {variant for variant, run in runs if run_counts[run] > 1} != {variant for variant, _ in runs}:
        _check_single(
            {path.fields.variant: path.file for path in group}, "may be runs of one algorithm, or of two algorithms"
        )


def _check_spellings(paths: Sequence[NamedPath]) -> None:
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        groups[re.sub(r"[-_ ]", "_", path.fields.algorithm.lower())][path.fields.algorithm] = path.file
    for files in groups.values():
        _check_single(files, "may be two spellings of one algorithm, or two algorithms")


def _check_unexplained_text(group: Sequence[NamedPath]) -> None:
    _check_single(
        {path.fields.remainder: path.file for path in group if _has_bare_number(path.fields.remainder)},
        "differ in a number that may be a step, a hyperparameter or neither",
    )
    unmarked = {path.fields.run: path.file for path in group if not _RUN.match(path.fields.run)}
    _check_single(
        {run: file for run, file in unmarked.items() if re.fullmatch(r"(\D*[-_ ])?[1-9]\d*00", run)},
        "may be two runs, or two steps of one run",
    )
    # The names of runs differ in a counter, a letter or a time. Words and fractions may be settings.
    _check_single(
        {re.sub(r"(?<![.\d])\d+(?![.\d]|e-)|^[a-zA-Z]$", "", run): file for run, file in unmarked.items() if run},
        "may be runs of one algorithm, or of two algorithms",
    )


def _move_remainders_into_variants(group: list[NamedPath]) -> list[NamedPath]:
    """Text after the run tells variants apart, unless it is only the name of some of each run's checkpoints."""
    remainders: dict[tuple[str, str], set[str]] = defaultdict(set)
    for path in group:
        remainders[path.fields.variant, path.fields.run] |= {path.fields.remainder} - {""}
    positions = {path.fields._replace(remainder="") for path in group}
    has_one_name = (
        len({frozenset(names) for names in remainders.values()}) == 1 and max(map(len, remainders.values())) < 2
    )
    if has_one_name and len(positions) == len(group):
        return group
    runs_by_remainder = {
        frozenset(other.fields.run for other in group if other.fields.remainder == remainder): file
        for remainder, file in {path.fields.remainder: path.file for path in group}.items()
    }
    _check_single(runs_by_remainder, "may be runs of one algorithm, or of two algorithms")
    variants = ("_".join(filter(None, [path.fields.variant, path.fields.remainder])) for path in group)
    return [
        path._replace(fields=path.fields._replace(variant=segment))
        for path, segment in zip(group, variants, strict=True)
    ]


def _check_single(files_by_reading: Mapping[Any, Path], cause: str) -> None:
    if len(files_by_reading) > 1:
        raise make_layout_error(files_by_reading.values(), cause)


def _has_bare_number(remainder: str) -> bool:
    return any(re.fullmatch(NUMBER, word, re.IGNORECASE) for word in remainder.split("_"))


def _extract_step_after_run(text: str, algorithm: str) -> tuple[int | None, str]:
    """Return the step, which may be a bare number here, and the words that are left."""
    step, remainder = _extract_step(text)
    remainder = _remove_generic_words(remainder, algorithm)
    if remainder and _WEAK_STEP.search(text):
        return None, _remove_generic_words(text, algorithm)
    return (int(remainder), "") if step is None and remainder.isdecimal() else (step, remainder)


def _extract_step(text: str) -> tuple[int | None, str]:
    """Return the step that has precedence, and the text without any marked step."""
    steps = []
    for pattern in _STEP_PATTERNS:
        for match in reversed(list(pattern.finditer(text))):
            steps.append(parse_number(*match.groups()))
            text = text[: match.start()] + text[match.end() :]
    return (steps[0], re.sub(r"[-_ ]*(/|^|$)[-_ ]*", r"\1", text)) if steps else (None, text)


def _remove_generic_words(text: str, algorithm: str) -> str:
    ignored = _GENERIC_WORDS | set(re.split(r"[-_ ]", algorithm.lower()))
    words = re.findall(r"(?:\de-\d|[^-_/ ])+", text)
    return "_".join(word for word in words if word.lower() not in ignored)
