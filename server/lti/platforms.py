"""The registration of platforms, and the origins that belong to each."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from sqlalchemy import select

from gridarena.server.courses.plan import Plan
from gridarena.server.errors import ApiError, Conflict, NotFound
from gridarena.server.lti import keys
from gridarena.server.storage.database import Db, delete_cascading
from gridarena.server.storage.models import LtiLink, LtiPlatform
from gridarena.server.text import normalize_line, validate_name

INSTALL_MESSAGE = "LTI needs an extra: run `pip install 'gridarena[lti]'` on each machine, and restart the server."
FIELD_LABELS = {
    "name": "Name",
    "issuer": "Platform ID (issuer)",
    "client_id": "Client ID",
    "deployment_ids": "Deployment IDs",
    "key_set_url": "Public keyset URL",
    "token_url": "Access token URL",
    "authorization_url": "Authentication request URL",
    "extra_origins": "Other addresses",
    "token_audience": "Access token audience",
}
OPTIONAL_FIELDS = ("extra_origins", "token_audience")
_URL_FIELDS = ("issuer", "key_set_url", "token_url", "authorization_url")
_MAX_FIELD_LENGTH = 2000
# Stricter than a URL parser, so that no two parsers can disagree about the host, and an origin is safe in a header.
_URL = re.compile(r"(https?)://([a-z0-9.-]+)(?::([0-9]{1,5}))?(?:[/?][^\s\\]*)?", re.IGNORECASE | re.ASCII)
_LOOPBACK_ORIGIN = re.compile(r"http://(localhost|127\.0\.0\.1)(:\d+)?")


class PlatformError(ApiError):
    """The platform is unreachable, has refused a request, or has sent an invalid response."""

    status = 502
    code = "platform"


class ScoreRejected(PlatformError):
    """The platform has refused one score, and may accept others."""


def is_extra_installed() -> bool:
    return find_spec("pylti1p3") is not None


def check_extra_installed() -> None:
    if not is_extra_installed():
        raise Conflict(INSTALL_MESSAGE)


def parse_origin(url: str) -> str | None:
    """Return the scheme, host and non-default port of `url`, or None if it is not a valid HTTP URL."""
    if not (match := _URL.fullmatch(url)):
        return None
    scheme, host, port = match[1].lower(), match[2].lower(), match[3]
    return f"{scheme}://{host}" + ("" if port in (None, {"http": "80", "https": "443"}[scheme]) else f":{port}")


def list_origins(platform: LtiPlatform) -> list[str]:
    """Return the only origins that the server contacts for `platform`, and that may frame its launch pages."""
    urls = [*(getattr(platform, name) for name in _URL_FIELDS), *platform.extra_origins.split()]
    return sorted(set(filter(None, map(parse_origin, urls))))


def check_url(platform: LtiPlatform, url: str) -> None:
    if (origin := parse_origin(url)) not in list_origins(platform):
        raise PlatformError(
            f"{platform.name} named the address {origin or repr(url[:80])}, which is not in its registration. If it "
            "belongs to that platform, an admin can add it under Admin, LMS, Other addresses."
        )


def list_platforms(db: Db) -> Sequence[LtiPlatform]:
    return db.scalars(select(LtiPlatform).order_by(LtiPlatform.id)).all()


def get_platform(db: Db, platform_id: int) -> LtiPlatform:
    if platform := db.get(LtiPlatform, platform_id):
        return platform
    raise NotFound("That platform is not registered. An admin can register it under Admin, LMS.")


def get_platform_by_issuer(db: Db, issuer: str, client_id: str | None) -> LtiPlatform:
    """A login request may omit `client_id`, which is then needed only if `issuer` has several registrations."""
    registered = db.scalars(select(LtiPlatform).filter_by(issuer=issuer))
    matches = [platform for platform in registered if client_id in (None, platform.client_id)]
    if len(matches) != 1:
        raise NotFound(
            f"The issuer {issuer[:200]!r} and the client ID {(client_id or '')[:200]!r} do not identify a registered "
            "platform. An admin can register it under Admin, LMS."
        )
    return matches[0]


def save_platform(db: Db, fields: Mapping[str, str], platform_id: int | None = None) -> None:
    """Register a platform, or update the one with `platform_id`. `fields` has the keys of `FIELD_LABELS`."""
    check_extra_installed()
    values = _validate_fields(fields)
    keys.ensure_keys(db)
    with db.begin_write():
        existing = db.scalar(select(LtiPlatform).filter_by(issuer=values["issuer"], client_id=values["client_id"]))
        if existing and platform_id is None and all(getattr(existing, name) == values[name] for name in values):
            return
        if existing and existing.id != platform_id:
            raise Conflict(f"{existing.name} already has that issuer and client ID. Edit it instead.")
        platform = LtiPlatform() if platform_id is None else get_platform(db, platform_id)
        for name, value in values.items():
            setattr(platform, name, value)
        db.add(platform)
        db.log(None, f"Saved the LTI platform {platform.name}")


def _validate_fields(fields: Mapping[str, str]) -> dict[str, str]:
    values = {}
    for name, label in FIELD_LABELS.items():
        text = normalize_line(fields.get(name, ""))
        if name in ("deployment_ids", "extra_origins"):
            text = normalize_line(text.replace(",", " "))
        if text or name not in OPTIONAL_FIELDS:
            validate_name(text, label, 80 if name == "name" else _MAX_FIELD_LENGTH)
        for url in [text] if name in _URL_FIELDS else text.split() if name == "extra_origins" else []:
            origin = parse_origin(url) or ""
            if not (origin.startswith("https:") or _LOOPBACK_ORIGIN.fullmatch(origin)):
                raise ApiError(f"{label} must be a URL that begins with https://, got {url[:80]!r}.")
        values[name] = text
    return values


def delete_platform(db: Db, platform_id: int, plan: Plan) -> None:
    with db.begin_write():
        if platform := db.get(LtiPlatform, platform_id):
            plan.removed.append(f"the platform {platform.name}")
            for link in db.scalars(select(LtiLink).filter_by(platform_id=platform_id).order_by(LtiLink.id)).all():
                plan.warnings.append(f"{link.course.slug} is unlinked: its launches fail, and no more marks are sent.")
            db.log(None, f"Deleted the LTI platform {platform.name}")
            delete_cascading(db, LtiPlatform, LtiPlatform.id == platform_id)
