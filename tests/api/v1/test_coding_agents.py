"""What Claude Code, Codex and opencode send. `tests/real` runs the agents themselves."""

import json

import pytest

from sotto_app.models import Run
from tests.support.client import user
from tests.support.responses import respond
from tests.support.tools import offered, results
from tests.support.upstream import Say, call, refuse

EXEC = {
    "type": "custom",
    "name": "exec",
    "format": {"type": "grammar", "definition": "start: /.+/"},
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
WIKI = {"type": "namespace", "name": "wiki", "tools": [{"type": "function", "name": "read"}]}


def test_tools_may_come_as_an_input_item(sotto, upstream, stream):
    namespace = {"type": "namespace", "name": "functions", "tools": [EXEC]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [namespace]}, user("Go.")]
    upstream.will(Say(tool_calls=[call("functions__exec", input="ls()")]))
    (made,) = respond(sotto, items, stream=stream).calls
    assert offered(upstream.bodies[0]) == ["functions__exec"]
    declared = (made["type"], made["namespace"], made["name"], made["input"])
    assert declared == ("custom_tool_call", "functions", "exec", "ls()")


def test_the_tools_that_the_clients_search_finds_are_offered(sotto, upstream, stream):
    upstream.will(Say(tool_calls=[call("tool_search", query="wiki")]), Say("Done."))
    (search,) = respond(sotto, "Go.", tools=[SEARCH], stream=stream).calls
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "wiki"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [WIKI, WIKI]}
    assert respond(sotto, [user("Go."), search, found], tools=[SEARCH]).text == "Done."
    assert offered(upstream.bodies[1]) == ["tool_search", "wiki__read"]
    assert "wiki__read" in results(upstream.bodies[1])[0]


def test_a_hosted_tools_credentials_are_not_stored(sotto):
    respond(sotto, tools=[{"type": "mcp", "authorization": "a-secret"}, {"type": "web_search"}])
    run = Run.objects.get()
    assert "a-secret" not in str([run.plan, run.details, run.setup.body])


def codex(**turn):
    return {"x-codex-turn-metadata": json.dumps(turn)}


TITLE = [{"role": "system", "content": "You are a title generator."}, user("Fix the bug.")]
CLAUDE = {"messages": TITLE[1:], "max_tokens": 500, "tools": []}
CLAUDE_SESSION = {"X-Claude-Code-Session-Id": "s"}
OPENCODE_SESSION = {"x-opencode-session-id": "s"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "is_side_call"),
    [
        ("messages", CLAUDE, CLAUDE_SESSION, True),
        ("messages", CLAUDE | {"thinking": {"type": "adaptive"}}, CLAUDE_SESSION, False),
        ("messages", CLAUDE, {}, False),
        ("responses", {"input": "Hi"}, codex(thread_source="thread_title"), True),
        ("responses", {"input": "Hi"}, codex(request_kind="compaction"), True),
        ("responses", {"input": "Hi"}, codex(request_kind="turn"), False),
        ("responses", {"input": "Hi"}, {"x-codex-turn-metadata": "{"}, False),
        ("chat/completions", {"messages": TITLE}, OPENCODE_SESSION, True),
        ("chat/completions", {"messages": TITLE[1:]}, OPENCODE_SESSION, False),
        ("chat/completions", {"messages": TITLE}, {}, False),
    ],
)
def test_a_side_call_gets_no_thinking_and_no_skill(
    sotto, upstream, path, body, headers, is_side_call
):
    sotto.post("/api/skills/", json={"name": "terse", "description": "Terse.", "body": "Be curt."})
    sotto.post("/api/models/", json={"name": "scripted", "skills": ["terse"]}).raise_for_status()
    sotto.post(
        f"/v1/{path}", json={"model": "scripted", **body}, headers=headers
    ).raise_for_status()
    (sent,) = upstream.seen
    assert (b"<thinking>" not in sent.raw, b"Be curt." not in sent.raw) == (is_side_call,) * 2


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 32000. This model supports at most 16384 completion tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
    ],
)
def test_a_cap_meant_for_claude_is_left_out_if_the_models_is_lower(sotto, upstream, message):
    upstream.script = lambda body: refuse(message) if "max_tokens" in body else Say("Done.")
    body = {"model": "m", "max_tokens": 32_000, "messages": [user("Go.")]}
    assert sotto.post("/v1/messages", json=body).json()["content"][-1]["text"] == "Done."
    assert sotto.chat(max_tokens=32_000).status == 400
