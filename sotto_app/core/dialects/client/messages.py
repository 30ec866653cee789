"""Anthropic's Messages API.

Fields that chat has no form for are not sent to other providers. They stay in the request's
`Native`, for an upstream that speaks this API.
"""

from collections.abc import Sequence

from sotto_app.core import codec, fields
from sotto_app.core.dialects.client import chat
from sotto_app.core.dialects.client.base import (
    Headers,
    RequestLimits,
    describe_left_out,
    read_shared_fields,
)
from sotto_app.core.dialects.client.messages_input import (
    SIGNATURE,
    MessageReader,
    read_system,
)
from sotto_app.core.dialects.upstream.messages import DIALECT, encode_call_id
from sotto_app.core.errors import Problem
from sotto_app.core.messages import NEVER_KEPT, Json, Native, parse_json
from sotto_app.core.outcome import (
    AnswerDelta,
    Choice,
    Done,
    Event,
    NativeEvent,
    Outcome,
    ThinkingDelta,
)
from sotto_app.core.plan import PlannedRun, RunRequest
from sotto_app.core.steps import Usage
from sotto_app.core.thinking import EFFORTS
from sotto_app.core.turns import Call

SAMPLING = ("temperature", "top_p")
CONVERTED = frozenset(
    (
        *("model", "messages", "system", "max_tokens", "stream", "metadata", "stop_sequences"),
        *("thinking", "output_config", "tools", "tool_choice", "skills", "server_tools", *SAMPLING),
    )
)
NOT_KEPT = ("model", "messages", "stream", "skills", "server_tools", *NEVER_KEPT)
KEPT_HEADERS = ("anthropic-version", "anthropic-beta")
PLAIN_TOOL_FIELDS = {"name", "description", "input_schema"}
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
MESSAGE_EVENTS = ("message_start", "message_delta", "message_stop", "error")
TOO_LONG = "prompt is too long"  # Claude Code compacts its history when an error says this.


class MessagesDialect:
    path = "v1/messages"
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def parse(self, body: Json, headers: Headers, limits: RequestLimits) -> RunRequest:
        output = fields.optional(body, "output_config", dict) or {}
        effort = fields.read_choice(output, "effort", EFFORTS, "output_config.")
        metadata = dict(fields.optional(body, "metadata", dict) or {})
        user = fields.optional(metadata, "user_id", str, "metadata.")
        metadata.pop("user_id", None)
        shared = read_shared_fields(body | {"user": user, "metadata": metadata}, effort, limits)

        given, reader = fields.required(body, "messages", list), MessageReader()
        chat.check_message_count(given, limits)
        messages = reader.read(given)
        chat.check_message_count(messages, limits)  # Each tool result has become a message.
        if system := read_system(body):
            messages.insert(0, {"role": "system", "content": system})

        tools, hosted = _read_tools(fields.optional(body, "tools", list) or [], limits)
        parameters = _read_parameters(body, is_thinking=bool(shared["thinking"].get("enabled")))
        parameters |= _read_format(output) | _read_tool_choice(body, hosted)
        unknown = [name for name in body if name not in CONVERTED and body[name] is not None]
        left_out = [*(f"{name} tool" for name in hosted), *reader.left_out, *unknown]
        return RunRequest(
            DIALECT,
            messages=messages,
            tools=tools,
            parameters=chat.read_parameters(parameters),
            details=describe_left_out(left_out),
            native=_keep_original(body, headers),
            **shared,
        )

    def encoder(self, run: PlannedRun, body: Json) -> "MessagesEncoder":
        return MessagesEncoder(run)

    def encode_error(self, problem: Problem) -> Json:
        return _describe_error(problem)


def _read_parameters(body: Json, is_thinking: bool) -> Json:
    """Count thinking towards `max_tokens` only for a client that asked for it, and so left room."""
    if (cap := fields.read_whole_number(body, "max_tokens", 1)) is None:
        fields.required(body, "max_tokens", int)
    parameters = {name: body.get(name) for name in SAMPLING}
    parameters["max_completion_tokens" if is_thinking else "max_tokens"] = cap
    if stops := fields.optional(body, "stop_sequences", list):
        chat.check_stop(stops, "stop_sequences")
        parameters["stop"] = stops
    return parameters


