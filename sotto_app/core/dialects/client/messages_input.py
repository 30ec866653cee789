"""The content of Anthropic's Messages API, converted to chat messages.

A message keeps its original under `NATIVE` unless it can be rebuilt from the chat form. One user
message may become several chat messages: the first then holds the original, and the others hold a
body of None.
"""

import re

from sotto_app.core import codec, fields
from sotto_app.core.dialects.client.base import ATTACHED_RESULT, join_parts
from sotto_app.core.dialects.upstream.messages import DIALECT, decode_call_id
from sotto_app.core.messages import NATIVE, Json, Message

ROLES = ("user", "assistant", "system")
# Clients need a signature on a thinking block. This one marks a block that Claude would refuse.
SIGNATURE = "c290dG8="
BILLING_HEADER = "x-anthropic-billing-header:"

# The fields of each kind of block that the chat form holds.
_PLAIN_FIELDS = {
    "text": {"type", "text"},
    "image": {"type", "source"},
    "tool_use": {"type", "id", "name", "input"},
    "tool_result": {"type", "tool_use_id", "content"},
}
# The sequences of blocks, by their kinds, that the chat form keeps in order and apart.
_PLAIN_ORDER = re.compile(r"(tool_result )*(image )*(text )?(image )*(tool_use )*")


def read_system(body: Json) -> str:
    """Leave out Claude Code's billing block, which means nothing to other providers."""
    if body.get("system") is None:
        return ""
    blocks = _read_blocks(body, "system", "")
    texts = [fields.required(block, "text", str, at) for at, block in blocks]
    return "\n\n".join(text for text in texts if not text.startswith(BILLING_HEADER))


