"""A run's steps, gathered into turns: one for each model call, with the tool calls that it made."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from sotto_app.core.messages import Json, Message
from sotto_app.core.steps import (
    AnswerStep,
    ApprovalRequestStep,
    ApprovalStep,
    ErrorStep,
    ModelCallStep,
    NoticeStep,
    RemarkStep,
    Step,
    ThinkingStep,
    ToolCallStep,
    ToolResultStep,
    ToolStartedStep,
    ToolStep,
    Usage,
)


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
    approval: ApprovalStep | None = None
    started: bool = False
    result: ToolResultStep | None = None

    @property
    def approved_arguments(self) -> str:
        """Return the arguments to run with: a reviewer's edit, or else the model's own."""
        if self.approval and self.approval.arguments:
            return self.approval.arguments
        return self.arguments

    def as_step(self, branch: int) -> ToolCallStep:
        return ToolCallStep(
            branch=branch,
            text=self.arguments,
            name=self.name,
            call_id=self.id,
            opaque=self.opaque,
            custom=self.custom,
        )

    def as_openai(self) -> Json:
        if self.custom:
            custom = {"name": self.name, "input": self.arguments}
            return {"id": self.id, "type": "custom", "custom": custom}
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True)
class Turn:
    """One model call, with what it wrote."""

    step: ModelCallStep
    position: int  # of that step
    thinking: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    complete: bool = False
    # As it was last sent to a model, and on what terms. A long run sends it a thousand times.
    written: tuple[object, list[Message]] = field(default=(None, []), compare=False, repr=False)

    @property
    def is_outside_reply(self) -> bool:
        """Tell whether the call is no part of the reply: a verdict, or a rewrite that failed."""
        if self.step.purpose == "revise":
            # A small model may repeat the word with which a critique says that it found no fault.
            return self.step.finish != "stop" or self.text.strip().rstrip(".") in ("", "NONE")
        return self.step.purpose in ("choose", "criticise")

    @property
    def blocks(self) -> list[str]:
        """Return the thinking, in the blocks in which the model wrote it."""
        edges = pairwise([0, *self.step.later_blocks, None])
        return [block for start, end in edges if (block := self.thinking[start:end].strip())]


@dataclass(slots=True)
class Branch:
    """The turns of one choice or sample. Branch 0, the trunk, also has the tool rounds."""

    turns: list[Turn] = field(default_factory=list)
    notices: list[NoticeStep] = field(default_factory=list)
    last: Step | None = None
    seconds: float = 0  # spent working: a wait for a worker or for approval does not count
    tokens: int = 0
    _unread: list[tuple[int, Step]] = field(default_factory=list)
    _calls: dict[str, Call] = field(default_factory=dict)
    _slowest_tool: float = 0  # of the last turn, whose tools run side by side

    @property
    def rounds(self) -> list[Turn]:
        """Return the turns that called tools."""
        return [turn for turn in self.turns if turn.calls]

    @property
    def since_tools(self) -> list[Turn]:
        return take_turns_since_tools(self.turns)

    @property
    def until_tools(self) -> list[Turn]:
        return self.turns[: len(self.turns) - len(self.since_tools)]

    @property
    def last_reply(self) -> Turn:
        return next(turn for turn in reversed(self.turns) if not turn.is_outside_reply)

    @property
    def failure(self) -> ErrorStep | None:
        """Return the error, if the branch's last call failed for good."""
        if isinstance(self.last, ErrorStep) and self.last.final:
            return self.last
        return None

    @property
    def shortened_before(self) -> int:
        return max((notice.before for notice in self.find_notices("shortened")), default=0)

    def find_notices(self, kind: str) -> list[NoticeStep]:
        return [notice for notice in self.notices if notice.kind == kind]

    def add(self, position: int, step: Step) -> None:
        self.last = step
        if isinstance(step, NoticeStep):
            self.notices.append(step)
            if step.kind == "restored":
                self._withdraw_approvals()
        elif isinstance(step, ModelCallStep):
            self.turns.append(Turn(step, position, complete=step.produced == 0))
            self._unread, self._slowest_tool = [], 0
            self.seconds += step.seconds
            self.tokens += step.usage.total
        elif isinstance(step, ThinkingStep | AnswerStep | RemarkStep | ToolCallStep):
            self._add_output(position, step)
        elif isinstance(step, ToolStep):
            self._add_progress(step)

    def _withdraw_approvals(self) -> None:
        """Forget unused approvals, since their calls may have been made after the backup."""
        for call in self._calls.values():
            if call.approval and call.approval.approved and not call.started:
                call.approval = None

    def _add_output(self, position: int, step: Step) -> None:
        """Add to the last turn. If its call was cut off, only the thinking counts, as notes."""
        turn = self.turns[-1]
        if turn.complete:
            return  # the chosen sample's answer, repeated at the end for readers
        if isinstance(step, ThinkingStep):
            turn.thinking = step.text
        self._unread.append((position, step))
        if len(self._unread) != turn.step.produced:
            return
        turn.complete = True
        for at, output in self._unread:
            if isinstance(output, ToolCallStep):
                call = Call(
                    output.call_id, output.name, output.text, at, output.opaque, output.custom
                )
                self._calls[call.id] = call
                turn.calls.append(call)
            elif not isinstance(output, ThinkingStep):
                turn.text = output.text

    def _add_progress(self, step: ToolStep) -> None:
        call = self._calls[step.call_id]
        if isinstance(step, ApprovalRequestStep):
            call.awaiting = True
        elif isinstance(step, ApprovalStep):
            call.awaiting, call.approval = False, step
        elif isinstance(step, ToolStartedStep):
            call.started = True
        elif isinstance(step, ToolResultStep):
            call.result = step
            beyond = max(0, step.seconds - self._slowest_tool)
            self.seconds, self._slowest_tool = self.seconds + beyond, self._slowest_tool + beyond


