"""Links between a course and a platform's course, and the assignments that the platform has for its challenges."""

from collections.abc import Sequence

from sqlalchemy import select

from gridarena.server.courses import courses
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import Conflict
from gridarena.server.lti import services
from gridarena.server.lti.messages import Launch, LineItem
from gridarena.server.storage.database import Db, delete_cascading
from gridarena.server.storage.models import Challenge, Course, LtiAssignment, LtiLink, LtiPlatform
from gridarena.server.text import normalize_line

_MAX_TITLE_LENGTH = 200


def find_link(db: Db, platform: LtiPlatform, launch: Launch) -> LtiLink | None:
    key = {"platform_id": platform.id, "deployment_id": launch.deployment_id, "context_id": launch.context_id}
    return db.scalar(select(LtiLink).filter_by(**key))


def find_course_link(db: Db, course: Course) -> LtiLink | None:
    return db.scalar(select(LtiLink).filter_by(course_id=course.id))


def get_course_link(db: Db, course: Course) -> LtiLink:
    if link := find_course_link(db, course):
        return link
    raise Conflict(f"{course.slug} is not linked to a course in an LMS. Its LMS tab says how to link it.")


def link_course(db: Db, course: Course, platform: LtiPlatform, launch: Launch) -> None:
    """The caller has checked that the user manages `course`, and that `launch` is an instructor's."""
    with db.begin_write():
        courses.check_not_archived(course)
        link, course_link = find_link(db, platform, launch), find_course_link(db, course)
        if link is not course_link:
            raise Conflict(
                f"{course.slug} is linked to {course_link.title}. Unlink it first, or copy it for the new term."
                if course_link
                else "That LMS course is linked to another course here. Its staff can unlink it on their LMS tab."
            )
        if link is None:
            link = LtiLink(course=course, platform=platform, grade_scopes=[])
            link.deployment_id, link.context_id = launch.deployment_id, launch.context_id
            link.title = _format_title(launch.context_title or launch.context_id)
            db.add(link)
            db.flush()
            db.log(course, f"Linked the course to {link.title} in {platform.name}")
        record_launch(db, link, launch)


def unlink_course(db: Db, course: Course, plan: Plan) -> None:
    with db.begin_write():
        if link := find_course_link(db, course):
            plan.removed.append(f"the link to {link.title} in {link.platform.name}")
            plan.warnings.append(
                "Students who came from the LMS are signed out, and no more marks are sent. Accounts and submissions "
                "stay, and so do the marks in the LMS."
            )
            db.log(course, f"Unlinked the course from {link.title}")
            delete_cascading(db, LtiLink, LtiLink.id == link.id)


def find_challenge(db: Db, link: LtiLink, slug: str) -> Challenge | None:
    return db.scalar(select(Challenge).filter_by(slug=slug, course_id=link.course_id))


def list_assignments(db: Db, link: LtiLink) -> Sequence[LtiAssignment]:
    """A challenge that has moved to another course is omitted."""
    query = select(LtiAssignment).filter_by(link_id=link.id).join(Challenge).filter_by(course_id=link.course_id)
    return db.scalars(query.order_by(LtiAssignment.id)).all()


def record_launch(db: Db, link: LtiLink, launch: Launch) -> None:
    """Store the service URLs and the line item of a launch. A platform may send them in only some launches."""
    with db.begin_write():
        if link.course.archived:
            return
        link.title = _format_title(launch.context_title) or link.title
        link.memberships_url = launch.memberships_url or link.memberships_url
        link.line_items_url = launch.line_items_url or link.line_items_url
        link.grade_scopes = launch.grade_scopes or link.grade_scopes
        if launch.line_item_url and not launch.is_deep_linking:
            item = LineItem(url=launch.line_item_url, label=launch.resource_title, tag=launch.challenge_slug)
            _save_assignment(db, link, item)


def refresh_assignments(db: Db, link: LtiLink) -> None:
    """Fetch the platform's line items, to find assignments that nobody has opened and those that were deleted."""
    if not link.line_items_url:
        return
    known_ids = {assignment.line_item_url: assignment.id for assignment in list_assignments(db, link)}
    with services.open_client(db, link.platform) as client:
        items = client.fetch_line_items(link.line_items_url, link.grade_scopes)
    if items is None:
        return
    deleted_ids = [known_ids[url] for url in known_ids.keys() - {item.url for item in items}]
    course = link.course
    with db.begin_write():
        if find_course_link(db, course) is link:
            delete_cascading(db, LtiAssignment, LtiAssignment.id.in_(deleted_ids))
            for item in items:
                _save_assignment(db, link, item)


def _save_assignment(db: Db, link: LtiLink, item: LineItem) -> None:
    """A line item that now belongs to another challenge becomes a new assignment, which needs its own release."""
    if not (challenge := find_challenge(db, link, item.tag)):
        return
    assignment = db.scalar(select(LtiAssignment).filter_by(link_id=link.id, line_item_url=item.url))
    if assignment and assignment.challenge_id != challenge.id:
        delete_cascading(db, LtiAssignment, LtiAssignment.id == assignment.id)
        assignment = None
    assignment = assignment or LtiAssignment(link_id=link.id, challenge_id=challenge.id, line_item_url=item.url)
    assignment.label = _format_title(item.label) or assignment.label or challenge.spec.title
    db.add(assignment)


def _format_title(text: str) -> str:
    return normalize_line(text)[:_MAX_TITLE_LENGTH]
