"""Claude as the upstream, behind OpenAI's clients and behind Anthropic's."""

import json

import anthropic
import pytest

from sotto_app.core.providers import get_profile
from tests.support.claude import USAGE, Claude, build_error, text, think, use
from tests.support.client import user
from tests.support.tools import add_tool
from tests.support.upstream import UPSTREAM_KEY, Raw, call

NEW, OLD = "claude-opus-5-5", "claude-haiku-4-5"
TOOLS = [{"type": "function", "function": {"name": "look"}}]
LOOK = {"name": "look", "input_schema": {"type": "object"}}
MARK = {"cache_control": {"type": "ephemeral"}}
REDACTED = {"type": "redacted_thinking", "data": "c2VhbGVk"}
LOOKS = (think("Look first."), REDACTED, text("One moment."), use("look", city="Oslo"))
ANSWERS = (think("I see."), text("A cat."))


@pytest.fixture(autouse=True)
def claude(server, upstream, configure):
    configure(UPSTREAM_PROVIDER="anthropic")
    upstream.will(Claude(*ANSWERS))


@pytest.fixture
def create(sotto, stream):
    def send(client=sotto, **fields):
        fields = {"model": NEW, "max_tokens": 2000, "messages": [user("Hi.")]} | fields
        with anthropic.Anthropic(base_url=client.url, api_key=client.key, max_retries=0) as sdk:
            if not stream:
                return sdk.messages.with_raw_response.create(**fields).json()
            with sdk.messages.stream(**fields) as events:
                return events.get_final_message().to_dict(exclude_none=True, warnings=False)

    return send


def add_skill(sotto):
    skill = {"name": "brief", "description": "Brevity.", "body": "Be brief."}
    assert sotto.post("/api/skills/", json=skill).status_code == 201


def test_an_openai_client_gets_summaries_and_cache_counts(sotto, upstream, stream):
    messages = [{"role": "system", "content": "Be kind."}, user("Hi.")]
    answer = sotto.chat(messages, model=NEW, reasoning_effort="high", temperature=0, stream=stream)
    assert (answer.reasoning, answer.content) == ("I see.", "A cat.")
    assert answer.usage["prompt_tokens"] == 100
    assert answer.usage["prompt_tokens_details"] == {"cached_tokens": 60, "cache_write_tokens": 30}
    (seen,) = upstream.seen
    assert (seen.path, seen.headers["x-api-key"]) == ("/v1/messages", UPSTREAM_KEY)
    assert seen.headers["anthropic-version"] and "Authorization" not in seen.headers
    assert seen.body["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert seen.body["output_config"] == {"effort": "high"}
    assert seen.body["system"] == [text("Be kind.", **MARK)] and "cache_control" in seen.body


def test_an_older_model_gets_a_budget_on_top_of_max_tokens(sotto, upstream):
    sotto.chat(model=OLD, max_tokens=100, thinking={"budget_tokens": 3000})
    assert upstream.bodies[0]["thinking"] == {"type": "enabled", "budget_tokens": 3000}
    assert upstream.bodies[0]["max_tokens"] == 3100


@pytest.mark.parametrize(
    ("model", "thinking", "can_be_off"),
    [
        ("claude-sonnet-4-20250514", "enabled", True),
        ("claude-sonnet-4-5-20250929", "enabled", True),
        ("claude-opus-4-6", "adaptive", True),
        ("claude-sonnet-5", "adaptive", True),
        ("claude-opus-5-5", "adaptive", False),
        ("claude-fable-5-1", "adaptive", False),
        ("claude-haiku-12", "adaptive", False),
    ],
)
def test_each_generation_has_its_own_kind_of_thinking(model, thinking, can_be_off):
    profile = get_profile("anthropic", model)
    assert (profile.on["thinking"]["type"], bool(profile.off)) == (thinking, can_be_off)


def called(id):
    return [
        {"role": "assistant", "content": " ", "tool_calls": [call("look", id)]},
        {"role": "system", "content": "Hurry."},
        {"role": "tool", "tool_call_id": id, "content": ""},
    ]


@pytest.mark.parametrize("model", [NEW, OLD])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.7, "top_p": 0.5, "seed": 1, "user": "u", "logit_bias": {}, "stop": "\n"},
        {"max_tokens": 10**6},
        {"max_completion_tokens": 500},
        {"max_completion_tokens": 1500},
        {"thinking": {"mode": "off"}, "temperature": 2},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        {"response_format": {"type": "json_object"}},
        {"messages": [{"role": "system", "content": "Greet me."}]},
        {"messages": [user("Hi."), {"role": "assistant", "content": "Well, "}]},
        {"messages": [user(""), {"role": "assistant", "content": ""}, user("Hi.")]},
        {"messages": [user("Hi."), *called("f.look:0"), *called("f.look:0")], "tools": TOOLS},
    ],
)
def test_a_request_is_mended_before_it_is_sent(sotto, upstream, model, fields):
    answer = sotto.chat(model=model, **fields)
    steps = sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"]
    assert [step["text"] for step in steps if step["type"] == "error"] == []
    assert answer.content == "A cat."


