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


INSTANT = Script("bench-instant", piece_count=30, seconds=0, streamed=False)
DELAYED = Script("bench-delayed", piece_count=30, seconds=1, streamed=False)
FAST_STREAM = Script("bench-stream", piece_count=200, seconds=0, streamed=True)
LONG_STREAM = Script("bench-long-stream", piece_count=20, seconds=20, streamed=True)
SCRIPTS = {script.model: script for script in (INSTANT, DELAYED, FAST_STREAM, LONG_STREAM)}


@cache
def pieces(script: Script) -> list[str]:
    """All but the checksum, with both tags cut in two as a tokenizer would cut them."""
    words = [f"word{index} " for index in range(script.piece_count - 5)]
    half = len(words) // 2
    return [OPEN_TAG[:6], OPEN_TAG[6:], *words[:half], CLOSE_TAG[:7], CLOSE_TAG[7:], *words[half:]]


def checksum(messages: list[dict[str, str]]) -> str:
    """It leaves out the instructions and skills that a gateway may add."""
    total = 0
    for message in messages:
        if message["role"] not in ("system", "developer"):
            total = zlib.crc32(message["content"].partition(SKILL_MARK)[0].encode(), total)
    return f"receipt-{total:08x}"


def _envelope(kind: str, script: Script, choice: dict, **extra: object) -> bytes:
    head = {"id": "chatcmpl-bench", "object": kind, "created": 1_700_000_000, "model": script.model}
    return orjson.dumps({**head, "choices": [{"index": 0, **choice}], **extra})


def _event(script: Script, delta: dict, finish: str | None = None, **extra: object) -> bytes:
    choice = {"delta": delta, "finish_reason": finish}
    return b"data: " + _envelope("chat.completion.chunk", script, choice, **extra) + b"\n\n"


@cache
def _events(script: Script) -> list[bytes]:
    first, *rest = pieces(script)
    deltas = [{"role": "assistant", "content": first}, *({"content": piece} for piece in rest)]
    return [_event(script, delta) for delta in deltas]


async def _complete(request: web.Request) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    script, receipt = SCRIPTS[body["model"]], checksum(body["messages"])
    if not body.get("stream"):
        await asyncio.sleep(script.seconds)
        message = {"role": "assistant", "content": "".join(pieces(script)) + receipt}
        choice = {"message": message, "finish_reason": "stop"}
        return web.json_response(body=_envelope("chat.completion", script, choice, usage=USAGE))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in (*_events(script), _event(script, {"content": receipt})):
        if script.seconds:
            await asyncio.sleep(script.seconds / script.piece_count)
        await response.write(event)
    await response.write_eof(_event(script, {}, "stop", usage=USAGE) + b"data: [DONE]\n\n")
    return response


async def _health(request: web.Request) -> web.Response:
    return web.Response()


if __name__ == "__main__":
    app = web.Application(client_max_size=2**25)
    app.add_routes([web.post("/v1/chat/completions", _complete), web.get("/health", _health)])
    options = {"backlog": 4096, "access_log": None, "handler_cancellation": True}
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), **options)
