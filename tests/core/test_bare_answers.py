import pytest

from sotto_app.core.bare_answers import find_bare_form, is_calculation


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
        ("Jane Austen wrote it, in 1813.", False),
        ("7 - 1 = 6, and 6 / 2 = 3.\nSo x < 3.", False),
        ("```python\nprint(5 + 4)\n```\nIt shows that 5 + 4 = 9.", False),
    ],
)
def test_a_calculation_ends_on_its_number(thinking, is_one):
    assert is_calculation(thinking) == is_one
