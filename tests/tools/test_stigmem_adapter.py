import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionMessageFunctionToolCall

from sotto_app import STIGMEM_TOOLS, StigmemOpenAIToolsAdapter

CALL = {"id": "c1", "type": "function", "function": {"name": "query_facts", "arguments": "{}"}}
NO_FACTS = {"incomplete": False, "total": 0, "cursor": None, "facts": []}


def complete(messages, rounds=1, **options):
    """A model that queries its memory `rounds` times, and answers with the last result."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    message = {"role": "assistant", "content": results[-1] if results else None}
    if len(results) < rounds and options.get("tools") and options.get("tool_choice") != "none":
        function = {"name": "query_facts", "arguments": json.dumps({"entity": f"e{len(results)}"})}
        message = {"role": "assistant", "tool_calls": [CALL | {"function": function}]}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return {"id": "r", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}


@pytest.fixture
def adapter(server, monkeypatch):
    def answer(request):
        is_model = request.path == "/chat/completions"
        body = complete(**json.loads(request.body)) if is_model else {"facts": [], "cursor": None}
        return 200, {"Content-Type": "application/json"}, [json.dumps(body).encode()]

    server.answer = answer
    monkeypatch.setenv("STIGMEM_URL", server.url)
    monkeypatch.setenv("STIGMEM_API_KEY", "node-key-1")
    return StigmemOpenAIToolsAdapter.from_env()


def test_the_tools_are_in_openais_format(adapter):
    assert adapter.tools() == STIGMEM_TOOLS
    assert [tool["function"]["name"] for tool in STIGMEM_TOOLS] == [
        *("assert_fact", "query_facts", "resolve_contradiction", "subscribe_scope", "lint_scope")
    ]


@pytest.mark.parametrize(
    "call",
    [
        CALL,
        CALL | {"function": {"name": "query_facts", "arguments": {"limit": 5}}},
        ChatCompletionMessageFunctionToolCall(**CALL),
    ],
)
def test_a_call_is_answered_with_a_tool_message(adapter, server, call):
    message = adapter.dispatch(call)
    assert message == {"role": "tool", "tool_call_id": "c1", "content": json.dumps(NO_FACTS)}
    assert server.requests[0].headers["Authorization"] == "Bearer node-key-1"


@pytest.mark.parametrize(
    "function", [{"name": "other"}, {"name": "assert_fact", "arguments": '{"entity": "us'}, None]
)
def test_a_bad_call_gets_an_error_and_raises_nothing(adapter, function):
    assert "error" in json.loads(adapter.dispatch({"id": "c1", "function": function})["content"])


def test_run_openai_uses_memory_even_inside_a_running_loop(adapter, server):
    async def ask():
        return adapter.run_openai("m", "Be brief.", "Who am I?", server.url, "key", temperature=0)

    assert json.loads(asyncio.run(ask())) == NO_FACTS
    assert json.loads(server.requests[0].body)["temperature"] == 0


def test_run_litellm_stops_after_max_rounds(adapter, server, monkeypatch):
    def completion(**request):
        return ChatCompletion(**complete(**request, rounds=100))

    monkeypatch.setitem(sys.modules, "litellm", SimpleNamespace(completion=completion))
    adapter.run_litellm("m", "Be brief.", "Who am I?", max_rounds=3)
    assert len(server.requests) == 3


def test_run_litellm_names_the_extra_that_it_needs(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "litellm", None)
    with pytest.raises(ImportError, match=r"sotto-gateway\[litellm\]"):
        adapter.run_litellm("m", "Be brief.", "Who am I?")
