"""Keeping each open run's stored trace up to date, through one thread that commits in groups.

A group is whatever has queued while the last was written. The queue is bounded by the number of
open runs, since each has at most one change under way.
"""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from sotto_app.core.errors import SottoError
from sotto_app.core.outcome import Outcome
from sotto_app.core.plan import PlannedRun
from sotto_app.core.steps import ModelCallStep, Step
from sotto_app.models import Run
from sotto_app.services.platform import cache as caches
from sotto_app.services.platform import database
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.traces import storage
from sotto_app.services.traces.storage import Change, has_progress

logger = logging.getLogger(__name__)

MAX_GROUP_SIZE = 200
PROBE_SECONDS = 0.5

T = TypeVar("T")
Receipt: TypeAlias = "asyncio.Future[SottoError | None]"


class LeaseLost(SottoError):
    def __init__(self) -> None:
        message = "The run was cancelled, or taken from this process, before it could finish."
        super().__init__(message, 410, code="lease_lost")


class TraceWriter:
    def __init__(self) -> None:
        self._queue: SimpleQueue[list[tuple[Change, Receipt]]] = SimpleQueue()
        self._gathering: dict[asyncio.AbstractEventLoop, list[tuple[Change, Receipt]]] = {}
        self._down_since: float | None = None
        threading.Thread(target=self._serve, name="sotto-writer", daemon=True).start()

    def submit(self, change: Change) -> Receipt:
        """Queue a change. The receipt resolves to None once it is committed, or to the error."""
        loop = asyncio.get_running_loop()
        receipt: Receipt = loop.create_future()
        if loop not in self._gathering:
            # All that one turn of the loop submits goes together, or its first would go alone.
            self._gathering[loop] = []
            loop.call_soon(lambda: self._queue.put(self._gathering.pop(loop)))
        self._gathering[loop].append((change, receipt))
        return receipt

    async def check(self) -> None:
        """Raise DatabaseDown while commits are known to fail, so no model call is wasted."""
        if self._down_since is None:
            return
        if monotonic() - self._down_since < PROBE_SECONDS:
            raise DatabaseDown
        self._down_since = monotonic()
        await database.in_thread(caches.invalidate, "probe")  # A full disk still answers reads.
        self._down_since = None

    def _serve(self) -> None:
        while True:
            group = self._queue.get()
            while len(group) < MAX_GROUP_SIZE and not self._queue.empty():
                group += self._queue.get()
            _deliver([receipt for _, receipt in group], self._commit([c for c, _ in group]))
            del group  # It holds whole requests, and the next may be long in coming.

    def _commit(self, changes: list[Change]) -> list[SottoError | None]:
        try:
            accepted = database.call_with_reconnect(storage.write, changes)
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


def _deliver(receipts: list[Receipt], results: list[SottoError | None]) -> None:
    by_loop = defaultdict(list)
    for receipt, result in zip(receipts, results, strict=True):
        by_loop[receipt.get_loop()].append((receipt, result))
    for loop, settled in by_loop.items():
        if not loop.is_closed():
            loop.call_soon_threadsafe(_resolve_receipts, settled)


def _resolve_receipts(settled: "list[tuple[Receipt, SottoError | None]]") -> None:
    for receipt, result in settled:
        receipt.set_result(result)


@cache
def get_writer() -> TraceWriter:
    return TraceWriter()


class TraceRecorder:
    """Stores one run. `saved` is how many steps it has stored, or None if it is not stored yet."""

    def __init__(
        self, run: PlannedRun, saved: int | None = None, epoch: int = 0, background: bool = False
    ) -> None:
        self.run, self.epoch, self.background = run, epoch, background
        self.has_ended = self._has_lost_lease = False
        self._waiter: asyncio.Task[Any] | None = None
        self._saved = saved
        self._under_way: Receipt | None = None

    @property
    def holds_lease(self) -> bool:
        return self._saved is not None and not self.has_ended and not self._has_lost_lease

    def lose_lease(self) -> None:
        if self.holds_lease:
            self._has_lost_lease = True
            if self._waiter:
                self._waiter.cancel()

    async def while_held(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Await `work`, but drop it and raise LeaseLost as soon as the run is taken away."""
        if self._has_lost_lease:
            raise LeaseLost
        task = self._waiter = asyncio.current_task()
        assert task
        try:
            return await work(*arguments)
        except asyncio.CancelledError:
            if self._has_lost_lease and not task.uncancel():
                raise LeaseLost from None
            raise
        finally:
            self._waiter = None

    def would_advance(self, steps: Sequence[Step]) -> bool:
        return has_progress(steps[self._saved :])

    async def list_unsaved_calls(self, steps: Sequence[Step]) -> list[ModelCallStep]:
        """Return the model calls that no commit holds, once no commit is under way."""
        while self._under_way:
            await asyncio.wait([self._under_way])
        return [step for step in steps[self._saved :] if isinstance(step, ModelCallStep)]

    def store_as_running(self) -> None:
        """Have the run stored as running, without waiting for that."""
        if self._saved is None and self._under_way is None:
            self._submit((), Run.Status.RUNNING, None)

    async def save(self, steps: Sequence[Step]) -> None:
        if len(steps) > (self._saved or 0):
            await self.write(steps, Run.Status.RUNNING)

    async def write(
        self, steps: Sequence[Step], status: str, outcome: Outcome | None = None
    ) -> None:
        """Store the steps and the status. Return once they are committed, or raise SottoError."""
        while self._under_way:
            # Unlike `await`, this yields when the receipt is done, so that `note_result` can run.
            await asyncio.wait([self._under_way])
        if self.has_ended or (status == Run.Status.RUNNING and len(steps) == self._saved):
            return
        if error := await asyncio.shield(self._submit(tuple(steps), status, outcome)):
            raise error

    def _submit(self, steps: tuple[Step, ...], status: str, outcome: Outcome | None) -> Receipt:
        # A run that pauses for approval loses its client, and goes on in the background.
        background = self.background or status == Run.Status.AWAITING_APPROVAL
        saved, is_new = self._saved or 0, self._saved is None
        change = Change(self.run, steps, saved, status, outcome, is_new, self.epoch, background)

        def note_result(receipt: Receipt) -> None:
            self._under_way = None
            if receipt.result() is None:
                self._saved, self.has_ended = len(steps), status != Run.Status.RUNNING

        self._under_way = get_writer().submit(change)
        self._under_way.add_done_callback(note_result)
        return self._under_way
