from concurrent.futures import ThreadPoolExecutor

import pytest

from sotto_app.models import Run
from tests.support.runs import queue, reaches, steps
from tests.support.tools import add_tool, error_in, results
from tests.support.upstream import Say, call


@pytest.fixture(autouse=True)
def refund(sotto, upstream, tool):
    add_tool(sotto, tool, "refund", needs_approval=True)
    upstream.will(Say(tool_calls=[call("refund", amount=900)]), Say("Done."))


def paused(client):
    return reaches(queue(client, server_tools=["refund"]), "awaiting_approval").id


def decide(client, run_id, verb="approve", **body):
    return client.post(f"/api/runs/{run_id}/{verb}/", json=body)


def test_a_paused_run_holds_no_worker_and_goes_on_once_approved(sotto, tool, settings, worker):
    settings.SOTTO_WORKER_RUNS = 1
    run_id = paused(sotto)
    reaches(queue(sotto), "completed")
    assert not tool.seen
    assert decide(sotto, run_id).json()["status"] == "queued"
    reaches(run_id, "completed")
    assert tool.bodies == [{"amount": 900}]
    assert steps(run_id, "approval")[0].by == "the key 'administrator'"


def test_an_edited_call_runs_with_the_new_arguments(sotto, upstream, tool, worker):
    decide(sotto, run_id := paused(sotto), arguments={"amount": 9})
    reaches(run_id, "completed")
    assert tool.bodies == [{"amount": 9}]
    assert "A reviewer changed the arguments" in results(upstream.bodies[-1])[0]


def test_a_rejection_goes_to_the_model_with_its_note(sotto, upstream, tool, worker):
    decide(sotto, run_id := paused(sotto), "reject", note="Too much.")
    reaches(run_id, "completed")
    assert error_in(results(upstream.bodies[-1])[0]).endswith("Too much.")
    assert not tool.seen


def test_a_foreground_request_is_told_and_its_run_goes_on(sotto, tool, stream, worker):
    answer = sotto.chat(server_tools=["refund"], stream=stream)
    assert (answer.status, answer.finish, answer.calls) == (200, "stop", [])
    assert "refund needs approval" in answer.content
    assert answer.headers.get("X-Sotto-Run-Status") == (None if stream else "awaiting_approval")
    decide(sotto, answer.run_id)
    reaches(answer.run_id, "completed")
    assert len(tool.seen) == 1


def test_each_of_several_calls_is_decided_by_name(sotto, upstream, tool, worker):
    calls = [call("refund", "one", amount=1), call("refund", "two", amount=2)]
    upstream.will(Say(tool_calls=calls), Say("Done."))
    run_id = paused(sotto)
    assert "one (refund), two (refund)" in decide(sotto, run_id).json()["detail"]
    assert decide(sotto, run_id, "reject", call_id="one").json()["status"] == "awaiting_approval"
    assert decide(sotto, run_id, call_id="one").status_code == 409
    decide(sotto, run_id, call_id="two")
    reaches(run_id, "completed")
    assert tool.bodies == [{"amount": 2}]


def test_a_repeated_approval_does_not_fall_on_the_next_call(sotto, upstream, tool, worker):
    upstream.will(Say(tool_calls=[call("refund", amount=1)]))
    decide(sotto, run_id := paused(sotto), position=1)
    reaches(run_id, "awaiting_approval")
    assert decide(sotto, run_id, position=1).status_code == 409
    assert len(tool.seen) == 1


def test_of_decisions_made_at_once_only_one_counts(sotto):
    run_id = sotto.chat(server_tools=["refund"]).run_id
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda verb: decide(sotto, run_id, verb), ["approve", "reject"] * 2)
    assert sorted(reply.status_code for reply in replies) == [200, 409, 409, 409]


def test_a_cancelled_run_cannot_be_approved(sotto):
    run_id = sotto.chat(server_tools=["refund"]).run_id
    sotto.post(f"/api/runs/{run_id}/cancel/")
    assert "it is cancelled" in decide(sotto, run_id).json()["detail"]


def test_an_ordinary_key_cannot_approve_even_its_own_run(new_client):
    client = new_client()
    assert decide(client, client.chat(server_tools=["refund"]).run_id).status_code == 403


def test_a_malformed_decision_approves_nothing(sotto):
    run_id = sotto.chat(server_tools=["refund"]).run_id
    for body in ({"argumnets": {}}, {"arguments": "{}"}, {"note": "\0"}, {"approved": False}, []):
        assert sotto.post(f"/api/runs/{run_id}/approve/", json=body).status_code == 400
    assert Run.objects.get().status == "awaiting_approval"


def test_a_repeated_approval_does_not_pass_for_a_later_call_with_the_same_id(
    sotto, upstream, tool, worker
):
    add_tool(sotto, tool, needs_approval=True)
    upstream.will(*(Say(tool_calls=[call("look", amount=n)]) for n in (1, 1000)), Say("Done."))
    run_id = queue(sotto, server_tools=["look"])
    path = f"/api/runs/{run_id}/approve/"
    reaches(run_id, "awaiting_approval")
    sotto.post(path, json={"call_id": "call_look"}).raise_for_status()
    reaches(run_id, "awaiting_approval")
    repeated = sotto.post(path, json={"call_id": "call_look"})
    assert (repeated.status_code, "position" in repeated.text, len(tool.seen)) == (409, True, 1)
    position = [step.type for step in steps(run_id)].index("tool_call", 2)
    sotto.post(path, json={"position": position}).raise_for_status()
    reaches(run_id, "completed")
