"""Replies and refusals that real servers give, although the protocol does not foresee them."""

import pytest

from tests.support.client import user
from tests.support.upstream import Raw, Say, call, chunk, refuse

TOOLS = [{"type": "function", "function": {"name": "look"}}]
ARGUMENTS = '{"at": "it"}'


def fragment(arguments, index=0, id=None, name=None):
    function = {"name": name, "arguments": arguments}
    return chunk({"tool_calls": [{"index": index, "id": id, "function": function}]})


def whole(message, **fields):
    return Raw({"choices": [{"message": message, "finish_reason": "stop"}], **fields})


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment('{"at"', 0, "a", "look"), fragment(': "it"', 1), fragment("}", 2)],
        [fragment("{}", 0, "a", "look"), fragment(ARGUMENTS)],
        [fragment("{}", 0, "a", "look"), fragment(ARGUMENTS, 0, "a", "look")],
        [fragment("", 0, "a", "look"), fragment(ARGUMENTS), fragment(ARGUMENTS)],
        [fragment(ARGUMENTS, 0, "a", "look")] * 2,
    ],
    ids=["drifting index", "placeholder", "named placeholder", "arguments twice", "call twice"],
)
def test_one_call_stays_one_call_however_it_is_streamed(sotto, upstream, fragments):
    upstream.will(Raw(events=[*fragments, chunk({}, "tool_calls"), "[DONE]"]))
    [made] = sotto.chat(tools=TOOLS, stream=True).calls
    assert made == call("look", "a", at="it")


def test_a_custom_tools_call_comes_back_and_goes_upstream_again(sotto, upstream):
    tools = [{"type": "custom", "custom": {"name": "sql"}}]
    made = {"id": "a", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    upstream.will(whole({"tool_calls": [made]}), Say("One."))
    request = {"model": "m", "tools": tools, "messages": [user("Count.")]}
    message = sotto.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]
    request["messages"] += [message, {"role": "tool", "tool_call_id": "a", "content": "1"}]
    sotto.post("/v1/chat/completions", json=request)
    assert message["tool_calls"] == upstream.bodies[-1]["messages"][-2]["tool_calls"] == [made]


@pytest.mark.parametrize(
    "event", [chunk({"role": "assistant", "content": ""}), fragment('{"at', 0, "a", "look")]
)
def test_a_closing_line_does_not_make_an_unfinished_reply_whole(sotto, upstream, event):
    upstream.will(Raw(events=[event, "[DONE]"]))
    assert sotto.chat(tools=TOOLS, stream=True).error["code"] == "upstream_broken"


def test_a_later_stop_does_not_hide_that_a_reply_was_cut_off(sotto, upstream):
    upstream.will(Raw(events=[chunk({"content": "It is"}, "length"), chunk({}, "stop"), "[DONE]"]))
    assert sotto.chat(stream=True).finish == "length"


def test_an_empty_delta_beside_a_whole_message_is_passed_over(sotto, upstream):
    upstream.will(Raw({"choices": [{"message": {"content": "Four."}, "delta": {"content": ""}}]}))
    assert sotto.chat().content == "Four."


def test_a_refusal_of_sottos_key_inside_a_200_is_not_the_clients_401(sotto, upstream, stream):
    upstream.will(Raw({"error": {"code": 401, "message": "No such user."}}))
    answer = sotto.chat(stream=stream)
    assert (answer.status, answer.error["code"]) == (502, "upstream_key_refused")


def test_a_model_without_a_system_role_gets_its_instructions_from_the_user(sotto, upstream, stream):
    upstream.will(refuse("System role not supported"), Say("<thinking>Hm.</thinking>Four."))
    assert sotto.chat("Two and two?", stream=stream).content == "Four."
    [message] = upstream.bodies[-1]["messages"]
    assert message["role"] == "user"
    assert "<thinking>" in message["content"]
    assert message["content"].endswith("Two and two?")


def test_an_unknown_model_that_refuses_max_tokens_gets_the_other_name(sotto, upstream):
    advice = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    upstream.script = lambda body: refuse(advice) if "max_tokens" in body else Say("Four.")
    assert sotto.chat(max_completion_tokens=500).content == "Four."
    assert upstream.bodies[-1]["max_completion_tokens"] == 500


def test_a_model_that_cannot_think_under_a_forced_call_thinks_first(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="deepseek")
    upstream.will(Say("Look first."), Say(tool_calls=[call("look")]))
    answer = sotto.chat(tools=TOOLS, tool_choice="required")
    assert (answer.reasoning, answer.calls) == ("Look first.", [call("look")])
    forced = upstream.bodies[-1]
    assert (forced["tool_choice"], forced["thinking"]) == ("required", {"type": "disabled"})


def test_an_answer_that_the_upstream_counts_as_within_max_tokens_is_not_cut(sotto, upstream):
    usage = {"completion_tokens": 53, "completion_tokens_details": {"reasoning_tokens": 50}}
    upstream.will(whole({"reasoning": "Hm.", "content": "答案是四个"}, usage=usage))
    answer = sotto.chat(model="deepseek-r1", max_tokens=3)
    assert (answer.content, answer.finish) == ("答案是四个", "stop")


def test_a_stop_sequence_that_nearly_matches_costs_no_space_after_native_reasoning(sotto, upstream):
    deltas = [{"reasoning": "Hm."}, {"content": "A"}, {"content": " B"}, {"content": " C"}]
    upstream.will(Raw(events=[*map(chunk, deltas), chunk({}, "stop")], pause=0.01))
    assert sotto.chat(stream=True, stop="A C").content == "A B C"


def test_a_providers_own_thinking_object_may_have_further_fields(sotto):
    assert sotto.chat(thinking={"type": "enabled", "clear_thinking": False}).reasoning


@pytest.mark.parametrize(
    "odd", [{"name": "look<|channel|>commentary"}, {"arguments": '"{\\"at\\": \\"it\\"}"'}]
)
def test_a_leaked_token_or_a_second_encoding_is_taken_off_a_call(sotto, upstream, stream, odd):
    made = call("look", "a", at="it")
    upstream.will(Say(tool_calls=[made | {"function": made["function"] | odd}]))
    assert sotto.chat(tools=TOOLS, stream=stream).calls == [made]


INTERRUPTED = [
    user("Look."),
    {"role": "assistant", "content": None, "tool_calls": [call("look", "abcdefghi")]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "A cat."},
    user("Stop."),
]


def test_mistrals_template_gets_no_user_message_right_after_a_result(sotto, upstream):
    for model in ("mistralai/Devstral-Small-2", "llama3.1"):
        sotto.chat(INTERRUPTED, model=model, tools=TOOLS)
    endings = [[message["role"] for message in body["messages"][-3:]] for body in upstream.bodies]
    assert endings == [["tool", "assistant", "user"], ["assistant", "tool", "user"]]


def test_kimi_gets_a_reasoning_field_on_another_models_call(sotto, upstream):
    sotto.chat(INTERRUPTED, model="kimi-k2.6", tools=TOOLS)
    assert "reasoning_content" in upstream.bodies[0]["messages"][-3]
