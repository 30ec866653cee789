"""Anthropic's Messages API towards an upstream: writing the request.

What a client of the same API sent goes on as it was, and Sotto's additions are blocks of their own
after it. A request in chat format is repaired beforehand wherever this API would refuse it.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from sotto_app.core.dialects.upstream.base import (
    ANTHROPIC_VERSION,
    Decoder,
    ModelInput,
    UpstreamDialect,
    UpstreamRequest,
)
from sotto_app.core.dialects.upstream.messages_reply import CUSTOM_TOOL_SCHEMA, MessagesDecoder
from sotto_app.core.messages import (
    NATIVE,
    SIGNED_BLOCKS,
    Json,
    Message,
    extract_text,
    parse_json,
    strip_native,
)
from sotto_app.core.plan import Profile, get_tool_name

DIALECT = "messages"
USUAL_MAX_TOKENS = 32_000  # This API needs a cap, where chat completions does not.
CACHE_MARK = {"cache_control": {"type": "ephemeral"}}

# Chat fields that this API lacks or has under another name. All others go through as they are.
CHAT_ONLY = frozenset(
    (
        *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "stop"),
        *("max_tokens", "max_completion_tokens", "stream_options", "reasoning_effort", "verbosity"),
        *("presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs"),
        *("seed", "user", "safety_identifier", "store", "prediction", "modalities", "audio"),
        *("prompt_cache_key", "prompt_cache_retention", "service_tier", "web_search_options"),
    )
)
TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any", "any": "any"}

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
_ENCODED_ID = "toolu_sotto_"
_DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")
_WAS_STRING = "sotto_was_string"  # marks a text block that its client sent as a plain string


def encode_call_id(id: str) -> str:
    """Return an id in the characters that this API allows, from which the original can be had."""
    if _CALL_ID.fullmatch(id):
        return id
    return _ENCODED_ID + urlsafe_b64encode(id.encode(errors="replace")).decode().rstrip("=")


def decode_call_id(id: str) -> str:
    if id.startswith(_ENCODED_ID):
        with suppress(ValueError):
            return urlsafe_b64decode(id.removeprefix(_ENCODED_ID) + "==").decode()
    return id


class MessagesDialect(UpstreamDialect):
    def restore(self, message: Message) -> Message:
        """Give the content as blocks, so that what Sotto adds never changes one of the client's."""
        native = message.get(NATIVE)
        if native and native["dialect"] == DIALECT:
            message = native["body"] or {"role": "user", "content": []}
        message = strip_native(message)
        if message["role"] in ("user", "system") and isinstance(text := message["content"], str):
            return message | {"content": [{"type": "text", "text": text, _WAS_STRING: True}]}
        return message

    def build(self, given: ModelInput) -> UpstreamRequest:
        native = given.plan.native
        if native is None or native.dialect != DIALECT:
            return UpstreamRequest(
                "/messages", _with_cache_marks(_convert_body(given)), ANTHROPIC_VERSION
            )
        body = _extend_original(given, native.body)
        return UpstreamRequest("/messages", body, ANTHROPIC_VERSION | native.headers)

    def decoder(self, request: UpstreamRequest, profile: Profile) -> Decoder:
        return MessagesDecoder(profile, request.body.get("tools", ()))


def _extend_original(given: ModelInput, original: Json) -> Json:
    """Return the body for a client of this API: its own fields, and Sotto's additions to them."""
    plan, chat = given.plan, given.body
    if given.options.is_as_sent:
        messages = _write_messages(chat["messages"], repair=False)
        body = {"model": chat["model"], **original, "messages": messages}
        if chat.get("stream"):
            body["stream"] = True
        if chat.get("tool_choice") != plan.parameters.get("tool_choice") and plan.server_tools:
            body["tool_choice"] = _write_tool_choice(chat)
    else:  # Sotto's strategy sets these anew for each call.
        replaced = ("thinking", "output_config", "tool_choice", "stop_sequences")
        dropped = (*replaced, *given.profile.refused, *given.profile.refused_while_thinking)
        body = {name: value for name, value in original.items() if name not in dropped}
        body |= _convert_body(given)
    tools = original.get("tools") or map(_write_tool, plan.client_tools)
    if tools := [*tools, *(_write_tool(tool.as_openai_tool()) for tool in plan.server_tools)]:
        body["tools"] = tools
    own = extract_text(plan.messages[0]) if plan.messages[0]["role"] == "system" else ""
    system = original.get("system") or own
    if added := _get_system_text(chat["messages"]).removeprefix(own).strip():
        system = [*_write_blocks(system), {"type": "text", "text": added}]
    return body | {"system": system} if system else body


def _get_system_text(messages: list[Message]) -> str:
    if messages[0]["role"] != "system":
        return ""
    return extract_text(messages[0])


