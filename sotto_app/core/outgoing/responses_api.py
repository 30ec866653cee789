"""A chat request, rewritten for an upstream's Responses API."""

from collections.abc import Iterator

from sotto_app.core.messages import REASONING_ITEMS, Json, Message, text_of
from sotto_app.core.plan import tool_name

# Chat fields that this API lacks or has under another name. All others go through as they are.
CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "response_format", "verbosity", "reasoning_effort"),
    *("max_tokens", "max_completion_tokens", "stream_options", "stop", "seed", "logprobs"),
    *("logit_bias", "presence_penalty", "frequency_penalty", "prediction", "modalities", "audio"),
)


def as_responses_body(chat: Json, reasoning: bool) -> Json:
    body = {name: value for name, value in chat.items() if name not in CHAT_ONLY}
    body["input"] = [item for message in chat["messages"] for item in _items(message)]
    body["store"] = False  # Sotto keeps the history, and replays the sealed reasoning itself.
    effort = {"effort": chat["reasoning_effort"]} if "reasoning_effort" in chat else {}
    if reasoning:
        body["reasoning"] = effort | {"summary": "auto"}
        body["include"] = ["reasoning.encrypted_content"]
    elif effort:
        body["reasoning"] = effort
    if cap := chat.get("max_completion_tokens") or chat.get("max_tokens"):
        body["max_output_tokens"] = max(cap, 16)  # the least that this API takes
    if "tools" in chat:
        body["tools"] = [_tool(tool) for tool in chat["tools"]]
    if choice := chat.get("tool_choice"):
        named = isinstance(choice, dict) and tool_name(choice)
        body["tool_choice"] = {"type": "function", "name": named} if named else choice
    if text := _text_settings(chat):
        body["text"] = text
    return body


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    # Unlike chat, this API makes a function strict unless it is told otherwise.
    return {"type": "function", "strict": False, **tool["function"]}


def _text_settings(chat: Json) -> Json:
    text = {"verbosity": chat["verbosity"]} if "verbosity" in chat else {}
    if form := chat.get("response_format"):
        text["format"] = {"type": form["type"], **(form.get("json_schema") or {})}
    return text


def _items(message: Message) -> Iterator[Json]:
    role, content = message["role"], message.get("content")
    if role == "tool":
        output = text_of(message)
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
        return
    yield from message.get(REASONING_ITEMS, ())
    if role != "assistant" and isinstance(content, list):
        yield {"role": role, "content": [_part(part) for part in content]}
    elif text := text_of(message):
        yield {"role": role, "content": text}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call["id"], **call.get("function", {})}


def _part(part: Json) -> Json:
    kind = part.get("type")
    if kind == "text":
        return {"type": "input_text", "text": part["text"]}
    if kind == "image_url":
        image = part["image_url"]
        image = image if isinstance(image, dict) else {"url": image}
        detail = image.get("detail") or "auto"
        return {"type": "input_image", "image_url": image.get("url"), "detail": detail}
    if kind == "file" and isinstance(part.get("file"), dict):
        return {"type": "input_file", **part["file"]}
    return part
