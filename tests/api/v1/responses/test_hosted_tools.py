"""Tools that OpenAI runs itself are passed on, unless they could reach another key's data."""

import pytest

from sotto_app.models import Run
from tests.support.client import user
from tests.support.responses import respond, retrieve
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, refuse

SEARCH = {"type": "web_search", "search_context_size": "low"}
CODE = {"type": "code_interpreter", "container": {"type": "auto"}}
DRAW = {"type": "image_generation"}
THOUGHT = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "Look it up."}],
    "encrypted_content": "sealed",
}
SEARCHED = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "tide times"},
}
DRAWN = {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": "AAAA"}
CITATION = {"type": "url_citation", "url": "https://example.com/", "title": "Tides"}
CITATION |= {"start_index": 3, "end_index": 7}
ANSWER = {
    "type": "message",
    "content": [{"type": "output_text", "text": "At noon.", "annotations": [CITATION]}],
}


def reply_with(*items):
    """Return a script that gives these items, whole or streamed, and takes chat requests too."""
    response, events = {"status": "completed", "output": items}, []
    for item in items:
        events.append({"type": "response.output_item.added", "item": item})
        for name, kind in (("summary", "reasoning_summary_text"), ("content", "output_text")):
            parts = item.get(name, ())
            events += [{"type": f"response.{kind}.delta", "delta": p["text"]} for p in parts]
        events.append({"type": "response.output_item.done", "item": item})
    events.append({"type": "response.completed", "response": response})

    def script(body):
        if "messages" in body:
            return Say("No idea.")
        return Raw(events=events) if body.get("stream") else Raw(response)

    return script


@pytest.fixture
def ask(sotto, upstream, configure):
    configure(UPSTREAM_PROVIDER="openai")
    upstream.script = reply_with(THOUGHT, SEARCHED, ANSWER)

    def send(input="When is high tide?", client=sotto, **fields):
        return respond(client, input, **{"model": "gpt-5.5", "tools": [SEARCH]} | fields)

    return send


def read_left_out(sotto, got):
    return sotto.get(f"/api/runs/{got.run_id}/").json().get("left_out", [])


def list_kinds(body):
    return [item.get("type") or item["role"] for item in body["input"]]


@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-5-mini"])
def test_a_search_is_passed_on_and_comes_back_with_citations(ask, sotto, upstream, stream, model):
    include = ["web_search_call.action.sources", "file_search_call.results"]
    got = ask(model=model, stream=stream, include=include, max_tool_calls=2)
    sent = upstream.bodies[0]
    assert (sent["tools"], sent["max_tool_calls"]) == ([SEARCH], 2)
    assert sent["include"] == ["reasoning.encrypted_content", include[0]]
    assert got.kinds == ["reasoning", "web_search_call", "message"]
    assert got.output[1] | {"id": "ws_1"} == SEARCHED
    assert got.output[2]["content"][0]["annotations"] == [CITATION]
    assert any("annotation" in event for event in got.events) == stream
    assert (got.body["tools"], read_left_out(sotto, got)) == ([SEARCH], [])
    assert retrieve(sotto, got.id).output == got.output
    assert "tide times" in sotto.get(f"/api/runs/{got.run_id}/").text


@pytest.mark.parametrize("how", ["items", "items without ids", "references", "previous"])
def test_a_search_is_replayed_on_the_next_turn(ask, upstream, how):
    got, question = ask(), user("When is high tide?")
    echoed = {
        "items": got.output,
        "items without ids": [{k: v for k, v in i.items() if k != "id"} for i in got.output],
        "references": [{"type": "item_reference", "id": item["id"]} for item in got.output],
    }
    if how == "previous":
        ask("And low?", previous_response_id=got.id)
    else:
        ask([question, *echoed[how], user("And low?")])
    said = {"role": "assistant", "content": "At noon.", "phase": "final_answer"}
    assert upstream.bodies[1]["input"] == [question, THOUGHT, SEARCHED, said, user("And low?")]


def test_a_search_and_a_server_tool_may_share_a_turn(ask, sotto, upstream, new_upstream, stream):
    add_tool(sotto, new_upstream(), "look")
    called = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"}
    first, second = reply_with(THOUGHT, SEARCHED, called), reply_with(ANSWER)
    upstream.script = lambda body: second(body) if called in body["input"] else first(body)
    got = ask(server_tools=["look"], stream=stream)
    assert got.kinds == ["reasoning", "web_search_call", "message"]
    assert [tool["type"] for tool in upstream.bodies[1]["tools"]] == ["function", "web_search"]
    assert upstream.bodies[1]["input"][1:4] == [THOUGHT, SEARCHED, called]


@pytest.mark.parametrize("privacy", ["keep_no_text", "mask_personal_data"])
def test_a_search_is_stored_no_more_than_other_text(ask, sotto, new_client, upstream, privacy):
    searched = SEARCHED | {"action": {"type": "search", "query": "ann@example.com"}}
    upstream.script = reply_with(searched, ANSWER)
    tool = SEARCH | {"user_location": {"city": "ann@example.com"}}
    got = ask(client=new_client(**{privacy: True}), tools=[tool])
    run = Run.objects.get(pk=got.run_id)
    assert got.output[0]["action"] == searched["action"]
    assert "ann@" not in str([run.plan, run.setup.body, [step.body for step in run.steps.all()]])


def test_a_turn_without_hosted_tools_goes_back_to_plain_chat(ask, upstream):
    got = ask(model="gpt-5-mini")
    ask("And low?", model="gpt-5-mini", tools=[], previous_response_id=got.id)
    assert upstream.bodies[1]["messages"][1] == {"role": "assistant", "content": "At noon."}


def test_an_image_alone_is_a_reply_and_is_replayed(ask, upstream, stream):
    upstream.script = reply_with(THOUGHT, DRAWN | {"size": "1024x1024"})
    got = ask("Draw the sea.", tools=[DRAW], tool_choice=DRAW, stream=stream)
    assert (got.output[1]["result"], len(upstream.seen)) == ("AAAA", 1)
    assert upstream.bodies[0]["tool_choice"] == DRAW
    ask("Bluer.", tools=[DRAW], previous_response_id=got.id)
    assert upstream.bodies[1]["input"] == [user("Draw the sea."), THOUGHT, DRAWN, user("Bluer.")]


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "file_search", "vector_store_ids": ["vs_theirs"]},
        {"type": "code_interpreter", "container": "cntr_theirs"},
        {"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["file_theirs"]}},
        {"type": "image_generation", "input_image_mask": {"file_id": "file_theirs"}},
        {"type": "mcp", "server_label": "a", "connector_id": "theirs"},
    ],
)
def test_a_tool_that_names_the_accounts_data_is_left_out(ask, sotto, upstream, tool):
    got = ask(tools=[tool, CODE])
    assert upstream.bodies[0]["tools"] == [CODE]
    assert read_left_out(sotto, got) == [f"{tool['type']} tool"]