def _convert_body(given: ModelInput) -> Json:
    chat, profile, prompts = given.body, given.profile, given.plan.prompts
    body = {name: value for name, value in chat.items() if name not in CHAT_ONLY}
    messages, closing = _write_messages(chat["messages"], repair=True), []
    if chat["messages"][0]["role"] == "system" and messages:
        body["system"] = _write_content(chat["messages"][0])
    elif not messages:  # This API needs a user's message, where chat takes instructions alone.
        closing.append(_get_system_text(chat["messages"]) or prompts.go_on)
    if stop := chat.get("stop"):
        stops = [stop] if isinstance(stop, str) else stop
        body["stop_sequences"] = [each for each in stops if each.strip()]
    if "temperature" in body:
        body["temperature"] = min(body["temperature"], 1)  # OpenAI's range goes up to 2.
        body.pop("top_p", None)  # The two may not stand together.
    closing += [*_add_tools(body, given), *_add_format(body, given)]
    if messages and messages[-1]["role"] == "assistant":
        if given.is_reasoning or not profile.takes_prefill:
            closing.insert(0, prompts.go_on)
        elif isinstance(start := messages[-1]["content"], str):
            messages[-1]["content"] = start.rstrip()
    body["messages"] = _with_closing(messages, "\n\n".join(closing))
    return _with_caps(body, given)


def _add_tools(body: Json, given: ModelInput) -> list[str]:
    """Add the tools and the choice among them. Return what must be asked for in words instead."""
    tools = [_write_tool(tool) for tool in given.body.get("tools", ()) if get_tool_name(tool)]
    if not tools:
        return []
    body["tools"], choice, requests = tools, _write_tool_choice(given.body), []
    if choice["type"] in ("any", "tool") and not given.profile.takes_forced_call:
        names = choice.pop("name", None) or ", ".join(tool["name"] for tool in tools)
        requests.append(given.plan.prompts.must_call.format(names=names))
        choice["type"] = "auto"
    if choice != {"type": "auto"}:
        body["tool_choice"] = choice
    return requests


def _add_format(body: Json, given: ModelInput) -> list[str]:
    """Add the answer's schema. Return what must be asked for in words instead."""
    form = given.body.get("response_format") or {}
    if schema := (form.get("json_schema") or {}).get("schema"):
        shape = {"type": "json_schema", "schema": _close_objects(schema)}
        body["output_config"] = body.get("output_config", {}) | {"format": shape}
    elif form.get("type", "text") != "text":
        return [given.plan.prompts.json]
    return []


