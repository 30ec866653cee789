"""The one scripted upstream, which speaks real HTTP.

    upstream.will(Say("<thinking>Hm.</thinking>", tool_calls=[call("look")]), Say("Found."))
    upstream.script = lambda body: Say(body["messages"][-1]["content"].upper())

To this model a token is a word. It obeys `stop` and the token caps, whole or streamed.
"""

import asyncio
import json
import re
import threading
from dataclasses import dataclass, field

from aiohttp import web

PROMPT_TOKENS = 20
UPSTREAM_KEY = "upstream-secret-0123456789"


def call(name, id=None, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id or f"call_{name}", "type": "function", "function": function}


def chunk(delta, finish=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@dataclass
class Raw:
    """A reply exactly as given: a `body` (JSON, or bytes), or `events` (JSON, text or bytes)."""

    body: object = None
    events: list | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0  # before the first byte
    pause: float = 0  # before each event
    hold: threading.Event | None = None  # the reply's last part waits until this is set


def refuse(message, status=400, headers=None, **details):
    return Raw({"error": {"message": message, **details}}, status=status, headers=headers or {})


class Say:
    """A completion. `fields` are further fields of its message, such as `reasoning_content`."""

    def __init__(self, content=None, *, finish=None, delay=0, pause=0, hold=None, **fields):
        self.content, self.finish, self.fields = content, finish, fields
        self.timing = {"delay": delay, "pause": pause, "hold": hold}

    def wire(self, body):
        message, finish, tokens = self._apply_limits(body)
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens}
        usage["total_tokens"] = PROMPT_TOKENS + tokens
        if not body.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", **message}}
            whole = {"choices": [choice | {"finish_reason": finish}], "usage": usage}
            return Raw(whole, **self.timing)
        events = [*map(chunk, _split_into_deltas(message)), chunk({}, finish)]
        if body.get("stream_options", {}).get("include_usage"):
            events.append({"choices": [], "usage": usage})
        return Raw(events=[*events, "[DONE]"], **self.timing)

    def _apply_limits(self, body):
        message = {**self.fields, "content": self.content}
        finish = self.finish or ("tool_calls" if "tool_calls" in message else "stop")
        cap = body.get("max_tokens") or body.get("max_completion_tokens") or 10**9
        stops, tokens = body.get("stop") or [], 0
        for name, text in message.items():
            if isinstance(text, str):
                for stop in [stops] if isinstance(stops, str) else stops:
                    text = text.split(stop)[0]
                words = re.findall(r"\s*\S+", text)
                if tokens + len(words) > cap:
                    words = words[: cap - tokens]
                    text, finish = "".join(words), "length"
                message[name], tokens = text, tokens + len(words)
        return message, finish, tokens


class Fingerprinted(Say):
    """A reply that names the server's build, by default as llama.cpp does."""

    def __init__(self, content, fingerprint="b7210-3c1a9fe", **fields):
        super().__init__(content, **fields)
        self.fingerprint = fingerprint

    def wire(self, body):
        raw = super().wire(body)
        for payload in raw.events[:-1] if raw.events else [raw.body]:
            payload["system_fingerprint"] = self.fingerprint
        return raw


def _split_into_deltas(message):
    yield {"role": "assistant"}
    for name, value in message.items():
        if isinstance(value, str):
            yield from ({name: value[at : at + 4]} for at in range(0, len(value), 4))
        elif value and name != "tool_calls":
            yield {name: value}
    for index, whole in enumerate(message.get("tool_calls", [])):
        function = whole["function"]
        yield {"tool_calls": [whole | {"index": index, "function": function | {"arguments": ""}}]}
        for letter in function["arguments"]:
            yield {"tool_calls": [{"index": index, "function": {"arguments": letter}}]}


@dataclass
class Seen:
    method: str
    path: str  # with its query
    headers: dict
    body: dict
    raw: bytes


class Upstream:
    """A server that answers every path from `script`, so it can also be a tool or a webhook."""

    def __init__(self):
        self.seen = []
        self.open = 0
        self.abandoned = 0
        self.will(Say("<thinking>Let me see.</thinking>\n\nThe answer is four."))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.origin = self._run(self._listen())
        self.url = f"{self.origin}/v1"

    @property
    def bodies(self):
        return [seen.body for seen in self.seen]

    def will(self, *replies):
        """Give these replies in turn, and then keep repeating the last."""
        waiting = list(replies)
        self.script = lambda body: waiting.pop(0) if len(waiting) > 1 else waiting[0]

    def stop(self):
        if not self._loop.is_closed():
            self._run(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _listen(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _serve(self, request):
        body = json.loads(await request.read() or "{}")
        raw = await request.read()
        self.seen.append(Seen(request.method, request.path_qs, request.headers.copy(), body, raw))
        reply = self.script(body)
        self.open += 1
        try:
            return await _send(request, reply if isinstance(reply, Raw) else reply.wire(body))
        except (asyncio.CancelledError, ConnectionError):
            self.abandoned += 1
            raise asyncio.CancelledError from None
        finally:
            self.open -= 1


async def _send(request, raw):
    await asyncio.sleep(raw.delay)
    if raw.events is None:
        await _wait_for_release(raw.hold)
        data = raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode()
        return web.json_response(body=data, status=raw.status, headers=raw.headers)
    headers = {"Content-Type": "text/event-stream", **raw.headers}
    response = web.StreamResponse(status=raw.status, headers=headers)
    await response.prepare(request)
    for number, event in enumerate(raw.events):
        if raw.pause:
            await asyncio.sleep(raw.pause)
        if number == max(len(raw.events) - 3, 1):
            await _wait_for_release(raw.hold)
        text = event if isinstance(event, str | bytes) else json.dumps(event)
        await response.write(text if isinstance(text, bytes) else f"data: {text}\n\n".encode())
    return response


async def _wait_for_release(hold):
    while hold and not hold.is_set():
        await asyncio.sleep(0.02)
