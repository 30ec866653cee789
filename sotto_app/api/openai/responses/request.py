"""Checking a Responses request, and putting it in the terms of chat completions."""

from collections.abc import Sequence
from dataclasses import replace

from django.conf import settings

from sotto_app.api.openai import chat_request
from sotto_app.api.openai.extensions import read_shared_fields
from sotto_app.api.openai.responses.tools import ClientTools
from sotto_app.core import fields
from sotto_app.core.messages import Json, Message
from sotto_app.core.thinking import EFFORTS
from sotto_app.services.runs.planned import RunRequest
from sotto_app.services.runs.responses import ORIGIN

FORMATS = ("text", "json_object", "json_schema")
LACKING = {
    "conversation": "Continue with previous_response_id, or send the history as input",
    "prompt": "Send the prompt's text as instructions, or make it a skill",
    "messages": "This route takes them as input",
    "reasoning_effort": "This route takes it as reasoning.effort",
}
# Reported back as they came, and not sent upstream: strict providers refuse fields that they do
# not know, and agent frameworks send these unasked.
HINTS = {"truncation": str, "prompt_cache_key": str, "safety_identifier": str}
CONSUMED = frozenset(
    (
        *chat_request.CONSUMED,
        *HINTS,
        *("input", "instructions", "previous_response_id", "store", "background", "include"),
        *("reasoning", "text", "tool_choice", "max_output_tokens", "max_tool_calls"),
        *("top_logprobs", "client_metadata", "context_management", "prompt_cache_retention"),
    )
)


def read_request(body: Json) -> RunRequest:
    """All but the history, which may need the database. `with_history` adds that."""
    for name, advice in LACKING.items():
        if body.get(name) is not None:
            raise fields.invalid(name, f"is not supported. {advice}")
    reasoning = fields.optional(body, "reasoning", dict) or {}
    shared = read_shared_fields(body, fields.one_of(reasoning, "effort", EFFORTS, "reasoning."))
    if (calls := fields.whole_number(body, "max_tool_calls", 0)) is not None:
        rounds = min(calls, settings.SOTTO_MAX_TOOL_ROUNDS)
        shared["thinking"].setdefault("max_tool_iterations", rounds)
    tools = ClientTools.read(body)
    parameters = {name: value for name, value in body.items() if name not in CONSUMED}
    parameters |= _text(body) | _logprobs(body) | {"tool_choice": tools.choice}
    if cap := fields.whole_number(body, "max_output_tokens", 1):
        parameters["max_completion_tokens"] = cap
    fields.optional(body, "parallel_tool_calls", bool)
    parameters = chat_request.read_parameters(parameters)
    details = _details(body, reasoning) | {"aliases": tools.aliases}
    return RunRequest(
        ORIGIN, messages=(), parameters=parameters, tools=tools.offered, details=details, **shared
    )


def with_history(
    asked: RunRequest, instructions: str | None, messages: Sequence[Message], opening: str | None
) -> RunRequest:
    leading = [{"role": "system", "content": instructions}] if instructions else []
    if not (leading or messages):
        raise fields.invalid("input", "must have at least one message")
    if len(messages) > settings.SOTTO_MAX_MESSAGES:
        raise fields.over_limit("input", settings.SOTTO_MAX_MESSAGES, "SOTTO_MAX_MESSAGES")
    details = asked.details | {"has_instructions": bool(leading), "opening": opening}
    return replace(asked, messages=[*leading, *messages], details=details)


def _details(body: Json, reasoning: Json) -> Json:
    """What a response says of its request, where the plan does not hold that."""
    store = fields.optional(body, "store", bool) is not False
    if fields.optional(body, "background", bool) and not store:
        raise fields.invalid("store", "cannot be false for a background response")
    fields.optional(body, "instructions", str)
    fields.one_of(body, "truncation", ("auto", "disabled"))
    named = HINTS | {"previous_response_id": str, "background": bool}
    echoed = {name: fields.optional(body, name, kind) for name, kind in named.items()}
    echoed |= {name: body.get(name) for name in ("tool_choice", "max_tool_calls")}
    if isinstance(choice := echoed["tool_choice"], dict) and choice["type"] == "allowed_tools":
        echoed["tool_choice"] = choice | {"mode": choice.get("mode") or "auto"}
    return {
        "store": store,
        "summary": fields.optional(reasoning, "summary", str, "reasoning."),
        "echoed": {name: value for name, value in echoed.items() if value is not None},
    }


def _text(body: Json) -> Json:
    text, at = fields.optional(body, "text", dict) or {}, "text.format."
    parameters = {"verbosity": fields.optional(text, "verbosity", str, "text.")}
    form = fields.optional(text, "format", dict, "text.") or {"type": "text"}
    fields.required(form, "type", str, at)
    kind = fields.one_of(form, "type", FORMATS, at)
    if kind == "text":
        return parameters
    if kind == "json_object":
        return parameters | {"response_format": {"type": kind}}
    shape = {
        "name": fields.optional(form, "name", str, at) or "response",
        "description": fields.optional(form, "description", str, at),
        "schema": fields.required(form, "schema", dict, at),
        "strict": fields.optional(form, "strict", bool, at),
    }
    given = {name: value for name, value in shape.items() if value is not None}
    return parameters | {"response_format": {"type": kind, "json_schema": given}}


def _logprobs(body: Json) -> Json:
    include = fields.strings(body.get("include") or [], "include", 50, "must be a list of names")
    top = fields.whole_number(body, "top_logprobs", 0, 20)
    if not (top or "message.output_text.logprobs" in include):
        return {}
    return {"logprobs": True, "top_logprobs": top}