def test_signed_thinking_is_restored_when_the_client_drops_it(sotto, upstream, stream):
    upstream.will(Claude(*LOOKS), Claude(*ANSWERS))
    first = sotto.chat("Hi.", model=NEW, tools=TOOLS, stream=stream)
    result = {"role": "tool", "tool_call_id": first.calls[0]["id"], "content": "cat"}
    second = sotto.chat([user("Hi."), first.message, result], model=NEW, tools=TOOLS)
    assert (second.content, upstream.bodies[1]["messages"][1]["content"]) == ("A cat.", [*LOOKS])


def test_thinking_that_is_bound_to_another_history_is_dropped(sotto, upstream, new_upstream):
    add_tool(sotto, new_upstream())
    bound = build_error("The thinking block's signature is bound to a different conversation.")
    upstream.will(Claude(*LOOKS), Raw(bound, status=400), Claude(*ANSWERS))
    assert sotto.chat(model=NEW, server_tools=["look"]).content == "A cat."
    assert upstream.bodies[2]["messages"][1]["content"] == [*LOOKS[2:]]


@pytest.mark.parametrize(("model", "is_kept"), [(NEW, False), ("claude-opus-5", True)])
def test_shortening_a_result_drops_the_thinking_that_signs_it(
    sotto, upstream, new_upstream, model, is_kept
):
    add_tool(sotto, service := new_upstream())
    service.will(Raw(b"x" * 900))
    too_long = Raw(build_error("prompt is too long"), status=400)
    upstream.will(Claude(*LOOKS), too_long, Claude(*ANSWERS))
    assert sotto.chat(model=model, server_tools=["look"]).content == "A cat."
    assert (LOOKS[0] in upstream.bodies[2]["messages"][1]["content"]) == is_kept


def test_a_custom_tool_takes_its_text_as_one_argument(sotto, upstream):
    upstream.will(Claude(use("patch", input="+ a")))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    body = {"model": NEW, "messages": [user("Go.")], "tools": tools}
    message = sotto.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "+ a"}


AGENT_REQUEST = {
    "model": NEW,
    "max_tokens": 128_000,
    "system": [text("x-anthropic-billing-header: v=1"), text("You are an agent.", **MARK)],
    "tools": [LOOK | {"defer_loading": True}, {"type": "web_search_20250305", "name": "search"}],
    "messages": [
        user([text("<system-reminder>Files.</system-reminder>"), text("Look.")]),
        {"role": "system", "content": "Linux.", "output_config": {"effort": "low"}},
        {"role": "assistant", "content": [*LOOKS]},
        user([{"type": "tool_result", "tool_use_id": "toolu_look", "content": [text("cat")]}]),
        {"role": "assistant", "content": "A cat."},
        user([text("Thanks.")]),
        {"role": "assistant", "content": [text("Welcome.")]},
        user([{"type": "new_block", "n": 1}, text("More.", **MARK)]),
    ],
    "thinking": {"type": "adaptive", "display": "omitted"},
    "stop_sequences": ["END"],
    "metadata": {"user_id": "u"},
    "new_field": {"a": 1},
}


def test_a_messages_request_reaches_claude_as_it_was(sotto, upstream, stream):
    body = AGENT_REQUEST | ({"stream": True} if stream else {})
    headers = {"anthropic-beta": "b1,b2", "anthropic-version": "2026-10-21"}
    reply = sotto.post("/v1/messages", json=body, headers=headers)
    (seen,) = upstream.seen
    assert seen.body == body
    assert {name: seen.headers[name] for name in headers} == headers
    assert sotto.get(f"/api/runs/{reply.headers['X-Sotto-Run-Id']}/").json()["left_out"] == []


def test_a_skill_is_a_new_last_block_of_the_system_prompt(sotto, upstream):
    add_skill(sotto)
    sotto.post("/v1/messages", json=AGENT_REQUEST | {"skills": ["brief"]})
    system = [*AGENT_REQUEST["system"], text("## Skill: brief\nBe brief.")]
    assert upstream.bodies == [AGENT_REQUEST | {"system": system}]


