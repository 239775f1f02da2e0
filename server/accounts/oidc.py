"""Single sign-on: the OpenID Connect client, and the links between its identities and accounts."""

import logging
import secrets
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.httpx_client import OAuth2Client
from authlib.oidc.core import CodeIDToken
from cachetools import TTLCache, cached
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry
from sqlalchemy import select

from gridarena.server.errors import Conflict, Forbidden, ServiceUnavailable
from gridarena.server.settings import Settings
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import User
from gridarena.server.text import normalize_name

log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
_CLOCK_SKEW_SECONDS = 120
_AUTH_METHODS = ("client_secret_basic", "client_secret_post")
_ENTRA_HOSTS = ("login.microsoftonline.com", "login.microsoftonline.us", "login.partner.microsoftonline.cn")
_PERSONAL_MICROSOFT_ACCOUNTS = "9188040d-6c67-4c5b-b112-36a304b66dad"
Claims = Mapping[str, Any]


@dataclass(frozen=True)
class Identity:
    subject: str
    """The `iss` and `sub` claims, which together identify the user permanently."""
    verified_emails: list[str]
    label: str
    """An unverified name, for display only."""


class OidcClient:
    """Uses Authlib's HTTPX client, because its Flask integration would add a second HTTP library."""

    def __init__(self, settings: Settings, redirect_uri: str) -> None:
        self._settings, self._redirect_uri = settings, redirect_uri

    def begin_login(self) -> tuple[str, dict[str, str]]:
        """Return the authorization URL, and the state, nonce and PKCE verifier that `finish_login` needs."""
        attempt = {name: secrets.token_urlsafe(32) for name in ("state", "nonce", "code_verifier")}
        with _translate_errors(), self._create_client() as client:
            metadata = fetch_provider_metadata(self._settings.oidc_issuer or "")
            # Entra sends preferred_username only with the profile scope.
            scope = "openid email profile" if _is_entra(metadata["issuer"]) else "openid email"
            url, _ = client.create_authorization_url(metadata["authorization_endpoint"], scope=scope, **attempt)
        return url, attempt

    def finish_login(self, attempt: Mapping[str, str], code: str) -> Identity:
        """Exchange the authorization `code` for a validated identity."""
        with _translate_errors(), self._create_client() as client:
            metadata = fetch_provider_metadata(self._settings.oidc_issuer or "")
            client.token_endpoint_auth_method = self._select_auth_method(metadata)
            token = client.fetch_token(metadata["token_endpoint"], code=code, code_verifier=attempt["code_verifier"])
            claims = self._validate_id_token(metadata, token, attempt["nonce"])
            emails, label = _get_verified_emails(claims), _get_label(claims)
            if not emails and "userinfo_endpoint" in metadata and not _is_entra(claims["iss"]):
                response = client.get(metadata["userinfo_endpoint"]).raise_for_status()
                is_signed = response.headers.get("Content-Type", "").startswith("application/jwt")
                user_info = _decode_jwt(metadata, response.text, "userinfo").claims if is_signed else response.json()
                if user_info["sub"] == claims["sub"]:  # Otherwise it must not be used: OpenID Connect Core 5.3.2.
                    emails = _get_verified_emails(user_info | {"iss": claims["iss"]})
                    label = label or _get_label(user_info)
            return Identity(f"{claims['iss']} {claims['sub']}", emails, label or str(claims["sub"]))

    def _validate_id_token(self, metadata: Claims, token: Claims, nonce: str) -> Claims:
        decoded, client_id = _decode_jwt(metadata, token["id_token"], "id_token"), self._settings.oidc_client_id
        expected: dict[str, Any] = {"iss": {"values": [metadata["issuer"]]}, "aud": {"values": [client_id]}}
        context = {"nonce": nonce, "client_id": client_id, "access_token": token["access_token"]}
        claims = CodeIDToken(decoded.claims, decoded.header, expected, context)
        claims.validate(leeway=_CLOCK_SKEW_SECONDS)
        return claims

    def _select_auth_method(self, metadata: Claims) -> str:
        """A provider that lists no method supports client_secret_basic: OpenID Connect Discovery, section 3."""
        if not self._settings.oidc_client_secret:
            return "none"
        supported = metadata.get("token_endpoint_auth_methods_supported", _AUTH_METHODS)
        if not (methods := [method for method in _AUTH_METHODS if method in supported]):
            raise ValueError(f"it authenticates clients only by {supported}, and not by one of {_AUTH_METHODS}")
        return methods[0]

    def _create_client(self) -> OAuth2Client:
        return OAuth2Client(
            self._settings.oidc_client_id,
            self._settings.oidc_client_secret,
            redirect_uri=self._redirect_uri,
            code_challenge_method="S256",
            timeout=_TIMEOUT_SECONDS,
            verify=_get_ssl_context(),
        )


