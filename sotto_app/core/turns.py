"""A run's steps, gathered into turns: one for each model call, with the tool calls that it made."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from sotto_app.core.messages import Json, Message
from sotto_app.core.steps import Step
from sotto_app.core.usage import Usage


@dataclass(slots=True)
class Call:
    """A tool call, and how far it has come."""

    id: str
    name: str
    arguments: str
    position: int = 0
    opaque: Json = field(default_factory=dict)  # the provider's data, to be sent back with it
    custom: bool = False  # its arguments are free text
    awaiting: bool = False
    approval: Step | None = None
    started: bool = False
    result: Step | None = None

    @property
    def approved_arguments(self) -> str:
        """The arguments to run with: a reviewer's edit, or else the model's own."""
        return (self.approval and self.approval.data["arguments"]) or self.arguments

    def as_step(self, branch: int) -> Step:
        data = {"opaque": self.opaque, "custom": self.custom}
        given = {name: value for name, value in data.items() if value}
        return Step("tool_call", branch, self.arguments, self.name, self.id, given)

    def as_openai(self) -> Json:
        if self.custom:
            custom = {"name": self.name, "input": self.arguments}
            return {"id": self.id, "type": "custom", "custom": custom}
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True)
class Turn:
    data: Json  # that of the model call's step
    thinking: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    complete: bool = False
    usage: Usage = field(init=False)
    # As it was last sent to a model, and on what terms. A long run sends it a thousand times.
    written: tuple[object, list[Message]] = field(default=(None, []), compare=False, repr=False)

    def __post_init__(self) -> None:
        self.usage = Usage(*self.data["usage"])

    @property
    def purpose(self) -> str:
        return str(self.data["purpose"])

    @property
    def blocks(self) -> list[str]:
        """Its thinking, in the blocks in which the model wrote it."""
        edges = pairwise([0, *self.data.get("later_blocks", ()), None])
        return [block for start, end in edges if (block := self.thinking[start:end].strip())]


@dataclass(slots=True)
class Branch:
    turns: list[Turn] = field(default_factory=list)
    notices: list[Step] = field(default_factory=list)
    last: Step | None = None
    seconds: float = 0  # spent working: a wait for a worker or for approval does not count
    tokens: int = 0
    _unread: list[tuple[int, Step]] = field(default_factory=list)
    _calls: dict[str, Call] = field(default_factory=dict)
    _slowest_tool: float = 0  # of the last turn, whose tools run side by side

    @property
    def rounds(self) -> list[Turn]:
        """The turns that called tools."""
        return [turn for turn in self.turns if turn.calls]

    @property
    def since_tools(self) -> list[Turn]:
        """The turns after the last one that called tools."""
        start = len(self.turns)
        while start and not self.turns[start - 1].calls:
            start -= 1
        return self.turns[start:]

    @property
    def until_tools(self) -> list[Turn]:
        return self.turns[: len(self.turns) - len(self.since_tools)]

    @property
    def has_failed(self) -> bool:
        """Whether its last call failed for good."""
        return self.last is not None and self.last.type == "error" and self.last.data["final"]

    @property
    def shortened_before(self) -> int:
        return max((data["before"] for data in self.noticed("shortened")), default=0)

    def noticed(self, kind: str) -> list[Json]:
        return [step.data for step in self.notices if step.data["kind"] == kind]

    def add(self, position: int, step: Step) -> None:
        self.last = step
        if step.type == "notice":
            self.notices.append(step)
        elif step.type == "model_call":
            self.turns.append(Turn(step.data, complete=step.data["produced"] == 0))
            self._unread, self._slowest_tool = [], 0
            self.seconds += step.data.get("seconds", 0)
            self.tokens += self.turns[-1].usage.total
        elif step.type in ("thinking", "answer", "remark", "tool_call"):
            self._add_output(position, step)
        elif step.call_id:
            self._add_progress(step)

    def _add_output(self, position: int, step: Step) -> None:
        """Of a call that was cut off only the thinking counts, as notes for the next one."""
        turn = self.turns[-1]
        if turn.complete:
            return  # the chosen sample's answer, repeated at the end for readers
        if step.type == "thinking":
            turn.thinking = step.text
        self._unread.append((position, step))
        if len(self._unread) != turn.data["produced"]:
            return
        turn.complete = True
        for at, output in self._unread:
            if output.type == "tool_call":
                opaque, custom = output.data.get("opaque", {}), "custom" in output.data
                call = Call(output.call_id, output.name, output.text, at, opaque, custom)
                self._calls[call.id] = call
                turn.calls.append(call)
            elif output.type != "thinking":
                turn.text = output.text

    def _add_progress(self, step: Step) -> None:
        call = self._calls[step.call_id]
        if step.type == "approval_request":
            call.awaiting = True
        elif step.type == "approval":
            call.awaiting, call.approval = False, step
        elif step.type == "tool_started":
            call.started = True
        elif step.type == "tool_result":
            call.result = step
            beyond = max(0, step.data.get("seconds", 0) - self._slowest_tool)
            self.seconds, self._slowest_tool = self.seconds + beyond, self._slowest_tool + beyond


class Progress:
    """The branches of a growing list of steps. Each step is read once, however long the run."""

    def __init__(self) -> None:
        self._branches: list[Branch] = []
        self._read = 0

    def branches(self, steps: Sequence[Step], least: int) -> list[Branch]:
        new = steps[self._read :]
        count = max([least, *(step.branch + 1 for step in new)])
        self._branches += [Branch() for _ in range(len(self._branches), count)]
        for position, step in enumerate(new, self._read):
            self._branches[step.branch].add(position, step)
        self._read = len(steps)
        return self._branches


def branches_of(steps: Sequence[Step], count: int = 1) -> list[Branch]:
    return Progress().branches(steps, count)


def turns_behind(steps: Sequence[Step], branch: int) -> list[Turn]:
    """The turns that led to a branch's reply. A sample shares the trunk's tool rounds."""
    branches = branches_of(steps, branch + 1)
    shared = branches[0].until_tools if branch and branches[0].noticed("chosen") else []
    return [turn for turn in shared + branches[branch].turns if turn.purpose != "choose"]


def thinking_of(turns: Iterable[Turn]) -> str:
    return "\n\n".join(turn.thinking for turn in turns if turn.thinking)


def usage_of(steps: Iterable[Step]) -> Usage:
    return Usage(*map(sum, zip(*[call["usage"] for call in _charged(steps)], strict=True)))


def cost_of(steps: Iterable[Step]) -> float | None:
    """US dollars, or None where no call had a known price."""
    costs = [call["cost"] for call in _charged(steps) if "cost" in call]
    return sum(costs) if costs else None


def _charged(steps: Iterable[Step]) -> list[Json]:
    """The model calls that this run pays for: not those that a fork copied."""
    return [step.data for step in steps if step.type == "model_call" and "copied" not in step.data]
