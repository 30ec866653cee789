"""A worker's event loop, on which all its runs wait side by side."""

import asyncio
from contextlib import suppress
from functools import cache
from importlib import import_module
from uuid import UUID

from django.conf import settings

from sotto_app.models import Run
from sotto_app.services import database
from sotto_app.services.database import DatabaseDown
from sotto_app.services.duties import Duty
from sotto_app.services.evaluations.pickup import Pickup
from sotto_app.services.gateway import upstreams
from sotto_app.services.review import indexing
from sotto_app.services.runs import leases
from sotto_app.services.runs.keeper import keeping
from sotto_app.services.runs.storage.journal import Journal
from sotto_app.services.workers import health, webhooks
from sotto_app.services.workers.shift import Shift

POLL_SECONDS = 1.0
GRACE_SECONDS = 8  # Docker kills a container 10 seconds after it asks it to stop.
CLAIM_AT_ONCE = 20  # Few enough that other workers get their share of a burst.
WEBHOOKS_AT_ONCE = 100


class Runner:
    def __init__(self, poll_seconds: float = POLL_SECONDS) -> None:
        self._poll_seconds = poll_seconds
        self._name = health.new_name()
        self._shifts: set[Shift] = set()
        self._journals: dict[UUID, Journal] = {}
        self._deliveries: set[asyncio.Task[None]] = set()
        self._evaluations = Pickup()
        self._taking = Duty("Taking runs", self._take_runs, poll_seconds)
        self._stopping = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    def wake(self) -> None:
        """From any thread: a message says that a run is queued."""
        if loop := self._loop:
            loop.call_soon_threadsafe(self._taking.hurry)

    def stop(self) -> None:
        """On the runner's own loop."""
        self._stopping.set()

    async def serve(self) -> None:
        """Work until `stop`, and then hand every run back."""
        self._loop = asyncio.get_running_loop()
        async with (
            keeping(self._journals),
            Duty("The heartbeat", self._beat, health.beat_seconds()),
        ):
            async with (
                indexing.keeping_up(),
                Duty("Sending webhooks", self._send_webhooks, self._poll_seconds / 2),
                Duty("Taking evaluations", self._evaluations.take_due, self._poll_seconds),
                self._taking,
            ):
                await self._stopping.wait()
            await asyncio.gather(self._hand_back(), self._evaluations.hand_back())
        self._loop = None
        with suppress(DatabaseDown):
            await database.in_thread(health.leave, self._name)
        await upstreams.close()

    async def _take_runs(self) -> None:
        """The oldest first, whichever run a message named, so one whose message was lost is too."""
        room = min(CLAIM_AT_ONCE, settings.SOTTO_WORKER_RUNS - len(self._shifts))
        if room <= 0:
            return
        suspects = sum(shift.crashes >= leases.SUSPECT_CRASHES for shift in self._shifts)
        rows = await database.in_thread(_claim, room, suspects)
        for row in rows:
            self._begin(row)
        if len(rows) == room:
            self._taking.hurry()

    def _begin(self, row: Run) -> None:
        def ended(task: object) -> None:
            if len(self._shifts) >= settings.SOTTO_WORKER_RUNS:
                self._taking.hurry()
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


def _claim(most: int, suspects: int) -> list[Run]:
    if not (wanted := leases.next_queued(most, suspects)):
        return []
    import_module("sotto_app.runtime.upstream")  # It takes a second, so before a lease is held.
    return leases.claim(wanted)


@cache
def runner() -> Runner:
    """That of this worker process."""
    return Runner()
