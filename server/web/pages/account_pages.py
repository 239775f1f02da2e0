"""Signing in by password, link or OpenID Connect; joining with a code; passwords and API tokens.

A form may be submitted twice, and the repeat may find a link consumed, a name taken or a password changed. If its
password authenticates by then, it gets the same response as the first request. The repeat is judged by the current
state because a stored response would contain secrets, and would be wrong once another user had acted.
"""

from contextlib import suppress

from apiflask import APIBlueprint
from flask import current_app, flash, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

from gridarena.server.accounts import auth, oidc
from gridarena.server.accounts.oidc import OidcClient
from gridarena.server.courses import courses, enrolment
from gridarena.server.courses.courses import Scope
from gridarena.server.errors import ApiError, Conflict, Forbidden, NotFound, Unauthorized
from gridarena.server.storage.models import Course, User
from gridarena.server.web import context
from gridarena.server.web.context import (
    flash_outcome,
    get_current_user,
    get_db,
    get_next_url,
    redirect_to,
    require_user,
)

account_pages = APIBlueprint("account", __name__, enable_openapi=False)

_REDIRECT_PATH = "/sign-in/provider"
_MAX_PENDING_LOGINS = 3
"""Several tabs may have a single sign-on pending, and a cookie has a size limit."""
_ENDPOINTS_FORBIDDEN_TO_LTI = {
    f"account.{view}"
    for view in ("join_by_code", "change_password", "begin_provider_link", "link_provider", "unlink_provider")
}


@account_pages.before_request
def _reject_lti_session() -> None:
    """These views would extend the session of an LMS launch beyond its course."""
    if request.endpoint in _ENDPOINTS_FORBIDDEN_TO_LTI and context.is_lti_session():
        raise Forbidden("You came from your LMS, which opens only that course. Sign out, and sign in here directly.")


@account_pages.route("/sign-in", methods=["GET", "POST"])
def sign_in() -> ResponseReturnValue:
    if request.method != "POST":
        return render_template("sign_in.html")
    try:
        context.sign_in(_authenticate_form())
    except ApiError as error:
        return render_template("sign_in.html", error=error), error.status
    return redirect(get_next_url(), 303)


@account_pages.post("/sign-out")
def sign_out() -> ResponseReturnValue:
    context.sign_out()
    return redirect_to("challenge.show_home")


@account_pages.get("/link/<secret>")
def sign_in_by_link(secret: str) -> ResponseReturnValue:
    context.sign_in(auth.consume_link(get_db(), secret, "sign-in"))
    flash("You are signed in. That link works only once, so set a password here for next time.", "info")
    return redirect(url_for(".show_profile"))


@account_pages.route("/password/<secret>", methods=["GET", "POST"])
def set_password(secret: str) -> ResponseReturnValue:
    """A GET does not consume the link, because mail scanners follow links."""
    try:
        invited_user = auth.get_link_token(get_db(), secret, "password").user
        if request.method != "POST":
            return render_template("password.html", invited_user=invited_user)
        try:
            password_hash = auth.hash_password(request.form["password"])
        except ApiError as error:
            return render_template("password.html", invited_user=invited_user, error=error), error.status
        with get_db().begin_write():
            auth.set_password(get_db(), auth.consume_link(get_db(), secret, "password"), password_hash)
    except NotFound as error:
        invited_user = _authenticate_form_or_raise(error)
    context.sign_in(invited_user)
    flash("Your password is set.", "success")
    return redirect_to("challenge.show_home")


@account_pages.route("/join", methods=["GET", "POST"])
def join_by_code() -> ResponseReturnValue:
    """Enrol the user by a join code. This is the only way to register an account oneself."""
    if request.method != "POST":
        return render_template("join.html")
    try:
        # Rate-limited per browser, because a whole class may share one IP address.
        target = f"join from {context.get_browser_id()}"
        with auth.limit_failed_attempts(get_db(), context.get_client_address(), target):
            scope = enrolment.get_scope_by_join_code(get_db(), request.form["code"])
        courses.check_not_archived(scope)
        if user := get_current_user():
            enrolment.join_scope(get_db(), scope, user)
        else:
            context.sign_in(_register_user(scope))
    except ApiError as error:
        return render_template("join.html", error=error), error.status
    if isinstance(scope, Course):
        flash(f"You are enrolled in {scope.title}.", "success")
        return redirect_to("challenge.show_home")
    return redirect_to("challenge.show_team", slug=scope.slug)


def _register_user(scope: Scope) -> User:
    password_hash = auth.hash_password(request.form["password"])
    with get_db().begin_write():
        enrolment.reject_rostered_identifier(get_db(), scope, request.form["name"])
        if auth.find_user(get_db(), request.form["name"]) is None:
            user = auth.add_user(get_db(), request.form["name"])
            auth.set_password(get_db(), user, password_hash)
            user.self_registered = True
            enrolment.join_scope(get_db(), scope, user)
            return user
    message = "That name is taken. If the account is yours, give its password here. If not, choose another name."
    user = _authenticate_form_or_raise(Conflict(message))
    enrolment.join_scope(get_db(), scope, user)
    return user


@account_pages.get("/account")
def show_profile(new_token: str | None = None) -> str:
    user = require_user()
    return render_template(
        "account.html",
        tokens=auth.list_api_tokens(get_db(), user),
        new_token=new_token,
        is_lti_session=context.is_lti_session(),
        password_version=auth.get_password_version(user),
    )


