"""One timed call to a gateway, with its reply checked against what the upstream said."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter, time_ns

import aiohttp
import orjson

from benchmarks.speed.upstream import (
    CLOSE_TAG,
    INSTANT,
    OPEN_TAG,
    Script,
    compute_checksum,
    list_pieces,
)

_numbers = itertools.count(time_ns())


class WrongReply(Exception):
    pass


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    ended: bool = False
    first_text_seconds: float = 0

    def add_chat(self, payload: dict) -> None:
        if "error" in payload:
            raise WrongReply(payload["error"])
        for choice in payload["choices"]:
            said = choice.get("message") or choice["delta"]
            self.reasoning += said.get("reasoning_content") or ""
            self.content += said.get("content") or ""
            self.ended |= choice.get("finish_reason") == "stop"

    def add_responses(self, payload: dict) -> None:
        kind = payload.get("type", "")
        if kind.endswith(".delta"):
            name = "content" if "output_text" in kind else "reasoning"
            setattr(self, name, getattr(self, name) + payload["delta"])
        for item in payload.get("output", ()):
            name = "content" if item["type"] == "message" else "reasoning"
            setattr(self, name, (item.get("summary") or item["content"])[0]["text"])
        self.ended |= kind == "response.completed" or payload.get("status") == "completed"

    def add_messages(self, payload: dict) -> None:
        for said in payload.get("content") or [payload.get("delta", {})]:
            self.reasoning += said.get("thinking", "")
            self.content += said.get("text", "")
        self.ended |= payload.get("delta", payload).get("stop_reason") == "end_turn"


def make_history(kilobytes: int) -> list[dict[str, str]]:
    """Return a conversation whose turns have 2 KB each."""
    text = 'The quick brown fox said "hello" and jumped over the lazy dog.\n' * 30
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": next(roles), "content": f"Turn {n}. {text}"} for n in range(kilobytes // 2)]


@dataclass(frozen=True)
class Call:
    script: Script = INSTANT
    earlier: list[dict[str, str]] = field(default_factory=list)
    question: str = "Question {}"  # each call's number fills the braces
    texts: Iterator[str] | None = None  # the next one goes before the question
    responses: bool = False
    anthropic: bool = False

    async def make(self, session: aiohttp.ClientSession) -> Reply:
        question = self.question.format(next(_numbers))
        if self.texts:
            question = f"{next(self.texts)} {question}"
        messages, reply = [*self.earlier, {"role": "user", "content": question}], Reply()
        path, name = ("responses", "input") if self.responses else ("chat/completions", "messages")
        add = reply.add_responses if self.responses else reply.add_chat
        body = {"model": self.script.model, name: messages, "stream": self.script.streamed}
        if self.anthropic:
            path, add = "messages", reply.add_messages
            body |= {"max_tokens": 4096, "thinking": {"type": "adaptive"}}
        data, began = orjson.dumps(body), perf_counter()
        async with session.post(f"/v1/{path}", data=data) as response:
            if response.status != 200:
                raise WrongReply(f"HTTP {response.status}: {(await response.text())[:200]}")
            if not self.script.streamed:
                add(orjson.loads(await response.read()))
            async for line in response.content:
                if line.startswith(b"data: {"):
                    add(orjson.loads(line[6:]))
                if not reply.first_text_seconds and (reply.reasoning or reply.content):
                    reply.first_text_seconds = perf_counter() - began
        check_reply(reply, "".join(list_pieces(self.script)) + compute_checksum(messages))
        return reply


def check_reply(reply: Reply, said: str) -> None:
    """Check the reply's text. Thinking may come back separately, or still in its tags."""
    thought, _, answer = said.removeprefix(OPEN_TAG).partition(CLOSE_TAG)
    expected = (thought.strip(), answer) if reply.reasoning else ("", said)
    if (reply.reasoning.strip(), reply.content) != expected or not reply.ended:
        raise WrongReply(f"not what the upstream said: {reply}")
