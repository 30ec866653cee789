"""Every HTTP request made for a tool: no redirects, proxies or cookies, and the address policy.

Each request has its own connection, so none is reused under another policy or event loop, and a
dropped idle connection can never leave it unclear whether a side effect happened.
"""

import asyncio
import codecs
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohappyeyeballs import start_connection
from yarl import URL

from sotto_app.tools.addresses import AddressPolicy
from sotto_app.tools.tool import ToolError

CONNECT_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    text: str
    cut_off: bool

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300


async def fetch(
    method: str,
    url: str,
    *,
    policy: AddressPolicy,
    headers: Mapping[str, str],
    body: bytes | None,
    max_characters: int,
) -> Reply:
    """Make a request, and stop reading once the unpacked body is past `max_characters`."""
    async with open_request(method, url, policy=policy, headers=headers, body=body) as response:
        decoder = _decoder(response.charset)
        parts, length = [], 0
        async for chunk in response.content.iter_chunked(65536):
            parts.append(decoder.decode(chunk))
            length += len(parts[-1])
            if length > max_characters:
                return Reply(response.status, "".join(parts), cut_off=True)
        return Reply(response.status, "".join(parts) + decoder.decode(b"", True), cut_off=False)


@asynccontextmanager
async def open_request(
    method: str, url: str, *, policy: AddressPolicy, headers: Mapping[str, str], body: bytes | None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """A response whose body is still to be read. The caller limits its size and the time taken.

    Errors name the host alone, since a URL's path or query may be a credential.
    """
    host = host_of(url)
    guard = _Guard(policy, host)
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
            session.request(method, url, headers=headers, data=body, allow_redirects=False) as got,
        ):
            if 300 <= got.status < 400:
                raise ToolError(
                    f"{host} answered with a redirect (HTTP {got.status}), which Sotto does not "
                    "follow. The tool's URL must be the final one."
                )
            yield got
    except aiohttp.ClientConnectorError as error:
        raise ToolError(guard.refusal or f"Cannot connect to {host}: {error.os_error}") from None
    except aiohttp.ClientError as error:
        raise ToolError(f"The request to {host} failed ({type(error).__name__}).") from None


async def connect(url: str, policy: AddressPolicy) -> None:
    """Open a connection to the URL's host, and close it with nothing sent. Raises ToolError."""
    host = host_of(url)
    guard, loop = _Guard(policy, host), asyncio.get_running_loop()
    try:
        addresses = await loop.getaddrinfo(host, URL(url).port, type=socket.SOCK_STREAM)
        (await start_connection(addresses, socket_factory=guard.open_socket)).close()
    except (OSError, UnicodeError) as error:
        raise ToolError(guard.refusal or f"Cannot connect to {host}: {error}") from None


def host_of(url: str) -> str:
    try:
        parsed = URL(url)
    except ValueError:
        parsed = URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ToolError("The URL must start with http:// or https:// and name a host.")
    return parsed.host


@dataclass(slots=True)
class _Guard:
    """Applies the policy as each socket is made, after which no DNS answer can change."""

    policy: AddressPolicy
    host: str
    refusal: str | None = None

    def open_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = address_info
        if refusal := self.policy.refusal(self.host, str(address[0])):
            self.refusal = refusal
            raise PermissionError(refusal)  # An OSError, so that the host's next address is tried.
        return socket.socket(family, kind, protocol)


def _decoder(charset: str | None) -> codecs.IncrementalDecoder:
    try:
        return codecs.getincrementaldecoder(charset or "utf-8-sig")("replace")
    except LookupError:  # The tool has already acted, so its answer is worth more than an error.
        return _decoder(None)
