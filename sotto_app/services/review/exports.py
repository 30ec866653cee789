"""Runs as a file, made a few runs at a time, so that its size takes no memory."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sotto_app.core.messages import Json, Message, last_user_text
from sotto_app.core.steps import Step
from sotto_app.core.turns import Turn, thinking_of, turns_behind
from sotto_app.models import Run
from sotto_app.models.fields import storable
from sotto_app.runtime import codec
from sotto_app.services.review.filters import Filters
from sotto_app.services.review.finding import batches, in_order
from sotto_app.services.review.traces import steps_as_json
from sotto_app.services.runs.storage.plans import messages_of, steps_of

BATCH = 50
CHUNK_BYTES = 2**18
LONGEST_CELL = 32_000  # Excel's limit is 32,767.
FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")

COLUMNS = (
    *("id", "created_at", "status", "model", "strategy", "key", "end_user", "metadata", "skills"),
    *("tools", "request", "thinking", "answer", "error", "prompt_tokens", "completion_tokens"),
    *("reasoning_tokens", "cost", "duration_ms", "score", "notes"),
)


class Format(NamedTuple):
    title: str
    file_name: str
    content_type: str
    line: Callable[[Run], bytes]
    head: bytes = b""


def export(filters: Filters, format: Format) -> Iterator[bytes]:
    """No query is left open between chunks, however slowly they are read."""
    runs = Run.objects.select_related("key", "last_message", "setup")
    runs = runs.prefetch_related("skills", "steps", "ratings")
    chunk = bytearray(format.head)
    for ids in batches(filters, BATCH):
        for run in in_order(runs, ids):
            chunk += format.line(run)
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def _messages(run: Run) -> list[Message]:
    last = run.last_message
    return [last.body] if last and last.parent_id is None else messages_of(run)


def _trace(run: Run) -> bytes:
    plain = ("id", "status", "error", "origin", "model", "strategy", "end_user", "metadata")
    trace = {name: getattr(run, name) for name in (*plain, "conversation", "cost", "duration_ms")}
    trace |= {
        "id": str(run.id),
        "conversation": str(run.conversation),
        "created_at": run.created_at.isoformat(),
        "key": run.key_id,
        "usage": run.usage.as_openai(),
        "thinking": run.plan.get("thinking"),
        "parameters": run.plan.get("parameters"),
        "skills": run.plan.get("skills", []),
        "tools": _tools(run),
        "messages": _messages(run),
        "steps": steps_as_json(run),
        "ratings": [
            {"source": each.source, "author": each.author, "score": each.score, "note": each.note}
            for each in run.ratings.all()
        ],
    }
    return codec.dumps(trace) + b"\n"


def _tools(run: Run) -> list[Json]:
    return list(run.setup.body.get("tools", ())) if run.setup else []


def _example(run: Run) -> bytes:
    """A run that gave no reply teaches nothing, so it is left out."""
    replies = list(_replies(_turns(steps_of(run)))) if run.status == Run.Status.COMPLETED else []
    if not replies:
        return b""
    tools = {"tools": _tools(run)} if _tools(run) else {}
    return codec.dumps({"messages": _messages(run) + replies, **tools}) + b"\n"


def _turns(steps: list[Step]) -> list[Turn]:
    chosen = (step.data["sample"] for step in steps if step.data.get("kind") == "chosen")
    return turns_behind(steps, next(chosen, 0))


def _replies(turns: list[Turn]) -> Iterator[Message]:
    """The thinking of a call that only thought goes with the reply that it led to."""
    unspoken: list[Turn] = []
    for turn in turns:
        unspoken.append(turn)
        if turn.text or turn.calls:
            reply: Message = {"role": "assistant", "content": turn.text or None}
            if thinking := thinking_of(unspoken):
                reply["reasoning_content"] = thinking
            if turn.calls:
                reply["tool_calls"] = [call.as_openai() for call in turn.calls]
            yield reply
            for call in turn.calls:
                if call.result:
                    yield {"role": "tool", "tool_call_id": call.id, "content": call.result.text}
            unspoken = []


def _row(run: Run) -> bytes:
    turns, ratings = _turns(steps_of(run)), run.ratings.all()
    last = [run.last_message.body] if run.last_message else []
    messages = last if last and last[0]["role"] == "user" else messages_of(run)
    scores = [each.score for each in ratings if each.score]
    cells = {
        "created_at": run.created_at.isoformat(timespec="seconds"),
        "key": run.key.name if run.key else "",
        "metadata": codec.dumps(run.metadata).decode() if run.metadata else "",
        "skills": " ".join(map(str, run.skills.all())),
        "tools": " ".join(dict.fromkeys(call.name for turn in turns for call in turn.calls)),
        "request": last_user_text(messages),
        "thinking": thinking_of(turns),
        "answer": turns[-1].text if turns else "",
        "score": round(sum(scores) / len(scores), 2) if scores else None,
        "notes": "\n".join(each.note for each in ratings if each.note),
    }
    return _csv_line(cells[name] if name in cells else getattr(run, name) for name in COLUMNS)


def _csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    # With every text quoted, a spreadsheet that splits at semicolons finds no new cell in one.
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(as_text_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue().encode()


def as_text_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe leads."""
    text = storable(text if len(text) <= LONGEST_CELL else f"{text[:LONGEST_CELL]}… (cut)")
    is_formula = text.lstrip().startswith(FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


FORMATS = {
    "jsonl": Format("Whole traces (JSON Lines)", "runs.jsonl", "application/x-ndjson", _trace),
    "chat": Format("For fine-tuning (JSON Lines)", "chats.jsonl", "application/x-ndjson", _example),
    # Without the byte order mark, Excel does not read the file as UTF-8.
    "csv": Format(
        "Spreadsheet (CSV)",
        "runs.csv",
        "text/csv; charset=utf-8",
        _row,
        "\ufeff".encode() + ",".join(COLUMNS).encode() + b"\r\n",
    ),
}
