"""The cases made from public bug reports against other gateways, in both protocols."""

import asyncio
import importlib
import json
import sys

import aiohttp
import pytest

from tests.support.environment import SHARED, free_port
from tests.support.responses import chat_as_responses, read_response

pytestmark = pytest.mark.shared


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(SHARED / "providers")
    return importlib.import_module("harness")


def responses_rig(harness, streamed):
    class Rig(harness.Rig):
        """Asks each question of `/v1/responses`, and gives the reply in the harness's terms."""

        async def ask(self, messages, *, stream=False, **fields):
            self.upstream.sent.clear()
            body = {"model": self.model, "thinking": {"enabled": True}}
            body |= {"stream": stream or streamed} | chat_as_responses(messages, fields)
            async with self.http.post("/v1/responses", data=json.dumps(body)) as http:
                got = read_response(http.status, http.headers, await http.read())
            calls = [
                {"id": call["call_id"], "name": call["name"], "arguments": call["arguments"]}
                for call in got.calls
            ]
            finishes = {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}
            said = (got.text, got.reasoning, dict(enumerate(calls)))
            return harness.Reply(
                got.status, got.headers, *said, finishes.get(got.body.get("status")), got.error
            )

    return Rig


@pytest.mark.parametrize("way", ["chat", "responses", "streamed responses"])
def test_every_provider_case_passes(harness, sotto, configure, monkeypatch, way):
    cases, port = list(importlib.import_module("cases_open").CASES), free_port()
    if way == "chat":  # These ask for what only chat completions has, such as its finish reasons.
        cases += importlib.import_module("cases_open_2").CASES
    rig = harness.Rig if way == "chat" else responses_rig(harness, streamed=way != "responses")
    upstream, failures = harness.Upstream(), {}
    monkeypatch.setattr("sotto_app.services.routing.upstreams.MAX_WAIT_SECONDS", 0.01)
    configure(
        UPSTREAM_BASE_URL=f"http://127.0.0.1:{port}/v1", UPSTREAM_API_KEY=harness.UPSTREAM_KEY
    )

    async def run(case):
        headers = {"Authorization": f"Bearer {sotto.key}"}
        async with (
            upstream.listening(port),
            aiohttp.ClientSession(sotto.url, headers=headers) as http,
        ):
            await case.check(rig(http, upstream))

    for case in cases:
        if way == "streamed responses" and case.name == "03-opening-tag-missing":
            continue  # A stream cannot tell that thinking from an answer in time.
        configure(UPSTREAM_PROVIDER=case.provider)
        try:
            asyncio.run(run(case))
        except harness.Mismatch as error:
            failures[case.name] = str(error)
    assert (len(cases), failures) == (31 if way == "chat" else 20, {})
