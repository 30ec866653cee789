"""Finding out what one model, at one upstream, can do. Each probe is a short run, not stored."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from sotto_app.core.errors import Problem
from sotto_app.core.events import Done
from sotto_app.core.messages import Json, parse_json
from sotto_app.core.outcome import Choice
from sotto_app.core.outgoing.request import UpstreamRequest
from sotto_app.core.plan import Plan, Target
from sotto_app.core.steps import Step
from sotto_app.core.thinking import ThinkingConfig
from sotto_app.core.turns import Call, usage_of
from sotto_app.runtime.concurrency import one_by_one
from sotto_app.runtime.loop import Events, Failure, Loop, Payloads
from sotto_app.services.gateway import upstreams
from sotto_app.services.gateway.routing import Catalog

PROBE_SECONDS = 180
REASONING_TOKENS = 2048
TAGGED_TOKENS = 300
ANSWER_TOKENS = 60

PUZZLE = "Which is larger, 3 times 17 or 7 times 7? Answer in one sentence."
SECOND_PUZZLE = "What day is nine days after a Monday? Answer in one sentence."
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _CITY}
CITY_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "place", "strict": True, "schema": _CITY},
}


@dataclass(frozen=True, slots=True)
class Probe:
    name: str
    works: bool | None  # None: the call failed for a cause that says nothing about the model
    detail: str


@dataclass(slots=True)
class Attempt:
    """The loop's shell for one probe, and all that it saw."""

    catalog: Catalog
    steps: list[Step] = field(default_factory=list)
    payloads: list[Json] = field(default_factory=list)
    choice: Choice = field(default_factory=Choice)
    problem: Problem | None = None

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[Failure]
    ) -> Target | None:
        return await upstreams.next_target(self.catalog, targets, failures)

    async def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        sent = upstreams.send(self.catalog, target, request.path, request.body)
        async with aclosing(sent):
            async for payloads in sent:
                self.payloads += payloads
                yield payloads

    async def call_tool(self, call: Call, idempotency_key: str) -> NoReturn:
        raise AssertionError("A probe offers no server-side tool.")

    async def save(self, steps: Sequence[Step]) -> None:
        """A probe is not stored."""

    def together(self, jobs: Sequence[Events]) -> Events:
        return one_by_one(jobs)

    @property
    def reasoning_in(self) -> str:
        return next((s.data["reasoning_in"] for s in self.steps if "reasoning_in" in s.data), "")

    @property
    def opened_by_template(self) -> bool:
        """The reply closes a block of thinking that it never opened."""
        choices = self.payloads[0].get("choices") or [{}]
        text = str(choices[0].get("message", {}).get("content"))
        return bool(self.choice.thinking and re.match(r"(?:(?!<th).)*</th", text, re.DOTALL))

    def verdict(self, name: str, works: object, yes: str, no: str) -> Probe:
        if self.problem is None:
            return Probe(name, bool(works), yes if works else no)
        # Local servers answer 500 to a feature that they lack.
        refused = self.problem.status in (400, 422) or "support" in self.problem.message
        return Probe(name, False if refused else None, self.problem.message[:300])


@dataclass(frozen=True, slots=True)
class Prober:
    catalog: Catalog
    target: Target
    mode: str = "off"  # how the model thinks while something else is probed

    async def ask(self, question: str, parameters: Json | None = None, **plan: Any) -> Attempt:
        attempt = Attempt(self.catalog)
        # Only a model that does not reason is sure to take a temperature.
        usual = {"temperature": 0, "max_tokens": ANSWER_TOKENS}
        if self.mode == "native":
            usual = {"max_completion_tokens": REASONING_TOKENS}
        planned = Plan(
            self.target.model,
            (self.target,),
            [{"role": "user", "content": question}],
            ThinkingConfig(mode=self.mode, effort="low"),
            parameters=usual | (parameters or {}),
            **plan,
        )
        loop = Loop("probe", planned.settled(), attempt.steps, attempt)
        try:
            async with asyncio.timeout(PROBE_SECONDS), aclosing(loop.events()) as batches:
                *_, (*_, done) = [events async for events in batches]
        except TimeoutError:
            attempt.problem = Problem(f"It gave no whole reply in {PROBE_SECONDS} s.", 504)
            return attempt
        assert isinstance(done, Done)
        attempt.problem = done.outcome.problem
        attempt.choice = next(iter(done.outcome.choices), attempt.choice)
        return attempt

    def overriding(self, **profile: Any) -> "Prober":
        changed = replace(self.target, profile=replace(self.target.profile, **profile))
        return replace(self, target=changed)

    async def tags(self) -> Probe:
        """Twice, since a model that obeys only now and then is better off staged."""
        prompted = replace(self, mode="prompted")
        for question in (PUZZLE, SECOND_PUZZLE):
            attempt = await prompted.ask(question, {"max_completion_tokens": TAGGED_TOKENS})
            calls = sum(step.type == "model_call" for step in attempt.steps)
            answered = attempt.choice.content or attempt.choice.finish == "length"
            works = attempt.reasoning_in.startswith("<") and answered and calls == 1
            if not works:
                break
        yes = "Asked to, it thinks inside tags and then answers."
        return attempt.verdict("Thinking tags", works, yes, "It ignored the request for tags.")

    async def tools(self, how: str) -> Probe:
        question = "What is the weather in Paris? Use the get_weather tool."
        tool = {"type": "function", "function": WEATHER}
        attempt = await self.overriding(tools=how).ask(question, tools=(tool,))
        works = any(
            call.name == WEATHER["name"] and isinstance(parse_json(call.arguments), dict)
            for call in attempt.choice.calls
        )
        name = "Tools" if how == "native" else "Tools through the prompt"
        return attempt.verdict(name, works, "It called the tool.", "It did not call the tool.")

    async def json_schema(self) -> Probe:
        attempt = await self.ask("Name the capital of France.", {"response_format": CITY_FORMAT})
        reply = parse_json(attempt.choice.content)
        works = isinstance(reply, dict) and isinstance(reply.get("city"), str)
        yes, no = "Its reply fitted the schema.", "Its reply did not fit the schema."
        return attempt.verdict("JSON schema", works, yes, no)

    async def streaming(self) -> Probe:
        attempt = await self.ask("Count from one to five.", streamed=True)
        yes, no = "Its reply came in pieces.", "Its reply came all at once."
        return attempt.verdict("Streaming", len(attempt.payloads) > 2, yes, no)


def native_strategy(attempt: Attempt, target: Target) -> tuple[str, str]:
    """The kind of reasoning that a model showed when none was prompted, or "", and the evidence."""
    if attempt.choice.thinking:
        place = attempt.reasoning_in
        return "visible_native", f"It returns its reasoning{f' in {place}' * bool(place)}."
    if tokens := usage_of(attempt.steps).reasoning:
        return "hidden_native", f"It reasons out of sight ({tokens:,} tokens)."
    refused_switch = any(step.data.get("kind") == "dropped" for step in attempt.steps)
    if target.profile.strategy == "hidden_native" and not refused_switch:
        return "hidden_native", "It took the request to reason, as its profile says, and hid it."
    return "", "It returned no reasoning of its own."
