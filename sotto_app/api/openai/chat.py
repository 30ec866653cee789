"""`POST /v1/chat/completions`: a run's events, as one completion or as chunks."""

from contextlib import aclosing
from functools import partial

from rest_framework.request import Request

from sotto_app.api.authentication import caller_of
from sotto_app.api.openai.chat_request import read_chat_request
from sotto_app.api.openai.replies import (
    Frames,
    Reply,
    StreamFailure,
    StreamReply,
    failure_reply,
    frame,
    run_headers,
    whole_reply,
)
from sotto_app.api.openai.view import ProtocolView, json_body, once_of
from sotto_app.core.events import AnswerDelta, Done, Event, ThinkingDelta, ToolCall
from sotto_app.core.messages import Json
from sotto_app.core.outcome import Choice, Outcome
from sotto_app.runtime.loop import Events
from sotto_app.services.runs import starting
from sotto_app.services.runs.planned import PlannedRun


class ChatCompletions(ProtocolView):
    async def post(self, request: Request) -> Reply:
        body, caller = await json_body(request), caller_of(request)
        asked = read_chat_request(body)
        run, events = await starting.start(asked, caller, once_of(request, body))
        if asked.streamed:
            with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
            return StreamReply(_Chunks(run, with_usage).frames(events), run_headers(run.id))
        return await whole_reply(run.id, events, partial(_completion, run))


def _head(run: PlannedRun, kind: str) -> Json:
    created = int(run.created_at.timestamp())
    return {
        "id": f"chatcmpl-{run.id.hex}",
        "object": kind,
        "created": created,
        "model": run.plan.model,
    }


def _ending(index: int, choice: Choice) -> Json:
    return {"index": index, "finish_reason": choice.finish, "logprobs": choice.logprobs}


def _completion(run: PlannedRun, outcome: Outcome) -> Json:
    choices = []
    for index, choice in enumerate(outcome.choices):
        reasoning = {"reasoning_content": choice.reasoning} if choice.thinking else {}
        choices.append(_ending(index, choice) | {"message": choice.as_message() | reasoning})
    body = {"choices": choices, "usage": outcome.usage.as_openai()}
    return _head(run, "chat.completion") | body | outcome.extras


class _Chunks:
    def __init__(self, run: PlannedRun, with_usage: bool) -> None:
        self._head = _head(run, "chat.completion.chunk")
        self._with_usage = with_usage
        self._calls: list[int] = []  # for each choice that has begun, its calls so far

    async def frames(self, batches: Events) -> Frames:
        async with aclosing(batches):
            async for events in batches:
                last = events[-1] if events else None
                if isinstance(last, Done) and last.outcome.problem:
                    reply = failure_reply(last.outcome)
                    yield StreamFailure(reply, frame(reply.body))
                else:
                    yield b"".join(map(self._encode, events))

    def _encode(self, event: Event) -> bytes:
        match event:
            case ThinkingDelta(text, index):
                return self._chunk(index, {"reasoning_content": text})
            case AnswerDelta(text, index):
                return self._chunk(index, {"content": text})
            case ToolCall(call, index):
                position = self._calls[index] if index < len(self._calls) else 0
                delta = {"tool_calls": [{"index": position, **call.as_openai()}]}
                chunk = self._chunk(index, delta)
                self._calls[index] += 1
                return chunk
            case Done(outcome):
                return self._end(outcome)

    def _chunk(self, index: int, delta: Json, ending: Json | None = None) -> bytes:
        if index > len(self._calls):  # OpenAI's SDK needs the choices to begin in their order.
            before = [self._chunk(n, {}) for n in range(len(self._calls), index)]
            return b"".join([*before, self._chunk(index, delta, ending)])
        if index == len(self._calls):
            self._calls.append(0)
            delta = {"role": "assistant", **delta}
        choice = {"index": index, "delta": delta, "finish_reason": None, **(ending or {})}
        return frame({**self._head, "choices": [choice]})

    def _end(self, outcome: Outcome) -> bytes:
        self._head |= outcome.extras
        choices = enumerate(outcome.choices)
        frames = [self._chunk(n, choice.extras, _ending(n, choice)) for n, choice in choices]
        if self._with_usage:
            frames.append(frame({**self._head, "choices": [], "usage": outcome.usage.as_openai()}))
        return b"".join([*frames, b"data: [DONE]\n\n"])
