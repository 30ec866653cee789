"""Reasoning and opaque data that a client drops between its tool turns come back from the run."""

import pytest

from tests.support.client import user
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
