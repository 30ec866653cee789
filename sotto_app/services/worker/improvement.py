"""Running an improvement under a lease, in a worker or in `sotto skills improve`.

Each of its questions is a background run, which survives a crash step by step. The holder executes
those runs itself, so that they share its spending cap and need no other worker.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet

from sotto_app.core import codec
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.core.plan import PlannedRun
from sotto_app.models import Improvement, ImprovementCase, Run
from sotto_app.services.access.caps import build_cap
from sotto_app.services.evaluations.trials import DEFAULT_CONCURRENCY, was_stopped_by_cap
from sotto_app.services.improvements import jobs
from sotto_app.services.improvements.search import Conclusion, Reply, Search, Stopped
from sotto_app.services.platform import database, leases
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.runs import background
from sotto_app.services.runs.forks import extract_answer, load_trace
from sotto_app.services.traces import serialization, storage
from sotto_app.services.traces.following import POLL_SECONDS
from sotto_app.services.traces.recorder import TraceRecorder
from sotto_app.services.worker.background_run import BackgroundRun, load_model_client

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

    async with background.LeaseRenewer(io.recorders):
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
        self.recorders: dict[UUID, TraceRecorder] = {}
        self._improvement, self._on_progress = improvement, on_progress
        self._cap = build_cap(improvement)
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
                run = await database.in_thread(self._store_run, digest, await plan())
                await self._execute(run)
                run_id = run.id
            while not (reply := await database.in_thread(_load_reply, run_id)):
                # Its holder has died or stopped. Once it is queued, any worker may be first.
                for run in await database.in_thread(background.claim, [run_id]):
                    await self._execute(run)
                await asyncio.sleep(POLL_SECONDS)
        return reply

    @transaction.atomic
    def _store_run(self, digest: str, run: PlannedRun) -> Run:
        """Store a run as this process's own, under the lock that cancelling takes."""
        if not leases.lock_if_held(self._improvement):
            raise leases.Lost
        asked, is_new = self._improvement.runs.get_or_create(
            digest=digest, defaults={"run_id": run.id}
        )
        if is_new:  # It is not if this is a repeat, after a commit that was never acknowledged.
            storage.write([storage.Change(run, background=True)])
        return Run.objects.get(id=asked.run_id)

    async def _execute(self, row: Run) -> None:
        run = BackgroundRun(row, self.recorders, self._cap)
        try:
            await asyncio.shield(run.task)  # The run would swallow this task's cancellation.
        except asyncio.CancelledError:
            run.release_soon()
            await asyncio.wait([run.task])
            raise


def _load_reply(run_id: UUID) -> Reply | None:
    """Return a run's reply, or None until it has ended."""
    if not (run := Run.objects.filter(id=run_id).first()):
        raise RequestError("One of its runs was deleted while it was under way.")
    if run.status in Run.UNFINISHED:
        return None
    if run.status == Run.Status.COMPLETED:
        return Reply(str(run_id), extract_answer(run, load_trace(run)[1]), cost=run.cost or 0)
    if was_stopped_by_cap(run):
        raise _CapReached
    return Reply(str(run_id), error=run.error or "The run was cancelled.", cost=run.cost or 0)
