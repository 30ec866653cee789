"""What an upstream dialect is: it writes a model call in one provider API, and reads the reply."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from sotto_app.core.actions import CallOptions, CallSpec
from sotto_app.core.errors import broken_reply_error
from sotto_app.core.messages import Json, Message, parse_json, strip_native
from sotto_app.core.plan import Plan, Profile
from sotto_app.core.steps import Usage
from sotto_app.core.turns import Call

END: Json = {"end": "[DONE]"}  # the payload that stands for a stream's closing line
ANTHROPIC_VERSION = {"anthropic-version": "2023-06-01"}
CONTENT = "content"
HOSTED_CALL = "hosted call"  # the source of an empty delta, which marks where such a call ended


@dataclass(frozen=True, slots=True)
class ModelInput:
    """One model call, before it is written in a dialect."""

    body: Json  # in the terms of chat completions, which is how Sotto holds messages and tools
    is_reasoning: bool  # the model's own reasoning will be on
    plan: Plan
    call: CallSpec
    options: CallOptions
    profile: Profile


@dataclass(frozen=True)
class UpstreamRequest:
    path: str
    body: Json
    headers: Mapping[str, str] | None = None

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @cached_property
    def content(self) -> bytes:
        """Return the body as JSON, which is priced, sent and given a checksum."""
        from sotto_app.core import codec  # The library never asks for this, and has no orjson.

        return codec.dumps(self.body)


class UpstreamDialect(Protocol):
    def restore(self, message: Message) -> Message:
        """Return a client's message as this dialect wants it, before Sotto adds to it."""
        return strip_native(message)

    def build(self, given: ModelInput) -> UpstreamRequest:
        """Write the request to send."""

    def decoder(self, request: UpstreamRequest, profile: Profile) -> "Decoder":
        """Return a new decoder for the reply to this request."""


class Delta(NamedTuple):
    source: str  # CONTENT, HOSTED_CALL, or else the field in which reasoning came
    text: str


class Decoder:
    """Reads one reply, whole or streamed. Text is handed on; all else is kept until the end.

    A dialect's subclass has `read_payload`, which also sets the attributes below.
    """

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.is_whole = False  # the reply came as one body, not as chunks
        self.has_content = False  # more than the opening of a stream has come
        self.finish: str | None = None  # stop, length or content_filter, once the reply has ended
        self.usage: Usage | None = None
        self.calls = CallAssembler(profile.opaque_fields)
        self.hosted_calls: list[Json] = []
        self.envelope: Json = {}  # system_fingerprint and the like
        self.logprobs: list[Json] = []

    def read_payload(self, payload: Json) -> Iterator[tuple[str, str]]:
        """Yield the source and text of each delta in a body or a chunk, or raise UpstreamError."""
        raise NotImplementedError

    def build_opaque(self) -> Json:
        """Return the message fields that the provider wants back with this reply's tool calls."""
        return {}

    def build_message_extras(self) -> Json:
        """Return the message fields that the client gets beside text and tool calls."""
        return {}

    def build_native(self) -> Json:
        """Return the whole reply as the upstream gave it, for a client of the same API."""
        return {}

    def decode(self, payloads: Sequence[Json]) -> list[Delta]:
        """Join neighbouring texts, so that later work is done for each read, not each token."""
        deltas: list[Delta] = []
        source, texts = CONTENT, list[str]()
        try:
            for payload in payloads:
                for next_source, text in self.read_payload(payload):
                    if next_source != source:
                        deltas.append(Delta(source, "".join(texts)))
                        source, texts = next_source, []
                    texts.append(text)
            deltas.append(Delta(source, "".join(texts)))
        except (AttributeError, LookupError, TypeError) as error:
            raise broken_reply_error("is not in its API's format") from error
        return deltas


def require_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("text was expected")
    return value


@dataclass(slots=True)
class _Draft:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: Json = field(default_factory=dict)
    custom: bool = False

    @property
    def is_finished(self) -> bool:
        closes = bool(self.arguments) and self.arguments[-1].rstrip()[-1:] in ("}", "")
        return closes and parse_json("".join(self.arguments)) is not None


class CallAssembler:
    """Joins tool calls from fragments, whose `index` or `id` may be missing, reused or changed."""

    def __init__(self, opaque_fields: Sequence[str]) -> None:
        self._opaque_fields = opaque_fields
        self._drafts: list[_Draft] = []
        self._by_index: dict[object, _Draft] = {}
        self._by_id: dict[str, _Draft] = {}
        self._stray: Json = {}  # a signature that came by itself, which is the first call's

    @property
    def is_cut_off(self) -> bool:
        return any(d.arguments and not (d.custom or d.is_finished) for d in self._drafts)

    def add(self, fragment: Json, whole: bool) -> None:
        described = fragment.get("function") or fragment.get("custom") or {}
        id, name = str(fragment.get("id") or ""), str(described.get("name") or "")
        given = described.get("arguments") or described.get("input") or ""
        arguments = given if type(given) is str else json.dumps(given)
        index = fragment.get("index")
        opaque = {key: fragment[key] for key in self._opaque_fields if fragment.get(key)}
        if (index is None or index not in self._by_index) and not (id or name or arguments):
            self._stray |= opaque
            return
        draft = None if whole else self._find_draft(index, id, name, arguments)
        if draft is None:
            draft = _Draft(custom=not fragment.get("function") and bool(fragment.get("custom")))
            self._drafts.append(draft)
        elif arguments.startswith("{") and not draft.custom and draft.is_finished:
            draft.arguments = []  # They are sent again, or what came first was a placeholder.
        self._by_index[index] = self._by_id[id] = draft
        draft.id = draft.id or id
        draft.name = name if name.startswith(draft.name) else draft.name + name
        if arguments:
            draft.arguments.append(arguments)
        draft.opaque |= opaque

    def _find_draft(self, index: object, id: str, name: str, arguments: str) -> _Draft | None:
        """Return the call that a fragment belongs to, or None if it starts another."""
        last = self._drafts[-1] if self._drafts else None
        draft = self._by_id.get(id, last) if index is None and id else self._by_index.get(index)
        if draft is None:
            may_be_last = index is None or not (id or name or (last and last.is_finished))
            draft = last if may_be_last else None
        if draft is None or not (name and draft.name):
            return draft
        if id and draft.id and id != draft.id:
            return None
        if not (arguments.lstrip().startswith("{") or name != draft.name) or not draft.is_finished:
            return draft
        repeats = id and name == draft.name and "".join(draft.arguments) in (arguments, "{}")
        return draft if repeats else None

    def build_calls(self, id_prefix: str) -> list[Call]:
        """Return each call with an id of its own, and with arguments even if it came with none."""
        calls: dict[str, Call] = {}
        for number, draft in enumerate(each for each in self._drafts if each.name):
            id = draft.id if draft.id and draft.id not in calls else f"{id_prefix}{number}"
            arguments = "".join(draft.arguments)
            if not draft.custom:
                arguments = _repair_arguments(arguments)
            name = draft.name.partition("<|")[0] or draft.name  # Harmony's next token may stick.
            opaque = draft.opaque if calls else self._stray | draft.opaque
            calls[id] = Call(id, name, arguments, opaque=opaque, custom=draft.custom)
        return list(calls.values())


def _repair_arguments(arguments: str) -> str:
    """Return an object for arguments that are missing, or that were encoded twice."""
    if arguments.strip() in ("", "null"):
        return "{}"
    if arguments.startswith('"'):
        inner = parse_json(arguments)
        if isinstance(inner, str) and isinstance(parse_json(inner), dict):
            return inner
    return arguments
