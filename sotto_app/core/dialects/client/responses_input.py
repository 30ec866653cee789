"""The input items of the Responses API, converted to chat messages and back.

Items are loose, and chat is strict: a turn's reasoning, text and calls make one assistant message,
and the results of its calls follow it with nothing in between.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from uuid import UUID

from sotto_app.core import fields
from sotto_app.core.dialects.client.base import ATTACHED_RESULT, RequestLimits, join_parts
from sotto_app.core.dialects.client.responses_output import (
    build_call_item,
    build_message_item,
    format_item_id,
    parse_item_id,
)
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import HOSTED_CALLS, Json, Message

ROLES = ("user", "assistant", "system", "developer")
TEXTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
KINDS = (*TEXTS, "refusal", "input_image", "input_file", "input_audio")
FILE_SOURCES = ("file_data", "file_url", "file_id")
MAX_NAME_LENGTH = 64
PAGE_SIZE = 20
TOOL_SEARCH = "tool_search"
ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
SUMMARY_MARK = "sotto_"
SUMMARY_HEADING = "The conversation so far was replaced by this summary:\n\n"


def read_input(body: Json, limits: RequestLimits) -> dict[str, Json]:
    """Return the input items by their place in the request, such as `input[0]`."""
    given = body.get("input")
    if given is None and body.get("previous_response_id"):
        return {}
    if type(given) is str:
        return {"input": {"role": "user", "content": given}}
    if type(given) is not list:
        raise fields.invalid("input", "must be a string or a list of items")
    if len(given) > limits.messages:
        raise fields.over_limit("input", limits.messages, "SOTTO_MAX_MESSAGES")
    return {(at := f"input[{n}]"): fields.require_object(item, at) for n, item in enumerate(given)}


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


@dataclass(slots=True)
class _Turn:
    run_id: UUID | None = None  # where the client gave its id
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: dict[str, Message] = field(default_factory=dict)
    attachments: list[Json] = field(default_factory=list)  # A tool message can hold text alone.
    has_hosted_calls: bool = False

    @property
    def is_empty(self) -> bool:
        """Tell whether its reasoning was cut off before it led anywhere."""
        return not (self.texts or self.calls or self.has_hosted_calls)

    def build_messages(self) -> Iterator[Message]:
        if self.is_empty:
            return
        message: Message = {"role": "assistant", "content": "".join(self.texts)}
        if self.calls:
            message |= {"content": message["content"] or None, "tool_calls": self.calls}
        if self.thoughts:
            message["reasoning_content"] = "\n\n".join(self.thoughts)
        yield message
        yield from (self.results[call["id"]] for call in self.calls)
        if self.attachments:
            yield {"role": "user", "content": self.attachments}


class Conversation:
    """Collects input items, after the history and the reply of the response that is continued."""

    def __init__(
        self,
        earlier: Sequence[Message] = (),
        reply: Message | None = None,
        run_id: UUID | None = None,
        reply_links: Mapping[str, str] | None = None,
    ) -> None:
        self.reply_links = reply_links or {}
        self._entries: list[Message | _Turn] = list(earlier)
        self._open: _Turn | None = None
        self._unanswered: dict[str, _Turn] = {}
        self._turn_of_run: dict[UUID, _Turn] = {}
        if reply:
            self._open_turn().run_id = run_id
            self._add_text(reply["content"] or reply.get("refusal") or "")
            for call in reply.get("tool_calls", ()):
                self._record_call(call, self._open_turn())

    def add(self, item: Json, at: str) -> None:
        match fields.optional(item, "type", str, at) or "message":
            case "message":
                self._add_message(item, at)
            case "reasoning":
                name = "content" if item.get("content") else "summary"
                parts = _read_parts(item, name, at) if item.get(name) else []
                self._open_turn().thoughts += _extract_texts(parts)
            case "function_call" | "custom_tool_call":
                self._add_call(item, at)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, at)
            case "additional_tools":
                pass  # They are offered with the request's other tools.
            case "tool_search_call":
                call = {"type": "function_call", "name": TOOL_SEARCH}
                self._add_call(item | call | {"arguments": json.dumps(item.get("arguments"))}, at)
            case "tool_search_output":
                self._add_result(item | {"output": _describe_found_tools(item, at)}, at)
            case "compaction":
                summary = SUMMARY_HEADING + _decode_summary(item, at)
                self._add_message({"role": "user", "content": summary}, at)
            case "mcp_call" if parse_item_id(item.get("id")):
                pass  # Sotto restores its own calls from the stored run.
            case kind if kind in HOSTED_CALLS:
                # Only the stored run's copy goes upstream: this one may name another's container.
                if run_id := parse_item_id(item.get("id")):
                    turn = self._open_turn()
                    turn.run_id, turn.has_hosted_calls = run_id, True
            case kind:
                raise fields.invalid(f"{at}type", f"is '{kind[:100]}', which Sotto does not take")

    def build_messages(self) -> list[Message]:
        for call_id in self._unanswered:
            message = f"No function_call_output was given for the call '{call_id[:100]}'."
            raise RequestError(message, param="input")
        return [
            message
            for entry in self._entries
            for message in (entry.build_messages() if isinstance(entry, _Turn) else [entry])
        ]

    def list_reply_runs(self) -> list[UUID | None]:
        """Return the named run of each assistant message that follows the earlier history."""
        turns = (entry for entry in self._entries if isinstance(entry, _Turn))
        return [turn.run_id for turn in turns if not turn.is_empty]

    def _open_turn(self) -> _Turn:
        if self._open is None:
            self._entries.append(turn := _Turn())
            self._open = turn
        return self._open

    def _add_message(self, item: Json, at: str) -> None:
        role, content = item.get("role"), item.get("content")
        if role not in ROLES:  # Checked in full only then, since a history has many messages.
            fields.required(item, "role", str, at)
            fields.read_choice(item, "role", ROLES, at)
        if type(content) is not str:
            parts = _read_parts(item, "content", at)
            content = "\n".join(_extract_texts(parts)) if role == "assistant" else join_parts(parts)
        if role == "assistant":
            self._add_text(str(content))
            turn = self._open_turn()
            turn.run_id = turn.run_id or parse_item_id(item.get("id"))
        else:
            self._open = None
            self._entries.append({"role": role, "content": content})

    def _add_text(self, text: str) -> None:
        texts = self._open_turn().texts
        if not text:
            return
        if texts and not text.startswith("\n"):
            text = f"\n\n{text}"
        texts.append(text)

    def _add_call(self, item: Json, at: str) -> None:
        id, function = fields.required(item, "call_id", str, at), _read_call(item, at)
        # Some clients put each of a turn's parallel calls beside its own result.
        run_id = parse_item_id(item.get("id"))
        turn = self._turn_of_run.get(run_id) if run_id else None
        if turn is None or id in turn.results:
            turn = self._open_turn()
        if run_id:
            self._turn_of_run[run_id], turn.run_id = turn, run_id
        self._record_call({"id": id, "type": "function", "function": function}, turn)

    def _record_call(self, call: Json, turn: _Turn) -> None:
        if call["id"] not in self._unanswered:  # It may be both inherited and sent again.
            self._unanswered[call["id"]] = turn
            turn.calls.append(call)

    def _add_result(self, item: Json, at: str) -> None:
        id, parts = fields.required(item, "call_id", str, at), _read_parts(item, "output", at)
        if (turn := self._unanswered.pop(id, None)) is None:
            raise fields.invalid(f"{at}call_id", f"is '{id[:100]}', which answers no function_call")
        attached = [part for part in parts if part["type"] != "text"]
        text = "\n".join(_extract_texts(parts))
        if attached and not text:
            text = ATTACHED_RESULT
        turn.results[id] = {"role": "tool", "tool_call_id": id, "content": text}
        if attached:
            turn.attachments += [{"type": "text", "text": f"From the call {id}:"}, *attached]
        self._open = None


def encode_summary(summary: str) -> str:
    """Return a compaction item's content. It is no secret from the client, who sent its source."""
    return SUMMARY_MARK + b64encode(summary.encode(errors="replace")).decode()


