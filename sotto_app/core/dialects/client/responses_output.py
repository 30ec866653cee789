"""The output of the Responses API: ids, items, the response object and its stream."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from time import time
from typing import Protocol
from uuid import UUID

from sotto_app.core import codec
from sotto_app.core.dialects.client.base import END_OF_STREAM
from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json, parse_json
from sotto_app.core.outcome import (
    AnswerDelta,
    Choice,
    Done,
    Event,
    HostedCall,
    Outcome,
    ThinkingDelta,
)
from sotto_app.core.plan import Plan, PlannedRun
from sotto_app.core.steps import ApprovalStep, Step, ToolCallStep, ToolResultStep, Usage

INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
MAX_RESULT_CHARACTERS = 2000  # Every poll repeats the output. The trace has each result whole.

# What a response reports where its request said nothing. The protocol wants every field present.
SAMPLING = {
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_logprobs": 0,
    "parallel_tool_calls": True,
    "user": None,
}
UNSET = {
    **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
    **dict.fromkeys(("previous_response_id", "max_tool_calls")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier")),
    "background": False,
    "service_tier": "default",
    "tool_choice": "auto",
    "truncation": "disabled",
}

# Each id holds its run's id, so no table maps them.
_RESPONSE = re.compile(r"resp_([0-9a-f]{32})")
_OUTPUT_ITEM = re.compile(r"(?:rs|msg|fc|mcp|hc)_([0-9a-f]{32})_\d{1,9}")
_PREFIXES: dict[type, str] = {ThinkingDelta: "rs", AnswerDelta: "msg"}

# For each kind of part: the name of its events, the field with its text, and their other fields.
_TEXT_EVENTS: dict[str, tuple[str, str, Json]] = {
    "summary_text": ("response.reasoning_summary_text", "text", {}),
    "output_text": ("response.output_text", "text", {"logprobs": []}),
    "refusal": ("response.refusal", "refusal", {}),
}
# For each kind of item with parts: the field that lists them, and the name of their events.
_PART_EVENTS = {
    "reasoning": ("summary", "response.reasoning_summary_part"),
    "message": ("content", "response.content_part"),
}
# For each kind of call: the field with its text, and the name of its events.
_CALL_EVENTS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class RunRecord(Protocol):
    """A planned run, or the row of a stored run."""

    @property
    def id(self) -> UUID: ...
    @property
    def created_at(self) -> datetime: ...
    @property
    def metadata(self) -> dict[str, str]: ...
    @property
    def details(self) -> Json: ...


def format_response_id(run_id: UUID) -> str:
    return f"resp_{run_id.hex}"


def format_item_id(prefix: str, run_id: UUID, number: int | str) -> str:
    return f"{prefix}_{run_id.hex}_{number}"


def parse_response_id(id: str) -> UUID | None:
    if found := _RESPONSE.fullmatch(id):
        return UUID(found[1])
    return None


def parse_item_id(id: object) -> UUID | None:
    if found := _OUTPUT_ITEM.fullmatch(str(id)):
        return UUID(found[1])
    return None


def build_reasoning_item(id: str, text: str) -> Json:
    return {"id": id, "type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def build_message_item(id: str, text: str, choice: Choice | None = None) -> Json:
    """Pass `choice` for the reply's last message, which carries citations and any refusal."""
    part: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    content, status = [part], "completed"
    if choice:
        part["annotations"] = _read_citations(choice.extras.get("annotations"))
        part["logprobs"] = (choice.logprobs or {}).get("content") or []
        if refusal := choice.extras.get("refusal"):
            content = [part] if text else []
            content.append({"type": "refusal", "refusal": str(refusal)})
        status = _get_status(choice)
    return {"id": id, "type": "message", "role": "assistant", "status": status, "content": content}


def build_call_item(id: str, call: Json, aliases: dict[str, Json]) -> Json:
    declared = _describe_call(call["function"], aliases)
    return {"id": id, "status": "completed", "call_id": call["id"], **declared}


def _describe_call(function: Json, aliases: dict[str, Json]) -> Json:
    """Return the item fields for a call, in the form in which the client declared its tool."""
    alias = aliases.get(function["name"]) or {"type": "function_call", "name": function["name"]}
    if alias["type"] == "function_call":
        return alias | {"arguments": function["arguments"]}
    parsed = parse_json(function["arguments"])
    if alias["type"] == "tool_search_call":
        return alias | {"arguments": parsed or {}}
    text = parsed.get("input") if isinstance(parsed, dict) else None
    return alias | {"input": text if isinstance(text, str) else function["arguments"]}


