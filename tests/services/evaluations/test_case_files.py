import json
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.services.evaluations.case_files import MAX_CASES, UnreadableCases, read_cases
from sotto_app.services.evaluations.checks import explain_failure
from tests.support.environment import SHARED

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
    assert [(c.question, c.expected, c.check_kind) for c in read_cases(SAVED[form]).cases] == [
        ("Say é,\ntwice", "éé", "exact"),
        ("Half of 5?", "2.5", "number"),
    ]


def test_a_case_can_have_a_system_prompt_and_a_history():
    row = b'{"system": "S", "messages": [{"role": "assistant", "content": "A"}], '
    (case,) = read_cases(row + b'"input": "U", "expected": "x"}').cases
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
        (b"q,__expected\na,python: x\n", "Line 2: Sotto does not know the assertion 'python'"),
        (b"q,__expected,__threshold\na,b,0.5\n", "column '__threshold'"),
        (b'{"question": "a", "answer": []}', "Nothing is expected"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "Nothing is expected"),
        (b"input,expected\n,b\na,\n", "Line 2: 'input' is empty.*\nLine 3: Nothing is expected"),
        (b'{"input": "a", "expected": "b"}\n{"input": \n', "Line 2: This is not valid JSON"),
        (b"input,expected\n" + b"a,b\n" * (MAX_CASES + 1), "over 10,000 cases"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_with_its_line_and_cause(data, cause):
    with pytest.raises(UnreadableCases, match=cause):
        read_cases(data)


@pytest.mark.parametrize(
    ("text", "sent", "right", "wrong"),
    [
        ("input,expected\n9 x 6?,54", ["9 x 6?"], "It is 54.", "154"),
        (
            '{"question": "Cost?", "answer": "5 * 290 = <<5*290=1450>>1450\\n#### 1,450"}',
            ["Cost?"],
            "It costs $1450.",
            "1.45",
        ),
        ('{"question": "who", "answer": ["Bob Ash", "Al Elm"]}', ["who"], "It was Al Elm.", "Bob"),
        ("question,answer\nwho,\"['Bob Ash', 'Al Elm']\"", ["who"], "It was Al Elm.", "Bob"),
        (
            '{"input": [{"role": "system", "content": "Capital?"}], "ideal": ["Lima"]}',
            ["Capital?"],
            "**Lima.**",
            "Cusco",
        ),
        ("input,Expected\nPeru?,icontains: lima", ["Peru?"], "Lima", "icontains"),
        (
            "ID, Status,Strategy,Request,Answer,Score,Notes\n1,Completed,,Sum?,'-4,,",
            ["Sum?"],
            "-4",
            "4",
        ),
        (
            "input,Expected,Expected2\nPeru?,icontains: lima,not-contains: !",
            ["Peru?"],
            "Lima",
            "Lima!",
        ),
        ("city,__expected\nPeru?,icontains: lima", ["Peru?"], "Lima", "icontains"),
        (
            "language,text,__expected1,__expected2,__description,__prefix\n"
            'French,Hi,regex: ^Sal,not-contains: Hi,A test,"Translate. "',
            ["Translate. language: French\ntext: Hi"],
            "Salut",
            "Salut, Hi",
        ),
    ],
)
def test_other_formats_are_scored_as_their_makers_intend(text, sent, right, wrong):
    (case,) = read_cases(text.encode()).cases
    assert [message["content"] for message in case.messages] == sent
    assert explain_failure(case.check_kind, case.expected, right) == ""
    assert explain_failure(case.check_kind, case.expected, wrong)


def test_an_export_reads_the_same_after_a_spreadsheet_or_a_converter():
    table = (
        "id,status,strategy,request,answer,score,notes\n1,completed,,Sum?,4,5.0E+00,\nTotal,,,,,5,"
    )
    run = {"id": "1", "status": "completed", "strategy": "off", "ratings": [{"score": "5"}]}
    run["messages"] = [{"role": "user", "content": "Sum?"}]
    run["steps"] = [{"branch": "0", "type": "answer", "text": "4"}]
    for text in (table, json.dumps(run)):
        file = read_cases(text.encode())
        assert ([case.expected for case in file.cases], file.skipped) == (["4"], 0)


@pytest.mark.shared
def test_gsm8k_passes_its_own_solutions_and_no_other_number():
    data = (SHARED / "answers" / "gsm8k.jsonl").read_bytes()
    cases = read_cases(data).cases
    assert len(cases) == 200
    for case, line in zip(cases, data.splitlines(), strict=True):
        working = re.sub("<<.*?>>", "", json.loads(line)["answer"].partition("\n####")[0])
        other = f"{working}\nSo it comes to {int(case.expected) + 1}."
        assert explain_failure(case.check_kind, case.expected, working) == ""
        assert explain_failure(case.check_kind, case.expected, other)


NAMES = "input messages expected ideal check __expected id status strategy steps request tools role"
VALUES = st.recursive(
    st.sampled_from([None, 1, "", "user", "assistant", "completed", "regex:(", "['a']"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(NAMES.split()), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(NAMES.split()), VALUES))
def test_any_object_is_a_case_or_is_refused(row):
    with suppress(UnreadableCases):
        (case,) = read_cases(json.dumps(row).encode()).cases
        assert case.messages and case.expected
