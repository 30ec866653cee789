"""What a client is told of its run: the outcome, and the events that lead up to it.

Every client dialect, streamed or whole, is an encoding of these events.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json, Message, list_hosted_calls
from sotto_app.core.plan import Plan
from sotto_app.core.steps import Step, ToolStartedStep, Usage
from sotto_app.core.turns import Branch, Call, Turn, read_branches, sum_usage

NO_ANSWER = "The tool calls ran out before the model reached an answer."


@dataclass(frozen=True, slots=True)
class ChoiceRecord:
    """Which steps make up a choice. A run stores this, so later rules never change its reply."""

    branch: int
    finish: str
    turns: Sequence[int]  # the positions of its model calls; the last one gave the answer
    calls: Sequence[int]  # the positions of the tool calls that the client is to run
    with_remarks: bool  # whether the text of the earlier turns comes before the answer
    stand_in: str = ""  # Sotto's text in place of a missing answer


@dataclass(frozen=True, slots=True)
class Choice:
    content: str = ""
    thinking: tuple[str, ...] = ()
    calls: tuple[Call, ...] = ()  # those that the client is to run
    finish: str = "stop"
    branch: int = 0  # the branch that it came from
    extras: Json = field(default_factory=dict)  # the upstream's refusal, annotations and the like
    logprobs: Json | None = None
    stop_sequence: str = ""
    native: Json = field(default_factory=dict)  # the raw reply, for a client of the same API
    hosted_calls: tuple[Json, ...] = ()  # the items for the tools that the upstream ran

    @property
    def reasoning(self) -> str:
        return "\n\n".join(self.thinking)

    def as_message(self) -> Message:
        """Return the assistant message, without its reasoning."""
        absent = not self.content and (self.calls or "refusal" in self.extras)
        message = {"role": "assistant", "content": None if absent else self.content, **self.extras}
        if self.calls:
            message["tool_calls"] = [call.as_openai() for call in self.calls]
        return message


@dataclass(frozen=True, slots=True)
class Outcome:
    status: str  # completed, failed or awaiting_approval
    choices: tuple[Choice, ...] = ()
    usage: Usage = field(default_factory=Usage)
    problem: Problem | None = None
    ran_tools: bool = False  # of a failed run: asking again could repeat a side effect
    extras: Json = field(default_factory=dict)  # the upstream's system_fingerprint and the like
    records: tuple[ChoiceRecord, ...] = ()  # of a completed run, one for each choice


def build_failed_outcome(steps: Sequence[Step], problem: Problem) -> Outcome:
    ran_tools = any(isinstance(step, ToolStartedStep) for step in steps)
    return Outcome("failed", usage=sum_usage(steps), problem=problem, ran_tools=ran_tools)


def build_paused_outcome(plan: Plan, steps: Sequence[Step], trunk: Branch) -> Outcome:
    waiting = ", ".join(call.name for call in trunk.turns[-1].calls if call.awaiting)
    text = f"The call to {waiting} needs approval. The run goes on once it is given."
    choice = Choice(_join_content(trunk.turns, text, plan.is_live), _list_thinking(trunk.turns))
    return Outcome("awaiting_approval", (choice,), sum_usage(steps))


def build_completed_outcome(
    plan: Plan, steps: Sequence[Step], replies: Mapping[int, Branch]
) -> Outcome:
    records = [_record_choice(plan, branch, number) for number, branch in replies.items()]
    return _assemble_outcome(records, steps, replies.values())


def restore_outcome(records: Sequence[ChoiceRecord], steps: Sequence[Step]) -> Outcome:
    """Return a completed run's outcome from its stored records and steps."""
    return _assemble_outcome(records, steps, read_branches(steps))


def _record_choice(plan: Plan, branch: Branch, number: int) -> ChoiceRecord:
    turn = branch.last_reply
    calls = [call.position for call in turn.calls if plan.is_client_tool(call.name)]
    stand_in, finish = "", turn.step.finish or "stop"
    if turn.step.purpose == "think" or (turn.calls and not calls):
        finish = "length"  # the cap on all tokens came before any answer
    elif calls and finish != "length":
        finish = "tool_calls"
    elif not turn.text and not calls and plan.is_out_of_rounds(branch):
        stand_in, finish = NO_ANSWER, "length"
    turns = [each.position for each in branch.turns if not each.is_outside_reply]
    # A stream cannot know that a text is only a remark before a tool call, so it has sent those.
    return ChoiceRecord(number, finish, turns, calls, plan.is_live, stand_in)


def _assemble_outcome(
    records: Sequence[ChoiceRecord], steps: Sequence[Step], branches: Iterable[Branch]
) -> Outcome:
    turns = {turn.position: turn for branch in branches for turn in branch.turns}
    choices = tuple(_build_choice(each, [turns[at] for at in each.turns]) for each in records)
    extras = turns[records[0].turns[-1]].step.envelope
    return Outcome("completed", choices, sum_usage(steps), extras=extras, records=tuple(records))


def _build_choice(record: ChoiceRecord, turns: Sequence[Turn]) -> Choice:
    last = turns[-1]
    return Choice(
        _join_content(turns[:-1], record.stand_in or last.text, record.with_remarks),
        _list_thinking(turns),
        tuple(call for call in last.calls if call.position in record.calls),
        record.finish,
        record.branch,
        last.step.message,
        last.step.logprobs,
        last.step.stop_sequence,
        last.step.native,
        tuple(item for turn in turns for item in list_hosted_calls(turn.step.opaque)),
    )


def _list_thinking(turns: Sequence[Turn]) -> tuple[str, ...]:
    return tuple(turn.thinking for turn in turns if turn.thinking and not turn.is_outside_reply)


def _join_content(earlier: Sequence[Turn], answer: str, with_remarks: bool) -> str:
    remarks = [turn.text for turn in earlier] if with_remarks else []
    return "\n\n".join(filter(None, [*remarks, answer]))


@dataclass(slots=True)
class ThinkingDelta:
    text: str
    choice: int = 0


@dataclass(slots=True)
class AnswerDelta:
    text: str
    choice: int = 0


@dataclass(slots=True)
class ToolCall:
    """A whole call that the client is to run."""

    call: Call
    choice: int = 0


@dataclass(slots=True)
class HostedCall:
    """A call that the upstream has run itself, as an item of the Responses API."""

    item: Json


@dataclass(slots=True)
class NativeEvent:
    """An event of the upstream's stream, in place of deltas, for a client of the same API."""

    payload: Json


@dataclass(slots=True)
class Done:
    """Always the last event, also of a run that failed."""

    outcome: Outcome


Event: TypeAlias = ThinkingDelta | AnswerDelta | ToolCall | HostedCall | NativeEvent | Done


def build_closing_events(outcome: Outcome, said: Mapping[int, int] | None = None) -> list[Event]:
    """Return the events that are still to be sent when a run stops.

    `said` has the characters of answer that each choice has streamed; None if nothing was streamed.
    """
    events: list[Event] = []
    for index, choice in enumerate(outcome.choices):
        if said is None and choice.thinking:
            events.append(ThinkingDelta(choice.reasoning, index))
        if said is None:
            events += map(HostedCall, choice.hosted_calls)
        if rest := choice.content[(said or {}).get(index, 0) :]:
            events.append(AnswerDelta(rest, index))
        events += [ToolCall(call, index) for call in choice.calls]
    return [*events, Done(outcome)]
