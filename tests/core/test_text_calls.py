import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.core.text_calls import MARKERS, TextCallReader
from tests.support.upstream import Say

SCHEMA = {"properties": {"shelf": {"type": "string"}, "depth": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
ARGUMENTS = '{"shelf": "7", "depth": 2}'
CALL = f'{{"name": "count", "arguments": {ARGUMENTS}}}'


def read(chunks):
    reader = TextCallReader(TOOLS, allows_bare_json=True)
    said = "".join(map(reader.feed, chunks))
    rest, calls = reader.close("c")
    return said + rest, [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"<tool_call>{CALL}",
        "<tool_call>\n<function=count>\n<parameter=shelf>\n7\n</parameter>\n"
        "<parameter=depth>\n2\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>count\n<arg_key>shelf</arg_key><arg_value>7</arg_value>\n"
        "<arg_key>depth</arg_key><arg_value>2</arg_value>\n</tool_call>",
        f"[TOOL_CALLS][{CALL}]",
        f"[TOOL_CALLS]count[ARGS]{ARGUMENTS}",
        f"<function=count>{ARGUMENTS}</function>",
        f'<|python_tag|>{{"name": "count", "parameters": {ARGUMENTS}}}<|eom_id|>',
        f"<|channel|>commentary to=functions.count <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="count">\n'
        '<｜DSML｜parameter name="shelf" string="true">7</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="depth" string="false">2</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
        f'<｜｜DSML｜｜ invoke name="count">{ARGUMENTS}</｜｜DSML｜｜ invoke>',
        '<minimax:tool_call>\n<invoke name="count">\n<parameter name="shelf">7</parameter>\n'
        '<parameter name="depth">2</parameter>\n</invoke>\n</minimax:tool_call>',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.count:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        '<|tool_call>call:count{shelf:<|"|>7<|"|>,depth:2}<tool_call|>',
        '<|tool_call>call:count{shelf: "7", depth: 2}<tool_call|>',
    ],
)
def test_each_family_s_way_of_writing_a_call_is_read(text):
    assert read([text]) == read(text) == ("", [("count", ARGUMENTS)])
    assert read(f"Looking.{text}\n{text}") == ("Looking.", [("count", ARGUMENTS)] * 2)


@pytest.mark.parametrize(
    "text",
    [
        f"A call looks like <tool_call>{CALL}</tool_call> in this format.",
        f"```\n<tool_call>{CALL}</tool_call>\n```",
        f"Write `<tool_call>{CALL}</tool_call>`",
        f"<tool_call>{CALL.replace('count', 'erase')}</tool_call>",
        f"<tool_call>{CALL[:-5]}",
        "<tool_call><function=count><parameter=shelf>7</parameter><parameter=dep",
        '<｜DSML｜invoke name="count"><｜DSML｜parameter name="shelf" string="true">7',
        '<|tool_call>call:count{shelf:<|"|>7}<tool_call|>',
        '{"name": "count", "age": 3}',
        "The tag is <tool_call>",
    ],
)
def test_a_call_that_is_quoted_unknown_or_cut_off_stays_text(text):
    assert read([text]) == read(text) == (text, [])


def test_a_string_of_gemmas_may_hold_anything():
    text = 'a "b" {c:1,d:2}\n'
    _, [(_, arguments)] = read([f'<|tool_call>call:count{{shelf:<|"|>{text}<|"|>}}<tool_call|>'])
    assert json.loads(arguments) == {"shelf": text}


@given(st.lists(st.sampled_from([*MARKERS, "<tool", "`", " ", "\n", "{", "}", "a", "[", "]"])))
def test_text_without_a_call_is_never_lost(chunks):
    assert read(chunks) == ("".join(chunks), [])


@pytest.mark.parametrize("text", [CALL, f"<tool_call>{CALL}</tool_call>"])
def test_the_client_gets_such_a_call_only_if_it_offered_the_tool(sotto, upstream, stream, text):
    upstream.will(Say(f"<think>Count.</think>{text}"))
    answer = sotto.chat(tools=TOOLS, stream=stream)
    assert (answer.content, answer.finish) == ("", "tool_calls")
    assert json.loads(answer.calls[0]["function"]["arguments"]) == {"shelf": "7", "depth": 2}
    assert sotto.chat(stream=stream).content == text
    assert sotto.chat(tools=TOOLS, tool_choice="none", stream=stream).content == text
