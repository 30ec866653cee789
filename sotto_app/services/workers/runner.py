"""A worker's event loop, on which all its runs wait side by side."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from uuid import UUID

from django.conf import settings

from sotto_app.models import Run
from sotto_app.services import database, upstreams, webhooks
from sotto_app.services.database import DatabaseDown
from sotto_app.services.evaluations.pickup import Pickup
from sotto_app.services.review import indexing
from sotto_app.services.runs import leases
from sotto_app.services.runs.journal import Journal
from sotto_app.services.runs.keeper import keeping
from sotto_app.services.workers import health
from sotto_app.services.workers.shift import Shift

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0
GRACE_SECONDS = 8  # Docker kills a container 10 seconds after it asks it to stop.
CLAIM_AT_ONCE = 20  # Few enough that other workers get their share of a burst.
WEBHOOKS_AT_ONCE = 100
# One of the runs that were in a crash may have caused it. After this many a worker takes only one
# such run at a time, so that the guilty one is ended without the others.
SUSPECT_CRASHES = 3


class Runner:
    def __init__(self, poll_seconds: float = POLL_SECONDS) -> None:
        self._poll_seconds = poll_seconds
        self._name = health.new_name()
        self._shifts: set[Shift] = set()
        self._journals: dict[UUID, Journal] = {}
        self._deliveries: set[asyncio.Task[None]] = set()
        self._evaluations = Pickup()
        self._wake, self._stopping = asyncio.Event(), asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def wake(self) -> None:
        """From any thread: a message says that a run is queued."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._wake.set)

    def stop(self) -> None:
        """On the runner's own loop."""
        self._stopping.set()
        self._wake.set()

    async def serve(self) -> None:
        """Work until `stop`, and then hand every run back."""
        self._loop = asyncio.get_running_loop()
        async with keeping(self._journals), indexing.keeping_up():
            await asyncio.gather(
                self._repeat(self._take_runs, self._poll_seconds, self._wake),
                self._repeat(self._send_webhooks, self._poll_seconds / 2, self._stopping),
                self._repeat(self._evaluations.take_due, self._poll_seconds, self._stopping),
                self._repeat(self._beat, health.beat_seconds(), self._stopping),
            )
            await asyncio.gather(self._hand_back(), self._evaluations.hand_back())
        self._loop = None
        with suppress(DatabaseDown):
            await database.in_thread(health.leave, self._name)
        await upstreams.close()

    async def _repeat(
        self, duty: Callable[[], Awaitable[None]], seconds: float, sooner: asyncio.Event
    ) -> None:
        while not self._stopping.is_set():
            try:
                await duty()
            except DatabaseDown:
                pass
            except Exception:
                logger.exception("A worker's duty failed, and will be tried again")
            with suppress(TimeoutError):
                await asyncio.wait_for(sooner.wait(), seconds)

    async def _take_runs(self) -> None:
        """The oldest first, whichever run a message named, so one whose message was lost is too."""
        self._wake.clear()
        room = min(CLAIM_AT_ONCE, settings.SOTTO_WORKER_RUNS - len(self._shifts))
        if room <= 0:
            return
        has_suspect = any(shift.crashes >= SUSPECT_CRASHES for shift in self._shifts)
        rows = await database.in_thread(_claim, room, has_suspect)
        for row in rows:
            self._begin(row)
        if len(rows) == room:
            self._wake.set()

    def _begin(self, row: Run) -> None:
        def ended(task: object) -> None:
            if len(self._shifts) >= settings.SOTTO_WORKER_RUNS:
                self._wake.set()
            self._shifts.remove(shift)

        self._shifts.add(shift := Shift(row, self._journals))
        shift.task.add_done_callback(ended)

    async def _send_webhooks(self) -> None:
        room = WEBHOOKS_AT_ONCE - len(self._deliveries)
        for delivery in await database.in_thread(webhooks.take_due, room):
            self._deliveries.add(task := asyncio.create_task(webhooks.deliver(delivery)))
            task.add_done_callback(self._deliveries.remove)

    async def _beat(self) -> None:
        await database.in_thread(health.beat, self._name, len(self._shifts))

    async def _hand_back(self) -> None:
        for shift in self._shifts:
            shift.wind_down()
        if tasks := {shift.task for shift in self._shifts} | self._deliveries:
            _, late = await asyncio.wait(tasks, timeout=GRACE_SECONDS)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)


def _claim(most: int, has_suspect: bool) -> list[Run]:
    queued = Run.objects.filter(status=Run.Status.QUEUED).order_by("id")
    wanted = list(queued.filter(crashes__lt=SUSPECT_CRASHES).values_list("id", flat=True)[:most])
    if not has_suspect and len(wanted) < most:
        wanted += queued.filter(crashes__gte=SUSPECT_CRASHES).values_list("id", flat=True)[:1]
    if not wanted:
        return []
    import_module("sotto_app.runtime.upstream")  # It takes a second, so before a lease is held.
    return leases.claim(wanted)


@cache
def runner() -> Runner:
    """That of this worker process."""
    return Runner()
