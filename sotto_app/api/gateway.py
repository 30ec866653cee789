"""The top of the ASGI application, which picks a handler and sees to start-up and shutdown."""

import gc
from contextlib import suppress
from typing import Any

from sotto_app.api.body_limit import serve_limited
from sotto_app.api.openai import handler
from sotto_app.api.openai.handler import Receive, Scope, Send
from sotto_app.models.fields import storable
from sotto_app.services import database
from sotto_app.services.gateway import upstreams
from sotto_app.services.operations import housekeeping, shutdown, totals
from sotto_app.services.review import indexing
from sotto_app.services.runs.foreground import open_runs
from sotto_app.services.runs.keeper import keeping
from sotto_app.services.skills.selection import warm_up


class Gateway:
    def __init__(self, django: Any) -> None:
        self._django = django

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _lifespan(receive, send)
        elif scope["path"].startswith("/v1/") or scope["path"] in ("/v1", *handler.PROBES):
            await handler.serve(scope, receive, send)
        else:
            await serve_limited(self._django, _without_nul(scope), receive, send)


def _without_nul(scope: Scope) -> Scope:
    """PostgreSQL refuses even to look for NUL. Stored text has U+FFFD in its place."""
    query = scope["query_string"].replace(b"%00", b"%EF%BF%BD")
    return scope | {"path": storable(scope["path"]), "query_string": query}


async def _lifespan(receive: Receive, send: Send) -> None:
    await receive()
    shutdown.watch_signals()
    upstreams.client()
    # What is loaded by now lives as long as the process, so the collector need not walk it.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    await send({"type": "lifespan.startup.complete"})
    stop_tidying = housekeeping.start().set
    async with keeping(open_runs), indexing.keeping_up(indexing.WEB_BACKLOG):
        await warm_up()
        await receive()
    stop_tidying()
    await upstreams.close()
    with suppress(database.DatabaseDown):
        await database.in_thread(totals.flush)
    await send({"type": "lifespan.shutdown.complete"})
