"""The events that a run emits. Every protocol, streamed or whole, is an encoding of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from sotto_app.core.outcome import Outcome
from sotto_app.core.turns import Call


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
class Done:
    """Always the last event, also of a run that failed."""

    outcome: Outcome


Event: TypeAlias = ThinkingDelta | AnswerDelta | ToolCall | Done


def closing_events(outcome: Outcome, said: Mapping[int, int] | None = None) -> list[Event]:
    """What is left to tell when a run stops.

    `said` has the characters of answer that each choice has streamed; None if nothing was streamed.
    """
    events: list[Event] = []
    for index, choice in enumerate(outcome.choices):
        if said is None and choice.thinking:
            events.append(ThinkingDelta(choice.reasoning, index))
        if rest := choice.content[(said or {}).get(index, 0) :]:
            events.append(AnswerDelta(rest, index))
        events += [ToolCall(call, index) for call in choice.calls]
    return [*events, Done(outcome)]
