"""A stored history as a page of input items."""

from collections.abc import Iterator, Mapping
from uuid import UUID

from sotto_app.api.openai.responses import items
from sotto_app.api.openai.responses.ids import item_id
from sotto_app.api.openai.responses.parts import as_input_parts
from sotto_app.core import fields
from sotto_app.core.messages import Json, Message

PAGE = 20


def page_of(run_id: UUID, messages: list[Message], query: Mapping[str, object]) -> Json:
    listed = [item for n, each in enumerate(messages) for item in _items(run_id, f"in{n}", each)]
    asked = dict(query)
    if fields.one_of(asked, "order", ("asc", "desc")) != "asc":
        listed.reverse()
    if "after" in asked:
        known = [item["id"] for item in listed]
        if asked["after"] not in known:
            raise fields.invalid("after", "is not the id of one of this response's input items")
        listed = listed[known.index(asked["after"]) + 1 :]
    limit = fields.whole_number(asked, "limit", 1, 100) or PAGE
    data = listed[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(listed) > limit}
    return {"object": "list", "data": data, **ends}


def _items(run_id: UUID, place: str, message: Message) -> Iterator[Json]:
    """Reasoning is left out: a key may have been barred from it since."""
    role, content, id = message["role"], message["content"], item_id("msg", run_id, place)
    if role == "tool":
        result = {"call_id": message["tool_call_id"], "output": content, "status": "completed"}
        yield {"id": item_id("fco", run_id, place), "type": "function_call_output", **result}
    elif role != "assistant":
        said = {"role": role, "status": "completed", "content": as_input_parts(content)}
        yield {"id": id, "type": "message", **said}
    elif content:
        yield items.message_item(id, content)
    for number, call in enumerate(message.get("tool_calls", ())):
        yield items.call_item(item_id("fc", run_id, f"{place}_{number}"), call, {})
