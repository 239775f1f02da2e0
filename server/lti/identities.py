"""Finds the account of a platform's user, at a launch and in a roster import.

A platform verifies only its subject id. The email, student ID and names that it asserts select an account only among
the participants on the linked course's roster, and an identity opens nothing outside that course.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import select

from gridarena.server.accounts import auth
from gridarena.server.accounts.details import UserDetails, get_user_details, validate_details
from gridarena.server.courses import courses, enrolment
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.rosters import importing
from gridarena.server.courses.rosters.parsing import MAX_ROSTER_ENTRIES, Roster, RosterEntry
from gridarena.server.errors import ApiError, Conflict, Forbidden
from gridarena.server.lti import links, services
from gridarena.server.lti.messages import CourseMember
from gridarena.server.storage.database import Db, delete_cascading
from gridarena.server.storage.models import Course, LtiIdentity, LtiLink, User
from gridarena.server.text import normalize_name, split_words


def list_identities(db: Db, link: LtiLink) -> Sequence[LtiIdentity]:
    return db.scalars(select(LtiIdentity).filter_by(link_id=link.id)).all()


def resolve_student(db: Db, link: LtiLink, member: CourseMember) -> LtiIdentity:
    """Return the identity of a student who has launched. On the first launch, match or create and enrol an account.

    Raises:
        Forbidden: The account is an organiser's, or was removed from the course.
        Conflict: The student may be on the roster under other details, or is new to an archived course.
    """
    with db.begin_write():
        identity = db.scalar(select(LtiIdentity).filter_by(link_id=link.id, subject=member.subject))
        if identity is None:
            courses.check_not_archived(link.course)
            details, user = _get_details(member), _find_returning_users(db, link, [member]).get(member.subject)
            if user is None or user.id not in _get_roster_ids(db, link.course):
                user = _match_student(db, link, details) or user or _create_user(db, member, details)
            db.add(identity := LtiIdentity(link=link, user=user, subject=member.subject))
            db.log(link.course, f"Linked {user.name} to an LMS account at its first launch", [user.id])
        if identity.user.is_organiser:
            raise Forbidden("Your account here is an organiser's, which an LMS cannot open. Sign in with its password.")
        if not db.scalar(enrolment.select_enrolled_ids(link.course).filter_by(user_id=identity.user.id)):
            courses.check_not_archived(link.course)
            enrolment.join_scope(db, link.course, identity.user)
    return identity


def _match_student(db: Db, link: LtiLink, details: UserDetails) -> User | None:
    """Return the student without an identity whom `details` identify, or None if they resemble nobody."""
    linked_ids = select(LtiIdentity.user_id).filter_by(link_id=link.id)
    query = select(User).where(User.id.in_(_get_roster_ids(db, link.course) - set(db.scalars(linked_ids))))
    students = db.scalars(query.filter_by(role="participant")).all()
    for user in students:
        if details.email and details.email in (user.email, not user.self_registered and user.key):
            return user
    similar = [user for user in students if not any(details) or _is_similar(details, user)]
    if len(similar) == 1 and _is_safe_match(details, similar[0]):
        return similar[0]
    if similar:
        raise Conflict(
            "You may already be on this course's roster, but your LMS did not send the same email. Ask your instructor "
            "to import the roster on the course's LMS tab, and then open the assignment again."
        )
    return None


def _has_equal_identifier(details: UserDetails, user: User) -> bool:
    keys, stored = details.normalize(), get_user_details(user).normalize()
    return keys.name == stored.name or (keys.student_id != "" and keys.student_id == stored.student_id)


def _is_similar(details: UserDetails, user: User) -> bool:
    """A student often has two emails, so an equal full name is similar unless the student IDs differ as well."""
    if _has_equal_identifier(details, user):
        return True
    name_words = sorted(split_words(details.full_name))
    has_equal_name = bool(name_words) and name_words == sorted(split_words(user.full_name))
    if details.email and user.email:
        return has_equal_name and not (details.student_id and user.student_id)
    return has_equal_name or details.email.partition("@")[0] == user.key


def _is_safe_match(details: UserDetails, user: User) -> bool:
    """Moodle lets users edit their student ID, so without an equal email only an account not yet in use is matched."""
    keys, stored = details.normalize(), get_user_details(user).normalize()
    pairs = ((keys.email, stored.email), (keys.student_id, stored.student_id))
    has_conflict = any(asserted and known and asserted != known for asserted, known in pairs)
    return _has_equal_identifier(details, user) and not (has_conflict or user.can_sign_in)


def _get_roster_ids(db: Db, course: Course) -> set[int]:
    return {*db.scalars(enrolment.select_enrolled_ids(course)), *enrolment.get_removed_ids(db, course)}


def _find_returning_users(db: Db, link: LtiLink, members: Collection[CourseMember]) -> dict[str, User]:
    """Return, by subject, the participants whom the platform's other courses have identified, and this one has not."""
    query = (
        select(LtiIdentity.subject, User)
        .select_from(LtiIdentity)
        .join(User)
        .join(LtiLink)
        .where(LtiLink.platform_id == link.platform_id, User.role == "participant")
        .where(LtiIdentity.subject.in_([member.subject for member in members]))
        .where(User.id.not_in(select(LtiIdentity.user_id).filter_by(link_id=link.id).correlate(None)))
    )
    subjects_by_user = {user: subject for subject, user in db.execute(query.order_by(LtiIdentity.id))}
    return {subject: user for user, subject in subjects_by_user.items()}


