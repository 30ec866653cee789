"""The loop: do what `decide` says until it says to stop.

The library, the web process and the worker all drive this one loop. Each gives it a `RunIO`,
which does the I/O and holds no rules.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import dataclass, field, replace
from time import monotonic, time
from typing import NamedTuple, Protocol, TypeAlias

from sotto_app.core.actions import CallModel, CallSpec, CallTools, Finish, Record
from sotto_app.core.decide import build_result_step, decide
from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.errors import Problem, UpstreamError
from sotto_app.core.messages import Json
from sotto_app.core.outcome import AnswerDelta, Event, NativeEvent, build_closing_events
from sotto_app.core.plan import Plan, Target, ToolResult
from sotto_app.core.reader import ReplyReader
from sotto_app.core.request import (
    PreparedCall,
    find_refused_addition,
    is_context_overflow,
    prepare_call,
)
from sotto_app.core.steps import ErrorStep, Step, ToolStartedStep
from sotto_app.core.turns import BranchReader, Call

Events: TypeAlias = AsyncGenerator[list[Event], None]
Payloads: TypeAlias = AsyncGenerator[list[Json], None]

MAX_REMEMBERED_MODELS = 1000  # A client can invent any number of names for the default upstream.


@dataclass(slots=True)
class ModelTraits:
    """What replies have shown about models, by upstream and model. Later runs use it."""

    # Whether the chat template opened the thinking block, with reasoning switched off or not.
    opens_block: dict[tuple[str, str, bool], bool] = field(default_factory=dict)
    # It ignored the tags, at a server where Sotto can begin the thinking.
    needs_prefill: set[tuple[str, str]] = field(default_factory=set)

    def remember(self, template: tuple[str, str, bool], reader: ReplyReader) -> None:
        if len(self.opens_block) + len(self.needs_prefill) >= MAX_REMEMBERED_MODELS:
            self.opens_block.clear()
            self.needs_prefill.clear()
        if reader.needs_prefill:
            self.needs_prefill.add(template[:2])
        elif (opens_block := reader.detect_open_block()) is not None:
            self.opens_block[template] = opens_block


class FailedAttempt(NamedTuple):
    target: Target
    problem: Problem


class RunIO(Protocol):
    traits: ModelTraits

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[FailedAttempt]
    ) -> Target | None:
        """Return where to try next, after any wait that is due, or None to give up."""

    def reserve(
        self, call: PreparedCall, steps: Sequence[Step]
    ) -> AbstractAsyncContextManager[None]:
        """Set a call's cost aside. The block makes the call, and adds its steps to `steps`."""
        return nullcontext()

    def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        """Yield the reply's body, or its chunks in batches as they come, or raise UpstreamError."""

    def compute_digest(self, request: UpstreamRequest) -> str:
        """Return a checksum of the request for the trace, if a trace is kept."""
        return ""

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult: ...

    async def save(self, steps: Sequence[Step]) -> None:
        """Return once all these steps would survive a crash."""

    def run_jobs(self, jobs: Sequence[Events]) -> Events:
        """Run jobs, side by side if possible."""


