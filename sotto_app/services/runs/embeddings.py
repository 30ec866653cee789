"""A request for embeddings, as a run of one model call."""

from contextlib import aclosing
from dataclasses import replace
from functools import partial
from uuid import UUID

from django.utils import timezone

from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.dialects.upstream.embeddings import write_message
from sotto_app.core.errors import Problem, RequestError
from sotto_app.core.messages import Fingerprint, Json
from sotto_app.core.plan import Plan, PlannedRun, Target, build_scope
from sotto_app.runtime import demo
from sotto_app.runtime.loop import Payloads
from sotto_app.services.access import limits
from sotto_app.services.access.keys import Caller
from sotto_app.services.routing.models import model_catalog
from sotto_app.services.runs import execution
from sotto_app.services.runs.planning import new_run_id
from sotto_app.services.traces.recorder import TraceRecorder

ORIGIN = "embeddings"


async def embed(
    name: str, body: Json, end_user: str, caller: Caller, details: Json
) -> tuple[UUID, Json | Problem]:
    """Return the run's id, and the upstream's reply under the model's public name or the fault."""
    await execution.check_capacity()
    run = replace(await _plan_embedding(name, body, end_user, caller), details=details)
    replies: list[Json] = []
    events = execution.execute_run(run, caller, make_io=partial(_KeepingIO, replies))
    outcome = await execution.wait_for_outcome(events)
    return run.id, outcome.problem or replies[-1] | {"model": name}


class _KeepingIO(execution.ServerIO):
    """I/O that keeps the upstream's replies, since no step holds the vectors."""

    def __init__(self, replies: list[Json], recorder: TraceRecorder) -> None:
        super().__init__(recorder)
        self._replies = replies

    async def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        async with aclosing(super().send(target, request)) as batches:
            async for payloads in batches:
                self._replies.extend(payloads)
                yield payloads


async def _plan_embedding(name: str, body: Json, end_user: str, caller: Caller) -> PlannedRun:
    model = await (await model_catalog.get()).find_priced_model(name, caller)
    targets = tuple(
        replace(target, profile=replace(target.profile, api="embeddings"))
        for target in model.order_targets()
    )
    if targets[0].upstream == demo.TARGET.upstream:
        raise RequestError("The demo model makes no embeddings.", param="model")
    await limits.check_limits(caller, targets)
    await limits.count_request(caller)
    messages = [write_message(body["input"])]
    parameters = {field: value for field, value in body.items() if field not in ("model", "input")}
    plan = Plan(name, targets, messages, strategy="off", parameters=parameters)
    run_id, fingerprint = new_run_id(), Fingerprint(build_scope(caller.key_id, end_user), messages)
    return PlannedRun(
        run_id,
        timezone.now(),
        ORIGIN,
        plan,
        caller.key_id,
        run_id,
        fingerprint,
        end_user,
        keeps_text=caller.keeps_text,
        is_masked=caller.masks_text,
    )
