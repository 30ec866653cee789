"""Reading an upstream's error, in any of the shapes that providers give it."""

import json

from sotto_app.core.errors import UpstreamError

LONGEST_MESSAGE = 2000


def upstream_error(
    body: object, status: int | None = None, retry_after: str | None = None
) -> UpstreamError:
    """`status` is None for an error that came inside a reply with status 200."""
    if isinstance(body, list) and body:
        body = body[0]
    error = (body.get("error") or body) if isinstance(body, dict) else body
    details = error if isinstance(error, dict) else {}
    message = details.get("message") or details.get("detail") or error or "no message"
    code = details.get("code")
    if status is None:
        if code in (401, "invalid_api_key"):
            return key_refused(401)
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
    text = message if isinstance(message, str) else json.dumps(message, default=str)
    return UpstreamError(
        text[:LONGEST_MESSAGE],
        status,
        param=_text(details.get("param")),
        code=_text(code),
        kind=_text(details.get("type")),
        retry_after=retry_after,
    )


def key_refused(status: int) -> UpstreamError:
    """The upstream's message is left out: providers quote part of the key in it."""
    message = (
        f"The upstream refused Sotto's API key for it (HTTP {status}). Your own key is fine; an "
        "operator must check UPSTREAM_API_KEY or the key in the admin."
    )
    return UpstreamError(message, 502, code="upstream_key_refused")


def broken(reason: str) -> UpstreamError:
    return UpstreamError(f"The upstream's reply {reason}.", 502, code="upstream_broken")


def _text(value: object) -> str | None:
    return None if value is None else str(value)[:200]
