"""A run as a person reads it: its request, its steps, and where its time and tokens went."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import UUID

from sotto_app.core.actions import CallModel, CallSpec
from sotto_app.core.decide import decide
from sotto_app.core.messages import (
    INSTRUCTION_ROLES,
    Json,
    Message,
    extract_text,
    parse_json,
    split_boilerplate,
)
from sotto_app.core.plan import Plan, Target
from sotto_app.core.request import PreparedCall, prepare_call
from sotto_app.core.steps import (
    ApprovalStep,
    ErrorStep,
    ModelCallStep,
    NoticeStep,
    Step,
    ThinkingStep,
    ToolCallStep,
    ToolResultStep,
    ToolStep,
    Usage,
)
from sotto_app.core.thinking import EFFORTS
from sotto_app.models import Run, StoredStep
from sotto_app.services.skills.catalog import find_pinned_version
from sotto_app.services.traces.reading import load_run
from sotto_app.services.traces.serialization import load_plan_without_history, load_shared_plan

MAX_MESSAGES = 20

PREVIEW_LENGTH = 200
MAX_INDENTED_LENGTH = 100_000
HEADINGS = {  # a title and an icon
    "thinking": ("Thinking", "psychology"),
    "answer": ("Answer", "chat_bubble"),
    "remark": ("Said along the way", "chat"),
    "tool_call": ("Tool", "build"),
    "error": ("Error", "error"),
    "notice": ("Note from Sotto", "info"),
}
PURPOSES = {
    "reply": "Model call",
    "think": "Call to think",
    "answer": "Call to answer",
    "choose": "Call to choose",
    "criticise": "Call to criticise",
    "revise": "Call to revise",
}

MAX_BARS = 10
# Chat has no mark for a client's tool that failed, so this goes by how clients word it.
_TOOL_FAILURE = re.compile(
    r"""\s*( (error|failed|fatal|exception)\b\s*[:!] | <tool_use_error> | Traceback\ \(most
    | \{\s*"error"\s*:\s*["{] | (Script|apply_patch\ verification)\ failed | File\ not\ found:
    | ([^\n]*\n){0,4}(Process\ exited\ with\ code|Exit\ code:?)\ -?[1-9]
    | [\s\S]*"exit_code":\s*-?[1-9] )""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class ShownCall:
    """A call to one of the client's tools, as the client's history has it."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ShownMessage:
    """One message of the request."""

    role: str
    text: str
    boilerplate: str  # what an agent added to the user's words
    attachments: list[str]  # named, and never loaded
    calls: list[ShownCall]
    call_id: str  # of a tool's result
    from_end: int = 0  # how many messages follow it in its request
    answered: ShownCall | None = None  # the call that it is the result of

    @property
    def failed(self) -> bool:
        return self.role == "tool" and bool(_TOOL_FAILURE.match(self.text[:1000]))


@dataclass(frozen=True, slots=True)
class ShownRequest:
    instructions: list[ShownMessage]
    left_out: int  # messages before `earlier`
    earlier: list[ShownMessage]
    new: list[ShownMessage]  # since the last reply


def split_request(messages: Sequence[Message]) -> ShownRequest:
    talk = [at for at, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES]
    replies = [n for n, at in enumerate(talk[:-1], 1) if messages[at]["role"] == "assistant"]
    split = max(replies[-1] if replies else 0, len(talk) - MAX_MESSAGES)
    left_out = max(0, split - MAX_MESSAGES)
    instructions = [
        at for at, message in enumerate(messages) if message["role"] in INSTRUCTION_ROLES
    ]
    shown = link_messages([show_message(message) for message in messages])
    first, earlier, new = (
        [shown[at] for at in part] for part in (instructions, talk[left_out:split], talk[split:])
    )
    return ShownRequest(first, left_out, earlier, new)


def show_message(message: Message) -> ShownMessage:
    content, text, boilerplate = message.get("content"), extract_text(message), ""
    if message["role"] == "user":
        text, boilerplate = split_boilerplate(text)
    kinds = []
    if isinstance(content, list):
        kinds = [str(part.get("type", "text"))[:40] for part in content if isinstance(part, dict)]
    attached = [k.removeprefix("input_").removesuffix("_url") for k in kinds if k != "text"]
    call_id = str(message.get("tool_call_id") or "")
    return ShownMessage(message["role"], text, boilerplate, attached, read_calls(message), call_id)


def read_calls(message: Message) -> list[ShownCall]:
    calls = []
    for call in message.get("tool_calls") or ():
        described = call.get("function") or call.get("custom") or {}
        arguments = described.get("arguments") or described.get("input") or ""
        calls.append(ShownCall(str(call.get("id")), str(described.get("name")), str(arguments)))
    return calls


def link_messages(messages: Sequence[ShownMessage]) -> list[ShownMessage]:
    """Give a request's last messages their places, and each tool result its call."""
    calls: dict[str, ShownCall] = {}
    linked = []
    for number, message in enumerate(messages, 1):
        calls |= {call.id: call for call in message.calls}
        answered = calls.get(message.call_id)
        linked.append(replace(message, from_end=len(messages) - number, answered=answered))
    return linked


def load_fired_skills(run: Run) -> list[Json]:
    """Return each skill with the text that the model was given, and its `pk` if it still exists."""
    fired = run.plan.get("skills", [])
    texts = load_shared_plan(run).get("skill_texts", [])
    shown = []
    for skill, text in zip(fired, texts, strict=True):
        version = find_pinned_version(skill["name"], skill["version"] or 0)
        shown.append(skill | {"text": text, "pk": version.skill_id if version else None})
    return shown


@dataclass(slots=True)
class TimelineEntry:
    """A step. A tool call's entry gathers the later steps about the same call."""

    position: int
    step: Step
    branch: str = ""  # its name, in a run that has several
    approval: "TimelineEntry | None" = None
    result: "TimelineEntry | None" = None
    is_candidate: bool = False  # a sample's answer, which the client was not given
    awaiting: bool = False
    started: bool = False
    gathered: list[int] = field(default_factory=list)  # the positions of the steps that it gathers
    is_cut_off: bool = False  # the last model call, which reached its token limit

    @property
    def arguments(self) -> str:
        """Return a tool call's arguments as they were used: a reviewer may have edited them."""
        if self.approval and isinstance(self.approval.step, ApprovalStep):
            return self.approval.step.arguments or self.step.text
        return self.step.text

    @property
    def anchor(self) -> str:
        return str(self.position)

    @property
    def title(self) -> str:
        if self.step.type == "error":
            return self.problem
        if self.is_candidate:
            return "Candidate answer"
        if isinstance(self.step, ToolStep):
            return self.step.name
        return HEADINGS.get(self.step.type, HEADINGS["notice"])[0]

    @property
    def icon(self) -> str:
        return HEADINGS.get(self.step.type, HEADINGS["notice"])[1]

    @property
    def purpose(self) -> str:
        purpose = self.step.purpose if isinstance(self.step, ModelCallStep | ErrorStep) else ""
        return PURPOSES.get(purpose, "Model call")

    @property
    def usage(self) -> Usage:
        if isinstance(self.step, ModelCallStep):
            return self.step.usage
        return Usage()

    @property
    def problem(self) -> str:
        """Return what a reader should not miss about this step, if anything."""
        step = (self.result or self).step
        if isinstance(step, ErrorStep):
            return "Error" if step.final else "Failed attempt, tried again"
        if isinstance(step, ThinkingStep) and step.cut:
            return "Thinking was cut off"
        if isinstance(step, ToolResultStep) and step.failed:
            return f"{step.name} failed"
        if self.is_cut_off:
            return "The answer was cut off"
        return ""


def build_timeline(steps: Sequence[Step], branch_name: str = "Branch") -> list[TimelineEntry]:
    entries: list[TimelineEntry] = []
    calls: dict[str, TimelineEntry] = {}
    branched = any(step.branch for step in steps)
    for position, step in enumerate(steps):
        entry = TimelineEntry(
            position, step, f"{branch_name} {step.branch + 1}" if branched else ""
        )
        if isinstance(step, ToolCallStep):
            calls[step.call_id] = entry
        elif isinstance(step, ToolStep) and step.call_id in calls:
            _gather(calls[step.call_id], entry)
            continue
        entries.append(entry)
    for entry in reversed(entries):
        if isinstance(entry.step, ModelCallStep):
            entry.is_cut_off = entry.step.finish == "length" and entry.step.purpose not in (
                "choose",
                "criticise",
            )
            break
    if any(isinstance(step, NoticeStep) and step.kind in ("chosen", "revised") for step in steps):
        for entry in entries[-2:]:  # The verdict and the answer belong to no one sample.
            entry.branch = ""
        for entry in entries[:-2]:
            entry.is_candidate = entry.step.type == "answer"
    return entries


def _gather(call: TimelineEntry, later: TimelineEntry) -> None:
    call.gathered.append(later.position)
    call.awaiting = later.step.type == "approval_request"
    call.started |= later.step.type == "tool_started"
    if later.step.type == "approval":
        call.approval = later
    elif later.step.type == "tool_result":
        call.result = later


def describe_tool_calls(steps: Sequence[Step]) -> str:
    """Return a line for each call, with the arguments that were used, and one for its result."""
    lines = []
    for entry in build_timeline(steps):
        if isinstance(entry.step, ToolCallStep):
            lines.append(f"{entry.step.name}({entry.arguments})")
        if entry.result:
            lines.append(f"  → {entry.result.step.text}")
    return "\n".join(lines)


def load_answer_previews(run_ids: Collection[UUID]) -> dict[UUID, str]:
    """Return the start of each run's last answer."""
    rows = StoredStep.objects.filter(run__in=run_ids, type="answer", branch=0)
    return {
        id: body.get("text", "")[:PREVIEW_LENGTH] for id, body in rows.values_list("run", "body")
    }


def indent_json(text: str, max_length: int | None = MAX_INDENTED_LENGTH) -> str:
    """Lay JSON out for reading, and leave any other text as it is."""
    if max_length and len(text) > max_length:
        return text
    value = parse_json(text)
    if not isinstance(value, dict | list):
        return text
    try:
        return json.dumps(value, indent=2, ensure_ascii=False)
    except RecursionError:
        return text


@dataclass(frozen=True, slots=True)
class CallCost:
    label: str
    kind: str  # model, tool or error
    position: int
    start: float  # seconds of work before it
    seconds: float
    usage: Usage = field(default_factory=Usage)
    count: int = 1


def measure_calls(entries: Sequence[TimelineEntry]) -> list[CallCost]:
    """Return each call in the order of time, or for a long run the sum for each kind of call."""
    calls = sorted(filter(None, map(_measure_call, entries)), key=lambda call: call.start)
    if len(calls) <= MAX_BARS:
        return _remove_waits(calls)
    return _sum_calls(calls)


def _measure_call(entry: TimelineEntry) -> CallCost | None:
    step = (entry.result or entry).step
    if not isinstance(step, ModelCallStep | ErrorStep | ToolResultStep) or step.started is None:
        return None
    when = (entry.position, step.started, step.seconds)
    if entry.step.type == "model_call":
        return CallCost(entry.branch or entry.purpose, "model", *when, entry.usage)
    if entry.step.type == "error":
        return CallCost("Failed attempt", "error", *when)
    return CallCost(entry.title, "error" if entry.problem else "tool", *when)


def _remove_waits(calls: list[CallCost]) -> list[CallCost]:
    """Close the gaps between calls: an hour's wait for approval would leave every bar too thin."""
    placed, skipped, reached = [], 0.0, 0.0
    for call in calls:
        skipped += max(0, call.start - reached)
        reached = max(reached, call.start + call.seconds)
        placed.append(replace(call, start=call.start - skipped))
    return placed


def _sum_calls(calls: list[CallCost]) -> list[CallCost]:
    sums: dict[tuple[str, str], CallCost] = {}
    for call in calls:
        if (call.label, call.kind) not in sums and len(sums) >= MAX_BARS:
            call = replace(call, label="All others", kind="tool")
        if so_far := sums.get((call.label, call.kind)):
            seconds, usage = so_far.seconds + call.seconds, so_far.usage + call.usage
            call = replace(so_far, seconds=seconds, usage=usage, count=so_far.count + 1)
        sums[call.label, call.kind] = replace(call, start=0)
    return list(sums.values())


def rebuild_call(run: Run, steps: Sequence[Step], position: int) -> tuple[PreparedCall, str] | None:
    """Return a model call and the digest of what it sent, or None if this run did not make it.

    The rules that made it are pure, so they make it again from the plan and the steps before it.
    """
    step = steps[position]
    if not isinstance(step, ModelCallStep | ErrorStep) or step.copied or not run.setup_id:
        return None
    plan = load_run(run).plan
    if found := _find_call(plan, steps[:position], step):
        return prepare_call(plan, *found), step.request_digest
    return None


@dataclass(frozen=True, slots=True)
class EffectiveSettings:
    """A run's settings, less those that changed nothing in its model calls."""

    efforts: list[str]  # its own, and any others that the model takes as the same
    budget_tokens: int | None
    parameters: Json
    ignored: list[str]

    @property
    def effort(self) -> str:
        if "effort" in self.ignored:
            return "no effect on this model"
        return " = ".join(self.efforts)


def find_effective_settings(run: Run, steps: Sequence[Step]) -> EffectiveSettings:
    """Build the run's calls again with each setting changed, and see which changes show."""
    plan = replace(load_plan_without_history(run), messages=[{"role": "user", "content": "."}])
    thinking = plan.thinking
    made = [
        (position, step)
        for position, step in enumerate(steps)
        if isinstance(step, ModelCallStep) and not step.copied
    ]
    # The first two and the last cover every purpose that a call can have.
    found = (_find_call(plan, steps[:at], step) for at, step in [*made[:2], *made[2:][-1:]])
    calls = list(filter(None, found))

    def observe(changed: Plan) -> list[object]:
        prepared = (prepare_call(changed, *call) for call in calls)
        return [(each.request.body, each.stops, each.options.caps.answer) for each in prepared]

    actual = observe(plan)

    def is_same(**changes: Any) -> bool:
        return bool(calls) and observe(replace(plan, **changes)) == actual

    parameters, ignored = {}, []
    for name, value in plan.parameters.items():
        if is_same(parameters={other: v for other, v in plan.parameters.items() if other != name}):
            ignored.append(name)
        else:
            parameters[name] = value
    if thinking.is_off:
        return EffectiveSettings(["none"], None, parameters, ignored)
    effort, budget = thinking.resolved_effort(), thinking.budget_tokens
    thinking = replace(thinking, effort=effort, budget_tokens=None)
    if budget and not is_same(thinking=thinking):
        return EffectiveSettings([effort], budget, parameters, ignored)
    levels = [level for level in EFFORTS if level != "none"]
    efforts = [level for level in levels if is_same(thinking=replace(thinking, effort=level))]
    if efforts == levels:
        ignored.append("effort")
        if budget:
            ignored.append("budget_tokens")
    return EffectiveSettings(efforts or [effort], None, parameters, ignored)


def _find_call(
    plan: Plan, steps: Sequence[Step], call: ModelCallStep | ErrorStep
) -> tuple[CallSpec, Target] | None:
    """Look back for the call's spec: calls made side by side were decided before any ended."""
    where = (call.upstream, call.model)
    target = next(
        (each for each in (*plan.targets, *plan.judges) if (each.upstream, each.model) == where),
        None,
    )
    if target is None:
        return None
    wanted = (call.branch, call.purpose)
    for length in range(_find_first_attempt(steps, call), -1, -1):
        if isinstance(action := decide(plan, steps[:length]), CallModel):
            for spec in action.calls:
                if (spec.branch, spec.purpose) == wanted:
                    return replace(spec, needs_prefill=call.prefilled), target
        if length and steps[length - 1].branch == wanted[0]:
            break
    return None


def _find_first_attempt(earlier: Sequence[Step], call: ModelCallStep | ErrorStep) -> int:
    """Return the position of the attempt that this call repeats, or its own."""
    first, started = len(earlier), call.started
    for position, step in reversed(list(enumerate(earlier))):
        if (
            isinstance(step, ModelCallStep | ErrorStep)
            and step.purpose
            and step.branch == call.branch
        ):
            was_retried = isinstance(step, ErrorStep) and not step.final
            if step.started != started and not was_retried:
                break
            first, started = position, step.started
    return first
