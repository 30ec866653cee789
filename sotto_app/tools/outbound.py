"""HTTP tools, and every HTTP request that any tool makes.

Requests obey the address policy, and use no redirects, proxies or cookies. Each has its own
connection, so none is reused under another policy or event loop, and a dropped idle connection can
never leave it unclear whether a side effect happened.
"""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sotto_app.core.messages import Json
from sotto_app.core.plan import ToolSpec
from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.redaction import find_request_secrets
from sotto_app.tools.tool import MAX_RESULT_BYTES, TIMEOUT_SECONDS, ToolError

if TYPE_CHECKING:  # The functions import their libraries, which an idle worker does not need.
    import aiohttp

CONNECT_SECONDS = 10
CHUNK_BYTES = 65536


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    text: str
    cut_off: bool

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300


@dataclass(frozen=True, slots=True)
class HttpTool:
    """The arguments are POSTed to `url` as JSON, and the reply's body is the result."""

    spec: ToolSpec
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    policy: AddressPolicy = field(default_factory=AddressPolicy)
    timeout: float = TIMEOUT_SECONDS
    max_bytes: int = MAX_RESULT_BYTES

    @property
    def secrets(self) -> set[str]:
        return find_request_secrets(self.url, self.headers)

    async def call(self, arguments: Json, idempotency_key: str) -> str:
        headers = {name.title(): value.strip() for name, value in self.headers.items()}
        headers |= {"Content-Type": "application/json", "Idempotency-Key": idempotency_key}
        reply = await fetch(
            "POST",
            self.url,
            policy=self.policy,
            headers=headers,
            body=json.dumps(arguments).encode(),
            max_characters=self.max_bytes,
        )
        if not reply.ok:
            raise ToolError(f"The tool answered HTTP {reply.status}: {reply.text}")
        return reply.text


async def fetch(
    method: str,
    url: str,
    *,
    policy: AddressPolicy,
    headers: Mapping[str, str],
    body: bytes | None,
    max_characters: int,
) -> Reply:
    """Make a request and read its body as text, stopping once that is past `max_characters`."""
    import httpx2

    async with open_request(method, url, policy=policy, headers=headers, body=body) as response:
        # aiohttp decodes only a whole body. httpx2 decodes a stream, which can be left early.
        chunks = httpx2.Response(
            response.status,
            headers=list_response_headers(response),
            content=response.content.iter_chunked(CHUNK_BYTES),
            default_encoding="utf-8-sig",
        ).aiter_text()
        parts, length = [], 0
        async for chunk in chunks:
            parts.append(chunk)
            length += len(chunk)
            if length > max_characters:
                break
        return Reply(response.status, "".join(parts), cut_off=length > max_characters)


def list_response_headers(response: "aiohttp.ClientResponse") -> list[tuple[bytes, bytes]]:
    """Return the headers without Content-Encoding, since aiohttp has decompressed the body."""
    headers = response.raw_headers
    return [(name, value) for name, value in headers if name.lower() != b"content-encoding"]


@asynccontextmanager
async def open_request(
    method: str, url: str, *, policy: AddressPolicy, headers: Mapping[str, str], body: bytes | None
) -> AsyncIterator["aiohttp.ClientResponse"]:
    """Send a request, and yield the response unread. The caller limits its size and duration.

    Errors name the host alone, since a URL's path or query may be a credential.
    """
    import aiohttp

    host = parse_host(url)
    guard = _AddressGuard(policy, host)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=guard.open_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "sotto"},
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        trust_env=False,
    )
    try:
        async with (
            session,
            session.request(
                method, url, headers=headers, data=body, allow_redirects=False
            ) as reply,
        ):
            if 300 <= reply.status < 400:
                raise ToolError(
                    f"{host} answered with a redirect (HTTP {reply.status}), which Sotto does not "
                    "follow. The tool's URL must be the final one."
                )
            yield reply
    except aiohttp.ClientConnectorError as error:
        raise ToolError(guard.refusal or f"Cannot connect to {host}: {error.os_error}") from None
    except aiohttp.ClientError as error:
        raise ToolError(f"The request to {host} failed ({type(error).__name__}).") from None


async def check_connection(url: str, policy: AddressPolicy) -> None:
    """Open a connection to the URL's host, and close it with nothing sent, or raise ToolError."""
    from aiohappyeyeballs import start_connection
    from yarl import URL

    host = parse_host(url)
    guard, loop = _AddressGuard(policy, host), asyncio.get_running_loop()
    try:
        addresses = await loop.getaddrinfo(host, URL(url).port, type=socket.SOCK_STREAM)
        (await start_connection(addresses, socket_factory=guard.open_socket)).close()
    except (OSError, UnicodeError) as error:
        raise ToolError(guard.refusal or f"Cannot connect to {host}: {error}") from None


def parse_host(url: str) -> str:
    """Return the host of an http or https URL, and raise ToolError for any other URL."""
    from yarl import URL

    try:
        parsed = URL(url)
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ToolError("The URL must start with http:// or https:// and name a host.")
    return parsed.host


@dataclass(slots=True)
class _AddressGuard:
    """Applies the policy as each socket is made, after which no DNS answer can change."""

    policy: AddressPolicy
    host: str
    refusal: str | None = None

    def open_socket(self, address_info: "aiohttp.AddrInfoType") -> socket.socket:
        """Return a new socket for the address, or raise PermissionError if it is not allowed."""
        family, kind, protocol, _, address = address_info
        if refusal := self.policy.explain_refusal(self.host, str(address[0])):
            self.refusal = refusal
            raise PermissionError(refusal)  # An OSError, so that the host's next address is tried.
        return socket.socket(family, kind, protocol)
