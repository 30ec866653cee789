"""Turning what went wrong on the wire into an `UpstreamError` that never holds the key."""

import re

import aiohttp
import httpx2

from sotto_app.core.errors import UpstreamError
from sotto_app.core.incoming.failures import broken, key_refused, upstream_error
from sotto_app.core.messages import Json
from sotto_app.runtime import codec
from sotto_app.runtime.endpoint import Endpoint

_ABOUT_THE_KEY = re.compile(r"key|auth|token|credential|permission|access|forbidden", re.I)
_INVALID_KEY = re.compile(r"api.?key.{0,12}(not valid|invalid|expired)|valid api.?key", re.I)


def without_key(endpoint: Endpoint, payloads: list[Json]) -> list[Json]:
    """An error inside a reply is the last thing in it, and may quote the key."""
    for index, payload in list(enumerate(payloads))[-2:]:
        if endpoint.api_key and (payload.get("error") or payload.get("type") == "error"):
            payloads[index] = codec.loads(_redacted(endpoint, codec.dumps(payload).decode()))
    return payloads


def _redacted(endpoint: Endpoint, text: str) -> str:
    # A placeholder such as "x" is no secret, and replacing it would garble the message.
    return text.replace(endpoint.api_key, "[key]") if len(endpoint.api_key) >= 8 else text


def refusal(endpoint: Endpoint, response: httpx2.Response) -> UpstreamError:
    text, status = _redacted(endpoint, response.text), response.status_code
    if status < 400:
        return broken(f"is a redirect (HTTP {status}); set the upstream's URL to where it leads")
    about_key = _ABOUT_THE_KEY if status == 403 else _INVALID_KEY
    if status == 401 or (status in (400, 403) and about_key.search(text)):
        return key_refused(status)
    try:
        body = codec.loads(text)
    except ValueError:
        body = text or f"HTTP {status}"
    retry_after = response.headers.get("retry-after", "")
    is_sound = re.fullmatch(r"[\w ,:.+-]{1,40}", retry_after, re.ASCII)
    return upstream_error(body, status, retry_after if is_sound else None)


def unreachable(endpoint: Endpoint, error: BaseException) -> UpstreamError:
    while error.__cause__ and not isinstance(error, httpx2.ReadTimeout | httpx2.ReadError):
        error = error.__cause__
    if isinstance(error, httpx2.ReadTimeout) or type(error) is TimeoutError:
        message = f"The upstream '{endpoint.name}' gave no reply within {endpoint.timeout:g} s."
        return UpstreamError(message, 504, code="upstream_timeout")
    if isinstance(error, httpx2.ReadError | aiohttp.ServerDisconnectedError):
        return broken("ended before it was complete")
    message = f"The upstream '{endpoint.name}' could not be reached ({type(error).__name__})."
    return UpstreamError(message, 502, code="upstream_unreachable")
