import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from django.apps import apps
from django.utils import timezone
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from sotto_app.models import Run, UnexportedRun
from sotto_app.models.runs import run_ended
from sotto_app.services.worker import telemetry
from tests.support.environment import eventually
from tests.support.responses import respond
from tests.support.tools import add_tool
from tests.support.upstream import PROMPT_TOKENS, Raw, Say, call, refuse

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(body)
        self.server.is_open.wait()
        if self.server.status == 200 and self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [s for scope in resource.scope_spans for s in scope.spans]
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def collector(server, settings, monkeypatch, new_worker):
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as http:
        http.spans, http.bodies, http.status, http.is_open = [], [], 200, threading.Event()
        http.is_open.set()
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setattr(telemetry, "EXPORT_SECONDS", 0.02)
        settings.SOTTO_TELEMETRY = True
        apps.get_app_config("sotto_app").ready()
        new_worker()
        yield http
        run_ended.disconnect(telemetry.queue_runs)
        http.shutdown()


def receive(collector):
    eventually(lambda: not UnexportedRun.objects.exists())
    return sorted(collector.spans, key=lambda span: span.start_time_unix_nano)


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@pytest.fixture
def use_tool(sotto, upstream, new_upstream):
    tool = new_upstream()
    tool.will(Raw({"found": "private result"}, delay=0.05))
    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look", word="private argument")]), Say("private answer"))
    return lambda client: client.chat("private question", server_tools=["look"])


def test_a_run_with_a_tool_arrives_inside_the_callers_trace(sotto, collector, use_tool):
    sotto.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
    use_tool(sotto)

    root, first, tool, second = spans = receive(collector)
    names = ["invoke_agent scripted", "chat scripted", "execute_tool look", "chat scripted"]
    assert [span.name for span in spans] == names
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert root.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in spans[1:]} == {root.span_id}
    assert tool.end_time_unix_nano - tool.start_time_unix_nano >= 0.05e9
    assert root.end_time_unix_nano >= second.end_time_unix_nano > tool.end_time_unix_nano
    usages, run = [attributes(first), attributes(second)], Run.objects.get()
    assert [usage["gen_ai.usage.input_tokens"] for usage in usages] == [PROMPT_TOKENS] * 2
    assert sum(usage["gen_ai.usage.output_tokens"] for usage in usages) == run.completion_tokens
    assert attributes(root)["sotto.run.id"] == str(run.id)
    assert b"private" not in b"".join(collector.bodies)


def test_text_is_sent_when_asked_for(sotto, collector, use_tool, settings):
    settings.SOTTO_TELEMETRY_TEXT = True
    use_tool(sotto)

    _, first, tool, second = map(attributes, receive(collector))
    asked = [{"role": "user", "parts": [{"type": "text", "content": "private question"}]}]
    assert json.loads(first["gen_ai.input.messages"]) == asked
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"word": "private argument"}
    assert "private result" in tool["gen_ai.tool.call.result"]
    assert "private result" in second["gen_ai.input.messages"]
    assert "private answer" in second["gen_ai.output.messages"]


def test_no_text_leaves_for_a_key_that_keeps_none(new_client, collector, use_tool, settings):
    settings.SOTTO_TELEMETRY_TEXT = True
    client = new_client(keep_no_text=True)
    client.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
    use_tool(client)
    assert [span.trace_id.hex() for span in receive(collector)] == [TRACE] * 4
    assert b"private" not in b"".join(collector.bodies)


def test_a_failure_is_marked_without_its_message(sotto, upstream, collector):
    upstream.will(refuse("You wrote something private."))
    sotto.chat()
    spans = receive(collector)
    assert [(attributes(span)["error.type"], span.status.code) for span in spans] == [
        ("400", 2)
    ] * 2
    assert b"private" not in b"".join(collector.bodies)


def test_half_a_surrogate_pair_costs_no_trace(sotto, upstream, collector, settings):
    settings.SOTTO_TELEMETRY_TEXT = True
    sotto.chat("half \ud83d")
    assert "half \ufffd" in attributes(receive(collector)[1])["gen_ai.input.messages"]


@pytest.mark.parametrize(
    ("header", "parents"),
    [(f"00-{TRACE}-{PARENT}-01", [PARENT]), ("junk", [""]), (f"00-{TRACE}-{PARENT}-00", [])],
)
def test_a_background_run_follows_its_traceparent(sotto, collector, header, parents):
    sotto.headers["traceparent"] = header
    respond(sotto, background=True)
    eventually(Run.objects.filter(status="completed").exists)
    assert [span.parent_span_id.hex() for span in receive(collector)[:1]] == parents


def test_requests_go_on_while_the_collector_hangs_and_their_runs_arrive_later(sotto, collector):
    collector.is_open.clear()
    collector.status = 500
    sotto.chat()
    eventually(lambda: collector.bodies)
    assert sotto.chat().status == 200
    collector.is_open.set()
    eventually(lambda: len(collector.bodies) == 2)
    assert UnexportedRun.objects.count() == 2

    collector.status = 200
    old = UnexportedRun.objects.filter(pk=UnexportedRun.objects.earliest("ended_at").pk)
    old.update(ended_at=timezone.now() - timedelta(days=2))
    UnexportedRun.objects.update(due_at=timezone.now())
    assert str(Run.objects.latest("id").id) == attributes(receive(collector)[0])["sotto.run.id"]


def test_nothing_is_queued_without_a_collector(sotto):
    sotto.chat()
    assert not UnexportedRun.objects.exists()
