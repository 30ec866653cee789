import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.core.answers import extract_final_answer
from tests.support.upstream import Say

# The replies in a group give one answer, and no two groups give the same.
GROUPS = [
    ["42", "The answer is 42.", "6 * 7 = 42", "So she has **42** apples in 3 boxes.", "#### 42"],
    ["48", r"Thus $\boxed{48}$.", "Answer: $48.00", "It makes 48 in all. Anything else?"],
    [".25", "0.250", "1/4", r"\boxed{\frac{1}{4}}", "It is .25."],
    ["25", "25.", "25%"],
    ["-25", "The result is \u221225, because 5 - 30 is negative."],
    ["1,200", "1200", "**Final answer:** 1,200 dollars"],
    ["It is not 54 but 45.", "45, not 54", "The answer isn\u2019t 54 but 45.", "45 cm^3"],
    ["7250", r"\boxed{7\,250}", "7{,}250", "It is 7 250.", "7.25e3"],
    ["Yes.", "Yes, since 221 = 13 * 17.", "**Yes**"],
    ["No, 221 is not prime.", "no"],
    ["The answer is (B) Paris.", "B", "Answer: option b"],
    ["Paris", "paris.", "The answer is Paris.", "The capital is **Paris**."],
    ['{"a": 1, "b": 2}', '{"b":2,"a":1}'],
    ['{"a": 2, "b": 2}'],
    ["1, 2, 3"],
    ["2, 1, 3"],
    ["```\nx = 1\n```"],
    ["```\nX = 1\n```"],
]


def test_replies_with_one_answer_match_and_others_do_not():
    answers = [{extract_final_answer(reply) for reply in group} for group in GROUPS]
    assert [each for each in answers if len(each) > 1] == []
    assert len(set.union(*answers)) == len(GROUPS)


@given(st.text("0123456789./,-=* \n{}\\boxedfracanswer:٣"))
def test_space_around_any_reply_makes_no_difference(text):
    assert extract_final_answer(f" {text}\n") == extract_final_answer(text)


@pytest.mark.parametrize(
    ("replies", "wanted"),
    [
        (["48", "The answer is 42.", "48", "I make it 42.", "6 * 7 = 42"], "42"),
        (["25", "25", ".25", "0.25", ".25"], ".25"),
    ],
)
def test_samples_vote_on_their_final_answers(sotto, upstream, replies, wanted):
    upstream.will(*map(Say, replies))
    assert wanted in sotto.chat(thinking={"samples": 5}).content
    assert len(upstream.seen) == 5  # No answer had three votes before that.
