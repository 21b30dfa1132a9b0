"""The one way in which this computer calls Google: JSON over one logged-in session. Only the bucket has a client."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from typing import Any

from google.api_core import exceptions
from google.api_core.retry import Retry, if_transient_error
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import AuthorizedSession

from launcher.common.errors import Unavailable
from launcher.google.dates import set_clock_by
from launcher.google.errors import Failure, explained
from launcher.google.login import default_login

REDIRECT = "LAUNCHER_GOOGLE_API"
VERSIONS = {"compute": "compute/v1", "tpu": "v2"}  # the start of a service's paths, where it is not v1

RETRY = Retry(if_transient_error, initial=0.3, timeout=3)  # for reads; only its caller knows if a write can be repeated
READ_TIMEOUT = 10.0  # seconds
LIST_TIMEOUT = 60.0  # for a page of a list; one that covers all zones waits for the slowest of them
WRITE_TIMEOUT = 60.0

type Json = dict[str, Any]


def endpoint(service: str) -> str:
    return os.environ.get(REDIRECT) or f"https://{service}.googleapis.com"


def credentials() -> Credentials:
    """The user's application default credentials. They are never sent to a redirected endpoint."""
    return AnonymousCredentials() if os.environ.get(REDIRECT) else default_login()


def storage_credentials() -> Credentials | None:
    """With none, Google's client goes to an emulator anonymously."""
    return None if os.environ.get("STORAGE_EMULATOR_HOST") else default_login()


@cache
def _session(url: str) -> AuthorizedSession:
    session = AuthorizedSession(credentials())
    set_clock_by(session, url)
    return session


def _call(method: str, service: str, path: str, body: object, query: Json, timeout: float) -> Json:
    """`service` may name another version than the usual one, as in tpu/v2alpha1."""
    service, _, version = service.partition("/")
    url = f"{endpoint(service)}/{version or VERSIONS.get(service, 'v1')}/{path}"
    response = _session(endpoint(service)).request(method, url, json=body, params=query, timeout=timeout)
    if not response.ok:
        raise exceptions.from_http_response(response)
    answer: Json = response.json()
    return answer


def get(service: str, path: str, **query: object) -> Json:
    return RETRY(_call)("GET", service, path, None, query, READ_TIMEOUT)


def send(method: str, service: str, path: str, body: object = None, **query: object) -> Json:
    return _call(method, service, path, body, query, WRITE_TIMEOUT)


def pages(service: str, path: str, **query: object) -> Iterator[Json]:
    """Every page of a list."""
    token = None
    while token != "":
        page = RETRY(_call)("GET", service, path, None, {**query, "pageToken": token}, LIST_TIMEOUT)
        yield page
        token = page.get("nextPageToken", "")


def items(service: str, path: str, field: str, **query: object) -> list[Json]:
    """All that the pages of a list hold under `field`."""
    return [item for page in pages(service, path, **query) for item in page.get(field, [])]


def look_up(service: str, path: str) -> Json | None:
    """None only where Google confirms that the resource does not exist."""
    with calling(f"look up {path}"), unless_missing():
        return get(service, path)
    return None


def instant(timestamp: str | None) -> float:
    """Unix time, or 0 for a timestamp that is not set."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0.0


def text_of(error: exceptions.GoogleAPICallError) -> str:
    """The status and Google's own words, without the request's address."""
    words = error.message.partition(": ")[2] if error.message.startswith(("GET", "P", "DELETE")) else ""
    quotas = [item.get("description", "") for detail in error.details for item in _violations(detail)]
    return " ".join([f"Error {int(error.code or 0)}:", (words or error.message)[:1000], *quotas])


def _violations(detail: object) -> list[dict[str, str]]:
    return detail.get("violations", []) if isinstance(detail, dict) else []


@contextmanager
def calling(doing: str) -> Iterator[None]:
    """Turn the libraries' errors into ours. `doing` reads on from 'Could not'."""
    try:
        yield
    except (exceptions.RetryError, TransportError, OSError) as error:
        cause = getattr(error, "cause", None) or error
        said = text_of(cause) if isinstance(cause, exceptions.GoogleAPICallError) else str(cause)
        raise Unavailable(f"Could not {doing}: {said[:400].rstrip('.')}. {Failure.TRANSIENT.advice}") from error
    except GoogleAuthError as error:
        raise Unavailable(f"Could not {doing}: {error} {Failure.CREDENTIALS.advice}") from error
    except exceptions.GoogleAPICallError as error:
        raise explained(doing, text_of(error)) from error


@contextmanager
def unless_missing() -> Iterator[None]:
    """Suppress Google's own 404. One from a proxy or a captive portal confirms nothing."""
    try:
        yield
    except exceptions.NotFound as error:
        if "json" not in error.response.headers.get("content-type", ""):
            raise ConnectionError("something other than Google's API answered 404") from error


def rounds(seconds: float, longest_pause: float = 10) -> Iterator[float]:
    """Yield the time that has passed: at once, then after growing pauses, until `seconds` are over."""
    started, pause = time.monotonic(), 0.1
    while True:
        yield time.monotonic() - started
        left = started + seconds - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, longest_pause)
