"""Tools on an MCP server, over streamable HTTP, the older HTTP with SSE, or stdio.

A run has one session with each server, and over stdio its own process. So a server's state lasts
from call to call, and is never shared between runs.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import aiohttp
import httpx2
from yarl import URL

from sotto_app.core.messages import Json, parse_json
from sotto_app.core.plan import ToolSpec
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import CHUNK_BYTES, list_response_headers, open_request
from sotto_app.tools.redaction import find_named_secrets, find_request_secrets, redact_error
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS, ToolError, ToolSessions

if TYPE_CHECKING:
    from mcp import Client, types

MAX_TOOLS = 1000
# A message cannot be read in part, and it often holds its result twice, escaped. This much room
# lets a result somewhat over the limit be cut like any other.
MESSAGE_SIZE_FACTOR = 8
NEW_SESSION = "[The session with this server was restarted, so state from earlier calls is gone.]"

# The SDK logs its URL and headers, so it is given neither: the transport supplies the real ones.
_PLACEHOLDER_FOLDER = "/sotto-placeholder/"
_PLACEHOLDER_PATH = f"{_PLACEHOLDER_FOLDER}mcp"
_SET_BY_AIOHTTP = {"host", "accept-encoding", "connection", "content-length", "user-agent"}

_holders: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.


@dataclass(frozen=True, slots=True)
class McpHttpServer:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    policy: AddressPolicy = field(default_factory=AddressPolicy)

    @property
    def secrets(self) -> set[str]:
        return find_request_secrets(self.url, self.headers)


@dataclass(frozen=True, slots=True)
class McpStdioServer:
    """A command. It gets `env`, and of Sotto's environment only basics such as PATH and HOME."""

    command: str
    args: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None

    @property
    def secrets(self) -> set[str]:
        return find_named_secrets(self.env)


McpServer: TypeAlias = McpHttpServer | McpStdioServer


@dataclass(frozen=True, slots=True)
class McpTool:
    spec: ToolSpec
    server: McpServer
    remote_name: str  # The server's name for it, which may not be one that models accept.
    server_name: str = ""
    sessions: ToolSessions | None = None  # None outside of a run: each call has its own session.
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES

    @property
    def secrets(self) -> set[str]:
        return self.server.secrets

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        sessions = self.sessions or ToolSessions()
        session, notes = sessions.open.get(self.server_name), []
        if not (isinstance(session, _Session) and session.can_serve(self.server)):
            if self.server_name in sessions.used:
                notes.append(NEW_SESSION)
            session = _Session(self.server, self.max_bytes)
            sessions.add(self.server_name, session)
        try:
            result = await session.call_tool(self.remote_name, arguments, idempotency_key)
        finally:
            if self.sessions is None:
                session.close()
                await session.wait_closed()
        text = _render_result(result)
        if result.is_error:
            raise ToolError("\n".join([*notes, text or "The tool failed and gave no reason."]))
        return "\n".join([*notes, text])


async def discover_tools(server: McpServer, timeout: float = 30) -> list[McpTool]:
    """Return the server's tools, flagged as its annotations suggest, or raise ToolError."""
    connection = _Connection(server, MAX_RESULT_BYTES)
    try:
        async with asyncio.timeout(timeout), connection.open() as client:
            listed = await _list_tools(client)
    except TimeoutError:
        raise ToolError(f"The MCP server did not list its tools in {timeout:g} seconds.") from None
    return [McpTool(_build_spec(tool), server, tool.name) for tool in listed]


async def _list_tools(client: "Client") -> list["types.Tool"]:
    """Return the tools of every page, each once.

    An empty cursor leads on by the specification, but some servers mean the end by it. They then
    refuse it or start again, so it is followed only while it gives new tools.
    """
    from mcp.shared.exceptions import ConnectionClosedError, MCPError

    tools: dict[str, types.Tool] = {}
    cursor: str | None = None
    followed: set[str | None] = set()
    while True:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor != "" or isinstance(error, ConnectionClosedError):
                raise
            break
        new = {tool.name: tool for tool in page.tools if tool.name not in tools}
        tools |= new
        if len(tools) > MAX_TOOLS:
            raise ToolError(f"The MCP server lists more than {MAX_TOOLS:,} tools.")
        followed.add(cursor)
        cursor = page.next_cursor
        if cursor is None or (cursor in followed and not new):
            break
    return list(tools.values())


