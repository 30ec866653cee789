"""This process's connections to upstreams, and what it has learned of their health."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, TypeVar

from sotto_app.core.errors import Problem, UpstreamError
from sotto_app.core.incoming.failures import upstream_error
from sotto_app.core.messages import Json
from sotto_app.core.plan import Target
from sotto_app.runtime import demo
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.runtime.loop import Failure, Payloads
from sotto_app.runtime.retries import Retries
from sotto_app.services.gateway.routing import Catalog

if TYPE_CHECKING:
    from sotto_app.runtime.upstream import UpstreamClient

T = TypeVar("T")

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


def wait_for_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """For a page or a command, which has no event loop: make these calls side by side."""

    async def gather() -> list[T]:
        try:
            return await asyncio.gather(*calls)
        finally:
            await close()

    return asyncio.run(gather())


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


async def ask(endpoint: Endpoint, target: Target, path: str, body: Json | None) -> Json | Problem:
    """One try at a whole reply, outside any run. Without a body it is a GET."""
    replies = client().send(endpoint, target, path, body)
    try:
        reply = next(iter([payload async for payloads in replies for payload in payloads]), {})
    except UpstreamError as error:
        return error.problem
    return upstream_error(reply).problem if reply.get("error") else reply


async def list_models(endpoint: Endpoint, target: Target) -> list[str] | Problem:
    listing = await ask(endpoint, target, "/models", None)
    if isinstance(listing, Problem):
        return listing
    entries = listing["data"] if isinstance(listing.get("data"), list) else []
    return [e["id"] for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)]
