"""The spending cap of one job, such as an evaluation. Budgets apply as well."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.plan import Target
from sotto_app.core.request import PreparedCall
from sotto_app.models.evaluations import CappedJob
from sotto_app.services.access.budgets import is_spent
from sotto_app.services.access.limits import estimate_cost
from sotto_app.services.platform import database

CAP_REACHED = "spending_cap_reached"


def format_dollars(amount: float) -> str:
    """Return an amount in cents, or in as many decimals as a smaller one needs."""
    if 0 < amount < 0.01:
        return f"${amount:.6f}".rstrip("0")
    return f"${amount:,.2f}"


def describe_spending(job: CappedJob) -> list[str]:
    """Return sentences on what a job has spent of its cap, or none if it has no cap."""
    if job.spending_cap is None:
        return []
    notes = [f"Spent: {format_dollars(job.spent)} of a cap of {format_dollars(job.spending_cap)}."]
    if job.reservations:
        notes.append(
            "Calls whose cost is unknown, as after a worker's crash, count against the cap at "
            f"the most that they could have cost: {format_dollars(job.reserved)}."
        )
    return notes


def require_prices(name: str, targets: Iterable[Target]) -> None:
    """Raise RequestError for a model whose cost a cap could not count."""
    if any(target.prices is None for target in targets):
        message = (
            f"There is a spending cap, but the price of '{name}' is unknown. An operator must set "
            "a price (input_price and output_price) on the model, or 0 if it is free. To run "
            "without a cap, empty its field, or give --spending-cap none."
        )
        raise RequestError(message, 403, param="model", code="model_not_priced")


class SpendingCap:
    """Admits one job's model calls, on one event loop.

    A call may start while the spending and the reservations together are below the cap, so only the
    last call can pass it. The most that a call could cost is stored before it starts, so a call
    that is lost with its worker goes on counting.
    """

    def __init__(self, job: CappedJob) -> None:
        self.is_reached = False
        rows = type(job)._default_manager.only("spending_cap", "spent", "reservations")
        self._row = rows.filter(pk=job.pk)
        self._calls = 0
        self._turn, self._call_ended = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def reserve(
        self, call: PreparedCall, take_cost: Callable[[], float]
    ) -> AsyncIterator[None]:
        """Wait until the cap has room for a call, or raise RequestError if it never will.

        `take_cost` returns what the run has spent since it was last asked.
        """
        require_prices(call.target.model, [call.target])
        assert call.target.prices
        if not (amount := estimate_cost(call.target.prices, call.request)):
            yield
            return
        call_id = secrets.token_hex(8)
        await self._wait_for_room(call_id, amount)
        try:
            yield
        finally:
            await asyncio.shield(self._end_call(call_id, take_cost()))

    async def _wait_for_room(self, call_id: str, amount: float) -> None:
        async with self._turn:
            while not self.is_reached:
                self._call_ended.clear()
                may_free_room = self._calls > 0
                if await database.in_thread(self._store_reservation, call_id, amount):
                    self._calls += 1
                    return
                if may_free_room:
                    await self._call_ended.wait()
                else:
                    self.is_reached = True
        raise RequestError("The spending cap was reached.", 429, code=CAP_REACHED)

    async def _end_call(self, call_id: str, cost: float) -> None:
        try:
            await database.in_thread(self._store_cost, call_id, cost)
        finally:
            self._calls -= 1
            self._call_ended.set()

    @transaction.atomic
    def _store_reservation(self, call_id: str, amount: float) -> bool:
        if not (job := self._row.select_for_update().first()):
            return False
        if call_id in job.reservations:  # Only the acknowledgement of its COMMIT was lost.
            return True
        if job.spending_cap is not None and is_spent(job.spent + job.reserved, job.spending_cap):
            return False
        self._row.update(reservations=job.reservations | {call_id: amount})
        return True

    @transaction.atomic
    def _store_cost(self, call_id: str, cost: float) -> None:
        job = self._row.select_for_update().first()
        if job and job.reservations.pop(call_id, None):
            self._row.update(reservations=job.reservations, spent=job.spent + cost)


def build_cap(job: CappedJob) -> SpendingCap | None:
    if job.spending_cap is None:
        return None
    return SpendingCap(job)
