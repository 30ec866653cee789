"""A run's steps as a person reads them: what was said, and each tool call beside its result."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from uuid import UUID

from sotto_app.core.messages import parse_json
from sotto_app.core.steps import Step
from sotto_app.core.usage import Usage
from sotto_app.models import StoredStep

ANSWER_START = 200
MOST_TOOLS = 20
LONGEST_INDENTED = 100_000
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
}


@dataclass(slots=True)
class Scene:
    """A step. That of a tool call gathers the later steps about the same call."""

    position: int
    step: Step
    branch: str = ""  # its name, in a run that has several
    approval: "Scene | None" = None
    result: "Scene | None" = None
    is_candidate: bool = False  # a sample's answer, which the client was not given
    awaiting: bool = False
    started: bool = False
    marks: list[int] = field(default_factory=list)  # the positions of the steps that it gathers

    @property
    def anchor(self) -> str:
        return str(self.position)

    @property
    def title(self) -> str:
        if self.step.type == "error":
            return self.trouble
        if self.is_candidate:
            return "Candidate answer"
        return self.step.name or HEADINGS.get(self.step.type, HEADINGS["notice"])[0]

    @property
    def icon(self) -> str:
        return HEADINGS.get(self.step.type, HEADINGS["notice"])[1]

    @property
    def purpose(self) -> str:
        return PURPOSES.get(self.step.data.get("purpose", ""), "Model call")

    @property
    def usage(self) -> Usage:
        return Usage(*self.step.data.get("usage", ()))

    @property
    def trouble(self) -> str:
        """What a reader should not miss about this step, if anything."""
        step, data = self.step, self.step.data
        if step.type == "error":
            return "Error" if data.get("final") else "Failed attempt, tried again"
        if step.type == "thinking" and data.get("cut"):
            return "Thinking was cut off"
        if self.result and self.result.step.data.get("failed"):
            return f"{step.name} failed"
        return ""


@dataclass(frozen=True, slots=True)
class Gist:
    """How a run ended, for a thread of many."""

    thinking: str
    tools: list[str]
    answer: str


def scenes_of(steps: Sequence[Step], branch_name: str = "Branch") -> list[Scene]:
    scenes: list[Scene] = []
    calls: dict[str, Scene] = {}
    branched = any(step.branch for step in steps)
    for position, step in enumerate(steps):
        scene = Scene(position, step, f"{branch_name} {step.branch + 1}" if branched else "")
        if step.type != "tool_call" and step.call_id in calls:
            _gather(calls[step.call_id], scene)
            continue
        if step.type == "tool_call":
            calls[step.call_id] = scene
        scenes.append(scene)
    if any(step.data.get("kind") == "chosen" for step in steps):
        for scene in scenes[-2:]:  # The verdict and the answer belong to no one sample.
            scene.branch = ""
        for scene in scenes[:-2]:
            scene.is_candidate = scene.step.type == "answer"
    return scenes


def _gather(call: Scene, later: Scene) -> None:
    call.marks.append(later.position)
    call.awaiting = later.step.type == "approval_request"
    call.started |= later.step.type == "tool_started"
    if later.step.type == "approval":
        call.approval = later
    elif later.step.type == "tool_result":
        call.result = later


def answers_of(run_ids: Collection[UUID]) -> dict[UUID, str]:
    """The start of each run's last answer."""
    rows = StoredStep.objects.filter(run__in=run_ids, type="answer", branch=0)
    return {id: body.get("text", "")[:ANSWER_START] for id, body in rows.values_list("run", "body")}


def gist_of(steps: Sequence[Step]) -> Gist:
    def last(kind: str) -> str:
        return next((step.text for step in reversed(steps) if step.type == kind), "")

    tools = dict.fromkeys(step.name for step in steps if step.type == "tool_call")
    return Gist(last("thinking"), list(tools)[:MOST_TOOLS], last("answer") or last("remark"))


def indented(text: str, longest: int | None = LONGEST_INDENTED) -> str:
    """JSON laid out for reading. Any other text is left as it is."""
    value = None if longest and len(text) > longest else parse_json(text)
    if not isinstance(value, dict | list):
        return text
    try:
        return json.dumps(value, indent=2, ensure_ascii=False)
    except RecursionError:
        return text
