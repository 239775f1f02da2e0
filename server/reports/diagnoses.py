"""Diagnoses and replays of public runs. They are computed on the first request, so they delay no score."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock

from cachetools import LRUCache, cached

from gridarena.evaluator.envs.suite import MAX_SOLVER_STATES
from gridarena.evaluator.results import replay
from gridarena.evaluator.results.diagnosis import QUICK_SEARCH_STATES, Diagnosis, diagnose
from gridarena.evaluator.results.episodes import ActionScores, Episodes
from gridarena.plugins.errors import OptionError, TaskError
from gridarena.server.errors import NotFound, ServiceUnavailable
from gridarena.server.scoring import results
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Run

_WAIT_SECONDS = 2
_analysis_lock = Lock()


@contextmanager
def lock_analysis() -> Iterator[None]:
    """Allow one analysis at a time. It can take seconds, and pages and uploads need the other threads and cores."""
    if not _analysis_lock.acquire(timeout=_WAIT_SECONDS):
        raise ServiceUnavailable("The server is busy with other diagnoses. Try again in a moment.")
    try:
        yield
    except TaskError as error:  # For example, this machine lacks the task's plugin.
        raise ServiceUnavailable(str(error)) from None
    finally:
        _analysis_lock.release()


@cached(LRUCache(512), key=lambda db, run: (run.id, run.ended_at, run.suite.best_return), lock=Lock())
def get_diagnosis(db: Db, run: Run) -> Diagnosis:
    # Once a worker has solved the suite, the diagnosis uses the same optimal return as the leaderboard.
    max_states = QUICK_SEARCH_STATES if run.suite.best_return is None else MAX_SOLVER_STATES
    episodes = _load_recorded_episodes(db, run, with_scores=True)
    with lock_analysis():
        return diagnose(episodes, max_states)


def get_replay(db: Db, run: Run, seed: int, *, with_scores: bool) -> replay.Replay:
    episodes = _load_recorded_episodes(db, run, with_scores=with_scores)
    if seed >= len(episodes) or episodes.actions is None:
        raise NotFound(f"There is no replay of seed {seed}. The public seeds are 0 to {len(episodes) - 1}.")
    try:
        episode_replay = replay.create_replay(episodes, seed)
    except OptionError:
        raise NotFound(f"The replay of seed {seed} was deleted to free space. Only the first seeds have one.") from None
    db.release()
    return episode_replay


def _load_recorded_episodes(db: Db, run: Run, *, with_scores: bool) -> Episodes:
    from gridarena.server.storage.suites import open_suite  # It loads Numba.

    assert not run.suite.private
    scores = ActionScores.from_bytes(run.action_scores) if with_scores and run.action_scores else None
    episodes = replace(results.load_episodes(run), suite=open_suite(db, run.suite), read_scores=lambda: scores)
    db.release()
    return episodes
