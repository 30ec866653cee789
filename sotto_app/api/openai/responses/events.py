"""Writing a response's stream: each item's events in their order, numbered without a gap."""

from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json
from sotto_app.runtime import codec

END = b"data: [DONE]\n\n"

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


class EventWriter:
    """Events pile up until they are taken. Those up to `starting_after` are only counted."""

    def __init__(self, starting_after: int = -1) -> None:
        self.output: list[Json] = []  # the items that are done
        self._starting_after = starting_after
        self._number = -1
        self._frames: list[bytes] = []
        self._delta_start = b""

    def take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def event(self, kind: str, body: Json) -> None:
        self._number += 1
        if self._number > self._starting_after:
            data = codec.dumps({"type": kind, "sequence_number": self._number, **body})
            self._frames.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def start(self, head: Json) -> None:
        if head["background"]:
            self.event("response.created", {"response": head | {"status": "queued"}})
            self.event("response.queued", {"response": head | {"status": "queued"}})
        else:
            self.event("response.created", {"response": head})
        self.event("response.in_progress", {"response": head})

    def finish(self, response: Json) -> None:
        """The protocol has no event for a cancelled response, so that ends as incomplete."""
        status = response["status"].replace("cancelled", "incomplete")
        self.event(f"response.{status}", {"response": response})
        self._frames.append(END)

    def error(self, problem: Problem) -> None:
        """SDKs raise on this event alone. Some read its fields nested, and some flat."""
        error = problem.as_openai_error()["error"]
        error["code"] = error["code"] or error["type"]
        flat = {name: error[name] for name in ("code", "message", "param")}
        self.event("error", flat | {"error": error})

    def interrupt(self, problem: Problem) -> None:
        """An error of this connection and not of the run. It repeats the last number that the
        client has, so that `starting_after` with it skips nothing."""
        self._number = self._starting_after = max(self._number, self._starting_after) - 1
        self.error(problem)

    def open(self, item: Json) -> None:
        """Begin a message or reasoning whose first part's text will come through `write`."""
        self._add(item)
        self._open_part(item, 0)

    def write(self, text: str) -> None:
        """This runs for every chunk, so all that does not change is encoded already."""
        self._number += 1
        if self._number > self._starting_after:
            parts = (self._delta_start, codec.dumps(text), self._number)
            self._frames.append(b'%b,"delta":%b,"sequence_number":%d}\n\n' % parts)

    def close(self, item: Json) -> None:
        self._close_part(item, 0)
        self._write_parts(item, 1)
        self._done(item)

    def whole(self, item: Json) -> None:
        self._add(item)
        if item["type"] in _PART_EVENTS:
            self._write_parts(item, 0)
        elif item["type"] in _CALL_EVENTS:
            place, (field, name) = self._place(item), _CALL_EVENTS[item["type"]]
            self.event(f"{name}.delta", place | {"delta": item[field]})
            self.event(f"{name}.done", place | {key: item[key] for key in ("name", field)})
        self._done(item)

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self.output)}

    def _add(self, item: Json) -> None:
        empty: Json = {"status": "in_progress"} if "status" in item else {}
        if item["type"] in _PART_EVENTS:
            empty[_PART_EVENTS[item["type"]][0]] = []
        elif item["type"] in _CALL_EVENTS:
            empty[_CALL_EVENTS[item["type"]][0]] = ""
        body = {"output_index": len(self.output), "item": item | empty}
        self.event("response.output_item.added", body)

    def _done(self, item: Json) -> None:
        self.event("response.output_item.done", {"output_index": len(self.output), "item": item})
        self.output.append(item)

    def _write_parts(self, item: Json, start: int) -> None:
        parts = item[_PART_EVENTS[item["type"]][0]]
        for index, part in enumerate(parts[start:], start):
            self._open_part(item, index)
            self.write(part[_TEXT_EVENTS[part["type"]][1]])
            self._close_part(item, index)

    def _part(self, item: Json, index: int) -> tuple[Json, Json, str]:
        """The part, the fields that say where it is, and the name of its events."""
        listed_in, name = _PART_EVENTS[item["type"]]
        return item[listed_in][index], self._place(item) | {f"{listed_in}_index": index}, name

    def _open_part(self, item: Json, index: int) -> None:
        part, place, name = self._part(item, index)
        text_name, field, others = _TEXT_EVENTS[part["type"]]
        self.event(f"{name}.added", place | {"part": part | others | {field: ""}})
        kind = f"{text_name}.delta"
        unclosed = codec.dumps({"type": kind, **place, **others})[:-1]
        self._delta_start = b"event: %b\ndata: %b" % (kind.encode(), unclosed)

    def _close_part(self, item: Json, index: int) -> None:
        part, place, name = self._part(item, index)
        text_name, field, others = _TEXT_EVENTS[part["type"]]
        self.event(f"{text_name}.done", place | {key: part[key] for key in (field, *others)})
        self.event(f"{name}.done", place | {"part": part})