class Loop:
    """Appends to `steps` as it goes. The last ones are left for its driver to store."""

    def __init__(self, run_id: str, plan: Plan, steps: list[Step], io: RunIO) -> None:
        self.run_id, self.plan, self.steps, self.io = run_id, plan, steps, io
        self._said: Counter[int] = Counter()
        self._speaker: Target | None = None  # the target whose words the client has begun to get

    async def events(self) -> Events:
        """Yield batches of events. The last batch, and no other, ends with `Done`."""
        progress = BranchReader()
        while not isinstance(action := decide(self.plan, self.steps, progress), Finish):
            jobs: list[Events] = []
            match action:
                case Record(steps):
                    self.steps += steps
                    continue
                case CallModel(specs):
                    jobs = [self._call_model(spec) for spec in specs]
                case CallTools(calls):
                    self.steps += [ToolStartedStep(name=c.name, call_id=c.id) for c in calls]
                    jobs = [self._call_tool(call) for call in calls]
            await self.io.save(self.steps)
            async with aclosing(jobs[0] if len(jobs) == 1 else self.io.run_jobs(jobs)) as work:
                async for events in work:
                    yield events
        yield build_closing_events(action.outcome, self._said if self.plan.is_live else None)

    async def _call_tool(self, call: Call) -> Events:
        stopwatch = _Stopwatch()
        result = await self.io.call_tool(call, f"{self.run_id}-{call.position}")
        timing = {"started": stopwatch.started, "seconds": stopwatch.read()}
        self.steps.append(build_result_step(call, result, **timing))
        await self.io.save(self.steps)
        yield []

    async def _call_model(self, call: CallSpec) -> Events:
        """Try the targets in turn, with a step for each attempt that fails."""
        failures: list[FailedAttempt] = []
        target = await self.io.next_target(self._list_targets(call), failures)
        while target:
            prepared = self._prepare(call, target)
            id_prefix = f"call_{self.run_id[-12:]}{call.branch:x}x{len(self.steps):x}x"
            template = (target.upstream, target.model, prepared.is_switched_off)
            opens_block = self.io.traits.opens_block.get(template)
            reader = ReplyReader(self.plan, prepared, id_prefix, opens_block)
            async with self.io.reserve(prepared, self.steps):
                stopwatch = _Stopwatch()
                first_token: float | None = None  # when the client got its first words
                problem: Problem | None = None
                try:
                    async with aclosing(self._read_reply(prepared, reader)) as batches:
                        async for events in batches:
                            if first_token is None:
                                first_token, self._speaker = stopwatch.read(), target
                            yield events
                    self.io.traits.remember(template, reader)
                    return
                except UpstreamError as error:
                    problem = error.problem
                finally:
                    details: Json = {
                        "started": stopwatch.started,
                        "seconds": stopwatch.read(),
                        "first_token_seconds": first_token,
                        "request_digest": self.io.compute_digest(prepared.request),
                        "prefilled": bool(prepared.options.prefill),
                    }
                    if problem is None or reader.has_begun or problem.code == "upstream_timeout":
                        # The upstream bills this call, but words that nobody got are not kept.
                        keep_text = problem is None or first_token is not None
                        self.steps += reader.build_steps(keep_text, **details)
            failures.append(FailedAttempt(target, problem))
            target = None
            # What the client has been sent cannot be taken back, so that call is not made again.
            if first_token is None:
                target = await self.io.next_target(self._list_targets(call), failures)
            error_step = ErrorStep.from_problem(
                problem,
                final=target is None,
                branch=call.branch,
                upstream=prepared.target.upstream,
                model=prepared.target.model,
                purpose=call.purpose,
                blamed=find_refused_addition(prepared.additions, problem),
                overflow=is_context_overflow(problem),
                **details,
            )
            self.steps.append(error_step)

    def _list_targets(self, call: CallSpec) -> Sequence[Target]:
        """Return the targets, beginning with the one whose words the client has been getting."""
        return sorted(
            call.targets or self.plan.targets, key=lambda target: target is not self._speaker
        )

    def _prepare(self, call: CallSpec, target: Target) -> PreparedCall:
        if (target.upstream, target.model) in self.io.traits.needs_prefill:
            call = replace(call, needs_prefill=True)
        return prepare_call(self.plan, call, target)

    async def _read_reply(self, prepared: PreparedCall, reader: ReplyReader) -> Events:
        try:
            async with aclosing(self.io.send(prepared.target, prepared.request)) as replies:
                async for payloads in replies:
                    if events := self._select_live_events(reader.feed(payloads)):
                        yield events
                    if reader.has_enough:
                        break
        except UpstreamError:
            if not reader.has_ended:  # A break after the reply's end loses only its usage.
                raise
        if events := self._select_live_events(reader.close()):
            yield events

    def _select_live_events(self, events: list[Event]) -> list[Event]:
        """Return the events that the client gets now, and count the answer's characters in them."""
        if not self.plan.is_live:
            return []
        for event in events:
            if isinstance(event, AnswerDelta):
                self._said[event.choice] += len(event.text)
        if events and isinstance(events[-1], NativeEvent):  # They hold the same text.
            return [event for event in events if isinstance(event, NativeEvent)]
        return events


class _Stopwatch:
    def __init__(self) -> None:
        self.started = round(time(), 4)
        self._origin = monotonic()

    def read(self) -> float:
        return round(monotonic() - self._origin, 4)
