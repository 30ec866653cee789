"""Runs against servers on the official SDK, over each transport."""

import sys
from contextlib import ExitStack

import psutil
import pytest

from sotto_app.models import McpServer, Tool
from sotto_app.services.tools.registration import register_declared, register_server_tools
from sotto_app.tools.mcp import NEW_SESSION
from sotto_app.tools.tool import ToolError
from tests.support.environment import eventually
from tests.support.runs import reaches
from tests.support.tools import MCP_SCRIPT, error_in, mcp_over_http, results
from tests.support.upstream import Say, call

HEADERS = {"Authorization": "Bearer s3cret-1", "X-Tenant": "shop"}


@pytest.fixture(scope="module")
def urls():
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(mcp_over_http("WITH_STATE", "WITH_AUTH", *features))
            for name, features in {"http": [], "sse": ["WITH_SSE"]}.items()
        }


@pytest.fixture
def add_server(server, configure, urls):
    def add(transport, headers=HEADERS):
        if transport == "stdio":
            command = {"command": sys.executable, "args": [MCP_SCRIPT], "env": {"WITH_STATE": "1"}}
            configure(SOTTO_MCP_SERVERS={"shop": command})
            register_declared()
            return
        row = McpServer(name="shop", url=urls[transport])
        row.set_headers(headers)
        row.save()
        register_server_tools(row)
        Tool.objects.update(enabled=True)
        configure()

    return add


@pytest.fixture
def use(sotto, upstream):
    """Return the results of a run that makes these rounds of calls."""

    def run(*rounds):
        upstream.will(*(Say(tool_calls=calls) for calls in rounds), Say("Done."))
        names = {each["function"]["name"] for calls in rounds for each in calls}
        assert sotto.chat(server_tools=list(names)).content == "Done."
        return results(upstream.bodies[-1])

    return run


@pytest.mark.parametrize("transport", ["stdio", "http", "sse"])
def test_a_servers_state_lasts_for_one_run(add_server, use, transport):
    add_server(transport)
    together = [call("count", "call_a"), call("count", "call_b")]
    assert sorted(use(together, [call("fail")], [call("count")]))[:3] == ["1", "2", "3"]
    assert use([call("count")]) == ["1"]


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_missing_header_is_named_as_the_cause(add_server, transport):
    with pytest.raises(ToolError, match=r"HTTP 401\. Check its secret headers"):
        add_server(transport, {"Authorization": HEADERS["Authorization"]})


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_the_size_limit_is_for_each_reply_and_not_the_session(
    add_server, use, configure, transport
):
    add_server(transport)
    configure(SOTTO_MAX_TOOL_RESULT_BYTES=500)
    sizes = (1500, 1501, 1502, 9000)
    *cut, huge, added = use(
        *([call("letters", count=size)] for size in sizes), [call("math_add", a=2, b=3)]
    )
    assert all("Truncated" in text for text in cut) and error_in(huge) and added.endswith("5")


def test_a_crashed_process_is_replaced_and_the_last_one_ends_with_the_run(add_server, use):
    add_server("stdio")
    crashed, answer = use([call("crash")], [call("pid")])
    note, pid = answer.splitlines()
    assert "Connection closed" in error_in(crashed) and note == NEW_SESSION
    eventually(lambda: not psutil.pid_exists(int(pid)))


def test_the_model_is_told_that_a_pause_lost_the_state(add_server, sotto, upstream, worker):
    add_server("http")
    sotto.patch("/api/tools/math_add/", json={"needs_approval": True})
    calls = [call("count"), call("math_add", a=2, b=3)]
    upstream.will(*(Say(tool_calls=[each]) for each in calls), Say("Done."))
    run_id = sotto.chat(server_tools=["count", "math_add"]).run_id
    sotto.post(f"/api/runs/{run_id}/approve/", json={})
    reaches(run_id, "completed")
    assert results(upstream.bodies[-1]) == ["1", f"{NEW_SESSION}\n5"]
