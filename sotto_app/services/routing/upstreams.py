"""Calling upstreams: this process's connections, retries, fallback and model listings."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from time import monotonic, time
from typing import TYPE_CHECKING, TypeVar

from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.errors import (
    Problem,
    UpstreamError,
    read_upstream_error,
)
from sotto_app.core.messages import Json
from sotto_app.core.plan import Target
from sotto_app.runtime import demo
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.runtime.loop import FailedAttempt, Payloads
from sotto_app.services.access.keys import Caller
from sotto_app.services.routing.models import (
    DEFAULT_UPSTREAM,
    ModelCatalog,
    build_default_target,
    model_catalog,
)

if TYPE_CHECKING:
    from sotto_app.runtime.upstream import UpstreamClient

T = TypeVar("T")

FIRST_WAIT_SECONDS = 0.25
MAX_WAIT_SECONDS = 5  # Asked to wait for longer, Sotto passes `Retry-After` to its client.
COOL_DOWN_SECONDS = 15
MAX_COOL_DOWN_SECONDS = 300


class Retries:
    """Other targets come before a second try at one. A target that failed lately comes last."""

    def __init__(self) -> None:
        self._cool_until: dict[tuple[str, str], float] = {}

    async def next_target(
        self,
        targets: Sequence[Target],
        failures: Sequence[FailedAttempt],
        retries: Callable[[Target], int],
    ) -> Target | None:
        if failures:
            if not is_targets_fault(failures[-1].problem):
                return None
            if len(targets) > 1:
                self._cool_down(failures[-1])
        untried = [target for target in targets if all(f.target is not target for f in failures)]
        if untried:
            return min(untried, key=self._is_cooling)
        waits = [(_compute_wait(t, failures, retries(t)), n) for n, t in enumerate(targets)]
        wait, number = min(waits)
        if wait > MAX_WAIT_SECONDS:
            return None
        await asyncio.sleep(wait)
        return targets[number]

    def _is_cooling(self, target: Target) -> bool:
        return self._cool_until.get((target.upstream, target.model), 0) > monotonic()

    def _cool_down(self, failure: FailedAttempt) -> None:
        seconds = min(read_retry_after(failure.problem) or COOL_DOWN_SECONDS, MAX_COOL_DOWN_SECONDS)
        self._cool_until[failure.target.upstream, failure.target.model] = monotonic() + seconds


def is_targets_fault(problem: Problem) -> bool:
    """Return False if the request is at fault, and would fail anywhere."""
    return problem.status >= 500 or problem.status in (402, 403, 404, 408, 409, 429)


def is_temporary(problem: Problem) -> bool:
    """Return whether the same call to the same target may work later, with no one's help."""
    needs_help = problem.code in ("upstream_key_refused", "upstream_unusable", "insufficient_quota")
    return (problem.status >= 500 or problem.status in (408, 409, 429)) and not needs_help


def _compute_wait(target: Target, failures: Sequence[FailedAttempt], retries: int) -> float:
    """Return the seconds until this target may be tried again; infinite if it may not."""
    problems = [failure.problem for failure in failures if failure.target is target]
    last = problems[-1]
    if len(problems) > retries or last.code == "upstream_timeout" or not is_temporary(last):
        return float("inf")
    backoff = min(FIRST_WAIT_SECONDS * 2 ** (len(problems) - 1), MAX_WAIT_SECONDS / 2)
    return max(read_retry_after(last), backoff / 2) + random.uniform(0, backoff / 2)


def read_retry_after(problem: Problem) -> float:
    """Return `Retry-After` in seconds, or 0 if the upstream named no time."""
    text = problem.retry_after or "0"
    if text.replace(".", "", 1).isdigit():
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(text).timestamp() - time())
    return 0


_retries = Retries()
_clients: dict[asyncio.AbstractEventLoop, "UpstreamClient"] = {}


def get_client() -> "UpstreamClient":
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        from sotto_app.runtime.upstream import UpstreamClient

        _clients[loop] = UpstreamClient()
    return _clients[loop]


async def close() -> None:
    """Close the running event loop's connections, before that loop ends."""
    if used := _clients.pop(asyncio.get_running_loop(), None):
        await used.close()


def wait_for_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Make calls side by side from a page or a command, which has no event loop."""

    async def gather() -> list[T]:
        try:
            return await asyncio.gather(*calls)
        finally:
            await close()

    return asyncio.run(gather())


async def next_target(
    catalog: ModelCatalog, targets: Sequence[Target], failures: Sequence[FailedAttempt]
) -> Target | None:
    def retries(target: Target) -> int:
        endpoint = catalog.find_endpoint(target)
        return endpoint.retries if endpoint else 0

    return await _retries.next_target(targets, failures, retries)


async def send(catalog: ModelCatalog, target: Target, request: UpstreamRequest) -> Payloads:
    if target.upstream == demo.TARGET.upstream:
        replies = demo.send(request.body)
    else:
        endpoint = catalog.get_endpoint(target)
        replies = get_client().send(
            endpoint, target, request.path, request.body, request.headers, request.content
        )
    async with aclosing(replies):
        async for payloads in replies:
            yield payloads


async def fetch_reply(
    endpoint: Endpoint,
    target: Target,
    path: str,
    body: Json | None,
    headers: dict[str, str] | None = None,
) -> Json:
    """Try once for a whole reply, outside any run, or raise UpstreamError. No body means GET."""
    replies = get_client().send(endpoint, target, path, body, headers)
    reply = next(iter([payload async for payloads in replies for payload in payloads]), {})
    if reply.get("error"):
        raise read_upstream_error(reply)
    return reply


async def list_models(endpoint: Endpoint, target: Target) -> list[str]:
    listing = await fetch_reply(endpoint, target, "/models", None)
    entries = listing["data"] if isinstance(listing.get("data"), list) else []
    return [e["id"] for e in entries if isinstance(e, dict) and isinstance(e.get("id"), str)]


FRESH_SECONDS = 5  # Short, since people pull a model into a local server and expect to see it.
LISTING_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class _Listing:
    endpoint: Endpoint
    asked_at: float
    names: "asyncio.Task[set[str]]"


_latest: dict[asyncio.AbstractEventLoop, _Listing] = {}


async def list_model_names(caller: Caller) -> list[str]:
    """Return the names that a key may use, from the admin and from the default upstream."""
    catalog = await model_catalog.get()
    names = {name for name, model in catalog.models.items() if model.routes}
    if endpoint := catalog.endpoints.get(DEFAULT_UPSTREAM):
        names |= await _get_default_names(endpoint) - catalog.models.keys()
    return sorted(filter(caller.may_use_model, names))


async def _get_default_names(endpoint: Endpoint) -> set[str]:
    """Return the default upstream's model names, fetched at most once in `FRESH_SECONDS`."""
    loop = asyncio.get_running_loop()
    held = _latest.get(loop)
    if not held or held.endpoint != endpoint or monotonic() - held.asked_at > FRESH_SECONDS:
        held = _latest[loop] = _Listing(
            endpoint, monotonic(), loop.create_task(_fetch_model_names(endpoint))
        )
    return await asyncio.shield(held.names)


async def _fetch_model_names(endpoint: Endpoint) -> set[str]:
    endpoint = replace(endpoint, timeout=LISTING_TIMEOUT_SECONDS)
    try:
        return set(await list_models(endpoint, build_default_target("")))
    except UpstreamError:  # That must not hide the models in the admin.
        return set()
