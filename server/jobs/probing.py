"""The background job that records a scored submission's behaviour on its challenge's secret probes."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cachetools import LRUCache, cached
from sqlalchemy import delete, select

from gridarena.evaluator.evaluation import Entry, list_task_packages
from gridarena.evaluator.sandbox import Limits, Sandbox
from gridarena.evaluator.similarity.behaviour import Behaviour
from gridarena.evaluator.similarity.comparison import is_derived_from
from gridarena.evaluator.similarity.probes import ProbeSet, get_walk_count
from gridarena.evaluator.similarity.recording import record_behaviour
from gridarena.evaluator.suite_limits import build_suite_with_limits
from gridarena.plugins.errors import AgentError, CheckpointError, OptionError
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry
from gridarena.server.jobs import hidden_tasks, leases, run_queue
from gridarena.server.jobs.background import JobContext, JobError, JobKind, Workload
from gridarena.server.jobs.execution import get_limits
from gridarena.server.jobs.plugin_routing import MissingPluginError, check_plugins
from gridarena.server.storage import suites
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Run, StoredBehaviour, StoredSuite, Submission

_MAX_TASKS = 3
_LOAD_ERRORS = (AgentError, CheckpointError, OptionError)


def probe_submission(job: JobContext) -> None:
    db = job.db
    submission = db.get(Submission, int(job.key))
    # Without a sandbox, an agent would share this process's random number generators with a run.
    if submission is None or submission.pruned or job.sandbox is None:
        return
    open_suites = run_queue.get_open_suites(db, submission.challenge)[:_MAX_TASKS]
    query = select(Run).filter_by(submission_id=submission.id, state="scored")
    runs = db.scalars(query.where(Run.suite_id.in_([stored.id for stored in open_suites]))).all()
    with tempfile.TemporaryDirectory(dir=job.app_context.scratch) as scratch:
        digests = {file.name: file.digest for file in submission.files}
        db.release()
        files = {name: job.app_context.store.get_local_path(digest, Path(scratch)) for name, digest in digests.items()}
        rows = [_probe_run(job, run, files) for run in runs]
    with job.begin_write():
        # A new version of the challenge may have begun. Its scoring enqueues this job again.
        if rows and db.scalar(select(Submission.id).filter_by(id=int(job.key))):
            db.execute(delete(StoredBehaviour).filter_by(submission_id=int(job.key)))
            db.add_all(rows)


def _probe_run(job: JobContext, run: Run, files: dict[str, Path]) -> StoredBehaviour:
    """Probe the submission with the reader and the options that scored `run`."""
    db, challenge, summary = job.db, run.submission.challenge, run.summary or {}
    try:
        check_plugins(db, summary["agent"], run.suite.facts["env"])
    except MissingPluginError as error:
        raise JobError(f"This worker lacks the plugin that provides {error}.") from None
    packages = list_task_packages(hidden_tasks.list_importable_tasks(db, challenge.spec))
    entry = Entry(files, summary["agent"], Options.parse(summary["options"]))
    probes = _get_probes(db, run.suite, challenge.secret, "full" if entry.options.view == "full" else None)
    db.release()
    try:
        limits = get_limits(challenge.spec, private=False)
        behaviour, code = record_behaviour(entry, probes, job.sandbox, limits, packages)
    except _LOAD_ERRORS as error:
        # The message is the upload's own text, so it is neither stored nor logged.
        raise JobError(f"The agent could not be loaded ({type(error).__name__}).") from None
    baselines = _probe_baselines(probes, job.sandbox)
    return StoredBehaviour(
        submission_id=run.submission_id,
        task=run.suite.task,
        probe_digest=probes.digest,
        kind=behaviour.kind,
        baseline=next((name for name, baseline in baselines.items() if is_derived_from(behaviour, baseline)), None),
        code_digest=code and code.digest,
        code_node_count=code.node_count if code else 0,
        packed=behaviour.to_bytes(),
    )


@cached(LRUCache(8), key=lambda db, stored, secret, view: (secret, view, stored.facts["digest"]))
def _get_probes(db: Db, stored: StoredSuite, secret: str, view: str | None) -> ProbeSet:
    """The seeds depend only on the secret, so the probes of a task are the same in every version."""
    public = suites.open_suite(db, stored)
    db.release()
    seeds = suites.derive_private_seeds(secret, "probes", get_walk_count(public))
    return ProbeSet.from_suite(build_suite_with_limits(replace(public.task, is_stored=True), seeds), view)


@cached(LRUCache(8), key=lambda probes, sandbox: probes.digest)
def _probe_baselines(probes: ProbeSet, sandbox: Sandbox | None) -> dict[str, Behaviour]:
    """Return the behaviour of each agent's shipped weights, whether or not the challenge lists baselines."""
    baselines = {}
    for name, agent in get_registry().agents.items():
        if path := agent.weights.get(probes.suite.task.env):
            with suppress(*_LOAD_ERRORS):  # The task's arguments have changed its spaces.
                baselines[name] = record_behaviour(Entry({path.name: path}, name), probes, sandbox, Limits())[0]
    return baselines


PROBE_SUBMISSION = JobKind(leases.PROBE_JOB, "Probes for copies", probe_submission, Workload.IDLE, (10, 60, 600))
