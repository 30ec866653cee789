"""Starting a run for a request, and executing it while its client waits.

A request that repeats an `Idempotency-Key` gets the run that the key started the first time.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from uuid import UUID

from django.conf import settings
from django.db import transaction

from sotto_app.core.codec import compute_checksum
from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.errors import Problem, RequestError, SottoError
from sotto_app.core.messages import Json
from sotto_app.core.outcome import (
    Done,
    Event,
    Outcome,
    ThinkingDelta,
    build_closing_events,
    build_failed_outcome,
)
from sotto_app.core.plan import PlannedRun, RunRequest, Target, ToolResult
from sotto_app.core.request import PreparedCall
from sotto_app.core.steps import ErrorStep, NoticeStep, Step
from sotto_app.core.turns import Call
from sotto_app.models import IdempotencyKey, Run
from sotto_app.runtime.concurrency import run_concurrently
from sotto_app.runtime.loop import Events, FailedAttempt, Loop, Payloads, RunIO
from sotto_app.services.access.keys import Caller, revoked_keys
from sotto_app.services.access.limits import RunReservations
from sotto_app.services.platform import database
from sotto_app.services.platform.database import KEEP_FIRST, insert_rows
from sotto_app.services.routing import upstreams
from sotto_app.services.routing.models import ModelCatalog, model_catalog
from sotto_app.services.runs import background
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.tools.registry import call_tool
from sotto_app.services.traces import serialization, storage
from sotto_app.services.traces.following import follow_run
from sotto_app.services.traces.reading import load_own_runs, load_run
from sotto_app.services.traces.recorder import TraceRecorder, get_writer
from sotto_app.tools.tool import ToolSessions

logger = logging.getLogger(__name__)

# A whole reply that is done by then is stored in one commit. A stream's client learns the run's
# id with the first chunk, so a stream is stored from its start.
ANNOUNCE_SECONDS = 0.25
UNEXPECTED = Problem("Sotto failed while running this request. Its log has the cause.", 500)
# SDKs send a request again after a 409, and then its key is free for a new run.
CANCELLED = Problem("The run that has this Idempotency-Key was cancelled.", 409, code="cancelled")
DELETED = Problem(
    "The reply for this Idempotency-Key is no longer stored.", 410, code="run_deleted"
)
KEY_REVOKED = "The run's API key has been revoked."
MAX_IDEMPOTENCY_KEY_LENGTH = 255

open_runs: dict[UUID, TraceRecorder] = {}
_late_writes: set[asyncio.Task[None]] = set()


class ServerIO(RunIO):
    """The loop's I/O in a web process or a worker."""

    _catalog: ModelCatalog

    def __init__(self, recorder: TraceRecorder) -> None:
        self.tool_sessions = ToolSessions()
        self._recorder = recorder
        self._reservations = RunReservations(recorder.run.key_id)

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[FailedAttempt]
    ) -> Target | None:
        self._catalog = await model_catalog.get()
        self.traits = self._catalog.traits
        target = await upstreams.next_target(self._catalog, targets, failures)
        if target and await self._is_key_revoked():
            raise RequestError(KEY_REVOKED, 401, code="invalid_api_key")
        return target

    async def _is_key_revoked(self) -> bool:
        return self._recorder.run.key_id in await revoked_keys.get()

    def reserve(
        self, call: PreparedCall, steps: Sequence[Step]
    ) -> AbstractAsyncContextManager[None]:
        save = partial(self.save, steps)
        return self._reservations.reserve(call.target, call.request, save)

    def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        return upstreams.send(self._catalog, target, request)

    def compute_digest(self, request: UpstreamRequest) -> str:
        return compute_checksum(request.content)

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult:
        if await self._is_key_revoked():  # The run ends before its next model call.
            return ToolResult.error(f"{KEY_REVOKED} This call was not made.")
        return await call_tool(self._recorder.run, call, idempotency_key, self.tool_sessions)

    async def save(self, steps: Sequence[Step]) -> None:
        await self._reservations.settle(self._recorder.save(steps))

    def run_jobs(self, jobs: Sequence[Events]) -> Events:
        return run_concurrently(jobs)

    async def close(self, steps: Sequence[Step]) -> None:
        """Charge the calls that a cancellation kept out of the trace, and free its resources."""
        self.tool_sessions.close()
        try:
            if calls := await self._recorder.list_unsaved_calls(steps):
                with suppress(database.DatabaseDown):
                    await database.in_thread(background.charge_cancelled, self._recorder.run, calls)
        finally:
            self._reservations.close()