class MessageReader:
    """Converts a request's messages, and lists the kinds of block that chat has no form for."""

    def __init__(self) -> None:
        self.left_out: list[str] = []

    def read(self, given: list[object]) -> list[Message]:
        turns: list[list[tuple[str, Message]]] = []  # Neighbours of one role make one turn.
        for index, entry in enumerate(given):
            at = f"messages[{index}]."
            message = fields.require_object(entry, at[:-1])
            if (role := message.get("role")) not in ROLES:
                fields.required(message, "role", str, at)
                fields.read_choice(message, "role", ROLES, at)
            if turns and role != "system" and turns[-1][0][1]["role"] == role:
                turns[-1].append((at, message))
            else:
                turns.append([(at, message)])
        return [converted for turn in turns for converted in self._read_turn(turn)]

    def _read_turn(self, turn: list[tuple[str, Message]]) -> list[Message]:
        first = turn[0][1]
        if len(turn) == 1 and len(first) == 2 and type(first.get("content")) is str:
            return [first]
        blocks = [pair for at, message in turn for pair in _read_blocks(message, "content", at)]
        if first["role"] == "assistant":
            messages = [self._read_assistant(blocks)]
        else:
            messages = self._read_user(first["role"], blocks)
        kept = [block for _, block in blocks if block.get("signature") != SIGNATURE]
        if len(first) > 2 or not _is_plain(kept):
            for message in messages:
                message[NATIVE] = {"dialect": DIALECT, "body": None}
            is_string = len(turn) == 1 and type(first["content"]) is str
            messages[0][NATIVE]["body"] = first if is_string else first | {"content": kept}
        return messages

    def _read_assistant(self, blocks: list[tuple[str, Json]]) -> Message:
        texts, thoughts, calls = [], [], []
        for at, block in blocks:
            match block["type"]:
                case "text":
                    texts.append(fields.required(block, "text", str, at))
                case "thinking":
                    thoughts.append(fields.required(block, "thinking", str, at))
                case "tool_use":
                    calls.append(_read_call(block, at))
                case kind:
                    self.left_out.append(f"{kind} block")
        message: Message = {"role": "assistant", "content": "".join(texts)}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        if any(thoughts):
            message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        return message

    def _read_user(self, role: str, blocks: list[tuple[str, Json]]) -> list[Message]:
        messages: list[Message] = []
        parts: list[Json] = []
        for at, block in blocks:
            if block["type"] == "tool_result":
                result, attachments = self._read_result(block, at)
                messages.append(result)
                parts += attachments
            else:
                parts += self._read_parts(block, at)
        if parts or not messages:
            messages.append({"role": role, "content": join_parts(parts)})
        return messages

    def _read_result(self, block: Json, at: str) -> tuple[Message, list[Json]]:
        """Return a tool message, which can hold only text, and the parts to send after it."""
        id = decode_call_id(fields.required(block, "tool_use_id", str, at))
        parts = self._read_content(block, at)
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        if attachments := [part for part in parts if part["type"] != "text"]:
            attachments.insert(0, _build_text(f"From the call {id}:"))
            text = text or ATTACHED_RESULT
        if fields.optional(block, "is_error", bool, at):
            text = f"Error: {text}"
        return {"role": "tool", "tool_call_id": id, "content": text}, attachments

    def _read_content(self, holder: Json, at: str) -> list[Json]:
        if holder.get("content") is None:
            return []
        blocks = _read_blocks(holder, "content", at)
        return [part for place, block in blocks for part in self._read_parts(block, place)]

    def _read_parts(self, block: Json, at: str) -> list[Json]:
        match kind := block["type"]:
            case "text":
                return [_build_text(fields.required(block, "text", str, at))]
            case "tool_reference":
                name = fields.required(block, "tool_name", str, at)
                return [_build_text(f"The tool {name} is available.")]
            case "search_result":
                heading = (fields.required(block, name, str, at) for name in ("title", "source"))
                return [_build_text("\n".join(heading)), *self._read_content(block, at)]
            case "image" | "document":
                if parts := self._read_media(block, at):
                    return parts
        self.left_out.append(f"{kind} block")
        return [_build_text(f"[Content of type {kind[:100]} was left out.]")]

    def _read_media(self, block: Json, at: str) -> list[Json]:
        source, within = fields.required(block, "source", dict, at), f"{at}source."
        match fields.required(source, "type", str, within):
            case "base64":
                media_type = fields.required(source, "media_type", str, within)
                data = fields.required(source, "data", str, within)
                field, url = "file_data", f"data:{media_type};base64,{data}"
            case "url":
                field, url = "file_url", fields.required(source, "url", str, within)
            case "text":
                return [_build_text(fields.required(source, "data", str, within))]
            case "content":
                return self._read_content(source, within)
            case _:  # such as a file that is stored at Anthropic
                return []
        if block["type"] == "image":
            return [{"type": "image_url", "image_url": {"url": url}}]
        name = fields.optional(block, "title", str, at) or "document.pdf"
        return [{"type": "file", "file": {"filename": name, field: url}}]


def _read_blocks(holder: Json, name: str, at: str) -> list[tuple[str, Json]]:
    """Return a field's blocks, each after its place in the request."""
    content = holder.get(name)
    if type(content) is str:
        return [(at, _build_text(content))]
    if type(content) is not list:
        raise fields.invalid(at + name, "must be a string or a list of content blocks")
    blocks = [(f"{at}{name}[{index}].", block) for index, block in enumerate(content)]
    for place, block in blocks:
        fields.required(fields.require_object(block, place[:-1]), "type", str, place)
    return blocks


def _read_call(block: Json, at: str) -> Json:
    arguments = codec.dumps(fields.required(block, "input", dict, at)).decode()
    function = {"name": fields.required(block, "name", str, at), "arguments": arguments}
    id = decode_call_id(fields.required(block, "id", str, at))
    return {"id": id, "type": "function", "function": function}


def _build_text(text: str) -> Json:
    return {"type": "text", "text": text}


def _is_plain(blocks: list[Json]) -> bool:
    """Return whether the blocks can be rebuilt from their chat form."""
    for block in blocks:
        if block.keys() != _PLAIN_FIELDS.get(block["type"]):
            return False
        if type(block.get("content", "")) is not str:
            return False
        if "source" in block and not _is_plain_source(block["source"]):
            return False
    if [block["type"] for block in blocks] == ["text"]:  # It would come back as a string.
        return False
    return bool(_PLAIN_ORDER.fullmatch("".join(f"{block['type']} " for block in blocks)))


def _is_plain_source(source: object) -> bool:
    return isinstance(source, dict) and source.get("type") in ("base64", "url")