def _decode_summary(item: Json, at: str) -> str:
    content = fields.required(item, "encrypted_content", str, at)
    if content.startswith(SUMMARY_MARK):
        with suppress(ValueError):
            return b64decode(content.removeprefix(SUMMARY_MARK), validate=True).decode()
    raise fields.invalid(f"{at}encrypted_content", "was not made by Sotto, which cannot read it")


def _describe_found_tools(item: Json, at: str) -> str:
    """Name the tools that a search found. The request's tools have been checked already."""
    names = []
    for found in item["tools"]:
        namespace = found["name"] if found["type"] == "namespace" else None
        for tool in found["tools"] if namespace else [found]:
            if "name" in tool:
                names.append(read_tool_name(tool | {"namespace": namespace}, at))
    if names:
        return f"These tools are now available: {', '.join(names)}."
    return "No tool was found."


def _read_call(call: Json, at: str) -> Json:
    """Return the chat function call for a call item."""
    if call["type"] == "custom_tool_call":
        text = fields.required(call, "input", str, at)
        arguments = json.dumps({"input": text}, ensure_ascii=False)
    else:
        arguments = fields.optional(call, "arguments", str, at) or "{}"
    return {"name": read_tool_name(call, at), "arguments": arguments}


def read_tool_name(holder: Json, at: str) -> str:
    """Return the name under which the model knows a tool, with any namespace joined to it."""
    name: str = fields.required(holder, "name", str, at)
    if not (namespace := fields.optional(holder, "namespace", str, at)):
        return name
    if len(joined := f"{namespace}__{name}") <= MAX_NAME_LENGTH:
        return joined
    mark = sha256(joined.encode(errors="replace")).hexdigest()[:8]
    return f"{mark}_{joined[9 - MAX_NAME_LENGTH :]}"


