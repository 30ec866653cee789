"""The pages for tools, MCP servers and memory."""

from sotto_app.admin.tools import pages

__all__ = ["pages"]
