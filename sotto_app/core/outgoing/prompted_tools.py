"""Tools for a model that has none: described in the prompt, and called through a JSON schema."""

import json
from itertools import groupby

from sotto_app.core.messages import Json, Message, parse_json, text_of, with_text
from sotto_app.core.plan import Plan, tool_name

PROTOCOL = ("tools", "tool_choice", "parallel_tool_calls")


def with_prompted_tools(body: Json, plan: Plan, answers: bool) -> Json:
    """The same request, without a word of the tools protocol in it."""
    choice = tool_choice_of(body)
    body = {name: value for name, value in body.items() if name not in PROTOCOL}
    functions = [tool["function"] for tool in plan.tools if "function" in tool]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    messages = _as_plain_chat(body["messages"], plan)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0] = with_text(messages[0], plan.prompts.tools.format(tools=listing))
    body["messages"] = messages
    if answers:
        schema = _reply_schema(functions, choice, body.get("response_format") or {})
        shape = {"name": "reply", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": shape}
    return body


def tool_choice_of(body: Json) -> Json | str:
    return (body.get("tool_choice") or "auto") if "tools" in body else "none"


def just_answered(body: Json) -> tuple[Json, ...]:
    """The calls whose results end the history, unless the client demands another call."""
    messages = body["messages"]
    if tool_choice_of(body) != "auto" or messages[-1]["role"] != "tool":
        return ()
    calls = next((m["tool_calls"] for m in reversed(messages) if m.get("tool_calls")), ())
    return tuple(map(_in_envelope, calls))


def _as_plain_chat(messages: list[Message], plan: Plan) -> list[Message]:
    plain: list[Message] = []
    names: dict[str, str] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (
                plan.prompts.tool_result.format(
                    name=names.get(message["tool_call_id"], ""), result=text_of(message)
                )
                for message in group
            )
            plain.append({"role": "user", "content": "\n\n".join(results)})
            continue
        for message in group:
            if calls := message.get("tool_calls"):
                names = {call["id"]: tool_name(call) for call in calls}
                message = {"role": "assistant", "content": "\n".join(map(_call_text, calls))}
            plain.append(message)
    return plain


def _call_text(call: Json) -> str:
    return json.dumps(_in_envelope(call), ensure_ascii=False)


def _in_envelope(call: Json) -> Json:
    arguments = parse_json(call.get("function", {}).get("arguments", "{}"))
    return {"tool": tool_name(call), "arguments": arguments}


def _reply_schema(functions: list[Json], choice: Json | str, response_format: Json) -> Json:
    if isinstance(choice, dict):
        functions = [each for each in functions if each["name"] == tool_name(choice)] or functions
    definitions: Json = {}

    def inner(schema: Json) -> Json:
        """References are resolved from the root, so their targets move there."""
        definitions.update(schema.get("$defs") or {})
        return {key: value for key, value in schema.items() if key not in ("$defs", "$schema")}

    options = [
        _object(tool={"const": f["name"]}, arguments=inner(f.get("parameters") or _object()))
        for f in functions
        if choice != "none"
    ]
    if choice in ("auto", "none"):
        answer = (response_format.get("json_schema") or {}).get("schema")
        kind = "object" if response_format.get("type") == "json_object" else "string"
        options.append(_object(answer=inner(answer or {"type": kind})))
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return schema | {"$defs": definitions} if definitions else schema


def _object(**properties: Json) -> Json:
    shape = {"type": "object", "properties": properties, "required": list(properties)}
    return shape | {"additionalProperties": False}
