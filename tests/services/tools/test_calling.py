import asyncio

import pytest

from sotto_app.core.turns import Call
from sotto_app.models import Run, Tool
from sotto_app.services.runs.storage.plans import load_run
from sotto_app.services.tools.calling import call_tool
from tests.support.tools import error_in, results
from tests.support.upstream import Say, call


def look(client, upstream):
    upstream.will(Say(tool_calls=[call("look")]), Say("Done."))
    client.chat(server_tools=["look"])
    return results(upstream.bodies[-1])[0]


def planned(client):
    return load_run(Run.objects.get(pk=client.chat(server_tools=["look"]).run_id))


def call_later(run):
    return asyncio.run(call_tool(run, Call("call_1", "look", "{}"), "key")).text


def test_loopback_is_refused_on_a_public_server_unless_it_is_listed(
    sotto, upstream, service, configure
):
    configure(SOTTO_HOST="0.0.0.0")
    assert "SOTTO_ALLOWED_NETWORKS" in error_in(look(sotto, upstream))
    assert service.seen == []
    configure(SOTTO_ALLOWED_NETWORKS=["127.0.0.0/8"])
    assert look(sotto, upstream) == "{}"


def test_a_worker_follows_where_the_server_listened(sotto, service, configure):
    private = planned(sotto)
    configure(SOTTO_HOST="0.0.0.0")
    public = planned(sotto)
    configure(SOTTO_HOST="127.0.0.1")
    assert (call_later(private), "loopback" in error_in(call_later(public))) == ("{}", True)


@pytest.mark.parametrize(
    ("method", "change", "reason"),
    [
        ("DELETE", None, "removed"),
        ("PATCH", {"enabled": False}, "disabled"),
        ("PATCH", {"needs_approval": True}, "need approval"),
    ],
)
def test_a_tool_taken_away_since_planning_is_an_error(sotto, service, method, change, reason):
    run = planned(sotto)
    sotto.request(method, "/api/tools/look/", json=change)
    assert (reason in error_in(call_later(run)), service.seen) == (True, [])


def test_headers_sealed_under_another_key_stop_the_call(sotto, upstream, service, configure):
    sotto.patch("/api/tools/look/", json={"headers": {"X-Key": "tool-secret"}})
    configure(SECRET_KEY="another")
    assert ("SECRET_KEY" in error_in(look(sotto, upstream)), service.seen) == (True, [])
    assert Tool.objects.get().header_names == ["X-Key"]
