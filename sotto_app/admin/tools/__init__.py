"""The pages for tools, MCP servers and memory."""

from sotto_app.admin.tools import memory, servers, tools

__all__ = ["memory", "servers", "tools"]
