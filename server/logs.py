"""Logging for the server's processes."""

import logging
import re

_SECRETS = re.compile(r"ga_[\w-]{20,}|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)")


def redact_secrets(text: str) -> str:
    """Mask tokens, which appear in the paths of failed requests, and the credentials in URLs."""
    return _SECRETS.sub("***", text)


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(super().format(record))


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("gridarena").setLevel(logging.INFO)
