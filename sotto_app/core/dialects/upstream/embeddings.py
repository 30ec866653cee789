"""OpenAI's embeddings API, spoken by the loop so that such calls are retried and charged alike.

The input travels as one user message. The answer only counts the vectors, which are not stored.
"""

import json
from collections.abc import Iterator

from sotto_app.core.dialects.upstream.base import (
    CONTENT,
    Decoder,
    ModelInput,
    UpstreamDialect,
    UpstreamRequest,
)
from sotto_app.core.errors import broken_reply_error, read_upstream_error
from sotto_app.core.messages import Json, Message
from sotto_app.core.plan import Profile
from sotto_app.core.steps import Usage


def write_message(given: str | list[object]) -> Message:
    """Return the message that holds a request's `input`: a text, several texts, or tokens."""
    if isinstance(given, str):
        return {"role": "user", "content": given}
    if all(isinstance(text, str) for text in given):
        return {"role": "user", "content": [{"type": "text", "text": text} for text in given]}
    return {"role": "user", "name": "tokens", "content": json.dumps(given)}


def _read_message(message: Message) -> object:
    content = message["content"]
    if message.get("name") == "tokens":
        return json.loads(content)
    if isinstance(content, list):
        return [part.get("text") for part in content]
    return content


class EmbeddingsDialect(UpstreamDialect):
    def build(self, given: ModelInput) -> UpstreamRequest:
        body = {"model": given.body["model"], "input": _read_message(given.plan.messages[-1])}
        for name, value in given.plan.parameters.items():
            if name not in given.profile.refused:
                body[name] = value
        return UpstreamRequest("/embeddings", body)

    def decoder(self, request: UpstreamRequest, profile: Profile) -> Decoder:
        return EmbeddingsDecoder(profile)


class EmbeddingsDecoder(Decoder):
    def read_payload(self, payload: Json) -> Iterator[tuple[str, str]]:
        if payload.get("error"):
            raise read_upstream_error(payload)
        if not isinstance(payload.get("data"), list):
            raise broken_reply_error("holds no embeddings")
        self.is_whole, self.finish = True, "stop"
        if isinstance(counts := payload.get("usage"), dict):
            self.usage = Usage(Usage.from_openai(counts).total)
        yield CONTENT, f"Embeddings returned: {len(payload['data']):,}"
