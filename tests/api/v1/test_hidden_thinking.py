"""Thinking that arrives without its opening tag, and keys that must see no thinking."""

import pytest

from tests.support.upstream import Say

OPENED = "The secret is seven.\n</think>\n\nFour."


@pytest.fixture
def hidden(new_client):
    return new_client(hide_reasoning=True)


@pytest.mark.parametrize(
    "off",
    [
        {"thinking": {"mode": "off"}},
        {"thinking": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"thinking": {"budget_tokens": 0}},
        {"reasoning_effort": "none"},
    ],
)
def test_asking_for_no_thinking_does_not_reveal_it(sotto, hidden, upstream, stream, off):
    upstream.will(Say(f"<think>{OPENED}"))
    answer = hidden.chat(stream=stream, **off)
    assert (answer.content, answer.reasoning) == ("Four.", "")
    assert "secret" not in hidden.get(f"/api/runs/{answer.run_id}/").text
    assert sotto.chat(stream=stream, **off).content == f"<think>{OPENED}"


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"thinking": {"mode": "off"}},
        {"thinking": {"mode": "off"}, "stop": "</think>"},
        {"thinking": {"mode": "staged"}, "stop": "</think>"},
        {"max_completion_tokens": 3},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_thinking_with_no_opening_tag_is_hidden_from_the_first_reply(
    hidden, upstream, stream, fields
):
    upstream.will(Say(OPENED))
    answer = hidden.chat(stream=stream, **fields)
    assert answer.status == 200
    assert "secret" not in str(answer.payloads)


def test_a_model_without_thinking_still_answers_such_a_key_and_then_streams(hidden, upstream):
    upstream.will(Say("Two and two make four.", pause=0.01))
    first, second = hidden.chat(stream=True), hidden.chat(stream=True)
    assert first.content == second.content == "Two and two make four."
    assert len(second.payloads) > len(first.payloads)


@pytest.mark.parametrize("model", ["DeepSeek-R1-Distill-Qwen-7B", "qwq-32b", "Qwen3-4B-Thinking"])
def test_a_known_family_needs_no_setting(sotto, upstream, model):
    upstream.will(Say(OPENED))
    answer = sotto.chat(model=model, stream=True)
    assert (answer.reasoning, answer.content) == ("The secret is seven.", "Four.")


def test_another_model_is_learnt_from_one_reply_and_unlearnt_from_one(sotto, upstream, stream):
    upstream.will(Say(OPENED), Say(OPENED), Say("Five."))
    sotto.chat(stream=stream)
    learnt, doubted, unlearnt = (sotto.chat(stream=True) for _ in range(3))
    assert (learnt.reasoning, learnt.content) == ("The secret is seven.", "Four.")
    assert (doubted.content, unlearnt.content, unlearnt.reasoning) == ("Five.", "Five.", "")
    assert len(upstream.seen) == 4
