"""The top of the ASGI application: the routes of `/v1`, start-up and shutdown."""

import gc
from contextlib import suppress
from typing import Any

from django.urls import path

from sotto_app.api.bodies import Receive, Scope, Send
from sotto_app.api.middleware import serve_limited
from sotto_app.api.v1 import handler, responses, views
from sotto_app.core.codec import make_storable
from sotto_app.core.dialects.client.registry import CLIENT_DIALECTS
from sotto_app.services.operations import retention
from sotto_app.services.platform import database, metrics, process
from sotto_app.services.review import indexing
from sotto_app.services.routing import upstreams
from sotto_app.services.runs.background import LeaseRenewer
from sotto_app.services.runs.execution import open_runs
from sotto_app.services.skills.selection import warm_up
from sotto_app.services.traces.reading import turn_cache

# A dialect has a view of its own only where it needs more than `RunView` does.
_DIALECT_VIEWS = {"responses": responses.ResponsesView, "compaction": responses.ResponsesView}

urlpatterns = [
    *(
        path(dialect.path, _DIALECT_VIEWS.get(name, views.RunView).as_view(dialect=dialect))
        for name, dialect in CLIENT_DIALECTS.items()
    ),
    path("v1/messages/count_tokens", views.MessageTokensView.as_view()),
    path("v1/responses/input_tokens", responses.InputTokensView.as_view()),
    path("v1/responses/<str:id>", responses.StoredResponseView.as_view()),
    path("v1/responses/<str:id>/cancel", responses.CancelView.as_view()),
    path("v1/responses/<str:id>/input_items", responses.InputItemsView.as_view()),
    path("v1/embeddings", views.EmbeddingsView.as_view()),
    path("v1/models", views.ModelListView.as_view()),
    path("v1/models/<path:name>", views.ModelView.as_view()),
]


class Gateway:
    def __init__(self, django: Any) -> None:
        self._django = django

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _run_lifespan(receive, send)
        elif scope["path"].startswith("/v1/") or scope["path"] in ("/v1", *handler.PROBES):
            await handler.serve(scope, receive, send)
        else:
            await serve_limited(self._django, _replace_nul(scope), receive, send)


def _replace_nul(scope: Scope) -> Scope:
    """Replace NUL with U+FFFD as stored text does, since PostgreSQL refuses to look for it."""
    query = scope["query_string"].replace(b"%00", b"%EF%BF%BD")
    return scope | {"path": make_storable(scope["path"]), "query_string": query}


async def _run_lifespan(receive: Receive, send: Send) -> None:
    await receive()
    process.watch_signals()
    upstreams.get_client()
    # What is loaded by now lives as long as the process, so the collector need not walk it.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    await send({"type": "lifespan.startup.complete"})
    async with (
        metrics.flush_periodically(),
        LeaseRenewer(open_runs),
        turn_cache.expire_periodically(),
        indexing.make_timer(indexing.WEB_BACKLOG),
        retention.clean_up_periodically(),
    ):
        await warm_up()
        await receive()
    await upstreams.close()
    with suppress(database.DatabaseDown):
        await database.in_thread(metrics.flush_totals)
    await send({"type": "lifespan.shutdown.complete"})
