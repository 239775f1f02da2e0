"""Errors that map to an HTTP status and an API error code. Pages, the API and the CLI show the same message."""

from pydantic import ValidationError

from gridarena.plugins.errors import GridArenaError


class ApiError(GridArenaError):
    """400 Bad Request, and the base class of the other statuses."""

    status = 400
    code = "invalid"


class Unauthorized(ApiError):
    status = 401
    code = "unauthorized"


class Forbidden(ApiError):
    status = 403
    code = "forbidden"


class NotFound(ApiError):
    status = 404
    code = "not_found"


class Conflict(ApiError):
    status = 409
    code = "conflict"


class PayloadTooLarge(ApiError):
    status = 413
    code = "too_large"


class TooManyRequests(ApiError):
    status = 429
    code = "quota"


class ServiceUnavailable(ApiError):
    """A fault of the server or of a backing service. The request can be retried."""

    status = 503
    code = "unavailable"


def format_validation_error(error: ValidationError) -> str:
    """Format every invalid field and its message on one line."""
    causes = []
    for entry in error.errors():
        field = ".".join(str(part) for part in entry["loc"])
        message = entry["msg"].removeprefix("Value error, ").rstrip(".")
        causes.append(f"{field}: {message}" if field else message)
    return "; ".join(causes) + "."
