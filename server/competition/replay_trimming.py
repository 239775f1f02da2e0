"""Deletes most recorded actions of pruned submissions. Every episode's return, length and outcome is kept."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from sqlalchemy import func, select

from gridarena.server.scoring import results
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Run, StoredSuite, Submission

MAX_KEPT_ACTION_BYTES = 256_000


def trim_replays(db: Db, newly_pruned_ids: Collection[int], *, dry_run: bool) -> int:
    """Trim the runs of all pruned submissions, and return the number of bytes freed.

    In a `dry_run`, the submissions in `newly_pruned_ids` are not marked as pruned, and count as if they were.
    """
    query = select(Run.id, func.length(Run.episodes)).join(Submission).join(StoredSuite)
    query = query.where(Submission.pruned | Submission.id.in_(newly_pruned_ids), ~StoredSuite.private)
    freed_bytes = 0
    for run_id, size in db.execute(query.where(func.length(Run.episodes) > MAX_KEPT_ACTION_BYTES)).all():
        episodes = results.load_episodes(run := db.get_one(Run, run_id))
        if episodes.actions is None:
            continue
        archive = replace(episodes, actions=list(_keep_first_seeds(episodes.actions))).to_bytes()
        if len(archive) < size:
            freed_bytes += size - len(archive)
            if not dry_run:
                with db.begin_write():
                    run.episodes = archive
    if freed_bytes and not dry_run:
        with db.begin_write():
            db.log(None, f"Trimmed {freed_bytes / 1e6:.1f} MB of replays of pruned submissions")
    return freed_bytes


def _keep_first_seeds(actions: Sequence[bytes]) -> Iterator[bytes]:
    """The first seeds are an unbiased sample for a diagnosis, which the worst episodes would not be."""
    byte_count = 0
    for content in actions:
        byte_count += len(content)
        yield content if byte_count <= MAX_KEPT_ACTION_BYTES else b""
