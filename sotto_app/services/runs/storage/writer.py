"""The one thread that commits traces, in groups: whatever has queued while it wrote the last.

Its queue is bounded by the number of open runs, since each has at most one change under way.
"""

import asyncio
import logging
import threading
from collections import defaultdict
from functools import cache
from queue import SimpleQueue
from time import monotonic
from typing import TypeAlias

from django.db import transaction

from sotto_app.core.errors import SottoError
from sotto_app.services import cache as caches
from sotto_app.services import database
from sotto_app.services.database import DatabaseDown
from sotto_app.services.runs.storage import store
from sotto_app.services.runs.storage.change import Change

logger = logging.getLogger(__name__)

LARGEST_GROUP = 200
PROBE_SECONDS = 0.5

Receipt: TypeAlias = "asyncio.Future[SottoError | None]"


class LeaseLost(SottoError):
    def __init__(self) -> None:
        message = "The run was cancelled, or taken from this process, before it could finish."
        super().__init__(message, 410, code="lease_lost")


class Writer:
    def __init__(self) -> None:
        self._queue: SimpleQueue[list[tuple[Change, Receipt]]] = SimpleQueue()
        self._gathering: dict[asyncio.AbstractEventLoop, list[tuple[Change, Receipt]]] = {}
        self._down_since: float | None = None
        threading.Thread(target=self._serve, name="sotto-writer", daemon=True).start()

    def submit(self, change: Change) -> Receipt:
        """Resolves to None once the change is committed, or to what kept it from that."""
        loop = asyncio.get_running_loop()
        receipt: Receipt = loop.create_future()
        if loop not in self._gathering:
            # All that one turn of the loop submits goes together, or its first would go alone.
            self._gathering[loop] = []
            loop.call_soon(lambda: self._queue.put(self._gathering.pop(loop)))
        self._gathering[loop].append((change, receipt))
        return receipt

    async def check(self) -> None:
        """Raises DatabaseDown while commits are known to fail, so no model call is wasted."""
        if self._down_since is None:
            return
        if monotonic() - self._down_since < PROBE_SECONDS:
            raise DatabaseDown
        self._down_since = monotonic()
        await database.in_thread(caches.changed, "probe")  # A full disk still answers reads.
        self._down_since = None

    def _serve(self) -> None:
        while True:
            group = self._queue.get()
            while len(group) < LARGEST_GROUP and not self._queue.empty():
                group += self._queue.get()
            _deliver([receipt for _, receipt in group], self._commit([c for c, _ in group]))
            del group  # It holds whole requests, and the next may be long in coming.

    def _commit(self, changes: list[Change]) -> list[SottoError | None]:
        try:
            accepted = database.reconnecting(_write, changes)
        except DatabaseDown:
            self._down_since = monotonic()
            return [DatabaseDown() for _ in changes]
        except Exception as error:
            if len(changes) > 1:  # One bad row must not sink the others.
                return [result for change in changes for result in self._commit([change])]
            # The error's text may quote the row, so only its type is logged.
            run_id = {"run_id": str(changes[0].run.id)}
            logger.error("A trace could not be stored: %s", type(error).__name__, extra=run_id)
            return [
                SottoError("The run's trace could not be stored.", 503, code="trace_not_stored")
            ]
        self._down_since = None
        return [None if is_owner else LeaseLost() for is_owner in accepted]


def _write(changes: list[Change]) -> list[bool]:
    with transaction.atomic():
        return store.write(changes)


def _deliver(receipts: list[Receipt], results: list[SottoError | None]) -> None:
    by_loop = defaultdict(list)
    for receipt, result in zip(receipts, results, strict=True):
        by_loop[receipt.get_loop()].append((receipt, result))
    for loop, settled in by_loop.items():
        if not loop.is_closed():
            loop.call_soon_threadsafe(_settle, settled)


def _settle(settled: "list[tuple[Receipt, SottoError | None]]") -> None:
    for receipt, result in settled:
        receipt.set_result(result)


@cache
def writer() -> Writer:
    return Writer()
