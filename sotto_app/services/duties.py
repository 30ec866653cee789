"""Work that a process repeats on its event loop for as long as it serves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sotto_app.services.database import DatabaseDown

logger = logging.getLogger(__name__)


class Duty:
    """Inside `async with`, `work` is done at once and again after each pause, whatever it raises.

    Leaving waits for a pass that is under way, since it may have taken a lease.
    """

    def __init__(self, subject: str, work: Callable[[], Awaitable[object]], pause: float) -> None:
        self._subject, self._work, self._pause = subject, work, pause
        self._is_due = asyncio.Event()
        self._is_over = False

    def hurry(self) -> None:
        """Skip this pause, or during a pass the next one."""
        self._is_due.set()

    async def __aenter__(self) -> None:
        self._task = asyncio.create_task(self._repeat())

    async def __aexit__(self, *error: object) -> None:
        self._is_over = True
        self.hurry()
        await self._task

    async def _repeat(self) -> None:
        while not self._is_over:
            self._is_due.clear()
            try:
                await self._work()
            except DatabaseDown:
                pass  # It is logged where it is found.
            except Exception:
                logger.exception("%s failed, and will be tried again", self._subject)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_due.wait(), self._pause)