async def check_capacity() -> None:
    """Refuse before any work is done for a run that could not be stored or carried."""
    await get_writer().check()
    if len(open_runs) >= settings.SOTTO_MAX_OPEN_RUNS:
        message = (
            f"This process has its limit of {len(open_runs):,} runs open (SOTTO_MAX_OPEN_RUNS)."
        )
        raise RequestError(message, 503, code="overloaded", retry_after="1")


async def execute_run(
    run: PlannedRun,
    caller: Caller,
    reserved: bool = False,
    make_io: Callable[[TraceRecorder], ServerIO] = ServerIO,
) -> Events:
    """Yield the run's events. The last batch ends with `Done`, once the trace is committed.

    Closing this, or cancelling its task, cancels the model call and stores the run as cancelled.
    A `reserved` run has been stored already, with its idempotency key.
    """
    recorder = open_runs[run.id] = TraceRecorder(run, 0 if reserved else None)
    io = make_io(recorder)
    steps: list[Step] = []
    delay = 0 if run.plan.streamed else ANNOUNCE_SECONDS
    store_timer = asyncio.get_running_loop().call_later(delay, recorder.store_as_running)
    unwritten_end: Callable[[], Awaitable[None]] | None = None

    async def end(status: str, outcome: Outcome | None = None) -> None:
        nonlocal unwritten_end
        try:
            await recorder.write(steps, status, outcome)
        except database.DatabaseDown:
            unwritten_end = partial(recorder.write, steps, status, outcome)
        except SottoError:
            pass  # The run has been taken away, or its lease will expire.

    async def close() -> None:
        try:
            if unwritten_end:
                with suppress(SottoError):
                    await database.retry_on_outage(unwritten_end)
        finally:
            del open_runs[run.id]
            await io.close(steps)

    try:
        loop = Loop(run.id.hex, run.plan, steps, io)
        async with aclosing(loop.events()) as batches:
            while (events := await recorder.while_held(anext, batches, None)) is not None:
                if events and isinstance(done := events[-1], Done):
                    store_timer.cancel()
                    await recorder.write(steps, done.outcome.status, done.outcome)
                yield remove_reasoning(events) if caller.hide_reasoning else events
    except Exception as error:
        outcome = record_failure(run, steps, error)
        await end(Run.Status.FAILED, outcome)
        yield [Done(outcome)]
    except BaseException:
        if not recorder.has_ended:
            steps.append(
                NoticeStep(kind="cancelled", text="The client left before the reply was complete.")
            )
            await end(Run.Status.CANCELLED)
        raise
    finally:
        store_timer.cancel()
        if unwritten_end:  # The run's calls must be charged, but its client need not wait for that.
            _late_writes.add(task := asyncio.create_task(close()))
            task.add_done_callback(_late_writes.remove)
        else:
            await close()


async def wait_for_outcome(batches: Events) -> Outcome:
    async for events in batches:
        if events and isinstance(last := events[-1], Done):
            outcome = last.outcome
    return outcome


def record_failure(run: PlannedRun, steps: list[Step], error: Exception) -> Outcome:
    """Add the step that records a fault outside the loop's own rules."""
    if isinstance(error, SottoError):
        problem = error.problem
    else:
        logger.error("A run failed unexpectedly", exc_info=error, extra={"run_id": str(run.id)})
        problem = UNEXPECTED
    steps.append(ErrorStep.from_problem(problem))
    return build_failed_outcome(steps, problem)


def remove_reasoning(events: list[Event]) -> list[Event]:
    def hide(outcome: Outcome) -> Done:
        choices = tuple(replace(choice, thinking=()) for choice in outcome.choices)
        return Done(replace(outcome, choices=choices))

    shown = (event for event in events if not isinstance(event, ThinkingDelta))
    return [hide(event.outcome) if isinstance(event, Done) else event for event in shown]


