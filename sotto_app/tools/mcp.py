"""Tools on an MCP server, over streamable HTTP or stdio.

Each call has its own session, and over stdio its own process, so runs share no server state.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.messages import Json
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.redaction import named_secrets, redact_error, request_secrets
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS, ToolError

if TYPE_CHECKING:
    from mcp import Client, types

MAX_TOOLS = 1000
# A message cannot be read in part, and it often holds its result twice, escaped. This much room
# lets a result somewhat over the limit be cut like any other.
MESSAGE_ALLOWANCE = 8


@dataclass(frozen=True, slots=True)
class McpHttpServer:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    policy: AddressPolicy = field(default_factory=AddressPolicy)

    @property
    def secrets(self) -> set[str]:
        return request_secrets(self.url, self.headers)

    def transport(self, max_bytes: int) -> AbstractAsyncContextManager[Any]:
        from sotto_app.tools.mcp_http import guarded_transport

        return guarded_transport(self.url, self.headers, self.policy, max_bytes)


@dataclass(frozen=True, slots=True)
class McpStdioServer:
    """A command. It gets `env`, and of Sotto's environment only basics such as PATH and HOME."""

    command: str
    args: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None

    @property
    def secrets(self) -> set[str]:
        return named_secrets(self.env)

    def transport(self, max_bytes: int) -> AbstractAsyncContextManager[Any]:
        """The SDK has no size limit for a pipe, so the result is cut only after it is read."""
        from mcp import StdioServerParameters, stdio_client

        parameters = StdioServerParameters(
            command=self.command, args=list(self.args), env=dict(self.env), cwd=self.cwd
        )
        # None inherits the real stderr. Celery's stand-in for sys.stderr has no file descriptor.
        return stdio_client(parameters, errlog=None)  # type: ignore[arg-type]


McpServer: TypeAlias = McpHttpServer | McpStdioServer


@dataclass(frozen=True, slots=True)
class McpTool:
    spec: ToolSpec
    server: McpServer
    remote_name: str  # The server's name for it, which may not be one that models accept.
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES

    @property
    def secrets(self) -> set[str]:
        return self.server.secrets

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        meta: Any = {"sotto/idempotency-key": idempotency_key}
        async with _connect(self.server, self.max_bytes) as client:
            result = await client.call_tool(self.remote_name, arguments, meta=meta)
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text or "The tool failed and gave no reason.")
        return text


async def discover_tools(server: McpServer, timeout: float = 30) -> list[McpTool]:
    """The server's tools, flagged as its annotations suggest. Raises ToolError."""
    try:
        async with asyncio.timeout(timeout), _connect(server, MAX_RESULT_BYTES) as client:
            listed = await _list_tools(client)
    except TimeoutError:
        raise ToolError(f"The MCP server did not list its tools in {timeout:g} seconds.") from None
    return [McpTool(_spec_of(tool), server, tool.name) for tool in listed]


@asynccontextmanager
async def _connect(server: McpServer, max_bytes: int) -> AsyncIterator["Client"]:
    from mcp import Client

    transport = server.transport(max_bytes * MESSAGE_ALLOWANCE)
    try:
        # Validating a result would list the tools again, and reject it after it took effect.
        async with Client(transport, validate_tool_results=False, cache=None) as client:
            yield client
    except Exception as error:
        cause = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        message = str(cause) if isinstance(cause, ToolError) else f"The MCP server failed: {cause}"
        raise ToolError(redact_error(message, server.secrets)) from None


async def _list_tools(client: "Client") -> list["types.Tool"]:
    tools: list[types.Tool] = []
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > MAX_TOOLS:
            raise ToolError(f"The MCP server lists more than {MAX_TOOLS:,} tools.")
        if not (cursor := page.next_cursor):
            return tools


def _spec_of(tool: "types.Tool") -> ToolSpec:
    hints = tool.annotations
    read_only = bool(hints and hints.read_only_hint)
    return ToolSpec(
        name=re.sub(r"[^a-zA-Z0-9_-]", "_", tool.name)[:64],
        description=tool.description or tool.title or "",
        parameters=tool.input_schema,
        read_only=read_only,
        retry_safe=read_only or bool(hints and hints.idempotent_hint),
    )


def _text_of(block: "types.ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[Binary resource left out: {block.resource.uri}]")
    return f"[Content of type {block.mime_type} left out: tool results are text.]"
