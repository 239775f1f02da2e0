"""Users, passwords, sessions, API tokens, single-use links and rate limits."""

import hashlib
import hmac
import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

from sqlalchemy import ColumnElement, bindparam, delete, exists, func, insert, or_, select
from werkzeug.security import check_password_hash, generate_password_hash

from gridarena.server.errors import ApiError, Conflict, NotFound, TooManyRequests, Unauthorized
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import ROLES, Attempt, LtiIdentity, Member, Student, Token, User, utc_now
from gridarena.server.text import is_email, normalize_line, normalize_name, validate_name

MIN_PASSWORD_LENGTH = 10
MAX_PASSWORD_LENGTH = 1000
MAX_API_TOKENS = 100
# The strict limit is per pair, so that a class can share one address and nobody can lock out another user.
MAX_ATTEMPTS_PER_ADDRESS_AND_TARGET = 10
MAX_ATTEMPTS_PER_TARGET = 100
MAX_ATTEMPTS_PER_ADDRESS = 500
MAX_ANONYMOUS_REQUESTS_PER_MINUTE = 120
_ANONYMOUS_TARGET = "anonymous requests"
SESSION_LIFETIME = timedelta(days=14)
_PASSWORD_LINK_LIFETIME = timedelta(days=14)
_RATE_LIMIT_WINDOW = timedelta(minutes=15)
_hash_semaphore = threading.Semaphore(2)
"""Bounds memory use: each password hash takes 32 MB, and a whole class may sign in at once."""
# Built once, because nearly every request runs it, and building a query takes as long as running it.
_SELECT_VALID_TOKEN = select(Token).where(
    Token.digest == bindparam("digest"),
    Token.kind == bindparam("kind"),
    or_(Token.expires_at.is_(None), Token.expires_at > bindparam("now")),
    or_(
        Token.lti_identity_id.is_(None),
        exists().where(
            *(LtiIdentity.id == Token.lti_identity_id, LtiIdentity.user_id == Token.user_id),
            *(User.id == Token.user_id, User.role == "participant"),
        ),
    ),
)


def find_user(db: Db, name_or_email: str) -> User | None:
    key = normalize_name(name_or_email)
    return db.scalar(select(User).where(User.email == key)) or db.scalar(select(User).where(User.key == key))


def get_user(db: Db, name: str) -> User:
    if user := find_user(db, name):
        return user
    raise NotFound(f"No user is named {name!r}.")


def add_user(db: Db, name: str, *, role: str = "participant", email: str | None = None) -> User:
    name = validate_name(name, "A user name")
    with db.begin_write():
        if find_user(db, name):
            raise Conflict(f"There is already a user {name!r}. Choose another name.")
        user = User(name=name, key=normalize_name(name), role=_validate_role(role))
        if email:
            set_email(db, user, email)
        db.add(user)
        db.flush()
        db.log(None, f"Added {role} {name}", [user.id])
    return user


def set_email(db: Db, user: User, raw_email: str) -> None:
    email = normalize_name(raw_email)
    if not is_email(email):
        raise ApiError(f"{raw_email!r} is not an email address.")
    with db.begin_write():
        if (owner := find_user(db, email)) and owner is not user:
            raise Conflict(f"The email address {email} belongs to the user {owner.name}.")
        user.email = email


def set_role(db: Db, user: User, role: str) -> None:
    with db.begin_write():
        user.role = _validate_role(role)
        if not db.scalar(select(func.count()).where(User.role == "admin")):
            raise Conflict("There must be an admin. Make someone else one first.")
        db.log(None, f"Made {user.name} {role}", [user.id])


def _validate_role(role: str) -> str:
    if role not in ROLES:
        raise ApiError(f"There is no role {role!r}. Choose from {', '.join(ROLES)}.")
    return role


def hash_password(password: str) -> str:
    """Validate and hash `password`. Hashing is slow, so call it before taking the write lock."""
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise ApiError(f"A password needs {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH:,} characters.")
    with _hash_semaphore:
        return generate_password_hash(password)


def set_password(db: Db, user: User, password_hash: str | None) -> None:
    """Store `password_hash`, revoke the user's sessions and links, and reset their rate limit."""
    with db.begin_write():
        user.password_hash = password_hash
        db.execute(delete(Token).where(Token.user_id == user.id, Token.kind != "api"))
        delete_attempts(db, user.name)


def delete_attempts(db: Db, user_name: str) -> None:
    """Delete the failed sign-in attempts on `user_name`. Call it inside `begin_write()`."""
    db.execute(delete(Attempt).where(Attempt.target == _get_attempt_target(user_name)))


def _get_attempt_target(user_name: str) -> str:
    return f"user {normalize_name(user_name)[:100]}"