@cached(TTLCache(8, 600), lock=Lock())
def fetch_provider_metadata(issuer: str) -> Claims:
    """Fetch the provider's discovery document."""
    metadata = _fetch_json(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if missing := {"issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"} - set(metadata):
        raise ValueError(f"its discovery document lacks {', '.join(sorted(missing))}")
    # OpenID Connect Discovery 4.3. Otherwise a provider could issue another's identities, and pass for Entra.
    if metadata["issuer"].removesuffix("/") != issuer.removesuffix("/"):
        raise ValueError(f"its discovery document names the issuer {metadata['issuer']}, and not {issuer}")
    return metadata


def _get_verified_emails(claims: Claims) -> list[str]:
    """Return the addresses that the provider has verified. Many let users set any `email` claim."""
    verified_claims = ["email"] if claims.get("email_verified") in (True, "true") else []
    if _is_entra(claims["iss"]):
        # Entra sends no email_verified. The optional xms_edov claim marks an address in a verified domain.
        if claims.get("xms_edov") in (True, "true"):
            verified_claims.append("email")
        # The tenant's admins set a member's preferred_username, in a verified domain. A guest's is unverified.
        is_member = claims.get("idp", claims["iss"]) == claims["iss"] and claims.get("acct", 0) in (0, "0")
        if is_member and claims.get("tid") != _PERSONAL_MICROSOFT_ACCOUNTS:
            verified_claims.append("preferred_username")
    return [claims[name] for name in verified_claims if isinstance(claims.get(name), str)]


def _is_entra(issuer: str) -> bool:
    return urlsplit(issuer).hostname in _ENTRA_HOSTS


def _get_label(claims: Claims) -> str:
    return str(claims.get("email") or claims.get("preferred_username") or "")[:200]


def _decode_jwt(metadata: Claims, encoded: str, kind: str) -> jwt.Token:
    algorithms = [name for name in metadata.get(f"{kind}_signing_alg_values_supported", ["RS256"]) if name != "none"]
    registry = JWSRegistry(algorithms=algorithms, strict_check_header=False)
    return jwt.decode(encoded, KeySet.import_key_set(_fetch_json(metadata["jwks_uri"])), registry=registry)


def _fetch_json(url: str) -> Any:
    response = httpx2.get(url, timeout=_TIMEOUT_SECONDS, follow_redirects=True, verify=_get_ssl_context())
    return response.raise_for_status().json()


@cache
def _get_ssl_context() -> ssl.SSLContext:
    """Cached, because loading the CA certificates takes longer than a request."""
    return httpx2.create_ssl_context()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        log.warning("Single sign-on was rejected: %r", error)
        raise Forbidden("Single sign-on did not succeed. Try again, or sign in with your password.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError, AttributeError) as error:
        log.warning("The sign-in provider is unreachable, or sent an invalid response: %r", error)
        raise ServiceUnavailable(
            "The sign-in provider did not send a valid response. Try again later, or sign in with your password."
        ) from None


def get_user_by_identity(db: Db, subject: str, verified_emails: list[str]) -> User:
    """Return the user linked to `subject`, or else link the one with a verified email. It never creates a user."""
    with db.begin_write():
        if user := _find_linked_user(db, subject):
            return user
        for email in verified_emails:
            if user := db.scalar(select(User).where(User.email == normalize_name(email), User.oidc_subject.is_(None))):
                user.oidc_subject = subject
                return user
    cause = (
        f"No account here is waiting for {' or '.join(verified_emails)}. Ask an organiser to add that address, or sign"
        if verified_emails
        else "Your sign-in provider did not confirm an email address, so your account cannot be found. Sign"
    )
    raise Forbidden(f"{cause} in with your password or your organiser's link, and link it on your account page.")


def link_identity(db: Db, user: User, subject: str) -> None:
    """Link `subject` to `user`. The caller has authenticated both."""
    with db.begin_write():
        if _find_linked_user(db, subject) not in (None, user):
            raise Conflict("That identity is linked to another account here. Unlink it there first, or ask an admin.")
        user.oidc_subject = subject


def unlink_identity(db: Db, user: User) -> None:
    with db.begin_write():
        if user.oidc_subject and not user.password_hash:
            raise Conflict("Set a password first, or you would have no way to sign in.")
        user.oidc_subject = None


def _find_linked_user(db: Db, subject: str) -> User | None:
    return db.scalar(select(User).where(User.oidc_subject == subject))
