"""What a response says, whole and streamed. `respond` checks the order of every stream."""

import threading

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from sotto_app.models import Run
from tests.support.environment import eventually
from tests.support.responses import respond, retrieve
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call, chunk, refuse

LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}
JSON = {"format": {"type": "json_object"}}
TWICE = {"reasoning": "Hm.", "reasoning_content": "Hm."}
PARTS = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Four."}]


def test_reasoning_and_answer_are_items_of_their_own(sotto, stream):
    got = respond(sotto, stream=stream)
    assert got.kinds == ["reasoning", "message"]
    assert (got.reasoning, got.text) == ("Let me see.", "The answer is four.")
    assert (got.body["status"], got.body["usage"]["total_tokens"]) == ("completed", 27)
    assert got.body["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    assert Run.objects.get(pk=got.run_id).origin == "responses"


def test_the_response_and_its_events_fit_the_sdks_own_types(sotto, upstream):
    upstream.will(Say("<thinking>Hm.</thinking>Looking.", tool_calls=[call("look", at=1)]))
    got = respond(sotto, stream=True, tools=[LOOK])
    assert Response.model_validate(got.body).output_text == "Looking."
    assert TypeAdapter(list[ResponseStreamEvent]).validate_python(got.events)


def test_text_is_passed_on_while_the_model_is_still_writing(sotto, upstream):
    upstream.will(Say("<thinking>Early.</thinking>Also early.", hold=(hold := threading.Event())))
    with sotto.sdk().responses.create(model="m", input="Hi", stream=True) as events:
        assert any(event.type == "response.output_text.delta" for event in events)
        assert upstream.open == 1
    eventually(Run.objects.exists)
    eventually(lambda: Run.objects.get().status == "cancelled")
    hold.set()


@pytest.mark.parametrize(
    "reply",
    [
        Say(reasoning="Hm.", content="Four."),
        Say(reasoning_content="Hm.", content="Four."),
        Raw(events=[chunk(TWICE), chunk({"content": "Four."}, "stop")]),
        Say("<think>Hm.</think>\n\nFour."),
        Say(PARTS),
    ],
)
def test_reasoning_is_found_wherever_it_comes(sotto, upstream, stream, reply):
    upstream.will(reply)
    got = respond(sotto, stream=stream)
    assert (got.reasoning, got.text) == ("Hm.", "Four.")


def test_thinking_that_the_template_opened_is_not_the_answer(sotto, upstream):
    upstream.will(Say("Hm.</think>Four."))
    assert respond(sotto).text == "Four."


@pytest.mark.parametrize("fields", [{}, {"reasoning": {"effort": "none"}}])
def test_tags_that_an_answer_mentions_stay_in_it(sotto, upstream, stream, fields):
    upstream.will(Say(text := "Write <think> first and </think> last."))
    got = respond(sotto, stream=stream, **fields)
    assert (got.kinds, got.text) == (["message"], text)


def test_reasoning_between_pieces_of_the_answer_loses_nothing(sotto, upstream):
    deltas = [{"reasoning": "a"}, {"content": "One"}, {"reasoning": "b"}, {"content": " two"}]
    upstream.will(Raw(events=[*map(chunk, deltas), chunk({}, "stop")]))
    got = respond(sotto, stream=True)
    assert (got.reasoning, got.text) == ("ab", "One two")
    assert retrieve(sotto, got.id).text == "One two"


def test_json_that_was_filed_as_reasoning_is_the_answer(sotto, upstream, stream):
    upstream.will(Say(reasoning='{"n": 4}'))
    assert respond(sotto, stream=stream, text=JSON, thinking={"mode": "native"}).text == '{"n": 4}'


def test_the_sdk_parses_a_schemas_answer(sotto, upstream):
    class Sum(BaseModel):
        n: int

    upstream.script = lambda body: Say('{"n": 4}' if "response_format" in body else "Hm.")
    parsed = sotto.sdk().responses.parse(model="m", input="2+2", text_format=Sum)
    assert (parsed.output_parsed, parsed.text.format.name) == (Sum(n=4), "Sum")
    assert upstream.bodies[-1]["response_format"]["json_schema"]["strict"] is True


@pytest.mark.parametrize(
    ("reply", "kinds", "reason"),
    [
        (Say("<thinking>a</thinking> b c d e"), ["reasoning", "message"], "max_output_tokens"),
        (Say("<thinking>a b c d e f"), ["reasoning"], "max_output_tokens"),
        (Say("Well", finish="content_filter"), ["message"], "content_filter"),
        (Say(tool_calls=[call("look")], finish="length"), ["function_call"], "max_output_tokens"),
    ],
)
def test_a_reply_that_was_cut_off_is_incomplete(sotto, upstream, stream, reply, kinds, reason):
    upstream.will(reply)
    got = respond(sotto, stream=stream, max_output_tokens=3, tools=[LOOK])
    assert (got.body["status"], got.body["incomplete_details"]) == (
        "incomplete",
        {"reason": reason},
    )
    assert got.kinds == kinds
    assert got.output[-1].get("status") != "completed"


def test_an_empty_reply_is_an_empty_message(sotto, upstream, stream):
    upstream.will(Say(""))
    got = respond(sotto, stream=stream)
    assert (got.kinds, got.text, got.body["status"]) == (["message"], "", "completed")


@pytest.mark.parametrize("text", [None, "Sorry."])
def test_a_refusal_is_a_part_of_its_own(sotto, upstream, stream, text):
    upstream.will(Say(text, refusal="I will not."))
    *said, refusal = respond(sotto, stream=stream).output[0]["content"]
    assert refusal == {"type": "refusal", "refusal": "I will not."}
    assert [part["text"] for part in said] == ([text] if text else [])


def test_citations_are_annotations(sotto, upstream, stream):
    source = {"url": "https://example.com", "title": "E", "start_index": 0, "end_index": 4}
    upstream.will(Say("Four.", annotations=[{"type": "url_citation", "url_citation": source}]))
    (part,) = respond(sotto, stream=stream).output[0]["content"]
    assert part["annotations"] == [source | {"type": "url_citation"}]


def test_any_text_survives(sotto, upstream, stream):
    upstream.will(Say(text := 'a\0"%d\\\n\ndata: \u2028\ud83d😀'))
    got = respond(sotto, text, instructions=text, stream=stream)
    assert got.text == text
    stored = retrieve(sotto, got.id)
    assert (stored.text, stored.body["instructions"]) == (text, text)


def test_parallel_calls_are_items_with_ids_of_their_own(sotto, upstream, stream):
    upstream.will(Say(tool_calls=[call("look", "same", at=1), call("look", "same", at=2)]))
    first, second = respond(sotto, stream=stream, tools=[LOOK]).output
    assert (first["arguments"], second["arguments"]) == ('{"at": 1}', '{"at": 2}')
    assert first["call_id"] != second["call_id"]


def test_a_server_side_call_is_never_handed_to_the_client(sotto, upstream, new_upstream, stream):
    add_tool(sotto, new_upstream())
    looking = Say("<thinking>One.</thinking>Looking.", tool_calls=[call("look")])
    upstream.will(looking, Say("<thinking>Two.</thinking>Found."))
    got = respond(sotto, stream=stream, server_tools=["look"])
    assert (got.calls, got.body["tools"], got.reasoning) == ([], [], "One.\n\nTwo.")
    assert got.text.endswith("Found.")
    assert retrieve(sotto, got.id).text == got.text


def test_a_key_that_sees_no_reasoning_sees_none(new_client, stream):
    client = new_client(hide_reasoning=True)
    got = respond(client, stream=stream)
    later = respond(client, previous_response_id=got.id)
    items = client.get(f"/v1/responses/{later.id}/input_items")
    assert got.kinds == ["message"]
    assert "Let me see" not in f"{got} {retrieve(client, got.id)} {later} {items.text}"


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (refuse("Slow down.", 429, {"Retry-After": "30"}), 429),
        (refuse("Too long."), 400),
        (Raw({"error": {"code": 400, "message": "Too long."}}), 400),
    ],
)
def test_an_early_failure_keeps_its_status(sotto, upstream, stream, reply, status):
    upstream.will(reply)
    got = respond(sotto, stream=stream)
    assert (got.status, got.error["message"]) == (status, reply.body["error"]["message"])
    assert got.headers.get("Retry-After") == reply.headers.get("Retry-After")


@pytest.mark.parametrize("ending", [[], [{"error": {"message": "Gone."}}], [chunk({}, "error")]])
def test_a_stream_that_breaks_ends_as_failed(sotto, upstream, ending):
    upstream.will(Raw(events=[chunk({"content": "The answer is"}), *ending], pause=0.05))
    got = respond(sotto, stream=True)
    assert [event["type"] for event in got.events[-2:]] == ["error", "response.failed"]
    assert (got.text, got.output[0]["status"]) == ("The answer is", "incomplete")
    assert retrieve(sotto, got.id).error == got.error
    with pytest.raises(openai.APIError):
        list(sotto.sdk().responses.create(model="m", input="Hi", stream=True))
