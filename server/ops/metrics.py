"""The state of the run queue, including private runs, for organisers and for Prometheus."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from sqlalchemy import func, select

from gridarena.server.courses.permissions import Access, Permissions
from gridarena.server.jobs import run_queue
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import UNFINISHED, Challenge, Run, Submission, utc_now

KINDS = {
    run_queue.UPLOAD_PRIORITY: "upload",
    run_queue.BACKGROUND_PRIORITY: "background",
    run_queue.PRIVATE_PRIORITY: "private",
}


def count_unfinished_runs(db: Db) -> dict[tuple[str, str], int]:
    """Return the counts by (kind, state)."""
    query = (
        select(Run.priority, Run.state, func.count()).where(Run.state.in_(UNFINISHED)).group_by(Run.priority, Run.state)
    )
    counts = {(KINDS[priority], state): count for priority, state, count in db.execute(query)}
    return {(kind, state): counts.get((kind, state), 0) for kind in KINDS.values() for state in UNFINISHED}


def render_metrics(db: Db, permissions: Permissions) -> bytes:
    """Every value is read from the database, so all web processes agree. Only managed challenges are labelled."""
    registry = CollectorRegistry()

    def add_gauge(name: str, description: str, *labels: str) -> Gauge:
        return Gauge(name, description, labels, namespace="gridarena", registry=registry)

    runs = add_gauge("runs", "Unfinished runs", "kind", "state")
    for labels, count in count_unfinished_runs(db).items():
        runs.labels(*labels).set(count)
    submissions = add_gauge("submissions", "Submissions", "challenge", "status")
    by_status = select(Challenge.slug, Submission.status, func.count()).join(Submission)
    challenges = db.scalars(select(Challenge))
    managed = {challenge.slug for challenge in challenges if permissions.get_access(challenge) is Access.MANAGE}
    for slug, status, count in db.execute(by_status.group_by(Challenge.slug, Submission.status)):
        if slug in managed:
            submissions.labels(slug, status).set(count)
    workers = add_gauge("workers", "Active workers", "device")
    for device, has_gpu in (("cpu", False), ("gpu", True)):
        workers.labels(device).set(sum(worker.has_gpu == has_gpu for worker in run_queue.get_active_workers(db)))
    oldest = db.scalar(
        select(func.min(Run.created_at)).where(Run.state == "queued", Run.priority == run_queue.UPLOAD_PRIORITY)
    )
    wait = (utc_now() - oldest).total_seconds() if oldest else 0
    add_gauge("oldest_upload_wait_seconds", "How long the oldest queued upload has waited").set(wait)
    return generate_latest(registry)
