"""The kinds of reply that a `/v1` view can give."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import TypeAlias
from uuid import UUID

from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json
from sotto_app.core.outcome import Outcome
from sotto_app.runtime import codec
from sotto_app.runtime.loop import Events
from sotto_app.services.runs.foreground import outcome_of


@dataclass(slots=True)
class JsonReply:
    body: object
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class StreamFailure:
    """A stream's failure: `reply` if nothing has been sent yet, so that it keeps its status."""

    reply: JsonReply
    frames: bytes


Frames: TypeAlias = AsyncGenerator[bytes | StreamFailure, None]


@dataclass(slots=True)
class StreamReply:
    frames: Frames
    headers: dict[str, str] = field(default_factory=dict)


Reply: TypeAlias = JsonReply | StreamReply


def error_reply(problem: Problem) -> JsonReply:
    headers = {"Retry-After": problem.retry_after} if problem.retry_after else {}
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JsonReply(problem.as_openai_error(), problem.status, headers)


def failure_reply(outcome: Outcome) -> JsonReply:
    assert outcome.problem
    reply = error_reply(outcome.problem)
    if outcome.ran_tools:
        reply.headers["x-should-retry"] = "false"  # OpenAI's SDKs obey this.
    return reply


def run_headers(run_id: UUID, status: str = "") -> dict[str, str]:
    return {"X-Sotto-Run-Id": str(run_id)} | ({"X-Sotto-Run-Status": status} if status else {})


async def whole_reply(
    run_id: UUID, events: Events, present: Callable[[Outcome], Json]
) -> JsonReply:
    outcome = await outcome_of(events)
    reply = failure_reply(outcome) if outcome.problem else JsonReply(present(outcome))
    reply.headers |= run_headers(run_id, outcome.status)
    return reply


def frame(data: object) -> bytes:
    return b"data: " + codec.dumps(data) + b"\n\n"
