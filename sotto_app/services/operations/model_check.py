"""Probing what a model can do on each of its routes, and saving the settings that fit it.

Each probe is a short run that is not stored.
"""

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from django.db import transaction

from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.errors import Problem
from sotto_app.core.messages import Json, parse_json
from sotto_app.core.outcome import Choice, Done
from sotto_app.core.plan import Plan, Profile, Target, ThinkingConfig
from sotto_app.core.steps import ErrorStep, ModelCallStep, NoticeStep, Step
from sotto_app.core.thinking import with_strategy
from sotto_app.core.turns import Call, sum_usage
from sotto_app.runtime import demo
from sotto_app.runtime.concurrency import run_in_order
from sotto_app.runtime.loop import Events, FailedAttempt, Loop, ModelTraits, Payloads, RunIO
from sotto_app.services.access.keys import Caller
from sotto_app.services.routing import upstreams
from sotto_app.services.routing.defaults import find_model
from sotto_app.services.routing.models import ModelCatalog, model_catalog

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
class Attempt(RunIO):
    """The loop's I/O for one probe, and all that it saw."""

    catalog: ModelCatalog
    steps: list[Step] = field(default_factory=list)
    payloads: list[Json] = field(default_factory=list)
    traits: ModelTraits = field(default_factory=ModelTraits)
    choice: Choice = field(default_factory=Choice)
    problem: Problem | None = None

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[FailedAttempt]
    ) -> Target | None:
        return await upstreams.next_target(self.catalog, targets, failures)

    async def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        sent = upstreams.send(self.catalog, target, request)
        async with aclosing(sent):
            async for payloads in sent:
                self.payloads += payloads
                yield payloads

    async def call_tool(self, call: Call, idempotency_key: str) -> NoReturn:
        raise AssertionError("A probe offers no server-side tool.")

    async def save(self, steps: Sequence[Step]) -> None:
        """Store nothing, since a probe leaves no trace."""

    def run_jobs(self, jobs: Sequence[Events]) -> Events:
        return run_in_order(jobs)

    @property
    def reasoning_in(self) -> str:
        return next(
            filter(None, (s.reasoning_in for s in self.steps if isinstance(s, ModelCallStep))), ""
        )

    @property
    def opened_by_template(self) -> bool:
        """Return whether the reply closes a block of thinking that it never opened."""
        choices = self.payloads[0].get("choices") or [{}]
        text = str(choices[0].get("message", {}).get("content"))
        return bool(self.choice.thinking and re.match(r"(?:(?!<th).)*</th", text, re.DOTALL))

    def to_probe(self, name: str, works: object, yes: str, no: str) -> Probe:
        if self.problem is None:
            return Probe(name, bool(works), yes if works else no)
        # Local servers answer 500 to a feature that they lack.
        refused = self.problem.status in (400, 422) or "support" in self.problem.message
        return Probe(name, False if refused else None, self.problem.message[:300])


@dataclass(frozen=True, slots=True)
class Prober:
    catalog: ModelCatalog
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
        loop = Loop("probe", with_strategy(planned), attempt.steps, attempt)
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

    def override_profile(self, **profile: Any) -> "Prober":
        changed = replace(self.target, profile=replace(self.target.profile, **profile))
        return replace(self, target=changed)

    async def probe_tags(self) -> Probe:
        """Ask for tags twice, since a model that obeys only now and then is better off staged."""
        prompted = replace(self, mode="prompted")
        for question in (PUZZLE, SECOND_PUZZLE):
            attempt = await prompted.ask(question, {"max_completion_tokens": TAGGED_TOKENS})
            calls = sum(step.type == "model_call" for step in attempt.steps)
            answered = attempt.choice.content or attempt.choice.finish == "length"
            works = attempt.reasoning_in.startswith("<") and answered and calls == 1
            if not works:
                break
        yes = "Asked to, it thinks inside tags and then answers."
        return attempt.to_probe("Thinking tags", works, yes, "It ignored the request for tags.")

    async def probe_tools(self, how: str) -> Probe:
        question = "What is the weather in Paris? Use the get_weather tool."
        tool = {"type": "function", "function": WEATHER}
        attempt = await self.override_profile(tools=how).ask(question, tools=(tool,))
        works = any(
            call.name == WEATHER["name"] and isinstance(parse_json(call.arguments), dict)
            for call in attempt.choice.calls
        )
        name = "Tools" if how == "native" else "Tools through the prompt"
        return attempt.to_probe(name, works, "It called the tool.", "It did not call the tool.")

    async def probe_json_schema(self) -> Probe:
        attempt = await self.ask("Name the capital of France.", {"response_format": CITY_FORMAT})
        reply = parse_json(attempt.choice.content)
        works = isinstance(reply, dict) and isinstance(reply.get("city"), str)
        yes, no = "Its reply fitted the schema.", "Its reply did not fit the schema."
        return attempt.to_probe("JSON schema", works, yes, no)

    async def probe_streaming(self) -> Probe:
        attempt = await self.ask("Count from one to five.", streamed=True)
        yes, no = "Its reply came in pieces.", "Its reply came all at once."
        return attempt.to_probe("Streaming", len(attempt.payloads) > 2, yes, no)


