"""`ThinkingEngine`: the loop in your own process, over a client of your own."""

import asyncio
import inspect
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from sotto_app.core.dialects.upstream.base import UpstreamRequest
from sotto_app.core.errors import UpstreamError, read_upstream_error
from sotto_app.core.messages import Json, Message, parse_json
from sotto_app.core.outcome import AnswerDelta, Choice, Done, ThinkingDelta, ToolCall
from sotto_app.core.plan import (
    Plan,
    Profile,
    Target,
    ThinkingConfig,
    ToolResult,
    ToolSpec,
    get_tool_name,
)
from sotto_app.core.providers import detect_provider, get_profile, override_profile
from sotto_app.core.steps import AnswerStep, Step, ThinkingStep
from sotto_app.core.thinking import EFFORTS, list_modes, with_strategy
from sotto_app.core.turns import Call, read_reply_turns
from sotto_app.runtime.concurrency import (
    iterate_without_event_loop,
    run_blocking,
    run_concurrently,
    run_in_order,
)
from sotto_app.runtime.loop import Events, FailedAttempt, Loop, ModelTraits, Payloads, RunIO
from sotto_app.skills.bundle import load_skills
from sotto_app.skills.matching.matcher import choose_from_list
from sotto_app.skills.matching.meaning import Embedder


@dataclass
class ThinkingResult:
    content: str
    thinking: list[str]
    steps: list[Json]
    tool_calls: list[Json] = field(default_factory=list)  # those that are yours to run
    raw: Any = None  # the client's last response
    usage: Json = field(default_factory=dict)  # summed over all calls
    finish_reason: str = "stop"

    def as_openai_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content or None}
        if self.thinking:
            message["reasoning_content"] = "\n\n".join(self.thinking)
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


Streamed = ThinkingDelta | AnswerDelta | ToolCall | ThinkingResult


class ThinkingEngine:
    """Gives a model thinking, skills and a tool loop.

    `client` is anything with `chat.completions.create`, or a function like LiteLLM's `completion`.
    It and the handlers may each be sync or async, whichever method you call.
    """

    def __init__(
        self,
        client: Any,
        model: str,
        config: ThinkingConfig | None = None,
        tools: Sequence[Json] | None = None,
        tool_handlers: dict[str, Callable[..., Any]] | None = None,
        skills_dir: str | os.PathLike[str] | None = None,
        *,
        embedder: Embedder | None = None,
        provider: str | None = None,
        profile: Json | None = None,
    ) -> None:
        self.client = client
        self.model = model
        self.config = config or ThinkingConfig()
        self.tools = tools or []
        self.tool_handlers = tool_handlers or {}
        self.skills = load_skills(skills_dir) if skills_dir else []
        self.embedder = embedder
        self.provider = provider or detect_provider(str(getattr(client, "base_url", "")))
        self.profile = profile or {}
        self._traits = ModelTraits()

    def run(self, messages: Iterable[Message], **create_kwargs: Any) -> ThinkingResult:
        *_, result = self._iterate_blocking(messages, create_kwargs)
        assert isinstance(result, ThinkingResult)
        return result

    async def arun(self, messages: Iterable[Message], **create_kwargs: Any) -> ThinkingResult:
        *_, result = [item async for item in self._iterate(messages, create_kwargs, blocking=False)]
        assert isinstance(result, ThinkingResult)
        return result

    def stream(self, messages: Iterable[Message], **create_kwargs: Any) -> Iterator[Streamed]:
        """Yield thinking and answer as they are written, calls for you to run, then the result."""
        return self._iterate_blocking(messages, create_kwargs | {"stream": True})

    def astream(self, messages: Iterable[Message], **create_kwargs: Any) -> AsyncIterator[Streamed]:
        return self._iterate(messages, create_kwargs | {"stream": True}, blocking=False)

    def _iterate_blocking(
        self, messages: Iterable[Message], parameters: Json
    ) -> Iterator[Streamed]:
        return iterate_without_event_loop(self._iterate(messages, parameters, blocking=True))

    async def _iterate(
        self, messages: Iterable[Message], parameters: Json, blocking: bool
    ) -> AsyncGenerator[Streamed, None]:
        plan = self._build_plan(list(messages), parameters)
        io = LibraryIO(self.client, self.tool_handlers, plan.parameters, blocking, self._traits)
        loop = Loop(uuid4().hex, plan, [], io)
        async with aclosing(loop.events()) as batches:
            async for events in batches:
                for event in events:
                    if isinstance(event, Done):
                        yield _build_result(loop, io, event)
                    elif isinstance(event, ThinkingDelta | AnswerDelta | ToolCall):
                        yield event

    def _build_plan(self, messages: list[Message], parameters: Json) -> Plan:
        if self.config.mode not in list_modes() or self.config.resolved_effort() not in EFFORTS:
            raise ValueError(f"mode must be one of {list_modes()}, and effort one of {EFFORTS}.")
        judges: tuple[Target, ...] = ()
        if judge := self.config.judge_model:
            judges = (Target("client", judge, self._build_profile(judge)),)
        given = list(parameters.pop("tools", None) or ())
        replaced = set(map(get_tool_name, given))
        own = [tool for tool in self.tools if get_tool_name(tool) not in replaced]
        tools = (*own, *given)  # A call to a given tool that has no handler goes to the caller.
        names = dict.fromkeys([*map(get_tool_name, own), *self.tool_handlers])
        profile = override_profile(self._build_profile(self.model), self.profile)
        plan = Plan(
            self.model,
            (Target("client", self.model, profile),),
            messages,
            self.config,
            streamed=bool(parameters.pop("stream", False)),
            parameters=parameters,
            skills=choose_from_list(self.skills, messages, self.embedder),
            tools=tools,
            judges=judges,
            server_tools=tuple(map(ToolSpec, names)) if self.tool_handlers else (),
        )
        return with_strategy(plan)

    def _build_profile(self, model: str) -> Profile:
        profile = get_profile(self.provider, model)
        if profile.api == "messages":  # Anthropic's endpoint for OpenAI's clients ignores a format.
            profile = replace(profile, api="chat", refused=[*profile.refused, "response_format"])
        elif not hasattr(self.client, "responses"):
            profile = replace(profile, api="chat")
        return profile


