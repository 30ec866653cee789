"""The model names that a key may use: those in the admin, and those of the default upstream."""

import asyncio
from dataclasses import dataclass, replace
from time import monotonic

from sotto_app.core.errors import Problem
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.services.gateway import upstreams
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import DEFAULT_UPSTREAM, catalog, default_target

FRESH_SECONDS = 5  # Short, since people pull a model into a local server and expect to see it.
WAIT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class _Listing:
    endpoint: Endpoint
    asked_at: float
    names: "asyncio.Task[set[str]]"


_latest: dict[asyncio.AbstractEventLoop, _Listing] = {}


async def model_names(caller: Caller) -> list[str]:
    known = await catalog.get()
    names = {name for name, model in known.models.items() if model.ways}
    if endpoint := known.endpoints.get(DEFAULT_UPSTREAM):
        names |= await _default_names(endpoint) - known.models.keys()
    return sorted(filter(caller.may_use_model, names))


async def _default_names(endpoint: Endpoint) -> set[str]:
    """One call serves everyone who asks within `FRESH_SECONDS`."""
    loop = asyncio.get_running_loop()
    held = _latest.get(loop)
    if not held or held.endpoint != endpoint or monotonic() - held.asked_at > FRESH_SECONDS:
        held = _latest[loop] = _Listing(endpoint, monotonic(), loop.create_task(_ask(endpoint)))
    return await asyncio.shield(held.names)


async def _ask(endpoint: Endpoint) -> set[str]:
    """An upstream that cannot list its models must not hide those in the admin."""
    impatient = replace(endpoint, timeout=WAIT_SECONDS)
    names = await upstreams.list_models(impatient, default_target(""))
    return set() if isinstance(names, Problem) else set(names)
