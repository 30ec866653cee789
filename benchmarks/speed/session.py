"""A coding agent's session: 40 streamed turns with 30 tools, whose requests grow to 400 KB.

The agent sends its whole history on each turn, with each reply as it received it. Its tools return
source files of Python's standard library, and its user asks something new after every eighth turn.
"""

import itertools
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import perf_counter, time_ns

import aiohttp
import orjson

from benchmarks.speed.calls import Reply, WrongReply, check_reply
from benchmarks.speed.upstream import AGENT_TURN, build_call, compute_receipt, list_pieces

TURNS, TOOL_COUNT = 40, 30
RESULT_CHARACTERS = 9300
TASKS = (
    "The tests in package {} began to fail after the last merge. Find out why, and fix it.",
    "Thanks. Now rename the helper in module {} and update everything that calls it.",
    "Please review the diff of branch {} before I open a pull request.",
    "Job {} is slow on large inputs. Where does its time go?",
    "Add a changelog entry for change {}, and write the commit message.",
)

_numbers = itertools.count(time_ns())


@cache
def _read_sources() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_text(errors="replace") for file in files)


def _read_excerpt(number: int, length: int) -> str:
    start = number * RESULT_CHARACTERS % (len(_read_sources()) - length)
    return _read_sources()[start : start + length].strip()


@cache
def _list_functions() -> list[dict]:
    def describe(number: int) -> dict:
        properties = {
            name: {"type": kind, "description": f"The {name} that tool {number} works with."}
            for name, kind in (("path", "string"), ("offset", "integer"), ("limit", "integer"))
        }
        properties["patterns"] = {"type": "array", "items": {"type": "string"}}
        schema = {"type": "object", "properties": properties, "required": ["path"]}
        described = {"name": f"tool_{number}", "description": _read_excerpt(number, 700)}
        return described | {"parameters": schema}

    return list(map(describe, range(TOOL_COUNT)))


@dataclass
class AgentReply(Reply):
    call: dict[str, str] = field(default_factory=dict)  # its id, name and arguments
    items: list[dict] = field(default_factory=list)  # as a client of Responses or Messages has them


class ChatAgent:
    """Holds a session's history in one client dialect."""

    path = "chat/completions"

    def __init__(self, instructions: str) -> None:
        self.instructions, self.history = instructions, []

    def build_body(self) -> dict:
        return {
            "messages": [{"role": "system", "content": self.instructions}, *self.history],
            "tools": [{"type": "function", "function": each} for each in _list_functions()],
            "stream_options": {"include_usage": True},
        }

    def read_event(self, reply: AgentReply, payload: dict) -> None:
        reply.add_chat(payload)
        for choice in payload["choices"]:
            reply.ended |= choice.get("finish_reason") == "tool_calls"
            for part in choice["delta"].get("tool_calls") or ():
                for name, text in (part["function"] | {"id": part.get("id")}).items():
                    reply.call[name] = reply.call.get(name, "") + (text or "")

    def add_reply(self, reply: AgentReply) -> None:
        message = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.call:
            function = {name: reply.call[name] for name in ("name", "arguments")}
            call = {"id": reply.call["id"], "type": "function", "function": function}
            message["tool_calls"] = [call]
        self.history.append(message)

    def add_result(self, call_id: str, text: str) -> None:
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})


class ResponsesAgent(ChatAgent):
    path = "responses"

    def build_body(self) -> dict:
        tools = [{"type": "function", **each} for each in _list_functions()]
        return {"instructions": self.instructions, "input": self.history, "tools": tools}

    def read_event(self, reply: AgentReply, payload: dict) -> None:
        if payload["type"] != "response.function_call_arguments.delta":
            reply.add_responses(payload)
        if payload["type"] == "response.output_item.done":
            reply.items.append(item := payload["item"])
            if item["type"] == "function_call":
                reply.call = {name: item[name] for name in ("name", "arguments")}
                reply.call["id"] = item["call_id"]

    def add_reply(self, reply: AgentReply) -> None:
        self.history += reply.items

    def add_result(self, call_id: str, text: str) -> None:
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": text})


class MessagesAgent(ChatAgent):
    path = "messages"

    def build_body(self) -> dict:
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in _list_functions()
        ]
        thinking = {"max_tokens": 32_000, "thinking": {"type": "adaptive"}}
        return {"system": self.instructions, "messages": self.history, "tools": tools, **thinking}

    def read_event(self, reply: AgentReply, payload: dict) -> None:
        reply.add_messages(payload)
        delta = payload.get("delta", {})
        reply.ended |= delta.get("stop_reason") == "tool_use"
        if payload["type"] == "content_block_start":
            reply.items.append(block := payload["content_block"])
            if block["type"] == "tool_use":
                reply.call = {"id": block["id"], "name": block["name"], "arguments": ""}
        elif "partial_json" in delta:
            reply.call["arguments"] += delta["partial_json"]
        elif payload["type"] == "content_block_delta":
            name, block = delta["type"].removesuffix("_delta"), reply.items[payload["index"]]
            block[name] = block.get(name, "") + delta[name]

    def add_reply(self, reply: AgentReply) -> None:
        for block in reply.items:
            if block["type"] == "tool_use":
                block["input"] = orjson.loads(reply.call["arguments"])
        self.history.append({"role": "assistant", "content": reply.items})

    def add_result(self, call_id: str, text: str) -> None:
        result = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        self.history.append({"role": "user", "content": [result]})


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "messages": MessagesAgent}


@dataclass(frozen=True)
class AgentSession:
    """Stands in for a `Call` in a load, where the whole session counts as one call."""

    dialect: str = "chat"

    async def make(self, session: aiohttp.ClientSession) -> Reply:
        """Take every turn, and return the reply to the last."""
        agent = AGENTS[self.dialect](_read_excerpt(TOOL_COUNT, 10_000))
        tasks, sent, reply = _list_tasks(), [], AgentReply()
        for turn in range(TURNS):
            if reply.call:
                sent.append(_read_excerpt(next(_numbers), RESULT_CHARACTERS))
                agent.add_result(reply.call["id"], sent[-1])
            else:
                sent.append(next(tasks))
                agent.history.append({"role": "user", "content": sent[-1]})
            reply = await _take_turn(session, agent)
            check_reply(reply, "".join(list_pieces(AGENT_TURN)) + compute_receipt(sent, TOOL_COUNT))
            if reply.call != build_call(turn):
                raise WrongReply(f"not the call that the upstream made: {reply.call}")
            agent.add_reply(reply)
        return reply


def _list_tasks() -> Iterator[str]:
    return (task.format(next(_numbers)) for task in itertools.cycle(TASKS))


async def _take_turn(session: aiohttp.ClientSession, agent: ChatAgent) -> AgentReply:
    data = orjson.dumps({"model": AGENT_TURN.model, "stream": True} | agent.build_body())
    reply, began = AgentReply(), perf_counter()
    # The events that open and close a response repeat its tools, in one long line.
    async with session.post(f"/v1/{agent.path}", data=data, read_bufsize=2**20) as response:
        if response.status != 200:
            raise WrongReply(f"HTTP {response.status}: {(await response.text())[:200]}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                agent.read_event(reply, orjson.loads(line[6:]))
            if not reply.first_text_seconds and (reply.reasoning or reply.content):
                reply.first_text_seconds = perf_counter() - began
    return reply
