"""Replies for the scripted upstream in Anthropic's Messages API, which refuse what it refuses.

upstream.will(Claude(think("Hm."), use("look", city="Oslo")), Claude(text("Cold.")))
"""

import json
import re
from hashlib import sha256

from tests.support.upstream import Raw

FIELDS = {
    *("model", "messages", "max_tokens", "system", "stream", "metadata", "stop_sequences"),
    *("thinking", "output_config", "tools", "tool_choice", "cache_control"),
    *("temperature", "top_p", "top_k", "context_management", "safeguards", "new_field"),
}
USAGE = {"input_tokens": 10, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 60}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def think(words):
    return {"type": "thinking", "thinking": words, "signature": sha256(words.encode()).hexdigest()}


def use(name, id=None, /, **arguments):
    return {"type": "tool_use", "id": id or f"toolu_{name}", "name": name, "input": arguments}


def build_error(message, kind="invalid_request_error"):
    return {"type": "error", "error": {"type": kind, "message": message}}


class Claude:
    def __init__(self, *blocks, events=(), **fields):
        self.blocks, self.events, self.fields = blocks, events, fields

    def wire(self, body):
        if objection := next(find_objections(body), None):
            return Raw(build_error(objection), status=400)
        reason = "tool_use" if any(b["type"] == "tool_use" for b in self.blocks) else "end_turn"
        ending = {"stop_reason": reason, "stop_sequence": None} | self.fields
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        if not body.get("stream"):
            usage = USAGE | {"output_tokens": 7}
            return Raw(head | {"content": self.blocks, **ending, "usage": usage})
        start = head | {"content": [], "stop_reason": None, "usage": USAGE | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": start}, {"type": "ping"}]
        for index, block in enumerate(self.blocks):
            events += [event | {"index": index} for event in _stream_block(block)]
        events += self.events
        events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": 7}})
        events.append({"type": "message_stop"})
        return Raw(
            events=[f"event: {e['type']}\ndata: {json.dumps(e)}\n\n".encode() for e in events]
        )


def _stream_block(block):
    empty, deltas = {}, []
    if block["type"] == "tool_use":
        empty = {"input": {}}
        deltas = [
            {"type": "input_json_delta", "partial_json": c} for c in json.dumps(block["input"])
        ]
    for name in ("text", "thinking", "signature"):
        if name in block:
            empty[name] = ""
            pieces = (
                [block[name]] if name == "signature" else re.findall(r".{1,5}", block[name], re.S)
            )
            deltas += [{"type": f"{name}_delta", name: piece} for piece in pieces]
    yield {"type": "content_block_start", "content_block": block | empty}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}


def list_blocks(content):
    return [text(content)] if isinstance(content, str) else content


def find_objections(body):
    """Yield the API's reasons to refuse a request. Any model but a 4.5 has the newest rules."""
    for name in body.keys() - FIELDS:
        yield f"{name}: Extra inputs are not permitted"
    is_old, thinking = "4-5" in body["model"], body.get("thinking", {})
    kind = thinking.get("type", "disabled" if is_old else "adaptive")
    if kind not in (("enabled", "disabled") if is_old else ("adaptive",)):
        yield f"thinking.type: {kind} is not supported for this model"
    if not 0 < body.get("max_tokens", 0) <= (64_000 if is_old else 128_000):
        yield "max_tokens: out of range"
    if kind == "enabled" and not 1024 <= thinking.get("budget_tokens", 0) < body["max_tokens"]:
        yield "thinking.budget_tokens: out of range"
    if kind != "disabled":
        if body.keys() & {"temperature", "top_p", "top_k"}:
            yield "temperature: may not be set"
        if body.get("tool_choice", {}).get("type") in ("any", "tool"):
            yield "tool_choice: may not force a call"
        if body["messages"][-1]["role"] == "assistant":
            yield "The conversation must end with a user message"
    if json.dumps(body).count('"cache_control"') > 4:
        yield "A maximum of 4 blocks with cache_control may be provided"
    yield from _check_messages(body["messages"])


def _check_messages(messages):
    waiting, seen = [], []
    for message in messages:
        blocks = list_blocks(message["content"])
        if not blocks or message.keys() - {"role", "content", "output_config"}:
            yield "messages: a message needs content, and no other field"
        if [block.get("tool_use_id") for block in blocks[: len(waiting)]] != waiting:
            yield "tool_use ids were found without tool_result blocks immediately after"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        seen += waiting
        for block in blocks:
            if block["type"] == "text" and not block["text"].strip():
                yield "text content blocks must contain non-whitespace text"
            if block["type"] == "thinking" and block != think(block["thinking"]):
                yield "Invalid `signature` in `thinking` block"
            if block["type"] == "image_url" or any(name.startswith("sotto") for name in block):
                yield "messages: unknown content"
    if len(set(seen)) < len(seen) or not all(re.fullmatch(r"[\w-]+", id, re.A) for id in seen):
        yield "tool_use ids must be unique, and match the pattern"
