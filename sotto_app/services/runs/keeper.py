"""The duty, in each web process and worker, to renew its leases and sweep up after others."""

from collections.abc import Mapping
from time import monotonic
from uuid import UUID

from django.conf import settings

from sotto_app.services import database
from sotto_app.services.cache import Cached
from sotto_app.services.database import DatabaseDown
from sotto_app.services.duties import Duty
from sotto_app.services.runs import leases
from sotto_app.services.runs.storage.journal import Journal

TICK_SECONDS = 0.2
SWEEP_SECONDS = 2
CANCELLATIONS = "cancellations"

# A new object whenever a run is cancelled anywhere, which is cheaper to watch than every run.
_last_cancellation = Cached(object, CANCELLATIONS)


def keeping(journals: Mapping[UUID, Journal]) -> Duty:
    """Keep the leases of whichever runs are in `journals`, and tell each one that loses its own."""
    return Duty("Keeping leases", _Keeper(journals).keep, TICK_SECONDS)


class _Keeper:
    def __init__(self, journals: Mapping[UUID, Journal]) -> None:
        self._journals = journals
        self._cancellation: object = None
        self._renewed_at = self._swept_at = monotonic()
        self._outage_at = float("-inf")

    async def keep(self) -> None:
        if monotonic() - self._outage_at < min(1, settings.SOTTO_LEASE_SECONDS / 6):
            return
        try:
            await self._renew()
            await self._sweep()
        except DatabaseDown:
            self._outage_at = monotonic()

    async def _renew(self) -> None:
        if not self._journals:
            return
        cancellation, now = await _last_cancellation.get(), monotonic()
        is_due = now - self._renewed_at >= settings.SOTTO_LEASE_SECONDS / 4
        if not is_due and cancellation is self._cancellation:
            return
        held = {id: journal for id, journal in self._journals.items() if journal.holds_lease}
        epochs = {id: journal.epoch for id, journal in held.items()}
        for run_id in await database.in_thread(leases.renew, epochs):
            held[run_id].lose_lease()
        self._renewed_at, self._cancellation = now, cancellation

    async def _sweep(self) -> None:
        lease, now = settings.SOTTO_LEASE_SECONDS, monotonic()
        # No one could renew during an outage, so the living are given time to do it.
        if now - self._swept_at >= min(SWEEP_SECONDS, lease / 4) and now - self._outage_at > lease:
            await database.in_thread(leases.sweep)
            self._swept_at = now
