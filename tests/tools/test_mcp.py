import asyncio
import itertools
import logging
import sys
from dataclasses import replace

import pytest

from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.mcp import McpHttpServer, McpStdioServer, discover_tools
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
