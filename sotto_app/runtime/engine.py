"""`ThinkingEngine`: the loop in your own process, over a client of your own."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.errors import UpstreamError
from sotto_app.core.events import AnswerDelta, Done, ThinkingDelta, ToolCall
from sotto_app.core.messages import Json, Message
from sotto_app.core.outcome import Choice
from sotto_app.core.plan import Plan, Target, tool_name
from sotto_app.core.providers import profile_for, provider_of
from sotto_app.core.steps import Step
from sotto_app.core.thinking import EFFORTS, MODES, ThinkingConfig
from sotto_app.core.turns import turns_behind
from sotto_app.runtime.concurrency import without_event_loop
from sotto_app.runtime.library_shell import LibraryShell
from sotto_app.runtime.loop import Loop
from sotto_app.skills.bundle import load_skills
from sotto_app.skills.matching import Embedder, skills_for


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
        self.provider = provider or provider_of(str(getattr(client, "base_url", "")))
        self.profile = profile or {}

    def run(self, messages: Iterable[Message], **create_kwargs: Any) -> ThinkingResult:
        *_, result = self._blocking(messages, create_kwargs)
        assert isinstance(result, ThinkingResult)
        return result

    async def arun(self, messages: Iterable[Message], **create_kwargs: Any) -> ThinkingResult:
        *_, result = [item async for item in self._items(messages, create_kwargs, blocking=False)]
        assert isinstance(result, ThinkingResult)
        return result

    def stream(self, messages: Iterable[Message], **create_kwargs: Any) -> Iterator[Streamed]:
        """Thinking and answer as they are written, any calls for you to run, then the result."""
        return self._blocking(messages, create_kwargs | {"stream": True})

    def astream(self, messages: Iterable[Message], **create_kwargs: Any) -> AsyncIterator[Streamed]:
        return self._items(messages, create_kwargs | {"stream": True}, blocking=False)

    def _blocking(self, messages: Iterable[Message], parameters: Json) -> Iterator[Streamed]:
        return without_event_loop(self._items(messages, parameters, blocking=True))

    async def _items(
        self, messages: Iterable[Message], parameters: Json, blocking: bool
    ) -> AsyncGenerator[Streamed, None]:
        plan = self._plan(list(messages), parameters)
        shell = LibraryShell(self.client, self.tool_handlers, plan.parameters, blocking)
        loop = Loop(uuid4().hex, plan, [], shell)
        async with aclosing(loop.events()) as batches:
            async for events in batches:
                for event in events:
                    yield _result(loop, shell, event) if isinstance(event, Done) else event

    def _plan(self, messages: list[Message], parameters: Json) -> Plan:
        if self.config.mode not in MODES or self.config.resolved_effort() not in EFFORTS:
            raise ValueError(f"mode must be one of {MODES}, and effort one of {EFFORTS}.")
        given = parameters.pop("tools", None)
        tools = tuple(self.tools or given or ())
        names = dict.fromkeys([*map(tool_name, tools), *self.tool_handlers])
        api = {} if hasattr(self.client, "responses") else {"api": "chat"}
        profile = profile_for(self.provider, self.model).overridden(api | self.profile)
        return Plan(
            self.model,
            (Target("client", self.model, profile),),
            messages,
            self.config,
            streamed=bool(parameters.pop("stream", False)),
            parameters=parameters,
            skills=skills_for(self.skills, messages, self.embedder),
            tools=tools,
            server_tools=tuple(map(ToolSpec, names)) if self.tool_handlers else (),
        ).settled()


def _result(loop: Loop, shell: LibraryShell, done: Done) -> ThinkingResult:
    outcome = done.outcome
    if outcome.problem:
        raise shell.refusal or UpstreamError(outcome.problem.message, outcome.problem.status)
    choice = outcome.choices[0]
    story = _story(loop.steps, choice)
    return ThinkingResult(
        choice.content.strip(),
        [step.text for step in story if step.type == "thinking"],
        [step.as_dict() for step in story],
        [call.as_openai() for call in choice.calls],
        shell.last_response,
        outcome.usage.as_openai(),
        choice.finish,
    )


def _story(steps: list[Step], choice: Choice) -> list[Step]:
    """The steps that readers see, with each tool's result right after its call."""
    story: list[Step] = []
    for turn in turns_behind(steps, choice.branch):
        story += [Step("thinking", text=block) for block in turn.blocks]
        for call in turn.calls:
            if call.result:
                story += [steps[call.position], call.result]
    if not choice.calls:
        story.append(Step("answer", text=choice.content.strip()))
    return story
