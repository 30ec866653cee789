"""Reading `/v1/responses` in the tests. Each stream is checked for the protocol's event order."""

import json
import re
from dataclasses import dataclass, field
from itertools import groupby

_TEXT = "(?:{0}.delta )+(?:{0}.annotation.added )*{0}.done "
WHOLE_ITEMS = ("mcp_call", "tool_search_call", "web_search_call", "image_generation_call")
ITEM_ORDERS = {
    "reasoning": "reasoning_summary_part.added "
    f"{_TEXT.format('reasoning_summary_text')}reasoning_summary_part.done ",
    "message": f"(content_part.added ({_TEXT.format('output_text')}|{_TEXT.format('refusal')})"
    "content_part.done )+",
    "function_call": _TEXT.format("function_call_arguments"),
    "custom_tool_call": _TEXT.format("custom_tool_call_input"),
    **dict.fromkeys(WHOLE_ITEMS, ""),
}


@dataclass
class Response:
    status: int
    headers: object
    body: dict
    events: list = field(default_factory=list)

    @property
    def id(self):
        return self.body["id"]

    @property
    def run_id(self):
        return self.headers["X-Sotto-Run-Id"]

    @property
    def error(self):
        return self.body.get("error")

    @property
    def output(self):
        return self.body.get("output", [])

    @property
    def kinds(self):
        return [item["type"] for item in self.output]

    @property
    def text(self):
        return "".join(text_in(item) for item in self.output if item["type"] == "message")

    @property
    def reasoning(self):
        return "".join(text_in(item) for item in self.output if item["type"] == "reasoning")

    @property
    def calls(self):
        return [item for item in self.output if "call_id" in item]


def text_in(item):
    parts = item.get("summary") or item.get("content") or []
    called = item.get("arguments") or item.get("input")
    return called or "".join(p.get("text", p.get("refusal")) for p in parts)


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def respond(client, input="What is two and two?", **fields):
    body = json.dumps({"model": "scripted", "input": input, **fields})
    return _read(client.post("/v1/responses", content=body))


def retrieve(client, id, **query):
    return _read(client.get(f"/v1/responses/{id}", params=query))


def _read(http):
    return read_response(http.status_code, http.headers, http.content)


def read_response(status, headers, content):
    if "event-stream" not in headers["content-type"]:
        return Response(status, headers, json.loads(content))
    events = events_in(content)
    check_stream(events)
    return Response(status, headers, events[-1]["response"], events)


def events_in(content):
    named = re.findall(rb"event: (.*)\ndata: (.*)\n\n", content)
    events = [json.loads(data) for _, data in named]
    assert [name.decode() for name, _ in named] == [event["type"] for event in events]
    assert content.endswith(b"data: [DONE]\n\n")
    return events


def check_stream(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    whole = " ".join(event["type"].removeprefix("response.") for event in events)
    assert re.fullmatch(r"created (queued )?in_progress (.* )?(completed|incomplete|failed)", whole)
    final = events[-1]["response"]
    assert (events[0]["response"]["id"], events[0]["response"]["output"]) == (final["id"], [])
    placed = (event for event in events if "output_index" in event)
    groups = [(index, list(group)) for index, group in groupby(placed, lambda e: e["output_index"])]
    assert [index for index, _ in groups] == list(range(len(final["output"])))
    assert len({item["id"] for item in final["output"]}) == len(groups)
    for (_, group), item in zip(groups, final["output"], strict=True):
        _check_item(group, item)


def _check_item(events, item):
    names = "".join(f"{event['type'].removeprefix('response.')} " for event in events)
    assert re.fullmatch(f"output_item.added {ITEM_ORDERS[item['type']]}output_item.done ", names)
    assert events[-1]["item"] == item
    assert {event.get("item_id") or event["item"]["id"] for event in events} == {item["id"]}
    if item["type"] not in WHOLE_ITEMS:
        assert "".join(event.get("delta", "") for event in events) == text_in(item)


def chat_as_responses(messages, fields):
    """Convert a chat completions request to a Responses request."""
    body = {"input": [item for message in messages for item in _items(message)]}
    for name, value in fields.items():
        if name == "tools":
            body[name] = [{"type": "function", **tool["function"]} for tool in value]
        elif name == "response_format":
            body["text"] = {"format": {"type": value["type"], **value.get("json_schema", {})}}
        else:
            body["max_output_tokens" if name == "max_completion_tokens" else name] = value
    return body


def _items(message):
    content = message["content"]
    if thought := message.get("reasoning_content"):
        yield {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]}
    if message["role"] == "tool":
        yield result(message["tool_call_id"], content)
    elif isinstance(content, list):
        yield message | {"content": [part | {"type": "input_text"} for part in content]}
    elif content:
        yield {"role": message["role"], "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}
