"""The application factory, with the hooks that apply to every request: CSRF, security headers and errors."""

import logging
import tempfile
from importlib.metadata import version
from typing import IO, Any, cast

from apiflask import APIFlask, HTTPError
from flask import Request, Response, current_app, g, jsonify, redirect, render_template, request
from flask.sessions import SecureCookieSessionInterface
from flask.typing import ResponseReturnValue
from flask_login import LoginManager
from flask_wtf import CSRFProtect
from flask_wtf.csrf import CSRFError
from sqlalchemy import text
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.proxy_fix import ProxyFix
from werkzeug.routing import IntegerConverter

from gridarena.server.accounts import auth
from gridarena.server.errors import ApiError, Forbidden, ServiceUnavailable, Unauthorized
from gridarena.server.ops import metrics
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.files import StoreUnavailableError, check_free_space
from gridarena.server.storage.models import SiteValue
from gridarena.server.web import context, transfers
from gridarena.server.web.admin import admin
from gridarena.server.web.api.routes import UPLOAD_BODY, api, diagnosis_api
from gridarena.server.web.pages import templating
from gridarena.server.web.pages.account_pages import account_pages
from gridarena.server.web.pages.challenge_pages import challenge_pages
from gridarena.server.web.pages.lti_pages import lti_pages
from gridarena.server.web.pages.submission_pages import submission_pages

log = logging.getLogger(__name__)

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; form-action {form_action}; base-uri 'none'; frame-ancestors {frame_ancestors}"
)
_SECURITY_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin"}
_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error", "code"],
    "properties": {
        "error": {"type": "string", "description": "The cause and the remedy."},
        "code": {"type": "string"},
    },
}


class _IdConverter(IntegerConverter):
    regex = r"[0-9]{1,9}"


class _Request(Request):
    def _get_file_stream(self, *_: Any, **__: Any) -> IO[bytes]:
        # Spool to the data directory, because the system's temporary directory is often in memory.
        return tempfile.SpooledTemporaryFile(1 << 20, dir=str(context.get_app_context().scratch))


class _SessionInterface(SecureCookieSessionInterface):
    def get_cookie_secure(self, app: Any) -> bool:
        return context.get_public_url().startswith("https:")


def create_app(app_context: AppContext) -> APIFlask:
    app = APIFlask(
        __name__, title="GridArena", version=version("gridarena"), spec_path="/api/v1/openapi.json", docs_path=None
    )
    app.extensions["app_context"] = app_context
    app.request_class, app.session_interface = _Request, _SessionInterface()
    app.url_map.converters["int"] = _IdConverter
    app.json.sort_keys = False  # type: ignore[attr-defined]
    with app_context.open_session() as db:
        app.secret_key = db.get_one(SiteValue, "cookie_key").value
    app.config.update(
        MAX_CONTENT_LENGTH=4_000_000,
        MAX_FORM_MEMORY_SIZE=4_000_000,
        MAX_FORM_PARTS=50,
        PERMANENT_SESSION_LIFETIME=auth.SESSION_LIFETIME,
        SESSION_COOKIE_NAME="gridarena",
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_PROTECTION=None,
        SESSION_REFRESH_EACH_REQUEST=False,
        WTF_CSRF_CHECK_DEFAULT=False,
        WTF_CSRF_SSL_STRICT=False,
        WTF_CSRF_TIME_LIMIT=None,
        OPENAPI_VERSION="3.1.0",
        AUTO_404_RESPONSE=False,
        AUTO_AUTH_ERROR_RESPONSE=False,
        AUTO_VALIDATION_ERROR_RESPONSE=False,
        SECURITY_SCHEMES={"token": {"type": "http", "scheme": "bearer"}},
    )
    if proxy_count := app_context.settings.proxies:
        app.wsgi_app = ProxyFix(app.wsgi_app, x_for=proxy_count, x_proto=1, x_host=1, x_prefix=1)  # type: ignore[method-assign]
    LoginManager(app, add_context_processor=False).user_loader(context.load_session)
    CSRFProtect(app)
    templating.configure_templates(app)
    for blueprint in (api, diagnosis_api, account_pages, admin, challenge_pages, lti_pages, submission_pages):
        app.register_blueprint(blueprint)
    app.get("/healthz")(app.doc(hide=True)(_check_health))
    app.get("/metrics")(app.doc(hide=True)(_serve_metrics))
    app.before_request(_check_csrf_token)
    app.after_request(_add_headers)
    app.teardown_appcontext(context.close_db)
    app.spec_processor(_complete_spec)
    for error_type in (ApiError, HTTPError, HTTPException, OperationalError, PoolTimeout, StoreUnavailableError):
        app.register_error_handler(error_type, _handle_error)
    return app


