"""The `demo` model: a script that shows a run's shape when no upstream is set."""

import asyncio
import json
import re

from sotto_app.core.messages import Json, extract_text
from sotto_app.core.plan import Prices, Profile, Target, ToolSpec, asks_for_json, get_tool_name
from sotto_app.runtime.loop import Payloads

NAME = "demo"
PROFILE = Profile(
    strategy="visible_native", off={"reasoning_effort": "none"}, thinks_with_json=True
)
TARGET = Target("(demo)", NAME, PROFILE, Prices(0, 0, 0))
TOOL = ToolSpec(
    "count_words",
    "Count the words of a text.",
    {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    read_only=True,
    retry_safe=True,
)
SECONDS_PER_WORD = 0.01


def count_words(text: str) -> str:
    return json.dumps({"words": len(text.split())})


async def send(body: Json) -> Payloads:
    message = _write_reply(body)
    if body.get("reasoning_effort") == "none":
        del message["reasoning_content"]
    if not body.get("stream"):
        yield [{"choices": [{"message": message, "finish_reason": "stop"}]}]
        return
    for name in ("reasoning_content", "content"):
        for word in re.findall(r"\S+\s*", message.pop(name, "")):
            await asyncio.sleep(SECONDS_PER_WORD)
            yield [{"choices": [{"delta": {name: word}}]}]
    yield [{"choices": [{"delta": message, "finish_reason": "stop"}]}]


def _write_reply(body: Json) -> Json:
    messages, last = body["messages"], body["messages"][-1]
    offered = TOOL.name in map(get_tool_name, body.get("tools", ()))
    if last["role"] != "tool" and offered and body.get("tool_choice") != "none":
        request = extract_text(last).split("\n\n## Skill: ")[0][:2000]
        function = {"name": TOOL.name, "arguments": json.dumps({"text": request})}
        thought = "I follow a script, so I cannot understand this. I can count its words, though."
        return {"reasoning_content": thought, "tool_calls": [{"function": function}]}
    prompt = "\n".join(extract_text(m) for m in messages if m["role"] in ("system", "user"))
    skills = re.findall(r"^## Skill: (.+)$", prompt, re.MULTILINE)
    counted = re.match(r'{"words": (\d+)}', extract_text(last))
    noun = "word" if counted and counted[1] == "1" else "words"
    sentences = [
        "This is Sotto's scripted demo, not a language model.",
        f"Your message has {counted[1]} {noun}." if counted else "",
        f"Skills given to me: {', '.join(skills)}." if skills else "No skill matched it.",
        "For real answers, set UPSTREAM_BASE_URL and UPSTREAM_API_KEY, or use the admin.",
    ]
    answer = " ".join(filter(None, sentences))
    return {
        "reasoning_content": "I have what I need. I should say that I am only a demonstration.",
        "content": json.dumps({"answer": answer}) if asks_for_json(body) else answer,
    }
