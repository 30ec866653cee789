"""The views of `/v1`: the one that serves every client dialect, models and embeddings."""

import re
from contextlib import aclosing
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.conf import settings
from rest_framework.request import Request
from rest_framework.views import APIView

from sotto_app.api.authentication import HasKey, LoadedKeyAuthentication, get_caller
from sotto_app.api.bodies import get_request_limits, parse_within
from sotto_app.api.v1.handler import (
    Frames,
    JsonReply,
    LeanRequest,
    Reply,
    StreamFailure,
    StreamReply,
    build_error_reply,
    describe_error,
)
from sotto_app.core import fields
from sotto_app.core.codec import normalize_end_user
from sotto_app.core.dialects.client.base import (
    SKILLS_HEADER,
    SOTTO_FIELDS,
    ClientDialect,
    Encoder,
    as_side_call,
    is_side_call,
    read_model,
    read_session,
    read_skills_header,
)
from sotto_app.core.dialects.client.registry import CLIENT_DIALECTS
from sotto_app.core.dialects.upstream.base import ANTHROPIC_VERSION
from sotto_app.core.errors import Problem, RequestError
from sotto_app.core.messages import Json, estimate_prompt_tokens
from sotto_app.core.outcome import Done, Outcome
from sotto_app.core.plan import RunRequest
from sotto_app.runtime.loop import Events
from sotto_app.services.access.keys import active_keys
from sotto_app.services.routing import upstreams
from sotto_app.services.routing.models import model_catalog
from sotto_app.services.routing.upstreams import list_model_names
from sotto_app.services.runs import execution
from sotto_app.services.runs.embeddings import embed
from sotto_app.services.runs.execution import IdempotentRequest

TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class AsyncView(APIView):
    """DRF's view on the event loop. Its methods return a `Reply`, and never query directly."""

    permission_classes = [HasKey]
    http_method_names = ["get", "post", "delete"]
    dialect: ClientDialect = CLIENT_DIALECTS["chat"]  # gives errors their shape

    async def dispatch(self, http: Any, **kwargs: Any) -> Reply:  # type: ignore[override]
        try:
            callers = await active_keys.get()
            request = Request(http, authenticators=[LoadedKeyAuthentication(callers)])
            self.perform_authentication(request)
            self.check_permissions(request)
            http.reservation.key_id = get_caller(request).key_id
            name = http.method.lower()
            if name not in self.http_method_names or not hasattr(self, name):
                raise RequestError(f"This route does not take {http.method}.", 405)
            reply: Reply = await getattr(self, name)(request, **kwargs)
            return reply
        except Exception as error:
            return build_error_reply(describe_error(error, http), self.dialect)


class RunView(AsyncView):
    """Starts a run for a request in any dialect, and replies whole or with a stream."""

    async def post(self, request: Request) -> Reply:
        body = await read_json(request)
        return await self.start(request, body, self.parse(request, body))

    def parse(self, request: Request, body: Json) -> RunRequest:
        sent = get_lean_request(request).scope["headers"]
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in sent}
        asked = self.dialect.parse(body, headers, get_request_limits())
        if session := read_session(headers):
            asked = replace(asked, session=session)
        if trace := read_trace_context(request):
            asked = replace(asked, details=asked.details | trace)
        if is_side_call(asked, headers):
            return as_side_call(asked)
        if body.get("skills") is None and SKILLS_HEADER in headers:
            return replace(asked, skills=read_skills_header(headers[SKILLS_HEADER]))
        return asked

    async def start(self, request: Request, body: Json, asked: RunRequest) -> Reply:
        idempotent = read_idempotency_key(request, body)
        run, events = await execution.start_run(asked, get_caller(request), idempotent)
        encoder = self.dialect.encoder(run, body)
        if asked.streamed:
            frames = self._stream(events, encoder)
            return StreamReply(frames, build_run_headers(run.id), self.dialect.keep_alive)
        outcome = await execution.wait_for_outcome(events)
        if outcome.problem:
            reply = self._build_failure(outcome)
        else:
            reply = JsonReply(encoder.encode_body(outcome))
        reply.headers |= build_run_headers(run.id, outcome.status)
        return reply

    async def _stream(self, batches: Events, encoder: Encoder) -> Frames:
        async with aclosing(batches):
            async for events in batches:
                frames = encoder.encode_events(events)
                if events and isinstance(done := events[-1], Done) and done.outcome.problem:
                    yield StreamFailure(self._build_failure(done.outcome), frames)
                else:
                    yield frames

    def _build_failure(self, outcome: Outcome) -> JsonReply:
        assert outcome.problem
        reply = build_error_reply(outcome.problem, self.dialect)
        if outcome.ran_tools:  # A retry could repeat a side effect, and SDKs obey this header.
            reply.headers["x-should-retry"] = "false"
        return reply