def _read_format(output: Json) -> Json:
    if (form := fields.optional(output, "format", dict, "output_config.")) is None:
        return {}
    schema = fields.required(form, "schema", dict, "output_config.format.")
    shape = {"name": "response", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": shape}}


def _read_tools(given: list[object], limits: RequestLimits) -> tuple[list[Json], list[str]]:
    """Return the client's own tools as functions, and the names of those that Anthropic defines."""
    if len(given) > limits.tools:
        raise fields.over_limit("tools", limits.tools, "SOTTO_MAX_TOOLS")
    tools, hosted = [], []
    for index, entry in enumerate(given):
        tool, at = fields.require_object(entry, f"tools[{index}]"), f"tools[{index}]."
        if (kind := fields.optional(tool, "type", str, at)) not in (None, "custom"):
            hosted.append(fields.optional(tool, "name", str, at) or kind)
            continue
        function = {"name": fields.required(tool, "name", str, at)}
        if description := fields.optional(tool, "description", str, at):
            function["description"] = description
        function["parameters"] = fields.required(tool, "input_schema", dict, at)
        tools.append({"type": "function", "function": function})
    return tools, hosted


def _read_tool_choice(body: Json, hosted: list[str]) -> Json:
    if (choice := fields.optional(body, "tool_choice", dict)) is None:
        return {}
    at = "tool_choice."
    kind = fields.required(choice, "type", str, at)
    fields.read_choice(choice, "type", TOOL_CHOICES, at)
    parameters: Json = {"tool_choice": TOOL_CHOICES[kind]}
    if kind == "tool" and (name := fields.required(choice, "name", str, at)) not in hosted:
        parameters["tool_choice"] = {"type": "function", "function": {"name": name}}
    if fields.optional(choice, "disable_parallel_tool_use", bool, at):
        parameters["parallel_tool_calls"] = False
    return parameters


def _keep_original(body: Json, headers: Headers) -> Native:
    """Leave out a system prompt or tools that can be rebuilt from their chat form."""
    kept = {name: value for name, value in body.items() if name not in NOT_KEPT}
    if type(kept.get("system")) is str:
        del kept["system"]
    if all(tool.keys() <= PLAIN_TOOL_FIELDS for tool in kept.get("tools") or ()):
        kept.pop("tools", None)
    return Native(DIALECT, kept, {name: headers[name] for name in KEPT_HEADERS if name in headers})


class MessagesEncoder:
    """Keeps one block open at a time. A change between thinking and answer starts the next."""

    def __init__(self, run: PlannedRun) -> None:
        self._head = {
            "id": f"msg_{run.id.hex}",
            "type": "message",
            "role": "assistant",
            "model": run.plan.model,
        }
        self._has_started = False
        self._index = -1
        self._open: type | None = None  # the type of the events that fill the open block
        self._delta_start = b""
        self._blank = ""  # held back, since this API refuses a blank text block that is sent back
        # With server-side tools on offer, it is known only at the end which calls are the client's.
        self._passes_calls = not run.plan.server_tools
        self._native_indexes: dict[object, int] = {}  # the upstream's open blocks, with ours
        self._passed_calls: set[str] = set()
        self._has_native_text = False
        self._gap = ""  # goes between the texts of two tool rounds, as in the outcome

    def encode_body(self, outcome: Outcome) -> Json:
        choice, content = outcome.choices[0], []
        if choice.native:
            ids = {call.id for call in choice.calls}
            blocks = choice.native["content"]
            content = [each for each in blocks if each["type"] != "tool_use" or each["id"] in ids]
            ending = {"content": content, "usage": _describe_native_usage(outcome)}
            return choice.native | self._head | ending | _describe_ending(choice)
        if choice.thinking:
            thought = {"type": "thinking", "thinking": choice.reasoning, "signature": SIGNATURE}
            content.append(thought)
        for text in (choice.content, _get_refusal(choice)):
            if text.strip():
                content.append({"type": "text", "text": text})
        content += map(_describe_call, choice.calls)
        usage = _describe_usage(outcome.usage)
        return self._head | {"content": content, **_describe_ending(choice), "usage": usage}

    def encode_events(self, events: Sequence[Event]) -> bytes:
        frames = []
        if events and not self._has_started:
            self._has_started = True
            # Most upstreams count the prompt only at the end, so `message_delta` has that figure.
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = self._head | empty | {"usage": _describe_usage(Usage())}
            if isinstance(events[0], NativeEvent):
                message = events[0].payload.get("message", message) | self._head
            frames.append(_encode_frame("message_start", message=message))
        for event in events:
            if isinstance(event, NativeEvent):
                frames.append(self._encode_native(event.payload))
            elif isinstance(event, ThinkingDelta | AnswerDelta):
                frames.append(self._encode_delta(type(event), event.text))
            elif isinstance(event, Done):
                frames.append(self._encode_end(event.outcome))
        return b"".join(frames)

    def _encode_native(self, payload: Json) -> bytes:
        """Pass an upstream's event on. The replies of several tool rounds make one message."""
        kind, before = payload.get("type"), b""
        if kind == "message_start" and self._has_native_text:
            self._gap = "\n\n"
        if not isinstance(kind, str) or not kind.isidentifier() or kind in MESSAGE_EVENTS:
            return b""
        if kind == "content_block_start":
            block = payload["content_block"]
            if block["type"] == "tool_use":
                if not self._passes_calls:
                    return b""
                self._passed_calls.add(block["id"])
            before = self._close_block()
            self._index += 1
            self._native_indexes[payload["index"]] = self._index
        if kind.startswith("content_block_"):
            if payload["index"] not in self._native_indexes:
                return b""
            index = self._native_indexes[payload["index"]]
            if kind == "content_block_stop":
                del self._native_indexes[payload["index"]]
            payload = payload | {"index": index}
            if text := payload.get("delta", {}).get("text"):
                payload["delta"] = payload["delta"] | {"text": self._gap + text}
                self._has_native_text, self._gap = True, ""
        return b"%bevent: %b\ndata: %b\n\n" % (before, kind.encode(), codec.dumps(payload))

    def _encode_delta(self, kind: type, text: str) -> bytes:
        """Encode a piece of text. This runs for every chunk, so the fixed part is encoded ahead."""
        if kind is self._open:
            return b"%b%b}}\n\n" % (self._delta_start, codec.dumps(text))
        name = "thinking"
        if kind is AnswerDelta:
            name, text, self._blank = "text", self._blank + text, ""
            if not text.strip():
                self._blank = text
                return b""
        block = {"type": name, name: ""}
        if kind is ThinkingDelta:
            block["signature"] = ""
        frames = self._close_block() + self._start_block(block)
        empty = self._encode_block_delta({"type": f"{name}_delta", name: ""})
        self._open, self._delta_start = kind, empty.removesuffix(b'""}}\n\n')
        return frames + self._encode_delta(kind, text)

    def _start_block(self, block: Json) -> bytes:
        self._index += 1
        return _encode_frame("content_block_start", index=self._index, content_block=block)

    def _encode_block_delta(self, delta: Json) -> bytes:
        return _encode_frame("content_block_delta", index=self._index, delta=delta)

    def _close_block(self) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        stop = _encode_frame("content_block_stop", index=self._index)
        if kind is AnswerDelta:
            return stop
        return self._encode_block_delta({"type": "signature_delta", "signature": SIGNATURE}) + stop

    def _encode_end(self, outcome: Outcome) -> bytes:
        if outcome.problem:
            return _encode_frame("error", error=_describe_error(outcome.problem)["error"])
        choice = outcome.choices[0]
        frames = [self._close_block()]
        if refusal := _get_refusal(choice):
            frames += [self._encode_delta(AnswerDelta, refusal), self._close_block()]
        for block in (_describe_call(c) for c in choice.calls if c.id not in self._passed_calls):
            arguments = codec.dumps(block["input"]).decode()
            frames += [
                self._start_block(block | {"input": {}}),
                self._encode_block_delta({"type": "input_json_delta", "partial_json": arguments}),
                _encode_frame("content_block_stop", index=self._index),
            ]
        ending: Json = {"delta": _describe_ending(choice), "usage": _describe_usage(outcome.usage)}
        if choice.native:
            others = {k: v for k, v in choice.native.items() if k not in (*self._head, "content")}
            ending = {name: others.pop(name) for name in ("context_management",) if name in others}
            others.pop("usage")
            ending |= {
                "delta": others | _describe_ending(choice),
                "usage": _describe_native_usage(outcome),
            }
        frames.append(_encode_frame("message_delta", **ending))
        return b"".join([*frames, _encode_frame("message_stop")])


def _encode_frame(kind: str, **body: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), codec.dumps({"type": kind, **body}))


