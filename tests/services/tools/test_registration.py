import json
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured

from sotto_app.models import McpServer, Tool
from sotto_app.services.tools.registration import check_tools, register_declared
from sotto_site.environment import (
    Environment,
    parse_function_paths,
    parse_mcp_servers,
    parse_tool_addresses,
)
from tests.support.environment import free_port
from tests.support.tools import MCP_SCRIPT, add_tool, offered, results
from tests.support.upstream import Raw, Say, call


def look(city: str) -> str:
    """Look outside."""
    return f"Rain in {city}."


LOOK = f"{__name__}.look"


def declare(configure, **variables):
    configure(**variables)
    register_declared()


def test_a_function_in_the_working_directory_is_called(
    sotto, upstream, configure, monkeypatch, tmp_path
):
    (tmp_path / "shop.py").write_text("def price(item: str):\n    return {item: 3}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    declare(configure, SOTTO_PYTHON_TOOLS=parse_function_paths("shop:price"))
    upstream.will(Say(tool_calls=[call("price", item="tea")]), Say("3"))
    sotto.chat(server_tools=["price"], stream=True)
    assert results(upstream.bodies[1]) == ['{"tea":3}']


def test_commands_are_read_as_other_mcp_clients_write_them(monkeypatch):
    command = {"command": "shop", "args": ["-v"]}
    servers = {"mcpServers": {"shop": {"type": "stdio", **command}}}
    monkeypatch.setenv("SOTTO_SOME", json.dumps(servers))
    assert Environment()("SOTTO_SOME", parse_mcp_servers) == {"shop": command}


def test_a_wrong_declaration_stops_the_start_with_one_line(site):
    ended = site.run("serve", "--port", free_port(), SOTTO_PYTHON_TOOLS="absent.price")
    (line,) = ended.stderr.splitlines()
    assert ended.returncode and "SOTTO_PYTHON_TOOLS: 'absent.price'" in line


@pytest.mark.parametrize(
    ("parse", "value", "fault"),
    [
        (parse_tool_addresses, "10.0.0.0/8, http://crm", "no scheme or port"),
        (parse_function_paths, "price", "module.function"),
        (parse_mcp_servers, "npx files", "must be JSON"),
        (parse_mcp_servers, '{"a b": {"command": "x"}}', "needs a name"),
        (parse_mcp_servers, '{"a": {"url": "http://crm"}}', "added in the admin"),
        (parse_mcp_servers, '{"a": {"command": "x", "arg": []}}', "unknown field 'arg'"),
        (parse_mcp_servers, '{"a": {"command": "x", "args": "-v"}}', "wrong 'args'"),
        (parse_mcp_servers, '{"a": {"command": "x", "env": {"A": 1}}}', "wrong 'env'"),
    ],
)
def test_a_malformed_setting_is_named_with_its_fault(monkeypatch, parse, value, fault):
    monkeypatch.setenv("SOTTO_SOME", value)
    with pytest.raises(ImproperlyConfigured, match=f"SOTTO_SOME.*{fault}"):
        Environment()("SOTTO_SOME", parse)


@pytest.mark.parametrize(
    ("command", "fault"), [("no-such-program -v", "no program"), ("false", "MCP server failed")]
)
def test_a_command_that_never_worked_stops_the_start(db, configure, command, fault):
    with pytest.raises(ImproperlyConfigured, match=fault):
        declare(configure, SOTTO_MCP_SERVERS={"shop": {"command": command}})


def test_a_declared_tool_keeps_its_flags_while_it_is_away(sotto, configure):
    declare(configure, SOTTO_PYTHON_TOOLS=[LOOK])
    sotto.patch("/api/tools/look/", json={"needs_approval": True})
    declare(configure, SOTTO_PYTHON_TOOLS=[])
    assert "no longer in SOTTO_PYTHON_TOOLS" in sotto.chat(server_tools=["look"]).error["message"]
    declare(configure, SOTTO_PYTHON_TOOLS=[LOOK])
    tool = sotto.get("/api/tools/look/").json()
    assert (tool["needs_approval"], tool["withdrawn"]) == (True, False)


def test_a_name_that_is_taken_gets_its_source_in_front(sotto, service, configure):
    add_tool(sotto, service, "python_look")
    declare(configure, SOTTO_PYTHON_TOOLS=[LOOK])
    assert Tool.objects.get(kind="python").name == "python_look_2"


def test_names_that_differ_only_in_punctuation_each_reach_their_tool(sotto, upstream, configure):
    command = {"command": sys.executable, "args": [MCP_SCRIPT], "env": {"WITH_NAMESAKE": "1"}}
    declare(configure, SOTTO_MCP_SERVERS={"shop": command})
    names = ["math_add", "shop_math_add"]
    upstream.will(Say(tool_calls=[call(name, a=2, b=3) for name in names]), Say("Done."))
    sotto.chat(server_tools=names)
    assert results(upstream.bodies[1]) == ["5", "23"]


def test_a_node_in_the_settings_gives_the_memory_tools(sotto, upstream, new_upstream, configure):
    node = new_upstream()
    node.will(Raw({"facts": [], "cursor": None, "conflicts": [], "has_more": False}))
    declare(configure, STIGMEM_URL=node.origin, STIGMEM_API_KEY="node-key", SOTTO_HOST="0.0.0.0")
    upstream.will(Say(tool_calls=[call("query_facts")]), Say("Nothing."))
    sotto.chat(server_tools=list(Tool.objects.values_list("name", flat=True)))
    assert len(offered(upstream.bodies[0])) == 5
    assert json.loads(*results(upstream.bodies[1]))["facts"] == []
    assert node.seen[0].headers["Authorization"] == "Bearer node-key"


def test_checks_find_what_is_unreachable_and_call_nothing(sotto, service, new_upstream, configure):
    stopped, stranger = new_upstream(), new_upstream()
    add_tool(sotto, stopped, "gone")
    stopped.stop()
    configure(SOTTO_PYTHON_TOOLS=[LOOK, "absent.price"], STIGMEM_URL=stranger.origin)
    assert {check.subject: check.ok for check in check_tools()} == {
        "Tool gone": False,
        "Tool look": True,
        f"Function {LOOK}": True,
        "Function absent.price": False,
        "Memory": False,
    }
    assert service.seen == []


def test_each_key_and_end_user_asks_the_node_for_their_own_entities(
    sotto, new_client, upstream, new_upstream, configure
):
    node = new_upstream()
    node.script = lambda body: Raw({"facts": [], "cursor": None})
    declare(configure, STIGMEM_URL=node.origin)
    for client, user in [
        (sotto, "ann"),
        (sotto, "bo"),
        (new_client(allowed_tools=[]), "ann"),
        (sotto, "ann"),
    ]:
        upstream.will(Say(tool_calls=[call("query_facts", entity="user:me")]), Say("Nothing."))
        client.chat(server_tools=["query_facts"], user=user)
    asked = [seen.path for seen in node.seen]
    assert (len(set(asked)), asked[0]) == (3, asked[3])


def test_a_deleted_tool_comes_back_as_strict_as_it_was(sotto, configure):
    declare(configure, STIGMEM_URL="http://127.0.0.1:1")
    strict = {"enabled": False, "read_only": False, "retry_safe": False, "needs_approval": True}
    for flags in (strict, {name: not value for name, value in strict.items()}):
        sotto.patch("/api/tools/query_facts/", json=flags)
        assert sotto.request("DELETE", "/api/tools/query_facts/").status_code == 204
        register_declared()
        assert Tool.objects.values(*flags).get(name="query_facts") == flags


def test_a_deleted_servers_tools_come_back_as_strict_as_they_were(sotto, configure):
    declare(
        configure, SOTTO_MCP_SERVERS={"shop": {"command": sys.executable, "args": [MCP_SCRIPT]}}
    )
    sotto.patch("/api/tools/fail/", json={"needs_approval": True})
    McpServer.objects.all().delete()
    register_declared()
    assert [tool.name for tool in Tool.objects.filter(needs_approval=True)] == ["fail"]
