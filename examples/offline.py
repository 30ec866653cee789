"""The library's think, call, think, answer loop, with a scripted model: no network and no key."""

from sotto_app import ThinkingConfig, ThinkingEngine

STOCK_TOOL = {
    "type": "function",
    "function": {
        "name": "count_stock",
        "description": "How many of an item are in the warehouse.",
        "parameters": {"type": "object", "properties": {"item": {"type": "string"}}},
    },
}


def count_stock(item):
    return {"jars": 31}.get(item, 0)


def scripted_model(messages, **request):
    """Reply in place of `OpenAI()`, as any function like LiteLLM's `completion` can."""
    if messages[-1]["role"] == "tool":
        count = messages[-1]["content"]
        message = {
            "content": f"<thinking>The tool counted {count}.</thinking>We have {count} jars."
        }
    else:
        function = {"name": "count_stock", "arguments": '{"item": "jars"}'}
        calls = [{"id": "call_1", "type": "function", "function": function}]
        message = {"content": "<thinking>Only the tool knows.</thinking>", "tool_calls": calls}
    return {"choices": [{"message": message}]}


engine = ThinkingEngine(
    scripted_model,
    "scripted",
    config=ThinkingConfig(effort="low"),
    tools=[STOCK_TOOL],
    tool_handlers={"count_stock": count_stock},
)
result = engine.run([{"role": "user", "content": "How many jars do we have?"}])

for step in result.steps:
    print(f"{step['type']:12}", step.get("text") or step.get("arguments") or step.get("result"))
