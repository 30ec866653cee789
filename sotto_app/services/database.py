"""Reaching the database from an event loop: through a few fixed threads, never from a task."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

from django.db import Error, InterfaceError, InternalError, OperationalError, connection

from sotto_app.core.errors import SottoError

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# PostgreSQL's refusal to write, after a failover or on a full disk, is an InternalError.
OUTAGE = (InterfaceError, InternalError, OperationalError)
PROBE_SECONDS = 0.25

_threads = ThreadPoolExecutor(3, thread_name_prefix="sotto-database")
_unreachable = threading.Event()  # The last attempt to connect failed.
_probe: Future[None] | None = None


class DatabaseDown(SottoError):
    def __init__(self) -> None:
        message = "Sotto's database is unavailable, and no reply is given without its trace."
        super().__init__(message, 503, code="database_unavailable", retry_after="1")


async def in_thread(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Raises DatabaseDown. `work` may be tried twice, so it must be one read or one transaction."""

    def attempt() -> T:
        if _unreachable.is_set():  # Each job in the queue would wait for the same timeout.
            raise DatabaseDown
        return reconnecting(work, *args, **kwargs)

    if _unreachable.is_set():
        await _await_return()
    return await asyncio.get_running_loop().run_in_executor(_threads, attempt)


async def _await_return() -> None:
    """One attempt to connect serves all who ask, and none of them waits long for it."""
    global _probe
    if _probe is None or _probe.done():
        _probe = _threads.submit(_connect)
    await asyncio.wait([asyncio.wrap_future(_probe)], timeout=PROBE_SECONDS)
    if _unreachable.is_set():
        raise DatabaseDown


def _connect() -> None:
    with suppress(DatabaseDown):
        reconnecting(lambda: connection.cursor().execute("SELECT 1"))
        _unreachable.clear()


def reconnecting(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """These threads outlive requests, so nothing else replaces a connection that has broken."""
    is_news = not _unreachable.is_set()
    for _ in range(2):
        was_connected = connection.connection is not None
        try:
            return work(*args, **kwargs)
        except OUTAGE as error:
            reason = str(error).partition("\n")[0]
            if connection.connection is None:
                _unreachable.set()
            with suppress(Error):
                connection.close()
            if not was_connected or "locked" in reason:
                break
    if is_news:
        logger.error("The database is unavailable: %s", reason)
    raise DatabaseDown
