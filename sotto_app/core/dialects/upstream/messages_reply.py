"""Anthropic's Messages API towards an upstream: reading the reply."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from sotto_app.core.dialects.upstream.base import CONTENT, END, Decoder, require_text
from sotto_app.core.errors import broken_reply_error, read_upstream_error
from sotto_app.core.messages import SIGNED_BLOCKS, Json, parse_json
from sotto_app.core.plan import Profile
from sotto_app.core.steps import Usage

REASONING = "thinking"
FINISHES = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
# The field of its block to which each kind of delta adds, and the field that holds the addition.
DELTA_FIELDS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("input", "partial_json"),
}
# This API has no tools that take free text, so such a tool gets one argument.
CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class MessagesDecoder(Decoder):
    """Builds the whole message again from a stream, since signed blocks must go back unchanged."""

    def __init__(self, profile: Profile, tools: Sequence[Json]) -> None:
        super().__init__(profile)
        self._custom_tools = {
            t["name"] for t in tools if t.get("input_schema") is CUSTOM_TOOL_SCHEMA
        }
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[int, dict[str, list[str]]] = {}  # of each open block, by field
        self._has_thinking = False

    def build_native(self) -> Json:
        return self._message | {"content": list(self._blocks.values())}

    def build_opaque(self) -> Json:
        blocks = list(self._blocks.values())
        is_signed = any("thinking" in block["type"] for block in blocks)
        return {SIGNED_BLOCKS: blocks} if is_signed else {}

    def read_payload(self, payload: Json) -> Iterator[tuple[str, str]]:
        kind = payload.get("type")
        if payload is END:
            return
        if kind == "content_block_delta":
            yield from self._read_delta(payload["index"], payload["delta"])
        elif kind == "content_block_start":
            yield from self._start_block(payload["index"], payload["content_block"])
        elif kind == "content_block_stop":
            self._stop_block(payload["index"])
        elif kind == "message_start":
            self._update_message(payload["message"])
        elif kind == "message_delta":
            others = {k: v for k, v in payload.items() if k not in ("type", "delta")}
            self._update_message(payload["delta"] | others)
        elif kind == "error" or payload.get("error"):
            raise read_upstream_error(payload)
        elif kind == "message":
            self.is_whole = True
            for index, block in enumerate(payload["content"]):
                yield from self._start_block(index, block)
                self._stop_block(index)
            self._update_message(payload)

    def _start_block(self, index: int, block: Json) -> Iterator[tuple[str, str]]:
        self._blocks[index], self._pieces[index] = dict(block), defaultdict(list)
        self.has_content = True
        if block["type"] == "text":
            yield CONTENT, require_text(block["text"])
        elif block["type"] == "thinking":
            if self._has_thinking:
                yield REASONING, "\n\n"
            self._has_thinking |= bool(block["thinking"])
            yield REASONING, require_text(block["thinking"])

    def _read_delta(self, index: int, delta: Json) -> Iterator[tuple[str, str]]:
        if delta["type"] in DELTA_FIELDS:
            field, source = DELTA_FIELDS[delta["type"]]
            text = require_text(delta[source])
            self._pieces[index][field].append(text)
            if field == "text":
                yield CONTENT, text
            elif field == "thinking":
                self._has_thinking |= bool(text)
                yield REASONING, text
        elif "citation" in delta:
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    def _stop_block(self, index: int) -> None:
        block = self._blocks[index]
        added = {field: "".join(pieces) for field, pieces in self._pieces.pop(index).items()}
        arguments = added.pop("input", "")
        if arguments:
            block["input"] = parse_json(arguments) or {}
        block |= {field: (block.get(field) or "") + text for field, text in added.items()}
        if block["type"] != "tool_use":
            return
        call: Json = {"id": block["id"]}
        if block["name"] in self._custom_tools:
            call["custom"] = {"name": block["name"], "input": block["input"].get("input")}
        else:
            arguments = arguments or json.dumps(block["input"], ensure_ascii=False)
            call["function"] = {"name": block["name"], "arguments": arguments}
        self.calls.add(call, whole=True)

    def _update_message(self, fields: Json) -> None:
        counts = {
            name: each for name, each in (fields.get("usage") or {}).items() if each is not None
        }
        counts = self._message.get("usage", {}) | counts  # A later count includes the earlier.
        self._message |= fields | {"usage": counts}
        self.usage = _read_usage(counts) if counts else None
        if reason := fields.get("stop_reason"):
            if reason == "schema_enforcement_failed":
                raise broken_reply_error(f"ended with the reason '{reason}'")
            for index in list(self._pieces):  # A block that the token limit cut may not be closed.
                self._stop_block(index)
            self.finish, self.has_content = FINISHES.get(reason, "stop"), True


def _read_usage(counts: Json) -> Usage:
    """Return the usage, counting cached tokens in the prompt: this API reports them apart."""
    usage = Usage.from_openai(counts)
    thinking = (counts.get("output_tokens_details") or {}).get("thinking_tokens")
    return Usage(
        usage.prompt + usage.cached + usage.cache_write,
        usage.completion,
        thinking if isinstance(thinking, int) else 0,
        usage.cached,
        usage.cache_write,
    )
