"""Fitting a long history into a model's context: counting, compacting and truncating it."""

import openai
import pytest

from sotto_app.models import Model, Run
from sotto_app.services.traces.serialization import load_plan_without_history
from tests.support.client import user
from tests.support.responses import respond, result
from tests.support.upstream import Say

HISTORY = [
    {"role": "developer", "content": "Work in /src."},
    user("Find the bug."),
    {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
    result("c", "A long file."),
    {"role": "assistant", "content": "It is on line 9."},
    user("Fix it."),
]


def test_input_tokens_count_a_stored_history_and_call_no_model(sotto, upstream):
    earlier = respond(sotto, "word " * 500)
    count = sotto.sdk().responses.input_tokens.count
    alone = count(model="scripted", input="And then?")
    continued = count(model="scripted", input="And then?", previous_response_id=earlier.id)
    assert alone.object == "response.input_tokens"
    assert 0 < alone.input_tokens < 10 < 500 < continued.input_tokens < 550
    assert len(upstream.seen) == Run.objects.count() == 1


def test_a_compacted_history_continues_from_its_summary(sotto, upstream):
    upstream.will(Say("Line 9 is wrong."), Say("Fixed."), Say("All is done."))
    sdk = sotto.sdk().responses
    compacted = sdk.compact(model="scripted", input=HISTORY, instructions="Be brief.")
    assert (compacted.object, compacted.usage.input_tokens) == ("response.compaction", 20)
    *kept, summary = compacted.output
    assert [item.content[0].text for item in kept] == ["Work in /src.", "Find the bug.", "Fix it."]
    assert summary.type == "compaction"
    assert b"A long file." in upstream.seen[0].raw
    assert b"thinking" not in upstream.seen[0].raw

    shorter = [item.to_dict(warnings=False) for item in compacted.output]
    continued = sdk.create(model="scripted", input=[*shorter, user("Go on.")])
    assert b"Line 9 is wrong." in upstream.seen[1].raw
    assert b"A long file." not in upstream.seen[1].raw

    again = sdk.compact(model="scripted", previous_response_id=continued.id)
    assert [item.type for item in again.output] == ["message"] * 4 + ["compaction"]
    assert b"Fixed." in upstream.seen[2].raw


@pytest.mark.parametrize("reply", [Say(" "), Say("It began with", finish="length")])
def test_half_a_summary_never_replaces_a_history(sotto, upstream, reply):
    upstream.will(reply)
    with pytest.raises(openai.InternalServerError, match="whole summary"):
        sotto.sdk().responses.compact(model="scripted", input=HISTORY)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"truncation": "auto"}, "truncation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        (
            {"input": [{"type": "compaction", "encrypted_content": "gAAA"}]},
            "input[0].encrypted_content",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(sotto, upstream, fields, param):
    refused = respond(sotto, **fields)
    assert (refused.status, refused.error["param"], upstream.seen) == (400, param, [])


def test_truncation_drops_the_earliest_turns(sotto, upstream):
    Model.objects.create(name="scripted", context_tokens=1000)
    turns = [
        {"role": role, "content": f"{role}-{number} " + "word " * 100}
        for number in range(10)
        for role in ("user", "assistant")
    ]
    got = respond(sotto, [*turns, user("Last")], instructions="Be brief.", truncation="auto")
    system, *sent = upstream.bodies[0]["messages"]
    assert system["content"].startswith("Be brief.")
    assert sent == [*turns[16:], user("Last")]
    assert "truncation" not in upstream.bodies[0]
    trace = sotto.get(f"/api/runs/{got.run_id}/").json()
    assert trace["left_out"] == ["the first 16 messages (truncation)"]
    assert load_plan_without_history(Run.objects.get()).dropped_messages == range(1, 17)

    respond(sotto, [*turns[:2], user("Last")], truncation="auto")
    assert len(upstream.bodies[1]["messages"]) == 4


def test_truncation_reaches_an_upstream_that_has_it(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="openai")
    respond(sotto, model="gpt-5-pro", truncation="auto")
    assert (upstream.seen[0].path, upstream.bodies[0]["truncation"]) == ("/v1/responses", "auto")
