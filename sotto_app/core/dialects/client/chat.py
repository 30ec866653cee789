"""OpenAI's chat completions API. Fields that Sotto does not know go upstream unchanged."""

from collections.abc import Sequence

from sotto_app.core import codec, fields
from sotto_app.core.dialects.client.base import (
    END_OF_STREAM,
    KEEP_ALIVE_COMMENT,
    SOTTO_FIELDS,
    Headers,
    RequestLimits,
    check_arguments,
    read_shared_fields,
)
from sotto_app.core.errors import Problem
from sotto_app.core.messages import NATIVE, Json, Message
from sotto_app.core.outcome import (
    AnswerDelta,
    Choice,
    Done,
    Event,
    Outcome,
    ThinkingDelta,
    ToolCall,
)
from sotto_app.core.plan import PlannedRun, RunRequest
from sotto_app.core.thinking import EFFORTS

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 4096
NUMBERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
CONSUMED = (
    *SOTTO_FIELDS,
    *("model", "messages", "tools", "n", "reasoning_effort", "metadata"),
    *("stream", "stream_options"),
)


class ChatDialect:
    path = "v1/chat/completions"
    keep_alive = KEEP_ALIVE_COMMENT

    def parse(self, body: Json, headers: Headers, limits: RequestLimits) -> RunRequest:
        shared = read_shared_fields(
            body, fields.read_choice(body, "reasoning_effort", EFFORTS), limits
        )
        fields.optional(body, "stream_options", dict)
        return RunRequest(
            "chat",
            messages=read_messages(fields.required(body, "messages", list), limits),
            tools=_read_tools(fields.optional(body, "tools", list) or [], limits),
            parameters=read_parameters({k: v for k, v in body.items() if k not in CONSUMED}),
            choices=fields.read_whole_number(body, "n", 1, MAX_CHOICES) or 1,
            **shared,
        )

    def encoder(self, run: PlannedRun, body: Json) -> "ChatEncoder":
        options = body.get("stream_options") or {}
        return ChatEncoder(run, with_usage=bool(options.get("include_usage")))

    def encode_error(self, problem: Problem) -> Json:
        return problem.as_openai_error()


def check_message_count(messages: Sequence[object], limits: RequestLimits) -> None:
    if not messages:
        raise fields.invalid("messages", "must have at least one message")
    if len(messages) > limits.messages:
        raise fields.over_limit("messages", limits.messages, "SOTTO_MAX_MESSAGES")


def read_messages(messages: list[Message], limits: RequestLimits) -> list[Message]:
    check_message_count(messages, limits)
    for index, message in enumerate(messages):
        is_plain = (
            type(message) is dict and len(message) == 2 and type(message.get("content")) is str
        )
        if not is_plain or message.get("role") not in ("user", "assistant", "system"):
            _check_message(
                fields.require_object(message, f"messages[{index}]"), f"messages[{index}]."
            )
    check_arguments(messages, limits, "messages")
    return messages


def _check_message(message: Message, at: str) -> None:
    message.pop(NATIVE, None)  # Only a dialect may set it, since it is sent on unchecked.
    fields.required(message, "role", str, at)
    role, content = fields.read_choice(message, "role", ROLES, at), message.get("content")
    if isinstance(content, list):
        for index, part in enumerate(content):
            _check_part(
                fields.require_object(part, f"{at}content[{index}]"), f"{at}content[{index}]."
            )
    elif type(content) is not str and (content is not None or role not in ROLES[3:]):
        raise fields.invalid(f"{at}content", "must be a string or a list of parts")
    if role == "tool":
        fields.required(message, "tool_call_id", str, at)
    fields.optional(message, "refusal", str, at)
    for index, call in enumerate(fields.optional(message, "tool_calls", list, at) or ()):
        _check_call(
            fields.require_object(call, f"{at}tool_calls[{index}]"), f"{at}tool_calls[{index}]."
        )


def _check_part(part: Json, at: str) -> None:
    kind = fields.required(part, "type", str, at)
    if kind == "text":
        fields.required(part, "text", str, at)
    elif kind == "image_url" and type(part.get("image_url")) is not str:
        fields.required(fields.required(part, "image_url", dict, at), "url", str, f"{at}image_url.")


def _check_call(call: Json, at: str) -> None:
    fields.required(call, "id", str, at)
    function = _read_function(call, at)
    fields.optional(function, "arguments", str, f"{at}function.")


def _read_function(holder: Json, at: str) -> Json:
    """Return the function or custom tool inside a tool definition, a call or a choice."""
    kind = "custom" if holder.get("type") == "custom" and "function" not in holder else "function"
    described: Json = fields.required(holder, kind, dict, at)
    fields.required(described, "name", str, f"{at}{kind}.")
    return described


