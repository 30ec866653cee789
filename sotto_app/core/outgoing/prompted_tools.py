"""Tools for a model that has none: described in the prompt, and called through a JSON schema."""

import json

from sotto_app.core.messages import Json, Message, parse_json, text_of, with_text
from sotto_app.core.plan import Plan, tool_name


def with_prompted_tools(body: Json, plan: Plan) -> Json:
    """The same request, without a word of the tools protocol in it."""
    body = dict(body)
    offered, choice = body.pop("tools", None), body.pop("tool_choice", "auto")
    body.pop("parallel_tool_calls", None)
    functions = [tool["function"] for tool in plan.tools if "function" in tool]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    messages = _as_plain_chat(body["messages"], plan)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0] = with_text(messages[0], plan.prompts.tools.format(tools=listing))
    body["messages"] = messages
    if offered and choice != "none":
        schema = _reply_schema(functions, choice, body.get("response_format") or {})
        shape = {"name": "reply", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": shape}
    return body


def _as_plain_chat(messages: list[Message], plan: Plan) -> list[Message]:
    plain: list[Message] = []
    names: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            names = {call["id"]: tool_name(call) for call in calls}
            plain.append({"role": "assistant", "content": "\n".join(map(_call_text, calls))})
        elif message["role"] == "tool":
            name = names.get(message["tool_call_id"], "")
            text = plan.prompts.tool_result.format(name=name, result=text_of(message))
            if not plain or plain[-1]["role"] != "user":
                plain.append({"role": "user", "content": ""})
            plain[-1] = with_text(plain[-1], text)
        else:
            plain.append(message)
    return plain


def _call_text(call: Json) -> str:
    arguments = parse_json(call.get("function", {}).get("arguments", "{}"))
    return json.dumps({"tool": tool_name(call), "arguments": arguments}, ensure_ascii=False)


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
    ]
    if choice == "auto":
        answer = (response_format.get("json_schema") or {}).get("schema")
        kind = "object" if response_format.get("type") == "json_object" else "string"
        options.append(_object(answer=inner(answer or {"type": kind})))
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return schema | {"$defs": definitions} if definitions else schema


def _object(**properties: Json) -> Json:
    shape = {"type": "object", "properties": properties, "required": list(properties)}
    return shape | {"additionalProperties": False}
