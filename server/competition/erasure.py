"""Erases a user's account and submissions. Data that teammates' marks depend on is kept, and anonymised."""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

from sqlalchemy import ColumnElement, or_, select, union, update

from gridarena.server.accounts import auth
from gridarena.server.accounts.details import MentionMatcher
from gridarena.server.competition.pruning import delete_files_after_commit
from gridarena.server.courses import teams
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.moves import SavedChoices
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import Conflict
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db, delete_cascading
from gridarena.server.storage.models import (
    UNFINISHED,
    Action,
    Challenge,
    Course,
    DisqualificationOverride,
    Member,
    Removal,
    Run,
    Standing,
    Student,
    Submission,
    Team,
    User,
)
from gridarena.server.text import normalize_name


def find_scopes(db: Db, user: User) -> list[Scope]:
    """Return the courses and challenges whose results erasing `user` may change."""
    courses = db.scalars(select(Course).join(Student).where(Student.user_id == user.id)).all()
    return [*courses, *_find_participations(db, user, Challenge)]


def erase_user(app_context: AppContext, db: Db, user: User, plan: Plan, *, replace_ambiguous: bool = False) -> None:
    """Erase `user`. After the commit, unused files are deleted from the store and the database is compacted."""
    with db.begin_write():
        if user.role == "admin" and not db.scalar(select(User.id).where(User.role == "admin", User.id != user.id)):
            raise Conflict(f"{user.name} is the only admin. Make someone else an admin first.")
        user_id, redactor = user.id, Redactor(db, user, plan, replace_ambiguous=replace_ambiguous)
        plan.removed.append(f"the account of {user.name}")
        plan.warnings.append("An erasure cannot be undone. Export the person's data first if they have asked for it.")
        _report_unmanaged_scopes(db, user, plan)
        challenges, own_teams = _find_participations(db, user, Challenge), _find_participations(db, user, Team)
        own_team_ids = {team.id for team in own_teams}
        delete_files_after_commit(app_context, db, Submission.team_id.in_(own_team_ids))
        db.call_after_commit(db.compact)

        shared_teams = [team for team in own_teams if _has_other_users(db, team, user)]
        for team in own_teams:
            if team in shared_teams:
                _detach_from_team(db, team, user, redactor.redact, plan)
            else:
                count = len(db.scalars(select(Submission.id).where(Submission.team_id == team.id)).all())
                plan.removed.append(f"their team in {team.challenge.slug}, with its submissions ({count})")
                delete_cascading(db, Team, Team.id == team.id)
        for challenge in challenges:
            _remove_user_id_from_submissions(db, challenge, user)
        _redact_text(db, user, own_team_ids, challenges, redactor)
        for name in redactor.matcher.user_names:
            auth.delete_attempts(db, name)

        delete_cascading(db, User, User.id == user_id)
        for team in shared_teams:
            standings.refresh(db, team)
        for challenge in challenges:
            standings.update_close_time(db, challenge)
        db.log(None, f"Erased the user who is now called {redactor.pseudonym}")


def _find_participations[T: (Challenge, Team)](db: Db, user: User, model: type[T]) -> Sequence[T]:
    """Return the rows of `model` in which `user` is a member, was removed, or has a submission."""
    column = "team_id" if model is Team else "challenge_id"
    ids = union(
        select(getattr(Member, column)).where(Member.user_id == user.id),
        select(getattr(Removal, column)).where(Removal.user_id == user.id),
        select(getattr(Submission, column)).where(build_authorship_filter(user)),
    )
    return db.scalars(select(model).where(model.id.in_(ids)).order_by(model.id)).all()


def build_authorship_filter(user: User) -> ColumnElement[bool]:
    """Return the SQL condition for the submissions that `user` uploaded or owns."""
    return (Submission.user_id == user.id) | (Submission.owner_id == user.id)


def _has_other_users(db: Db, team: Team, user: User) -> bool:
    """Removed members count, because enrolling them again restores their marks."""
    columns = (Member.user_id, Removal.user_id, Submission.user_id, Submission.owner_id)
    user_ids = union(*(select(column).filter_by(team_id=team.id) for column in columns))
    return bool(set(db.scalars(user_ids)) - {user.id, None})


