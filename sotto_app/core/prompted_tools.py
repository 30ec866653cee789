"""Tools for a model that has none: described in the prompt, and called through a JSON schema."""

import json
import re
from itertools import groupby

from sotto_app.core.messages import Json, Message, append_text, extract_text, parse_json
from sotto_app.core.plan import Plan, get_tool_name
from sotto_app.core.turns import Call

PROTOCOL = ("tools", "tool_choice", "parallel_tool_calls")
# Before Python 3.11.5, a possessive repeat of this group takes in half an escape.
_CUT_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*"((?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*)')


def with_prompted_tools(body: Json, plan: Plan, answers: bool) -> Json:
    """Return the same request without a word of the tools protocol in it."""
    choice = _get_tool_choice(body)
    body = {name: value for name, value in body.items() if name not in PROTOCOL}
    functions = [tool["function"] for tool in plan.tools if "function" in tool]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    messages = _as_plain_chat(body["messages"], plan)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    messages[0] = append_text(messages[0], plan.prompts.tools.format(tools=listing))
    body["messages"] = messages
    if answers:
        schema = _build_reply_schema(functions, choice, body.get("response_format") or {})
        shape = {"name": "reply", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": shape}
    return body


def _get_tool_choice(body: Json) -> Json | str:
    if "tools" not in body:
        return "none"
    return body.get("tool_choice") or "auto"


def list_just_answered(body: Json) -> tuple[Json, ...]:
    """Return the calls whose results end the history, unless the client demands another call."""
    messages = body["messages"]
    if _get_tool_choice(body) != "auto" or messages[-1]["role"] != "tool":
        return ()
    calls = next((m["tool_calls"] for m in reversed(messages) if m.get("tool_calls")), ())
    return tuple(map(_as_prompted_call, calls))


def _as_plain_chat(messages: list[Message], plan: Plan) -> list[Message]:
    plain: list[Message] = []
    names: dict[str, str] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (
                plan.prompts.tool_result.format(
                    name=names.get(message["tool_call_id"], ""), result=extract_text(message)
                )
                for message in group
            )
            plain.append({"role": "user", "content": "\n\n".join(results)})
            continue
        for message in group:
            if calls := message.get("tool_calls"):
                names = {call["id"]: get_tool_name(call) for call in calls}
                message = {"role": "assistant", "content": "\n".join(map(_write_call, calls))}
            plain.append(message)
    return plain


def _write_call(call: Json) -> str:
    return json.dumps(_as_prompted_call(call), ensure_ascii=False)


def _as_prompted_call(call: Json) -> Json:
    arguments = parse_json(call.get("function", {}).get("arguments", "{}"))
    return {"tool": get_tool_name(call), "arguments": arguments}


def _build_reply_schema(functions: list[Json], choice: Json | str, response_format: Json) -> Json:
    if isinstance(choice, dict):
        functions = [
            each for each in functions if each["name"] == get_tool_name(choice)
        ] or functions
    definitions: Json = {}

    def lift_definitions(schema: Json) -> Json:
        """Move the targets of references to the root, from which they are resolved."""
        definitions.update(schema.get("$defs") or {})
        return {key: value for key, value in schema.items() if key not in ("$defs", "$schema")}

    options = [
        _build_object_schema(
            tool={"const": f["name"]},
            arguments=lift_definitions(f.get("parameters") or _build_object_schema()),
        )
        for f in functions
        if choice != "none"
    ]
    if choice in ("auto", "none"):
        answer = (response_format.get("json_schema") or {}).get("schema")
        kind = "object" if response_format.get("type") == "json_object" else "string"
        options.append(_build_object_schema(answer=lift_definitions(answer or {"type": kind})))
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return schema | {"$defs": definitions} if definitions else schema


def _build_object_schema(**properties: Json) -> Json:
    shape = {"type": "object", "properties": properties, "required": list(properties)}
    return shape | {"additionalProperties": False}


def read_prompted_reply(text: str, id_prefix: str) -> tuple[str, list[Call]]:
    """Return the reply's answer, or its call."""
    reply = parse_json(text.strip().removeprefix("```json").strip("`"))
    if isinstance(reply, dict) and isinstance(reply.get("tool"), str):
        arguments = json.dumps(reply.get("arguments") or {}, ensure_ascii=False)
        return "", [Call(f"{id_prefix}0", reply["tool"], arguments)]
    if isinstance(reply, dict) and "answer" in reply:
        answer = reply["answer"]
        if not isinstance(answer, str):
            answer = json.dumps(answer, ensure_ascii=False)
        return answer, []
    if cut_off := _CUT_ANSWER.match(text):  # by the client's `max_tokens` or `stop`
        return json.loads(f'"{cut_off[1]}"', strict=False), []
    return text, []
