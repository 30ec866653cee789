"""A foreground run's events, as a response's stream."""

from collections import Counter
from contextlib import aclosing

from sotto_app.api.openai.replies import Frames, StreamFailure, failure_reply
from sotto_app.api.openai.responses import items, resource
from sotto_app.api.openai.responses.events import EventWriter
from sotto_app.api.openai.responses.ids import item_id
from sotto_app.core.errors import Problem
from sotto_app.core.events import AnswerDelta, Done, ThinkingDelta
from sotto_app.core.messages import Json
from sotto_app.core.outcome import Choice, Outcome
from sotto_app.runtime.loop import Events
from sotto_app.services.runs.planned import PlannedRun

_PREFIXES: dict[type, str] = {ThinkingDelta: "rs", AnswerDelta: "msg"}


class LiveStream:
    """One item is open at a time, and a change between thinking and answer begins the next."""

    def __init__(self, run: PlannedRun, head: Json) -> None:
        self._run, self._head = run, head
        self._writer = EventWriter()
        self._counts: Counter[str] = Counter()
        self._open: type | None = None  # the type of the events that fill the open item
        self._id = ""
        self._texts: list[str] = []

    async def frames(self, batches: Events) -> Frames:
        """The opening events wait for the first output, so an early failure keeps its status."""
        self._writer.start(self._head)
        async with aclosing(batches):
            async for events in batches:
                for event in events:
                    if isinstance(event, ThinkingDelta | AnswerDelta):
                        if type(event) is not self._open:
                            self._begin(type(event))
                        self._texts.append(event.text)
                        self._writer.write(event.text)
                if events and isinstance(done := events[-1], Done):
                    yield self._end(done.outcome)
                elif events:
                    yield self._writer.take()

    def _next_id(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return item_id(prefix, self._run.id, self._counts[prefix] - 1)

    def _item(self, choice: Choice | None = None) -> Json:
        text = "".join(self._texts)
        if self._open is ThinkingDelta:
            return items.reasoning_item(self._id, text)
        return items.message_item(self._id, text, choice)

    def _begin(self, kind: type) -> None:
        if self._open:
            self._writer.close(self._item())
        self._open, self._id, self._texts = kind, self._next_id(_PREFIXES[kind]), []
        self._writer.open(self._item())

    def _end(self, outcome: Outcome) -> bytes | StreamFailure:
        if outcome.problem:
            self._fail(outcome.problem)
        else:
            self._conclude(outcome.choices[0])
        self._writer.finish(resource.ended(self._head, self._writer.output, outcome))
        frames = self._writer.take()
        return StreamFailure(failure_reply(outcome), frames) if outcome.problem else frames

    def _conclude(self, choice: Choice) -> None:
        if self._open:
            self._writer.close(self._item(choice))
        unsaid = "refusal" in choice.extras or not self._counts["msg"]
        if self._open is not AnswerDelta and unsaid and items.has_message(choice):
            self._writer.whole(items.message_item(self._next_id("msg"), "", choice))
        for item in items.call_items(self._run, choice):
            self._writer.whole(item)

    def _fail(self, problem: Problem) -> None:
        if self._open:
            self._writer.close(self._item() | {"status": "incomplete"})
        self._writer.error(problem)
