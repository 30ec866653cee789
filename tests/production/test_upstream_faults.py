import threading

import pytest

from sotto_app.api.v1 import handler
from tests.support.client import user
from tests.support.tools import add_tool
from tests.support.upstream import Raw, Say, call

FAULTS = {
    "hangs": (Say("Too late.", delay=60), 504),
    "trickles": (Raw(events=[b"data: {", *[b" "] * 1000], pause=0.05), 504),
    "sends garbage": (Raw(bytes(range(256))), 502),
    "streams garbage": (Raw(events=[b"data: \xff\0<html>\n\n"]), 502),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_upstreams_fault_fails_its_own_run_and_no_other(
    sotto, upstream, configure, monkeypatch, fault
):
    monkeypatch.setattr(
        "sotto_app.services.routing.upstreams._retries.next_target", first_target_once
    )
    reply, status = FAULTS[fault]
    configure(UPSTREAM_TIMEOUT_SECONDS=0.3 if status == 504 else 60)
    upstream.will(reply)
    answer = sotto.chat(stream=True)
    assert answer.status == status
    assert sotto.get(f"/api/runs/{answer.run_id}/").json()["status"] == "failed"
    configure(UPSTREAM_TIMEOUT_SECONDS=60)
    upstream.will(Say("Fine."))
    assert sotto.chat().content == "Fine."


async def first_target_once(targets, failures, retries):
    return None if failures else targets[0]


def test_a_quiet_stream_is_held_open_by_comments(sotto, upstream, monkeypatch):
    monkeypatch.setattr(handler, "KEEP_ALIVE_SECONDS", 0.05)
    upstream.will(Say("It took a while.", hold=(hold := threading.Event())))
    body = {"model": "scripted", "messages": [user("Hello")], "stream": True}
    with sotto.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        assert ": keep-alive" in lines
        hold.set()
        assert "data: [DONE]" in lines


def test_hostile_text_in_every_field_costs_no_trace(sotto, upstream, new_upstream, admin_client):
    bad, tool = "a\0b\ud83d", new_upstream()
    long = bad + "x" * 500_000
    tool.will(Raw(b"\0\xed\xa0\xbd" + b"y" * 500_000))
    add_tool(sotto, tool)
    upstream.will(Say(tool_calls=[call("look", bad, text=bad), call(bad, "2")]), Say(long))
    fields = {"user": bad, "metadata": {bad: bad}, "stop": [f"{bad}!"], "server_tools": ["look"]}
    answer = sotto.chat(long, **fields)
    assert answer.content == long
    assert sotto.get(f"/api/runs/{answer.run_id}/").json()["steps"][-1]["text"] == long
    for page in (f"{answer.run_id}/", "?q=a%00b", "?end_user=a%00b", "a%00b/"):
        assert admin_client.get(f"/admin/sotto_app/run/{page}").status_code < 500
