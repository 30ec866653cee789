"""Executing one background run in a worker, from its claim until it ends, pauses or is released."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Generic, TypeVar
from uuid import UUID

from django.db import transaction

from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.outcome import Outcome
from sotto_app.core.plan import PlannedRun, Target, ToolResult
from sotto_app.core.request import PreparedCall
from sotto_app.core.steps import ErrorStep, ModelCallStep, NoticeStep, Step
from sotto_app.core.turns import Call, read_branches, sum_cost
from sotto_app.models import Evaluation, Improvement, Run
from sotto_app.runtime.loop import FailedAttempt, Loop, RunIO
from sotto_app.services.access.caps import CAP_REACHED, SpendingCap, build_cap
from sotto_app.services.evaluations import trials
from sotto_app.services.improvements import cases
from sotto_app.services.platform import database, leases
from sotto_app.services.platform.database import DatabaseDown, retry_on_outage
from sotto_app.services.routing.upstreams import is_temporary, read_retry_after
from sotto_app.services.runs import background
from sotto_app.services.runs.execution import UNEXPECTED, ServerIO, record_failure, wait_for_outcome
from sotto_app.services.tools.registry import find_used_servers, tighten_tools
from sotto_app.services.traces import storage
from sotto_app.services.traces.following import POLL_SECONDS
from sotto_app.services.traces.reading import load_run
from sotto_app.services.traces.recorder import LeaseLost, TraceRecorder
from sotto_app.services.traces.serialization import load_steps

logger = logging.getLogger(__name__)

Job = TypeVar("Job", Evaluation, Improvement)

MIN_OUTAGE_SECONDS = 5
MAX_OUTAGE_SECONDS = 2 * 3600
OUTAGE_SECONDS_PER_SECOND_WORKED = 10
FIRST_WAIT_SECONDS = 1
MAX_WAIT_SECONDS = 60
RESUMED = "The run's worker stopped answering, so it goes on from its last stored step."
# By origin, which is also the name under which a run's metadata has the job's id.
CAPPED_JOBS: dict[str, type[Evaluation | Improvement]] = {
    trials.ORIGIN: Evaluation,
    cases.ORIGIN: Improvement,
}


class BackgroundRun:
    def __init__(
        self, row: Run, recorders: dict[UUID, TraceRecorder], cap: SpendingCap | None = None
    ) -> None:
        self._row, self._recorders, self._cap = row, recorders, cap
        self._io: _WorkerIO | None = None
        self._dropped_calls: list[ModelCallStep] = []
        self.task = asyncio.create_task(self._execute())

    @property
    def crashes(self) -> int:
        """Return how many workers have died since the run last made progress."""
        return 0 if self._io and self._io.has_advanced else self._row.crashes

    def release_soon(self) -> None:
        """Release the run: at once in a model call, which can be repeated, or after its tools."""
        if self._io and self._io.is_in_tools:
            self._io.is_stopping = True
        else:
            self.task.cancel()

    async def _execute(self) -> None:
        labels = {"run_id": str(self._row.id)}
        try:
            await self._resume()
        except asyncio.CancelledError:
            with suppress(DatabaseDown):  # Its lease will run out instead.
                await database.in_thread(background.release, self._row, self._dropped_calls)
        except LeaseLost:
            logger.info("A run was cancelled or taken over", extra=labels)
        except SottoError as error:  # It is unknown what was stored. The next holder will see.
            logger.warning("A run was let go. %s", error, extra=labels)
        except Exception:
            logger.exception("A run failed unexpectedly", extra=labels)
            await retry_on_outage(
                partial(database.in_thread, background.fail, self._row, UNEXPECTED)
            )

    async def _resume(self) -> None:
        row = self._row
        run, steps = await retry_on_outage(
            partial(database.in_thread, lambda: (load_run(row), load_steps(row)))
        )
        run = replace(run, plan=await retry_on_outage(partial(tighten_tools, run.plan)))
        used_servers = await retry_on_outage(partial(find_used_servers, steps))
        cap = self._cap or await retry_on_outage(partial(_find_cap, run))
        if earlier := self._recorders.get(row.id):  # Its lease ran out in this very process.
            earlier.lose_lease()
        recorder = self._recorders[row.id] = TraceRecorder(run, len(steps), row.lease_epoch, True)
        self._io = _WorkerIO(recorder, cap)
        self._io.tool_sessions.used = used_servers
        if row.crashes:
            steps.append(NoticeStep(kind="resumed", text=RESUMED))
        try:
            try:
                outcome = await recorder.while_held(_run_through_outages, run, steps, self._io)
            except RequestError as refusal:  # Its key is revoked, or its budget or cap is spent.
                outcome = record_failure(run, steps, refusal)
            await retry_on_outage(partial(recorder.write, steps, outcome.status, outcome))
        finally:
            if self._recorders.get(row.id) is recorder:
                del self._recorders[row.id]
            self._dropped_calls = await recorder.list_unsaved_calls(steps)
            await self._io.close(steps)


class JobRuns(Generic[Job]):
    """Executes the background runs of a job, such as an evaluation, in the process that holds it.

    They share its spending cap there, and need no other worker.
    """

    def __init__(self, job: Job) -> None:
        self.recorders: dict[UUID, TraceRecorder] = {}
        self.cap = build_cap(job)
        self._job: Job = job

    async def start(self, run: PlannedRun, save_id: Callable[[], object]) -> None:
        """Store a run and call `save_id` in one transaction, then execute the run."""
        await self._execute(await database.in_thread(self._store, run, save_id))

    async def wait_for(self, run_id: UUID) -> Run:
        """Return a run once it has ended or awaits approval. Resume it if its holder died."""
        while run := await database.in_thread(Run.objects.filter(id=run_id).first):
            if run.status not in (Run.Status.QUEUED, Run.Status.RUNNING):
                return run
            # Once it is queued, any worker may be first.
            for claimed in await database.in_thread(background.claim, [run_id]):
                await self._execute(claimed)
            await asyncio.sleep(POLL_SECONDS)
        raise RequestError("One of its runs was deleted while it was under way.")

    @transaction.atomic
    def _store(self, run: PlannedRun, save_id: Callable[[], object]) -> Run:
        """Store a run as this process's own, under the lock that cancelling the job takes."""
        if not leases.lock_if_held(self._job):
            raise leases.Lost
        stored = Run.objects.filter(id=run.id)
        if not stored.exists():  # It does after a commit that was never acknowledged.
            save_id()
            storage.write([storage.Change(run, background=True)])
        return stored.get()

    async def _execute(self, row: Run) -> None:
        run = BackgroundRun(row, self.recorders, self.cap)
        try:
            await asyncio.shield(run.task)  # The run would swallow this task's cancellation.
        except asyncio.CancelledError:
            run.release_soon()
            await asyncio.wait([run.task])
            raise


