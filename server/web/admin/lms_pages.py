"""The LMS pages: an admin's registration of platforms, and a course's link, roster import and marks."""

from collections import Counter
from functools import partial

from flask import flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from gridarena.server.accounts.details import get_user_details
from gridarena.server.courses import courses, enrolment
from gridarena.server.errors import ApiError, NotFound
from gridarena.server.jobs import background_queue
from gridarena.server.lti import identities, keys, launches, links, marks, platforms
from gridarena.server.reports.previews import preview_change
from gridarena.server.storage.models import Challenge, Course
from gridarena.server.text import is_query_match
from gridarena.server.web import context
from gridarena.server.web.admin.blueprint import (
    CHALLENGE,
    COURSE,
    admin,
    apply_with_preview,
    get_scope_url,
    is_confirmed,
)
from gridarena.server.web.admin.roster_pages import RosterForm
from gridarena.server.web.admin.user_pages import load_user
from gridarena.server.web.context import flash_outcome, get_db, redirect_to, require_admin, require_user
from gridarena.server.web.pages.tables import paginate


@admin.get("/lms")
def list_platforms(error: ApiError | None = None) -> str:
    require_admin()
    registered = platforms.list_platforms(get_db())
    return render_template(
        "admin/platforms.html",
        error=error,
        registered=registered,
        signing_key_id=keys.get_signing_key(get_db()).key_id if registered else None,
        install_message=None if platforms.is_extra_installed() else platforms.INSTALL_MESSAGE,
        labels=platforms.FIELD_LABELS,
        optional_fields=platforms.OPTIONAL_FIELDS,
    )


@admin.post("/lms")
def save_platform() -> ResponseReturnValue:
    require_admin()
    try:
        platforms.save_platform(get_db(), request.form, context.get_int_argument("platform") or None)
    except ApiError as error:
        return list_platforms(error), error.status
    flash("The platform is saved.", "success")
    return redirect_to(".list_platforms")


@admin.post("/lms/<int:platform_id>/delete")
def delete_platform(platform_id: int) -> ResponseReturnValue:
    require_admin()
    url, change = url_for(".list_platforms"), partial(platforms.delete_platform, get_db(), platform_id)
    return apply_with_preview(None, "Delete a platform", change, form_url=url, success_url=url)


@admin.post("/lms/keys")
def rotate_keys() -> ResponseReturnValue:
    require_admin()
    keys.rotate_keys(get_db(), request.form.get("key_id", ""))
    flash("The next key now signs.", "success")
    return redirect_to(".list_platforms")


@admin.route("/lms/link", methods=["GET", "POST"])
def link_lms() -> ResponseReturnValue:
    """The ticket shows that the user teaches the platform's course, and the session that they manage this one."""
    platform, launch = launches.load_ticket(get_db(), request.args.get("ticket", ""))
    managed = {course.slug: course for course in courses.list_managed_courses(get_db(), require_user())}
    if request.method == "POST":
        with flash_outcome():
            if not (course := managed.get(request.form.get("course", ""))):
                raise NotFound("There is no such course, or you are not on its staff.")
            links.link_course(get_db(), course, platform, launch)
            next_step = " Return to the LMS, and press Continue." if launch.is_deep_linking else ""
            flash(f"The course is linked.{next_step}", "success")
            return redirect(get_scope_url(course, "show_lms"), 303)
    choices = [item for item in managed.values() if not (item.archived or links.find_course_link(get_db(), item))]
    return render_template("admin/lms_link.html", platform=platform, launch=launch, choices=choices)


@admin.get(f"{COURSE}/lms")
def show_lms(scope: Course) -> str:
    db, query = get_db(), request.args.get("find", "")
    if not (link := links.find_course_link(db, scope)):
        return render_template("admin/lms.html", link=None, has_platforms=bool(platforms.list_platforms(db)))
    assignments = links.list_assignments(db, link)
    student_marks = {(mark.assignment, mark.user): mark for mark in marks.read_marks(db, link, assignments)}
    users = enrolment.list_enrolled_users(db, scope)
    failed_users = {mark.user for mark in student_marks.values() if mark.status == "failed"}
    matches = [user for user in users if is_query_match(query, *get_user_details(user))]
    return render_template(
        "admin/lms.html",
        link=link,
        challenges=courses.list_roster_challenges(db, scope),
        assignments=assignments,
        marks=student_marks,
        status_counts=Counter((mark.assignment, mark.status) for mark in student_marks.values()),
        linked_ids={identity.user_id for identity in identities.list_identities(db, link)},
        page=paginate(sorted(matches, key=lambda user: user not in failed_users)),
        job=background_queue.find_job(db, marks.SEND_MARKS.name, str(link.id)),
    )


@admin.post(f"{COURSE}/lms/unlink")
def unlink_lms(scope: Course) -> ResponseReturnValue:
    url, change = get_scope_url(scope, "show_lms"), partial(links.unlink_course, get_db(), scope)
    return apply_with_preview(scope, "Unlink the course", change, form_url=url, success_url=url)


@admin.post(f"{COURSE}/lms/people/<int:user_id>/unlink")
def unlink_lms_account(scope: Course, user_id: int) -> ResponseReturnValue:
    url = get_scope_url(scope, "show_lms")
    change = partial(identities.delete_identity, get_db(), scope, load_user(user_id))
    return apply_with_preview(scope, "Unlink an LMS account", change, form_url=url, success_url=url)


@admin.post(f"{COURSE}/lms/roster")
def import_lms_roster(scope: Course) -> ResponseReturnValue:
    form, link = RosterForm(request.form), links.get_course_link(get_db(), scope)
    options = form.get_import_options()
    try:
        members = identities.fetch_members(get_db(), link)
        change = partial(identities.import_members, get_db(), scope, members, options, require_user())
        preview = preview_change(get_db(), [scope], change, is_confirmed)
    except ApiError as error:
        return render_template(
            "admin/roster.html", error=error, form=form, preview=None, names_by_line={}
        ), error.status
    if preview.is_applied:
        flash(f"Enrolled {preview.value.user_count} people.", "success")
        return redirect(get_scope_url(scope, "show_lms"), 303)
    names_by_line = options.user_names_by_line
    return render_template("admin/roster.html", error=None, form=form, preview=preview, names_by_line=names_by_line)


@admin.post(f"{CHALLENGE}/lms/release")
def release_lms_marks(scope: Challenge) -> ResponseReturnValue:
    link = marks.get_link(get_db(), scope)
    url = get_scope_url(link.course, "show_lms")
    with flash_outcome():
        if "confirm" not in request.form:
            links.refresh_assignments(get_db(), link)
        change = partial(marks.release_marks, get_db(), scope)
        return apply_with_preview(scope, "Release the marks to the LMS", change, form_url=url, success_url=url)
    return redirect(url, 303)


@admin.post(f"{CHALLENGE}/lms/sending")
def control_lms_sending(scope: Challenge) -> ResponseReturnValue:
    link = marks.get_link(get_db(), scope)
    if "stop" in request.form:
        marks.stop_sending(get_db(), scope)
        flash("No more marks are sent. Those in the LMS stay.", "success")
    else:
        marks.resend_marks(get_db(), scope, include_sent="all" in request.form)
        flash("The marks are queued. Reload this page to see their status.", "success")
    return redirect(get_scope_url(link.course, "show_lms"), 303)
