"""Decoding, normalization and validation of user-supplied text."""

import re
import unicodedata

from charset_normalizer import from_bytes

from gridarena.server.errors import ApiError


def decode_text(content: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Return (text, encoding). Without `encoding`, detect UTF-8, UTF-16 or Windows-1252."""
    text = from_bytes(
        content, cp_isolation=[encoding] if encoding else ["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    if text is None:
        raise ApiError(
            f"This is not a text file in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            "Save it as UTF-8 text (in a spreadsheet: CSV UTF-8)."
        )
    return str(text), text.encoding


def normalize_line(text: str) -> str:
    """Collapse whitespace, and remove control characters and bidirectional overrides."""
    spaced = " ".join(unicodedata.normalize("NFC", text).split())
    return spaced if spaced.isprintable() else "".join(filter(str.isprintable, spaced)).strip()


def validate_name(text: str, label: str, max_length: int = 80) -> str:
    """Return `text` normalized. `label` names the field in the error for an invalid length."""
    name = normalize_line(text)
    if not 1 <= len(name) <= max_length:
        raise ApiError(f"{label} must have 1 to {max_length} characters, got {len(name)}.")
    return name


def is_email(text: str) -> bool:
    return bool(re.fullmatch(r"[^@\s]+@[^@\s]+", text))


def mask_email(name: str) -> str:
    """Return `name` without its domain, if it is an email address."""
    local_part, separator, _ = name.partition("@")
    return f"{local_part}@..." if separator else name


def normalize_name(name: str) -> str:
    """Return the comparison key of `name`: NFKC-normalized and case-folded."""
    return unicodedata.normalize("NFKC", normalize_line(name)).casefold()


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", normalize_name(text))


def is_query_match(query: str, *texts: str | None) -> bool:
    """Return whether `texts` contain every word of `query`, ignoring case and accents."""
    searched_text = _strip_accents(" ".join(filter(None, texts)))
    return all(word in searched_text for word in _strip_accents(query).split())


def _strip_accents(text: str) -> str:
    return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()
