"""The views under `/v1/responses`."""

from contextlib import aclosing, suppress

from django.conf import settings
from rest_framework.request import Request

from sotto_app.api.authentication import get_caller
from sotto_app.api.bodies import get_request_limits
from sotto_app.api.v1.handler import Frames, JsonReply, Reply, StreamReply
from sotto_app.api.v1.views import (
    AsyncView,
    RunView,
    build_run_headers,
    count_tokens,
    get_lean_request,
    read_idempotency_key,
    read_json,
)
from sotto_app.core import codec, fields
from sotto_app.core.dialects.client.responses import ResponsesDialect
from sotto_app.core.dialects.client.responses_input import (
    Conversation,
    is_reference,
    list_input_items,
    read_input,
)
from sotto_app.core.dialects.client.responses_output import (
    EventWriter,
    StepItems,
    format_response_id,
)
from sotto_app.core.errors import RequestError, SottoError
from sotto_app.core.messages import Json
from sotto_app.core.plan import RunRequest
from sotto_app.services.access.limits import check_limits
from sotto_app.services.operations import retention
from sotto_app.services.platform import database
from sotto_app.services.runs import background, execution, responses
from sotto_app.services.runs.responses import StoredResponse
from sotto_app.services.traces.following import follow_run

NUMBER_PARAMETERS = ("limit", "starting_after")


class ResponsesView(RunView):
    """Adds what only this dialect has: stored history as input, and background runs."""

    dialect: ResponsesDialect = ResponsesDialect()

    async def post(self, request: Request) -> Reply:
        body, caller = await read_json(request), get_caller(request)
        if (caller.masks_text or not caller.keeps_text) and not body.get("background"):
            body["store"] = False
        asked = await self.parse_with_history(request, body)
        if not body.get("background"):
            return await self.start(request, body, asked)
        idempotent = read_idempotency_key(request, body)
        run_id = await execution.start_in_background(asked, caller, idempotent)
        response = await _load(request, format_response_id(run_id))
        if asked.streamed:
            return _reply_with_stream(response)
        return _reply_whole(response)

    async def parse_with_history(self, request: Request, body: Json) -> RunRequest:
        asked, caller = self.parse(request, body), get_caller(request)
        if asked.messages:
            return asked
        await _check_limits_unless_repeated(request, body)
        limits, reservation = get_request_limits(), get_lean_request(request).reservation
        items, previous = read_input(body, limits), body.get("previous_response_id")
        conversation, opening = Conversation(), None
        if previous is not None:
            size = await database.in_thread(responses.measure_history, previous, caller)
            _check_history_size(size)
            await reservation.grow(reservation.size + size)
            conversation, opening = await database.in_thread(
                responses.load_conversation, previous, caller
            )
        if any(map(is_reference, items.values())):
            items = await database.in_thread(responses.resolve_references, items, caller)
        asked = self.dialect.add_history(asked, body, limits, conversation, items, opening)
        _check_history_size(size := len(codec.dumps(asked.messages)))
        await reservation.grow(size)
        return asked


class InputTokensView(ResponsesView):
    async def post(self, request: Request) -> Reply:
        asked = await self.parse_with_history(request, await read_json(request))
        count = await count_tokens(request, asked)
        return JsonReply({"object": "response.input_tokens", "input_tokens": count})


class StoredResponseView(AsyncView):
    async def get(self, request: Request, id: str) -> Reply:
        query = _read_query(request)
        after = fields.read_whole_number(query, "starting_after", -1)
        response = await _load(request, id)
        if query.get("stream", "").lower() not in ("true", "1"):
            return _reply_whole(response)
        _check_background(response, "streamed again")
        return _reply_with_stream(response, -1 if after is None else after)

    async def delete(self, request: Request, id: str) -> Reply:
        await retention.erase_response((await _load(request, id)).stored.run.id)
        return JsonReply({"id": id, "object": "response", "deleted": True})


class CancelView(AsyncView):
    async def post(self, request: Request, id: str) -> Reply:
        response = await _load(request, id)
        _check_background(response, "cancelled")
        await database.in_thread(background.cancel, response.stored.run.id, "its client")
        return _reply_whole(await _load(request, id))


class InputItemsView(AsyncView):
    async def get(self, request: Request, id: str) -> Reply:
        run = (await _load(request, id)).stored.run
        history = await database.in_thread(responses.load_history, run)
        return JsonReply(list_input_items(run.id, history.messages, _read_query(request)))


async def _check_limits_unless_repeated(request: Request, body: Json) -> None:
    """Check the key's limits before a history is loaded. A repeat has been paid for already."""
    idempotent = read_idempotency_key(request, body)
    if idempotent is None or await database.in_thread(idempotent.find_first_run) is None:
        await check_limits(get_caller(request))


def _check_history_size(size: int) -> None:
    if size > (limit := settings.SOTTO_MAX_BODY_BYTES):
        message = (
            f"The input, with the stored history that it names, is over the limit of {limit:,} "
            "bytes (SOTTO_MAX_BODY_BYTES). Compact the history, or begin a new conversation."
        )
        raise RequestError(message, 413, param="input", code="request_too_large")


async def _load(request: Request, id: str) -> StoredResponse:
    return await database.in_thread(responses.load_response, id, get_caller(request))


def _read_query(request: Request) -> Json:
    query: Json = request.query_params.dict()
    for name in query.keys() & NUMBER_PARAMETERS:
        with suppress(ValueError):  # The field's own check then says what it must be.
            query[name] = int(query[name])
    return query


def _check_background(response: StoredResponse, verb: str) -> None:
    if not response.stored.run.background:
        raise RequestError(f"Only a response made with 'background: true' can be {verb}.")


def _reply_whole(response: StoredResponse) -> JsonReply:
    run = response.stored.run
    return JsonReply(response.as_json(), headers=build_run_headers(run.id, run.status))


def _reply_with_stream(response: StoredResponse, starting_after: int = -1) -> StreamReply:
    return StreamReply(_follow(response, starting_after), build_run_headers(response.stored.run.id))


async def _follow(response: StoredResponse, starting_after: int) -> Frames:
    """Yield events made from committed steps alone, so that every process numbers them alike."""
    stored, caller = response.stored, response.caller
    progress = StepItems(stored.run.id, stored.plan, not caller.hide_reasoning)
    writer = EventWriter(starting_after)
    writer.start(response.head)
    yield writer.take() or b": resumed\n\n"  # The client waits for the status line.
    try:
        async with aclosing(follow_run(stored.run.id)) as changes:
            async for change in changes:
                for item in progress.convert(change.steps):
                    writer.write_item(item)
                yield writer.take()
        final = await database.in_thread(responses.load_response, response.head["id"], caller)
    except SottoError as error:
        writer.interrupt(error.problem)
    else:
        body = final.as_json()
        for item in body["output"][len(writer.output) :]:
            writer.write_item(item)
        writer.finish(body)
    yield writer.take()