def test_claude_s_reply_comes_back_as_it_was(create, upstream):
    blocks = [
        think(""),
        REDACTED,
        {"type": "new_block", "n": 1},
        text("<think>A</think>"),
        use("look"),
    ]
    upstream.will(Claude(*blocks, stop_reason="pause_turn"))
    message = create(tools=[LOOK])
    assert (message["content"], message["stop_reason"]) == (blocks, "pause_turn")
    assert message["usage"] == USAGE | {"output_tokens": 7}
    assert len(upstream.seen) == 1


def test_unknown_events_and_fields_of_a_stream_come_back(sotto, upstream):
    upstream.will(Claude(*ANSWERS, events=[{"type": "new_event", "n": 1}], container={"id": "c"}))
    reply = sotto.post("/v1/messages", json=AGENT_REQUEST | {"stream": True})
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line[:5] == "data:"]
    assert events[-3] == {"type": "new_event", "n": 1}
    assert events[-2]["delta"]["container"] == {"id": "c"}


def test_a_server_tool_round_is_hidden_and_restored(sotto, create, upstream, new_upstream):
    add_tool(sotto, new_upstream())
    upstream.will(Claude(*LOOKS), Claude(*ANSWERS))
    own = {"extra_body": {"server_tools": ["look"]}}
    message = create(**own)
    assert "tool_use" not in [block["type"] for block in message["content"]]
    assert (message["content"][-2], message["stop_reason"]) == (ANSWERS[0], "end_turn")
    assert message["usage"]["output_tokens"] == 14
    history = [user("Hi."), {"role": "assistant", "content": message["content"]}, user("And?")]
    create(messages=history, **own)
    assert upstream.bodies[2]["messages"][:3] == upstream.bodies[1]["messages"]


def test_a_key_that_hides_reasoning_gets_none_and_claude_still_gets_it(
    create, new_client, upstream
):
    hidden = new_client(hide_reasoning=True)
    upstream.will(Claude(*LOOKS), Claude(*ANSWERS))
    content = create(hidden, tools=[LOOK])["content"]
    assert content == [*LOOKS[2:]]
    result = {"type": "tool_result", "tool_use_id": "toolu_look", "content": "cat"}
    history = [user("Hi."), {"role": "assistant", "content": content}, user([result])]
    create(hidden, messages=history, tools=[LOOK])
    assert upstream.bodies[1]["messages"][1]["content"] == [*LOOKS]


def test_sotto_s_own_thinking_fields_still_apply(create, upstream):
    message = create(extra_body={"thinking": {"effort": "low", "samples": 2}})
    assert message["content"][-1]["text"] == "A cat."
    assert [body["output_config"] for body in upstream.bodies] == [{"effort": "low"}] * 2


def test_an_error_keeps_its_status_type_and_words_and_is_not_mended(create, upstream):
    error = build_error("messages.1: Invalid `signature` in `thinking` block")
    upstream.will(Raw(error, status=400))
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(tools=[LOOK])
    assert (raised.value.body, len(upstream.seen)) == (error, 1)


def test_an_overload_after_the_stream_has_opened_is_tried_again(create, upstream, stream):
    opening = {"type": "message_start", "message": {"usage": USAGE}}
    overload = build_error("Overloaded", "overloaded_error")
    upstream.will(Raw(events=[opening, overload], pause=0.01), Claude(*ANSWERS))
    assert create()["content"] == [*ANSWERS]


def test_claude_counts_the_tokens(sotto, upstream):
    upstream.will(Raw({"input_tokens": 1234}))
    body = {"model": NEW, "messages": [user("Hi.")], "new_field": 1}
    assert sotto.post("/v1/messages/count_tokens", json=body).json() == {"input_tokens": 1234}
    assert [(seen.path, seen.body) for seen in upstream.seen] == [
        ("/v1/messages/count_tokens", body)
    ]


UPGRADE = """
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

old = MigrationExecutor(connection).migrate([("sotto_app", "0002_search_index")]).apps
Upstream, Model, Route = (old.get_model("sotto_app", n) for n in ("Upstream", "Model", "Route"))
for name, host in [("claude", "api.anthropic.com"), ("other", "localhost")]:
    url = f"https://{host}/v1/"
    upstream = Upstream.objects.create(name=name, base_url=url, provider="generic")
    model = Model.objects.create(name=name, strategy="hidden_native")
    Route.objects.create(model_id=model.pk, upstream_id=upstream.pk)
call_command("migrate", verbosity=0)

from sotto_app.services.routing.models import model_catalog
for name in ("claude", "other"):
    profile = model_catalog.now().models[name].routes[0].target.profile
    print(profile.api, profile.strategy)
"""


def test_a_released_upstream_at_anthropic_moves_to_the_messages_api(site):
    ran = site.run("shell", "--no-imports", "-c", UPGRADE)
    assert ran.stdout == "messages visible_native\nchat hidden_native\n", ran.stderr
