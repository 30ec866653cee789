"""The loop: do what `decide` says until it says to stop.

The library, the web process and the worker all drive this one loop. Each gives it a shell, which
does the I/O and holds no rules.
"""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from time import monotonic, time
from typing import NamedTuple, Protocol, TypeAlias

from sotto_app.core.actions import Ask, CallModel, CallTools, Finish, Record
from sotto_app.core.decide import decide
from sotto_app.core.equipment import ToolResult
from sotto_app.core.errors import Problem, UpstreamError
from sotto_app.core.events import AnswerDelta, Event, closing_events
from sotto_app.core.incoming.reader import Reader
from sotto_app.core.messages import Json
from sotto_app.core.outgoing.refusals import blame, overflows
from sotto_app.core.outgoing.request import UpstreamRequest, request_for
from sotto_app.core.plan import Plan, Target
from sotto_app.core.rounds import result_step
from sotto_app.core.steps import Step, failure
from sotto_app.core.turns import Call, Progress

Events: TypeAlias = AsyncGenerator[list[Event], None]
Payloads: TypeAlias = AsyncGenerator[list[Json], None]


class Failure(NamedTuple):
    target: Target
    problem: Problem


class Shell(Protocol):
    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[Failure]
    ) -> Target | None:
        """Where to try next, after any wait that is due. None gives up."""

    def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        """The reply's body, or its chunks in batches as they arrive. Raises UpstreamError."""

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult: ...

    async def save(self, steps: Sequence[Step]) -> None:
        """Return once all these steps would survive a crash."""

    def together(self, jobs: Sequence[Events]) -> Events:
        """Run jobs, side by side if the shell can."""


class Loop:
    """Appends to `steps` as it goes. The last ones are left for its driver to store."""

    def __init__(self, run_id: str, plan: Plan, steps: list[Step], shell: Shell) -> None:
        self.run_id, self.plan, self.steps, self.shell = run_id, plan, steps, shell
        self._said: Counter[int] = Counter()
        self._speaker: Target | None = None  # the target whose words the client has begun to get

    async def events(self) -> Events:
        """Batches of events. The last batch, and no other, ends with `Done`."""
        progress = Progress()
        while not isinstance(action := decide(self.plan, self.steps, progress), Finish):
            jobs: list[Events] = []
            match action:
                case Record(steps):
                    self.steps += steps
                    continue
                case CallModel(asks):
                    jobs = [self._ask(ask) for ask in asks]
                case CallTools(calls):
                    self.steps += [Step("tool_started", 0, "", c.name, c.id) for c in calls]
                    jobs = [self._call_tool(call) for call in calls]
            await self.shell.save(self.steps)
            async with aclosing(jobs[0] if len(jobs) == 1 else self.shell.together(jobs)) as work:
                async for events in work:
                    yield events
        yield closing_events(action.outcome, self._said if self.plan.is_live else None)

    async def _call_tool(self, call: Call) -> Events:
        started, began = time(), monotonic()
        result = await self.shell.call_tool(call, f"{self.run_id}-{call.position}")
        self.steps.append(result_step(call, result, **_timings(started, began)))
        await self.shell.save(self.steps)
        yield []

    async def _ask(self, ask: Ask) -> Events:
        """Try the targets in turn, with a step for each attempt that fails."""
        failures: list[Failure] = []
        target = await self.shell.next_target(self._targets(), failures)
        while target:
            request = request_for(self.plan, ask, target)
            id_prefix = f"call_{self.run_id[-12:]}{ask.branch:x}x{len(self.steps):x}x"
            reader = Reader(self.plan, ask, target, request, id_prefix)
            started, began, spoke = time(), monotonic(), False
            first: Json = {}
            problem: Problem | None = None
            try:
                async with aclosing(self._read(target, request, reader)) as batches:
                    async for events in batches:
                        first = first or {"first_token_seconds": round(monotonic() - began, 4)}
                        spoke, self._speaker = True, target
                        yield events
                return
            except UpstreamError as error:
                problem = error.problem
            finally:
                timings = _timings(started, began) | first
                if spoke or problem is None:  # Words that nobody got are not part of the run.
                    self.steps += reader.steps(timings)
            failures.append(attempt := Failure(target, problem))
            # What the client has been sent cannot be taken back, so that call is not made again.
            target = None if spoke else await self.shell.next_target(self._targets(), failures)
            self.steps.append(_error_step(ask, request, attempt, timings, final=target is None))

    def _targets(self) -> Sequence[Target]:
        return [self._speaker] if self._speaker else self.plan.targets

    async def _read(self, target: Target, request: UpstreamRequest, reader: Reader) -> Events:
        try:
            async with aclosing(self.shell.send(target, request)) as replies:
                async for payloads in replies:
                    if events := self._to_pass_on(reader.feed(payloads)):
                        yield events
                    if reader.has_enough:
                        break
        except UpstreamError:
            if not reader.has_ended:  # A break after the reply's end loses only its usage.
                raise
        if events := self._to_pass_on(reader.close()):
            yield events

    def _to_pass_on(self, events: list[Event]) -> list[Event]:
        if not self.plan.is_live:
            return []
        for event in events:
            if isinstance(event, AnswerDelta):
                self._said[event.choice] += len(event.text)
        return events


def _timings(started: float, began: float) -> Json:
    return {"started": round(started, 4), "seconds": round(monotonic() - began, 4)}


def _error_step(
    ask: Ask, request: UpstreamRequest, attempt: Failure, timings: Json, final: bool
) -> Step:
    target, problem = attempt
    causes = {"blamed": blame(request.added, problem), "overflow": overflows(problem)}
    where = {"upstream": target.upstream, "model": target.model, "purpose": ask.purpose}
    return failure(problem, ask.branch, final, **where, **causes, **timings)
