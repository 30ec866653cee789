"""A server on the official SDK: over stdio, or over HTTP on the socket whose number is given."""

import os
import socket
import sys
from collections import Counter

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import PlainTextResponse

server = MCPServer("shop", log_level="CRITICAL")


@server.tool(name="math.add", annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def fail() -> str:
    raise ToolError("out of stock")


@server.tool()
def letters(count: int) -> str:
    return "a" * count


@server.tool()
async def hang() -> str:
    await anyio.sleep(30)
    return "late"


@server.tool()
def environment() -> str:
    return " ".join(f"{name}={value}" for name, value in os.environ.items() if "KEY" in name)


@server.tool()
def whoami(context: Context) -> str:
    return context.headers["authorization"]


def join(a: int, b: int) -> str:
    return f"{a}{b}"


if "WITH_NAMESAKE" in os.environ:
    server.tool(name="math_add")(join)

if "WITH_STATE" in os.environ:
    counts = Counter()

    @server.tool()
    def count(context: Context) -> str:
        """Count the calls of this session."""
        request = context.request_context.request
        session = "stdio"
        if request:
            session = request.headers.get("mcp-session-id") or request.query_params["session_id"]
        counts[session] += 1
        return str(counts[session])

    @server.tool()
    def pid() -> int:
        return os.getpid()

    @server.tool()
    def crash() -> str:
        os._exit(1)


def require_headers(app):
    async def guarded(scope, receive, send):
        wanted = {(b"authorization", b"Bearer s3cret-1"), (b"x-tenant", b"shop")}
        if scope["type"] == "http" and not wanted <= set(scope["headers"]):
            return await PlainTextResponse("Sign in.", 401)(scope, receive, send)
        return await app(scope, receive, send)

    return guarded


if len(sys.argv) > 1:
    app = (
        server.sse_app(sse_path="/mcp")
        if "WITH_SSE" in os.environ
        else server.streamable_http_app()
    )
    if "WITH_AUTH" in os.environ:
        app = require_headers(app)
    config = uvicorn.Config(app, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
