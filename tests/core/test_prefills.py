"""Beginning the thinking and the answer for a model, as a client meets it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sotto_app.core.prompts import DEPTHS
from tests.support.client import user
from tests.support.environment import eventually
from tests.support.upstream import Fingerprinted, Say, refuse


def get_last_text(body):
    return body["messages"][-1]["content"]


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
@pytest.mark.parametrize("thinking", ["2 + 2 = 4\n</thinking>", "2 + 2 = 4", "2 + 2 = 4<thinking>"])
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
    upstream.script = continue_with(f"{blanks}2 + 2 = 4.", "4", repeats_prefill=repeats_prefill)
    answer = sotto.chat(stream=stream)
    assert (answer.reasoning, answer.content) == ("2 + 2 = 4.", "4")
    first, second = map(get_last_text, upstream.bodies)
    assert second.startswith(f"{first}{blanks}2 + 2 = 4.")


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
@pytest.mark.parametrize("endings", [["2 + 2 = 4.", "", "4"], ["</thinking>", "4"], ["", "4"]])
def test_silence_after_a_prefill_is_asked_again_without_one(
    sotto, upstream, configure, endings, repeats_prefill
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.script = continue_with(*endings, repeats_prefill=repeats_prefill)
    assert sotto.chat().content == "4"
    assert list(map(is_prefilled, upstream.bodies)) == [True] * (len(endings) - 1) + [False]


def test_a_model_that_stays_silent_is_asked_three_times_at_most(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("2 + 2 = 4."), Say(""))
    assert (sotto.chat().content, len(upstream.seen)) == ("", 3)


def test_a_prefill_leaves_nothing_in_the_next_turn_s_prefix(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("2 + 2 = 4."), Say(" 4"), Say("Three twos."), Say("6"))
    answer = sotto.chat("2 + 2?")
    assert sotto.chat([user("2 + 2?"), answer.message, user("And 2?")]).content == "6"
    assert upstream.bodies[0]["messages"][:-1] == [user("2 + 2?")]
    assert upstream.bodies[2]["messages"][:-1] == [user("2 + 2?"), answer.message, user("And 2?")]


def test_a_request_for_answer_tags_keeps_them(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("2 + 2 = 4."), Say("<answer>4</answer>"))
    assert sotto.chat("2 + 2, in <answer> tags?").content == "<answer>4</answer>"


@pytest.mark.parametrize("repeats_prefill", [False, True])
def test_a_letter_is_written_in_the_answer_and_not_in_the_thinking(
    sotto, upstream, configure, stream, repeats_prefill
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    replies = iter([" a letter.\nDear Sir, it leaks.", "\nDear Sir,\nIt leaks."])

    def script(body):
        written = next(replies)
        for stop in body.pop("stop", ()):  # A stop does not apply to the prefill.
            written = written.partition(stop)[0]
        return Say(get_last_text(body) * repeats_prefill + written)

    upstream.script = script
    answer = sotto.chat("Write to my landlord.", stream=stream)
    assert answer.reasoning == "The user wants a letter."
    assert answer.content == "Dear Sir,\nIt leaks."
    second = get_last_text(upstream.bodies[1])
    assert "The user wants a letter." in second and "<" not in second


@pytest.mark.parametrize(
    ("text", "effort", "has_steps"),
    [
        ("Hello!", "medium", False),
        ("Hello!", "high", True),
        ("Who wrote Emma? Answer in one word.", "medium", True),
        ("What is 17 * 3?", "medium", True),
        ("What is 17 * 3?", "low", True),
    ],
)
def test_the_request_and_the_effort_choose_the_opening(
    sotto, upstream, configure, text, effort, has_steps
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    sotto.chat(text, reasoning_effort=effort)
    asked, prefill = upstream.bodies[0]["messages"]
    assert asked == user(text)
    assert ("step by step" in prefill["content"]) == has_steps
    assert (DEPTHS[effort] in prefill["content"]) == (effort != "medium")


def test_steps_that_are_no_calculation_are_answered_in_a_new_message(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(Say("Dear Sir, it leaks."), Say("Dear Sir, the tap leaks."))
    answer = sotto.chat("Write to my landlord.", reasoning_effort="high")
    assert answer.content == "Dear Sir, the tap leaks."
    assert not is_prefilled(upstream.bodies[1])
    assert "Dear Sir, it leaks." in get_last_text(upstream.bodies[1])


@pytest.mark.parametrize("text", ["Write to my landlord.", "What is 17 * 3?"])
def test_short_skills_are_repeated_before_the_answer(sotto, upstream, configure, stream, text):
    configure(UPSTREAM_PROVIDER="llamacpp")
    bodies = {"long": "Be kind. " * 300, "short": "Sign as {team}."}
    for name, body in bodies.items():
        fields = {"name": name, "description": name, "body": body}
        sotto.post("/api/skills/", json=fields).raise_for_status()
    upstream.will(Say("Hm.</thinking>Unsigned."), Say("Signed.</answer> More."))
    answer = sotto.chat(text, skills=list(bodies), stream=stream)
    assert (answer.reasoning, answer.content) == ("Hm.", "Signed.")
    prefill = get_last_text(upstream.bodies[1])
    assert prefill.endswith("Sign as {team}.\n</thinking>\n<answer>") and "kind" not in prefill


def test_a_rewrite_follows_the_skill_s_rules_too(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    fields = {"name": "sign", "description": "sign", "body": "Sign it."}
    sotto.post("/api/skills/", json=fields).raise_for_status()
    upstream.will(Say("Hm."), Say("Draft."), Say("Unsigned."), Say("Signed.</answer>"))
    answer = sotto.chat("Hello!", skills=["sign"], thinking={"revisions": 1})
    assert (answer.reasoning, answer.content) == ("Hm.", "Signed.")
    assert list(map(is_prefilled, upstream.bodies)) == [True, True, False, True]
    assert get_last_text(upstream.bodies[3]).endswith("Sign it.\n</thinking>\n<answer>")


def test_the_system_prompt_is_the_client_s_own_in_every_call(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    system = {"role": "system", "content": "You work for a plumber."}
    upstream.will(Say("Hm."), Say("Draft."), Say("Too short."), Say("Longer."))
    assert sotto.chat([system, user("Hello!")], thinking={"revisions": 1}).content == "Longer."
    assert [body["messages"][0] for body in upstream.bodies] == [system] * 4


LETTER = "Dear Sir,\nIt leaks."


@pytest.mark.parametrize(
    "first", [Say(LETTER, reasoning_content="A letter."), Say(f" a letter.</think>{LETTER}")]
)
def test_the_end_of_a_summary_never_cuts_the_answer(sotto, upstream, configure, stream, first):
    configure(UPSTREAM_PROVIDER="llamacpp")
    upstream.will(first, Say(LETTER))
    assert sotto.chat("Write to my landlord.", stream=stream).content == LETTER


@pytest.mark.parametrize("before", ["\n", "<think>\n\n</think>\n\n"])
def test_thinking_stays_hidden_when_a_template_adds_to_the_prefill(
    new_client, upstream, configure, stream, before
):
    configure(UPSTREAM_PROVIDER="llamacpp")
    replies = iter([": a secret.", LETTER])

    def script(body):
        body.pop("stop", None)  # A stop does not apply to the prefill.
        return Say(before + get_last_text(body) + next(replies))

    upstream.script = script
    answer = new_client(hide_reasoning=True).chat("Write to my landlord.", stream=stream)
    assert (answer.reasoning, answer.content) == ("", LETTER)
    assert "The user wants: a secret." in get_last_text(upstream.bodies[1])


def test_a_longer_tag_does_not_end_the_answer(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="llamacpp")
    quiz = "<quiz><answers>4</answers></quiz>"
    upstream.will(Say("2 + 2 = 4"), Say(f"{quiz}</answer>"))
    assert sotto.chat().content == quiz
