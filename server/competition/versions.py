"""Challenge versions. A change to the scoring rules creates a version, on which all submissions are rescored."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import inspect, select, update

from gridarena.server.courses.plan import Plan
from gridarena.server.jobs import run_queue
from gridarena.server.scoring import results, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import (
    UNFINISHED,
    Base,
    Challenge,
    Run,
    Score,
    StoredSuite,
    Submission,
    Team,
    Version,
)

_SEED_DEFINING_KEYS = ("tasks", "public_seeds", "private_seeds", "unseen_layouts")
_CANCELLATION_REASON = "The challenge changed after its files were deleted. Upload it again."


def begin_version(db: Db, challenge: Challenge, suites: list[StoredSuite], plan: Plan) -> None:
    """Create the next version with `suites`, and queue each team's best submission first. Old results are kept."""
    in_challenge = Submission.challenge_id == challenge.id
    unfinished = (Run.state.in_(UNFINISHED), Run.submission_id.in_(select(Submission.id).where(in_challenge)))
    db.execute(update(Run).where(*unfinished).values(state="cancelled"))
    last_score = (Score.submission_id == Submission.id) & (Score.version == challenge.version) & ~Score.private
    rescored = db.scalars(
        select(Submission)
        .outerjoin(Score, last_score)
        .where(in_challenge, Submission.status != "cancelled", ~Submission.pruned)
        .order_by(Submission.team_id, Score.figure.desc().nulls_first())
    ).all()
    challenge.version += 1
    seed_version = _find_seed_version(db, challenge)
    db.add(Version(challenge_id=challenge.id, number=challenge.version, scoring=challenge.spec.get_scoring_rules()))
    for suite in suites:
        suite.challenge_id, suite.version = challenge.id, challenge.version
        if suite.private:
            suite.facts = suite.facts | {"draw": seed_version}
    db.add_all(suites)
    public = [suite for suite in suites if not suite.private and suite.visibility == "open"]
    db.execute(update(Submission).where(in_challenge, Submission.failed_in_private).values(failed_in_private=False))
    for submission in rescored:
        submission.status, submission.error, submission.fault = "queued", None, None
    for _, team_submissions in groupby(rescored, key=lambda submission: submission.team_id):
        run_queue.enqueue(db, list(team_submissions), public, run_queue.BACKGROUND_PRIORITY)
    if rescored:
        seeds = f"with {'new' if seed_version == challenge.version else 'the same'} private seeds"
        final = "and exactly for the final ranks" if challenge.spec.final == "exact" else seeds
        plan.notes.append(
            f"This makes version {challenge.version}. Its {len(rescored)} submissions are scored again, {final}. "
            "Until that is done, the boards and the gradebook are incomplete."
        )
    pruned = db.scalars(select(Submission).where(in_challenge, Submission.pruned).order_by(Submission.id)).all()
    _restore_or_cancel_pruned(db, challenge, pruned, suites, plan)


def _find_seed_version(db: Db, challenge: Challenge) -> int:
    """Return the version whose private seeds the current one reuses, or itself if `_SEED_DEFINING_KEYS` are new."""
    scoring = challenge.spec.get_scoring_rules()
    for version in db.scalars(select(Version).filter_by(challenge_id=challenge.id).order_by(-Version.number)).all():
        if all(version.scoring.get(key, False) == scoring[key] for key in _SEED_DEFINING_KEYS):
            suite = select(StoredSuite).filter_by(challenge_id=challenge.id, version=version.number, private=True)
            return db.scalars(suite.limit(1)).one().seed_version
    return challenge.version


def accept_lost_results(db: Db, team: Team) -> None:
    """Grade the team without its lost results. Undoing the edit that lost them still restores them."""
    with db.begin_write():
        lost = update(Submission).filter_by(team_id=team.id, is_result_lost=True).values(is_result_lost=False)
        if db.scalars(lost.returning(Submission.id)).all():
            message = f"Accepted the result of {team.name} without its deleted submissions"
            db.log(team.challenge, message, team.member_ids)


