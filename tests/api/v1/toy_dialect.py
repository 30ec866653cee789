"""A client dialect that takes `{"model", "ask"}` and gives `{"reply"}`."""

from sotto_app.core import fields
from sotto_app.core.dialects.client.base import read_shared_fields
from sotto_app.core.outcome import AnswerDelta
from sotto_app.core.plan import RunRequest


class ToyDialect:
    path = "v1/toy"
    keep_alive = b":\n\n"

    def parse(self, body, headers, limits):
        question = {"role": "user", "content": fields.required(body, "ask", str)}
        shared = read_shared_fields(body, headers.get("x-effort"), limits)
        return RunRequest("toy", messages=[question], **shared)

    def encoder(self, run, body):
        return ToyEncoder()

    def encode_error(self, problem):
        return {"sorry": problem.message}


class ToyEncoder:
    def encode_events(self, events):
        texts = (event.text for event in events if isinstance(event, AnswerDelta))
        return "".join(f"data: {text}\n\n" for text in texts).encode()

    def encode_body(self, outcome):
        return {"reply": outcome.choices[0].content}
