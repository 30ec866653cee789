"""The loop's promises, over plans and models drawn at random. They need no server."""

import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.core.outcome import AnswerDelta, ThinkingDelta
from sotto_app.core.plan import Limits, Plan, Profile, Target, ThinkingConfig, ToolResult, ToolSpec
from sotto_app.core.thinking import with_strategy
from sotto_app.runtime.concurrency import iterate_without_event_loop, run_in_order
from sotto_app.runtime.loop import Loop, ModelTraits, RunIO
from tests.support.client import user
from tests.support.upstream import Say, call


class ScriptedIO(RunIO):
    """Its model makes the given rounds of calls and then answers, judging only by the request."""

    run_jobs = staticmethod(run_in_order)

    def __init__(self, rounds):
        self.rounds, self.called, self.traits = rounds, Counter(), ModelTraits()

    async def next_target(self, targets, failures):
        return None if failures else targets[0]

    async def send(self, target, request):
        body = request.body
        done = sum("tool_calls" in message for message in body["messages"])
        results = [m["content"].split("\n")[0] for m in body["messages"] if m["role"] == "tool"]
        if done < len(self.rounds) and "tools" in body and body.get("tool_choice") != "none":
            calls = [call(name, f"c{n}", step=done) for n, name in enumerate(self.rounds[done])]
            say = Say(f"<think>Round {done}.</think>One moment.", tool_calls=calls)
        else:
            say = Say(f"<think>Enough.</think>I saw {json.dumps(results)}")
        raw = say.wire(body)
        for payload in raw.events[:-1] if raw.events else [raw.body]:
            yield [payload]

    async def call_tool(self, call, idempotency_key):
        self.called[idempotency_key] += 1
        return ToolResult(f"{call.name} {call.arguments}")

    async def save(self, steps):
        pass


def run(plan, rounds, steps):
    io = ScriptedIO(rounds)
    batches = iterate_without_event_loop(Loop("run", plan, steps, io).events())
    events = [event for batch in batches for event in batch]
    return events, io.called


def ending(events):
    outcome = events[-1].outcome
    calls = [[(c.name, c.arguments) for c in choice.calls] for choice in outcome.choices]
    return outcome.status, [(c.content, c.finish) for c in outcome.choices], calls


@st.composite
def plans(draw, retry_safe=True):
    servers = (ToolSpec("read", retry_safe=retry_safe), ToolSpec("sum", retry_safe=retry_safe))
    servers = draw(st.sampled_from([(), servers]))
    thinking = ThinkingConfig(
        mode=draw(st.sampled_from(["prompted", "staged", "native", "off"])),
        max_tool_iterations=draw(st.integers(0, 4)),
        samples=draw(st.sampled_from([1, 1, 3])),
        select=draw(st.sampled_from(["vote", "judge"])),
        revisions=draw(st.sampled_from([0, 0, 2])),
    )
    plan = Plan(
        "m",
        (Target("u", "m", Profile()),),
        [user("Go.")],
        thinking,
        choices=draw(st.integers(1, 2)) if not (thinking.has_drafts or servers) else 1,
        streamed=draw(st.booleans()),
        tools=tuple(tool.as_openai_tool() for tool in (ToolSpec("clients"), *servers)),
        server_tools=servers,
        limits=Limits(stop_repeats=True),
    )
    return with_strategy(plan)


names = st.sampled_from(["read", "read", "sum", "sum", "unknown", "clients"])
scripts = st.lists(st.lists(names, min_size=1, max_size=3), max_size=4)


@settings(max_examples=120)
@given(plans(), scripts)
def test_resuming_from_any_prefix_reaches_the_same_end(plan, rounds):
    steps = []
    expected = ending(run(plan, rounds, steps)[0])
    for length in range(len(steps) + 1):
        resumed = steps[:length]
        assert ending(run(plan, rounds, resumed)[0]) == expected
        assert resumed[:length] == steps[:length]


@settings(max_examples=60)
@given(plans(retry_safe=False), scripts)
def test_a_tool_that_is_not_retry_safe_is_never_started_twice(plan, rounds):
    steps = []
    run(plan, rounds, steps)
    for length in range(len(steps) + 1):
        resumed = steps[:length]
        _, called = run(plan, rounds, resumed)
        starts, turn = Counter(), 0
        for step in resumed:
            turn += step.type == "model_call"
            if step.type == "tool_started":
                starts[turn, step.call_id] += 1
        assert max([*starts.values(), *called.values()], default=0) <= 1


@given(plans(), scripts)
def test_the_deltas_add_up_to_the_outcome(plan, rounds):
    events, _ = run(plan, rounds, [])
    for index, choice in enumerate(events[-1].outcome.choices):
        for kind, whole in ((ThinkingDelta, choice.reasoning), (AnswerDelta, choice.content)):
            assert "".join(e.text for e in events if type(e) is kind and e.choice == index) == whole
