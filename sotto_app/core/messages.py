"""Reading chat messages, which stay in OpenAI's chat format all through a run."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
REASONING_ITEMS = "reasoning_items"  # where a message holds a Responses API's sealed reasoning


def text_of(message: Message) -> str:
    """The message's text, whether its content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def last_user_text(messages: Sequence[Message]) -> str:
    return next((text_of(m) for m in reversed(messages) if m.get("role") == "user"), "")


def with_text(message: Message, text: str) -> Message:
    """A copy of the message with `text` added at its end."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": text}]}
    return {**message, "content": f"{content}\n\n{text}" if content else text}


def parse_json(text: str) -> Any:
    """The value that a model wrote as JSON, or None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def canonical_arguments(arguments: str) -> str:
    """A tool call's arguments in a form that does not depend on spacing or the order of keys."""
    value = parse_json(arguments)
    return arguments if value is None else json.dumps(value, sort_keys=True)
