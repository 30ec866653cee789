"""The loop's shell in the library: the caller's client for the model, and functions for tools."""

import asyncio
import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sotto_app.core.equipment import ToolResult
from sotto_app.core.incoming.failures import upstream_error
from sotto_app.core.messages import Json, parse_json
from sotto_app.core.outgoing.request import UpstreamRequest
from sotto_app.core.plan import Target
from sotto_app.core.steps import Step
from sotto_app.core.turns import Call
from sotto_app.runtime.concurrency import one_by_one, side_by_side, wait_for
from sotto_app.runtime.loop import Events, Failure, Payloads

# Fields of Sotto's making that SDKs take by name. Its others travel in `extra_body`.
NAMED_FIELDS = (
    *("model", "messages", "input", "tools", "tool_choice", "response_format", "reasoning_effort"),
    *("stream", "stream_options", "max_tokens", "max_completion_tokens"),
)

# What is read from a response that cannot dump itself, such as a test's stand-in.
_CALL = {"id": str, "index": int, "function": {"name": str, "arguments": str}}
_MESSAGE = {"content": str, "reasoning_content": str, "reasoning": str, "tool_calls": _CALL}
_CHOICE = {"message": _MESSAGE, "delta": _MESSAGE, "finish_reason": str}
_USAGE = {"prompt_tokens": int, "completion_tokens": int}


@dataclass
class LibraryShell:
    """A `blocking` shell never suspends, so sync callers need no event loop and no thread."""

    client: Any
    handlers: dict[str, Callable[..., Any]]
    given: Json  # the caller's own fields, which its client takes by name
    blocking: bool
    last_response: Any = None
    refusal: Exception | None = None  # the client's own exception, if it ended the run

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[Failure]
    ) -> Target | None:
        return None if failures else targets[0]  # Retrying is the client's business.

    async def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        self.refusal = None
        try:
            response = await self._call(self._create(request), **self._arguments(request))
        except Exception as error:
            if getattr(error, "status_code", None) not in (400, 422):
                raise
            self.refusal = error  # The loop may be able to mend the request.
            raise upstream_error(getattr(error, "body", None) or str(error), 400) from error
        if not request.streamed or isinstance(response, dict) or hasattr(response, "choices"):
            self.last_response = response
            yield [_as_payload(response)]
            return
        is_async = hasattr(response, "__aiter__")
        chunks, advance = (aiter(response), anext) if is_async else (iter(response), next)
        try:
            while (chunk := await self._call(advance, chunks, None)) is not None:
                self.last_response = chunk
                yield [_as_payload(chunk)]
        finally:
            if close := getattr(response, "aclose", None) or getattr(response, "close", None):
                await self._call(close)

    def _create(self, request: UpstreamRequest) -> Callable[..., Any]:
        client = self.client
        if request.path == "/responses":
            return client.responses.create
        if hasattr(client, "chat"):
            return client.chat.completions.create
        return getattr(client, "completion", client)

    def _arguments(self, request: UpstreamRequest) -> Json:
        body = request.body
        named = {name: body[name] for name in body if name in NAMED_FIELDS or name in self.given}
        extra = {name: body[name] for name in body if name not in named}
        return named | {"extra_body": extra | (named.get("extra_body") or {})} if extra else named

    async def call_tool(self, call: Call, idempotency_key: str) -> ToolResult:
        handler, arguments = self.handlers.get(call.name), parse_json(call.arguments)
        if handler is None:
            return ToolResult.error(f"There is no handler for the tool {call.name}.")
        if not isinstance(arguments, dict):
            return ToolResult.error("The arguments are invalid: they must be a JSON object.")
        try:
            result = await self._call(handler, **arguments)
        except Exception as error:  # The model is told, and may try something else.
            return ToolResult.error(str(error) or type(error).__name__)
        return ToolResult(result if isinstance(result, str) else json.dumps(result, default=str))

    async def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that may be sync or async, without blocking a caller's event loop."""
        if self.blocking:
            result = function(*args, **kwargs)
            return wait_for(result) if inspect.isawaitable(result) else result
        if function is anext or inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        result = await asyncio.to_thread(function, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    async def save(self, steps: Sequence[Step]) -> None:
        """The library keeps nothing beyond the result."""

    def together(self, jobs: Sequence[Events]) -> Events:
        return one_by_one(jobs) if self.blocking else side_by_side(jobs)


def _as_payload(response: Any) -> Json:
    if isinstance(response, dict):
        return response
    if hasattr(type(response), "model_dump") and hasattr(type(response), "model_fields"):
        return dict(response.model_dump(warnings=False))
    choices = [response.choices[0]] if getattr(response, "choices", None) else []
    usage = getattr(response, "usage", None)
    return {"choices": _read(choices, _CHOICE), "usage": _read(usage, _USAGE)}


def _read(value: Any, shape: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_read(item, shape) for item in value]
    if value is None or isinstance(value, dict):
        return value
    if isinstance(shape, type):
        return value if isinstance(value, shape) else None
    fields = {name: _read(getattr(value, name, None), inner) for name, inner in shape.items()}
    found = {name: each for name, each in fields.items() if each is not None}
    return found or ({} if shape is _MESSAGE and hasattr(value, "content") else None)