def _detach_from_team(db: Db, team: Team, user: User, redact: Callable[[str], str], plan: Plan) -> None:
    submissions = db.scalars(select(Submission).where(Submission.team_id == team.id).order_by(Submission.id)).all()
    needed_ids, slug = _find_needed_ids(db, team, submissions), team.challenge.slug
    deleted_ids, retained_ids = [], []
    for submission in submissions:
        is_subject = user.id in (submission.user_id, submission.owner_id)
        if submission.owner_id == user.id and submission.id not in needed_ids:
            deleted_ids.append(submission.id)
            continue
        _anonymise_submission(db, submission, redact, plan, is_subject=is_subject)
        if is_subject:
            retained_ids.append(submission.id)
        if submission.owner_id == user.id:
            submission.owner_id = None
    for member in team.members:
        if member.user_id == user.id:
            team.invite_code = teams.generate_code()
            if member.extension:
                team.extension = max(member.extension, team.extension or member.extension)
    if deleted_ids:
        plan.removed.append(f"the submissions to {slug} that were theirs alone ({len(deleted_ids)})")
        delete_cascading(db, Submission, Submission.id.in_(deleted_ids))
    if retained_ids:
        plan.notes.append(
            f"In {slug}, the team {redact(team.name)} keeps these submissions, with the content of their files "
            f"unchanged: {', '.join(map(str, retained_ids))}."
        )


def _find_needed_ids(db: Db, team: Team, submissions: Sequence[Submission]) -> set[int | None]:
    """Return the submissions that determine the team's results, or still can before its final result is settled."""
    ranked = dict(db.execute(select(Standing.board, Standing.submission_id).where(Standing.team_id == team.id)).all())
    pending_ids = {
        submission.id for submission in submissions if submission.status in UNFINISHED or submission.is_result_lost
    }
    if "final" in ranked and not pending_ids:
        return {*ranked.values(), standings.find_final_choice(db, team)}
    return {*pending_ids, *(submission.id for submission in submissions if submission.status == "scored")}


def _anonymise_submission(
    db: Db, submission: Submission, redact: Callable[[str], str], plan: Plan, *, is_subject: bool
) -> None:
    """Redact its file names and messages. The user's own file name and output are discarded, not searched."""
    old_names = [file.name for file in submission.files]
    if len(old_names) == 1:
        new_name = redact(f"checkpoint{PurePosixPath(old_names[0]).suffix}" if is_subject else old_names[0])
        submission.files[0].name = new_name
        if new_name != old_names[0]:
            plan.changed.append(f"The file {old_names[0]} of submission {submission.id} is renamed {new_name}")
    elif any(redact(name) != name for name in old_names) or (is_subject and old_names):
        plan.warnings.append(
            f"Submission {submission.id} keeps the file names {' and '.join(old_names)}, because one file may open "
            "the other by name."
        )

    for number, file in enumerate(submission.attachments, 1):
        if is_subject or redact(file.name) != file.name:
            old_name, suffix = file.name, PurePosixPath(file.name).suffix
            file.name = redact(f"attachment-{file.digest[:8]}-{number}{suffix}")
            plan.changed.append(f"The file {old_name} of submission {submission.id} is renamed {file.name}")
    if submission.attachments and not submission.pruned:
        plan.warnings.append(f"The attachments of submission {submission.id} stay with its team, and may name them.")

    def redact_value(value: Any) -> Any:
        if isinstance(value, list):
            return [redact_value(item) for item in value]
        renamed = value and (value.replace(old_names[0], new_name) if len(old_names) == 1 else value)
        redacted = renamed and redact(renamed)
        line = f"Their details are replaced in the messages and printed output of submission {submission.id}"
        if redacted != renamed and line not in plan.changed:
            plan.changed.append(line)
        return redacted

    submission.error = redact_value(submission.error)
    if submission.question:
        submission.question = submission.question | {"cause": redact_value(submission.question["cause"])}
    for run in db.scalars(select(Run).where(Run.submission_id == submission.id)):
        run.output, run.error = "" if is_subject else redact_value(run.output), redact_value(run.error)
        if run.summary and run.summary.get("notes"):
            run.summary = run.summary | {"notes": redact_value(run.summary["notes"])}


