"""Stigmem memory for a program that calls a model itself."""

import json
import os
from functools import partial
from typing import Any, Self

from sotto_app.core.messages import Json, Message
from sotto_app.core.plan import ThinkingConfig, ToolResult
from sotto_app.runtime.concurrency import run_blocking
from sotto_app.runtime.engine import ThinkingEngine
from sotto_app.tools.running import run_tool
from sotto_app.tools.stigmem_node import StigmemNode
from sotto_app.tools.stigmem_tools import SPECS, build_stigmem_tools

STIGMEM_TOOLS: list[Json] = [spec.as_openai_tool() for spec in SPECS]

# As in stigmem-plugin-openai-tools-adapter, so that a program moved from it keeps its source.
DEFAULT_SOURCE = "agent:openai-tools"


class StigmemOpenAIToolsAdapter:
    """The five memory tools in OpenAI's format, and the means to run a model's calls to them."""

    def __init__(
        self, url: str, api_key: str | None = None, source_entity: str = DEFAULT_SOURCE
    ) -> None:
        self._tools = build_stigmem_tools(StigmemNode(url, api_key, source_entity))

    @classmethod
    def from_env(cls) -> Self:
        """Build an adapter from STIGMEM_URL, STIGMEM_API_KEY and STIGMEM_SOURCE_ENTITY.

        Only STIGMEM_URL is required.
        """
        return cls(
            os.environ["STIGMEM_URL"],
            os.environ.get("STIGMEM_API_KEY"),
            os.environ.get("STIGMEM_SOURCE_ENTITY") or DEFAULT_SOURCE,
        )

    def tools(self) -> list[Json]:
        """Return the tools' definitions, for the `tools` field of a request to a model."""
        return STIGMEM_TOOLS

    def dispatch(self, tool_call: Any) -> Message:
        """Run a tool call, given as an SDK object or a dict, and return the `tool` message.

        A failure is not raised: it is the message's content.
        """
        function = _get_field(tool_call, "function")
        content = self._call_tool(_get_field(function, "name"), _get_field(function, "arguments"))
        return {
            "role": "tool",
            "tool_call_id": _get_field(tool_call, "id") or "",
            "content": content,
        }

    def run_openai(
        self,
        model: str,
        system_prompt: str,
        user_message: str,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        max_rounds: int = 10,
        **options: Any,
    ) -> str:
        """Ask a model, with the memory tools, and return its answer. `options` go to the model."""
        from openai import OpenAI

        with OpenAI(base_url=base_url or None, api_key=api_key or None) as client:
            return self._run_engine(client, model, system_prompt, user_message, max_rounds, options)

    def run_litellm(
        self,
        model: str,
        system_prompt: str,
        user_message: str,
        *,
        max_rounds: int = 10,
        **options: Any,
    ) -> str:
        """Ask any model that LiteLLM can call, with the memory tools, and return its answer."""
        try:
            from litellm import completion
        except ImportError as error:
            raise ImportError("run_litellm needs: pip install 'sotto-gateway[litellm]'") from error
        return self._run_engine(completion, model, system_prompt, user_message, max_rounds, options)

    def _run_engine(
        self, client: Any, model: str, system: str, user: str, max_rounds: int, options: Json
    ) -> str:
        """Run the model and its tool calls until it answers, and return the answer."""
        engine = ThinkingEngine(
            client,
            model,
            config=ThinkingConfig(max_tool_iterations=max_rounds),
            tools=self.tools(),
            tool_handlers={name: partial(self._handle_engine_call, name) for name in self._tools},
        )
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return engine.run(messages, **options).content

    def _handle_engine_call(self, name: str, /, **arguments: Any) -> str:
        """Run a tool with keyword arguments, which is how the engine calls a tool handler."""
        return self._call_tool(name, arguments)

    def _call_tool(self, name: str, arguments: Any) -> str:
        """Run a tool with arguments as JSON text or a dict, and return its result's text."""
        if name not in self._tools:
            return ToolResult.error(f"Unknown tool {name!r}. Use {', '.join(self._tools)}.").text
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        return run_blocking(run_tool(self._tools[name], arguments, idempotency_key="")).text


def _get_field(source: Any, name: str) -> Any:
    """Return a dict's item or an object's attribute, or None if it is missing."""
    if isinstance(source, dict):
        return source.get(name)
    return getattr(source, name, None)
