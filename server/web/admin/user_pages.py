"""The list of users and each user's page. Only admins may set roles, reset passwords, and export or erase data."""

from functools import partial

from flask import Response, flash, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from sqlalchemy import select

from gridarena.server.accounts import auth, details
from gridarena.server.competition import erasure
from gridarena.server.courses import account_edits, courses, enrolment, teams
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Access
from gridarena.server.errors import Conflict, NotFound
from gridarena.server.reports import exports, personal_data
from gridarena.server.reports.previews import preview_change
from gridarena.server.storage.models import ROLES, Challenge, User
from gridarena.server.text import is_query_match, normalize_name
from gridarena.server.web import context, transfers
from gridarena.server.web.admin.blueprint import admin, apply_with_preview, get_scope_url, is_confirmed, route_scopes
from gridarena.server.web.context import (
    flash_outcome,
    get_db,
    get_permissions,
    redirect_to,
    require_admin,
    require_user,
)
from gridarena.server.web.pages.tables import paginate


@admin.get("/people")
def list_users() -> str:
    permissions, query = get_permissions(), request.args.get("find", "")
    access = {user: permissions.get_access(user) for user in get_db().scalars(select(User).order_by(User.key)).all()}
    matches = [
        user
        for user in access
        if access[user] >= Access.DETAILS and is_query_match(query, *details.get_user_details(user))
    ]
    read_only_ids = {user.id for user in matches if access[user] < Access.MANAGE}
    password_link = session.pop("link", None)
    return render_template(
        "admin/users.html",
        page=paginate(matches),
        read_only_ids=read_only_ids,
        roles=ROLES,
        password_link=password_link,
    )


def _redirect_with_link(user: User, secret: str) -> ResponseReturnValue:
    """Show the link after a redirect, so that a reload does not create a new link and revoke this one."""
    session["link"] = (user.name, exports.build_password_link(context.get_public_url(), secret))
    return redirect_to(".list_users")


@admin.post("/people")
def add_user() -> ResponseReturnValue:
    require_admin()
    name, role, email = request.form["name"], request.form["role"], request.form.get("email")
    with flash_outcome(), get_db().begin_write():
        user = auth.find_user(get_db(), name)
        is_repeat = user and (user.role, user.email or "") == (role, normalize_name(email or ""))
        if not user or not is_repeat or user.can_sign_in:
            user = auth.add_user(get_db(), name, role=role, email=email)
        return _redirect_with_link(user, auth.create_password_link(get_db(), user))
    return redirect_to(".list_users")


@admin.post("/people/<int:user_id>/role")
def set_role(user_id: int) -> ResponseReturnValue:
    require_admin()
    with flash_outcome("The role is changed."):
        auth.set_role(get_db(), load_user(user_id), request.form["role"])
    return redirect_to(".list_users")


@admin.post("/people/<int:user_id>/reset")
def reset_password(user_id: int) -> ResponseReturnValue:
    current_user, user = require_admin(), load_user(user_id)
    if user is current_user:
        raise Conflict("Change your own password on your account page.")
    return _redirect_with_link(user, auth.reset_password(get_db(), user))


def load_user(user_id: int) -> User:
    return get_permissions().get_user(user_id)


@admin.get("/people/<int:user_id>")
@route_scopes("/people/<int:user_id>", "GET")
def show_user(user_id: int, scope: Scope | None = None) -> str:
    user = load_user(user_id)
    is_editable = get_permissions().get_access(user) is Access.MANAGE
    if not (user.id in set(get_db().scalars(enrolment.select_enrolled_ids(scope))) if scope else is_editable):
        raise NotFound("That person is not enrolled here, or is not yours to manage.")
    scope_challenges = (
        [scope] if isinstance(scope, Challenge) else courses.list_roster_challenges(get_db(), scope) if scope else []
    )
    return render_template(
        "admin/user.html",
        account=user,
        is_editable=is_editable,
        roster_title=scope and courses.get_title(courses.get_roster_scope(scope)),
        members=[member for challenge in scope_challenges if (member := teams.find_member(get_db(), challenge, user))],
        teams=teams.list_teams(get_db(), scope) if isinstance(scope, Challenge) else [],
    )


@admin.post("/people/<int:user_id>")
@route_scopes("/people/<int:user_id>", "POST")
def edit_user(user_id: int, scope: Scope | None = None) -> ResponseReturnValue:
    user, values = load_user(user_id), [request.form[name] for name in details.UserDetails._fields]
    change = partial(account_edits.edit_details, get_db(), user, values, require_user())
    return apply_with_preview(
        scope, "Edit a person", change, form_url=get_scope_url(scope, "show_user", user_id=user_id)
    )


@route_scopes("/people/<int:user_id>/remove", "POST")
def remove_user(scope: Scope, user_id: int) -> ResponseReturnValue:
    change = partial(enrolment.remove_users, get_db(), scope, [load_user(user_id)])
    return apply_with_preview(
        scope, "Remove a person", change, form_url=get_scope_url(scope, "show_user", user_id=user_id)
    )


@admin.get("/people/<int:user_id>/data.zip")
def export_user(user_id: int) -> Response:
    require_admin()
    write = partial(personal_data.write_personal_data, context.get_app_context(), get_db(), load_user(user_id))
    return transfers.send_archive(write, f"person-{user_id}.zip")


@admin.post("/people/<int:user_id>/erase")
def erase_user(user_id: int) -> ResponseReturnValue:
    current_user, user = require_admin(), load_user(user_id)
    if user is current_user:
        raise Conflict("You cannot erase your own account. Ask another admin, or use `gridarena admin erase-person`.")
    change = partial(erasure.erase_user, context.get_app_context(), get_db(), user)
    preview = preview_change(get_db(), erasure.find_scopes(get_db(), user), change, is_confirmed, allow_archived=True)
    if not preview.is_applied:
        back_url = url_for(".show_user", user_id=user_id)
        return render_template("admin/preview.html", title=f"Erase {user.name}", preview=preview, back_url=back_url)
    flash("The person is erased.", "success")
    return redirect_to(".list_users")
