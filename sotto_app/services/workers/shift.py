"""One worker's time with one run: from taking its lease until it ends, pauses or is let go."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar
from uuid import UUID

from sotto_app.core.equipment import ToolResult
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.outcome import Outcome
from sotto_app.core.plan import Target
from sotto_app.core.steps import Step, notice
from sotto_app.core.turns import Call
from sotto_app.models import Run
from sotto_app.runtime.loop import Failure, Loop, Shell
from sotto_app.services import database
from sotto_app.services.database import DatabaseDown
from sotto_app.services.runs import leases
from sotto_app.services.runs.foreground import UNEXPECTED, failed_outcome, outcome_of
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.shell import ServerShell
from sotto_app.services.runs.storage.journal import Journal
from sotto_app.services.runs.storage.plans import load_run, steps_of
from sotto_app.services.runs.storage.writer import LeaseLost
from sotto_app.services.workers.outages import next_wait

logger = logging.getLogger(__name__)

T = TypeVar("T")

DATABASE_WAIT_SECONDS = 0.5
RESUMED = "The run's worker stopped answering, so it goes on from its last stored step."


class Shift:
    def __init__(self, row: Run, journals: dict[UUID, Journal]) -> None:
        self._row, self._journals = row, journals
        self._shell: _WorkerShell | None = None
        self.task = asyncio.create_task(self._work())

    @property
    def crashes(self) -> int:
        """How many workers have died since the run last got anywhere."""
        return 0 if self._shell and self._shell.has_advanced else self._row.crashes

    def wind_down(self) -> None:
        """A model call can be made again, so it is dropped. A tool is waited for."""
        if self._shell and self._shell.is_in_tools:
            self._shell.is_leaving = True
        else:
            self.task.cancel()

    async def _work(self) -> None:
        run_id, epoch = self._row.id, self._row.lease_epoch
        labels = {"run_id": str(run_id)}
        try:
            await self._drive()
        except asyncio.CancelledError:
            with suppress(DatabaseDown):  # Its lease will run out instead.
                await database.in_thread(leases.hand_back, run_id, epoch)
        except LeaseLost:
            logger.info("A run was cancelled or taken over", extra=labels)
        except SottoError as error:  # It is unknown what was stored. The next holder will see.
            logger.warning("A run was let go. %s", error, extra=labels)
        except Exception:
            logger.exception("A run failed unexpectedly", extra=labels)
            await _patiently(partial(database.in_thread, leases.give_up, run_id, epoch, UNEXPECTED))

    async def _drive(self) -> None:
        row = self._row
        run, steps = await _patiently(
            partial(database.in_thread, lambda: (load_run(row), steps_of(row)))
        )
        if earlier := self._journals.get(row.id):  # Its lease ran out in this very process.
            earlier.lose_lease()
        journal = self._journals[row.id] = Journal(run, len(steps), row.lease_epoch, True)
        self._shell = _WorkerShell(journal)
        if row.crashes:
            steps.append(notice("resumed", RESUMED))
        try:
            try:
                outcome = await journal.while_held(_past_outages, run, steps, self._shell)
            except RequestError as refusal:  # Its key's budget is spent.
                outcome = failed_outcome(run, steps, refusal)
            await _patiently(partial(journal.write, steps, outcome.status, outcome))
        finally:
            if self._journals.get(row.id) is journal:
                del self._journals[row.id]


async def _past_outages(run: PlannedRun, steps: list[Step], shell: Shell) -> Outcome:
    while True:
        outcome = await outcome_of(Loop(run.id.hex, run.plan, steps, shell).events())
        if not (outcome.problem and (waiting := next_wait(steps))):
            return outcome
        steps.append(waiting)
        await shell.save(steps)
        await asyncio.sleep(waiting.data["wait"])


class _WorkerShell(ServerShell):
    """Waits out an outage of the database, so that no result in hand is lost to it."""

    is_in_tools = is_leaving = has_advanced = False

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[Failure]
    ) -> Target | None:
        self.is_in_tools = False
        if self.is_leaving:
            raise asyncio.CancelledError
        return await _patiently(partial(super().next_target, targets, failures))

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult:
        return await _patiently(partial(super().call_tool, call, idempotency_key))

    async def save(self, steps: Sequence[Step]) -> None:
        # From before "tool started" is committed, or a call never made would count as unknown.
        self.is_in_tools |= bool(steps) and steps[-1].type == "tool_started"
        advances = self._journal.would_advance(steps)
        await _patiently(partial(super().save, steps))
        self.has_advanced |= advances


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except DatabaseDown:
            await asyncio.sleep(DATABASE_WAIT_SECONDS)
