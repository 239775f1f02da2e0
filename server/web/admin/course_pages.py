"""The pages of courses: the list, staff, roster and gradebook, and copying, archiving and deleting."""

from functools import partial

from flask import flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from gridarena.server.accounts import auth, details
from gridarena.server.competition import challenges, lifecycle
from gridarena.server.courses import courses, enrolment
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import ApiError, Conflict
from gridarena.server.reports import gradebooks
from gridarena.server.reports.previews import preview_change
from gridarena.server.storage.models import Course
from gridarena.server.text import is_query_match, normalize_line
from gridarena.server.web import context
from gridarena.server.web.admin.blueprint import (
    COURSE,
    admin,
    apply_with_preview,
    get_scope_url,
    is_confirmed,
    route_scopes,
)
from gridarena.server.web.admin.user_pages import load_user
from gridarena.server.web.context import flash_outcome, get_db, redirect_to, require_user
from gridarena.server.web.pages.tables import paginate


@admin.get("/courses")
def list_courses() -> str:
    managed = courses.list_managed_courses(get_db(), require_user())
    rows = [(course, courses.list_roster_challenges(get_db(), course)) for course in managed]
    return render_template("admin/courses.html", courses=rows)


@admin.post("/courses")
def add_course() -> ResponseReturnValue:
    user, slug, title = require_user(), request.form["slug"].strip(), request.form["title"]
    with flash_outcome(), get_db().begin_write():
        course = courses.find_course(get_db(), slug)
        if not (course and user in course.staff and course.title == normalize_line(title)):
            course = courses.add_course(get_db(), slug, title, user)
        return redirect(get_scope_url(course), 303)
    return redirect_to(".list_courses")


@admin.get(COURSE)
def show_course(scope: Course) -> str:
    students = enrolment.list_enrolled_users(get_db(), scope)
    query = request.args.get("find", "")
    page = paginate([user for user in students if is_query_match(query, *details.get_user_details(user))])
    course_challenges = courses.list_roster_challenges(get_db(), scope)
    return render_template("admin/course.html", page=page, student_count=len(students), challenges=course_challenges)


@admin.post(f"{COURSE}/title")
def set_title(scope: Course) -> ResponseReturnValue:
    with flash_outcome("The title is changed."):
        courses.set_title(get_db(), scope, request.form["title"])
    return redirect(get_scope_url(scope), 303)


@admin.post(f"{COURSE}/staff")
def add_staff(scope: Course) -> ResponseReturnValue:
    with flash_outcome("They are on the staff."):
        courses.add_staff(get_db(), scope, auth.get_user(get_db(), request.form["name"]))
    return redirect(get_scope_url(scope), 303)


@admin.post(f"{COURSE}/staff/<int:user_id>/remove")
def remove_staff(scope: Course, user_id: int) -> ResponseReturnValue:
    with flash_outcome("They are off the staff."):
        if user_id == require_user().id and require_user().role != "admin":
            raise Conflict("You would lock yourself out. Ask another of the staff, or an admin, to take you off.")
        courses.remove_staff(get_db(), scope, load_user(user_id))
    return redirect(get_scope_url(scope), 303)


@admin.get(f"{COURSE}/gradebook")
def show_gradebook(scope: Course) -> str:
    gradebook, query = gradebooks.read_gradebook(get_db(), scope, require_user()), request.args.get("find", "")
    matches = [
        user
        for user in gradebook.users
        if is_query_match(
            query, *details.get_user_details(user), *(column.get_team_name(user.id) for column in gradebook.columns)
        )
    ]
    return render_template(
        "admin/gradebook.html", gradebook=gradebook, page=paginate(matches), compute_total=gradebooks.compute_total
    )


@admin.post(f"{COURSE}/weights")
def set_weights(scope: Course) -> ResponseReturnValue:
    """Set only the weights that were edited on the page, so that a stale page reverts no other edit."""

    def change(plan: Plan) -> None:
        for challenge in courses.list_roster_challenges(get_db(), scope):
            weight = request.form.get(f"weight.{challenge.slug}")
            if weight is not None and weight != request.form.get(f"shown.{challenge.slug}"):
                challenges.set_weight(get_db(), challenge, weight, plan)

    url = get_scope_url(scope, "show_gradebook")
    return apply_with_preview(scope, "Change the weights", change, form_url=url, success_url=url)


@admin.post(f"{COURSE}/copy")
def copy_course(scope: Course) -> ResponseReturnValue:
    user, slug, title = require_user(), request.form["new_slug"].strip(), request.form["new_title"]
    back_url = get_scope_url(scope, _anchor="term")
    existing = courses.find_course(get_db(), slug)
    is_repeat = existing and existing is not scope and user in existing.staff and "confirm" in request.form
    if existing and is_repeat and existing.title == (normalize_line(title) or slug):
        return redirect(get_scope_url(existing), 303)
    with flash_outcome():
        draft = lifecycle.make_course_draft(get_db(), scope, slug, title, _parse_shift_days(request.form["shift_days"]))
        preview = preview_change(
            get_db(), [], partial(lifecycle.store_course_draft, get_db(), draft, user), is_confirmed
        )
        if not preview.is_applied:
            return render_template(
                "admin/preview.html", title="Copy for a new term", preview=preview, back_url=back_url
            )
        challenges.add_course_baselines(context.get_app_context(), get_db(), preview.value)
        flash(f"This is the copy of {scope.title}. Import its roster, and add its staff.", "success")
        return redirect(get_scope_url(preview.value), 303)
    return redirect(get_scope_url(scope), 303)


def _parse_shift_days(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ApiError(f"The shift must be a whole number of days, such as 364, got {text[:40]!r}.") from None


@route_scopes("/archive", "POST")
def set_archived(scope: Scope) -> ResponseReturnValue:
    archived = "restore" not in request.form
    with flash_outcome(f"{courses.get_title(scope)} is {'archived' if archived else 'restored'}."):
        courses.set_archived(get_db(), scope, archived=archived)
    return redirect(get_scope_url(scope), 303)


@route_scopes("/delete", "POST")
def delete_scope(scope: Scope) -> ResponseReturnValue:
    roster_scope = courses.get_roster_scope(scope)
    success_url = url_for(".list_courses") if roster_scope is scope else get_scope_url(roster_scope)
    change = partial(lifecycle.delete_scope, context.get_app_context(), get_db(), scope, require_user())
    title = f"Delete {courses.get_title(scope)}"
    return apply_with_preview(
        scope, title, change, form_url=get_scope_url(scope), success_url=success_url, allow_archived=True
    )
