import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.core.reader import AnswerLimit
from sotto_app.core.tags import PrefillEcho, TagSplitter, starts_inside_block

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


def split(chunks, cut_off=False, **options):
    splitter = TagSplitter(**options)
    pieces = [piece for chunk in chunks for piece in splitter.feed(chunk)] + splitter.close(cut_off)
    thoughts = ("\n\n" * (kind == "block") + text for kind, text in pieces if kind != "answer")
    return "".join(thoughts).lstrip(), "".join(text for kind, text in pieces if kind == "answer")


def cut(text, places):
    edges = [0, *sorted(place % (len(text) + 1) for place in places), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("<thinking>a</thinking>b", "a", "b"),
        ("\n <think>\n a b \n</think>\n\n c ", "a b", "c "),
        ("<THINK>a</Think>b", "a", "b"),
        ("<think></think>b", "", "b"),
        ("<think>a</think><thinking>b</thinking>c", "a\n\nb", "c"),
        ("<think>never closed </thi", "never closed </thi", ""),
        ("<think>not `</think>` yet</think>b", "not `</think>` yet", "b"),
        ("<think>a </thinking> b</think>c", "a </thinking> b", "c"),
        ("[THINK]a[/THINK]b [THINK] c", "a", "b [THINK] c"),
        ("[1, 2]", "", "[1, 2]"),
        ("◁think▷a◁/think▷b", "a", "b"),
        ("<|channel>thought\na<channel|>b", "a", "b"),
        ("<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>", "a", "b"),
        (f"{ANALYSIS}a<|end|><|start|>assistant{FINAL}b <|return|>", "a", "b "),
        (f"{ANALYSIS}a<|end|><|start|>assistant{ANALYSIS}b<|end|>{FINAL}c <", "a\n\nb", "c <"),
        (f"{FINAL}b", "", "b"),
        (f"It follows {FINAL} here.", "", f"It follows {FINAL} here."),
        ("  no tags < at all", "", "  no tags < at all"),
        ("<thin", "", "<thin"),
        ("<table><tr>", "", "<table><tr>"),
        ("Use <think>x</think> here.", "", "Use <think>x</think> here."),
        ("<think>a</think>End with </think>.", "a", "End with </think>."),
        ("<think>a</think>\n<think> opens the block.", "a", "<think> opens the block."),
    ],
)
def test_a_reply_splits_into_thinking_and_answer(text, thinking, answer):
    assert split([text]) == split(text) == (thinking, answer)


def test_a_template_may_have_opened_the_block():
    assert split("a\n</think>\nb", inside=True) == ("a", "b")
    assert split("<think>a</think>b", inside=True) == ("a", "b")
    assert split("still thinking", inside=True) == ("still thinking", "")


def test_after_thinking_a_block_that_never_closes_is_the_answer_unless_it_was_cut_off():
    options = {"inside": True, "has_thought": True}
    assert split("Four.", **options) == ("", "Four.")
    assert split("More thought", cut_off=True, **options) == ("More thought", "")


@pytest.mark.parametrize(
    "text",
    ["a\n</think>\n\nb", "a.</think>b", "a. </think> B", "f(a)</think>\nb", "</think>b"],
)
def test_a_lone_closing_tag_ends_the_thinking(text):
    assert starts_inside_block(text)


@pytest.mark.parametrize(
    "text",
    [
        "It ends with </think> and then answers.",
        "It ends with </think>",
        "It ends with </think>\nThen it answers.",
        "</think> is the closing tag.",
        "Look for **</think>** in the text.",
        "Use sed 's/.*</think>//' on it.",
        "Write `notes</think>answer` in that order.",
        "Look for `</think>`\nin the text.",
        'Split on "</think>"\nfirst.',
        "Like this:\n```\nnotes\n</think>\nanswer\n```",
        "Like this:\n<think>\nnotes\n</think>\nanswer",
    ],
)
def test_a_closing_tag_that_is_only_mentioned_does_not(text):
    assert not starts_inside_block(text)


PARTS = ["<think>", "</think>", "<thinking>", "</thinking>", "<THOUGHT>", "</thought>"]
PARTS += ["<", "</", ">", "think", "ing", " ", "\n", "`", "a", "İ", "é", ","]
replies = st.lists(st.sampled_from(PARTS), max_size=14).map("".join)
places = st.lists(st.integers(0, 200), max_size=20)


@settings(max_examples=1500)
@given(replies, places, st.booleans(), st.booleans(), st.booleans())
def test_any_chunking_splits_as_the_whole_reply_does(text, places, inside, has_thought, cut_off):
    options = {"inside": inside, "has_thought": has_thought, "cut_off": cut_off}
    assert split(cut(text, places), **options) == split(text, **options) == split([text], **options)


def limited(chunks, stops, tokens):
    limit = AnswerLimit(stops, tokens)
    return "".join(map(limit.feed, chunks)) + limit.close(), limit.finish


@settings(max_examples=500)
@given(st.text("ab \n", max_size=20), places, st.lists(st.text("ab\n", min_size=1, max_size=3)))
def test_any_chunking_meets_a_stop_sequence_at_the_same_place(text, places, stops):
    said, finish = limited(cut(text, places), tuple(stops), None)
    assert (said, finish) == limited([text], tuple(stops), None)
    assert text.startswith(said)
    assert not any(stop in said for stop in stops)
    assert (finish == "stop") == any(stop in text for stop in stops)


@given(places)
def test_any_chunking_is_cut_after_the_same_token(places):
    said, finish = limited(cut("One, two three four five six", places), (), 4)
    assert (said.rstrip(), finish) == ("One, two three", "length")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(["", "<thinking>\nSo.", "<thinking>\nSo.\n"]),
    st.text("<thinkg>\n a"),
    st.lists(st.integers(0, 60), max_size=8),
)
def test_a_repeated_prefill_is_removed_however_the_reply_is_cut(repeated, rest, places):
    echo = PrefillEcho("<thinking>\nSo.\n")
    text = "".join(map(echo.feed, cut(repeated + rest, places))) + echo.close()
    assert text == (repeated + rest).removeprefix("<thinking>\nSo.").rstrip()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.sampled_from(["", " \n", "<think></think>", "\n<think>\n\n</think>\n\n"]),
    st.lists(st.integers(0, 60), max_size=8),
)
def test_what_a_template_puts_before_a_prefill_is_removed_with_it(before, places):
    echo = PrefillEcho("<thinking>\nI want", first_words="I want")
    chunks = cut(f"{before}<thinking>\nI want tea.", places)
    assert "".join(map(echo.feed, chunks)) + echo.close() == "I want tea."
