"""This process's connections to upstreams, and what it has learned of their health."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from sotto_app.core.messages import Json
from sotto_app.core.plan import Target
from sotto_app.runtime import demo
from sotto_app.runtime.loop import Failure, Payloads
from sotto_app.runtime.retries import Retries
from sotto_app.services.routing import Catalog

if TYPE_CHECKING:
    from sotto_app.runtime.upstream import UpstreamClient

_retries = Retries()
_clients: dict[asyncio.AbstractEventLoop, "UpstreamClient"] = {}


def client() -> "UpstreamClient":
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        from sotto_app.runtime.upstream import UpstreamClient

        _clients[loop] = UpstreamClient()
    return _clients[loop]


async def close() -> None:
    """Call this before the running event loop ends."""
    if used := _clients.pop(asyncio.get_running_loop(), None):
        await used.close()


async def next_target(
    catalog: Catalog, targets: Sequence[Target], failures: Sequence[Failure]
) -> Target | None:
    def retries(target: Target) -> int:
        endpoint = catalog.endpoints.get(target.upstream)
        return endpoint.retries if endpoint else 0

    return await _retries.next_target(targets, failures, retries)


async def send(catalog: Catalog, target: Target, path: str, body: Json) -> Payloads:
    if target.upstream == demo.TARGET.upstream:
        replies = demo.send(body)
    else:
        replies = client().send(catalog.endpoint(target), target, path, body)
    async with aclosing(replies):
        async for payloads in replies:
            yield payloads
