"""A client for the tests, which reads a streamed reply and a whole one into the same shape."""

import json
from dataclasses import dataclass, field

import httpx2
import openai


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Answer:
    status: int
    headers: httpx2.Headers
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish: str | None = None
    usage: dict | None = None
    error: dict | None = None
    payloads: list = field(default_factory=list)

    @property
    def run_id(self):
        return self.headers["X-Sotto-Run-Id"]

    @property
    def message(self):
        """Return the assistant message as a client that drops the reasoning sends it back."""
        calls = {"tool_calls": self.calls} if self.calls else {}
        return {"role": "assistant", "content": self.content or None, **calls}

    def add(self, payload):
        self.payloads.append(payload)
        self.error, self.usage = payload.get("error"), payload.get("usage") or self.usage
        for choice in payload.get("choices", []):
            if choice["index"] == 0:
                said = choice.get("message") or choice["delta"]
                self.content += said.get("content") or ""
                self.reasoning += said.get("reasoning_content") or ""
                for call in said.get("tool_calls", []):
                    self.calls.append({name: call[name] for name in ("id", "type", "function")})
                self.finish = choice["finish_reason"] or self.finish


class Client(httpx2.Client):
    def __init__(self, url, key):
        headers = {"Authorization": f"Bearer {key}"}
        super().__init__(base_url=url, headers=headers, timeout=60, verify=False, trust_env=False)
        self.url, self.key = url, key

    def chat(self, messages="What is two and two?", *, model="scripted", stream=False, **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        if stream:
            fields = {"stream": True, "stream_options": {"include_usage": True}} | fields
        body = json.dumps({"model": model, "messages": messages, **fields})
        response = self.post("/v1/chat/completions", content=body)
        answer = Answer(response.status_code, response.headers)
        if "event-stream" not in response.headers["content-type"]:
            answer.add(response.json())
        for line in response.content.split(b"\n"):
            if line.startswith(b"data: {"):
                answer.add(json.loads(line[6:]))
        return answer

    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)
