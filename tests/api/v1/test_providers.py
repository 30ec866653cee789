"""What each provider is sent, and how the oddities of its replies are read."""

import itertools
import json

import pytest

from sotto_app.core.providers import PROVIDERS, detect_provider
from tests.support.client import user
from tests.support.upstream import Raw, Say, call, chunk, refuse

TOOLS = [{"type": "function", "function": {"name": "look"}}]
QUESTION = user("What is there?")
SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
THOUGHTS = {"include_thoughts": True}


@pytest.fixture
def provider(configure):
    return lambda name: configure(UPSTREAM_PROVIDER=name)


def switches(body):
    others = ("model", "messages", "prompt_cache_key")
    return {name: value for name, value in body.items() if name not in others}


def result_of(answer):
    return [
        {"role": "tool", "tool_call_id": each["id"], "content": "A cat."} for each in answer.calls
    ]


def replayed(sotto, upstream, first, model="scripted", stream=False):
    """The assistant turn that the upstream gets back from a client that drops all but the calls."""
    upstream.will(first, Say("A cat."))
    answer = sotto.chat([QUESTION], model=model, tools=TOOLS, stream=stream)
    history = [QUESTION, answer.message, *result_of(answer)]
    assert sotto.chat(history, model=model, tools=TOOLS, stream=stream).content == "A cat."
    return next(m for m in upstream.bodies[-1]["messages"] if m["role"] == "assistant")


def gemini(**config):
    return {"extra_body": {"google": {"thinking_config": THOUGHTS | config}}}


def template(on):
    return {"chat_template_kwargs": {"enable_thinking": on, "thinking": on}}


