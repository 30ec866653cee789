"""Checking a chat completions request. What Sotto does not know goes upstream unchanged."""

from django.conf import settings

from sotto_app.api.openai.extensions import SOTTO_FIELDS, read_shared_fields
from sotto_app.core import fields
from sotto_app.core.messages import Json, Message
from sotto_app.core.thinking import EFFORTS
from sotto_app.services.runs.planned import RunRequest

ROLES = ("system", "developer", "user", "assistant", "tool", "function")
MOST_CHOICES = 128
MOST_STOPS = 64
LONGEST_STOP = 4096
NUMBERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
CONSUMED = (
    *SOTTO_FIELDS,
    *("model", "messages", "tools", "n", "reasoning_effort", "metadata"),
    *("stream", "stream_options"),
)


def read_chat_request(body: Json) -> RunRequest:
    shared = read_shared_fields(body, fields.one_of(body, "reasoning_effort", EFFORTS))
    fields.optional(body, "stream_options", dict)
    return RunRequest(
        "chat",
        messages=read_messages(fields.required(body, "messages", list)),
        tools=read_tools(fields.optional(body, "tools", list) or []),
        parameters=read_parameters({k: v for k, v in body.items() if k not in CONSUMED}),
        choices=fields.whole_number(body, "n", 1, MOST_CHOICES) or 1,
        **shared,
    )


def read_messages(messages: list[Message]) -> list[Message]:
    if not messages:
        raise fields.invalid("messages", "must have at least one message")
    if len(messages) > settings.SOTTO_MAX_MESSAGES:
        raise fields.over_limit("messages", settings.SOTTO_MAX_MESSAGES, "SOTTO_MAX_MESSAGES")
    for index, message in enumerate(messages):
        is_plain = (
            type(message) is dict and len(message) == 2 and type(message.get("content")) is str
        )
        if not is_plain or message.get("role") not in ("user", "assistant", "system"):
            _check_message(fields.entry(message, f"messages[{index}]"), f"messages[{index}].")
    return messages


def _check_message(message: Message, at: str) -> None:
    fields.required(message, "role", str, at)
    role, content = fields.one_of(message, "role", ROLES, at), message.get("content")
    if isinstance(content, list):
        for index, part in enumerate(content):
            _check_part(fields.entry(part, f"{at}content[{index}]"), f"{at}content[{index}].")
    elif type(content) is not str and (content is not None or role not in ROLES[3:]):
        raise fields.invalid(f"{at}content", "must be a string or a list of parts")
    if role == "tool":
        fields.required(message, "tool_call_id", str, at)
    fields.optional(message, "refusal", str, at)
    for index, call in enumerate(fields.optional(message, "tool_calls", list, at) or ()):
        _check_call(fields.entry(call, f"{at}tool_calls[{index}]"), f"{at}tool_calls[{index}].")


def _check_part(part: Json, at: str) -> None:
    kind = fields.required(part, "type", str, at)
    if kind == "text":
        fields.required(part, "text", str, at)
    elif kind == "image_url" and type(part.get("image_url")) is not str:
        fields.required(fields.required(part, "image_url", dict, at), "url", str, f"{at}image_url.")


def _check_call(call: Json, at: str) -> None:
    fields.required(call, "id", str, at)
    function = _described(call, at)
    fields.optional(function, "arguments", str, f"{at}function.")


def _described(holder: Json, at: str) -> Json:
    """The named function, or custom tool, inside a tool or a call to one."""
    kind = "custom" if holder.get("type") == "custom" and "function" not in holder else "function"
    described: Json = fields.required(holder, kind, dict, at)
    fields.required(described, "name", str, f"{at}{kind}.")
    return described


def read_tools(tools: list[Json]) -> list[Json]:
    if len(tools) > settings.SOTTO_MAX_TOOLS:
        raise fields.over_limit("tools", settings.SOTTO_MAX_TOOLS, "SOTTO_MAX_TOOLS")
    for index, tool in enumerate(tools):
        at = f"tools[{index}]."
        kind = fields.required(fields.entry(tool, at[:-1]), "type", str, at)
        if kind in ("function", "custom") or "function" in tool or "custom" in tool:
            fields.optional(_described(tool, at), "parameters", dict, f"{at}function.")
    return tools


def read_parameters(given: Json) -> Json:
    parameters = {name: value for name, value in given.items() if value is not None}
    for name in ("max_tokens", "max_completion_tokens"):
        if name in parameters:
            parameters[name] = fields.whole_number(parameters, name, 1)
    for name in NUMBERS:
        if type(parameters.get(name, 0)) not in (int, float):
            raise fields.invalid(name, "must be a number")
    if "stop" in parameters:
        _check_stop(parameters["stop"])
    if (form := fields.optional(parameters, "response_format", dict)) is not None:
        _check_format(form)
    if "tool_choice" in parameters:
        _check_tool_choice(parameters)
    return parameters


def _check_stop(stop: object) -> None:
    listed = [stop] if type(stop) is str else stop
    stops = fields.strings(listed, "stop", MOST_STOPS, "must be a string or a list of them")
    if any(len(each) > LONGEST_STOP for each in stops):
        raise fields.invalid("stop", f"may have sequences of {LONGEST_STOP:,} characters at most")


def _check_format(form: Json) -> None:
    at = "response_format."
    is_schema = fields.required(form, "type", str, at) == "json_schema"
    shape = (fields.required if is_schema else fields.optional)(form, "json_schema", dict, at)
    fields.optional(shape or {}, "schema", dict, f"{at}json_schema.")


def _check_tool_choice(parameters: Json) -> None:
    choice = parameters["tool_choice"]
    if not isinstance(choice, dict):
        fields.one_of(parameters, "tool_choice", ("none", "auto", "required", "any"))
    elif choice.get("type") != "allowed_tools" or "function" in choice or "custom" in choice:
        _described(choice, "tool_choice.")
