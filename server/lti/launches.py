"""The OpenID Connect login that precedes a launch, and the validation of the launch's ID token.

pylti1p3's `MessageLaunch` is not used. It accepts a nonce twice, a token without `exp`, and any `target_link_uri`,
and with a key cache it rejects a rotated key until the cache expires.
"""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlencode

from itsdangerous import BadData, URLSafeTimedSerializer
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import RSAKey
from joserfc.jws import JWSRegistry
from pydantic import ValidationError
from sqlalchemy import delete

from gridarena.server.errors import Forbidden, format_validation_error
from gridarena.server.lti import platforms, services
from gridarena.server.lti.messages import Launch, LaunchUser
from gridarena.server.lti.platforms import PlatformError
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import LtiNonce, LtiPlatform, SiteValue, utc_now

LOGIN_LIFETIME = timedelta(minutes=10)
_TICKET_LIFETIME = timedelta(hours=1)
_CLOCK_SKEW_SECONDS = 60
_KEY_CACHE_SECONDS = 300
_KEY_FAILURE_SECONDS = 30
_MAX_WAITING_LAUNCHES = 16
_REMEDY = "Open the assignment again from your course."


class Login(NamedTuple):
    """It is signed into `state`, so that an unauthenticated login request writes nothing to the database."""

    platform_id: int
    nonce: str
    is_deep_linking: bool
    """Deep linking starts no session, so its login needs no cookie and can stay in the platform's frame."""


def begin_login(
    db: Db, platform: LtiPlatform, parameters: Mapping[str, str], redirect_url: str, *, is_deep_linking: bool
) -> tuple[Login, str]:
    """Return the login, and the URL of the authentication request for the platform's login `parameters`."""
    login = Login(platform.id, secrets.token_hex(16), is_deep_linking)
    query = {name: parameters[name] for name in ("login_hint", "lti_message_hint") if name in parameters} | {
        "scope": "openid",
        "response_type": "id_token",
        "response_mode": "form_post",
        "prompt": "none",
        "client_id": platform.client_id,
        "redirect_uri": redirect_url,
        "state": _get_serializer(db, "state").dumps(login),
        "nonce": login.nonce,
    }
    return login, f"{platform.authorization_url}{'&' if '?' in platform.authorization_url else '?'}{urlencode(query)}"


def load_login(db: Db, state: str) -> Login:
    return Login(*_load_signed(db, "state", state, LOGIN_LIFETIME))


def issue_ticket(db: Db, platform: LtiPlatform, launch: Launch) -> str:
    """Sign an instructor's validated launch, for the pages that follow it. It holds nothing about the user."""
    return _get_serializer(db, "ticket").dumps([platform.id, launch.model_dump(exclude_defaults=True)])


def load_ticket(db: Db, ticket: str) -> tuple[LtiPlatform, Launch]:
    platform_id, fields = _load_signed(db, "ticket", ticket, _TICKET_LIFETIME)
    return platforms.get_platform(db, platform_id), Launch.model_validate(fields)


def _get_serializer(db: Db, purpose: str) -> URLSafeTimedSerializer:
    return URLSafeTimedSerializer(db.get_one(SiteValue, "cookie_key").value, salt=f"lti-{purpose}")


def _load_signed(db: Db, purpose: str, text: str, lifetime: timedelta) -> Any:
    try:
        return _get_serializer(db, purpose).loads(text, max_age=int(lifetime.total_seconds()))
    except BadData:
        raise Forbidden(f"This launch has expired, or its {purpose} is invalid. {_REMEDY}") from None


def validate_launch(db: Db, login: Login, id_token: str, site_url: str) -> tuple[Launch, LaunchUser]:
    """Validate `id_token` against `login`, and consume its nonce.

    Raises:
        Forbidden: The token is invalid, expired, used, or addressed to another tool or deployment.
        PlatformError: The platform's keys cannot be fetched.
    """
    platform = platforms.get_platform(db, login.platform_id)
    claims = _decode_token(db, platform, login, id_token)
    try:
        launch = Launch.model_validate(claims, by_name=False)
        user = LaunchUser.model_validate(claims, by_name=False)
    except ValidationError as error:
        raise Forbidden(f"{platform.name} sent an invalid launch. {format_validation_error(error)}") from None
    if launch.deployment_id not in platform.deployment_ids.split():
        raise Forbidden(
            f"The deployment ID {launch.deployment_id!r} is not in the registration of {platform.name}. "
            "An admin can add it under Admin, LMS."
        )
    # Only a resource link request must have a target: LTI Core 5.3.4.
    is_addressed = f"{launch.target_url}/".startswith(f"{site_url}/") or (
        launch.is_deep_linking and not launch.target_url
    )
    if not is_addressed:
        raise Forbidden(f"This launch is addressed to {launch.target_url[:200]!r}, but this site is {site_url}.")
    if launch.is_deep_linking:
        platforms.check_url(platform, launch.return_url)
    elif login.is_deep_linking or not launch.resource_link_id:
        raise Forbidden("This launch has no resource link, or its URL is the one for deep linking. Select it again.")
    _consume_nonce(db, login.nonce)
    return launch, user