def _with_caps(body: Json, given: ModelInput) -> Json:
    """Set `max_tokens`, which must be within the model's limit and above the thinking budget."""
    thinking, profile = body.get("thinking") or {}, given.profile
    budget = thinking.get("budget_tokens", 0)
    cap = min(given.options.caps.sent or USUAL_MAX_TOKENS + budget, profile.max_output_tokens)
    if budget >= cap > profile.min_budget:
        body["thinking"] = thinking | {"budget_tokens": max(cap // 2, profile.min_budget)}
    elif budget >= cap:
        body["thinking"] = {"type": "disabled"}
    return body | {"max_tokens": cap}


def _with_closing(messages: list[Message], closing: str) -> list[Message]:
    if not closing:
        return messages
    if not messages or messages[-1]["role"] != "user":
        return [*messages, {"role": "user", "content": closing}]
    content = _write_blocks(messages[-1]["content"]) + _write_blocks(closing)
    return [*messages[:-1], {"role": "user", "content": content}]


def _with_cache_marks(body: Json) -> Json:
    """Cache the instructions, which conversations share, and the whole prompt for the next turn."""
    holders = [*body.get("tools", ()), *body.get("system", ())]
    for message in body["messages"]:
        if isinstance(message["content"], list):
            holders += message["content"]
    if "cache_control" in body or any("cache_control" in holder for holder in holders):
        return body  # The client places its own.
    if system := body.get("system"):
        body["system"] = [*system[:-1], system[-1] | CACHE_MARK]
    return body | CACHE_MARK


def _write_messages(given: list[Message], repair: bool) -> list[Message]:
    """Write all but the leading instructions, joining neighbours that have the same role."""
    messages: list[Message] = []
    call_ids = _CallIds()
    for message in given[1:] if given[0]["role"] == "system" else given:
        role = message["role"]
        if role == "assistant":
            blocks = list(_write_reply(message, call_ids))
        elif role == "tool":
            role, blocks = "user", [_write_result(message, call_ids)]
        elif repair:
            role, blocks = "user", _write_content(message)
        else:
            blocks = _write_content(message)
        if repair:
            blocks = [each for each in blocks if each["type"] != "text" or each["text"].strip()]
        if messages and messages[-1]["role"] == role and role != "system":
            messages[-1]["content"] += blocks
        elif blocks:
            extras = {} if repair else _pick_unknown_fields(message)
            messages.append({"role": role, "content": blocks, **extras})
    for message in messages:
        blocks = message["content"]
        if repair and message["role"] == "user":  # Results must open the turn.
            blocks.sort(key=lambda block: block["type"] != "tool_result")
        if len(blocks) == 1 and _WAS_STRING in blocks[0]:
            message["content"] = blocks[0]["text"]
        else:
            message["content"] = [_strip_marker(block) for block in blocks]
    return messages


def _pick_unknown_fields(message: Message) -> Json:
    known = ("role", "content", "tool_calls", "tool_call_id", SIGNED_BLOCKS)
    return {name: value for name, value in message.items() if name not in known}


def _strip_marker(block: Json) -> Json:
    return {"type": "text", "text": block["text"]} if _WAS_STRING in block else block


class _CallIds:
    """Gives each tool call a valid id of its own. Some servers number every turn's calls from 0."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def add(self, id: str) -> str:
        self._uses[id] += 1
        return self.get_latest(id)

    def get_latest(self, id: str) -> str:
        uses = self._uses[id]
        return encode_call_id(f"{id}_{uses}" if uses > 1 else id)


def _write_reply(message: Message, call_ids: _CallIds) -> Iterator[Json]:
    calls = [_write_call(call, call_ids) for call in message.get("tool_calls") or ()]
    signed = message.get(SIGNED_BLOCKS, ())
    signed_ids = [block["id"] for block in signed if block["type"] == "tool_use"]
    if signed and signed_ids == [call["id"] for call in calls]:
        yield from (block for block in signed if block["type"] != "text" or block["text"].strip())
        return
    yield from (block for block in signed if "thinking" in block["type"])
    if isinstance(text := message.get("content"), str) and text and not calls:
        yield {"type": "text", "text": text, _WAS_STRING: True}
    else:
        yield from _write_content(message)
    yield from calls


def _write_call(call: Json, call_ids: _CallIds) -> Json:
    if "function" in call:
        arguments = parse_json(call["function"]["arguments"])
    else:
        arguments = {"input": call["custom"].get("input", "")}
    id, name = call_ids.add(call["id"]), get_tool_name(call)
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _write_result(message: Message, call_ids: _CallIds) -> Json:
    result: Json = {
        "type": "tool_result",
        "tool_use_id": call_ids.get_latest(message["tool_call_id"]),
    }
    if isinstance(content := message.get("content"), list):
        result["content"] = [each for each in _write_blocks(content) if each.get("text") != ""]
    elif content:
        result["content"] = content
    return result | _pick_cache_mark(message)


def _write_content(message: Message) -> list[Json]:
    blocks = _write_blocks(message.get("content"))
    if blocks and "cache_control" in message:
        blocks[-1] = blocks[-1] | _pick_cache_mark(message)
    return blocks


def _write_blocks(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, list):
        return [_write_block(part) for part in content]
    return [{"type": "text", "text": content}] if content else []


def _write_block(part: Json) -> Json:
    """Convert a part that is in chat format. Text, and this API's own blocks, need no change."""
    if part["type"] == "image_url":
        image = part["image_url"]
        source = _write_source(image["url"] if isinstance(image, dict) else image)
        return {"type": "image", "source": source} | _pick_cache_mark(part)
    if part["type"] == "file" and isinstance(file := part.get("file"), dict):
        source = _write_source(str(file.get("file_data") or file.get("file_url")))
        return {"type": "document", "source": source} | _pick_cache_mark(part)
    if part["type"] == "refusal":
        return {"type": "text", "text": str(part.get("refusal"))}
    return part


def _write_source(url: str) -> Json:
    if start := _DATA_URL.match(url):
        return {"type": "base64", "media_type": start[1], "data": url[start.end() :]}
    return {"type": "url", "url": url}


def _pick_cache_mark(holder: Json) -> Json:
    return {"cache_control": holder["cache_control"]} if "cache_control" in holder else {}


def _write_tool(tool: Json) -> Json:
    described = tool.get("function") or tool["custom"]
    written = {name: described[name] for name in ("name", "description") if described.get(name)}
    written["input_schema"] = CUSTOM_TOOL_SCHEMA
    if "function" in tool:
        written["input_schema"] = {"type": "object"} | (described.get("parameters") or {})
    return written | _pick_cache_mark(tool)


def _write_tool_choice(chat: Json) -> Json:
    given = chat.get("tool_choice") or "auto"
    choice: Json
    if not isinstance(given, dict):
        choice = {"type": TOOL_CHOICES[given]}
    elif name := get_tool_name(given):
        choice = {"type": "tool", "name": name}
    else:
        choice = {"type": "auto"}
    if chat.get("parallel_tool_calls") is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    return choice


def _close_objects(schema: object) -> object:
    """Forbid other properties wherever a schema leaves that open, as structured output demands."""
    if isinstance(schema, list):
        return [_close_objects(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {name: _close_objects(each) for name, each in schema.items()}
    if schema.get("type") == "object":
        closed.setdefault("additionalProperties", False)
    return closed
