"""Reading chat bodies and chunks. Text is handed on; all else is kept until the reply ends."""

from collections.abc import Iterator
from typing import Any

from sotto_app.core.incoming.failures import broken, upstream_error
from sotto_app.core.incoming.tool_calls import CallAssembler
from sotto_app.core.messages import Json
from sotto_app.core.outgoing.replay import REASONING_ITEMS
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


class Payloads:
    def __init__(self, profile: Profile) -> None:
        self.whole = False  # the reply came as one body, not as chunks
        self.finish: str | None = None
        self.usage: Usage | None = None
        self.calls = CallAssembler(profile.opaque_fields)
        self.opaque: Json = {}
        self.message: Json = {}
        self.envelope: Json = {}
        self.logprobs: list[Json] = []
        self._profile = profile
        self._started = False

    def read(self, payload: Json) -> Iterator[tuple[str, str]]:
        """Yields each text with its source: `content`, or the place where reasoning came."""
        if payload.get("error") or payload.get("object") == "error":
            raise upstream_error(payload)
        if payload is END:
            self.finish = self.finish or ("stop" if self._started else None)
        elif usage := payload.get("usage") or (payload.get("x_groq") or {}).get("usage"):
            self.usage = Usage.from_openai(usage)
        for choice in (payload.get("choices") or ())[:1]:
            self._started = True
            delta = choice.get("delta")
            if delta is None and (delta := choice.get("message")) is not None:
                self.whole = True
            if delta and len(delta) == 1 and type(delta.get(CONTENT)) is str:
                yield CONTENT, delta[CONTENT]  # nearly every chunk of a stream
            elif delta:
                yield from self._message(delta)
            if logprobs := choice.get("logprobs"):
                self.logprobs += logprobs.get("content") or ()
            if self.whole or choice.get("finish_reason"):
                self._end(payload, choice)

    def _end(self, payload: Json, choice: Json) -> None:
        reason = choice.get("finish_reason") or "stop"
        self.finish = FINISHES.get(reason.lower(), "stop")
        if choice.get("error"):
            raise upstream_error(choice)
        if self.finish == "error":
            raise broken(f"ended with the reason '{reason}'")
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
                self.opaque[name] = _with_fragments(self.opaque.get(name), value)
            elif value and "signature" in str(value):  # It was sent apart from its call.
                self.calls.add({name: value}, whole=False)
        for name in MESSAGE_EXTRAS:
            if value := message.get(name):
                self.message[name] = _extended(self.message.get(name), value)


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


def _extended(known: Any, more: Any) -> Any:
    if isinstance(known, dict) and isinstance(more, dict):
        return known | {name: _extended(known.get(name), value) for name, value in more.items()}
    grows = isinstance(known, str | list) and type(known) is type(more)
    return known + more if grows else more


def _with_fragments(known: Any, more: Any) -> Any:
    """Streamed reasoning details share an `index`, and a signature is valid only for their sum."""
    if not isinstance(more, list):
        return more
    merged: list[Json] = known or []
    for fragment in more:
        last = merged[-1] if merged else {}
        same = all(last.get(key) == fragment.get(key) for key in ("index", "type"))
        if same and "index" in fragment and not (last.get("data") or last.get("signature")):
            texts = {
                k: last[k] + fragment[k]
                for k in ("text", "summary")
                if last.get(k) and fragment.get(k)
            }
            last |= {name: value for name, value in fragment.items() if value} | texts
        else:
            merged.append(dict(fragment))
    return merged