def _create_user(db: Db, member: CourseMember, details: UserDetails) -> User:
    email = "" if details.email and auth.find_user(db, details.email) else details.email
    name = next((name for name in (details.name, email) if name and not auth.find_user(db, name)), None)
    name = name or _generate_name(member)
    while auth.find_user(db, name):
        name += "-2"
    db.add(user := importing.build_user(details._replace(name=name, email=email)))
    db.flush()
    return user


def _generate_name(member: CourseMember) -> str:
    return f"student-{hashlib.sha256(member.subject.encode()).hexdigest()[:8]}"


def _get_details(member: CourseMember) -> UserDetails:
    """An invalid field is left empty, because the organiser cannot correct it here."""
    full_name = member.name or f"{member.given_name} {member.family_name}"
    details = empty = UserDetails("", "", "", "")
    for name, value in zip(empty._fields, (member.user_name, member.email, member.student_id, full_name), strict=True):
        with suppress(ApiError):
            details = details._replace(**{name: getattr(validate_details(*empty._replace(**{name: value})), name)})
    return details


def fetch_members(db: Db, link: LtiLink) -> list[CourseMember]:
    """Return each member once, in an order that does not depend on the platform's."""
    if not link.memberships_url:
        raise Conflict(
            f"{link.platform.name} has not offered Names and Roles. Enable that service for this tool, and open an "
            "assignment once."
        )
    with services.open_client(db, link.platform) as client:
        members = {member.subject: member for member in client.fetch_members(link.memberships_url)}
    return sorted(members.values(), key=lambda member: (normalize_name(member.name), member.subject))


