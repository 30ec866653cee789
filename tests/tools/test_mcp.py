import asyncio
import itertools
import json
import logging
import sys
import threading
from dataclasses import replace

import httpx2
import pytest

from sotto_app.core.plan import ToolSpec
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.mcp import McpHttpServer, McpStdioServer, McpTool, discover_tools
from sotto_app.tools.tool import ToolError
from tests.support.tools import MCP_SCRIPT, mcp_over_http

LOOPBACK = AddressPolicy(loopback=True)


def discover(server):
    return {tool.spec.name: tool for tool in asyncio.run(discover_tools(server))}


@pytest.fixture(scope="module")
def over_http():
    with mcp_over_http() as url:
        headers = {"Authorization": "Bearer s3cret-1"}
        yield discover(McpHttpServer(f"{url}?key=query-secret", headers, LOOPBACK))


def test_tools_are_discovered_and_called(run, over_http):
    add = over_http["math_add"]
    assert add.spec.description == "Add two numbers."
    assert run(add, {"a": 2, "b": 3}).text == "5"


def test_annotations_suggest_the_flags(over_http):
    assert over_http["math_add"].spec.read_only and over_http["math_add"].spec.retry_safe
    assert not over_http["fail"].spec.read_only and not over_http["fail"].spec.retry_safe


def test_a_tools_failure_is_an_error_for_the_model(run, over_http):
    result = run(over_http["fail"])
    assert result.failed and "out of stock" in result.text


def test_secret_headers_are_sent_but_reach_neither_result_nor_log(run, over_http, caplog):
    caplog.set_level(logging.INFO)
    assert run(over_http["whoami"]).text == "[redacted]"
    assert "s3cret" not in caplog.text and "query-secret" not in caplog.text


def test_a_command_gets_its_own_variables_and_not_sottos(run, monkeypatch):
    monkeypatch.setenv("UPSTREAM_API_KEY", "sk-upstream")
    tools = discover(McpStdioServer(sys.executable, [MCP_SCRIPT], {"SHOP_KEY": "s3cret-2"}))
    assert run(tools["environment"]).text == "SHOP_KEY=[redacted]"


def test_a_long_result_is_cut_and_a_huge_one_refused(run, over_http):
    letters = replace(over_http["letters"], max_bytes=1000)
    assert run(letters, {"count": 2000}).text.endswith("limit of 1,000 bytes.]")
    assert "over 8,000 bytes" in run(letters, {"count": 20_000}).text


def test_a_call_that_hangs_times_out(run, over_http):
    assert "timed out" in run(replace(over_http["hang"], timeout=0.3)).text


def test_the_address_policy_applies(server):
    with pytest.raises(ToolError, match="loopback address"):
        discover(McpHttpServer(server.url))
    assert server.requests == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((307, {"Location": "/other"}, []), "redirect"),
        ((401, {}, []), "secret headers"),
        ((200, {"Content-Type": "text/html"}, [b"<p>"]), "text/html"),
        ((200, {"Content-Type": "text/event-stream"}, itertools.repeat(b"a" * 65536)), "is over"),
    ],
)
def test_discovery_says_what_is_wrong_with_a_server(server, answer, message):
    server.answer = lambda request: answer
    with pytest.raises(ToolError, match=message):
        discover(McpHttpServer(f"{server.url}/mcp", policy=LOOPBACK))
    assert {request.path for request in server.requests} == {"/mcp"}


def test_a_missing_command_is_named(tmp_path):
    with pytest.raises(ToolError, match=r"No such file.*absent"):
        discover(McpStdioServer(str(tmp_path / "absent")))


def script(server, answer):
    """Make `server` an MCP server whose `answer(method, params)` gives a result, or None."""
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "scripted", "version": "1"},
    }

    def reply(request):
        message = json.loads(request.body)
        if "id" not in message:
            return 202, {}, []
        body = {"jsonrpc": "2.0", "id": message["id"]}
        if message["method"] == "initialize":
            body["result"] = hello
        elif (result := answer(message["method"], message.get("params", {}))) is not None:
            body["result"] = result
        else:
            body["error"] = {"code": -32602, "message": "Invalid cursor"}
        return 200, {"Content-Type": "application/json"}, [json.dumps(body).encode()]

    server.answer = reply
    return McpHttpServer(f"{server.url}/mcp", policy=LOOPBACK)


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({None: ("a", ""), "": ("b", "2"), "2": ("c", None)}, "abc"),
        ({None: ("a", "2"), "2": ("b", ""), "": ("a", "2")}, "ab"),
        ({None: ("a", ""), "": ("a", "")}, "a"),
        ({None: ("a", "")}, "a"),
        ({None: ("a", "2"), "2": ("", "3"), "3": ("b", "3")}, "ab"),
    ],
)
def test_every_page_is_listed_once_whatever_an_empty_cursor_means(server, pages, names):
    def answer(method, params):
        if page := pages.get(params.get("cursor")):
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in page[0]]
            return {"tools": tools, "nextCursor": page[1]}
        return None

    tools = asyncio.run(discover_tools(script(server, answer)))
    assert [tool.spec.name for tool in tools] == list(names)


@pytest.mark.parametrize(
    ("texts", "data", "shown"),
    [
        ([], {"rows": [1]}, '{"rows": [1]}'),
        ([""], {"result": ""}, '{"result": ""}'),
        (["Found 1 row."], {"rows": ["Tromsø"]}, 'Found 1 row.\n{"rows": ["Tromsø"]}'),
        (["Found.", '{"rows":[1]}'], {"rows": [1]}, 'Found.\n{"rows":[1]}'),
        (["Done."], {"result": None}, 'Done.\n{"result": null}'),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
    ],
)
def test_structured_content_reaches_the_model_once(run, server, texts, data, shown):
    content = [{"type": "text", "text": text} for text in texts]
    scripted = script(server, lambda *_: {"content": content, "structuredContent": data})
    assert run(McpTool(ToolSpec("rows"), scripted, "rows")).text == shown


def test_a_server_without_the_handshake_is_reached(server, run):
    with mcp_over_http() as url:

        def refuse_handshake(request):
            if json.loads(request.body)["method"] == "initialize":
                return 400, {}, []
            headers = {k: v for k, v in request.headers.items() if k.lower() != "host"}
            reply = httpx2.post(url, content=request.body, headers=headers, trust_env=False)
            return (
                reply.status_code,
                {"Content-Type": reply.headers["Content-Type"]},
                [reply.content],
            )

        server.answer = refuse_handshake
        tools = discover(McpHttpServer(server.url, policy=LOOPBACK))
        assert run(tools["math_add"], {"a": 2, "b": 3}).text == "5"


@pytest.mark.parametrize("endpoint", ["/api/post?s=1", "post?s=1", "ORIGIN/api/post?s=1"])
def test_an_sse_servers_endpoint_is_found_and_its_refusal_reported(server, endpoint):
    done = threading.Event()

    def stream():
        yield f"event: endpoint\ndata: {endpoint.replace('ORIGIN', server.url)}\n\n".encode()
        done.wait(10)

    def answer(request):
        if request.body:
            return (500 if "post" in request.path else 405), {}, []
        return 200, {"Content-Type": "text/event-stream"}, stream()

    server.answer = answer
    with pytest.raises(ToolError, match="HTTP 500"):
        discover(McpHttpServer(f"{server.url}/api/sse?key=1", policy=LOOPBACK))
    done.set()
    assert {request.path for request in server.requests} == {"/api/sse?key=1", "/api/post?s=1"}
