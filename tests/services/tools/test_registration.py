import json
import sys

import pytest
from django.core.exceptions import ImproperlyConfigured

from sotto_app.models import Tool
from sotto_app.services.tools.health import check_tools
from sotto_app.services.tools.registration import register_declared
from sotto_site import tool_settings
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
    monkeypatch.setenv("SOTTO_SOME", "shop:price")
    declare(configure, SOTTO_PYTHON_TOOLS=tool_settings.functions("SOTTO_SOME"))
    upstream.will(Say(tool_calls=[call("price", item="tea")]), Say("3"))
    sotto.chat(server_tools=["price"], stream=True)
    assert results(upstream.bodies[1]) == ['{"tea":3}']


def test_commands_are_read_as_other_mcp_clients_write_them(monkeypatch):
    command = {"command": "shop", "args": ["-v"]}
    servers = {"mcpServers": {"shop": {"type": "stdio", **command}}}
    monkeypatch.setenv("SOTTO_SOME", json.dumps(servers))
    assert tool_settings.commands("SOTTO_SOME") == {"shop": command}


def test_a_wrong_declaration_stops_the_start_with_one_line(site):
    ended = site.run("serve", "--port", free_port(), SOTTO_PYTHON_TOOLS="absent.price")
    (line,) = ended.stderr.splitlines()
    assert ended.returncode and "SOTTO_PYTHON_TOOLS: 'absent.price'" in line


@pytest.mark.parametrize(
    ("read", "value", "fault"),
    [
        (tool_settings.networks, "10.0.0.0/8, http://crm", "no scheme or port"),
        (tool_settings.functions, "price", "module.function"),
        (tool_settings.commands, "npx files", "must be JSON"),
        (tool_settings.commands, '{"a b": {"command": "x"}}', "needs a name"),
        (tool_settings.commands, '{"a": {"url": "http://crm"}}', "added in the admin"),
        (tool_settings.commands, '{"a": {"command": "x", "arg": []}}', "unknown field 'arg'"),
        (tool_settings.commands, '{"a": {"command": "x", "args": "-v"}}', "wrong 'args'"),
        (tool_settings.commands, '{"a": {"command": "x", "env": {"A": 1}}}', "wrong 'env'"),
    ],
)
def test_a_malformed_setting_is_named_with_its_fault(monkeypatch, read, value, fault):
    monkeypatch.setenv("SOTTO_SOME", value)
    with pytest.raises(ImproperlyConfigured, match=f"SOTTO_SOME.*{fault}"):
        read("SOTTO_SOME")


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