def _remove_user_id_from_submissions(db: Db, challenge: Challenge, user: User) -> None:
    """Replace the user's extension with a team extension on each submission, so that no penalty changes."""
    SavedChoices(db, challenge).delete_choices(user)
    for submission in db.scalars(select(Submission).where(Submission.challenge_id == challenge.id)):
        extensions = dict(submission.extensions)
        if until := extensions.pop(str(user.id), None):
            team_key = deadlines.get_holder_key(submission.team)
            extensions[team_key] = max(until, extensions.get(team_key, until), key=datetime.fromisoformat)
            submission.extensions = extensions


def _report_unmanaged_scopes(db: Db, user: User, plan: Plan) -> None:
    for course in db.scalars(select(Course).where(Course.staff.contains(user)).order_by(Course.slug)).all():
        if course.staff == [user]:
            plan.warnings.append(f"The course {course.slug} is left with no staff, so only admins can manage it.")
        else:
            plan.removed.append(f"{user.name}, from the staff of {course.slug}")
    standalone_slugs = select(Challenge.slug).filter_by(creator_id=user.id, course_id=None)
    for slug in db.scalars(standalone_slugs.order_by(Challenge.slug)):
        plan.warnings.append(f"The challenge {slug} is left with no organiser, so only admins can manage it.")


def _redact_text(
    db: Db, user: User, own_team_ids: set[int], challenges: Sequence[Challenge], redactor: Redactor
) -> None:
    """Redact `challenges`, the courses that `user` studies or teaches in, and the challenges that they created."""
    is_student = Course.id.in_(select(Student.course_id).filter_by(user_id=user.id))
    own_courses = db.scalars(select(Course).where(is_student | Course.staff.contains(user)).order_by(Course.id)).all()
    is_own = or_(
        Challenge.id.in_([challenge.id for challenge in challenges]),
        Challenge.course_id.in_([course.id for course in own_courses]),
        Challenge.creator_id == user.id,
    )
    own_challenges = db.scalars(select(Challenge).where(is_own).order_by(Challenge.id)).all()
    for challenge in own_challenges:
        redactor.redact_challenge(challenge, own_team_ids)
    for course in own_courses:
        redactor.redact_course_roster(course)
    redactor.redact_log({course.slug for course in own_courses}, {challenge.slug for challenge in own_challenges})
    redactor.redact_cancellations()


