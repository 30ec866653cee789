"""Each client dialect, through its maker's SDK, in front of each upstream dialect."""

import json
from itertools import pairwise

import anthropic
import openai
import pytest

from sotto_app.models import Model, Route, Upstream
from tests.support.claude import Claude, build_error, text, think, use
from tests.support.client import user
from tests.support.upstream import Raw, Say, call, refuse

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
PIXELS = "iVBORw0KGgo="
IMAGE_URL = f"data:image/png;base64,{PIXELS}"


def respond(body, items):
    response = {"status": "completed", "output": items}
    if not body.get("stream"):
        return Raw(response)
    events = []
    for item in items:
        for part in item.get("summary") or item.get("content") or ():
            kind = "output_text" if item["type"] == "message" else "reasoning_summary_text"
            events.append({"type": f"response.{kind}.delta", "delta": part["text"]})
        events.append({"type": "response.output_item.done", "item": item})
    return Raw(events=[*events, {"type": "response.completed", "response": response}])


def write_reply(api, body, n, is_last):
    """Think, and then call the tool for the nth time or answer."""
    thought, id = f"Thought {n}.", f"call_{n}"
    if api == "messages":
        return Claude(think(thought), text("A cat.") if is_last else use("look", id, n=n))
    if api == "chat" and is_last:
        return Say("A cat.", reasoning_content=thought)
    if api == "chat":
        return Say(reasoning_content=thought, tool_calls=[call("look", id, n=n)])
    summary = [{"type": "summary_text", "text": thought}]
    item = {"type": "function_call", "call_id": id, "name": "look", "arguments": f'{{"n": {n}}}'}
    if is_last:
        item = {"type": "message", "content": [{"type": "output_text", "text": "A cat."}]}
    sealed = {"type": "reasoning", "id": f"rs_{n}", "summary": summary, "encrypted_content": id}
    return respond(body, [sealed, item])


class ChatAgent:
    error = openai.BadRequestError

    def __init__(self, client):
        self.sdk = client.sdk()
        image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
        self.history = [{"role": "system", "content": "Be kind."}, user([text("What?"), image])]

    def take_turn(self, stream):
        """Return the reply's thinking, text and calls, and answer each call in the history."""
        tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
        fields = {"model": "m", "messages": self.history, "tools": tools}
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.sdk.chat.completions.create(**fields, stream=True):
                state.handle_chunk(chunk)
            message = state.get_final_completion().choices[0].message
        else:
            message = self.sdk.chat.completions.create(**fields).choices[0].message
        calls = [
            call("look", c.id, **json.loads(c.function.arguments)) for c in message.tool_calls or ()
        ]
        self.history.append({"role": "assistant", "tool_calls": calls})
        self.history += [{"role": "tool", "tool_call_id": c["id"], "content": "cat"} for c in calls]
        return message.reasoning_content, message.content or "", len(calls)


class ResponsesAgent:
    error = openai.BadRequestError

    def __init__(self, client):
        self.sdk = client.sdk()
        image = {"type": "input_image", "image_url": IMAGE_URL}
        self.history = [user([{"type": "input_text", "text": "What?"}, image])]

    def take_turn(self, stream):
        tools = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}]
        fields = {"model": "m", "input": self.history, "tools": tools, "instructions": "Be kind."}
        if stream:
            response = list(self.sdk.responses.create(**fields, stream=True))[-1].response
        else:
            response = self.sdk.responses.create(**fields)
        ids = [item.call_id for item in response.output if item.type == "function_call"]
        self.history += [item.to_dict() for item in response.output]
        self.history += [
            {"type": "function_call_output", "call_id": id, "output": "cat"} for id in ids
        ]
        return response.output[0].summary[0].text, response.output_text, len(ids)


class MessagesAgent:
    error = anthropic.BadRequestError

    def __init__(self, client):
        self.sdk = anthropic.Anthropic(base_url=client.url, api_key=client.key, max_retries=0)
        source = {"type": "base64", "media_type": "image/png", "data": PIXELS}
        self.history = [user([text("What?"), {"type": "image", "source": source}])]

    def take_turn(self, stream):
        fields = {"model": "m", "max_tokens": 900, "system": "Be kind.", "messages": self.history}
        fields |= {"tools": [{"name": "look", "input_schema": SCHEMA}]}
        if stream:
            with self.sdk.messages.stream(**fields) as events:
                blocks = events.get_final_message().content
        else:
            blocks = self.sdk.messages.create(**fields).content
        ids = [block.id for block in blocks if block.type == "tool_use"]
        self.history.append({"role": "assistant", "content": blocks})
        self.history.append(
            user([{"type": "tool_result", "tool_use_id": id, "content": "cat"} for id in ids])
        )
        return blocks[0].thinking, "".join(b.text for b in blocks if b.type == "text"), len(ids)


@pytest.fixture(params=[ChatAgent, ResponsesAgent, MessagesAgent])
def agent(request, sotto):
    made = request.param(sotto)
    with made.sdk:
        yield made


@pytest.fixture(params=["chat", "responses", "messages"])
def api(request, server, upstream):
    provider, name = {
        "chat": ("deepseek", "deepseek-v4"),
        "responses": ("openai", "gpt-5.6"),
        "messages": ("anthropic", "claude-opus-5-5"),
    }[request.param]
    row = Upstream.objects.create(name="u", base_url=upstream.url, provider=provider)
    Route.objects.create(model=Model.objects.create(name="m"), upstream=row, upstream_model=name)
    return request.param


def test_thinking_an_image_a_tool_round_and_an_error(agent, api, upstream, stream):
    upstream.script = lambda body: write_reply(api, body, n := len(upstream.seen), n == 2)
    assert agent.take_turn(stream) == ("Thought 1.", "", 1)
    asked = list(agent.history)
    assert agent.take_turn(stream) == ("Thought 2.", "A cat.", 0)
    first, second = (seen.raw.decode() for seen in upstream.seen)
    assert PIXELS in first and "Be kind." in first
    assert "Thought 1." in second and '"cat"' in second

    upstream.will(
        Raw(build_error("Too odd."), status=400) if api == "messages" else refuse("Too odd.")
    )
    agent.history = asked
    with pytest.raises(agent.error, match="Too odd"):
        agent.take_turn(stream)


def test_each_request_of_a_session_extends_the_one_before(agent, api, upstream):
    upstream.script = lambda body: write_reply(api, body, len(upstream.seen), is_last=False)
    for _ in range(30):
        agent.take_turn(stream=True)
    assert len(upstream.seen) == 30
    name = "input" if api == "responses" else "messages"
    for before, after in pairwise(upstream.bodies):
        assert json.dumps(after[name]).startswith(json.dumps(before[name])[:-1] + ",")
        assert json.dumps(after | {name: 0}) == json.dumps(before | {name: 0})
