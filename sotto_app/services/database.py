"""Reaching the database from an event loop: through a few fixed threads, never from a task."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

from django.db import Error, InterfaceError, InternalError, OperationalError, connection

from sotto_app.core.errors import SottoError

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

# PostgreSQL's refusal to write, after a failover or on a full disk, is an InternalError.
OUTAGE = (InterfaceError, InternalError, OperationalError)

_threads = ThreadPoolExecutor(3, thread_name_prefix="sotto-database")


class DatabaseDown(SottoError):
    def __init__(self) -> None:
        message = "Sotto's database is unavailable, and no reply is given without its trace."
        super().__init__(message, 503, code="database_unavailable", retry_after="1")


async def in_thread(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Raises DatabaseDown. `work` may be tried twice, so it must be one read or one transaction."""
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_threads, lambda: reconnecting(work, *args, **kwargs))


def reconnecting(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """These threads outlive requests, so nothing else replaces a connection that has broken."""
    for _ in range(2):
        was_connected = connection.connection is not None
        try:
            return work(*args, **kwargs)
        except OUTAGE as error:
            reason = str(error).partition("\n")[0]
            with suppress(Error):
                connection.close()
            if not was_connected or "locked" in reason:
                break
    logger.error("The database is unavailable: %s", reason)
    raise DatabaseDown
