"""Reading chat messages, which stay in OpenAI's chat format all through a run."""

from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")


def text_of(message: Message) -> str:
    """The message's text, whether its content is a string or a list of parts."""
    content = message.get("content")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def with_text(message: Message, text: str) -> Message:
    """A copy of the message with `text` added at its end."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": "text", "text": text}]}
    return {**message, "content": f"{content}\n\n{text}" if content else text}
