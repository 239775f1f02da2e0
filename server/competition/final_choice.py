"""The submission that a team's final rank uses: the one that it chooses, or else its best public one."""

from sqlalchemy import select, update

from gridarena.server.errors import Conflict
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Submission, Team, utc_now


def get_rejection_reason(db: Db, submission: Submission) -> str | None:
    """Return the reason that `submission` cannot be chosen, or None."""
    if not db.scalar(standings.select_eligible(submission.team).where(Submission.id == submission.id)):
        return "Only a scored submission that arrived in time and is not hidden can be chosen."
    if submission.pruned:
        return "Its files are deleted, so it could not be scored again. Upload them again, and choose that submission."
    return None


def choose_submission(db: Db, submission: Submission, *, by_organiser: bool) -> None:
    with db.begin_write():
        _check_deadline(submission, by_organiser)
        if reason := get_rejection_reason(db, submission):
            raise Conflict(reason)
        db.execute(update(Submission).filter_by(team_id=submission.team_id, chosen=True).values(chosen=False))
        submission.chosen, submission.chosen_at = True, utc_now()
        _record_change(db, submission.team, by_organiser, f"Chose submission {submission.id} for")


def withdraw_choice(db: Db, submission: Submission, *, by_organiser: bool) -> None:
    """Revert to the best public submission. A stale request must not undo a later choice."""
    with db.begin_write():
        _check_deadline(submission, by_organiser)
        chosen = db.scalar(select(Submission.id).filter_by(team_id=submission.team_id, chosen=True))
        if chosen not in (None, submission.id):
            raise Conflict(f"The team has since chosen submission {chosen}. Take that choice back on its page.")
        if chosen:
            submission.chosen = False
            _record_change(db, submission.team, by_organiser, "Went back to the best public submission for")


def find_visible_choice(db: Db, team: Team, *, can_view_private: bool) -> int | None:
    """Return the id of the submission that counts. Without `can_view_private`, ignore a failed private run."""
    return standings.find_counting_submission(db, team) if can_view_private else standings.find_final_choice(db, team)


def find_overriding_choice(db: Db, submission: Submission, *, can_view_private: bool) -> int | None:
    """Return the id of the chosen submission, if it counts although `submission` has a higher public score."""
    choice = standings.find_final_choice(db, submission.team)
    if choice is None or choice == submission.id:
        return None
    if choice != find_visible_choice(db, submission.team, can_view_private=can_view_private):
        return None
    query = standings.select_eligible(submission.team).where(Submission.id.in_([choice, submission.id]))
    scores = {submission_id: score for submission_id, _, score in db.execute(query)}
    return choice if submission.id in scores and scores[submission.id] > scores[choice] else None


def _check_deadline(submission: Submission, by_organiser: bool) -> None:
    if not by_organiser:
        deadlines.check_not_closed(submission.challenge, submission.team)


def _record_change(db: Db, team: Team, by_organiser: bool, log_prefix: str) -> None:
    standings.refresh(db, team, ["final"])
    team.challenge.revision += 1  # Even with no entry before or after, the team may now be listed as not ranked.
    if by_organiser:
        db.log(team.challenge, f"{log_prefix} {team.name}", team.member_ids)
