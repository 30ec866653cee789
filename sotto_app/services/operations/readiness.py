"""Whether this process can reach what it needs to serve."""

import asyncio
from collections.abc import Awaitable

from sotto_app.models import Revision
from sotto_app.services import database
from sotto_app.services.runs.queue import broker_problem
from sotto_app.services.runs.storage.writer import writer

PATIENCE_SECONDS = 2


async def readiness() -> dict[str, bool]:
    stored, queued = await asyncio.gather(_answers(_database()), _answers(_broker()))
    return {"database": stored, "broker": queued}


async def _answers(probe: Awaitable[bool]) -> bool:
    try:
        return await asyncio.wait_for(probe, PATIENCE_SECONDS)
    except (TimeoutError, database.DatabaseDown):
        return False


async def _database() -> bool:
    await writer().check()
    await database.in_thread(Revision.objects.exists)
    return True


async def _broker() -> bool:
    return await asyncio.to_thread(broker_problem) is None
