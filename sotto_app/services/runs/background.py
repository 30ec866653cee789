"""Runs that no client waits for: queueing one and cancelling one."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

from django.db import transaction

from sotto_app.core.errors import RequestError
from sotto_app.core.steps import Step, notice
from sotto_app.models import Run
from sotto_app.services import cache
from sotto_app.services.runs import leases
from sotto_app.services.runs.idempotency import Once
from sotto_app.services.runs.keeper import CANCELLATIONS
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.queue import wake_worker
from sotto_app.services.runs.storage import store
from sotto_app.services.runs.storage.change import Change


@transaction.atomic
def enqueue(run: PlannedRun, steps: Sequence[Step] = (), once: Once | None = None) -> UUID:
    """Store the run as queued. Returns its id, or that of the run which had `once` first."""
    if once and (holder := once.claim(run.id)) != run.id:
        return holder
    # No one hears it live, so a model call that breaks off can be made again.
    run = replace(run, plan=replace(run.plan, streamed=False))
    store.write([Change(run, steps, status=Run.Status.QUEUED, background=True)])
    wake_worker(run.id)
    return run.id


@transaction.atomic
def cancel(run_id: UUID, by: str = "") -> str:
    """Returns the run's status, which for a run that had already ended is unchanged.

    Whoever holds the run stops within a second, and nothing that they write meanwhile is kept.
    """
    run = leases.locked(run_id)
    if run is None:
        raise RequestError(f"There is no run {run_id}.", 404)
    if run.status in Run.UNFINISHED:
        text = f"The run was cancelled by {by}." if by else "The run was cancelled."
        leases.end(run, Run.Status.CANCELLED, notice("cancelled", text))
        cache.changed(CANCELLATIONS)
    return run.status
