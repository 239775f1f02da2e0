"""Returns a task's suite: generated, read from the user's cache, or unpacked from stored bytes."""

import hashlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from functools import lru_cache
from itertools import compress, islice

import numpy as np

from gridarena.evaluator.cache import read_cached, write_cached
from gridarena.evaluator.envs.gymnasium.family import GymnasiumFamily
from gridarena.evaluator.envs.minigrid.family import MinigridFamily
from gridarena.evaluator.envs.suite import (
    ALL,
    FORMAT,
    EnumerationError,
    StoredSuite,
    Suite,
    TaskFamily,
    compute_episode_ids,
    get_versions,
)
from gridarena.evaluator.envs.task import Task
from gridarena.plugins.errors import TaskError
from gridarena.plugins.registry import get_registry

MAX_SEEDS = 5_000_000
_VERIFICATION_SEEDS = range(200)
FAMILIES: dict[str, TaskFamily] = {family.name: family for family in (MinigridFamily(), GymnasiumFamily())}
"""A task belongs to the first family that accepts it."""

Seeds = Iterable[int] | str
"""The only valid string is `ALL`."""
SuiteBuilder = Callable[[Task, Iterable[int]], Suite]

MIN_UNSEEN_FRACTION = 0.5
"""Below this, the unseen initial states are the task's rare ones, and a biased sample of it."""
_SAMPLE_SEEDS = range(2**33, 2**33 + 500)


def build_suite(task: Task, seeds: Seeds) -> Suite:
    """Generate a suite without caching it, as private seeds require. Raises `TaskError` for invalid input."""
    # Importing Minigrid takes longer than most evaluations, and a cached suite does not need it.
    from gridarena.evaluator.envs.factory import make_and_reset

    validate_arguments(task)
    if isinstance(seeds := _validate_seeds(seeds), str):
        return _enumerate_suite(build_suite(task, _VERIFICATION_SEEDS))
    env = make_and_reset(task)
    return next(family for family in FAMILIES.values() if family.accepts(env)).generate(task, env, seeds)


def validate_arguments(task: Task) -> None:
    if task.kwargs and not task.is_stored:
        from gridarena.evaluator.envs.validation import check_argument_types

        check_argument_types(task)


def _build_with_layout_check(task: Task, seeds: Seeds) -> Suite:
    if task.kwargs:
        from gridarena.evaluator.envs.minigrid.generation import check_layout_exists

        validate_arguments(task)
        check_layout_exists(task)
    return build_suite(task, seeds)


def load_suite(task: Task, seeds: Seeds, build: Callable[[Task, Seeds], Suite] = _build_with_layout_check) -> Suite:
    """Return the suite from the user's cache, or else call `build`. Raises `TaskError` for invalid input."""
    seeds = _validate_seeds(seeds)
    if not _is_cacheable(task):
        return build(task, seeds)
    versions = get_versions("minigrid", "gymnasium")
    uses_done_actions = bool(os.environ.get("BABYAI_DONE_ACTIONS"))
    is_unchecked = task.is_stored and bool(task.kwargs)
    key = json.dumps([FORMAT, task.env, task.kwargs, is_unchecked, versions, uses_done_actions]).encode()
    key += seeds.encode() if isinstance(seeds, str) else seeds.tobytes()
    name = f"suites/{hashlib.sha256(key).hexdigest()}"
    if content := read_cached(name):
        return _unpack_cached(content)
    suite = build(task, seeds)
    if suite.has_kernel:
        write_cached(name, suite.to_bytes())
    return suite


def unpack_suite(content: bytes) -> Suite:
    """The inverse of `Suite.to_bytes`."""
    with np.load(io.BytesIO(content)) as arrays:
        metadata = json.loads(arrays["facts"].item())
        # Version 0.1.0 had only one family, and did not store its name.
        family = FAMILIES.get(metadata.get("family", MinigridFamily.name))
        if metadata["format"] > FORMAT or not family:
            raise TaskError("This suite was stored by a newer GridArena. Upgrade to open it.")
        task = Task(metadata["task"][0], metadata["task"][1], is_stored=True)
        suite = family.unpack(task, StoredSuite(metadata, arrays))
        return replace(suite, probabilities=arrays.get("probabilities"))


_unpack_cached = lru_cache(4)(unpack_suite)


def _enumerate_suite(sample: Suite) -> Suite:
    try:
        states, probabilities = sample.family.enumerate_initial_states(sample)
    except EnumerationError as reason:
        raise TaskError(f"{sample.task.env} cannot be scored exactly, only on seeds. {reason}") from None
    indices = np.arange(len(states))
    ids = compute_episode_ids(indices)
    return replace(sample, seeds=indices, episode_ids=ids, initial_states=states, probabilities=probabilities)


def _is_cacheable(task: Task) -> bool:
    if task.factory or task.env in get_registry().environments:
        return False
    if "gymnasium" not in sys.modules:
        return True  # The id cannot have been registered again.
    return any(family.is_builtin(task.env) for family in FAMILIES.values())


def _validate_seeds(seeds: Seeds) -> np.ndarray | str:
    if isinstance(seeds, str) and seeds.lower() == ALL:
        return ALL
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise TaskError(f'seeds must be a range or list of integers, such as range(200), or "all", got {seeds!r}.')
    sized = seeds[: MAX_SEEDS + 1] if isinstance(seeds, range) else seeds
    values = sized if isinstance(sized, Sized) else list(islice(sized, MAX_SEEDS + 1))
    if not 0 < len(values) <= MAX_SEEDS:
        raise TaskError(f"Give between 1 and {MAX_SEEDS:,} seeds.")
    array = np.asarray(values if isinstance(values, np.ndarray) else list(values))
    if array.ndim != 1 or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**63:
        raise TaskError("Seeds must be whole numbers from 0 to 2**63 - 1.")
    sorted_seeds = np.sort(array)
    if len(repeated := sorted_seeds[1:][sorted_seeds[1:] == sorted_seeds[:-1]]):
        raise TaskError(f"Seed {repeated[0]} is given twice, which would count its episode twice.")
    return array.astype(np.int64)


def check_has_unseen_states(public: Suite, build: SuiteBuilder) -> None:
    prefix = f"{public.task.env} cannot be kept to unseen layouts."
    if public.initial_states is not None and not public.initial_states.params.is_deterministic:
        raise TaskError(f"{prefix} Its steps are random, so its start is more than a layout.")
    unseen_fraction = 1 - build(public.task, _SAMPLE_SEEDS).find_shared_states(public).mean()
    if unseen_fraction < MIN_UNSEEN_FRACTION:
        raise TaskError(
            f"{prefix} It has too few: {unseen_fraction:.0%} of other episodes begin unlike those of its "
            f"{public.size_label}, and at least {MIN_UNSEEN_FRACTION:.0%} must. "
            "Use fewer public seeds or a larger task."
        )


def build_unseen_suite(public: Suite, candidates: Iterator[int], count: int, build: SuiteBuilder) -> Suite:
    """Return the suite of the first `count` candidate seeds whose initial states do not occur in `public`."""
    seeds: list[int] = []
    while len(seeds) < count and (batch := list(islice(candidates, count))):
        seeds += compress(batch, ~build(public.task, batch).find_shared_states(public))
    if len(seeds) < count:
        raise TaskError(f"{public.task.env} has too few layouts that are not among those of its {public.size_label}.")
    return build(public.task, seeds[:count])
