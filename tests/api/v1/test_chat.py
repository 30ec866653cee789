import threading

import pytest

from sotto_app.models import Run
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.upstream import UPSTREAM_KEY, Say, call

LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


def test_thinking_and_answer_arrive_apart(sotto, stream):
    answer = sotto.chat(stream=stream)
    assert (answer.reasoning, answer.content) == ("Let me see.", "The answer is four.")
    assert answer.finish == "stop"


def test_the_trace_is_stored_before_the_reply_ends(sotto, stream):
    run = Run.objects.get(pk=sotto.chat(stream=stream).run_id)
    assert (run.status, run.strategy, run.usage.total) == ("completed", "prompted", 27)
    assert [step.type for step in run.steps.all()] == ["model_call", "thinking", "answer"]


def test_the_openai_sdk_reads_the_reasoning(sotto):
    reply = sotto.sdk().chat.completions.create(model="scripted", messages=[user("Hello")])
    assert reply.choices[0].message.reasoning_content == "Let me see."


def test_text_is_passed_on_while_the_model_is_still_writing(sotto, upstream):
    upstream.will(Say("<thinking>Early.</thinking>Also early.", hold=(hold := threading.Event())))
    chunks = sotto.sdk().chat.completions.create(model="m", messages=[user("Hi")], stream=True)
    assert any(chunk.choices[0].delta.content for chunk in chunks)
    assert upstream.open == 1
    hold.set()


def test_usage_is_streamed_only_on_request(sotto):
    assert sotto.chat(stream=True, stream_options={}).usage is None
    assert sotto.chat(stream=True).usage["total_tokens"] == 27


def test_the_clients_tools_come_back_as_calls(sotto, upstream, stream):
    calls = [call("look", "a", where="up"), call("look", "b", where="down")]
    upstream.will(Say("<thinking>Both.</thinking>", tool_calls=calls))
    answer = sotto.chat(tools=[LOOK], stream=stream)
    assert (answer.calls, answer.finish, answer.content) == (calls, "tool_calls", "")


def test_unknown_parameters_and_images_reach_the_upstream_and_sottos_do_not(sotto, upstream):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    message = user([{"type": "text", "text": "What is it?"}, picture])
    sotto.chat([message], top_k=7, thinking={"effort": "low"}, skills=[], server_tools=[])
    (body,) = upstream.bodies
    assert body.keys() == {"model", "messages", "top_k"}
    assert body["messages"][-1] == message


def test_each_of_n_choices_has_its_own_thinking(sotto, upstream):
    upstream.will(*(Say(f"<thinking>T{n}</thinking>A{n}") for n in range(3)))
    answer = sotto.chat(n=3)
    messages = [choice["message"] for choice in answer.payloads[0]["choices"]]
    pairs = sorted((each["reasoning_content"], each["content"]) for each in messages)
    assert pairs == [("T0", "A0"), ("T1", "A1"), ("T2", "A2")]
    assert answer.usage["prompt_tokens"] == 60


def test_the_sdk_assembles_several_choices_whichever_speaks_first(sotto, upstream):
    reply = "<thinking>Let me see.</thinking>The answer is four."
    upstream.script = lambda body: Say(reply, delay=0.1 * (body["seed"] == 0))
    with sotto.sdk().chat.completions.stream(
        model="m", messages=[user("Hi")], n=2, seed=0
    ) as chunks:
        choices = chunks.get_final_completion().choices
    assert [choice.message.content for choice in choices] == ["The answer is four."] * 2


def test_only_sottos_own_key_reaches_the_upstream(sotto, upstream):
    sotto.chat()
    assert upstream.seen[0].headers.getall("Authorization") == [f"Bearer {UPSTREAM_KEY}"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_cancels_the_call_and_the_run(sotto, upstream, streamed):
    upstream.will(Say("<thinking>A long thought", hold=threading.Event()))
    body = {"model": "m", "messages": [user("Hi")], "stream": streamed}
    with pytest.raises(Exception, match="timed out"):
        sotto.post("/v1/chat/completions", json=body, timeout=1)
    eventually(lambda: upstream.abandoned == 1)
    run = eventually(Run.objects.filter(status="cancelled").first)
    assert run.steps.filter(type="thinking").exists() == streamed


def test_a_key_that_may_not_see_reasoning_gets_only_the_answer(new_client, stream):
    answer = new_client(hide_reasoning=True).chat(stream=stream)
    assert (answer.reasoning, answer.content) == ("", "The answer is four.")


def test_the_demo_thinks_uses_a_tool_and_says_that_it_is_scripted(sotto, configure, stream):
    configure(UPSTREAM_BASE_URL="")
    answer = sotto.chat("Three small words", model="demo", stream=stream)
    assert "scripted" in answer.content
    assert "has 3 words" in answer.content
    seen = ("thinking", "tool_call", "tool_result", "answer")
    steps = Run.objects.get().steps.filter(type__in=seen)
    assert [step.type for step in steps] == [*seen[:3], "thinking", "answer"]


def test_the_demo_never_stands_in_for_another_model(sotto, configure):
    configure(UPSTREAM_BASE_URL="")
    answer = sotto.chat(model="gpt-4o")
    assert answer.status == 404
    assert "UPSTREAM_BASE_URL" in answer.error["message"]
