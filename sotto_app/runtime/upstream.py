"""Call an upstream over HTTP, and read its reply, whole or as server-sent events.

Whatever goes wrong becomes an `UpstreamError`, which never holds the upstream's key.
"""

import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import parse_qsl, quote, unquote
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
import openai

from sotto_app.core import codec
from sotto_app.core.dialects.upstream.base import ANTHROPIC_VERSION, END
from sotto_app.core.errors import (
    UpstreamError,
    broken_reply_error,
    key_refused_error,
    read_upstream_error,
)
from sotto_app.core.messages import Json
from sotto_app.core.plan import Target
from sotto_app.runtime.endpoint import Endpoint
from sotto_app.runtime.loop import Payloads

CONNECT_SECONDS = 10
IDLE_SECONDS = 4  # under the 5 s after which many servers close an idle connection
MAX_CONNECTIONS = 20_000
MAX_REPLY_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 64 * 2**10
MIN_SECRET_LENGTH = 8  # A placeholder such as "x" is no secret, and hiding it would garble text.

_NETWORK_ERRORS = (httpx2.HTTPError, aiohttp.ClientError, ssl.SSLError, TimeoutError)
_MENTIONS_KEY = re.compile(r"(\b|_)(api)?key\b|authenticat|unauthori[sz]ed|credential|bearer", re.I)
_INVALID_KEY = re.compile(r"api.?key.{0,12}(not valid|invalid|expired)|valid api.?key", re.I)
_RETRY_AFTER = re.compile(r"[\w ,:.+-]{1,40}", re.ASCII)

# The SDK would add these to each call.
_SDK_HEADERS = dict.fromkeys(
    ("authorization", "x-stainless-retry-count", "x-stainless-read-timeout"), openai.omit
)
# The SDK would copy a default, or make a random key that it never sends, for each call.
_SDK_OPTIONS: openai.RequestOptions = {
    "max_retries": 0,
    "params": {},
    "security": {},
    "idempotency_key": "unused",
}

_parse_url = lru_cache(httpx2.URL)


class _Sdk(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """Leave out what `OPENAI_*` variables would add to the calls of every upstream."""
        return {}


class _ErrorResponse(openai.OpenAIError):
    """A response whose status is not 2xx, with the start of its body."""

    def __init__(self, response: httpx2.Response, start: bytes) -> None:
        self.response, self.text = response, start.decode(errors="replace")


class UpstreamClient:
    """A pool of connections, which belongs to the event loop on which it is first used."""

    def __init__(self) -> None:
        # Each call names its own URL and key.
        self._sdk = _Sdk(api_key="unused", base_url="", http_client=_HttpClient())

    async def close(self) -> None:
        await self._sdk.close()

    async def send(
        self,
        endpoint: Endpoint,
        target: Target,
        path: str,
        body: Json | None,
        headers: Mapping[str, str] | None = None,
        content: bytes | None = None,
    ) -> Payloads:
        """POST the body, or without a body GET the path, and yield the reply's JSON in batches.

        `headers` are added to the request, but never replace the endpoint's key. `content` is
        the body as JSON, if the caller has that already.
        """
        try:
            response = await self._request(endpoint, target, path, body, headers, content)
            try:
                is_stream = "event-stream" in response.headers.get("content-type", "")
                read = _read_events if is_stream else _read_whole_reply
                async with aclosing(read(response, endpoint)) as batches:
                    async for payloads in batches:
                        yield payloads
            finally:
                await response.aclose()
        except _ErrorResponse as error:
            raise _convert_error_response(endpoint, error.response, error.text) from None
        except openai.APIConnectionError as error:
            raise _convert_network_error(endpoint, error.__cause__ or error) from None
        except _NETWORK_ERRORS as error:
            raise _convert_network_error(endpoint, error) from None

    async def _request(
        self,
        endpoint: Endpoint,
        target: Target,
        path: str,
        body: Json | None,
        extra_headers: Mapping[str, str] | None,
        content: bytes | None,
    ) -> httpx2.Response:
        root, question_mark, query = endpoint.base_url.partition("?")
        root = root.rstrip("/")
        headers = {name.lower(): value for name, value in (extra_headers or {}).items()}
        if target.profile.auth == "anthropic":
            root = root.removesuffix("/v1") + "/v1"  # Anthropic's own clients take it without.
            headers = ANTHROPIC_VERSION | headers | {"x-api-key": endpoint.api_key}
        elif endpoint.api_key:
            headers["authorization"] = f"Bearer {endpoint.api_key}"
        if target.profile.auth == "azure":
            headers["api-key"] = endpoint.api_key
            root, deployment = _resolve_azure_deployment(root, query, path, target.model)
            if body:
                content = codec.dumps({**body, "model": deployment})
        if body is not None:
            headers["content-type"] = "application/json"
        url = f"{root}{path}{question_mark}{query}"
        timeout = httpx2.Timeout(endpoint.timeout, connect=min(CONNECT_SECONDS, endpoint.timeout))
        options = _SDK_OPTIONS | {"headers": _SDK_HEADERS | headers, "timeout": timeout}
        if body is None:
            return await self._sdk.get(url, cast_to=httpx2.Response, options=options, stream=True)
        content = content or codec.dumps(body)
        return await self._sdk.post(
            url, cast_to=httpx2.Response, content=content, options=options, stream=True
        )


class _HttpClient(httpx2.AsyncClient):
    """Sends the SDK's requests through aiohttp, which is several times faster than httpx.

    It has no cookies and follows no redirects. The SDK's own aiohttp client keeps cookies, and
    would send one key's with the next key's call.
    """

    def __init__(self) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport())
        connector = aiohttp.TCPConnector(
            limit=MAX_CONNECTIONS, keepalive_timeout=IDLE_SECONDS, ssl=httpx2.create_ssl_context()
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            headers={**self.headers, "user-agent": "sotto"},
        )

    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        return httpx2.Request(
            method,
            _parse_url(url),
            headers=given["headers"],
            stream=httpx2.ByteStream(given.get("content") or b""),
            extensions={"timeout": given["timeout"].as_dict()},
        )

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        seconds = request.extensions["timeout"]
        reply = await self._session.request(
            request.method,
            str(request.url),
            headers=request.headers.multi_items(),
            data=request.read() or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(
                sock_connect=seconds["connect"], sock_read=seconds["read"]
            ),
            proxy=_find_proxy(request.url.scheme, request.url.netloc.decode()),
        )
        response = httpx2.Response(
            reply.status, headers=reply.raw_headers, stream=_Body(reply), request=request
        )
        if response.is_success:
            return response
        async with aclosing(response):  # The SDK would read an error's body of any length.
            raise _ErrorResponse(response, await _read_error_start(response, seconds["read"]))

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()

    async def aclose(self) -> None:
        self._response.release()


