"""Reading, continuing and deleting stored responses."""

import openai
import pytest

from sotto_app.models import Run
from tests.support.client import user
from tests.support.responses import respond, result, retrieve
from tests.support.upstream import Say, call, refuse

OFF = {"thinking": {"enabled": False}}
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


def contents(body):
    return [message["content"] for message in body["messages"]]


def assert_out_of_reach(client, got):
    at = f"/v1/responses/{got.id}"
    asked = [client.get(at), client.get(f"{at}/input_items"), client.post(f"{at}/cancel")]
    assert [reply.status_code for reply in (*asked, client.delete(at))] == [404] * 4
    assert (
        respond(client, previous_response_id=got.id).error["code"] == "previous_response_not_found"
    )
    assert respond(client, [reference(got.output[-1]), user("Hi")]).status == 404


def test_a_response_is_retrieved_as_it_was_given(sotto, upstream, stream):
    upstream.will(Say("<thinking>Hm.</thinking>Looking.", tool_calls=[call("look")]))
    fields = {"instructions": "Be brief.", "tools": [LOOK], "metadata": {"a": "b"}, "top_p": 0.5}
    got = respond(sotto, stream=stream, **fields)
    stored = retrieve(sotto, got.id).body
    assert stored == got.body | {"completed_at": stored["completed_at"]}
    assert [stored[name] for name in ("instructions", "top_p")] == ["Be brief.", 0.5]


def test_a_failed_response_is_retrieved_with_its_error(sotto, upstream):
    upstream.will(refuse("Too long."))
    stored = retrieve(sotto, f"resp_{respond(sotto).run_id.replace('-', '')}")
    assert (stored.body["status"], stored.error["message"]) == ("failed", "Too long.")


def test_continuing_brings_the_history_but_not_the_instructions(sotto, upstream, stream):
    upstream.will(Say("A1"), Say("A2"), Say("A3"))
    first = respond(sotto, "Q1", instructions="Old.", stream=stream, **OFF)
    second = respond(sotto, "Q2", previous_response_id=first.id, **OFF)
    third = respond(sotto, "Q3", previous_response_id=second.id, instructions="New.", **OFF)
    assert contents(upstream.bodies[-1]) == ["New.", "Q1", "A1", "Q2", "A2", "Q3"]
    assert third.body["previous_response_id"] == second.id
    assert {str(run.conversation) for run in Run.objects.all()} == {first.run_id}


def test_two_continuations_of_one_response_do_not_see_each_other(sotto, upstream):
    upstream.will(Say("A"))
    first = respond(sotto, "Q", **OFF)
    for branch in ("left", "right"):
        respond(sotto, branch, previous_response_id=first.id, **OFF)
    assert contents(upstream.bodies[-1]) == ["Q", "A", "right"]


def test_a_call_that_is_both_inherited_and_sent_again_counts_once(sotto, upstream):
    upstream.will(Say(tool_calls=[call("look")]), Say("Found."))
    first = respond(sotto, tools=[LOOK])
    respond(sotto, [*first.calls, result("call_look", "x")], previous_response_id=first.id)
    assert upstream.bodies[-1]["messages"][-2]["tool_calls"] == [call("look")]


def test_references_stand_for_the_items_that_they_name(sotto, upstream, stream):
    upstream.will(Say(reasoning="Hm.", content="A"))
    first = respond(sotto, "Q", stream=stream)
    respond(sotto, [user("Q"), *map(reference, first.output), user("More")], **OFF)
    assert contents(upstream.bodies[-1]) == ["Q", "A", "More"]


def test_an_item_may_not_be_referred_to_twice(sotto):
    assert respond(sotto, [reference(respond(sotto).output[-1])] * 2).status == 400


def test_input_items_come_in_pages_newest_first(sotto, upstream):
    upstream.will(Say(tool_calls=[call("look")]), Say("Found."))
    first = respond(sotto, "Q", tools=[LOOK], instructions="Be brief.")
    second = respond(sotto, [result("call_look", "x")], previous_response_id=first.id)
    pages = sotto.sdk().responses.input_items
    kinds = [item.type for item in pages.list(second.id, limit=1)]
    assert kinds == ["function_call_output", "function_call", "message"]
    assert pages.list(second.id, order="asc").data[0].content[0].text == "Q"


def test_a_bad_query_names_its_field(sotto):
    at = f"/v1/responses/{respond(sotto).id}"
    for query in ({"limit": "many"}, {"limit": 101}, {"order": "up"}, {"after": "msg_0"}):
        assert [sotto.get(f"{at}/input_items", params=query).json()["error"]["param"]] == [*query]
    assert sotto.get(at, params={"stream": "true"}).status_code == 400


def test_deleting_hides_a_response_and_keeps_its_run(sotto):
    got = respond(sotto)
    sotto.sdk().responses.delete(got.id)
    assert_out_of_reach(sotto, got)
    assert sotto.get(f"/api/runs/{got.run_id}/").json()["status"] == "completed"


def test_store_false_hides_a_response_and_keeps_its_trace(sotto, stream):
    got = respond(sotto, store=False, stream=stream)
    assert got.body["store"] is False
    assert_out_of_reach(sotto, got)
    assert Run.objects.get(pk=got.run_id).steps.exists()


def test_a_key_reaches_only_its_own_responses(new_client):
    got = respond(owner := new_client())
    assert_out_of_reach(new_client(), got)
    assert retrieve(owner, got.id).status == 200


def test_what_is_no_response_is_not_found(sotto):
    for id in ("resp_nothing", "%00", f"resp_{sotto.chat().run_id.replace('-', '')}"):
        with pytest.raises(openai.NotFoundError):
            sotto.sdk().responses.retrieve(id)


def test_a_continuation_extends_the_prompt_that_a_skill_joined(sotto, upstream):
    skill = {
        "name": "refunds",
        "description": "Refunds.",
        "keywords": ["refund"],
        "body": "Be kind.",
    }
    assert sotto.post("/api/skills/", json=skill).status_code == 201
    first = respond(sotto, "I want a refund")
    respond(sotto, "Yes, go on", previous_response_id=first.id)
    before, after = (body["messages"] for body in upstream.bodies)
    assert "Be kind." in before[0]["content"]
    assert after[: len(before)] == before
