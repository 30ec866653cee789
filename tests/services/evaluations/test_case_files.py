import re

import pytest

from sotto_app.services.evaluations.case_files import MOST_CASES, UnreadableCases, read_cases

CSV = 'input,expected,check\n"Say é,\ntwice",éé,exact\nHalf of 5?,2.5,number\n'
JSONL = (
    '{"input": "Say é,\\ntwice", "expected": "éé", "check": "exact"}\n'
    '{"input": "Half of 5?", "expected": 2.5, "check": "number"}\n'
)


def separated_by(mark):
    return re.sub(",(?!\n)", mark, CSV)


SAVED = {
    "plain": CSV.encode(),
    "excel": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": separated_by("\t").encode("utf-16"),
    "semicolons": f"sep=;\n{separated_by(';').replace('number', 'NUMBER')}".encode(),
    "title and gaps": f"My cases,,\n\n{CSV},,\n\n".encode(),
    "other names": CSV.replace("input,expected", " Question , Expected answer").encode(),
    "pasted": f"```csv\n{CSV}```\n".replace(" ", "\xa0").encode(),
    "with a comment": f"// Cases\n{JSONL}".encode(),
    "json lines": JSONL.encode(),
    "json lines from windows": JSONL.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "json list": ("[" + JSONL.replace("}\n{", "},\n{") + "]").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_same_cases_however_it_was_saved(form):
    assert [(c.question, c.expected, c.check_kind) for c in read_cases(SAVED[form])] == [
        ("Say é,\ntwice", "éé", "exact"),
        ("Half of 5?", "2.5", "number"),
    ]


def test_a_case_can_have_a_system_prompt_and_a_history():
    row = b'{"system": "S", "messages": [{"role": "assistant", "content": "A"}], '
    (case,) = read_cases(row + b'"input": "U", "expected": "x"}')
    assert [message["content"] for message in case.messages] == ["S", "A", "U"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "No header"),
        (b"input,expected\n", "no cases"),
        (b"PK\3\4", "workbook"),
        (CSV.encode("cp1252"), "Line 2: This is not UTF-8"),
        (b'input,expected\na,b\n"c,d\ne,f\n', "Line 3: A quote"),
        (b"input,expected\na,b,c\n", "Line 2: There are more cells"),
        (b"input,expected,check\na,b,fuzzy\n", "no check named 'fuzzy'"),
        (b"input;expected;check\na;1.234;number\n", "Write 1234 or 1.2340"),
        (b"input,expected\n,b\na,\n", "Line 2: 'input' is empty.*\nLine 3: Nothing is expected"),
        (b'{"input": "a", "expected": "b"}\n{"input": \n', "Line 2: This is not valid JSON"),
        (b"input,expected\n" + b"a,b\n" * (MOST_CASES + 1), "over 10,000 cases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_with_its_line_and_cause(data, cause):
    with pytest.raises(UnreadableCases, match=cause):
        read_cases(data)
