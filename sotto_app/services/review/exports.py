"""Runs as JSON, and as a file that is made a few runs at a time, so its size takes no memory."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from django.db.models import QuerySet

from sotto_app.core import codec
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json, Message, extract_last_user_text, strip_native
from sotto_app.core.steps import ModelCallStep, NoticeStep, Step, ToolStep
from sotto_app.core.turns import Turn, join_thinking, read_reply_turns
from sotto_app.models import Run
from sotto_app.services.review.search import Filters, find_batches, load_in_order
from sotto_app.services.review.timeline import find_effective_settings
from sotto_app.services.runs import embeddings
from sotto_app.services.traces.serialization import (
    RunDeleted,
    load_messages,
    load_steps,
    read_step,
    write_step_data,
)

# The rest of a step's data can hold the provider's form of the thinking, or quote a skill.
DATA_WITHOUT_REASONING = frozenset(
    ("purpose", "finish", "usage", "started", "seconds", "failed", "approved", "status", "kind")
)

BATCH = 50
CHUNK_BYTES = 2**18
MAX_CELL_LENGTH = 32_000  # Excel's limit is 32,767.
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")

COLUMNS = (
    *("id", "created_at", "status", "model", "strategy", "key", "end_user", "metadata", "skills"),
    *("tools", "request", "thinking", "answer", "error", "prompt_tokens", "completion_tokens"),
    *("reasoning_tokens", "cost", "duration_ms", "score", "notes", "judge_scores"),
)


def serialize_steps(run: Run, hide_reasoning: bool = False) -> list[Json]:
    rows = (row for row in run.steps.all() if not (hide_reasoning and row.type == "thinking"))
    return [_serialize_step(row.position, read_step(row), hide_reasoning) for row in rows]


def _serialize_step(position: int, step: Step, hide_reasoning: bool) -> Json:
    described = {"position": position, "branch": step.branch, **step.as_dict()}
    data = write_step_data(step)
    data.pop("request_digest", None)
    if isinstance(step, ToolStep):
        described["call_id"] = step.call_id
    if isinstance(step, ModelCallStep):
        data["usage"] = step.usage.as_openai()
    if hide_reasoning:
        data = {name: value for name, value in data.items() if name in DATA_WITHOUT_REASONING}
        if step.type == "tool_result":
            described["result"] = ""  # A server-side tool may have read a skill's files.
    return described | {"data": data}


def serialize_judge_scores(run: Run) -> list[Json]:
    names = ("judge_version", "status", "score", "reason")
    return [
        {"judge": each.judge.name} | {name: getattr(each, name) for name in names}
        for each in run.judge_scores.all()
    ]


class Format(NamedTuple):
    title: str
    file_name: str
    content_type: str
    line: Callable[[Run], bytes]
    head: bytes = b""


def export(visible: QuerySet[Run], filters: Filters, format: Format) -> Iterator[bytes]:
    """Yield the file in chunks. No query is left open while a slow reader waits."""
    runs = visible.select_related("key", "last_message", "setup")
    runs = runs.prefetch_related("skills", "steps", "ratings", "judge_scores__judge")
    chunk = bytearray(format.head)
    for ids in find_batches(visible, filters, BATCH):
        for run in load_in_order(runs, ids):
            with suppress(RunDeleted):
                chunk += format.line(run)
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def _load_request(run: Run) -> list[Message]:
    last = run.last_message
    messages = [last.body] if last and last.parent_id is None else load_messages(run)
    return list(map(strip_native, messages))


def _encode_trace(run: Run) -> bytes:
    plain = ("id", "status", "error", "origin", "model", "strategy", "end_user", "metadata")
    trace = {name: getattr(run, name) for name in (*plain, "conversation", "cost", "duration_ms")}
    settings = find_effective_settings(run, load_steps(run))
    thinking = {
        name: None if name in settings.ignored else value
        for name, value in run.plan["thinking"].items()
    }
    trace |= {
        "id": str(run.id),
        "conversation": str(run.conversation),
        "session": run.session,
        "created_at": run.created_at.isoformat(),
        "key": run.key_id,
        "usage": run.usage.as_openai(),
        "thinking": thinking,
        "parameters": settings.parameters,
        "ignored": settings.ignored,
        "skills": run.plan.get("skills", []),
        "tools": _get_tools(run),
        "messages": _load_request(run),
        "steps": serialize_steps(run),
        "ratings": [
            {"source": each.source, "author": each.author, "score": each.score, "note": each.note}
            for each in run.ratings.all()
        ],
        "judge_scores": serialize_judge_scores(run),
    }
    return codec.dumps(trace) + b"\n"


def _get_tools(run: Run) -> list[Json]:
    if not run.setup:
        return []
    return list(run.setup.body.get("tools", ()))


def _encode_chat(run: Run) -> bytes:
    """Return a line for fine-tuning, or nothing for a run that gave no reply."""
    if run.status != Run.Status.COMPLETED or run.origin == embeddings.ORIGIN:
        return b""
    replies = list(_build_replies(_read_chosen_turns(load_steps(run))))
    if not replies:
        return b""
    tools = {"tools": _get_tools(run)} if _get_tools(run) else {}
    return codec.dumps({"messages": _load_request(run) + replies, **tools}) + b"\n"


def _read_chosen_turns(steps: list[Step]) -> list[Turn]:
    chosen = (step.sample for step in steps if isinstance(step, NoticeStep))
    return read_reply_turns(steps, next(filter(None, chosen), 0))


def _build_replies(turns: list[Turn]) -> Iterator[Message]:
    """Yield the turns as messages. A turn that only thought joins the reply that it led to."""
    unspoken: list[Turn] = []
    for turn in turns:
        unspoken.append(turn)
        if turn.text or turn.calls:
            reply: Message = {"role": "assistant", "content": turn.text or None}
            if thinking := join_thinking(unspoken):
                reply["reasoning_content"] = thinking
            if turn.calls:
                reply["tool_calls"] = [
                    replace(call, arguments=call.approved_arguments).as_openai()
                    for call in turn.calls
                ]
            yield reply
            for call in turn.calls:
                if call.result:
                    yield {"role": "tool", "tool_call_id": call.id, "content": call.result.text}
            unspoken = []


def _encode_row(run: Run) -> bytes:
    turns, ratings = _read_chosen_turns(load_steps(run)), run.ratings.all()
    last = [run.last_message.body] if run.last_message else []
    messages = last if last and last[0]["role"] == "user" else load_messages(run)
    scores = [each.score for each in ratings if each.score]
    cells = {
        "created_at": run.created_at.isoformat(timespec="seconds"),
        "key": run.key.name if run.key else "",
        "metadata": codec.dumps(run.metadata).decode() if run.metadata else "",
        "skills": " ".join(map(str, run.skills.all())),
        "tools": " ".join(dict.fromkeys(call.name for turn in turns for call in turn.calls)),
        "request": extract_last_user_text(messages),
        "thinking": join_thinking(turns),
        "answer": turns[-1].text if turns else "",
        "score": round(sum(scores) / len(scores), 2) if scores else None,
        "notes": "\n".join(each.note for each in ratings if each.note),
        "judge_scores": "\n".join(
            f"{each.judge}: {each.score}" for each in run.judge_scores.all() if each.score
        ),
    }
    return _encode_csv(cells[name] if name in cells else getattr(run, name) for name in COLUMNS)


def _encode_csv(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    # With every text quoted, a spreadsheet that splits at semicolons finds no new cell in one.
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(escape_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().encode()


def escape_cell(text: str) -> str:
    """Return the text as a cell, with an apostrophe where a spreadsheet would run a formula."""
    text = make_storable(
        text if len(text) <= MAX_CELL_LENGTH else f"{text[:MAX_CELL_LENGTH]}… (cut)"
    )
    is_formula = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


FORMATS = {
    "jsonl": Format(
        "Whole traces (JSON Lines)", "runs.jsonl", "application/x-ndjson", _encode_trace
    ),
    "chat": Format(
        "For fine-tuning (JSON Lines)", "chats.jsonl", "application/x-ndjson", _encode_chat
    ),
    # Without the byte order mark, Excel does not read the file as UTF-8.
    "csv": Format(
        "Spreadsheet (CSV)",
        "runs.csv",
        "text/csv; charset=utf-8",
        _encode_row,
        "\ufeff".encode() + ",".join(COLUMNS).encode() + b"\r\n",
    ),
}