def was_stopped_by_cap(run: Run) -> bool:
    return any(isinstance(step, ErrorStep) and step.code == CAP_REACHED for step in load_steps(run))


def load_model_client() -> None:
    import_module("sotto_app.runtime.upstream")


async def _find_cap(run: PlannedRun) -> SpendingCap | None:
    """Return the cap of the job that a run is part of, for when it is approved or recovered."""
    if run.origin not in CAPPED_JOBS or run.origin not in run.metadata:
        return None
    found = CAPPED_JOBS[run.origin].objects.filter(pk=run.metadata[run.origin])
    if job := await database.in_thread(found.only("spending_cap").first):
        return build_cap(job)
    return None


async def _run_through_outages(run: PlannedRun, steps: list[Step], io: RunIO) -> Outcome:
    while True:
        outcome = await wait_for_outcome(Loop(run.id.hex, run.plan, steps, io).events())
        if not (outcome.problem and (waiting := plan_outage_wait(steps))):
            return outcome
        steps.append(waiting)
        await io.save(steps)
        await asyncio.sleep(waiting.wait)


class _WorkerIO(ServerIO):
    """I/O that waits out an outage of the database, so that no result is lost to it."""

    is_in_tools = is_stopping = has_advanced = False

    def __init__(self, recorder: TraceRecorder, cap: SpendingCap | None) -> None:
        super().__init__(recorder)
        self._cap = cap
        self._capped_steps: int | None = None

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[FailedAttempt]
    ) -> Target | None:
        self.is_in_tools = False
        if self.is_stopping:
            raise asyncio.CancelledError
        return await retry_on_outage(partial(super().next_target, targets, failures))

    @asynccontextmanager
    async def reserve(self, call: PreparedCall, steps: Sequence[Step]) -> AsyncIterator[None]:
        in_budget = partial(super().reserve, call, steps)
        async with AsyncExitStack() as stack:
            await retry_on_outage(lambda: stack.enter_async_context(in_budget()))
            if self._cap:
                if self._capped_steps is None:  # A resumed run's earlier calls have been counted.
                    self._capped_steps = len(steps)
                in_cap = partial(self._cap.reserve, call, partial(self._take_cost, steps))
                await retry_on_outage(lambda: stack.enter_async_context(in_cap()))
            yield

    def _take_cost(self, steps: Sequence[Step]) -> float:
        """Return the cost of the steps that the cap has not counted yet."""
        start, self._capped_steps = self._capped_steps, len(steps)
        return sum_cost(steps[start:]) or 0

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult:
        return await retry_on_outage(partial(super().call_tool, call, idempotency_key))

    async def save(self, steps: Sequence[Step]) -> None:
        # From before "tool started" is committed, or a call never made would count as unknown.
        self.is_in_tools |= bool(steps) and steps[-1].type == "tool_started"
        advances = self._recorder.would_advance(steps)
        await retry_on_outage(partial(super().save, steps))
        self.has_advanced |= advances


def plan_outage_wait(steps: Sequence[Step]) -> NoticeStep | None:
    """Return a notice with the seconds that a failed run should wait, or None to let it fail.

    The more work a failure would lose, the longer the run waits. This is read from the steps, so a
    new worker does not restart the count. A notice after an error lets `decide` call again.
    """
    error = next(branch.failure for branch in read_branches(steps) if branch.failure)
    problem = error.problem
    since = max((at + 1 for at, step in enumerate(steps) if step.type == "tool_result"), default=0)
    worked = _sum_seconds(steps[:since], "model_call", "tool_result")
    own = [step for step in steps[since:] if not step.copied]  # A fork starts afresh.
    waited = _sum_seconds(own, "error") + sum(
        step.wait for step in own if isinstance(step, NoticeStep)
    )
    allowed = MIN_OUTAGE_SECONDS + worked * OUTAGE_SECONDS_PER_SECOND_WORKED
    backoff = min(FIRST_WAIT_SECONDS + waited, MAX_WAIT_SECONDS)
    seconds = round(max(backoff, read_retry_after(problem)), 1)
    if not is_temporary(problem) or waited >= allowed or waited + seconds > MAX_OUTAGE_SECONDS:
        return None
    text = f"The upstream is failing, so the run waits {seconds:g} s and tries again."
    return NoticeStep(kind="waiting", text=text, branch=error.branch, wait=seconds)


def _sum_seconds(steps: Sequence[Step], *types: str) -> float:
    return sum(getattr(step, "seconds", 0.0) for step in steps if step.type in types)
