"""Checking that the tools can be reached, without calling any of them."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from django.conf import settings

from sotto_app.models import McpServer, Memory, Tool
from sotto_app.models.fields import UnreadableSecret
from sotto_app.services.tools.binding import bind_server, memory_node, python_tool
from sotto_app.services.tools.policy import address_policy, listens_on_loopback
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.mcp import discover_tools
from sotto_app.tools.outbound import connect
from sotto_app.tools.redaction import redact_error
from sotto_app.tools.tool import ToolError

CHECK_SECONDS = 15


@dataclass(frozen=True, slots=True)
class ToolCheck:
    subject: str
    ok: bool
    detail: str


def check_tools() -> list[ToolCheck]:
    """One check for each HTTP tool, function and MCP server in use, and one for memory."""
    policy = address_policy(listens_on_loopback())
    tools = Tool.objects.filter(enabled=True, withdrawn=False)
    probes = {f"Tool {t.name}": _endpoint(t, policy) for t in tools.filter(kind=Tool.Kind.HTTP)}
    probes |= {f"Function {path}": _function(path) for path in settings.SOTTO_PYTHON_TOOLS}
    servers = {name: McpServer(name=name) for name in settings.SOTTO_MCP_SERVERS}
    servers |= {server.name: server for server in McpServer.objects.exclude(url="")}
    for name, server in servers.items():
        chosen = set(tools.filter(server__name=name).values_list("source_name", flat=True))
        probes[f"MCP server {name}"] = _server(server, chosen, policy)
    if Memory.is_on():
        probes["Memory"] = _node(Memory.objects.first(), policy)

    async def check_all() -> list[ToolCheck]:
        return await asyncio.gather(*map(_checked, probes, probes.values()))

    return asyncio.run(check_all())


def check_memory(memory: Memory) -> ToolCheck:
    policy = address_policy(listens_on_loopback())
    return asyncio.run(_checked("Memory", _node(memory, policy)))


async def _checked(subject: str, probe: Awaitable[str]) -> ToolCheck:
    try:
        return ToolCheck(subject, True, await asyncio.wait_for(probe, CHECK_SECONDS))
    except TimeoutError:
        return ToolCheck(subject, False, f"It did not answer in {CHECK_SECONDS} seconds.")
    except (ToolError, UnreadableSecret) as error:
        return ToolCheck(subject, False, str(error))


async def _endpoint(tool: Tool, policy: AddressPolicy) -> str:
    tool.read_headers()
    await connect(tool.url, policy)
    return "Its host accepts connections. No request was sent."


async def _function(path: str) -> str:
    python_tool(path)
    return "It can be imported."


async def _server(server: McpServer, chosen: set[str], policy: AddressPolicy) -> str:
    listed = {tool.remote_name for tool in await discover_tools(bind_server(server, policy))}
    if gone := chosen - listed:
        raise ToolError(f"It no longer has {', '.join(sorted(gone))}. List its tools again.")
    return f"It lists {len(listed)} tools, of which {len(chosen)} are on."


async def _node(memory: Memory | None, policy: AddressPolicy) -> str:
    node = memory_node(memory, policy)
    try:
        await node.facts(1)
    except ToolError as error:
        raise ToolError(redact_error(str(error), node.secrets)[:500]) from None
    except (KeyError, TypeError):
        raise ToolError("What answers at this URL is not a Stigmem node.") from None
    return "The Stigmem node answers."