@account_pages.post("/account/password")
def change_password() -> ResponseReturnValue:
    revokes_tokens = "revoke_tokens" in request.form
    with flash_outcome():
        try:
            user, current = require_user(), request.form.get("current", "")
            auth.change_password(get_db(), user, current, request.form["password"], context.get_client_address())
            message = "Your password is set. Your other browsers are signed out."
        except Unauthorized:
            user = _authenticate_repeated_change()
            message = "Your password is set to what you typed under New password."
        if revokes_tokens:
            auth.revoke_all_tokens(get_db(), user)
        context.sign_in(user)
        flash(f"{message} Your API tokens are revoked." if revokes_tokens else message, "success")
    return redirect_to(".show_profile")


def _authenticate_repeated_change() -> User:
    """Return the user whose password has become the form's new password since the form was rendered."""
    cause = "That is not your current password" if get_current_user() else "You were signed out"
    user = _authenticate_form_or_raise(Unauthorized(f"{cause}, so nothing has changed."))
    version = auth.get_password_version(user)
    if request.form.get("password_version", version) == version:
        raise Unauthorized(f"{cause}, so nothing has changed. You typed your current password under New password.")
    return user


@account_pages.post("/account/tokens")
def create_token() -> str:
    user, key = require_user(), f"{current_app.config['SECRET_KEY']} {context.get_session_secret()}".encode()
    newest_token_id = request.form.get("newest", 0, type=int)
    return show_profile(
        auth.issue_token_idempotently(get_db(), user, request.form["label"], newer_than=newest_token_id, key=key)
    )


@account_pages.post("/account/tokens/<int:token_id>/revoke")
def revoke_token(token_id: int) -> ResponseReturnValue:
    with suppress(NotFound):
        auth.revoke_token(get_db(), require_user(), token_id)
    flash("The token is revoked.", "success")
    return redirect_to(".show_profile")


def _authenticate_form_or_raise(error: ApiError) -> User:
    """Return the user whose name and password are in the form, or raise `error`."""
    if request.form.get("name") and request.form.get("password"):
        with suppress(Unauthorized):
            return _authenticate_form()
    raise error


def _authenticate_form() -> User:
    name, password = request.form["name"], request.form["password"]
    return auth.authenticate_user(get_db(), name, password, context.get_client_address())


@account_pages.get(_REDIRECT_PATH)
def sign_in_with_provider() -> ResponseReturnValue:
    """Redirect to the provider, or handle its callback, which has a `state` argument."""
    if "state" not in request.args and "error" not in request.args:
        return _redirect_to_provider(get_next_url(), link_user=None)
    client, attempts = _create_oidc_client(), session.get("sign_on_attempts", [])
    attempt = next((pending for pending in attempts if pending["state"] == request.args.get("state")), None)
    if attempt is None and get_current_user():  # The page was reloaded, or another tab has signed in meanwhile.
        return redirect(url_for("challenge.show_home"))
    if attempt is None or "code" not in request.args:
        raise Forbidden("Single sign-on was cancelled or is out of date. Try again, or sign in with your password.")
    session["sign_on_attempts"] = [pending for pending in attempts if pending is not attempt]
    identity = client.finish_login(attempt, request.args["code"])
    if (link_user := attempt["link_user"]) is None:
        context.sign_in(oidc.get_user_by_identity(get_db(), identity.subject, identity.verified_emails))
    else:
        session["identity_to_link"] = {"user": link_user, "subject": identity.subject, "label": identity.label}
    return redirect(attempt["destination"])


@account_pages.get("/account/provider")
def begin_provider_link() -> ResponseReturnValue:
    return _redirect_to_provider(url_for(".link_provider"), link_user=require_user().id)


@account_pages.route("/account/provider/link", methods=["GET", "POST"])
def link_provider() -> ResponseReturnValue:
    """Ask for confirmation first: on a shared computer the provider may still have another user's session."""
    user, identity = require_user(), session.get("identity_to_link")
    if identity and identity["user"] == user.id:
        if request.method != "POST":
            return render_template("link_identity.html", label=identity["label"])
        del session["identity_to_link"]
        with flash_outcome("Your account is linked. You can now use single sign-on."):
            oidc.link_identity(get_db(), user, identity["subject"])
    return redirect_to("account.show_profile")


@account_pages.post("/account/provider/unlink")
def unlink_provider() -> ResponseReturnValue:
    user = require_user()
    with flash_outcome("Your account is no longer linked."):
        oidc.unlink_identity(get_db(), user)
    return redirect_to("account.show_profile")


def _create_oidc_client() -> OidcClient:
    if not context.get_app_context().settings.oidc_issuer:
        raise NotFound("This site has no single sign-on. Sign in with your password.")
    return OidcClient(context.get_app_context().settings, context.get_public_url() + _REDIRECT_PATH)


def _redirect_to_provider(destination: str, link_user: int | None) -> ResponseReturnValue:
    url, secrets = _create_oidc_client().begin_login()
    attempt = {**secrets, "destination": destination, "link_user": link_user}
    session["sign_on_attempts"] = [*session.get("sign_on_attempts", []), attempt][-_MAX_PENDING_LOGINS:]
    return redirect(url)
