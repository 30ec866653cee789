import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.core.plan import ToolSpec
from sotto_app.tools.python import PythonTool
from sotto_app.tools.running import parse_arguments
from sotto_app.tools.schemas import check_parameters
from sotto_app.tools.tool import ToolError

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"$ref": "#/$defs/count"},
        "note": {"type": ["string", "null"]},
    },
    "required": ["city"],
    "$defs": {"count": {"type": "integer"}},
}


def echo(**spec):
    return PythonTool(ToolSpec("echo", **spec), lambda **arguments: arguments)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("", {}),
        ("null", {}),
        ('{"a": 1.50, "b": "caf\\u00e9",}', {"a": 1.5, "b": "café"}),
        ("{'a': True, b: None}", {"a": True, "b": None}),
        ('```json\n{"a": 1}\n```', {"a": 1}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ('{"a": "one\ntwo\n"}', {"a": "one\ntwo\n"}),
        ('{"a": "it\'s {whole"', {"a": "it's {whole"}),
        ('{"a": 1}}', {"a": 1}),
        ('{"a": "\\ud83d\\ude00",}', {"a": "😀"}),
    ],
)
def test_slips_of_punctuation_are_repaired(run, text, meant):
    assert json.loads(run(echo(), text).text) == meant


@pytest.mark.parametrize(
    "text",
    [
        '{"path": "/tmp',
        '{"code": "if (x) {}',
        '{"amount": 10',
        '{"ids": ["a", "b"',
        '{"where": {"a": "b"',
        '{"a": "b",',
        '{"a": "b", "dry_run"',
        '{"a": }',
        '{"a": 2*3}',
        '{"a": 12 thousand}',
        '{"a": 1}{"a": 2}',
        '{"a": NaN}',
        '{"a": 1e999}',
        "[1]",
        "the weather",
        pytest.param("[" * 5000 + "]" * 5000, id="deep"),
    ],
)
def test_arguments_whose_meaning_is_in_doubt_never_reach_the_tool(run, text):
    result = run(echo(), text)
    assert result.failed
    assert json.loads(result.text)["error"].startswith("The arguments")


def test_a_read_only_tool_is_called_with_a_value_that_was_cut_off(run):
    assert run(echo(read_only=True), '{"query": "cheap fli').text == '{"query":"cheap fli"}'


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.integers()), max_size=3))
def test_no_prefix_of_the_arguments_yields_an_altered_value(whole):
    text = json.dumps(whole)
    assert parse_arguments(text, may_be_cut_off=False) == whole
    for end in range(len(text)):
        try:
            read = parse_arguments(text[:end], may_be_cut_off=False)
        except ToolError:
            continue
        assert all(whole[name] == value for name, value in read.items())


def test_every_mismatch_with_the_schema_is_named(run):
    error = json.loads(run(echo(parameters=TRIP), {"days": "two"}).text)["error"]
    assert "'city' is a required property" in error
    assert "days: 'two' is not of type 'integer'" in error


def test_null_means_not_given_only_where_the_schema_has_no_other_use_for_it(run):
    result = run(echo(parameters=TRIP), {"city": "Oslo", "days": None, "note": None})
    assert json.loads(result.text) == {"city": "Oslo", "note": None}


def test_a_remote_reference_is_never_fetched(run, server):
    schema = {"type": "object", "properties": {"a": {"$ref": f"{server.url}/a.json"}}}
    assert run(echo(parameters=schema), {"a": 1}).failed
    with pytest.raises(ValueError, match="fetches no schemas"):
        check_parameters(schema)
    assert server.requests == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "array"}, '"type": "object"'),
        ({"required": "city"}, "required"),
        ({"$defs": {}}, "#/\\$defs/count"),
        ({"properties": {"a": {"pattern": "("}}}, "regex"),
        ({"$schema": []}, "draft"),
    ],
)
def test_a_faulty_schema_is_refused_with_its_fault(change, message):
    check_parameters(TRIP)
    with pytest.raises(ValueError, match=message):
        check_parameters(TRIP | change)


@pytest.mark.parametrize(
    ("pattern", "fits", "misfit"),
    [
        (r"^\p{Lu}\p{Ll}+$", "Émile", "émile\ud800"),
        (r"^(?<year>\d{4})-\k<year>$", "2030-2030", "2030-2031"),
        (r"^(?<word>[a-z\_]+)$", "a_b", "A"),
        (r"^\u{1F600}$", "😀", "u"),
        (r"^(?P<word>\w+)$", "Tromsø", "a b"),
    ],
)
def test_ecmascript_and_python_patterns_are_applied(run, pattern, fits, misfit):
    value = {"type": "string", "pattern": pattern}
    names = {"patternProperties": {pattern: {"type": "integer"}}, "additionalProperties": False}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"value": value, "names": names, "again": {"$ref": "#"}},
    }
    check_parameters(schema)
    tool = PythonTool(ToolSpec("check", parameters=schema), lambda **_: "called")
    assert run(tool, {"value": fits, "names": {fits: 1}, "again": {"value": fits}}).text == "called"
    for wrong in ({"value": misfit}, {"names": {misfit: 1}}, {"names": {fits: "one"}}):
        assert "Invalid arguments" in run(tool, wrong).text


def test_a_pattern_that_is_neither_is_refused():
    with pytest.raises(ValueError, match="regex"):
        check_parameters({"properties": {"value": {"pattern": "(a"}}})