def _build_spec(tool: "types.Tool") -> ToolSpec:
    """Return the spec of an MCP tool, under a name that models accept."""
    hints = tool.annotations
    read_only = bool(hints and hints.read_only_hint)
    title = tool.title or ""
    return ToolSpec(
        name=re.sub(r"[^a-zA-Z0-9_-]", "_", tool.name)[:64],
        description=tool.description or title,
        parameters=tool.input_schema,
        read_only=read_only,
        retry_safe=read_only or bool(hints and hints.idempotent_hint),
    )


def _render_result(result: "types.CallToolResult") -> str:
    """Return a result's blocks as text, and then its structured content unless they hold it."""
    texts = [_render_block(block) for block in result.content]
    data = result.structured_content
    if data is not None and not _is_repeated(data, texts):
        texts.append(json.dumps(data, ensure_ascii=False))
    return "\n".join(filter(None, texts))


def _is_repeated(data: Any, texts: list[str]) -> bool:
    """Return whether the texts spell the data, which an SDK may have wrapped in `result`."""
    spellings = [data]
    if isinstance(data, dict) and data.keys() == {"result"} and any(texts):
        spellings.append(data["result"])
    values = [parse_json(text) for text in texts]
    forms = [*texts, *(value for value in values if value is not None)]
    if texts:  # A list may come as one block for each item.
        forms += [texts, values]
    return any(value in spellings for value in forms)


def _render_block(block: "types.ContentBlock") -> str:
    """Return a result block as text. Binary content is replaced by a note."""
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[Binary resource left out: {block.resource.uri}]")
    return f"[Content of type {block.mime_type} left out: tool results are text.]"


class _Session:
    """A connection that stays open between calls. The SDK needs one task to open and close it."""

    def __init__(self, server: McpServer, max_bytes: int) -> None:
        self._connection = _Connection(server, max_bytes)
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._failure = "The session with the MCP server has ended."
        self._holder = asyncio.create_task(self._hold())
        _holders.add(self._holder)
        self._holder.add_done_callback(_holders.discard)

    def can_serve(self, server: McpServer) -> bool:
        return server == self._connection.server and not self._closing.is_set()

    async def call_tool(self, name: str, arguments: Json, key: str) -> "types.CallToolResult":
        """Make one call, or raise ToolError if it fails or the connection does."""
        call = asyncio.create_task(self._send_call(name, arguments, key))
        try:
            await asyncio.wait([call, self._holder], return_when=asyncio.FIRST_COMPLETED)
        finally:
            call.cancel()
        if not call.done():
            raise ToolError(self._failure)
        return call.result()

    def close(self) -> None:
        self._closing.set()
        if not self._client.done():
            self._holder.cancel()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._holder])

    async def _hold(self) -> None:
        try:
            async with self._connection.open() as client:
                self._client.set_result(client)
                await self._closing.wait()
        except ToolError as error:
            self._failure = str(error)
        finally:
            self._closing.set()

    async def _send_call(self, name: str, arguments: Json, key: str) -> "types.CallToolResult":
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

        client = await asyncio.shield(self._client)
        meta: Any = {"sotto/idempotency-key": key}
        try:
            return await client.call_tool(name, arguments, meta=meta)
        except Exception as error:
            if isinstance(error, ConnectionClosedError | SessionNotFoundError):
                self.close()
            raise ToolError(self._connection.explain(error)) from None


