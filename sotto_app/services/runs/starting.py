"""Starting the run for a client's request, or finding the one that it started before."""

from contextlib import aclosing
from dataclasses import replace
from uuid import UUID

from sotto_app.core.errors import Problem, SottoError
from sotto_app.core.events import closing_events
from sotto_app.core.outcome import Outcome, failed
from sotto_app.models import Run
from sotto_app.runtime.loop import Events
from sotto_app.services import database
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import background, foreground
from sotto_app.services.runs.following import follow
from sotto_app.services.runs.idempotency import Once, reserve
from sotto_app.services.runs.planned import PlannedRun, RunRequest
from sotto_app.services.runs.planning import plan_run
from sotto_app.services.runs.storage import plans
from sotto_app.services.runs.stored import own_runs

# SDKs send a request again after a 409, and then its key is free for a new run.
CANCELLED = Problem("The run that has this Idempotency-Key was cancelled.", 409, code="cancelled")


async def start(asked: RunRequest, caller: Caller, once: Once | None) -> tuple[PlannedRun, Events]:
    """The run, which goes on as its events are read. A repeat is told how the first one ended."""
    await foreground.check_capacity()
    first = await database.in_thread(once.earlier_run) if once else None
    if first is None:
        run = await plan_run(asked, caller)
        first = await database.in_thread(reserve, run, once) if once else run.id
        if first == run.id:
            return run, foreground.run_events(run, caller, reserved=bool(once))
    return await database.in_thread(_load, first), _events_again(first, caller)


async def start_in_background(asked: RunRequest, caller: Caller, once: Once | None) -> UUID:
    if once and (first := await database.in_thread(once.earlier_run)):
        return first
    run = await plan_run(replace(asked, streamed=False), caller)
    return await database.in_thread(background.enqueue, run, once=once)


def _load(run_id: UUID) -> PlannedRun:
    return plans.load_run(Run.objects.get(pk=run_id))


async def _events_again(run_id: UUID, caller: Caller) -> Events:
    events = closing_events(await _outcome_when_known(run_id, caller))
    yield foreground.without_reasoning(events) if caller.hide_reasoning else events


async def _outcome_when_known(run_id: UUID, caller: Caller) -> Outcome:
    try:
        async with aclosing(follow(run_id)) as changes:
            async for change in changes:
                if change.status in (Run.Status.QUEUED, Run.Status.RUNNING):
                    continue
                stored = (await database.in_thread(own_runs, [run_id], caller)).get(run_id)
                if stored and (outcome := stored.outcome()):
                    is_cancelled = outcome.status == Run.Status.CANCELLED
                    return failed(stored.steps, CANCELLED) if is_cancelled else outcome
    except SottoError as error:
        return failed((), error.problem)
    return failed((), CANCELLED)  # It was deleted as it ended.