def _decode_token(db: Db, platform: LtiPlatform, login: Login, id_token: str) -> dict[str, Any]:
    expected = jwt.JWTClaimsRegistry(
        leeway=_CLOCK_SKEW_SECONDS,
        iss={"essential": True, "value": platform.issuer},
        aud={"essential": True, "value": platform.client_id},
        azp={"value": platform.client_id},
        nonce={"essential": True, "value": login.nonce},
        exp={"essential": True},
        iat={"essential": True},
    )
    registry = JWSRegistry(algorithms=["RS256"], strict_check_header=False)
    try:
        claims = jwt.decode(
            id_token, lambda token: _get_platform_key(db, platform, token.headers().get("kid")), registry=registry
        ).claims
        expected.validate(claims)
        if claims["aud"] not in (platform.client_id, [platform.client_id]) and "azp" not in claims:
            raise ValueError("it has several audiences and no azp claim")
    except (JoseError, ValueError, TypeError, AttributeError) as error:
        raise Forbidden(
            f"The ID token of this launch is rejected ({str(error)[:200].strip(': ')}). {_REMEDY}"
        ) from None
    return claims


def _consume_nonce(db: Db, nonce: str) -> None:
    with db.begin_write():
        db.execute(delete(LtiNonce).where(LtiNonce.expires_at < utc_now()))
        if db.get(LtiNonce, nonce):
            raise Forbidden(f"This launch has been used already. {_REMEDY}")
        db.add(LtiNonce(value=nonce, expires_at=utc_now() + 2 * LOGIN_LIFETIME))


@dataclass
class _CachedKeySet:
    lock: threading.Lock = field(default_factory=threading.Lock)
    waiting: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_MAX_WAITING_LAUNCHES))
    keys: list[dict[str, Any]] = field(default_factory=list)
    fetched_at: float = float("-inf")
    failed_at: float = float("-inf")
    error: str = ""

    def find_key(self, key_id: object) -> dict[str, Any] | None:
        is_fresh = time.monotonic() - self.fetched_at < _KEY_CACHE_SECONDS
        return next((key for key in self.keys if is_fresh and key.get("kid") == key_id), None)


_key_sets: dict[str, _CachedKeySet] = {}


@contextmanager
def _limit_waiting(cached: _CachedKeySet, platform: LtiPlatform) -> Iterator[None]:
    if not cached.waiting.acquire(blocking=False):
        raise PlatformError(f"Many launches are waiting for the public keys of {platform.name}. {_REMEDY}")
    try:
        yield
    finally:
        cached.waiting.release()


def _get_platform_key(db: Db, platform: LtiPlatform, key_id: object) -> RSAKey:
    """An unknown `key_id` refreshes the cache, so a rotated key works at once.

    Concurrent launches share one request. So that a platform that hangs cannot occupy the web server's threads, only
    so many wait for it, and none does soon after a failure.
    """
    cached, arrival = _key_sets.setdefault(platform.key_set_url, _CachedKeySet()), time.monotonic()
    if not cached.find_key(key_id):
        with _limit_waiting(cached, platform), services.open_client(db, platform) as client, cached.lock:
            if time.monotonic() - cached.failed_at < _KEY_FAILURE_SECONDS:
                raise PlatformError(cached.error)
            if cached.fetched_at < arrival:
                try:
                    cached.keys, cached.fetched_at = client.fetch_keys(), time.monotonic()
                except PlatformError as error:
                    cached.failed_at, cached.error = time.monotonic(), f"{error} Try again in a minute."
                    raise PlatformError(cached.error) from None
    if not (key := cached.find_key(key_id)):
        raise ValueError(f"{platform.name} publishes no key with its kid")
    return RSAKey.import_key(key)
