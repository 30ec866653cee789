"""Samples, judges, revisions and prefills, as a client meets them."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.client import user
from tests.support.environment import eventually
from tests.support.upstream import Fingerprinted, Say, call, refuse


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


@pytest.mark.parametrize("repeated", ["", "<thinking>\n"])
def test_the_thinking_is_begun_for_the_model(sotto, upstream, configure, stream, repeated):
    configure(UPSTREAM_PROVIDER="vllm")
    upstream.will(Say(f"{repeated}Two twos.</thinking>Four."))
    answer = sotto.chat(stream=stream)
    assert (answer.reasoning, answer.content) == ("Two twos.", "Four.")
    (body,) = upstream.bodies
    assert get_last_text(body).startswith("<thinking>") and body["continue_final_message"]


def test_a_server_that_refuses_a_prefill_gets_none(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(refuse("Assistant response prefill is incompatible."), Say("Four."))
    assert sotto.chat("Hi").content == "Four."
    assert upstream.bodies[1]["messages"][-1] == user("Hi")


def is_prefilled(body):
    return body["messages"][-1]["role"] == "assistant"


def test_llamacpp_is_known_by_its_first_reply_without_thinking(sotto, upstream, stream):
    upstream.will(Fingerprinted("Five, or more."), Fingerprinted("Two twos.</thinking>Four."))
    answers = [sotto.chat(stream=stream) for _ in range(2)]
    assert [(each.reasoning, each.content) for each in answers] == [("Two twos.", "Four.")] * 2
    sotto.chat(model="another", thinking={"mode": "off"})
    assert list(map(is_prefilled, upstream.bodies)) == [False, True, True, False]
    steps = sotto.get(f"/api/runs/{answers[0].run_id}/").json()["steps"]
    types = ["model_call", "notice", "model_call", "thinking", "answer"]
    assert [step["type"] for step in steps] == types


def test_first_requests_that_come_together_all_think(sotto, upstream):
    hold = threading.Event()

    def script(body):
        if is_prefilled(body):
            return Fingerprinted("Two twos.</thinking>Four.")
        return Fingerprinted("Five.", hold=hold)

    upstream.script = script
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(sotto.chat) for _ in range(3)]
        eventually(lambda: upstream.open == 3)
        hold.set()
    assert [answer.result().content for answer in answers] == ["Four."] * 3


def test_a_worker_learns_of_llamacpp_too(sotto, upstream, worker):
    upstream.will(Fingerprinted("Five."), Fingerprinted("Two twos.</thinking>Four."))
    responses = sotto.sdk().responses
    for _ in range(2):
        queued = responses.create(model="scripted", input="2 + 2?", background=True)
        assert eventually(lambda id=queued.id: responses.retrieve(id).output_text) == "Four."
    assert list(map(is_prefilled, upstream.bodies)) == [False, True, True]


def test_a_reply_under_a_cap_on_all_tokens_is_kept(sotto, upstream, stream):
    upstream.will(Fingerprinted("Five."), Fingerprinted("Two twos.</thinking>Four."))
    answers = [sotto.chat(stream=stream, max_completion_tokens=100) for _ in range(2)]
    assert [answer.content for answer in answers] == ["Five.", "Four."]


@pytest.mark.parametrize(
    ("reply", "first", "profile"),
    [
        (Fingerprinted("Four.", "fp_ollama"), {}, {}),
        (Fingerprinted("<think>Hm.</think>Four."), {}, {}),
        (Fingerprinted("Four.", reasoning_content="Hm."), {}, {}),
        (Fingerprinted("Four."), {"thinking": {"mode": "off"}}, {}),
        (Fingerprinted("Four."), {}, {"prefills_thinking": False}),
    ],
)
def test_other_replies_lead_to_no_prefill(sotto, upstream, reply, first, profile):
    sotto.post("/api/models/", json={"name": "scripted", "profile": profile}).raise_for_status()
    upstream.will(reply, Say("Four."))
    assert [sotto.chat(**first).content, sotto.chat().content] == ["Four.", "Four."]
    assert not any(map(is_prefilled, upstream.bodies))


def continue_with(*endings, repeats_prefill):
    waiting = list(endings)

    def script(body):
        repeated = get_last_text(body) if repeats_prefill and is_prefilled(body) else ""
        return Say(repeated + waiting.pop(0))

    return script


@pytest.mark.parametrize("repeats_prefill", [False, True])
@pytest.mark.parametrize("thinking", ["Two twos.\n</thinking>", "Two twos.", "Two twos.<thinking>"])
def test_a_reply_that_ends_with_its_thinking_is_continued(
    sotto, upstream, configure, stream, thinking, repeats_prefill
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.script = continue_with(
        thinking, " 4\n</answer> More.", repeats_prefill=repeats_prefill
    )
    answer = sotto.chat(stream=stream)
    notes = thinking.removesuffix("\n</thinking>")
    assert (answer.reasoning, answer.content) == (notes, "4")
    first, second = upstream.bodies
    assert second["messages"][:-1] == first["messages"][:-1]
    assert get_last_text(second) == f"{get_last_text(first)}{notes}\n</thinking>\n<answer>"


@pytest.mark.parametrize("repeats_prefill", [False, True])
@pytest.mark.parametrize("blanks", ["\n", " ", "\n\n  "])
def test_the_answer_s_call_extends_what_the_server_has_in_its_cache(
    sotto, upstream, configure, stream, blanks, repeats_prefill
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.script = continue_with(f"{blanks}Two twos.", "4", repeats_prefill=repeats_prefill)
    answer = sotto.chat(stream=stream)
    assert (answer.reasoning, answer.content) == ("Two twos.", "4")
    first, second = map(get_last_text, upstream.bodies)
    assert second.startswith(f"{first}{blanks}Two twos.")


@pytest.mark.parametrize(
    ("messages", "notes", "opening", "ending"),
    [
        ([user("2 + 2? Give only the answer.")], "2 + 2 = 4", '<answer value="', '4">It is 4.'),
        ([user("2 + 2? Give only the answer.")], "Two twos.", "<answer>", "4</answer>"),
        (
            [{"role": "system", "content": "Reply with only the number."}, user("2 + 2?")],
            *("Two twos.", '<answer value="', '4" />'),
        ),
    ],
)
def test_a_request_for_only_the_answer_gets_no_sentence(
    sotto, upstream, configure, stream, messages, notes, opening, ending
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say(f"{notes}\n</thinking>\nThe sum of the two is 4."), Say(ending))
    answer = sotto.chat(messages, stream=stream)
    assert (answer.reasoning, answer.content) == (notes, "4")
    assert get_last_text(upstream.bodies[1]).endswith(f"{notes}\n</thinking>\n{opening}")
    assert "tool" not in str(upstream.bodies)


@pytest.mark.parametrize("repeats_prefill", [False, True])
@pytest.mark.parametrize("endings", [["Two twos.", "", "4"], ["</thinking>", "4"], ["", "4"]])
def test_silence_after_a_prefill_is_asked_again_without_one(
    sotto, upstream, configure, endings, repeats_prefill
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.script = continue_with(*endings, repeats_prefill=repeats_prefill)
    assert sotto.chat().content == "4"
    assert list(map(is_prefilled, upstream.bodies)) == [True] * (len(endings) - 1) + [False]


def test_a_model_that_stays_silent_is_asked_three_times_at_most(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("Two twos."), Say(""))
    assert (sotto.chat().content, len(upstream.seen)) == ("", 3)


def test_a_prefill_leaves_nothing_in_the_next_turn_s_prefix(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("Two twos."), Say(" 4"), Say("Three twos.</thinking>6"))
    answer = sotto.chat("2 + 2?")
    assert sotto.chat([user("2 + 2?"), answer.message, user("And 2?")]).content == "6"
    *earlier, prefill = upstream.bodies[0]["messages"]
    assert upstream.bodies[2]["messages"] == [*earlier, answer.message, user("And 2?"), prefill]


def test_a_request_for_answer_tags_keeps_them(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("Two twos."), Say("<answer>4</answer>"))
    assert sotto.chat("2 + 2, in <answer> tags?").content == "<answer>4</answer>"
