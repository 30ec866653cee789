import pytest

from sotto_app.core.questions import asks_for_calculation, find_bare_form, is_calculation


@pytest.mark.parametrize(
    ("sentence", "form"),
    [
        ("Give only the final answer, with no explanation.", "answer"),
        ("ANSWER ONLY", "answer"),
        ("Just give me the answer, don\u2019t show your work!", "answer"),
        ("Reply with the number only.", "value"),
        ("(Answer with just the number, nothing else.)", "value"),
        ("Your reply must be a **single integer**.", "value"),
        ("Answer 'yes' or 'no'.", "value"),
        ("Give a one-word answer.", "value"),
        ("A) 4\r\nB) 5\r\nReply with only the letter.", "value"),
        ("Write only the letter.", None),
        ("Give the final answer.", None),
        ("Do not give only the answer.", None),
        ("Give not just the number but the steps.", None),
        ("Show your work, then write only the number.", None),
        ("Write only the number on the last line.", None),
        ("If you are sure, give only the number.", None),
        ("Answer only in French.", None),
        ("Return only the code.", None),
        ("He has only one number left.", None),
    ],
)
def test_a_request_for_a_bare_answer_is_known_at_either_end(sentence, form):
    question = "Ann has 2 pens and buys 2. " * 50
    assert find_bare_form(f"{question}How many? {sentence}") == form
    assert find_bare_form(f"{sentence}\n\n{question}") == form
    assert find_bare_form(f"{question}{sentence}\n{question}") is None


@pytest.mark.parametrize(
    ("thinking", "is_one"),
    [
        ("She sells 9 eggs at $2: 9 x $2 = $18.\nSo she makes $18 a day.", True),
        ("20 + 80 = 100.\n<final answer> 100", True),
        ("Jane Austen wrote it, in 1813.", False),
        ("7 - 1 = 6, and 6 / 2 = 3.\nSo x < 3.", False),
        ("```python\nprint(5 + 4)\n```\nIt shows that 5 + 4 = 9.", False),
    ],
)
def test_a_calculation_ends_on_its_number(thinking, is_one):
    assert is_calculation(thinking) == is_one


@pytest.mark.parametrize(
    ("request_text", "is_one"),
    [
        ("Ann has 2 pens and buys 3 more. How many has she now?", True),
        ("Half of a dozen eggs broke. What is left?", True),
        ("A box holds 12 pens. Calculate the pens in a crate of forty boxes.", True),
        ("Could you work out 15% of 80?", True),
        ("Can you tell me what 15% of 80 is?", True),
        ("Can you add 1234 and 5678?", True),
        ("Convert 5 miles to km.", True),
        ("Is 221 prime?", True),
        ("Add 2 buttons to the form.", False),
        ("17*3", True),
        ("Solve 2x + 3 = 7", True),
        ("Anna hat 2 Stifte und kauft 3 dazu. Wie viele hat sie jetzt?", True),
        ("小明有2支笔\uff0c又买了3支。他现在有几支\uff1f", True),
        ("Hello!", False),
        ("How much do cats sleep?", False),
        ("Give me three ideas for a rainy day.", False),
        ("Write to Ann that we meet on 2027-03-01 at 10:30, in room 4.", False),
        ("Can you move the meeting from 10 to 11?", False),
        ("Review this.\n@@ -26,3 +26,3 @@", False),
        ("Why does this fail?\n```\nx = 1 + 2\n```", False),
    ],
)
def test_a_request_for_a_calculation_is_known(request_text, is_one):
    assert asks_for_calculation(request_text) == is_one
