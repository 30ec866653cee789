"""Endings, errors, counts and cookies, in the forms in which upstreams really send them."""

import json
import threading

import pytest

from sotto_app.core import decide
from sotto_app.core.providers import get_profile
from sotto_app.runtime.upstream import MAX_ERROR_BYTES
from tests.support.client import user
from tests.support.upstream import Raw, Say, call, chunk, refuse

TOOLS = [{"type": "function", "function": {"name": "look", "description": "word " * 300}}]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("sotto_app.services.routing.upstreams.FIRST_WAIT_SECONDS", 0.001)


def whole(content, usage=None, **choice):
    choices = [{"message": {"content": content}, "finish_reason": "stop", **choice}]
    return Raw({"choices": choices, "usage": usage})


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_no_cookie_is_sent_back(sotto, new_client, upstream, configure, host):
    configure(UPSTREAM_BASE_URL=upstream.url.replace("127.0.0.1", host))
    upstream.will(Raw(whole("Four.").body, headers={"Set-Cookie": "who=first; Path=/"}))
    assert sotto.chat().status == new_client().chat().status == 200
    assert [seen.headers.get("Cookie") for seen in upstream.seen] == [None, None]


def test_only_the_start_of_an_error_body_is_read(sotto, upstream):
    never = threading.Event()  # The body's end does not come.
    upstream.will(Raw(events=[b"x" * MAX_ERROR_BYTES] * 6, status=400, hold=never))
    answer = sotto.chat()
    assert (answer.status, set(answer.error["message"])) == (400, {"x"})


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        *[(each, "stop") for each in ("eos_token", "end_turn", "stop_sequence", "COMPLETE")],
        *[(each, "length") for each in ("MAX_TOKENS", "model_context_window_exceeded")],
        *[(each, "content_filter") for each in ("sensitive", "RECITATION", "refusal")],
        *[(each, None) for each in ("network_error", "MALFORMED_FUNCTION_CALL", "cancelled")],
        *[(each, None) for each in ("UNEXPECTED_TOOL_CALL", "MISSING_THOUGHT_SIGNATURE")],
        *[("CONTINUATION", "length"), ("MODEL_ARMOR", "content_filter")],
    ],
)
@pytest.mark.parametrize("field", ["finish_reason", "native_finish_reason"])
def test_a_provider_s_own_finish_reason_keeps_its_meaning(sotto, upstream, field, reason, finish):
    upstream.will(whole("Four", **{field: reason}))
    answer = sotto.chat()
    assert (answer.status, answer.finish) == (200 if finish else 502, finish)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"error": {"message": "Why.", "code": "rate_limit_exceeded"}}, 429),
        ({"error": {"message": "Why.", "code": "invalid_prompt"}}, 400),
        ({"error": {"message": "Why.", "code": "context_length_exceeded"}}, 400),
        ({"error": {"message": "Why.", "code": "429"}}, 429),
        ({"error": {"message": "Why.", "code": "server_error"}}, 502),
        ({"type": "error", "error": {"message": "Why.", "type": "overloaded_error"}}, 503),
        ({"error": {"message": "Failed", "code": 400, "metadata": {"raw": "Why."}}}, 400),
        ({"errors": [{"message": "Why.", "code": 7003}]}, 502),
        ({"choices": None, "base_resp": {"status_code": 1008, "status_msg": "Why."}}, 502),
        ({"code": 404, "msg": "Why.", "success": False}, 404),
        ({"detail": "Why."}, 502),
    ],
)
def test_an_error_inside_a_200_keeps_its_words_and_its_meaning(sotto, upstream, body, status):
    upstream.will(Raw(body))
    answer = sotto.chat()
    assert (answer.status, answer.error["message"][-4:]) == (status, "Why.")
    assert len(upstream.seen) == (1 if status in (400, 404) else 3)


def test_a_403_for_flagged_input_does_not_blame_the_key(sotto, upstream):
    upstream.will(refuse("Input was flagged.", 403, metadata={"flagged_input": "the author's key"}))
    answer = sotto.chat()
    assert (answer.status, answer.error["message"]) == (403, "Input was flagged.")


