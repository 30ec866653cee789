"""Output items, from a run's outcome and its steps."""

from collections.abc import Iterable, Iterator

from sotto_app.api.openai.responses.ids import item_id
from sotto_app.api.openai.responses.tools import as_declared
from sotto_app.core.messages import Json
from sotto_app.core.outcome import Choice, Outcome
from sotto_app.core.steps import Step
from sotto_app.models import Run
from sotto_app.services.gateway.keys import Caller
from sotto_app.services.runs.planned import PlannedRun
from sotto_app.services.runs.stored import StoredRun

INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
SHOWN_RESULT_CHARACTERS = 2000  # Every poll repeats the output. The trace has each result whole.


def reasoning_item(id: str, text: str) -> Json:
    return {"id": id, "type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def message_item(id: str, text: str, choice: Choice | None = None) -> Json:
    """With `choice`, the reply's last message, which carries all that came with the reply."""
    part: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    content, status = [part], "completed"
    if choice:
        part["annotations"] = _citations(choice.extras.get("annotations"))
        part["logprobs"] = (choice.logprobs or {}).get("content") or []
        if refusal := choice.extras.get("refusal"):
            content = [*content[: bool(text)], {"type": "refusal", "refusal": str(refusal)}]
        status = _status(choice)
    return {"id": id, "type": "message", "role": "assistant", "status": status, "content": content}


def call_item(id: str, call: Json, aliases: dict[str, Json]) -> Json:
    declared = as_declared(call["function"], aliases)
    return {"id": id, "status": "completed", "call_id": call["id"], **declared}


def call_items(run: Run | PlannedRun, choice: Choice) -> list[Json]:
    calls = [
        call_item(item_id("fc", run.id, number), call.as_openai(), run.details["aliases"])
        for number, call in enumerate(choice.calls)
    ]
    if calls:  # If the reply was cut off, it was so in its last call.
        calls[-1]["status"] = _status(choice)
    return calls


def has_message(choice: Choice) -> bool:
    """A finished reply that says nothing still has a message, since clients look for one."""
    silent = not choice.calls and choice.finish not in INCOMPLETE
    return bool(choice.content or "refusal" in choice.extras or silent)


def outcome_items(
    run: Run | PlannedRun, outcome: Outcome, with_reasoning: bool = True
) -> list[Json]:
    items = []
    for choice in outcome.choices:
        if with_reasoning and choice.thinking:
            items.append(reasoning_item(item_id("rs", run.id, 0), choice.reasoning))
        if has_message(choice):
            items.append(message_item(item_id("msg", run.id, 0), choice.content, choice))
        items += call_items(run, choice)
    return items


class StepItems:
    """The items that a background run shows as it goes: its thinking and its own tool calls."""

    def __init__(self, stored: StoredRun, caller: Caller) -> None:
        self._run_id, self._shown = stored.run.id, not caller.hide_reasoning
        # Which sample's thinking counts is known only at the end.
        self.has_thinking = self._shown and stored.plan.thinking.samples == 1
        self._arguments: dict[str, str] = {}
        self._count = 0

    def of(self, steps: Iterable[Step]) -> Iterator[Json]:
        """Give it the run's steps in order, all at once or as they come."""
        for step in steps:
            self._count += 1
            if step.type == "thinking" and self.has_thinking:
                yield reasoning_item(item_id("rs", self._run_id, self._count), step.text)
            elif step.type == "tool_call":
                self._arguments[step.call_id] = step.text
            elif step.type == "approval" and step.data["arguments"]:
                self._arguments[step.call_id] = step.data["arguments"]
            elif step.type == "tool_result":
                id = item_id("mcp", self._run_id, self._count)
                yield _server_call(id, step, self._arguments[step.call_id], self._shown)


def stored_items(stored: StoredRun, caller: Caller) -> list[Json]:
    """For a background run this list only ever grows, which is what lets its stream be resumed."""
    items: list[Json] = []
    with_reasoning = not caller.hide_reasoning
    if stored.run.background:
        progress = StepItems(stored, caller)
        items += progress.of(stored.steps)
        with_reasoning &= not progress.has_thinking
    if stored.has_ended and (outcome := stored.outcome()):
        items += outcome_items(stored.run, outcome, with_reasoning)
    return items


def _server_call(id: str, result: Step, arguments: str, with_result: bool) -> Json:
    """`mcp_call` is the protocol's item for a call that the server has made itself.

    A key that sees no reasoning sees no results either, since a tool may read a skill's files.
    """
    return {
        "id": id,
        "type": "mcp_call",
        "status": "failed" if result.data["failed"] else "completed",
        "server_label": "sotto",
        "name": result.name,
        "arguments": arguments,
        "output": result.text[:SHOWN_RESULT_CHARACTERS] if with_result else None,
    }


def _status(choice: Choice) -> str:
    return "incomplete" if choice.finish in INCOMPLETE else "completed"


def _citations(annotations: object) -> list[Json]:
    listed = annotations if isinstance(annotations, list) else []
    cited = (each.get("url_citation") for each in listed if isinstance(each, dict))
    return [{**each, "type": "url_citation"} for each in cited if isinstance(each, dict)]