def build_call_items(run: RunRecord, choice: Choice) -> list[Json]:
    calls = [
        build_call_item(
            format_item_id("fc", run.id, number), call.as_openai(), run.details["aliases"]
        )
        for number, call in enumerate(choice.calls)
    ]
    if calls:  # If the reply was cut off, it was so in its last call.
        calls[-1]["status"] = _get_status(choice)
    return calls


def build_hosted_items(run_id: UUID, choice: Choice) -> list[Json]:
    return [c | {"id": format_item_id("hc", run_id, n)} for n, c in enumerate(choice.hosted_calls)]


def has_message(choice: Choice) -> bool:
    """Count a finished reply that says nothing as a message, since clients look for one."""
    silent = not choice.calls and choice.finish not in INCOMPLETE
    return bool(choice.content or "refusal" in choice.extras or silent)


def build_output(run: RunRecord, outcome: Outcome, with_reasoning: bool = True) -> list[Json]:
    items = []
    for choice in outcome.choices:
        if with_reasoning and choice.thinking:
            items.append(build_reasoning_item(format_item_id("rs", run.id, 0), choice.reasoning))
        items += build_hosted_items(run.id, choice)
        if has_message(choice):
            items.append(
                build_message_item(format_item_id("msg", run.id, 0), choice.content, choice)
            )
        items += build_call_items(run, choice)
    return items


class StepItems:
    """The items that a background run shows as it goes: its thinking and its own tool calls."""

    def __init__(self, run_id: UUID, plan: Plan, with_reasoning: bool) -> None:
        self._run_id, self._shown = run_id, with_reasoning
        # Which sample's thinking counts is known only at the end.
        self.has_thinking = self._shown and not plan.thinking.has_drafts
        self._arguments: dict[str, str] = {}
        self._count = 0

    def convert(self, steps: Iterable[Step]) -> Iterator[Json]:
        """Yield the items for the run's next steps, which must come in order."""
        for step in steps:
            self._count += 1
            if step.type == "thinking" and self.has_thinking:
                yield build_reasoning_item(
                    format_item_id("rs", self._run_id, self._count), step.text
                )
            elif isinstance(step, ToolCallStep):
                self._arguments[step.call_id] = step.text
            elif isinstance(step, ApprovalStep) and step.arguments:
                self._arguments[step.call_id] = step.arguments
            elif isinstance(step, ToolResultStep):
                id = format_item_id("mcp", self._run_id, self._count)
                yield _build_server_call_item(id, step, self._arguments[step.call_id], self._shown)


def _build_server_call_item(
    id: str, result: ToolResultStep, arguments: str, with_result: bool
) -> Json:
    """Return an `mcp_call`, the protocol's item for a call that the server made itself.

    A key that sees no reasoning sees no results either, since a tool may read a skill's files.
    """
    return {
        "id": id,
        "type": "mcp_call",
        "status": "failed" if result.failed else "completed",
        "server_label": "sotto",
        "name": result.name,
        "arguments": arguments,
        "output": result.text[:MAX_RESULT_CHARACTERS] if with_result else None,
    }


def _get_status(choice: Choice) -> str:
    return "incomplete" if choice.finish in INCOMPLETE else "completed"


def _read_citations(annotations: object) -> list[Json]:
    listed = annotations if isinstance(annotations, list) else []
    cited = (each.get("url_citation") for each in listed if isinstance(each, dict))
    return [{**each, "type": "url_citation"} for each in cited if isinstance(each, dict)]


def start_response(run: RunRecord, plan: Plan, instructions: str | None) -> Json:
    """Return the response object as it is before any output."""
    parameters = plan.parameters
    effort = "none" if plan.strategy == "off" else plan.thinking.resolved_effort()
    return {
        "id": format_response_id(run.id),
        "object": "response",
        "created_at": int(run.created_at.timestamp()),
        "status": "in_progress",
        "model": plan.model,
        "output": [],
        "instructions": instructions,
        "max_output_tokens": parameters.get("max_completion_tokens"),
        "metadata": run.metadata,
        "reasoning": {"effort": effort, "summary": run.details["summary"]},
        "store": run.details["store"],
        "text": _describe_text(parameters),
        "tools": [_describe_tool(tool["function"]) for tool in plan.client_tools]
        + plan.hosted.get("tools", []),
        **{name: parameters.get(name, default) for name, default in SAMPLING.items()},
        **UNSET,
        **run.details["echoed"],
    }


