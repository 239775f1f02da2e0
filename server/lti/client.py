"""Calls a platform's services through pylti1p3. Each request is bounded in time and size, and stays on the platform."""

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from typing import Any, override

import requests
import urllib3
from pydantic import ValidationError
from pylti1p3.assignments_grades import AssignmentsGradesService
from pylti1p3.deep_link import DeepLink
from pylti1p3.deep_link_resource import DeepLinkResource
from pylti1p3.exception import LtiException, LtiServiceException
from pylti1p3.grade import Grade
from pylti1p3.lineitem import LineItem as LibraryLineItem
from pylti1p3.names_roles import NamesRolesProvisioningService
from pylti1p3.registration import Registration
from pylti1p3.service_connector import ServiceConnector

from gridarena.server.courses.rosters.parsing import MAX_ROSTER_ENTRIES
from gridarena.server.errors import format_validation_error
from gridarena.server.lti.keys import KeyPair
from gridarena.server.lti.messages import CourseMember, Launch, LineItem
from gridarena.server.lti.platforms import PlatformError, ScoreRejected, check_url
from gridarena.server.spec import ChallengeSpec
from gridarena.server.storage.models import LtiPlatform

TIMEOUT_SECONDS = 15
_KEY_SET_TIMEOUT_SECONDS = 5
"""Launches wait for the key set on the web server's threads."""
_TOTAL_TIMEOUT_SECONDS = 90
_MAX_RESPONSE_BYTES = 20_000_000
_MAX_REQUESTS = 1000
_MAX_LINE_ITEMS = 1000
_SCOPE_PREFIX = "https://purl.imsglobal.org/spec/lti-ags/scope/"


class _BoundedSession(requests.Session):
    """pylti1p3 sets no timeout, and sends its access token to any URL that a response names."""

    def __init__(self, platform: LtiPlatform) -> None:
        super().__init__()
        self.headers["User-Agent"] = "GridArena"
        self._platform, self._request_count = platform, 0
        self._deadline = time.monotonic() + _TOTAL_TIMEOUT_SECONDS

    @override
    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """It is also called for each redirect."""
        check_url(self._platform, request.url or "")
        self._request_count += 1
        if self._request_count > _MAX_REQUESTS:
            raise PlatformError(f"{self._platform.name} sent more than {_MAX_REQUESTS:,} pages.")
        if time.monotonic() > self._deadline:
            raise requests.Timeout
        timeout = min(options.get("timeout") or TIMEOUT_SECONDS, TIMEOUT_SECONDS)
        deadline = time.monotonic() + timeout

        def read_body(response: requests.Response, **_: Any) -> None:
            """The timeout of `requests` applies to each read, so a slow stream would never reach it."""
            body = bytearray()
            with response.raw as stream:
                while chunk := stream.read1(1 << 16, decode_content=True):
                    body += chunk
                    if time.monotonic() > deadline:
                        raise requests.Timeout
                    if len(body) > _MAX_RESPONSE_BYTES:
                        raise PlatformError(f"{self._platform.name} sent more than {_MAX_RESPONSE_BYTES:,} bytes.")
            response.raw = io.BytesIO(body)

        request.hooks = {"response": [read_body]}
        return super().send(request, **options | {"timeout": timeout})


class _Connector(ServiceConnector):
    """pylti1p3 leaves the token cache to a subclass. A client is closed long before a token expires."""

    def __init__(self, registration: Registration, session: requests.Session) -> None:
        super().__init__(registration, session)
        self._tokens: dict[str, str] = {}

    def _get_cached_access_token(self, scope_key: str) -> str | None:
        return self._tokens.get(scope_key)

    def _cache_access_token(self, scope_key: str, access_token: str, expires_in: float) -> None:
        self._tokens[scope_key] = access_token