class _Connection(httpx2.AsyncBaseTransport):
    """Opens the SDK's client, and sends its HTTP requests through `outbound` and its rules."""

    def __init__(self, server: McpServer, max_result_bytes: int) -> None:
        self.server = server
        self.max_bytes = max_result_bytes * MESSAGE_SIZE_FACTOR
        self.failure: str | None = None  # What the SDK would report only as a stream that ended.
        self._status = 0  # Of the latest POST.
        self._uses_sse = False
        self._event_stream: aiohttp.ClientResponse | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator["Client"]:
        """Yield a connected client. Raise any failure as a ToolError that holds no secret."""
        try:
            async with AsyncExitStack() as stack:
                yield await self._connect(stack)
        except Exception as error:
            raise ToolError(self.explain(error)) from None

    def explain(self, error: BaseException) -> str:
        from mcp.shared.exceptions import ConnectionClosedError

        cause = _find_cause(error)
        if isinstance(cause, ToolError):
            message = str(cause)
        elif self.failure and isinstance(cause, ConnectionClosedError):
            message = self.failure
        else:
            message = f"The MCP server failed: {cause}"
        return redact_error(message, self.server.secrets)

    async def _connect(self, stack: AsyncExitStack) -> "Client":
        """Try each way to connect in turn. If none works, raise the error of the likeliest."""
        from mcp import Client

        errors: list[BaseException] = []
        for transport, mode in self._list_attempts(errors):
            # Validating a result would list the tools again, and reject it after it took effect.
            client = Client(transport, mode=mode, validate_tool_results=False, cache=None)
            try:
                return await stack.enter_async_context(client)
            except Exception as error:
                errors.append(_find_cause(error))
        if self._uses_sse and self._event_stream and self._event_stream.ok:
            raise errors[-1]
        raise errors[0]

    def _list_attempts(
        self, errors: list[BaseException]
    ) -> Iterator[tuple[AbstractAsyncContextManager[Any], str]]:
        """Yield a transport and a protocol mode to try, as long as the server only refuses.

        The handshake goes first, since over HTTP the protocols without it have no sessions.
        """
        from mcp.shared.exceptions import ConnectionClosedError, MCPError

        for mode in ("legacy", "auto"):
            yield self._open_transport(), mode
            if not isinstance(errors[-1], MCPError) or isinstance(
                errors[-1], ConnectionClosedError
            ):
                return
        if self._status in (400, 404, 405):
            self._uses_sse = True
            yield self._open_transport(), "legacy"

    @asynccontextmanager
    async def _open_transport(self) -> AsyncIterator[Any]:
        """Yield the SDK's streams. It has no size limit for a pipe, so that is cut once read."""
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        if isinstance(server := self.server, McpStdioServer):
            parameters = StdioServerParameters(
                command=server.command, args=list(server.args), env=dict(server.env), cwd=server.cwd
            )
            # None inherits the real stderr. Celery's stand-in for it has no file descriptor.
            async with stdio_client(parameters, errlog=None) as streams:  # type: ignore[arg-type]
                yield streams
            return
        url = str(URL(server.url).origin().with_path(_PLACEHOLDER_PATH))
        http = httpx2.AsyncClient(transport=self, trust_env=False)
        limit = self.max_bytes
        if self._uses_sse:
            async with sse_client(
                url, httpx_client_factory=lambda *_, **__: http, max_sse_event_size=limit
            ) as streams:
                yield streams
            return
        async with (
            http,
            streamable_http_client(url, http_client=http, max_sse_event_size=limit) as streams,
        ):
            yield streams

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._send(request)
        except ToolError as error:
            self.failure = str(error)
            if self._uses_sse and self._event_stream:
                self._event_stream.close()  # Else the SDK would go on waiting there for a reply.
            raise

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        assert isinstance(self.server, McpHttpServer)
        headers = {name.lower(): value.strip() for name, value in self.server.headers.items()}
        headers |= {k: v for k, v in request.headers.items() if k not in _SET_BY_AIOHTTP}
        sending = open_request(
            request.method,
            _restore_url(self.server.url, request.url),
            policy=self.server.policy,
            headers=headers,
            body=await request.aread() or None,
        )
        async with AsyncExitStack() as stack:
            response = await stack.enter_async_context(sending)
            refusal = f"The MCP server answered HTTP {response.status}."
            if request.method == "POST":
                self._status = response.status
            else:
                self._event_stream = response
            # A server may forbid the optional GET, or the DELETE, of streamable HTTP.
            is_needed = request.method == "POST" or self._uses_sse
            if response.status in (401, 403) and is_needed:
                raise ToolError(f"{refusal} Check its secret headers.")
            if response.status >= 400 and self._uses_sse:
                raise ToolError(refusal)
            body = _Body(self, response, stack.pop_all())
        return httpx2.Response(
            response.status, headers=list_response_headers(response), stream=body
        )


def _restore_url(server_url: str, requested: httpx2.URL) -> str:
    """Return the real URL for the placeholder, or for an endpoint that an SSE server named."""
    target = requested.raw_path.decode()
    if target == _PLACEHOLDER_PATH:
        return server_url
    reference = target.removeprefix(_PLACEHOLDER_PATH).removeprefix(_PLACEHOLDER_FOLDER)
    url = URL(server_url).join(URL(reference, encoded=True))
    if url.origin() != URL(server_url).origin():
        raise ToolError("The MCP server named an endpoint on another host.")
    return str(url)


def _find_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


@dataclass
class _Body(httpx2.AsyncByteStream):
    """A response body that raises ToolError once a reply is over the size limit.

    The stream from a GET carries many messages, and the SDK limits each.
    """

    connection: _Connection
    response: aiohttp.ClientResponse
    exits: AsyncExitStack

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size, limit = 0, self.connection.max_bytes
        async for chunk in self.response.content.iter_chunked(CHUNK_BYTES):
            size += len(chunk)
            if size > limit and self.response.method != "GET":
                self.connection.failure = f"The MCP server's reply is over {limit:,} bytes."
                raise ToolError(self.connection.failure)
            yield chunk

    async def aclose(self) -> None:
        await self.exits.aclose()
