"""OpenAI's Responses API: checking a request and converting it to chat format."""

import re
from dataclasses import replace

from sotto_app.core import fields
from sotto_app.core.dialects.client import chat
from sotto_app.core.dialects.client.base import (
    KEEP_ALIVE_COMMENT,
    Encoder,
    Headers,
    RequestLimits,
    check_arguments,
    describe_left_out,
    read_shared_fields,
)
from sotto_app.core.dialects.client.responses_input import (
    ITEMS_WITH_TOOLS,
    TOOL_SEARCH,
    Conversation,
    is_reference,
    read_input,
    read_tool_name,
)
from sotto_app.core.dialects.client.responses_output import ResponsesEncoder, start_response
from sotto_app.core.errors import Problem
from sotto_app.core.messages import WEB_SEARCH, Json
from sotto_app.core.plan import PlannedRun, RunRequest
from sotto_app.core.thinking import EFFORTS

ORIGIN = "responses"
TOOL_CHOICES = ("none", "auto", "required")
CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call"}
NO_ARGUMENTS = {"type": "object", "properties": {}}
FORMATS = ("text", "json_object", "json_schema")
LACKING = {
    "conversation": "Continue with previous_response_id, or send the history as input",
    "prompt": "Send the prompt's text as instructions, or make it a skill",
    "context_management": "Shorten the history with /v1/responses/compact",
    "messages": "This route takes them as input",
    "reasoning_effort": "This route takes it as reasoning.effort",
}
# Reported back as they came, and not sent upstream: strict providers refuse fields that they do
# not know, and agent frameworks send these unasked.
HINTS = {"truncation": str, "prompt_cache_key": str, "safety_identifier": str}
CACHE_FIELDS = ("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
WEB_SEARCH_TYPE = re.compile(rf"{WEB_SEARCH}(_preview)?(_[0-9_]{{10}})?")
HOSTED_INCLUDES = ("web_search_call.", "code_interpreter_call.")
CONSUMED = frozenset(
    (
        *chat.CONSUMED,
        *HINTS,
        *("input", "instructions", "previous_response_id", "store", "background", "include"),
        *("reasoning", "text", "tool_choice", "max_output_tokens", "max_tool_calls"),
        *("top_logprobs", "client_metadata", "context_management", *CACHE_FIELDS),
    )
)


class ResponsesDialect:
    path = "v1/responses"
    keep_alive = KEEP_ALIVE_COMMENT

    def parse(self, body: Json, headers: Headers, limits: RequestLimits) -> RunRequest:
        """Leave the messages empty if the request refers to stored responses.

        The view then loads those responses and calls `add_history`.
        """
        request, items = _read_request(body, limits), read_input(body, limits)
        if body.get("previous_response_id") is not None or any(map(is_reference, items.values())):
            return request
        return self.add_history(request, body, limits, Conversation(), items)

    def add_history(
        self,
        request: RunRequest,
        body: Json,
        limits: RequestLimits,
        conversation: Conversation,
        items: dict[str, Json],
        opening: str | None = None,
    ) -> RunRequest:
        """Return the request with its messages: instructions, conversation, then items."""
        for place, item in items.items():
            conversation.add(item, f"{place}.")
        messages = conversation.build_messages()
        if len(messages) > limits.messages:
            raise fields.over_limit("input", limits.messages, "SOTTO_MAX_MESSAGES")
        check_arguments(messages, limits, "input")
        if instructions := body.get("instructions"):
            messages.insert(0, {"role": "system", "content": instructions})
        if not messages:
            raise fields.invalid("input", "must have at least one message")
        details = request.details | {"has_instructions": bool(instructions), "opening": opening}
        return replace(
            request,
            messages=messages,
            details=details,
            reply_runs=conversation.list_reply_runs(),
            reply_links=conversation.reply_links,
        )

    def encoder(self, run: PlannedRun, body: Json) -> Encoder:
        instructions = body.get("instructions") or None
        return ResponsesEncoder(run, start_response(run, run.plan, instructions))

    def encode_error(self, problem: Problem) -> Json:
        return problem.as_openai_error()


def _read_request(body: Json, limits: RequestLimits) -> RunRequest:
    """Read all fields but the input."""
    for name, advice in LACKING.items():
        if body.get(name) not in (None, []):
            raise fields.invalid(name, f"is not supported. {advice}")
    reasoning = fields.optional(body, "reasoning", dict) or {}
    shared = read_shared_fields(
        body, fields.read_choice(reasoning, "effort", EFFORTS, "reasoning."), limits
    )
    if (calls := fields.read_whole_number(body, "max_tool_calls", 0)) is not None:
        rounds = min(calls, limits.tool_rounds)
        shared["thinking"].setdefault("max_tool_iterations", rounds)
    tools = _ClientTools(body, limits.tools)
    parameters = {name: value for name, value in body.items() if name not in CONSUMED}
    parameters |= _read_text_options(body) | _read_logprobs(body) | {"tool_choice": tools.choice}
    if cap := fields.read_whole_number(body, "max_output_tokens", 1):
        parameters["max_completion_tokens"] = cap
    fields.optional(body, "parallel_tool_calls", bool)
    parameters = chat.read_parameters(parameters)
    details = _read_details(body, reasoning) | {"aliases": tools.aliases}
    details |= describe_left_out([f"{tool['type']} tool" for tool in tools.left_out])
    return RunRequest(
        ORIGIN,
        messages=(),
        parameters=parameters,
        tools=tools.offered,
        details=details,
        hosted=_read_hosted_fields(body, tools),
        truncates=body.get("truncation") == "auto",
        cache_key=fields.optional(body, "prompt_cache_key", str) or "",
        **shared,
    )


def _read_hosted_fields(body: Json, tools: "_ClientTools") -> Json:
    if not tools.hosted:
        return {}
    given = {
        "tools": tools.hosted,
        "tool_choice": tools.hosted_choice,
        "include": [name for name in body.get("include") or () if name.startswith(HOSTED_INCLUDES)],
        "max_tool_calls": body.get("max_tool_calls"),
    }
    return {name: value for name, value in given.items() if value not in (None, [])}


def _can_pass_on(tool: Json) -> bool:
    """Tell whether a hosted tool holds no credentials and names nothing that the provider stores.

    All keys share the provider's account, and so its files, vector stores and containers.
    """
    if tool["type"] == "code_interpreter":
        container = tool.get("container")
        if not isinstance(container, dict) or container.get("type") != "auto":
            return False
        return not any(container[name] for name in container.keys() - {"type", "memory_limit"})
    if tool["type"] == "image_generation":
        mask = tool.get("input_image_mask") or {}
        return isinstance(mask, dict) and not mask.get("file_id")
    return bool(WEB_SEARCH_TYPE.fullmatch(tool["type"]))


def _read_details(body: Json, reasoning: Json) -> Json:
    """Return the request fields that the response repeats and the plan does not hold."""
    store = fields.optional(body, "store", bool) is not False
    if fields.optional(body, "background", bool) and not store:
        raise fields.invalid("store", "cannot be false for a background response")
    fields.optional(body, "instructions", str)
    fields.read_choice(body, "truncation", ("auto", "disabled"))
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


def _read_text_options(body: Json) -> Json:
    text, at = fields.optional(body, "text", dict) or {}, "text.format."
    parameters = {"verbosity": fields.optional(text, "verbosity", str, "text.")}
    form = fields.optional(text, "format", dict, "text.") or {"type": "text"}
    fields.required(form, "type", str, at)
    kind = fields.read_choice(form, "type", FORMATS, at)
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


def _read_logprobs(body: Json) -> Json:
    include = fields.require_strings(
        body.get("include") or [], "include", 50, "must be a list of names"
    )
    top = fields.read_whole_number(body, "top_logprobs", 0, 20)
    if not (top or "message.output_text.logprobs" in include):
        return {}
    return {"logprobs": True, "top_logprobs": top}


class _ClientTools:
    """The client's tools, as the plain functions that every provider takes.

    A namespace's tools are offered under joined names, and a custom tool as a function of one
    string. `aliases` holds what it takes to give their calls back as the client declared them.
    """

    def __init__(self, body: Json, limit: int) -> None:
        self.offered: list[Json] = []
        self.aliases: dict[str, Json] = {}
        self.hosted: list[Json] = []  # those that an upstream may run itself
        self.left_out: list[Json] = []
        self.hosted_choice: Json | None = None
        self.choice: str | Json | None = None
        self._limit, self._count = limit, 0
        self._names: set[str] = set()
        self._add_all(fields.optional(body, "tools", list) or [], "")
        given = body.get("input")
        for index, item in enumerate(given if type(given) is list else ()):
            if type(item) is dict and item.get("type") in ITEMS_WITH_TOOLS:
                at = f"input[{index}]."
                self._add_all(fields.required(item, "tools", list, at), at)
        self._choose(body)

    def _add_all(self, tools: list[object], at: str, namespace: str | None = None) -> None:
        for index, given in enumerate(tools):
            tool, place = (
                fields.require_object(given, f"{at}tools[{index}]"),
                f"{at}tools[{index}].",
            )
            if fields.required(tool, "type", str, place) == "namespace" and not namespace:
                name = fields.required(tool, "name", str, place)
                self._add_all(fields.required(tool, "tools", list, place), place, name)
            else:
                self._add(tool, place, namespace)

    def _add(self, tool: Json, at: str, namespace: str | None) -> None:
        self._count += 1
        if self._count > self._limit:
            raise fields.over_limit("tools", self._limit, "SOTTO_MAX_TOOLS")
        if tool["type"] == TOOL_SEARCH and tool.get("execution") == "client":
            name = TOOL_SEARCH
            self.aliases[name] = {"type": "tool_search_call", "execution": "client"}
        elif tool["type"] in CALL_TYPES:
            name = read_tool_name(tool | {"namespace": namespace}, at)
            if tool["type"] == "custom" or namespace:
                self.aliases[name] = {"type": CALL_TYPES[tool["type"]], "name": tool["name"]}
            if namespace:
                self.aliases[name]["namespace"] = namespace
        else:
            kept = self.hosted if _can_pass_on(tool) else self.left_out
            kept.append(tool)
            return
        function = {"name": name, "parameters": NO_ARGUMENTS}
        if tool["type"] == "custom":
            function["parameters"] = _build_text_parameter(tool, at)
        for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            if (value := fields.optional(tool, key, kind, at)) is not None:
                function[key] = value
        if name not in self._names:  # Two searches may find the same tool.
            self._names.add(name)
            self.offered.append({"type": "function", "function": function})

    def _choose(self, body: Json) -> None:
        """Read `tool_choice`. Few providers know `allowed_tools`, so other tools are left out."""
        choice, at = body.get("tool_choice"), "tool_choice."
        if not isinstance(choice, dict):
            self.choice = fields.read_choice(body, "tool_choice", TOOL_CHOICES)
        elif choice.get("type") == "allowed_tools":
            allowed = {
                _read_name(
                    fields.require_object(tool, f"{at}tools[{index}]"), f"{at}tools[{index}]."
                )
                for index, tool in enumerate(fields.required(choice, "tools", list, at))
            }
            self.offered = [tool for tool in self.offered if tool["function"]["name"] in allowed]
            kinds = {tool["type"] for tool in choice["tools"]}
            self.hosted = [tool for tool in self.hosted if tool["type"] in kinds]
            self.choice = fields.read_choice(choice, "mode", TOOL_CHOICES, at)
        elif name := _read_name(choice, at):
            self.choice = {"type": "function", "function": {"name": name}}
        elif any(_get_family(tool) == _get_family(choice) for tool in self.hosted):
            self.hosted_choice = {"type": choice["type"]}
        else:
            raise fields.unsupported_tool(choice["type"])


def _get_family(tool: Json) -> str:
    """Return a hosted tool's type, with all versions of the search as one."""
    return WEB_SEARCH if tool["type"].startswith(WEB_SEARCH) else str(tool["type"])


def _read_name(tool: Json, at: str) -> str | None:
    """Return the name under which the model knows a tool, or None for a hosted tool."""
    kind = fields.required(tool, "type", str, at)
    if kind == TOOL_SEARCH:
        return kind
    if kind not in CALL_TYPES:
        return None
    return read_tool_name(tool, at)


def _build_text_parameter(tool: Json, at: str) -> Json:
    """Return a custom tool's parameters. Its grammar is shown to the model, and not enforced."""
    form = fields.optional(tool, "format", dict, at) or {}
    text = {"type": "string"}
    if grammar := fields.optional(form, "definition", str, f"{at}format."):
        text["description"] = f"Text that matches this grammar:\n{grammar}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}
