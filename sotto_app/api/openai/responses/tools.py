"""The client's tools, as the plain functions that every provider takes.

A namespace's tools are offered under joined names, and a custom tool as a function of one string.
`aliases` holds what it takes to give their calls back as the client declared them.
"""

import json
from dataclasses import dataclass, field
from hashlib import sha256

from django.conf import settings

from sotto_app.core import fields
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, parse_json

CHOICES = ("none", "auto", "required")
LONGEST_NAME = 64
NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(slots=True)
class ClientTools:
    offered: list[Json] = field(default_factory=list)
    aliases: dict[str, Json] = field(default_factory=dict)
    choice: str | Json | None = None

    @classmethod
    def read(cls, body: Json) -> "ClientTools":
        tools = cls()
        for index, given in enumerate(fields.optional(body, "tools", list) or ()):
            tool, at = fields.entry(given, f"tools[{index}]"), f"tools[{index}]."
            if tool.get("type") != "namespace":
                tools._add(tool, at, None)
                continue
            namespace = fields.required(tool, "name", str, at)
            for number, inner in enumerate(fields.required(tool, "tools", list, at)):
                place = f"{at}tools[{number}]"
                tools._add(fields.entry(inner, place), f"{place}.", namespace)
        tools._choose(body)
        return tools

    def _add(self, tool: Json, at: str, namespace: str | None) -> None:
        if len(self.offered) == settings.SOTTO_MAX_TOOLS:
            raise fields.over_limit("tools", settings.SOTTO_MAX_TOOLS, "SOTTO_MAX_TOOLS")
        name, is_custom = _name(tool | {"namespace": namespace}, at), tool["type"] == "custom"
        function = {
            "name": name,
            "parameters": _one_string(tool, at) if is_custom else NO_ARGUMENTS,
        }
        for key, kind in (("description", str), ("parameters", dict), ("strict", bool)):
            if (value := fields.optional(tool, key, kind, at)) is not None:
                function[key] = value
        self.offered.append({"type": "function", "function": function})
        if is_custom or namespace:
            alias = {"type": "custom_tool_call" if is_custom else "function_call"}
            within = {"namespace": namespace} if namespace else {}
            self.aliases[name] = alias | {"name": tool["name"]} | within

    def _choose(self, body: Json) -> None:
        """Few providers know `allowed_tools`, so the other tools are not offered."""
        choice, at = body.get("tool_choice"), "tool_choice."
        if not isinstance(choice, dict):
            self.choice = fields.one_of(body, "tool_choice", CHOICES)
        elif choice.get("type") != "allowed_tools":
            self.choice = {"type": "function", "function": {"name": _name(choice, at)}}
        else:
            allowed = {
                _name(fields.entry(tool, f"{at}tools[{index}]"), f"{at}tools[{index}].")
                for index, tool in enumerate(fields.required(choice, "tools", list, at))
            }
            self.offered = [tool for tool in self.offered if tool["function"]["name"] in allowed]
            self.choice = fields.one_of(choice, "mode", CHOICES, at)


def function_of(call: Json, at: str) -> Json:
    """A call among the input items, as the model made it."""
    if call["type"] == "custom_tool_call":
        text = fields.required(call, "input", str, at)
        arguments = json.dumps({"input": text}, ensure_ascii=False)
    else:
        arguments = fields.optional(call, "arguments", str, at) or "{}"
    return {"name": _joined_name(call, at), "arguments": arguments}


def as_declared(function: Json, aliases: dict[str, Json]) -> Json:
    """The fields of the output item for a model's call."""
    alias = aliases.get(function["name"]) or {"type": "function_call", "name": function["name"]}
    if alias["type"] == "function_call":
        return alias | {"arguments": function["arguments"]}
    parsed = parse_json(function["arguments"])
    text = parsed.get("input") if isinstance(parsed, dict) else None
    return alias | {"input": text if isinstance(text, str) else function["arguments"]}


def _name(tool: Json, at: str) -> str:
    if (kind := fields.required(tool, "type", str, at)) not in ("function", "custom"):
        message = (
            f"Sotto has no '{kind[:100]}' tool. It takes function and custom tools, and runs "
            "those of its own that are named in 'server_tools'."
        )
        raise RequestError(message, param=f"{at}type", code="unsupported_tool")
    return _joined_name(tool, at)


def _joined_name(holder: Json, at: str) -> str:
    name: str = fields.required(holder, "name", str, at)
    if not (namespace := fields.optional(holder, "namespace", str, at)):
        return name
    if len(joined := f"{namespace}__{name}") <= LONGEST_NAME:
        return joined
    mark = sha256(joined.encode(errors="replace")).hexdigest()[:8]
    return f"{mark}_{joined[9 - LONGEST_NAME :]}"


def _one_string(tool: Json, at: str) -> Json:
    """A grammar is shown to the model, and not enforced."""
    form = fields.optional(tool, "format", dict, at) or {}
    text = {"type": "string"}
    if grammar := fields.optional(form, "definition", str, f"{at}format."):
        text["description"] = f"Text that matches this grammar:\n{grammar}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}