@lru_cache
def _find_proxy(scheme: str, host: str) -> str | None:
    """Return the proxy that HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY give a host."""
    proxies = getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _resolve_azure_deployment(root: str, query: str, path: str, model: str) -> tuple[str, str]:
    """Return the root URL to call, and the deployment: the URL's, or else the model's name.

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


# Reading a reply


async def _read_events(response: httpx2.Response, endpoint: Endpoint) -> Payloads:
    stream, size, last_event_time = EventStream(), 0, monotonic()
    async for received in response.aiter_bytes():
        size += len(received)
        _check_size_and_time(endpoint, size, last_event_time)
        if payloads := stream.feed(received):
            yield _redact_error_payloads(endpoint, payloads)
            last_event_time = monotonic()
    yield _redact_error_payloads(endpoint, stream.close())


async def _read_whole_reply(response: httpx2.Response, endpoint: Endpoint) -> Payloads:
    body, start_time = bytearray(), monotonic()
    async for received in response.aiter_bytes():
        body += received
        _check_size_and_time(endpoint, len(body), start_time)
    try:
        payloads = [_parse_payload(bytes(body))]
    except ValueError:
        if not body.lstrip().startswith((b"data:", b"event:")):
            raise broken_reply_error("is not JSON") from None
        stream = EventStream()  # Some servers stream under the wrong content type.
        payloads = stream.feed(bytes(body)) + stream.close()
    yield _redact_error_payloads(endpoint, payloads)


def _check_size_and_time(endpoint: Endpoint, size: int, waiting_since: float) -> None:
    """Raise if the reply is too large, or if its next payload is overdue.

    The socket's own timeout misses bytes that keep coming without ever forming a payload.
    """
    if size > MAX_REPLY_BYTES:
        raise broken_reply_error(f"is larger than {MAX_REPLY_BYTES // 2**20} MB")
    if monotonic() - waiting_since > endpoint.timeout:
        raise TimeoutError


class EventStream:
    """A parser of server-sent events with JSON data. It skips comments, event names and ids."""

    def __init__(self) -> None:
        self._unfinished_line: list[bytes] = []
        self._data_lines: list[bytes] = []  # of an event whose JSON spans several lines
        self._ended_in_cr = False

    def feed(self, received: bytes) -> list[Json]:
        """Take the next bytes, cut anywhere, and return the payloads that they complete."""
        if self._ended_in_cr:
            received = received.removeprefix(b"\n")
        self._ended_in_cr = received.endswith(b"\r")
        end = max(received.rfind(b"\n"), received.rfind(b"\r")) + 1
        if not end:
            self._unfinished_line.append(received)
            return []
        text = b"".join([*self._unfinished_line, received[:end]])
        self._unfinished_line = [received[end:]]
        payloads: list[Json] = []
        for line in text.splitlines():
            if line[:7] == b"data: {" and not self._data_lines:  # nearly every chunk of a stream
                try:
                    payloads.append(codec.loads(line[6:]))
                except ValueError:
                    self._data_lines.append(line[6:])
            elif line:
                self._read_line(line, payloads)
            elif self._data_lines:
                payloads.append(self._finish_event())
        return payloads

    def close(self) -> list[Json]:
        """Return the last event's payload, if the stream ended without a blank line after it."""
        return self.feed(b"\r\n\n")

    def _read_line(self, line: bytes, payloads: list[Json]) -> None:
        """Append a data line's JSON to `payloads`, or keep the line until its event ends."""
        name, _, data = line.partition(b":")
        if name not in (b"data", b"\xef\xbb\xbfdata") or not data.strip():
            return
        if not self._data_lines:
            try:
                payloads.append(_parse_event_data(data))
                return
            except ValueError:
                pass  # More lines may complete it.
        self._data_lines.append(data)

    def _finish_event(self) -> Json:
        """Return the payload of an event whose data came in several lines."""
        data, self._data_lines = b"\n".join(self._data_lines), []
        try:
            return _parse_event_data(data)
        except ValueError:
            raise broken_reply_error("holds an event that is not JSON") from None