def detect_native_strategy(attempt: Attempt, target: Target) -> tuple[str, str]:
    """Return the kind of reasoning that a model showed unprompted, or "", and the evidence."""
    if attempt.choice.thinking:
        place = f" in {attempt.reasoning_in}" if attempt.reasoning_in else ""
        return "visible_native", f"It returns its reasoning{place}."
    if tokens := sum_usage(attempt.steps).reasoning:
        return "hidden_native", f"It reasons out of sight ({tokens:,} tokens)."
    refused_switch = any(
        isinstance(step, NoticeStep) and step.kind == "dropped" for step in attempt.steps
    )
    if target.profile.strategy == "hidden_native" and not refused_switch:
        return "hidden_native", "It took the request to reason, as its profile says, and hid it."
    return "", "It returned no reasoning of its own."


@dataclass(frozen=True, slots=True)
class Fit:
    strategy: str
    tools: str
    opens_block: bool

    @classmethod
    def from_profile(cls, profile: Profile) -> "Fit":
        return cls(profile.strategy, profile.tools, profile.opens_block)

    def __str__(self) -> str:
        text = f"the strategy {self.strategy}"
        if self.tools == "prompted":
            text += " and tools through the prompt"
        if self.opens_block:
            text += ", with replies that begin inside their thinking"
        return text


@dataclass(frozen=True, slots=True)
class RouteReport:
    target: Target
    probes: tuple[Probe, ...]
    fit: Fit | None  # None where a failed call left it open


@dataclass(frozen=True, slots=True)
class ModelReport:
    routes: tuple[RouteReport, ...]

    @property
    def has_fault(self) -> bool:
        return any(route.fit is None for route in self.routes)

    @property
    def is_fitted(self) -> bool:
        return all(route.fit == Fit.from_profile(route.target.profile) for route in self.routes)

    @property
    def offer(self) -> Fit | None:
        """Return the settings to save. A model has one strategy, so its routes must agree."""
        fits = {route.fit for route in self.routes}
        is_demo = self.routes[0].target.upstream == demo.TARGET.upstream
        if len(fits) != 1 or self.is_fitted or is_demo:
            return None
        return fits.pop()

    @property
    def advice(self) -> str:
        if self.has_fault:
            return "A call failed, so nothing is suggested. Fix its cause, and check again."
        if self.offer:
            return f"This model is best served by {self.offer}."
        if self.is_fitted:
            return f"Its settings fit: {self.routes[0].fit}."
        each = "; ".join(f"{route.target.upstream} needs {route.fit}" for route in self.routes)
        return f"No one setting can be saved: {each}."


def check_model(name: str) -> ModelReport:
    """Make up to seven short calls on each route. Raise SottoError if there is no route."""
    catalog = model_catalog.now()
    targets = [route.target for route in catalog.get_model(name, Caller()).routes]
    return ModelReport(tuple(upstreams.wait_for_all(_check_route(catalog, t) for t in targets)))


async def _check_route(catalog: ModelCatalog, target: Target) -> RouteReport:
    # With `opens_block` wrongly set, any answer would pass for reasoning.
    prober = Prober(catalog, target, "native").override_profile(opens_block=False)
    first = await prober.ask(PUZZLE)
    if first.problem:
        return RouteReport(target, (Probe("Answers", None, first.problem.message[:500]),), None)
    native, evidence = detect_native_strategy(first, target)
    opens_block = first.opened_by_template
    prober = replace(prober, mode="native" if native else "off")
    prober = prober.override_profile(opens_block=opens_block, strategy=native or "prompted")
    seconds = sum(s.seconds for s in first.steps if isinstance(s, ModelCallStep | ErrorStep))
    probes = [
        Probe("Answers", True, f"Its first reply took {seconds:.1f} s."),
        Probe("Native reasoning", bool(native), evidence),
    ]
    if native:
        tags = Probe("Thinking tags", False, "Not needed, since it reasons by itself.")
    else:
        tags = await prober.probe_tags()
    tools, how = await prober.probe_tools("native"), "native"
    probes += [tags, tools]
    if tools.works is False:
        probes.append(await prober.probe_tools("prompted"))
        how = "prompted" if probes[-1].works else target.profile.tools
    probes += [await prober.probe_json_schema(), await prober.probe_streaming()]
    fit = Fit(native or ("prompted" if tags.works else "staged"), how, opens_block)
    is_sure = all(probe.works is not None for probe in probes)
    return RouteReport(target, tuple(probes), fit if is_sure else None)


@transaction.atomic
def save_fit(name: str, fit: Fit) -> None:
    """Save the settings, creating the model if it is missing. Raise ValidationError."""
    model = find_model(name)
    found = {"tools": fit.tools, "opens_block": fit.opens_block}
    kept = {field: value for field, value in model.profile.items() if field not in found}
    unusual = {field: value for field, value in found.items() if value != getattr(Profile(), field)}
    model.strategy, model.profile = fit.strategy, kept | unusual
    model.full_clean()
    model.save()
