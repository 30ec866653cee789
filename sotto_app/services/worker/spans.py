"""A stored run as OpenTelemetry spans, under the semantic conventions for generative AI."""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from itertools import count
from uuid import UUID

from django.conf import settings
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sotto_app import __version__
from sotto_app.core import codec
from sotto_app.core.codec import make_storable
from sotto_app.core.messages import Json, Message, extract_text
from sotto_app.core.steps import ErrorStep, ModelCallStep, Step
from sotto_app.core.turns import Call, Turn, read_branches
from sotto_app.models import Run
from sotto_app.services.runs import embeddings
from sotto_app.services.traces import serialization

MAX_TEXT_CHARACTERS = 10_000
MAX_MESSAGES = 50
# Where the conventions' name for a provider differs from Sotto's.
PROVIDER_NAMES = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
}


def build_spans(run: Run) -> Sequence[ReadableSpan]:
    """Return a span for the run, with a child for each model call and tool call, if sampled."""
    steps = serialization.load_steps(run)
    trace = _RunTrace(run)
    for branch in read_branches(steps):
        unseen = trace.request
        for turn in branch.turns:
            trace.add_turn(turn, unseen)
            unseen = [_describe_result(c.id, c.result.text) for c in turn.calls if c.result]
    for step in steps:
        if isinstance(step, ErrorStep) and step.upstream and step.started and not step.copied:
            trace.add_failed_call(step, step.started)
    return trace.finish(steps)


