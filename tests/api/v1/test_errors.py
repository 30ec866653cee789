import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.models import Run
from sotto_app.services.routing import upstreams
from sotto_app.services.traces.serialization import load_messages, load_steps
from tests.support.client import Client, user
from tests.support.upstream import UPSTREAM_KEY, Raw, Say, call, chunk, refuse

CHAT = "/v1/chat/completions"


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(upstreams, "FIRST_WAIT_SECONDS", 0.001)


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", "Basic abc"])
def test_a_missing_or_wrong_key_gets_401(sotto, upstream, authorization):
    response = sotto.post(CHAT, json={}, headers={"Authorization": authorization})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    assert not upstream.seen


def test_health_needs_no_key(server):
    assert Client(server, "none").get("/health").json() == {"ok": True}


def test_an_unknown_host_route_or_method_gets_an_openai_error(sotto):
    refusals = [
        sotto.get(CHAT, headers={"Host": "other.test"}),
        sotto.get("/v1/no"),
        sotto.put(CHAT),
    ]
    assert [each.status_code for each in refusals] == [400, 404, 405]
    assert all(each.json()["error"]["message"] for each in refusals)


MALFORMED = [
    ({"model": None}, "model"),
    ({"model": 3}, "model"),
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "bard", "content": "Hi"}]}, "messages[0].role"),
    ({"messages": [user(3)]}, "messages[0].content"),
    ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
    ({"tools": [{"type": "function"}]}, "tools[0].function"),
    ({"tool_choice": "sometimes"}, "tool_choice"),
    ({"n": 0}, "n"),
    ({"n": 2, "thinking": {"samples": 2}}, "n"),
    ({"stream": "yes"}, "stream"),
    ({"stop": [1]}, "stop"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"temperature": "hot"}, "temperature"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ({"reasoning_effort": "huge"}, "reasoning_effort"),
    ({"thinking": True}, "thinking"),
    ({"thinking": {"efort": "low"}}, "thinking.efort"),
    ({"thinking": {"budget_tokens": "many"}}, "thinking.budget_tokens"),
    ({"thinking": {"max_tool_iterations": 1001}}, "thinking.max_tool_iterations"),
    ({"thinking": {"enabled": True, "type": "disabled"}}, "thinking.type"),
    ({"skills": "all"}, "skills"),
]


def test_a_malformed_request_gets_400_with_the_field_named(sotto, upstream):
    for fields, param in MALFORMED:
        response = sotto.post(CHAT, json={"model": "m", "messages": [user("Hi")]} | fields)
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, param)
        assert param in error["message"]
    assert not upstream.seen


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"n": NaN}', b'{"n": 1e999}']
)
def test_a_body_that_is_no_json_object_gets_400(sotto, body):
    assert sotto.post(CHAT, content=body).status_code == 400


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_nesting_is_refused_by_name(sotto, depth):
    response = sotto.post(CHAT, content='{"x":' + "[" * (depth - 1) + "]" * (depth - 1) + "}")
    assert "SOTTO_MAX_JSON_DEPTH" in response.json()["error"]["message"]


def test_too_many_messages_or_tools_are_refused_by_name(sotto):
    assert "10,000" in sotto.chat([user("Hi")] * 10_001).error["message"]
    assert "512" in sotto.chat(tools=[{"type": "function"}] * 513).error["message"]
    assert sotto.chat([user("Hi")] * 10_000).status == 200


@pytest.mark.parametrize("content", [b"x" * 2000, iter([b"x" * 500] * 4)], ids=["sized", "chunked"])
def test_a_large_body_gets_413(sotto, configure, content):
    configure(SOTTO_MAX_BODY_BYTES=1000)
    assert sotto.post(CHAT, content=content).status_code == 413


WORDS = ["role", "content", "type", "text", "function", "name", "arguments", "id", "user", "tool"]
WORDS += ["assistant", "system", "tool_calls", "tool_call_id", "json_schema", "image_url", "custom"]
words = st.sampled_from(WORDS)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | words | st.just("\0\ud83d"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=4),
    max_leaves=8,
)
odd_messages = st.builds(
    lambda role, extra: {"role": role, "content": "Hi"} | extra,
    st.sampled_from(["system", "user", "assistant", "tool"]),
    st.dictionaries(words, values, max_size=2),
)
FIELDS = ["tools", "tool_choice", "response_format", "stop", "thinking", "user", "metadata", "n"]


def test_no_input_gets_a_500(sotto):
    @settings(max_examples=250)
    @given(
        st.lists(odd_messages, min_size=1, max_size=3),
        st.dictionaries(st.sampled_from(FIELDS), values, max_size=1),
        st.sampled_from(["scripted", "gpt-5", "\0\ud83d"]),
    )
    def check(messages, fields, model):
        assert sotto.chat(messages, model=model, **fields).status in (200, 400)

    check()