def finish_response(
    head: Json, output: list[Json], outcome: Outcome, at: float | None = None
) -> Json:
    """Return the final response object. A reply that asks for an approval counts as complete."""
    response = head | {"output": output, "usage": describe_usage(outcome.usage)}
    if problem := outcome.problem:
        usual = "rate_limit_exceeded" if problem.status == 429 else "server_error"
        error = {"code": problem.code or usual, "message": problem.message}
        return response | {"status": "failed", "error": error}
    if outcome.status == "cancelled":
        return response | {"status": "cancelled"}
    if reason := INCOMPLETE.get(outcome.choices[0].finish):
        return response | {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return response | {"status": "completed", "completed_at": int(at or time())}


def describe_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {
            "cached_tokens": usage.cached,
            "cache_write_tokens": usage.cache_write,
        },
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.total,
    }


def _describe_tool(function: Json) -> Json:
    return {"type": "function", "description": None, "strict": None, **function}


def _describe_text(parameters: Json) -> Json:
    given = parameters.get("response_format") or {"type": "text"}
    shape = given.get("json_schema")
    text = {"format": {"type": given["type"]}}
    if shape:
        text["format"] |= {"description": None, "strict": False} | shape
    if "verbosity" in parameters:
        text["verbosity"] = parameters["verbosity"]
    return text


class EventWriter:
    """Numbers and buffers a stream's events. Events up to `starting_after` are only counted."""

    def __init__(self, starting_after: int = -1) -> None:
        self.output: list[Json] = []  # the items that are done
        self._starting_after = starting_after
        self._number = -1
        self._frames: list[bytes] = []
        self._delta_start = b""

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def _write_event(self, kind: str, body: Json) -> None:
        self._number += 1
        if self._number > self._starting_after:
            data = codec.dumps({"type": kind, "sequence_number": self._number, **body})
            self._frames.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def start(self, head: Json) -> None:
        if head["background"]:
            self._write_event("response.created", {"response": head | {"status": "queued"}})
            self._write_event("response.queued", {"response": head | {"status": "queued"}})
        else:
            self._write_event("response.created", {"response": head})
        self._write_event("response.in_progress", {"response": head})

    def finish(self, response: Json) -> None:
        """End the stream. The protocol has no event for cancelling, so use `incomplete`."""
        status = response["status"].replace("cancelled", "incomplete")
        self._write_event(f"response.{status}", {"response": response})
        self._frames.append(END_OF_STREAM)

    def write_error(self, problem: Problem) -> None:
        """Write the event on which SDKs raise. Some read its fields nested, and some flat."""
        error = problem.as_openai_error()["error"]
        error["code"] = error["code"] or error["type"]
        flat = {name: error[name] for name in ("code", "message", "param")}
        self._write_event("error", flat | {"error": error})

    def interrupt(self, problem: Problem) -> None:
        """Report an error of the connection, not of the run.

        The event repeats the client's last number, so that `starting_after` skips nothing.
        """
        self._number = self._starting_after = max(self._number, self._starting_after) - 1
        self.write_error(problem)

    def open(self, item: Json) -> None:
        """Begin a message or reasoning whose first part's text will come through `write`."""
        self._add(item)
        self._open_part(item, 0)

    def write(self, text: str) -> None:
        """Write a text delta. This runs for every chunk, so the fixed part is encoded ahead."""
        self._number += 1
        if self._number > self._starting_after:
            parts = (self._delta_start, codec.dumps(text), self._number)
            self._frames.append(b'%b,"delta":%b,"sequence_number":%d}\n\n' % parts)

    def close(self, item: Json) -> None:
        self._close_part(item, 0)
        self._write_parts(item, 1)
        self._mark_done(item)

    def write_item(self, item: Json) -> None:
        self._add(item)
        if item["type"] in _PART_EVENTS:
            self._write_parts(item, 0)
        elif item["type"] in _CALL_EVENTS:
            place, (field, name) = self._locate(item), _CALL_EVENTS[item["type"]]
            self._write_event(f"{name}.delta", place | {"delta": item[field]})
            self._write_event(f"{name}.done", place | {key: item[key] for key in ("name", field)})
        self._mark_done(item)

    def _locate(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self.output)}

    def _add(self, item: Json) -> None:
        empty: Json = {"status": "in_progress"} if "status" in item else {}
        if item["type"] in _PART_EVENTS:
            empty[_PART_EVENTS[item["type"]][0]] = []
        elif item["type"] in _CALL_EVENTS:
            empty[_CALL_EVENTS[item["type"]][0]] = ""
        body = {"output_index": len(self.output), "item": item | empty}
        self._write_event("response.output_item.added", body)

    def _mark_done(self, item: Json) -> None:
        body = {"output_index": len(self.output), "item": item}
        self._write_event("response.output_item.done", body)
        self.output.append(item)

    def _write_parts(self, item: Json, start: int) -> None:
        parts = item[_PART_EVENTS[item["type"]][0]]
        for index, part in enumerate(parts[start:], start):
            self._open_part(item, index)
            self.write(part[_TEXT_EVENTS[part["type"]][1]])
            self._close_part(item, index)

    def _find_part(self, item: Json, index: int) -> tuple[Json, Json, str]:
        """Return the part, the fields that say where it is, and the name of its events."""
        listed_in, name = _PART_EVENTS[item["type"]]
        return item[listed_in][index], self._locate(item) | {f"{listed_in}_index": index}, name

    def _open_part(self, item: Json, index: int) -> None:
        part, place, name = self._find_part(item, index)
        text_name, field, others = _TEXT_EVENTS[part["type"]]
        self._write_event(f"{name}.added", place | {"part": part | others | {field: ""}})
        kind = f"{text_name}.delta"
        unclosed = codec.dumps({"type": kind, **place, **others})[:-1]
        self._delta_start = b"event: %b\ndata: %b" % (kind.encode(), unclosed)

    def _close_part(self, item: Json, index: int) -> None:
        part, place, name = self._find_part(item, index)
        text_name, field, others = _TEXT_EVENTS[part["type"]]
        for number, annotation in enumerate(part.get("annotations", ())):
            added = {"annotation_index": number, "annotation": annotation}
            self._write_event(f"{text_name}.annotation.added", place | added)
        self._write_event(f"{text_name}.done", place | {key: part[key] for key in (field, *others)})
        self._write_event(f"{name}.done", place | {"part": part})