@pytest.mark.parametrize(
    "refusal",
    [
        refuse("Request too large on tokens per minute (TPM)", 413),
        refuse("Request too large for the model on tokens per min", 429),
        refuse("This request requires more credits, or fewer max_tokens.", 402),
    ],
)
def test_room_for_thinking_is_given_up_where_the_cap_itself_is_counted(sotto, upstream, refusal):
    upstream.script = lambda body: refusal if body["max_tokens"] > 300 else Say("Four.")
    assert sotto.chat(max_tokens=300).content == "Four."


@pytest.mark.parametrize("model", ["mistral-large", "scripted"])
def test_foreign_call_ids_are_replaced_alike_in_calls_and_results(sotto, upstream, model):
    def script(body):
        *_, called, result = body["messages"]
        if len(result["tool_call_id"]) == 9 and called["tool_calls"][0]["id"] in result.values():
            return Say("A cat.")
        return refuse("Tool call id was toolu_01 but must be a-z, A-Z, 0-9, with a length of 9.")

    upstream.script = script
    history = [user("Look."), {"role": "assistant", "tool_calls": [call("look", "toolu_01")]}]
    history.append({"role": "tool", "tool_call_id": "toolu_01", "content": "cat"})
    assert sotto.chat(history, model=model, tools=TOOLS).content == "A cat."
    assert len(upstream.seen) == (2 if model == "scripted" else 1)


@pytest.mark.parametrize(
    "logprobs", ["none", {"content": "none"}, {"content": [None, "Four", {"token": None}]}, [None]]
)
def test_malformed_logprobs_do_not_spoil_the_answer(sotto, upstream, logprobs):
    upstream.will(whole("Four", logprobs=logprobs))
    answer = sotto.chat(logprobs=True)
    assert (answer.content, answer.payloads[0]["choices"][0].get("logprobs")) == ("Four", None)


