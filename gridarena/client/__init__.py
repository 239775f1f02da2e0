"""A client for a GridArena server's API."""

import io
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2

_MAX_ATTEMPTS = 4


class ServerError(Exception):
    """The server rejected a request, or is unreachable. `status` is the HTTP status, if there was a response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _ProgressFile(io.FileIO):
    def __init__(self, path: Path, on_read: Callable[[], None]) -> None:
        super().__init__(path)
        self._on_read = on_read

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        self._on_read()
        return chunk


class Client:
    """Calls a server's HTTP API. A method that reads is named after its resource, and returns the decoded JSON.

    Args:
        server: The server's URL, such as "https://arena.example.org".
        token: An API token. Without one, only what is public can be read.

    Raises:
        ServerError: From any method, if the server rejects the request or is unreachable.
    """

    def __init__(self, server: str, token: str | None = None) -> None:
        self.server = server.rstrip("/")
        self._http = httpx2.Client(headers={"Authorization": f"Bearer {token}"} if token else {}, timeout=60)

    def close(self) -> None:
        self._http.close()

    def create_token(self, name: str, password: str, label: str = "") -> str:
        return self._request_json("POST", "tokens", json={"name": name, "password": password, "label": label})["token"]

    def me(self) -> dict[str, Any]:
        return self._request_json("GET", "me")

    def challenges(self) -> list[dict[str, Any]]:
        return self._request_json("GET", "challenges", params={"limit": 1000})["challenges"]

    def challenge(self, slug: str) -> dict[str, Any]:
        return self._request_json("GET", "challenges", slug)

    def runtime(self) -> dict[str, Any]:
        """Return the server's Python version, and the top-level packages that uploaded code can import."""
        return self._request_json("GET", "runtime")

    def standing(self, slug: str) -> dict[str, Any]:
        return self._request_json("GET", "challenges", slug, "standing")

    def leaderboard(
        self, slug: str, board: str | None = None, offset: int = 0, limit: int = 50, search: str = ""
    ) -> dict[str, Any]:
        query = {"offset": offset, "limit": limit, "q": search} | ({"board": board} if board else {})
        return self._request_json("GET", "challenges", slug, "leaderboard", params=query)

    def submissions(self, slug: str, offset: int = 0, limit: int = 50) -> list[dict[str, Any]]:
        query = {"offset": offset, "limit": limit}
        return self._request_json("GET", "challenges", slug, "submissions", params=query)["submissions"]

    def submission(self, submission_id: int, wait: float = 0) -> dict[str, Any]:
        """Return a submission, after waiting up to `wait` seconds for it to finish."""
        return self._request_json("GET", "submissions", str(submission_id), params={"wait": wait}, timeout=wait + 60)

    def diagnosis(self, submission_id: int, task: int = 0) -> dict[str, Any]:
        """Return why a scored submission fails on the public seeds of the task with index `task`."""
        return self._request_json("GET", "submissions", str(submission_id), "diagnosis", params={"task": task})

    def submit(
        self,
        slug: str,
        files: Mapping[str, Path],
        agent: str | None = None,
        options: Sequence[str] = (),
        progress: Callable[[int], None] = lambda sent: None,
        attachments: Sequence[Path] = (),
    ) -> dict[str, Any]:
        """Upload `files`, by name. Each option is "KEY=VALUE". `progress` is called with the bytes sent so far."""
        with ExitStack() as stack:
            paths = [("checkpoint", *item) for item in files.items()]
            paths += [("attachment", path.name, path) for path in attachments]
            parts: list[tuple[str, tuple[str, _ProgressFile]]] = []
            for field, name, path in paths:
                file = _ProgressFile(path, lambda: progress(sum(part.tell() for _, (_, part) in parts)))
                parts.append((field, (name, stack.enter_context(file))))
            form = {"agent": agent or "", "options": list(options)}
            return self._request_json("POST", "challenges", slug, "submissions", data=form, files=parts)

    def _request_json(self, method: str, *path: str, **request: Any) -> Any:
        url = "/".join([self.server, "api/v1", *(quote(part, safe="") for part in path)])
        response = self._send_with_retries(method, url, request)
        try:
            body = response.json()
            if response.is_success:
                return body
            raise ServerError(body["error"], response.status_code)
        except ValueError, KeyError, TypeError:
            status_line = f"{response.status_code} {response.reason_phrase}"
            redirect = f", pointing to {response.headers['location']}" if response.has_redirect_location else ""
            raise ServerError(
                f"{self.server} answered {status_line}{redirect}, not as GridArena does.", response.status_code
            ) from None

    def _send_with_retries(self, method: str, url: str, request: dict[str, Any]) -> httpx2.Response:
        """Retry on 502, 503 and broken connections. This is safe for uploads, which are idempotent."""
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            try:
                response = self._http.request(method, url, **request)
                if response.status_code not in (502, 503) or attempt == _MAX_ATTEMPTS:
                    break
            except (httpx2.TransportError, httpx2.InvalidURL) as error:
                is_interrupted = isinstance(error, httpx2.ReadError | httpx2.WriteError | httpx2.RemoteProtocolError)
                if not is_interrupted or attempt == _MAX_ATTEMPTS:
                    raise ServerError(
                        f"Cannot reach {self.server}: {error}. Check the address, and that it is running."
                    ) from None
            time.sleep(attempt)
        return response
