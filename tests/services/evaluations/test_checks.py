import pytest

from sotto_app.services.evaluations.checks import check_expected, grade

LIST_OF_NUMBERS = '{"type": "array", "items": {"type": "number"}}'


@pytest.mark.parametrize(
    ("kind", "expected", "passes", "fails"),
    [
        ("exact", "New York", " new  york.\n", "In New York"),
        ("contains", "Café", "At the CAFE\u0301.", "At the cafe."),
        ("number", "1200", "3 boxes of 400 make $1,200.00.", "1200 is wrong: it is 12."),
        ("number", "-3", "It falls to \u22123.", "Pages 1-3"),
        ("number", "3.14 ± 0.01", "About 3.149", "About 3.2"),
        ("number", "2,5", "2.50", "No idea."),
        ("pattern", r"^\d{4}$", "1999\n", "in 1999"),
        ("schema", LIST_OF_NUMBERS, "```json\n[1, 2]\n```", '["1"]'),
    ],
)
def test_a_check_tells_a_right_answer_from_a_wrong_one(kind, expected, passes, fails):
    assert [grade(kind, expected, each).verdict for each in (passes, fails)] == ["passed", "failed"]


def test_a_pattern_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr("sotto_app.services.evaluations.checks.CPU_SECONDS", 0.1)
    graded = grade("pattern", "(a+)+$", "a" * 60 + "!")
    assert (graded.verdict, "Simplify it" in graded.reason) == ("error", True)


@pytest.mark.parametrize(
    ("kind", "expected", "cause"),
    [
        ("contains", " ", "Nothing is expected"),
        ("number", "four", "not a number"),
        ("number", "1,234", "two ways"),
        ("pattern", "(", "regular expression"),
        ("schema", "[]", "JSON object"),
        ("schema", '{"$ref": "other.json"}', "other.json"),
    ],
)
def test_a_check_that_cannot_be_made_is_refused(kind, expected, cause):
    with pytest.raises(ValueError, match=cause):
        check_expected(kind, expected)
