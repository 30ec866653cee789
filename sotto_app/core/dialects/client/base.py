"""The interface of a client dialect, and the request fields that all dialects share.

A dialect is one of the APIs in which clients call Sotto. It turns a request into a `RunRequest`,
and the run's events into a reply, without any I/O. To add one, write a module with a
`ClientDialect` and list it in `registry.py`; its route is then served.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from sotto_app.core import fields
from sotto_app.core.codec import make_storable, normalize_end_user
from sotto_app.core.errors import Problem, RequestError
from sotto_app.core.messages import Json, Message, extract_text, parse_json
from sotto_app.core.outcome import Event, Outcome
from sotto_app.core.plan import PlannedRun, RunRequest
from sotto_app.core.thinking import read_thinking

SOTTO_FIELDS = ("thinking", "skills", "server_tools")
MAX_SKILLS = 100
MAX_METADATA = 64
MAX_SESSION_LENGTH = 200
# Sotto's own, then those of Claude Code, Codex and opencode.
SESSION_HEADERS = ("x-sotto-session", "x-claude-code-session-id", "session-id", "x-session-id")
SKILLS_HEADER = "x-sotto-skills"
KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
MAX_LEFT_OUT = 50
ATTACHED_RESULT = "The result is attached to the next message."
END_OF_STREAM = b"data: [DONE]\n\n"

# All up to the next bracket or comma outside a string. Possessive, so it needs no memory.
_NEXT_MARK = re.compile(r'(?:[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+")*+([\[\]{},])', re.DOTALL)

Headers: TypeAlias = Mapping[str, str]  # by lower-case name


@dataclass(frozen=True, slots=True)
class RequestLimits:
    """The operator's limits on one request."""

    messages: int
    tools: int
    tool_rounds: int
    json_depth: int
    json_values: int


class Encoder(Protocol):
    """Writes the reply to one request, either as a stream or whole."""

    def encode_events(self, events: Sequence[Event]) -> bytes:
        """Return the server-sent events for the next batch. The last batch ends with `Done`.

        The status line waits for the first bytes, so return none for an empty batch. If the run
        failed, end the stream with the dialect's error event.
        """

    def encode_body(self, outcome: Outcome) -> Json:
        """Return the whole reply of a run that did not fail."""


class ClientDialect(Protocol):
    path: str  # the route that starts a run, without its leading slash
    keep_alive: bytes  # sent while a stream has nothing to say

    def parse(self, body: Json, headers: Headers, limits: RequestLimits) -> RunRequest:
        """Check a request and convert it to chat format. Raises RequestError."""

    def encoder(self, run: PlannedRun, body: Json) -> Encoder:
        """Return an encoder for the run, to answer the request that had `body`."""

    def encode_error(self, problem: Problem) -> Json:
        """Return the body of an error reply."""


def read_session(headers: Headers) -> str:
    """Return the session id that the application or the coding agent sent, if any."""
    if len(headers.get(SESSION_HEADERS[0], "")) > MAX_SESSION_LENGTH:
        raise RequestError(f"X-Sotto-Session may have at most {MAX_SESSION_LENGTH} characters.")
    for name in SESSION_HEADERS:
        if 0 < len(value := headers.get(name, "").strip()) <= MAX_SESSION_LENGTH:
            return make_storable(value.encode("latin-1").decode(errors="replace"))
    return ""


def read_skills_header(value: str) -> list[str] | None:
    """Return the skill names in `X-Sotto-Skills`, or None if it leaves the choice to matching."""
    text = value.encode("latin-1").decode(errors="replace")
    names = [name.strip() for name in text.split(",") if name.strip()]
    lowered = [name.lower() for name in names]
    if lowered in ([], ["auto"]):
        return None
    if lowered == ["none"]:
        return []
    if len(names) > MAX_SKILLS or "auto" in lowered or "none" in lowered:
        raise RequestError(
            f"X-Sotto-Skills must be auto, none, or up to {MAX_SKILLS} skill names with commas."
        )
    return names


def read_model(body: Json) -> str:
    model: str = fields.required(body, "model", str)
    if not 0 < len(model) <= 200:
        raise fields.invalid("model", "must have from 1 to 200 characters")
    return model


