import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.services.evaluations.checks import CheckError, explain_failure, validate_expected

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
    assert explain_failure(kind, expected, passes) == ""
    assert explain_failure(kind, expected, fails)


def test_a_pattern_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr("sotto_app.services.evaluations.checks.CPU_SECONDS", 0.1)
    with pytest.raises(CheckError, match="Simplify it"):
        explain_failure("pattern", "(a+)+$", "a" * 60 + "!")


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
        validate_expected(kind, expected)


@pytest.mark.parametrize("kind", ["answer", "number"])
@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("54", "9 times 6 is 54.", "154"),
        ("54", "It is not 45 but 54.", "not 54 but 45"),
        ("54", "It is 54, not 45.", "It is 54 or 45."),
        ("54", "It is 54 (9 rows of 6).", "It is 45 or 54."),
        ("54", "54\n\nThere are 9 rows of 6.", "I first got 54. The answer is 45."),
        ("54", "The answer is 9 times 6, which is 54.", "5.4"),
        ("18", "The answer is $18 for 9 eggs.", "18 - 9 = 9 eggs"),
        ("48", "The volume is 48 cm^3.", "The volume is 3 cm^48."),
        ("48", r"$\boxed{48 \text{ cm}^3}$", r"$\boxed{-48}$"),
        ("7250", r"So \boxed{7\,250}", r"So \boxed{7\,251}"),
        ("1048576", "$1{,}048{,}576$", "576"),
        ("36400", "It holds 36 400 litres.", "It holds 400 litres."),
        ("0.25", r"\boxed{\frac{1}{4}}", "25"),
    ],
)
def test_a_number_is_read_as_models_write_it(kind, expected, right, wrong):
    assert explain_failure(kind, expected, right) == ""
    assert explain_failure(kind, expected, wrong)


@pytest.mark.parametrize(
    ("kind", "expected", "right", "wrong"),
    [
        ("answer", "Lima", "**Lima.**", "Limassol"),
        ("answer", "Lima", "Sure! It is Lima, on the coast. Anything else?", "Not Lima but Cusco."),
        ("answer", "Lima", "Is it Cusco? No, Lima.", "Lima is larger. The answer is Cusco."),
        ("answer", "O'Neill", "\u201cO\u2019Neill\u201d", "It isn\u2019t O\u2019Neill."),
        ("answer", "The Beatles", "Beatles", "The Beetles"),
        ("answer", "Bogotá", "It is Bogota.", "Bogor"),
        ("answer", "Washington, D.C.", "The answer is Washington D.C.", "Washington State"),
        ("answer", "48 cm^3", "It is 48 cm³.", "148 cm³"),
        ("answer", "C++", "It is written in C++.", "It is written in C."),
        ("answer", "東京", "首都は東京です。", "首都は京都です。"),
        ("answer", "4", "There are four.", "There are fourteen."),
        ("answer", "no", "No, it is odd.", "Yes, there is no doubt."),
        ("answer", "A", "The answer is (A).", "A good guess is B."),
        ("answer", '["14 December 1972", "1972"]', "In 1972, with Apollo 17.", "In 1969."),
        ("answer", '{"a": [1, 2]}', '```json\n{"a":[1,2]}\n```', '{"a": [2, 1]}'),
        ("exact", "Lima", "**Lima.**", "**Lima** or Cusco"),
        ("exact", "It's Lima", "\u201cIt\u2019s Lima.\u201d", "Its Lima"),
        ("contains", "isn't New York", "It isn\u2019t **New York**.", "It is New York."),
        ("assertions", "Lima", "Lima\n", "lima"),
        ("assertions", "Note: closed", "Note: closed", "closed"),
        ("assertions", "equals: a:b", "a:b", "a:b."),
        ("assertions", "contains:Lima", "In Lima.", "In lima."),
        ("assertions", "not-icontains: sorry", "Here.", "Sorry."),
        ("assertions", "icontains-any: red, BLUE", "Blue", "Green"),
        ("assertions", "contains-all: red, blue", "blue and red", "red"),
        ("assertions", r"regex: ^\p{Lu}", "Émile", "émile"),
        ("assertions", "is-json", "null", "```json\n{}\n```"),
        ("assertions", 'contains-json: {"required": ["a"]}', 'See {x} {"a": 1}.', 'See {"b": 1}.'),
        ("assertions", '["starts-with: Dear", "contains: Bo"]', "Dear Bo", "Dear Al"),
    ],
)
def test_text_is_read_as_models_write_it(kind, expected, right, wrong):
    validate_expected(kind, expected)
    assert explain_failure(kind, expected, right) == ""
    assert explain_failure(kind, expected, wrong)


@pytest.mark.parametrize(
    "text",
    ["javascript: output.length", "similar(0.8): Hi", "is-sql", "file://a.py", "not-llm-rubric: x"],
)
def test_an_unknown_assertion_is_refused_by_name(text):
    name = text.partition(":")[0]
    with pytest.raises(ValueError, match="does not know") as refusal:
        validate_expected("assertions", text)
    assert f"'{name}'" in str(refusal.value)


@given(st.text("0123456789e./,-=*^ \n{}\\$boxednot", min_size=1).filter(str.strip))
def test_any_reply_gets_a_verdict(text):
    assert explain_failure("exact", text, text) == ""
    for kind, expected in [("answer", text), ("answer", "7"), ("number", "7")]:
        assert isinstance(explain_failure(kind, expected, text), str)
