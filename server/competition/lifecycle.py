"""Copies a course for a new term, and deletes courses and challenges."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta

from sqlalchemy import ColumnElement, func, select

from gridarena.server.accounts import auth
from gridarena.server.competition import built_in, challenges, toml_edits
from gridarena.server.competition.pruning import delete_files_after_commit
from gridarena.server.courses import courses, enrolment
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Permissions
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import ApiError, Conflict
from gridarena.server.spec import SLUG_PATTERN, parse_spec
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db, delete_cascading
from gridarena.server.storage.models import Action, Challenge, Course, Submission, Team, User, utc_now

MAX_SHIFT_DAYS = 3660
_DATE_KEYS = ("opens", "freeze", "deadline")


@dataclass(frozen=True)
class CourseDraft:
    """A validated copy of a course. It can be stored once."""

    original_slug: str
    slug: str
    title: str
    drafts: Sequence[challenges.Draft]


def make_course_draft(db: Db, original: Course, slug: str, title: str, shift_days: int) -> CourseDraft:
    """Validate a copy of `original` with shifted dates. It builds suites, so call it before taking the write lock."""
    if abs(shift_days) > MAX_SHIFT_DAYS:
        raise ApiError(f"The shift must be between -{MAX_SHIFT_DAYS} and {MAX_SHIFT_DAYS} days, got {shift_days}.")
    courses.check_new_slug(db, slug)
    drafts, originals = [], courses.list_roster_challenges(db, original)
    new_slugs = _derive_slugs([challenge.slug for challenge in originals], original.slug, slug)
    for challenge in originals:
        edits = {"slug": new_slugs[challenge.slug], "course": slug, "publish_variants": None}
        source = toml_edits.apply_toml_edits(challenge.source, edits | _shift_dates(challenge.source, shift_days))
        try:
            drafts.append(challenges.make_draft(db, source))
        except ApiError as error:
            raise ApiError(f"Cannot copy the challenge {challenge.slug}. {error}") from None
    return CourseDraft(original.slug, slug, title.strip() or slug, drafts)


def store_course_draft(db: Db, copy: CourseDraft, organiser: User | None, plan: Plan) -> Course:
    """Create the course with `organiser` (None for the CLI) as its staff. Call `add_baselines` after the commit."""
    with db.begin_write():
        course = courses.add_course(db, copy.slug, copy.title, organiser)
        plan.added.append(f"The course {course.title} ({course.slug}), without students or submissions")
        for draft in copy.drafts:
            if challenges.find_challenge(db, draft.spec.slug):
                raise Conflict(f"There is already a challenge {draft.spec.slug}. Choose another slug for the course.")
            challenge = challenges.store_draft(db, draft, organiser, Plan())
            plan.added.append(_describe_challenge(challenge))
            if draft.spec.hidden_tasks:
                plan.notes.append(
                    f"The hidden tasks of {challenge.slug} are not published. Replace any that students have seen."
                )
            if draft.spec.deadline and draft.spec.deadline < utc_now():
                plan.notes.append(f"The deadline of {challenge.slug} is in the past, even after the shift.")
        db.log(course, f"Copied the challenges of {copy.original_slug}")
    return course


def _derive_slugs(challenge_slugs: Sequence[str], old_course_slug: str, new_course_slug: str) -> dict[str, str]:
    """Map each original slug to its copy's. Slugs are unique across courses, so each contains its course's slug.

    `new_course_slug` replaces `old_course_slug`. It becomes a prefix where that is absent or two slugs would collide.
    """
    old_course = re.compile(rf"(?<![^-]){old_course_slug}(?![^-])")
    prefixed = {old: f"{new_course_slug}-{old}" for old in challenge_slugs}
    slugs = prefixed | {old: old_course.sub(new_course_slug, old, 1) for old in prefixed if old_course.search(old)}
    while duplicates := {slug for slug, count in Counter(slugs.values()).items() if count > 1}:
        slugs = {old: prefixed[old] if slug in duplicates else slug for old, slug in slugs.items()}
    for slug in slugs.values():
        if not re.fullmatch(SLUG_PATTERN, slug):
            raise ApiError(f"The challenge slug {slug} would exceed 60 characters. Choose a shorter course slug.")
    return slugs


def _shift_dates(source: str, shift_days: int) -> dict[str, date]:
    """Return TOML edits that keep each date's local time across daylight saving changes."""
    spec, edits = parse_spec(source), {}
    for key in _DATE_KEYS:
        if shift_days and (timestamp := getattr(spec, key)):
            shifted = timestamp.astimezone(spec.zone).replace(tzinfo=None) + timedelta(days=shift_days)
            is_date_only = shifted.time() == (time.min if key == "opens" else time.max)
            edits[key] = shifted.date() if is_date_only else shifted
    return edits


