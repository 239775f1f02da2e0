"""The admin blueprint: authorisation by scope, read-only archived scopes, and previews of changes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from apiflask import APIBlueprint
from flask import current_app, flash, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from sqlalchemy import Select, bindparam, select

from gridarena.server.competition import access
from gridarena.server.courses import courses
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Access
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import Forbidden, NotFound
from gridarena.server.reports.previews import Preview, preview_change
from gridarena.server.storage.models import Challenge, Course, Submission
from gridarena.server.web import context
from gridarena.server.web.context import flash_outcome, get_db

admin = APIBlueprint("admin", __name__, url_prefix="/admin", enable_openapi=False)
CHALLENGE, COURSE = "/challenges/<slug>", "/courses/<course>"

_ENDPOINTS_ALLOWED_WHEN_ARCHIVED = {
    f"admin.{view}" for view in ("copy_course", "set_archived", "delete_scope", "add_staff", "remove_staff")
}
# Built once, because every upload runs one of them.
_READ_ONLY = select(Challenge).outerjoin(Course).where(Challenge.archived | Course.archived)
_READ_ONLY_BY_ARGUMENT: dict[str, Select[Any]] = {
    "slug": _READ_ONLY.where(Challenge.slug == bindparam("value")),
    "submission_id": _READ_ONLY.join(Submission).where(Submission.id == bindparam("value")),
    "course": select(Course).where(Course.archived, Course.slug == bindparam("value")),
}


def route_scopes[View: Callable[..., Any]](rule: str, method: str) -> Callable[[View], View]:
    """Register a view under both a challenge and a course."""
    return lambda view: admin.route(CHALLENGE + rule, methods=[method])(
        admin.route(COURSE + rule, methods=[method])(view)
    )


@admin.before_request
def _authorize_request() -> None:
    """Replace the slug argument with an authorised `scope`, so that no view can skip the check."""
    context.require_organiser()
    permissions, arguments = context.get_permissions(), request.view_args or {}
    if "slug" in arguments:
        g.viewer = context.get_viewer(arguments.pop("slug"))
        if permissions.get_access(g.viewer.challenge) < Access.MANAGE:
            raise Forbidden("That is for admins and the staff of this challenge's course or, without one, its creator.")
        g.scope = arguments["scope"] = g.viewer.challenge
    elif "course" in arguments:
        course = courses.find_course(get_db(), arguments.pop("course"))
        if course is None or permissions.get_access(course) < Access.MANAGE:
            raise NotFound("There is no such course, or you are not on its staff.")
        g.scope = arguments["scope"] = course


@admin.before_app_request
def _reject_writes_to_archived() -> None:
    """This applies to every route, including the API's, whose URL names a course, a challenge or a submission."""
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return
    if scope := _find_read_only_scope(request.endpoint, request.view_args or {}):
        # The route itself rejects a user who may not see the scope, without revealing that it exists.
        with suppress(NotFound):
            if isinstance(scope, Challenge):
                access.authorize_challenge_view(get_db(), context.get_current_user(), scope.slug)
            if isinstance(scope, Challenge) or courses.can_manage(context.get_current_user(), scope):
                courses.check_not_archived(scope)


@admin.app_template_global()
def is_read_only_action(action: str) -> bool:
    """Whether a POST to the form's `action` URL would be rejected because its scope is archived."""
    path = unquote(urlsplit(action).path).removeprefix(request.script_root) or request.path
    return _find_read_only_scope(*current_app.url_map.bind("").match(path, "POST")) is not None


def _find_read_only_scope(endpoint: str | None, arguments: Mapping[str, Any]) -> Scope | None:
    if endpoint not in _ENDPOINTS_ALLOWED_WHEN_ARCHIVED:
        for name, value in arguments.items():
            if name in _READ_ONLY_BY_ARGUMENT:
                return get_db().scalar(_READ_ONLY_BY_ARGUMENT[name], {"value": value})
    return None


@admin.context_processor
def _get_template_context() -> dict[str, Any]:
    scope = g.get("scope")
    layouts = {Challenge: "challenge.html", Course: "admin/course_base.html"}
    return {
        "scope": scope,
        "viewer": g.get("viewer"),
        "layout": layouts.get(type(scope), "admin/base.html"),
        "get_scope_url": get_scope_url,
    }


def get_scope_url(scope: Scope | None, view: str = "", **values: Any) -> str:
    """Return the URL of an admin view of `scope`. The default is the page that manages it."""
    if scope is None:
        return url_for(f"admin.{view or 'list_users'}", **values)
    if isinstance(scope, Course):
        return url_for(f"admin.{view or 'show_course'}", course=scope.slug, **values)
    return url_for(f"admin.{view or 'show_challenge'}", slug=scope.slug, **values)


def is_confirmed[T](preview: Preview[T]) -> bool:
    """Whether the form confirms this preview by its digest. A repeat that changes nothing is confirmed too."""
    digest = request.form.get("confirm")
    return digest is not None and (digest == preview.digest or preview.is_noop)


def is_harmless_or_confirmed[T](preview: Preview[T]) -> bool:
    return preview.is_harmless or is_confirmed(preview)


def apply_with_preview(
    scope: Scope | None,
    title: str,
    change: Callable[[Plan], None],
    *,
    form_url: str,
    success_url: str | None = None,
    allow_archived: bool = False,
) -> ResponseReturnValue:
    """Show the preview of `change`, or apply it if the form confirms that preview.

    It redirects to `form_url` after an error, and to `success_url` or the scope's page after success.
    """
    scopes: Sequence[Scope] = [scope] if scope else []
    with flash_outcome():
        preview = preview_change(get_db(), scopes, change, is_confirmed, allow_archived=allow_archived)
        if preview.is_applied or preview.is_noop:
            plan = preview.plan
            lines = plan.changed + [f"Moved {line}" for line in plan.moved]
            lines += [f"Removed {line}" for line in plan.removed]
            flash(f"{'. '.join(lines)[:500] or 'That is already so'}.", "success")
            for warning in plan.warnings if preview.is_noop else ():
                flash(warning, "info")
            return redirect(success_url or get_scope_url(scope), 303)
        return render_template("admin/preview.html", title=title, preview=preview, back_url=form_url)
    return redirect(form_url, 303)
