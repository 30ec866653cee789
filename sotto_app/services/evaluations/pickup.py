"""A worker's share of the evaluations."""

import asyncio
import logging

from sotto_app.services import database
from sotto_app.services.evaluations import leases
from sotto_app.services.evaluations.running import work_on

logger = logging.getLogger(__name__)

EVALUATIONS_AT_ONCE = 4


class Pickup:
    def __init__(self) -> None:
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def take_due(self) -> None:
        for pk in await database.in_thread(leases.due):
            if pk not in self._tasks and len(self._tasks) < EVALUATIONS_AT_ONCE:
                self._tasks[pk] = asyncio.create_task(self._work(pk))

    async def hand_back(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _work(self, pk: int) -> None:
        try:
            await work_on(pk)
        except Exception:
            logger.exception("Evaluation %s was let go, and goes on when its lease ends", pk)
        finally:
            del self._tasks[pk]