def _read_parts(holder: Json, name: str, at: str) -> list[Json]:
    content = holder.get(name)
    if type(content) is str:
        return [{"type": "text", "text": content}]
    if type(content) is not list:
        raise fields.invalid(at + name, "must be a string or a list of parts")
    places = (f"{at}{name}[{index}]" for index in range(len(content)))
    return [
        _read_part(fields.require_object(p, to), f"{to}.")
        for p, to in zip(content, places, strict=True)
    ]


def _extract_texts(parts: list[Json]) -> list[str]:
    return [part["text"] for part in parts if part["type"] == "text"]


def _read_part(part: Json, at: str) -> Json:
    fields.required(part, "type", str, at)
    match fields.read_choice(part, "type", KINDS, at):
        case "input_image":
            return _read_image(part, at)
        case "input_file":
            return _read_file(part, at)
        case "input_audio":
            audio = fields.required(part, "input_audio", dict, at)
            return {"type": "input_audio", "input_audio": audio}
        case kind:
            text = fields.required(part, "refusal" if kind == "refusal" else "text", str, at)
            return {"type": "text", "text": text}


def _read_image(part: Json, at: str) -> Json:
    if part.get("file_id") and not part.get("image_url"):
        raise fields.invalid(f"{at}file_id", "cannot be used: Sotto keeps no files. Send image_url")
    image = {"url": fields.required(part, "image_url", str, at)}
    if (detail := fields.optional(part, "detail", str, at)) not in (None, "auto"):
        image["detail"] = detail
    return {"type": "image_url", "image_url": image}


def _read_file(part: Json, at: str) -> Json:
    given = {name: fields.optional(part, name, str, at) for name in ("filename", *FILE_SOURCES)}
    if not any(given[name] for name in FILE_SOURCES):
        raise fields.invalid(at[:-1], f"must have one of: {', '.join(FILE_SOURCES)}")
    return {"type": "file", "file": {name: value for name, value in given.items() if value}}


def list_input_items(run_id: UUID, messages: list[Message], query: Mapping[str, object]) -> Json:
    listed = [
        item
        for n, each in enumerate(messages)
        for item in _convert_to_items(run_id, f"in{n}", each)
    ]
    asked = dict(query)
    if fields.read_choice(asked, "order", ("asc", "desc")) != "asc":
        listed.reverse()
    if "after" in asked:
        known = [item["id"] for item in listed]
        if asked["after"] not in known:
            raise fields.invalid("after", "is not the id of one of this response's input items")
        listed = listed[known.index(asked["after"]) + 1 :]
    limit = fields.read_whole_number(asked, "limit", 1, 100) or PAGE_SIZE
    data = listed[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(listed) > limit}
    return {"object": "list", "data": data, **ends}


def _convert_to_items(run_id: UUID, place: str, message: Message) -> Iterator[Json]:
    """Yield a message's items, without reasoning: the key may have lost the right to see it."""
    role, content, id = message["role"], message["content"], format_item_id("msg", run_id, place)
    if role == "tool":
        result = {"call_id": message["tool_call_id"], "output": content, "status": "completed"}
        yield {"id": format_item_id("fco", run_id, place), "type": "function_call_output", **result}
    elif role != "assistant":
        said = {"role": role, "status": "completed", "content": _convert_to_input_parts(content)}
        yield {"id": id, "type": "message", **said}
    elif content:
        yield build_message_item(id, content)
    for number, call in enumerate(message.get("tool_calls", ())):
        yield build_call_item(format_item_id("fc", run_id, f"{place}_{number}"), call, {})


def _convert_to_input_parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return [_convert_to_input_part(part) for part in content]


def _convert_to_input_part(part: Json) -> Json:
    match part:
        case {"type": "text"}:
            return part | {"type": "input_text"}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": file}:
            return {"type": "input_file", **file}
    return part
