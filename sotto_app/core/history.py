"""Recognising, in a client's history, the replies that Sotto gave."""

import json
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

from sotto_app.core.messages import INSTRUCTION_ROLES, Message, canonical_arguments, text_of


class Fingerprint:
    """A running digest of a conversation that survives what clients do to the messages they echo.

    They turn a string into parts, drop fields or the text beside tool calls, trim whitespace and
    write arguments out again. `scope` keeps one key's or end user's histories from another's.

    `opening` is the digest of the leading instructions. A request that continues a run by its id
    passes that run's, so its history is recognised although its instructions have changed.
    """

    def __init__(self, scope: str, messages: Sequence[Message], opening: str | None = None) -> None:
        leading = list(takewhile(lambda message: message["role"] in INSTRUCTION_ROLES, messages))
        self.opening = opening or sha256(b"".join(map(_essence, leading))).hexdigest()[:32]
        self._hash = sha256(_bytes(self.opening + scope))
        self.replies: dict[str, int] = {}  # each assistant message's digest, and its index
        for index, message in enumerate(messages[len(leading) :], len(leading)):
            self._hash.update(_essence(message))
            if message["role"] == "assistant":
                self.replies[self._hash.hexdigest()[:32]] = index

    def after(self, reply: Message) -> str:
        """The digest that this reply will have when it comes back in a later request."""
        extended = self._hash.copy()
        extended.update(_essence(reply))
        return extended.hexdigest()[:32]


def _essence(message: Message) -> bytes:
    content = message.get("content")
    if calls := message.get("tool_calls"):
        functions = [(call.get("id"), call.get("function") or {}) for call in calls]
        text = json.dumps(
            [
                (id, function.get("name"), canonical_arguments(function.get("arguments") or "{}"))
                for id, function in functions
            ]
        )
    elif isinstance(content, list):
        media = [part.get(part.get("type")) for part in content if part.get("type") != "text"]
        text = text_of(message).strip() + (json.dumps(media, sort_keys=True) if media else "")
    else:
        text = (content or "").strip()
    return _bytes(f"{message['role']} {message.get('tool_call_id') or ''} {len(text)} {text}")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
