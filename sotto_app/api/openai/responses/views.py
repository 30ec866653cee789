"""The routes under `/v1/responses`."""

from contextlib import suppress

from rest_framework.request import Request

from sotto_app.api.authentication import caller_of
from sotto_app.api.openai.replies import JsonReply, Reply, StreamReply, run_headers, whole_reply
from sotto_app.api.openai.responses import resource
from sotto_app.api.openai.responses.history import read_history
from sotto_app.api.openai.responses.ids import response_id
from sotto_app.api.openai.responses.input_items import page_of
from sotto_app.api.openai.responses.items import outcome_items
from sotto_app.api.openai.responses.live import LiveStream
from sotto_app.api.openai.responses.request import read_request, with_history
from sotto_app.api.openai.responses.stored import StoredResponse
from sotto_app.api.openai.view import ProtocolView, json_body, once_of
from sotto_app.core import fields
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json
from sotto_app.core.outcome import Outcome
from sotto_app.services import database
from sotto_app.services.runs import background, responses, starting

NUMBERS = ("limit", "starting_after")


class Responses(ProtocolView):
    async def post(self, request: Request) -> Reply:
        body, caller = await json_body(request), caller_of(request)
        if not caller.keeps_text and not body.get("background"):
            body["store"] = False
        asked, instructions = read_request(body), body.get("instructions") or None
        asked = with_history(asked, instructions, *await read_history(body, caller))
        if body.get("background"):
            run_id = await starting.start_in_background(asked, caller, once_of(request, body))
            response = await _find(request, response_id(run_id))
            return _stream(response) if asked.streamed else _as_it_stands(response)
        run, events = await starting.start(asked, caller, once_of(request, body))
        head = resource.begun(run, run.plan, instructions)
        if asked.streamed:
            return StreamReply(LiveStream(run, head).frames(events), run_headers(run.id))

        def present(outcome: Outcome) -> Json:
            return resource.ended(head, outcome_items(run, outcome), outcome)

        return await whole_reply(run.id, events, present)


class OneResponse(ProtocolView):
    async def get(self, request: Request, id: str) -> Reply:
        query = _query(request)
        after = fields.whole_number(query, "starting_after", -1)
        response = await _find(request, id)
        if query.get("stream", "").lower() not in ("true", "1"):
            return _as_it_stands(response)
        _check_background(response, "streamed again")
        return _stream(response, -1 if after is None else after)

    async def delete(self, request: Request, id: str) -> Reply:
        await database.in_thread(responses.delete, (await _find(request, id)).stored.run)
        return JsonReply({"id": id, "object": "response", "deleted": True})


class Cancel(ProtocolView):
    async def post(self, request: Request, id: str) -> Reply:
        response = await _find(request, id)
        _check_background(response, "cancelled")
        await database.in_thread(background.cancel, response.stored.run.id, "its client")
        return _as_it_stands(await _find(request, id))


class InputItems(ProtocolView):
    async def get(self, request: Request, id: str) -> Reply:
        run = (await _find(request, id)).stored.run
        history = await database.in_thread(responses.history_of, run)
        return JsonReply(page_of(run.id, history.messages, _query(request)))


async def _find(request: Request, id: str) -> StoredResponse:
    return await database.in_thread(StoredResponse.find, id, caller_of(request))


def _query(request: Request) -> Json:
    query: Json = request.query_params.dict()
    for name in query.keys() & NUMBERS:
        with suppress(ValueError):  # The field's own check then says what it must be.
            query[name] = int(query[name])
    return query


def _check_background(response: StoredResponse, verb: str) -> None:
    if not response.stored.run.background:
        raise RequestError(f"Only a response made with 'background: true' can be {verb}.")


def _as_it_stands(response: StoredResponse) -> JsonReply:
    run = response.stored.run
    return JsonReply(response.as_json(), headers=run_headers(run.id, run.status))


def _stream(response: StoredResponse, starting_after: int = -1) -> StreamReply:
    return StreamReply(response.frames(starting_after), run_headers(response.stored.run.id))
