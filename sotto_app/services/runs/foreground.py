"""Running a run while its client waits."""

import asyncio
import logging
from contextlib import aclosing, suppress
from dataclasses import replace
from uuid import UUID

from django.conf import settings

from sotto_app.core.errors import Problem, RequestError, SottoError
from sotto_app.core.events import Done, Event, ThinkingDelta
from sotto_app.core.outcome import Outcome, failed
from sotto_app.core.steps import Step, failure, notice
from sotto_app.models import Run
from sotto_app.runtime.loop import Events, Loop
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.shell import ServerShell
from sotto_app.services.runs.storage.journal import Journal
from sotto_app.services.runs.storage.writer import writer

logger = logging.getLogger(__name__)

# A whole reply that is done by then is stored in one commit. A stream's client learns the run's
# id with the first chunk, so a stream is stored from its start.
ANNOUNCE_SECONDS = 0.25
UNEXPECTED = Problem("Sotto failed while running this request. Its log has the cause.", 500)

open_runs: dict[UUID, Journal] = {}


async def check_capacity() -> None:
    """Refuse before any work is done for a run that could not be stored or carried."""
    await writer().check()
    if len(open_runs) >= settings.SOTTO_MAX_OPEN_RUNS:
        message = (
            f"This process has its limit of {len(open_runs):,} runs open (SOTTO_MAX_OPEN_RUNS)."
        )
        raise RequestError(message, 503, code="overloaded", retry_after="1")


async def run_events(run: PlannedRun, caller: Caller, reserved: bool = False) -> Events:
    """The run's events. The last batch comes once its trace is committed, and ends with `Done`.

    Closing this, or cancelling its task, cancels the model call and stores the run as cancelled.
    A `reserved` run has been stored already, with its idempotency key.
    """
    journal = open_runs[run.id] = Journal(run, 0 if reserved else None)
    steps: list[Step] = []
    delay = 0 if run.plan.streamed else ANNOUNCE_SECONDS
    announcement = asyncio.get_running_loop().call_later(delay, journal.announce)
    try:
        loop = Loop(run.id.hex, run.plan, steps, ServerShell(journal))
        async with aclosing(loop.events()) as batches:
            while (events := await journal.while_held(anext, batches, None)) is not None:
                if events and isinstance(done := events[-1], Done):
                    announcement.cancel()
                    await journal.write(steps, done.outcome.status, done.outcome)
                yield without_reasoning(events) if caller.hide_reasoning else events
    except Exception as error:
        outcome = failed_outcome(run, steps, error)
        with suppress(SottoError):  # If this fails too, the sweeper ends the run.
            await journal.write(steps, Run.Status.FAILED, outcome)
        yield [Done(outcome)]
    except BaseException:
        if not journal.has_ended:
            steps.append(notice("cancelled", "The client left before the reply was complete."))
            with suppress(SottoError):
                await journal.write(steps, Run.Status.CANCELLED)
        raise
    finally:
        announcement.cancel()
        del open_runs[run.id]


async def run_to_end(run: PlannedRun, caller: Caller) -> Outcome:
    return await outcome_of(run_events(run, caller))


async def outcome_of(batches: Events) -> Outcome:
    async for events in batches:
        if events and isinstance(last := events[-1], Done):
            outcome = last.outcome
    return outcome


def failed_outcome(run: PlannedRun, steps: list[Step], error: Exception) -> Outcome:
    """Adds the step that records a fault outside the loop's own rules."""
    if isinstance(error, SottoError):
        problem = error.problem
    else:
        logger.error("A run failed unexpectedly", exc_info=error, extra={"run_id": str(run.id)})
        problem = UNEXPECTED
    steps.append(failure(problem))
    return failed(steps, problem)


def without_reasoning(events: list[Event]) -> list[Event]:
    def hidden(outcome: Outcome) -> Done:
        choices = tuple(replace(choice, thinking=()) for choice in outcome.choices)
        return Done(replace(outcome, choices=choices))

    shown = (event for event in events if not isinstance(event, ThinkingDelta))
    return [hidden(event.outcome) if isinstance(event, Done) else event for event in shown]