def import_members(
    db: Db,
    course: Course,
    members: Sequence[CourseMember],
    options: importing.ImportOptions,
    organiser: User,
    plan: Plan,
) -> importing.ImportResult:
    """Import the active students among `members` as a roster, and store each one's identity."""
    with db.begin_write():
        link = links.get_course_link(db, course)
        students = _select_students(members, plan)
        identities = {identity.subject: identity for identity in list_identities(db, link)}
        entries = _build_entries(db, link, students, {key: value.user for key, value in identities.items()}, plan)
        roster = Roster(entries, Plan(), is_from_lms=True)
        result = importing.import_roster(db, course, roster, options, organiser, plan)
        users = {students[entry.line - 1].subject: user for entry, user in result.users.items()}
        subjects = {user: subject for subject, user in users.items()}
        for identity in identities.values():
            subject, user = identity.subject, identity.user
            if users.get(subject, user) is not user or subjects.get(user, subject) != subject:
                plan.warnings.append(f"{user.name} loses the link to the LMS account that has opened it until now.")
                delete_cascading(db, LtiIdentity, LtiIdentity.id == identity.id)
        linked_subjects = {identity.subject for identity in list_identities(db, link)}
        for entry, user in result.users.items():
            if (subject := subjects[user]) not in linked_subjects:
                db.add(LtiIdentity(link=link, user=user, subject=subject))
                if entry in result.matched_names:
                    plan.changed.append(f"{user.name} is linked to the LMS account of line {entry.line}")
        return result


def _select_students(members: Sequence[CourseMember], plan: Plan) -> list[CourseMember]:
    active = [member for member in members if member.status in ("", "Active") and not member.is_test_user]
    students = [member for member in active if member.is_student]
    if not 1 <= len(students) <= MAX_ROSTER_ENTRIES:
        raise ApiError(f"The LMS lists {len(students):,} active students. It must list 1 to {MAX_ROSTER_ENTRIES:,}.")
    omitted_count = len(members) - len(students)
    plan.notes.append(
        f"Students in the LMS: {len(students)}. Left out as staff, inactive or test users: {omitted_count}"
    )
    return students


def _build_entries(
    db: Db, link: LtiLink, students: Sequence[CourseMember], linked_users: dict[str, User], plan: Plan
) -> list[RosterEntry]:
    """Number the students from 1. A login that is outside the roster, or that two students assert, is omitted."""
    roster_ids, returning_users = _get_roster_ids(db, link.course), _find_returning_users(db, link, students)
    login_owners = {login: user for user in db.scalars(select(User)) for login in (user.key, user.email) if login}
    all_details = [_get_details(member) for member in students]
    email_counts = Counter(details.email for details in all_details)
    entries = []
    for line, (member, details) in enumerate(zip(students, all_details, strict=True), 1):
        user, owner = linked_users.get(member.subject), login_owners.get(details.email)
        is_on_roster = owner is not None and owner.id in roster_ids and not owner.is_organiser
        if (returning := returning_users.get(member.subject)) and (returning.id in roster_ids or not is_on_roster):
            user = user or returning
        is_owned_elsewhere = owner not in (None, user) and (user is not None or not is_on_roster)
        if details.email and (is_owned_elsewhere or email_counts[details.email] > 1):
            if user is None:
                plan.warnings.append(
                    f"Line {line} is imported without its email {details.email}, which another line or an account "
                    "outside this course has. If that account is this student's, cancel, and enrol it first."
                )
            details = details._replace(email="")
        name_owner = login_owners.get(normalize_name(details.name))
        if user or (name_owner and (name_owner.id not in roster_ids or name_owner.is_organiser)):
            details = details._replace(name="")
        entry = RosterEntry(line, details, None, "", user.id if user else None)
        if not (user or details.name or details.email):
            entry = replace(entry, default_name=_generate_name(member))
        entries.append(entry)
    return entries


def delete_identity(db: Db, course: Course, user: User, plan: Plan) -> None:
    """Undo a wrong match. The identity's sessions and API tokens stop working."""
    with db.begin_write():
        link = links.get_course_link(db, course)
        if identity := db.scalar(select(LtiIdentity).filter_by(link_id=link.id, user_id=user.id)):
            plan.removed.append(f"the link between {user.name} and an LMS account")
            plan.notes.append("The next launch or roster import matches them again. Correct their details first.")
            db.log(course, f"Unlinked {user.name} from an LMS account", [user.id])
            delete_cascading(db, LtiIdentity, LtiIdentity.id == identity.id)
