"""A request's history: its input, after whatever it names by `previous_response_id`."""

from django.conf import settings

from sotto_app.api.openai.responses import ids
from sotto_app.api.openai.responses.conversation import Conversation
from sotto_app.api.openai.responses.items import stored_items
from sotto_app.core import fields
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, Message
from sotto_app.services import database
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs import responses


async def read_history(body: Json, caller: Caller) -> tuple[list[Message], str | None]:
    """The messages, and the opening of the conversation that they continue."""
    items, previous = _input(body), body.get("previous_response_id")
    conversation, opening = Conversation(), None
    if previous is not None:
        conversation, opening = await database.in_thread(_continued, previous, caller)
    if any(map(_is_reference, items.values())):
        items = await database.in_thread(_resolved, items, caller)
    for place, item in items.items():
        conversation.add(item, f"{place}.")
    return conversation.messages(), opening


def _input(body: Json) -> dict[str, Json]:
    """Each item, by its place in the request."""
    given = body.get("input")
    if given is None and body.get("previous_response_id"):
        return {}
    if type(given) is str:
        return {"input": {"role": "user", "content": given}}
    if type(given) is not list:
        raise fields.invalid("input", "must be a string or a list of items")
    if len(given) > settings.SOTTO_MAX_MESSAGES:
        raise fields.over_limit("input", settings.SOTTO_MAX_MESSAGES, "SOTTO_MAX_MESSAGES")
    return {(at := f"input[{n}]"): fields.entry(item, at) for n, item in enumerate(given)}


def _continued(id: str, caller: Caller) -> tuple[Conversation, str]:
    run_id, param = ids.run_of_response(id), "previous_response_id"
    if not caller.keeps_text:
        raise fields.invalid(param, "cannot be used: this key keeps no text. Send the whole input")
    stored = responses.find([run_id], caller).get(run_id) if run_id else None
    if stored is None:
        message = f"The previous response '{id[:100]}' was not found."
        raise RequestError(message, param=param, code="previous_response_not_found")
    if (outcome := stored.outcome()) is None:
        raise fields.invalid(param, "names a response that is still in progress")
    history = responses.history_of(stored.run)
    reply = outcome.choices[0].as_message() if outcome.choices else None
    return Conversation(history.messages, reply), history.opening


def _is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _resolved(items: dict[str, Json], caller: Caller) -> dict[str, Json]:
    references = {
        place: fields.required(item, "id", str, f"{place}.")
        for place, item in items.items()
        if _is_reference(item)
    }
    if len(set(references.values())) < len(references):
        raise fields.invalid("input", "refers to the same item twice")
    runs = responses.find(set(filter(None, map(ids.run_of_item, references.values()))), caller)
    known = {item["id"]: item for run in runs.values() for item in stored_items(run, caller)}
    for place, id in references.items():
        # Stored, a stream's messages are one item and so is its reasoning: the first holds all.
        merged = ids.run_of_item(id) in runs and not id.startswith("fc_")
        if id not in known and not merged:
            message = f"The item '{id[:100]}' is not in the output of any stored response."
            raise RequestError(message, 404, param=f"{place}.id", code="item_not_found")
    found = {place: known.get(references[place]) for place in references}
    return {place: item for place, item in (items | found).items() if item is not None}
