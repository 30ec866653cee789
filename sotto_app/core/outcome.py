"""How a run ended, as its client is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json, Message
from sotto_app.core.steps import Step
from sotto_app.core.turns import Call, usage_of
from sotto_app.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Choice:
    content: str = ""
    thinking: tuple[str, ...] = ()
    calls: tuple[Call, ...] = ()  # those that the client is to run
    finish: str = "stop"
    branch: int = 0  # the branch that it came from
    extras: Json = field(default_factory=dict)  # the upstream's refusal, annotations and the like
    logprobs: Json | None = None

    @property
    def reasoning(self) -> str:
        return "\n\n".join(self.thinking)

    def as_message(self) -> Message:
        """The assistant message, without its reasoning."""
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


def failed(steps: Sequence[Step], problem: Problem) -> Outcome:
    ran_tools = any(step.type == "tool_started" for step in steps)
    return Outcome("failed", usage=usage_of(steps), problem=problem, ran_tools=ran_tools)
