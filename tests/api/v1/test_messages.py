"""`/v1/messages` through Anthropic's own SDK, in front of a chat completions upstream."""

import json
import re
import threading

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sotto_app.api.v1 import handler
from sotto_app.core.dialects.client.base import RequestLimits
from sotto_app.core.dialects.client.messages import MessagesDialect
from sotto_app.core.errors import RequestError
from sotto_app.core.messages import NATIVE, Fingerprint, estimate_prompt_tokens
from sotto_app.models import Run, Setup
from sotto_app.services.traces.serialization import load_messages, load_plan_without_history
from tests.support.client import user
from tests.support.tools import add_tool, offered, results
from tests.support.upstream import Raw, Say, call, chunk, refuse

LOOK = {"name": "look", "description": "Look it up.", "input_schema": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
MARK = {"cache_control": {"type": "ephemeral"}}
BODY = {"model": "scripted", "max_tokens": 100, "messages": [user("What is two and two?")]}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def connect(client, **credentials):
    credentials = credentials or {"api_key": client.key}
    return anthropic.Anthropic(base_url=client.url, max_retries=0, **credentials)


@pytest.fixture
def create(sotto, stream):
    """Makes a request, whole or streamed, and returns the message that the SDK puts together."""

    def send(client=sotto, **fields):
        with connect(client) as sdk:
            if not stream:
                return sdk.messages.create(**BODY | fields)
            with sdk.messages.stream(**BODY | fields) as events:
                return events.get_final_message()

    return send


def kinds(message):
    return [block.type for block in message.content]


def get_trace(client, message):
    return client.get(f"/api/runs/{Run.objects.get(id=message.id.removeprefix('msg_')).id}/").json()


def test_thinking_leads_the_answer(create, sotto, upstream):
    message = create(system="Be brief.", metadata={"user_id": "ann"})
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("Let me see.", "The answer is four.")
    assert thought.signature
    assert (message.role, message.model, message.stop_reason) == (
        "assistant",
        "scripted",
        "end_turn",
    )
    assert (message.usage.input_tokens, message.usage.output_tokens) == (20, 7)
    assert upstream.bodies[0]["messages"][0]["content"].startswith("Be brief.")
    trace = get_trace(sotto, message)
    assert (trace["origin"], trace["end_user"], trace.get("left_out")) == ("messages", "ann", None)


def test_a_key_that_hides_reasoning_gets_no_thinking_block(create, new_client):
    assert kinds(create(new_client(hide_reasoning=True))) == ["text"]


@pytest.mark.parametrize("name", ["api_key", "auth_token"])
def test_the_key_comes_in_either_header_and_goes_no_further(sotto, upstream, name):
    with connect(sotto, **{name: sotto.key}) as sdk:
        assert sdk.messages.create(**BODY).stop_reason == "end_turn"
    assert sotto.key not in str(upstream.seen[0].headers)
    with connect(sotto, **{name: "wrong"}) as sdk, pytest.raises(anthropic.APIError) as raised:
        sdk.messages.create(**BODY)
    assert raised.value.body["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("id", ["call_1", "functions.look:0"])
def test_a_tool_round_keeps_its_reasoning_and_ids(create, upstream, id):
    made = call("look", id, city="Zürich")
    upstream.will(Say("\n\n", reasoning_content="I must look.", tool_calls=[made]), Say("Sunny."))
    first = create(tools=[LOOK], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert (kinds(first), first.stop_reason) == (["thinking", "tool_use"], "tool_use")
    use = first.content[1]
    assert (use.name, use.input) == ("look", {"city": "Zürich"})
    assert re.fullmatch("[a-zA-Z0-9_-]+", use.id)
    sent = upstream.bodies[0]
    assert (sent["tool_choice"], sent["parallel_tool_calls"]) == ("required", False)
    assert sent["tools"][0]["function"]["parameters"] == LOOK["input_schema"]

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [text("Map:"), IMAGE]}
    history = [{"role": "assistant", "content": first.content}, user([result, text("Well?")])]
    assert create(tools=[LOOK], messages=BODY["messages"] + history).content[-1].text == "Sunny."
    called, answered, attached = upstream.bodies[1]["messages"][-3:]
    assert (called["tool_calls"], called["reasoning_content"]) == ([made], "I must look.")
    assert answered == {"role": "tool", "tool_call_id": id, "content": "Map:"}
    assert attached["content"][1:] == [IMAGE_PART, text("Well?")]


def test_skills_and_server_tools_work_as_on_other_routes(create, sotto, upstream, new_upstream):
    (tool := new_upstream()).will(Raw({"weather": "sunny"}))
    add_tool(sotto, tool)
    sotto.post("/api/skills/", json={"name": "terse", "description": "Terse.", "body": "Be curt."})
    upstream.will(Say(tool_calls=[call("look")]), Say("Sunny."))
    message = create(extra_body={"skills": ["terse"], "server_tools": ["look"]})
    assert (kinds(message), message.stop_reason) == (["text"], "end_turn")
    assert "Be curt." in upstream.bodies[0]["messages"][0]["content"]
    assert "sunny" in results(upstream.bodies[1])[0]


def test_stop_reasons(create, upstream):
    stopped = create(stop_sequences=[" is"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " is")
    assert stopped.content[-1].text == "The answer"
    upstream.will(Say("", refusal="I cannot."))
    refused = create()
    assert (refused.stop_reason, refused.content[0].text) == ("refusal", "I cannot.")


def test_max_tokens_counts_only_the_thinking_that_the_client_asked_for(create, upstream):
    upstream.will(Say(f"<thinking>{'Hm. ' * 60}</thinking>Four."))
    assert create(max_tokens=50).content[-1].text == "Four."
    cut = create(max_tokens=50, thinking={"type": "adaptive"})
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 50)


def test_cached_tokens_are_counted_apart(create, upstream):
    usage = {"prompt_tokens": 90, "completion_tokens": 1}
    usage["prompt_tokens_details"] = {"cached_tokens": 80, "cache_write_tokens": 3}
    choice = {"index": 0, "message": {"content": "Four."}, "finish_reason": "stop"}
    upstream.will(Raw({"choices": [choice], "usage": usage}))
    counted = create().usage
    assert (counted.input_tokens, counted.cache_read_input_tokens) == (7, 80)
    assert counted.cache_creation_input_tokens == 3


@pytest.mark.parametrize(
    ("status", "code", "kind", "message"),
    [
        (404, None, "not_found_error", "Not so."),
        (429, None, "rate_limit_error", "Not so."),
        (400, "context_length_exceeded", "invalid_request_error", "prompt is too long: Not so."),
    ],
)
def test_an_error_keeps_its_status_and_words(create, upstream, status, code, kind, message):
    upstream.will(refuse("Not so.", status, {"Retry-After": "100"}, code=code))
    with pytest.raises(anthropic.APIStatusError) as raised:
        create()
    assert raised.value.status_code == status
    assert raised.value.body == {"type": "error", "error": {"type": kind, "message": message}}


def test_a_stream_that_breaks_ends_in_an_error(sotto, upstream):
    upstream.will(Raw(events=[chunk({"content": "The answer "}), b""], pause=0.05))
    with connect(sotto) as sdk:
        events = sdk.messages.create(**BODY, stream=True)
        assert next(events).type == "message_start"
        with pytest.raises(anthropic.APIStatusError) as raised:
            list(events)
    assert raised.value.body["error"]["type"] == "api_error"


def test_a_stream_has_its_events_in_order_and_pings_while_quiet(sotto, upstream, monkeypatch):
    monkeypatch.setattr(handler, "KEEP_ALIVE_SECONDS", 0.05)
    calls, hold = [call("look", "a"), call("look", "b")], threading.Event()
    upstream.will(Say("<thinking>Hm.</thinking>Looking.", tool_calls=calls, hold=hold))
    names = []
    with sotto.stream(
        "POST", "/v1/messages", json=BODY | {"stream": True, "tools": [LOOK]}
    ) as sent:
        for line in sent.iter_lines():
            if line == "event: ping":
                hold.set()
            elif line.startswith("data:") and (event := json.loads(line[5:]))["type"] != "ping":
                names.append(event.get("delta", {}).get("type", event["type"]))
    blocks = ["(thinking_delta )+signature_delta ", "(text_delta )+", *["input_json_delta "] * 2]
    order = "".join(f"content_block_start {each}content_block_stop " for each in blocks)
    assert re.fullmatch(f"message_start {order}message_delta message_stop", " ".join(names))


SIGNED = {"type": "thinking", "thinking": "Signed.", "signature": "EqQB"}
AGENT_BODY = BODY | {
    "system": [text("x-anthropic-billing-header: v=1"), text("You are an agent.", **MARK)],
    "messages": [
        user([text("Reminder."), text("Go.", **MARK)]),
        {"role": "system", "content": "The folder is /tmp.", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": [SIGNED, text("Gone.")]},
        user([IMAGE, text("And this?")]),
    ],
    "tools": [
        LOOK | {"defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ],
    "thinking": {"type": "adaptive", "display": "updates"},
    "context_management": {"edits": []},
    "mcp_servers": [{"authorization_token": "a-secret"}],
}


def test_what_chat_has_no_form_for_is_left_out_and_named_in_the_trace(sotto, upstream, reviewer):
    reply = sotto.post("/v1/messages?beta=true", json=AGENT_BODY, headers={"anthropic-beta": "b1"})
    sent, run_id = upstream.seen[0], reply.headers["X-Sotto-Run-Id"]
    assert offered(sent.body) == ["look"]
    assert not re.search(b"cache_control|billing|context_man|defer|EqQB|native|secret", sent.raw)
    assert b"The folder is /tmp." in sent.raw
    assert "anthropic-beta" not in sent.headers
    left_out = ["web_search tool", "context_management", "mcp_servers"]
    assert sotto.get(f"/api/runs/{run_id}/").json()["left_out"] == left_out
    assert ", ".join(left_out) in reviewer.get(f"/admin/sotto_app/run/{run_id}/", follow=True).text


def test_the_original_is_stored_where_conversion_loses_something(sotto):
    sotto.post("/v1/messages", json=AGENT_BODY, headers={"anthropic-beta": "b1"})
    run = Run.objects.get()
    native = load_plan_without_history(run).native
    dropped = ("model", "messages", "mcp_servers")
    assert native.body == {name: AGENT_BODY[name] for name in AGENT_BODY if name not in dropped}
    assert (native.dialect, native.headers) == ("messages", {"anthropic-beta": "b1"})
    originals = [message.get(NATIVE, {}).get("body") for message in load_messages(run)[1:]]
    marked, system, signed, _ = AGENT_BODY["messages"]
    assert originals == [marked, system, signed, None]


def test_an_edited_fork_keeps_no_original_with_the_old_text(sotto):
    asked = BODY | {"messages": [user([text("Old words.", **MARK)])]}
    run_id = sotto.post("/v1/messages", json=asked).headers["X-Sotto-Run-Id"]
    fork = sotto.post(f"/api/runs/{run_id}/fork/", json={"position": 0, "message": "New words."})
    assert load_messages(Run.objects.get(id=fork.json()["id"])) == [user("New words.")]


def test_a_key_that_keeps_no_text_stores_no_original(new_client):
    body = AGENT_BODY | {"stop_sequences": ["four"], "safeguards": "an agent"}
    assert new_client(keep_no_text=True).post("/v1/messages", json=body).status_code == 200
    assert "an agent" not in str([*Run.objects.values(), *Setup.objects.values()])
    assert "four" not in str(list(Run.objects.get().steps.values()))


def test_a_chat_client_cannot_set_an_original(sotto):
    sotto.chat([user("Hello") | {NATIVE: {"dialect": "messages", "body": user("Other")}}])
    assert load_messages(Run.objects.get()) == [user("Hello")]


def test_tokens_are_counted_without_a_model_call(sotto, new_client, upstream):
    def count(client=sotto, **fields):
        with connect(client) as sdk:
            asked = {"model": "scripted", "messages": [user("one two three")]} | fields
            return sdk.messages.count_tokens(**asked).input_tokens

    assert 3 <= count() < count(system="Be brief.") < count(system="Be brief.", tools=[LOOK])
    assert count(messages=[user("some words " * 20_000)]) == pytest.approx(40_000, rel=0.02)
    assert (upstream.seen, Run.objects.count()) == ([], 0)
    with pytest.raises(anthropic.APIStatusError, match="scripted"):
        count(new_client(allowed_models=["other"]))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_tokens": None}, "'max_tokens' is required"),
        ({"messages": []}, "'messages'"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "'messages[0].role'"),
        ({"messages": [user([{"type": "image"}])]}, "'messages[0].content[0].source'"),
        ({"tools": [{"name": "look"}]}, "'tools[0].input_schema'"),
        ({"stop_sequences": [1]}, "'stop_sequences'"),
        ({"system": 1}, "'system'"),
    ],
)
def test_a_bad_field_is_named(sotto, change, named):
    refused = sotto.post("/v1/messages", json=BODY | change)
    assert (refused.status_code, refused.json()["error"]["type"]) == (400, "invalid_request_error")
    assert named in refused.json()["error"]["message"]


WORDS = ["text", "image", "document", "tool_use", "tool_result", "thinking", "base64", "content"]
NAMES = ["text", "content", "source", "id", "name", "input", "tool_use_id", "data", "thinking"]
VALUES = st.recursive(
    st.sampled_from([None, 1, "", "toolu_sotto_é", *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.fixed_dictionaries(
            {"type": st.sampled_from(WORDS)}, optional=dict.fromkeys(NAMES, inner)
        )
    ),
    max_leaves=12,
)
ROLES = st.sampled_from(["user", "assistant", "system"])


@given(st.lists(st.fixed_dictionaries({"role": ROLES, "content": st.lists(VALUES, max_size=2)})))
def test_any_content_is_converted_or_refused(messages):
    try:
        asked = MessagesDialect().parse(BODY | {"messages": messages}, {}, RequestLimits(*[99] * 5))
    except RequestError as error:
        assert error.problem.param.startswith("messages")
    else:
        assert Fingerprint("", asked.messages).opening
        assert estimate_prompt_tokens(asked.messages, asked.tools) > 0
