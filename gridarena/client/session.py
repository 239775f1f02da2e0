"""Resolves the server URL and the API token from arguments, the environment and the saved logins."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_config_path

from gridarena.client import Client, ServerError
from gridarena.plugins.errors import GridArenaError

DEFAULT_SERVER = "http://127.0.0.1:8000"


@contextmanager
def open_client(server: str | None, token: str | None = None) -> Iterator[Client]:
    """Yield a client for `server`. A saved token is sent only to the server that it was saved for."""
    logins = _read_logins()
    url = (server or os.environ.get("GRIDARENA_SERVER") or logins["server"]).rstrip("/")
    if not url.startswith(("http://", "https://")):
        raise GridArenaError(f"The server's address must start with https:// or http://, and {url!r} does not.")
    token = (token or os.environ.get("GRIDARENA_TOKEN") or logins["tokens"].get(url, "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise GridArenaError("That token has characters that no token has. Copy it again.")
    try:
        with closing(Client(url, token)) as client:
            yield client
    except ServerError as error:
        raise GridArenaError(str(error)) from None


def save_login(server: str, token: str) -> Path:
    logins, path = _read_logins(), _get_login_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(json.dumps({"version": 1, "server": server, "tokens": logins["tokens"] | {server: token}}))
    return path


def _read_logins() -> dict[str, Any]:
    path = _get_login_path()
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"server": DEFAULT_SERVER, "tokens": {}}
    except ValueError:
        raise GridArenaError(f"{path} is damaged. Delete it and run `gridarena login`.") from None


def _get_login_path() -> Path:
    return user_config_path("gridarena") / "login.json"