class ResponsesEncoder:
    """Writes a foreground run's reply.

    A stream has one item open at a time. A change between thinking and answer begins the next.
    """

    def __init__(self, run: PlannedRun, head: Json) -> None:
        self._run, self._head = run, head
        self._writer = EventWriter()
        self._has_started = False
        self._counts: Counter[str] = Counter()
        self._open: type | None = None  # the type of the events that fill the open item
        self._id = ""
        self._texts: list[str] = []

    def encode_body(self, outcome: Outcome) -> Json:
        return finish_response(self._head, build_output(self._run, outcome), outcome)

    def encode_events(self, events: Sequence[Event]) -> bytes:
        if not events:
            return b""
        if not self._has_started:
            self._has_started = True
            self._writer.start(self._head)
        for event in events:
            if isinstance(event, ThinkingDelta | AnswerDelta):
                if type(event) is not self._open:
                    self._begin(type(event))
                self._texts.append(event.text)
                self._writer.write(event.text)
            elif isinstance(event, HostedCall):
                self._close_open_item()
                self._writer.write_item(event.item | {"id": self._take_id("hc")})
        if isinstance(done := events[-1], Done):
            self._end(done.outcome)
        return self._writer.take()

    def _take_id(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return format_item_id(prefix, self._run.id, self._counts[prefix] - 1)

    def _build_open_item(self, choice: Choice | None = None) -> Json:
        text = "".join(self._texts)
        if self._open is ThinkingDelta:
            return build_reasoning_item(self._id, text)
        return build_message_item(self._id, text, choice)

    def _close_open_item(self) -> None:
        if self._open:
            self._writer.close(self._build_open_item())
        self._open = None

    def _begin(self, kind: type) -> None:
        self._close_open_item()
        self._open, self._id, self._texts = kind, self._take_id(_PREFIXES[kind]), []
        self._writer.open(self._build_open_item())

    def _end(self, outcome: Outcome) -> None:
        if outcome.problem:
            self._fail(outcome.problem)
        else:
            self._write_last_items(outcome.choices[0])
        self._writer.finish(finish_response(self._head, self._writer.output, outcome))

    def _write_last_items(self, choice: Choice) -> None:
        if self._open:
            self._writer.close(self._build_open_item(choice))
        unsaid = "refusal" in choice.extras or not self._counts["msg"]
        if self._open is not AnswerDelta and unsaid and has_message(choice):
            self._writer.write_item(build_message_item(self._take_id("msg"), "", choice))
        for item in build_call_items(self._run, choice):
            self._writer.write_item(item)

    def _fail(self, problem: Problem) -> None:
        if self._open:
            self._writer.close(self._build_open_item() | {"status": "incomplete"})
        self._writer.write_error(problem)
