"""Stigmem memory for a program that calls a model itself."""

import json
import os
from functools import partial
from typing import Any, Self

from sotto_app.core.equipment import ToolResult
from sotto_app.core.messages import Json, Message
from sotto_app.core.thinking import ThinkingConfig
from sotto_app.runtime.concurrency import wait_for
from sotto_app.runtime.engine import ThinkingEngine
from sotto_app.tools.running import run_tool
from sotto_app.tools.stigmem.node import StigmemNode
from sotto_app.tools.stigmem.specs import SPECS
from sotto_app.tools.stigmem.tools import stigmem_tools

STIGMEM_TOOLS: list[Json] = [spec.as_openai_tool() for spec in SPECS]

# As in stigmem-plugin-openai-tools-adapter, so that a program moved from it keeps its source.
DEFAULT_SOURCE = "agent:openai-tools"


class StigmemOpenAIToolsAdapter:
    """The five memory tools in OpenAI's format, and the means to run a model's calls to them."""

    def __init__(
        self, url: str, api_key: str | None = None, source_entity: str = DEFAULT_SOURCE
    ) -> None:
        node = StigmemNode(url, api_key, source_entity)
        self._tools = {tool.spec.name: tool for tool in stigmem_tools(node)}

    @classmethod
    def from_env(cls) -> Self:
        """From STIGMEM_URL, and optionally STIGMEM_API_KEY and STIGMEM_SOURCE_ENTITY."""
        return cls(
            os.environ["STIGMEM_URL"],
            os.environ.get("STIGMEM_API_KEY"),
            os.environ.get("STIGMEM_SOURCE_ENTITY") or DEFAULT_SOURCE,
        )

    def tools(self) -> list[Json]:
        return STIGMEM_TOOLS

    def dispatch(self, tool_call: Any) -> Message:
        """The `tool` message for a call, an SDK object or a dict. A failure is its content."""
        function = _field(tool_call, "function")
        content = self._call(_field(function, "name"), _field(function, "arguments"))
        return {"role": "tool", "tool_call_id": _field(tool_call, "id") or "", "content": content}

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
        """The model's answer, given memory. `options` go with each request to the model."""
        from openai import OpenAI

        with OpenAI(base_url=base_url or None, api_key=api_key or None) as client:
            return self._answer(client, model, system_prompt, user_message, max_rounds, options)

    def run_litellm(
        self,
        model: str,
        system_prompt: str,
        user_message: str,
        *,
        max_rounds: int = 10,
        **options: Any,
    ) -> str:
        """As `run_openai`, for any model that LiteLLM can call."""
        try:
            from litellm import completion
        except ImportError as error:
            raise ImportError("run_litellm needs: pip install 'sotto-gateway[litellm]'") from error
        return self._answer(completion, model, system_prompt, user_message, max_rounds, options)

    def _answer(
        self, client: Any, model: str, system: str, user: str, max_rounds: int, options: Json
    ) -> str:
        engine = ThinkingEngine(
            client,
            model,
            config=ThinkingConfig(max_tool_iterations=max_rounds),
            tools=self.tools(),
            tool_handlers={name: partial(self._handle, name) for name in self._tools},
        )
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return engine.run(messages, **options).content

    def _handle(self, name: str, /, **arguments: Any) -> str:
        return self._call(name, arguments)

    def _call(self, name: str, arguments: Any) -> str:
        if name not in self._tools:
            return ToolResult.error(f"Unknown tool {name!r}. Use {', '.join(self._tools)}.").text
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return wait_for(run_tool(self._tools[name], text, idempotency_key="")).text


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, dict) else getattr(source, name, None)