def read_shared_fields(body: Json, effort: str | None, limits: RequestLimits) -> Json:
    """Return arguments for `RunRequest`. `effort` comes from the dialect's own field for it."""
    model = read_model(body)
    thinking = read_thinking(fields.optional(body, "thinking", dict) or {}, limits.tool_rounds)
    if effort:
        thinking = {"effort": effort} | thinking
    end_user = fields.optional(body, "safety_identifier", str) or ""
    return {
        "model": model,
        "thinking": thinking,
        "streamed": bool(fields.optional(body, "stream", bool)),
        "skills": _read_skills(body.get("skills")),
        "server_tools": _read_server_tools(body.get("server_tools"), limits),
        "end_user": normalize_end_user(fields.optional(body, "user", str) or end_user),
        "metadata": _read_metadata(fields.optional(body, "metadata", dict) or {}),
    }


def is_side_call(request: RunRequest, headers: Headers) -> bool:
    """Recognise a coding agent's housekeeping, such as making a title, by the agent's own marks."""
    if request.tools or request.skills or request.server_tools:
        return False
    if "x-claude-code-session-id" in headers:
        return not request.thinking.get("enabled")
    if "x-opencode-session-id" in headers and request.messages:
        return extract_text(request.messages[0]).startswith("You are a title generator")
    metadata = headers.get("x-codex-turn-metadata")
    if not metadata or not isinstance(turn := parse_json(metadata), dict):
        return False
    return turn.get("thread_source") == "thread_title" or turn.get("request_kind") == "compaction"


def as_side_call(request: RunRequest) -> RunRequest:
    return replace(
        request, thinking={"enabled": False, "samples": 1, "revisions": 0}, is_side_call=True
    )


def describe_left_out(names: Sequence[str]) -> Json:
    """Return the run's details that tell its trace what the model was not given."""
    if not names:
        return {}
    return {"left_out": [make_storable(name[:100]) for name in dict.fromkeys(names)][:MAX_LEFT_OUT]}


def join_parts(parts: list[Json]) -> str | list[Json]:
    """Return plain text as a string, since many servers and chat templates take nothing else."""
    texts = [part["text"] for part in parts if part["type"] == "text"]
    if len(texts) == len(parts):
        return "\n".join(texts)
    return parts


def check_arguments(messages: Sequence[Message], limits: RequestLimits, param: str) -> None:
    """Hold the JSON inside tool calls to the body's limits, which saw it only as strings."""
    texts = [
        (call.get("function") or {}).get("arguments") or ""
        for message in messages
        if "tool_calls" in message
        for call in message["tool_calls"] or ()
    ]
    may_be_wide = sum(map(len, texts)) > limits.json_values
    values = 0
    for text in texts:
        if may_be_wide or text.count("[") + text.count("{") > limits.json_depth:
            depth, count = _measure_json(text, limits)
            values += count
            if depth > limits.json_depth:
                excess = f"nesting deeper than {limits.json_depth} levels (SOTTO_MAX_JSON_DEPTH)"
            elif values > limits.json_values:
                excess = f"more than {limits.json_values:,} values (SOTTO_MAX_JSON_VALUES)"
            else:
                continue
            raise RequestError(f"The JSON in the tool calls' arguments has {excess}.", param=param)


def _measure_json(text: str, limits: RequestLimits) -> tuple[int, int]:
    """Return the depth and number of values of text that need not be valid. Stop at a limit."""
    position = depth = deepest = values = 0
    while depth >= 0 and deepest <= limits.json_depth and values <= limits.json_values:
        if (found := _NEXT_MARK.match(text, position)) is None:
            break
        position = found.end()
        if found[1] in "]}":
            depth -= 1
            continue
        values += 1
        if found[1] != ",":
            depth += 1
            deepest = max(deepest, depth)
    return deepest, values


def _read_skills(given: object) -> list[str] | None:
    if given is None or given == "auto":
        return None
    return fields.require_strings(
        given, "skills", MAX_SKILLS, 'must be "auto" or a list of skill names'
    )


def _read_server_tools(given: object, limits: RequestLimits) -> list[str]:
    names = [] if given is None else given
    return fields.require_strings(names, "server_tools", limits.tools, "must be a list of names")


def _read_metadata(given: Json) -> dict[str, str]:
    """Return the labels to find the run by. They are not sent upstream."""
    if len(given) > MAX_METADATA:
        raise fields.invalid("metadata", f"may have at most {MAX_METADATA} entries")
    labels = {
        name: value if type(value) is str else json.dumps(value) for name, value in given.items()
    }
    if any(len(name) > 64 or len(value) > 512 for name, value in labels.items()):
        raise fields.invalid(
            "metadata", "may have names of 64 characters and values of 512 at most"
        )
    return {make_storable(name): make_storable(value) for name, value in labels.items()}
