"""The one shape in which a request or a run fails, and how upstreams' errors are read into it."""

import json
import re
from dataclasses import dataclass

from sotto_app.core.messages import Json, parse_json

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}


@dataclass(frozen=True, slots=True)
class Problem:
    """What went wrong, in the terms of OpenAI's error body."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None
    kind: str | None = None
    retry_after: str | None = None

    def as_openai_error(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = self.kind or _KINDS.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


class SottoError(Exception):
    """An exception that carries a `Problem`, built from the same arguments."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        kind: str | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.problem = Problem(message, status, param, code, kind, retry_after)


class RequestError(SottoError):
    """Sotto will not serve this request."""


class UpstreamError(SottoError):
    """A call to a model failed."""


MAX_MESSAGE_LENGTH = 2000
MAX_WRAPPERS = 4
# The first pattern that is found in an error's code or type gives its status.
_STATUS_PATTERNS = (
    (r"invalid_api_key|authenticat", 401),
    (r"rate.?limit|too.?many.?requests|quota|resource.?exhausted|throttl|slow.?down", 429),
    (r"billing|payment", 402),
    (r"permission", 403),
    (r"model.?not.?found|^not.?found", 404),
    (r"request.?too.?large", 413),
    (r"overload|unavailable", 503),
    (r"time.?out|deadline", 504),
    (r"invalid|bad.?request|context|policy|filter|unsupported|image|validation", 400),
)


def read_upstream_error(
    body: object, status: int | None = None, retry_after: str | None = None
) -> UpstreamError:
    """Read an error in any of the shapes that providers give it.

    `status` is None for an error that came inside a reply with status 200.
    """
    details = _find_details(body)
    message, code, kind = _read_message(details), details.get("code"), details.get("type")
    metadata = details.get("metadata")
    if isinstance(metadata, dict) and (raw := metadata.get("raw")):  # OpenRouter relays a host's.
        relayed = parse_json(raw) if isinstance(raw, str) else raw
        message += f": {_read_message(_find_details(relayed or raw))}"
    if status is None:
        status = _infer_status(details)
        if status == 401:
            return key_refused_error(status)
    return UpstreamError(
        message[:MAX_MESSAGE_LENGTH],
        status,
        param=_clip(details.get("param")),
        code=_clip(code),
        kind=_clip(kind),
        retry_after=retry_after,
    )


def _find_details(body: object) -> Json:
    """Return the object that describes the error, inside whatever lists and keys wrap it."""
    for _ in range(MAX_WRAPPERS):
        if isinstance(body, list) and body:
            body = body[0]
        if not isinstance(body, dict):
            break
        inner = next(filter(None, map(body.get, ("error", "errors", "base_resp"))), None)
        if not isinstance(inner, dict | list):
            return body
        body = inner
    return {"message": body}


def _read_message(details: Json) -> str:
    names = ("message", "detail", "msg", "status_msg", "error")
    message = next(filter(None, map(details.get, names)), details or "no message")
    if isinstance(message, str):
        return message
    return json.dumps(message, default=str)


def _infer_status(details: Json) -> int:
    """Return the HTTP status that an error's code or type stands for."""
    labels = [str(details.get(name, "")) for name in ("code", "status", "status_code", "type")]
    for label in labels:
        if re.fullmatch(r"[45]\d\d", label, re.ASCII):
            return int(label)
    for label in labels:
        for pattern, status in _STATUS_PATTERNS:
            if re.search(pattern, label, re.IGNORECASE):
                return status
    return 502


def key_refused_error(status: int) -> UpstreamError:
    """Build the error without the upstream's message, which may quote part of the key."""
    message = (
        f"The upstream refused Sotto's API key for it (HTTP {status}). Your own key is fine; an "
        "operator must check UPSTREAM_API_KEY or the key in the admin."
    )
    return UpstreamError(message, 502, code="upstream_key_refused")


def broken_reply_error(reason: str) -> UpstreamError:
    return UpstreamError(f"The upstream's reply {reason}.", 502, code="upstream_broken")


def _clip(value: object) -> str | None:
    if value is None:
        return None
    return str(value)[:200]
