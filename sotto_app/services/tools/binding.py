"""From a registered tool to one that can be called.

These functions import large libraries, so the event loop calls them in a thread.
"""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from django.conf import settings
from django.utils.module_loading import import_string

from sotto_app.models import McpServer, Memory, Tool
from sotto_app.models.fields import unseal
from sotto_app.tools import mcp
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.http import HttpTool
from sotto_app.tools.python import PythonTool
from sotto_app.tools.stigmem.node import DEFAULT_SOURCE, StigmemNode
from sotto_app.tools.stigmem.tools import StigmemTool, stigmem_tools
from sotto_app.tools.tool import Tool as BoundTool
from sotto_app.tools.tool import ToolError


def bind(tool: Tool, memory: Memory | None, policy: AddressPolicy) -> BoundTool:
    """Raises ToolError and UnreadableSecret."""
    unlimited = _of_its_kind(tool, memory, policy)
    most = settings.SOTTO_MAX_TOOL_RESULT_BYTES
    return replace(unlimited, spec=tool.spec, timeout=tool.timeout_seconds, max_bytes=most)


def _of_its_kind(
    tool: Tool, memory: Memory | None, policy: AddressPolicy
) -> HttpTool | mcp.McpTool | PythonTool | StigmemTool:
    if tool.server:
        return mcp.McpTool(tool.spec, bind_server(tool.server, policy), tool.source_name)
    if tool.kind == Tool.Kind.PYTHON:
        return python_tool(tool.source_name)
    if tool.kind == Tool.Kind.MEMORY:
        tools = stigmem_tools(memory_node(memory, policy))
        return next(each for each in tools if each.spec.name == tool.source_name)
    return HttpTool(tool.spec, tool.url, tool.read_headers(), policy)


def bind_server(server: McpServer, policy: AddressPolicy) -> mcp.McpServer:
    import_module("sotto_app.tools.mcp_http")  # Else the SDK would load later, on the event loop.
    if server.url:
        return mcp.McpHttpServer(server.url, server.read_headers(), policy)
    if server.name not in settings.SOTTO_MCP_SERVERS:
        raise ToolError(f"'{server.name}' is not in this process's SOTTO_MCP_SERVERS.")
    return mcp.McpStdioServer(**settings.SOTTO_MCP_SERVERS[server.name])


def python_tool(path: str) -> PythonTool:
    """The path is checked against the settings, so that no row can name code to run."""
    if path not in settings.SOTTO_PYTHON_TOOLS:
        raise ToolError(f"'{path}' is not in this process's SOTTO_PYTHON_TOOLS.")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # A module beside `.env` needs no installing, and shadows nothing.
    try:
        return PythonTool.from_function(import_string(path))
    except Exception as error:  # Importing runs the operator's own code.
        reason = str(error).partition("\n")[0]
        raise ToolError(f"'{path}' cannot be used. {type(error).__name__}: {reason}") from None


def memory_node(memory: Memory | None, policy: AddressPolicy) -> StigmemNode:
    """The settings' node, or else the admin's, which is held to the policy like any URL there."""
    if settings.STIGMEM_URL:
        source = settings.STIGMEM_SOURCE_ENTITY or DEFAULT_SOURCE
        return StigmemNode(settings.STIGMEM_URL, settings.STIGMEM_API_KEY, source)
    if memory is None or not memory.url:
        raise ToolError("Memory is off here. Set STIGMEM_URL for every process, workers too.")
    source = memory.source_entity or DEFAULT_SOURCE
    return StigmemNode(memory.url, unseal(memory.sealed_api_key), source, policy)
