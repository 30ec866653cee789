"""The limits on request bodies: each one's size, depth and width, and the size of all together."""

import asyncio
import gc
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import IO, Any, TypeAlias

from django.conf import settings
from rest_framework.exceptions import ParseError
from rest_framework.parsers import BaseParser

from sotto_app.core import codec
from sotto_app.core.dialects.client.base import RequestLimits
from sotto_app.core.errors import RequestError

Scope: TypeAlias = dict[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]

LARGE_BODY_BYTES = 256 * 2**10  # A smaller body never waits for memory.
MAX_WAIT_SECONDS = 10
VALUE_BYTES = 20  # A parsed JSON value takes about the memory that this much text does.

# All up to the next bracket or comma outside a string. Possessive, so it needs no memory.
_TO_NEXT_VALUE = rb'(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+")*+[\[{,]'


def get_request_limits() -> RequestLimits:
    return RequestLimits(
        settings.SOTTO_MAX_MESSAGES,
        settings.SOTTO_MAX_TOOLS,
        settings.SOTTO_MAX_TOOL_ROUNDS,
        settings.SOTTO_MAX_JSON_DEPTH,
        settings.SOTTO_MAX_JSON_VALUES,
    )


def build_size_error(limit: int, setting: str = "SOTTO_MAX_BODY_BYTES") -> RequestError:
    message = f"The request body is over the limit of {limit:,} bytes ({setting})."
    return RequestError(message, 413, code="request_too_large")


class BodyReservation:
    """One request's part of the bytes that large bodies may hold in this process.

    One key may hold half, so that others still get in. Use it on the event loop only.
    """

    _held: Counter[int | None] = Counter()  # by key
    _waiting: list[asyncio.Future[None]] = []

    def __init__(self) -> None:
        self.key_id: int | None = None  # The admin and `/api` together count as one key.
        self.size = 0

    async def grow(self, size: int) -> None:
        """Wait until `size` bytes can be held, or raise a 503."""
        if size <= max(self.size, LARGE_BODY_BYTES):
            return
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                while not self._fits(size):
                    self._waiting.append(released := asyncio.get_running_loop().create_future())
                    await released
        except TimeoutError:
            message = (
                f"Large requests have reached the limit of {settings.SOTTO_MAX_OPEN_BYTES:,} bytes "
                "together, or half of it for this key (SOTTO_MAX_OPEN_BYTES). Try again shortly."
            )
            raise RequestError(message, 503, code="overloaded", retry_after="1") from None
        self._held[self.key_id] += size - self.size
        self.size = size

    def shrink(self, size: int = 0) -> None:
        if size >= self.size:
            return
        if size <= LARGE_BODY_BYTES:
            size = 0
        self._held[self.key_id] -= self.size - size
        self.size = size
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_result(None)
        self._waiting.clear()

    def _fits(self, size: int) -> bool:
        """Let one body in whatever the limit is, so that a low setting blocks nothing for good."""
        limit = settings.SOTTO_MAX_OPEN_BYTES
        others, own = self._held.total() - self.size, self._held[self.key_id] - self.size
        if others and others + size > limit:
            return False
        return not own or own + size <= limit // 2


class BodyReader:
    """Receives a body's parts within the limits on size, memory and time. Raises RequestError."""

    def __init__(self, receive: Receive, declared: str, reservation: BodyReservation) -> None:
        self._receive, self._reservation = receive, reservation
        self._declared = int(declared) if declared.isdecimal() else None
        self._deadline = 0.0
        self.size = 0

    async def begin(self) -> None:
        if self._declared:
            await self._reserve(self._declared)

    async def read(self) -> dict[str, Any]:
        """Return the next ASGI message."""
        message = await (self._receive_in_time() if self._deadline else self._receive())
        self.size += len(message.get("body", b""))
        if self._declared is None and self.size > min(LARGE_BODY_BYTES, self._limit):
            # Growing by parts could leave every request waiting for another's memory.
            await self._reserve(max(self.size, self._limit))
        if not message.get("more_body"):
            self._deadline = 0
            self._reservation.shrink(self.size)
        return message

    @property
    def _limit(self) -> int:
        return settings.SOTTO_MAX_BODY_BYTES

    async def _reserve(self, size: int) -> None:
        if size > self._limit:
            raise build_size_error(self._limit)
        await self._reservation.grow(size)
        if self._reservation.size and not self._deadline:
            self._deadline = monotonic() + settings.SOTTO_READ_SECONDS

    async def _receive_in_time(self) -> dict[str, Any]:
        try:
            return await asyncio.wait_for(self._receive(), self._deadline - monotonic())
        except TimeoutError:
            limit = f"{settings.SOTTO_READ_SECONDS:g} s (SOTTO_READ_SECONDS)"
            raise RequestError(f"The request body did not arrive within {limit}.", 408) from None


async def parse_within(data: bytes, reservation: BodyReservation) -> Any:
    """Parse a body once there is room, counting one of many small values at more than its size."""
    if len(data) <= LARGE_BODY_BYTES:
        return parse_body(data)
    await reservation.grow(VALUE_BYTES * _count_values(data))
    return _parse_within_depth(data)


def parse_body(data: bytes) -> Any:
    if len(data) > settings.SOTTO_MAX_JSON_VALUES:
        _count_values(data)
    return _parse_within_depth(data)


def _parse_within_depth(data: bytes) -> Any:
    try:
        body = codec.loads(data)
    except ValueError as error:
        if "nested too deeply" in str(error):
            raise _build_depth_error() from None
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    level = [body]
    for _ in range(settings.SOTTO_MAX_JSON_DEPTH):
        # This lists the values in dicts and lists, ten times faster than a comprehension does.
        if not (level := gc.get_referents(*level)):
            break
    if any(type(value) in (dict, list) for value in level):
        raise _build_depth_error()
    return body


def _count_values(data: bytes) -> int:
    """Return at most how many values there are, or refuse too many, before any is in memory."""
    limit, marks = settings.SOTTO_MAX_JSON_VALUES, sum(map(data.count, b"[{,"))
    if marks > limit and re.match(rb"(?:%b){%d}+" % (_TO_NEXT_VALUE, limit + 1), data):
        raise _build_width_error()
    return min(marks, limit)


def _build_width_error() -> RequestError:
    """Name the other limits too, since such a body is likely to be past one of them."""
    return RequestError(
        f"The request's JSON is over the limit of {settings.SOTTO_MAX_JSON_VALUES:,} values "
        f"(SOTTO_MAX_JSON_VALUES). A request may have {settings.SOTTO_MAX_MESSAGES:,} messages, "
        f"{settings.SOTTO_MAX_TOOLS:,} tools and nesting {settings.SOTTO_MAX_JSON_DEPTH} deep."
    )


def _build_depth_error() -> RequestError:
    limit = f"{settings.SOTTO_MAX_JSON_DEPTH} levels (SOTTO_MAX_JSON_DEPTH)"
    return RequestError(f"The request's JSON nesting is deeper than the limit of {limit}.")


class BodyParser(BaseParser):
    media_type = "application/json"

    def parse(
        self,
        stream: IO[bytes],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            return parse_body(stream.read())
        except RequestError as error:
            raise ParseError(str(error)) from None
