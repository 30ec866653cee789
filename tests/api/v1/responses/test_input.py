"""What the model is sent for a request, and which requests are refused."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.client import user
from tests.support.responses import respond, result
from tests.support.tools import offered
from tests.support.upstream import Say, call

OFF = {"thinking": {"enabled": False}}
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": IMAGE["image_url"], "detail": "low"}}
FILE = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,AAAA"}


def text(words, kind="input_text"):
    return {"type": kind, "text": words}


def called(id):
    return {"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"}


@pytest.fixture
def sent(sotto, upstream):
    def body_for(*input, **fields):
        got = respond(sotto, *input, **OFF | fields)
        assert got.status == 200, got.error
        return upstream.bodies[-1]

    return body_for


def test_instructions_and_developer_messages_make_one_system_message(sent):
    items = [{"role": "developer", "content": [text("Two."), text("Three.")]}, user("Hi")]
    system = {"role": "system", "content": "One.\n\nTwo.\nThree."}
    assert sent(items, instructions="One.")["messages"] == [system, user("Hi")]


def test_images_and_files_become_chats_parts(sent):
    (message,) = sent([user([text("See"), IMAGE, {"type": "input_file", **FILE}])])["messages"]
    assert message["content"] == [text("See", "text"), CHAT_IMAGE, {"type": "file", "file": FILE}]


def test_a_turns_items_make_one_message_that_its_results_follow(sent):
    said = {
        "role": "assistant",
        "content": [text("Looking.", "output_text")],
        "phase": "commentary",
    }
    items = [user("Hi"), called("a"), said, called("b"), user("And?")]
    messages = sent([*items, result("b", "2"), result("a", [text("1")])])["messages"]
    assert [message["content"] for message in messages] == ["Hi", "Looking.", "1", "2", "And?"]
    assert [each["id"] for each in messages[1]["tool_calls"]] == ["a", "b"]


def test_an_image_in_a_result_comes_after_all_the_results(sent):
    items = [user("Hi"), called("a"), called("b"), result("a", [IMAGE]), result("b", "2")]
    messages = sent(items)["messages"]
    assert [message["role"] for message in messages[2:]] == ["tool", "tool", "user"]
    assert CHAT_IMAGE in messages[-1]["content"]


def test_a_call_id_may_come_again_in_a_later_turn(sent):
    messages = sent([user("Hi"), called("0"), result("0", "1"), called("0"), result("0", "2")])
    assert [each["content"] for each in messages["messages"]] == ["Hi", None, "1", None, "2"]


def test_reasoning_that_led_nowhere_makes_no_empty_message(sent):
    thought = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"}
    assert sent([user("Hi"), thought, user("Again")])["messages"] == [user("Hi"), user("Again")]


def test_what_frameworks_send_unasked_does_not_reach_the_upstream(sent):
    unasked = {"include": ["reasoning.encrypted_content"], "store": False, "truncation": "disabled"}
    unasked |= {"prompt_cache_key": "k", "text": {"format": {"type": "text"}}, "tools": []}
    unasked |= {"tool_choice": "auto", "parallel_tool_calls": False, "metadata": {"a": "b"}}
    assert sent(**unasked, skills=[], server_tools=[], top_p=None).keys() == {"model", "messages"}


def test_sampling_fields_and_unknown_ones_go_upstream(sent):
    body = sent(temperature=0.2, top_k=5, max_output_tokens=50, top_logprobs=2)
    assert body.items() >= {"temperature": 0.2, "top_k": 5, "max_tokens": 50}.items()
    assert (body["logprobs"], body["top_logprobs"]) == (True, 2)


def test_the_effort_reaches_a_model_that_reasons(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="openai")
    got = respond(sotto, model="o3", reasoning={"effort": "high", "summary": "auto"})
    assert upstream.bodies[0]["reasoning_effort"] == "high"
    assert got.body["reasoning"] == {"effort": "high", "summary": "auto"}


def test_a_named_tool_choice_is_put_in_chats_form(sent):
    body = sent(tools=[LOOK], tool_choice={"type": "function", "name": "look"})
    assert body["tool_choice"] == {"type": "function", "function": {"name": "look"}}


def test_allowed_tools_are_the_only_ones_offered(sent):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [LOOK]}
    body = sent(tools=[LOOK | {"name": "other"}, LOOK], tool_choice=choice)
    assert (offered(body), body["tool_choice"]) == (["look"], "required")


def test_a_custom_tool_takes_and_gives_plain_text(sotto, upstream, stream):
    patch = {"type": "custom", "name": "patch", "format": {"definition": "start: /.+/"}}
    upstream.will(Say(tool_calls=[made := call("patch", input="*** a\n+b")]), Say("Done."))
    (item,) = respond(sotto, "Fix", tools=[patch], stream=stream).output
    assert (item["type"], item["input"]) == ("custom_tool_call", "*** a\n+b")
    done = result(item["call_id"], "ok") | {"type": "custom_tool_call_output"}
    assert respond(sotto, [user("Fix"), item, done], tools=[patch]).text == "Done."
    assert upstream.bodies[-1]["messages"][-2]["tool_calls"] == [made]


@pytest.mark.parametrize("namespace", ["crm", "n" * 64])
def test_a_namespaces_calls_come_back_under_its_name(sotto, upstream, stream, namespace):
    tools = [{"type": "namespace", "name": namespace, "tools": [LOOK]}, LOOK]
    upstream.script = lambda body: Say(tool_calls=[call(offered(body)[0])])
    (item,) = respond(sotto, "Hi", tools=tools, stream=stream).output
    assert (item["namespace"], item["name"]) == (namespace, "look")
    respond(sotto, [user("Hi"), item, result(item["call_id"], "ok")], tools=tools)
    (echoed,) = upstream.bodies[-1]["messages"][-2]["tool_calls"]
    assert echoed["function"]["name"] == offered(upstream.bodies[-1])[0] != "look"
    assert len(echoed["function"]["name"]) <= 64


@pytest.mark.parametrize("tool", ["web_search", "code_interpreter", "mcp"])
def test_a_hosted_tool_is_left_out_unless_it_is_demanded(sotto, upstream, tool):
    refused = respond(sotto, tool_choice={"type": tool})
    assert (refused.status, refused.error["code"]) == (400, "unsupported_tool")
    assert tool in refused.error["message"]
    got = respond(sotto, tools=[LOOK, {"type": tool}])
    assert [each["function"]["name"] for each in upstream.bodies[0]["tools"]] == [LOOK["name"]]
    assert sotto.get(f"/api/runs/{got.run_id}/").json()["left_out"] == [f"{tool} tool"]


REFUSED = {
    "input": {"input": None},
    "input[0]": {"input": ["Hi"]},
    "input[0].role": {"input": [{"role": "tool", "content": "x"}]},
    "input[0].type": {"input": [{"type": "computer_call"}]},
    "input[0].content": {"input": [{"role": "user"}]},
    "input[0].content[0].text": {"input": [user([{"type": "input_text"}])]},
    "input[0].content[0].file_id": {"input": [user([{"type": "input_image", "file_id": "f"}])]},
    "input[1].call_id": {"input": [user("Hi"), result("none", "x")]},
    "instructions": {"instructions": ["x"]},
    "reasoning.effort": {"reasoning": {"effort": "huge"}},
    "text.format.schema": {"text": {"format": {"type": "json_schema", "name": "n"}}},
    "tools[0].name": {"tools": [{"type": "function", "function": {"name": "look"}}]},
    "max_output_tokens": {"max_output_tokens": 0},
    "store": {"store": False, "background": True},
    "conversation": {"conversation": "conv_1"},
    "thinking.mode": {"thinking": {"mode": "hard"}},
}


def test_a_refusal_names_the_field(sotto, upstream):
    refusals = {param: respond(sotto, **fields) for param, fields in REFUSED.items()}
    assert [(got.status, got.error["param"]) for got in refusals.values()] == [
        (400, param) for param in REFUSED
    ]
    assert not upstream.seen


def test_a_call_without_its_output_is_refused(sotto):
    assert "'lost'" in respond(sotto, [user("Hi"), called("lost")]).error["message"]


def test_too_many_items_or_tools_are_refused(sotto, settings):
    settings.SOTTO_MAX_MESSAGES = settings.SOTTO_MAX_TOOLS = 2
    nested = [{"type": "namespace", "name": "n", "tools": [LOOK] * 3}]
    assert "SOTTO_MAX_MESSAGES" in respond(sotto, [user("Hi")] * 3).error["message"]
    assert "SOTTO_MAX_TOOLS" in respond(sotto, tools=nested).error["message"]


FULL = {
    "model": "scripted",
    "instructions": "Be brief.",
    "input": [
        user([text("See"), IMAGE, {"type": "input_file", **FILE}]),
        {"type": "reasoning", "id": "rs_1", "summary": [text("Hm.", "summary_text")]},
        {"type": "message", "role": "assistant", "content": [text("So", "output_text")]},
        called("a") | {"id": "fc_1", "namespace": "n"},
        result("a", [text("1"), IMAGE]),
    ],
    "tools": [
        LOOK | {"strict": True, "description": "d"},
        {
            "type": "namespace",
            "name": "n",
            "tools": [{"type": "custom", "name": "c", "format": {}}],
        },
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [LOOK]},
    "text": {"verbosity": "low", "format": {"type": "json_schema", "name": "n", "schema": {}}},
    "reasoning": {"effort": "none", "summary": "auto"},
    **dict.fromkeys(("previous_response_id", "include", "stream", "metadata", "user")),
    **dict.fromkeys(("max_output_tokens", "max_tool_calls", "top_logprobs", "temperature")),
    **dict.fromkeys(("truncation", "parallel_tool_calls", "prompt_cache_key")),
}
ODD = [None, True, 0, -1, 1.5, 10**30, "", "\0\ud83d", "item_reference", [], [None], [{}], {}]


def places(value, path=()):
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    for key, inner in entries:
        yield (*path, key)
        if isinstance(inner, dict | list):
            yield from places(inner, (*path, key))


def test_no_odd_value_anywhere_is_a_server_error(sotto):
    @settings(max_examples=100)
    @given(st.sampled_from(list(places(FULL))), st.sampled_from(ODD))
    def check(path, odd):
        holder = body = json.loads(json.dumps(FULL))
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = odd
        made = sotto.post("/v1/responses", content=json.dumps(body))
        assert made.status_code in (200, 400, 404)
        if made.is_success:
            at = f"/v1/responses/resp_{made.headers['X-Sotto-Run-Id'].replace('-', '')}"
            assert sotto.get(at).is_success and sotto.get(f"{at}/input_items").is_success

    check()
