import json

import pytest

from sotto_app.core.prompts import DEPTHS
from sotto_app.models import Run
from tests.support.client import user
from tests.support.upstream import Raw, Say, call, chunk, refuse

LONG_THOUGHT = " ".join(["ponder"] * 200)
TEN = "one two three four five six seven eight nine ten"
LOOK = {"type": "function", "function": {"name": "look"}}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}


def told(body):
    return json.dumps(body["messages"])


def two_stages(thought, answer):
    return lambda body: Say(answer if thought[:10] in told(body) else thought)


def notices():
    steps = Run.objects.first().steps.filter(type="notice")
    return [step.body["data"]["kind"] for step in steps]


def test_staged_thinks_in_one_call_and_answers_in_another(sotto, upstream, stream):
    upstream.script = two_stages("Two and two.", "Four.")
    answer = sotto.chat(thinking={"mode": "staged"}, stream=stream)
    assert (answer.reasoning, answer.content) == ("Two and two.", "Four.")
    assert (answer.usage["prompt_tokens"], answer.usage["completion_tokens"]) == (40, 4)
    assert answer.usage["completion_tokens_details"]["reasoning_tokens"] == 3


@pytest.mark.parametrize("mode", ["auto", "prompted", "native", "staged"])
def test_a_budget_stops_the_thinking_and_an_answer_still_comes(sotto, upstream, stream, mode):
    upstream.script = two_stages(LONG_THOUGHT, "Four.")
    answer = sotto.chat(thinking={"budget_tokens": 32, "mode": mode}, stream=stream)
    assert (len(answer.reasoning.split()), answer.content, answer.finish) == (32, "Four.", "stop")


def test_a_budget_holds_when_the_model_thinks_again_before_it_answers(sotto, upstream, stream):
    upstream.will(Say(reasoning_content=LONG_THOUGHT, content="Four."))
    answer = sotto.chat(model="deepseek-r1", thinking={"budget_tokens": 8}, stream=stream)
    assert (len(answer.reasoning.split()), answer.content, notices()) == (8, "Four.", ["budget"])


def test_the_trace_says_when_a_budget_cannot_be_held(sotto, upstream):
    sotto.chat(model="o3", thinking={"budget_tokens": 100})
    assert (len(upstream.bodies), notices()) == (1, ["budget"])


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "high", "thinking": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "adaptive"}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 4095}}, "low"),
        ({"thinking": {"budget_tokens": 4096}}, "medium"),
        ({"thinking": {"budget_tokens": 16384}}, "high"),
    ],
)
def test_the_effort_comes_from_whichever_field_gives_it(sotto, upstream, fields, effort):
    sotto.chat(model="o3", **fields)
    assert upstream.bodies[0]["reasoning_effort"] == effort


def test_each_effort_asks_a_prompted_model_for_its_own_depth(sotto, upstream):
    for effort, depth in DEPTHS.items():
        sotto.chat(reasoning_effort=effort)
        assert depth in told(upstream.bodies[-1])
        assert "reasoning_effort" not in upstream.bodies[-1]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"mode": "off"}},
        {"reasoning_effort": "none"},
    ],
)
def test_off_leaves_the_request_and_the_reply_alone(sotto, upstream, fields):
    upstream.will(Say("<think>a</think> b"))
    answer = sotto.chat("Hi", **fields)
    assert (answer.reasoning, answer.content) == ("", "<think>a</think> b")
    assert upstream.bodies == [{"model": "scripted", "messages": [user("Hi")]}]


def test_json_is_asked_of_the_answer_alone(sotto, upstream, stream):
    upstream.script = lambda body: Say('{"n": 4}' if "response_format" in body else "Add them.")
    answer = sotto.chat(response_format=JSON_FORMAT, stream=stream)
    assert (answer.reasoning, json.loads(answer.content)) == ("Add them.", {"n": 4})


def test_json_filed_as_reasoning_is_the_answer(sotto, upstream, stream):
    upstream.will(Say(reasoning="Add them."), Say(reasoning=' {"n": 4}'))
    answer = sotto.chat(response_format=JSON_FORMAT, stream=stream)
    assert (answer.reasoning, answer.content) == ("Add them.", '{"n": 4}')


@pytest.mark.parametrize("mode", ["prompted", "staged"])
def test_a_stop_sequence_ends_the_answer_and_not_the_thinking(sotto, upstream, stream, mode):
    upstream.script = lambda body: Say(
        "Yes END no" if "a END b" in told(body) else "<think>a END b</think>Yes END no"
    )
    answer = sotto.chat(stop=["END"], thinking={"mode": mode}, stream=stream)
    assert (answer.content, answer.finish) == ("Yes ", "stop")
    assert answer.reasoning.startswith("a END b")


