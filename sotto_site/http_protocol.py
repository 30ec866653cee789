"""uvicorn's HTTP protocol, with limits on a request's headers and on clients that stall a stop.

uvicorn has no header limits with the httptools parser, and the application cannot add them,
since it hears of a request only once all headers are in memory.
"""

import asyncio
import fcntl
import logging
import sys
import termios
from contextlib import suppress
from http import HTTPStatus

from django.conf import settings
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sotto_app.core import codec
from sotto_app.core.errors import Problem

logger = logging.getLogger(__name__)

STALL_SECONDS = 15
# Closing a socket with unread data resets it, and the client would never see the refusal.
LINGER_SECONDS = 2


class LimitedHttpProtocol(HttpToolsProtocol):
    _held_bytes = 0  # received since the parser last passed anything on, so trailers count too
    _is_in_body = False
    _refusal: Problem | None = None
    _timer: asyncio.TimerHandle | None = None
    _has_progressed = False  # since the last check for a stall

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        self._held_bytes += len(data)
        self._has_progressed = True
        super().data_received(data)
        if not self._held_bytes or self._refusal:
            return
        if self._held_bytes > settings.SOTTO_MAX_HEADER_BYTES:
            self._refuse(_describe_size_limit())
        elif not self._is_in_body and self._timer is None:
            self._start_timer()

    def on_headers_complete(self) -> None:
        if self._refusal:
            return
        self._held_bytes, self._is_in_body = 0, True
        self._stop_timer()
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > settings.SOTTO_MAX_HEADER_BYTES:
            self._refuse(_describe_size_limit())
        elif len(self.headers) > (limit := settings.SOTTO_MAX_HEADERS):
            message = f"The request has more than the limit of {limit:,} headers"
            self._refuse(Problem(f"{message} (SOTTO_MAX_HEADERS).", 431))
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        if not self._refusal:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._held_bytes, self._is_in_body = 0, False
        if not self._refusal:
            super().on_message_complete()

    def resume_writing(self) -> None:
        self._has_progressed = True
        super().resume_writing()

    def shutdown(self) -> None:
        """Let the request finish, as uvicorn does, but only while its client keeps up."""
        super().shutdown()
        self._drop_if_stalled(0, 0)

    def _drop_if_stalled(self, unsent_before: int, stalled_seconds: int) -> None:
        if self not in self.connections:
            return
        unsent = self._count_unsent_bytes()
        awaits_body = self._is_in_body and not self.flow.read_paused
        is_waiting = awaits_body or self.transport.get_write_buffer_size() > 0
        if self._has_progressed or unsent < unsent_before or not is_waiting:
            self._has_progressed, stalled_seconds = False, 0
        if stalled_seconds < STALL_SECONDS:
            self.loop.call_later(1, self._drop_if_stalled, unsent, stalled_seconds + 1)
            return
        logger.warning("The server is stopping, and drops a connection whose client has stalled.")
        self.transport.abort()

    def _count_unsent_bytes(self) -> int:
        """Include the kernel's queue where it can be read: a slow reader shows only there."""
        unsent = self.transport.get_write_buffer_size()
        with suppress(OSError, ValueError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            unsent += int.from_bytes(queued, sys.byteorder)
        return unsent

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(settings.SOTTO_READ_SECONDS, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _time_out(self) -> None:
        if self._is_replying():  # The server has not been reading, so the client is not at fault.
            self._start_timer()
            return
        limit = f"{settings.SOTTO_READ_SECONDS:g} s (SOTTO_READ_SECONDS)"
        self._refuse(Problem(f"The request's headers did not arrive within {limit}.", 408))

    def _is_replying(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, problem: Problem) -> None:
        self._refusal = problem
        self._stop_timer()
        if self._is_replying() or self.transport.is_closing():
            self.transport.close()
            return
        body, status = codec.dumps(problem.as_openai_error()), HTTPStatus(problem.status)
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        self._timer = self.loop.call_later(LINGER_SECONDS, self.transport.close)


def _describe_size_limit() -> Problem:
    limit = f"{settings.SOTTO_MAX_HEADER_BYTES:,} bytes (SOTTO_MAX_HEADER_BYTES)"
    return Problem(f"The request's URL and headers are over the limit of {limit}.", 431)