def _describe_challenge(challenge: Challenge) -> str:
    spec = challenge.spec
    dates = [
        f"{key} {timestamp.astimezone(spec.zone):%a %Y-%m-%d %H:%M}"
        for key in _DATE_KEYS
        if (timestamp := getattr(spec, key))
    ]
    schedule = f"{', '.join(dates)} ({spec.timezone})" if dates else "no dates"
    return f"The challenge {spec.title} ({spec.slug}), with new private seeds: {schedule}"


def delete_scope(app_context: AppContext, db: Db, scope: Scope, organiser: User | None, plan: Plan) -> None:
    """Delete `scope` with its challenges, teams, submissions and files. `organiser` is None for the CLI."""
    with db.begin_write():
        is_course = isinstance(scope, Course)
        challenges = [scope] if isinstance(scope, Challenge) else courses.list_roster_challenges(db, scope)
        courses.check_parent_not_archived(scope)
        can_delete_submissions = scope.archived and Permissions(db, organiser).is_unrestricted
        user_ids = db.scalars(enrolment.select_enrolled_ids(scope)).all()
        if is_course:
            plan.removed.append(f"the course {scope.slug}, with its roster ({len(user_ids)})")
        for challenge in challenges:
            _check_deletable(db, challenge, can_delete_submissions=can_delete_submissions)
            upload_count = _count_uploads(db, challenge)
            plan.removed.append(f"the challenge {challenge.slug}, with its submissions ({upload_count})")
        plan.warnings.append("A deletion cannot be undone. People keep their accounts.")

        challenge_ids = [challenge.id for challenge in challenges]
        delete_files_after_commit(app_context, db, Submission.challenge_id.in_(challenge_ids))
        db.log(scope, "Deleted the course" if is_course else "Deleted the challenge")
        for deleted in {scope, *challenges}:
            _detach_log(db, deleted)
        scope_id = scope.id
        delete_cascading(db, Challenge, Challenge.id.in_(challenge_ids))
        if is_course:
            delete_cascading(db, Course, Course.id == scope_id)
        auth.revoke_unenrolled_links(db, user_ids)


def _check_deletable(db: Db, challenge: Challenge, *, can_delete_submissions: bool) -> None:
    if challenge.slug in built_in.SLUGS:
        raise Conflict(f"{challenge.slug} is built in, so a restart could create it again. Archive it instead.")
    if not can_delete_submissions and _count_uploads(db, challenge, ~Submission.by_staff):
        raise Conflict(
            f"{challenge.slug} has participants' submissions, which would be lost. Archive it instead. "
            "Only an admin can delete such work, and only after archiving the course or challenge to be deleted."
        )


def _count_uploads(db: Db, challenge: Challenge, *conditions: ColumnElement[bool]) -> int:
    query = select(func.count(Submission.id)).join(Team).where(Team.challenge_id == challenge.id, ~Team.is_baseline)
    return db.scalars(query.where(*conditions)).one()


def _detach_log(db: Db, scope: Scope) -> None:
    """Clear the slug from the scope's log entries, so that an organiser who reuses it cannot read them."""
    column = Action.course if isinstance(scope, Course) else Action.challenge
    for action in db.scalars(select(Action).where(column == scope.slug)).all():
        action.course, action.challenge, action.text = None, None, f"{scope.slug} (deleted): {action.text}"