@pytest.mark.parametrize("model", ["scripted", "deepseek-r1", "o3"])
def test_max_tokens_counts_the_answer_alone(sotto, upstream, stream, model):
    thought = {"scripted": {}, "deepseek-r1": {"reasoning": LONG_THOUGHT}, "o3": {}}[model]
    upstream.will(Say(content=TEN, **thought))
    answer = sotto.chat(model=model, max_tokens=5, stream=stream)
    assert (answer.content.strip(), answer.finish) == ("one two three four five", "length")


def test_a_larger_max_tokens_leaves_room_for_thinking_in_one_call(sotto, upstream, stream):
    upstream.will(Say(f"<thinking>{LONG_THOUGHT}</thinking> {TEN * 10}"))
    answer = sotto.chat(max_tokens=40, stream=stream)
    assert (len(upstream.bodies), answer.reasoning, answer.finish) == (1, LONG_THOUGHT, "length")
    assert len(answer.content.split()) == 40


def test_room_for_thinking_is_given_up_if_the_model_has_none(sotto, upstream):
    too_many = refuse("max_tokens is too large: this model supports at most 4096.")
    upstream.script = lambda body: too_many if body["max_tokens"] > 4096 else Say("Fine.")
    assert (sotto.chat(max_tokens=4096).content, notices()) == ("Fine.", ["dropped"])


@pytest.mark.parametrize("mode", ["prompted", "staged"])
def test_max_completion_tokens_caps_thinking_and_answer_together(sotto, upstream, stream, mode):
    upstream.will(Say(f"<thinking>{LONG_THOUGHT}</thinking> {LONG_THOUGHT}"))
    answer = sotto.chat(max_completion_tokens=50, thinking={"mode": mode}, stream=stream)
    assert (answer.usage["completion_tokens"], answer.finish) == (50, "length")


def test_tool_choice_applies_to_the_answer_alone(sotto, upstream):
    upstream.will(Say("I should look."), Say(tool_calls=[call("look")]))
    answer = sotto.chat(tools=[LOOK], tool_choice="required", thinking={"mode": "staged"})
    assert [body["tool_choice"] for body in upstream.bodies] == ["none", "required"]
    assert (answer.reasoning, answer.finish) == ("I should look.", "tool_calls")


def test_a_model_that_only_thinks_is_asked_for_its_answer(sotto, upstream, stream):
    upstream.will(Say("<think>It is four, surely", finish="length"), Say("Four."))
    answer = sotto.chat(stream=stream)
    assert (answer.reasoning, answer.content) == ("It is four, surely", "Four.")
    assert "It is four, surely" in told(upstream.bodies[1])


def test_thinking_is_never_passed_off_as_the_answer(sotto, upstream, stream):
    upstream.will(Say("<think>\nOn and on", finish="length"))
    answer = sotto.chat(stream=stream)
    assert (answer.content, answer.finish, len(upstream.bodies)) == ("", "length", 2)


def test_reasoning_that_comes_both_ways_is_given_once(sotto, upstream):
    both = [{"content": "<think>"}, {"content": "Hm.", "reasoning_content": "Hm."}]
    deltas = [*both, {"content": "</think>Four."}]
    upstream.will(Raw(events=[*map(chunk, deltas), chunk({}, "stop")], pause=0.01))
    answer = sotto.chat(stream=True)
    assert (answer.reasoning, answer.content) == ("Hm.", "Four.")


def test_logprobs_cover_the_answer_and_not_the_thinking(sotto, upstream):
    tokens = ["<think>", "Secret", "</think>", "Fo", "ur"]
    message = {"content": "".join(tokens)}
    logprobs = {"content": [{"token": token, "logprob": -1} for token in tokens]}
    upstream.will(Raw({"choices": [{"message": message, "logprobs": logprobs}]}))
    (choice,) = sotto.chat(logprobs=True).payloads[0]["choices"]
    assert [each["token"] for each in choice["logprobs"]["content"]] == ["Fo", "ur"]


def test_samples_that_agree_win(sotto, upstream, stream):
    upstream.will(*(Say(f"<think>For {text}</think>{text}") for text in ("5", "**4**", "4.")))
    answer = sotto.chat(thinking={"samples": 3}, stream=stream)
    assert answer.content in ("**4**", "4.")
    assert (answer.reasoning, len(upstream.bodies)) == (f"For {answer.content}", 3)
    assert {step.branch for step in Run.objects.get().steps.all()} == {0, 1, 2}


def test_the_model_chooses_among_samples_that_differ(sotto, upstream):
    upstream.will(Say("Apples"), Say("Pears"), Say("<think>1 is wrong.</think>2"))
    answer = sotto.chat(thinking={"samples": 2})
    assert f"Candidate 2:\\n{answer.content}" in told(upstream.bodies[2])
    assert answer.usage["prompt_tokens"] == 60


def test_a_turn_that_calls_a_tool_is_not_sampled(sotto, upstream):
    upstream.will(Say(tool_calls=[call("look")]))
    answer = sotto.chat(tools=[LOOK], thinking={"samples": 4})
    assert (len(answer.calls), len(upstream.bodies)) == (1, 1)
