"""The program of the `library` scenario. It takes an upstream's URL, and prints every result."""

import asyncio
import json
import sys
from pathlib import Path

from openai import AsyncOpenAI, OpenAI

from sotto_app import ThinkingConfig, ThinkingEngine, ThinkingResult, ToolCall

CONNECTION = {"base_url": sys.argv[1], "api_key": "library-key", "max_retries": 0}
QUESTION = [{"role": "user", "content": "Write a haiku on the weather in Oslo."}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
FIELDS = ("content", "thinking", "steps", "tool_calls", "usage", "finish_reason")


def show(item):
    if isinstance(item, ThinkingResult):
        fields = {name: getattr(item, name) for name in FIELDS}
        print("result", json.dumps(fields | {"message": item.as_openai_message()}, sort_keys=True))
    elif isinstance(item, ToolCall):
        print("ToolCall")  # The manual names none of its fields.
    else:
        print(type(item).__name__, repr(item.text))


def fail(city):
    raise ValueError(f"No station in {city}.")


async def call_asynchronously():
    async with AsyncOpenAI(**CONNECTION) as client:
        engine = ThinkingEngine(client, "plain", tools=TOOLS, tool_handlers={"weather": dict})
        show(await engine.arun(QUESTION))
        async for item in engine.astream(QUESTION):
            show(item)


skills = Path("library-skills")
(skills / "haiku").mkdir(parents=True, exist_ok=True)
(skills / "haiku/SKILL.md").write_text(
    "---\nname: haiku\ndescription: Write a haiku.\nkeywords: [haiku]\n---\nCount 5-7-5.\n"
)
client = OpenAI(**CONNECTION)
with_tools = {"tools": TOOLS, "tool_handlers": {"weather": dict}}
for model, arguments in [
    ("plain", {}),
    ("plain", {"config": ThinkingConfig(effort="high"), "skills_dir": skills}),
    ("plain", {"config": ThinkingConfig(enabled=False)}),
    ("plain", {"config": ThinkingConfig(mode="staged", budget_tokens=64)}),
    ("plain", {"config": ThinkingConfig(samples=2)}),
    ("plain", {"tools": TOOLS}),
    ("plain", with_tools),
    ("plain", {"tools": TOOLS, "tool_handlers": {"weather": fail}}),
    ("plain", {"config": ThinkingConfig(max_tool_iterations=0), **with_tools}),
    ("plain", {"profile": {"system_role": False}}),
    ("qwen3", {"provider": "vllm", **with_tools}),
    ("deepseek-chat", {"provider": "deepseek", **with_tools}),
    ("gpt-5.4", {"provider": "openai", **with_tools}),
]:
    engine = ThinkingEngine(client, model, **arguments)
    show(engine.run(QUESTION, temperature=0))
    for item in engine.stream(QUESTION, max_tokens=100):
        show(item)
asyncio.run(call_asynchronously())
