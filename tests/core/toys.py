"""A strategy and an upstream dialect, each as small as its seam allows."""

from sotto_app.core.dialects.upstream.base import CONTENT, Decoder, UpstreamDialect, UpstreamRequest
from sotto_app.core.messages import extract_text
from sotto_app.core.steps import Usage
from sotto_app.core.strategies.base import Strategy, build_answer_options


class Socratic(Strategy):
    mode = "socratic"
    label = "Questions itself"

    def call_options(self, plan, call, profile):
        return build_answer_options(plan, call, profile, thinks=True, instructions=("Ask why.",))


class PlainTextDialect(UpstreamDialect):
    def build(self, given):
        prompt = "\n".join(map(extract_text, given.body["messages"]))
        return UpstreamRequest("/generate", {"prompt": prompt}, {"X-Model": given.body["model"]})

    def decoder(self, request, profile):
        return PlainTextDecoder(profile)


class PlainTextDecoder(Decoder):
    def read_payload(self, payload):
        self.finish, self.usage = "stop", Usage(payload["read"], payload["wrote"])
        yield "musing", payload["musing"]
        yield CONTENT, payload["said"]
