"""Input items, as chat messages.

Items are loose, and chat is strict: a turn's reasoning, text and calls make one assistant message,
and the results of its calls follow it with nothing in between.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from uuid import UUID

from sotto_app.api.openai.responses.ids import run_of_item
from sotto_app.api.openai.responses.parts import as_content, read_parts, texts_of
from sotto_app.api.openai.responses.tools import function_of
from sotto_app.core import fields
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import Json, Message

ROLES = ("user", "assistant", "system", "developer")
SEE_BELOW = "The result is attached to the next message."


@dataclass(slots=True)
class _Turn:
    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: dict[str, Message] = field(default_factory=dict)
    attachments: list[Json] = field(default_factory=list)  # A tool message can hold text alone.

    def messages(self) -> Iterator[Message]:
        if not (self.texts or self.calls):
            return  # reasoning that was cut off before it led anywhere
        message: Message = {"role": "assistant", "content": "".join(self.texts)}
        if self.calls:
            message |= {"content": message["content"] or None, "tool_calls": self.calls}
        if self.thoughts:
            message["reasoning_content"] = "\n\n".join(self.thoughts)
        yield message
        yield from (self.results[call["id"]] for call in self.calls)
        if self.attachments:
            yield {"role": "user", "content": self.attachments}


class Conversation:
    """`earlier` is the history of the response that is continued, and `reply` what it gave."""

    def __init__(self, earlier: Sequence[Message] = (), reply: Message | None = None) -> None:
        self._entries: list[Message | _Turn] = list(earlier)
        self._open: _Turn | None = None
        self._unanswered: dict[str, _Turn] = {}
        self._turn_of_run: dict[UUID, _Turn] = {}
        if reply:
            self._say(reply["content"] or reply.get("refusal") or "")
            for call in reply.get("tool_calls", ()):
                self._call(call, self._turn())

    def add(self, item: Json, at: str) -> None:
        match fields.optional(item, "type", str, at) or "message":
            case "message":
                self._add_message(item, at)
            case "reasoning":
                name = "content" if item.get("content") else "summary"
                self._turn().thoughts += texts_of(
                    read_parts(item, name, at) if item.get(name) else []
                )
            case "function_call" | "custom_tool_call":
                self._add_call(item, at)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, at)
            case "mcp_call" if run_of_item(item.get("id")):
                pass  # Sotto restores its own calls from the stored run.
            case kind:
                raise fields.invalid(f"{at}type", f"is '{kind[:100]}', which Sotto does not take")

    def messages(self) -> list[Message]:
        for call_id in self._unanswered:
            message = f"No function_call_output was given for the call '{call_id[:100]}'."
            raise RequestError(message, param="input")
        return [
            message
            for entry in self._entries
            for message in (entry.messages() if isinstance(entry, _Turn) else [entry])
        ]

    def _turn(self) -> _Turn:
        if self._open is None:
            self._entries.append(turn := _Turn())
            self._open = turn
        return self._open

    def _add_message(self, item: Json, at: str) -> None:
        role, content = item.get("role"), item.get("content")
        if role not in ROLES:  # Checked in full only then, since a history has many messages.
            fields.required(item, "role", str, at)
            fields.one_of(item, "role", ROLES, at)
        if type(content) is not str:
            parts = read_parts(item, "content", at)
            content = "\n".join(texts_of(parts)) if role == "assistant" else as_content(parts)
        if role == "assistant":
            self._say(str(content))
        else:
            self._open = None
            self._entries.append({"role": role, "content": content})

    def _say(self, text: str) -> None:
        texts = self._turn().texts
        if text:
            texts.append(f"\n\n{text}" if texts and not text.startswith("\n") else text)

    def _add_call(self, item: Json, at: str) -> None:
        id, function = fields.required(item, "call_id", str, at), function_of(item, at)
        # Some clients put each of a turn's parallel calls beside its own result.
        run_id = run_of_item(item.get("id"))
        turn = self._turn_of_run.get(run_id) if run_id else None
        turn = turn if turn and id not in turn.results else self._turn()
        if run_id:
            self._turn_of_run[run_id] = turn
        self._call({"id": id, "type": "function", "function": function}, turn)

    def _call(self, call: Json, turn: _Turn) -> None:
        if call["id"] not in self._unanswered:  # It may be both inherited and sent again.
            self._unanswered[call["id"]] = turn
            turn.calls.append(call)

    def _add_result(self, item: Json, at: str) -> None:
        id, parts = fields.required(item, "call_id", str, at), read_parts(item, "output", at)
        if (turn := self._unanswered.pop(id, None)) is None:
            raise fields.invalid(f"{at}call_id", f"is '{id[:100]}', which answers no function_call")
        attached = [part for part in parts if part["type"] != "text"]
        text = "\n".join(texts_of(parts)) or SEE_BELOW * bool(attached)
        turn.results[id] = {"role": "tool", "tool_call_id": id, "content": text}
        if attached:
            turn.attachments += [{"type": "text", "text": f"From the call {id}:"}, *attached]
        self._open = None
