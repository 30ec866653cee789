"""Calling an upstream over HTTP, through the openai SDK's raw `post` on its aiohttp transport."""

from contextlib import aclosing
from functools import lru_cache
from time import monotonic
from urllib.parse import parse_qsl, quote, unquote

import aiohttp
import httpx2
import openai

from sotto_app.core.incoming.failures import broken
from sotto_app.core.messages import Json
from sotto_app.core.plan import Target
from sotto_app.runtime import codec
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.runtime.loop import Payloads
from sotto_app.runtime.sse import EventStream, as_payload
from sotto_app.runtime.upstream_errors import refusal, unreachable, without_key

CONNECT_SECONDS = 10
IDLE_SECONDS = 4  # under the 5 s after which many servers close an idle connection
MOST_CONNECTIONS = 20_000
LARGEST_REPLY = 256 * 2**20

_NETWORK_ERRORS = (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, TimeoutError)


class _Sdk(openai.AsyncOpenAI):
    """A client that sends only the headers of each call, and none from `OPENAI_*` variables."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Content-Type": "application/json", "User-Agent": "sotto"}

    def _auth_headers(self, security: object) -> dict[str, str]:
        return {}

    def _validate_headers(self, headers: object, custom_headers: object) -> None:
        """A local server needs no key."""

    def _idempotency_key(self) -> str:
        return ""  # The SDK would make one for each call, and never send it.

    def _prepare_url(self, url: str) -> httpx2.URL:
        return _parsed(url)


_parsed = lru_cache(httpx2.URL)


class UpstreamClient:
    """Belongs to the event loop on which it is first used."""

    def __init__(self) -> None:
        limits = httpx2.Limits(max_connections=MOST_CONNECTIONS, keepalive_expiry=IDLE_SECONDS)
        http = openai.DefaultAioHttpClient(limits=limits, follow_redirects=False)
        self._sdk = _Sdk(api_key="unused", http_client=http, max_retries=0)

    async def close(self) -> None:
        await self._sdk.close()

    async def send(
        self, endpoint: Endpoint, target: Target, path: str, body: Json | None
    ) -> Payloads:
        """A POST, or without a body a GET."""
        try:
            response = await self._request(endpoint, target, path, body)
            try:
                streamed = "event-stream" in response.headers.get("content-type", "")
                read = _events if streamed else _whole
                async with aclosing(read(response, endpoint)) as batches:
                    async for payloads in batches:
                        yield payloads
            finally:
                await response.aclose()
        except openai.APIStatusError as error:
            raise refusal(endpoint, error.response) from None
        except _NETWORK_ERRORS as error:
            raise unreachable(endpoint, error) from None

    async def _request(
        self, endpoint: Endpoint, target: Target, path: str, body: Json | None
    ) -> httpx2.Response:
        root, mark, query = endpoint.base_url.partition("?")
        root = root.rstrip("/")
        headers = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
        if target.profile.auth == "azure":
            headers["api-key"] = endpoint.api_key
            root, deployment = _at_azure(root, query, path, target.model)
            body = body and body | {"model": deployment}
        url = f"{root}{path}{mark}{query}"
        timeout = httpx2.Timeout(endpoint.timeout, connect=min(CONNECT_SECONDS, endpoint.timeout))
        options: openai.RequestOptions = {"headers": headers, "timeout": timeout}
        if body is None:
            return await self._sdk.get(url, cast_to=httpx2.Response, options=options, stream=True)
        return await self._sdk.post(
            url, cast_to=httpx2.Response, content=codec.dumps(body), options=options, stream=True
        )


def _at_azure(root: str, query: str, path: str, model: str) -> tuple[str, str]:
    """The URL's root and the deployment, which is the model's name unless the URL gives one.

    Azure's versioned API wants the deployment in the path, and its v1 API in the body.
    """
    if root.endswith("/v1"):
        return root, model
    resource, _, named = root.removesuffix("/openai").partition("/openai/deployments/")
    deployment = unquote(named) or model
    if "api-version" not in dict(parse_qsl(query)):
        return f"{resource}/openai/v1", deployment
    if path in ("/responses", "/models"):
        return f"{resource}/openai", deployment
    return f"{resource}/openai/deployments/{quote(deployment, safe='')}", deployment


async def _events(response: httpx2.Response, endpoint: Endpoint) -> Payloads:
    stream, size, heard = EventStream(), 0, monotonic()
    async for received in response.aiter_bytes():
        size += len(received)
        _check(endpoint, size, heard)
        if payloads := stream.feed(received):
            yield without_key(endpoint, payloads)
            heard = monotonic()
    yield without_key(endpoint, stream.close())


async def _whole(response: httpx2.Response, endpoint: Endpoint) -> Payloads:
    body, began = bytearray(), monotonic()
    async for received in response.aiter_bytes():
        body += received
        _check(endpoint, len(body), began)
    try:
        payloads = [as_payload(codec.loads(bytes(body)))]
    except ValueError:
        if not body.lstrip().startswith((b"data:", b"event:")):
            raise broken("is not JSON") from None
        stream = EventStream()  # Some servers stream under the wrong content type.
        payloads = stream.feed(bytes(body)) + stream.close()
    yield without_key(endpoint, payloads)


def _check(endpoint: Endpoint, size: int, since: float) -> None:
    """Bytes that keep coming without adding up to anything do not stop the clock."""
    if size > LARGEST_REPLY:
        raise broken(f"is larger than {LARGEST_REPLY // 2**20} MB")
    if monotonic() - since > endpoint.timeout:
        raise TimeoutError