class PlatformClient:
    """A context manager for one short series of requests. Its methods raise `PlatformError`."""

    def __init__(self, platform: LtiPlatform, key: KeyPair) -> None:
        self._platform, self._session = platform, _BoundedSession(platform)
        self._registration = (
            Registration()
            .set_issuer(platform.issuer)
            .set_client_id(platform.client_id)
            .set_auth_token_url(platform.token_url)
            .set_auth_audience(platform.token_audience)
            .set_tool_private_key(key.private_pem)
            .set_tool_public_key(key.public_pem)
        )
        self._connector = _Connector(self._registration, self._session)

    def __enter__(self) -> PlatformClient:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def fetch_keys(self) -> list[dict[str, Any]]:
        with self._translate_errors("its public keys"):
            response = self._session.get(self._platform.key_set_url, timeout=_KEY_SET_TIMEOUT_SECONDS)
            if not response.ok:
                raise LtiServiceException("", response)
            return [dict(key) for key in response.json()["keys"]]

    def fetch_members(self, url: str) -> list[CourseMember]:
        """Return the members on all pages."""
        service = NamesRolesProvisioningService(self._connector, {"context_memberships_url": url})
        members: list[CourseMember] = []
        page_url: str | None = url
        with self._translate_errors("the roster"):
            while page_url:
                page = service.get_nrps_data(page_url)
                members += map(CourseMember.model_validate, page["body"]["members"])
                if len(members) > 2 * MAX_ROSTER_ENTRIES:
                    raise PlatformError(f"{self._platform.name} lists more than {2 * MAX_ROSTER_ENTRIES:,} members.")
                page_url = _get_next_page_url(page["headers"])
        return members

    def fetch_line_items(self, url: str, granted_scopes: Sequence[str]) -> list[LineItem] | None:
        """Return None if the platform has not granted a scope that lists them."""
        scopes = [_SCOPE_PREFIX + name for name in ("lineitem.readonly", "lineitem")]
        if not (scopes := [scope for scope in scopes if scope in granted_scopes]):
            return None
        service_data: Any = {"scope": scopes[:1], "lineitems": url}
        with self._translate_errors("its assignments"):
            items = AssignmentsGradesService(self._connector, service_data).get_lineitems()
            return [LineItem.model_validate(item) for item in islice(items, _MAX_LINE_ITEMS)]

    def send_score(self, line_item_url: str, subject: str, score: float, maximum: float, timestamp: datetime) -> None:
        """The platform ignores or refuses a score whose `timestamp` is older than that of the score it has."""
        grade = (
            Grade()
            .set_user_id(subject)
            .set_score_given(score)
            .set_score_maximum(maximum)
            .set_timestamp(timestamp.isoformat(timespec="milliseconds"))
            .set_activity_progress("Completed")
            .set_grading_progress("FullyGraded")
        )
        service_data: Any = {"scope": [f"{_SCOPE_PREFIX}score"], "lineitem": line_item_url}
        with self._translate_errors("the mark", ScoreRejected):
            AssignmentsGradesService(self._connector, service_data).put_grade(grade)

    def sign_deep_link(self, launch: Launch, launch_url: str, spec: ChallengeSpec) -> str:
        """Return the JWT that makes the platform create an assignment for the challenge."""
        line_item = LibraryLineItem().set_score_maximum(spec.points).set_label(spec.title).set_tag(spec.slug)
        resource = DeepLinkResource().set_url(launch_url).set_title(spec.title).set_lineitem(line_item)
        deep_link = DeepLink(self._registration, launch.deployment_id, {"data": launch.return_data})
        claims = deep_link.get_message_jwt([resource.set_custom_params({"challenge": spec.slug})])
        return deep_link.encode_jwt({name: value for name, value in claims.items() if value is not None})

    @contextmanager
    def _translate_errors(self, resource: str, rejection: type[PlatformError] = PlatformError) -> Iterator[None]:
        name = self._platform.name
        try:
            yield
        except LtiServiceException as error:
            status = error.response.status_code
            if "client_assertion" in str(error.response.request.body):
                raise PlatformError(
                    f"{name} gave no access token for {resource} (HTTP {status}). An admin should check the "
                    "registration on both sides, and that the service is enabled for this tool."
                ) from None
            error_type = PlatformError if status in (401, 429, 502, 503, 504) else rejection
            raise error_type(f"{name} refused the request for {resource} (HTTP {status}).") from None
        except requests.Timeout, urllib3.exceptions.TimeoutError:
            raise PlatformError(f"{name} did not respond in time to the request for {resource}.") from None
        except ValidationError as error:
            raise PlatformError(f"{name} sent invalid data for {resource}. {format_validation_error(error)}") from None
        except LtiException, ValueError, LookupError, TypeError, AttributeError, RecursionError:
            raise PlatformError(f"{name} sent an invalid response to the request for {resource}.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise PlatformError(f"{name} cannot be reached for {resource} ({type(error).__name__}).") from None


def _get_next_page_url(headers: Any) -> str | None:
    """pylti1p3's own pattern misses valid forms of the Link header, such as `rel=next`, and would drop pages."""
    response = requests.Response()
    response.headers.update(headers)
    return response.links.get("next", {}).get("url")