def change_password(db: Db, user: User, current: str, new: str, address: str) -> None:
    if user.password_hash:
        authenticate_user(db, user.name, current, address)
    verified_hash, password_hash = user.password_hash, hash_password(new)
    with db.begin_write():
        _check_password_unchanged(user, verified_hash)
        set_password(db, user, password_hash)


def get_password_version(user: User) -> str:
    """Return an opaque value that changes with the password. The hash's random salt keeps it unguessable."""
    return _hash_secret(user.password_hash or "")


def reset_password(db: Db, user: User) -> str:
    """Revoke all of the user's credentials, and return the secret of a link that sets a new password."""
    with db.begin_write():
        set_password(db, user, None)
        user.oidc_subject = None
        db.execute(delete(Token).where(Token.user_id == user.id))
        db.log(None, f"Reset the password of {user.name}", [user.id])
        return create_password_link(db, user)


def create_password_link(db: Db, user: User) -> str:
    """Return the secret of a single-use link that sets the user's password."""
    return issue_token(db, user, "password", lifetime=_PASSWORD_LINK_LIFETIME)


def create_password_links(db: Db, users: Sequence[User]) -> list[tuple[User, str]]:
    """Create a password link for each user in one INSERT, so that a large roster holds the write lock briefly."""
    links = [(user, _generate_secret()) for user in users]
    columns = {"kind": "password", "label": "", "expires_at": utc_now() + _PASSWORD_LINK_LIFETIME}
    if rows := [columns | {"user_id": user.id, "digest": _hash_secret(secret)} for user, secret in links]:
        with db.begin_write():
            db.execute(insert(Token), rows)
    return links


def revoke_unenrolled_links(db: Db, user_ids: Collection[int]) -> None:
    """Revoke the password links of participants who are enrolled nowhere. Call it inside `begin_write()`."""
    participant_ids = select(User.id).where(User.id.in_(user_ids), User.role == "participant")
    is_enrolled = Token.user_id.in_(select(Member.user_id)) | Token.user_id.in_(select(Student.user_id))
    db.execute(delete(Token).where(Token.user_id.in_(participant_ids), Token.kind == "password", ~is_enrolled))


def authenticate_user(db: Db, name: str, password: str, address: str) -> User:
    user = find_user(db, name)
    with limit_failed_attempts(db, address, _get_attempt_target(user.name if user else name)):
        stored_hash = user.password_hash if user else None
        db.release()
        with _hash_semaphore:  # The dummy hash makes an unknown name take the same time.
            is_correct = check_password_hash(stored_hash or _get_dummy_hash(), password)
        if user is None or not is_correct:
            raise Unauthorized("That name and password do not match. An admin can reset your password.")
    _check_password_unchanged(user, stored_hash)
    return user


def _check_password_unchanged(user: User, password_hash: str | None) -> None:
    """Reject a password that was replaced while its hash was being verified."""
    if user.password_hash != password_hash:
        raise Unauthorized("The password has just been changed. Sign in with the new one.")


@cache
def _get_dummy_hash() -> str:
    return generate_password_hash(secrets.token_hex())


@contextmanager
def limit_failed_attempts(db: Db, address: str, target: str) -> Iterator[None]:
    """Rate-limit the enclosed credential check, which counts as a failed attempt if it raises.

    The attempt is recorded before the check and deleted on success, so concurrent requests cannot exceed a limit.
    """
    with db.begin_write():
        _delete_expired_attempts(db)
        has_address, has_target = Attempt.address == address, Attempt.target == target
        if (
            _count_attempts(db, has_address, has_target) >= MAX_ATTEMPTS_PER_ADDRESS_AND_TARGET
            or _count_attempts(db, has_target) >= MAX_ATTEMPTS_PER_TARGET
            or _count_attempts(db, has_address, Attempt.target != _ANONYMOUS_TARGET) >= MAX_ATTEMPTS_PER_ADDRESS
        ):
            raise TooManyRequests("Too many failed attempts. Wait 15 minutes and try again.")
        db.add(attempt := Attempt(address=address, target=target))
    identity = {"id": attempt.id, "created_at": attempt.created_at}
    yield
    with db.begin_write():
        db.execute(delete(Attempt).filter_by(**identity))  # A concurrent `delete_attempts` may have deleted the row.


