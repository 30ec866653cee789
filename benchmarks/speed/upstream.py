"""A scripted model server that does almost no work: `python -m benchmarks.speed.upstream PORT`.

Each answer ends with a checksum of its own request, so a lost, cached or crossed reply shows.
"""

import asyncio
import sys
import zlib
from dataclasses import dataclass
from functools import cache

import orjson
from aiohttp import web

OPEN_TAG, CLOSE_TAG = "<thinking>", "</thinking>"
USAGE = {"prompt_tokens": 20, "completion_tokens": 30, "total_tokens": 50}
SKILL_MARK = "\n\n## Skill: "


@dataclass(frozen=True)
class Script:
    """How many pieces the model says, and over how long."""

    model: str
    piece_count: int
    seconds: float
    streamed: bool
    held_until_open: int = 0  # Each stream waits after its first piece until this many do.


INSTANT = Script("bench-instant", piece_count=30, seconds=0, streamed=False)
DELAYED = Script("bench-delayed", piece_count=30, seconds=1, streamed=False)
FAST_STREAM = Script("bench-stream", piece_count=200, seconds=0, streamed=True)
HELD_STREAM = Script("bench-held", piece_count=10, seconds=5, streamed=True, held_until_open=5000)
AGENT_TURN = Script("bench-agent", piece_count=60, seconds=0, streamed=True)
SCRIPTS = {
    script.model: script for script in (INSTANT, DELAYED, FAST_STREAM, HELD_STREAM, AGENT_TURN)
}
TURNS_PER_TASK = 8


@cache
def list_pieces(script: Script) -> list[str]:
    """Return the pieces before the checksum, with both tags split as by a tokenizer."""
    words = [f"word{index} " for index in range(script.piece_count - 5)]
    half = len(words) // 2
    return [OPEN_TAG[:6], OPEN_TAG[6:], *words[:half], CLOSE_TAG[:7], CLOSE_TAG[7:], *words[half:]]


def compute_checksum(messages: list[dict[str, str]]) -> str:
    """Return a checksum of the messages, without a gateway's added instructions and skills."""
    total = 0
    for message in messages:
        if message["role"] not in ("system", "developer"):
            total = zlib.crc32(message["content"].partition(SKILL_MARK)[0].encode(), total)
    return f"receipt-{total:08x}"


def compute_receipt(texts: list[str], tool_count: int) -> str:
    """Return a checksum of an agent's request: what its user and its tools said, and its tools."""
    return f"receipt-{zlib.crc32(''.join(texts).encode(), tool_count):08x}"


def build_call(turn: int) -> dict[str, str]:
    """Return the tool call that ends an agent's turn. The last turn of each task has none."""
    if (turn + 1) % TURNS_PER_TASK == 0:
        return {}
    arguments = {"path": f"src/package/module_{turn}.py", "offset": turn, "patterns": ["def ", "="]}
    text = orjson.dumps(arguments).decode()
    return {"id": f"call_{turn:024}", "name": f"tool_{turn % 5}", "arguments": text}


def _encode_completion(kind: str, script: Script, choice: dict, **extra: object) -> bytes:
    head = {"id": "chatcmpl-bench", "object": kind, "created": 1_700_000_000, "model": script.model}
    return orjson.dumps({**head, "choices": [{"index": 0, **choice}], **extra})


def _encode_event(script: Script, delta: dict, finish: str | None = None, **extra: object) -> bytes:
    choice = {"delta": delta, "finish_reason": finish}
    return (
        b"data: " + _encode_completion("chat.completion.chunk", script, choice, **extra) + b"\n\n"
    )


@cache
def _encode_events(script: Script) -> list[bytes]:
    first, *rest = list_pieces(script)
    deltas = [{"role": "assistant", "content": first}, *({"content": piece} for piece in rest)]
    return [_encode_event(script, delta) for delta in deltas]


@cache
def _get_barrier(script: Script) -> asyncio.Barrier:
    return asyncio.Barrier(script.held_until_open)


def _read_text(message: dict) -> str:
    content = message["content"]
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return content.partition(SKILL_MARK)[0]


async def _take_agent_turn(request: web.Request, body: dict) -> web.StreamResponse:
    messages = body["messages"]
    texts = [_read_text(each) for each in messages if each["role"] in ("user", "tool")]
    own_tools = [tool for tool in body["tools"] if tool["function"]["name"].startswith("tool_")]
    deltas, finish = [{"content": compute_receipt(texts, len(own_tools))}], "stop"
    if call := build_call(len(texts) - 1):
        arguments, finish = call["arguments"], "tool_calls"
        opening = {"name": call["name"], "arguments": ""}
        parts = [{"id": call["id"], "type": "function", "function": opening}]
        for start in range(0, len(arguments), 4):
            parts.append({"function": {"arguments": arguments[start : start + 4]}})
        deltas += [{"tool_calls": [{"index": 0, **part}]} for part in parts]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in (*_encode_events(AGENT_TURN), *(_encode_event(AGENT_TURN, d) for d in deltas)):
        await response.write(event)
    await response.write_eof(_encode_ending(AGENT_TURN, finish))
    return response


def _encode_ending(script: Script, finish: str) -> bytes:
    return _encode_event(script, {}, finish, usage=USAGE) + b"data: [DONE]\n\n"


async def _complete(request: web.Request) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    if body["model"] == AGENT_TURN.model:
        return await _take_agent_turn(request, body)
    script, receipt = SCRIPTS[body["model"]], compute_checksum(body["messages"])
    if not body.get("stream"):
        await asyncio.sleep(script.seconds)
        message = {"role": "assistant", "content": "".join(list_pieces(script)) + receipt}
        choice = {"message": message, "finish_reason": "stop"}
        return web.json_response(
            body=_encode_completion("chat.completion", script, choice, usage=USAGE)
        )
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    first, *rest = _encode_events(script)
    await response.write(first)
    if script.held_until_open:
        await _get_barrier(script).wait()
    for event in (*rest, _encode_event(script, {"content": receipt})):
        if script.seconds:
            await asyncio.sleep(script.seconds / script.piece_count)
        await response.write(event)
    await response.write_eof(_encode_ending(script, "stop"))
    return response


async def _health(request: web.Request) -> web.Response:
    return web.Response()


if __name__ == "__main__":
    app = web.Application(client_max_size=2**25)
    app.add_routes([web.post("/v1/chat/completions", _complete), web.get("/health", _health)])
    options = {"backlog": 8192, "access_log": None, "handler_cancellation": True}
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), **options)
