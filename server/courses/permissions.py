"""Access control for courses, challenges and accounts. Routes, previews and exports all use `Permissions.get_access`.

Access to an account is an allowlist: it follows from the rosters that the actor manages. An account is on a roster if
it is a course's student, or a challenge's member who is not a guest. A removed member still counts.
tests/server/web/test_isolation.py requests every route as every role, so it covers a new route without being changed.
"""

from collections import defaultdict
from enum import IntEnum
from functools import cached_property

from sqlalchemy import select

from gridarena.server.accounts.details import UserDetails, get_user_details
from gridarena.server.courses import courses
from gridarena.server.courses.courses import Scope
from gridarena.server.errors import NotFound
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Course, Member, Removal, Student, User


class Access(IntEnum):
    """Each level includes the lower ones. A course or a challenge is either NONE or MANAGE."""

    NONE = 0
    NAME = 1
    """Read the account's masked user name: a guest in a managed challenge, or the staff of a managed course."""
    DETAILS = 2
    """Read its user name, email, student ID and full name."""
    MANAGE = 3
    """Edit it and create its password links. Either allows signing in as that user."""


class Permissions:
    """One actor's access. An `actor` of None is the command line, which has full access.

    Rosters are read once, at first use. Create a new instance inside `begin_write()` to authorise a write.
    """

    def __init__(self, db: Db, actor: User | None) -> None:
        self.db, self.actor = db, actor

    @property
    def is_unrestricted(self) -> bool:
        return self.actor is None or self.actor.role == "admin"

    def get_access(self, target: Scope | User) -> Access:
        if self.is_unrestricted:
            return Access.MANAGE
        if not isinstance(target, User):
            return Access.MANAGE if courses.can_manage(self.actor, target) else Access.NONE
        access = self._account_access.get(target.id, Access.NONE)
        if target is self.actor:
            return Access.DETAILS
        return min(access, Access.DETAILS) if target.is_organiser else access

    def can_read_details(self, user: User) -> bool:
        return self.get_access(user) >= Access.DETAILS

    def get_details(self, user: User) -> UserDetails:
        """Return the details of `user`, with empty values for those that the actor may not read."""
        if self.can_read_details(user):
            return get_user_details(user)
        return UserDetails(user.masked_name, "", "", "")

    def get_user(self, user_id: int, min_access: Access = Access.NAME) -> User:
        """Return the user. A missing account and one below `min_access` raise the same NotFound."""
        user = self.db.get(User, user_id)
        if user is None or self.get_access(user) < min_access:
            raise NotFound(f"There is no user {user_id} in the courses and challenges that you manage.")
        return user

    @cached_property
    def rosters_by_user_id(self) -> dict[int, set[Scope]]:
        """The courses, and the challenges without one, whose roster has each account."""
        course_by_id = {course.id: course for course in self.db.scalars(select(Course))}
        roster_scopes = {challenge.id: courses.get_roster_scope(challenge) for challenge in self._challenges}
        rosters: dict[int, set[Scope]] = defaultdict(set)
        for user_id, course_id in self.db.execute(select(Student.user_id, Student.course_id)):
            if course_id in course_by_id:  # Outside `begin_write()`, a course may be created between two queries.
                rosters[user_id].add(course_by_id[course_id])
        for user_id, challenge_id in self._select_memberships(is_guest=False):
            if challenge_id in roster_scopes:
                rosters[user_id].add(roster_scopes[challenge_id])
        return dict(rosters)

    @cached_property
    def _challenges(self) -> list[Challenge]:
        return list(self.db.scalars(select(Challenge)))

    @cached_property
    def _account_access(self) -> dict[int, Access]:
        scopes: list[Scope] = [*self.db.scalars(select(Course)), *self._challenges]
        managed = {scope for scope in scopes if self.get_access(scope) is Access.MANAGE}
        challenge_ids = {scope.id for scope in managed if isinstance(scope, Challenge)}
        access = {user.id: Access.NAME for scope in managed if isinstance(scope, Course) for user in scope.staff}
        for user_id, challenge_id in self._select_memberships(is_guest=True):
            if challenge_id in challenge_ids:
                access[user_id] = Access.NAME
        for user_id, rosters in self.rosters_by_user_id.items():
            if rosters & managed:
                access[user_id] = Access.MANAGE if rosters <= managed else Access.DETAILS
        return access

    def _select_memberships(self, *, is_guest: bool) -> list[tuple[int, int]]:
        """Return (user id, challenge id) for current and removed members."""
        members = select(Member.user_id, Member.challenge_id).where(Member.is_guest == is_guest)
        removals = select(Removal.user_id, Removal.challenge_id).where(Removal.is_guest == is_guest)
        return [(user_id, challenge_id) for user_id, challenge_id in self.db.execute(members.union_all(removals))]
