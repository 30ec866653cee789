"""Running an improvement under a lease, in a worker or in `sotto skills improve`.

Each of its questions is a background run, which survives a crash step by step.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from django.db.models import QuerySet

from sotto_app.core import codec
from sotto_app.core.messages import Json
from sotto_app.core.plan import PlannedRun
from sotto_app.models import Improvement, ImprovementCase, Run
from sotto_app.services.evaluations.trials import DEFAULT_CONCURRENCY
from sotto_app.services.improvements import jobs
from sotto_app.services.improvements.search import Conclusion, Reply, Search, Stopped
from sotto_app.services.platform import database, leases
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.runs import background
from sotto_app.services.runs.forks import load_answer
from sotto_app.services.traces import serialization
from sotto_app.services.worker.background_run import JobRuns, load_model_client, was_stopped_by_cap

logger = logging.getLogger(__name__)

Status = Improvement.Status

CAPPED = Conclusion("It reached its spending cap before it could tell, and made no draft.")
NOT_FINISHED = "It could not finish, and made no draft."


class _CapReached(Exception):
    pass


def find_due(limit: int) -> list[int]:
    """Return the ids of the oldest improvements that need a worker."""
    return list(_filter_due().order_by("pk").values_list("pk", flat=True)[:limit])


def _filter_due(reserved: bool = False) -> QuerySet[Improvement]:
    unfinished = Improvement.objects.filter(status__in=Improvement.UNFINISHED)
    return leases.exclude_leased(unfinished, reserved)


def _claim(id: int, reserved: bool) -> tuple[Improvement, list[ImprovementCase]] | None:
    load_model_client()  # It takes a second, so it is done before a lease is held.
    for claimed in leases.claim(_filter_due(reserved).filter(pk=id)):
        improvement = Improvement.objects.select_related("base", "skill").get(pk=id)
        improvement.lease_epoch = claimed.lease_epoch
        return improvement, list(improvement.cases.all())
    return None


async def run_improvement(
    id: int, on_progress: Callable[[str], object] = lambda doing: None, reserved: bool = False
) -> None:
    """Run an improvement to its end, unless another process holds its lease."""
    if not (claimed := await database.in_thread(_claim, id, reserved)):
        return
    improvement, cases = claimed
    io = _StoredSearchIO(improvement, on_progress)

    async def search_and_finish() -> None:
        search = Search(improvement, cases, io)
        status, conclusion = await _conclude(search)
        evidence = " ".join([conclusion.evidence, *search.describe_errors()]).strip()
        conclusion = replace(conclusion, evidence=evidence)
        await database.in_thread(jobs.finish, improvement, status, conclusion, search.edits)

    async with background.LeaseRenewer(io.runs.recorders):
        await leases.run_while_held(improvement, search_and_finish)


async def _conclude(search: Search) -> tuple[str, Conclusion]:
    try:
        return Status.COMPLETED, await search.run()
    except Exception as raised:
        error = raised
        if isinstance(raised, ExceptionGroup):
            error = raised.exceptions[0]
        if isinstance(error, leases.Lost | DatabaseDown):
            raise error from None
        if isinstance(error, _CapReached):
            return Status.CAPPED, CAPPED
        if isinstance(error, Stopped):
            return Status.FAILED, Conclusion(NOT_FINISHED, str(error))
        # Left unfinished, it would be tried again without end.
        logger.error("An improvement failed unexpectedly", exc_info=error)
        return Status.FAILED, Conclusion(NOT_FINISHED, "Sotto failed. Its log has the cause.")


class _StoredSearchIO:
    def __init__(self, improvement: Improvement, on_progress: Callable[[str], object]) -> None:
        self.runs = JobRuns(improvement)
        self._improvement, self._on_progress = improvement, on_progress
        self._slots = asyncio.Semaphore(DEFAULT_CONCURRENCY)

    async def show_progress(self, doing: str, edits: Sequence[Json]) -> None:
        held = leases.filter_held(self._improvement)
        if not await database.in_thread(held.update, finding=doing, edits=edits):
            raise leases.Lost
        self._on_progress(doing)

    async def ask(self, question: object, plan: Callable[[], Awaitable[PlannedRun]]) -> Reply:
        digest = serialization.digest(codec.dumps(question))
        asked = self._improvement.runs.filter(digest=digest).values_list("run_id", flat=True)
        async with self._slots:
            if not (run_id := await database.in_thread(asked.first)):
                planned = await plan()
                run_id = planned.id
                save_id = partial(self._improvement.runs.create, digest=digest, run_id=run_id)
                await self.runs.start(planned, save_id)
            return await database.in_thread(_load_reply, await self.runs.wait_for(run_id))


def _load_reply(run: Run) -> Reply:
    if run.status == Run.Status.COMPLETED:
        return Reply(str(run.id), load_answer(run), cost=run.cost or 0)
    if was_stopped_by_cap(run):
        raise _CapReached
    return Reply(str(run.id), error=run.error or "The run was cancelled.", cost=run.cost or 0)
