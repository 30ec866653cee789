"""Stored responses: the runs that a key can reach through `/v1/responses`.

`store: false` keeps a run out of that reach, and its trace stays. Deleting is in `retention`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from sotto_app.core import fields
from sotto_app.core.dialects.client.responses import ORIGIN
from sotto_app.core.dialects.client.responses_input import Conversation, is_reference
from sotto_app.core.dialects.client.responses_output import (
    StepItems,
    build_hosted_items,
    build_output,
    finish_response,
    parse_item_id,
    parse_response_id,
    start_response,
)
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, Message
from sotto_app.models import Run
from sotto_app.services.access.keys import Caller
from sotto_app.services.traces import serialization
from sotto_app.services.traces.reading import StoredRun, load_own_runs


@dataclass(frozen=True, slots=True)
class History:
    messages: list[Message]  # without the request's `instructions`, which are never inherited
    opening: str  # see `Fingerprint`


@dataclass(frozen=True, slots=True)
class StoredResponse:
    stored: StoredRun
    head: Json  # the response object before any output
    caller: Caller

    def as_json(self) -> Json:
        run, output = self.stored.run, _build_stored_output(self.stored, self.caller)
        if self.stored.has_ended and (outcome := self.stored.outcome()):
            ended_at = run.created_at.timestamp() + (run.duration_ms or 0) / 1000
            return finish_response(self.head, output, outcome, ended_at)
        is_new = run.status == Run.Status.QUEUED and not self.stored.steps
        return self.head | {"status": "queued" if is_new else "in_progress", "output": output}


def load_response(id: str, caller: Caller) -> StoredResponse:
    """Raise a 404 unless the caller's key made the response and can still reach it."""
    try:
        return _load_response(id, caller)
    except serialization.RunDeleted:  # It may only have ended, under a key that keeps no text.
        return _load_response(id, caller)


def _load_response(id: str, caller: Caller) -> StoredResponse:
    run_id = parse_response_id(id)
    stored = _load_reachable([run_id], caller).get(run_id) if run_id else None
    if stored is None:
        message = f"The response '{id[:100]}' was not found."
        raise RequestError(message, 404, code="response_not_found")
    instructions = None
    if stored.run.details["has_instructions"]:
        instructions = serialization.load_messages(stored.run)[0]["content"]
    return StoredResponse(stored, start_response(stored.run, stored.plan, instructions), caller)


def _load_reachable(ids: Collection[UUID], caller: Caller) -> dict[UUID, StoredRun]:
    return {
        id: stored
        for id, stored in load_own_runs(ids, caller).items()
        if stored.run.origin == ORIGIN and stored.run.details.get("store")
    }


def _build_stored_output(stored: StoredRun, caller: Caller) -> list[Json]:
    """Return the output so far. For a background run it only grows, so a stream can resume."""
    items: list[Json] = []
    with_reasoning = not caller.hide_reasoning
    if stored.run.background:
        progress = StepItems(stored.run.id, stored.plan, with_reasoning)
        items += progress.convert(stored.steps)
        with_reasoning &= not progress.has_thinking
    if stored.has_ended and (outcome := stored.outcome()):
        items += build_output(stored.run, outcome, with_reasoning)
    return items


def load_history(run: Run) -> History:
    messages = serialization.load_messages(run)
    start = int(run.details["has_instructions"])
    return History(messages[start:], serialization.build_fingerprint(run, messages).opening)


def measure_history(id: str, caller: Caller) -> int:
    """Return the bytes that continuing a response would load, or 0 if the key has no such run."""
    if (run_id := parse_response_id(id)) is None:
        return 0
    runs = Run.objects.filter(pk=run_id, key=caller.key_id)
    return serialization.measure_messages(runs.values_list("last_message", flat=True).first())


def load_conversation(id: str, caller: Caller) -> tuple[Conversation, str]:
    """Return the conversation that a `previous_response_id` names, and its opening."""
    run_id, param = parse_response_id(id), "previous_response_id"
    if not caller.keeps_text:
        raise fields.invalid(param, "cannot be used: this key keeps no text. Send the whole input")
    stored = _load_reachable([run_id], caller).get(run_id) if run_id else None
    if caller.masks_text or (stored and stored.run.is_masked):
        raise fields.invalid(param, "cannot be used: stored text is masked. Send the whole input")
    if stored is None:
        message = f"The previous response '{id[:100]}' was not found."
        raise RequestError(message, param=param, code="previous_response_not_found")
    if (outcome := stored.outcome()) is None:
        raise fields.invalid(param, "names a response that is still in progress")
    history = load_history(stored.run)
    reply = outcome.choices[0].as_message() if outcome.choices else None
    conversation = Conversation(history.messages, reply, run_id, stored.run.reply_links)
    for choice in outcome.choices:
        for item in build_hosted_items(stored.run.id, choice):
            conversation.add(item, "")
    return conversation, history.opening


def resolve_references(items: dict[str, Json], caller: Caller) -> dict[str, Json]:
    """Return the items with each `item_reference` replaced by the stored item."""
    references = {
        place: fields.required(item, "id", str, f"{place}.")
        for place, item in items.items()
        if is_reference(item)
    }
    if len(set(references.values())) < len(references):
        raise fields.invalid("input", "refers to the same item twice")
    runs = _load_reachable(set(filter(None, map(parse_item_id, references.values()))), caller)
    known = {
        item["id"]: item for run in runs.values() for item in _build_stored_output(run, caller)
    }
    for place, id in references.items():
        # Stored, a stream's messages are one item and so is its reasoning: the first holds all.
        merged = parse_item_id(id) in runs and not id.startswith("fc_")
        if id not in known and not merged:
            message = f"The item '{id[:100]}' is not in the output of any stored response."
            raise RequestError(message, 404, param=f"{place}.id", code="item_not_found")
    found = {place: known.get(references[place]) for place in references}
    return {place: item for place, item in (items | found).items() if item is not None}