@pytest.mark.parametrize(
    ("name", "model", "on", "off"),
    [
        ("openai", "gpt-4o", {}, {}),
        ("openai", "gpt-5", {"reasoning_effort": "high"}, {}),
        ("azure", "gpt-5.2", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ("openai", "gpt-6-astra", {"reasoning_effort": "high"}, {}),
        ("vllm", "Qwen/Qwen3-8B", template(True) | {"reasoning_effort": "high"}, template(False)),
        ("ollama", "qwen3:8b", {"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ("ollama", "llama3.1", {}, {"reasoning_effort": "none"}),
        (
            "deepseek",
            "deepseek-chat",
            {"thinking": {"type": "enabled"}, "reasoning_effort": "high"},
            {"thinking": {"type": "disabled"}},
        ),
        (
            "groq",
            "qwen/qwen3-32b",
            {"reasoning_format": "parsed", "reasoning_effort": "default"},
            {"reasoning_effort": "none"},
        ),
        ("groq", "openai/gpt-oss-20b", {"include_reasoning": True, "reasoning_effort": "high"}, {}),
        (
            "openrouter",
            "anthropic/claude-sonnet-4.5",
            {"reasoning": {"effort": "high"}},
            {"reasoning": {"enabled": False}},
        ),
        (
            "mistral",
            "mistral-small-latest",
            {"reasoning_effort": "high"},
            {"reasoning_effort": "none"},
        ),
        ("gemini", "gemini-3-pro", gemini(thinking_level="high"), {}),
        ("gemini", "gemini-2.5-flash", gemini(thinking_budget=24576), {"reasoning_effort": "none"}),
    ],
)
def test_effort_and_off_are_sent_in_the_providers_words(
    sotto, upstream, provider, name, model, on, off
):
    provider(name)
    sotto.chat(model=model, reasoning_effort="high")
    sotto.chat(model=model, reasoning_effort="none")
    assert list(map(switches, upstream.bodies)) == [on, off]


def test_a_native_budget_is_left_to_the_provider(sotto, upstream, provider):
    provider("vllm")
    sotto.chat(model="qwen3", thinking={"budget_tokens": 300})
    assert [body["thinking_token_budget"] for body in upstream.bodies] == [300]


def test_what_a_reasoning_model_refuses_is_dropped_or_done_by_sotto(sotto, upstream, provider):
    provider("openai")
    upstream.will(Say("One. Two."))
    answer = sotto.chat(model="gpt-6-astra", temperature=0.2, top_p=0.5, stop=".", max_tokens=100)
    assert switches(upstream.bodies[0]).keys() == {"reasoning_effort", "max_completion_tokens"}
    assert answer.content == "One"


def test_mistral_gets_only_fields_that_it_knows(sotto, upstream, provider):
    provider("mistral")
    sotto.chat(stream=True, seed=7, user="someone", max_completion_tokens=99)
    assert switches(upstream.bodies[0]) == {"stream": True, "random_seed": 7, "max_tokens": 99}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("reasoning_effort", '"pine" does not support thinking'),
        ("stream_options", "Unknown: stream_options"),
    ],
)
def test_an_addition_that_is_refused_is_left_out(sotto, upstream, provider, field, message):
    provider("ollama")
    upstream.script = lambda body: refuse(message) if field in body else Say("Fine.")
    assert sotto.chat(model="pine", thinking={"mode": "native"}, stream=True).content == "Fine."


def test_a_parameter_of_the_clients_that_is_refused_is_the_clients_error(sotto, upstream):
    upstream.will(refuse("Unknown: top_k", param="top_k"))
    answer = sotto.chat(top_k=3)
    assert (answer.status, answer.error["param"], len(upstream.bodies)) == (400, "top_k", 1)


@pytest.mark.parametrize("name", [name for name in PROVIDERS if name != "anthropic"])
def test_instructions_become_one_leading_system_message(sotto, upstream, provider, name):
    provider(name)
    rules = [{"role": "system", "content": [{"type": "text", "text": "Rule A."}]}]
    sotto.chat([*rules, {"role": "developer", "content": "Rule B."}, QUESTION])
    system, question, *prefill = upstream.bodies[0]["messages"]
    assert len(prefill) == (name in ("vllm", "llamacpp"))
    assert (system["role"], question) == ("system", QUESTION)
    assert system["content"].startswith("Rule A.\n\nRule B.")


def test_a_late_instruction_stays_in_its_place_and_roles_still_alternate(sotto, upstream):
    said = {"role": "assistant", "content": "Hello."}
    sotto.chat([user("Hi"), said, {"role": "system", "content": "Be brief."}, QUESTION])
    messages = upstream.bodies[0]["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert "Be brief." in messages[-1]["content"]


@pytest.mark.parametrize(
    ("name", "came", "goes"),
    [
        ("generic", {"reasoning": "Look."}, {"reasoning": "Look."}),
        ("generic", {"content": "<think>Look.</think>"}, {"content": "<think>\nLook.\n</think>"}),
        ("deepseek", {"reasoning_content": "Look."}, {"reasoning_content": "Look."}),
        ("ollama", {"reasoning": "Look."}, {"reasoning": "Look."}),
        ("groq", {"reasoning": "Look."}, {"reasoning": "Look."}),
        ("gemini", {"content": "<thought>Look."}, {}),
    ],
)
def test_dropped_reasoning_goes_back_where_it_belongs(
    sotto, upstream, provider, stream, name, came, goes
):
    provider(name)
    turn = replayed(sotto, upstream, Say(tool_calls=[call("look")], **came), stream=stream)
    del turn["tool_calls"]
    assert turn == {"role": "assistant", "content": None} | goes


def test_mistrals_thinking_part_goes_back_as_a_part(sotto, upstream, provider, stream):
    provider("mistral")
    part = {"type": "thinking", "thinking": [{"type": "text", "text": "Look."}]}
    turn = replayed(sotto, upstream, Say([part], tool_calls=[call("look")]), "magistral", stream)
    assert turn["content"] == [part]


def test_deepseek_gets_reasoning_on_every_earlier_turn(sotto, upstream, provider):
    provider("deepseek")
    upstream.will(Say("Hello.", reasoning_content="Greet."))
    foreign = [user("Before"), {"role": "assistant", "content": "Written elsewhere."}, user("Hi")]
    answer = sotto.chat(foreign)
    sotto.chat([*foreign, answer.message, QUESTION], tools=TOOLS)
    turns = [m for m in upstream.bodies[1]["messages"] if m["role"] == "assistant"]
    assert [turn["reasoning_content"] for turn in turns] == ["", "Greet."]


def test_streamed_reasoning_details_are_merged_before_they_go_back(sotto, upstream, provider):
    provider("openrouter")
    kind = {"type": "reasoning.text", "index": 0}
    deltas = [{"reasoning": t, "reasoning_details": [kind | {"text": t}]} for t in ("Lo", "ok.")]
    deltas += [{"reasoning_details": [kind | {"signature": "sig"}]}, {"tool_calls": [call("look")]}]
    first = Raw(events=[*map(chunk, deltas), chunk({}, "tool_calls")])
    turn = replayed(sotto, upstream, first, stream=True)
    assert turn["reasoning_details"] == [kind | {"text": "Look.", "signature": "sig"}]


@pytest.mark.parametrize("alone", [{"tool_calls": [SIGNED]}, SIGNED])
def test_geminis_calls_need_no_index_and_the_signature_may_come_alone(
    sotto, upstream, provider, alone
):
    provider("gemini")
    thought = {"content": "<thought>Look.", "extra_content": {"google": {"thought": True}}}
    calls = [{"tool_calls": [call("look", id, at=id)]} for id in ("up", "down")]
    first = Raw(events=[*map(chunk, [thought, *calls, alone]), chunk({}, "stop")])
    turn = replayed(sotto, upstream, first, stream=True)
    assert turn["tool_calls"] == [
        call("look", "up", at="up") | SIGNED,
        call("look", "down", at="down"),
    ]
    assert "extra_content" not in turn


def test_calls_get_ids_of_their_own_and_arguments_that_parse(sotto, upstream, stream):
    bare = [{"id": "same", "function": {"name": "look", "arguments": text}} for text in (None, "")]
    bare.append({"function": {"name": "look", "arguments": {"at": "me"}}})
    message = {"tool_calls": [each | {"index": n} for n, each in enumerate(bare)]}
    upstream.will(Raw({"choices": [{"message": message, "finish_reason": "stop"}]}))
    answer = sotto.chat(tools=TOOLS, stream=stream)
    assert (len({each["id"] for each in answer.calls}), answer.finish) == (3, "tool_calls")
    arguments = [json.loads(each["function"]["arguments"]) for each in answer.calls]
    assert arguments == [{}, {}, {"at": "me"}]


def test_reasoning_is_restored_though_the_client_rewrites_the_turn(sotto, upstream):
    upstream.will(Say(reasoning="Look.", tool_calls=[call("look", a=1, b=2)]), Say("A cat."))
    answer = sotto.chat([QUESTION], tools=TOOLS)
    answer.calls[0]["function"]["arguments"] = '{"b":2,"a":1}'
    echo = answer.message | {"content": "", "refusal": None, "annotations": []}
    sotto.chat([user([{"type": "text", "text": QUESTION["content"]}]), echo, *result_of(answer)])
    assert upstream.bodies[1]["messages"][2]["reasoning"] == "Look."


def test_reasoning_is_restored_only_for_the_same_key_and_history(sotto, new_client, upstream):
    upstream.will(Say(reasoning="Private.", tool_calls=[call("look")]), Say("A cat."))
    answer = sotto.chat([QUESTION], tools=TOOLS)
    rest = [answer.message, *result_of(answer)]
    new_client().chat([QUESTION, *rest], tools=TOOLS)
    sotto.chat([user("Another question"), *rest], tools=TOOLS)
    sotto.chat([QUESTION, *rest], tools=TOOLS, user="someone else")
    assert "Private." not in json.dumps(upstream.bodies[1:])


def test_each_turn_extends_what_was_sent_for_the_one_before(sotto, upstream, stream):
    looks = Say("<thinking>Look.</thinking>One moment.", tool_calls=[call("look")])
    upstream.script = lambda body: (
        looks if body["messages"][-1]["role"] == "user" else Say("A cat.")
    )
    history = []
    for _ in range(3):
        answer = sotto.chat(history := [*history, QUESTION], tools=TOOLS, stream=stream)
        history += [answer.message, *result_of(answer)]
        history.append(sotto.chat(history, tools=TOOLS, stream=stream).message)
    sent = [json.dumps(body["messages"])[:-1] for body in upstream.bodies]
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(sent))


def test_openais_responses_api_is_used_for_tools_with_effort(sotto, upstream, provider, stream):
    provider("openai")
    summary = [{"type": "summary_text", "text": "Look."}]
    sealed = {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "whole"}
    called = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    response = {"status": "completed", "output": [sealed, called]}
    events = [
        {"type": "response.output_item.added", "item": sealed | {"encrypted_content": "part"}},
        {"type": "response.reasoning_summary_text.delta", "delta": "Look."},
        *({"type": "response.output_item.done", "item": item} for item in (sealed, called)),
        {"type": "response.completed", "response": response},
    ]
    upstream.will(Raw(events=events) if stream else Raw(response))
    answer = sotto.chat([QUESTION], model="gpt-5.5", tools=TOOLS, stream=stream)
    sotto.chat([QUESTION, answer.message, *result_of(answer)], model="gpt-5.5", tools=TOOLS)
    output = {"type": "function_call_output", "call_id": "c1", "output": "A cat."}
    assert (answer.reasoning, upstream.seen[1].path) == ("Look.", "/v1/responses")
    assert upstream.bodies[1]["input"] == [QUESTION, sealed, called, output]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.groq.com/openai/v1", "groq"),
        ("https://team.openai.azure.com/", "azure"),
        ("http://localhost:11434/v1", "ollama"),
        ("https://notapi.groq.com.example/v1", "generic"),
    ],
)
def test_the_url_tells_the_provider(url, name):
    assert detect_provider(url) == name
