"""Background responses and approvals, through the OpenAI SDK's own calls."""

import threading
from itertools import takewhile

import pytest

from sotto_app.services.runs.approvals import decide_call
from tests.support.environment import eventually
from tests.support.responses import events_in, respond, retrieve
from tests.support.tools import add_tool, results
from tests.support.upstream import Raw, Say, call, refuse

ASKED = {"model": "m", "input": "Go", "background": True, "extra_body": {"server_tools": ["look"]}}
KINDS = ["reasoning", "mcp_call", "reasoning", "mcp_call", "reasoning", "message"]


@pytest.fixture
def tool(sotto, upstream, new_upstream):
    """A tool that the model calls twice, with the same id each time."""

    def script(body):
        if (done := len(results(body))) < 2:
            return Say(f"<thinking>Step {done}.</thinking>", tool_calls=[call("look", n=done)])
        return Say("<thinking>Enough.</thinking>Found.")

    upstream.script = script
    (server := new_upstream()).will(Raw({"seen": True}))
    add_tool(sotto, server)
    return server


def ended(client, id):
    responses = client.sdk().responses

    def poll():
        response = responses.retrieve(id)
        return response.status not in ("queued", "in_progress") and response

    return eventually(poll)


def test_a_background_response_is_queued_and_then_polled(sotto, tool, new_worker):
    queued = sotto.sdk().responses.create(**ASKED)
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    new_worker()
    done = ended(sotto, queued.id)
    assert (done.status, done.output_text) == ("completed", "Found.")
    assert [item.type for item in done.output] == KINDS
    assert (done.output[3].arguments, done.output[3].output) == ('{"n": 1}', '{"seen": true}')


def test_a_stream_gives_what_a_poll_gives(sotto, tool, worker):
    got = respond(sotto, background=True, stream=True, server_tools=["look"])
    assert got.kinds == KINDS
    assert got.body == retrieve(sotto, got.id).body


def test_a_stream_is_taken_up_again_while_the_run_goes_on(sotto, tool, worker):
    tool.will(Raw({}), Raw({}, hold=(hold := threading.Event())))
    responses = sotto.sdk().responses
    with responses.create(**ASKED, stream=True) as events:
        seen = list(takewhile(lambda event: getattr(event, "delta", "") != "Step 1.", events))
    id, last = seen[0].response.id, seen[-1].sequence_number
    assert responses.retrieve(id).status == "in_progress"
    with responses.retrieve(id, stream=True, starting_after=last) as events:
        hold.set()
        seen += events
    assert [event.to_dict() for event in seen] == retrieve(sotto, id, stream="true").events


def test_a_stream_resumes_after_any_event(sotto, worker):
    whole = respond(sotto, background=True, stream=True)
    for last in range(len(whole.events) + 1):
        rest = sotto.get(f"/v1/responses/{whole.id}?stream=true&starting_after={last}")
        assert events_in(rest.content) == whole.events[last + 1 :]


def test_the_sdks_stream_helper_reconnects(sotto, tool, worker):
    id = sotto.sdk().responses.create(**ASKED).id
    with sotto.sdk().responses.stream(response_id=id, starting_after=4) as events:
        assert next(events).sequence_number == 5
        assert events.get_final_response().output_text == "Found."


def test_a_stream_goes_on_when_another_worker_takes_the_run(sotto, upstream, new_worker):
    upstream.will(Say("Never.", hold=threading.Event()), Say("Second try."))
    first = new_worker()
    with sotto.sdk().responses.create(
        model="m", input="Go", background=True, stream=True
    ) as events:
        eventually(lambda: upstream.open)
        first.stop()
        new_worker()
        said = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert said == ["Second try."]


def test_cancelling_stops_the_model_and_ends_the_stream(sotto, upstream, worker):
    upstream.will(Say("Never.", hold=threading.Event()))
    responses = sotto.sdk().responses
    with responses.create(model="m", input="Go", background=True, stream=True) as events:
        id = next(events).response.id
        eventually(lambda: upstream.open)
        assert [responses.cancel(id).status for _ in range(2)] == ["cancelled"] * 2
        assert list(events)[-1].response.status == "cancelled"
    eventually(lambda: upstream.abandoned)


