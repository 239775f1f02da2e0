"""Per-request state and helpers: the app context, the database session, the current user and redirects."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import flask_login
from flask import current_app, flash, g, redirect, request, session, url_for
from flask.typing import ResponseReturnValue

from gridarena.server.accounts import auth
from gridarena.server.competition import access
from gridarena.server.courses.permissions import Permissions
from gridarena.server.errors import ApiError, Forbidden, Unauthorized
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import LtiIdentity, Submission, Token, User


@dataclass
class _SessionUser(flask_login.UserMixin):
    secret: str
    token: Token | None

    def get_id(self) -> str:
        return self.secret


def get_app_context() -> AppContext:
    return current_app.extensions["app_context"]


def get_db() -> Db:
    if "db" not in g:
        g.db = get_app_context().open_session("a visitor")
    return g.db


def close_db(_: BaseException | None) -> None:
    if "db" in g:
        g.pop("db").close()


def is_api_request() -> bool:
    return request.path.startswith("/api/") or request.path in ("/healthz", "/metrics")


def load_session(secret: str) -> _SessionUser | None:
    token = auth.find_token(get_db(), secret, "session")
    return _SessionUser(secret, token) if token else None


def get_session_secret() -> str | None:
    return flask_login.current_user.get_id()


def sign_in(user: User, lti_identity_id: int | None = None) -> None:
    secret = auth.begin_session(get_db(), user, lti_identity_id)
    sign_out()
    session.permanent = True
    flask_login.login_user(_SessionUser(secret, auth.find_token(get_db(), secret, "session")))


def sign_out() -> None:
    """End the session on the server too, so that a copy of the cookie is useless."""
    if secret := get_session_secret():
        auth.end_session(get_db(), secret)
    session.clear()
    if request.method == "POST":
        session["last_form"] = _hash_form()


def is_repeated_form() -> bool:
    """Whether this repeats the form that signed in or out, and so invalidated its own CSRF token."""
    return session.get("last_form") == _hash_form()


def _hash_form() -> str:
    return hashlib.sha256(f"{request.path} {request.form.get('csrf_token')}".encode()).hexdigest()


def get_browser_id() -> str:
    """Return an ID that distinguishes browsers behind one IP address, once they have received a form."""
    return hashlib.sha256((session.get("csrf_token") or session.get("last_form", "")).encode()).hexdigest()[:32]


def get_current_user() -> User | None:
    if "user" not in g:
        token = _authenticate_request()
        if token:
            db = get_db()
            db.actor, db.actor_id, db.lti_identity_id = token.user.name, token.user_id, token.lti_identity_id
            if token.lti_identity_id:
                db.lti_course_id = db.get_one(LtiIdentity, token.lti_identity_id).link.course_id
        g.user = token and token.user
    return g.user


def _authenticate_request() -> Token | None:
    if is_api_request() and request.authorization and request.authorization.type == "bearer":
        token = auth.find_token(get_db(), request.authorization.token or "", "api")
        if token is None:
            raise Unauthorized("That token is unknown, expired or revoked. Get a new one with `gridarena login`.")
        return token
    # A cookie can only read through the API, which is why the API needs no CSRF token.
    if not session or (is_api_request() and request.method not in ("GET", "HEAD")):
        return None
    return getattr(flask_login.current_user, "token", None)


def require_user() -> User:
    if user := get_current_user():
        return user
    raise Unauthorized("This needs a token, sent as `Authorization: Bearer TOKEN`. Get one with `gridarena login`.")


def is_lti_session() -> bool:
    """Whether the user came from an LMS, and is limited to one course."""
    return get_current_user() is not None and get_db().lti_identity_id is not None


def require_organiser() -> User:
    if not require_user().is_organiser:
        raise Forbidden("That is for organisers.")
    return require_user()


def require_admin() -> User:
    if require_user().role != "admin":
        raise Forbidden("That is for admins.")
    return require_user()


def get_permissions() -> Permissions:
    """Return the signed-in user's permissions, cached for this request."""
    if "permissions" not in g:
        g.permissions = Permissions(get_db(), require_user())
    return g.permissions


def get_viewer(slug: str) -> access.Viewer:
    return access.authorize_challenge_view(get_db(), get_current_user(), slug)


def load_submission(submission_id: int) -> tuple[access.Viewer, Submission]:
    """Return a submission that the current user may see."""
    return access.authorize_submission_view(get_db(), get_current_user(), submission_id)


def load_own_submission(submission_id: int) -> tuple[access.Viewer, Submission]:
    """Return a submission that the current user may change."""
    return access.authorize_submission_owner(get_db(), require_user(), submission_id)


def get_public_url() -> str:
    """Return the site's base URL as its users see it."""
    return (get_app_context().settings.public_url or request.url_root).rstrip("/")


def get_client_address() -> str:
    return request.remote_addr or "unknown"


def limit_anonymous_requests() -> None:
    """Call it once in each view that reads episodes or exports a leaderboard."""
    if get_current_user() is None:
        auth.limit_anonymous_requests(get_db(), get_client_address())


def get_next_url() -> str:
    """Return the `next` argument if it is a path on this site, and otherwise the home page's URL."""
    next_url = request.args.get("next", "")
    is_local = re.fullmatch(r"/\w[\w/.?&=%+-]*", next_url)
    return next_url if is_local else url_for("challenge.show_home")


def get_sign_in_url() -> str:
    """Return the URL of the sign-in page, with the current page as `next`."""
    if request.endpoint == "account.sign_in":
        return url_for("account.sign_in", next=request.args.get("next"))
    # A URL with a secret works only once, and a form's URL may not accept GET.
    can_return = request.method == "GET" and request.url_rule and "secret" not in request.url_rule.arguments
    current_url = request.script_root + request.full_path.rstrip("?")
    return url_for("account.sign_in", next=current_url if can_return and request.path != "/" else None)


def get_int_argument(name: str, default: int = 0) -> int:
    """Return the query argument `name`, clamped to the range from 0 to 10**9."""
    return min(max(request.args.get(name, default, type=int), 0), 10**9)


def redirect_to(endpoint: str, **values: Any) -> ResponseReturnValue:
    """Redirect with status 303, so that reloading the next page does not resend the form."""
    return redirect(url_for(endpoint, **values), 303)


@contextmanager
def flash_outcome(success_message: str | None = None) -> Iterator[None]:
    """Flash the message of an `ApiError` and suppress the error, or flash `success_message` if there is none."""
    try:
        yield
    except ApiError as error:
        flash(str(error)[:1000], "error")
    else:
        if success_message:
            flash(success_message, "success")