def _check_health() -> Response:
    context.get_db().execute(text("SELECT 1"))
    check_free_space(context.get_app_context().scratch)
    return jsonify(status="ok")


def _serve_metrics() -> Response:
    context.require_organiser()
    body = metrics.render_metrics(context.get_db(), context.get_permissions())
    return Response(body, content_type="text/plain; version=0.0.4; charset=utf-8")


def _check_csrf_token() -> None:
    if request.method != "POST" or request.endpoint is None or context.is_api_request():
        return
    if request.blueprint == "lti":  # A platform posts these forms, and a signed value authenticates each.
        return
    if request.endpoint == "challenge.upload_checkpoint":
        context.require_user()
        transfers.receive_upload(context.get_viewer((request.view_args or {})["slug"]))
    elif request.endpoint == "submission.replace_attachments":
        transfers.receive_upload(context.load_own_submission((request.view_args or {})["submission_id"])[0])
    if context.is_repeated_form():
        return
    try:
        current_app.extensions["csrf"].protect()
    except CSRFError:
        raise Forbidden(
            "This form is out of date, or cookies are off. Go back, reload the page and try again."
        ) from None


def _add_headers(response: Response) -> Response:
    response.headers.update(_SECURITY_HEADERS)
    # Only the pages of an LTI launch set these two.
    response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY.format(
        form_action=g.get("form_action", "'self'"), frame_ancestors=g.get("frame_ancestors", "'none'")
    )
    if request.endpoint != "static" or response.status_code >= 400:
        # With no-cache, a browser's Back button still shows a page after signing out.
        response.headers["Cache-Control"] = "no-store"
    return response


def _handle_error(error: Exception) -> ResponseReturnValue:
    """Respond to any error with {"error", "code"} for an API request, and with a page otherwise."""
    if isinstance(error, OperationalError | PoolTimeout):
        log.error("The database cannot be used: %s", error)
        context.close_db(None)
        g.user = None
        error = ServiceUnavailable("The server cannot use its database at present. Try again soon.")
    if isinstance(error, StoreUnavailableError):
        log.error("Files cannot be used: %s", error)
        error = ServiceUnavailable("The server cannot use its files at present. Try again soon.")
    headers = {}
    if isinstance(error, HTTPError):
        problems = [
            f"{name}: {causes[0]}" for location in dict(error.detail).values() for name, causes in location.items()
        ]
        error = ApiError(f"The request is wrong. {'; '.join(problems)}.")
    if isinstance(error, HTTPException):
        status, code, message = error.code or 500, error.name.lower().replace(" ", "_"), error.description
        headers = {name: value for name, value in error.get_headers() if name == "Allow"}
    else:
        api_error = cast(ApiError, error)
        status, code, message = api_error.status, api_error.code, str(error)
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "2"}}.get(status, {})
    if context.is_api_request() or request.accept_mimetypes.best == "application/json":
        return jsonify(error=message, code=code), status, headers
    if isinstance(error, Unauthorized):
        return redirect(context.get_sign_in_url())
    return render_template("error.html", status=status, message=message), status, headers


def _complete_spec(spec: Any) -> Any:
    """Add what APIFlask cannot infer: the upload's form and its status 200, and the error schema."""
    spec["components"]["schemas"]["Error"] = _ERROR_SCHEMA
    error_response = {
        "description": "An error",
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
    }
    for operations in spec["paths"].values():
        for operation in operations.values():
            operation["responses"] |= {"4XX": error_response, "503": error_response}
            operation.setdefault("security", [{}, {"token": []}])
    upload = spec["paths"]["/api/v1/challenges/{slug}/submissions"]["post"]
    upload["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": UPLOAD_BODY}}}
    upload["responses"]["200"] = upload["responses"]["201"] | {"description": "The team sent this before"}
    return spec
