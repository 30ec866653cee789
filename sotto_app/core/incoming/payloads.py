"""Reading chat bodies and chunks. Text is handed on; all else is kept until the reply ends."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sotto_app.core.incoming.failures import broken, upstream_error
from sotto_app.core.incoming.tool_calls import CallAssembler
from sotto_app.core.messages import REASONING_ITEMS, Json
from sotto_app.core.profiles import Profile
from sotto_app.core.usage import Usage

END: Json = {"end": "[DONE]"}  # stands for a stream's closing line
CONTENT = "content"

FINISHES = {
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    **dict.fromkeys(("content_filter", "safety"), "content_filter"),
    **dict.fromkeys(("error", "abort", "insufficient_system_resource"), "error"),
    "function_call": "function_call",
}
MESSAGE_EXTRAS = ("refusal", "annotations", "audio", "images", "function_call")
ENVELOPE_EXTRAS = ("system_fingerprint", "service_tier", "citations")
# The fields whose streamed parts add up. Any other, such as an id, is only repeated.
_GROWING = (*MESSAGE_EXTRAS, "text", "summary", "data", "transcript", "arguments")


class Payloads:
    def __init__(self, profile: Profile, streamed: bool) -> None:
        self.whole = False  # the reply came as one body, not as chunks
        self.finish: str | None = None
        self.usage: Usage | None = None
        self.calls = CallAssembler(profile.opaque_fields)
        self.envelope: Json = {}
        self.logprobs: list[Json] = []
        self._profile, self._streamed = profile, streamed
        self._opaque: dict[str, list[Any]] = defaultdict(list)
        self._extras: list[Json] = []
        self._started = False

    @property
    def opaque(self) -> Json:
        return {name: _merged(values) for name, values in self._opaque.items()}

    @property
    def message(self) -> Json:
        """What the message held beside text and tool calls."""
        return _joined(self._extras) if self._extras else {}

    def read(self, payload: Json) -> Iterator[tuple[str, str]]:
        """Yields each text with its source: `content`, or the place where reasoning came."""
        if payload.get("error") or payload.get("object") == "error":
            raise upstream_error(payload)
        if payload is END:  # Some servers give no reason for a reply that is complete.
            if not self.finish and self._started and not self.calls.is_cut_off:
                self.finish = "stop"
        elif usage := payload.get("usage") or (payload.get("x_groq") or {}).get("usage"):
            self.usage = Usage.from_openai(usage)
        for choice in (payload.get("choices") or ())[:1]:
            delta = choice.get("delta")
            if (delta is None or not self._streamed) and choice.get("message") is not None:
                delta, self.whole = choice["message"], True
            if delta and len(delta) == 1 and type(delta.get(CONTENT)) is str:
                self._started = True
                yield CONTENT, delta[CONTENT]  # nearly every chunk of a stream
            elif delta:
                self._started = self._started or any(delta[k] for k in delta if k != "role")
                yield from self._message(delta)
            if logprobs := choice.get("logprobs"):
                self.logprobs += logprobs.get("content") or ()
            if self.whole or choice.get("finish_reason"):
                self._end(payload, choice)

    def _end(self, payload: Json, choice: Json) -> None:
        reason = choice.get("finish_reason") or "stop"
        finish = FINISHES.get(reason.lower(), "stop")
        if choice.get("error"):
            raise upstream_error(choice)
        if finish == "error":
            raise broken(f"ended with the reason '{reason}'")
        if self.finish in (None, "stop"):  # A chunk with the usage may say "stop" after "length".
            self.finish = finish
        self.envelope = {name: payload[name] for name in ENVELOPE_EXTRAS if payload.get(name)}

    def _message(self, message: Json) -> Iterator[tuple[str, str]]:
        for name in self._profile.reasoning_fields:
            if (text := message.get(name)) and isinstance(text, str):
                yield name, text
                break  # Some servers send the same text under two names.
        content = message.get(CONTENT)
        if isinstance(content, list):
            yield from _parts(content)
        elif content:
            yield CONTENT, _text(content)
        for fragment in message.get("tool_calls") or ():
            self.calls.add(fragment, self.whole)
        for name in (*self._profile.opaque_fields, REASONING_ITEMS):
            value = message.get(name)
            if value and not isinstance(value, dict):
                self._opaque[name].append(value)
            elif value and "signature" in str(value):  # It was sent apart from its call.
                self.calls.add({name: value}, whole=False)
        for name in MESSAGE_EXTRAS:
            if value := message.get(name):
                self._extras.append({name: value})


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("text was expected")
    return value


def _parts(parts: list[Json]) -> Iterator[tuple[str, str]]:
    for part in parts:
        thinking = part.get("thinking")
        if isinstance(thinking, list):
            thinking = "".join(inner.get("text") or "" for inner in thinking)
        if thinking:
            yield "parts", _text(thinking)
        elif part.get("text"):
            yield CONTENT, _text(part["text"])


def _joined(values: list[Any]) -> Any:
    """The whole of a value that was streamed in parts."""
    last = values[-1]
    if any(type(value) is not type(last) for value in values):
        return last
    if isinstance(last, dict):
        parts = defaultdict(list)
        for name, part in (item for value in values for item in value.items()):
            parts[name].append(part)
        given = {name: list(filter(None, each)) or each for name, each in parts.items()}
        return {k: _joined(each) if k in _GROWING else each[-1] for k, each in given.items()}
    if isinstance(last, list):
        return [item for value in values for item in value]
    return "".join(values) if isinstance(last, str) else last


def _merged(values: list[Any]) -> Any:
    """Streamed reasoning details share an `index`, and a signature is valid only for their sum."""
    fragments = _joined(values) if isinstance(values[-1], list) else values[-1]
    if not isinstance(fragments, list) or not all(type(each) is dict for each in fragments):
        return fragments
    groups: list[list[Json]] = []
    for fragment in fragments:
        last = groups[-1][-1] if groups else {}
        same = all(last.get(key) == fragment.get(key) for key in ("index", "type"))
        sealed = last.get("data") or last.get("signature")
        if not (groups and same and "index" in fragment) or sealed:
            groups.append([])
        groups[-1].append(fragment)
    return [_joined(group) for group in groups]
