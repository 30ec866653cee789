"""Samples, judges and revisions, as a client meets them."""

import re

import pytest

from tests.support.upstream import Say, call, refuse


def get_last_text(body):
    return body["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("replies", "calls"), [("77777", 3), ("71777", 4), ("71177", 5), ("7777777", 4), ("77", 2)]
)
def test_sampling_stops_once_the_vote_cannot_change(sotto, upstream, replies, calls):
    upstream.script = lambda body: Say(replies[body["seed"]])
    assert sotto.chat(seed=0, thinking={"samples": len(replies)}).content == "7"
    assert len(upstream.seen) == calls


def write_poems(verdict):
    def script(body):
        if body["model"] == "critic":
            return verdict(get_last_text(body))
        return Say(["Plain.", "Plain.", "Fine.", "Odd."][body["seed"]] + " " + get_last_text(body))

    return script


JUDGED = {"seed": 0, "thinking": {"samples": 4, "select": "judge", "judge_model": "critic"}}


def test_a_judge_picks_among_shuffled_samples(sotto, upstream, stream):
    places = []

    def pick_the_fine_one(text):
        places.append(re.search(r"Candidate (\d):\nFine", text)[1])
        return Say(places[-1])

    upstream.script = write_poems(pick_the_fine_one)
    for topic in "abcdef":
        assert sotto.chat(topic, stream=stream, **JUDGED).content == f"Fine. {topic}"
    assert len(set(places)) > 1


@pytest.mark.parametrize("verdict", [Say("I like them all."), Say("9"), refuse("No.")])
def test_the_vote_decides_if_the_judge_does_not(sotto, upstream, verdict):
    upstream.script = write_poems(lambda _: verdict)
    assert sotto.chat("a", **JUDGED).content == "Plain. a"


def test_a_key_cannot_reach_a_model_by_naming_it_as_the_judge(new_client, upstream):
    answer = new_client(allowed_models=["scripted"]).chat(**JUDGED)
    assert (answer.status, upstream.seen) == (403, [])


def test_only_the_revised_answer_reaches_the_client(sotto, upstream, stream):
    replies = ["<think>Hm.</think>Draft.", "It must rhyme.", "Better.", "NONE", "Unused."]
    upstream.will(*map(Say, replies))
    answer = sotto.chat(thinking={"revisions": 3}, stream=stream)
    assert (answer.reasoning, answer.content, len(upstream.seen)) == ("Hm.", "Better.", 4)
    assert re.search(r"Draft\..*It must rhyme\.", get_last_text(upstream.bodies[2]), re.DOTALL)
    assert sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"][-1]["text"] == "Better."


@pytest.mark.parametrize(
    ("later", "content"),
    [
        ([Say("Wrong."), Say("Second."), Say("Wrong."), Say("Third.")], "Third."),
        ([Say("None of it rhymes."), Say("Second."), Say("**None.**")], "Second."),
        ([refuse("No.")], "Draft."),
        ([Say("Wrong."), refuse("No.")], "Draft."),
        ([Say("Wrong."), Say("Seco", finish="length")], "Draft."),
        ([Say("Wrong."), Say("")], "Draft."),
        ([Say("Rules broken: NONE"), Say("NONE")], "Draft."),
    ],
)
def test_the_last_whole_answer_stands(sotto, upstream, later, content):
    upstream.will(Say("Draft."), *later)
    answer = sotto.chat(thinking={"revisions": 2})
    assert (answer.content, answer.finish, len(upstream.seen)) == (content, "stop", 1 + len(later))


@pytest.mark.parametrize(
    ("critique", "content"), [(Say("Wrong."), "Revised."), (refuse("No."), "2")]
)
def test_the_sample_that_won_is_the_one_revised(sotto, upstream, critique, content):
    def script(body):
        if "faults were found" in get_last_text(body):
            return Say("Revised.")
        return critique if "reply.\n\n2\n" in get_last_text(body) else Say("122"[body["seed"]])

    upstream.script = script
    assert sotto.chat(seed=0, thinking={"samples": 3, "revisions": 1}).content == content


def test_a_tool_call_is_not_revised(sotto, upstream):
    upstream.will(Say("One moment.", tool_calls=[call("look")]))
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert sotto.chat(tools=tools, thinking={"revisions": 1}).calls == [call("look")]
    assert len(upstream.seen) == 1
