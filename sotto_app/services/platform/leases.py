"""Leases, which say which process owns a run or a job, such as an evaluation.

A process claims a row with a conditional `UPDATE`, and renews the lease while it works. Each change
of owner raises the row's epoch. An owner's writes check the epoch, so the database refuses whatever
an earlier owner writes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from django.conf import settings
from django.db import transaction
from django.db.models import F, Q, QuerySet

from sotto_app.models import Evaluation, Improvement, JudgeScore, Run, SkillSource
from sotto_app.services.platform import database

Leased = TypeVar("Leased", Run, Evaluation, Improvement, JudgeScore, SkillSource)

QUEUED, RUNNING = "queued", "running"
BATCH = 500
MAX_RENEWAL_SECONDS = 2  # A renewal is also how the holder learns of a cancellation.


class Lost(Exception):
    """The row was cancelled, deleted or taken over."""


def claim(candidates: QuerySet[Leased]) -> list[Leased]:
    """Take the leases on the candidates that no other process is taking, and return those rows."""
    rows: list[Leased] = []
    try:
        with transaction.atomic():
            claimed, expiry = _lock_unlocked(candidates), database.compute_lease_expiry()
            claimed.update(
                status=RUNNING, lease_epoch=F("lease_epoch") + 1, lease_expires_at=expiry
            )
            rows = list(claimed.order_by("pk"))
    except database.OUTAGE_ERRORS:
        # If only the COMMIT's acknowledgement was lost, the rows have this claim's exact expiry.
        database.disconnect()
        if not (rows and filter_held(rows[0]).filter(lease_expires_at=expiry).exists()):
            raise
    return rows


def renew(model: type[Leased], epochs: Mapping[Any, int]) -> set[Any]:
    """Extend leases, given as epochs by id. Return the ids that were taken away or deleted."""
    ids, lost = list(epochs), set(epochs)
    for start in range(0, len(ids), BATCH):
        rows = model.objects.filter(pk__in=ids[start : start + BATCH]).order_by()
        owned = {id for id, epoch in rows.values_list("pk", "lease_epoch") if epochs[id] == epoch}
        lost -= owned
        # A locked row is being written, which renews it. Waiting for it could deadlock.
        with transaction.atomic():
            running = _lock_unlocked(model.objects.filter(pk__in=owned, status=RUNNING))
            running.update(lease_expires_at=database.compute_lease_expiry())
    return lost


def filter_held(row: Leased) -> QuerySet[Leased]:
    """Return a query that finds a claimed row only while that claim still holds."""
    return type(row).objects.filter(pk=row.pk, status=RUNNING, lease_epoch=row.lease_epoch)


def lock_if_held(row: Leased) -> bool:
    """Lock a claimed row until the transaction ends. Return False if the claim no longer holds."""
    return filter_held(row).select_for_update().exists()


async def run_while_held(row: Leased, work: Callable[[], Awaitable[None]]) -> None:
    """Renew a claimed row's lease during `work`, and drop the work once the lease is lost.

    The work may raise Lost itself. If this is cancelled, the row is queued again.
    """
    try:
        await _renew_during(row, work)
    except asyncio.CancelledError:
        with suppress(database.DatabaseDown):  # The lease will expire instead.
            await database.in_thread(revoke, filter_held(row), QUEUED)
        raise


async def _renew_during(row: Leased, work: Callable[[], Awaitable[None]]) -> None:
    async def renew_until_lost() -> None:
        while not await database.in_thread(renew, type(row), {row.pk: row.lease_epoch}):
            await asyncio.sleep(min(MAX_RENEWAL_SECONDS, settings.SOTTO_LEASE_SECONDS / 3))
        raise Lost

    try:
        async with asyncio.TaskGroup() as group:
            renewal = group.create_task(renew_until_lost())
            await work()
            renewal.cancel()
    except* Lost:
        pass


def exclude_leased(rows: QuerySet[Leased], reserved: bool = False) -> QuerySet[Leased]:
    """Leave out the rows that have an owner.

    A command queues its job with a lease, which keeps workers off it. It then passes `reserved`.
    """
    is_leased = Q(lease_expires_at__gt=database.read_clock())
    if reserved:
        is_leased &= Q(status=RUNNING)
    return rows.exclude(is_leased)


def filter_expired(rows: QuerySet[Leased]) -> QuerySet[Leased]:
    return rows.filter(status=RUNNING, lease_expires_at__lte=database.read_clock())


def revoke(rows: QuerySet[Leased], status: str, **changes: object) -> None:
    """Take the rows from their owners, if they have any, and give them a new status."""
    rows.update(status=status, lease_epoch=F("lease_epoch") + 1, lease_expires_at=None, **changes)


def _lock_unlocked(rows: QuerySet[Leased]) -> QuerySet[Leased]:
    ids = list(rows.order_by().select_for_update(skip_locked=True).values_list("pk", flat=True))
    return rows.model.objects.filter(pk__in=ids)
