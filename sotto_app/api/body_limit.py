"""The limit on a request's body, for the routes that stock Django serves.

Django reads a whole body to disk before any check, and ignores one that has no declared length.
"""

from typing import Any

from django.conf import settings

from sotto_app.api.bodies import too_large
from sotto_app.api.middleware import refusal
from sotto_app.api.openai.handler import Receive, Scope, Send


async def serve_limited(django: Any, scope: Scope, receive: Receive, send: Send) -> None:
    limit, size = settings.SOTTO_MAX_BODY_BYTES, 0
    declared = dict(scope["headers"]).get(b"content-length", b"").strip()

    async def counting() -> dict[str, Any]:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
            await _refuse(scope, send)
            return {"type": "http.disconnect"}
        if not declared and message["type"] == "http.request" and not message.get("more_body"):
            scope["headers"] = [*scope["headers"], (b"content-length", b"%d" % size)]
        return message

    if declared.isdigit() and int(declared) > limit:
        await _refuse(scope, send)
    else:
        await django(scope, counting, send)


async def _refuse(scope: Scope, send: Send) -> None:
    response = refusal(scope["path"], too_large(settings.SOTTO_MAX_BODY_BYTES).problem)
    response["Content-Length"] = len(response.content)
    headers = [(name.encode(), value.encode()) for name, value in response.items()]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.content})
