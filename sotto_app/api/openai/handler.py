"""The lean ASGI handler for `/v1`.

Django's own keeps a thread, and a database connection, for as long as a stream is open. This one
has no middleware and runs its views on the event loop, so it checks the host and the body's size
itself.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import lru_cache
from io import BytesIO
from time import monotonic
from typing import Any, TypeAlias

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.core.handlers.asgi import ASGIRequest
from django.urls import Resolver404, ResolverMatch, resolve

from sotto_app.api.bodies import too_large
from sotto_app.api.openai import cors
from sotto_app.api.openai.replies import JsonReply, Reply, StreamFailure, StreamReply, error_reply
from sotto_app.core.errors import Problem, RequestError, SottoError
from sotto_app.runtime import codec
from sotto_app.services.operations import metrics
from sotto_app.services.operations.readiness import readiness

logger = logging.getLogger(__name__)

Scope: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]

ROUTES = "sotto_app.api.openai.urls"
PROBES = ("/health", "/ready")
KEEP_ALIVE_SECONDS = 10  # Proxies commonly cut a connection that is silent for 30 or 60.
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class LeanRequest(ASGIRequest):
    """Its body is read only when a view asks, so a caller without a key is refused first."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, BytesIO())
        self._receive = receive
        self._watcher: asyncio.Task[None] | None = None
        self.client_left = False

    async def read_body(self) -> bytes:
        limit, declared = settings.SOTTO_MAX_BODY_BYTES, self.META.get("CONTENT_LENGTH", "")
        if declared.isdecimal() and int(declared) > limit:
            raise too_large(limit)
        parts, size, more = [], 0, True
        while more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise RequestError("The request body did not arrive whole.")
            parts.append(message.get("body", b""))
            size, more = size + len(parts[-1]), message.get("more_body", False)
            if size > limit:
                raise too_large(limit)
        self.watch()
        return b"".join(parts)

    def watch(self) -> None:
        """From now on, the request's task is cancelled if its client leaves."""
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._cancel_on_leaving(asyncio.current_task()))

    def unwatch(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _cancel_on_leaving(self, task: Any) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.client_left = True
        task.cancel()


async def serve(scope: Scope, receive: Receive, send: Send) -> None:
    try:
        request = LeanRequest(scope, receive)
    except (UnicodeError, ValueError):
        await _send_json(send, error_reply(Problem("The request's URL or headers are invalid.")))
        return
    try:
        reply = await _reply_to(request)
        reply.headers |= cors.headers_for(request)
        if isinstance(reply, StreamReply):
            request.watch()
            status = await _EventSender(send, reply).run()
        else:
            await _send_json(send, reply)
            status = reply.status
        if request.path not in PROBES:
            metrics.request_answered(status)
    except asyncio.CancelledError:
        if not request.client_left:
            raise
    finally:
        request.unwatch()


async def _reply_to(request: LeanRequest) -> Reply:
    try:
        if request.path in PROBES:  # They call by address, so the host is not checked.
            parts = await readiness() if request.path == "/ready" else {}
            is_ok = all(parts.values())
            return JsonReply({"ok": is_ok, **parts}, 200 if is_ok else 503)
        request.get_host()
        if request.method == "OPTIONS":
            return JsonReply({})
        route = _route_of(request.path.removesuffix("/"))
        reply: Reply = await route.func(request, **route.kwargs)
        return reply
    except SottoError as error:
        problem = error.problem
    except DisallowedHost:
        problem = Problem("This server is not known by that host name. Add it to ALLOWED_HOSTS.")
    except Resolver404:
        problem = Problem(f"There is no route {request.path[:200]}.", 404, code="unknown_url")
    except Exception:
        logger.exception("A request to %s failed unexpectedly", request.path[:200])
        problem = Problem("Sotto failed while serving this request. Its log has the cause.", 500)
    return error_reply(problem)


@lru_cache(maxsize=16)
def _route_of(path: str) -> ResolverMatch:
    return resolve(path, ROUTES)


def _start(status: int, headers: dict[str, str]) -> dict[str, Any]:
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": encoded}


async def _send_json(send: Send, reply: JsonReply) -> None:
    body = codec.dumps(reply.body)
    described = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    await send(_start(reply.status, reply.headers | described))
    await send({"type": "http.response.body", "body": body})


class _EventSender:
    """Holds the status line back until there is something to say, so an early failure keeps its
    own status, and sends comments to hold a quiet stream open."""

    def __init__(self, send: Send, reply: StreamReply) -> None:
        self._send, self._reply = send, reply
        self._started = False
        self._sent_at = monotonic()

    async def run(self) -> int:
        """Returns the status that was sent."""
        keeper = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(self._reply.frames) as frames:
                async for item in frames:
                    if isinstance(item, StreamFailure) and not self._started:
                        item.reply.headers |= self._reply.headers
                        keeper.cancel()
                        await _send_json(self._send, item.reply)
                        return item.reply.status
                    if item:
                        await self._write(item.frames if isinstance(item, StreamFailure) else item)
        finally:
            keeper.cancel()
        await self._write(b"", more=False)
        return 200

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._sent_at = monotonic()
        if not self._started:
            self._started = True
            await self._send(_start(200, self._reply.headers | STREAM_HEADERS))
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(max(0.01, self._sent_at + KEEP_ALIVE_SECONDS - monotonic()))
            if monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS:
                await self._write(b": keep-alive\n\n")