class _RunIds(IdGenerator):
    """Derives ids from the run's, so that a run which is sent twice gives the same spans."""

    def __init__(self, run_id: UUID) -> None:
        self._digests = (sha256(f"{run_id} {number}".encode()).digest() for number in count())

    def generate_trace_id(self) -> int:
        return int.from_bytes(next(self._digests)[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(next(self._digests)[:8])


@cache
def _build_resource() -> Resource:
    own = Resource({SERVICE_NAME: "sotto", "service.version": __version__})
    return Resource.create().merge(own).merge(OTELResourceDetector().detect())


class _RunTrace:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._has_text = settings.SOTTO_TELEMETRY_TEXT and run.keeps_text
        self._operation = "embeddings" if run.origin == embeddings.ORIGIN else "chat"
        history = serialization.load_messages(run) if self._has_text else []
        self.request = [_describe_message(message) for message in history[-MAX_MESSAGES:]]

        self._ended = InMemorySpanExporter()
        provider = TracerProvider(
            resource=_build_resource(), shutdown_on_exit=False, id_generator=_RunIds(run.id)
        )
        provider.add_span_processor(SimpleSpanProcessor(self._ended))
        self._tracer = provider.get_tracer("sotto", __version__)
        self._end = run.created_at.timestamp() + (run.duration_ms or 0) / 1000
        self._parent = TraceContextTextMapPropagator().extract(run.details)
        self._root = self._start(
            "invoke_agent", run.model, SpanKind.SERVER, run.created_at.timestamp()
        )
        self._parent = set_span_in_context(self._root)

    def add_turn(self, turn: Turn, messages: list[Json]) -> None:
        step = turn.step
        if not step.copied:
            span = self._start(self._operation, step.model, SpanKind.CLIENT, step.started)
            self._set_text(span, "gen_ai.input.messages", messages)
            self._set_text(span, "gen_ai.output.messages", [_describe_reply(turn)])
            self._close(span, step.started + step.seconds, _describe_model_call(step))
        for call in turn.calls:
            self._add_tool_span(call)

    def _add_tool_span(self, call: Call) -> None:
        result = call.result
        if not result or not result.started or result.copied or result.reused:
            return
        span = self._start("execute_tool", call.name, SpanKind.INTERNAL, result.started)
        self._set_text(span, "gen_ai.tool.call.arguments", _shorten(call.approved_arguments))
        self._set_text(span, "gen_ai.tool.call.result", _shorten(result.text))
        if result.failed:
            self._mark_failed(span, "tool_error", result.text)
        attributes = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
        self._close(span, result.started + result.seconds, attributes)

    def add_failed_call(self, step: ErrorStep, started: float) -> None:
        span = self._start(self._operation, step.model, SpanKind.CLIENT, started)
        self._mark_failed(span, str(step.status), step.text)
        targets = serialization.load_plan_without_history(self._run).targets
        providers = {target.upstream: target.profile.provider for target in targets}
        attributes = _describe_target(step.upstream, step.model, providers.get(step.upstream, ""))
        self._close(span, started + step.seconds, attributes)

    def finish(self, steps: Sequence[Step]) -> Sequence[ReadableSpan]:
        run = self._run
        if run.status == Run.Status.FAILED:
            statuses = [step.status for step in steps if isinstance(step, ErrorStep)] or [500]
            self._mark_failed(self._root, str(statuses[-1]), run.error)
        attributes = {
            "gen_ai.agent.name": run.model,
            "sotto.run.id": str(run.id),
            "sotto.run.status": run.status,
            "sotto.key.name": run.key.name if run.key else None,
            "sotto.skills": [skill["name"] for skill in run.plan.get("skills", ())],
        }
        self._close(self._root, self._end, attributes)
        return self._ended.get_finished_spans()

    def _start(self, operation: str, subject: str, kind: SpanKind, at: float) -> Span:
        name = make_storable(f"{operation} {subject[:200]}")
        shared = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": self._run.session}
        return self._tracer.start_span(name, self._parent, kind, shared, start_time=int(at * 1e9))

    def _close(self, span: Span, at: float, attributes: Json) -> None:
        for name, value in attributes.items():
            if isinstance(value, str):
                span.set_attribute(name, _shorten(value))
            elif value not in (None, []):
                span.set_attribute(name, value)
        self._end = max(self._end, at)  # Rounding must not make a child outlast the run.
        span.end(int(at * 1e9))

    def _set_text(self, span: Span, name: str, value: str | list[Json]) -> None:
        if self._has_text and value:
            span.set_attribute(
                name, value if isinstance(value, str) else codec.dumps(value).decode()
            )

    def _mark_failed(self, span: Span, error_type: str, message: str) -> None:
        """Set the error, with its message only where text may leave, since it can quote a user."""
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR, _shorten(message) if self._has_text else None)


def _describe_target(upstream: str, model: str, provider: str) -> Json:
    return {
        "gen_ai.provider.name": PROVIDER_NAMES.get(provider, provider),
        "gen_ai.request.model": model,
        "sotto.upstream": upstream,
    }


def _describe_model_call(step: ModelCallStep) -> Json:
    return _describe_target(step.upstream, step.model, step.provider) | {
        "gen_ai.response.finish_reasons": [step.finish] if step.finish else None,
        "gen_ai.response.time_to_first_chunk": step.first_token_seconds,
        "gen_ai.usage.input_tokens": step.usage.prompt,
        "gen_ai.usage.output_tokens": step.usage.completion,
        "gen_ai.usage.cache_read.input_tokens": step.usage.cached,
        "gen_ai.usage.cache_write.input_tokens": step.usage.cache_write,
        "gen_ai.usage.reasoning.output_tokens": step.usage.reasoning,
        "sotto.cost": step.cost,
        "sotto.purpose": step.purpose,
    }


def _describe_message(message: Message) -> Json:
    if message["role"] == "tool":
        return _describe_result(str(message.get("tool_call_id")), extract_text(message))
    parts = _build_text_parts("text", extract_text(message))
    for call in message.get("tool_calls") or ():
        sent = call.get("function") or call.get("custom") or {}
        arguments = str(sent.get("arguments", sent.get("input", "")))
        parts.append(_describe_call(Call(call.get("id", ""), sent.get("name", ""), arguments)))
    return {"role": message["role"], "parts": parts}


def _describe_reply(turn: Turn) -> Json:
    parts = _build_text_parts("reasoning", turn.thinking) + _build_text_parts("text", turn.text)
    parts += map(_describe_call, turn.calls)
    return {"role": "assistant", "parts": parts, "finish_reason": turn.step.finish or "error"}


def _describe_call(call: Call) -> Json:
    arguments = _shorten(call.arguments)
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _describe_result(call_id: str, text: str) -> Json:
    part = {"type": "tool_call_response", "id": call_id, "response": _shorten(text)}
    return {"role": "tool", "parts": [part]}


def _build_text_parts(part_type: str, text: str) -> list[Json]:
    if not text:
        return []
    return [{"type": part_type, "content": _shorten(text)}]


def _shorten(text: str) -> str:
    """Cut a text, and replace half surrogate pairs, which Protocol Buffers refuses."""
    return make_storable(text[:MAX_TEXT_CHARACTERS])
