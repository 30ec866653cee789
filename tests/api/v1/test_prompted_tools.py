"""Tools for a model that has none."""

import json

import pytest

from sotto_app.models import Model
from tests.support.client import user
from tests.support.upstream import Say

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look", "listen")]
QUESTION = user("What is there?")
ANSWER = Say(json.dumps({"answer": "A cat."}))


def calls(name, **arguments):
    return Say(json.dumps({"tool": name, "arguments": arguments}))


@pytest.fixture
def ask(sotto, stream):
    Model.objects.create(name="scripted", profile={"tools": "prompted"})
    usual = {"tools": TOOLS, "stream": stream, "reasoning_effort": "none"}
    return lambda messages=(QUESTION,), **fields: sotto.chat(list(messages), **usual | fields)


def with_result(answer):
    result = {"role": "tool", "tool_call_id": answer.calls[0]["id"], "content": "Whiskers."}
    return [QUESTION, answer.message, result]


def allowed(body):
    schema = body["response_format"]["json_schema"]["schema"]
    options = [option["properties"] for option in schema.get("anyOf", [schema])]
    return [option["tool"]["const"] if "tool" in option else "answer" for option in options]


def test_the_client_sees_ordinary_calls_and_the_upstream_none(ask, upstream):
    upstream.will(calls("look", at="door"), ANSWER)
    first = ask()
    assert (first.finish, first.content) == ("tool_calls", "")
    assert first.calls[0]["function"] == {"name": "look", "arguments": '{"at": "door"}'}
    assert ask(with_result(first)).content == "A cat."
    sent = upstream.bodies[1]
    assert [message["role"] for message in sent["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert "tools" not in sent and "Whiskers." in sent["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("choice", "options"),
    [
        ("auto", ["look", "listen", "answer"]),
        ("required", ["look", "listen"]),
        (TOOLS[1], ["listen"]),
        ("none", ["answer"]),
    ],
)
def test_the_schema_holds_the_model_to_tool_choice(ask, upstream, choice, options):
    upstream.will(ANSWER)
    ask(tool_choice=choice)
    assert allowed(upstream.bodies[0]) == options


def test_a_model_that_copies_its_last_call_is_made_to_answer(ask, upstream):
    upstream.will(calls("look", at="door"), calls("look", at="door"), ANSWER)
    answer = ask(with_result(ask()))
    assert (answer.content, answer.calls, allowed(upstream.bodies[2])) == ("A cat.", [], ["answer"])


def test_the_same_tool_may_be_called_with_other_arguments(ask, upstream):
    upstream.will(calls("look", at="door"), calls("look", at="roof"))
    assert "roof" in ask(with_result(ask())).calls[0]["function"]["arguments"]


def test_a_call_that_the_client_forbade_never_reaches_it(ask, upstream):
    upstream.will(calls("look"))
    assert ask(tool_choice="none").calls == []


@pytest.mark.parametrize("ending", ["\\u00", "\\u00 and"])
def test_an_answer_that_is_cut_off_is_text_and_not_half_its_envelope(ask, upstream, ending):
    upstream.will(Say('{\n "answer": "A \\"big\\"\\ncat ' + ending, finish="length"))
    assert (ask().content, ask().finish) == ('A "big"\ncat ', "length")


def test_thinking_is_a_call_of_its_own_without_the_schema(ask, upstream):
    upstream.will(Say("I should look."), calls("look"))
    answer = ask(reasoning_effort="low")
    assert (answer.reasoning, answer.finish) == ("I should look.", "tool_calls")
    assert "response_format" not in upstream.bodies[0]
