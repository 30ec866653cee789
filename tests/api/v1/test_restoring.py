"""Reasoning and opaque data that a client drops between its tool turns come back from the run."""

import asyncio

import pytest

from sotto_app.models import Run, StoredStep
from sotto_app.services.operations import retention
from sotto_app.services.platform import cache
from sotto_app.services.traces import reading, storage
from sotto_app.services.traces.reading import turn_cache
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.responses import respond, result
from tests.support.upstream import Say, call

LOOK = {"name": "look", "parameters": {"type": "object"}}
TOOLS = {"tools": [{"type": "function", **LOOK}]}
SIGNATURE = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
CALLS = [call("look", "a", at=1), call("look", "b", at=2)]
RESULTS = [result("a", "1"), result("b", "2")]


def by_chat(client, stream):
    tools = [{"type": "function", "function": LOOK}]
    first = client.chat("Q", tools=tools, stream=stream)
    answers = [{"role": "tool", "tool_call_id": id, "content": "1"} for id in "ab"]
    client.chat([user("Q"), first.message, *answers], tools=tools)


def by_bare_calls(client, stream):
    first = respond(client, "Q", stream=stream, store=False, **TOOLS)
    bare = [{name: value for name, value in each.items() if name != "id"} for each in first.calls]
    respond(client, [user("Q"), *bare, *RESULTS], **TOOLS)


def by_calls_beside_their_results(client, stream):
    one, two = respond(client, "Q", stream=stream, **TOOLS).calls
    respond(client, [user("Q"), one, RESULTS[0], two, RESULTS[1]], **TOOLS)


def by_reference(client, stream):
    output = respond(client, "Q", stream=stream, **TOOLS).output
    respond(client, [user("Q"), *({"id": item["id"]} for item in output), *RESULTS], **TOOLS)


def by_id_with_new_instructions(client, stream):
    first = respond(client, "Q", instructions="Old.", stream=stream, **TOOLS)
    respond(client, RESULTS, previous_response_id=first.id, instructions="New.", **TOOLS)


WAYS = [
    by_chat,
    by_bare_calls,
    by_calls_beside_their_results,
    by_reference,
    by_id_with_new_instructions,
]


def turn_in(body):
    (turn,) = (message for message in body["messages"] if message["role"] == "assistant")
    return turn


@pytest.mark.parametrize("converse", WAYS)
def test_reasoning_is_restored_even_if_the_key_never_saw_it(
    new_client, upstream, configure, stream, converse
):
    configure(UPSTREAM_PROVIDER="deepseek")
    upstream.will(Say(reasoning_content="Plan.", tool_calls=CALLS), Say("Found."))
    converse(new_client(hide_reasoning=True), stream)
    assert turn_in(upstream.bodies[1])["reasoning_content"] == "Plan."


@pytest.mark.parametrize("converse", WAYS)
def test_a_signature_is_restored(sotto, upstream, configure, converse):
    configure(UPSTREAM_PROVIDER="gemini")
    upstream.will(Say(tool_calls=(signed := [CALLS[0] | SIGNATURE, CALLS[1]])), Say("Found."))
    converse(sotto, False)
    assert turn_in(upstream.bodies[1])["tool_calls"] == signed


def test_nothing_is_restored_for_another_history_or_key(sotto, new_client, upstream):
    upstream.will(Say(reasoning_content="Plan.", tool_calls=CALLS), Say("Found."))
    calls = respond(sotto, "Q", **TOOLS).calls
    respond(sotto, [user("Another"), *calls, *RESULTS], **TOOLS)
    respond(new_client(), [user("Q"), *calls, *RESULTS], **TOOLS)
    assert len(upstream.bodies) == 3
    assert "Plan." not in str(upstream.bodies)


@pytest.mark.parametrize(("provider", "wanted"), [("deepseek", True), ("mistral", False)])
def test_echoed_reasoning_goes_back_as_the_provider_wants(
    sotto, upstream, configure, provider, wanted
):
    configure(UPSTREAM_PROVIDER=provider)
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Plan."}]}
    made = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    respond(sotto, [user("Q"), thought, made, RESULTS[0]], **TOOLS)
    assert ("reasoning_content" in turn_in(upstream.bodies[0])) is wanted


def take_turns(client, upstream, count, **fields):
    """Return the history after an agent's turns, and the ids of their runs."""
    history, ids, tools = [user("Q")], [], [{"type": "function", "function": LOOK}]
    for number in range(count):
        upstream.will(Say(reasoning_content=f"Plan {number}.", tool_calls=[call("look", "a")]))
        reply = client.chat(history, tools=tools, **fields)
        calls = {"role": "assistant", "tool_calls": reply.message["tool_calls"]}
        history += [calls, {"role": "tool", "tool_call_id": "a", "content": "1"}]
        ids.append(Run.objects.latest("id").id)
    return history, ids


def list_plans(body):
    return [each.get("reasoning_content") for each in body["messages"] if "tool_calls" in each]


@pytest.fixture
def empty_cache(server, configure):
    configure(UPSTREAM_PROVIDER="deepseek")
    cache.invalidate(storage.ERASURES)
    eventually(lambda: not turn_cache.size)


def test_an_earlier_run_is_read_only_once(sotto, upstream, empty_cache):
    history, _ = take_turns(sotto, upstream, 3)
    StoredStep.objects.filter(type="thinking").update(body={"text": "Read again."})

    sotto.chat(history)

    assert list_plans(upstream.bodies[-1]) == ["Plan 0.", "Plan 1.", "Read again."]


def test_cached_turns_are_written_anew_for_another_provider(
    sotto, upstream, configure, empty_cache
):
    history, _ = take_turns(sotto, upstream, 2)
    configure(UPSTREAM_PROVIDER="openai")
    sotto.chat(history)
    assert list_plans(upstream.bodies[-1]) == [None, None]


@pytest.mark.parametrize("erases_end_user", [False, True])
def test_an_erasure_empties_the_cache_of_turns(sotto, upstream, empty_cache, erases_end_user):
    history, ids = take_turns(sotto, upstream, 2, user="customer-17")
    assert turn_cache.size

    if erases_end_user:
        sotto.post("/api/runs/forget/", json={"end_user": "customer-17"}).raise_for_status()
    else:
        asyncio.run(retention.erase_response(ids[0]))

    eventually(lambda: not turn_cache.size, seconds=10)
    sotto.chat(history, user="customer-17")
    assert "Plan 0." not in str(upstream.bodies[-1])


@pytest.mark.parametrize("field", ["keep_no_text", "mask_personal_data"])
def test_text_that_is_not_stored_is_not_cached(new_client, upstream, empty_cache, field):
    take_turns(new_client(**{field: True}), upstream, 3)
    assert list_plans(upstream.bodies[-1]) == ["Plan 0.", "Plan 1."]
    assert not turn_cache.size


def test_the_cache_of_turns_is_bounded_in_bytes_and_time(sotto, upstream, empty_cache, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CACHED_BYTES", 20_000)
    take_turns(sotto, upstream, 8)
    assert list_plans(upstream.bodies[-1]) == [f"Plan {number}." for number in range(7)]
    assert 0 < turn_cache.size <= 20_000

    monkeypatch.setattr(reading, "MAX_UNUSED_SECONDS", 0)
    eventually(lambda: not turn_cache.size, seconds=10)