def limit_anonymous_requests(db: Db, address: str) -> None:
    """Count one expensive anonymous request from `address`. It does not count against the limits on sign-ins."""

    def check_limit() -> None:
        is_recent = Attempt.created_at > utc_now() - timedelta(minutes=1)
        request_count = _count_attempts(db, Attempt.address == address, Attempt.target == _ANONYMOUS_TARGET, is_recent)
        if request_count >= MAX_ANONYMOUS_REQUESTS_PER_MINUTE:
            raise TooManyRequests(
                f"Your address has made {MAX_ANONYMOUS_REQUESTS_PER_MINUTE} anonymous requests for results within a "
                "minute. Sign in, or try again in a minute."
            )

    check_limit()  # A rejected request does not take the write lock.
    with db.begin_write():
        _delete_expired_attempts(db)
        check_limit()
        db.add(Attempt(address=address, target=_ANONYMOUS_TARGET))


def _count_attempts(db: Db, *conditions: ColumnElement[bool]) -> int:
    return db.scalars(select(func.count()).select_from(Attempt).where(*conditions)).one()


def _delete_expired_attempts(db: Db) -> None:
    db.execute(delete(Attempt).where(Attempt.created_at < utc_now() - _RATE_LIMIT_WINDOW))


def issue_token(
    db: Db,
    user: User,
    kind: str = "api",
    label: str = "",
    lifetime: timedelta | None = None,
    lti_identity_id: int | None = None,
) -> str:
    """Create a token and return its secret. Only the secret's hash is stored."""
    secret, label = _generate_secret(), normalize_line(label)[:80]
    expires_at = utc_now() + lifetime if lifetime else None
    with db.begin_write():
        db.execute(delete(Token).where(Token.user_id == user.id, Token.expires_at < utc_now()))
        if lifetime is None and len(list_api_tokens(db, user)) >= MAX_API_TOKENS:
            raise TooManyRequests(f"You have {MAX_API_TOKENS} tokens. Revoke one on your account page.")
        columns = {"label": label, "expires_at": expires_at, "lti_identity_id": lti_identity_id}
        db.add(Token(user=user, kind=kind, digest=_hash_secret(secret), **columns))
    return secret


def issue_token_idempotently(db: Db, user: User, label: str, *, newer_than: int, key: bytes) -> str:
    """Create an API token for a form that may be submitted twice, and return its secret.

    The secret is an HMAC of the token's id and `label` under `key`. A repeated request therefore finds the token
    among those with an id above `newer_than`, and returns its secret again although only the hash is stored.
    """

    def derive_secret(token: Token) -> str:
        return f"ga_{hmac.new(key, f'{token.id} {normalize_line(label)}'.encode(), 'sha256').hexdigest()}"

    with db.begin_write():
        for token in list_api_tokens(db, user):
            if token.id > newer_than and token.digest == _hash_secret(derive_secret(token)):
                return derive_secret(token)
        secret = issue_token(db, user, label=label, lti_identity_id=db.lti_identity_id)
        token = db.scalars(select(Token).filter_by(digest=_hash_secret(secret))).one()
        token.digest = _hash_secret(derive_secret(token))
        return derive_secret(token)


def begin_session(db: Db, user: User, lti_identity_id: int | None = None) -> str:
    """Create a session, and return the secret for its cookie."""
    verified_hash = user.password_hash
    with db.begin_write():
        _check_password_unchanged(user, verified_hash)
        return issue_token(db, user, "session", lifetime=SESSION_LIFETIME, lti_identity_id=lti_identity_id)


def end_session(db: Db, secret: str) -> None:
    with db.begin_write():
        db.execute(delete(Token).filter_by(digest=_hash_secret(secret), kind="session"))


def find_token(db: Db, secret: str, kind: str) -> Token | None:
    return db.scalar(_SELECT_VALID_TOKEN, {"digest": _hash_secret(secret), "kind": kind, "now": utc_now()})


def get_link_token(db: Db, secret: str, kind: str) -> Token:
    if token := find_token(db, secret, kind):
        return token
    raise NotFound("This link has been used or has expired. An admin can make a new one.")


def consume_link(db: Db, secret: str, kind: str) -> User:
    with db.begin_write():
        db.delete(token := get_link_token(db, secret, kind))
        return token.user


def list_api_tokens(db: Db, user: User) -> list[Token]:
    """A user who came from an LMS gets only the tokens of that identity."""
    tokens = db.scalars(select(Token).where(Token.user_id == user.id, Token.kind == "api").order_by(Token.id))
    return [token for token in tokens if db.lti_identity_id in (None, token.lti_identity_id)]


def revoke_token(db: Db, user: User, token_id: int) -> None:
    with db.begin_write():
        token = db.get(Token, token_id)
        if token not in list_api_tokens(db, user):
            raise NotFound(f"You have no token {token_id}.")
        db.delete(token)


def revoke_all_tokens(db: Db, user: User) -> None:
    with db.begin_write():
        db.execute(delete(Token).filter_by(user_id=user.id, kind="api"))


def _generate_secret() -> str:
    return f"ga_{secrets.token_urlsafe(32)}"


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