class MessageTokensView(RunView):
    dialect = CLIENT_DIALECTS["messages"]

    async def post(self, request: Request) -> Reply:
        body = await read_json(request)
        asked = self.parse(request, body | {"max_tokens": 1})
        catalog = await model_catalog.get()
        target = catalog.get_model(asked.model, get_caller(request)).order_targets()[0]
        if asked.native and asked.native.dialect == target.profile.api:
            sent = {k: v for k, v in body.items() if k not in ("skills", "server_tools")}
            path, endpoint = "/messages/count_tokens", catalog.get_endpoint(target)
            sent["model"], headers = target.model, ANTHROPIC_VERSION | asked.native.headers
            return JsonReply(await upstreams.fetch_reply(endpoint, target, path, sent, headers))
        return JsonReply({"input_tokens": await count_tokens(request, asked)})


class ModelListView(AsyncView):
    async def get(self, request: Request) -> Reply:
        names = await list_model_names(get_caller(request))
        return JsonReply({"object": "list", "data": [_describe_model(name) for name in names]})


class ModelView(AsyncView):
    async def get(self, request: Request, name: str) -> Reply:
        if name not in await list_model_names(get_caller(request)):
            message = f"This API key has no model '{name[:200]}'."
            raise RequestError(message, 404, param="model", code="model_not_found")
        return JsonReply(_describe_model(name))


def _describe_model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "sotto"}


class EmbeddingsView(AsyncView):
    async def post(self, request: Request) -> Reply:
        body = await read_json(request)
        model = read_model(body)
        if type(body.get("input")) not in (str, list) or body["input"] == []:
            raise fields.invalid("input", "must be a string, or a list with at least one entry")
        sent = {k: v for k, v in body.items() if v is not None and k not in SOTTO_FIELDS}
        end_user = normalize_end_user(fields.optional(body, "user", str) or "")
        run_id, result = await embed(
            model, sent, end_user, get_caller(request), read_trace_context(request)
        )
        reply = build_error_reply(result) if isinstance(result, Problem) else JsonReply(result)
        reply.headers |= build_run_headers(run_id)
        return reply


async def count_tokens(request: Request, asked: RunRequest) -> int:
    """Estimate a prompt for a model that the key may use. No model is called, and no run stored."""
    (await model_catalog.get()).get_model(asked.model, get_caller(request))
    return estimate_prompt_tokens(asked.messages, asked.tools)


def get_lean_request(request: Request) -> LeanRequest:
    assert isinstance(request._request, LeanRequest)
    return request._request


async def read_json(request: Request) -> Json:
    http = get_lean_request(request)
    body = await parse_within(await http.read_body(), http.reservation)
    if not isinstance(body, dict):
        raise RequestError("The request body must be a JSON object.")
    return body


def read_trace_context(request: Request) -> Json:
    """Return the caller's trace as a run's detail. A bad header is ignored, as the W3C asks."""
    if not settings.SOTTO_TELEMETRY:
        return {}
    header = TRACEPARENT.match(request._request.META.get("HTTP_TRACEPARENT", ""))
    return {"traceparent": header[0]} if header else {}


def read_idempotency_key(request: Request, body: Json) -> IdempotentRequest | None:
    """Count the route as part of the request, so that a key never finds another dialect's run."""
    http = request._request
    if header := http.META.get("HTTP_IDEMPOTENCY_KEY"):
        asked = body | {"": http.path.removesuffix("/")}
        return IdempotentRequest.from_header(header, get_caller(request), asked)
    return None


def build_run_headers(run_id: UUID, status: str = "") -> dict[str, str]:
    headers = {"X-Sotto-Run-Id": str(run_id)}
    if status:
        headers["X-Sotto-Run-Status"] = status
    return headers