def test_nul_and_half_a_surrogate_pair_are_kept_whole(sotto, upstream, stream):
    odd = "a\0b\ud83dc"
    upstream.will(Say(f"<think>{odd}</think>{odd}", tool_calls=[call(odd, odd)]))
    answer = sotto.chat(odd, stream=stream, user=odd, metadata={odd: odd}, suffix=odd)
    run = Run.objects.get(pk=answer.run_id)
    assert (answer.content, upstream.bodies[0]["messages"][-1]) == (odd, user(odd))
    assert (run.status, load_messages(run), load_steps(run)[1].text) == (
        "completed",
        [user(odd)],
        odd,
    )


def test_an_upstreams_error_keeps_its_status_message_and_retry_after(sotto, upstream, stream):
    upstream.will(refuse("Slow down.", 429, {"Retry-After": "30"}, code="rate_limit_exceeded"))
    answer = sotto.chat(stream=stream)
    assert (answer.status, answer.headers["Retry-After"]) == (429, "30")
    assert (answer.error["message"], answer.error["code"]) == ("Slow down.", "rate_limit_exceeded")
    assert Run.objects.get(pk=answer.run_id).status == "failed"


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        (Raw([{"error": {"code": 400, "message": "Listed."}}], status=400), 400, "Listed."),
        (Raw({"object": "error", "message": {"detail": "Nested."}}, status=422), 422, "Nested."),
        (Raw({"error": "Plain."}, status=404), 404, "Plain."),
        (Raw(b"<html>Bad gateway</html>", status=502), 502, "Bad gateway"),
        (Raw({"error": {"code": 429, "message": "Inside."}}), 429, "Inside."),
        (Raw(events=[{"error": {"message": "First event."}}]), 502, "First event."),
        (Raw(b"<html>Welcome</html>"), 502, "not JSON"),
        (Raw({"choices": []}), 502, "before it was complete"),
        (Raw({"choices": [{"message": {"content": 4}}]}), 502, "not in its API's format"),
        (Raw({}, status=307, headers={"Location": "/elsewhere"}), 502, "redirect"),
    ],
)
def test_every_shape_of_failure_becomes_an_error(sotto, upstream, stream, reply, status, message):
    upstream.will(reply)
    answer = sotto.chat(stream=stream)
    assert answer.status == status
    assert message in answer.error["message"]


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_of_sottos_own_key_is_a_502_that_says_so(sotto, upstream, status):
    upstream.will(refuse(f"Incorrect API key: {UPSTREAM_KEY[:12]}***", status))
    answer = sotto.chat()
    assert (answer.status, answer.error["code"]) == (502, "upstream_key_refused")
    assert UPSTREAM_KEY[:12] not in json.dumps(answer.error)


@pytest.mark.parametrize("status", [200, 500])
def test_an_error_that_quotes_the_key_does_not_pass_it_on(sotto, upstream, status):
    upstream.will(refuse(f"Failed with {UPSTREAM_KEY}", status))
    assert sotto.chat().error["message"] == Run.objects.get().error == "Failed with [key]"


def test_an_upstream_that_is_down_is_a_502(sotto, upstream):
    upstream.stop()
    assert sotto.chat().error["code"] == "upstream_unreachable"


@pytest.mark.parametrize(
    "ending",
    [[], [{"error": {"message": "Gone."}}, "[DONE]"], [chunk({}, "error"), "[DONE]"], [b"data: {"]],
)
def test_a_stream_that_breaks_ends_in_an_error(sotto, upstream, ending):
    upstream.will(Raw(events=[chunk({"content": "The answer is"}), *ending], pause=0.05))
    chunks = sotto.sdk().chat.completions.create(model="m", messages=[user("Hi")], stream=True)
    with pytest.raises(openai.APIError):
        assert not any(each.choices[0].finish_reason for each in chunks)
    run = Run.objects.get()
    assert (run.status, len(upstream.seen)) == ("failed", 1)
    assert [step.type for step in load_steps(run)] == ["model_call", "answer", "error"]


def test_chunks_without_choices_or_deltas_and_comments_are_passed_over(sotto, upstream):
    blanks = [{"choices": []}, b": wait\n\n", {"choices": [{"index": 0}]}, {"choices": None}]
    groq = chunk({}, "stop") | {"x_groq": {"usage": {"prompt_tokens": 3, "completion_tokens": 1}}}
    upstream.will(Raw(events=[*blanks, chunk({"content": "Four."}), groq, *blanks]))
    answer = sotto.chat(stream=True)
    assert (answer.content, answer.finish, answer.usage["total_tokens"]) == ("Four.", "stop", 4)


def test_a_stop_sequence_past_its_limit_is_refused_by_name(sotto):
    answer = sotto.chat(stop="x" * 4097)
    assert (answer.status, answer.error["param"]) == (400, "stop")
