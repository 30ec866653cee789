import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sotto_app.models import Run
from tests.support.environment import eventually
from tests.support.responses import respond
from tests.support.tools import add_tool
from tests.support.upstream import Say, call, refuse


def chat(client, text="Hi", **fields):
    answer = client.chat(text, **fields)
    answer.text = answer.content
    return answer


@pytest.fixture(params=[chat, respond])
def ask(request):
    def with_key(client, *text, **fields):
        client.headers["Idempotency-Key"] = "order-17"
        return request.param(client, *text, **fields)

    return with_key


def test_a_repeat_gets_the_same_run(sotto, upstream, ask, stream):
    first, again = ask(sotto), ask(sotto, stream=stream)
    assert (again.run_id, again.reasoning, again.text) == (first.run_id, "Let me see.", first.text)
    assert len(upstream.seen) == 1


def test_repeats_that_arrive_meanwhile_wait_for_the_first(sotto, upstream, ask):
    upstream.will(Say("Once.", hold=(hold := threading.Event())))
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(ask, sotto) for _ in range(4)]
        eventually(lambda: upstream.open)
        hold.set()
    assert {(each.result().run_id, each.result().text) for each in asked} == {
        (str(Run.objects.get().id), "Once.")
    }


def test_the_key_is_refused_for_another_request(sotto, ask):
    ask(sotto, "One")
    assert ask(sotto, "Two").error["code"] == "idempotency_key_reused"


def test_a_request_that_failed_without_effect_is_tried_afresh(sotto, upstream, ask):
    upstream.will(refuse("No."), Say("Yes."))
    assert (ask(sotto).status, ask(sotto).text) == (400, "Yes.")


def test_two_api_keys_may_use_the_same_one(new_client, ask):
    assert ask(new_client()).run_id != ask(new_client()).run_id


def test_a_repeat_hides_reasoning_as_the_first_did(new_client, ask, stream):
    client = new_client(hide_reasoning=True)
    assert [ask(client, stream=stream).reasoning for _ in range(2)] == ["", ""]


def test_a_request_that_failed_after_a_tool_is_not_run_again(sotto, upstream, new_upstream, ask):
    add_tool(sotto, tool := new_upstream())
    upstream.will(Say(tool_calls=[call("look")]), refuse("Not now."), Say("Done."))
    first, again = (ask(sotto, server_tools=["look"]) for _ in range(2))
    assert (again.run_id, again.status, len(tool.seen)) == (first.run_id, 400, 1)


def test_racing_background_requests_queue_one_run(sotto):
    asked = {"model": "m", "input": "Go", "background": True}
    sotto.headers["Idempotency-Key"] = "order-17"
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: sotto.post("/v1/responses", json=asked), range(8)))
    assert {reply.json()["id"] for reply in replies} == {f"resp_{Run.objects.get().id.hex}"}
