"""Passing a request for embeddings to its model's upstream, within the key's limits."""

from django.utils import timezone

from sotto_app.core.errors import RequestError, UpstreamError
from sotto_app.core.incoming.failures import broken, upstream_error
from sotto_app.core.messages import Json
from sotto_app.core.plan import Target
from sotto_app.core.usage import Usage
from sotto_app.runtime import demo
from sotto_app.runtime.loop import Failure
from sotto_app.services import database
from sotto_app.services.gateway import key_usage, upstreams
from sotto_app.services.gateway.admission import admit
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.gateway.routing import Catalog, catalog


async def embed(name: str, body: Json, caller: Caller) -> Json:
    """The upstream's reply, under the model's public name. No run is stored."""
    known = await catalog.get()
    model = known.model(name, caller)
    if model.ways[0].target.upstream == demo.TARGET.upstream:
        raise RequestError("The demo model makes no embeddings.", param="model")
    await admit(caller)
    targets = model.targets()
    failures: list[Failure] = []
    while target := await upstreams.next_target(known, targets, failures):
        try:
            reply = await _ask(known, target, body)
        except UpstreamError as error:
            failures.append(Failure(target, error.problem))
            last_error = error
        else:
            await _charge(caller, target, reply.get("usage"))
            return reply | {"model": name}
    raise last_error


async def _ask(known: Catalog, target: Target, body: Json) -> Json:
    sent = {name: value for name, value in body.items() if name not in target.profile.refused}
    batches = upstreams.send(known, target, "/embeddings", sent | {"model": target.model})
    reply = next(iter([payload async for payloads in batches for payload in payloads]), {})
    if reply.get("error"):
        raise upstream_error(reply)
    if not isinstance(reply.get("data"), list):
        raise broken("holds no embeddings")
    return reply


async def _charge(caller: Caller, target: Target, counts: object) -> None:
    usage = Usage(Usage.from_openai(counts).total if isinstance(counts, dict) else 0)
    cost = target.prices.cost_of(usage) if target.prices else 0
    if caller.key_id is not None and (cost or caller.allowance):
        use = key_usage.Use(caller.key_id, 1, usage.total, cost)
        await database.in_thread(key_usage.record, [use], timezone.now())