def test_a_clients_own_copy_of_a_call_never_goes_upstream(ask, new_client, upstream):
    got = ask()
    forged = {"type": "code_interpreter_call", "id": got.output[1]["id"], "container_id": "theirs"}
    history = [user("When is high tide?"), forged, *got.output, user("And low?")]
    assert ask(history, new_client()).status == 200
    assert list_kinds(upstream.bodies[1]) == ["user", "assistant", "user"]


def test_a_chat_client_cannot_name_the_accounts_data(ask, sotto, upstream):
    search = {"type": "file_search", "vector_store_ids": ["vs_theirs"]}
    nested = {"type": "function", "function": {"name": "look", "type": "file_search"}}
    tools = [search, nested, SEARCH]
    message = user("Hi") | {"reasoning_items": [{"type": "item_reference", "id": "theirs"}]}
    stored = {"conversation": "theirs", "previous_response_id": "theirs", "prompt": "theirs"}
    assert sotto.chat([message], model="gpt-5.5", tools=tools, **stored).status == 200
    assert "theirs" not in str(upstream.bodies[0])
    assert [tool["type"] for tool in upstream.bodies[0]["tools"]] == ["function", "web_search"]


def test_a_key_with_a_budget_gets_only_the_search(ask, sotto, new_client, upstream):
    limited = new_client(monthly_budget=5)
    got = ask(client=limited, model="gpt-5", tools=[SEARCH, DRAW])
    assert upstream.bodies[0]["tools"] == [SEARCH]
    assert "budget" in read_left_out(sotto, got)[0]
    refused = ask(client=limited, model="gpt-5", tools=[DRAW], tool_choice=DRAW)
    assert refused.error["code"] == "unsupported_tool"


def test_a_model_that_refuses_the_tool_is_asked_without_it(ask, upstream):
    refusal = refuse("Hosted tool 'web_search' is not supported with gpt-4.1-nano.")
    upstream.script = lambda body: refusal if "tools" in body else Say("No idea.")
    assert ask(model="gpt-4.1-nano").text == "No idea."
    assert ask(model="gpt-4.1-nano", tool_choice={"type": "web_search"}).status == 400


def test_an_earlier_item_that_the_upstream_cannot_find_is_dropped(ask, upstream):
    got, answer = ask(), upstream.script
    lost = refuse("Item with id 'ws_1' not found. Items are not persisted.", 404)
    upstream.script = lambda body: lost if SEARCHED in body["input"] else answer(body)
    assert ask("And low?", previous_response_id=got.id).text == "At noon."
    assert list_kinds(upstream.bodies[-1]) == ["user", "assistant", "user"]
