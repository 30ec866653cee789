"""Sends the MCP SDK's HTTP requests through `outbound`, so that they obey the same rules."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import httpx2
from mcp.client.streamable_http import streamable_http_client

from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.outbound import open_request
from sotto_app.tools.tool import ToolError

# The SDK logs its URL and headers, so it is given neither: the transport supplies the real ones.
_STAND_IN_URL = "http://mcp.invalid/"
_SET_BY_AIOHTTP = {"host", "accept-encoding", "connection", "content-length", "user-agent"}


@asynccontextmanager
async def guarded_transport(
    url: str, headers: Mapping[str, str], policy: AddressPolicy, max_bytes: int
) -> AsyncIterator[Any]:
    transport = _Transport(url, headers, policy, max_bytes)
    try:
        async with (
            httpx2.AsyncClient(transport=transport, trust_env=False) as client,
            streamable_http_client(
                _STAND_IN_URL, http_client=client, max_sse_event_size=None
            ) as streams,
        ):
            yield streams
    except Exception:
        if transport.failure:
            raise ToolError(transport.failure) from None
        raise


@dataclass
class _Transport(httpx2.AsyncBaseTransport):
    url: str
    headers: Mapping[str, str]
    policy: AddressPolicy
    max_bytes: int
    failure: str | None = None  # What the SDK would report only as a stream that ended.

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        headers = {name.lower(): value.strip() for name, value in self.headers.items()}
        headers |= {k: v for k, v in request.headers.items() if k not in _SET_BY_AIOHTTP}
        body = await request.aread() or None
        async with AsyncExitStack() as stack:
            response = await stack.enter_async_context(
                open_request(
                    request.method, self.url, policy=self.policy, headers=headers, body=body
                )
            )
            if response.status in (401, 403):
                raise ToolError(
                    f"The MCP server answered HTTP {response.status}. Check its secret headers."
                )
            # aiohttp has already unpacked the body.
            kept = [(k, v) for k, v in response.raw_headers if k.lower() != b"content-encoding"]
            stream = _Body(self, response, stack.pop_all())
        return httpx2.Response(response.status, headers=kept, stream=stream)


@dataclass
class _Body(httpx2.AsyncByteStream):
    transport: _Transport
    response: aiohttp.ClientResponse
    connection: AsyncExitStack

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size, limit = 0, self.transport.max_bytes
        async for chunk in self.response.content.iter_chunked(65536):
            size += len(chunk)
            if size > limit:
                self.transport.failure = f"The MCP server's reply is over {limit:,} bytes."
                raise ToolError(self.transport.failure)
            yield chunk

    async def aclose(self) -> None:
        await self.connection.aclose()
