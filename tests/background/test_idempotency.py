from concurrent.futures import ThreadPoolExecutor

import pytest

from sotto_app.models import Run
from tests.support.tools import add_tool
from tests.support.upstream import Say, call, refuse

ONCE = {"Idempotency-Key": "order-7"}


def queue(client):
    body = {"model": "scripted", "input": "Go.", "background": True}
    return client.post("/v1/responses", json=body, headers=ONCE).headers["X-Sotto-Run-Id"]


@pytest.fixture
def repeating(sotto):
    sotto.headers.update(ONCE)
    return sotto


def test_racing_requests_queue_one_run(sotto):
    with ThreadPoolExecutor(8) as pool:
        run_ids = set(pool.map(lambda _: queue(sotto), range(8)))
    assert run_ids == {str(Run.objects.get().id)}


def test_racing_foreground_requests_share_one_model_call(repeating, upstream, stream):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: repeating.chat(stream=stream), range(4)))
    assert {(answer.run_id, answer.content) for answer in answers} == {
        (str(Run.objects.get().id), "The answer is four.")
    }
    assert len(upstream.seen) == 1


def test_a_different_request_with_the_same_key_is_refused(repeating):
    repeating.chat("One.")
    assert repeating.chat("Two.").error["code"] == "idempotency_key_reused"


def test_each_api_key_has_keys_of_its_own(new_client):
    assert queue(new_client("one")) != queue(new_client("two"))


def test_a_request_that_failed_and_did_nothing_may_be_tried_again(repeating, upstream):
    upstream.will(refuse("Not now."), Say("Done."))
    assert [repeating.chat().status for _ in range(2)] == [400, 200]


def test_a_request_that_failed_after_a_tool_is_not_run_again(repeating, upstream, tool):
    add_tool(repeating, tool)
    upstream.will(Say(tool_calls=[call("look")]), refuse("Not now."), Say("Done."))
    first, second = (repeating.chat(server_tools=["look"]) for _ in range(2))
    assert (first.run_id, first.error) == (second.run_id, second.error)
    assert len(tool.seen) == 1