def test_logprobs_are_those_of_the_answer_alone(sotto, upstream):
    tokens = ["<think>", "Four", "?", "</think>", "Fo", "ur", " END", " more"]
    logprobs = {"content": [{"token": token} for token in tokens]}
    upstream.will(whole("".join(tokens), logprobs=logprobs))
    (choice,) = sotto.chat(logprobs=True, stop=" END").payloads[0]["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["Fo", "ur"]


def test_usage_inside_a_choice_is_not_replaced_by_zeros(sotto, upstream):
    last = chunk({"content": "Four."}, "stop")
    last["choices"][0]["usage"] = {"prompt_tokens": 700, "completion_tokens": 31}
    upstream.will(Raw(events=[last, {"choices": [], "usage": {"prompt_tokens": 0}}, "[DONE]"]))
    assert sotto.chat(stream=True).usage["total_tokens"] == 731


def list_calls(sotto, answer):
    steps = sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"]
    return [step["data"] for step in steps if step["type"] == "model_call"]


def test_missing_usage_is_estimated_from_all_that_was_sent(sotto, upstream):
    upstream.will(Say("one two END " + "more " * 50, pause=0.005))
    history = [user("Hi"), {"role": "assistant", "tool_calls": [call("look")]}]
    history.append({"role": "tool", "tool_call_id": "call_look", "content": "word " * 700})
    answer = sotto.chat(history, tools=TOOLS, stop="END", stream=True)
    (made,) = list_calls(sotto, answer)
    assert made["estimated"] and 1000 < made["usage"]["prompt_tokens"] < 1250


def test_an_attempt_that_broke_off_is_counted_but_its_words_are_not_kept(sotto, upstream):
    upstream.will(Raw(events=[chunk({"content": "lost " * 40})]), Say("Four."))
    answer = sotto.chat()
    broken, finished = list_calls(sotto, answer)
    assert (broken["estimated"], broken["usage"]["completion_tokens"]) == (True, 40)
    assert "estimated" not in finished
    assert "lost" not in sotto.get(f"/api/runs/{answer.run_id}/").text


def test_the_choices_of_a_large_prompt_take_turns(sotto, upstream, monkeypatch):
    monkeypatch.setattr(decide, "MAX_PARALLEL_PROMPT_CHARACTERS", 25_000)
    already_open = []
    upstream.script = lambda _: already_open.append(upstream.open) or Say("Four.", delay=0.05)
    answer = sotto.chat("x" * 10_000, n=7)
    assert [choice["index"] for choice in answer.payloads[0]["choices"]] == list(range(7))
    assert (len(already_open), max(already_open) < 2) == (7, True)


def message(text, phase):
    return {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}


def respond(stream, *items):
    response = {"status": "completed", "output": items}
    if not stream:
        return Raw(response)
    events = []
    for item in items:
        events.append({"type": "response.output_item.added", "item": item})
        for part in item.get("content", ()):
            events.append({"type": "response.output_text.delta", "delta": part["text"]})
        events.append({"type": "response.output_item.done", "item": item})
    return Raw(events=[*events, {"type": "response.completed", "response": response}])


def test_commentary_and_custom_tools_on_a_responses_upstream(sotto, upstream, configure, stream):
    configure(UPSTREAM_PROVIDER="openai")
    grammar = {"syntax": "lark", "definition": "start: /.+/"}
    custom = {"name": "patch", "format": {"type": "grammar", "grammar": grammar}}
    fields = {"model": "gpt-5.6", "tools": [{"type": "custom", "custom": custom}], "stream": stream}
    made = {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "+ a"}
    upstream.will(
        respond(stream, message("Patching.", "commentary"), made),
        respond(stream, message("Looking.", "commentary"), message("42", "final_answer")),
    )
    first = sotto.post("/v1/chat/completions", json=fields | {"messages": [user("Go")]})
    assert '"custom":{"name":"patch","input":"+ a"}' in first.text and "Patching." in first.text
    asked = {"id": "c1", "type": "custom", "custom": {"name": "patch", "input": "+ a"}}
    history = [user("Go"), {"role": "assistant", "content": "Patching.", "tool_calls": [asked]}]
    history.append({"role": "tool", "tool_call_id": "c1", "content": "ok"})

    answer = sotto.chat(history, **fields)

    assert (answer.reasoning.strip(), answer.content) == ("Looking.", "42")
    sent = upstream.bodies[-1]
    flat = {"type": "custom", "name": "patch", "format": {"type": "grammar", **grammar}}
    assert sent["tools"] == [flat]
    assert sent["input"][1:] == [
        {"role": "assistant", "content": "Patching.", "phase": "commentary"},
        made,
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "ok"},
    ]


@pytest.mark.parametrize(
    ("model", "effort", "sent"),
    [
        ("gpt-5-pro", "medium", '"effort": "high"'),
        ("gpt-5.5-pro", "low", '"effort": "medium"'),
        ("gpt-5.6", "max", '"effort": "max"'),
        ("gpt-6-luna", "none", '"reasoning_effort": "none"'),
        ("gpt-5.3-codex", "none", '"effort": "none"'),
        ("o3-deep-research", "high", '"effort": "medium"'),
        ("gpt-12", "xhigh", '"reasoning_effort": "xhigh"'),
    ],
)
def test_an_openai_model_gets_an_effort_that_it_has(
    sotto, upstream, configure, model, effort, sent
):
    configure(UPSTREAM_PROVIDER="openai")
    upstream.will(refuse("No."))
    sotto.chat(model=model, reasoning_effort=effort)
    assert sent in json.dumps(upstream.bodies[0])


@pytest.mark.parametrize(
    ("provider", "models", "reasons"),
    [
        ("openai", "gpt-5.2-chat-latest gpt-daybreak-blue-latest ft:o4-mini-2025:acme", True),
        ("openai", "gpt-4o gpt-4.1 gpt-5-chat-latest gpt-audio gpt-realtime gpt-3.5-turbo", False),
        ("azure", "gpt-35-turbo", False),
        ("mistral", "mistral-medium-3.5 mistral-large-4", True),
        ("mistral", "mistral-large-2512 mistral-small-3.2", False),
        ("gemini", "gemma-4-31b-it gemini-10-pro", True),
    ],
)
def test_models_that_reason_natively_are_known_by_name(provider, models, reasons):
    found = {get_profile(provider, model).has_native_reasoning for model in models.split()}
    assert found == {reasons}