def _read_tools(tools: list[Json], limits: RequestLimits) -> list[Json]:
    if len(tools) > limits.tools:
        raise fields.over_limit("tools", limits.tools, "SOTTO_MAX_TOOLS")
    for index, tool in enumerate(tools):
        at = f"tools[{index}]."
        kind = fields.required(fields.require_object(tool, at[:-1]), "type", str, at)
        if kind in ("function", "custom") or "function" in tool or "custom" in tool:
            fields.optional(_read_function(tool, at), "parameters", dict, f"{at}function.")
    return tools


def read_parameters(given: Json) -> Json:
    parameters = {name: value for name, value in given.items() if value is not None}
    for name in ("max_tokens", "max_completion_tokens"):
        if name in parameters:
            parameters[name] = fields.read_whole_number(parameters, name, 1)
    for name in NUMBERS:
        if type(parameters.get(name, 0)) not in (int, float):
            raise fields.invalid(name, "must be a number")
    if "stop" in parameters:
        check_stop(parameters["stop"], "stop")
    if (form := fields.optional(parameters, "response_format", dict)) is not None:
        _check_format(form)
    if "tool_choice" in parameters:
        _check_tool_choice(parameters)
    return parameters


def check_stop(stop: object, param: str) -> None:
    listed = [stop] if type(stop) is str else stop
    stops = fields.require_strings(listed, param, MAX_STOPS, "must be a string or a list of them")
    if any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise fields.invalid(param, f"may have sequences of {MAX_STOP_LENGTH:,} characters at most")


def _check_format(form: Json) -> None:
    at = "response_format."
    if fields.required(form, "type", str, at) == "json_schema":
        fields.required(form, "json_schema", dict, at)
    shape = fields.optional(form, "json_schema", dict, at) or {}
    fields.optional(shape, "schema", dict, f"{at}json_schema.")


def _check_tool_choice(parameters: Json) -> None:
    choice = parameters["tool_choice"]
    if not isinstance(choice, dict):
        fields.read_choice(parameters, "tool_choice", ("none", "auto", "required", "any"))
    elif choice.get("type") != "allowed_tools" or "function" in choice or "custom" in choice:
        _read_function(choice, "tool_choice.")


class ChatEncoder:
    def __init__(self, run: PlannedRun, with_usage: bool) -> None:
        self._head = {
            "id": f"chatcmpl-{run.id.hex}",
            "object": "chat.completion.chunk",
            "created": int(run.created_at.timestamp()),
            "model": run.plan.model,
        }
        self._with_usage = with_usage
        self._calls: list[int] = []  # for each choice that has begun, its calls so far

    def encode_body(self, outcome: Outcome) -> Json:
        choices = []
        for index, choice in enumerate(outcome.choices):
            message = choice.as_message()
            if choice.thinking:
                message["reasoning_content"] = choice.reasoning
            choices.append(_describe_ending(index, choice) | {"message": message})
        body = {"object": "chat.completion", "choices": choices, "usage": outcome.usage.as_openai()}
        return self._head | body | outcome.extras

    def encode_events(self, events: Sequence[Event]) -> bytes:
        if events and isinstance(done := events[-1], Done) and done.outcome.problem:
            return _encode_frame(done.outcome.problem.as_openai_error())
        return b"".join(map(self._encode_event, events))

    def _encode_event(self, event: Event) -> bytes:
        match event:
            case ThinkingDelta(text, index):
                return self._encode_chunk(index, {"reasoning_content": text})
            case AnswerDelta(text, index):
                return self._encode_chunk(index, {"content": text})
            case ToolCall(call, index):
                position = self._calls[index] if index < len(self._calls) else 0
                delta = {"tool_calls": [{"index": position, **call.as_openai()}]}
                chunk = self._encode_chunk(index, delta)
                self._calls[index] += 1
                return chunk
            case Done(outcome):
                return self._encode_end(outcome)
        return b""

    def _encode_chunk(self, index: int, delta: Json, ending: Json | None = None) -> bytes:
        if index > len(self._calls):  # OpenAI's SDK needs the choices to begin in their order.
            before = [self._encode_chunk(n, {}) for n in range(len(self._calls), index)]
            return b"".join([*before, self._encode_chunk(index, delta, ending)])
        if index == len(self._calls):
            self._calls.append(0)
            delta = {"role": "assistant", **delta}
        choice = {"index": index, "delta": delta, "finish_reason": None, **(ending or {})}
        return _encode_frame({**self._head, "choices": [choice]})

    def _encode_end(self, outcome: Outcome) -> bytes:
        self._head |= outcome.extras
        choices = enumerate(outcome.choices)
        frames = [
            self._encode_chunk(n, choice.extras, _describe_ending(n, choice))
            for n, choice in choices
        ]
        if self._with_usage:
            frames.append(
                _encode_frame({**self._head, "choices": [], "usage": outcome.usage.as_openai()})
            )
        return b"".join([*frames, END_OF_STREAM])


def _describe_ending(index: int, choice: Choice) -> Json:
    return {"index": index, "finish_reason": choice.finish, "logprobs": choice.logprobs}


def _encode_frame(data: Json) -> bytes:
    return b"data: " + codec.dumps(data) + b"\n\n"
