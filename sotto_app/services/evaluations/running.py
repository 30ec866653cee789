"""Working through an evaluation's pending trials, in a worker or in `sotto eval`."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress

from django.conf import settings

from sotto_app.models import Evaluation, Trial
from sotto_app.services import database
from sotto_app.services.evaluations import leases
from sotto_app.services.evaluations.trials import attempt
from sotto_app.services.runs.foreground import open_runs
from sotto_app.services.runs.keeper import keeping

CANCEL_SECONDS = 2


class _LeaseLost(Exception):
    pass


async def work_on(evaluation_id: int, after_trial: Callable[[], object] = lambda: None) -> None:
    """Does nothing if someone else is at it. Each verdict is kept, whatever ends this."""
    if not (claimed := await database.in_thread(leases.claim, evaluation_id)):
        return
    evaluation, pending = claimed
    try:
        await _one_pass(evaluation, iter(pending), after_trial)
    except asyncio.CancelledError:
        with suppress(database.DatabaseDown):  # Its lease will run out instead.
            await database.in_thread(leases.hand_back, evaluation)
        raise


async def _one_pass(
    evaluation: Evaluation, pending: Iterator[Trial], after_trial: Callable[[], object]
) -> None:
    async def lane() -> None:
        for trial in pending:
            await attempt(evaluation, trial)
            if not await database.in_thread(leases.record, evaluation, trial):
                raise _LeaseLost
            after_trial()

    try:
        async with keeping(open_runs), asyncio.TaskGroup() as tasks:
            heartbeat = tasks.create_task(_keep_lease(evaluation))
            await asyncio.wait([tasks.create_task(lane()) for _ in range(evaluation.concurrency)])
            heartbeat.cancel()
        await database.in_thread(leases.release, evaluation)
    except* _LeaseLost:
        pass


async def _keep_lease(evaluation: Evaluation) -> None:
    while await database.in_thread(leases.renew, evaluation):
        await asyncio.sleep(min(CANCEL_SECONDS, settings.SOTTO_LEASE_SECONDS / 3))
    raise _LeaseLost