def test_cancelling_leaves_a_finished_response_as_it_is(sotto, worker):
    id = respond(sotto, background=True, stream=True).id
    assert sotto.sdk().responses.cancel(id).status == "completed"
    assert sotto.post(f"/v1/responses/{respond(sotto).id}/cancel").status_code == 400


def test_deleting_an_unfinished_response_cancels_it(sotto):
    got = respond(sotto, background=True)
    assert respond(sotto, previous_response_id=got.id).status == 400
    sotto.sdk().responses.delete(got.id)
    assert sotto.get(f"/api/runs/{got.run_id}/").json()["status"] == "cancelled"


def test_a_failure_is_in_the_response(sotto, upstream, worker):
    upstream.will(refuse("Too long."))
    got = respond(sotto, background=True, stream=True)
    assert (got.events[-1]["type"], got.error["message"]) == ("response.failed", "Too long.")


def test_its_output_can_be_sent_back_as_history(sotto, tool, upstream, worker):
    first = respond(sotto, "Go", background=True, stream=True, server_tools=["look"])
    history = [
        {"role": "user", "content": "Go"},
        *first.output,
        {"role": "user", "content": "And?"},
    ]
    assert respond(sotto, history, server_tools=["look"]).text == "Found."
    assert (len(results(upstream.bodies[-1])), len(tool.seen)) == (2, 2)


def test_only_the_chosen_samples_reasoning_is_shown(sotto, worker):
    got = respond(sotto, background=True, stream=True, thinking={"samples": 3})
    assert (got.kinds, got.reasoning) == (["reasoning", "message"], "Let me see.")


def test_a_key_that_sees_no_reasoning_sees_no_results_either(new_client, tool, worker):
    client = new_client(hide_reasoning=True)
    got = respond(client, background=True, stream=True, server_tools=["look"])
    assert got.kinds == ["mcp_call", "mcp_call", "message"]
    assert not any(secret in str(got.events) for secret in ("Step", "Enough", "seen"))


@pytest.fixture
def guarded(sotto, upstream, new_upstream):
    upstream.will(Say(tool_calls=[call("pay")]), Say("Paid."))
    add_tool(sotto, server := new_upstream(), "pay", needs_approval=True)
    return server


def test_a_foreground_response_says_that_it_needs_approval(sotto, guarded, worker, stream):
    got = respond(sotto, stream=stream, server_tools=["pay"])
    assert (got.body["status"], got.kinds, guarded.seen) == ("completed", ["message"], [])
    assert "needs approval" in got.text
    assert got.headers.get("X-Sotto-Run-Status") == (None if stream else "awaiting_approval")
    assert retrieve(sotto, got.id).body["status"] == "in_progress"
    decide_call(got.run_id, None, approved=True, by="test")
    assert ended(sotto, got.id).output_text == "Paid."


def test_a_chat_completion_says_that_it_needs_approval(sotto, guarded, stream):
    answer = sotto.chat(stream=stream, server_tools=["pay"])
    assert ("needs approval" in answer.content, answer.finish, answer.calls) == (True, "stop", [])
    assert answer.headers.get("X-Sotto-Run-Status") == (None if stream else "awaiting_approval")


def test_a_background_stream_waits_for_the_approval(sotto, guarded, worker):
    got = respond(sotto, background=True, server_tools=["pay"])
    with sotto.sdk().responses.retrieve(got.id, stream=True) as events:
        eventually(
            lambda: retrieve(sotto, got.id).headers["X-Sotto-Run-Status"].startswith("await")
        )
        decide_call(got.run_id, None, approved=True, by="test", arguments='{"sum": 1}')
        final = list(events)[-1].response
    assert (final.output[0].arguments, final.output_text) == ('{"sum": 1}', "Paid.")
