"""A user's identifiers (user name, email, student ID, full name): validation, and matching them in free text."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import select

from gridarena.server.errors import ApiError
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import FormerName, User
from gridarena.server.text import is_email, normalize_name, validate_name

DETAIL_LABELS = ("user name", "email", "student ID", "full name")
_MAX_DETAIL_LENGTHS = (80, 254, 80, 200)
MIN_NUMERIC_IDENTIFIER_LENGTH = 4
"""A shorter number cannot be distinguished from a count or a team number."""
_DATE_OR_SUBMISSION_ID = r"\d{4}-\d\d-\d\d|submission \d+"


class UserDetails(NamedTuple):
    name: str
    email: str
    student_id: str
    full_name: str

    def __str__(self) -> str:
        parts = [self.full_name, self.email != self.name and self.email, self.student_id and f"ID {self.student_id}"]
        summary = "; ".join(part for part in parts if isinstance(part, str) and part)
        return f"{self.name} ({summary})" if self.name and summary else self.name or summary

    def normalize(self) -> UserDetails:
        """Return the comparison key of each field."""
        name, email, student_id, full_name = self
        return UserDetails(normalize_name(name), email, normalize_student_id(student_id), normalize_name(full_name))


def get_user_details(user: User) -> UserDetails:
    return UserDetails(user.name, user.email or "", user.student_id, user.full_name)


def validate_details(name: str, email: str, student_id: str, full_name: str) -> UserDetails:
    """Return the normalized fields. Any of them may be empty."""
    fields = zip((name, normalize_name(email), student_id, full_name), DETAIL_LABELS, _MAX_DETAIL_LENGTHS, strict=True)
    details = UserDetails(*(text.strip() and validate_name(text, f"The {name}", limit) for text, name, limit in fields))
    if details.email and not is_email(details.email):
        raise ApiError(f"{email!r} is not an email address.")
    return details


def get_default_team_name(user_name: str) -> str:
    """Return the name of the user's solo team. It omits an email's domain, because leaderboards show it."""
    return user_name.partition("@")[0] or "team"


def normalize_student_id(student_id: str) -> str:
    """Return the comparison key of `student_id`. It ignores leading zeros, which spreadsheets drop."""
    key = normalize_name(student_id)
    return key.lstrip("0") or key[:1]


class MentionMatcher:
    """Matches a user's current and former user names, email, student ID and full name, as whole words in any case.

    The longest identifier wins, so `student-1` does not match inside another user's `student-1-2`. An identifier that
    another user currently has, other than the user name, is left to that user.
    """

    def __init__(self, db: Db, user: User) -> None:
        former_names = db.execute(select(FormerName.user_id, FormerName.name)).all()
        other_users = db.scalars(select(User).where(User.id != user.id))
        self._others = {identifier for other in other_users for identifier in _get_identifiers(other)}
        shared_keys = {normalize_name(identifier) for identifier in self._others} - {user.key}
        self._others |= {name for user_id, name in former_names if user_id != user.id}
        self.user_names = {user.name} | {
            name for user_id, name in former_names if user_id == user.id and normalize_name(name) not in shared_keys
        }
        candidates = {*_get_identifiers(user), *self.user_names, *map(get_default_team_name, self.user_names)}
        self._own = {text for text in candidates if _is_distinctive(text) and normalize_name(text) not in shared_keys}
        self._own_keys = {normalize_name(identifier) for identifier in self._own}
        self._own_pattern = _compile_pattern(self._own)

    def is_mentioned(self, text: str) -> bool:
        return self.replace_user(text, "") != text

    def is_mentioned_unambiguously(self, text: str) -> bool:
        """Return whether `text` has an identifier that is neither one word nor a number, such as `Ann Lee`."""
        identifiers = (match[0] for match in self._compile_for(text).finditer(text) if self._is_own(match))
        return any(not (identifier.isalpha() or identifier.isdecimal()) for identifier in identifiers)

    def replace_user(self, text: str, replacement: str) -> str:
        if not self._own_pattern.search(text):
            return text
        return self._compile_for(text).sub(lambda match: replacement if self._is_own(match) else match[0], text)

    def replace_others(self, text: str, replacement: str) -> str:
        pattern = self._compile_for(text)
        return pattern.sub(lambda match: match[0] if match["number"] or self._is_own(match) else replacement, text)

    def _is_own(self, match: re.Match[str]) -> bool:
        return normalize_name(match[0]) in self._own_keys

    def _compile_for(self, text: str) -> re.Pattern[str]:
        folded = text.casefold()
        others = {other for other in self._others if other.casefold() in folded and _is_distinctive(other)}
        return _compile_pattern(self._own | others)


def _get_identifiers(user: User) -> set[str]:
    return {user.name, get_default_team_name(user.name), user.email or "", user.student_id, user.full_name} - {""}


def _is_distinctive(identifier: str) -> bool:
    return not identifier.isdecimal() or len(identifier) >= MIN_NUMERIC_IDENTIFIER_LENGTH


def _compile_pattern(identifiers: Iterable[str]) -> re.Pattern[str]:
    longest_first = map(re.escape, sorted(identifiers, key=len, reverse=True))
    alternatives = "|".join([f"(?P<number>{_DATE_OR_SUBMISSION_ID})", *longest_first])
    return re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])", re.IGNORECASE)