def _restore_or_cancel_pruned(
    db: Db, challenge: Challenge, submissions: Sequence[Submission], suites: Sequence[StoredSuite], plan: Plan
) -> None:
    """Restore or cancel each of the pruned `submissions`, which cannot be rescored.

    A result is restored from an earlier version with the same scoring, so undoing an edit loses nothing. Call it
    before the standings are refreshed.
    """
    versions = _find_equivalent_versions(db, challenge, suites)
    ever_scored = set(db.scalars(select(Score.submission_id).join(Submission).filter_by(challenge_id=challenge.id)))
    lost_by_team: dict[Team, list[Submission]] = defaultdict(list)
    restored_count = 0
    for submission in submissions:
        if any(_restore_result(db, submission, version, suites) for version in versions):
            restored_count += 1
        elif submission.status != "cancelled":
            run_queue.cancel_submission(db, submission, _CANCELLATION_REASON)
            submission.is_result_lost = submission.id in ever_scored
            if submission.is_result_lost and not submission.hidden and submission.penalty is not None:
                lost_by_team[submission.team].append(submission)
    if restored_count:
        plan.notes.append(f"Submissions with deleted files that get their earlier results back: {restored_count}.")
    plan.warnings += _describe_losses(db, lost_by_team)


def _find_equivalent_versions(db: Db, challenge: Challenge, suites: Sequence[StoredSuite]) -> list[int]:
    """Return the earlier versions with the same rules and episodes as the current one, newest first."""

    def get_key(suite: StoredSuite) -> tuple[int, int | str]:
        return suite.task, suite.seed_version if suite.private else suite.facts["digest"]

    scoring, keys = challenge.spec.get_scoring_rules(), set(map(get_key, suites))
    earlier = select(Version).where(Version.challenge_id == challenge.id, Version.number < challenge.version)
    stored = db.scalars(select(StoredSuite).filter_by(challenge_id=challenge.id)).all()
    return [
        version.number
        for version in db.scalars(earlier.order_by(Version.number.desc()))
        if version.scoring == scoring
        and {get_key(suite) for suite in stored if suite.version == version.number} == keys
    ]


def _restore_result(db: Db, submission: Submission, version: int, suites: Sequence[StoredSuite]) -> bool:
    """Copy its runs and scores from `version` to `suites`. Return False if it had no final outcome there."""
    public_runs = results.get_runs(db, submission.id, version, private=False)
    private_runs = results.get_runs(db, submission.id, version, private=True)
    scores = db.scalars(select(Score).filter_by(submission_id=submission.id, version=version)).all()
    has_failed = any(run.state == "failed" and not run.is_servers_fault for run in private_runs)
    public_failure = next((run for run in public_runs if run.state == "failed" and not run.is_servers_fault), None)
    if not (has_failed or public_failure or any(score.private for score in scores)):
        return False
    suite_by_key = {(suite.private, suite.task): suite for suite in suites}
    for run in (*public_runs, *private_runs):
        db.add(Run(**_read_columns(run) | {"id": None, "suite_id": suite_by_key[run.suite.private, run.suite.task].id}))
    db.add_all(Score(**_read_columns(score) | {"version": submission.challenge.version}) for score in scores)
    submission.failed_in_private, submission.is_result_lost = has_failed, False
    if public_failure:
        run_queue.finish_submission(db, submission, "failed", results.get_team_error(public_failure), "submission")
    else:
        run_queue.finish_submission(db, submission, "scored")
    return True


def _read_columns(row: Base) -> dict[str, Any]:
    return {name: getattr(row, name) for name in inspect(type(row)).columns.keys()}  # noqa: SIM118


def _has_other_candidates(db: Db, team: Team) -> bool:
    """Return whether an eligible submission is queued for the new version, or has had its score restored."""
    candidates = select(Submission.id).filter_by(team_id=team.id, hidden=None).where(Submission.penalty.is_not(None))
    return bool(db.scalar(candidates.where(Submission.status.in_(("queued", "scored"))).limit(1)))


def _describe_losses(db: Db, lost_by_team: dict[Team, list[Submission]]) -> list[str]:
    lines, at_risk = [], []
    for team, lost in sorted(lost_by_team.items(), key=lambda pair: pair[0].key):
        if not team.members or team.disqualified:
            continue
        counted_id = standings.get_entry_submission_id(db, team, "final")
        if counted_id not in {submission.id for submission in lost}:
            at_risk.append(team.name)
        elif _has_other_candidates(db, team):
            lines.append(
                f"{team.name} may lose its result: the files of submission {counted_id}, which counts now, have been "
                "deleted. It keeps one only if another of its submissions ranks first under the new rules."
            )
        else:
            lines.append(f"{team.name} loses its result: the files of submission {counted_id} have been deleted.")
    if at_risk:
        lines.append(
            "These teams have submissions that cannot be scored again, since their files have been deleted. Each "
            f"loses its result if its other submissions fail under the new rules: {', '.join(at_risk)}."
        )
    if lines:
        lines.append("The gradebook stays incomplete for a team that loses its result. Undoing this edit restores it.")
    return lines
