"""Builds, stores and loads a challenge's suites. Importing this module loads Numba."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from threading import Condition
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from sqlalchemy import select

from gridarena.evaluator.envs.reference import has_success_criterion
from gridarena.evaluator.envs.suite import ALL, Suite, compute_episode_ids, make_stratified_suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.results.statistics import compute_mean
from gridarena.evaluator.suite_limits import build_suite_with_limits
from gridarena.evaluator.suites import build_unseen_suite, check_has_unseen_states, load_suite, unpack_suite
from gridarena.plugins.errors import TaskError
from gridarena.server.errors import ApiError
from gridarena.server.spec import ChallengeSpec
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, StoredSuite

_CANDIDATES_PER_SEED = 20


def create_suites(spec: ChallengeSpec) -> list[StoredSuite]:
    """Build the public suites, which validates the tasks.

    Workers build the private suites and run the solver on demand, so a new server accepts uploads within seconds.
    """
    stored, build = [], partial(build_suite_with_limits, planned_seeds=max(spec.public_seeds, spec.private_seeds))
    for index, task in enumerate(spec.tasks):
        try:
            public = load_suite(Task(task.env, task.arguments), range(spec.public_seeds), build)
            private_metadata = _plan_private(spec, public)
            if spec.rank_by == "success_rate" and not has_success_criterion(public):
                raise TaskError(
                    f'rank_by = "success_rate" needs a definition of success, and {task.env} has none'
                    f"{f' with the arguments {task.kwargs}' if task.kwargs else ''}. Give the task a "
                    "success_threshold, the lowest return of a successful episode, or rank by another metric."
                )
        except TaskError as error:
            raise ApiError(str(error)) from None
        metric = {"rank_by": spec.rank_by, **task.model_dump(include={"low", "high"}, exclude_none=True)}
        metadata = {"env": task.env, "env_kwargs": task.arguments, "measure": metric, "visibility": task.visibility}
        public_metadata = metadata | _get_metadata(public)
        stored.append(StoredSuite(task=index, private=False, packed=public.to_bytes(), facts=public_metadata))
        stored.append(StoredSuite(task=index, private=True, facts=metadata | private_metadata))
    return stored


def _plan_private(spec: ChallengeSpec, public: Suite) -> dict[str, Any]:
    """Return the metadata from which a worker builds the private suite. Raises `TaskError` if it cannot be built."""
    if spec.final == "exact":
        exhaustive = load_suite(public.task, ALL)
        max_episodes = len(make_stratified_suite(exhaustive).seeds)
        return {"seed_count": len(exhaustive.seeds), "kind": "all", "most_episodes": max_episodes}
    if spec.unseen_layouts:
        check_has_unseen_states(public, build_suite_with_limits)
        return {"seed_count": spec.private_seeds, "kind": "unseen"}
    return {"seed_count": spec.private_seeds}


def derive_private_seeds(secret: str, salt: int | str, count: int) -> list[int]:
    """Derive 63-bit seeds, since a small seed could be recovered from an observation by brute force."""
    stream = hashlib.shake_256(f"{secret} {salt}".encode()).digest(8 * count)
    return list(dict.fromkeys(int.from_bytes(stream[start : start + 8]) >> 1 for start in range(0, len(stream), 8)))


def open_suite(db: Db, stored: StoredSuite) -> Suite:
    if "digest" not in stored.facts:
        metadata, public = stored.facts, open_suite(db, _get_public_suite(db, stored))
        # Both suites of a version must agree on these, even if an earlier release stored the public one.
        inherited = {"return_bounds": public.return_bounds, "reward_threshold": public.reward_threshold}
        built = replace(_build_private(db, stored, public), **inherited)  # type: ignore[arg-type]
        packed = built.to_bytes()
        with db.begin_write():
            if "digest" not in stored.facts:
                stored.packed, stored.facts = packed, metadata | _get_metadata(built)
    return _decode(stored)


def _build_private(db: Db, stored: StoredSuite, public: Suite) -> Suite:
    version, index = stored.seed_version, stored.task
    task, count, kind = public.task, stored.facts["seed_count"], stored.facts.get("kind")
    secret = db.get_one(Challenge, stored.challenge_id).secret
    db.release()
    if kind == "unseen":
        # Each task rejects different seeds, so with a shared stream one seed would appear in several samples.
        candidates = derive_private_seeds(secret, f"{version} task {index}", _CANDIDATES_PER_SEED * count)
        return build_unseen_suite(public, iter(candidates), count, build_suite_with_limits)
    seeds = derive_private_seeds(secret, version, count)
    if kind == "all":
        # Anyone can enumerate the initial states, so an episode's id must not identify one.
        return replace(load_suite(task, ALL), episode_ids=compute_episode_ids(np.array(seeds)))
    return build_suite_with_limits(task, seeds)


def _get_public_suite(db: Db, stored: StoredSuite) -> StoredSuite:
    key = {"challenge_id": stored.challenge_id, "version": stored.version, "task": stored.task, "private": False}
    return db.scalars(select(StoredSuite).filter_by(**key)).one()


@cached(
    LRUCache(32),
    key=lambda stored: json.dumps([stored.private and stored.challenge_id, stored.facts]),
    condition=Condition(),  # Concurrent requests wait for one decoding.
)
def _decode(stored: StoredSuite) -> Suite:
    return unpack_suite(stored.packed or b"")


def record_solver_metrics(db: Db, stored: StoredSuite) -> None:
    """Store `best_return` and `shared_starts` of `stored` and of its task's public suite, unless they are stored."""
    if stored.studied:
        return
    public = _get_public_suite(db, stored)
    if stored is not public:
        record_solver_metrics(db, public)
    suite = open_suite(db, stored)
    is_sampled = stored.private and suite.probabilities is None
    shared_count = suite.count_shared_states(open_suite(db, public)) if is_sampled else None
    db.release()
    optimal = suite.family.compute_optimal_returns(suite)
    with db.begin_write():
        stored.studied, stored.shared_starts = True, shared_count
        stored.best_return = None if optimal is None else compute_mean(optimal, suite.probabilities)
        db.get_one(Challenge, stored.challenge_id).revision += 1


def _get_metadata(suite: Suite) -> dict[str, Any]:
    return {
        "seed_count": len(suite.seeds),
        "digest": suite.digest,
        "versions": suite.versions,
        "return_bounds": suite.return_bounds,
    }
