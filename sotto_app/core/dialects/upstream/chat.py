"""Chat completions towards an upstream, with the ways in which providers depart from it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from sotto_app.core.dialects.upstream.base import (
    CONTENT,
    END,
    Decoder,
    ModelInput,
    UpstreamDialect,
    UpstreamRequest,
    require_text,
)
from sotto_app.core.errors import broken_reply_error, read_upstream_error
from sotto_app.core.messages import REASONING_ITEMS, Json
from sotto_app.core.plan import Profile
from sotto_app.core.steps import Usage

CHAT_PATH = "/chat/completions"
# Providers invent their own finish reasons. The first pattern found in one says what it means.
FINISH_PATTERNS = (
    (r"error|abort|fail|cancel|time.?out|malformed|insufficient|unavailable|overload", "error"),
    (r"unexpected|missing|disabled", "error"),
    (
        r"filter|safety|sensitive|block|prohibit|recitation|refus|guardrail|spii|toxic"
        r"|armor|escalation|^language$",
        "content_filter",
    ),
    (r"length|max.*tokens|token.?limit|context|truncat|too.many|continuation", "length"),
    (r"^function_call$", "function_call"),
)
MESSAGE_EXTRAS = ("refusal", "annotations", "audio", "images", "function_call")
ENVELOPE_EXTRAS = ("system_fingerprint", "service_tier", "citations")
# The fields whose streamed parts add up. Any other, such as an id, is only repeated.
_GROWING = (*MESSAGE_EXTRAS, "text", "summary", "data", "transcript", "arguments")


class ChatDialect(UpstreamDialect):
    def build(self, given: ModelInput) -> UpstreamRequest:
        return UpstreamRequest(CHAT_PATH, given.body)

    def decoder(self, request: UpstreamRequest, profile: Profile) -> Decoder:
        return ChatDecoder(profile, request.streamed)


class ChatDecoder(Decoder):
    def __init__(self, profile: Profile, streamed: bool) -> None:
        super().__init__(profile)
        self._streamed = streamed
        self._opaque: dict[str, list[Any]] = defaultdict(list)
        self._extras: list[Json] = []
        self._started = False

    def build_opaque(self) -> Json:
        return {name: _merge_details(values) for name, values in self._opaque.items()}

    def build_message_extras(self) -> Json:
        if not self._extras:
            return {}
        return _join_parts(self._extras)

    def read_payload(self, payload: Json) -> Iterator[tuple[str, str]]:
        if payload.get("error") or (not payload.get("choices") and _is_error(payload)):
            raise read_upstream_error(payload)
        if payload is END:  # Some servers give no reason for a reply that is complete.
            if not self.finish and self._started and not self.calls.is_cut_off:
                self.finish = "stop"
        elif usage := payload.get("usage") or (payload.get("x_groq") or {}).get("usage"):
            self._read_usage(usage)
        for choice in (payload.get("choices") or ())[:1]:
            delta = choice.get("delta")
            if (delta is None or not self._streamed) and choice.get("message") is not None:
                delta, self.is_whole = choice["message"], True
            if delta and len(delta) == 1 and type(delta.get(CONTENT)) is str:
                self._started = True
                yield CONTENT, delta[CONTENT]  # nearly every chunk of a stream
            elif delta:
                self._read_envelope(payload)  # Sotto may end the stream before its last chunk.
                self._started = self._started or any(delta[k] for k in delta if k != "role")
                yield from self._read_message(delta)
            if logprobs := choice.get("logprobs"):
                self._read_logprobs(logprobs)
            if usage := choice.get("usage"):
                self._read_usage(usage)
            if self.is_whole or choice.get("finish_reason"):
                self._read_ending(payload, choice)

    def _read_usage(self, counts: object) -> None:
        usage = Usage.from_openai(counts) if isinstance(counts, dict) else Usage()
        if usage.total:  # Some servers fill in zeros where they have not counted.
            self.usage = usage

    def _read_logprobs(self, logprobs: object) -> None:
        entries = logprobs.get("content") if isinstance(logprobs, dict) else None
        if isinstance(entries, list):
            self.logprobs += [e for e in entries if type(e) is dict and type(e.get("token")) is str]

    def _read_ending(self, payload: Json, choice: Json) -> None:
        reason = choice.get("finish_reason") or "stop"
        if reason == "stop":  # OpenRouter says that for a host's reason that it does not know.
            reason = choice.get("native_finish_reason") or reason
        finish = _classify_finish(reason)
        if choice.get("error"):
            raise read_upstream_error(choice)
        if finish == "error":
            raise broken_reply_error(f"ended with the reason '{reason}'")
        if self.finish in (None, "stop"):  # A chunk with the usage may say "stop" after "length".
            self.finish = finish
        self._read_envelope(payload)

    def _read_envelope(self, payload: Json) -> None:
        self.envelope |= {name: payload[name] for name in ENVELOPE_EXTRAS if payload.get(name)}

    def _read_message(self, message: Json) -> Iterator[tuple[str, str]]:
        for name in self.profile.reasoning_fields:
            if (text := message.get(name)) and isinstance(text, str):
                yield name, text
                break  # Some servers send the same text under two names.
        content = message.get(CONTENT)
        if isinstance(content, list):
            yield from _read_parts(content)
        elif content:
            yield CONTENT, require_text(content)
        for fragment in message.get("tool_calls") or ():
            self.calls.add(fragment, self.is_whole)
        for name in (*self.profile.opaque_fields, REASONING_ITEMS):
            value = message.get(name)
            if value and not isinstance(value, dict):
                self._opaque[name].append(value)
            elif value and "signature" in str(value):  # It was sent apart from its call.
                self.calls.add({name: value}, whole=False)
        for name in MESSAGE_EXTRAS:
            if value := message.get(name):
                self._extras.append({name: value})


def _is_error(payload: Json) -> bool:
    """Tell whether a payload with neither choices nor `error` is an error all the same."""
    if payload.get("object") == "error" or payload.get("type") == "error":
        return True
    status = payload.get("base_resp")
    if isinstance(status, dict) and status.get("status_code"):
        return True
    return isinstance(payload.get("message"), str) or any(
        map(payload.get, ("detail", "errors", "msg"))
    )


@lru_cache
def _classify_finish(reason: str) -> str:
    found = (finish for pattern, finish in FINISH_PATTERNS if re.search(pattern, reason, re.I))
    return next(found, "stop")


def _read_parts(parts: list[Json]) -> Iterator[tuple[str, str]]:
    for part in parts:
        thinking = part.get("thinking")
        if isinstance(thinking, list):
            thinking = "".join(inner.get("text") or "" for inner in thinking)
        if thinking:
            yield "parts", require_text(thinking)
        elif part.get("text"):
            yield CONTENT, require_text(part["text"])


def _join_parts(values: list[Any]) -> Any:
    """Return the whole of a value that was streamed in parts."""
    last = values[-1]
    if any(type(value) is not type(last) for value in values):
        return last
    if isinstance(last, dict):
        parts = defaultdict(list)
        for name, part in (item for value in values for item in value.items()):
            parts[name].append(part)
        given = {name: list(filter(None, each)) or each for name, each in parts.items()}
        return {k: _join_parts(each) if k in _GROWING else each[-1] for k, each in given.items()}
    if isinstance(last, list):
        return [item for value in values for item in value]
    if isinstance(last, str):
        return "".join(values)
    return last


def _merge_details(values: list[Any]) -> Any:
    """Join the reasoning details that share an `index`: a signature is valid only for their sum."""
    fragments = _join_parts(values) if isinstance(values[-1], list) else values[-1]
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
    return [_join_parts(group) for group in groups]
