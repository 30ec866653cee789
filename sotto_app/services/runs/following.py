"""Following a run by its committed steps, which any process can do.

However many follow however many runs, a process asks the database one question a tick, and then
reads the new steps of each run that has some once.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from uuid import UUID

from django.db.models import OuterRef, Subquery

from sotto_app.core.errors import RequestError
from sotto_app.core.steps import Step
from sotto_app.models import Run, StoredStep
from sotto_app.services import database
from sotto_app.services.database import DatabaseDown
from sotto_app.services.operations import shutdown
from sotto_app.services.runs.storage import replays

TICK_SECONDS = 0.1
BATCH = 500
STOPPING = "This server is stopping, but the run goes on. Connect again to follow it."


@dataclass(frozen=True, slots=True)
class Progress:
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


async def follow(run_id: UUID, position: int = 0) -> AsyncGenerator[Progress, None]:
    """The steps from `position` on: at once those there are, then each change until the run ends.

    A pause for approval is no end, and an outage of the database is waited out. Raises
    RequestError if the run is not there or is deleted (404), or if this process is stopping (503).
    """
    cursor = _Cursor(run_id, position)
    news = (await database.in_thread(_news, {cursor}))[cursor]
    while news:
        yield news
        if news.has_ended:
            return
        news = await _next(_Cursor(run_id, news.position + len(news.steps), news.status))
    raise RequestError(f"There is no run {run_id}.", 404)


_waiting: "dict[asyncio.Future[Progress | None], _Cursor]" = {}
_poller: asyncio.Task[None] | None = None


async def _next(cursor: _Cursor) -> Progress | None:
    global _poller
    loop = asyncio.get_running_loop()
    if _poller is None or _poller.done():
        _poller = loop.create_task(_poll())
    answer: asyncio.Future[Progress | None] = loop.create_future()
    _waiting[answer] = cursor
    try:
        return await answer
    finally:
        del _waiting[answer]


async def _poll() -> None:
    while _waiting:
        await asyncio.sleep(TICK_SECONDS)
        try:
            if shutdown.has_begun.is_set():
                raise RequestError(STOPPING, 503, code="server_stopping", retry_after="1")
            news = await database.in_thread(_news, set(_waiting.values()))
        except DatabaseDown:
            continue
        except Exception as error:
            for answer in _waiting:
                if not answer.done():
                    answer.set_exception(error)
            continue
        for answer, cursor in _waiting.items():
            if cursor in news and not answer.done():
                answer.set_result(news[cursor])


def _news(cursors: set[_Cursor]) -> dict[_Cursor, Progress | None]:
    """For each cursor that is behind, what it has missed. None if its run is gone."""
    states = _states(list({cursor.run_id for cursor in cursors}))
    news: dict[_Cursor, Progress | None] = {c: None for c in cursors if c.run_id not in states}
    behind = defaultdict(list)
    for cursor in cursors - news.keys():
        status, length = states[cursor.run_id]
        if status != cursor.status or length > cursor.position:
            behind[cursor.run_id].append(cursor)
    for run_id, group in behind.items():
        (status, length), start = states[run_id], min(cursor.position for cursor in group)
        rows = StoredStep.objects.filter(run=run_id, position__gte=start, position__lt=length)
        steps = [row.as_step() for row in rows] if start < length else []
        if steps and (replay := replays.steps_of([run_id]).get(run_id)):  # The rows are erased.
            steps = replay[start:length]
        news |= {c: Progress(c.position, steps[c.position - start :], status) for c in group}
    return news


def _states(run_ids: list[UUID]) -> dict[UUID, tuple[str, int]]:
    """Each run's status and number of steps, read together so that they agree."""
    newest = StoredStep.objects.filter(run=OuterRef("id")).order_by("-position")
    runs = Run.objects.annotate(last=Subquery(newest.values("position")[:1])).order_by()
    return {
        id: (status, 0 if last is None else last + 1)
        for start in range(0, len(run_ids), BATCH)
        for id, status, last in runs.filter(id__in=run_ids[start : start + BATCH]).values_list(
            "id", "status", "last"
        )
    }
