"""Courses, their staff, and archiving, which makes a course or a challenge read-only."""

import re
from collections.abc import Sequence

from sqlalchemy import select

from gridarena.plugins.errors import suggest_name
from gridarena.server.errors import ApiError, Conflict, NotFound
from gridarena.server.spec import SLUG_PATTERN
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Course, User
from gridarena.server.text import validate_name

Scope = Course | Challenge
"""The unit that an organiser manages."""


def get_roster_scope(scope: Scope) -> Scope:
    """Return the scope that owns the roster, staff and join code: a challenge's course, or else `scope`."""
    return scope.course or scope if isinstance(scope, Challenge) else scope


def get_title(scope: Scope) -> str:
    return scope.title if isinstance(scope, Course) else scope.spec.title


def list_roster_challenges(db: Db, scope: Scope) -> Sequence[Challenge]:
    """Return the challenges that share the roster of `scope`."""
    roster_scope = get_roster_scope(scope)
    if isinstance(roster_scope, Challenge):
        return [roster_scope]
    return db.scalars(select(Challenge).where(Challenge.course_id == roster_scope.id).order_by(Challenge.id)).all()


def can_manage(user: User | None, scope: Scope) -> bool:
    if user is None or not user.is_organiser:
        return False
    roster_scope = get_roster_scope(scope)
    if user.role == "admin":
        return True
    return roster_scope.creator_id == user.id if isinstance(roster_scope, Challenge) else user in roster_scope.staff


def list_managed_courses(db: Db, user: User) -> list[Course]:
    return [course for course in db.scalars(select(Course).order_by(Course.slug)).all() if can_manage(user, course)]


def list_managed_challenges(db: Db, user: User) -> list[Challenge]:
    challenges = db.scalars(select(Challenge).order_by(Challenge.id)).all()
    return [challenge for challenge in challenges if can_manage(user, challenge)]


def find_course(db: Db, slug: str) -> Course | None:
    return db.scalar(select(Course).where(Course.slug == slug))


def get_course(db: Db, slug: str) -> Course:
    if course := find_course(db, slug):
        return course
    hint = suggest_name(slug, db.scalars(select(Course.slug)).all())
    raise NotFound(f"There is no course {slug!r}.{hint} `gridarena admin save-course` makes one.")


def check_new_slug(db: Db, slug: str) -> None:
    if not re.fullmatch(SLUG_PATTERN, slug):
        raise ApiError(f"Invalid slug {slug[:80]!r}. Use up to 60 lowercase letters, digits and dashes: deep-rl-2030.")
    if find_course(db, slug):
        raise Conflict(f"There is already a course {slug}. Choose another slug.")


def add_course(db: Db, slug: str, title: str, creator: User | None) -> Course:
    with db.begin_write():
        check_new_slug(db, slug)
        db.add(course := Course(slug=slug, title=_validate_title(title), staff=[creator] if creator else []))
        db.flush()
        db.log(course, "Created the course")
    return course


def set_title(db: Db, course: Course, title: str) -> None:
    with db.begin_write():
        course.title = _validate_title(title)


def _validate_title(title: str) -> str:
    return validate_name(title, "A course's title", 120)


def add_staff(db: Db, course: Course, user: User) -> None:
    with db.begin_write():
        if not user.is_organiser:
            raise Conflict("That user is a participant. An admin must make them an organiser first, under People.")
        if user not in course.staff:
            course.staff.append(user)
            db.log(course, f"Added {user.name} to the staff", [user.id])


def remove_staff(db: Db, course: Course, user: User) -> None:
    with db.begin_write():
        if user in course.staff:
            course.staff.remove(user)
            db.log(course, f"Took {user.name} off the staff", [user.id])


def check_not_archived(scope: Scope) -> None:
    """Raise Conflict if `scope` or its course is archived."""
    check_parent_not_archived(scope)
    if scope.archived:
        kind = "course" if isinstance(scope, Course) else "challenge"
        raise Conflict(f"The {kind} {scope.slug} is archived, so it is read-only. An organiser can restore it.")


def check_parent_not_archived(scope: Scope) -> None:
    if isinstance(scope, Challenge) and scope.course:
        check_not_archived(scope.course)


def set_archived(db: Db, scope: Scope, *, archived: bool) -> None:
    """A challenge keeps its own flag while its course is archived, so restoring the course is an exact undo."""
    with db.begin_write():
        check_parent_not_archived(scope)
        if scope.archived != archived:
            scope.archived = archived
            db.log(scope, f"{'Archived' if archived else 'Restored'} {scope.slug}")
