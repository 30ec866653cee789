"""The lean ASGI handler for `/v1`.

Django's own keeps a thread, and a database connection, for as long as a stream is open. This one
has no middleware and runs its views on the event loop, so it checks the host and the body's size
itself.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from time import monotonic
from typing import Any, TypeAlias

from django.conf import settings
from django.core.exceptions import DisallowedHost
from django.core.handlers.asgi import ASGIRequest
from django.urls import Resolver404, ResolverMatch, resolve

from sotto_app.api.bodies import BodyReader, BodyReservation, Receive, Scope, Send
from sotto_app.core import codec
from sotto_app.core.dialects.client.base import KEEP_ALIVE_COMMENT, ClientDialect
from sotto_app.core.errors import Problem, RequestError, SottoError
from sotto_app.services.operations.monitoring import check_readiness
from sotto_app.services.platform import metrics

logger = logging.getLogger(__name__)

ROUTES = "sotto_app.api.gateway"  # the module that has the `urlpatterns`
PROBES = ("/health", "/ready")
KEEP_ALIVE_SECONDS = 10  # Proxies commonly cut a connection that is silent for 30 or 60.
STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


@dataclass(slots=True)
class JsonReply:
    body: object
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class StreamFailure:
    """A stream's failure: `reply` if nothing has been sent yet, so that it keeps its status."""

    reply: JsonReply
    frames: bytes


Frames: TypeAlias = AsyncGenerator[bytes | StreamFailure, None]


@dataclass(slots=True)
class StreamReply:
    frames: Frames
    headers: dict[str, str]
    keep_alive: bytes = KEEP_ALIVE_COMMENT


Reply: TypeAlias = JsonReply | StreamReply


class LeanRequest(ASGIRequest):
    """A request whose body is read on demand, so that a caller without a key is refused first."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, BytesIO())
        self._receive = receive
        self._watcher: asyncio.Task[None] | None = None
        self.client_left = False
        self.reservation = BodyReservation()  # held until the reply has ended

    async def read_body(self) -> bytes:
        reader = BodyReader(self._receive, self.META.get("CONTENT_LENGTH", ""), self.reservation)
        await reader.begin()
        parts, more = [], True
        while more:
            message = await reader.read()
            if message["type"] == "http.disconnect":
                raise RequestError("The request body did not arrive whole.")
            parts.append(message.get("body", b""))
            more = message.get("more_body", False)
        self.watch()
        return b"".join(parts)

    def watch(self) -> None:
        """Cancel the request's task from now on if its client leaves."""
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
        await _send_json(
            send, build_error_reply(Problem("The request's URL or headers are invalid."))
        )
        return
    try:
        reply = await _dispatch(request)
        reply.headers |= _build_cors_headers(request)
        if isinstance(reply, StreamReply):
            request.watch()
            status = await _EventSender(send, reply).run()
        else:
            await _send_json(send, reply)
            status = reply.status
        if request.path not in PROBES:
            metrics.count_request(status)
    except asyncio.CancelledError:
        if not request.client_left:
            raise
    finally:
        request.unwatch()
        request.reservation.shrink()


async def _dispatch(request: LeanRequest) -> Reply:
    try:
        if request.path in PROBES:  # They call by address, so the host is not checked.
            state = await check_readiness() if request.path == "/ready" else {"ok": True}
            return JsonReply(state, 200 if state["ok"] else 503)
        request.get_host()
        if request.method == "OPTIONS":
            return JsonReply({})
        route = _resolve_route(request.path.removesuffix("/"))
        reply: Reply = await route.func(request, **route.kwargs)
        return reply
    except DisallowedHost:
        problem = Problem("This server is not known by that host name. Add it to ALLOWED_HOSTS.")
    except Resolver404:
        problem = Problem(f"There is no route {request.path[:200]}.", 404, code="unknown_url")
    except Exception as error:
        problem = describe_error(error, request)
    return build_error_reply(problem)


def describe_error(error: Exception, request: LeanRequest) -> Problem:
    """Return what the client is told of an exception, and log one that was not expected."""
    if isinstance(error, SottoError):
        return error.problem
    logger.error("A request to %s failed unexpectedly", request.path[:200], exc_info=error)
    return Problem("Sotto failed while serving this request. Its log has the cause.", 500)


def build_error_reply(problem: Problem, dialect: ClientDialect | None = None) -> JsonReply:
    headers = {"Retry-After": problem.retry_after} if problem.retry_after else {}
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    body = dialect.encode_error(problem) if dialect else problem.as_openai_error()
    return JsonReply(body, problem.status, headers)


def _build_cors_headers(request: LeanRequest) -> dict[str, str]:
    """Let pages from the origins in `SOTTO_CORS_ORIGINS` call `/v1`."""
    allowed = settings.SOTTO_CORS_ORIGINS
    if not allowed:
        return {}
    origin = request.META.get("HTTP_ORIGIN")
    if not origin or not any(each.rstrip("/") in (origin, "*") for each in allowed):
        return {"Vary": "Origin"}
    headers = {
        "Vary": "Origin",
        "Access-Control-Allow-Origin": origin,
        "Access-Control-Expose-Headers": "X-Sotto-Run-Id, X-Sotto-Run-Status, Retry-After",
    }
    if request.method == "OPTIONS":
        asked = request.META.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "authorization")
        headers["Access-Control-Allow-Headers"] = asked
        headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
        headers["Access-Control-Max-Age"] = "600"
    return headers


@lru_cache(maxsize=16)
def _resolve_route(path: str) -> ResolverMatch:
    return resolve(path, ROUTES)


def _build_start(status: int, headers: dict[str, str]) -> dict[str, Any]:
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": encoded}


async def _send_json(send: Send, reply: JsonReply) -> None:
    body = codec.dumps(reply.body)
    described = {"Content-Type": "application/json", "Content-Length": str(len(body))}
    await send(_build_start(reply.status, reply.headers | described))
    await send({"type": "http.response.body", "body": body})


class _EventSender:
    """Sends a stream, and keeps it open while it is quiet.

    The status line waits for the first output, so that an early failure keeps its own status.
    """

    def __init__(self, send: Send, reply: StreamReply) -> None:
        self._send, self._reply = send, reply
        self._started = False
        self._sent_at = monotonic()

    async def run(self) -> int:
        """Send the stream, and return the status that was sent."""
        keep_alive = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(self._reply.frames) as frames:
                async for item in frames:
                    if isinstance(item, StreamFailure) and not self._started:
                        item.reply.headers |= self._reply.headers
                        keep_alive.cancel()
                        await _send_json(self._send, item.reply)
                        return item.reply.status
                    if item:
                        await self._write(item.frames if isinstance(item, StreamFailure) else item)
        finally:
            keep_alive.cancel()
        await self._write(b"", more=False)
        return 200

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._sent_at = monotonic()
        if not self._started:
            self._started = True
            await self._send(_build_start(200, self._reply.headers | STREAM_HEADERS))
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(max(0.01, self._sent_at + KEEP_ALIVE_SECONDS - monotonic()))
            if monotonic() - self._sent_at >= KEEP_ALIVE_SECONDS:
                await self._write(self._reply.keep_alive)
