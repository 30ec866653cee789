"""Following a run from any process, by polling for its committed steps."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from uuid import UUID

from django.db.models import OuterRef, Subquery

from sotto_app.core.errors import RequestError
from sotto_app.core.steps import Step
from sotto_app.models import Run, StoredStep
from sotto_app.services.platform import database, process
from sotto_app.services.platform.database import DatabaseDown
from sotto_app.services.traces import redaction, serialization

BATCH = 500
POLL_SECONDS = 0.1
STOPPING = "This server is stopping, but the run goes on. Connect again to follow it."


@dataclass(frozen=True, slots=True)
class RunUpdate:
    """New steps, of which the first is at `position`, and the run's status after them."""

    position: int
    steps: list[Step]
    status: str

    @property
    def has_ended(self) -> bool:
        return self.status not in Run.UNFINISHED


@dataclass(frozen=True, slots=True)
class _Cursor:
    run_id: UUID
    position: int
    status: str = ""


async def follow_run(run_id: UUID, position: int = 0) -> AsyncGenerator[RunUpdate, None]:
    """Yield the steps from `position` on: those stored so far, then each change until the end.

    A pause for approval is no end, and an outage of the database is waited out. Raise
    RequestError if the run is not there or is deleted (404), or if this process is stopping (503).
    """
    cursor = _Cursor(run_id, position)
    update = (await database.in_thread(_load_updates, {cursor}))[cursor]
    while update:
        yield update
        if update.has_ended:
            return
        update = await _wait_for_update(
            _Cursor(run_id, update.position + len(update.steps), update.status)
        )
    raise RequestError(f"There is no run {run_id}.", 404)


_waiting: "dict[asyncio.Future[RunUpdate | None], _Cursor]" = {}
_poller: asyncio.Task[None] | None = None


async def _wait_for_update(cursor: _Cursor) -> RunUpdate | None:
    global _poller
    loop = asyncio.get_running_loop()
    if _poller is None or _poller.done():
        _poller = loop.create_task(_poll())
    answer: asyncio.Future[RunUpdate | None] = loop.create_future()
    _waiting[answer] = cursor
    try:
        return await answer
    finally:
        del _waiting[answer]


async def _poll() -> None:
    """Serve all of this process's followers with one query a tick, and one for each changed run."""
    while _waiting:
        await asyncio.sleep(POLL_SECONDS)
        try:
            if process.is_stopping.is_set():
                raise RequestError(STOPPING, 503, code="server_stopping", retry_after="1")
            updates = await database.in_thread(_load_updates, set(_waiting.values()))
        except DatabaseDown:
            continue
        except Exception as error:
            for answer in _waiting:
                if not answer.done():
                    answer.set_exception(error)
            continue
        for answer, cursor in _waiting.items():
            if cursor in updates and not answer.done():
                answer.set_result(updates[cursor])


def _load_updates(cursors: set[_Cursor]) -> dict[_Cursor, RunUpdate | None]:
    """Return what each cursor that is behind has missed, or None if its run is gone."""
    states = _load_states(list({cursor.run_id for cursor in cursors}))
    updates: dict[_Cursor, RunUpdate | None] = {c: None for c in cursors if c.run_id not in states}
    behind = defaultdict(list)
    for cursor in cursors - updates.keys():
        status, length = states[cursor.run_id]
        if status != cursor.status or length > cursor.position:
            behind[cursor.run_id].append(cursor)
    for run_id, group in behind.items():
        (status, length), start = states[run_id], min(cursor.position for cursor in group)
        rows = StoredStep.objects.filter(run=run_id, position__gte=start, position__lt=length)
        steps = [serialization.read_step(row) for row in rows] if start < length else []
        if steps and (replay := redaction.load_replays([run_id]).get(run_id)):
            steps = replay[start:length]
        updates |= {c: RunUpdate(c.position, steps[c.position - start :], status) for c in group}
    return updates


def _load_states(run_ids: list[UUID]) -> dict[UUID, tuple[str, int]]:
    """Return each run's status and number of steps, read together so that they agree."""
    newest = StoredStep.objects.filter(run=OuterRef("id")).order_by("-position")
    runs = Run.objects.annotate(last=Subquery(newest.values("position")[:1])).order_by()
    return {
        id: (status, 0 if last is None else last + 1)
        for start in range(0, len(run_ids), BATCH)
        for id, status, last in runs.filter(id__in=run_ids[start : start + BATCH]).values_list(
            "id", "status", "last"
        )
    }