class Redactor:
    """Replaces the user's identifiers in team names, organisers' reasons and the log, and reports each change.

    Text that references the user, such as their team's name or a log entry about them, is always redacted. Other text
    is searched only in the user's own courses and challenges. There, a match that may be an ordinary word or number is
    reported and left unchanged, unless `replace_ambiguous` is set.
    """

    def __init__(self, db: Db, user: User, plan: Plan, *, replace_ambiguous: bool) -> None:
        self._db, self._user_id, self._plan, self._replace_ambiguous = db, user.id, plan, replace_ambiguous
        self.matcher, self.pseudonym = MentionMatcher(db, user), f"erased-{user.id}"

    def redact(self, text: str) -> str:
        return self.matcher.replace_user(text, self.pseudonym)

    def redact_challenge(self, challenge: Challenge, own_team_ids: Collection[int]) -> None:
        self._redact_team_names(challenge, own_team_ids)
        self._redact_reasons(challenge, own_team_ids)
        if self.matcher.is_mentioned(f"{challenge.spec.title}\n{challenge.spec.description}"):
            self._plan.warnings.append(f"The title or description of {challenge.slug} mentions them. Edit it yourself.")

    def redact_course_roster(self, course: Course) -> None:
        students = self._db.scalars(select(Student).filter_by(course_id=course.id).order_by(Student.id)).all()
        self._redact_roster_teams(students, f"the team names of {course.slug}", set())

    def redact_log(self, course_slugs: Collection[str], challenge_slugs: Collection[str]) -> None:
        for action in self._db.scalars(select(Action).order_by(Action.id)).all():
            if action.actor_id == self._user_id:
                action.actor = self.pseudonym
            is_subject = self._user_id in (action.subject_ids or ())
            is_in_scope = action.course in course_slugs or action.challenge in challenge_slugs
            if is_subject or (is_in_scope and action.subject_ids != []):
                location = f"the log of {action.challenge or action.course or 'the site'}"
                action.text = self._review_text(action.text, location, is_subject=is_subject)

    def redact_cancellations(self) -> None:
        errors = [f"Cancelled by {name}." for name in self.matcher.user_names]
        cancelled = update(Submission).where(Submission.status == "cancelled", Submission.error.in_(errors))
        self._db.execute(cancelled.values(error=f"Cancelled by {self.pseudonym}."))

    def _review_text(self, text: str, location: str, *, is_subject: bool) -> str:
        """Return the text to store, and add any match to the plan."""
        redacted = self.redact(text)
        if redacted == text:
            return text
        if is_subject or self._replace_ambiguous or self.matcher.is_mentioned_unambiguously(text):
            lines, line, result = self._plan.changed, f"In {location}, “{text}” becomes “{redacted}”", redacted
        else:
            lines, line, result = self._plan.warnings, f"In {location}, “{text}” may mean them, and is unchanged.", text
        if line not in lines:
            lines.append(line)
        return result

    def _redact_team_names(self, challenge: Challenge, own_team_ids: Collection[int]) -> None:
        all_teams, location = teams.list_teams(self._db, challenge), f"the team names of {challenge.slug}"
        used_keys = teams.collect_name_keys(all_teams)
        own_keys = {team.key for team in all_teams if team.id in own_team_ids}
        for team in all_teams:
            is_subject = team.id in own_team_ids
            if team.alias and (alias := self._review_text(team.alias, location, is_subject=is_subject)) != team.alias:
                team.alias = teams.make_unique_name(alias, used_keys)
                used_keys.add(normalize_name(team.alias))
                challenge.revision += 1
            if (name := self._review_text(team.name, location, is_subject=is_subject)) != team.name:
                teams.set_unique_name(team, name, used_keys)
        members = self._db.scalars(select(Member).filter_by(challenge_id=challenge.id).order_by(Member.id))
        removals = self._db.scalars(select(Removal).filter_by(challenge_id=challenge.id).order_by(Removal.id))
        self._redact_roster_teams([*members, *removals], location, own_keys)

    def _redact_roster_teams(
        self, entries: Sequence[Member | Removal | Student], location: str, own_keys: set[str]
    ) -> None:
        own_keys = own_keys | {
            normalize_name(entry.roster_team or "") for entry in entries if entry.user_id == self._user_id
        }
        for entry in entries:
            if name := entry.roster_team:
                entry.roster_team = self._review_text(name, location, is_subject=normalize_name(name) in own_keys)

    def _redact_reasons(self, challenge: Challenge, own_team_ids: Collection[int]) -> None:
        location = f"the organisers' reasons in {challenge.slug}"

        def review_reason(reason: str, team_id: int | None) -> str:
            return self._review_text(reason, location, is_subject=team_id in own_team_ids)

        disqualified = select(Team).where(Team.challenge_id == challenge.id, Team.disqualified != "")
        for team in self._db.scalars(disqualified.order_by(Team.id)).all():
            team.disqualified = review_reason(team.disqualified or "", team.id)
        # An override is valid only while its reason equals its team's, so both get the same decision.
        overrides = select(DisqualificationOverride).filter_by(challenge_id=challenge.id)
        for override in self._db.scalars(overrides.order_by(DisqualificationOverride.user_id)).all():
            override.reason = review_reason(override.reason, override.team_id)
        hidden = select(Submission).where(Submission.challenge_id == challenge.id, Submission.hidden != "")
        for submission in self._db.scalars(hidden.order_by(Submission.id)).all():
            submission.hidden = review_reason(submission.hidden or "", submission.team_id)