def _parse_event_data(data: bytes) -> Json:
    if len(data) < 10 and data.strip() == b"[DONE]":
        return END
    return _parse_payload(data)


def _parse_payload(data: bytes) -> Json:
    """Parse a JSON object, or raise ValueError."""
    value = codec.loads(data)
    if isinstance(value, list) and value:  # Gemini wraps an error in a list.
        value = value[0]
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    return value


# Errors


def _redact_error_payloads(endpoint: Endpoint, payloads: list[Json]) -> list[Json]:
    """Remove the upstream's key from an error inside a reply, which always comes at the end."""
    for index, payload in enumerate(payloads[-2:], max(0, len(payloads) - 2)):
        if endpoint.api_key and (payload.get("error") or payload.get("type") == "error"):
            payloads[index] = codec.loads(_redact_key(endpoint, codec.dumps(payload).decode()))
    return payloads


def _redact_key(endpoint: Endpoint, text: str) -> str:
    if len(endpoint.api_key) < MIN_SECRET_LENGTH:
        return text
    return text.replace(endpoint.api_key, "[key]")


async def _read_error_start(response: httpx2.Response, seconds: float) -> bytes:
    start, deadline = b"", monotonic() + seconds
    async for received in response.aiter_bytes():
        start += received[: MAX_ERROR_BYTES - len(start)]
        if len(start) == MAX_ERROR_BYTES or monotonic() > deadline:
            break
    return start


def _convert_error_response(
    endpoint: Endpoint, response: httpx2.Response, text: str
) -> UpstreamError:
    """Return the error to raise for a response whose status is not 2xx."""
    text, status = _redact_key(endpoint, text), response.status_code
    if status < 400:
        return broken_reply_error(
            f"is a redirect (HTTP {status}); set the upstream's URL to where it leads"
        )
    try:
        body = codec.loads(text)
    except ValueError:
        body = text or f"HTTP {status}"
    retry_after = _RETRY_AFTER.fullmatch(response.headers.get("retry-after", ""))
    error = read_upstream_error(body, status, retry_after[0] if retry_after else None)
    # Only the message counts: the rest of the body may quote the user's words.
    key_pattern = _MENTIONS_KEY if status == 403 else _INVALID_KEY
    if status == 401 or (status in (400, 403) and key_pattern.search(error.problem.message)):
        return key_refused_error(status)
    return error


def _convert_network_error(endpoint: Endpoint, error: BaseException) -> UpstreamError:
    """Return the error to raise for a timeout, a broken connection or a failure to connect."""
    if isinstance(error, aiohttp.SocketTimeoutError) or type(error) is TimeoutError:
        message = f"The upstream '{endpoint.name}' gave no reply within {endpoint.timeout:g} s."
        return UpstreamError(message, 504, code="upstream_timeout")
    if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return broken_reply_error("ended before it was complete")
    cause = type(error.__cause__ or error).__name__
    message = f"The upstream '{endpoint.name}' could not be reached ({cause})."
    return UpstreamError(message, 502, code="upstream_unreachable")