def _build_result(loop: Loop, io: "LibraryIO", done: Done) -> ThinkingResult:
    outcome = done.outcome
    if outcome.problem:
        raise io.refusal or UpstreamError(outcome.problem.message, outcome.problem.status)
    choice = outcome.choices[0]
    visible = _list_visible_steps(loop.steps, choice)
    return ThinkingResult(
        choice.content.strip(),
        [step.text for step in visible if isinstance(step, ThinkingStep)],
        [step.as_dict() for step in visible],
        [call.as_openai() for call in choice.calls],
        io.last_response,
        outcome.usage.as_openai(),
        choice.finish,
    )


def _list_visible_steps(steps: list[Step], choice: Choice) -> list[Step]:
    """Return the steps that readers see, with each tool's result right after its call."""
    visible: list[Step] = []
    for turn in read_reply_turns(steps, choice.branch):
        visible += [ThinkingStep(text=block) for block in turn.blocks]
        for call in turn.calls:
            if call.result:
                visible += [steps[call.position], call.result]
    if not choice.calls:
        visible.append(AnswerStep(text=choice.content.strip()))
    return visible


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
class LibraryIO(RunIO):
    """The loop's I/O in the library: the caller's client for the model, and functions for tools.

    If `blocking`, it never suspends, so sync callers need no event loop and no thread.
    """

    client: Any
    handlers: dict[str, Callable[..., Any]]
    given: Json  # the caller's own fields, which its client takes by name
    blocking: bool
    traits: ModelTraits
    last_response: Any = None
    refusal: Exception | None = None  # the client's own exception, if it ended the run

    async def next_target(
        self, targets: Sequence[Target], failures: Sequence[FailedAttempt]
    ) -> Target | None:
        return None if failures else targets[0]  # Retrying is the client's business.

    async def send(self, target: Target, request: UpstreamRequest) -> Payloads:
        self.refusal = None
        try:
            response = await self._call(
                self._get_create_function(request), **self._build_arguments(request)
            )
        except Exception as error:
            if getattr(error, "status_code", None) not in (400, 422):
                raise
            self.refusal = error  # The loop may be able to repair the request.
            raise read_upstream_error(getattr(error, "body", None) or str(error), 400) from error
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

    def _get_create_function(self, request: UpstreamRequest) -> Callable[..., Any]:
        client = self.client
        if request.path == "/responses":
            return client.responses.create
        if hasattr(client, "chat"):
            return client.chat.completions.create
        return getattr(client, "completion", client)

    def _build_arguments(self, request: UpstreamRequest) -> Json:
        body = request.body
        named = {name: body[name] for name in body if name in NAMED_FIELDS or name in self.given}
        extra = {name: body[name] for name in body if name not in named}
        if extra:
            named["extra_body"] = extra | (named.get("extra_body") or {})
        return named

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
            if inspect.isawaitable(result):
                return run_blocking(result)
            return result
        if function is anext or inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        result = await asyncio.to_thread(function, *args, **kwargs)
        if inspect.isawaitable(result):
            return await result
        return result

    async def save(self, steps: Sequence[Step]) -> None:
        """Store nothing: the library returns the steps in its result."""

    def run_jobs(self, jobs: Sequence[Events]) -> Events:
        if self.blocking:
            return run_in_order(jobs)
        return run_concurrently(jobs)


def _as_payload(response: Any) -> Json:
    if isinstance(response, dict):
        return response
    if hasattr(type(response), "model_dump") and hasattr(type(response), "model_fields"):
        return dict(response.model_dump(warnings=False))
    choices = [response.choices[0]] if getattr(response, "choices", None) else []
    usage = getattr(response, "usage", None)
    return {"choices": _read_attributes(choices, _CHOICE), "usage": _read_attributes(usage, _USAGE)}


def _read_attributes(value: Any, shape: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_read_attributes(item, shape) for item in value]
    if value is None or isinstance(value, dict):
        return value
    if isinstance(shape, type):
        return value if isinstance(value, shape) else None
    fields = {
        name: _read_attributes(getattr(value, name, None), inner) for name, inner in shape.items()
    }
    found = {name: each for name, each in fields.items() if each is not None}
    is_empty_message = shape is _MESSAGE and hasattr(value, "content")
    return found if found or is_empty_message else None