def _get_refusal(choice: Choice) -> str:
    return str(choice.extras.get("refusal") or "")


def _describe_call(call: Call) -> Json:
    arguments = parse_json(call.arguments or "{}")
    if not isinstance(arguments, dict):
        arguments = {"invalid_json": call.arguments}
    id = encode_call_id(call.id)
    return {"type": "tool_use", "id": id, "name": call.name, "input": arguments}


def _describe_ending(choice: Choice) -> Json:
    if choice.native and (choice.calls or choice.native["stop_reason"] != "tool_use"):
        return {name: choice.native.get(name) for name in ("stop_reason", "stop_sequence")}
    if choice.finish in STOP_REASONS:
        reason = STOP_REASONS[choice.finish]
    elif choice.calls:
        reason = "tool_use"
    elif choice.stop_sequence:
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_sequence}
    else:
        reason = "refusal" if _get_refusal(choice) else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _describe_usage(usage: Usage) -> Json:
    return {
        "input_tokens": max(0, usage.prompt - usage.cached - usage.cache_write),
        "cache_creation_input_tokens": usage.cache_write,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


def _describe_native_usage(outcome: Outcome) -> Json:
    """Return the upstream's own usage, with the sums over all calls if the run made several."""
    given: Json = outcome.choices[0].native["usage"]
    sums = _describe_usage(outcome.usage)
    is_one_call = all(given.get(name) == sums[name] for name in ("input_tokens", "output_tokens"))
    return given if is_one_call else given | sums


def _describe_error(problem: Problem) -> Json:
    usual = "api_error" if problem.status >= 500 else "invalid_request_error"
    message = problem.message
    if problem.code == "context_length_exceeded" and TOO_LONG not in message:
        message = f"{TOO_LONG}: {message}"
    kind = problem.kind if problem.kind in ERROR_TYPES.values() else None
    error = {"type": kind or ERROR_TYPES.get(problem.status, usual), "message": message}
    return {"type": "error", "error": error}