@dataclass(frozen=True, slots=True)
class IdempotentRequest:
    id: str
    request_digest: str

    @classmethod
    def from_header(cls, header: str, caller: Caller, body: Json) -> "IdempotentRequest":
        if len(header) > MAX_IDEMPOTENCY_KEY_LENGTH:
            limit = MAX_IDEMPOTENCY_KEY_LENGTH
            raise RequestError(f"Idempotency-Key may have {limit} characters at most.")
        # How the reply is sent is not part of what is asked.
        asked = {name: body[name] for name in body.keys() - {"stream", "stream_options"}}
        return cls(
            serialization.digest(json.dumps([caller.key_id, header]).encode()),
            serialization.digest(json.dumps(asked, sort_keys=True).encode()),
        )

    def find_first_run(self) -> UUID | None:
        """Return the run that has the key. Raise RequestError if it was for another request."""
        used = IdempotencyKey.objects.filter(id=self.id).select_related("run").first()
        if used is None:
            return None
        if _may_run_again(used.run):
            IdempotencyKey.objects.filter(id=self.id, run=used.run).delete()
            return None
        if not used.request_digest:
            raise RequestError(DELETED.message, DELETED.status, code=DELETED.code)
        if used.request_digest != self.request_digest:
            message = "This Idempotency-Key was used for a different request. Send a new key."
            raise RequestError(message, 422, code="idempotency_key_reused")
        return used.run_id

    @transaction.atomic
    def store_once(self, run: PlannedRun, store: Callable[[PlannedRun], object]) -> UUID:
        """Store the run unless another has the key. Return the id of the run that has the key."""
        row = {"id": self.id, "request_digest": self.request_digest, "run_id": run.id}
        while True:
            insert_rows(IdempotencyKey, [row], KEEP_FIRST)
            if IdempotencyKey.objects.filter(id=self.id, run=run.id).exists():
                store(run)
                return run.id
            if first := self.find_first_run():
                return first


def _may_run_again(run: Run) -> bool:
    """Return whether the run's client got no answer, and no tool would be called twice."""
    if run.background or run.status not in (Run.Status.FAILED, Run.Status.CANCELLED):
        return False
    return not run.steps.filter(type="tool_started").exists()


async def start_run(
    asked: RunRequest, caller: Caller, once: IdempotentRequest | None
) -> tuple[PlannedRun, Events]:
    """Return the run and its events. The run advances as the events are read."""
    await check_capacity()
    if once is None:
        run = await plan_run(asked, caller)
        return run, execute_run(run, caller)
    first = await database.in_thread(once.find_first_run)
    if first is None:
        run = await plan_run(asked, caller)
        first = await database.in_thread(once.store_once, run, _store_as_running)
        if first == run.id:
            return run, execute_run(run, caller, reserved=True)
    return await database.in_thread(_load_run, first), _repeat_events(first, caller)


async def start_in_background(
    asked: RunRequest, caller: Caller, once: IdempotentRequest | None
) -> UUID:
    if once and (first := await database.in_thread(once.find_first_run)):
        return first
    run = await plan_run(replace(asked, streamed=False), caller)
    if once:
        return await database.in_thread(once.store_once, run, background.enqueue)
    return await database.in_thread(background.enqueue, run)


def _store_as_running(run: PlannedRun) -> None:
    storage.write([storage.Change(run)])


def _load_run(run_id: UUID) -> PlannedRun:
    run = Run.objects.filter(pk=run_id).first()
    if run is None:
        raise serialization.RunDeleted(run_id)
    return load_run(run)


async def _repeat_events(run_id: UUID, caller: Caller) -> Events:
    events = build_closing_events(await _wait_for_stored_outcome(run_id, caller))
    yield remove_reasoning(events) if caller.hide_reasoning else events


async def _wait_for_stored_outcome(run_id: UUID, caller: Caller) -> Outcome:
    try:
        async with aclosing(follow_run(run_id)) as changes:
            async for change in changes:
                if change.status in (Run.Status.QUEUED, Run.Status.RUNNING):
                    continue
                stored = (await database.in_thread(load_own_runs, [run_id], caller)).get(run_id)
                if stored and (outcome := stored.outcome()):
                    if outcome.status == Run.Status.CANCELLED:
                        return build_failed_outcome(stored.steps, CANCELLED)
                    return outcome
    except SottoError as error:
        return build_failed_outcome((), error.problem)
    return build_failed_outcome((), DELETED)