class BranchReader:
    """The branches of a growing list of steps. Each step is read once, however long the run."""

    def __init__(self) -> None:
        self._branches: list[Branch] = []
        self._read = 0

    def read(self, steps: Sequence[Step], min_count: int) -> list[Branch]:
        new = steps[self._read :]
        count = max([min_count, *(step.branch + 1 for step in new)])
        self._branches += [Branch() for _ in range(len(self._branches), count)]
        for position, step in enumerate(new, self._read):
            self._branches[step.branch].add(position, step)
        self._read = len(steps)
        return self._branches


def read_branches(steps: Sequence[Step], count: int = 1) -> list[Branch]:
    return BranchReader().read(steps, count)


def read_reply_turns(steps: Sequence[Step], branch: int) -> list[Turn]:
    """Return the turns that led to a branch's reply. A sample shares the trunk's tool rounds."""
    branches = read_branches(steps, branch + 1)
    shared = branches[0].until_tools if branch and branches[0].find_notices("chosen") else []
    return [turn for turn in shared + branches[branch].turns if not turn.is_outside_reply]


def take_turns_since_tools(turns: Sequence[Turn]) -> list[Turn]:
    """Return the turns after the last one that called tools."""
    start = len(turns)
    while start and not turns[start - 1].calls:
        start -= 1
    return list(turns[start:])


def join_thinking(turns: Iterable[Turn]) -> str:
    return "\n\n".join(turn.thinking for turn in turns if turn.thinking)


def sum_usage(steps: Iterable[Step]) -> Usage:
    return sum((call.usage for call in _list_charged_calls(steps)), Usage())


def sum_cost(steps: Iterable[Step]) -> float | None:
    """Return US dollars, or None where no call had a known price."""
    costs = [call.cost for call in _list_charged_calls(steps) if call.cost is not None]
    if not costs:
        return None
    return sum(costs)


def _list_charged_calls(steps: Iterable[Step]) -> list[ModelCallStep]:
    """Return the model calls that this run pays for: not those that a fork copied."""
    return [step for step in steps if isinstance(step, ModelCallStep) and not step.copied]
