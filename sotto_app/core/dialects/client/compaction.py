"""`POST /v1/responses/compact`: the model summarises a history, to be sent in its place."""

from collections.abc import Sequence
from dataclasses import replace

from sotto_app.core.dialects.client.base import Encoder, Headers, RequestLimits, as_side_call
from sotto_app.core.dialects.client.responses import ResponsesDialect
from sotto_app.core.dialects.client.responses_input import (
    SUMMARY_HEADING,
    Conversation,
    encode_summary,
)
from sotto_app.core.dialects.client.responses_output import (
    describe_usage,
    format_item_id,
    format_response_id,
)
from sotto_app.core.errors import UpstreamError
from sotto_app.core.fields import invalid
from sotto_app.core.messages import Json, append_text, extract_text
from sotto_app.core.outcome import Event, Outcome
from sotto_app.core.plan import PlannedRun, RunRequest

INSTRUCTION = (
    "Do not go on with the task. Write a summary of this conversation that will replace it. Keep "
    "the goal, the decisions, what the tools found and changed, exact names and figures, and what "
    "is left to do. Reply with the summary alone."
)


class CompactionDialect(ResponsesDialect):
    path = "v1/responses/compact"

    def parse(self, body: Json, headers: Headers, limits: RequestLimits) -> RunRequest:
        for name in ("stream", "background"):
            if body.get(name):
                raise invalid(name, "is not supported for a compaction")
        # The tools stay listed, since they are part of the cached prefix.
        request = super().parse(body | {"tool_choice": "none"}, headers, limits)
        return as_side_call(replace(request, origin="compaction"))

    def add_history(
        self,
        request: RunRequest,
        body: Json,
        limits: RequestLimits,
        conversation: Conversation,
        items: dict[str, Json],
        opening: str | None = None,
    ) -> RunRequest:
        request = super().add_history(request, body, limits, conversation, items, opening)
        *earlier, last = request.messages
        if last["role"] in ("user", "tool"):  # Strict templates take no user turn after these.
            return replace(request, messages=[*earlier, append_text(last, INSTRUCTION)])
        return replace(request, messages=[*earlier, last, {"role": "user", "content": INSTRUCTION}])

    def encoder(self, run: PlannedRun, body: Json) -> Encoder:
        return CompactionEncoder(run)


class CompactionEncoder:
    def __init__(self, run: PlannedRun) -> None:
        self._run = run

    def encode_events(self, events: Sequence[Event]) -> bytes:
        raise NotImplementedError("A compaction is never streamed.")

    def encode_body(self, outcome: Outcome) -> Json:
        """Return the client's own messages, as text, and then the summary."""
        run, choice = self._run, outcome.choices[0]
        if choice.finish != "stop" or not choice.content.strip():
            message = "The model did not write a whole summary. Keep the history, and try again."
            raise UpstreamError(message, 502, code="compaction_failed")
        output: list[Json] = []
        for given in run.plan.messages[int(run.details["has_instructions"]) :]:
            text = extract_text(given).removesuffix(INSTRUCTION).rstrip()
            if given["role"] in ("assistant", "tool") or text.startswith(SUMMARY_HEADING):
                continue
            if text:
                item = {"id": format_item_id("msg", run.id, len(output)), "type": "message"}
                content = [{"type": "input_text", "text": text}]
                output.append(
                    item | {"role": given["role"], "status": "completed", "content": content}
                )
        summary = {"type": "compaction", "encrypted_content": encode_summary(choice.content)}
        return {
            "id": format_response_id(run.id),
            "object": "response.compaction",
            "created_at": int(run.created_at.timestamp()),
            "output": [*output, {"id": format_item_id("cmp", run.id, 0), **summary}],
            "usage": describe_usage(outcome.usage),
        }
